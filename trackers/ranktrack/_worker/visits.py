"""Which of a key's points at a step a value belongs to, once the rank has come back to earlier steps.

Each rank decides alone, and values with equal visits make one point. Counting a rank's own visits to a
step would not do: a rank that skipped the step in one epoch would be an epoch behind there ever after.

    a restart     steps  0 1 3 4   0 1 2 3 4 5        a detour   steps  0 ... 7 8 9   8 9   10 11
                  visits 0 0 0 0   1 1 1 1 1 1                   visits 0 ... 0 0 0   1 1    0  0

Ranks that disagree on whether the steps have restarted would split all later points. So in doubt it is
a detour, and steps far beyond all earlier ones are first visits in any case.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

RECENT = 16
"""How many of a stretch's last steps are known exactly."""
_MAX_STRETCHES = 256
_RESTART_STRIDES, _RESTART_SHARE = 4.5, 0.25  # a restart lands within both of these of the lowest step
# Shuffled steps hardly ever ascend for this long, or for the shorter length with few gaps.
_ORDERLY_LENGTH, _ORDERLY_LENGTH_IF_DENSE = 6, 4


@dataclass(slots=True)
class Stretch:
    """Ascending steps that were logged one after another, all as the same visit."""

    visit: int
    first: float
    length: float
    recent: list[float]

    @property
    def last(self) -> float:
        return self.recent[-1]

    @property
    def stride(self) -> float:
        """On average."""
        return (self.last - self.first) / max(self.length - 1, 1)

    @property
    def is_orderly(self) -> bool:
        if self.length >= _ORDERLY_LENGTH:
            return True
        gaps = (b - a for a, b in itertools.pairwise(self.recent))
        return self.length >= _ORDERLY_LENGTH_IF_DENSE and self.stride < 1.7 * min(gaps)

    def holds(self, step: float) -> bool:
        """Before the recent steps, it is taken to hold all."""
        return step in self.recent or (self.length > len(self.recent) and self.first <= step < self.recent[0])


class Visits:
    """One key's steps on one rank, in one round. `lap` counts how often they have gone back."""

    def __init__(self, stretch: Stretch) -> None:
        self.lap = 0
        self.continue_from(stretch)
        self._earlier: list[Stretch] = []
        self._lowest, self._highest, self._highest_visit = math.inf, -math.inf, -1  # of the earlier stretches
        self._restarts = 0
        self._restart_ends_at = -math.inf  # beyond this step, even a restart gives first visits
        self._restart_counts_from: float | None = None  # until this step, a restart may be a stray value
        self._is_shuffled = False  # whether it has gone back to a new step, with no long ascent since

    @property
    def plain_until(self) -> float:
        """Up to this step, all higher ones will simply extend `stretch`."""
        stretch = self.stretch
        is_clear = stretch.visit > self._highest_visit or stretch.last >= self._highest
        if not is_clear or self._is_on_detour:
            return -math.inf
        return self._restart_ends_at if stretch.visit else math.inf

    def continue_from(self, stretch: Stretch) -> None:
        """Take over `stretch`, which the caller has extended within `plain_until`."""
        self.stretch, self._is_on_detour = stretch, False
        self.position = self.lap, stretch.visit, stretch.last
        """The lap, visit and step that the rank has got to. It stays put during a detour."""

    def move(self, step: float) -> None:
        """Go on to another step, or to the same one again. `stretch.visit` is then its visit."""
        stretch = self.stretch
        if step <= stretch.last:
            self._begin(step, self._visit_going_back(step))
            self.lap += step < stretch.last
        elif (visit := self._visit_going_on(step)) != stretch.visit:
            self._begin(step, visit)
            self._restart_counts_from = None
        else:
            stretch.length += 1
            stretch.recent = [*stretch.recent[1 - RECENT :], step]
            self._confirm_restart()
        self._is_on_detour = self.stretch.visit > self._restarts
        if not self._is_on_detour:
            self.position = self.lap, self.stretch.visit, step

    def _visit_going_on(self, step: float) -> int:
        if step > self._highest:
            return self._restarts if step <= self._restart_ends_at else 0
        visit = self.stretch.visit
        return visit if visit > self._highest_visit else max(visit, self._unused_visit(step))

    def _visit_going_back(self, step: float) -> int:
        stretch, is_repeat = self.stretch, self.stretch.holds(step)
        visit = max(self._unused_visit(step), stretch.visit + 1 if is_repeat else 0)
        self._is_shuffled &= stretch.length < RECENT
        self._restart_counts_from = None
        lowest, highest = min(self._lowest, stretch.first), max(self._highest, stretch.last)
        leeway = _RESTART_STRIDES * stretch.stride
        is_at_start = lowest - leeway <= step <= lowest + min(leeway, _RESTART_SHARE * (highest - lowest))
        is_plausible = is_repeat or stretch.is_orderly or self._restarts > 0
        if step < stretch.last and is_at_start and is_plausible and not self._is_shuffled:
            self._restart_counts_from = (step + stretch.last) / 2
            return max(visit, stretch.visit + 1, self._restarts + 1)
        self._is_shuffled |= visit == self._restarts
        return visit

    def _confirm_restart(self) -> None:
        stretch, counts_from = self.stretch, self._restart_counts_from
        if counts_from is not None and (stretch.last >= counts_from or stretch.length >= RECENT):
            self._restarts, self._restart_counts_from = stretch.visit, None
            self._restart_ends_at = self._highest + max(self._highest - self._lowest, RECENT * stretch.stride)
            self._earlier = [earlier for earlier in self._earlier if earlier.visit >= self._restarts]

    def _unused_visit(self, step: float) -> int:
        used = (stretch.visit for stretch in self._earlier if stretch.holds(step))
        return max(self._restarts, 1 + max(used, default=-1))

    def _begin(self, step: float, visit: int) -> None:
        ended, self.stretch = self.stretch, Stretch(visit, step, 1, [step])
        self._lowest, self._highest = min(self._lowest, ended.first), max(self._highest, ended.last)
        self._highest_visit = max(self._highest_visit, ended.visit)
        self._earlier.append(ended)
        if len(self._earlier) > _MAX_STRETCHES:  # the two oldest become one that holds all between them
            a, b = self._earlier[:2]
            hull = Stretch(max(a.visit, b.visit), min(a.first, b.first), math.inf, [max(a.last, b.last)])
            self._earlier[:2] = [hull]
