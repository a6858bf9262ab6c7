"""The parts that `show` and its live view have in common."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.text import Text

from ranktrack._cli import curves
from ranktrack._cli.curves import Curve
from ranktrack._cli.render import findings, terminal
from ranktrack._cli.render.charts import Plots
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.read import scanning
from ranktrack._journal.read.scanning import Extents
from ranktrack._model.records import Histogram, TrackerError

MOST_ROWS = 50
_HEADERS = "METRIC", "LAST", "STEP", "MIN", "MAX", "BEST", "STEP"


def more_note(keys: Sequence[str], shown: int = MOST_ROWS) -> list[Text]:
    left = len(keys) - shown
    return [Text(f"and {left} more: choose with --metric", "dim")] if left > 0 else []


def findings_section(report: RunDetails, width: int, height: int) -> list[Text]:
    """A title, and up to `height` lines."""
    title = Text.assemble(("FINDINGS", "bold"), ("  `ranktrack why` has the evidence", "dim"))
    return [title, *findings.finding_lines(report, width, height, in_full=False)] if report.findings else []


def metric_section(
    report: RunDetails, keys: Sequence[str], width: int, height: int | None = None, first: Sequence[str] = ()
) -> list[Text]:
    """With `height`, long keys are cut and not folded. If not all keys fit, those in `first` are kept."""
    if not keys:
        return [Text("no metrics yet" if report.overview.status == "running" else "no metrics", "dim")]
    count = MOST_ROWS if height is None else height - 1 - (len(keys) >= height)
    kept = set(list(dict.fromkeys([*first, *keys[:count]]))[:count])
    rows = [_row(key, curve) for key, curve in report.curves([key for key in keys if key in kept]).items()]
    return [*terminal.columns(_HEADERS, rows, width, fold=height is None), *more_note(keys, count)]


def chosen_plots(report: RunDetails, patterns: Sequence[str]) -> Plots:
    keys = curves.shown_keys(report.keys, patterns, report.own_keys)
    # An x axis, such as the epoch, makes a dull curve.
    keys = [key for key in keys if patterns or key not in report.axes] or keys
    plotted = curves.plotted_keys(keys, patterns, report.own_keys)
    return {key: {0: curve} for key, curve in report.curves(plotted).items()}


def drawable(plots: Plots) -> Plots:
    return {key: of_runs for key, of_runs in plots.items() if of_runs[0].count > 1}


def _row(key: str, curve: Curve) -> list[Text]:
    last, low, high, best = (
        Text(terminal.number(found.value) if found else "-")
        for found in (curve.last, curve.min, curve.max, curve.best)
    )
    at_last, at_best = (Text(str(found.step) if found else "-", "dim") for found in (curve.last, curve.best))
    return [terminal.line(key), last, at_last, low, high, best, at_best]


# MERGED from histograms: Each key's latest histogram, in one line.


_HISTOGRAM_HEADERS = "HISTOGRAM", "STEP", "COUNT", "MIN", "MEDIAN", "MAX", "SHAPE"
_BARS, _ASCII_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*%#"


def histogram_section(
    report: RunDetails, extents: Extents, patterns: Sequence[str], width: int, *, ascii_only: bool
) -> list[Text]:
    """Only those that `patterns` ask for are sought through the whole of a long journal."""
    keys = curves.matching_keys(extents.histogram_steps, patterns)
    if not keys:
        return []
    some = keys[:MOST_ROWS]
    found = scanning.last_histograms(report.replay, some, math.inf if patterns else scanning.NEARBY)
    bars = _ASCII_BARS if ascii_only else _BARS
    bins = min(max(8, width // 6), 40)
    rows = []
    for key in some:
        step, histogram = found.get(
            key, ("-" if extents.with_abandoned else extents.histogram_steps[key], None)
        )
        name = terminal.line(key)
        figures = [""] * 5
        if histogram:
            median = float(f"{histogram.quantile(0.5):.3g}")  # it is known to 1%
            values = histogram.min, median, histogram.max
            numbers = [terminal.number(value) if histogram.count else "-" for value in values]
            figures = [str(histogram.count), *numbers, sparkline(histogram, bins, bars)]
            missing = histogram.nans + histogram.infinities
            if missing:
                name.append(f" ({missing} NaN or inf)", "red")
        rows.append([name, Text(str(step), "dim"), *map(Text, figures)])
    hint = (
        "those without figures were abandoned"
        if patterns
        else "older ones have figures when chosen with --metric"
    )
    older = [Text(hint, "dim")] * (len(found) < len(some))
    return [*terminal.columns(_HISTOGRAM_HEADERS, rows, width), *more_note(keys), *older]


def sparkline(histogram: Histogram, bins: int, bars: str = _BARS) -> str:
    """Equal bins from its lowest value to its highest. Only an empty one is blank."""
    counts = np.zeros(bins)
    if histogram.count:
        edges = np.array(histogram.edges) / 2  # so that no difference overflows
        span = edges[-1] - edges[0]
        places = (edges - edges[0]) / span if span else np.full(len(edges), 0.5)
        # A bucket is spread over the bins that it covers. One without width falls into one bin.
        below = np.interp(np.arange(1, bins) / bins - 1e-12, places, np.cumsum([0, *histogram.counts]))
        counts = np.diff([0, *below.round(), histogram.count])
    levels = np.ceil(counts / max(counts.max(), 1) * (len(bars) - 1)).astype(int)
    return "".join(bars[level] for level in levels)


# MERGED from tables: A run's tables: their sizes, and the latest rows of one.


_CELL_LINES = 20
_LONGEST_NAME = 24


def table_section(extents: Extents, patterns: Sequence[str], width: int) -> list[Text]:
    keys = curves.matching_keys(extents.row_counts, patterns)
    rows = [
        [terminal.line(key), Text(str(extents.row_counts[key])), Text(str(extents.table_steps[key]), "dim")]
        for key in keys[:MOST_ROWS]
    ]
    hint = (
        "--table KEY shows the latest rows"
        + "; these figures count abandoned ones too" * extents.with_abandoned
    )
    lines = terminal.columns(("TABLE", "ROWS", "STEP"), rows, width)
    return [*lines, *more_note(keys), Text(hint, "dim")] if keys else []


def print_rows(report: RunDetails, key: str, count: int, as_json: bool) -> None:
    if key not in (logged := report.replay.contents.row_counts):
        some = terminal.line(", ".join(sorted(logged)[:10]) or "none")
        raise TrackerError(f"the run has no table {key!r}. Among those logged: {some}")
    rows = scanning.last_rows(report.replay, key, count)
    if as_json:
        terminal.print_json([terminal.json_value(row) for row in rows])
        return
    console = terminal.console()
    extents = scanning.extents(report.replay)
    about = f"  the last {len(rows)} of {extents.row_counts.get(key, 0)} rows"
    about += ", counting abandoned ones" * extents.with_abandoned
    title = Text.assemble(terminal.line(key, "bold"), (about, "dim"))
    console.print(Text("\n").join([title, *(_grid(rows, console.width) or _records(rows, console.width))]))


def _grid(rows: Sequence[dict[str, Any]], width: int) -> list[Text]:
    """A line for each row, or nothing if that does not fit."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [{name: terminal.line(name, "bold") for name in names}]
    lines += [{name: terminal.line(terminal.cell(row.get(name, ""))) for name in names} for row in rows]
    widths = {name: max(line[name].cell_len for line in lines) for name in names}
    if sum(widths.values()) + 2 * (len(names) - 1) > width:
        return []
    numbers = [name for name in names if all(isinstance(row.get(name), int | float | None) for row in rows)]
    return [Text(), *terminal.aligned(lines, widths, 2, numbers)]


def _records(rows: Sequence[dict[str, Any]], width: int) -> Iterator[Text]:
    """A paragraph for each row, for long texts such as completions."""
    longest = max((terminal.line(name).cell_len for row in rows for name in row), default=0)
    margin = min(longest, _LONGEST_NAME, width // 3) + 2
    room = max(1, width - margin)
    for row in rows:
        yield from [Text(), Text(f"step {row['step']}, rank {row['rank']}", "bold")]
        for name, value in list(row.items())[2:]:
            whole = terminal.cell(value)
            start = whole[: _CELL_LINES * room]
            lines = [part for text in start.split("\n") for part in terminal.folded(text, room)]
            if len(lines) > _CELL_LINES or start != whole:
                lines[_CELL_LINES - 1 :] = [Text(f"--json has all {len(whole):,} characters", "dim")]
            label = terminal.line(name, "dim", max(1, margin - 2))
            for line in lines:
                yield Text.assemble(label, " " * (margin - label.cell_len), line)
                label = Text()
