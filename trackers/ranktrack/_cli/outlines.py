"""A key's points as a few lines to draw, however many points there are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._journal import series
from ranktrack._journal.replay import Replay
from ranktrack._journal.segments import PAGE_POINTS
from ranktrack._journal.series import Stretch
from ranktrack._model.arrays import Floats, Indexes, Mask

COLUMNS = 1000
_LARGEST = 1e300  # the span of an axis must not overflow


class Line(NamedTuple):
    """Finite points of one attempt, whose steps do not go back."""

    xs: Floats
    values: Floats
    is_abandoned: bool


def lines(replay: Replay, key: str, x: str | None = None) -> list[Line]:
    """Against the step, or against the key `x`. Points from before its first value are then left out."""
    stretches, found = _stretches(replay, key), []
    axis = [_taken(part, part.steps.argsort(kind="stable")) for part in _stretches(replay, x)] if x else []
    if sum(len(stretch.steps) for stretch in stretches) > 2 * COLUMNS:
        first, last = min(s.steps.min() for s in stretches), max(s.steps.max() for s in stretches)
        stretches = [_thinned(stretch, first, last) for stretch in stretches]
    for stretch in stretches:
        xs = _values_at(stretch, axis) if x else stretch.steps.astype(float)
        known = np.flatnonzero(~np.isnan(xs))
        laps = np.split(known, np.flatnonzero(np.diff(stretch.steps[known]) < 0) + 1)
        found += [Line(xs[lap], stretch.values[lap], stretch.is_abandoned) for lap in laps if len(lap)]
    return found


def _stretches(replay: Replay, key: str) -> list[Stretch]:
    """Of its finite points."""
    # The pages of a longer series are about as narrow as columns, so their extremes draw the same picture.
    is_long = replay.pages([key], with_abandoned=True)["count"].sum() > PAGE_POINTS * COLUMNS // 2
    finite = (
        _taken(part, np.isfinite(part.values)) for part in series.stretches(replay, key, reduced=is_long)
    )
    return [part._replace(values=part.values.clip(-_LARGEST, _LARGEST)) for part in finite if len(part.steps)]


def _taken(stretch: Stretch, chosen: Indexes | Mask) -> Stretch:
    return stretch._replace(steps=stretch.steps[chosen], values=stretch.values[chosen])


def _thinned(stretch: Stretch, first: int, last: int) -> Stretch:
    """Each column's lowest and highest point, so that no spike is lost."""
    columns = ((stretch.steps - first) / max(last - first, 1) * (COLUMNS - 1)).astype(np.intp)
    chosen = []
    for pick, start in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        extremes = np.full(COLUMNS, start)
        pick.at(extremes, columns, stretch.values)
        hits = np.flatnonzero(stretch.values == extremes[columns])
        chosen.append(hits[np.unique(columns[hits], return_index=True)[1]])
    return _taken(stretch, np.union1d(*chosen))


def _values_at(stretch: Stretch, axis: Sequence[Stretch]) -> Floats:
    """The axis's value at each step, or else at the latest step before it; or NaN.

    The stretch's own attempt goes before earlier ones. A surviving point takes no abandoned value.
    """
    found = np.full(len(stretch.steps), np.nan)
    for part in axis:
        if part.attempt <= stretch.attempt and (stretch.is_abandoned or not part.is_abandoned):
            at = part.steps.searchsorted(stretch.steps, side="right") - 1
            found[at >= 0] = part.values[at[at >= 0]]
    return found
