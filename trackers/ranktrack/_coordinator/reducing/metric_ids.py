"""Numbers the metrics of all ranks, by the keys under which they are stored."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ranktrack._model.aggregations import MetricNames, Reduce
from ranktrack._model.arrays import Indexes
from ranktrack._model.messages import key_id
from ranktrack._model.sources import stored_key

_REMEMBERED = 16


class MetricIds:
    """Turns the key ids in messages into small numbers, and those into names."""

    def __init__(self, metric_names: MetricNames) -> None:
        self.names: list[str] = []
        self.reductions: list[Reduce] = []
        """Both by number."""
        self._metric_names = metric_names
        self._known: set[tuple[str, Reduce]] = set()
        self._by_name: dict[str, int] = {}
        self._ids, self._numbers = np.empty(0, "<i8"), np.empty(0, np.intp)  # sorted by id
        self._unsorted: list[tuple[bytes, int]] = []
        self._recent_numbers: dict[bytes, Indexes] = {}
        self._names_array = np.empty(0, object)

    def add(self, keys: Sequence[tuple[str, Reduce]]) -> None:
        for key in itertools.filterfalse(self._known.__contains__, keys):
            self._known.add(key)
            name = stored_key(self._metric_names.name(*key))
            if name not in self._by_name:
                self._by_name[name] = len(self.names)
                self.names.append(name)
                self.reductions.append(key[1])
            self._unsorted.append((key_id(*key), self._by_name[name]))

    def numbers_of(self, key_ids: bytes) -> Indexes:
        if (numbers := self._recent_numbers.get(key_ids)) is None:
            self._sort()
            numbers = self._numbers[self._ids.searchsorted(np.frombuffer(key_ids, "<i8"))]
            if len(self._recent_numbers) >= _REMEMBERED:
                self._recent_numbers.clear()
            self._recent_numbers[key_ids] = numbers
        return numbers

    def names_of(self, numbers: Indexes) -> tuple[str, ...]:
        return tuple(self._names_array[numbers].tolist())

    def _sort(self) -> None:
        if self._unsorted:
            new_ids, new_numbers = zip(*self._unsorted, strict=True)
            ids = np.append(self._ids, np.frombuffer(b"".join(new_ids), "<i8"))
            self._names_array = np.array(self.names, object)
            order = ids.argsort(kind="stable")
            self._ids, self._numbers = ids[order], np.append(self._numbers, new_numbers)[order]
            self._unsorted = []
