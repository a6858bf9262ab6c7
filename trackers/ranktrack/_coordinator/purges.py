"""Finds the moment at which a source went back within one attempt, as a writer with `purge_step` does."""

from __future__ import annotations

import bisect
from collections import defaultdict

from msgspec.structs import replace

from ranktrack._model.entries import RewindEntry

WAIT_FOR_RANKS = 5.0


class Purges:
    """Each rank's Nth rewind of a source is the same one, and the earliest of their times is its moment.

    A point has the time of its first value. So no point that any rank began after its rewind is older than
    that moment. It owns the rewinds that wait for the other ranks. No I/O, and no clock of its own.
    """

    def __init__(self) -> None:
        self._times: defaultdict[tuple[str, int], list[float]] = defaultdict(list)  # by source and rank
        self._waiting: dict[tuple[str, int], tuple[float, RewindEntry]] = {}  # by source and count
        self._counts: dict[str, int] = {}

    def add(self, entry: RewindEntry, source: str, before: float, now: float) -> None:
        times = self._times[source, entry.rank]
        times.append(before)
        if len(times) > self._counts.get(source, 0):
            self._counts[source] = len(times)
            self._waiting[source, len(times)] = now + WAIT_FOR_RANKS, entry
        elif waiting := self._waiting.get((source, len(times))):
            due, first = waiting
            self._waiting[source, len(times)] = (
                due,
                replace(first, before=min(before, first.before or before)),
            )

    def count_before(self, source: str, rank: int, time: float) -> int:
        """How often the rank had rewound the source by then."""
        return bisect.bisect(self._times.get((source, rank), ()), time)

    def take(self, now: float) -> list[RewindEntry]:
        due = [name for name, (at, _) in self._waiting.items() if at <= now]
        return [self._waiting.pop(name)[1] for name in due]
