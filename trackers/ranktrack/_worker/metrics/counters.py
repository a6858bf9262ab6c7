"""Decides which keys share a step variable, so that they begin a new epoch together.

A key that is logged in few calls cannot tell from its own steps that the batch number has begun again. So
keys that are logged together share a `StepCounter`, which stands for the script's variable:

1. Keys are together if they are in one call, or in consecutive calls with the same step.
2. A counter goes back only with a key whose own step goes back.
3. A key that is out of step with its counter has another variable, and gets a counter of its own.
4. A *steady* key, which is one that is logged often or regularly, knows its own epochs. If its counter goes
   back without it, the key stays behind on a copy. The two merge again only if they reach the same visit.
5. So one call can have two counters, as when training and validation share a key. The call's other keys
   follow the counter that has gone back less often.

A rank knows of an epoch only through what it logs. So points can be paired wrongly if a rank logs next to
nothing in an epoch, skips a steady key for a whole epoch, or shares a key between loops that only some ranks
run. Such a script should count its steps across epochs, or call `all_reduce` between them.

`StepCounters.follow_call` applies these rules to one call, and is the place to change them. The second half
of the class is shortcuts for many calls at once. Each gives up unless all steps simply rise, and
`tests/coordinator` checks their results against `follow_call` on random scripts.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, lengths_of, sort_order, starts_of, widened
from ranktrack._worker.metrics.calls import Calls
from ranktrack._worker.metrics.visits import MAX_FIRST_STEP, RECENT, StepCounter

VISIT, EPOCH = range(2)
"""The two rows of what `StepCounters.follow` returns: each value's `visit` and `lasting_visit`."""

_NONE = -1  # It stands for no counter, or for no layout.
_REGULAR_LENGTH = 4  # A rare key hardly ever has this many steps spread evenly over an epoch.
_MAX_LATEST = 8  # A new key looks for its counter among this many that were used last.

# These only choose the quickest way, and change no result.
_MAX_SHORTCUT_COUNTERS = 64  # Each counter in a shortcut costs a pass over all values.
_MAX_SHORTCUT_LAYOUTS = 8  # Each layout in a shortcut costs a pass over all calls.
_MAX_DEFERRED_BATCHES = 256  # This bounds the steps that `_follow_one_layout` keeps in memory.
_FEW_CALLS = 16  # So few calls are followed one by one rather than halved again.
_FEW_KEYS = 100  # For so few keys, a set is quicker than two NumPy calls.


class _KeySteps(NamedTuple):
    """Sums up the rising steps of some keys. Each field is one number for all keys, or has one for each."""

    first: Floats | float
    last: Floats | float
    length: Indexes | int = 1
    smallest_gap: Floats | float = math.inf

    @classmethod
    def of(cls, steps: Floats) -> _KeySteps:
        gaps = steps[1:] - steps[:-1]
        gaps = gaps[gaps > 0]
        return cls(steps[0], steps[-1], len(gaps) + 1, gaps.min(initial=np.inf))


