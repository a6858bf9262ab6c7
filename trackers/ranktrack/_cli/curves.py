"""What is shown of one metric, and which metrics are shown."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranktrack._journal import series
from ranktrack._journal.points import Ints
from ranktrack._journal.replay import Replay
from ranktrack._journal.segments import PAGE_POINTS
from ranktrack._model.arrays import Floats
from ranktrack._model.records import TrackerError

COLUMNS = 1000
_USUAL_PLOTS, _MOST_PLOTS = 4, 24
_NEITHER = re.compile(r"^(system|time)/|(?<![a-z])(scale|weight|coef|std|norm)$")
_LOWER = re.compile(r"loss|error|perplexity|(?<![a-z])(err|ppl|nll|r?mse|mae|wer|cer|fid|bp[bc])(?![a-z])")
_HIGHER = re.compile(
    r"accuracy|precision|recall|reward|score|bleu|rouge"
    r"|(?<![a-z])(acc|auc|auroc|f1|m?iou|m?ap|dice|psnr|ssim|r2|top\d+|return)(?![a-z])"
)


class Value(NamedTuple):
    step: int
    value: float


@dataclass
class Curve:
    """Exact figures, and an outline to draw."""

    replay: Replay
    key: str
    count: int
    not_finite: int
    last: Value
    min: Value | None
    max: Value | None

    @property
    def best(self) -> Value | None:
        return {-1: self.min, 0: None, 1: self.max}[direction(self.key)]

    @property
    def steps(self) -> Ints:
        return self._outline[0]

    @property
    def values(self) -> Floats:
        return self._outline[1]

    @cached_property
    def _outline(self) -> tuple[Ints, Floats]:
        if self.count <= PAGE_POINTS * COLUMNS // 2:
            steps, values, _ = series.of_key(self.replay, self.key)
        else:  # pages are then about as narrow as columns, so their extremes draw the same picture
            pages = self.replay.pages([self.key])
            pairs = np.column_stack([pages["min_step"], pages["max_step"]])
            order = pairs.argsort(axis=1)
            steps = np.take_along_axis(pairs, order, axis=1).ravel()
            values = np.take_along_axis(np.column_stack([pages["min"], pages["max"]]), order, axis=1).ravel()
        is_finite = np.isfinite(values)
        steps, values = _thinned(steps[is_finite], values[is_finite])
        return steps, values.clip(-1e300, 1e300)  # the span of an axis must not overflow


def direction(key: str) -> int:
    """-1 if the name says that lower is better, 1 if higher is, else 0."""
    name = key.lower()
    return 0 if _NEITHER.search(name) else -1 if _LOWER.search(name) else 1 if _HIGHER.search(name) else 0


def matching(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Sorted; all of them without patterns. A key with brackets in it also matches itself."""
    return sorted(
        k for k in keys if not patterns or any(k == p or fnmatch.fnmatchcase(k, p) for p in patterns)
    )


def shown(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The times of phases come last, and the system's series only when asked for."""
    found = [key for key in matching(keys, patterns) if patterns or not key.startswith("system/")]
    return sorted(found, key=_is_phase)


def require_matches(keys: Collection[str], patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not matching(keys, [pattern]):
            some = ", ".join(shown(keys, ())[:10]) or "none"
            raise TrackerError(f"no metric matches {pattern!r}. Among those logged: {some}")


def plotted(keys: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Losses first, then scores. Phases only when asked for, or if there is nothing else."""
    keys = [key for key in keys if patterns or not _is_phase(key)] or keys
    ordered = sorted(keys, key=lambda key: (-1, 1, 0).index(direction(key)))
    return ordered[: _MOST_PLOTS if patterns else _USUAL_PLOTS]


def _is_phase(key: str) -> bool:
    return key.startswith("time/")


def _thinned(steps: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Each column's lowest and highest point, so that no spike is lost."""
    if len(steps) <= 2 * COLUMNS:
        return steps, values
    columns = ((steps - steps.min()) / max(np.ptp(steps), 1) * (COLUMNS - 1)).astype(np.intp)
    chosen = []
    for pick, start in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        extremes = np.full(COLUMNS, start)
        pick.at(extremes, columns, values)
        hits = np.flatnonzero(values == extremes[columns])
        chosen.append(hits[np.unique(columns[hits], return_index=True)[1]])
    kept = np.union1d(*chosen)
    return steps[kept], values[kept]
