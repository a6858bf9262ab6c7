"""A safety copy for a process that waits for its group to learn its rank, and would lose all to SIGKILL."""

from __future__ import annotations

import time

from ranktrack._api.routes.coordinators import Coordinators
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._worker.channel import Channel
from ranktrack._worker.intake import Intake

_START_AFTER = 0.3  # seconds after the first metric; most groups are there sooner


class TentativeRun:
    """Stores all that goes into `channel` as a run of its own. The worker's thread calls it."""

    def __init__(self, coordinators: Coordinators, intake: Intake) -> None:
        self.channel = Channel(intake.buffer.keys, lambda text, topic: None)
        self.channel.open()
        self.channel.continue_from({})
        self._coordinators, self._intake = coordinators, intake
        self._coordinator: Coordinator | None = None

    def notify(self, *, hurry: bool) -> None:
        first = self._intake.first_logged
        if self._coordinator is None and first and time.time() - first > _START_AFTER:
            self._coordinator = self._coordinators.make(self.channel.outbox, tentative=True)
            self._coordinator.start()
        if self._coordinator:
            self._coordinator.notify(hurry=hurry)

    def discard(self) -> None:
        if self._coordinator:
            self._coordinator.discard()
