"""Watches for the finding that another rank leaves beside the journal while rank 0 is frozen."""

from __future__ import annotations

import math
import time
from pathlib import Path

from ranktrack._delivery.positions import Position
from ranktrack._delivery.translate import records_of
from ranktrack._journal import deputy_file
from ranktrack._journal.lines import JournalReader
from ranktrack._model.entries import FindingEntry
from ranktrack._model.records import Record

LOOK_EVERY = 0.9
"""Seconds. A little less than between two polls of the journal, so that each of those looks."""


class DeputyWatch:
    """Remembers how many versions it has seen, in memory only. The follower's thread calls it."""

    def __init__(self, folder: Path, journal: JournalReader, live_attempt: int | None) -> None:
        self._folder, self._journal, self._first_attempt = folder, journal, live_attempt or 0
        self._looked_at, self._seen = -math.inf, 0
        self._times_in_journal: dict[str, float] = {}
        self._searched_to = 0

    def news(self, position: Position) -> list[Record]:
        """Each version once, unless it is an earlier attempt's, or the journal has it or a newer one."""
        if time.monotonic() - self._looked_at < LOOK_EVERY or position.offset <= self._first_attempt:
            return []
        self._looked_at = time.monotonic()
        versions = deputy_file.read_all(self._folder)[self._seen :]
        self._seen += len(versions)
        return [
            record
            for entry in versions
            if entry.time >= (position.attempt_time or 0) and not self._is_in_journal(entry, position.attempt)
            for record in records_of(entry, self._folder, position.console)
        ]

    def _is_in_journal(self, finding: FindingEntry, attempt: int) -> bool:
        for entry, _, end in self._journal.read(max(attempt, self._searched_to), with_points=False):
            self._searched_to = end
            if isinstance(entry, FindingEntry):
                self._times_in_journal[entry.id] = entry.time
        return finding.time <= self._times_in_journal.get(finding.id, -math.inf)
