"""A key's points as a few lines to draw, however many points there are."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranktrack._journal import series
from ranktrack._journal.points import ATTEMPT, STEP, Ints
from ranktrack._journal.replay import Replay
from ranktrack._journal.segments import PAGE_POINTS
from ranktrack._model.arrays import Floats, Indexes, Mask

COLUMNS = 1000
_LARGEST = 1e300  # the span of an axis must not overflow


class Line(NamedTuple):
    """Finite points of one attempt, whose steps do not go back."""

    xs: Floats
    values: Floats
    is_abandoned: bool


class _Points(NamedTuple):
    attempts: Ints
    steps: Ints
    values: Floats
    is_abandoned: Mask

    def take(self, chosen: Indexes | Mask) -> _Points:
        return _Points(
            self.attempts[chosen], self.steps[chosen], self.values[chosen], self.is_abandoned[chosen]
        )

    @property
    def ends(self) -> Mask:
        """For each point but the last, whether the next one belongs to another attempt, or fate."""
        return (self.attempts[1:] != self.attempts[:-1]) | (self.is_abandoned[1:] != self.is_abandoned[:-1])


def lines(replay: Replay, key: str, x: str | None = None) -> list[Line]:
    """Against the step, or against the key `x`. Points from before its first value are then left out."""
    points = _thinned(_points(replay, key))
    xs = _values_at(points, _points(replay, x)) if x else points.steps.astype(float)
    points, xs = points.take(~np.isnan(xs)), xs[~np.isnan(xs)]
    starts = np.flatnonzero(points.ends | (np.diff(points.steps) < 0)) + 1
    parts = np.split(np.arange(len(xs)), starts) if len(xs) else []
    return [Line(xs[part], points.values[part], bool(points.is_abandoned[part[0]])) for part in parts]


def _points(replay: Replay, key: str) -> _Points:
    """The finite ones; of a long series, each page's lowest and highest."""
    pages = replay.pages([key])
    if pages["count"].sum() <= PAGE_POINTS * COLUMNS // 2:
        parts = [(p.column(ATTEMPT), p.column(STEP), p.values) for p in replay.batches([key], series.BATCH)]
        attempts, steps, values = map(np.concatenate, zip(*parts, strict=True))
    else:  # pages are then about as narrow as columns, so their extremes draw the same picture
        pairs = np.column_stack([pages["min_step"], pages["max_step"]])
        order = pairs.argsort(axis=1)
        attempts = pages["first"][:, ATTEMPT].repeat(2)
        steps = np.take_along_axis(pairs, order, axis=1).ravel()
        values = np.take_along_axis(np.column_stack([pages["min"], pages["max"]]), order, axis=1).ravel()
    points = _Points(attempts, steps, values.clip(-_LARGEST, _LARGEST), np.zeros(len(steps), bool))
    return points.take(np.isfinite(values))


def _thinned(points: _Points) -> _Points:
    """Each column's lowest and highest point in each attempt, so that no spike is lost."""
    steps, values = points.steps, points.values
    if len(steps) <= 2 * COLUMNS:
        return points
    columns = ((steps - steps.min()) / max(np.ptp(steps), 1) * (COLUMNS - 1)).astype(np.intp)
    columns[1:] += COLUMNS * points.ends.cumsum()
    chosen = []
    for pick, start in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        extremes = np.full(columns.max() + 1, start)
        pick.at(extremes, columns, values)
        hits = np.flatnonzero(values == extremes[columns])
        chosen.append(hits[np.unique(columns[hits], return_index=True)[1]])
    return points.take(np.union1d(*chosen))


def _values_at(points: _Points, axis: _Points) -> Floats:
    """The axis's value at each point's step, or else at the latest step before it; or NaN.

    It is the value of the point's own attempt, or else of the latest earlier one that has such a value.
    """
    found = np.full(len(points.steps), np.nan)
    for attempt in np.unique(axis.attempts):
        own = axis.take(axis.attempts == attempt)
        own = own.take(own.steps.argsort(kind="stable"))
        at = own.steps.searchsorted(points.steps, side="right") - 1
        is_known = (at >= 0) & (points.attempts >= attempt)
        found[is_known] = own.values[at[is_known]]
    return found
