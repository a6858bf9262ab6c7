"""Gives each value its step, lap and visit."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, Mask, lengths_of, sort_order, starts_of, widened
from ranktrack._worker.metrics.counters import EPOCH, VISIT
from ranktrack._worker.metrics.visits import RECENT, AscendingSteps, KeyVisits

# What is kept for each key. LAST and IS_SINGLE outlive a round. LEAST is the visit of the key's last call,
# FIRST and LENGTH are those of the current `AscendingSteps`, and REPEATS counts
# the values that followed the first
# one at the last step.
_ROUND, _LAST, _IS_SINGLE, _LAP, _VISIT, _LEAST, _FIRST, _LENGTH, _IS_ENDED, _IS_PLAIN, _REPEATS = range(11)
_FIELDS = _REPEATS + 1

_MAX_REPEATS = 1 << 24
"""A key whose values are single points has this many visits for each of the usual ones."""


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

    Keys whose steps ascend are handled together, in arrays. One that goes back gets a `KeyVisits`,
    which takes it value by value until its steps are plain again.
    """

    def __init__(self, first_step: Callable[[int], int], is_single: Callable[[int], bool]) -> None:
        """`is_single` says whether each of a key's values on this rank is a point of its own."""
        self._first_step = first_step
        self._is_single = is_single
        self._state = np.empty((_FIELDS, 0))
        self._recent = np.empty((RECENT, 0))  # a ring of each key's last steps
        self._visits: dict[int, KeyVisits] = {}
        self._reached: dict[int, tuple[float, float, float]] = {}  # for the keys that are not plain
        self._round = 0

    def end_points(self) -> None:
        """From now on, the step that a key is at counts as one that it comes back to."""
        self._state[_IS_ENDED] = 1

    def stamp(self, keys: Indexes, steps: Floats, counted: Floats, round: int) -> Stamps:
        """The values are in the order of logging. A step that was not given is NaN.

        `counted` is what `Counters.follow` gave for them.
        """
        order = sort_order([keys])
        counted = np.broadcast_to(counted, (len(counted), len(keys))).take(order, axis=1)
        keys = keys[order]
        steps = steps[order]
        starts = starts_of(keys)
        ends = np.append(starts[1:], len(keys))
        distinct = keys[starts]
        state = self._prepare(distinct, round)
        if np.isnan(steps).any():
            self._fill_in(keys, steps, starts)
        previous = np.concatenate([steps[:1], steps[:-1]])
        previous[starts] = np.where(state[_LENGTH, distinct] > 0, state[_LAST, distinct], -np.inf)
        goes_back = steps < previous
        goes_back[starts] |= (state[_IS_ENDED, distinct] == 1) & (steps[starts] == previous[starts])
        irregular = np.logical_or.reduceat(goes_back | (counted[VISIT] != state[_LEAST][keys]), starts)
        irregular |= state[_IS_PLAIN, distinct] == 0

        visit_before = state[_VISIT, distinct]
        laps = state[_LAP][keys]
        visits = state[_VISIT][keys]
        advances = steps > previous
        for start, end in zip(starts[irregular].tolist(), ends[irregular].tolist(), strict=True):
            some = slice(start, end)
            laps[some], visits[some] = self._follow(int(keys[start]), steps[some], counted[:, some])
            advances[some] = False
        self._extend_stretches(keys, steps, advances)
        state[_LAST, distinct], state[_IS_ENDED, distinct] = steps[ends - 1], 0
        reached = np.array([laps[ends - 1], visits[ends - 1], steps[ends - 1]])
        for index in np.flatnonzero(irregular).tolist():
            reached[:, index] = self._reached[distinct[index]]
        is_single = state[_IS_SINGLE, distinct] == 1
        if is_single.any():
            is_repeat = (steps == previous) & (visits == np.roll(visits, 1))
            is_repeat[starts] = (steps[starts] == previous[starts]) & (visits[starts] == visit_before)
            repeats = self._count_repeats(distinct, starts, is_repeat)
            visits = np.where(is_single.repeat(ends - starts), visits * _MAX_REPEATS + repeats, visits)
            reached[1, is_single] *= _MAX_REPEATS
        in_order = np.empty_like(order)
        in_order[order] = np.arange(len(order))
        first = order[starts]
        last = order[ends - 1]
        return Stamps(steps[in_order], laps[in_order], visits[in_order], distinct, first, last, reached)

    def stamp_together(
        self, keys: Indexes, steps: Floats, counted: Floats, round: int
    ) -> tuple[Floats, float, float] | None:
        """A shortcut for keys that were logged at each of `steps`, and at no other.

        Returns their steps, lap and visit; or None, having done nothing, unless they are alike and ascend.
        """
        state = self._prepare(keys, round)
        theirs = state.take(keys, axis=1)
        _, last, is_single, lap, visit, least, _, length, is_ended, is_plain, _ = theirs[:, 0].tolist()
        if np.isnan(steps).all():
            steps = last + np.arange(1, len(steps) + 1)
        moves = np.diff(steps, prepend=last if length else -np.inf)
        ascends = moves.min() > 0 or (moves.min() == 0 and not is_single and (moves[0] > 0 or not is_ended))
        if not (is_plain and ascends and (counted[VISIT] == least).all()):
            return None
        if not np.array_equal(theirs[_LAST:_REPEATS, 1:], theirs[_LAST:_REPEATS, :-1], equal_nan=True):
            return None
        new = steps[moves > 0]
        if not length:
            state[_FIRST, keys] = new[0]
        state[_LAST, keys], state[_LENGTH, keys], state[_IS_ENDED, keys] = steps[-1], length + len(new), 0
        places = np.arange(int(length), int(length) + len(new))[-RECENT:, None] % RECENT
        self._recent[places, keys] = new[-RECENT:, None]
        if is_single:
            state[_REPEATS, keys] = 0
            visit *= _MAX_REPEATS
        return steps, lap, visit

    def _prepare(self, keys: Indexes, round: int) -> Floats:
        """Make room for new keys, and reset those that are new to the round."""
        state = self._state = widened(self._state, keys.max() + 1, np.nan)
        self._recent = widened(self._recent, state.shape[1], 0)
        if round != self._round:
            self._round = round
            self._visits.clear()
            self._reached.clear()
        stale = keys[state[_ROUND][keys] != round]
        if len(stale):
            new = stale[np.isnan(state[_ROUND, stale])]
            state[_IS_SINGLE, new] = [self._is_single(key) for key in new.tolist()]
            state[_ROUND, stale] = round
            state[_LAP:, stale] = 0
            state[_IS_PLAIN, stale] = 1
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
            keys = keys[advances]
            steps = steps[advances]
        starts = starts_of(keys)
        distinct = keys[starts]
        counts = lengths_of(starts, len(keys))
        lengths = state[_LENGTH, distinct].astype(np.intp)
        state[_FIRST, distinct] = np.where(lengths, state[_FIRST, distinct], steps[starts])
        state[_LENGTH, distinct] = lengths + counts
        places = np.arange(len(keys)) + (lengths - starts).repeat(counts)
        self._recent[places % RECENT, keys] = steps  # of two for one place, NumPy keeps the later

    def _count_repeats(self, distinct: Indexes, starts: Indexes, is_repeat: Mask) -> Floats:
        """For each value, how many of its key came before it at the same step and visit."""
        places = np.arange(len(is_repeat))
        begins = ~is_repeat
        begins[starts] = True
        before = np.zeros(len(is_repeat))
        before[starts] = np.where(is_repeat[starts], self._state[_REPEATS, distinct] + 1, 0)
        firsts = np.maximum.accumulate(np.where(begins, places, 0))
        repeats: Floats = before[firsts] + places - firsts
        self._state[_REPEATS, distinct] = repeats[np.append(starts[1:], len(places)) - 1]
        return repeats

    def _follow(self, key: int, steps: Floats, counted: Floats) -> tuple[list[int], list[int]]:
        """The lap and the visit of each step."""
        _, last, _, lap, visit, least, first, length, is_ended, is_plain, _ = self._state[:, key].tolist()
        if not length:
            last = float(steps[0])
            least = counted[VISIT, 0]
            is_ended = False
            self._visits[key] = KeyVisits(AscendingSteps.at(last), int(least))
            self._reached[key] = 0, 0, last
        elif is_plain:
            ring = self._recent[:, key].tolist()
            recent = [ring[place % RECENT] for place in range(max(0, int(length) - RECENT), int(length))]
            stretch = AscendingSteps(first, length, recent)
            self._visits.setdefault(key, KeyVisits(stretch, int(visit))).stretch = stretch
            self._reached[key] = lap, visit, last
        history = self._visits[key]
        laps = []
        visits = []
        of_calls = counted.astype(int)[[VISIT, EPOCH]].tolist()
        for step, call_visit, epoch in zip(steps.tolist(), *of_calls, strict=True):
            if step != last or is_ended or call_visit > least:
                history.move(step, call_visit, is_rollback=call_visit > epoch)
            last = step
            least = call_visit
            is_ended = False
            # The rank comes back from a rollback or a stray value, so it has not passed the earlier visit.
            is_passing = history.visit <= epoch
            if is_passing:
                self._reached[key] = history.lap, history.visit, step
            laps.append(history.lap)
            visits.append(history.visit)
        now = history.stretch
        is_plain = is_passing and history.is_plain(least)
        self._state[_LAP:_REPEATS, key] = (
            history.lap,
            history.visit,
            least,
            now.first,
            now.length,
            0,
            is_plain,
        )
        self._recent[np.arange(int(now.length) - len(now.recent), int(now.length)) % RECENT, key] = now.recent
        return laps, visits
