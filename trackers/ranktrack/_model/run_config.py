"""What the user asks of a run: by `make_tracker`, `start_run`, a variable or a script's `wandb.init`."""

from __future__ import annotations

from typing import Any

import msgspec

from ranktrack._model.history import Fork


class RunConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The labels, id and backends that are asked for. None stands for "not given".

    Its values are checked and masked already, and it can travel from any rank to rank 0.
    `_coordinator/runs` turns it into the plan for a run.
    """

    backends: list[str] | None = None
    project: str | None = None
    name: str | None = None
    tags: list[str] = []
    group: str | None = None
    notes: str | None = None
    run_id: str | None = None
    """An id that the program gives, and which therefore means this very run."""
    outer_id: str | None = None
    """An id from a variable. All runs of a job see it, so only the first can have it as it is."""
    fork: Fork | None = None
    attach: str | None = None
    """The run to add to, in place of having one. It outranks the ids, the fork and the backends."""
    role: str | None = None
    options: dict[str, dict[str, Any]] = {}
    """Each backend's options, by the backend's name."""
    params: dict[str, Any] = {}
    """The params that are known at the start, flattened. They tell one trial from another."""

    def updated(self, later: RunConfig) -> RunConfig:
        """Returns this config with `later` on top. Tags, options and params add up."""
        options = {name: self.options.get(name, {}) | values for name, values in later.options.items()}
        return RunConfig(
            backends=self.backends if later.backends is None else later.backends,
            project=later.project or self.project,
            name=later.name or self.name,
            tags=list(dict.fromkeys([*self.tags, *later.tags])),
            group=later.group or self.group,
            notes=later.notes or self.notes,
            run_id=later.run_id or self.run_id,
            outer_id=later.outer_id or self.outer_id,
            fork=later.fork or self.fork,
            attach=later.attach or self.attach,
            role=later.role or self.role,
            options=self.options | options,
            params=self.params | later.params,
        )
