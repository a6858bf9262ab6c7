"""Which of a key's points at a step a value belongs to, once the rank has come back to earlier steps.

Each rank decides alone, and values with equal visits make one point. Counting a rank's own visits to a
step would not do: a rank that skipped the step in one epoch would be an epoch behind there ever after.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

RECENT = 16
"""How many of a stretch's last steps are known exactly."""
_MAX_STRETCHES = 256


@dataclass(slots=True)
class Stretch:
    """Ascending steps that were logged one after another, all as the same visit."""

    visit: int
    first: float
    length: float
    recent: list[float]

    def holds(self, step: float) -> bool:
        """Before the recent steps, it is taken to hold all."""
        return step in self.recent or (self.length > len(self.recent) and self.first <= step < self.recent[0])


class Visits:
    """One key's steps on one rank, in one round."""

    def __init__(self, stretch: Stretch) -> None:
        self.lap = 0
        self.stretch = stretch
        self._earlier: list[Stretch] = []
        self._highest_step, self._highest_visit = -math.inf, -1  # of the earlier stretches
        self._usual_visit = stretch.visit
        """What a step gets that was never logged: the number of times that the steps have restarted."""
        self._restarted_by: float | None = None
        """After a jump to the beginning, the step from which it counts as a restart and not a stray value."""
        self._is_shuffled = False

    @property
    def is_plain(self) -> bool:
        """Whether all higher steps will simply extend `stretch`."""
        stretch = self.stretch
        is_clear = stretch.visit > self._highest_visit or stretch.recent[-1] >= self._highest_step
        return is_clear and stretch.visit == self._usual_visit

    def continue_from(self, stretch: Stretch) -> None:
        """Take over `stretch`, which the caller has extended while `is_plain`."""
        self.stretch = stretch

    def move(self, step: float) -> None:
        """Go on to another step, or to the same one again. `stretch.visit` is then its visit."""
        stretch = self.stretch
        last = stretch.recent[-1]
        if step <= last:
            self._begin(step, self._visit_going_back(step))
            self.lap += step < last
            return
        visit = self._usual_visit if step > self._highest_step else stretch.visit
        if visit <= self._highest_visit:
            visit = max(visit, self._unused_visit(step))
        if visit != stretch.visit:
            self._begin(step, visit)
            self._restarted_by = None
            return
        stretch.length += 1
        stretch.recent = [*stretch.recent[1 - RECENT :], step]
        if self._restarted_by is not None and (step >= self._restarted_by or stretch.length >= RECENT):
            self._usual_visit, self._restarted_by = visit, None

    def _visit_going_back(self, step: float) -> int:
        stretch = self.stretch
        first, last, is_repeat = stretch.first, stretch.recent[-1], stretch.holds(step)
        visit = max(self._unused_visit(step), stretch.visit + 1 if is_repeat else 0)
        self._is_shuffled &= stretch.length < RECENT
        self._restarted_by = None
        is_to_beginning = step < last and step <= first + (last - first) / 4
        if is_to_beginning and (is_repeat or stretch.length >= 3) and not self._is_shuffled:
            self._restarted_by = (step + last) / 2
            return max(visit, stretch.visit + 1)
        self._is_shuffled |= visit == self._usual_visit
        return visit

    def _unused_visit(self, step: float) -> int:
        used = (stretch.visit for stretch in self._earlier if stretch.holds(step))
        return max(self._usual_visit, 1 + max(used, default=-1))

    def _begin(self, step: float, visit: int) -> None:
        ended, self.stretch = self.stretch, Stretch(visit, step, 1, [step])
        self._highest_step = max(self._highest_step, ended.recent[-1])
        self._highest_visit = max(self._highest_visit, ended.visit)
        self._earlier.append(ended)
        if len(self._earlier) > _MAX_STRETCHES:  # the two oldest become one that holds all between them
            a, b = self._earlier[:2]
            last = max(a.recent[-1], b.recent[-1])
            self._earlier[:2] = [Stretch(max(a.visit, b.visit), min(a.first, b.first), math.inf, [last])]
