"""Turns the values that many ranks sent for the same keys into cells, in one go."""

from __future__ import annotations

import numpy as np

from ranktrack._coordinator import cells
from ranktrack._coordinator.lag import Lag
from ranktrack._model.aggregations import AGGREGATIONS, Partials, Reduce
from ranktrack._model.arrays import Floats, Indexes, groups
from ranktrack._model.messages import LAP, STEP, TIME, VALUE_COLUMNS, VISIT, WEIGHT, Values

_MERGED_AT_ONCE = 128 << 10  # bytes of values: larger temporaries cost more in page faults than they save


class Pile:
    """Messages that differ only in their rows and values."""

    def __init__(self) -> None:
        self._ranks: list[int] = []
        self._messages: list[Values] = []

    @property
    def reduce(self) -> Reduce:
        return self._messages[0].reduce

    def add(self, rank: int, message: Values) -> None:
        self._ranks.append(rank)
        self._messages.append(message)

    def cells(self, keys: Indexes, now: float, lag: Lag) -> Floats:
        """Tables are merged step by step first, so a large world gives no more cells than a small one."""
        first, packed = self._messages[0], [message.rows for message in self._messages]
        counts = np.fromiter(map(len, packed), np.intp, len(packed)) // (8 * len(VALUE_COLUMNS))
        rows = np.frombuffer(b"".join(packed)).reshape(-1, len(VALUE_COLUMNS)).T
        ranks, ends = np.array(self._ranks, float).repeat(counts), counts.cumsum()
        if first.is_table:
            latest = rows[:, ends - 1]
            rows, parts = self._merge_tables(rows, ranks, [0, *ends.tolist()], len(keys))
            lag.add(first.key_ids, self._ranks, latest, rows)
            keys, parts = keys[:, None], parts._replace(total=parts.total.T)
        else:
            keys = np.tile(keys, len(packed))
            parts = AGGREGATIONS[first.reduce].start(self._values(slice(None)), rows[WEIGHT], ranks)
        found = np.empty((len(cells.FIELDS), *parts.total.shape))
        found[cells.KEY], found[cells.ROUND], found[cells.VISIT] = keys, first.round, rows[VISIT]
        found[cells.STEP], found[cells.LAP], found[cells.TIME] = rows[STEP], rows[LAP], rows[TIME]
        found[cells.TOUCHED] = found[cells.UNWRITTEN] = now
        found[cells.TOTAL], found[cells.WEIGHT], found[cells.RANK] = parts
        return found.reshape(len(cells.FIELDS), -1)

    def _merge_tables(
        self, rows: Floats, ranks: Floats, starts: list[int], width: int
    ) -> tuple[Floats, Partials]:
        """One row for each visit and step. `starts` is where each message's rows begin, and then the end."""
        aggregation, count = AGGREGATIONS[self.reduce], len(self._messages)
        firsts, numbers = groups([rows[VISIT], rows[STEP]])
        merged = aggregation.empty(len(firsts), width)
        at_once = max(1, _MERGED_AT_ONCE * count // (8 * width * len(numbers)))
        for index in range(0, count, at_once):
            some = slice(starts[index], starts[min(index + at_once, count)])
            values = self._values(slice(index, index + at_once)).reshape(-1, width)
            aggregation.merge(
                merged, numbers[some], aggregation.start(values, rows[WEIGHT, some], ranks[some])
            )
        merged_rows = rows[:, firsts]
        np.minimum.at(merged_rows[TIME], numbers, rows[TIME])
        return merged_rows, merged

    def _values(self, messages: slice) -> Floats:
        return np.frombuffer(b"".join([message.values for message in self._messages[messages]]))
