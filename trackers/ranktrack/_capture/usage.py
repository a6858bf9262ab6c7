"""Reads one rank's use of memory and disks, and follows how it grows."""

from __future__ import annotations

import math
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import psutil

from ranktrack._capture.cgroups import MemoryLimits, read
from ranktrack._capture.disks import Attempt, Disks, Places
from ranktrack._model.growth import Trend
from ranktrack._model.resources import Gauge

T = TypeVar("T")

_USUAL_SHARE = 3e-5
_URGENT_SHARE = 0.01
"""A costly reading may take the first share of a core, and the second while its resource is filling up."""
_NOTABLE = 0.1
"""A change by this share of the room, or of the rank's own use, is worth a closer look and a report."""
_LEAST_BYTES = 16 << 20


def own_memory() -> tuple[int, int]:
    """Returns this process's memory without mapped files, and the size of its address space."""
    pages = read(Path("/proc/self/statm")).split()
    if not pages:
        info = psutil.Process().memory_info()
        return info.rss, info.vms
    size, resident, of_files = (int(count) * resource.getpagesize() for count in pages[:3])
    return resident - of_files, size


def workers_memory(pid: int) -> int:
    """Returns the bytes that only a process's descendants hold, such as the pages that they have copied.

    The kernel walks over all of their pages for this, which takes milliseconds for each gigabyte.
    """
    total = 0
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in read(children).split():
            _, _, rest = read(Path(f"/proc/{child}/smaps_rollup")).partition("Private_Dirty:")
            total += int(rest.split()[0]) * 1024 + workers_memory(int(child)) if rest else 0
    return total


def has_grown(before: int, now: int) -> bool:
    return now - before > max(_NOTABLE * before, _LEAST_BYTES)


class _Rationed(Generic[T]):
    """Keeps a costly reading, and repeats it the more rarely the longer it has taken."""

    def __init__(self, measure: Callable[[], T], value: T) -> None:
        self._measure = measure
        self._measured_at = -math.inf
        self._cost = 0.0
        self.is_urgent = False
        self.value = value

    def refresh(self, now: float) -> None:
        if (now - self._measured_at) * (_URGENT_SHARE if self.is_urgent else _USUAL_SHARE) > self._cost:
            began = time.thread_time()
            self.value = self._measure()
            self._cost = time.thread_time() - began
            self._measured_at = now
            self.is_urgent = False


class UsageMeter:
    """Owns a rank's gauges and their trends. Only the sampler's thread calls it.

    The rank that leads a node follows the likely disks, and every rank those that it is seen to write to.
    """

    def __init__(self, places: Places, attempt: Attempt, *, leads_node: bool) -> None:
        self._limits = MemoryLimits()
        self._disks = Disks(places.root, attempt)
        self._places = places if leads_node else None
        self._workers = _Rationed(lambda: workers_memory(os.getpid()), 0)
        self._files = _Rationed[dict[str, int]](
            lambda: self._disks.scan_open_files(with_console=leads_node), {}
        )
        self._trends: dict[str, Trend] = {}
        self._latest: dict[str, Gauge] = {}
        self._reported: dict[str, Gauge] = {}
        self._least_rooms: dict[str, int] = {}
        self.is_filling = False
        """Whether the last reading found some resource notably fuller than ever."""

    def find_limits(self) -> None:
        """Looks again for the control groups' limits, which may be changed while a job runs."""
        self._limits = MemoryLimits()

    def read(self, gpu: Gauge | None, *, judge: bool, is_last: bool) -> None:
        now = time.monotonic()
        self.is_filling = False
        if self._places:
            self._disks.follow_likely(self._places.cwd, self._places.words)
            self._places = None

        used, limit = self._limits.tightest()
        self._workers.is_urgent |= self._is_pressed("host_memory", limit - used)
        if not is_last:
            self._workers.refresh(now)
        memory, address_space = own_memory()
        gauges = [Gauge("host_memory", used, limit, memory + self._workers.value)]
        most, _ = resource.getrlimit(resource.RLIMIT_AS)
        if most != resource.RLIM_INFINITY:
            gauges.append(Gauge("address_space", address_space, most, address_space))
        if gpu:
            gauges.append(gpu)

        self._files.refresh(now)
        for disk in self._disks.read(self._files.value):
            self._files.is_urgent |= self._is_pressed(disk.key, disk.limit - disk.used)
            gauges.append(disk)

        for gauge in gauges:
            self._latest[gauge.key] = gauge
            if gauge.key not in self._trends:
                self._trends[gauge.key] = Trend()
            self._trends[gauge.key].add(now, gauge, judge=judge)

    @property
    def has_news(self) -> bool:
        """Whether the last reading differs notably from the last report."""
        for key, gauge in self._latest.items():
            before = self._reported.get(key)
            if not before or before.shortage != self._trends[key].shortage:
                return True
            if has_grown(before.own, gauge.own):
                return True
            if abs(gauge.used - before.used) > _NOTABLE * (before.limit - before.used):
                return True
        return False

    def report(self) -> tuple[Gauge, ...]:
        self._reported = {key: self._trends[key].described(gauge) for key, gauge in self._latest.items()}
        return tuple(self._reported.values())

    def _is_pressed(self, key: str, room: int) -> bool:
        """Notes a resource's room, and returns whether it matters now who uses it."""
        if room < (1 - _NOTABLE) * self._least_rooms.setdefault(key, room):
            self._least_rooms[key] = room
            self.is_filling = True
            return True
        return key in self._trends and self._trends[key].shortage is not None
