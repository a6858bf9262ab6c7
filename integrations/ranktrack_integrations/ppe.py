"""Tracks a pytorch-pfn-extras manager."""

from __future__ import annotations

from collections.abc import Sequence
from types import TracebackType
from typing import Any

from ranktrack import Tracker
from ranktrack_integrations._adapters import needs, scalars
from ranktrack_integrations._adapters.checkpoints import Checkpoints, SavedFiles, checked_choice

with needs("pytorch_pfn_extras", "pytorch-pfn-extras"):
    from pytorch_pfn_extras.training.extension import Extension
    from pytorch_pfn_extras.training.trigger import get_trigger  # type: ignore[attr-defined]

__all__ = ["RanktrackExtension"]


class RanktrackExtension(Extension):
    """Logs each iteration's reported values, and snapshots. Add it on every rank with `manager.extend`.

    A value is stored at its iteration as the mean over the ranks, and a `(value, weight)` pair is weighted.
    `max_epochs` and the optimizers' settings become params. `snapshots` are glob patterns within the
    manager's `out_dir`. Their files become artifacts one iteration after they are written, or when training
    ends; with `checkpoints="reference"` they are not copied.

    `sync` prevents a deadlock. If a best-value trigger sees a different number on each rank, one rank can
    enter the snapshot's barrier while another goes on to `backward`. So triggers see a key in `sync` only at
    `sync_trigger`, as its mean over all ranks since the last one. Give the best-value trigger the same
    interval. Extensions with a priority above 99, such as `LogReport`, still see this rank's own values.
    """

    priority = 99  # It runs after evaluators and reports, and before snapshots.

    def __init__(
        self,
        tracker: Tracker,
        *,
        sync: Sequence[str] = (),
        sync_trigger: tuple[float, str] = (1, "epoch"),
        snapshots: Sequence[str] = ("snapshot*",),
        checkpoints: Checkpoints = True,
    ) -> None:
        self._tracker = tracker
        self._patterns = snapshots
        self._checkpoints = checked_choice(checkpoints)
        self._sync = [sync] if isinstance(sync, str) else sync
        self._sync_trigger = get_trigger(sync_trigger)
        self._files: SavedFiles | None = None
        self._may_have_saved = False
        self._last_iteration: int | None = None

    def initialize(self, manager: Any) -> None:
        optimizers = {
            name: {"type": type(o).__name__, **o.defaults} for name, o in manager.optimizers.items()
        }
        self._tracker.log_params({"max_epochs": manager.max_epochs, "optimizers": optimizers})
        self._files = SavedFiles(self._tracker, manager.out, self._patterns, self._checkpoints)

    def __call__(self, manager: Any) -> None:
        observation = manager.observation
        for key, reported in observation.items():
            is_weighted = isinstance(reported, tuple) and len(reported) == 2
            value = reported[0] if is_weighted else reported
            weight = reported[1] if is_weighted else 1
            value = value() if callable(value) else value
            self._tracker.log_metrics(scalars({key: value}), manager.iteration, weight=weight)

        # A trigger averages all that it sees, so it must never see this rank's own values.
        for key in self._sync:
            observation.pop(key, None)
        # This depends on the iteration alone, never on what was reported, so all ranks get here together.
        if self._sync and self._sync_trigger(manager):
            scores = self._tracker.all_reduce()
            observation.update({key: scores[key] for key in self._sync if key in scores})

        # Snapshots are taken after all extensions have run, so each is found an iteration later.
        if self._may_have_saved:
            self._log_snapshots()
        self._may_have_saved = manager.needs_model_state(manager.iteration)
        self._last_iteration = manager.iteration

    def on_error(self, manager: Any, exc: Exception, tb: TracebackType) -> None:
        self._log_snapshots()

    def finalize(self, manager: Any) -> None:
        manager.writer.finalize()  # An asynchronous writer may still be saving.
        self._log_snapshots()
        self._tracker.flush()

    def _log_snapshots(self) -> None:
        if self._files:
            self._files.log_new(self._last_iteration)
