"""The thread that samples the job's share of a node, and each rank's use of it.

A node's sample becomes the keys under `system/`. A rank's `Usage` is evidence for the diagnosis.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ranktrack._capture.cgroups import CgroupUsage
from ranktrack._capture.disks import Places
from ranktrack._capture.gpus import Gpus, sees_one_gpu
from ranktrack._capture.usage import UsageMeter, has_grown, own_memory
from ranktrack._model.messages import SystemSample
from ranktrack._model.resources import Usage
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Wakeup, start_thread, wait_until
from ranktrack._runtime.warnings import Warnings

T = TypeVar("T")

_TICKS_PER_ROUND = 6
"""A rank reports at least once in so many ticks."""
_QUICK_TICK = 1.0
"""While something fills up, it is read this often, so that a sudden death leaves a recent reading."""
_STUCK_SECONDS = 2.0
_LAST_READING_SECONDS = 0.25
_GPUS = "GPUs"


def node_name() -> str:
    """Name this node. Containers on two nodes may share a host name, so the launcher's number is added."""
    number = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or ""
    return f"{socket.gethostname()}/{number}"


class _Replaced(BaseException):
    """Ends a thread that comes back from a call after another has taken its place."""


class HardwareSampler:
    """Owns the thread that samples, and calls `report` on it. The worker's thread calls the public methods.

    A GPU's driver or a file system can block for good. The thread is then left behind and replaced, and its
    successor leaves out whatever still blocks.
    """

    def __init__(
        self,
        report: Callable[[SystemSample | Usage], None],
        warn: Warnings,
        places: Places,
        *,
        system_metrics: bool,
        diagnose: bool,
    ) -> None:
        self._report = report
        self._warn = warn
        self._places = places
        self._system_metrics = system_metrics
        self._diagnose = diagnose
        self._wakeup = Wakeup()
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self._leads_node = False
        self._poll_due = 0.0
        self._most_memory = 0
        self._calls: dict[str, tuple[threading.Thread, float]] = {}
        """For each call that may block and has not returned, this has its thread and when it began."""

        # Only the sampling thread touches these.
        self._ticks = 0
        self._tick_due = 0.0
        self._hardware: dict[str, float] = {}
        self._reported = Usage()

    def update(self, *, leads_node: bool) -> None:
        """Starts the sampling, replaces a stuck thread, and asks for a reading if this process has grown."""
        now = time.monotonic()
        if now < self._poll_due or self._is_stopped:
            return
        self._poll_due = now + _QUICK_TICK
        if not self._thread:
            self._leads_node = leads_node
            if self._diagnose or self._has_hardware:
                self._tick_due = now + timeouts.HARDWARE_FIRST_SAMPLE
                self._start()
            return
        calls = list(self._calls.values())
        if any(thread is self._thread and now > began + _STUCK_SECONDS for thread, began in calls):
            self._start()
        with contextlib.suppress(OSError):  # The process may be out of descriptors.
            memory = own_memory()[0] if self._diagnose else 0
            if has_grown(self._most_memory, memory):
                self._most_memory = memory
                self._wakeup.wake()

    def stop(self) -> None:
        """Waits briefly for a last reading, which may say why the rank is ending."""
        self._is_stopped = True
        self._wakeup.wake()
        thread = self._thread
        if thread and self._diagnose:
            wait_until(lambda: not thread.is_alive(), _LAST_READING_SECONDS)

    @property
    def _has_hardware(self) -> bool:
        return self._leads_node or sees_one_gpu()

    @functools.cached_property
    def _node(self) -> CgroupUsage | None:
        return CgroupUsage() if self._leads_node else None

    @functools.cached_property
    def _gpus(self) -> Gpus:
        return Gpus(watches_all=self._leads_node)

    @functools.cached_property
    def _meter(self) -> UsageMeter:
        return UsageMeter(self._places, self._attempt, leads_node=self._leads_node)

    def _start(self) -> None:
        self._thread = start_thread("hardware", self._run, self._warn)

    def _run(self) -> None:
        with self._warn.on_error("sampling the hardware"):
            _ = self._node  # The first CPU load is that since now.
        pause = self._tick_due - time.monotonic()
        is_last = False
        while not is_last:
            try:
                with self._warn.on_error("sampling the hardware"):
                    self._wakeup.sleep(0 if self._is_stopped else max(pause, 0))
                    is_last = self._is_stopped
                    pause = _QUICK_TICK  # An error must not make this loop spin.
                    pause = self._read(is_last=is_last)
            except _Replaced:
                return

    def _read(self, *, is_last: bool) -> float:
        """Takes one reading, and returns the seconds until the next."""
        now = time.monotonic()
        is_tick = now >= self._tick_due and not is_last
        is_round = is_tick and self._ticks % _TICKS_PER_ROUND == 0
        if is_tick:
            # The ranks tick together, so that they report a shortage together.
            tick = timeouts.HARDWARE_TICK
            self._tick_due = now + 1.5 * tick - (time.time() + tick / 2) % tick
            self._ticks += 1
        if self._has_hardware and (is_round or (is_tick and self._system_metrics)):
            self._sample_hardware()
        if self._diagnose:
            self._read_usage(is_tick=is_tick, is_round=is_round, is_last=is_last)
        is_filling = self._diagnose and self._meter.is_filling
        return min(self._tick_due - time.monotonic(), _QUICK_TICK if is_filling else math.inf)

    def _sample_hardware(self) -> None:
        sample = self._node.sample() if self._node else {}
        sample |= self._attempt(_GPUS, lambda: self._gpus.sample(if_in_use=not self._system_metrics)) or {}
        self._hardware = {name: round(value, 1) for name, value in sample.items()}
        if sample and self._system_metrics:
            self._report(SystemSample(sample))

    def _read_usage(self, *, is_tick: bool, is_round: bool, is_last: bool) -> None:
        gpus = self._gpus
        memory = self._attempt(_GPUS, lambda: gpus.memory(look_again=is_round))
        faults = self._attempt(_GPUS, gpus.faults) or self._reported.faults
        if is_round:
            self._meter.find_limits()
        self._meter.read(memory, judge=is_tick, is_last=is_last)
        if is_round or is_last or self._meter.has_news or faults != self._reported.faults:
            self._reported = Usage(
                time=round(time.time(), 1),
                gauges=self._meter.report(),
                gpu=gpus.own.uuid if gpus.own else None,
                faults=faults,
                hardware=self._hardware,
            )
            self._report(self._reported)

    def _attempt(self, name: str, call: Callable[[], T], /) -> T | None:
        """Makes a call that may block for good, unless an earlier one of that name still does."""
        if name in self._calls:
            return None
        thread = threading.current_thread()
        began = time.monotonic()
        self._calls[name] = (thread, began)
        try:
            result = call()
        except OSError:
            result = None
        finally:
            del self._calls[name]
        if thread is not self._thread and time.monotonic() > began + _STUCK_SECONDS:
            raise _Replaced
        return result
