"""The reducer's entrance: messages about metrics go in, and blocks of points come out."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from typing_extensions import assert_never

from ranktrack._coordinator.reducer.cells import KEY, RANK, PointGrid, ranks_of
from ranktrack._coordinator.reducer.iterations import IterationPairing
from ranktrack._coordinator.reducer.points import OpenPoints
from ranktrack._coordinator.reducer.progress import DroppedRanges, LagEstimator, RankPositions
from ranktrack._diagnosis.rules.values import ValueWatch
from ranktrack._model.aggregations import AGGREGATIONS, MetricNames, Reduce
from ranktrack._model.arrays import Floats, Indexes, Mask
from ranktrack._model.blocks import Block, in_order
from ranktrack._model.entries import DefinitionEntry, HistogramEntry, Logged, RewindEntry, SourceEntry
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
from ranktrack._runtime import timeouts

_ALLOWANCE_WHEN_BEHIND = 4
"""During a backlog the open points may take this many times their usual memory, as their values will come."""
_TOO_FAR_APART = (
    "too many points wait for ranks that are behind. The oldest are stored as they are, and reach "
    "the backends only if those ranks still add to them"
)
_CACHED_KEY_SETS = 16
"""A script logs a few sets of keys again and again, so the numbers of this many are cached."""


class Reducer:
    """Owns one run's open points, and what is known of the ranks' positions.

    `add` only sorts messages into piles, and `collect` works through each pile with NumPy. So the work
    follows the values that arrive, and not the number of ranks or of keys that ever existed.
    """

    def __init__(
        self,
        names: MetricNames,
        warn: Callable[[str, str], None],
        *,
        diagnose: bool = True,
        name_of: Callable[[str], str] = tag_of,
    ) -> None:
        """`name_of` gives the present name of a key, for the texts of findings."""
        self._keys = MetricIds(names)
        self._positions = RankPositions()
        self._dropped_ranges = DroppedRanges()
        self._moves: list[tuple[bytes, bytes]] = []
        self._oldest_round = 0.0
        self._diagnose = diagnose
        self._with_extremes = False
        """Whether points keep which ranks logged their lowest and highest values."""
        self._warn = warn

        self.iterations = IterationPairing()
        self.lag = LagEstimator()
        self.dropped = 0
        """How many points had late values that could not be added."""
        self.values = ValueWatch(self._keys.names, self._keys.reductions, name_of)
        """The diagnosis' rules about values, which see each rank's own before they are reduced."""
        watch = self.values if diagnose else None
        self.points = {
            name: OpenPoints(aggregation, self._keys.numbers_of, self.lag, watch)
            for name, aggregation in AGGREGATIONS.items()
        }

    def add(self, rank: int, message: MetricMessage | Finished) -> None:
        """Takes a message. Its values get into points at the next `collect`."""
        if not self.iterations.holds(rank, message):
            self._add(rank, message)

    def finish(self, rank: int) -> None:
        """Notes that the rank logs no more into this run, so that no point waits for it."""
        self.add(rank, Finished())

    def observe(self, entry: Logged) -> Logged:
        """Takes note of a record that bears on steps or findings. Returns it as it is to be stored."""
        if isinstance(entry, HistogramEntry):
            return self.iterations.paired(entry)
        if isinstance(entry, DefinitionEntry):
            self.values.define(entry)
        elif isinstance(entry, SourceEntry) and entry.id == WANDB:
            self.iterations.expect(entry.rank)
        elif isinstance(entry, RewindEntry) and entry.source is not None:
            for points in self.points.values():
                points.note_purge(entry.time)
        return entry

    def expect_all_ranks(self, now: float) -> None:
        """Counts every key as new, so that its points wait for ranks that have yet to log it."""
        self._positions.renew_keys(now)

    def collect(
        self,
        world_size: int | None,
        now: float,
        *,
        hold: float = 0,
        final: bool = False,
        is_behind: bool = False,
    ) -> list[Block]:
        """Returns the points that have become complete, and the open ones that changed `hold` seconds ago.

        With `final`, all points become complete. `is_behind` says that values are still on their way, so that
        no point becomes complete merely for having waited.
        """

        def is_passed(cells: Floats, keys: Indexes | None) -> Mask:
            return self._positions.is_passed(cells, keys, world_size, now)

        for rank, message in self.iterations.release(now, final=final):
            self._add(rank, message)
        self._positions.add_keys(len(self._keys.names), now)
        self._apply_moves()
        if self._diagnose and world_size and world_size > 1:
            self._with_extremes = True
            self.values.set_world_size(world_size)

        if final:
            idle_since = math.inf
        elif is_behind:
            idle_since = -math.inf
        else:
            idle_since = now - timeouts.COORDINATOR_IDLE_POINT
        blocks: list[Block] = []
        for points in self.points.values():
            too_late = points.merge(len(self._keys.names), now, with_extremes=self._with_extremes)
            if too_late is not None:
                self._report_too_late(too_late)
            if points.open_bytes:
                blocks += self._blocks(points, points.take_complete(is_passed, idle_since), is_complete=True)
                surplus = points.take_surplus(_ALLOWANCE_WHEN_BEHIND if is_behind else 1)
                blocks += self._blocks(points, surplus, is_complete=not is_behind)
                if surplus and is_behind:
                    self._warn(_TOO_FAR_APART, "surplus")
                blocks += self._blocks(points, points.take_unwritten(now - hold), is_complete=False)
        self._forget_old_rounds(world_size)
        return in_order(blocks)

    def _add(self, rank: int, message: MetricMessage | Finished) -> None:
        match message:
            case Values():
                self.points[message.reduce].add(rank, message)
            case Moves():
                self._moves.append((message.key_ids, message.moves))
            case NewKeys():
                self._keys.add(message.keys)
            case NewRound():
                self._positions.enter_round(rank, message.round)
            case Dropped():
                first, last = np.frombuffer(message.spans).reshape(2, 3, -1)
                self._dropped_ranges.add(self._keys.numbers_of(message.key_ids), first, last)
            case Finished():
                self._positions.enter_round(rank, math.inf)
                self.values.finish(rank)
                self.lag.forget(rank)
            case _:
                assert_never(message)

    def _apply_moves(self) -> None:
        """Moves the ranks' positions. Ranks that are in step send equal moves, which are made once."""
        if not self._moves:
            return
        rank_counts = Counter(self._moves)
        self._moves = []
        keys = [self._keys.numbers_of(key_ids) for key_ids, _ in rank_counts]
        moves = np.frombuffer(b"".join(moves for _, moves in rank_counts)).reshape(-1, 1 + 2 * POSITION_SIZE)
        # A move's first column says for how many keys it holds. This gives a column for each of those keys.
        positions = moves[:, 1:].T.repeat(moves[:, 0].astype(np.intp), axis=1)
        ranks = np.array(list(rank_counts.values()), float).repeat(list(map(len, keys)))
        self._positions.move(
            np.concatenate(keys), positions[:POSITION_SIZE], positions[POSITION_SIZE:], ranks
        )

    def _blocks(self, points: OpenPoints, grids: list[PointGrid], *, is_complete: bool) -> Iterator[Block]:
        """Yields the grids as blocks. A step that lacks a rank's dropped values never counts as complete."""
        for grid in grids:
            lacking = self._dropped_ranges.lacking(grid) if is_complete else None
            if lacking is None:
                parts = [(grid, is_complete)]
            else:
                parts = [(grid.at(~lacking), True), (grid.at(lacking), False)]
            for part, is_part_complete in parts:
                if len(part.steps):
                    yield self._block(points, part, is_complete=is_part_complete)

    def _block(self, points: OpenPoints, grid: PointGrid, *, is_complete: bool) -> Block:
        keys = self._keys.names_of(grid.keys)
        values = points.aggregation.finish(grid.total, grid.weight)
        ranks = None if grid.extremes is None else ranks_of(grid.extremes)
        return Block(
            grid.round, grid.lap, grid.visit, keys, grid.steps, grid.times, values, is_complete, ranks
        )

    def _forget_old_rounds(self, world_size: int | None) -> None:
        """Frees the archived points of the rounds that all ranks have left, which no value can correct."""
        oldest = self._positions.oldest_round(world_size)
        if oldest != self._oldest_round:
            self._oldest_round = oldest
            for points in self.points.values():
                points.archive.drop_rounds_before(oldest)

    def _report_too_late(self, cells: Floats) -> None:
        self.dropped += cells.shape[1]
        key, rank = cells[[KEY, RANK], 0].astype(int)
        self._warn(
            f"values of {self._keys.names[key]!r} from rank {rank} came too late to correct their points, "
            "and are dropped",
            "late",
        )


