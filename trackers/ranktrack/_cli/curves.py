"""What is shown of one metric, and which metrics are shown."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._journal.sorting import ROW, Points, Rows
from ranktrack._model.records import TrackerError

COLUMNS = 1000
_USUAL_PLOTS, _MOST_PLOTS = 4, 24
_NEITHER = re.compile(r"^system/|(?<![a-z])(scale|weight|coef|std|norm)$")
_LOWER = re.compile(r"loss|error|perplexity|(?<![a-z])(err|ppl|nll|r?mse|mae|wer|cer|fid|bp[bc])(?![a-z])")
_HIGHER = re.compile(
    r"accuracy|precision|recall|reward|score|bleu|rouge"
    r"|(?<![a-z])(acc|auc|auroc|f1|m?iou|m?ap|dice|psnr|ssim|r2|top\d+|return)(?![a-z])"
)


class Value(NamedTuple):
    step: int
    value: float


class Curve:
    """Exact figures, and an outline to draw."""

    def __init__(self, points: Points, key: str) -> None:
        self.count = self.not_finite = 0
        kept = np.empty(0, ROW)
        for rows in points.of(key):
            self.count += len(rows)
            self.not_finite += int((~np.isfinite(rows["value"])).sum())
            self.last = _value(rows, -1)
            kept = _thinned(
                np.concatenate([kept, rows.compress(~np.isnan(rows["value"]))]), *points.steps[key]
            )
        self.min = _value(kept, int(kept["value"].argmin())) if len(kept) else None
        self.max = _value(kept, int(kept["value"].argmax())) if len(kept) else None
        self.best = {-1: self.min, 0: None, 1: self.max}[direction(key)]
        kept = kept[np.isfinite(kept["value"])]
        # The span of an axis must not overflow.
        self.steps, self.values = kept["step"].copy(), kept["value"].clip(-1e300, 1e300)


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
    return [key for key in matching(keys, patterns) if patterns or not key.startswith("system/")]


def require_matches(keys: Collection[str], patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not matching(keys, [pattern]):
            some = ", ".join(shown(keys, ())[:10]) or "none"
            raise TrackerError(f"no metric matches {pattern!r}. Among those logged: {some}")


def plotted(keys: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Losses first, then scores."""
    ordered = sorted(keys, key=lambda key: (-1, 1, 0).index(direction(key)))
    return ordered[: _MOST_PLOTS if patterns else _USUAL_PLOTS]


def _value(rows: Rows, index: int) -> Value:
    return Value(int(rows["step"][index]), float(rows["value"][index]))


def _thinned(rows: Rows, first: int, last: int) -> Rows:
    """Each column's lowest and highest point, so that no spike is lost."""
    if len(rows) <= 2 * COLUMNS:
        return rows
    columns = ((rows["step"] - first) / max(last - first, 1) * (COLUMNS - 1)).astype(np.intp)
    values, chosen = rows["value"].copy(), []
    for pick, start in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        extremes = np.full(COLUMNS, start)
        pick.at(extremes, columns, values)
        hits = np.flatnonzero(values == extremes[columns])
        chosen.append(hits[np.unique(columns[hits], return_index=True)[1]])
    return rows[np.union1d(*chosen)]
