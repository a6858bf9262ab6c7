"""Which tracker a W&B run logs into, in whichever process the run finds itself."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, cast

from ranktrack import Run, Tracker
from ranktrack_integrations._run import parent
from ranktrack_integrations._run.tracking import Ending, Labels, tracking


class Link:
    """A run belongs to the process that has started it. Ranks that it spawns take the run over for as
    long as they live, and any other child logs through it.
    """

    def __init__(self, labels: Labels) -> None:
        self.labels, self.process_id = labels, os.getpid()
        self.tracker: Tracker | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.labels,), {"process_id": self.process_id}

    @property
    def is_foreign(self) -> bool:
        return self.process_id != os.getpid()

    @property
    def may_take_over(self) -> bool:
        return self.is_foreign and tracking.has_group and tracking.tracker is not None

    @property
    def is_current(self) -> bool:
        return self.tracker is not None and self.tracker is tracking.tracker

    def connect(self) -> Tracker:
        """To this process's tracker, which continues the run if it has been open elsewhere."""
        is_started = tracking.tracker and not self.is_foreign and (self.tracker or tracking.is_scripts)
        self.tracker = (
            tracking.use() if is_started or tracking.is_scripts else tracking.start_run(self.labels)
        )
        self.process_id = os.getpid()
        return self.tracker

    def pin(self, run_id: str) -> None:
        """Before the run leaves this process."""
        self.labels = {**self.labels, "run_id": run_id, "fork": None}

    def end(self, ending: Ending) -> None:
        if self.is_current and not tracking.is_scripts:
            tracking.end_run(ending)


def ask_parent(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not tracking.launch.parent:
        raise OSError("the run was started in another process")
    return parent.ask(tracking.launch.parent, function, *args, **kwargs)


class _Forwarder:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(ask_parent, self._call, name)


def forwarder(call: Callable[..., Any]) -> Tracker:
    """For each method that is called on it, the parent runs `call(name, *args, **kwargs)`."""
    return cast(Tracker, _Forwarder(call))


def next_step(run: Run | None) -> int:
    keys = [key for key in run.metrics if not key.startswith(("system/", "tensorboard/"))] if run else []
    return 1 + max((step for key in keys if run for step, _ in run.metrics[key][-1:]), default=-1)
