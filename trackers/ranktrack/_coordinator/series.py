"""The points of one group of keys in one epoch and visit, as rows of running totals sorted by step."""

from __future__ import annotations

import copy
import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from ranktrack._model.tables import REDUCTIONS, STEP, TIME, VALUES, WEIGHT, Rows, with_columns

# A point's row starts like a logged one; TIME is its earliest value's.
LAP, TOUCHED, UNWRITTEN, TOTALS = range(VALUES, VALUES + 4)
"""TOUCHED is when its last value came; UNWRITTEN when the first one that is not journaled came, or inf."""

_CHUNK_ROWS = 1024


class Series:
    def __init__(self, reduce: str, width: int) -> None:
        self.reduce = reduce
        self.open: Rows = np.empty((0, TOTALS + width))
        """Points that are not whole yet."""
        self.settled: deque[Rows] = deque()
        """Whole points, oldest first, kept in case a late value corrects one."""
        self.reached: dict[int, float] = {}
        """Each rank's highest step."""
        self.forgotten = self._highest_settled = -math.inf

    def part(self, columns: list[int]) -> Series:
        part = copy.copy(self)
        part.open = with_columns(self.open, columns, TOTALS).copy()
        part.settled = deque(with_columns(chunk, columns, TOTALS) for chunk in self.settled)
        part.reached = dict(self.reached)
        return part

    def add(self, rows: Rows, lap: int, now: float) -> None:
        """Fold in logged rows from any ranks, all of positive weight."""
        steps, index = _distinct(rows[:, STEP])
        if steps[0] <= self._highest_settled:
            self._reopen(steps)
        combine, start = REDUCTIONS[self.reduce]
        merged, places = _distinct(np.concatenate([steps, self.open[:, STEP]]))
        at = places[: len(steps)]
        points = np.empty((len(merged), self.open.shape[1]))
        points[:] = [0, np.inf, 0, lap, now, np.inf, *[start] * (points.shape[1] - TOTALS)]
        points[:, STEP] = merged
        points[places[len(steps) :]] = self.open

        first, weights = np.full(len(steps), np.inf), rows[:, WEIGHT]
        np.minimum.at(first, index, rows[:, TIME])
        totals = np.full((rows.shape[1] - VALUES, len(steps)), start)
        # Key by key: with a thousand ranks, temporaries of the whole table cost more in page faults.
        for total, values in zip(totals, rows.T[VALUES:], strict=True):
            combine.at(total, index, values * weights if self.reduce == "mean" else values)

        changed = points[at]
        changed[:, TIME] = np.minimum(changed[:, TIME], first)
        changed[:, WEIGHT] += np.bincount(index, weights)
        changed[:, TOUCHED] = now
        changed[:, UNWRITTEN] = np.minimum(changed[:, UNWRITTEN], now)
        changed[:, TOTALS:] = combine(changed[:, TOTALS:], totals.T)
        points[at] = changed
        self.open = points

    def take_unwritten(self, since: float) -> Rows:
        due = self.open[:, UNWRITTEN] <= since
        self.open[due, UNWRITTEN] = np.inf
        return self.open[due]

    def settle(self, passed: float, held: set[float], idle_since: float) -> Rows:
        """Take out the points that all ranks have passed and none is still at, and the idle ones."""
        steps = self.open[:, STEP]
        whole = steps <= passed
        for step in held:
            if step <= passed:
                whole &= steps != step
        whole |= self.open[:, TOUCHED] <= idle_since
        if not whole.any():
            return self.open[:0]
        rows, self.open = self.open[whole], self.open[~whole]
        self._highest_settled = max(self._highest_settled, rows[-1, STEP])
        if self.settled and len(self.settled[-1]) < _CHUNK_ROWS:
            self.settled[-1] = np.concatenate([self.settled[-1], rows])
        else:
            self.settled.append(rows)
        return rows

    def forget_oldest(self) -> int:
        """Returns how many cells that frees."""
        chunk = self.settled.popleft()
        self.forgotten = max(self.forgotten, chunk[:, STEP].max())
        return chunk.size

    def values(self, rows: Rows) -> Rows:
        return rows[:, TOTALS:] / rows[:, [WEIGHT]] if self.reduce == "mean" else rows[:, TOTALS:]

    def _reopen(self, steps: Rows) -> None:
        found, kept = [self.open], deque[Rows]()
        for chunk in self.settled:
            hit = steps[steps.searchsorted(chunk[:, STEP]).clip(max=len(steps) - 1)] == chunk[:, STEP]
            if hit.any():
                found.append(chunk[hit])
                chunk = chunk[~hit]
            if len(chunk):
                kept.append(chunk)
        self.settled, self.open = kept, np.concatenate(found)  # `add` sorts them


def _distinct(steps: Rows) -> tuple[Rows, NDArray[np.intp]]:
    """The distinct steps in order, and each row's place among them; without sorting if they are dense."""
    low = steps.min()
    if steps.max() - low > 4 * len(steps):
        ordered = np.sort(steps)  # np.unique would first spend 0.1 s importing numpy.ma
        distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        return distinct, distinct.searchsorted(steps)
    offsets = (steps - low).astype(np.intp)
    present = np.bincount(offsets) > 0
    return low + np.flatnonzero(present), (present.cumsum() - 1)[offsets]
