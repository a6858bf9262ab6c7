"""What `all_reduce` returns: each key reduced over everything since the last call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from ranktrack._model.tables import REDUCTIONS, VALUES, WEIGHT, Reductions
from ranktrack._worker.buffer import Chunk

Total = tuple[str, str, float, float]
"""Key, reduction, combined value and weight."""


class Totals:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], tuple[float, float]] = {}

    def add(self, chunk: Chunk) -> None:
        rows, reduce = chunk.rows, chunk.layout.reduce
        if not rows[:, WEIGHT].all():
            rows = rows[rows[:, WEIGHT] > 0]
        if len(rows):
            with np.errstate(all="ignore"):
                values = rows[:, VALUES:] * rows[:, [WEIGHT]] if reduce == "mean" else rows[:, VALUES:]
                combined, weight = REDUCTIONS[reduce][0].reduce(values).tolist(), float(rows[:, WEIGHT].sum())
            self.merge((k, reduce, v, weight) for k, v in zip(chunk.layout.keys, combined, strict=True))

    def merge(self, totals: Iterable[Total]) -> None:
        for key, reduce, value, weight in totals:
            if old := self._totals.get((key, reduce)):
                value, weight = _combine(reduce, old[0], value), old[1] + weight
            self._totals[key, reduce] = value, weight

    def take(self) -> list[Total]:
        totals, self._totals = self._totals, {}
        return [(*name, *total) for name, total in totals.items()]

    def results(self, warn: Callable[[str], None]) -> dict[str, float]:
        names = Reductions(warn)
        return {
            names.key(key, reduce): value / weight if reduce == "mean" else value
            for (key, reduce), (value, weight) in self._totals.items()
        }


def _combine(reduce: str, a: float, b: float) -> float:
    if reduce in ("mean", "sum") or math.isnan(a) or math.isnan(b):
        return a + b
    return min(a, b) if reduce == "min" else max(a, b)
