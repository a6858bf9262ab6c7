"""Reduced points on their way from the reducer to the journal."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranktrack._model.arrays import Floats

RankArray = NDArray[np.int32]


class Block(NamedTuple):
    """The points of some keys at some steps, which ascend."""

    round: int
    """How many `all_reduce` calls came before."""
    lap: int
    """How often the keys had gone back to an earlier step in this round. It only orders points."""
    visit: int
    """Tells apart the points that a key has at one step in one round."""
    keys: tuple[str, ...]
    steps: Floats
    times: Floats
    """When each step's first value was logged."""
    values: Floats
    """A row for each step, and a column for each key."""
    whole: bool
    """If not, some rank may still add to these points."""
    ranks: RankArray | None = None
    """Two arrays like `values`: which rank logged the lowest value, and which the highest; -1 if unknown."""


def in_order(blocks: Sequence[Block]) -> list[Block]:
    """Sorted so that each key's points follow each other as they were logged.

    Some backends take the point that came last for a key's last value. So where a key has several visits in
    one lap, their blocks are taken apart, and come step by step.
    """
    visits_of_lap: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
    for block in blocks:
        visits_of_lap[block.round, block.lap].add(block.visit)
    visits_of_key: defaultdict[tuple[int, int, str], set[int]] = defaultdict(set)
    for block in blocks:
        if len(visits_of_lap[block.round, block.lap]) > 1:
            for key in block.keys:
                visits_of_key[block.round, block.lap, key].add(block.visit)
    repeated = {key for (*_, key), visits in visits_of_key.items() if len(visits) > 1}
    if repeated:
        blocks = [part for b in blocks for part in ([b] if repeated.isdisjoint(b.keys) else _each_step(b))]
    return sorted(blocks, key=lambda block: (block.round, block.lap, block.steps[0], block.visit))


def _each_step(block: Block) -> Iterator[Block]:
    for index in range(len(block.steps)):
        row = slice(index, index + 1)
        ranks = None if block.ranks is None else block.ranks[:, row]
        yield block._replace(
            steps=block.steps[row], times=block.times[row], values=block.values[row], ranks=ranks
        )


Ints = NDArray[np.int64]


class Numbering(dict[str, int]):
    """Numbers keys in the order in which they are first looked up."""

    def __init__(self, keys: Sequence[str] = ()) -> None:
        super().__init__(zip(keys, itertools.count()))
        self._recent: dict[tuple[str, ...], Ints] = {}
        self._last: tuple[tuple[str, ...], Ints] = (), np.empty(0, np.int64)

    def __missing__(self, key: str) -> int:
        self[key] = number = len(self)
        return number

    def of(self, keys: tuple[str, ...]) -> Ints:
        """Most runs log the same few sets of keys again and again, so those are remembered."""
        if keys is self._last[0]:  # even hashing thousands of keys takes time
            return self._last[1]
        numbers = self._recent.get(keys)
        if numbers is None:
            if len(self._recent) >= 32:
                self._recent.clear()
            numbers = self._recent[keys] = np.fromiter(map(self.__getitem__, keys), np.int64, len(keys))
        self._last = keys, numbers
        return numbers