class MetricIds:
    """Turns the key ids in messages into small numbers, which index the reducer's arrays."""

    def __init__(self, metric_names: MetricNames) -> None:
        self.names: list[str] = []
        """The stored key of each number."""
        self.reductions: list[Reduce] = []
        """The reduction of each number."""
        self._metric_names = metric_names
        self._known: set[tuple[str, Reduce]] = set()
        self._number_of_name: dict[str, int] = {}
        self._sorted_ids = np.empty(0, "<i8")
        self._numbers = np.empty(0, np.intp)
        """The number for each of `_sorted_ids`, so that one binary search finds a whole message's numbers."""
        self._unsorted: list[tuple[bytes, int]] = []
        """The ids and numbers of the keys that are not in those two arrays yet."""
        self._cached_numbers: dict[bytes, Indexes] = {}
        self._names_array = np.empty(0, object)

    def add(self, keys: Sequence[tuple[str, Reduce]]) -> None:
        """Numbers the keys that are new. Every rank announces the same keys, so most are not."""
        for key in itertools.filterfalse(self._known.__contains__, keys):
            self._known.add(key)
            tag, reduce = key
            name = stored_key(self._metric_names.name(tag, reduce))
            if name not in self._number_of_name:
                self._number_of_name[name] = len(self.names)
                self.names.append(name)
                self.reductions.append(reduce)
            self._unsorted.append((key_id(tag, reduce), self._number_of_name[name]))

    def numbers_of(self, key_ids: bytes) -> Indexes:
        """Returns the numbers for a message's packed ids."""
        numbers = self._cached_numbers.get(key_ids)
        if numbers is None:
            self._sort()
            numbers = self._numbers[self._sorted_ids.searchsorted(np.frombuffer(key_ids, "<i8"))]
            if len(self._cached_numbers) >= _CACHED_KEY_SETS:
                self._cached_numbers.clear()
            self._cached_numbers[key_ids] = numbers
        return numbers

    def names_of(self, numbers: Indexes) -> tuple[str, ...]:
        return tuple(self._names_array[numbers].tolist())

    def _sort(self) -> None:
        if not self._unsorted:
            return
        new_ids, new_numbers = zip(*self._unsorted, strict=True)
        ids = np.append(self._sorted_ids, np.frombuffer(b"".join(new_ids), "<i8"))
        order = ids.argsort(kind="stable")
        self._sorted_ids = ids[order]
        self._numbers = np.append(self._numbers, new_numbers)[order]
        self._names_array = np.array(self.names, object)
        self._unsorted = []
