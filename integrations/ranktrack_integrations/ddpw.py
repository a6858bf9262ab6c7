"""Tracks a task that ddpw 5 or 6 starts."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from ranktrack import make_tracker
from ranktrack_integrations._adapters import needs

with needs("ddpw"):
    import ddpw  # noqa: F401

__all__ = ["tracked"]


def tracked(task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Wraps `task` for `Wrapper.start`. The task gets one more keyword argument, `tracker`.

    The other arguments are `make_tracker`'s. The tracker is made in each worker and ends with the task, so a
    crash fails the run although ddpw 5 then returns normally. The task logs its own metrics and checkpoints.

    In ddpw 5 the task is `def task(global_rank, local_rank, group, args, tracker)`, and in ddpw 6 it is
    `def task(*args, tracker, **kwargs)`. `device="slurm"` is not among the automated tests.
    """
    # A mistake should show now, not once the job has waited in Slurm's queue.
    settings = inspect.signature(make_tracker).bind(*args, **kwargs).arguments
    try:
        inspect.signature(task).bind_partial(tracker=None)
    except TypeError as error:
        raise TypeError(f"{task!r} must be a function that takes the keyword argument `tracker`.") from error
    return partial(_run, task, dict(settings))  # Unlike a closure, this can be pickled.


def _run(task: Callable[..., Any], settings: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs the task in a worker, with that worker's tracker."""
    if not dist.is_initialized():
        # Only ddpw knows the rank. Version 6 passes it by keyword, and version 5 as the first argument.
        rank = kwargs["global_rank"] if "global_rank" in kwargs else args[0]
        settings = {"rank": rank, **settings}
    with make_tracker(**settings) as tracker:
        return task(*args, **kwargs, tracker=tracker)
