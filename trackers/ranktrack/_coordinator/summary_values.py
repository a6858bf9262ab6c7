"""Writes the keys' best and last values now and then, for the backends' summaries."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence

from ranktrack._coordinator.best import BestValues
from ranktrack._coordinator.last import LastValues
from ranktrack._coordinator.run_keys import RunKeys
from ranktrack._journal import segments
from ranktrack._journal.replay import Replay
from ranktrack._model import cells
from ranktrack._model.blocks import Block
from ranktrack._model.definitions import best_name
from ranktrack._model.entries import BestEntry, DefinitionEntry, LastEntry, Line
from ranktrack._model.history import last_name
from ranktrack._model.secrets import process_masker
from ranktrack._model.sources import TRACKER

BEST_EVERY, LAST_EVERY = 5.0, 30.0


class SummaryValues:
    """Owns when they are due, and which names an annotation has taken. The coordinator's thread calls it."""

    def __init__(self, write: Callable[[Line], object], keys: RunKeys) -> None:
        self._write = write
        self._best, self._last = BestValues(keys), LastValues()
        self._best_due = self._last_due = -math.inf
        self._annotated: set[str] = set()
        self._follows_last = False

    def resume(self, history: Replay, rewound: Sequence[str]) -> None:
        """`rewound` has the keys with abandoned points, as for `rewind`."""
        self._follows_last = True
        keys = list(history.metrics.keys)
        self._annotated = set(history.contents.annotated)
        self._last.follow(rewound, history.metrics.last())
        self._best.resume(history.contents.definitions, keys, lambda: segments.totals(history.pages(keys)))

    def rewind(self, history: Replay, rewound: Sequence[str]) -> None:
        self._best_due = self._last_due = -math.inf
        self._last.follow(rewound, history.metrics.last())
        self._best.rewind(rewound, lambda: segments.totals(history.pages(list(history.metrics.keys))))

    def purge(self, keys: Iterable[str]) -> None:
        self._follows_last = True
        self._last.follow_purged(keys)

    def define(self, definition: DefinitionEntry) -> None:
        self._best.define(definition)
        self._best_due = -math.inf

    def leave_annotated(self, names: Iterable[str]) -> None:
        self._annotated.update(names)

    def add(self, block: Block) -> None:
        if block.whole:
            self._best.add(block)
        if self._follows_last:
            self._last.add(block)

    def write_due(self, now: float) -> None:
        if now >= self._best_due:
            self._write_best()
        if now >= self._last_due:
            self._write_last()

    def _is_annotated(self, name: str) -> bool:
        """Of the tracker's keys, only metrics have its id."""
        return name.removeprefix(TRACKER) in self._annotated

    def _write_best(self) -> None:
        changes = self._best.take_changes()
        if keys := [key for key in changes if not self._is_annotated(best_name(key))]:
            values = {key: cells.stored("", changes[key][1], process_masker) for key in keys}
            self._write(BestEntry(values, {key: changes[key][0] for key in keys}, time.time()))
        self._best_due = time.monotonic() + (BEST_EVERY if keys else BEST_EVERY / 5)

    def _write_last(self) -> None:
        self._last_due = time.monotonic() + LAST_EVERY
        changes = self._last.take_changes()
        if keys := [key for key in changes if not self._is_annotated(last_name(key))]:
            values = {key: cells.stored("", changes[key], process_masker) for key in keys}
            self._write(LastEntry(values, time.time()))
