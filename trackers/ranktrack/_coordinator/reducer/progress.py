"""How far the ranks have got with each key.

- `RankPositions` says which points all ranks have passed, and which are therefore complete.
- `DroppedRanges` says which points lack values that a rank had to drop, and so never are.
- `LagEstimator` finds the rank that logs its steps well after the others, for the system metrics.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from ranktrack._coordinator.reducer.cells import KEY, LAP, POSITION, RANK, ROUND, STEP, TIME, PointGrid
from ranktrack._model.arrays import Floats, Indexes, Mask, changes, groups, highest, lowest, precedes, widened
from ranktrack._model.messages import POSITION_SIZE
from ranktrack._runtime import timeouts

# These are the rows of a position as the ranks send it, which `messages.POSITION_SIZE` describes.
_POSITION_ROUND = 0
_POSITION_STEP = 2
_POSITION_LAP = 4

# These are the rows of `RankPositions._counts`.
_COUNTED_KEY = 0
_COUNTED_POSITION = slice(1, 1 + POSITION_SIZE)
_RANK_COUNT = 1 + POSITION_SIZE

_MAX_DROPPED_RANGES = 256
"""A rank has few ranges, since each lasts until its outbox is half empty, so the latest of them suffice."""

_IN_TRANSIT = 3.0
"""A value may take this many seconds to arrive without its rank being behind."""
_SMALLEST_LAG = 0.5
"""A lag of fewer seconds is chance, since a collective has often just aligned the ranks."""
_MAX_KEY_SETS = 16
_MAX_TICKS = 300
_MAX_STEPS_PER_TICK = 200
"""These three bound the memory of the `LagEstimator`. The ticks cover about a minute."""


class RankPositions:
    """Counts the ranks at each position of each key.

    It does not keep which rank is where. Ranks that are in step thus cost no more than one rank does.
    """

    def __init__(self) -> None:
        self._counts = np.empty((_RANK_COUNT + 1, 0))
        """It has a column for each key and position at which there are any ranks."""
        self._slowest = np.empty((POSITION_SIZE, 0))
        """Each key's lowest position, with the lowest lap that any rank has in that key."""
        self._ranks_with_key = np.empty(0)
        self._first_seen = np.empty(0)
        self._key_count = 0
        self._round_of: dict[int, float] = {}
        """Each rank's round, which is inf once it has finished."""
        self._ranks_in_round: Counter[float] = Counter()

    def add_keys(self, count: int, now: float) -> None:
        """Notes that the keys with numbers below `count` exist."""
        if count == self._key_count:
            return
        self._slowest = widened(self._slowest, count, np.inf)
        self._ranks_with_key = widened(self._ranks_with_key, count, 0)
        self._first_seen = widened(self._first_seen, count, np.inf)
        self._first_seen[self._key_count : count] = now
        self._key_count = count

    def renew_keys(self, now: float) -> None:
        """Counts every key as first seen now."""
        self._first_seen[: self._key_count] = now

    def move(self, keys: Indexes, old: Floats, new: Floats, ranks: Floats) -> None:
        """Notes for each key that so many `ranks` have gone from its `old` position to its `new` one."""
        is_moved = np.zeros(len(self._ranks_with_key), bool)
        is_moved[keys] = True
        is_affected = is_moved[self._counts[_COUNTED_KEY].astype(np.intp)]

        # The new counts of these keys are the old ones, less the departures, plus the arrivals.
        departures = np.vstack([keys, old, -ranks])
        arrivals = np.vstack([keys, new, ranks])
        terms = np.concatenate([self._counts.compress(is_affected, axis=1), departures, arrivals], axis=1)
        is_position = terms[_COUNTED_POSITION][_POSITION_ROUND] > -np.inf  # A first move comes from nowhere.
        terms = terms.compress(is_position, axis=1)
        firsts, numbers = groups(terms[:_RANK_COUNT])
        sums = np.bincount(numbers, terms[_RANK_COUNT], len(firsts))
        counts = terms.take(firsts[sums > 0], axis=1)
        counts[_RANK_COUNT] = sums[sums > 0]
        self._counts = np.concatenate([self._counts.compress(~is_affected, axis=1), counts], axis=1)

        # `groups` has sorted the counts, so each key's first column has its lowest position.
        counted_keys = counts[_COUNTED_KEY].astype(np.intp)
        is_first = changes(counts[: _COUNTED_KEY + 1])
        positions = counts[_COUNTED_POSITION]
        self._slowest[:, keys] = np.inf
        self._slowest[:, counted_keys[is_first]] = positions[:, is_first]
        np.minimum.at(self._slowest[_POSITION_LAP], counted_keys, positions[_POSITION_LAP])
        self._ranks_with_key[keys] = 0
        np.add.at(self._ranks_with_key, counted_keys, counts[_RANK_COUNT])

    def enter_round(self, rank: int, round: float) -> None:
        if rank in self._round_of:
            old = self._round_of[rank]
            self._ranks_in_round[old] -= 1
            if not self._ranks_in_round[old]:
                del self._ranks_in_round[old]
        self._round_of[rank] = round
        self._ranks_in_round[round] += 1

    def oldest_round(self, world_size: int | None) -> float:
        """Returns the oldest round that a rank can add to. With no known size, `all_reduce` ran alone."""
        return min(self._ranks_in_round) if len(self._round_of) >= (world_size or 1) else 0

    def is_passed(
        self, cells: Floats, dense_keys: Indexes | None, world_size: int | None, now: float
    ) -> Mask:
        """Returns for each cell whether every rank that logs its key has moved on.

        With `dense_keys`, each cell stands for all of those keys.
        """
        keys = cells[KEY].astype(np.intp) if dense_keys is None else dense_keys
        # Which ranks log a key is known once all unfinished ranks do, or once the key is no longer new.
        unfinished = (world_size or math.inf) - self._ranks_in_round[math.inf]
        is_old = self._first_seen[keys] <= now - timeouts.COORDINATOR_NEW_KEY
        are_ranks_known = (self._ranks_with_key[keys] >= unfinished) | is_old
        slowest = self._slowest[:_POSITION_LAP].take(keys, axis=1)
        lowest_lap = self._slowest[_POSITION_LAP][keys]
        if dense_keys is not None:
            slowest = lowest(slowest)
            lowest_lap = lowest_lap.min()
            are_ranks_known = are_ranks_known.all()

        # A cell is compared as not flushed, so a rank that has flushed at its very position is beyond it.
        is_beyond = precedes([*cells[POSITION], np.zeros(1)], slowest)
        # A rank that went back for a few steps gave those a higher visit than the steps that follow them.
        # So only its step shows that it has left them behind.
        is_same_round = cells[ROUND] == slowest[_POSITION_ROUND]
        is_beyond |= is_same_round & (cells[LAP] <= lowest_lap) & (cells[STEP] < slowest[_POSITION_STEP])
        passed: Mask = (are_ranks_known & is_beyond) | (cells[ROUND] < self.oldest_round(world_size))
        return passed


