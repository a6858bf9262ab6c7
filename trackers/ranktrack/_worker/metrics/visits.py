"""The rules that give a value its visit, when a script's steps go back. `steps.py` says what a visit is.

The rules have two levels, and both are plain Python that sees one step at a time:

- `StepCounter` follows one of the script's step variables, such as its batch number. It decides whether a
  step back is a new epoch, a rollback or logging out of order, and gives each *call* a visit.
- `KeyVisits` follows one key. A *value* gets the visit of its call, or a higher one if the key has already
  used that visit at that step.

The thresholds here are heuristics. Ranks that disagree on whether an epoch has begun would split all later
points, whereas a rollback ends as soon as the highest step is passed. So in doubt a step back is a rollback.

| The step goes back                        | It is taken as       | Its values go to                        |
|-------------------------------------------|----------------------|-----------------------------------------|
| to within about four steps of the lowest  | a new epoch          | new points, also where it skipped steps |
| less far                                  | a rollback           | new points, until the highest is passed |
| to a step that this rank has not logged   | logging out of order | that step's first point                 |
"""

from __future__ import annotations

import copy
import itertools
import math
from dataclasses import dataclass

import numpy as np

from ranktrack._model.arrays import Floats

RECENT = 16
"""How many of the last steps of an ascending sequence are remembered exactly."""
MAX_FIRST_STEP = 1
"""All counters begin at step 0 or 1, so two that meet there need not be one variable."""

# A new epoch begins within this many strides of the lowest step, and within this share of the steps' range.
_EPOCH_START_STRIDES = 4.5
_EPOCH_START_SHARE = 0.25
# Shuffled steps hardly ever ascend this many times in a row. Fewer suffice if the steps are dense, which
# means that their mean gap is less than this many times their smallest.
_ORDERLY_LENGTH = 6
_ORDERLY_LENGTH_IF_DENSE = 4
_DENSE_GAP_RATIO = 1.7
_MAX_CALLS_WHILE_NEW = 2  # A counter with no more calls than this has had no chance to see the epochs.
_MAX_EARLIER_SEQUENCES = 256  # A key's oldest sequences are merged beyond this, which bounds its memory.


@dataclass(slots=True)
class AscendingSteps:
    """A sequence of rising steps that were logged one after another, in constant memory."""

    first: float
    length: float
    recent: list[float]
    """The last `RECENT` steps."""

    @classmethod
    def at(cls, step: float) -> AscendingSteps:
        return cls(step, 1, [step])

    @property
    def last(self) -> float:
        return self.recent[-1]

    @property
    def stride(self) -> float:
        """The mean gap between two steps."""
        return (self.last - self.first) / max(self.length - 1, 1)

    def holds(self, step: float) -> bool:
        """Return whether `step` was logged. Before the recent steps, every step is taken to have been."""
        return step in self.recent or (self.length > len(self.recent) and self.first <= step < self.recent[0])

    def is_orderly(self) -> bool:
        """Return whether the sequence is too long to have risen by chance among shuffled steps."""
        if self.length >= _ORDERLY_LENGTH:
            return True
        gaps = (later - earlier for earlier, later in itertools.pairwise(self.recent))
        return self.length >= _ORDERLY_LENGTH_IF_DENSE and self.stride < _DENSE_GAP_RATIO * min(gaps)

    def extend(self, steps: list[float]) -> None:
        self.length += len(steps)
        self.recent = (self.recent + steps)[-RECENT:]


