"""Chooses the points of the curves on the page. Each was logged as it is shown, and no spike is lost."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ranktrack._cli import curves
from ranktrack._cli.curves import Curve
from ranktrack._cli.render import terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.read import series
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.segments import ATTEMPT, STEP, totals
from ranktrack._journal.read.series import SeriesPart
from ranktrack._model.arrays import Floats, Indexes, starts_of
from ranktrack._model.best import guess_best
from ranktrack._model.text import cut

_POINTS = 200_000
"""All curves share about so many points, which take 5 to 7 MB."""
_MOST_POINTS = 2000
"""One curve gets no more than this, so that it is drawn at once."""
_MOST_CURVES = 6000
_LONGEST_KEY = 300


def curves_of(runs: Sequence[RunDetails]) -> dict[str, Any]:
    """Returns each key's lines in all runs, the likeliest to be wanted first, and what was left out."""
    keys = ordered_keys(runs)
    shown = keys[: max(1, _MOST_CURVES // len(runs))]
    of_runs = [run.curves([key for key in shown if key in run.keys]) for run in runs]
    most = _points_each([curve.count for of_run in of_runs for curve in of_run.values()])
    by_key: dict[str, list[dict[str, Any]]] = {key: [] for key in shown}
    for index, of_run in enumerate(of_runs):
        lines = _lines_of(of_run, most)
        for key, curve in of_run.items():
            about = {"run": index, "count": curve.count, "x": curve.x, "lines": lines[key]}
            by_key[key].append(about | {"last": terminal.number(curve.last.value)})
    own_keys = {key for run in runs for key in run.own_keys}
    return {
        "keys": [
            {"key": cut(key, _LONGEST_KEY), "isOwn": key in own_keys, "runs": by_key[key]} for key in shown
        ],
        "leftOut": len(keys) - len(shown),
    }


def ordered_keys(runs: Sequence[RunDetails]) -> list[str]:
    """Returns the keys of findings, the losses, the scores, the others, and last ranktrack's own."""
    own_keys = {key for run in runs for key in run.own_keys}
    found = {entry.key for run in runs for entry in run.findings}
    axes = {key for run in runs for key in run.axes}

    def order(key: str) -> tuple[bool, bool, bool, int, str]:
        side = ["min", "max", None].index(guess_best(key))
        return key in own_keys, key not in found, key in axes, side, key

    return sorted({key for run in runs for key in run.keys}, key=order)


def _points_each(counts: list[int]) -> int:
    """Returns how many points a curve may have. What the short ones do not need goes to the long ones."""
    left = _POINTS
    for index, count in enumerate(sorted(counts)):
        share = left // (len(counts) - index)
        if count > share:
            return min(share, _MOST_POINTS)
        left -= count
    return _MOST_POINTS


def _lines_of(of_run: dict[str, Curve], most: int) -> dict[str, list[dict[str, Any]]]:
    by_replay: dict[Replay, dict[str, Curve]] = defaultdict(dict)
    for curve in of_run.values():
        for replay, key in curve.sources:
            by_replay[replay][key] = curve
    lines = defaultdict(list)
    for replay, by_key in by_replay.items():
        axis_of = functools.cache(functools.partial(_axis, replay))
        sharing = max(len(curve.sources) for curve in by_key.values())  # A role's processes add to one curve.
        for key, part in thinned_parts(replay, list(by_key), max(2, most // sharing)):
            lines[by_key[key].key].append(_line(part, by_key[key].x, axis_of))
    return lines


def _axis(replay: Replay, key: str) -> list[SeriesPart]:
    found = []
    for part in series.curve_parts(replay, key):
        order = part.steps.argsort(kind="stable")
        found.append(part._replace(steps=part.steps[order], values=part.values[order]))
    return found


def _line(part: SeriesPart, x: str | None, axis_of: Callable[[str], list[SeriesPart]]) -> dict[str, Any]:
    line = {"steps": part.steps.tolist(), "values": _numbers(part.values), "isAbandoned": part.is_abandoned}
    if x:
        line["xs"] = _numbers(curves.axis_values(part, axis_of(x)))
    return line


def _numbers(values: Floats) -> list[float | str]:
    return list(map(terminal.json_number, values.tolist()))


def thinned_parts(replay: Replay, keys: Sequence[str], most: int) -> Iterator[tuple[str, SeriesPart]]:
    """Yields each key's points, split at each attempt and around what is abandoned.

    A key with over `most` points is cut into buckets of neighbours. Each keeps its lowest and its highest
    finite value, and the first that is not finite. Each part keeps its ends too.
    """
    counts = totals(replay.pages(keys, with_abandoned=True))["count"]
    bucket_sizes = np.where(counts > most, -(-counts // (most // 2)), 1)
    seen = np.zeros(len(keys), np.int64)
    batches = []
    for points in replay.batches(keys, 4 * series.BATCH):
        in_batch = np.bincount(points.keys, minlength=len(keys))
        positions = np.arange(len(points.keys)) + (seen - in_batch.cumsum() + in_batch)[points.keys]
        seen += in_batch
        labels = points.keys, points.column(ATTEMPT), replay.metrics.is_abandoned(points, keys)
        part_starts = starts_of(*labels)
        ends = np.union1d(part_starts, np.append(part_starts[1:], len(positions)) - 1)
        starts = np.union1d(part_starts, starts_of(positions // bucket_sizes[points.keys]))
        kept = np.union1d(_extremes(points.values, starts), ends)
        batches.append([column[kept] for column in (*labels, points.column(STEP), points.values)])

    numbers, attempts, is_abandoned, steps, values = map(np.concatenate, zip(*batches, strict=True))
    bounds = [*starts_of(numbers, attempts, is_abandoned).tolist(), len(numbers)]
    for start, stop in itertools.pairwise(bounds):
        part = SeriesPart(
            int(attempts[start]) - 1, bool(is_abandoned[start]), steps[start:stop], values[start:stop]
        )
        yield keys[numbers[start]], part


def _extremes(values: Floats, starts: Indexes) -> Indexes:
    """Returns for each bucket the indexes of its two finite extremes, and of its first other value."""
    sizes = np.diff(starts, append=len(values))
    is_finite = np.isfinite(values)
    finite = np.where(is_finite, values, np.nan)
    marks = [finite == pick.reduceat(finite, starts).repeat(sizes) for pick in (np.fmin, np.fmax)]
    found = []
    for is_marked in (*marks, ~is_finite):
        hits = np.flatnonzero(is_marked)
        firsts = np.unique(hits.searchsorted(starts))
        found.append(hits[firsts[firsts < len(hits)]])
    return np.concatenate(found)
