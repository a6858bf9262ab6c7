"""Reduces all ranks' values to points. No I/O, and no clock of its own."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from typing_extensions import assert_never

from ranktrack._coordinator import cells
from ranktrack._coordinator.lag import Lag
from ranktrack._coordinator.piles import Pile
from ranktrack._coordinator.points import Points
from ranktrack._coordinator.progress import Progress
from ranktrack._model.aggregations import AGGREGATIONS, MetricNames, Reduce
from ranktrack._model.arrays import Floats, Indexes
from ranktrack._model.blocks import Block
from ranktrack._model.messages import POSITION_SIZE, Metrics, Moves, NewKeys, NewRound, Values, key_id


class Reducer:
    """`add` only sorts messages into piles, and `collect` works through each pile with NumPy.

    So the work follows the values that arrive, and not the number of ranks or of keys that ever existed.
    """

    def __init__(self, names: MetricNames, warn: Callable[[str, str], None]) -> None:
        self.lag = Lag()
        self.dropped = 0
        """Points whose late values could not be added."""
        self.points = {reduce: Points(aggregation) for reduce, aggregation in AGGREGATIONS.items()}
        self._metric_names, self._warn = names, warn
        self._progress = Progress()
        self._names: list[str] = []  # by key number
        self._number_of_name: dict[str, int] = {}
        self._number_of_id: dict[int, int] = {}
        self._known: set[tuple[str, Reduce]] = set()
        self._values: dict[tuple[int, bool, bytes], Pile] = defaultdict(Pile)
        self._moves: Counter[Moves] = Counter()
        self._oldest_round = 0.0

    def add(self, rank: int, message: Metrics, now: float) -> None:
        match message:
            case Values():
                self._values[message.round, message.is_table, message.key_ids].add(rank, message)
            case Moves():
                self._moves[message] += 1
            case NewKeys():
                self._add_keys(message.keys, now)
            case NewRound():
                self._progress.enter_round(rank, message.round)
            case _:
                assert_never(message)

    def finish(self, rank: int) -> None:
        self._progress.enter_round(rank, math.inf)
        self.lag.forget(rank)

    def collect(
        self, world_size: int | None, now: float, *, hold: float = 0, final: bool = False
    ) -> list[Block]:
        """The points that have become whole, and the others that changed at least `hold` seconds ago."""
        self._merge_values(now)
        self._merge_moves()
        blocks: list[Block] = []
        for points in self.points.values():
            if points.open.size:
                whole = points.take_whole(lambda c: self._progress.is_whole(c, world_size, now) | final, now)
                blocks += (self._block(points, grid, whole=True) for grid in whole)
                blocks += (
                    self._block(points, grid, whole=False) for grid in points.take_unwritten(now - hold)
                )
        if (oldest := self._progress.oldest_round(world_size)) != self._oldest_round:
            self._oldest_round = oldest
            for points in self.points.values():
                points.archive.drop_rounds_before(oldest)
        return sorted(blocks, key=lambda block: (block.round, block.lap, block.steps[0], block.visit))

    def _block(self, points: Points, grid: cells.Grid, *, whole: bool) -> Block:
        keys = tuple(map(self._names.__getitem__, grid.keys.tolist()))
        values = points.aggregation.finish(grid.total, grid.weight)
        return Block(grid.round, grid.lap, grid.visit, keys, grid.steps, grid.times, values, whole)

    def _add_keys(self, keys: Sequence[tuple[str, Reduce]], now: float) -> None:
        if self._known.issuperset(keys):
            return
        for key in itertools.filterfalse(self._known.__contains__, keys):
            name = self._metric_names.name(*key)
            if name not in self._number_of_name:
                self._number_of_name[name] = len(self._names)
                self._names.append(name)
            self._number_of_id[int.from_bytes(key_id(*key), "little")] = self._number_of_name[name]
        self._known.update(keys)
        self._progress.add_keys(len(self._names), now)

    def _numbers(self, key_ids: bytes) -> Indexes:
        ids = np.frombuffer(key_ids, "<u8").tolist()
        return np.fromiter(map(self._number_of_id.__getitem__, ids), np.intp, len(ids))

    def _merge_moves(self) -> None:
        piles, self._moves = self._moves, Counter()
        if piles:
            numbers = {key_ids: self._numbers(key_ids) for key_ids in {message.key_ids for message in piles}}
            keys = [numbers[message.key_ids] for message in piles]
            runs = np.frombuffer(b"".join(message.moves for message in piles)).reshape(
                -1, 1 + 2 * POSITION_SIZE
            )
            old, new = np.split(runs[:, 1:].T.repeat(runs[:, 0].astype(np.intp), axis=1), 2)
            ranks = np.array(list(piles.values()), float).repeat(list(map(len, keys)))
            self._progress.move(np.concatenate(keys), old, new, ranks)

    def _merge_values(self, now: float) -> None:
        piles, self._values = self._values, defaultdict(Pile)
        arrived: dict[Reduce, list[Floats]] = defaultdict(list)
        for (*_, key_ids), pile in piles.items():
            arrived[pile.reduce].append(pile.cells(self._numbers(key_ids), now, self.lag))
        for reduce, parts in arrived.items():
            too_late = self.points[reduce].add(np.concatenate(parts, axis=1) if parts[1:] else parts[0])
            if too_late.size:
                self.dropped += too_late.shape[1]
                key, rank = too_late[[cells.KEY, cells.RANK], 0].astype(int)
                self._warn(
                    f"values of {self._names[key]!r} from rank {rank} came too late to correct their points, "
                    "and are dropped",
                    "late",
                )
