"""Which epoch each call is in, when a script's steps begin again, as batch numbers do.

A key that is logged in few calls cannot tell by its own steps. So keys that are logged together share a
`Counter`, which stands for the script's variable, and they go back together:

- Keys are together if they are in one call, or in calls that follow each other with the same step.
- Only a key whose own step goes back takes its counter back.
- A key that is out of step with its counter has another variable, and gets a counter of its own.

    a new epoch   steps  0 1 3 4   0 1 2 3 4 5        a rollback   steps  0 ... 7 8 9   8 9   10 11
                  visits 0 0 0 0   1 1 1 1 1 1                     visits 0 ... 0 0 0   1 1    0  0

Ranks that disagree on whether an epoch has begun would split all later points. So in doubt it is a rollback,
and steps far beyond all earlier ones are first visits in any case.
"""

from __future__ import annotations

import copy
import itertools
import math

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, Mask, widened
from ranktrack._worker.calls import Calls
from ranktrack._worker.visits import RECENT, Stretch

VISIT, EPOCH = range(2)
"""The rows of what `Counters.follow` returns. A call whose visit is the higher may yet be a stray one."""

_START_STRIDES, _START_SHARE = 4.5, 0.25  # An epoch begins within both of these of the lowest step.
# Shuffled steps hardly ever ascend for this long, or for the shorter length with few gaps.
_ORDERLY_LENGTH, _ORDERLY_LENGTH_IF_DENSE = 6, 4
_FIRST_STEPS = 1  # All counters begin at 0 or 1, so meeting there shows nothing.
_NEW_CALLS = 2  # A counter with no more calls than this has had no chance to see the epochs.
_MAX_LATEST = 8
_MAX_PLAIN_COUNTERS = 64
_FEW_CALLS = 16
_FEW_KEYS = 100
_NONE = -1


class Counter:
    """The steps that one of the script's variables has had."""

    def __init__(self, step: float) -> None:
        self.calls = 0
        self.visit = 0
        """That of the calls at the present step."""
        self.epoch = 0
        """How many new epochs have gone on for long enough to be certain."""
        self._stretch = Stretch.at(step)
        self._lowest = step
        self._highest = -math.inf  # of the earlier stretches
        self._is_certain_from: float | None = None  # Until this step, a new epoch may be a stray value.
        self._epoch_ends_at = -math.inf  # Beyond this step, even a new epoch gives first visits.
        self._is_shuffled = False  # It has gone back to a new step, with no long ascent since.

    @property
    def step(self) -> float:
        return self._stretch.last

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

    def has_met(self, previous: Counter) -> bool:
        """Whether this counter and that of the previous call are one variable of the script.

        If they are in different epochs, they meet by chance, unless one is too new to have seen the epochs.
        """
        if self.step != previous.step:
            return False
        if self.step <= _FIRST_STEPS:
            return self.calls <= _NEW_CALLS and previous.visit > 0
        return self.visit == previous.visit or min(self.calls, previous.calls) <= _NEW_CALLS

    def extend(self, plain_steps: Floats, calls: int) -> None:
        self.calls += calls
        self._stretch.length += max(len(plain_steps) - RECENT, 0)
        self._stretch.extend(plain_steps[-RECENT:].tolist())

    def move(self, step: float) -> None:
        self.calls += 1
        if step < self.step:
            self._go_back(step)
        elif step > self.step:
            self._go_on(step)

    def branch(self, step: float, visit: int) -> Counter:
        """A copy for keys that are out of step. `visit` is the one with which they last went back."""
        other = copy.copy(self)
        other.calls = max(self.calls, _NEW_CALLS)  # With the present call, it is no longer new.
        other._stretch = copy.copy(self._stretch)
        if visit < self.visit:
            other.visit = other.epoch = visit
            other._is_certain_from = None
        if step < self.step:
            other._stretch = Stretch.at(step)
        return other

    def _go_on(self, step: float) -> None:
        self._stretch.extend([step])
        if step > self._highest:
            self._is_certain_from = None
            self.visit = self.epoch if step <= self._epoch_ends_at else 0
        elif self._is_certain_from is not None and (
            step >= self._is_certain_from or self._stretch.length >= RECENT
        ):
            self._is_certain_from = None
            self.epoch = self.visit
            span = self._highest - self._lowest
            self._epoch_ends_at = self._highest + max(span, RECENT * _stride(self._stretch))

    def _go_back(self, step: float) -> None:
        stretch = self._stretch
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
        self._stretch = Stretch.at(step)


