"""Holds back what a rewind has abandoned before a backend got it."""

from __future__ import annotations

from ranktrack._delivery.translate import Item
from ranktrack._journal.lines import JournalReader
from ranktrack._model.entries import RewindEntry, StartEntry
from ranktrack._model.history import counts_own_steps
from ranktrack._model.records import Distribution, Image, Media, Point, Record, Rows


class Rewinds:
    """Those that the journal has from `offset` on, at this moment. `attempt` is where that one begins."""

    def __init__(self, journal: JournalReader, offset: int, attempt: int) -> None:
        self._found: list[tuple[int, int]] = []
        for entry, begin, _ in journal.read(offset, with_points=False):
            if isinstance(entry, StartEntry):
                attempt = begin
            elif isinstance(entry, RewindEntry):
                self._found.append((attempt, entry.step))

    def surviving(self, items: list[Item]) -> list[Item]:
        """For the records of one line. Those salvaged from an attempt have the next one's first line."""
        steps = [step for attempt, step in self._found if items and items[0][0][0] <= attempt]
        if not steps:
            return items
        kept_to = min(steps)
        return [item for item in items if not _is_beyond(item[1], kept_to)]


def _is_beyond(record: Record, step: int) -> bool:
    if isinstance(record, Point):
        return record.step > step and not counts_own_steps(record.key)
    if isinstance(record, Rows):
        return any(row["step"] > step for row in record.rows[:1])  # they share their step
    return isinstance(record, Image | Media | Distribution) and record.step > step
