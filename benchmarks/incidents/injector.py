"""Brings a plan's fault about, inside one rank."""

from __future__ import annotations

import ctypes
import itertools
import os
import queue
import random
import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from .plans import Plan

BEGAN = "began"  # a file in the job's folder, with the time at which the fault began


class Injector:
    """Does nothing on a rank without the fault."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self._fault = plan.fault if plan.fault and plan.fault.rank == rank else None
        self._plan = plan
        self._began = False
        self._loop_start: float | None = None
        self._step_starts = deque[float](maxlen=8)

    def start_step(self) -> None:
        self._step_starts.append(time.monotonic())
        self._loop_start = self._loop_start or time.monotonic()

    def strikes(self, name: str, way: str | None = None, *, once: bool = False) -> float | None:
        """The size of the fault, if it is this one and is due."""
        fault = self._fault
        if not fault or fault.name != name or way not in (None, fault.way) or (once and self._began):
            return None
        if not self._is_due():
            return None
        self._begin()
        return fault.size or 1.0

    def calls(self, place: str, per_step: int = 1) -> Iterable[Callable[[], object]]:
        """What the function `place` is to call.

        None of it is Python code of ours, so `place` is the job's innermost frame while it waits or spins.
        """
        fault = self._fault
        if not fault or fault.place != place or not self._is_due():
            return ()
        if fault.way == "sigstop" and fault.name == "stopped":
            self._fault = None  # A signal comes at any point of the step, inside a collective too.
            threading.Timer(random.uniform(0, self._plan.step_seconds), self._stop).start()
            return ()
        self._begin()
        if fault.name != "straggler":
            return itertools.repeat(_endless(fault.way))
        seconds = fault.size * self._step_seconds() / per_step
        if fault.way == "sleep":
            return [partial(time.sleep, seconds)]
        is_early = (time.monotonic() + seconds).__gt__
        return (partial(sum, range(2000)) for _ in itertools.takewhile(is_early, iter(time.monotonic, None)))

    def _step_seconds(self) -> float:
        """As measured, with the delay, so that the share is right on a busy machine too."""
        steps = [end - start for start, end in itertools.pairwise(self._step_starts)]
        return statistics.median(steps) if len(steps) >= 3 else self._plan.step_seconds

    def _is_due(self) -> bool:
        if not self._fault.after:
            return True
        # The first steps have collectives of their own, and may be slow.
        return len(self._step_starts) > 3 and time.monotonic() - self._loop_start >= self._fault.after

    def _begin(self) -> None:
        if not self._began:
            self._began = True
            draft = Path(f"{BEGAN}.draft")
            draft.write_text(repr(time.time()))
            draft.rename(BEGAN)

    def _stop(self) -> None:
        self._begin()
        os.kill(os.getpid(), signal.SIGSTOP)


def _endless(way: str) -> Callable[[], object]:
    """A call that never returns, at the latest when it is repeated."""
    libc = ctypes.PyDLL(None)  # unlike CDLL, it keeps the GIL
    return {
        "sleep": partial(time.sleep, 3600),
        "lock": threading.Lock().acquire,
        "queue": queue.Queue().get,
        "spin": partial(sum, range(2000)),
        "pipe": partial(os.read, os.pipe()[0], 1),
        "c_sleep": partial(libc.sleep, 3600),
        "c_mutex": partial(libc.pthread_mutex_lock, ctypes.create_string_buffer(64)),
        "sigstop": partial(os.kill, os.getpid(), signal.SIGSTOP),
        "barrier": dist.barrier,
        "broadcast": partial(dist.broadcast, torch.zeros(3), 0),
    }[way]