class StepCounters:
    """Owns one rank's counters, and knows which one each key has. Only the worker's thread calls it."""

    def __init__(self) -> None:
        # A counter is known by its id, and is here only if it has had a call in this round.
        self._counters: dict[int, StepCounter] = {}
        self._ids = itertools.count()
        self._latest: dict[int, None] = {}  # This ordered set has the latest calls' counters, newest last.
        self._call_count = 0

        # These arrays have an item for each key number.
        self._counter_of = np.empty(0, np.intp)
        self._last_step = np.empty(0)
        self._last_call = np.empty(0, np.intp)
        self._length = np.empty(0, np.intp)  # It counts the key's steps since it last went back.
        self._smallest_gap = np.empty(0)  # It is the smallest gap between those steps.
        self._visit_on_return = np.empty(0, np.intp)  # It is the visit with which the key last went back.

        # While all calls have one layout, their steps wait here, and the arrays above lag behind.
        self._deferred_layout = _NONE
        self._deferred_keys = np.empty(0, np.intp)
        self._deferred_steps: list[Floats] = []

    def start_round(self) -> None:
        """Forget the steps so far. Keys that shared a counter still do."""
        self._note_deferred()
        self._counters.clear()
        self._latest.clear()
        self._last_step.fill(-np.inf)
        self._length.fill(0)
        self._smallest_gap.fill(np.inf)
        self._visit_on_return.fill(0)

    def make_room(self, key_count: int) -> None:
        self._counter_of = widened(self._counter_of, key_count, _NONE)
        self._last_step = widened(self._last_step, key_count, -np.inf)
        self._last_call = widened(self._last_call, key_count, 0)
        self._length = widened(self._length, key_count, 0)
        self._smallest_gap = widened(self._smallest_gap, key_count, np.inf)
        self._visit_on_return = widened(self._visit_on_return, key_count, 0)

    def follow(self, calls: Calls) -> Floats:
        """Move the counters through `calls`, by the quickest way that fits.

        Returns the rows `VISIT` and `EPOCH`, with a column for each value or one column for all. Both are 0
        for a call that was given no step.
        """
        has_step = ~np.isnan(calls.step)
        if has_step.all() and (calls.layout == calls.layout[0]).all():
            found = self._follow_one_layout(calls)
            if found is not None:
                return found
        if not has_step.any():
            return np.zeros((2, 1))
        self._note_deferred()
        self.make_room(calls.key.max() + 1)
        bounds = calls.call.searchsorted(np.arange(len(has_step) + 1))
        widths = np.diff(bounds)
        if has_step.all():
            found = self._follow_few_layouts(calls, bounds)
            return self._follow_any(calls.step, calls.key, widths) if found is None else found
        chosen = has_step.repeat(widths)
        found = np.zeros((2, len(chosen)))
        found[:, chosen] = self._follow_any(calls.step[has_step], calls.key[chosen], widths[has_step])
        return found

    # The rules, for one call

    def follow_call(self, step: float, keys: Indexes) -> Floats:
        """Apply the module's rules to one call. Returns `VISIT` and `EPOCH`, with a column for each key."""
        # Rules 2 and 3: find the keys' counters that fit the step, or else give the keys another counter.
        is_returning = self._last_step[keys] > step
        going_back = _distinct(self._counter_of[keys[is_returning]])
        known = [each for each in _distinct(self._counter_of[keys]) if each != _NONE]
        in_step = [each for each in known if self._is_in_step(each, step, each in going_back)]
        if not in_step:
            in_step = [self._branch(known[0], step, keys) if known else self._find_for_new_keys(step)]

        # Rule 4: a counter that goes back leaves its absent steady keys behind.
        for counter_id in in_step.copy():
            if step < self._counters[counter_id].step:
                is_other_loop = self._leave_steady_keys_behind(counter_id, keys)
                if is_other_loop:
                    in_step += self._split_other_loop(in_step, step, keys)

        # Rule 1: the counters move, and then merge where they can.
        for counter_id in in_step:
            self._counters[counter_id].move(step)
        *ahead, main = self._join(in_step)
        for counter_id in (*ahead, main):
            self._note_latest(counter_id)

        # Rule 5: keys whose counter is ahead keep it, and all the others follow the main one.
        found = np.empty((2, len(keys)))
        ids_before = self._counter_of[keys]
        self._counter_of[keys] = main
        found.T[:] = self._visit_and_epoch(main)
        for counter_id in ahead:
            self._counter_of[keys[ids_before == counter_id]] = counter_id
            found.T[ids_before == counter_id] = self._visit_and_epoch(counter_id)

        self._note_steps(keys, _KeySteps(step, step), found[VISIT])
        self._call_count += 1
        self._last_call[keys] = self._call_count
        return found

    def _is_in_step(self, counter_id: int, step: float, has_returning_key: bool) -> bool:
        """Return whether a counter can have given `step`. Its first call in a round starts it there."""
        if counter_id not in self._counters:
            self._counters[counter_id] = StepCounter(step)
        counter = self._counters[counter_id]
        return has_returning_key if step < counter.step else not counter.has_left_behind(step)

    def _branch(self, counter_id: int, step: float, keys: Indexes) -> int:
        visit = int(self._visit_on_return[keys].max())
        return self._add(self._counters[counter_id].branch(step, visit))

    def _find_for_new_keys(self, step: float) -> int:
        """Return the most recently used counter that could have given `step`, or else a new one."""
        for counter_id in reversed(self._latest):
            counter = self._counters[counter_id]
            if counter.is_near(step) and (step > MAX_FIRST_STEP or counter.visit):
                return counter_id
        return self._add(StepCounter(step))

    def _leave_steady_keys_behind(self, counter_id: int, keys: Indexes) -> bool:
        """Before a counter goes back with `keys`, give a copy to its steady keys that are not among them.

        Returns whether another loop has begun, as validation does after training. The sign of that is a key
        that is new to this counter, in place of one that was at every step. Then rare keys stay behind too.
        """
        counter = self._counters[counter_id]
        sequence = counter.sequence
        has_counter = self._counter_of == counter_id
        is_absent = np.ones(len(has_counter), bool)
        is_absent[keys] = False
        was_at_every_step = (self._last_step == sequence.last) & (self._length >= max(sequence.length, 2))

        has_foreign_key = not has_counter[keys].all()
        previous_call = self._last_call[keys[has_counter[keys]]].max(initial=0)
        is_other_loop = has_foreign_key and previous_call in self._last_call[was_at_every_step & is_absent]

        stays = has_counter & is_absent
        if not is_other_loop:
            is_regular = self._smallest_gap > (sequence.last - sequence.first) / np.maximum(self._length, 1)
            stays &= was_at_every_step | (self._length >= np.where(is_regular, _REGULAR_LENGTH, RECENT))
        if stays.any():
            counter.is_split = True
            self._counter_of[stays] = self._add(counter.copy())
        return is_other_loop

    def _split_other_loop(self, in_step: list[int], step: float, keys: Indexes) -> list[int]:
        """Keep the other loop's own keys out of the shared keys' epochs. Returns any counter that it adds."""
        has_counter = np.isin(self._counter_of[keys], in_step)
        new = [self._add(StepCounter(step))] if len(in_step) == 1 and not has_counter.all() else []
        for counter_id in in_step + new:
            self._counters[counter_id].is_split = True
        return new

    def _join(self, ids: list[int]) -> list[int]:
        """Merge a call's counters, and the previous call's if they have met, except those that are apart.

        Returns the counters that are left. The last of them has gone back least often.
        """
        previous = next(reversed(self._latest), ids[0])
        if previous not in ids and self._counters[ids[0]].has_met(self._counters[previous]):
            ids = [*ids, previous]
        if len(ids) == 1:
            return ids
        split: dict[tuple[int, int], list[int]] = {}
        for counter_id in ids:
            counter = self._counters[counter_id]
            if counter.is_split:
                split.setdefault(counter.visit_state, []).append(counter_id)
        groups = [split[progress] for progress in sorted(split, reverse=True)] or [[]]
        groups[-1] += [each for each in ids if not self._counters[each].is_split]
        return [self._merge(group) for group in groups]

    def _merge(self, ids: list[int]) -> int:
        """Keep a counter that has been split, or else the one that has seen the most. Returns its id."""

        def precedence(counter_id: int) -> tuple[bool, int, int]:
            counter = self._counters[counter_id]
            return counter.is_split, counter.visit, counter.calls

        kept = max(ids, key=precedence)
        for counter_id in ids:
            if counter_id != kept:
                self._counter_of[self._counter_of == counter_id] = kept
                del self._counters[counter_id]
                self._latest.pop(counter_id, None)
        return kept

    def _add(self, counter: StepCounter) -> int:
        if len(self._counters) > 2 * len(self._counter_of):  # Over half of them have lost all their keys.
            used = {*self._counter_of.tolist(), *self._latest}
            self._counters = {each: kept for each, kept in self._counters.items() if each in used}
        counter_id = next(self._ids)
        self._counters[counter_id] = counter
        return counter_id

    def _visit_and_epoch(self, counter_id: int) -> tuple[int, int]:
        counter = self._counters[counter_id]
        return counter.visit, counter.lasting_visit

    def _newest_id(self) -> int:
        """Return the counter of the previous call. There must have been one in this round."""
        return next(reversed(self._latest))

    def _note_latest(self, counter_id: int) -> None:
        self._latest.pop(counter_id, None)
        self._latest[counter_id] = None
        if len(self._latest) > _MAX_LATEST:
            del self._latest[next(iter(self._latest))]

    def _note_steps(self, keys: Indexes, steps: _KeySteps, visit: Floats | float) -> None:
        """Update what is known of each key's own steps, by which it is judged steady."""
        gap = steps.first - self._last_step[keys]
        is_returning = gap < 0
        if is_returning.any():
            self._length[keys[is_returning]] = 0
            self._smallest_gap[keys[is_returning]] = np.inf
            self._visit_on_return[keys] = np.where(is_returning, visit, self._visit_on_return[keys])
        self._length[keys] += np.where(gap == 0, steps.length - 1, steps.length)
        smallest_gap = np.minimum(np.where(gap > 0, gap, np.inf), steps.smallest_gap)
        self._smallest_gap[keys] = np.minimum(self._smallest_gap[keys], smallest_gap)
        self._last_step[keys] = steps.last

    # Shortcuts for many calls, the quickest first. One that returns None has moved no counter.

    def _follow_one_layout(self, calls: Calls) -> Floats | None:
        """Take the usual case with no work for each key: all calls have the previous call's keys."""
        if calls.layout[0] != self._deferred_layout or len(self._deferred_steps) >= _MAX_DEFERRED_BATCHES:
            self._note_deferred()
            keys = calls.key[: len(calls.key) // len(calls.step)]
            self.make_room(keys.max() + 1)
            if not self._latest or (self._counter_of[keys] != self._newest_id()).any():
                return None
            self._deferred_layout = int(calls.layout[0])
            self._deferred_keys = keys.copy()
        counter = self._counters[self._newest_id()]
        new_steps = counter.plain_steps(calls.step)
        if new_steps is None:
            return None
        counter.extend(new_steps, len(calls.step))
        self._call_count += len(calls.step)
        self._deferred_steps.append(calls.step)
        return np.array([[counter.visit], [counter.lasting_visit]], float)

    def _note_deferred(self) -> None:
        """Bring the keys' arrays up to date with the calls that `_follow_one_layout` has taken."""
        if self._deferred_steps:
            steps = _KeySteps.of(np.concatenate(self._deferred_steps))
            self._note_steps(self._deferred_keys, steps, self._counters[self._newest_id()].visit)
            self._last_call[self._deferred_keys] = self._call_count
        self._deferred_layout = _NONE
        self._deferred_steps.clear()

    def _follow_few_layouts(self, calls: Calls, bounds: Indexes) -> Floats | None:
        """Take a few layouts that share no key and have one counter each.

        The values of call `i` lie from `bounds[i]` to `bounds[i + 1]`.
        """
        _, first_calls, layouts = np.unique(calls.layout, return_index=True, return_inverse=True)
        if len(first_calls) > _MAX_SHORTCUT_LAYOUTS:
            return None
        keys_of_layouts = [calls.key[bounds[first] : bounds[first + 1]] for first in first_calls]
        ids = [_distinct(self._counter_of[keys]) for keys in keys_of_layouts]
        if max(map(len, ids)) > 1 or np.bincount(np.concatenate(keys_of_layouts)).max() > 1:
            return None
        found = self._extend(np.ravel(ids)[layouts], np.arange(len(layouts)), calls.step)
        if found is None:
            return None
        for layout, keys in enumerate(keys_of_layouts):
            own_calls = np.flatnonzero(layouts == layout)
            self._note_steps(keys, _KeySteps.of(calls.step[own_calls]), found[VISIT, own_calls[0]])
            self._last_call[keys] = self._call_count + 1 + own_calls[-1]
        self._call_count += len(layouts)
        return found[:, :1] if (found == found[:, :1]).all() else found.repeat(np.diff(bounds), axis=1)

    def _follow_any(self, steps: Floats, keys: Indexes, widths: Indexes) -> Floats:
        """Take any calls, by halving them until each part simply rises or is small.

        Each call has one of `steps`, and as many of `keys` as its item in `widths` says.
        """
        found = self._follow_rising(steps, keys, widths)
        if found is not None:
            return found
        if len(steps) > _FEW_CALLS:
            half = len(steps) // 2
            middle = widths[:half].sum()
            first = self._follow_any(steps[:half], keys[:middle], widths[:half])
            second = self._follow_any(steps[half:], keys[middle:], widths[half:])
            return np.hstack([first, second])
        bounds = itertools.pairwise([0, *widths.cumsum().tolist()])
        calls = zip(steps.tolist(), bounds, strict=True)
        return np.hstack([self.follow_call(step, keys[start:end]) for step, (start, end) in calls])

    def _follow_rising(self, steps: Floats, keys: Indexes, widths: Indexes) -> Floats | None:
        """Take calls of any layouts, provided that the steps of each counter simply rise."""
        ids = self._counter_of[keys]
        calls = np.arange(len(steps)).repeat(widths)
        starts = starts_of(calls, ids)
        found = self._extend(ids[starts], calls[starts], steps)
        if found is None:
            return None
        found = found.repeat(lengths_of(starts, len(keys)), axis=1)
        self._note_calls(steps, keys, calls, found[VISIT])
        return found

    def _extend(self, ids: Indexes, calls: Indexes, steps: Floats) -> Floats | None:
        """Move each counter `ids[i]` to `steps[calls[i]]`, and return its `VISIT` and `EPOCH` in column `i`.

        Returns None unless all keys stay with their counters, and no counter's visit can change.
        """
        distinct = _distinct(ids)
        if len(distinct) > _MAX_SHORTCUT_COUNTERS or not self._counters.keys() >= set(distinct):
            return None
        if self._may_join(ids, steps[calls]):
            return None
        found = np.empty((2, len(ids)))
        calls_of = {}
        new_steps_of = {}
        for counter_id in distinct:
            calls_of[counter_id] = calls[ids == counter_id]
            new_steps = self._counters[counter_id].plain_steps(steps[calls_of[counter_id]])
            if new_steps is None:
                return None
            new_steps_of[counter_id] = new_steps
            found.T[ids == counter_id] = self._visit_and_epoch(counter_id)
        # `_latest` must end as `follow_call` would leave it: by the last call, and then by falling progress.
        distinct.sort(key=lambda each: self._counters[each].visit_state, reverse=True)
        distinct.sort(key=lambda each: calls_of[each][-1])
        for counter_id in distinct:
            call_count = len(starts_of(calls_of[counter_id]))
            self._counters[counter_id].extend(new_steps_of[counter_id], call_count)
            self._note_latest(counter_id)
        return found

    def _may_join(self, ids: Indexes, steps: Floats) -> bool:
        """Return whether two counters that are not apart follow each other with the same step."""
        previous = self._newest_id()
        ids = np.append(previous, ids)
        meets = (np.diff(ids) != 0) & (np.diff(steps, prepend=self._counters[previous].step) == 0)
        meeting = [self._counters[each] for each in {*ids[1:][meets], *ids[:-1][meets]}]
        return not all(one.is_apart(other) for one, other in itertools.combinations(meeting, 2))

    def _note_calls(self, steps: Floats, keys: Indexes, calls: Indexes, visits: Floats) -> None:
        """Update the keys' arrays for calls in which each key's steps rise.

        `steps` has an item for each call, and the other arguments have one for each value.
        """
        order = sort_order([keys])
        starts = starts_of(keys[order])
        firsts = order[starts]
        lasts = order[np.append(starts[1:], len(keys)) - 1]
        gaps = np.diff(steps[calls[order]], prepend=0)
        gaps[starts] = 0
        key_steps = _KeySteps(
            first=steps[calls[firsts]],
            last=steps[calls[lasts]],
            length=np.add.reduceat(gaps > 0, starts) + 1,
            smallest_gap=np.minimum.reduceat(np.where(gaps > 0, gaps, np.inf), starts),
        )
        self._note_steps(keys[firsts], key_steps, visits[firsts])
        self._last_call[keys[firsts]] = self._call_count + 1 + calls[lasts]
        self._call_count += len(steps)


def _distinct(ids: Indexes) -> list[int]:
    """Return the distinct ids, ascending. Thousands of keys mostly have one counter, which needs no set."""
    if len(ids) > _FEW_KEYS and ids.min() == ids.max():
        return [int(ids[0])]
    return sorted(set(ids.tolist()))
