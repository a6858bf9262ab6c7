"""Which of a key's points at a step a value belongs to, once the rank has come back to earlier steps.

Each rank decides alone, and values with equal visits make one point. A value's visit is that of its key's
counter (see `counters.py`), or else the next one that the key has not used at this step on this rank.

    counter's visit    0 0 0   1 1 1 1      0 0 0 0 0
    the key's steps    0 3 4   1 2 3 4      7 8 8 9 10    with `end_points` between the two at 8
    its visits         0 0 0   1 1 1 1      0 0 1 0 0
"""

from __future__ import annotations

import math
from dataclasses import dataclass

RECENT = 16
"""How many of a stretch's last steps are known exactly."""
_MAX_STRETCHES = 256


@dataclass(slots=True)
class AscendingSteps:
    """Ascending steps that were logged one after another."""

    first: float
    length: float
    recent: list[float]

    @classmethod
    def at(cls, step: float) -> AscendingSteps:
        return cls(step, 1, [step])

    @property
    def last(self) -> float:
        return self.recent[-1]

    def holds(self, step: float) -> bool:
        """Before the recent steps, it is taken to hold all."""
        return step in self.recent or (self.length > len(self.recent) and self.first <= step < self.recent[0])

    def extend(self, steps: list[float]) -> None:
        self.length += len(steps)
        self.recent = (self.recent + steps)[-RECENT:]


class KeyVisits:
    """The steps of one key on one rank, in one round."""

    def __init__(self, stretch: AscendingSteps, visit: int) -> None:
        self.stretch = stretch
        """The latest steps, which were all logged as `visit`. While `is_plain`, the caller may extend it."""
        self.visit = visit
        self.lap = visit
        """How often the key has gone back, or its calls have if that is more often."""
        self._earlier: list[tuple[int, AscendingSteps]] = []  # each with its visit
        self._highest_step = -math.inf  # of the earlier stretches, as is the next
        self._highest_visit = -1

    def is_plain(self, least: int) -> bool:
        """Whether all higher steps will simply extend `stretch`, as long as their calls have that visit."""
        is_clear = self.visit > self._highest_visit or self.stretch.last >= self._highest_step
        return is_clear and self.visit == least

    def move(self, step: float, least: int, *, is_rollback: bool) -> None:
        """Goes on to a new point, in a call whose visit is `least`.

        A rollback keeps its visit where an earlier one had no value, since other ranks may have had one.
        """
        goes_on = step > self.stretch.last
        if not goes_on:
            visit = self._unused_visit(
                step, max(least, self.visit + 1) if self.stretch.holds(step) else least
            )
        elif step > self._highest_step:
            visit = least
        else:
            visit = self._unused_visit(step, max(least, self.visit) if is_rollback else least)
        if step < self.stretch.last:
            self.lap += 1
        self.lap = max(self.lap, least)
        if goes_on and visit == self.visit:
            self.stretch.extend([step])
        else:
            self._end_stretch(least)
            self.stretch = AscendingSteps.at(step)
            self.visit = visit

    def _unused_visit(self, step: float, least: int) -> int:
        if least > self._highest_visit:
            return least
        used = (visit for visit, stretch in self._earlier if visit >= least and stretch.holds(step))
        return max(used, default=least - 1) + 1

    def _end_stretch(self, least: int) -> None:
        self._highest_step = max(self._highest_step, self.stretch.last)
        self._highest_visit = max(self._highest_visit, self.visit)
        self._earlier.append((self.visit, self.stretch))
        if least > self._highest_visit:  # The gaps of past epochs no longer matter.
            self._merge_oldest(len(self._earlier))
        elif len(self._earlier) > _MAX_STRETCHES:
            self._merge_oldest(2)

    def _merge_oldest(self, count: int) -> None:
        """They become one stretch that holds all steps between them."""
        oldest = self._earlier[:count]
        first = min(stretch.first for _, stretch in oldest)
        last = max(stretch.last for _, stretch in oldest)
        self._earlier[:count] = [(max(visit for visit, _ in oldest), AscendingSteps(first, math.inf, [last]))]
