"""Learns a rank's usual pace from the moments at which it makes progress."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Iterable

_SAME_MOMENT = 0.001
"""Signs of progress that are closer together than this count as one."""
_FEWEST_GAPS = 3
"""The usual pace is unknown until the rank has shown this many gaps."""
_PAUSE_FACTOR = 1.6
"""A gap is a pause if it is this many times the longest gap of an ordinary step."""
_SHORTEST_PAUSE = 0.1
"""A shorter gap is never a pause, since the scheduler alone can cause it."""


class ProgressHistory:
    """Learns how often a rank makes progress and takes a step, and so what counts as a pause for it.

    A *gap* is the time from one progress to the next.
    """

    def __init__(self, start: float) -> None:
        self.last = start
        """This is the moment of the latest progress."""
        self.usual_gap: float | None = None
        """This is the upper quartile, since a step often shows several signs of progress close together."""
        self.step: int | None = None
        self.pauses: deque[tuple[float, float]] = deque(maxlen=256)
        """These are the beginnings and ends of the latest pauses."""
        self._has_begun = False
        self._gaps: deque[float] = deque(maxlen=128)
        self._step_times: deque[float] = deque(maxlen=32)
        self._stepped_at = start

    @property
    def step_seconds(self) -> float | None:
        return statistics.median_low(self._step_times) if self._step_times else None

    @property
    def longest_without_pause(self) -> float:
        """Returns the length from which a gap is a pause: well over the longest gap that most steps have."""
        gaps = sorted(self._gaps, reverse=True)
        if not gaps:
            return _SHORTEST_PAUSE
        step_seconds = self.step_seconds
        steps = sum(gaps) / step_seconds if step_seconds else 0
        index = len(gaps) / 4
        if steps >= _FEWEST_GAPS:  # There are fewer if what is logged as a step is an epoch.
            # Each step has one longest gap, so the typical one of those is halfway down that many.
            index = min(index, steps / 2)
        return max(_PAUSE_FACTOR * gaps[int(index)], _SHORTEST_PAUSE)

    def add_progress(self, moments: Iterable[float]) -> None:
        longest = self.longest_without_pause
        for moment in sorted(moments):
            gap = moment - self.last
            if gap > longest:
                self.pauses.append((self.last, moment))
            if gap > _SAME_MOMENT and self._has_begun:
                self._gaps.append(gap)
            self.last = max(self.last, moment)
            self._has_begun = True
        if len(self._gaps) >= _FEWEST_GAPS:
            self.usual_gap = sorted(self._gaps)[len(self._gaps) * 3 // 4]

    def restart_clock(self, moment: float) -> None:
        """Counts the idle time anew, after a sign of life that says nothing about the training's pace."""
        self.last = max(self.last, moment)

    def add_step(self, step: int, moment: float) -> None:
        if self.step is not None and step > self.step:
            self._step_times.append((moment - self._stepped_at) / (step - self.step))
        if step != self.step:
            self.step = step
            self._stepped_at = moment
