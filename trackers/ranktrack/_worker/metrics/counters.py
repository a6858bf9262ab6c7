"""Which epoch each call is in, when a script's steps begin again, as batch numbers do.

A key that is logged in few calls cannot tell by its own steps. So keys that are logged together share a
`StepCounter`, which stands for the script's variable, and they go back together:

- Keys are together if they are in one call, or in calls that follow each other with the same step.
- Only a key whose own step goes back takes its counter back.
- A key that is out of step with its counter has another variable, and gets a counter of its own.
- A steady key, one that is logged often or regularly, knows its own epochs. If its counter goes back without
  it, it stays behind on a copy, and the two join again only if they come to the same visit.
- So a call can have two counters, as when training and validation share a key. The call's other keys follow
  the one that has gone back less often.

    a new epoch   steps  0 1 3 4   0 1 2 3 4 5        a rollback   steps  0 ... 7 8 9   8 9   10 11
                  visits 0 0 0 0   1 1 1 1 1 1                     visits 0 ... 0 0 0   1 1    0  0

Ranks that disagree on whether an epoch has begun would split all later points. So in doubt it is a rollback,
and steps far beyond all earlier ones are first visits in any case.
"""

from __future__ import annotations

import copy
import itertools
import math
from typing import NamedTuple

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, lengths_of, sort_order, starts_of, widened
from ranktrack._worker.metrics.calls import Calls
from ranktrack._worker.metrics.visits import RECENT, AscendingSteps

VISIT, EPOCH = range(2)
"""The rows that `StepCounters.follow` returns. A value whose visit is the higher may yet be a stray one."""

_START_STRIDES, _START_SHARE = 4.5, 0.25  # An epoch begins within both of these of the lowest step.
# Shuffled steps hardly ever ascend for this long, or for the shorter length with few gaps.
_ORDERLY_LENGTH = 6
_ORDERLY_LENGTH_IF_DENSE = 4
_FIRST_STEPS = 1  # All counters begin at 0 or 1, so meeting there shows nothing.
_NEW_CALLS = 2  # A counter with no more calls than this has had no chance to see the epochs.
_REGULAR_LENGTH = 4  # A rare key hardly ever has this many steps spread evenly over an epoch.
_MAX_LATEST = 8
_MAX_PLAIN_COUNTERS = 64
_FEW_LAYOUTS = 8
_MAX_UNNOTED = 256
_FEW_CALLS = 16
_FEW_KEYS = 100
_NONE = -1


