"""This rank's share of what `all_reduce` returns: each key reduced over all since the last call."""

from __future__ import annotations

import msgspec
import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS, Partials, Reduce
from ranktrack._model.arrays import Indexes
from ranktrack._worker.calls import REDUCTIONS, Calls
from ranktrack._worker.keys import Keys


class Share(msgspec.Struct, frozen=True):
    """One rank's partial results for the keys of one reduction, as float64."""

    reduce: Reduce
    keys: list[str]
    total: bytes
    weight: bytes


class Totals:
    """Only the intake's turns touch it."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._partials: dict[Reduce, Partials] = {}  # a row for each key number

    def add(self, calls: Calls) -> None:
        for reduction in np.flatnonzero(np.bincount(calls.reduction)).tolist():
            reduce, chosen = REDUCTIONS[reduction], (calls.reduction == reduction) & (calls.weight > 0)
            some = slice(None) if chosen.all() else chosen[calls.call]
            weights = calls.weight[calls.call[some]]
            parts = AGGREGATIONS[reduce].start(calls.value[some], weights, np.zeros(len(weights)))
            self._merge(reduce, calls.key[some], parts)

    def restore(self, taken: Totals) -> None:
        for reduce, parts in taken._partials.items():
            self._merge(reduce, np.arange(len(parts.total)), parts)

    def take(self) -> Totals:
        taken = Totals(self._keys)
        taken._partials, self._partials = self._partials, {}
        return taken

    def shares(self) -> list[Share]:
        found = []
        for reduce, (total, weight, _) in self._partials.items():
            numbers = np.flatnonzero(weight)
            keys = [self._keys.by_number[number][0] for number in numbers.tolist()]
            found.append(Share(reduce, keys, total[numbers].tobytes(), weight[numbers].tobytes()))
        return found

    def _merge(self, reduce: Reduce, keys: Indexes, parts: Partials) -> None:
        aggregation, old, size = AGGREGATIONS[reduce], self._partials.get(reduce), keys.max(initial=0) + 1
        if old is None or len(old.total) < size:
            self._partials[reduce] = aggregation.empty(2 * size)
            if old:
                aggregation.merge(self._partials[reduce], np.arange(len(old.total)), old)
        aggregation.merge(self._partials[reduce], keys, parts)
