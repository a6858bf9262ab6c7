"""What is shown of a metric, and which metrics are shown.

A `Curve` has one key's exact figures, and gives a few polylines to draw, however many points there are. The
functions after it choose the keys to list and to plot, and make those polylines.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranktrack._journal.read import series
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.results import best_side
from ranktrack._journal.read.segments import PAGE_POINTS
from ranktrack._journal.read.series import SeriesPart
from ranktrack._model.arrays import Floats, Indexes, Mask
from ranktrack._model.best import guess_best
from ranktrack._model.entries import Best
from ranktrack._model.records import TrackerError
from ranktrack._model.sources import is_own
from ranktrack._model.text import matches_pattern

_USUAL_PLOTS = 4
_MOST_PLOTS = 24
"""So many curves are drawn by default, and so many when --metric chooses them."""
COLUMNS = 1000
"""A long curve is thinned to this many columns, which is more than a terminal or a picture can show."""
_LARGEST_DRAWN = 1e300
"""Values are clipped to this size, so that the span of an axis does not overflow."""


class StepValue(NamedTuple):
    step: int
    value: float


class Polyline(NamedTuple):
    """Finite points of one attempt, whose steps do not go back."""

    xs: Floats
    values: Floats
    is_abandoned: bool


@dataclass
class Curve:
    """One metric of one run. Its points are read only when it is drawn."""

    sources: Sequence[tuple[Replay, str]]
    """The replays that have its points, and its key in each. A role may have several processes."""
    key: str
    count: int
    not_finite: int
    last: StepValue
    min: StepValue | None
    max: StepValue | None

    def joined(self, other: Curve) -> Curve:
        """Returns the curve with another process's points too."""
        return Curve(
            [*self.sources, *other.sources],
            self.key,
            self.count + other.count,
            self.not_finite + other.not_finite,
            last=max(other.last, self.last, key=lambda point: point.step),
            min=min(filter(None, (self.min, other.min)), key=lambda point: point.value, default=None),
            max=max(filter(None, (self.max, other.max)), key=lambda point: point.value, default=None),
        )

    @property
    def best(self) -> StepValue | None:
        """Returns the best point, by `define_metric` or else by the key's name, if either tells."""
        return {"min": self.min, "max": self.max, None: None}[best_side(*self.sources[0])]

    @property
    def x(self) -> str | None:
        """Returns the key that was defined as its x axis, if that has been logged."""
        replay, key = self.sources[0]
        for definition in reversed(replay.contents.definitions):
            if definition.x and matches_pattern(key, definition.pattern):
                is_usable = definition.x != key and all(
                    definition.x in each.metrics.keys for each, _ in self.sources
                )
                return definition.x if is_usable else None
        return None

    @cached_property
    def by_step(self) -> list[Polyline]:
        return [line for source in self.sources for line in polylines(*source)]

    @cached_property
    def by_x(self) -> list[Polyline]:
        x = self.x
        return [line for source in self.sources for line in polylines(*source, x)] if x else []


class Drawing(NamedTuple):
    """What to draw for one key, in one or several runs."""

    x: str | None
    """This is the key on the x axis, or None for the step."""
    lines: list[tuple[int, Polyline]]
    """Each comes with the index of its run. Abandoned ones come first, so that they are drawn over."""


def drawing(curves: Mapping[int, Curve]) -> Drawing:
    """Puts one key's curves on one axis. That is the step, unless all runs have values on the same x axis."""
    axes = {curve.x if curve.by_x else None for curve in curves.values()}
    x = axes.pop() if len(axes) == 1 else None
    lines = [(run, line) for run, curve in curves.items() for line in (curve.by_x if x else curve.by_step)]
    return Drawing(x, sorted(lines, key=lambda pair: not pair[1].is_abandoned))


# The next functions choose keys. Their `own_keys` are the system metrics and the phases.


