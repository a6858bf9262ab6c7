"""Keeps complete points for a while, in case a late value corrects one.

A point can become complete without a rank's value, as when that rank had never logged its key before. The
point is then taken back from the archive and written again. If the archive has forgotten it by then, the
value is dropped, since a point made of that one value would replace the right one.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from dataclasses import dataclass, field

import numpy as np

from ranktrack._coordinator.reducer.cells import KEY, LAP, ROUND, STEP, VISIT, PointGrid
from ranktrack._model.arrays import Floats, Mask, groups, is_among, widened

MAX_BYTES = 32 << 20
"""Beyond this much memory, the oldest points are forgotten.

That is 300,000 steps of ten keys, or 28,000 if they are logged so slowly that each step is a grid. The
extremes are not counted, and may triple it.
"""
_MAX_EMPTY_VISITS = 16
"""Of visits whose points are all forgotten, this many are remembered, so that they do not pile up."""

_VisitId = tuple[int, int]
"""A round and a visit."""


@dataclass
class _ArchivedVisit:
    """The points of one round and visit."""

    grids: dict[int, tuple[float, float, PointGrid]] = field(default_factory=dict)
    """Each grid by its serial number, after its first and its last step."""
    forgotten: Floats = field(default_factory=lambda: np.empty((3, 0)))
    """For each key, the bounds of its forgotten points: the highest step, the negated lowest step and the
    highest lap. With the negation, one maximum widens all three, and one comparison checks them."""


class PointArchive:
    """Owns the latest complete points of one aggregation, and the ranges of steps that it has forgotten."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._visits: dict[_VisitId, _ArchivedVisit] = {}
        self._oldest_first: OrderedDict[int, _VisitId] = OrderedDict()
        """The visit of each grid, by the grid's serial number."""
        self._emptied: deque[_VisitId] = deque()
        self._highest_step = np.empty(0)
        """Each key's highest archived step. Most values lie beyond it, and need no search."""
        self._serials = itertools.count()

    def add(self, grid: PointGrid) -> None:
        visit_id = (grid.round, grid.visit)
        if visit_id not in self._visits:
            self._visits[visit_id] = _ArchivedVisit()
        serial = next(self._serials)
        self._visits[visit_id].grids[serial] = (float(grid.steps[0]), float(grid.steps[-1]), grid)
        self._oldest_first[serial] = visit_id
        self.nbytes += grid.nbytes
        self._highest_step = widened(self._highest_step, grid.keys.max() + 1, -np.inf)
        self._highest_step[grid.keys] = np.maximum(self._highest_step[grid.keys], grid.steps[-1])

    def take_back(self, cells: Floats) -> tuple[list[Floats], Mask]:
        """Removes the points that `cells` may add to.

        Returns those points as cells, and which of `cells` may belong to points that are forgotten.
        """
        keys = cells[KEY].astype(np.intp)
        self._highest_step = widened(self._highest_step, keys.max() + 1, -np.inf)
        maybe_late = np.flatnonzero(cells[STEP] <= self._highest_step[keys])
        found: list[Floats] = []
        is_forgotten = np.zeros(len(keys), bool)
        if not len(maybe_late):
            return found, is_forgotten
        firsts, numbers = groups([cells[ROUND][maybe_late], cells[VISIT][maybe_late]])
        visit_ids = cells[ROUND : VISIT + 1, maybe_late[firsts]].T.astype(int).tolist()
        for number, visit_id in enumerate(visit_ids):
            visit = self._visits.get(tuple(visit_id))
            if visit is None:
                continue
            of_visit = maybe_late[numbers == number]
            steps = cells[STEP][of_visit]
            found += self._take_rows(visit, np.sort(cells[KEY][of_visit]), np.sort(steps))
            visit.forgotten = widened(visit.forgotten, keys[of_visit].max() + 1, -np.inf)
            bounds = visit.forgotten[:, keys[of_visit]]
            is_forgotten[of_visit] = (bounds >= [steps, -steps, cells[LAP][of_visit]]).all(0)
        return found, is_forgotten

    def drop_rounds_before(self, round: float) -> None:
        """Frees the points of rounds to which no rank can add any more."""
        for visit_id in [visit_id for visit_id in self._visits if visit_id[0] < round]:
            visit = self._visits.pop(visit_id)
            for serial in list(visit.grids):
                self._remove(visit, serial)

    def trim(self) -> None:
        """Forgets the oldest points until the rest fit, and notes which steps they spanned."""
        while self.nbytes > MAX_BYTES:
            serial, visit_id = next(iter(self._oldest_first.items()))
            visit = self._visits[visit_id]
            grid = self._remove(visit, serial)
            visit.forgotten = widened(visit.forgotten, grid.keys.max() + 1, -np.inf)
            bounds = [[grid.steps[-1]], [-grid.steps[0]], [grid.lap]]
            visit.forgotten[:, grid.keys] = np.maximum(visit.forgotten[:, grid.keys], bounds)
            if not visit.grids:
                self._emptied.append(visit_id)
            if len(self._emptied) > _MAX_EMPTY_VISITS:
                oldest = self._emptied.popleft()
                if oldest in self._visits and not self._visits[oldest].grids:
                    del self._visits[oldest]

    def _take_rows(self, visit: _ArchivedVisit, keys: Floats, steps: Floats) -> list[Floats]:
        """Removes the rows at these steps from the grids with any of these keys. Both must be sorted."""
        low = float(steps[0])
        high = float(steps[-1])
        overlapping = [
            serial for serial, (first, last, _) in visit.grids.items() if first <= high and last >= low
        ]
        found = []
        for serial in overlapping:
            _, _, grid = visit.grids[serial]
            rows = is_among(grid.steps, steps)
            if rows.any() and is_among(grid.keys.astype(float), keys).any():
                self._remove(visit, serial)
                found.append(grid.at(rows).cells())
                if not rows.all():
                    self.add(grid.at(~rows))
        return found

    def _remove(self, visit: _ArchivedVisit, serial: int) -> PointGrid:
        _, _, grid = visit.grids.pop(serial)
        del self._oldest_first[serial]
        self.nbytes -= grid.nbytes
        return grid
