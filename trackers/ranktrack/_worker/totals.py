"""This rank's share of what `all_reduce` returns: each key reduced over all since the last call."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS, Partials, Reduce
from ranktrack._model.arrays import Indexes, widened
from ranktrack._worker.calls import REDUCTIONS, Calls
from ranktrack._worker.keys import PHASE_LAYOUTS, Keys


class Share(NamedTuple):
    """One rank's partial results, with a row for each key that it has logged."""

    keys: Indexes
    """Their numbers, which ascend in the order of first logging."""
    partials: Partials


class Totals:
    """Owns a row for each key number, and the share that was last taken. Only the intake's turns touch it."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._partials = Partials(np.empty(0), np.empty(0), np.empty(0))
        self._is_used = np.empty(0, bool)  # the other rows hold leftovers
        self._taken: Share | None = None

    def add(self, calls: Calls) -> None:
        counts = (calls.weight > 0) & (calls.layout < PHASE_LAYOUTS)
        for reduction in np.bincount(calls.reduction).nonzero()[0].tolist():
            reduce, chosen = REDUCTIONS[reduction], (calls.reduction == reduction) & counts
            some = slice(None) if chosen.all() else chosen[calls.call]
            weights = calls.weight[calls.call[some]]
            parts = AGGREGATIONS[reduce].start(calls.value[some], weights, np.zeros(len(weights)))
            self._merge(reduce, calls.key[some], parts)

    def take(self) -> Share:
        """All since `drop_taken`. So whatever interrupts an `all_reduce`, the next one has its values."""
        if taken := self._taken:
            reductions = np.array([self._keys.by_number[key][1] for key in taken.keys.tolist()], str)
            for reduce in REDUCTIONS:
                chosen = reductions == reduce
                self._merge(reduce, taken.keys[chosen], taken.partials.select(chosen))
        keys = self._is_used.nonzero()[0]
        self._taken = Share(keys, self._partials.select(keys))
        self._is_used[keys] = False
        return self._taken

    def drop_taken(self) -> None:
        self._taken = None

    def _merge(self, reduce: Reduce, keys: Indexes, parts: Partials) -> None:
        aggregation, size = AGGREGATIONS[reduce], keys.max(initial=0) + 1
        if len(self._is_used) < size:
            self._partials = Partials(*(widened(column, size, 0) for column in self._partials))
            self._is_used = widened(self._is_used, size, False)
        new = keys[~self._is_used[keys]]
        self._partials.total[new], self._partials.weight[new] = aggregation.identity, 0
        self._is_used[new] = True
        aggregation.merge(self._partials, keys, parts)
