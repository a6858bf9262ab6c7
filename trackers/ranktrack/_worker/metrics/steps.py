"""Decides which point each value belongs to, so that all ranks agree without talking to each other.

The coordinator reduces the values that have the same key, round, step and *visit* to one point. The round is
the number of `all_reduce` calls so far. The visit tells apart several passes over one step, as when a script
logs by batch number. A value also gets a *lap*, the number of times that its key has gone back, which only
puts the points in order.

Counting how often a key has had a step is not enough, since a rank may skip steps. Take two epochs of four
batches, in which rank 1 logs a rare key only once:

    step                0 1 2 3   0 1 2 3
    rank 0, "loss"      0 0 0 0   1 1 1 1       (the visit of each value)
    rank 0, "rare"      . . 0 .   . . 1 .
    rank 1, "loss"      0 0 0 0   1 1 1 1
    rank 1, "rare"      . . . .   . . 1 .

Rank 1's "rare" is its first at step 2, yet it must pair with rank 0's second. It gets visit 1 because it is
logged together with "loss", which has gone back. So a visit is found in three stages:

1. `StepCounters`, in `counters.py`, finds which keys share a step variable of the script.
2. That variable's `StepCounter`, in `visits.py`, gives the call its visit.
3. The key's `KeyVisits`, also in `visits.py`, raises the visit if the key has used it at this step already.

A key that is logged again at the step that it is at stays in the same point, until `end_points`. A call with
no step takes the key's last step plus one. `Stamper` does those two things and the third stage.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, Mask, lengths_of, sort_order, starts_of, widened
from ranktrack._worker.metrics.counters import EPOCH, VISIT
from ranktrack._worker.metrics.visits import RECENT, AscendingSteps, KeyVisits

# These are the rows of `Stamper._state`, which has a column for each key. Their order matters to the slices
# below: a new round resets all from `_LAP` on, and `stamp_together` compares all but the first and the last.
_ROUND = 0  # The key was last logged in this round. It is NaN for a new key.
_LAST_STEP = 1
_KEEPS_REPEATS = 2  # It is 1 if values at one step are points of their own, as those of a SummaryWriter are.
_LAP = 3
_VISIT = 4
_CALL_VISIT = 5  # This is the visit of the key's last call.
_FIRST_STEP = 6  # This and the next describe the key's present `AscendingSteps`.
_LENGTH = 7
_IS_ENDED = 8  # It is 1 if `end_points` has come since the key's last value.
_IS_PLAIN = 9  # It is 1 if a higher step changes nothing else; see `KeyVisits.is_plain`.
_REPEATS = 10  # This many values have followed the first one at the last step.
_STATE_ROWS = 11

_MAX_REPEATS = 1 << 24
"""A key that keeps repeats is sent with `visit * _MAX_REPEATS + repeats` as its visit. Journals store it."""


class Stamps(NamedTuple):
    """Where some values belong. Three fields have an item for each value, and the rest for each key."""

    step: Floats
    lap: Floats
    visit: Floats
    keys: Indexes
    """The distinct keys, ascending."""
    first: Indexes
    """The index of the key's first value."""
    last: Indexes
    reached: Floats
    """Three rows: the lap, the visit and the step of the rank's position in the key."""


