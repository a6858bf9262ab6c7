"""Remembers where a rank had to drop values, so that those points are never passed off as whole."""

from __future__ import annotations

from collections import deque

import numpy as np

from ranktrack._coordinator.cells import Grid
from ranktrack._model.arrays import Floats, Indexes, Mask, highest, lowest, precedes

_MAX_GAPS = 256


class Gaps:
    def __init__(self) -> None:
        self._gaps: deque[tuple[Indexes, Floats, Floats]] = deque(maxlen=_MAX_GAPS)

    def add(self, keys: Indexes, first: Floats, last: Floats) -> None:
        """For each key, the first and the last position that was dropped."""
        order = keys.argsort()
        self._gaps.append((keys[order], first[:, order], last[:, order]))

    def lacking(self, grid: Grid) -> Mask | None:
        """The steps at which any of the keys lacks a value; None if there is no such step."""
        found = None
        for keys, first, last in self._gaps:
            places = keys.searchsorted(grid.keys).clip(max=len(keys) - 1)
            if len(places := places[keys[places] == grid.keys]):
                here = np.array(np.broadcast_arrays(grid.round, grid.visit, grid.steps))
                inside = ~precedes(here, lowest(first[:, places])) & ~precedes(highest(last[:, places]), here)
                found = inside if found is None else found | inside
        return found if found is not None and found.any() else None
