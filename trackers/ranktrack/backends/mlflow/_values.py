"""Fits params and summaries that change, and points that repeat, into a store that allows neither."""

from __future__ import annotations

import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from ranktrack._model.records import Point

CHANGED = r" from \d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d+$"


class ParamHistory:
    """A param keeps its first value; a later one goes under `<key> from <UTC time>`."""

    def __init__(self, stored: Mapping[str, str]) -> None:
        self._versions: dict[str, dict[str, str]] = {}
        self.add(stored)

    def add(self, stored: Mapping[str, str]) -> None:
        for name, value in stored.items():
            self._versions.setdefault(re.sub(CHANGED, "", name), {})[name] = value

    def current(self, keys: Iterable[str]) -> dict[str, str]:
        """The latest value of each of these params that has changed."""
        changed = {key: versions for key in keys if len(versions := self._versions.get(key, {})) > 1}
        return {key: versions[max(versions)] for key, versions in changed.items()}

    def entries(self, values: Mapping[str, str], time: float) -> dict[str, str]:
        """What to store so that `values` hold from `time` on. A repeat of old values adds nothing."""
        since = f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%d %H:%M:%S.%f}"
        entries = {}
        for key, value in values.items():
            versions = self._versions.get(key, {})
            name = f"{key} from {since}"
            if key not in versions:
                entries[key] = value
            elif versions[max(version for version in versions if version <= name)] != value:
                while versions.get(name, value) != value:  # two changes in one tick of the clock
                    name += "0"
                entries[name] = value
        return entries


class Timestamps:
    """Gives each point of one key and step a later millisecond than the one before.

    Of two in one millisecond, MLflow would store equal ones once, and show the higher as the latest.
    A point that comes again, as in a repeated write, gets the timestamp that it had.
    """

    def __init__(self) -> None:
        self._latest: dict[tuple[str, int], int] = {}
        self._given: dict[tuple[str, int, float, int], int] = {}
        """By key, step, exact time, and how many points of the batch had all three before."""

    def of(self, points: Sequence[Point]) -> list[int]:
        if not points:
            return []
        oldest = min(point.time for point in points)
        self._latest = {at: stamp for at, stamp in self._latest.items() if stamp >= int(oldest * 1000)}
        self._given = {point: stamp for point, stamp in self._given.items() if point[2] >= oldest}
        repeats: Counter[tuple[str, int, float]] = Counter()
        stamps = []
        for point in points:
            at = point.key, point.step
            name = (*at, point.time, repeats[(*at, point.time)])
            repeats[(*at, point.time)] += 1
            if name not in self._given:
                stamp = int(point.time * 1000)
                if at in self._latest:
                    stamp = max(stamp, self._latest[at] + 1)
                self._given[name] = self._latest[at] = stamp
            stamps.append(self._given[name])
        return stamps


def is_stored_as(value: float, stored: float) -> bool:
    """SQL stores keep infinity as the largest float."""
    if math.isnan(value):
        return math.isnan(stored)
    return stored in (value, max(-sys.float_info.max, min(value, sys.float_info.max)))


class SummaryStamps:
    """The list of runs shows the value with the latest timestamp, and of two in one millisecond the higher.

    So each value of a summary gets a later timestamp than all before it, whatever the clocks say.
    """

    def __init__(self, history: Callable[[str], Iterable[Any]]) -> None:
        self._history = history
        self._stored: dict[str, set[tuple[int, str]]] = {}
        self._latest: dict[str, tuple[int, str]] = {}

    def of(self, key: str, point: Point) -> int:
        """A repeat gets the timestamp that it had, and so is stored once."""
        if key not in self._stored:
            self._stored[key] = {(metric.timestamp, repr(metric.value)) for metric in self._history(key)}
            self._latest[key] = max(self._stored[key], default=(-1, ""))
        stamp = int(point.time * 1000)
        value = repr(point.value)
        latest, latest_value = self._latest[key]
        if (stamp, value) in self._stored[key]:
            return stamp
        self._latest[key] = max(stamp, latest + (value != latest_value)), value
        return self._latest[key][0]
