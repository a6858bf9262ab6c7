"""Decides how an attempt ended, from the causes that its ranks have reported.

When one rank fails, the launcher kills the others, and they report that too. So the earliest cause counts.
The coordinator and the journal's readers both use this, and therefore agree.
"""

from __future__ import annotations

from ranktrack._model.entries import CauseEntry
from ranktrack._model.records import Status

SIGNAL_WINDOW = 120.0
"""An end within this many seconds of a signal that the program handled is put down to that signal."""


class Outcome:
    """Owns the earliest cause of one attempt, and each rank's latest signal that the program handled."""

    def __init__(self) -> None:
        self.first: CauseEntry | None = None
        self._signals: dict[int, CauseEntry] = {}

    def add(self, cause: CauseEntry) -> None:
        """Notes a cause. A handled signal ends nothing by itself, but may explain a later death."""
        if cause.handled:
            self._signals[cause.rank] = cause
        elif self.first is None or cause.time < self.first.time:
            self.first = cause

    @property
    def status(self) -> Status:
        return self.first.status if self.first else "finished"

    def vanished(self, rank: int, time: float) -> CauseEntry:
        """Returns the cause for a rank that was last seen at `time` and left no word."""
        recent = [signal for signal in self._signals.values() if time - signal.time < SIGNAL_WINDOW]
        if recent:
            return CauseEntry("killed", "ended without a word after a signal", time, rank)
        return CauseEntry("failed", "vanished without a word: SIGKILL, a segfault or a lost node", time, rank)

    def if_writer_died(self, time: float) -> CauseEntry:
        """Returns the cause that holds if rank 0 dies at `time` without writing the run's end."""
        return self.first or self.vanished(0, time)
