"""Tells a rank that is at work from one that hangs, while it neither logs nor communicates.

`abort_on` must not end an evaluation, a checkpoint or a compilation. These are the *signs of work*:

- The training thread enters an operation of torch's, or moves through more places than a poll has.
- It computes, in a library or between its waits for data. To spin in a loop or for a GPU is no work.
- The program's threads read or write.
- A process that the training thread has started since the last progress computes, reads or writes.

Nothing is looked at until the rank has been idle for some seconds, so a job that trains pays nothing.
"""

from __future__ import annotations

import contextlib
import dis
import re
import sys
import threading
import time
from collections import deque
from pathlib import Path

import psutil

from ranktrack._capture.stacks import Frame, Stack, stack_of
from ranktrack._diagnosis.evidence import activities
from ranktrack._diagnosis.evidence.locations import task_of
from ranktrack._diagnosis.evidence.sampling import Sample
from ranktrack._runtime.threads import is_ours

_LOOK_AFTER = 3.0
"""A rank is looked at once it has made no progress for this many seconds."""
_PLACES_IN_A_POLL = 4
_BYTES_PER_SECOND = 4096
"""A loop that prints that it waits, or reads a flag, stays below this."""
_SHARE_OF_A_CORE = 0.04
_MEASURE_INTERVAL = 1.0
_CALLS_OUT = re.compile(r"(PRE)?CALL|BINARY_")
"""A thread that spins in Python is found at a jump, and not at one of these instructions."""


class Motion:
    """Owns the time of one rank's latest sign of work. Only the observer's thread calls it."""

    def __init__(self, thread: int) -> None:
        self.worked_at = 0.0
        """This is a time of `time.monotonic`."""
        self._thread = thread
        self._places: deque[tuple[Frame, ...]] = deque(maxlen=_PLACES_IN_A_POLL)
        self._totals: dict[str, float] = {}
        self._measured_at = 0.0

    def look(self, sample: Sample, idle: float) -> None:
        """Looks for a sign of work. `idle` is the time since the rank's last progress."""
        stack = stack_of(self._thread) if idle > _LOOK_AFTER else None
        if stack is None:
            self._places.clear()
            return
        if self._has_moved(stack):
            self.worked_at = sample.time
        seconds = sample.time - self._measured_at
        if seconds < _MEASURE_INTERVAL or sample.location.activity == "communicating":
            return
        before = self._totals
        task = task_of(self._thread)
        self._totals = _work_done(task, time.time() - idle)
        self._measured_at = sample.time
        busy = {name for name, total in self._totals.items() if total - before.get(name, total) > seconds}
        if not _computes(stack, sample, task):
            busy.discard("own CPU")
        if busy:
            self.worked_at = sample.time

    def _has_moved(self, stack: Stack) -> bool:
        places = self._places
        if places and stack.frames == places[-1]:
            return False
        is_beyond_a_poll = len(places) == places.maxlen and stack.frames not in places
        if stack.frames in places:
            places.remove(stack.frames)
        places.append(stack.frames)
        return is_beyond_a_poll or (len(places) > 1 and _is_in_torch(stack))


def _is_in_torch(stack: Stack) -> bool:
    if any(file.endswith("/torch/nn/modules/module.py") for file, _, _ in stack.frames):
        return True
    if "torch" not in sys.modules or activities.is_in_python(stack):
        return False
    # What could wait for a GPU, if there were one, is an operation on tensors.
    return activities.activity_of(stack, has_gpu=True, stands_still=True) == "synchronizing"


def _computes(stack: Stack, sample: Sample, task: Path) -> bool:
    """Returns whether the thread's CPU time is work. A loop or a wait that spins uses some too."""
    if sample.location.activity != "working" or sample.counters.gpu_is_pending or stack.code is None:
        return False
    instruction = dis.opname[stack.code.co_code[stack.offset]]
    is_call = instruction == "CACHE" or _CALLS_OUT.match(instruction) is not None
    return (is_call and not activities.is_in_python(stack)) or activities.sleeps_on_host(task)


def _work_done(task: Path, idle_since: float) -> dict[str, float]:
    """Returns totals that are scaled so that work makes them grow by more than 1 a second."""
    totals = {}
    for thread in threading.enumerate():
        if thread.ident and not is_ours(thread):
            totals[f"thread {thread.ident}"] = _bytes_moved(task_of(thread.ident)) / _BYTES_PER_SECOND
    with contextlib.suppress(OSError, psutil.Error):
        for each in psutil.Process().threads():
            if str(each.id) == task.name:
                totals["own CPU"] = (each.user_time + each.system_time) / _SHARE_OF_A_CORE
        children = [psutil.Process(int(pid)) for pid in (task / "children").read_text().split()]
        # Linux gives a process's start relative to a boot time that is rounded to seconds.
        for child in (child for child in children if child.create_time() > idle_since - 1):
            for process in [child, *child.children(recursive=True)]:
                totals[f"CPU {process.pid}"] = sum(process.cpu_times()[:4]) / _SHARE_OF_A_CORE
                totals[f"bytes {process.pid}"] = (
                    _bytes_moved(Path(f"/proc/{process.pid}")) / _BYTES_PER_SECOND
                )
    return totals


def _bytes_moved(task: Path) -> int:
    """Returns what a thread or process has read and written, or 0 if Linux does not tell."""
    with contextlib.suppress(OSError):
        return sum(map(int, re.findall(r"[rw]char: (\d+)", (task / "io").read_text())))
    return 0