class Stamper:
    """Owns this rank's state in each key, and gives each value its step, lap and visit.

    Keys whose steps rise are handled together, in arrays. A key that goes back gets a `KeyVisits`, which
    takes it value by value until its steps are plain again. Only the worker's thread calls it.
    """

    def __init__(self, first_step: Callable[[int], int], keeps_repeats: Callable[[int], bool]) -> None:
        """Both arguments take a key's number. `first_step` says where its automatic steps begin."""
        self._first_step = first_step
        self._keeps_repeats = keeps_repeats
        self._state = np.empty((_STATE_ROWS, 0))
        self._recent = np.empty((RECENT, 0))  # Each column is a ring of one key's last steps.
        self._visits: dict[int, KeyVisits] = {}
        self._reached: dict[int, tuple[float, float, float]] = {}  # It is valid for keys that are not plain.
        self._round = 0

    @property
    def last_steps(self) -> Floats:
        steps: Floats = self._state[_LAST_STEP]
        return steps

    def end_points(self) -> None:
        """Make each key's next value start a new point, even at the step that the key is at."""
        self._state[_IS_ENDED] = 1

    def stamp(self, keys: Indexes, steps: Floats, call_visits: Floats, round: int) -> Stamps:
        """Stamp any values, which are in the order of logging. A step that was not given is NaN.

        `call_visits` is what `StepCounters.follow` returned for them.
        """
        # The values are sorted by key, so that each key's lie from one of `starts` to one of `ends`.
        order = sort_order([keys])
        call_visits = np.broadcast_to(call_visits, (len(call_visits), len(keys))).take(order, axis=1)
        keys = keys[order]
        steps = steps[order]
        starts = starts_of(keys)
        ends = np.append(starts[1:], len(keys))
        distinct = keys[starts]
        state = self._prepare(distinct, round)
        if np.isnan(steps).any():
            self._fill_in_steps(keys, steps, starts)

        # A key is irregular if it goes back, if its calls' visit changes, or if it is not plain as it is.
        previous = np.concatenate([steps[:1], steps[:-1]])
        previous[starts] = np.where(state[_LENGTH, distinct] > 0, state[_LAST_STEP, distinct], -np.inf)
        goes_back = steps < previous
        goes_back[starts] |= (state[_IS_ENDED, distinct] == 1) & (steps[starts] == previous[starts])
        changes_visit = call_visits[VISIT] != state[_CALL_VISIT][keys]
        is_irregular = np.logical_or.reduceat(goes_back | changes_visit, starts)
        is_irregular |= state[_IS_PLAIN, distinct] == 0

        # A regular key keeps its lap and visit. An irregular one is followed value by value.
        visits_before = state[_VISIT, distinct]
        laps = state[_LAP][keys]
        visits = state[_VISIT][keys]
        extends_sequence = steps > previous
        for start, end in zip(starts[is_irregular].tolist(), ends[is_irregular].tolist(), strict=True):
            own = slice(start, end)
            laps[own], visits[own] = self._stamp_irregular(int(keys[start]), steps[own], call_visits[:, own])
            extends_sequence[own] = False
        self._extend_sequences(keys, steps, extends_sequence)
        state[_LAST_STEP, distinct] = steps[ends - 1]
        state[_IS_ENDED, distinct] = 0
        reached = np.array([laps[ends - 1], visits[ends - 1], steps[ends - 1]])
        for index in np.flatnonzero(is_irregular).tolist():
            reached[:, index] = self._reached[distinct[index]]

        keeps_repeats = state[_KEEPS_REPEATS, distinct] == 1
        if keeps_repeats.any():
            is_repeat = (steps == previous) & (visits == np.roll(visits, 1))
            is_repeat[starts] = (steps[starts] == previous[starts]) & (visits[starts] == visits_before)
            repeats = self._count_repeats(distinct, starts, is_repeat)
            visits = np.where(keeps_repeats.repeat(ends - starts), visits * _MAX_REPEATS + repeats, visits)
            reached[1, keeps_repeats] *= _MAX_REPEATS

        unsorted = np.empty_like(order)
        unsorted[order] = np.arange(len(order))
        return Stamps(
            step=steps[unsorted],
            lap=laps[unsorted],
            visit=visits[unsorted],
            keys=distinct,
            first=order[starts],
            last=order[ends - 1],
            reached=reached,
        )

    def stamp_together(
        self, keys: Indexes, steps: Floats, call_visits: Floats, round: int
    ) -> tuple[Floats, float, float] | None:
        """Stamp keys that were all logged at each of `steps`. It is a shortcut with no work for each value.

        Returns the steps, the lap and the visit. Returns None, and stamps nothing, unless the steps rise and
        all keys are plain and in the same state.
        """
        state = self._prepare(keys, round)
        columns = state.take(keys, axis=1)
        shared = columns[:, 0].tolist()
        length = int(shared[_LENGTH])
        if np.isnan(steps).all():
            steps = shared[_LAST_STEP] + np.arange(1, len(steps) + 1)
        moves = np.diff(steps, prepend=shared[_LAST_STEP] if length else -np.inf)
        may_stay_at_a_step = not shared[_KEEPS_REPEATS] and (moves[0] > 0 or not shared[_IS_ENDED])
        smallest_move = moves.min()  # It is NaN if any step is still unknown.
        rises = smallest_move > 0 or (smallest_move == 0 and may_stay_at_a_step)
        if not (shared[_IS_PLAIN] and rises and (call_visits[VISIT] == shared[_CALL_VISIT]).all()):
            return None
        compared = columns[_LAST_STEP:_REPEATS]
        if not np.array_equal(compared[:, 1:], compared[:, :-1], equal_nan=True):
            return None

        new_steps = steps[moves > 0]
        if not length:
            state[_FIRST_STEP, keys] = new_steps[0]
        state[_LAST_STEP, keys] = steps[-1]
        state[_LENGTH, keys] = length + len(new_steps)
        state[_IS_ENDED, keys] = 0
        ring_indexes = np.arange(length, length + len(new_steps))[-RECENT:, None] % RECENT
        self._recent[ring_indexes, keys] = new_steps[-RECENT:, None]
        visit = shared[_VISIT]
        if shared[_KEEPS_REPEATS]:
            state[_REPEATS, keys] = 0
            visit *= _MAX_REPEATS
        return steps, shared[_LAP], visit

    def _prepare(self, keys: Indexes, round: int) -> Floats:
        """Make room for new keys, and reset the keys that are new to this round. Returns the state."""
        self._state = widened(self._state, keys.max() + 1, np.nan)
        state = self._state
        self._recent = widened(self._recent, state.shape[1], 0)
        if round != self._round:
            self._round = round
            self._visits.clear()
            self._reached.clear()
        stale = keys[state[_ROUND][keys] != round]
        if len(stale):
            new = stale[np.isnan(state[_ROUND, stale])]
            state[_KEEPS_REPEATS, new] = [self._keeps_repeats(key) for key in new.tolist()]
            state[_ROUND, stale] = round
            state[_LAP:, stale] = 0
            state[_IS_PLAIN, stale] = 1
        return state

    def _fill_in_steps(self, keys: Indexes, steps: Floats, starts: Indexes) -> None:
        """Replace each NaN in `steps` by the key's previous step plus one."""
        missing = starts[np.isnan(steps[starts])]
        steps[missing] = self._state[_LAST_STEP, keys[missing]] + 1
        new = missing[np.isnan(steps[missing])]
        steps[new] = [self._first_step(key) for key in keys[new].tolist()]
        # Each key's first step is known now, and every other counts on from the last known one before it.
        indexes = np.arange(len(steps))
        last_known = np.maximum.accumulate(np.where(np.isnan(steps), 0, indexes))
        steps[:] = steps[last_known] + (indexes - last_known)

    def _extend_sequences(self, keys: Indexes, steps: Floats, chosen: Mask) -> None:
        """Do what `AscendingSteps.extend` does, for the chosen values of all keys at once."""
        state = self._state
        if not chosen.all():
            keys = keys[chosen]
            steps = steps[chosen]
        starts = starts_of(keys)
        distinct = keys[starts]
        counts = lengths_of(starts, len(keys))
        lengths = state[_LENGTH, distinct].astype(np.intp)
        state[_FIRST_STEP, distinct] = np.where(lengths, state[_FIRST_STEP, distinct], steps[starts])
        state[_LENGTH, distinct] = lengths + counts
        indexes = np.arange(len(keys)) + (lengths - starts).repeat(counts)
        self._recent[indexes % RECENT, keys] = steps  # Where the ring wraps, NumPy keeps the later step.

    def _count_repeats(self, distinct: Indexes, starts: Indexes, is_repeat: Mask) -> Floats:
        """Return, for each value, how many of its key came just before it at the same step and visit."""
        indexes = np.arange(len(is_repeat))
        begins_series = ~is_repeat
        begins_series[starts] = True
        carried_over = np.zeros(len(is_repeat))
        carried_over[starts] = np.where(is_repeat[starts], self._state[_REPEATS, distinct] + 1, 0)
        series_start = np.maximum.accumulate(np.where(begins_series, indexes, 0))
        repeats: Floats = carried_over[series_start] + indexes - series_start
        self._state[_REPEATS, distinct] = repeats[np.append(starts[1:], len(indexes)) - 1]
        return repeats

    def _stamp_irregular(self, key: int, steps: Floats, call_visits: Floats) -> tuple[list[int], list[int]]:
        """Take one key through its `KeyVisits`, value by value. Returns each value's lap and visit."""
        column = self._state[:, key].tolist()
        last_step = column[_LAST_STEP]
        last_call_visit = column[_CALL_VISIT]
        is_ended = column[_IS_ENDED]
        if not column[_LENGTH]:  # These are the key's first values in this round.
            last_step = float(steps[0])
            last_call_visit = call_visits[VISIT, 0]
            is_ended = False
            self._visits[key] = KeyVisits(AscendingSteps.at(last_step), int(last_call_visit))
            self._reached[key] = 0, 0, last_step
        elif column[_IS_PLAIN]:  # Only the arrays have kept up with the key.
            sequence = self._read_sequence(key, column)
            self._visits.setdefault(key, KeyVisits(sequence, int(column[_VISIT]))).sequence = sequence
            self._reached[key] = column[_LAP], column[_VISIT], last_step

        key_visits = self._visits[key]
        laps = []
        visits = []
        visits_and_epochs = call_visits.astype(int)[[VISIT, EPOCH]].tolist()
        for step, call_visit, epoch in zip(steps.tolist(), *visits_and_epochs, strict=True):
            if step != last_step or is_ended or call_visit > last_call_visit:
                key_visits.move(step, call_visit, is_rollback=call_visit > epoch)
            last_step = step
            last_call_visit = call_visit
            is_ended = False
            # A rank returns from a rollback or a stray value. Its position must not advance meanwhile, or
            # the coordinator would take the points of the earlier visit to be complete.
            advances_position = key_visits.visit <= epoch
            if advances_position:
                self._reached[key] = key_visits.lap, key_visits.visit, step
            laps.append(key_visits.lap)
            visits.append(key_visits.visit)

        is_plain = advances_position and key_visits.is_plain(last_call_visit)
        self._write_back(key, key_visits, last_call_visit, is_plain=is_plain)
        return laps, visits

    def _read_sequence(self, key: int, column: list[float]) -> AscendingSteps:
        length = int(column[_LENGTH])
        ring = self._recent[:, key].tolist()
        recent = [ring[index % RECENT] for index in range(max(0, length - RECENT), length)]
        return AscendingSteps(column[_FIRST_STEP], length, recent)

    def _write_back(self, key: int, key_visits: KeyVisits, call_visit: int, *, is_plain: bool) -> None:
        """Copy a key's `KeyVisits` into the arrays."""
        sequence = key_visits.sequence
        column = self._state[:, key]
        column[_LAP] = key_visits.lap
        column[_VISIT] = key_visits.visit
        column[_CALL_VISIT] = call_visit
        column[_FIRST_STEP] = sequence.first
        column[_LENGTH] = sequence.length
        column[_IS_ENDED] = 0
        column[_IS_PLAIN] = is_plain
        length = int(sequence.length)
        self._recent[np.arange(length - len(sequence.recent), length) % RECENT, key] = sequence.recent
