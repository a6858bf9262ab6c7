"""Whole points, kept for a while in case a late value corrects one."""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from dataclasses import dataclass, field

import numpy as np

from ranktrack._coordinator.reducer.cells import KEY, LAP, ROUND, STEP, VISIT, PointGrid
from ranktrack._model.arrays import Floats, Mask, groups, is_among, widened

MAX_BYTES = 32 << 20
_MAX_EMPTY_VISITS = 16


@dataclass
class _VisitGrids:
    """The grids of one round and visit."""

    grids: dict[int, tuple[float, float, PointGrid]] = field(default_factory=dict)
    """By serial number, with the first and the last step."""
    forgotten: Floats = field(default_factory=lambda: np.empty((3, 0)))
    """For each key, of the points given up: the highest step, the negated lowest, and the highest lap."""


class PointArchive:
    """Past `MAX_BYTES`, it forgets the oldest points, and remembers only which steps they spanned."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._visits: dict[tuple[int, int], _VisitGrids] = {}
        self._oldest_first: OrderedDict[int, tuple[int, int]] = OrderedDict()
        self._emptied: deque[tuple[int, int]] = deque()
        self._highest_step = np.empty(0)  # of each key, so that most values need no search
        self._serials = itertools.count()

    def add(self, grid: PointGrid) -> None:
        name = (grid.round, grid.visit)
        serial = next(self._serials)
        visit = self._visits.get(name) or self._visits.setdefault(name, _VisitGrids())
        visit.grids[serial] = float(grid.steps[0]), float(grid.steps[-1]), grid
        self._oldest_first[serial] = name
        self.nbytes += grid.nbytes
        self._highest_step = widened(self._highest_step, grid.keys.max() + 1, -np.inf)
        self._highest_step[grid.keys] = np.maximum(self._highest_step[grid.keys], grid.steps[-1])

    def take_back(self, cells: Floats) -> tuple[list[Floats], Mask]:
        """Removes the points that `cells` may add to. Also tells which cells may be of forgotten ones."""
        keys = cells[KEY].astype(np.intp)
        self._highest_step = widened(self._highest_step, keys.max() + 1, -np.inf)
        suspects = np.flatnonzero(cells[STEP] <= self._highest_step[keys])
        found = list[Floats]()
        is_forgotten = np.zeros(len(keys), bool)
        if not len(suspects):
            return found, is_forgotten
        firsts, numbers = groups([cells[ROUND][suspects], cells[VISIT][suspects]])
        for number, name in enumerate(cells[ROUND : VISIT + 1, suspects[firsts]].T.astype(int).tolist()):
            visit = self._visits.get(tuple(name))
            if visit:
                some = suspects[numbers == number]
                steps = cells[STEP][some]
                found += self._take(visit, np.sort(cells[KEY][some]), np.sort(steps))
                visit.forgotten = widened(visit.forgotten, keys[some].max() + 1, -np.inf)
                spanned = visit.forgotten[:, keys[some]]
                is_forgotten[some] = (spanned >= [steps, -steps, cells[LAP][some]]).all(0)
        return found, is_forgotten

    def drop_rounds_before(self, round: float) -> None:
        for name in [name for name in self._visits if name[0] < round]:
            visit = self._visits.pop(name)
            for serial in list(visit.grids):
                self._remove(visit, serial)

    def trim(self) -> None:
        while self.nbytes > MAX_BYTES:
            serial, name = next(iter(self._oldest_first.items()))
            visit = self._visits[name]
            grid = self._remove(visit, serial)
            visit.forgotten = widened(visit.forgotten, grid.keys.max() + 1, -np.inf)
            spanned = [[grid.steps[-1]], [-grid.steps[0]], [grid.lap]]
            visit.forgotten[:, grid.keys] = np.maximum(visit.forgotten[:, grid.keys], spanned)
            if not visit.grids:
                self._emptied.append(name)
            if len(self._emptied) > _MAX_EMPTY_VISITS:
                old = self._emptied.popleft()
                if old in self._visits and not self._visits[old].grids:
                    del self._visits[old]

    def _take(self, visit: _VisitGrids, keys: Floats, steps: Floats) -> list[Floats]:
        low = float(steps[0])
        high = float(steps[-1])
        found = []
        for serial in [s for s, (first, last, _) in visit.grids.items() if first <= high and last >= low]:
            grid = visit.grids[serial][-1]
            rows = is_among(grid.steps, steps)
            if rows.any() and is_among(grid.keys.astype(float), keys).any():
                self._remove(visit, serial)
                found.append(grid.at(rows).cells())
                if not rows.all():
                    self.add(grid.at(~rows))
        return found

    def _remove(self, visit: _VisitGrids, serial: int) -> PointGrid:
        grid = visit.grids.pop(serial)[-1]
        del self._oldest_first[serial]
        self.nbytes -= grid.nbytes
        return grid
