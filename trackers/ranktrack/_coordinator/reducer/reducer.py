"""Reduces all ranks' values to points. No I/O, and no clock of its own."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from typing_extensions import assert_never

from ranktrack._coordinator.reducer import cells
from ranktrack._coordinator.reducer.cells import KEY, RANK, PointGrid
from ranktrack._coordinator.reducer.findings import NamedValues
from ranktrack._coordinator.reducer.iterations import IterationPairing
from ranktrack._coordinator.reducer.points import PATIENCE, OpenPoints
from ranktrack._coordinator.reducer.progress import DroppedRanges, LagEstimator, RankPositions
from ranktrack._model.aggregations import AGGREGATIONS, MetricNames, Reduce
from ranktrack._model.arrays import Floats, Indexes, Mask
from ranktrack._model.blocks import Block, in_order
from ranktrack._model.entries import DefinitionEntry, HistogramEntry, Logged, SourceEntry
from ranktrack._model.messages import (
    POSITION_SIZE,
    Dropped,
    Finished,
    MetricMessage,
    Moves,
    NewKeys,
    NewRound,
    Values,
    key_id,
)
from ranktrack._model.sources import WANDB, stored_key, tag_of

_ALLOWANCE_WHEN_BEHIND = 4
_TOO_FAR_APART = (
    "too many points wait for ranks that are behind. The oldest are stored as they are, and reach "
    "the backends only if those ranks still add to them"
)


class Reducer:
    """`add` only sorts messages into piles, and `collect` works through each pile with NumPy.

    So the work follows the values that arrive, and not the number of ranks or of keys that ever existed.
    """

    def __init__(
        self,
        names: MetricNames,
        warn: Callable[[str, str], None],
        *,
        diagnose: bool = True,
        name_of: Callable[[str], str] = tag_of,
    ) -> None:
        """`name_of` gives the present name of a key, for findings."""
        self.iterations = IterationPairing()
        self.lag = LagEstimator()
        self.dropped = 0
        """Points whose late values could not be added."""
        self._keys = MetricIds(names)
        self._progress = RankPositions()
        self._gaps = DroppedRanges()
        self.values = NamedValues(self._keys.names, self._keys.reductions, name_of)
        self._diagnose = diagnose
        self._with_extremes = False
        watch = self.values.add if diagnose else None
        self.points = {
            name: OpenPoints(kind, self._keys.numbers_of, self.lag, watch)
            for name, kind in AGGREGATIONS.items()
        }
        self._moves: list[tuple[bytes, bytes]] = []
        self._oldest_round = 0.0
        self._warn = warn

    def add(self, rank: int, message: MetricMessage | Finished) -> None:
        if not self.iterations.holds(rank, message):
            self._add(rank, message)

    def observe(self, entry: Logged) -> Logged:
        """Every other entry of the run passes through here. Returns it as it is to be stored."""
        if isinstance(entry, HistogramEntry):
            return self.iterations.paired(entry)
        if isinstance(entry, DefinitionEntry):
            self.values.define(entry)
        elif isinstance(entry, SourceEntry) and entry.id == WANDB:
            self.iterations.expect(entry.rank)
        return entry

    def finish(self, rank: int) -> None:
        self.add(rank, Finished())

    def _add(self, rank: int, message: MetricMessage | Finished) -> None:
        match message:
            case Values():
                self.points[message.reduce].add(rank, message)
            case Moves():
                self._moves.append((message.key_ids, message.moves))
            case NewKeys():
                self._keys.add(message.keys)
            case NewRound():
                self._progress.enter_round(rank, message.round)
            case Dropped():
                first, last = np.frombuffer(message.spans).reshape(2, 3, -1)
                self._gaps.add(self._keys.numbers_of(message.key_ids), first, last)
            case Finished():
                self._progress.enter_round(rank, math.inf)
                self.values.finish(rank)
                self.lag.forget(rank)
            case _:
                assert_never(message)

    def expect_all_ranks(self, now: float) -> None:
        """Every key counts as new, so that its points wait for ranks that have yet to log it."""
        self._progress.renew_keys(now)

    def collect(
        self,
        world_size: int | None,
        now: float,
        *,
        hold: float = 0,
        final: bool = False,
        is_behind: bool = False,
    ) -> list[Block]:
        """The points that have become whole, and the others that changed at least `hold` seconds ago.

        `is_behind` says that values are on their way, so no point is whole merely for having waited.
        """

        def is_passed(rows: Floats, keys: Indexes | None) -> Mask:
            return self._progress.is_passed(rows, keys, world_size, now)

        for rank, message in self.iterations.release(now, final=final):
            self._add(rank, message)
        self._progress.add_keys(len(self._keys.names), now)
        self._merge_moves()
        if self._diagnose and world_size and world_size > 1:
            self._with_extremes = True
            self.values.set_world_size(world_size)
        idle_since = math.inf if final else -math.inf if is_behind else now - PATIENCE
        blocks: list[Block] = []
        for points in self.points.values():
            too_late = points.merge(len(self._keys.names), now, with_extremes=self._with_extremes)
            if too_late is not None:
                self._count_dropped(too_late)
            if points.open_bytes:
                blocks += self._blocks(points, points.take_whole(is_passed, idle_since), whole=True)
                surplus = points.take_surplus(_ALLOWANCE_WHEN_BEHIND if is_behind else 1)
                blocks += self._blocks(points, surplus, whole=not is_behind)
                if surplus and is_behind:
                    self._warn(_TOO_FAR_APART, "surplus")
                blocks += self._blocks(points, points.take_unwritten(now - hold), whole=False)
        oldest = self._progress.oldest_round(world_size)
        if oldest != self._oldest_round:
            self._oldest_round = oldest
            for points in self.points.values():
                points.archive.drop_rounds_before(oldest)
        return in_order(blocks)

    def _blocks(self, points: OpenPoints, grids: list[PointGrid], *, whole: bool) -> Iterator[Block]:
        for grid in grids:
            parts = [(grid, whole)]
            if whole and (lacking := self._gaps.lacking(grid)) is not None:
                parts = [(grid.at(~lacking), True), (grid.at(lacking), False)]
            for part, is_whole in parts:
                if len(part.steps):
                    yield self._block(points, part, whole=is_whole)

    def _block(self, points: OpenPoints, grid: PointGrid, *, whole: bool) -> Block:
        keys = self._keys.names_of(grid.keys)
        values = points.aggregation.finish(grid.total, grid.weight)
        ranks = None if grid.extremes is None else cells.ranks_of(grid.extremes)
        return Block(grid.round, grid.lap, grid.visit, keys, grid.steps, grid.times, values, whole, ranks)

    def _merge_moves(self) -> None:
        """Ranks that are in step send equal moves, which are then made once, for all of them."""
        alike = Counter(self._moves)
        self._moves = []
        if alike:
            keys = [self._keys.numbers_of(key_ids) for key_ids, _ in alike]
            runs = np.frombuffer(b"".join(moves for _, moves in alike)).reshape(-1, 1 + 2 * POSITION_SIZE)
            positions = runs[:, 1:].T.repeat(runs[:, 0].astype(np.intp), axis=1)
            ranks = np.array(list(alike.values()), float).repeat(list(map(len, keys)))
            self._progress.move(
                np.concatenate(keys), positions[:POSITION_SIZE], positions[POSITION_SIZE:], ranks
            )

    def _count_dropped(self, too_late: Floats) -> None:
        self.dropped += too_late.shape[1]
        key, rank = too_late[[KEY, RANK], 0].astype(int)
        self._warn(
            f"values of {self._keys.names[key]!r} from rank {rank} came too late to correct their points, "
            "and are dropped",
            "late",
        )


# MERGED from metric_ids: Numbers the metrics of all ranks, by the keys under which they are stored.


_REMEMBERED = 16


class MetricIds:
    """Turns the key ids in messages into small numbers, and those into names."""

    def __init__(self, metric_names: MetricNames) -> None:
        self.names: list[str] = []
        self.reductions: list[Reduce] = []
        """Both by number."""
        self._metric_names = metric_names
        self._known: set[tuple[str, Reduce]] = set()
        self._by_name: dict[str, int] = {}
        self._ids, self._numbers = np.empty(0, "<i8"), np.empty(0, np.intp)  # sorted by id
        self._unsorted: list[tuple[bytes, int]] = []
        self._recent_numbers: dict[bytes, Indexes] = {}
        self._names_array = np.empty(0, object)

    def add(self, keys: Sequence[tuple[str, Reduce]]) -> None:
        for key in itertools.filterfalse(self._known.__contains__, keys):
            self._known.add(key)
            name = stored_key(self._metric_names.name(*key))
            if name not in self._by_name:
                self._by_name[name] = len(self.names)
                self.names.append(name)
                self.reductions.append(key[1])
            self._unsorted.append((key_id(*key), self._by_name[name]))

    def numbers_of(self, key_ids: bytes) -> Indexes:
        numbers = self._recent_numbers.get(key_ids)
        if numbers is None:
            self._sort()
            numbers = self._numbers[self._ids.searchsorted(np.frombuffer(key_ids, "<i8"))]
            if len(self._recent_numbers) >= _REMEMBERED:
                self._recent_numbers.clear()
            self._recent_numbers[key_ids] = numbers
        return numbers

    def names_of(self, numbers: Indexes) -> tuple[str, ...]:
        return tuple(self._names_array[numbers].tolist())

    def _sort(self) -> None:
        if self._unsorted:
            new_ids, new_numbers = zip(*self._unsorted, strict=True)
            ids = np.append(self._ids, np.frombuffer(b"".join(new_ids), "<i8"))
            self._names_array = np.array(self.names, object)
            order = ids.argsort(kind="stable")
            self._ids, self._numbers = ids[order], np.append(self._numbers, new_numbers)[order]
            self._unsorted = []
