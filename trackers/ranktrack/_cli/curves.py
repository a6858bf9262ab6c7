"""What is shown of one metric, and which metrics are shown."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranktrack._journal.read import series
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.segments import PAGE_POINTS
from ranktrack._journal.read.series import SeriesPart
from ranktrack._model.arrays import Floats, Indexes, Mask
from ranktrack._model.entries import Best
from ranktrack._model.names import best_of
from ranktrack._model.records import TrackerError
from ranktrack._model.sources import is_own

_USUAL_PLOTS = 4
_MOST_PLOTS = 24


class StepValue(NamedTuple):
    step: int
    value: float


@dataclass
class Curve:
    """Exact figures, and lines to draw."""

    replay: Replay
    key: str
    count: int
    not_finite: int
    last: StepValue
    min: StepValue | None
    max: StepValue | None

    @property
    def best(self) -> StepValue | None:
        guess = None if self.replay.metrics.counts_own_steps(self.key) else guess_best(self.key)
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
    def by_step(self) -> list[Polyline]:
        return polylines(self.replay, self.key)

    @cached_property
    def by_x(self) -> list[Polyline]:
        return polylines(self.replay, self.key, self.x) if self.x else []


class Drawing(NamedTuple):
    x: str | None
    """None for the step."""
    lines: list[tuple[int, Polyline]]
    """Each with the index of its run. Abandoned ones come first, so that they are drawn over."""


def drawing(curves: Mapping[int, Curve]) -> Drawing:
    """Of one key. It is drawn against the step unless all runs have the same x axis, with values."""
    axes = {curve.x if curve.by_x else None for curve in curves.values()}
    x = axes.pop() if len(axes) == 1 else None
    lines = [(run, line) for run, curve in curves.items() for line in (curve.by_x if x else curve.by_step)]
    return Drawing(x, sorted(lines, key=lambda pair: not pair[1].is_abandoned))


def matching_keys(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Sorted; all of them without patterns. A key with brackets in it also matches itself."""
    return sorted(key for key in keys if not patterns or any(_matches(key, p) for p in patterns))


def shown_keys(keys: Iterable[str], patterns: Sequence[str], own: Collection[str]) -> list[str]:
    """`own` has ranktrack's own series. Phases come last, and the system's only when asked for."""
    found = [
        key for key in matching_keys(keys, patterns) if patterns or key not in own or _is_phase(key, own)
    ]
    return sorted(found, key=lambda key: _is_phase(key, own))


