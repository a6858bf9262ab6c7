"""The open points that fit in no table: those of keys that come in changing combinations, and corrections."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ranktrack._coordinator.reducing.archive import Archive
from ranktrack._coordinator.reducing.cells import (
    FIELDS,
    HIGH,
    LOW,
    NAME,
    STEP,
    TOUCHED,
    UNWRITTEN,
    Grid,
    grids,
    merge_times,
    partials,
)
from ranktrack._model.aggregations import Aggregation
from ranktrack._model.arrays import Floats, Mask, groups, is_among


class LoosePoints:
    """`cells` has one for each point."""

    def __init__(self, aggregation: Aggregation, archive: Archive) -> None:
        self.cells: Floats = np.empty((len(FIELDS), 0))
        self._aggregation, self._archive = aggregation, archive

    def merge(self, arrived: Floats, *, with_extremes: bool) -> Floats:
        """Add cells to their points. Returns those that came too late: their points are forgotten."""
        reopened, is_forgotten = self._archive.take_back(arrived)
        is_near = is_among(self.cells[STEP], np.sort(arrived[STEP]))
        cells = np.concatenate([self.cells.compress(is_near, axis=1), *reopened, arrived], axis=1)
        firsts, numbers = groups(cells[NAME])
        merged = cells.take(firsts, axis=1)  # a point keeps its first lap, which is part of its name on disk
        is_later = np.ones(len(numbers), bool)
        is_later[firsts] = False
        later, places = cells.compress(is_later, axis=1), numbers[is_later]
        self._aggregation.merge(partials(merged), places, partials(later))
        merge_times(merged, places, later)
        if with_extremes:
            with np.errstate(invalid="ignore"):
                np.minimum.at(merged[LOW], places, later[LOW])
                np.maximum.at(merged[HIGH], places, later[HIGH])

        too_late = merged[:, :0]
        if reopened or is_forgotten.any():
            is_too_late = np.append(np.zeros(len(numbers) - len(is_forgotten), bool), is_forgotten)[firsts]
            is_unchanged = merged[TOUCHED] == -np.inf
            for grid in grids(merged[:, is_unchanged]):
                self._archive.add(grid)
            too_late, merged = merged[:, is_too_late], merged.compress(~(is_too_late | is_unchanged), axis=1)
        self.cells = np.concatenate([self.cells.compress(~is_near, axis=1), merged], axis=1)
        return too_late

    def grids(self, chosen: Mask) -> Iterator[Grid]:
        return grids(self.cells.compress(chosen, axis=1))

    def mark_written(self, chosen: Mask) -> None:
        self.cells[UNWRITTEN][chosen] = np.inf

    def remove(self, chosen: Mask) -> None:
        self.cells = self.cells.compress(~chosen, axis=1)
