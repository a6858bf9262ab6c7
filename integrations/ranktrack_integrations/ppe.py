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

    Snapshot triggers see a key in `sync` only at `sync_trigger`, as its mean over all ranks since the
    last one, so a best-value trigger fires on all ranks or on none. `snapshots` are glob patterns
    within the manager's `out_dir`; with `checkpoints="reference"` their files are not copied.
    """

    priority = 99  # after evaluators and reports, before snapshots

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

    def initialize(self, manager: Any) -> None:
        optimizers = {
            name: {"type": type(o).__name__, **o.defaults} for name, o in manager.optimizers.items()
        }
        self._tracker.log_params({"max_epochs": manager.max_epochs, "optimizers": optimizers})
        self._files = SavedFiles(self._tracker, manager.out, self._patterns, self._checkpoints)

    def __call__(self, manager: Any) -> None:
        observation = manager.observation
        for key, reported in observation.items():
            value, weight = reported if isinstance(reported, tuple) and len(reported) == 2 else (reported, 1)
            value = value() if callable(value) else value
            self._tracker.log_metrics(scalars({key: value}), manager.iteration, weight=weight)

        # A trigger averages all that it sees, so it must never see this rank's own values.
        for key in self._sync:
            observation.pop(key, None)
        # Decided by the iteration alone, never by what was reported: all ranks get here together.
        if self._sync and self._sync_trigger(manager):
            scores = self._tracker.all_reduce()
            observation.update({key: scores[key] for key in self._sync if key in scores})

        # Snapshots are taken after all extensions have run, so each is found an iteration later.
        if self._may_have_saved:
            self._log_snapshots()
        self._may_have_saved = manager.needs_model_state(manager.iteration)

    def on_error(self, manager: Any, exc: Exception, tb: TracebackType) -> None:
        self._log_snapshots()

    def finalize(self, manager: Any) -> None:
        manager.writer.finalize()  # an asynchronous one may still be saving
        self._log_snapshots()
        self._tracker.flush()

    def _log_snapshots(self) -> None:
        if self._files:
            self._files.log_new()
