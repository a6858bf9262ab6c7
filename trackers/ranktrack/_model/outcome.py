"""Which status a run gets: the first cause wins."""

from __future__ import annotations

from ranktrack._model.entries import CauseEntry
from ranktrack._model.records import Status

SIGNAL_WINDOW = 120.0
"""An end this soon after a signal that the program handled is put down to that signal."""


class Outcome:
    """Weighs the causes of one attempt."""

    def __init__(self) -> None:
        self.first: CauseEntry | None = None
        self._signals: dict[int, CauseEntry] = {}

    def add(self, cause: CauseEntry) -> None:
        if cause.handled:
            self._signals[cause.rank] = cause
        elif self.first is None or cause.time < self.first.time:
            self.first = cause

    @property
    def status(self) -> Status:
        return self.first.status if self.first else "finished"

    def vanished(self, rank: int, time: float) -> CauseEntry:
        """The cause for a rank that was last seen at `time` and left no word."""
        recent = [signal for signal in self._signals.values() if time - signal.time < SIGNAL_WINDOW]
        if recent:
            return CauseEntry("killed", "ended without a word after a signal", time, rank)
        return CauseEntry("failed", "vanished without a word: SIGKILL, a segfault or a lost node", time, rank)

    def if_writer_died(self, time: float) -> CauseEntry:
        return self.first or self.vanished(0, time)
