"""Gives each value its step, lap and visit."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, Mask, lengths_of, sort_order, starts_of, widened
from ranktrack._worker.visits import RECENT, Stretch, Visits

# What is kept for each key. LAST outlives a round; FIRST and LENGTH are those of the current `Stretch`.
_ROUND, _LAST, _LAP, _VISIT, _FIRST, _LENGTH, _IS_ENDED, _PLAIN_UNTIL = _FIELDS = range(8)


class Stamps(NamedTuple):
    step: Floats
    """One for each value, as are the next two."""
    lap: Floats
    visit: Floats
    keys: Indexes
    """The distinct keys, ascending."""
    first: Indexes
    """Which value was each one's first."""
    last: Indexes
    reached: Floats
    """The lap, the visit and the step that each has got to."""


class Stamper:
    """Knows where this rank is with each key. Only the worker's thread calls it.

    Keys whose steps ascend are handled together, in arrays. One that goes back gets a `Visits`,
    which takes it value by value until its steps are plain again.
    """

    def __init__(self, first_step: Callable[[int], int]) -> None:
        self._first_step = first_step
        self._state = np.empty((len(_FIELDS), 0))
        self._recent = np.empty((RECENT, 0))  # a ring of each key's last steps
        self._visits: dict[int, Visits] = {}
        self._round = 0

    def end_points(self) -> None:
        """From now on, the step that a key is at counts as one that it comes back to."""
        self._state[_IS_ENDED] = 1

    def stamp(self, keys: Indexes, steps: Floats, round: int) -> Stamps:
        """`keys` and `steps` are in the order of logging. A step that was not given is NaN."""
        order = sort_order([keys])
        keys, steps = keys[order], steps[order]
        starts = starts_of(keys)
        ends, distinct = np.append(starts[1:], len(keys)), keys[starts]
        state = self._prepare(distinct, round)
        if np.isnan(steps).any():
            self._fill_in(keys, steps, starts)
        previous = np.concatenate([steps[:1], steps[:-1]])
        previous[starts] = np.where(state[_LENGTH, distinct] > 0, state[_LAST, distinct], -np.inf)
        goes_back = steps < previous
        goes_back[starts] |= (state[_IS_ENDED, distinct] == 1) & (steps[starts] == previous[starts])
        irregular = np.logical_or.reduceat(goes_back, starts)
        irregular |= steps[ends - 1] > state[_PLAIN_UNTIL, distinct]

        laps, visits, advances = state[_LAP][keys], state[_VISIT][keys], steps > previous
        for start, end in zip(starts[irregular].tolist(), ends[irregular].tolist(), strict=True):
            laps[start:end], visits[start:end] = self._follow(int(keys[start]), steps[start:end].tolist())
            advances[start:end] = False
        self._extend_stretches(keys, steps, advances)
        state[_LAST, distinct], state[_IS_ENDED, distinct] = steps[ends - 1], 0
        reached = np.array([laps[ends - 1], visits[ends - 1], steps[ends - 1]])
        for index in np.flatnonzero(irregular).tolist():
            reached[:, index] = self._visits[distinct[index]].position
        in_order = np.empty_like(order)
        in_order[order] = np.arange(len(order))
        first, last = order[starts], order[ends - 1]
        return Stamps(steps[in_order], laps[in_order], visits[in_order], distinct, first, last, reached)

    def stamp_together(self, keys: Indexes, steps: Floats, round: int) -> tuple[Floats, float, float] | None:
        """A shortcut for keys that were logged at each of `steps`, and at no other.

        Returns their steps, lap and visit; or None, having done nothing, unless they are alike and ascend.
        """
        state = self._prepare(keys, round)
        theirs = state.take(keys, axis=1)
        _, last, lap, visit, _, length, is_ended, plain_until = theirs[:, 0].tolist()
        if np.isnan(steps).all():
            steps = last + np.arange(1, len(steps) + 1)
        moves = np.diff(steps, prepend=last if length else -np.inf)
        is_plain = steps[-1] <= plain_until and (moves >= 0).all() and (moves[0] > 0 or not is_ended)
        if not (is_plain and np.array_equal(theirs[_LAST:, 1:], theirs[_LAST:, :-1], equal_nan=True)):
            return None
        new = steps[moves > 0]
        if not length:
            state[_FIRST, keys] = new[0]
        state[_LAST, keys], state[_LENGTH, keys], state[_IS_ENDED, keys] = steps[-1], length + len(new), 0
        places = np.arange(int(length), int(length) + len(new))[-RECENT:, None] % RECENT
        self._recent[places, keys] = new[-RECENT:, None]
        return steps, lap, visit

    def _prepare(self, keys: Indexes, round: int) -> Floats:
        """Make room for new keys, and reset those that are new to the round."""
        state = self._state = widened(self._state, keys.max() + 1, np.nan)
        self._recent = widened(self._recent, state.shape[1], 0)
        if round != self._round:
            self._round = round
            self._visits.clear()
        if len(stale := keys[state[_ROUND][keys] != round]):
            state[_ROUND, stale], state[_LAP:, stale], state[_PLAIN_UNTIL, stale] = round, 0, np.inf
        return state

    def _fill_in(self, keys: Indexes, steps: Floats, starts: Indexes) -> None:
        """Each missing step is the key's step before it, plus one."""
        missing = starts[np.isnan(steps[starts])]
        steps[missing] = self._state[_LAST, keys[missing]] + 1
        new = missing[np.isnan(steps[missing])]
        steps[new] = [self._first_step(key) for key in keys[new].tolist()]
        places = np.arange(len(steps))
        given = np.maximum.accumulate(np.where(np.isnan(steps), 0, places))
        steps[:] = steps[given] + (places - given)

    def _extend_stretches(self, keys: Indexes, steps: Floats, advances: Mask) -> None:
        state = self._state
        if not advances.all():
            keys, steps = keys[advances], steps[advances]
        starts = starts_of(keys)
        distinct, counts = keys[starts], lengths_of(starts, len(keys))
        lengths = state[_LENGTH, distinct].astype(np.intp)
        state[_FIRST, distinct] = np.where(lengths, state[_FIRST, distinct], steps[starts])
        state[_LENGTH, distinct] = lengths + counts
        places = np.arange(len(keys)) + (lengths - starts).repeat(counts)
        self._recent[places % RECENT, keys] = steps  # of two for one place, NumPy keeps the later

    def _follow(self, key: int, steps: list[float]) -> tuple[list[int], list[int]]:
        """The lap and the visit of each step."""
        _, last, _, visit, first, length, is_ended, plain_until = self._state[:, key].tolist()
        if plain_until > -np.inf:
            ring = self._recent[:, key].tolist()
            recent = [ring[place % RECENT] for place in range(max(0, int(length) - RECENT), int(length))]
            if not length:
                first, length, recent, last, is_ended = steps[0], 1, steps[:1], steps[0], False
            stretch = Stretch(int(visit), first, length, recent)
            self._visits.setdefault(key, Visits(stretch)).continue_from(stretch)
        history, laps, visits = self._visits[key], [], []
        for step in steps:
            if step != last or is_ended:
                history.move(step)
                last, is_ended = step, False
            laps.append(history.lap)
            visits.append(history.stretch.visit)
        now = history.stretch
        self._state[_LAP:, key] = history.lap, now.visit, now.first, now.length, 0, history.plain_until
        self._recent[np.arange(int(now.length) - len(now.recent), int(now.length)) % RECENT, key] = now.recent
        return laps, visits