def _stride(stretch: Stretch) -> float:
    """On average."""
    return (stretch.last - stretch.first) / max(stretch.length - 1, 1)


def _is_orderly(stretch: Stretch) -> bool:
    if stretch.length >= _ORDERLY_LENGTH:
        return True
    gaps = (b - a for a, b in itertools.pairwise(stretch.recent))
    return stretch.length >= _ORDERLY_LENGTH_IF_DENSE and _stride(stretch) < 1.7 * min(gaps)


class Counters:
    """Knows each key's counter on one rank. Only the worker's thread calls it.

    `follow_call` has the rules. `_follow_alike` and `_follow_plain` are shortcuts for calls that only go on.
    """

    def __init__(self) -> None:
        self._counters: dict[int, Counter] = {}  # by number, those that have had a call in this round
        self._numbers = itertools.count()
        self._latest: dict[int, None] = {}  # the counters of the latest calls, the newest last
        self._number_of = np.empty(0, np.intp)  # by key, as are the next two
        self._last_step = np.empty(0)
        self._visit_on_return = np.empty(0, np.intp)

    def start_round(self) -> None:
        """The steps so far no longer count. Keys that were together still are."""
        self._counters.clear()
        self._latest.clear()
        self._last_step.fill(-np.inf)
        self._visit_on_return.fill(0)

    def make_room(self, key_count: int) -> None:
        self._number_of = widened(self._number_of, key_count, _NONE)
        self._last_step = widened(self._last_step, key_count, -np.inf)
        self._visit_on_return = widened(self._visit_on_return, key_count, 0)

    def follow(self, calls: Calls) -> Floats:
        """Each call's `VISIT` and `EPOCH`. Both are 0 for a call without a step: there, each key counts."""
        has_step = ~np.isnan(calls.step)
        if has_step.all() and (found := self._follow_alike(calls)) is not None:
            return found
        found = np.zeros((2, len(has_step)))
        if has_step.any():
            self.make_room(calls.key.max() + 1)
            bounds = calls.call.searchsorted(np.arange(len(has_step) + 1))
            widths = bounds[1:] - bounds[:-1]
            keys = calls.key if has_step.all() else calls.key[has_step.repeat(widths)]
            found[:, has_step] = self._follow_some(calls.step[has_step], keys, widths[has_step])
        return found

    def follow_call(self, step: float, keys: Indexes) -> tuple[int, int]:
        """The call's visit and epoch."""
        numbers = self._number_of[keys]
        is_returning = self._last_step[keys] > step
        going_back = _distinct(numbers[is_returning])
        known = [number for number in _distinct(numbers) if number != _NONE]
        together = [number for number in known if self._is_in_step(number, step, number in going_back)]
        if not together:
            together = [self._branch(known[0], step, keys) if known else self._find_for_new_keys(step)]
        for number in together:
            self._counters[number].move(step)
        previous = next(reversed(self._latest), together[0])
        if previous not in together and self._counters[together[0]].has_met(self._counters[previous]):
            together.append(previous)
        number = self._merge(together)
        counter = self._counters[number]
        self._note_latest(number)
        self._number_of[keys] = number
        self._last_step[keys] = step
        self._visit_on_return[keys[is_returning]] = counter.visit
        return counter.visit, counter.epoch

    def _follow_alike(self, calls: Calls) -> Floats | None:
        """The usual case, with no work for each value: all calls have the same keys, and nothing changes."""
        keys = calls.key[: len(calls.key) // len(calls.step)]
        if (calls.layout != calls.layout[0]).any() or keys.max() >= len(self._number_of):
            return None
        numbers = self._number_of[keys]
        if numbers[0] != next(reversed(self._latest), None) or (numbers != numbers[0]).any():
            return None
        counter = self._counters[int(numbers[0])]
        if (new := counter.plain_steps(calls.step)) is None:
            return None
        counter.extend(new, len(calls.step))
        self._visit_on_return[keys[calls.step[0] < self._last_step[keys]]] = counter.visit
        self._last_step[keys] = calls.step[-1]
        return np.array([[counter.visit], [counter.epoch]], float).repeat(len(calls.step), axis=1)

    def _follow_some(self, steps: Floats, keys: Indexes, widths: Indexes) -> Floats:
        """Each call has a step, and as many of the keys as its width says."""
        if (found := self._follow_plain(steps, keys, widths)) is not None:
            return found
        if len(steps) > _FEW_CALLS:
            half = len(steps) // 2
            end = widths[:half].sum()
            first = self._follow_some(steps[:half], keys[:end], widths[:half])
            return np.hstack([first, self._follow_some(steps[half:], keys[end:], widths[half:])])
        places = itertools.pairwise([0, *widths.cumsum().tolist()])
        calls = zip(steps.tolist(), places, strict=True)
        return np.array([self.follow_call(step, keys[start:end]) for step, (start, end) in calls], float).T

    def _follow_plain(self, steps: Floats, keys: Indexes, widths: Indexes) -> Floats | None:
        """Returns None, having done nothing, unless all keys stay with their counters and these go on."""
        if not (numbers := self._numbers_of_calls(steps, keys, widths)):
            return None
        found = np.empty((2, len(steps)))
        new_steps = {}
        for number, chosen in numbers.items():
            theirs = steps[chosen]
            counter = self._counters.get(number)
            if counter is None or (new := counter.plain_steps(theirs)) is None:
                return None
            found[VISIT, chosen] = counter.visit
            found[EPOCH, chosen] = counter.epoch
            new_steps[number] = new, len(theirs)
        for number, (new, count) in new_steps.items():
            self._counters[number].extend(new, count)
            self._note_latest(number)
        their_steps = steps.repeat(widths)
        if (returns := their_steps < self._last_step[keys]).any():
            self._visit_on_return[keys[returns]] = found[VISIT].repeat(widths)[returns]
        self._last_step[keys] = their_steps  # Of two for one place, NumPy keeps the later.
        return found

    def _numbers_of_calls(self, steps: Floats, keys: Indexes, widths: Indexes) -> dict[int, Mask | slice]:
        """Which calls each counter has, in the order of their last ones. Empty if any counters may meet."""
        numbers = self._number_of[keys]
        previous = next(reversed(self._latest), None)
        if previous is None or (numbers[0] != previous and steps[0] == self._counters[previous].step):
            return {}
        if (numbers == numbers[0]).all():
            return {int(numbers[0]): slice(None)}
        of_calls = numbers[widths.cumsum() - 1]
        may_meet = (of_calls[1:] != of_calls[:-1]) & (steps[1:] == steps[:-1])
        if may_meet.any() or (numbers != of_calls.repeat(widths)).any():
            return {}
        newest_first = dict.fromkeys(of_calls[::-1].tolist())
        if len(newest_first) > _MAX_PLAIN_COUNTERS:
            return {}
        return {number: of_calls == number for number in reversed(newest_first)}

    def _is_in_step(self, number: int, step: float, goes_back: bool) -> bool:
        """A counter's first call in a round is in step, whatever its step."""
        if number not in self._counters:
            self._counters[number] = Counter(step)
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
        return self._add(Counter(step))

    def _merge(self, numbers: list[int]) -> int:
        """Keeps the counter that has seen the most, and returns its number."""
        kept = max(numbers, key=lambda number: (self._counters[number].visit, self._counters[number].calls))
        for number in numbers:
            if number != kept:
                self._number_of[self._number_of == number] = kept
                del self._counters[number]
                self._latest.pop(number, None)
        return kept

    def _add(self, counter: Counter) -> int:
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


def _distinct(numbers: Indexes) -> list[int]:
    """Ascending. Thousands of keys mostly have one counter, which needs no set."""
    if len(numbers) > _FEW_KEYS and numbers.min() == numbers.max():
        return [int(numbers[0])]
    return sorted(set(numbers.tolist()))
