"""The `mean_over_steps` setting: a backend gets one point for each key and window of steps."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from ranktrack._delivery.positions import Sizes
from ranktrack._model.records import Point, TrackerError

OPTION = "mean_over_steps"


def variable(backend: str) -> str:
    return re.sub(r"\W", "_", f"RANKTRACK_{backend}_{OPTION}").upper()


def mean_over_steps(backend: str, options: Mapping[str, Any]) -> int:
    """The size of the window; 1 if the user set none."""
    given, source = options.get(OPTION), f"the option {OPTION} of {backend}"
    if given is None:
        given, source = os.environ.get(variable(backend), "").strip() or 1, variable(backend)
    if not (str(given).isdecimal() and int(given) > 0):
        raise TrackerError(f"{source} must be a whole number of steps, 1 or more, not {given!r}")
    return int(given)


class Windows:
    """Each key's open window. A mean has the step and the time of the last point in it."""

    def __init__(self, sizes: Sizes) -> None:
        self._steps, self._changes = 1, deque(sizes)
        self._open: dict[str, tuple[Point, float, int]] = {}

    def means(self, points: Iterable[Point], line: int, *, is_last: bool) -> list[Point | None]:
        """What is sent for one line. The index in the list is that of its address, hence the Nones."""
        found: list[Point | None] = []
        for point in points:
            while self._changes and self._changes[0][0] <= (line, len(found)):
                found += self._close()
                self._steps = self._changes.popleft()[1]
            found.append(self._add(point) if self._steps > 1 else point)
        return found + self._close() if is_last else found

    def _add(self, point: Point) -> Point | None:
        """Returns the mean of the window that the key has left with this point, if it has."""
        last, total, count = self._open.get(point.key, (point, 0.0, 0))
        if point.step // self._steps == last.step // self._steps and point.step >= last.step:
            self._open[point.key] = point, total + point.value, count + 1
            return None
        self._open[point.key] = point, point.value, 1
        return _mean(last, total, count)

    def _close(self) -> list[Point]:
        windows, self._open = self._open, {}
        return [_mean(*window) for window in windows.values()]


def _mean(last: Point, total: float, count: int) -> Point:
    return Point(key=last.key, step=last.step, value=total / count, time=last.time)
