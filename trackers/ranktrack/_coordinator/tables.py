"""The open points of keys that are logged together, kept as rows so that the work is not per point."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ranktrack._coordinator import cells
from ranktrack._coordinator.cells import RANK, ROUND, STEP, TIME, VISIT, WEIGHT, Grid
from ranktrack._model.aggregations import Aggregation
from ranktrack._model.arrays import Floats, Indexes, Mask, changes, groups
from ranktrack._model.messages import Values

_MERGED_AT_ONCE = 128 << 10  # bytes of values: larger temporaries cost more in page faults than they save


class Table:
    """Each of `rows` is a cell that stands for all of the keys. Its totals are that row of `total`."""

    def __init__(self, aggregation: Aggregation, keys: Indexes) -> None:
        self.keys = keys
        self.rows: Floats = np.empty((len(cells.FIELDS), 0))
        self.total: Floats = np.empty((0, len(keys)))
        self._aggregation = aggregation

    def merge(self, arrived: Floats, messages: Sequence[Values]) -> None:
        """`arrived` is the cells of the messages' rows. However many ranks sent a step, it is one row."""
        aggregation, width, known = self._aggregation, len(self.keys), len(self.total)
        rows = np.concatenate([self.rows, arrived], axis=1) if known else arrived
        firsts, numbers = groups([rows[ROUND], rows[VISIT], rows[STEP]])
        merged, start = aggregation.empty(len(firsts), width), known
        merged.total[numbers[:known]] = self.total
        merged.weight[numbers[:known]], merged.rank[numbers[:known]] = self.rows[WEIGHT], self.rows[RANK]
        at_once = max(1, _MERGED_AT_ONCE * len(messages) // (8 * width * arrived.shape[1]))
        for index in range(0, len(messages), at_once):
            packed = b"".join([message.values for message in messages[index : index + at_once]])
            values = np.frombuffer(packed).reshape(-1, width)
            some = slice(start, start := start + len(values))
            aggregation.merge(
                merged, numbers[some], aggregation.start(values, rows[WEIGHT, some], rows[RANK, some])
            )
        self.rows, self.total = rows.take(firsts, axis=1), merged.total
        self.rows[WEIGHT], self.rows[RANK] = merged.weight, merged.rank
        cells.merge_times(self.rows, numbers, rows)

    def take_cells(self, chosen: Mask) -> Floats:
        """Removes these rows, and gives a cell for each of their points."""
        found = np.empty((len(cells.FIELDS), int(chosen.sum()), len(self.keys)))
        found[:] = self.rows[:, chosen, None]
        found[cells.KEY], found[cells.TOTAL] = self.keys, self.total[chosen]
        self.remove(chosen)
        return found.reshape(len(cells.FIELDS), -1)

    def grids(self, chosen: Mask) -> Iterator[Grid]:
        rows, places = self.rows[:, chosen], np.flatnonzero(chosen)
        starts = np.flatnonzero(changes([rows[ROUND], rows[VISIT], rows[cells.LAP]])).tolist()
        for start, end in itertools.pairwise([*starts, len(places)]):
            round, visit, lap = rows[[ROUND, VISIT, cells.LAP], start].astype(int).tolist()
            steps, times, weight = rows[[STEP, TIME, WEIGHT], start:end]
            yield Grid(
                round, visit, lap, self.keys, steps, times, self.total[places[start:end]], weight[:, None]
            )

    def remove(self, chosen: Mask) -> None:
        self.rows, self.total = self.rows[:, ~chosen], self.total[~chosen]
