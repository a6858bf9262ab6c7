"""Points in the making, as a table with one column for each: a cell. Its rows are named here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ranktrack._model.aggregations import Partials
from ranktrack._model.arrays import Floats, Indexes, Mask, changes, sort_order

KEY, ROUND, VISIT, STEP, LAP, TIME, TOUCHED, UNWRITTEN, TOTAL, WEIGHT, RANK = FIELDS = range(11)
"""TIME is when the first value was logged. TOUCHED is when the last one arrived, and UNWRITTEN when the
first one arrived that the journal lacks, or inf."""
NAME = slice(KEY, STEP + 1)
"""These tell one point from another."""

_SAME_TIME = 0.1  # keys whose values at a step were logged within one such span share a time in the journal


def partials(cells: Floats) -> Partials:
    return Partials(cells[TOTAL], cells[WEIGHT], cells[RANK])


class Grid(NamedTuple):
    """Cells of keys that have the same steps, in a tenth of the memory."""

    round: int
    visit: int
    lap: int
    keys: Indexes
    steps: Floats
    times: Floats
    total: Floats
    """A row for each step, and a column for each key."""
    weight: Floats
    """Likewise, or a single column if all would be equal."""

    @property
    def nbytes(self) -> int:
        return 1000 + self.keys.nbytes + 2 * self.steps.nbytes + self.total.nbytes + self.weight.nbytes

    def at(self, rows: Mask) -> Grid:
        return self._replace(
            steps=self.steps[rows], times=self.times[rows], total=self.total[rows], weight=self.weight[rows]
        )

    def cells(self) -> Floats:
        """As if they had been written and never touched."""
        cells = np.empty((len(FIELDS), *self.total.shape))
        cells[KEY], cells[ROUND], cells[VISIT], cells[LAP] = self.keys, self.round, self.visit, self.lap
        cells[STEP], cells[TIME] = self.steps[:, None], self.times[:, None]
        cells[TOUCHED], cells[UNWRITTEN], cells[RANK] = -np.inf, np.inf, np.inf
        cells[TOTAL], cells[WEIGHT] = self.total, self.weight
        return cells.reshape(len(FIELDS), -1)


def grids(cells: Floats) -> Iterator[Grid]:
    """Each key is in one grid for each round, lap and visit, so that its steps stay in order."""
    if not cells.size:
        return
    cells = cells.take(sort_order(cells[[ROUND, LAP, VISIT, KEY, STEP]]), axis=1)
    starts = np.flatnonzero(changes([cells[ROUND], cells[LAP], cells[VISIT], cells[KEY]])).tolist()
    moments = np.array(
        [cells[ROUND], cells[LAP], cells[VISIT], cells[STEP], np.floor(cells[TIME] / _SAME_TIME)]
    )
    packed, size = moments.T.tobytes(), 8 * len(moments)
    alike: dict[bytes, list[int]] = defaultdict(list)
    for start, end in zip(starts, [*starts[1:], cells.shape[1]], strict=True):
        alike[packed[start * size : end * size]].append(start)
    for their_moments, their_starts in alike.items():
        places = np.arange(len(their_moments) // size)[:, None] + their_starts
        first, weight = cells[:, their_starts[0]].tolist(), cells[WEIGHT][places]
        yield Grid(
            round=int(first[ROUND]),
            visit=int(first[VISIT]),
            lap=int(first[LAP]),
            keys=cells[KEY][places[0]].astype(np.intp),
            steps=cells[STEP][places[:, 0]],
            times=cells[TIME][places].min(1),
            total=cells[TOTAL][places],
            weight=weight[:, :1].copy() if (weight == weight[:, :1]).all() else weight,
        )
