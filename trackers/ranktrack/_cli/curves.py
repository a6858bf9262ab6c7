"""What is shown of one metric, and which metrics are shown."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ranktrack._cli import directions, outlines
from ranktrack._cli.outlines import Line
from ranktrack._journal.replay import Replay
from ranktrack._model.definitions import best_of
from ranktrack._model.entries import Best
from ranktrack._model.records import TrackerError
from ranktrack._model.sources import is_own

_USUAL_PLOTS, _MOST_PLOTS = 4, 24


class Value(NamedTuple):
    step: int
    value: float


@dataclass
class Curve:
    """Exact figures, and lines to draw."""

    replay: Replay
    key: str
    count: int
    not_finite: int
    last: Value
    min: Value | None
    max: Value | None

    @property
    def best(self) -> Value | None:
        guess = None if self.replay.metrics.counts_own_steps(self.key) else directions.guess(self.key)
        side = best_of(self.key, self.replay.contents.definitions) or guess
        return {"min": self.min, None: None, "max": self.max}[side]

    @property
    def x(self) -> str | None:
        """The key that was defined as its x axis, if that has been logged."""
        for definition in reversed(self.replay.contents.definitions):
            if definition.x and _matches(self.key, definition.pattern):
                is_usable = definition.x != self.key and definition.x in self.replay.metrics.keys
                return definition.x if is_usable else None
        return None

    @cached_property
    def by_step(self) -> list[Line]:
        return outlines.lines(self.replay, self.key)

    @cached_property
    def by_x(self) -> list[Line]:
        return outlines.lines(self.replay, self.key, self.x) if self.x else []


class Drawing(NamedTuple):
    x: str | None
    """None for the step."""
    lines: list[tuple[int, Line]]
    """Each with the index of its run. Abandoned ones come first, so that they are drawn over."""


def drawing(curves: Mapping[int, Curve]) -> Drawing:
    """Of one key. It is drawn against the step unless all runs have the same x axis, with values."""
    axes = {curve.x if curve.by_x else None for curve in curves.values()}
    x = axes.pop() if len(axes) == 1 else None
    lines = [(run, line) for run, curve in curves.items() for line in (curve.by_x if x else curve.by_step)]
    return Drawing(x, sorted(lines, key=lambda pair: not pair[1].is_abandoned))


def matching(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Sorted; all of them without patterns. A key with brackets in it also matches itself."""
    return sorted(key for key in keys if not patterns or any(_matches(key, p) for p in patterns))


def shown(keys: Iterable[str], patterns: Sequence[str], own: Collection[str]) -> list[str]:
    """`own` has ranktrack's own series. Phases come last, and the system's only when asked for."""
    found = [key for key in matching(keys, patterns) if patterns or key not in own or _is_phase(key, own)]
    return sorted(found, key=lambda key: _is_phase(key, own))


def require_matches(keys: Collection[str], patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not matching(keys, [pattern]):
            some = ", ".join(shown(keys, (), set(filter(is_own, keys)))[:10]) or "none"
            raise TrackerError(f"no metric matches {pattern!r}. Among those logged: {some}")


def plotted(keys: Sequence[str], patterns: Sequence[str], own: Collection[str]) -> list[str]:
    """Losses first, then scores. Phases only when asked for, or if there is nothing else."""
    keys = [key for key in keys if patterns or not _is_phase(key, own)] or keys
    sides: list[Best | None] = ["min", "max", None]
    ordered = sorted(keys, key=lambda key: sides.index(None if key in own else directions.guess(key)))
    return ordered[: _MOST_PLOTS if patterns else _USUAL_PLOTS]


def _is_phase(key: str, own: Collection[str]) -> bool:
    return key in own and key.startswith("time/")


def _matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatch.fnmatchcase(key, pattern)