class StepCounter:
    """The steps that one of the script's variables has had."""

    def __init__(self, step: float) -> None:
        self.calls = 0
        self.visit = 0
        """That of the calls at the present step."""
        self.epoch = 0
        """How many new epochs have gone on for long enough to be certain."""
        self.is_firm = False
        """Whether it has parted from another counter, and so cannot be talked into that one's visit."""
        self.stretch = AscendingSteps.at(step)
        """Its steps since it last went back."""
        self._lowest = step
        self._highest = -math.inf  # of the earlier stretches
        self._is_certain_from: float | None = None  # Until this step, a new epoch may be a stray value.
        self._epoch_ends_at = -math.inf  # Beyond this step, even a new epoch gives first visits.
        self._is_shuffled = False  # It has gone back to a new step, with no long ascent since.

    @property
    def step(self) -> float:
        return self.stretch.last

    @property
    def progress(self) -> tuple[int, int]:
        """Equal for counters that give the same visit now, and will after they next go back."""
        return max(self.visit, self.epoch), self.visit

    def plain_steps(self, steps: Floats) -> Floats | None:
        """The new ones among these calls' steps, or None unless the calls change nothing but the step."""
        if self.visit > self.epoch or (self.visit and steps[-1] > self._highest):
            return None
        moves = steps - np.concatenate([[self.step], steps[:-1]])
        return steps[moves > 0] if moves.min() >= 0 else None

    def is_near(self, step: float) -> bool:
        """Whether the counter could come to `step` next."""
        span = max(self._highest, self.step) - self._lowest
        return 0 <= step - self.step <= max(span / 2, 1)

    def has_gone_back_without(self, step: float) -> bool:
        """Whether a key at `step` has gone on from where the counter was before it went back."""
        return self.visit > 0 and step > max(self._highest, self.step) and not self.is_near(step)

    def is_apart(self, other: StepCounter) -> bool:
        return self.is_firm and other.is_firm and self.progress != other.progress

    def has_met(self, previous: StepCounter) -> bool:
        """Whether this counter and that of the previous call are one variable of the script.

        If they are in different epochs, they meet by chance, unless one is too new to have seen the epochs.
        """
        if self.step != previous.step or self.is_apart(previous):
            return False
        if self.step <= _FIRST_STEPS:
            return self.calls <= _NEW_CALLS and previous.visit > 0
        return self.progress == previous.progress or min(self.calls, previous.calls) <= _NEW_CALLS

    def extend(self, plain_steps: Floats, calls: int) -> None:
        self.calls += calls
        self.stretch.length += max(len(plain_steps) - RECENT, 0)
        self.stretch.extend(plain_steps[-RECENT:].tolist())

    def move(self, step: float) -> None:
        self.calls += 1
        if step < self.step:
            self._go_back(step)
        elif step > self.step:
            self._go_on(step)

    def copy(self) -> StepCounter:
        other = copy.copy(self)
        other.stretch = copy.copy(self.stretch)
        return other

    def branch(self, step: float, visit: int) -> StepCounter:
        """A copy for keys that are out of step. `visit` is the one with which they last went back."""
        other = self.copy()
        other.calls = max(self.calls, _NEW_CALLS)  # With the present call, it is no longer new.
        other.is_firm = False
        if visit < self.visit:
            other.visit = other.epoch = visit
            other._is_certain_from = None
        if step < self.step:
            other.stretch = AscendingSteps.at(step)
        return other

    def _go_on(self, step: float) -> None:
        self.stretch.extend([step])
        if step > self._highest:
            self._is_certain_from = None
            self.visit = self.epoch if step <= self._epoch_ends_at else 0
        elif self._is_certain_from is not None and (
            step >= self._is_certain_from or self.stretch.length >= RECENT
        ):
            self._is_certain_from = None
            self.epoch = self.visit
            span = self._highest - self._lowest
            self._epoch_ends_at = self._highest + max(span, RECENT * _stride(self.stretch))

    def _go_back(self, step: float) -> None:
        stretch = self.stretch
        self._highest = max(self._highest, stretch.last)
        if stretch.length >= RECENT:
            self._is_shuffled = False
        is_repeat = stretch.holds(step) or (self._lowest <= step < stretch.first and not self._is_shuffled)
        leeway = _START_STRIDES * _stride(stretch)
        share = _START_SHARE * (self._highest - self._lowest)
        is_at_start = self._lowest - leeway <= step <= self._lowest + min(leeway, share)
        is_plausible = is_repeat or _is_orderly(stretch) or self.epoch > 0
        is_new_epoch = is_at_start and is_plausible and not self._is_shuffled
        if not (is_new_epoch or is_repeat):
            self._is_shuffled = True
            self.visit = self.epoch
        elif stretch.length > 1:
            self.visit = max(self.visit, self.epoch) + 1
        else:  # One stray value was no epoch.
            self.visit = max(self.visit, self.epoch + 1)
        self._is_certain_from = (step + self._highest) / 2 if is_new_epoch else None
        self._lowest = min(self._lowest, step)
        self.stretch = AscendingSteps.at(step)


def _stride(stretch: AscendingSteps) -> float:
    """On average."""
    return (stretch.last - stretch.first) / max(stretch.length - 1, 1)


def _is_orderly(stretch: AscendingSteps) -> bool:
    if stretch.length >= _ORDERLY_LENGTH:
        return True
    gaps = (b - a for a, b in itertools.pairwise(stretch.recent))
    return stretch.length >= _ORDERLY_LENGTH_IF_DENSE and _stride(stretch) < 1.7 * min(gaps)


