"""Finds the moment at which a source went back within one attempt, as a writer with `purge_step` does."""

from __future__ import annotations

import bisect
from collections import defaultdict

from msgspec.structs import replace

from ranktrack._model.entries import RewindEntry

WAIT_FOR_RANKS = 5.0


class Purges:
    """Each rank's Nth rewind of a source is the same one, and the earliest of their times is its moment.

    A point or histogram has the time of its first value, so none that a rank began after its rewind is older
    than that moment. A row or file is one rank's, and goes by that rank's own time.

    It owns the rewinds that wait for the other ranks. No I/O, and no clock of its own.
    """

    def __init__(self) -> None:
        self._times: defaultdict[str, dict[int, list[float]]] = defaultdict(dict)  # by source and rank
        self._waiting: dict[tuple[str, int], tuple[float, RewindEntry]] = {}  # by source and count
        self._ranks_with_records: set[int] = set()

    def add(self, entry: RewindEntry, source: str, before: float, now: float) -> None:
        """A rank that comes after the wait makes it due once more."""
        times = self._times[source].setdefault(entry.rank, [])
        times.append(before)
        self._waiting.setdefault((source, len(times)), (now + WAIT_FOR_RANKS, entry))

    def note_record(self, rank: int) -> None:
        """The rank has logged a row or a file."""
        self._ranks_with_records.add(rank)

    def count_before(self, source: str, rank: int, time: float) -> int:
        """How often the rank had rewound the source by then."""
        return bisect.bisect(self._times[source].get(rank, ()), time)

    def take(self, now: float) -> list[RewindEntry]:
        found = []
        for source, count in [name for name, (due, _) in self._waiting.items() if due <= now]:
            _, entry = self._waiting.pop((source, count))
            times = {rank: own[count - 1] for rank, own in self._times[source].items() if len(own) >= count}
            own_times = tuple((rank, times[rank]) for rank in sorted(self._ranks_with_records & times.keys()))
            found.append(replace(entry, before=min(times.values()), before_on_ranks=own_times))
        return found
