"""How often a rank makes progress, and so what counts as a pause for it."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Iterable

_SAME_MOMENT = 0.001
_FEWEST_GAPS = 3
_PAUSE_FACTOR, _SHORTEST_PAUSE = 1.6, 0.1


class Pace:
    """Takes the moments of a rank's progress, and of its steps."""

    def __init__(self, start: float) -> None:
        self.last = start
        """The moment of the latest progress."""
        self.step: int | None = None
        self.pauses: deque[tuple[float, float]] = deque(maxlen=256)
        """The beginning and end of the latest ones."""
        self._has_begun = False
        self._gaps: deque[float] = deque(maxlen=128)
        self._step_times: deque[float] = deque(maxlen=32)
        self._stepped_at = start

    @property
    def usual_gap(self) -> float | None:
        """The upper quartile, since a step often shows several signs of progress close together."""
        return sorted(self._gaps)[len(self._gaps) * 3 // 4] if len(self._gaps) >= _FEWEST_GAPS else None

    @property
    def step_seconds(self) -> float | None:
        return statistics.median_low(self._step_times) if self._step_times else None

    @property
    def longest_without_pause(self) -> float:
        """Well over the longest gap that most steps have."""
        gaps, step = sorted(self._gaps, reverse=True), self.step_seconds
        steps = sum(gaps) / step if step else 0  # few, if what is logged as a step is an epoch
        place = int(min(steps / 2, len(gaps) / 4) if steps >= _FEWEST_GAPS else len(gaps) / 4)
        return max(_PAUSE_FACTOR * gaps[place], _SHORTEST_PAUSE) if gaps else _SHORTEST_PAUSE

    def add_progress(self, moments: Iterable[float]) -> None:
        longest = self.longest_without_pause
        for moment in sorted(moments):
            gap = moment - self.last
            if gap > longest:
                self.pauses.append((self.last, moment))
            if gap > _SAME_MOMENT and self._has_begun:
                self._gaps.append(gap)
            self.last, self._has_begun = max(self.last, moment), True

    def note_starting(self, moment: float) -> None:
        """A sign of life before the training, which says nothing about its pace."""
        self.last = max(self.last, moment)

    def add_step(self, step: int, moment: float) -> None:
        if self.step is not None and step > self.step:
            self._step_times.append((moment - self._stepped_at) / (step - self.step))
        if step != self.step:
            self.step, self._stepped_at = step, moment
