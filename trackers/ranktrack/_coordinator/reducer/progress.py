"""How far the ranks have got with each key, and so which points are whole."""

from __future__ import annotations

import math
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from ranktrack._coordinator.reducer.cells import KEY, LAP, POSITION, RANK, ROUND, STEP, TIME, PointGrid
from ranktrack._model.arrays import Floats, Indexes, Mask, changes, groups, highest, lowest, precedes, widened
from ranktrack._model.messages import POSITION_SIZE

NEW_KEY_GRACE = 5.0
"""For this long after a key's first value, any rank may still turn out to log it."""


class RankPositions:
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

        left = counts[0].astype(np.intp)
        is_first = changes(counts[:1])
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
        is_table = keys is not None
        keys = cells[KEY].astype(np.intp) if keys is None else keys
        has_all = self._ranks_with[keys] >= (world_size or math.inf) - self._ranks_in[math.inf]
        is_known = has_all | (self._first_seen[keys] <= now - NEW_KEY_GRACE)
        slowest = self._slowest[:-1].take(keys, axis=1)
        lap = self._slowest[-1][keys]
        if is_table:
            slowest = lowest(slowest)
            lap = lap.min()
            is_known = is_known.all()
        is_beyond = precedes([*cells[POSITION], np.zeros(1)], slowest)
        # A detour's points have a higher visit than the steps after it, which alone show that it is over.
        is_beyond |= (cells[ROUND] == slowest[0]) & (cells[LAP] <= lap) & (cells[STEP] < slowest[2])
        passed: Mask = (is_known & is_beyond) | (cells[ROUND] < self.oldest_round(world_size))
        return passed


# MERGED from gaps: Remembers where a rank had to drop values, so that those points are not passed off as
# whole.


_MAX_GAPS = 256


class DroppedRanges:
    """The latest `_MAX_GAPS`. A rank has few, since each lasts until its outbox is half empty."""

    def __init__(self) -> None:
        self._gaps: deque[tuple[Indexes, Floats, Floats]] = deque(maxlen=_MAX_GAPS)

    def add(self, keys: Indexes, first: Floats, last: Floats) -> None:
        """For each key, the first and the last position that was dropped."""
        order = keys.argsort()
        self._gaps.append((keys[order], first[:, order], last[:, order]))

    def lacking(self, grid: PointGrid) -> Mask | None:
        """The steps at which any of the keys lacks a value; None if there is no such step."""
        found = None
        for keys, first, last in self._gaps:
            places = keys.searchsorted(grid.keys).clip(max=len(keys) - 1)
            places = places[keys[places] == grid.keys]
            if len(places):
                here = np.array(np.broadcast_arrays(grid.round, grid.visit, grid.steps))
                inside = ~precedes(here, lowest(first[:, places])) & ~precedes(highest(last[:, places]), here)
                found = inside if found is None else found | inside
        return found if found is not None and found.any() else None


# MERGED from lag: Finds a rank that logs its steps well after the others, as one may if no collective holds
# them together.


_IN_TRANSIT = 3.0  # a value may be this old without its rank being behind
_SMALLEST_LAG = 0.5  # less is chance, since a collective has often just aligned the ranks
_MAX_KEY_SETS = 16
_MAX_ARRIVALS = 300
_MAX_STEPS = 200


@dataclass
class _KeySet:
    latest: Floats = field(default_factory=lambda: np.empty((2, 0)))
    """Each rank's last step and its time, or NaN."""
    earliest: deque[Floats] = field(default_factory=lambda: deque(maxlen=_MAX_ARRIVALS))
    """Steps, and when they were first logged."""

    def ranks(self) -> Indexes:
        return np.flatnonzero(~np.isnan(self.latest[0]))


class LagEstimator:
    """Goes by the set of keys that most ranks log together."""

    def __init__(self) -> None:
        self._key_sets: dict[bytes, _KeySet] = {}

    def add(self, key_ids: bytes, arrived: Floats, merged: Floats) -> None:
        """The cells of a table's rows: as the ranks sent them, and one for each step."""
        key_set = self._key_sets[key_ids] = self._key_sets.pop(key_ids, _KeySet())
        last = np.flatnonzero(np.append(arrived[RANK, 1:] != arrived[RANK, :-1], True))
        ranks = arrived[RANK, last].astype(np.intp)
        key_set.latest = widened(key_set.latest, ranks.max() + 1, np.nan)
        key_set.latest[:, ranks] = arrived[STEP, last], arrived[TIME, last]
        key_set.earliest.append(merged[[STEP, TIME], -_MAX_STEPS:])
        if len(self._key_sets) > _MAX_KEY_SETS:
            del self._key_sets[next(iter(self._key_sets))]

    def forget(self, rank: int) -> None:
        for key_set in self._key_sets.values():
            key_set.latest[:, rank : rank + 1] = np.nan

    def slowest_rank_metrics(self, now: float) -> dict[str, float]:
        """How much later than the first rank the slowest one logged its last step, or is overdue."""
        shared = max(
            reversed(self._key_sets.values()), key=lambda key_set: len(key_set.ranks()), default=None
        )
        if shared is None or len(ranks := shared.ranks()) < 2:
            return {}
        known = np.concatenate(list(shared.earliest), axis=1)
        steps, times = known[:, np.lexsort(known[::-1])]
        at, when = shared.latest[:, ranks]
        here = steps.searchsorted(at)
        beyond = steps.searchsorted(at, "right")
        lags = np.where(here < beyond, when - times.take(here, mode="clip"), 0)
        overdue = np.where(beyond < len(steps), now - times.take(beyond, mode="clip"), 0)
        lags = np.maximum(lags, np.where(overdue > _IN_TRANSIT, overdue, 0))
        if lags.max() < _SMALLEST_LAG:
            return {}
        return {"lag_seconds": float(lags.max()), "slowest_rank": float(ranks[lags.argmax()])}