def require_matches(keys: Collection[str], patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not matching_keys(keys, [pattern]):
            some = ", ".join(shown_keys(keys, (), set(filter(is_own, keys)))[:10]) or "none"
            raise TrackerError(f"no metric matches {pattern!r}. Among those logged: {some}")


def plotted_keys(keys: Sequence[str], patterns: Sequence[str], own: Collection[str]) -> list[str]:
    """Losses first, then scores. Phases only when asked for, or if there is nothing else."""
    keys = [key for key in keys if patterns or not _is_phase(key, own)] or keys
    sides: list[Best | None] = ["min", "max", None]
    ordered = sorted(keys, key=lambda key: sides.index(None if key in own else guess_best(key)))
    return ordered[: _MOST_PLOTS if patterns else _USUAL_PLOTS]


def _is_phase(key: str, own: Collection[str]) -> bool:
    return key in own and key.startswith("time/")


def _matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatch.fnmatchcase(key, pattern)


# MERGED from outlines: A key's points as a few lines to draw, however many points there are.


COLUMNS = 1000
_LARGEST = 1e300  # the span of an axis must not overflow


class Polyline(NamedTuple):
    """Finite points of one attempt, whose steps do not go back."""

    xs: Floats
    values: Floats
    is_abandoned: bool


def polylines(replay: Replay, key: str, x: str | None = None) -> list[Polyline]:
    """Against the step, or against the key `x`. Points from before its first value are then left out."""
    stretches = _stretches(replay, key)
    found = []
    axis = [_taken(part, part.steps.argsort(kind="stable")) for part in _stretches(replay, x)] if x else []
    if sum(len(stretch.steps) for stretch in stretches) > 2 * COLUMNS:
        first = min(s.steps.min() for s in stretches)
        last = max(s.steps.max() for s in stretches)
        stretches = [_thinned(stretch, first, last) for stretch in stretches]
    for stretch in stretches:
        xs = _values_at(stretch, axis) if x else stretch.steps.astype(float)
        known = np.flatnonzero(~np.isnan(xs))
        laps = np.split(known, np.flatnonzero(np.diff(stretch.steps[known]) < 0) + 1)
        found += [Polyline(xs[lap], stretch.values[lap], stretch.is_abandoned) for lap in laps if len(lap)]
    return found


def _stretches(replay: Replay, key: str) -> list[SeriesPart]:
    """Of its finite points."""
    # The pages of a longer series are about as narrow as columns, so their extremes draw the same picture.
    is_long = replay.pages([key], with_abandoned=True)["count"].sum() > PAGE_POINTS * COLUMNS // 2
    finite = (
        _taken(part, np.isfinite(part.values)) for part in series.curve_parts(replay, key, reduced=is_long)
    )
    return [part._replace(values=part.values.clip(-_LARGEST, _LARGEST)) for part in finite if len(part.steps)]


def _taken(stretch: SeriesPart, chosen: Indexes | Mask) -> SeriesPart:
    return stretch._replace(steps=stretch.steps[chosen], values=stretch.values[chosen])


def _thinned(stretch: SeriesPart, first: int, last: int) -> SeriesPart:
    """Each column's lowest and highest point, so that no spike is lost."""
    columns = ((stretch.steps - first) / max(last - first, 1) * (COLUMNS - 1)).astype(np.intp)
    chosen = []
    for pick, start in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        extremes = np.full(COLUMNS, start)
        pick.at(extremes, columns, stretch.values)
        hits = np.flatnonzero(stretch.values == extremes[columns])
        chosen.append(hits[np.unique(columns[hits], return_index=True)[1]])
    return _taken(stretch, np.union1d(*chosen))


def _values_at(stretch: SeriesPart, axis: Sequence[SeriesPart]) -> Floats:
    """The axis's value at each step, or else at the latest step before it; or NaN.

    The stretch's own attempt goes before earlier ones. A surviving point takes no abandoned value.
    """
    found = np.full(len(stretch.steps), np.nan)
    for part in axis:
        if part.attempt <= stretch.attempt and (stretch.is_abandoned or not part.is_abandoned):
            at = part.steps.searchsorted(stretch.steps, side="right") - 1
            found[at >= 0] = part.values[at[at >= 0]]
    return found


# MERGED from directions: Whether a metric's name says that its lowest or highest value is best. A wrong
# guess is worse than none.
# MERGED from directions: The last word says what is measured: `reward_loss` is a loss, and `loss_scale` and
# `losses/entropy` are not.
# MERGED from directions: Words such as `val` or `mean`, which only say where or how, are passed over.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SIDES: dict[str, Best] = {
    **dict.fromkeys(
        _words(
            "loss losses error err perplexity ppl nll mse rmse mae mape wer cer fid lpips bpb bpc brier ece "
            "cross_entropy crossentropy error_rate logloss"
        ),
        "min",
    ),
    **dict.fromkeys(
        _words(
            "accuracy accuracies acc precision recall f1 auc auroc auprc ap map iou miou dice psnr ssim r2 "
            "bleu rouge rougel ndcg mrr reward rewards rew return returns explained_variance exact_match "
            "success_rate win_rate"
        ),
        "max",
    ),
}
_PASSED_OVER = _words(
    "train training val valid validation eval evaluation test dev mean avg average median total epoch step "
    "batch episode ema smoothed best final macro micro weighted class at k dataloader idx"
)
_VAGUE = _words("score top")
"""Higher is better if nothing else is said, as in `top5`, but not in `error_top5` or `fid_score`."""
_SETTINGS = _words("std weight scale coef lambda num")
"""As in `lambda_loss`."""
_A_PART_OF_THE_LOSS = re.compile(r"(^|[/_.])loss_[^/]*$")
"""As in `loss_dice`."""
_WORD = re.compile(r"(?<![a-z])(?:f1|r2)(?!\d)|[a-z]+")
_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})")
_BRACKETS = re.compile(r"\[.*?\]|\(.*?\)")
_TELLING = re.compile("|".join(word.rpartition("_")[2] for word in (*_SIDES, *_VAGUE)))


def guess_best(key: str) -> Best | None:
    if not _TELLING.search(key.lower()):  # a run may have 50,000 keys
        return None
    words = _WORD.findall(_HUMP.sub(" ", _BRACKETS.sub(" ", key)).lower())
    words = [word for word in words if word not in _PASSED_OVER]
    telling = [word for word in words if word not in _VAGUE]
    if not telling:
        return "max" if words else None
    if _SETTINGS.intersection(telling):
        return None
    if _A_PART_OF_THE_LOSS.search(key.lower()):
        return "min"
    return _SIDES.get("_".join(telling[-2:])) or _SIDES.get(telling[-1])
