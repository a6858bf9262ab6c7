"""Where each key's numbers go in the arrays that `all_reduce` combines over the ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS, Aggregation, Partials, Reduce
from ranktrack._model.arrays import Floats, Indexes
from ranktrack._model.sources import source_of

Key = tuple[str, Reduce]


class _Section(NamedTuple):
    """The keys of one reduction."""

    aggregation: Aggregation
    places: Indexes
    """Each key's place in the result."""
    own_rows: Indexes
    """Which rows of this rank's share belong here."""
    own_targets: Indexes
    """Which of the section's keys each of those adds to."""


class Packing:
    """For one combination of the ranks' keys. It never changes, and does no I/O.

    `names` has the keys of all ranks, in the same order on each, and `own` those of this rank's share.
    """

    def __init__(self, names: Mapping[Key, str], own: Sequence[Key]) -> None:
        # Two keys can have one name: "a" renamed to "a:sum", and "a:sum" itself.
        reductions = {name: reduce for (_, reduce), name in names.items()}
        place_of = {name: placement for placement, name in enumerate(reductions)}
        own_places = np.array([place_of[names[key]] for key in own], np.intp)
        reduction_at = np.array(list(reductions.values()), str)
        self._names = list(reductions)
        self._of_taps = [name for name in self._names if source_of(name)]
        self._sections = []
        for reduce, aggregation in AGGREGATIONS.items():
            belongs = reduction_at == reduce
            if len(places := np.flatnonzero(belongs)):
                rows = np.flatnonzero(belongs[own_places])
                self._sections.append(
                    _Section(aggregation, places, rows, places.searchsorted(own_places[rows]))
                )

    def pack(self, own: Partials) -> list[tuple[np.ufunc, Floats]]:
        """Arrays of the same sizes on every rank, each with the function that is to combine them."""
        packed = []
        for aggregation, places, rows, targets in self._sections:
            merged = aggregation.empty(len(places))
            aggregation.merge(merged, targets, own.select(rows))
            packed.append((aggregation.combine, merged.total))
            if aggregation.is_weighted:
                packed.append((np.add, merged.weight))
        return packed

    def unpack(self, combined: Sequence[Floats]) -> dict[str, float]:
        values, arrays = np.empty(len(self._names)), iter(combined)
        for aggregation, places, _, _ in self._sections:
            total = next(arrays)
            values[places] = aggregation.finish(total, next(arrays)) if aggregation.is_weighted else total
        result = dict(zip(self._names, values.tolist(), strict=True))
        for name in self._of_taps:  # the script has logged these to W&B or a writer, and not to its tracker
            del result[name]
        return result
