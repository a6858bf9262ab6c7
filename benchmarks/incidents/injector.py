"""Brings a plan's fault about inside one rank, and writes the truth into the job's ledger."""

from __future__ import annotations

import ctypes
import gc
import itertools
import os
import queue
import random
import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from .endings.faults import Hoard, deadly_calls
from .outcome import LEDGER_FILE, Event, append_line, read_ledger
from .plans import DATA_PLACES, KINDS_WITH_A_PLACE, Plan

Call = Callable[[], object]

LAYERS = 2
"""The model has this many blocks, so a fault in one is reached this often for each microbatch."""
COLLECT_EVERY = 10
"""A rank that collects garbage does so once in this many steps."""
_FOR_EVER = 3600
_CREEP_SECONDS = 30
"""A creeping slowdown has its size after this time, and grows on."""
_OVERHEAD = 1.1
"""Jitter and real work make a step up to this much longer than its plan says."""

_libc = ctypes.PyDLL(None)  # Unlike CDLL, it keeps the GIL during a call.


class Injector:
    """Tells the workload what to do wrong. On a rank without the fault, that is nothing.

    The training thread calls it, and so does autograd's while that one waits. A loader's worker has a copy.
    """

    def __init__(self, plan: Plan, rank: int) -> None:
        self._plan = plan
        self._rank = rank
        self._fault = plan.fault if plan.fault and rank in plan.fault.ranks else None
        self._step = 0
        self._has_drained = False
        self._has_begun = False
        self._is_worker = False
        self._healthy_starts = deque[float](maxlen=8)
        self._delayed_step = -1
        self._delay_ended = 0.0
        self._began = 0.0
        self._hoard: Hoard | None = None
        self.losses = deque[torch.Tensor](maxlen=10)
        """The trainer puts its latest losses here, so that a bad batch can be measured by them."""

    def start_step(self, step: int) -> None:
        """Is called by the training thread before each step, and once after the last."""
        self._move_to(step)
        if not self._is_due or self._has_drained:
            return
        # A job with a backlog would go on for many seconds as if it were healthy. Times are to be counted
        # from when the fault takes effect, so the backlog is worked off first.
        self._has_drained = True
        if self._plan.backend == "nccl":
            torch.cuda.current_stream().synchronize()
        if self._plan.workers and self._fault.place in DATA_PLACES and self._fault.kind != "death":
            self._begin()
        elif self._fault.way == "sigstop" and not self._fault.place:
            # A signal comes at any point of the step, inside a collective too.
            threading.Timer(random.uniform(0, self._plan.step_seconds), self._stop).start()

    def start_batch(self, step: int) -> None:
        """Is called before each batch is made. A worker makes it several steps before it is used."""
        if not torch.utils.data.get_worker_info():
            return
        self._is_worker = True
        self._move_to(step)
        if self._is_due and self._fault.kind == "stall" and self._fault.place in DATA_PLACES:
            # A worker that holds the GIL cannot hand over its earlier batches, so it lets them be used first.
            while not any(event.what == "fault" for event in read_ledger(Path())):
                time.sleep(0.1)

    def strikes(self, way: str) -> bool:
        """Returns whether a fault of this way has been reached."""
        if not self._is_due or self._fault.way != way:
            return False
        self._begin()
        return True

    def strikes_once(self, way: str) -> bool:
        return not self._has_begun and self.strikes(way)

    def extra_error(self) -> float:
        """Returns how wrong the labels must be for the loss to grow by the fault's size."""
        usual = torch.stack(list(self.losses)).mean().item()
        return (usual * (self._fault.size - 1)) ** 0.5

    def extra_kernel_seconds(self, seconds: float) -> float:
        """Returns how much longer a kernel takes than the `seconds` that it should."""
        if not self.strikes("gpu"):
            return 0.0
        if self._fault.kind == "stall":
            return _FOR_EVER
        per_step = self._plan.microbatch_seconds(self._rank) * self._plan.microbatches
        return self._delay_seconds() * seconds / per_step

    def calls(self, place: str) -> Iterable[Call]:
        """Returns what the function `place` is to call.

        None of it is Python code of ours, so `place` is the job's innermost frame while it waits or spins.
        """
        if not self._is_due or self._fault.place != place:
            return ()
        way = self._fault.way
        if self._fault.kind == "death" and not self._has_begun:
            self._has_begun = True
            record_fault(Path(), self._rank)
            return deadly_calls(way, self._plan)
        if self._fault.kind == "resource":
            self._begin()
            self._hoard = self._hoard or Hoard(self._fault)
            return [self._hoard.grow]
        if self._fault.kind not in KINDS_WITH_A_PLACE:
            return ()
        if way == "queued_broadcast":
            return [partial(dist.broadcast, torch.empty(3, device="cuda"), 0)] * self.strikes_once(way)
        self._begin()
        if self._fault.kind == "stall":
            return itertools.repeat(_endless(way))
        if way in ("gc", "c_call"):
            is_pausing = (self._step - self._fault.step) % COLLECT_EVERY == 0
            return [holding_the_gil(way, self._delay_seconds() * COLLECT_EVERY)] if is_pausing else []
        seconds = self._seconds_of_this_call(place)
        return _spinning(seconds) if way == "spin" else [partial(time.sleep, seconds)]

    @property
    def _is_due(self) -> bool:
        return self._fault is not None and self._step >= self._fault.step

    def _move_to(self, step: int) -> None:
        self._step = step
        if not self._is_due:
            self._healthy_starts.append(time.monotonic())

    def _healthy_seconds(self) -> float:
        """Returns the length of a step without the fault. A busy machine may make it longer than planned."""
        planned = self._plan.step_seconds * _OVERHEAD
        if self._fault.kind == "slowdown":  # The ranks must agree, or one would be a straggler.
            return planned
        measured = [end - start for start, end in itertools.pairwise(self._healthy_starts)]
        return max(planned, statistics.median(measured)) if measured else planned

    def _delay_seconds(self) -> float:
        """Returns what to add to each step. A straggler's size is its share of the result."""
        if self._fault.kind == "slowdown":
            progress = (time.monotonic() - self._began) / _CREEP_SECONDS if self._fault.way == "creep" else 1
            return self._healthy_seconds() * (self._fault.size - 1) * progress
        return self._healthy_seconds() * self._fault.size / (1 - self._fault.size)

    def _seconds_of_this_call(self, place: str) -> float:
        """Returns a straggling host's delay in one call of `place`.

        The GPU's work, a prefetched batch or a pipeline's bubble may hide a delay. So the first call of a
        step also lasts until a whole slowed step has passed since the previous one.
        """
        seconds = self._delay_seconds()
        slowed_step = self._healthy_seconds() + seconds
        if place in ("forward", "scale_gradient"):
            seconds /= LAYERS * self._plan.microbatches
        if self._step != self._delayed_step:
            now = time.monotonic()
            seconds = max(seconds, self._delay_ended + slowed_step - now)
            self._delayed_step = self._step
            self._delay_ended = now + seconds
        return seconds

    def _begin(self) -> None:
        if not self._has_begun and not self._is_worker:
            record_fault(Path(), self._rank)
            self._began = time.monotonic()
        self._has_begun = True

    def _stop(self) -> None:
        self._begin()
        os.kill(os.getpid(), signal.SIGSTOP)


