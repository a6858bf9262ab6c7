"""Shows the ranks' own losses and step times, for `ranktrack ranks`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.text import Text

from ranktrack._cli.render import grid, terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.diagnosis_files import WatchedSteps
from ranktrack._journal.rank_curves import (
    MOST_WHOLE_RANKS,
    QUANTITIES,
    CurveFile,
    RankCurves,
    Values,
    curve_files,
)

_JSON_POINTS = 1000
_WIDTH_BESIDE_CURVES = 40
"""The ranks, the two latest values and the gaps take at most about this many columns."""
_LEAST_SPAN = 4.0
"""The highest bar is at least so many times the lowest, so that noise looks flat."""
_LEAST_EXCESS = 0.5
_FURTHER_BY = 4
"""A rank stands out if it rose above the median by this share, and so many times as far as most ranks did."""
_SIGNS = "▁▂▃▄▅▆▇█x·"
_ASCII_SIGNS = "_.:-=+*#x "
"""After the eight bars come the signs for a loss that was not finite, and for a value that is not known."""


class CurveRow(NamedTuple):
    label: Text
    ranks: Sequence[int]


def read_latest(run: RunDetails, width: int) -> RankCurves | None:
    """Reads the curves of the last attempt's main optimizer, with as many points as fit `width` twice."""
    watched = run.ranks.watched if run.ranks else None
    for file in reversed(curve_files(run.folder)):
        if watched and (file.began, file.optimizer) == (watched.began, watched.optimizer):
            with contextlib.suppress(OSError):
                curves = file.read(run.folder, min(max((width - _WIDTH_BESIDE_CURVES) // 2, 4), 60))
                return curves if len(curves.steps) else None
    return None


def standing_out(curves: RankCurves) -> list[int]:
    """Returns the ranks whose loss or step time has risen far above the others', the furthest first."""
    found: list[int] = []
    for excess in _excesses(curves):
        known = np.sort(excess[~np.isnan(excess)])
        if len(known):
            limit = max(_LEAST_EXCESS, _FURTHER_BY * float(known[(len(known) - 1) // 2]))
            found += np.argsort(-excess)[: np.count_nonzero(excess > limit)].tolist()
    return list(dict.fromkeys(found))


def _excesses(curves: RankCurves) -> Values:
    """Returns for each quantity and rank by what share of the median it has been above that, at most."""
    median = curves.median[:, None]
    with np.errstate(all="ignore"):
        excesses: Values = np.fmax.reduce((curves.values - median) / np.abs(median), 2, initial=np.nan)
    return excesses


def table(
    curves: RankCurves, watched: WatchedSteps, rows: Sequence[CurveRow], *, ascii_only: bool
) -> list[Text]:
    """Returns a title, and the rows below one for the median. A row of several ranks has their highest."""
    signs = _ASCII_SIGNS if ascii_only else _SIGNS
    latest = [watched.latest_of(rank) for rank in range(watched.world_size)]
    headings = ["RANK"]
    columns = [[Text("median", "dim"), *(row.label for row in rows)]]
    for quantity, heading in enumerate(["LOSS", "STEP TIME"]):
        of_rank = [step.seconds if quantity else step.loss for step in latest]
        known = sorted((value for value in of_rank if value is not None), key=_nonfinite_last)
        if not known:
            continue
        figures: list[float | None] = [known[(len(known) - 1) // 2]]
        lines = [curves.median[quantity]]
        for row in rows:
            own = (of_rank[rank] for rank in row.ranks)
            figures.append(
                max((value for value in own if value is not None), key=_nonfinite_last, default=None)
            )
            stored = [rank for rank in row.ranks if rank < curves.values.shape[1]]
            lines.append(np.fmax.reduce(curves.values[quantity, stored], initial=np.nan))
        unit = "s" if quantity else ""
        headings += [heading, ""]
        columns.append([Text("-" if value is None else f"{value:.4g}{unit}") for value in figures])
        columns.append([Text("".join(signs[level] for level in line)) for line in _levels(np.array(lines))])

    texts = [[Text(heading, "bold") for heading in headings], *map(list, zip(*columns, strict=True))]
    if len(latest) == 1:
        del texts[1]
    widths = grid.natural_widths(texts)
    last_step = max(step.step or 0 for step in latest)
    of_optimizer = f" of optimizer {watched.optimizer}" if watched.optimizer else ""
    title = Text(
        f"each rank's own, now and at its peaks in optimizer steps 1 to {last_step:,}{of_optimizer}", "dim"
    )
    return [title, *(grid.aligned(of_row, widths, numbers=(1, 3)) for of_row in texts)]


def _nonfinite_last(value: float) -> float:
    return value if math.isfinite(value) else math.inf


def _levels(lines: Values) -> list[list[int]]:
    """Returns each value's index among the signs. All share one scale, which is logarithmic if it can be."""
    is_finite = np.isfinite(lines)
    heights = lines[is_finite].astype(float)
    least_span = np.finfo(float).tiny
    if (heights > 0).all():
        heights = np.log(heights)
        least_span = np.log(_LEAST_SPAN)
    heights -= heights.min(initial=np.inf)
    levels = np.where(np.isnan(lines), 9, 8)
    levels[is_finite] = np.round(7 * heights / heights.max(initial=least_span))
    found: list[list[int]] = levels.tolist()
    return found


def as_json(run: RunDetails) -> list[dict[str, Any]]:
    """Returns the curves of every attempt and optimizer."""
    return [_file_as_json(run, file) for file in curve_files(run.folder)]


def _file_as_json(run: RunDetails, file: CurveFile) -> dict[str, Any]:
    curves = file.read(run.folder, _JSON_POINTS)
    fields: dict[str, Any] = {
        "began": file.began / 1000,
        "optimizer": file.optimizer,
        "steps": curves.steps.tolist(),
        "logged_steps": [None if math.isnan(step) else int(step) for step in curves.logged_steps.tolist()],
        "times": [None if math.isnan(time) else time for time in curves.times.tolist()],
    }
    suspects = [rank for rank in run.suspect_ranks if rank < file.world_size][: MOST_WHOLE_RANKS // 2]
    for quantity, excess in enumerate(_excesses(curves)):
        ranks = list(dict.fromkeys([*suspects, *np.argsort(-excess).tolist()]))[:MOST_WHOLE_RANKS]
        fields[QUANTITIES[quantity]] = {
            "low": _numbers(curves.low[quantity]),
            "median": _numbers(curves.median[quantity]),
            "high": _numbers(curves.high[quantity]),
            "ranks": [
                {"rank": rank, "values": _numbers(curves.values[quantity, rank])} for rank in sorted(ranks)
            ],
        }
    return fields


def _numbers(values: Values) -> list[float | str | None]:
    return [None if math.isnan(value) else terminal.json_number(value) for value in values.tolist()]
