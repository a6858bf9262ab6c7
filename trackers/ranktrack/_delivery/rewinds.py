"""Holds back what a rewind has abandoned before a backend got it."""

from __future__ import annotations

import math
from typing import NamedTuple

from ranktrack._delivery.translate import Item
from ranktrack._journal.lines import JournalReader
from ranktrack._model.entries import RewindEntry, StartEntry
from ranktrack._model.history import Cut
from ranktrack._model.names import Names
from ranktrack._model.records import Distribution, Image, Media, Point, Record, Rows


class _Rewind(NamedTuple):
    attempt: int
    """Where the attempt that made it begins."""
    entry: RewindEntry
    keys: frozenset[str] | None


class Rewinds:
    """Those that the journal has from `offset` on, at this moment. `attempt` is where that one begins."""

    def __init__(self, journal: JournalReader, offset: int, attempt: int) -> None:
        self._found: list[_Rewind] = []
        for entry, begin, _ in journal.read(offset, with_points=False):
            if isinstance(entry, StartEntry):
                attempt = begin
            elif isinstance(entry, RewindEntry):
                keys = None if entry.keys is None else frozenset(entry.keys)
                self._found.append(_Rewind(attempt, entry, keys))

    def surviving(self, items: list[Item], names: Names) -> list[Item]:
        """For the records of one line, with their stored keys.

        Those salvaged from an attempt have the next one's first line.
        """
        for attempt, entry, keys in self._found:
            before = math.inf if items and items[0][0][0] <= attempt else entry.before
            if before is not None:
                cut = Cut(entry.step, before, entry.before_on_ranks if before < math.inf else ())
                items = [item for item in items if not _is_abandoned(item[1], cut, keys, names)]
        return items


def _is_abandoned(record: Record, cut: Cut, keys: frozenset[str] | None, names: Names) -> bool:
    """`keys` are those that go back, unless all do."""
    if not isinstance(record, Point | Rows | Image | Media | Distribution):
        return False
    before = cut.before
    if isinstance(record, Rows) and record.rows:
        before = dict(cut.before_on_ranks).get(record.rows[0]["rank"], before)
    if record.time >= before or (keys is not None and record.key not in keys):
        return False
    if isinstance(record, Point):
        return record.step > cut.step and not names.counts_own_steps(record.key)
    if isinstance(record, Rows):
        return any(row["step"] > cut.step for row in record.rows[:1])  # they share their step
    return record.step > cut.step
