"""How far the ranks have got with each key, and so which points are whole."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from ranktrack._coordinator.reducing.cells import KEY, LAP, POSITION, ROUND, STEP
from ranktrack._model.arrays import Floats, Indexes, Mask, changes, groups, lowest, precedes, widened
from ranktrack._model.messages import POSITION_SIZE

NEW_KEY_GRACE = 5.0
"""For this long after a key's first value, any rank may still turn out to log it."""


class Progress:
    """Counts the ranks at each position of each key, and does not keep which rank is where."""

    def __init__(self) -> None:
        self._counts = np.empty((POSITION_SIZE + 2, 0))  # rows: the key, the position, how many ranks
        self._slowest = np.empty((POSITION_SIZE, 0))  # each key's lowest position, and its lowest lap
        self._ranks_with = np.empty(0)
        self._first_seen = np.empty(0)
        self._key_count = 0
        self._rounds: dict[int, float] = {}  # inf once a rank has finished
        self._ranks_in: Counter[float] = Counter()

    def add_keys(self, count: int, now: float) -> None:
        """The keys numbered below `count` exist from now on."""
        if count == self._key_count:
            return
        self._slowest = widened(self._slowest, count, np.inf)
        self._ranks_with = widened(self._ranks_with, count, 0)
        self._first_seen = widened(self._first_seen, count, np.inf)
        self._first_seen[self._key_count : count], self._key_count = now, count

    def renew_keys(self, now: float) -> None:
        self._first_seen[: self._key_count] = now

    def move(self, keys: Indexes, old: Floats, new: Floats, ranks: Floats) -> None:
        """For each key in turn, so many ranks have gone from the old position to the new one."""
        is_moved = np.zeros(len(self._ranks_with), bool)
        is_moved[keys] = True
        is_affected = is_moved[self._counts[0].astype(np.intp)]
        parts = (
            self._counts.compress(is_affected, axis=1),
            np.vstack([keys, old, -ranks]),
            np.vstack([keys, new, ranks]),
        )
        counts = np.concatenate(parts, axis=1)
        counts = counts.compress(counts[1] > -np.inf, axis=1)
        firsts, numbers = groups(counts[:-1])
        sums = np.bincount(numbers, counts[-1], len(firsts))
        counts = counts.take(firsts[sums > 0], axis=1)
        counts[-1] = sums[sums > 0]
        self._counts = np.concatenate([self._counts.compress(~is_affected, axis=1), counts], axis=1)

        left, is_first = counts[0].astype(np.intp), changes(counts[:1])
        self._slowest[:, keys], self._ranks_with[keys] = np.inf, 0
        self._slowest[:, left[is_first]] = counts[1:-1, is_first]
        np.minimum.at(self._slowest[-1], left, counts[-2])
        np.add.at(self._ranks_with, left, counts[-1])

    def enter_round(self, rank: int, round: float) -> None:
        if rank in self._rounds:
            left = self._rounds[rank]
            self._ranks_in[left] -= 1
            if not self._ranks_in[left]:
                del self._ranks_in[left]
        self._rounds[rank] = round
        self._ranks_in[round] += 1

    def oldest_round(self, world_size: int | None) -> float:
        """No rank can add to a round before it. Where the size is unknown, `all_reduce` has run alone."""
        return min(self._ranks_in) if len(self._rounds) >= (world_size or 1) else 0

    def is_passed(self, cells: Floats, keys: Indexes | None, world_size: int | None, now: float) -> Mask:
        """Whether every rank that logs a cell's key has moved on. With `keys`, each cell is for them all."""
        is_table, keys = keys is not None, cells[KEY].astype(np.intp) if keys is None else keys
        has_all = self._ranks_with[keys] >= (world_size or math.inf) - self._ranks_in[math.inf]
        is_known = has_all | (self._first_seen[keys] <= now - NEW_KEY_GRACE)
        slowest, lap = self._slowest[:-1].take(keys, axis=1), self._slowest[-1][keys]
        if is_table:
            slowest, lap, is_known = lowest(slowest), lap.min(), is_known.all()
        is_beyond = precedes([*cells[POSITION], np.zeros(1)], slowest)
        # A detour's points have a higher visit than the steps after it, which alone show that it is over.
        is_beyond |= (cells[ROUND] == slowest[0]) & (cells[LAP] <= lap) & (cells[STEP] < slowest[2])
        passed: Mask = (is_known & is_beyond) | (cells[ROUND] < self.oldest_round(world_size))
        return passed
