"""Fits params and summaries that change, and points that repeat, into a store that allows neither."""

from __future__ import annotations

import re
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
            versions, name = self._versions.get(key, {}), f"{key} from {since}"
            if key not in versions:
                entries[key] = value
            elif versions[max(version for version in versions if version <= name)] != value:
                while versions.get(name, value) != value:  # two changes in one tick of the clock
                    name += "0"
                entries[name] = value
        return entries


class Timestamps:
    """MLflow stores equal points of one millisecond once, which is right only for a repeated write.

    A point that is really a second one has another exact time, or comes twice in one batch. It gets
    the next free millisecond.
    """

    def __init__(self) -> None:
        self._taken: dict[tuple[str, int, float | None, int], float] = {}

    def of(self, points: Sequence[Point]) -> list[int]:
        before, taken, stamps = self._taken, {}, []
        for point in points:
            value = point.value if point.value == point.value else None
            slot = (point.key, point.step, value, int(point.time * 1000))
            while slot in taken or before.get(slot, point.time) != point.time:
                slot = (*slot[:3], slot[3] + 1)
            taken[slot] = point.time
            stamps.append(slot[3])
        if stamps:
            recent = int(min(point.time for point in points) * 1000)
            self._taken = {slot: time for slot, time in before.items() if slot[3] >= recent} | taken
        return stamps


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
        stamp, value = int(point.time * 1000), repr(point.value)
        latest, latest_value = self._latest[key]
        if (stamp, value) in self._stored[key]:
            return stamp
        self._latest[key] = max(stamp, latest + (value != latest_value)), value
        return self._latest[key][0]
