"""How often a rank makes progress, and so what counts as a pause for it."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Iterable

_SAME_MOMENT = 0.001
_FEWEST_GAPS = 3
_PAUSE_FACTOR = 1.7
_SHORTEST_PAUSE, _LONGEST_STEP = 0.3, 1.0  # for when steps are unknown, and for when they may be epochs


class Pace:
    """Takes the moments of a rank's progress, and of its steps."""

    def __init__(self, start: float) -> None:
        self.last = start
        """The moment of the latest progress."""
        self.step: int | None = None
        self.pauses: deque[tuple[float, float]] = deque(maxlen=256)
        """The beginning and end of the latest ones."""
        self._has_begun = False
        self._gaps: deque[float] = deque(maxlen=64)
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
        step = self.step_seconds
        by_step = _SHORTEST_PAUSE if step is None else min(_PAUSE_FACTOR * step, _LONGEST_STEP)
        return max(_PAUSE_FACTOR * (self.usual_gap or 0), by_step)

    def add_progress(self, moments: Iterable[float]) -> None:
        longest = self.longest_without_pause
        for moment in sorted(moments):
            gap = moment - self.last
            if gap > longest:
                self.pauses.append((self.last, moment))
            if gap > _SAME_MOMENT and self._has_begun:
                self._gaps.append(gap)
            self.last, self._has_begun = max(self.last, moment), True

    def add_step(self, step: int, moment: float) -> None:
        if self.step is not None and step > self.step:
            self._step_times.append((moment - self._stepped_at) / (step - self.step))
        if step != self.step:
            self.step, self._stepped_at = step, moment
