"""Finds the first NaN of each key, and ranks whose values stay apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ranktrack._diagnosis.rules.batches import ValueBatch
from ranktrack._diagnosis.rules.nonfinite import NonfiniteRule
from ranktrack._diagnosis.rules.outliers import OutlierRule
from ranktrack._diagnosis.rules.wording import Hosts
from ranktrack._model.aggregations import Reduce
from ranktrack._model.entries import TextEntry
from ranktrack._model.records import Finding


class ValueWatch:
    """Only collects what the reducer adds, and does all the work in `take`, since NumPy calls are what costs.

    Only the coordinator's thread calls it. A finding's `time` is when its first value was logged.
    """

    def __init__(self, names: Sequence[str], reductions: Sequence[Reduce]) -> None:
        """Both are by the keys' numbers, and grow as keys are added."""
        self._nonfinite = NonfiniteRule(names)
        self._outliers = OutlierRule(names, reductions, 1)
        self._names = names
        self._reductions = reductions
        self._added: dict[bytes, list[ValueBatch]] = defaultdict(list)
        self._world_size = 1
        self._finished = set[int]()

    def add(self, batch: ValueBatch) -> None:
        self._added[batch.layout].append(batch)

    def set_world_size(self, size: int) -> None:
        if size != self._world_size:
            self._world_size, self._outliers = size, OutlierRule(self._names, self._reductions, size)

    def finish(self, rank: int) -> None:
        """The rank has sent all of its values."""
        self._finished.add(rank)

    def take(self, hosts: Hosts, now: float, *, final: bool) -> list[Finding | TextEntry]:
        """New findings, changes to earlier ones with the same kind and key, and the values behind them."""
        batches = list(map(ValueBatch.joined, self._added.values()))
        size = self._world_size
        self._added.clear()
        found = self._nonfinite.take(batches, size, self._finished, hosts, now, final=final)
        return [*found, *self._outliers.take(batches, hosts, now, final=final)] if size > 1 else found

    def distances(self) -> dict[int, tuple[str, float]]:
        """For each rank, the key in which it is furthest from the median, and by what share of the median.

        The share is negative below the median. Only keys that should be alike on all ranks count.
        """
        return self._outliers.distances()