def record_fault(folder: Path, rank: int) -> None:
    append_line(folder / LEDGER_FILE, Event("fault", rank, time.time()))


def holding_the_gil(way: str, seconds: float) -> Call:
    """Returns a call that holds the GIL without using the CPU. With "gc", it does so in a real collection."""
    hold = partial(_libc.usleep, int(seconds * 1e6))
    if way != "gc":
        return hold
    garbage = type("Garbage", (), {"__del__": staticmethod(hold)})()
    garbage.cycle = garbage
    return gc.collect


def _spinning(seconds: float) -> Iterator[Call]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield partial(sum, range(20_000))


def _endless(way: str) -> Call:
    """Returns a call that never returns, at the latest when it is repeated."""
    return {
        "sleep": partial(time.sleep, _FOR_EVER),
        "lock": threading.Lock().acquire,
        "queue": queue.Queue().get,
        "spin": partial(sum, range(20_000)),
        "pipe": partial(os.read, os.pipe()[0], 1),
        "c_sleep": partial(_libc.sleep, _FOR_EVER),
        "c_mutex": partial(_libc.pthread_mutex_lock, ctypes.create_string_buffer(64)),
        "sigstop": partial(os.kill, os.getpid(), signal.SIGSTOP),
        "barrier": dist.barrier,
        "broadcast": partial(dist.broadcast, torch.zeros(3), 0),
    }[way]