class _Ascent(NamedTuple):
    """The steps of some keys in some calls. Each field is one number for all keys, or has one for each."""

    first: Floats | float
    last: Floats | float
    length: Indexes | int = 1
    least_gap: Floats | float = math.inf

    @classmethod
    def of(cls, steps: Floats) -> _Ascent:
        gaps = steps[1:] - steps[:-1]
        gaps = gaps[gaps > 0]
        return cls(steps[0], steps[-1], len(gaps) + 1, gaps.min(initial=np.inf))


class StepCounters:
    """Knows each key's counter on one rank. Only the worker's thread calls it.

    `follow_call` has the rules. The other ways to follow calls are shortcuts for those that only go on.
    """

    def __init__(self) -> None:
        self._counters: dict[int, StepCounter] = {}  # by number, those that have had a call in this round
        self._numbers = itertools.count()
        self._latest: dict[int, None] = {}  # the counters of the latest calls, the newest last
        self._call_count = 0
        # The latest calls, if they had one layout. Noting them for each key can wait.
        self._alike_layout = _NONE
        self._alike_keys = np.empty(0, np.intp)
        self._alike_steps: list[Floats] = []
        self._number_of = np.empty(0, np.intp)  # by key, as are the rest
        self._last_step = np.empty(0)
        self._last_call = np.empty(0, np.intp)
        self._length = np.empty(0, np.intp)  # This and the next are of its steps since it went back.
        self._least_gap = np.empty(0)
        self._visit_on_return = np.empty(0, np.intp)

    def start_round(self) -> None:
        """The steps so far no longer count. Keys that were together still are."""
        self._note_alike()
        self._counters.clear()
        self._latest.clear()
        self._last_step.fill(-np.inf)
        self._length.fill(0)
        self._least_gap.fill(np.inf)
        self._visit_on_return.fill(0)

    def make_room(self, key_count: int) -> None:
        self._number_of = widened(self._number_of, key_count, _NONE)
        self._last_step = widened(self._last_step, key_count, -np.inf)
        self._last_call = widened(self._last_call, key_count, 0)
        self._length = widened(self._length, key_count, 0)
        self._least_gap = widened(self._least_gap, key_count, np.inf)
        self._visit_on_return = widened(self._visit_on_return, key_count, 0)

    def follow(self, calls: Calls) -> Floats:
        """Each value's `VISIT` and `EPOCH`, or one column for all. Without a step, both are 0."""
        has_step = ~np.isnan(calls.step)
        is_alike = has_step.all() and (calls.layout == calls.layout[0]).all()
        if is_alike and (found := self._follow_alike(calls)) is not None:
            return found
        if not has_step.any():
            return np.zeros((2, 1))
        self._note_alike()
        self.make_room(calls.key.max() + 1)
        bounds = calls.call.searchsorted(np.arange(len(has_step) + 1))
        widths = np.diff(bounds)
        if has_step.all():
            found = self._follow_layouts(calls, bounds)
            return self._follow_some(calls.step, calls.key, widths) if found is None else found
        chosen = has_step.repeat(widths)
        found = np.zeros((2, len(chosen)))
        found[:, chosen] = self._follow_some(calls.step[has_step], calls.key[chosen], widths[has_step])
        return found

    def follow_call(self, step: float, keys: Indexes) -> Floats:
        """Each key's `VISIT` and `EPOCH`."""
        is_returning = self._last_step[keys] > step
        going_back = _distinct(self._number_of[keys[is_returning]])
        known = [number for number in _distinct(self._number_of[keys]) if number != _NONE]
        together = [number for number in known if self._is_in_step(number, step, number in going_back)]
        if not together:
            together = [self._branch(known[0], step, keys) if known else self._find_for_new_keys(step)]
        for number in together.copy():
            if step < self._counters[number].step and self._leave_behind(number, keys):
                together += self._set_strangers_apart(together, step, keys)
        for number in together:
            self._counters[number].move(step)
        *ahead, main = self._join(together)
        for number in (*ahead, main):
            self._note_latest(number)

        found = np.empty((2, len(keys)))
        numbers = self._number_of[keys]
        self._number_of[keys] = main
        found.T[:] = self._counters[main].visit, self._counters[main].epoch
        for number in ahead:
            self._number_of[keys[numbers == number]] = number
            found.T[numbers == number] = self._counters[number].visit, self._counters[number].epoch
        self._note_values(keys, _Ascent(step, step), found[VISIT])
        self._call_count += 1
        self._last_call[keys] = self._call_count
        return found

    def _follow_alike(self, calls: Calls) -> Floats | None:
        """The usual case, with no work for each value: all calls have the same keys, and nothing changes."""
        if calls.layout[0] != self._alike_layout or len(self._alike_steps) >= _MAX_UNNOTED:
            self._note_alike()
            keys = calls.key[: len(calls.key) // len(calls.step)]
            self.make_room(keys.max() + 1)
            if not self._latest or (self._number_of[keys] != next(reversed(self._latest))).any():
                return None
            self._alike_layout = int(calls.layout[0])
            self._alike_keys = keys.copy()
        counter = self._counters[next(reversed(self._latest))]
        new = counter.plain_steps(calls.step)
        if new is None:
            return None
        counter.extend(new, len(calls.step))
        self._call_count += len(calls.step)
        self._alike_steps.append(calls.step)
        return np.array([[counter.visit], [counter.epoch]], float)

    def _follow_layouts(self, calls: Calls, bounds: Indexes) -> Floats | None:
        """For a few layouts that share no key and have one counter each. `bounds` part the calls' values."""
        _, firsts, layouts = np.unique(calls.layout, return_index=True, return_inverse=True)
        if len(firsts) > _FEW_LAYOUTS:
            return None
        keys_of = [calls.key[bounds[first] : bounds[first + 1]] for first in firsts]
        numbers = [_distinct(self._number_of[keys]) for keys in keys_of]
        if max(map(len, numbers)) > 1 or np.bincount(np.concatenate(keys_of)).max() > 1:
            return None
        found = self._extend(np.ravel(numbers)[layouts], np.arange(len(layouts)), calls.step)
        if found is None:
            return None
        for layout, keys in enumerate(keys_of):
            theirs = np.flatnonzero(layouts == layout)
            self._note_values(keys, _Ascent.of(calls.step[theirs]), found[VISIT, theirs[0]])
            self._last_call[keys] = self._call_count + 1 + theirs[-1]
        self._call_count += len(layouts)
        return found[:, :1] if (found == found[:, :1]).all() else found.repeat(np.diff(bounds), axis=1)

    def _follow_some(self, steps: Floats, keys: Indexes, widths: Indexes) -> Floats:
        """Each call has a step, and as many of the keys as its width says."""
        found = self._follow_plain(steps, keys, widths)
        if found is not None:
            return found
        if len(steps) > _FEW_CALLS:
            half = len(steps) // 2
            end = widths[:half].sum()
            first = self._follow_some(steps[:half], keys[:end], widths[:half])
            return np.hstack([first, self._follow_some(steps[half:], keys[end:], widths[half:])])
        places = itertools.pairwise([0, *widths.cumsum().tolist()])
        calls = zip(steps.tolist(), places, strict=True)
        return np.hstack([self.follow_call(step, keys[start:end]) for step, (start, end) in calls])

    def _follow_plain(self, steps: Floats, keys: Indexes, widths: Indexes) -> Floats | None:
        numbers = self._number_of[keys]
        calls = np.arange(len(steps)).repeat(widths)
        runs = starts_of(calls, numbers)
        found = self._extend(numbers[runs], calls[runs], steps)
        if found is None:
            return None
        found = found.repeat(lengths_of(runs, len(keys)), axis=1)
        self._note_calls(steps, keys, calls, found[VISIT])
        return found

    def _extend(self, numbers: Indexes, calls: Indexes, steps: Floats) -> Floats | None:
        """Takes each of these counters to the step of its call, and returns its `VISIT` and `EPOCH`.

        Returns None, having done nothing, unless all keys stay with their counters and these only go on.
        """
        distinct = _distinct(numbers)
        if len(distinct) > _MAX_PLAIN_COUNTERS or not self._counters.keys() >= set(distinct):
            return None
        if self._may_join(numbers, steps[calls]):
            return None
        found = np.empty((2, len(numbers)))
        moves = {}
        for number in distinct:
            counter = self._counters[number]
            theirs = calls[numbers == number]
            new = counter.plain_steps(steps[theirs])
            if new is None:
                return None
            found.T[numbers == number] = counter.visit, counter.epoch
            moves[number] = theirs, new
        # As after `follow_call`, the newest is the one of the last call that has gone back least often.
        distinct.sort(key=lambda number: self._counters[number].progress, reverse=True)
        for number in sorted(distinct, key=lambda number: moves[number][0][-1]):
            theirs, new = moves[number]
            self._counters[number].extend(new, len(starts_of(theirs)))
            self._note_latest(number)
        return found

    def _may_join(self, numbers: Indexes, steps: Floats) -> bool:
        """Whether any counters that are not apart follow each other with one step."""
        previous = next(reversed(self._latest))
        numbers = np.append(previous, numbers)
        meets = (np.diff(numbers) != 0) & (np.diff(steps, prepend=self._counters[previous].step) == 0)
        meeting = [self._counters[number] for number in {*numbers[1:][meets], *numbers[:-1][meets]}]
        return not all(a.is_apart(b) for a, b in itertools.combinations(meeting, 2))

    def _note_alike(self) -> None:
        if self._alike_steps:
            visit = self._counters[next(reversed(self._latest))].visit
            self._note_values(self._alike_keys, _Ascent.of(np.concatenate(self._alike_steps)), visit)
            self._last_call[self._alike_keys] = self._call_count
        self._alike_layout = _NONE
        self._alike_steps.clear()

    def _note_calls(self, steps: Floats, keys: Indexes, calls: Indexes, visits: Floats) -> None:
        """`steps` has one for each call, and the rest one for each value. Each key's steps ascend."""
        order = sort_order([keys])
        starts = starts_of(keys[order])
        firsts = order[starts]
        lasts = order[np.append(starts[1:], len(keys)) - 1]
        gaps = np.diff(steps[calls[order]], prepend=0)
        gaps[starts] = 0
        lengths = np.add.reduceat(gaps > 0, starts) + 1
        least_gaps = np.minimum.reduceat(np.where(gaps > 0, gaps, np.inf), starts)
        ascent = _Ascent(steps[calls[firsts]], steps[calls[lasts]], lengths, least_gaps)
        self._note_values(keys[firsts], ascent, visits[firsts])
        self._last_call[keys[firsts]] = self._call_count + 1 + calls[lasts]
        self._call_count += len(steps)

    def _note_values(self, keys: Indexes, ascent: _Ascent, visit: Floats | float) -> None:
        gap = ascent.first - self._last_step[keys]
        is_returning = gap < 0
        if is_returning.any():
            self._length[keys[is_returning]] = 0
            self._least_gap[keys[is_returning]] = np.inf
            self._visit_on_return[keys] = np.where(is_returning, visit, self._visit_on_return[keys])
        self._length[keys] += np.where(gap == 0, ascent.length - 1, ascent.length)
        least_gap = np.minimum(np.where(gap > 0, gap, np.inf), ascent.least_gap)
        self._least_gap[keys] = np.minimum(self._least_gap[keys], least_gap)
        self._last_step[keys] = ascent.last

    def _leave_behind(self, number: int, keys: Indexes) -> bool:
        """Before a counter goes back with `keys`, gives a copy to its steady keys that are not among them.

        Returns whether another loop has begun: the call has a key of another counter or a new one, in place
        of one that was at every step. Then the rare keys stay behind too.
        """
        counter = self._counters[number]
        is_its = self._number_of == number
        their_last_call = self._last_call[keys[is_its[keys]]].max(initial=0)
        is_absent = np.ones(len(is_its), bool)
        is_absent[keys] = False
        stretch = counter.stretch
        is_constant = (self._last_step == stretch.last) & (self._length >= max(stretch.length, 2))
        is_other_loop = not is_its[keys].all() and their_last_call in self._last_call[is_constant & is_absent]
        stays = is_its & is_absent
        if not is_other_loop:
            is_regular = self._least_gap > (stretch.last - stretch.first) / np.maximum(self._length, 1)
            stays &= is_constant | (self._length >= np.where(is_regular, _REGULAR_LENGTH, RECENT))
        if stays.any():
            counter.is_firm = True
            self._number_of[stays] = self._add(counter.copy())
        return is_other_loop

    def _set_strangers_apart(self, together: list[int], step: float, keys: Indexes) -> list[int]:
        """Keeps the other loop's own keys from the shared keys' epochs. Returns the counters that it adds."""
        is_known = np.isin(self._number_of[keys], together)
        new = [self._add(StepCounter(step))] if len(together) == 1 and not is_known.all() else []
        for number in together + new:
            self._counters[number].is_firm = True
        return new

    def _join(self, numbers: list[int]) -> list[int]:
        """Merges a call's counters, and the previous call's, but for those that are apart.

        Returns what is left of them, the one that has gone back least often last.
        """
        previous = next(reversed(self._latest), numbers[0])
        if previous not in numbers and self._counters[numbers[0]].has_met(self._counters[previous]):
            numbers = [*numbers, previous]
        if len(numbers) == 1:
            return numbers
        firm: dict[tuple[int, int], list[int]] = {}
        for number in numbers:
            if self._counters[number].is_firm:
                firm.setdefault(self._counters[number].progress, []).append(number)
        groups = [firm[progress] for progress in sorted(firm, reverse=True)] or [[]]
        groups[-1] += [number for number in numbers if not self._counters[number].is_firm]
        return [self._merge(group) for group in groups]

    def _is_in_step(self, number: int, step: float, goes_back: bool) -> bool:
        """A counter's first call in a round is in step, whatever its step."""
        if number not in self._counters:
            self._counters[number] = StepCounter(step)
        counter = self._counters[number]
        return goes_back if step < counter.step else not counter.has_gone_back_without(step)

    def _branch(self, number: int, step: float, keys: Indexes) -> int:
        return self._add(self._counters[number].branch(step, int(self._visit_on_return[keys].max())))

    def _find_for_new_keys(self, step: float) -> int:
        """The counter that was used last of those that could have given the step, or else a new one."""
        for number in reversed(self._latest):
            counter = self._counters[number]
            if counter.is_near(step) and (step > _FIRST_STEPS or counter.visit):
                return number
        return self._add(StepCounter(step))

    def _merge(self, numbers: list[int]) -> int:
        """Keeps a firm counter, or else the one that has seen the most, and returns its number."""
        kept = max(numbers, key=lambda number: _standing(self._counters[number]))
        for number in numbers:
            if number != kept:
                self._number_of[self._number_of == number] = kept
                del self._counters[number]
                self._latest.pop(number, None)
        return kept

    def _add(self, counter: StepCounter) -> int:
        if len(self._counters) > 2 * len(self._number_of):  # Over half of them have lost all their keys.
            used = {*self._number_of.tolist(), *self._latest}
            self._counters = {number: one for number, one in self._counters.items() if number in used}
        number = next(self._numbers)
        self._counters[number] = counter
        return number

    def _note_latest(self, number: int) -> None:
        self._latest.pop(number, None)
        self._latest[number] = None
        if len(self._latest) > _MAX_LATEST:
            del self._latest[next(iter(self._latest))]


def _standing(counter: StepCounter) -> tuple[bool, int, int]:
    return counter.is_firm, counter.visit, counter.calls


def _distinct(numbers: Indexes) -> list[int]:
    """Ascending. Thousands of keys mostly have one counter, which needs no set."""
    if len(numbers) > _FEW_KEYS and numbers.min() == numbers.max():
        return [int(numbers[0])]
    return sorted(set(numbers.tolist()))