class StepCounter:
    """Follows one of the script's step variables, and gives the calls that use it their visit.

                     a new epoch               a rollback
        step         0 1 3 4   0 1 2 3 4 5     0 ... 7 8 9   8 9   10 11
        visit        0 0 0 0   1 1 1 1 1 1     0 ... 0 0 0   1 1    0  0
        lasting      0 0 0 0   0 0 1 1 1 1     0 ... 0 0 0   0 0    0  0

    Either kind of step back raises `visit`. If the step was near the lowest one, and the steps then rise
    halfway to the highest or `RECENT` times, `lasting_visit` catches up and the new visit lasts. Otherwise
    the visit falls back once the highest step is passed. Steps far beyond all earlier ones have visit 0 in
    any case.
    """

    def __init__(self, step: float) -> None:
        self.calls = 0
        self.visit = 0
        """The visit of the calls at the present step."""
        self.lasting_visit = 0
        """The visit of the last new epoch that has run for too long to be a rollback."""
        self.is_split = False
        """Whether it was split from another counter. Split counters merge only at an equal `visit_state`."""
        self.sequence = AscendingSteps.at(step)
        """Its steps since it last went back."""
        self._lowest = step
        self._highest = -math.inf  # This is the highest step before the present sequence.
        self._epoch_certain_at: float | None = None  # Before this step, a new epoch may be one stray value.
        self._epoch_ends_at = -math.inf  # Beyond this step, even a new epoch gives visit 0.
        self._is_shuffled = False  # It has gone back to a new step, and has not risen for long since.

    @property
    def step(self) -> float:
        return self.sequence.last

    @property
    def visit_state(self) -> tuple[int, int]:
        """Two counters with equal states give the same visits, now and after the next step back."""
        return max(self.visit, self.lasting_visit), self.visit

    def move(self, step: float) -> None:
        """Count one call at `step`, and update `visit` and `lasting_visit`."""
        self.calls += 1
        if step < self.step:
            self._go_back(step)
        elif step > self.step:
            self._go_forward(step)

    def _go_forward(self, step: float) -> None:
        self.sequence.extend([step])
        if step > self._highest:
            self._epoch_certain_at = None
            self.visit = self.lasting_visit if step <= self._epoch_ends_at else 0
        elif self._epoch_certain_at is not None and (
            step >= self._epoch_certain_at or self.sequence.length >= RECENT
        ):
            self._epoch_certain_at = None
            self.lasting_visit = self.visit
            # An epoch may be longer than the earlier ones, but by no more than this.
            extra_length = max(self._highest - self._lowest, RECENT * self.sequence.stride)
            self._epoch_ends_at = self._highest + extra_length

    def _go_back(self, step: float) -> None:
        sequence = self.sequence
        self._highest = max(self._highest, sequence.last)
        if sequence.length >= RECENT:
            self._is_shuffled = False
        is_repeat = sequence.holds(step) or (self._lowest <= step < sequence.first and not self._is_shuffled)
        leeway = _EPOCH_START_STRIDES * sequence.stride
        share = _EPOCH_START_SHARE * (self._highest - self._lowest)
        is_at_start = self._lowest - leeway <= step <= self._lowest + min(leeway, share)
        is_plausible = is_repeat or sequence.is_orderly() or self.lasting_visit > 0
        is_new_epoch = is_at_start and is_plausible and not self._is_shuffled
        if not (is_new_epoch or is_repeat):  # The script logs out of order, so this step is a first visit.
            self._is_shuffled = True
            self.visit = self.lasting_visit
        elif sequence.length > 1:
            self.visit = max(self.visit, self.lasting_visit) + 1
        else:  # The last sequence was one stray value, which uses up no visit.
            self.visit = max(self.visit, self.lasting_visit + 1)
        self._epoch_certain_at = (step + self._highest) / 2 if is_new_epoch else None
        self._lowest = min(self._lowest, step)
        self.sequence = AscendingSteps.at(step)

    # A shortcut for many calls that change nothing but the step

    def plain_steps(self, steps: Floats) -> Floats | None:
        """Return the new steps among those of some calls, or None if any call might change the visit."""
        if self.visit > self.lasting_visit or (self.visit and steps[-1] > self._highest):
            return None
        moves = steps - np.concatenate([[self.step], steps[:-1]])
        return steps[moves > 0] if moves.min() >= 0 else None

    def extend(self, plain_steps: Floats, calls: int) -> None:
        """Do what `move` would for each of `calls` calls, given the result of `plain_steps`."""
        self.calls += calls
        self.sequence.length += max(len(plain_steps) - RECENT, 0)
        self.sequence.extend(plain_steps[-RECENT:].tolist())

    # What `StepCounters` needs to decide which keys share a counter

    def is_near(self, step: float) -> bool:
        """Return whether the counter could come to `step` next."""
        span = max(self._highest, self.step) - self._lowest
        return 0 <= step - self.step <= max(span / 2, 1)

    def has_left_behind(self, step: float) -> bool:
        """Return whether this counter has gone back, while a key that is now at `step` has kept rising."""
        return self.visit > 0 and step > max(self._highest, self.step) and not self.is_near(step)

    def is_apart(self, other: StepCounter) -> bool:
        """Return whether the two counters must not be merged."""
        return self.is_split and other.is_split and self.visit_state != other.visit_state

    def has_met(self, previous: StepCounter) -> bool:
        """Return whether this counter and that of the previous call are one variable of the script.

        Counters in different epochs have equal steps only by chance, unless one of them is too new to have
        seen the epochs.
        """
        if self.step != previous.step or self.is_apart(previous):
            return False
        if self.step <= MAX_FIRST_STEP:
            return self.calls <= _MAX_CALLS_WHILE_NEW and previous.visit > 0
        return (
            self.visit_state == previous.visit_state
            or min(self.calls, previous.calls) <= _MAX_CALLS_WHILE_NEW
        )

    def copy(self) -> StepCounter:
        other = copy.copy(self)
        other.sequence = copy.copy(self.sequence)
        return other

    def branch(self, step: float, visit: int) -> StepCounter:
        """Make a copy for keys that are out of step. `visit` is the one with which they last went back."""
        other = self.copy()
        other.calls = max(self.calls, _MAX_CALLS_WHILE_NEW)  # With the present call, it will not be new.
        other.is_split = False
        if visit < self.visit:
            other.visit = visit
            other.lasting_visit = visit
            other._epoch_certain_at = None
        if step < self.step:
            other.sequence = AscendingSteps.at(step)
        return other


