"""The points of one aggregation, from their first value until they are whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from ranktrack._coordinator.reducing import cells, extremes
from ranktrack._coordinator.reducing.archive import Archive
from ranktrack._coordinator.reducing.cells import KEY, POSITION, RANK, TOTAL, TOUCHED, UNWRITTEN, WEIGHT, Grid
from ranktrack._coordinator.reducing.lag import Lag
from ranktrack._coordinator.reducing.loose import LoosePoints
from ranktrack._coordinator.reducing.tables import Table
from ranktrack._diagnosis.batches import Batch
from ranktrack._model.aggregations import Aggregation
from ranktrack._model.arrays import Floats, Indexes, Mask, highest, is_last, precedes, sort_order, widened
from ranktrack._model.messages import Values

PATIENCE = 30.0
"""A point with no new value for this long is whole."""
MAX_OPEN_BYTES = 64 << 20
_MAX_TABLES = 32
_NO_TABLE = b""

Pile = tuple[list[int], list[Values]]
"""Messages, and the rank of each."""


class Points:
    """Keeps each open point in a `Table` or among the `LoosePoints`, and the whole ones in an `Archive`.

    A point is in a table only while no other table or cell can be for the same point: its keys are in
    that table alone, and it lies beyond their frontier, the furthest point that they have had elsewhere.
    """

    def __init__(
        self,
        aggregation: Aggregation,
        numbers_of: Callable[[bytes], Indexes],
        lag: Lag,
        watch: Callable[[Batch], None] | None,
    ) -> None:
        self.aggregation, self.archive = aggregation, Archive()
        self._numbers_of, self._lag, self._watch = numbers_of, lag, watch
        self._piles: dict[bytes, Pile] = defaultdict(lambda: ([], []))  # by the keys of a table
        self._tables: dict[bytes, Table] = {}
        self._loose = LoosePoints(aggregation, self.archive)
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
        piles, self._piles = self._piles, defaultdict(lambda: ([], []))
        self._frontier = widened(self._frontier, key_count, -np.inf)
        scattered = piles.pop(_NO_TABLE, None)
        loose = [self._scattered_cells(scattered, now, with_extremes)] if scattered else []
        for key_ids, (ranks, messages) in piles.items():
            if key_ids not in self._tables:
                self._tables[key_ids] = Table(self.aggregation, self._numbers_of(key_ids))
            table, arrived = self._tables[key_ids], cells.of_rows(ranks, messages, now)
            is_finite = table.merge(arrived, messages, with_extremes=with_extremes)
            if self._watch:
                self._watch(Batch(table.keys, ranks, messages, is_finite))
            self._lag.add(key_ids, arrived, table.cells)
        if not (loose := [*loose, *self._break_up_tables(loose)]):
            return None
        arrived = np.concatenate(loose, axis=1) if loose[1:] else loose[0]
        too_late = self._loose.merge(arrived, with_extremes=with_extremes)
        order = sort_order(arrived[cells.NAME])
        last = order[is_last(arrived[KEY][order])]
        self._advance_frontier(arrived[KEY][last].astype(np.intp), arrived[POSITION, last])
        return too_late if too_late.size else None

    def take_whole(
        self, is_passed: Callable[[Floats, Indexes | None], Mask], idle_since: float
    ) -> list[Grid]:
        """`is_passed` gets cells, and the keys if they are a table's."""
        return self._take(lambda rows, keys: is_passed(rows, keys) | (rows[TOUCHED] <= idle_since))

    def take_surplus(self, allowance: int) -> list[Grid]:
        """If over `allowance` times the usual limit is open, the older half of the points."""

        def older_half(rows: Floats, keys: Indexes | None) -> Mask:
            chosen = np.zeros(rows.shape[1], bool)
            chosen[np.lexsort([rows[cells.STEP], rows[TOUCHED]])[: len(chosen) // 2]] = True
            return chosen

        return self._take(older_half) if self.open_bytes > allowance * MAX_OPEN_BYTES else []

    def take_unwritten(self, before: float) -> list[Grid]:
        """The open points with a value that arrived `before` and that the journal lacks."""
        found: list[Grid] = []
        for holder, _ in self._holders():
            if (due := holder.cells[UNWRITTEN] <= before).any():
                holder.mark_written(due)
                found += holder.grids(due)
        return found

    def _holders(self) -> Iterator[tuple[Table | LoosePoints, Indexes | None]]:
        if self._loose.cells.size:
            yield self._loose, None
        self._tables = {key_ids: table for key_ids, table in self._tables.items() if table.cells.size}
        yield from ((table, table.keys) for table in self._tables.values())

    def _take(self, choose: Callable[[Floats, Indexes | None], Mask]) -> list[Grid]:
        found: list[Grid] = []
        for holder, keys in self._holders():
            if (chosen := choose(holder.cells, keys)).any():
                found += holder.grids(chosen)
                if keys is not None:
                    self._advance_frontier(keys, holder.cells[POSITION, np.flatnonzero(chosen)[-1:]])
                holder.remove(chosen)
        for grid in found:
            self.archive.add(grid)
        self.archive.trim()
        return found

    def _scattered_cells(self, pile: Pile, now: float, with_extremes: bool) -> Floats:
        found = cells.of_rows(*pile, now)
        found[KEY] = keys = self._numbers_of(b"".join([message.key_ids for message in pile[1]]))
        values = np.frombuffer(b"".join([message.values for message in pile[1]]))
        found[TOTAL] = self.aggregation.start(values, found[WEIGHT], found[RANK]).total
        is_finite = False
        if with_extremes:
            found[cells.LOW], found[cells.HIGH], is_finite = extremes.start(values, found[RANK])
        if self._watch:
            self._watch(Batch(keys, *pile, is_finite))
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
