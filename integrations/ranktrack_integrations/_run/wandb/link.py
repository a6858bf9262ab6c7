"""Which tracker a W&B run logs into, in whichever process the run finds itself."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, cast

import wandb

from ranktrack import Run, Tracker, TrackerError
from ranktrack_integrations._run.reports import reporting
from ranktrack_integrations._run.tracking import Ending, Labels, tracking
from ranktrack_integrations._run.wandb.history import History, Row


class Link:
    """Owns the run's labels and history. Any thread may call it.

    A run belongs to the process that has started it. Ranks that this process spawns take the run over
    while they live, and any other child logs through it.
    """

    def __init__(self, labels: Labels, process_id: int | None = None) -> None:
        self.labels, self.process_id = labels, process_id or os.getpid()
        self.history = History(self._send)
        self.on_connect: Callable[[], object] = lambda: None
        self._tracker: Tracker | None = None

    @property
    def is_foreign(self) -> bool:
        return self.process_id != os.getpid()

    @property
    def connected(self) -> Tracker | None:
        """The tracker, unless it has been replaced or the run is elsewhere."""
        return self._tracker if self._tracker is tracking.tracker else None

    def tracker(self) -> Tracker:
        """Connects if needed: at first, in a child, after the children, and when the tracker was replaced."""
        if tracker := self.connected:
            return tracker
        if self.is_foreign:
            if not (tracking.has_group and tracking.tracker) or tracking.is_made_by_script:
                return cast(Tracker, _Forwarder())
            self.labels, self.history.step = tracking.ask_parent(_lend_run)
        elif self._tracker and not tracking.tracker:  # it comes back from the children
            self.history.resume_at(max(self.history.step, next_step(tracking.read(self.labels["run_id"]))))
        is_renewed = self._tracker and tracking.tracker and not self.is_foreign
        self._tracker = (
            tracking.use() if is_renewed or tracking.is_made_by_script else tracking.start_run(self.labels)
        )
        self.process_id = os.getpid()
        self.on_connect()
        return self._tracker

    def end(self, ending: Ending) -> None:
        if self.connected and not tracking.is_made_by_script:
            tracking.end_run(ending)

    def _send(self, row: Row, step: int) -> None:
        if tracking.is_made_by_script:
            row = {tracking.prefixed("wandb", key): value for key, value in row.items()}
        try:
            self.tracker().log_metrics(row, step)
        except TrackerError:  # one bad key must not cost the others
            for key, value in row.items():
                with reporting(f"the value of {key!r}"):
                    self.tracker().log_metrics({key: value}, step)


def next_step(run: Run | None) -> int:
    metrics = run.metrics if run else {}
    theirs = (points for key, points in metrics.items() if not key.startswith(("system/", "tensorboard/")))
    return 1 + max((step for points in theirs for step, _ in points[-1:]), default=-1)


class _Forwarder:
    """Stands for the parent's tracker."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(tracking.ask_parent, _call_tracker, name)


# These run in the parent.


def parents_run() -> Any:
    if not hasattr(wandb.run, "link"):
        raise wandb.errors.UsageError("the parent process has no W&B run")
    return wandb.run


def log_in_parent(data: dict[str, Any], step: int | None, commit: bool | None) -> None:
    parents_run().log(data, step, commit)


def _call_tracker(name: str, *args: Any, **kwargs: Any) -> None:
    getattr(parents_run().link.tracker(), name)(*args, **kwargs)


def _lend_run() -> tuple[Labels, int]:
    run = parents_run()
    link: Link = run.link
    link.labels = {**link.labels, "run_id": run.id, "fork": None}
    tracking.drop()
    return link.labels, link.history.step
