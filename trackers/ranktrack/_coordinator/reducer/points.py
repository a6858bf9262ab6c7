"""The points of one aggregation, from their first value until they are whole."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ranktrack._coordinator.reducer import cells
from ranktrack._coordinator.reducer import cells as extremes
from ranktrack._coordinator.reducer.archive import PointArchive
from ranktrack._coordinator.reducer.cells import (
    EXTREMES,
    FIELDS,
    HIGH,
    KEY,
    LAP,
    LOW,
    NAME,
    POSITION,
    RANK,
    ROUND,
    STEP,
    TIME,
    TOTAL,
    TOUCHED,
    UNWRITTEN,
    VISIT,
    WEIGHT,
    PointGrid,
    grids_of,
    merge_times,
    partials,
)
from ranktrack._coordinator.reducer.progress import LagEstimator
from ranktrack._diagnosis.rules.batches import ValueBatch
from ranktrack._model.aggregations import Aggregation, Partials
from ranktrack._model.arrays import (
    Floats,
    Indexes,
    Mask,
    groups,
    highest,
    is_among,
    is_last,
    precedes,
    sort_order,
    starts_of,
    widened,
)
from ranktrack._model.messages import Values

PATIENCE = 30.0
"""A point with no new value for this long is whole."""
MAX_OPEN_BYTES = 64 << 20
_MAX_TABLES = 32
_NO_TABLE = b""

Pile = tuple[list[int], list[Values]]
"""Messages, and the rank of each."""


class OpenPoints:
    """Keeps each open point in a `DensePoints` or among the `SparsePoints`.

    A point is in a table only while no other table or cell can be for the same point: its keys are in
    that table alone, and it lies beyond their frontier, the furthest point that they have had elsewhere.
    """

    def __init__(
        self,
        aggregation: Aggregation,
        numbers_of: Callable[[bytes], Indexes],
        lag: LagEstimator,
        watch: Callable[[ValueBatch], None] | None,
    ) -> None:
        self.aggregation = aggregation
        self.archive = PointArchive()
        self._numbers_of = numbers_of
        self._lag = lag
        self._watch = watch
        self._piles: dict[bytes, Pile] = defaultdict(lambda: ([], []))  # by the keys of a table
        self._tables: dict[bytes, DensePoints] = {}
        self._loose = SparsePoints(aggregation, self.archive)
        self._frontier = np.empty((3, 0))

    @property
    def open_bytes(self) -> int:
        return self._loose.cells.nbytes + sum(t.cells.nbytes + t.total.nbytes for t in self._tables.values())

    def add(self, rank: int, message: Values) -> None:
        ranks, messages = self._piles[message.key_ids if message.is_table else _NO_TABLE]
        ranks.append(rank)
        messages.append(message)

    def merge(self, key_count: int, now: float, *, with_extremes: bool) -> Floats | None:
        """Work through what was added. Returns the cells that came too late, if any."""
        if not self._piles:
            return None
        piles = self._piles
        self._piles = defaultdict(lambda: ([], []))
        self._frontier = widened(self._frontier, key_count, -np.inf)
        scattered = piles.pop(_NO_TABLE, None)
        loose = [self._scattered_cells(scattered, now, with_extremes)] if scattered else []
        for key_ids, (ranks, messages) in piles.items():
            if key_ids not in self._tables:
                self._tables[key_ids] = DensePoints(self.aggregation, self._numbers_of(key_ids))
            table = self._tables[key_ids]
            arrived = cells.cells_of_rows(ranks, messages, now)
            is_finite = table.merge(arrived, messages, with_extremes=with_extremes)
            if self._watch:
                self._watch(ValueBatch(table.keys, ranks, messages, is_finite))
            self._lag.add(key_ids, arrived, table.cells)
        loose = [*loose, *self._break_up_tables(loose)]
        if not loose:
            return None
        arrived = np.concatenate(loose, axis=1) if loose[1:] else loose[0]
        too_late = self._loose.merge(arrived, with_extremes=with_extremes)
        order = sort_order(arrived[cells.NAME])
        last = order[is_last(arrived[KEY][order])]
        self._advance_frontier(arrived[KEY][last].astype(np.intp), arrived[POSITION, last])
        return too_late if too_late.size else None

    def take_whole(
        self, is_passed: Callable[[Floats, Indexes | None], Mask], idle_since: float
    ) -> list[PointGrid]:
        """`is_passed` gets cells, and the keys if they are a table's."""
        return self._take(lambda rows, keys: is_passed(rows, keys) | (rows[TOUCHED] <= idle_since))

    def take_surplus(self, allowance: int) -> list[PointGrid]:
        """If over `allowance` times the usual limit is open, the older half of the points."""

        def older_half(rows: Floats, keys: Indexes | None) -> Mask:
            chosen = np.zeros(rows.shape[1], bool)
            chosen[np.lexsort([rows[cells.STEP], rows[TOUCHED]])[: len(chosen) // 2]] = True
            return chosen

        return self._take(older_half) if self.open_bytes > allowance * MAX_OPEN_BYTES else []

    def take_unwritten(self, before: float) -> list[PointGrid]:
        """The open points with a value that arrived `before` and that the journal lacks."""
        found: list[PointGrid] = []
        for holder, _ in self._holders():
            due = holder.cells[UNWRITTEN] <= before
            if due.any():
                holder.mark_written(due)
                found += holder.grids(due)
        return found

    def _holders(self) -> Iterator[tuple[DensePoints | SparsePoints, Indexes | None]]:
        if self._loose.cells.size:
            yield self._loose, None
        self._tables = {key_ids: table for key_ids, table in self._tables.items() if table.cells.size}
        yield from ((table, table.keys) for table in self._tables.values())

    def _take(self, choose: Callable[[Floats, Indexes | None], Mask]) -> list[PointGrid]:
        found: list[PointGrid] = []
        for holder, keys in self._holders():
            chosen = choose(holder.cells, keys)
            if chosen.any():
                found += holder.grids(chosen)
                if keys is not None:
                    self._advance_frontier(keys, holder.cells[POSITION, np.flatnonzero(chosen)[-1:]])
                holder.remove(chosen)
        for grid in found:
            self.archive.add(grid)
        self.archive.trim()
        return found

    def _scattered_cells(self, pile: Pile, now: float, with_extremes: bool) -> Floats:
        found = cells.cells_of_rows(*pile, now)
        found[KEY] = keys = self._numbers_of(b"".join([message.key_ids for message in pile[1]]))
        values = np.frombuffer(b"".join([message.values for message in pile[1]]))
        found[TOTAL] = self.aggregation.start(values, found[WEIGHT], found[RANK]).total
        is_finite = False
        if with_extremes:
            found[cells.LOW], found[cells.HIGH], is_finite = extremes.extremes_of(values, found[RANK])
        if self._watch:
            self._watch(ValueBatch(keys, *pile, is_finite))
        return found

    def _break_up_tables(self, scattered: list[Floats]) -> Iterator[Floats]:
        """Gives the cells of the rows that may not stay in their tables."""
        tables = sorted(self._tables.values(), key=lambda table: -table.total.size)
        claims = np.bincount(
            np.concatenate([*(t.keys for t in tables), *(c[KEY].astype(np.intp) for c in scattered)])
        )
        for place, table in enumerate(tables):
            is_loose = np.ones(len(table.total), bool)
            if place < _MAX_TABLES and claims[table.keys].max() == 1:
                is_loose = ~precedes(highest(self._frontier.take(table.keys, axis=1)), table.cells[POSITION])
            if is_loose.any():
                yield table.take_cells(is_loose)

    def _advance_frontier(self, keys: Indexes, positions: Floats) -> None:
        old = self._frontier.take(keys, axis=1)
        self._frontier[:, keys] = np.where(precedes(old, positions), positions, old)


# MERGED from tables: The open points of keys that are logged together, kept as rows so that the work is not
# per point.


_LONG_MESSAGE = 150  # values: from here on, a NumPy call for each message costs less than joining them
_MERGED_AT_ONCE = 128 << 10  # bytes of values: larger temporaries cost more in page faults than they save


class DensePoints:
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
        old = numbers[:known]
        new = numbers[known:]
        cells = arrived.take(np.maximum(firsts - known, 0), axis=1)
        cells[:, old] = self.cells
        merged = self._aggregation.empty(len(firsts), len(self.keys))
        merged.total[old], merged.weight[old], merged.rank[old] = self.total, *self.cells[[WEIGHT, RANK]]
        if with_extremes:
            earlier = self._extremes
            self._extremes = extremes.empty_extremes(merged.total.shape)
            self._extremes[:, old] = np.nan if earlier is None else earlier
        is_finite = self._merge_values(merged, new, arrived, messages)
        cells[WEIGHT], cells[RANK] = merged.weight, merged.rank
        merge_times(cells, new, arrived)
        self.cells, self.total = cells, merged.total
        return is_finite

    def _merge_values(
        self, into: Partials, rows: Indexes, arrived: Floats, messages: Sequence[Values]
    ) -> bool:
        aggregation = self._aggregation
        width = len(self.keys)
        weights = arrived[WEIGHT]
        ranks = arrived[RANK]
        packed = [message.values for message in messages]
        found = self._extremes
        counts = np.fromiter(map(len, packed), np.intp, len(packed)) // (8 * width)
        is_adjacent = rows[1:] - rows[:-1] == 1
        is_adjacent[counts.cumsum()[:-1] - 1] = True  # from one message to the next
        if len(rows) * width >= _LONG_MESSAGE * len(messages) and is_adjacent.all():
            shaped = zip(packed, counts.tolist(), strict=True)
            spans = (np.ndarray((count, width), float, values) for values, count in shaped)
            aggregation.merge_spans(into, rows, spans, weights, ranks)
            return found is not None and extremes.merge_extreme_spans(found, rows, packed, counts, ranks)
        is_finite = found is not None
        at_once = max(1, _MERGED_AT_ONCE * len(messages) // (8 * width * len(rows)))
        start = 0
        for index in range(0, len(messages), at_once):
            values = np.frombuffer(b"".join(packed[index : index + at_once])).reshape(-1, width)
            some = slice(start, start := start + len(values))
            aggregation.merge(into, rows[some], aggregation.start(values, weights[some], ranks[some]))
            if found is not None:
                is_finite &= extremes.merge_extremes(found, rows[some], values, ranks[some])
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

    def grids(self, chosen: Mask) -> Iterator[PointGrid]:
        rows = self.cells[:, chosen]
        places = np.flatnonzero(chosen)
        starts = starts_of(rows[ROUND], rows[VISIT], rows[LAP]).tolist()
        for start, end in itertools.pairwise([*starts, len(places)]):
            round, visit, lap = rows[[ROUND, VISIT, LAP], start].astype(int).tolist()
            steps, times, weight = rows[[STEP, TIME, WEIGHT], start:end]
            some = places[start:end]
            found = None if self._extremes is None else self._extremes.take(some, 1)
            yield PointGrid(
                round, visit, lap, self.keys, steps, times, self.total[some], weight[:, None], found
            )

    def mark_written(self, chosen: Mask) -> None:
        self.cells[UNWRITTEN][chosen] = np.inf

    def remove(self, chosen: Mask) -> None:
        kept = ~chosen
        self.cells, self.total = self.cells[:, kept], self.total[kept]
        if self._extremes is not None:
            self._extremes = self._extremes.compress(kept, 1)


# MERGED from loose: The open points that fit in no table: those of keys that come in changing combinations,
# and corrections.


class SparsePoints:
    """`cells` has one for each point."""

    def __init__(self, aggregation: Aggregation, archive: PointArchive) -> None:
        self.cells: Floats = np.empty((len(FIELDS), 0))
        self._aggregation = aggregation
        self._archive = archive

    def merge(self, arrived: Floats, *, with_extremes: bool) -> Floats:
        """Add cells to their points. Returns those that came too late: their points are forgotten."""
        reopened, is_forgotten = self._archive.take_back(arrived)
        is_near = is_among(self.cells[STEP], np.sort(arrived[STEP]))
        cells = np.concatenate([self.cells.compress(is_near, axis=1), *reopened, arrived], axis=1)
        firsts, numbers = groups(cells[NAME])
        merged = cells.take(firsts, axis=1)  # a point keeps its first lap, which is part of its name on disk
        is_later = np.ones(len(numbers), bool)
        is_later[firsts] = False
        later = cells.compress(is_later, axis=1)
        places = numbers[is_later]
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
            for grid in grids_of(merged[:, is_unchanged]):
                self._archive.add(grid)
            too_late = merged[:, is_too_late]
            merged = merged.compress(~(is_too_late | is_unchanged), axis=1)
        self.cells = np.concatenate([self.cells.compress(~is_near, axis=1), merged], axis=1)
        return too_late

    def grids(self, chosen: Mask) -> Iterator[PointGrid]:
        return grids_of(self.cells.compress(chosen, axis=1))

    def mark_written(self, chosen: Mask) -> None:
        self.cells[UNWRITTEN][chosen] = np.inf

    def remove(self, chosen: Mask) -> None:
        self.cells = self.cells.compress(~chosen, axis=1)
