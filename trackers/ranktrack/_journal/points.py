"""The journal's "points" entry: a table of steps by keys. A later one replaces the same points."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence

import numpy as np

from ranktrack._journal.lines import Entry
from ranktrack._model.records import Point
from ranktrack._model.tables import Rows

VALUES_PER_LINE = 10_000

Place = tuple[int, int, int, int]
"""Epoch, lap, step and visit: with the key it names a point within an attempt, and it sorts in order."""


def entries(
    keys: Sequence[str], where: tuple[int, int, int], steps: Rows, times: Rows, values: Rows, *, whole: bool
) -> Iterator[Entry]:
    """`where` is epoch, lap and visit; `values` has a row for each step and a column for each key."""
    rows = max(1, VALUES_PER_LINE // len(keys))
    for start in range(0, len(steps), rows):
        part = slice(start, start + rows)
        yield {
            "kind": "points",
            "whole": whole,
            "pass": where,
            "keys": keys,
            "steps": steps[part].astype(np.int64).tolist(),
            "us": np.rint(times[part] * 1e6).astype(np.int64).tolist(),
            # Bytes, because writing floats as text would be most of what logging costs.
            "values": base64.b64encode(values[part].T.astype("<f8").tobytes()).decode(),
        }


def columns(entry: Entry) -> list[list[float]]:
    """For each key, its value at each step."""
    values = np.frombuffer(base64.b64decode(entry["values"]), "<f8")
    found: list[list[float]] = values.reshape(len(entry["keys"]), -1).tolist()
    return found


def places(entry: Entry) -> list[Place]:
    epoch, lap, visit = entry["pass"]
    return [(epoch, lap, step, visit) for step in entry["steps"]]


def records(entry: Entry) -> list[Point]:
    """Step by step, and within a step key by key."""
    keys = entry["keys"]
    return [
        Point(key=key, step=step, value=value, time=microseconds / 1e6)
        for step, microseconds, *row in zip(entry["steps"], entry["us"], *columns(entry), strict=True)
        for key, value in zip(keys, row, strict=True)
    ]