def matching_keys(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Returns the keys that match any pattern, sorted. Without patterns, all match."""
    if not patterns:
        return sorted(keys)
    return sorted(key for key in keys if any(matches_pattern(key, pattern) for pattern in patterns))


def shown_keys(keys: Iterable[str], patterns: Sequence[str], own_keys: Collection[str]) -> list[str]:
    """Returns the keys to list. Phases come last, and system metrics only when a pattern asks for them."""
    shown = matching_keys(keys, patterns)
    if not patterns:
        shown = [key for key in shown if key not in own_keys or _is_phase(key, own_keys)]
    return sorted(shown, key=lambda key: _is_phase(key, own_keys))


def plotted_keys(keys: Sequence[str], patterns: Sequence[str], own_keys: Collection[str]) -> list[str]:
    """Returns the keys to draw: losses, then scores. Phases need a pattern, unless there is nothing else."""
    keys = [key for key in keys if patterns or not _is_phase(key, own_keys)] or keys
    order: list[Best | None] = ["min", "max", None]
    ordered = sorted(keys, key=lambda key: order.index(None if key in own_keys else guess_best(key)))
    return ordered[: _MOST_PLOTS if patterns else _USUAL_PLOTS]


def require_matches(keys: Collection[str], patterns: Sequence[str]) -> None:
    """Raises an error for the first pattern that matches no key."""
    for pattern in patterns:
        if not matching_keys(keys, [pattern]):
            some = some_keys(keys, set(filter(is_own, keys)))
            raise TrackerError(f"no metric matches {pattern!r}. Among those logged: {some}")


def some_keys(keys: Iterable[str], own_keys: Collection[str]) -> str:
    """Names the first ten keys, for an error message."""
    return ", ".join(shown_keys(keys, (), own_keys)[:10]) or "none"


def _is_phase(key: str, own_keys: Collection[str]) -> bool:
    return key in own_keys and key.startswith("time/")


# The next functions turn a key's points into polylines.


def polylines(replay: Replay, key: str, x: str | None = None) -> list[Polyline]:
    """Returns a key's lines against the step, or against the key `x` from that key's first value on."""
    parts = _finite_parts(replay, key)
    if sum(len(part.steps) for part in parts) > 2 * COLUMNS:
        first_step = min(part.steps.min() for part in parts)
        last_step = max(part.steps.max() for part in parts)
        parts = [_thinned(part, first_step, last_step) for part in parts]
    axis = []
    if x:
        axis = [_select(part, part.steps.argsort(kind="stable")) for part in _finite_parts(replay, x)]

    lines = []
    for part in parts:
        xs = axis_values(part, axis) if x else part.steps.astype(float)
        known = np.flatnonzero(~np.isnan(xs))
        laps = np.split(known, np.flatnonzero(np.diff(part.steps[known]) < 0) + 1)
        lines += [Polyline(xs[lap], part.values[lap], part.is_abandoned) for lap in laps if len(lap)]
    return lines


def _finite_parts(replay: Replay, key: str) -> list[SeriesPart]:
    # The pages of a longer series are about as narrow as columns, so their extremes draw the same picture.
    is_long = replay.pages([key], with_abandoned=True)["count"].sum() > PAGE_POINTS * COLUMNS // 2
    parts = []
    for part in series.curve_parts(replay, key, reduced=is_long):
        finite = _select(part, np.isfinite(part.values))
        if len(finite.steps):
            parts.append(finite._replace(values=finite.values.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN)))
    return parts


def _select(part: SeriesPart, chosen: Indexes | Mask) -> SeriesPart:
    return part._replace(steps=part.steps[chosen], values=part.values[chosen])


def _thinned(part: SeriesPart, first_step: int, last_step: int) -> SeriesPart:
    """Keeps each column's lowest and highest point, so that no spike is lost."""
    columns = ((part.steps - first_step) / max(last_step - first_step, 1) * (COLUMNS - 1)).astype(np.intp)
    chosen = []
    for pick, start in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        extremes = np.full(COLUMNS, start)
        pick.at(extremes, columns, part.values)
        hits = np.flatnonzero(part.values == extremes[columns])
        _, first_hits = np.unique(columns[hits], return_index=True)
        chosen.append(hits[first_hits])
    return _select(part, np.union1d(*chosen))


def axis_values(part: SeriesPart, axis: Sequence[SeriesPart]) -> Floats:
    """Returns the axis's value at each step of `part`, or else at the latest step before it, or NaN.

    A value from the part's own attempt wins over earlier ones. A surviving point takes no abandoned value.
    """
    values = np.full(len(part.steps), np.nan)
    for of_axis in axis:
        if of_axis.attempt <= part.attempt and (part.is_abandoned or not of_axis.is_abandoned):
            index = of_axis.steps.searchsorted(part.steps, side="right") - 1
            values[index >= 0] = of_axis.values[index[index >= 0]]
    return values
