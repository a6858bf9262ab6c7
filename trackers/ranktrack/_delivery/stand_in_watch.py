"""Watches for the finding that another rank leaves beside the journal while rank 0 is frozen."""

from __future__ import annotations

import math
import time
from pathlib import Path

from ranktrack._delivery.positions import Position
from ranktrack._delivery.translate import records_of
from ranktrack._journal import stand_in
from ranktrack._journal.lines import JournalReader
from ranktrack._model.entries import FindingEntry
from ranktrack._model.records import Record

LOOK_EVERY = 0.9
"""Seconds. A little less than between two polls of the journal, so that each of those looks."""


class StandInWatch:
    """Remembers the last version, in memory only. The follower's thread calls it."""

    def __init__(self, folder: Path, journal: JournalReader, live_attempt: int | None) -> None:
        self._folder, self._journal, self._first_attempt = folder, journal, live_attempt or 0
        self._last: FindingEntry | None = None
        self._looked_at = -math.inf
        self._ids_in_journal: set[str] = set()
        self._searched_to = 0

    def news(self, position: Position) -> list[Record]:
        """Each version once, unless it is an earlier attempt's or rank 0 has since taken the finding over."""
        if time.monotonic() - self._looked_at < LOOK_EVERY or position.offset <= self._first_attempt:
            return []
        self._looked_at, entry = time.monotonic(), stand_in.read(self._folder)
        if entry is None or entry == self._last:
            return []
        self._last = entry
        if entry.time < (position.attempt_time or 0) or self._is_in_journal(entry, position.attempt):
            return []
        return records_of(entry, self._folder, position.console)

    def _is_in_journal(self, finding: FindingEntry, attempt: int) -> bool:
        for entry, _, end in self._journal.read(max(attempt, self._searched_to), with_points=False):
            self._searched_to = end
            if isinstance(entry, FindingEntry):
                self._ids_in_journal.add(entry.id)
        return finding.id in self._ids_in_journal
