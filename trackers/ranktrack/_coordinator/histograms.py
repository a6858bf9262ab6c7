"""Merges the ranks' histograms. No I/O, and no clock of its own."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from ranktrack._coordinator.reducing.points import PATIENCE
from ranktrack._model import buckets
from ranktrack._model.entries import HistogramEntry

MAX_OPEN_BYTES = MAX_ARCHIVE_BYTES = 32 << 20
_OVERHEAD = 500  # what a histogram costs in memory beside its buckets

_Series = tuple[str, int]
"""A key, and how often its source had been rewound in this attempt."""
_Name = tuple[_Series, int]


@dataclass
class _Merged:
    id: int
    time: float
    parts: list[bytes] = field(default_factory=list)
    """Encoded buckets. `take` leaves one."""
    touched: float = 0.0

    @property
    def size(self) -> int:
        return _OVERHEAD + sum(map(len, self.parts))


class Histograms:
    """Owns the open histograms, and the latest whole ones for the ranks that come late.

    A histogram is whole once every rank has logged its key at a later step, or when nothing has been added
    for `PATIENCE`. Until then each change is written as a provisional entry, so that a crash loses none.
    """

    def __init__(self) -> None:
        self._open: OrderedDict[_Name, _Merged] = OrderedDict()  # the longest untouched first
        self._archive: OrderedDict[_Name, _Merged] = OrderedDict()
        self._open_bytes = self._archive_bytes = 0
        self._open_steps: defaultdict[_Series, set[int]] = defaultdict(set)
        self._reached: defaultdict[_Series, dict[int, int]] = defaultdict(dict)  # each rank's last step
        self._changed: dict[_Name, None] = {}
        self._moved: set[_Series] = set()
        self._ids = itertools.count()

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def add(self, part: HistogramEntry, step: int, now: float, rewinds: int = 0) -> None:
        series = part.key, rewinds
        name = series, step
        self._reached[series][part.rank] = step
        self._moved.add(series)
        if not part.buckets:
            return
        if (merged := self._open.pop(name, None)) is None:
            if merged := self._archive.pop(name, None):
                self._archive_bytes -= merged.size
            merged = merged or _Merged(next(self._ids), part.time)
            self._open_bytes += merged.size
        merged.parts.append(part.buckets)
        merged.touched = now
        self._open_bytes += len(part.buckets)
        self._open[name], self._changed[name] = merged, None
        self._open_steps[series].add(step)

    def take(self, world_size: int, now: float) -> list[HistogramEntry]:
        """The entries to write. With an infinite `now`, all become whole."""
        changed, self._changed = self._changed, {}
        for name in changed:
            if len((merged := self._open[name]).parts) > 1:
                self._open_bytes -= merged.size
                merged.parts = [buckets.merged(list(map(buckets.decoded, merged.parts))).encoded()]
                self._open_bytes += merged.size
        entries = []
        while self._moved:
            reached = self._reached[key := self._moved.pop()]
            passed = min(reached.values()) if len(reached) >= world_size else -math.inf
            entries += [self._close((key, step)) for step in list(self._open_steps[key]) if step < passed]
        while self._open:
            name, merged = next(iter(self._open.items()))
            if merged.touched > now - PATIENCE and self._open_bytes <= MAX_OPEN_BYTES:
                break
            entries.append(self._close(name))
        entries += [_entry(name, self._open[name], whole=False) for name in changed if name in self._open]
        return sorted(entries, key=lambda entry: entry.id)

    def _close(self, name: _Name) -> HistogramEntry:
        merged = self._archive[name] = self._open.pop(name)
        self._open_steps[name[0]].remove(name[1])
        self._open_bytes -= merged.size
        self._archive_bytes += merged.size
        while self._archive_bytes > MAX_ARCHIVE_BYTES:
            self._archive_bytes -= self._archive.popitem(last=False)[1].size
        return _entry(name, merged, whole=True)


def _entry(name: _Name, merged: _Merged, *, whole: bool) -> HistogramEntry:
    (key, _), step = name
    return HistogramEntry(key, step, merged.parts[0], merged.time, id=merged.id, whole=whole)
