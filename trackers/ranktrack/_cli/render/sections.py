"""The parts of `ranktrack show`: its findings, metrics, curves, histograms and tables.

The live view uses the first three too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.text import Text

from ranktrack._cli import curves
from ranktrack._cli.curves import Curve, StepValue
from ranktrack._cli.render import findings, grid, terminal
from ranktrack._cli.render.charts import Plots
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.read import scanning
from ranktrack._journal.read.scanning import Extents
from ranktrack._model.records import Histogram

MOST_ROWS = 50
"""A section lists at most this many keys, since a run may have thousands."""
_MOST_CELL_LINES = 20
_WIDEST_LABEL = 24
"""When a table's rows are shown as paragraphs, a cell and its column's name are cut to these sizes."""
_METRIC_HEADINGS = "METRIC", "LAST", "STEP", "MIN", "MAX", "BEST", "STEP"
_HISTOGRAM_HEADINGS = "HISTOGRAM", "STEP", "COUNT", "MIN", "MEDIAN", "MAX", "SHAPE"
_BARS = " ▁▂▃▄▅▆▇█"
_ASCII_BARS = " .:-=+*%#"


def more_note(keys: Sequence[str], shown: int = MOST_ROWS) -> list[Text]:
    """Returns a line that says how many keys were left out, or no line."""
    left_out = len(keys) - shown
    return [Text(f"and {left_out} more: choose with --metric", "dim")] if left_out > 0 else []


def findings_section(run: RunDetails, width: int, height: int) -> list[Text]:
    """Returns a title and up to `height` lines, or nothing if the run has no findings."""
    if not run.findings:
        return []
    title = Text.assemble(("FINDINGS", "bold"), ("  `ranktrack why` has the evidence", "dim"))
    return [title, *findings.finding_lines(run, width, height, in_full=False)]


def metric_section(
    run: RunDetails, keys: Sequence[str], width: int, height: int | None = None, preferred: Sequence[str] = ()
) -> list[Text]:
    """Returns the table of metrics. If not all keys fit, those in `preferred` are kept.

    With `height`, long keys are cut and not folded, so that each takes one line.
    """
    if not keys:
        return [Text("no metrics yet" if run.is_live else "no metrics", "dim")]
    count = MOST_ROWS
    if height is not None:  # The headings take one line, and the note on further keys another.
        count = height - 1 if len(keys) < height else height - 2
    kept = set(list(dict.fromkeys([*preferred, *keys[:count]]))[:count])
    rows = [_metric_row(curve) for curve in run.curves([key for key in keys if key in kept]).values()]
    return [
        *grid.names_and_figures(_METRIC_HEADINGS, rows, width, fold=height is None),
        *more_note(keys, count),
    ]


def _metric_row(curve: Curve) -> list[Text]:
    def value(point: StepValue | None) -> Text:
        return Text(terminal.number(point.value) if point else "-")

    def step(point: StepValue | None) -> Text:
        return Text(str(point.step) if point else "-", "dim")

    last = curve.last
    best = curve.best
    extremes = value(curve.min), value(curve.max)
    return [terminal.line(curve.key), value(last), step(last), *extremes, value(best), step(best)]


def chosen_plots(run: RunDetails, patterns: Sequence[str]) -> Plots:
    """Returns the curves to plot for one run."""
    keys = curves.shown_keys(run.keys, patterns, run.own_keys)
    # An x axis, such as the epoch, makes a dull curve.
    keys = [key for key in keys if patterns or key not in run.axes] or keys
    plotted = curves.plotted_keys(keys, patterns, run.own_keys)
    return {key: {0: curve} for key, curve in run.curves(plotted).items()}


def drawable(plots: Plots) -> Plots:
    """Leaves out the curves with a single point, which the table of metrics already shows."""
    return {key: by_run for key, by_run in plots.items() if by_run[0].count > 1}


def histogram_section(
    run: RunDetails, extents: Extents, patterns: Sequence[str], width: int, *, ascii_only: bool
) -> list[Text]:
    """Returns a line for each key's latest histogram.

    Only the keys that `patterns` ask for are sought through the whole of a long journal.
    """
    keys = curves.matching_keys(extents.histogram_steps, patterns)
    if not keys:
        return []
    shown = keys[:MOST_ROWS]
    found = run.last_histograms(shown, math.inf if patterns else scanning.NEARBY)
    bars = _ASCII_BARS if ascii_only else _BARS
    bins = min(max(8, width // 6), 40)
    rows = []
    for key in shown:
        name = terminal.line(key)
        if key in found:
            step, histogram = found[key]
            step_text = str(step)
            figures = [*histogram_figures(histogram), sparkline(histogram, bins, bars)]
            not_finite = histogram.nans + histogram.infinities
            if not_finite:
                name.append(f" ({not_finite} NaN or inf)", "red")
        else:
            step_text = "-" if extents.with_abandoned else str(extents.histogram_steps[key])
            figures = [""] * 5
        rows.append([name, Text(step_text, "dim"), *map(Text, figures)])

    lines = [*grid.names_and_figures(_HISTOGRAM_HEADINGS, rows, width), *more_note(keys)]
    if len(found) < len(shown):
        if patterns:
            lines.append(Text("those without figures were abandoned", "dim"))
        else:
            lines.append(Text("older ones have figures when chosen with --metric", "dim"))
    return lines


def histogram_figures(histogram: Histogram) -> list[str]:
    if not histogram.count:
        return ["0", "-", "-", "-"]
    median = float(f"{histogram.quantile(0.5):.3g}")  # It is known only to 1%.
    return [str(histogram.count), *map(terminal.number, (histogram.min, median, histogram.max))]


def sparkline(histogram: Histogram, bins: int, bars: str = _BARS) -> str:
    """Draws equal bins from the lowest value to the highest. Only an empty bin is blank."""
    counts = np.zeros(bins)
    if histogram.count:
        edges = np.array(histogram.edges) / 2  # They are halved, so that no difference overflows.
        span = edges[-1] - edges[0]
        scaled_edges = (edges - edges[0]) / span if span else np.full(len(edges), 0.5)
        # A bucket is spread over the bins that it covers. One without width falls into one bin.
        below = np.interp(np.arange(1, bins) / bins - 1e-12, scaled_edges, np.cumsum([0, *histogram.counts]))
        counts = np.diff([0, *below.round(), histogram.count])
    levels = np.ceil(counts / max(counts.max(), 1) * (len(bars) - 1)).astype(int)
    return "".join(bars[level] for level in levels)


def table_section(extents: Extents, patterns: Sequence[str], width: int) -> list[Text]:
    """Returns a line with the size of each of the user's tables."""
    keys = curves.matching_keys(extents.row_counts, patterns)
    if not keys:
        return []
    rows = [
        [terminal.line(key), Text(str(extents.row_counts[key])), Text(str(extents.table_steps[key]), "dim")]
        for key in keys[:MOST_ROWS]
    ]
    hint = "--table KEY shows the latest rows"
    if extents.with_abandoned:
        hint += "; these figures count abandoned ones too"
    return [
        *grid.names_and_figures(("TABLE", "ROWS", "STEP"), rows, width),
        *more_note(keys),
        Text(hint, "dim"),
    ]


