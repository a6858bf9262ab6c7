"""Finds who does the work while the training thread only waits: a loader's worker or autograd's thread.

This is the one place that knows the private fields of a `DataLoader`'s iterator. torchdata's loader has
the same ones.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ranktrack._capture.child_stacks import frames_of_child
from ranktrack._capture.stacks import Frame, Stack, owner_of_method
from ranktrack._diagnosis.evidence import activities, origins

_WAITS_FOR_BATCH = "_try_get_data"
_WORKERS_LOOP = "_worker_loop"
_AUTOGRADS_THREAD = b"pt_autograd"
"""torch gives autograd's threads names that begin like this. Linux knows them, and Python does not."""
_STARTS_PYTHONS_THREAD = frozenset(["_bootstrap", "<module>", "_run_module_as_main"])
"""The outermost frame of the main thread, and of any that `threading` has started, has one of these names."""


class LoaderWorker(NamedTuple):
    """A worker process of a `DataLoader`."""

    number: int
    pid: int
    frames: tuple[Frame, ...]
    """These are the frames inside the worker's loop. There are none if they could not be read."""
    is_stopped: bool


def autograds_stack(others: Iterable[Stack]) -> Stack | None:
    """Picks autograd's thread from those that have run Python beside a thread that is in a backward pass.

    On a GPU, hooks, custom functions and recomputation run on a thread that torch has started from C++.
    """
    started_in_c = [stack for stack in others if stack.frames[-1][2] not in _STARTS_PYTHONS_THREAD]
    # A nested backward pass waits for the other devices' threads, so those come first.
    return min(started_in_c, key=lambda stack: activities.is_in_backward(stack.frames), default=None)


def tasks_of_autograd(pid: int) -> list[Path]:
    """Returns the folders in /proc of a process's autograd threads. Nothing says which is which in Python."""
    tasks = []
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):  # The thread has ended.
                if (task / "comm").read_bytes().startswith(_AUTOGRADS_THREAD):
                    tasks.append(task)
    return tasks


def awaited_worker(thread: int, frames: Sequence[Frame], *, is_stuck: bool) -> LoaderWorker | None:
    """Returns the worker that keeps a thread waiting for a batch, if the thread waits for one.

    That is the one which owes the batch, unless it is idle. Then, once the rank is stuck, it is any other
    that is not: one that was stopped while it sent a batch holds the lock of the queue that they all share.
    """
    if _WAITS_FOR_BATCH not in map(operator.itemgetter(2), frames):  # Most samples end at this quick test.
        return None
    # The wait may be deep inside that method, since a batch's tensors are fetched from the worker too.
    inside_call = itertools.takewhile(lambda frame: origins.origin_of(frame[0]) != "script", frames)
    if not any(function == _WAITS_FOR_BATCH for _, _, function in inside_call):
        return None
    pids = _workers_by_urgency(owner_of_method(thread, _WAITS_FOR_BATCH))
    for number, pid in pids if is_stuck else pids[:1]:
        # A forked worker still has its parent's frames, outside its loop.
        inside = tuple(frames_of_child(pid, inside=_WORKERS_LOOP))
        is_idle = all(origins.origin_of(file) == "python" for file, _, _ in inside)
        is_stopped = is_stuck and _is_stopped(pid)
        if is_stopped or not is_idle:
            return LoaderWorker(number, pid, inside, is_stopped)
    return None


def _workers_by_urgency(iterator: Any) -> list[tuple[int, int]]:
    """Returns the number and process id of each live worker, beginning with the one whose batch is next."""
    try:
        # A task is its worker's number, followed by the batch once that has come. The oldest comes first.
        owing = [task[0] for task in list(iterator._task_info.values()) if len(task) == 1]
        workers = iterator._workers
        numbers = dict.fromkeys([*owing, *range(len(workers))])
        # A worker's id may belong to another process once its exit has been collected.
        return [
            (number, workers[number].pid) for number in numbers if workers[number]._popen.returncode is None
        ]
    except (AttributeError, LookupError, TypeError, ValueError):
        return []


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except (psutil.Error, OSError):
        return False
