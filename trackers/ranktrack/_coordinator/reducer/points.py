"""The open points of one aggregation, from their first value until they are complete.

There are a fast and a general way to hold them. `DensePoints` holds keys that are always logged together, as
one row for each step. `SparsePoints` holds a cell for each point, and so can hold anything, at over ten times
the cost for each value. `OpenPoints` decides which holds what.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ranktrack._coordinator.reducer.archive import PointArchive
from ranktrack._coordinator.reducer.cells import (
    EXTREMES,
    FIELDS,
    FLOAT_BYTES,
    HIGH,
    IDENTITY,
    KEY,
    LAP,
    LOW,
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
    cells_of_rows,
    empty_extremes,
    extremes_of,
    grids_of,
    merge_extreme_spans,
    merge_extremes,
    merge_times,
    partials,
)
from ranktrack._coordinator.reducer.progress import LagEstimator
from ranktrack._diagnosis.rules.batches import ValueBatch
from ranktrack._diagnosis.rules.values import ValueWatch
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

MAX_OPEN_BYTES = 64 << 20
"""Beyond this much memory, the older half of the open points is closed, as when a rank is far behind.

That is 400,000 steps of ten dense keys, or 760,000 sparse points.
"""
_MAX_DENSE_KEY_SETS = 32
"""Each `DensePoints` costs some NumPy calls a tick, so only this many of the largest are kept."""
_SPARSE_PILE = b""
"""The name of the pile of messages in which each value has a key of its own."""
_LONG_MESSAGE = 150
"""From this many values in a message on, a NumPy call for each message costs less than joining them."""
_BYTES_MERGED_AT_ONCE = 128 << 10
"""Larger temporary arrays cost more in page faults than they save in calls."""

_Pile = tuple[list[int], list[Values]]
"""The ranks of some messages, and those messages."""
_Chooser = Callable[[Floats, Indexes | None], Mask]
"""It selects among cells. It also gets the keys for which each cell stands, if the cells are dense."""


class OpenPoints:
    """Owns the dense and the sparse open points of one aggregation, and the archive of the complete ones.

    A point may be dense only while it cannot be held anywhere else too. So its keys must be in no other set
    of keys that is open, and it must lie beyond their *watermark*, the furthest position that they have
    had among the sparse or the archived points. Any other row is broken up into sparse points.
    """

    def __init__(
        self,
        aggregation: Aggregation,
        numbers_of: Callable[[bytes], Indexes],
        lag: LagEstimator,
        watch: ValueWatch | None,
    ) -> None:
        """`numbers_of` turns key ids into numbers. `lag` and `watch` are shown each rank's own values."""
        self.aggregation = aggregation
        self.archive = PointArchive()
        self._numbers_of = numbers_of
        self._lag = lag
        self._watch = watch
        self._piles = _new_piles()
        """The messages that wait for `merge`, by their key ids."""
        self._dense: dict[bytes, DensePoints] = {}
        self._sparse = SparsePoints(aggregation, self.archive)
        self._watermarks = np.empty((3, 0))
        """A round, a visit and a step for each key."""

    @property
    def open_bytes(self) -> int:
        dense_bytes = sum(dense.cells.nbytes + dense.total.nbytes for dense in self._dense.values())
        return dense_bytes + self._sparse.cells.nbytes

    def add(self, rank: int, message: Values) -> None:
        ranks, messages = self._piles[message.key_ids if message.is_table else _SPARSE_PILE]
        ranks.append(rank)
        messages.append(message)

    def note_purge(self, time: float) -> None:
        """Keeps the points that were logged from `time` on from sharing a time with earlier ones."""
        bisect.insort(self._sparse.purge_times, time)

    def merge(self, key_count: int, now: float, *, with_extremes: bool) -> Floats | None:
        """Adds the piled messages to their points. Returns the cells that came too late, if there are any."""
        if not self._piles:
            return None
        piles = self._piles
        self._piles = _new_piles()
        self._watermarks = widened(self._watermarks, key_count, -np.inf)
        sparse_pile = piles.pop(_SPARSE_PILE, None)
        sparse = [self._sparse_cells(sparse_pile, now, with_extremes)] if sparse_pile else []
        for key_ids, pile in piles.items():
            self._merge_dense(key_ids, pile, now, with_extremes)
        sparse = [*sparse, *self._break_up_dense(sparse)]
        if not sparse:
            return None

        arrived = np.concatenate(sparse, axis=1) if len(sparse) > 1 else sparse[0]
        too_late = self._sparse.merge(arrived, with_extremes=with_extremes)
        order = sort_order(arrived[IDENTITY])
        furthest = order[is_last(arrived[KEY][order])]
        self._raise_watermarks(arrived[KEY][furthest].astype(np.intp), arrived[POSITION, furthest])
        return too_late if too_late.size else None

    def take_complete(self, is_passed: _Chooser, idle_since: float) -> list[PointGrid]:
        """Closes and returns the points that all ranks have passed, and those idle since `idle_since`."""
        return self._close(lambda cells, keys: is_passed(cells, keys) | (cells[TOUCHED] <= idle_since))

    def take_surplus(self, allowance: int) -> list[PointGrid]:
        """Closes and returns the older half of the points, if they take `allowance` times the usual limit."""

        def older_half(cells: Floats, keys: Indexes | None) -> Mask:
            chosen = np.zeros(cells.shape[1], bool)
            oldest_first = np.lexsort([cells[STEP], cells[TOUCHED]])
            chosen[oldest_first[: len(chosen) // 2]] = True
            return chosen

        return self._close(older_half) if self.open_bytes > allowance * MAX_OPEN_BYTES else []

    def take_unwritten(self, before: float) -> list[PointGrid]:
        """Returns the open points with a value that the journal lacks and that had arrived by `before`."""
        found: list[PointGrid] = []
        for holder, _ in self._holders():
            is_due = holder.cells[UNWRITTEN] <= before
            if is_due.any():
                holder.cells[UNWRITTEN][is_due] = np.inf
                found += holder.grids(is_due)
        return found

    def _merge_dense(self, key_ids: bytes, pile: _Pile, now: float, with_extremes: bool) -> None:
        ranks, messages = pile
        if key_ids not in self._dense:
            self._dense[key_ids] = DensePoints(self.aggregation, self._numbers_of(key_ids))
        dense = self._dense[key_ids]
        arrived = cells_of_rows(ranks, messages, now)
        is_finite = dense.merge(arrived, messages, with_extremes=with_extremes)
        if self._watch:
            self._watch.add(ValueBatch(dense.keys, ranks, messages, is_finite))
        self._lag.add(key_ids, arrived, dense.cells)

    def _sparse_cells(self, pile: _Pile, now: float, with_extremes: bool) -> Floats:
        """Returns a cell for each value of messages in which each value has a key of its own."""
        ranks, messages = pile
        keys = self._numbers_of(b"".join([message.key_ids for message in messages]))
        values = np.frombuffer(b"".join([message.values for message in messages]))
        cells = cells_of_rows(ranks, messages, now)
        cells[KEY] = keys
        cells[TOTAL] = self.aggregation.start(values, cells[WEIGHT], cells[RANK]).total
        is_finite = False
        if with_extremes:
            cells[LOW], cells[HIGH], is_finite = extremes_of(values, cells[RANK])
        if self._watch:
            self._watch.add(ValueBatch(keys, ranks, messages, is_finite))
        return cells

    def _break_up_dense(self, sparse: list[Floats]) -> Iterator[Floats]:
        """Removes the rows that may not stay dense, and yields their cells. `sparse` have just arrived."""
        largest_first = sorted(self._dense.values(), key=lambda dense: -dense.total.size)
        all_keys = [
            *(dense.keys for dense in largest_first),
            *(cells[KEY].astype(np.intp) for cells in sparse),
        ]
        uses_of_key = np.bincount(np.concatenate(all_keys))
        for index, dense in enumerate(largest_first):
            if index < _MAX_DENSE_KEY_SETS and uses_of_key[dense.keys].max() == 1:
                watermark = highest(self._watermarks.take(dense.keys, axis=1))
                must_go = ~precedes(watermark, dense.cells[POSITION])
            else:
                must_go = np.ones(len(dense.total), bool)
            if must_go.any():
                yield dense.take_cells(must_go)

    def _close(self, choose: _Chooser) -> list[PointGrid]:
        """Moves the chosen points to the archive, and returns them."""
        found: list[PointGrid] = []
        for holder, keys in self._holders():
            chosen = choose(holder.cells, keys)
            if chosen.any():
                found += holder.grids(chosen)
                if keys is not None:  # Dense rows are sorted, so the last chosen one is the furthest.
                    self._raise_watermarks(keys, holder.cells[POSITION, np.flatnonzero(chosen)[-1:]])
                holder.remove(chosen)
        for grid in found:
            self.archive.add(grid)
        self.archive.trim()
        return found

    def _holders(self) -> Iterator[tuple[DensePoints | SparsePoints, Indexes | None]]:
        """Yields all that hold any points, the dense ones with their keys. Empty dense ones are dropped."""
        if self._sparse.cells.size:
            yield self._sparse, None
        self._dense = {key_ids: dense for key_ids, dense in self._dense.items() if dense.cells.size}
        for dense in self._dense.values():
            yield dense, dense.keys

    def _raise_watermarks(self, keys: Indexes, positions: Floats) -> None:
        old = self._watermarks.take(keys, axis=1)
        self._watermarks[:, keys] = np.where(precedes(old, positions), positions, old)


def _new_piles() -> dict[bytes, _Pile]:
    return defaultdict(lambda: ([], []))


class DensePoints:
    """The open points of keys that are logged together, with a row for each position, in order.

    One cell stands for all of the keys at a position. Only the totals and the extremes are kept for each key.
    """

    def __init__(self, aggregation: Aggregation, keys: Indexes) -> None:
        self.keys = keys
        self.cells: Floats = np.empty((len(FIELDS), 0))
        self.total: Floats = np.empty((0, len(keys)))
        """It has a row for each cell, and a column for each key."""
        self._extremes: Floats | None = None
        self._aggregation = aggregation

    def merge(self, arrived: Floats, messages: Sequence[Values], *, with_extremes: bool) -> bool:
        """Adds the messages' values to their points. `arrived` has a cell for each of the messages' rows.

        Returns True if the work on the extremes has shown that all values are finite, which spares the
        diagnosis a pass over them.
        """
        old_count = len(self.total)
        firsts, rows = groups(np.concatenate([self.cells[POSITION], arrived[POSITION]], axis=1))
        rows_of_old = rows[:old_count]
        rows_of_arrived = rows[old_count:]

        # Each position's cell is the old one if there is one, and else the first that has arrived.
        cells = arrived.take(np.maximum(firsts - old_count, 0), axis=1)
        cells[:, rows_of_old] = self.cells
        merged = self._aggregation.empty(len(firsts), len(self.keys))
        merged.total[rows_of_old] = self.total
        merged.weight[rows_of_old] = self.cells[WEIGHT]
        merged.rank[rows_of_old] = self.cells[RANK]
        if with_extremes:
            extremes = empty_extremes(merged.total.shape)
            extremes[:, rows_of_old] = np.nan if self._extremes is None else self._extremes
            self._extremes = extremes

        is_finite = self._merge_values(merged, rows_of_arrived, arrived, messages)
        cells[WEIGHT] = merged.weight
        cells[RANK] = merged.rank
        merge_times(cells, rows_of_arrived, arrived)
        self.cells = cells
        self.total = merged.total
        return is_finite

    def take_cells(self, chosen: Mask) -> Floats:
        """Removes these rows, and returns a cell for each of their points."""
        found = np.empty((len(FIELDS), int(chosen.sum()), len(self.keys)))
        found[:] = self.cells[:, chosen, None]
        found[KEY] = self.keys
        found[TOTAL] = self.total[chosen]
        if self._extremes is not None:
            found[EXTREMES] = self._extremes[:, chosen]
        self.remove(chosen)
        return found.reshape(len(FIELDS), -1)

    def grids(self, chosen: Mask) -> Iterator[PointGrid]:
        """Yields these rows, as a grid for each round, visit and lap."""
        cells = self.cells[:, chosen]
        chosen_rows = np.flatnonzero(chosen)
        starts = starts_of(cells[ROUND], cells[VISIT], cells[LAP]).tolist()
        for start, end in itertools.pairwise([*starts, len(chosen_rows)]):
            round, visit, lap = cells[[ROUND, VISIT, LAP], start].astype(int).tolist()
            steps, times, weight = cells[[STEP, TIME, WEIGHT], start:end]
            rows = chosen_rows[start:end]
            extremes = None if self._extremes is None else self._extremes.take(rows, 1)
            yield PointGrid(
                round, visit, lap, self.keys, steps, times, self.total[rows], weight[:, None], extremes
            )

    def remove(self, chosen: Mask) -> None:
        kept = ~chosen
        self.cells = self.cells[:, kept]
        self.total = self.total[kept]
        if self._extremes is not None:
            self._extremes = self._extremes.compress(kept, 1)

    def _merge_values(
        self, into: Partials, rows: Indexes, arrived: Floats, messages: Sequence[Values]
    ) -> bool:
        """Adds each of the messages' rows to the row of `into` that `rows` gives. Returns as `merge` does."""
        width = len(self.keys)
        weights = arrived[WEIGHT]
        ranks = arrived[RANK]
        packed = [message.values for message in messages]
        row_counts = np.fromiter(map(len, packed), np.intp, len(packed)) // (FLOAT_BYTES * width)
        extremes = self._extremes

        # A long message whose rows go to adjacent rows is added as one slice, straight from its bytes.
        is_adjacent = rows[1:] - rows[:-1] == 1
        is_adjacent[row_counts.cumsum()[:-1] - 1] = True  # These pairs lie in two different messages.
        if len(rows) * width >= _LONG_MESSAGE * len(messages) and is_adjacent.all():
            shaped = zip(packed, row_counts.tolist(), strict=True)
            spans = (np.ndarray((count, width), float, values) for values, count in shaped)
            self._aggregation.merge_spans(into, rows, spans, weights, ranks)
            return extremes is not None and merge_extreme_spans(extremes, rows, packed, row_counts, ranks)

        # Other messages are joined, some at a time, and their rows are scattered.
        is_finite = extremes is not None
        at_once = max(1, _BYTES_MERGED_AT_ONCE * len(messages) // (FLOAT_BYTES * width * len(rows)))
        start = 0
        for index in range(0, len(messages), at_once):
            values = np.frombuffer(b"".join(packed[index : index + at_once])).reshape(-1, width)
            part = slice(start, start + len(values))
            start = part.stop
            self._aggregation.merge(
                into, rows[part], self._aggregation.start(values, weights[part], ranks[part])
            )
            if extremes is not None:
                is_finite &= merge_extremes(extremes, rows[part], values, ranks[part])
        return is_finite


class SparsePoints:
    """The open points that cannot be dense, with a cell for each.

    They are those of keys that come in changing combinations, and those that a late value has reopened.
    """

    def __init__(self, aggregation: Aggregation, archive: PointArchive) -> None:
        self.cells: Floats = np.empty((len(FIELDS), 0))
        self.purge_times: list[float] = []
        self._aggregation = aggregation
        self._archive = archive

    def merge(self, arrived: Floats, *, with_extremes: bool) -> Floats:
        """Adds cells to their points. Returns those that came too late, as their points are forgotten."""
        reopened, is_forgotten = self._archive.take_back(arrived)
        # Only the open points at the steps that have arrived are sorted, so that the others cost little.
        is_near = is_among(self.cells[STEP], np.sort(arrived[STEP]))
        cells = np.concatenate([self.cells.compress(is_near, axis=1), *reopened, arrived], axis=1)
        firsts, numbers = groups(cells[IDENTITY])

        # The later cells of a point are added to its first. So it keeps its first lap, by which the journal
        # knows it.
        merged = cells.take(firsts, axis=1)
        is_later = np.ones(len(numbers), bool)
        is_later[firsts] = False
        later = cells.compress(is_later, axis=1)
        targets = numbers[is_later]
        self._aggregation.merge(partials(merged), targets, partials(later))
        merge_times(merged, targets, later)
        if with_extremes:
            with np.errstate(invalid="ignore"):
                np.minimum.at(merged[LOW], targets, later[LOW])
                np.maximum.at(merged[HIGH], targets, later[HIGH])

        too_late = merged[:, :0]
        if reopened or is_forgotten.any():
            # A point is too late if it may be forgotten and its first cell is one that has just arrived.
            not_arrived = np.zeros(len(numbers) - len(is_forgotten), bool)
            is_too_late = np.append(not_arrived, is_forgotten)[firsts]
            # The archive gives back entire rows. Their points that got no value return to it.
            is_unchanged = merged[TOUCHED] == -np.inf
            for grid in grids_of(merged[:, is_unchanged], self.purge_times):
                self._archive.add(grid)
            too_late = merged[:, is_too_late]
            merged = merged.compress(~(is_too_late | is_unchanged), axis=1)
        self.cells = np.concatenate([self.cells.compress(~is_near, axis=1), merged], axis=1)
        return too_late

    def grids(self, chosen: Mask) -> Iterator[PointGrid]:
        return grids_of(self.cells.compress(chosen, axis=1), self.purge_times)

    def remove(self, chosen: Mask) -> None:
        self.cells = self.cells.compress(~chosen, axis=1)