class KeyVisits:
    """Follows one key through one round, so that no two of its points get the same step and visit.

    the call's visit    0 0 0   1 1 1 1      0 0 0 0 0
    the key's step      0 3 4   1 2 3 4      7 8 8 9 10    with `end_points` between the two at 8
    the value's visit   0 0 0   1 1 1 1      0 0 1 0 0
    """

    def __init__(self, sequence: AscendingSteps, visit: int) -> None:
        self.sequence = sequence
        """The latest steps, which all have the visit `visit`. While `is_plain`, the caller may extend it."""
        self.visit = visit
        self.lap = visit
        """How often the key has gone back, or the visit of its calls if that is higher."""
        self._earlier: list[tuple[int, AscendingSteps]] = []  # Each sequence is kept with its visit.
        self._highest_earlier_step = -math.inf
        self._highest_earlier_visit = -1

    def is_plain(self, call_visit: int) -> bool:
        """Return whether any higher step would simply extend `sequence`, in a call with that visit."""
        is_clear_of_earlier = (
            self.visit > self._highest_earlier_visit or self.sequence.last >= self._highest_earlier_step
        )
        return is_clear_of_earlier and self.visit == call_visit

    def move(self, step: float, call_visit: int, *, is_rollback: bool) -> None:
        """Go on to a new point at `step`, and update `visit` and `lap`.

        A rollback keeps its visit even at a step that this rank skipped before, since other ranks may not
        have skipped it.
        """
        goes_forward = step > self.sequence.last
        if goes_forward and step > self._highest_earlier_step:
            visit = call_visit
        elif goes_forward and is_rollback:
            visit = self._unused_visit(step, max(call_visit, self.visit))
        elif not goes_forward and self.sequence.holds(step):
            visit = self._unused_visit(step, max(call_visit, self.visit + 1))
        else:
            visit = self._unused_visit(step, call_visit)
        if step < self.sequence.last:
            self.lap += 1
        self.lap = max(self.lap, call_visit)
        if goes_forward and visit == self.visit:
            self.sequence.extend([step])
        else:
            self._end_sequence(call_visit)
            self.sequence = AscendingSteps.at(step)
            self.visit = visit

    def _unused_visit(self, step: float, lowest: int) -> int:
        """Return the first visit from `lowest` on that is above all those that `step` has had before."""
        if lowest > self._highest_earlier_visit:
            return lowest
        used = (visit for visit, sequence in self._earlier if visit >= lowest and sequence.holds(step))
        return max(used, default=lowest - 1) + 1

    def _end_sequence(self, call_visit: int) -> None:
        self._highest_earlier_step = max(self._highest_earlier_step, self.sequence.last)
        self._highest_earlier_visit = max(self._highest_earlier_visit, self.visit)
        self._earlier.append((self.visit, self.sequence))
        if call_visit > self._highest_earlier_visit:  # The steps that past epochs skipped cannot matter.
            self._merge_oldest(len(self._earlier))
        elif len(self._earlier) > _MAX_EARLIER_SEQUENCES:
            self._merge_oldest(2)

    def _merge_oldest(self, count: int) -> None:
        """Replace the oldest sequences by one that holds every step between their lowest and highest."""
        oldest = self._earlier[:count]
        first = min(sequence.first for _, sequence in oldest)
        last = max(sequence.last for _, sequence in oldest)
        visit = max(visit for visit, _ in oldest)
        self._earlier[:count] = [(visit, AscendingSteps(first, math.inf, [last]))]
