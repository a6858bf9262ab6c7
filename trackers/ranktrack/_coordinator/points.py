"""The points of one aggregation, from their first value until they are whole."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ranktrack._coordinator.archive import Archive
from ranktrack._coordinator.cells import (
    FIELDS,
    NAME,
    STEP,
    TIME,
    TOUCHED,
    UNWRITTEN,
    Grid,
    grids,
    partials,
)
from ranktrack._model.aggregations import Aggregation
from ranktrack._model.arrays import Floats, Mask, groups, is_among

PATIENCE = 30.0
"""A point with no new value for this long is whole."""
MAX_OPEN_POINTS = 1_000_000


class Points:
    """Owns the open points, as cells, and the archive of whole ones."""

    def __init__(self, aggregation: Aggregation) -> None:
        self.aggregation, self.archive = aggregation, Archive()
        self.open: Floats = np.empty((len(FIELDS), 0))

    def add(self, arrived: Floats) -> Floats:
        """Merge cells into their points. Returns those that came too late: their points are forgotten."""
        reopened, is_forgotten = self.archive.take_back(arrived)
        is_near = is_among(self.open[STEP], np.sort(arrived[STEP]))
        cells = np.concatenate([self.open.compress(is_near, axis=1), *reopened, arrived], axis=1)
        firsts, numbers = groups(cells[NAME])
        merged = cells.take(firsts, axis=1)  # a point keeps its first lap, which is part of its name on disk
        is_later = np.ones(len(numbers), bool)
        is_later[firsts] = False
        later, into = cells.compress(is_later, axis=1), numbers[is_later]
        self.aggregation.merge(partials(merged), into, partials(later))
        for row, pick in ((TIME, np.minimum), (TOUCHED, np.maximum), (UNWRITTEN, np.minimum)):
            pick.at(merged[row], into, later[row])

        too_late = merged[:, :0]
        if reopened or is_forgotten.any():
            is_too_late = np.append(np.zeros(len(numbers) - len(is_forgotten), bool), is_forgotten)[firsts]
            is_unchanged = merged[TOUCHED] == -np.inf
            for grid in grids(merged[:, is_unchanged]):
                self.archive.add(grid)
            too_late, merged = merged[:, is_too_late], merged[:, ~(is_too_late | is_unchanged)]
        self.open = merged if is_near.all() else np.concatenate([self.open[:, ~is_near], merged], axis=1)
        return too_late

    def take_whole(self, is_whole: Callable[[Floats], Mask], now: float) -> list[Grid]:
        """Also the points that have waited too long and, if too many wait, the older half."""
        whole = is_whole(self.open) | (self.open[TOUCHED] <= now - PATIENCE)
        if len(whole) - whole.sum() > MAX_OPEN_POINTS:
            whole[np.lexsort([self.open[STEP], self.open[TOUCHED]])[: len(whole) // 2]] = True
        if not whole.any():
            return []
        found = list(grids(self.open.compress(whole, axis=1)))
        self.open = self.open.compress(~whole, axis=1)
        for grid in found:
            self.archive.add(grid)
        self.archive.trim()
        return found

    def take_unwritten(self, since: float) -> list[Grid]:
        """The open points that have had a value since then which the journal lacks."""
        due = self.open[UNWRITTEN] <= since
        self.open[UNWRITTEN][due] = np.inf
        return list(grids(self.open.compress(due, axis=1)))
