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
"""Matches the time that is added to the identity of a param that has changed."""


class ParamHistory:
    """Keeps all versions of the params. The first has the key, and a later one `<key> from <UTC time>`."""

    def __init__(self, stored: Mapping[str, str]) -> None:
        self._versions: dict[str, dict[str, str]] = {}
        """For each key, the values under each stored name. The names sort by time."""
        self.add(stored)

    def add(self, stored: Mapping[str, str]) -> None:
        """Notes params that MLflow has stored."""
        for name, value in stored.items():
            self._versions.setdefault(re.sub(CHANGED, "", name), {})[name] = value

    def current(self, keys: Iterable[str]) -> dict[str, str]:
        """Returns the latest value of each of these params that has changed."""
        latest = {}
        for key in keys:
            versions = self._versions.get(key, {})
            if len(versions) > 1:
                latest[key] = versions[max(versions)]
        return latest

    def entries(self, values: Mapping[str, str], time: float) -> dict[str, str]:
        """Returns what to store so that `values` hold from `time` on. A repeat of old values adds nothing."""
        since = f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%d %H:%M:%S.%f}"
        entries = {}
        for key, value in values.items():
            versions = self._versions.get(key, {})
            if key not in versions:
                entries[key] = value
                continue
            name = f"{key} from {since}"
            in_force = max(version for version in versions if version <= name)
            if versions[in_force] != value:
                while versions.get(name, value) != value:  # Two changes may have the same time.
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
        """The latest timestamp of each key and step."""
        self._given: dict[tuple[str, int, float, int], int] = {}
        """Each point's timestamp, by its key, step, exact time, and how many of its batch had all three
        before.
        """

    def of(self, points: Sequence[Point]) -> list[int]:
        """Returns the points' timestamps in milliseconds, and forgets those of points older than this
        batch.
        """
        if not points:
            return []
        oldest = min(point.time for point in points)
        self._latest = {
            key_and_step: stamp for key_and_step, stamp in self._latest.items() if stamp >= int(oldest * 1000)
        }
        self._given = {point: stamp for point, stamp in self._given.items() if point[2] >= oldest}
        repeats: Counter[tuple[str, int, float]] = Counter()
        stamps = []
        for point in points:
            key_and_step = point.key, point.step
            identity = (*key_and_step, point.time, repeats[(*key_and_step, point.time)])
            repeats[(*key_and_step, point.time)] += 1
            if identity not in self._given:
                stamp = int(point.time * 1000)
                if key_and_step in self._latest:
                    stamp = max(stamp, self._latest[key_and_step] + 1)
                self._given[identity] = self._latest[key_and_step] = stamp
            stamps.append(self._given[identity])
        return stamps


def is_stored_as(value: float, stored: float) -> bool:
    """Returns whether `stored` is what MLflow makes of `value`.

    SQL stores keep infinity as the largest float.
    """
    if math.isnan(value):
        return math.isnan(stored)
    return stored in (value, max(-sys.float_info.max, min(value, sys.float_info.max)))


class SummaryStamps:
    """Gives each value of a summary a later timestamp than all before it, whatever the clocks say.

    The list of runs shows the value with the latest timestamp, and of two in one millisecond the higher.
    """

    def __init__(self, history: Callable[[str], Iterable[Any]]) -> None:
        self._history = history
        self._stored: dict[str, set[tuple[int, str]]] = {}
        self._latest: dict[str, tuple[int, str]] = {}

    def of(self, key: str, point: Point) -> int:
        """Returns the timestamp for a summary's point.

        A repeat gets the one that it had, and is stored once.
        """
        if key not in self._stored:
            self._stored[key] = {(metric.timestamp, repr(metric.value)) for metric in self._history(key)}
            self._latest[key] = max(self._stored[key], default=(-1, ""))
        stamp = int(point.time * 1000)
        value = repr(point.value)
        latest, latest_value = self._latest[key]
        if (stamp, value) in self._stored[key]:
            return stamp
        earliest = latest if value == latest_value else latest + 1
        stamp = max(stamp, earliest)
        self._latest[key] = stamp, value
        return stamp
