"""Defines `Block`, the form in which points go from the reducer to the journal.

Points stay in NumPy arrays all the way, so that the cost in Python is for each block and not for each point.
`Numbering` lets the stages that keep such arrays refer to keys by number.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranktrack._model.arrays import Floats

Ints = NDArray[np.int64]
RankArray = NDArray[np.int32]

_REMEMBERED_KEY_SETS = 32
"""A `Numbering` remembers this many sets of keys, which bounds its memory if the sets keep changing."""


class Block(NamedTuple):
    """The points of some keys at some ascending steps."""

    round: int
    """How many `all_reduce` calls came before."""
    lap: int
    """How often the keys had gone back to an earlier step in this round. It only orders points."""
    visit: int
    """The visit tells apart the points that a key has at one step in one round."""
    keys: tuple[str, ...]
    steps: Floats
    times: Floats
    """When each step's first value was logged."""
    values: Floats
    """The array has a row for each step, and a column for each key."""
    complete: bool
    """Whether all ranks have passed these points. If not, they are provisional, and may still change."""
    ranks: RankArray | None = None
    """Two arrays like `values`: which rank logged the lowest value, and which the highest; -1 if unknown."""

    def in_parts(self, step_count: int) -> Iterator[Block]:
        """Splits the block into blocks of at most `step_count` steps."""
        for start in range(0, len(self.steps), step_count):
            rows = slice(start, start + step_count)
            ranks = None if self.ranks is None else self.ranks[:, rows]
            yield self._replace(
                steps=self.steps[rows], times=self.times[rows], values=self.values[rows], ranks=ranks
            )


def in_order(blocks: Sequence[Block]) -> list[Block]:
    """Sorts blocks so that each key's points follow each other as they were logged.

    Some backends take the point that came last for a key's last value. So where a key has several visits in
    one lap, their blocks are taken apart, and come step by step.
    """
    repeated = _keys_with_several_visits(blocks)
    parts: list[Block] = []
    for block in blocks:
        if repeated and not repeated.isdisjoint(block.keys):
            parts.extend(block.in_parts(1))
        else:
            parts.append(block)
    return sorted(parts, key=lambda block: (block.round, block.lap, block.steps[0], block.visit))


def _keys_with_several_visits(blocks: Sequence[Block]) -> set[str]:
    # Most laps have one visit. Finding those first spares a loop over all keys.
    visits_of_lap: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
    for block in blocks:
        visits_of_lap[block.round, block.lap].add(block.visit)

    visits_of_key: defaultdict[tuple[int, int, str], set[int]] = defaultdict(set)
    for block in blocks:
        if len(visits_of_lap[block.round, block.lap]) > 1:
            for key in block.keys:
                visits_of_key[block.round, block.lap, key].add(block.visit)
    return {key for (_, _, key), visits in visits_of_key.items() if len(visits) > 1}


class Numbering(dict[str, int]):
    """Numbers keys from 0, in the order in which they are first looked up."""

    def __init__(self, keys: Sequence[str] = ()) -> None:
        super().__init__(zip(keys, itertools.count()))
        self._recent: dict[tuple[str, ...], Ints] = {}
        self._last: tuple[tuple[str, ...], Ints] = (), np.empty(0, np.int64)

    def __missing__(self, key: str) -> int:
        number = len(self)
        self[key] = number
        return number

    def of(self, keys: tuple[str, ...]) -> Ints:
        """Returns the keys' numbers.

        Most runs log the same few sets of keys again and again, so the results are remembered.
        """
        if keys is self._last[0]:  # Even hashing thousands of keys takes time.
            return self._last[1]
        numbers = self._recent.get(keys)
        if numbers is None:
            if len(self._recent) >= _REMEMBERED_KEY_SETS:
                self._recent.clear()
            numbers = np.fromiter(map(self.__getitem__, keys), np.int64, len(keys))
            self._recent[keys] = numbers
        self._last = keys, numbers
        return numbers
