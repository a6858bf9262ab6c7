"""A run whose name, id and backends are not settled yet."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ranktrack._coordinator.plan import RunPlan
from ranktrack._coordinator.storage import CLOSE_WAIT, Storage
from ranktrack._model.blocks import Block
from ranktrack._model.entries import ConsoleEntry, Logged
from ranktrack._model.messages import NewRun, NextSteps
from ranktrack._model.secrets import Masker
from ranktrack._runtime import Warnings

WAIT_AFTER_USE = 2.0
"""Seconds from the first result until it is settled. Rank 0's `start_run` may be on its way."""
LONGEST_WAIT = 1800.0


class Draft(Storage):
    """Stores a tentative run, so that a kill loses nothing, and keeps what it is given for the real one."""

    def __init__(self, plan: RunPlan, world_size: int, masker: Masker, warn: Warnings) -> None:
        # No restart may continue it, since it lacks the labels and a fork's history.
        unmarked = dataclasses.replace(plan, launch={}, parent=None)
        super().__init__(unmarked, world_size, masker, warn, tentative=True)
        self.labels: NewRun | None = None
        self.settles_at, self.is_used = time.monotonic() + LONGEST_WAIT, False
        self.printed: list[ConsoleEntry] = []
        """All ranks' output, for the tracker that may replace this one."""
        self._given: list[Callable[[Storage], None]] = []
        self._labelled_by = math.inf

    @property
    def run_id(self) -> str:
        """That of the real run. This one's folder may have another name."""
        return (self.labels and self.labels.run_id) or self.plan.run_id

    def label(self, rank: int, labels: NewRun) -> None:
        """The lowest rank's labels win, so after rank 0's there is nothing to wait for."""
        if rank == 0:
            self.settles_at = -math.inf
        if rank < self._labelled_by:
            self.labels, self._labelled_by = labels, rank

    def note_use(self, result_time: float | None) -> None:
        """A result, unlike a param, shows that the work has begun."""
        self.is_used = True
        if result_time is not None:
            self.settles_at = min(self.settles_at, result_time + WAIT_AFTER_USE)

    def add(self, entry: Logged) -> None:
        if isinstance(entry, ConsoleEntry):
            self.printed.append(entry)
        self._given.append(lambda storage: storage.add(entry))
        super().add(entry)

    def add_points(self, block: Block) -> None:
        self._given.append(lambda storage: storage.add_points(block))
        super().add_points(block)

    def add_system(self, values: Mapping[str, float], at: float | None = None) -> None:
        at = at or time.time()
        self._given.append(lambda storage: storage.add_system(values, at))
        super().add_system(values, at)

    def take_answers(self) -> list[NextSteps]:
        """None: only the real run knows its earlier attempts."""
        return []

    def store_file(self, name: str, write: Callable[[Path], object]) -> str:
        return self._staging.store_file(name, write)

    def settle(self, open_real: Callable[[], Storage]) -> Storage:
        """Replaces this run with the real one, which may need its folder."""
        self._writer.close(CLOSE_WAIT, discard=True)
        storage = open_real()
        storage._staging = self._staging
        for give in self._given:
            give(storage)
        return storage
