"""Keeping to a vendor's limit of points per minute."""

from __future__ import annotations

import math
from collections import deque

from ranktrack._delivery import averaging

_MINUTE = 60.0
_SHORTEST_SAMPLE = 10.0


class Pace:
    """Counts the points that were sent in the last minute."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._sent: deque[tuple[float, int]] = deque()

    def add(self, count: int, now: float) -> None:
        self._sent.append((now, count))
        while self._sent[0][0] <= now - _MINUTE:
            self._sent.popleft()

    def delay(self, count: int, now: float) -> float:
        """Seconds until `count` more points are within the limit."""
        for sent_at, some in reversed(self._sent):
            count += some
            if count > self.limit:
                return max(0.0, sent_at + _MINUTE - now)
        return 0.0


class LoggingRate:
    """Measures how fast a run logs, by the times of its points."""

    def __init__(self, limit: int) -> None:
        self._limit, self._since, self._count = limit, -math.inf, 0

    def excess(self, count: int, first_time: float, last_time: float) -> float | None:
        """Takes in more points. Returns how many times too fast they come, once that is clear."""
        if first_time - self._since > _MINUTE:
            self._since, self._count = last_time, 0
            if count <= self._limit:
                return None  # the time in which these were made is unknown
            self._since = first_time
        self._count += count
        seconds = last_time - self._since
        factor = self._count / max(seconds, 1.0) * _MINUTE / self._limit
        is_clear = seconds >= _SHORTEST_SAMPLE or self._count > self._limit
        return factor if is_clear and factor > 1 else None

    def advice(self, factor: float, backend: str, window: int) -> str:
        steps = math.ceil(window * factor * 1.2)
        return (
            f"the run logs about {factor * self._limit:,.0f} points a minute, and it takes {self._limit:,}: "
            f"each hour of training will take {factor:,.1f} hours to deliver, and `ranktrack sync` sends "
            f"the rest at the end. To send fewer points, set {averaging.variable(backend)}={steps} or the "
            f"option {averaging.OPTION}. The run folder keeps all"
        )
