"""Automatic steps, and the places of rows and pictures, over all attempts of a run. No I/O."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from ranktrack._journal.replay import Contents
from ranktrack._model.entries import HistogramEntry, ImageEntry, MediaEntry, RowsEntry


class Counters:
    """Each kind of entry has keys of its own."""

    def __init__(self, history: Contents | None = None) -> None:
        history = history or Contents()
        self.rows = Counter(history.row_counts)
        """How many each table has."""
        self._first_steps: dict[tuple[type, str], int] = {}
        self._next_steps: dict[tuple[type, str, int], int] = {}
        self._files: Counter[tuple[type, str, int]] = Counter()
        for kind, steps in ((RowsEntry, history.table_steps), (HistogramEntry, history.histogram_steps)):
            self._first_steps |= {(kind, key): step + 1 for key, step in steps.items()}
        files: list[Sequence[ImageEntry | MediaEntry]] = [*history.images.values(), *history.media.values()]
        for entry in itertools.chain.from_iterable(files):
            self._first_steps[type(entry), entry.key] = entry.step + 1
            self.index(type(entry), entry.key, entry.step)

    def step(self, kind: type, key: str, rank: int, given: int | None) -> int:
        """As with metrics, each rank counts for itself, so that ranks that call alike share their steps."""
        if given is None:
            given = self._next_steps.get((kind, key, rank), self._first_steps.get((kind, key), 0))
        self._next_steps[kind, key, rank] = given + 1
        return given

    def index(self, kind: type[ImageEntry | MediaEntry], key: str, step: int) -> int:
        self._files[kind, key, step] += 1
        return self._files[kind, key, step] - 1