def table_rows(rows: Sequence[dict[str, Any]], width: int) -> list[Text]:
    """Returns rows of a user's table: a line for each if that fits, and otherwise a paragraph for each."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[terminal.line(name, "bold") for name in names]]
    cells += [[terminal.line(terminal.cell(row.get(name, ""))) for name in names] for row in rows]
    widths = grid.natural_widths(cells)
    if grid.total_width(widths) > width:
        return list(_row_paragraphs(rows, width))
    numbers = [
        column
        for column, name in enumerate(names)
        if all(isinstance(row.get(name), int | float | None) for row in rows)
    ]
    return [Text(), *(grid.aligned(of_row, widths, numbers) for of_row in cells)]


def _row_paragraphs(rows: Sequence[dict[str, Any]], width: int) -> Iterator[Text]:
    """Gives each cell its own lines, which suits long texts such as completions."""
    longest_name = max((terminal.line(name).cell_len for row in rows for name in row), default=0)
    margin = min(longest_name, _WIDEST_LABEL, width // 3) + grid.GAP
    room = max(1, width - margin)
    for row in rows:
        yield Text()
        yield Text(f"step {row['step']}, rank {row['rank']}", "bold")
        for name, value in list(row.items())[2:]:
            text = terminal.cell(value)
            start = text[: _MOST_CELL_LINES * room]
            lines = terminal.folded(start, room)
            if len(lines) > _MOST_CELL_LINES or start != text:
                lines[_MOST_CELL_LINES - 1 :] = [Text(f"--json has all {len(text):,} characters", "dim")]
            label = terminal.line(name, "dim", max(1, margin - grid.GAP))
            for line in lines:
                yield Text.assemble(label, " " * (margin - label.cell_len), line)
                label = Text()
