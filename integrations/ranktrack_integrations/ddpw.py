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
    """Wrap `task` for `Wrapper.start`. It gets one more keyword argument, `tracker`.

    The other arguments are `make_tracker`'s. The tracker is made in each worker and ends with the task.
    """
    # A mistake should show now, not once the job has waited in Slurm's queue.
    settings = inspect.signature(make_tracker).bind(*args, **kwargs).arguments
    try:
        inspect.signature(task).bind_partial(tracker=None)
    except TypeError as error:
        raise TypeError(f"{task!r} must be a function that takes the keyword argument `tracker`.") from error
    return partial(_run, task, dict(settings))  # unlike a closure, it can be pickled


def _run(task: Callable[..., Any], settings: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    if not dist.is_initialized():  # then only ddpw knows: version 6 says so by keyword, version 5 first
        settings = {"rank": kwargs["global_rank"] if "global_rank" in kwargs else args[0], **settings}
    with make_tracker(**settings) as tracker:
        return task(*args, **kwargs, tracker=tracker)
