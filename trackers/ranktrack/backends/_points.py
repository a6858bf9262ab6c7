"""Groups points into the rows in which W&B and TensorBoard store them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ranktrack._model.records import Point

SAME_MOMENT = 0.1
"""Seconds by which a point's time may differ from that of its row."""


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


def rows(points: Iterable[Point], keys: Mapping[str, str]) -> list[Row]:
    """One row per step where possible, under the names in `keys`. Each key's points stay in order."""
    found: list[Row] = []
    row_of_step: dict[int, int] = {}
    row_of_key: dict[str, int] = {}
    for point in points:
        index = row_of_step.get(point.step, -1)
        if index <= row_of_key.get(point.key, -1) or abs(point.time - found[index].time) > SAME_MOMENT:
            index = row_of_step[point.step] = len(found)
            found.append(Row(point.step, point.time, {}))
        found[index].values[keys[point.key]] = point.value
        row_of_key[point.key] = index
    return found