class DroppedRanges:
    """Remembers where a rank had to drop values, so that those points are not passed off as complete."""

    def __init__(self) -> None:
        self._ranges: deque[tuple[Indexes, Floats, Floats]] = deque(maxlen=_MAX_DROPPED_RANGES)

    def add(self, keys: Indexes, first: Floats, last: Floats) -> None:
        """Notes for each key the first and the last position that was dropped."""
        order = keys.argsort()
        self._ranges.append((keys[order], first[:, order], last[:, order]))

    def lacking(self, grid: PointGrid) -> Mask | None:
        """Returns the grid's steps at which any of its keys lacks a value, or None if there are none."""
        found = None
        for keys, first, last in self._ranges:
            nearest = keys.searchsorted(grid.keys).clip(max=len(keys) - 1)
            shared = nearest[keys[nearest] == grid.keys]
            if len(shared):
                positions = np.array(np.broadcast_arrays(grid.round, grid.visit, grid.steps))
                is_before = precedes(positions, lowest(first[:, shared]))
                is_after = precedes(highest(last[:, shared]), positions)
                is_inside = ~is_before & ~is_after
                found = is_inside if found is None else found | is_inside
        return found if found is not None and found.any() else None


@dataclass
class _KeySetTimes:
    """When the ranks logged one set of keys."""

    latest: Floats = field(default_factory=lambda: np.empty((2, 0)))
    """Each rank's last step and its time, or NaN."""
    earliest: deque[Floats] = field(default_factory=lambda: deque(maxlen=_MAX_TICKS))
    """For each recent tick, the open steps and when any rank first logged them."""

    def ranks(self) -> Indexes:
        return np.flatnonzero(~np.isnan(self.latest[0]))


class LagEstimator:
    """Finds a rank that logs its steps well after the others, as one may if no collective aligns them.

    It goes by the set of keys that most ranks log together.
    """

    def __init__(self) -> None:
        self._key_sets: dict[bytes, _KeySetTimes] = {}
        """The set that was logged last comes last."""

    def add(self, key_ids: bytes, arrived: Floats, merged: Floats) -> None:
        """Takes dense cells: those that have `arrived` from the ranks, and the `merged` one of each step."""
        key_set = self._key_sets.pop(key_ids, None) or _KeySetTimes()
        self._key_sets[key_ids] = key_set
        last_of_rank = np.flatnonzero(np.append(arrived[RANK, 1:] != arrived[RANK, :-1], True))
        ranks = arrived[RANK, last_of_rank].astype(np.intp)
        key_set.latest = widened(key_set.latest, ranks.max() + 1, np.nan)
        key_set.latest[:, ranks] = (arrived[STEP, last_of_rank], arrived[TIME, last_of_rank])
        key_set.earliest.append(merged[[STEP, TIME], -_MAX_STEPS_PER_TICK:])
        if len(self._key_sets) > _MAX_KEY_SETS:
            del self._key_sets[next(iter(self._key_sets))]

    def forget(self, rank: int) -> None:
        """Leaves out a rank that has finished, which would otherwise fall further and further behind."""
        for key_set in self._key_sets.values():
            key_set.latest[:, rank : rank + 1] = np.nan

    def slowest_rank_metrics(self, now: float) -> dict[str, float]:
        """Returns the slowest rank and its lag in seconds, or nothing if no rank lags.

        A rank's lag is how much later than the first rank it logged its last step, or else how long ago the
        first rank logged the step after that.
        """
        key_set = max(reversed(self._key_sets.values()), key=lambda each: len(each.ranks()), default=None)
        if key_set is None:
            return {}
        ranks = key_set.ranks()
        if len(ranks) < 2:
            return {}
        known = np.concatenate(list(key_set.earliest), axis=1)
        steps, first_times = known[:, np.lexsort(known[::-1])]
        last_steps, last_times = key_set.latest[:, ranks]
        same_step = steps.searchsorted(last_steps)
        next_step = steps.searchsorted(last_steps, "right")
        lags = np.where(same_step < next_step, last_times - first_times.take(same_step, mode="clip"), 0)
        overdue = np.where(next_step < len(steps), now - first_times.take(next_step, mode="clip"), 0)
        lags = np.maximum(lags, np.where(overdue > _IN_TRANSIT, overdue, 0))
        if lags.max() < _SMALLEST_LAG:
            return {}
        return {"lag_seconds": float(lags.max()), "slowest_rank": float(ranks[lags.argmax()])}
