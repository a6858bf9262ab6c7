"""The open points of keys that are logged together, kept as rows so that the work is not per point."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ranktrack._coordinator.reducing import extremes
from ranktrack._coordinator.reducing.cells import (
    EXTREMES,
    FIELDS,
    KEY,
    LAP,
    POSITION,
    RANK,
    ROUND,
    STEP,
    TIME,
    TOTAL,
    UNWRITTEN,
    VISIT,
    WEIGHT,
    Grid,
    merge_times,
)
from ranktrack._model.aggregations import Aggregation, Partials
from ranktrack._model.arrays import Floats, Indexes, Mask, groups, starts_of
from ranktrack._model.messages import Values

_LONG_MESSAGE = 150  # values: from here on, a NumPy call for each message costs less than joining them
_MERGED_AT_ONCE = 128 << 10  # bytes of values: larger temporaries cost more in page faults than they save


class Table:
    """Each of `cells` stands for all of the keys at one step. Its totals are a row of `total`.

    `LoosePoints` could do the same job, at over ten times the cost for each value.
    """

    def __init__(self, aggregation: Aggregation, keys: Indexes) -> None:
        self.keys = keys
        self.cells: Floats = np.empty((len(FIELDS), 0))
        self.total: Floats = np.empty((0, len(keys)))
        self._extremes: Floats | None = None
        self._aggregation = aggregation

    def merge(self, arrived: Floats, messages: Sequence[Values], *, with_extremes: bool) -> bool:
        """`arrived` is the cells of the messages' rows. However many ranks sent a step, it is one row.

        Returns True if the work on the extremes has shown that all values are finite.
        """
        known = len(self.total)
        firsts, numbers = groups(np.concatenate([self.cells[POSITION], arrived[POSITION]], axis=1))
        old, new = numbers[:known], numbers[known:]
        cells = arrived.take(np.maximum(firsts - known, 0), axis=1)
        cells[:, old] = self.cells
        merged = self._aggregation.empty(len(firsts), len(self.keys))
        merged.total[old], merged.weight[old], merged.rank[old] = self.total, *self.cells[[WEIGHT, RANK]]
        if with_extremes:
            earlier, self._extremes = self._extremes, extremes.empty(merged.total.shape)
            self._extremes[:, old] = np.nan if earlier is None else earlier
        is_finite = self._merge_values(merged, new, arrived, messages)
        cells[WEIGHT], cells[RANK] = merged.weight, merged.rank
        merge_times(cells, new, arrived)
        self.cells, self.total = cells, merged.total
        return is_finite

    def _merge_values(
        self, into: Partials, rows: Indexes, arrived: Floats, messages: Sequence[Values]
    ) -> bool:
        aggregation, width, weights, ranks = self._aggregation, len(self.keys), arrived[WEIGHT], arrived[RANK]
        packed, found = [message.values for message in messages], self._extremes
        counts = np.fromiter(map(len, packed), np.intp, len(packed)) // (8 * width)
        is_adjacent = rows[1:] - rows[:-1] == 1
        is_adjacent[counts.cumsum()[:-1] - 1] = True  # from one message to the next
        if len(rows) * width >= _LONG_MESSAGE * len(messages) and is_adjacent.all():
            shaped = zip(packed, counts.tolist(), strict=True)
            spans = (np.ndarray((count, width), float, values) for values, count in shaped)
            aggregation.merge_spans(into, rows, spans, weights, ranks)
            return found is not None and extremes.merge_spans(found, rows, packed, counts, ranks)
        is_finite = found is not None
        at_once, start = max(1, _MERGED_AT_ONCE * len(messages) // (8 * width * len(rows))), 0
        for index in range(0, len(messages), at_once):
            values = np.frombuffer(b"".join(packed[index : index + at_once])).reshape(-1, width)
            some = slice(start, start := start + len(values))
            aggregation.merge(into, rows[some], aggregation.start(values, weights[some], ranks[some]))
            if found is not None:
                is_finite &= extremes.merge(found, rows[some], values, ranks[some])
        return is_finite

    def take_cells(self, chosen: Mask) -> Floats:
        """Removes these rows, and gives a cell for each of their points."""
        found = np.empty((len(FIELDS), int(chosen.sum()), len(self.keys)))
        found[:] = self.cells[:, chosen, None]
        found[KEY], found[TOTAL] = self.keys, self.total[chosen]
        if self._extremes is not None:
            found[EXTREMES] = self._extremes[:, chosen]
        self.remove(chosen)
        return found.reshape(len(FIELDS), -1)

    def grids(self, chosen: Mask) -> Iterator[Grid]:
        rows, places = self.cells[:, chosen], np.flatnonzero(chosen)
        starts = starts_of(rows[ROUND], rows[VISIT], rows[LAP]).tolist()
        for start, end in itertools.pairwise([*starts, len(places)]):
            round, visit, lap = rows[[ROUND, VISIT, LAP], start].astype(int).tolist()
            steps, times, weight = rows[[STEP, TIME, WEIGHT], start:end]
            some = places[start:end]
            found = None if self._extremes is None else self._extremes.take(some, 1)
            yield Grid(round, visit, lap, self.keys, steps, times, self.total[some], weight[:, None], found)

    def mark_written(self, chosen: Mask) -> None:
        self.cells[UNWRITTEN][chosen] = np.inf

    def remove(self, chosen: Mask) -> None:
        kept = ~chosen
        self.cells, self.total = self.cells[:, kept], self.total[kept]
        if self._extremes is not None:
            self._extremes = self._extremes.compress(kept, 1)
