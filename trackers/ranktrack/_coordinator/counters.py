"""Automatic steps, and the places of rows and pictures, over all attempts of a run."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from ranktrack._journal import recent
from ranktrack._journal.replay import Replay
from ranktrack._model.entries import HistogramEntry, ImageEntry, MediaEntry, RowsEntry


class Counters:
    """Each kind of entry has keys of its own."""

    def __init__(self, row_counts: Mapping[str, int] | None = None) -> None:
        self.rows = Counter(row_counts)
        """How many each table has, with the abandoned ones."""
        self._first_steps: dict[tuple[type, str], int] = {}
        self._next_steps: dict[tuple[type, str, int], int] = {}
        self._earlier_files: Counter[tuple[type, str, int]] = Counter()
        self._files: dict[tuple[type, str, int], int] = {}

    def continue_from(self, history: Replay) -> None:
        """For the keys that this attempt has yet to log: they go on from what survives."""
        contents, self._earlier_files = history.contents, Counter()
        extents = recent.extents(history, exact=True)
        highest = (RowsEntry, extents.table_steps), (HistogramEntry, extents.histogram_steps)
        self._first_steps = {(kind, key): step + 1 for kind, steps in highest for key, step in steps.items()}
        files: list[Sequence[ImageEntry | MediaEntry]] = [*contents.images.values(), *contents.media.values()]
        for entry in itertools.chain.from_iterable(files):
            name = type(entry), entry.key
            self._first_steps[name] = max(entry.step + 1, self._first_steps.get(name, entry.step))
            self._earlier_files[type(entry), entry.key, entry.step] += 1

    def step(self, kind: type, key: str, rank: int, given: int | None, *, has_more: bool = False) -> int:
        """As with metrics, each rank counts for itself, so that ranks that call alike share their steps."""
        if given is None:
            given = self._next_steps.get((kind, key, rank), self._first_steps.get((kind, key), 0))
        self._next_steps[kind, key, rank] = given if has_more else given + 1
        return given

    def index(self, kind: type[ImageEntry | MediaEntry], key: str, step: int) -> int:
        index = self._files.get((kind, key, step), self._earlier_files[kind, key, step])
        self._files[kind, key, step] = index + 1
        return index
