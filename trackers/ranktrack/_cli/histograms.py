"""Each key's latest histogram, in one line."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from rich.text import Text

from ranktrack._cli import curves, sections, terminal
from ranktrack._cli.report import Report
from ranktrack._journal import recent
from ranktrack._journal.recent import Extents
from ranktrack._model.histogram import Histogram

_HEADERS = "HISTOGRAM", "STEP", "COUNT", "MIN", "MEDIAN", "MAX", "SHAPE"
_BARS, _ASCII_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*%#"


def latest(
    report: Report, extents: Extents, patterns: Sequence[str], width: int, *, ascii_only: bool
) -> list[Text]:
    """Only those that `patterns` ask for are sought through the whole of a long journal."""
    if not (keys := curves.matching(extents.histogram_steps, patterns)):
        return []
    some = keys[: sections.MOST_ROWS]
    found = recent.histograms(report.replay, some, math.inf if patterns else recent.NEARBY)
    bars, bins = _ASCII_BARS if ascii_only else _BARS, min(max(8, width // 6), 40)
    rows = []
    for key in some:
        step, histogram = found.get(
            key, ("-" if extents.with_abandoned else extents.histogram_steps[key], None)
        )
        name, figures = terminal.line(key), [""] * 5
        if histogram:
            median = float(f"{histogram.quantile(0.5):.3g}")  # it is known to 1%
            values = histogram.min, median, histogram.max
            numbers = [terminal.number(value) if histogram.count else "-" for value in values]
            figures = [str(histogram.count), *numbers, shape(histogram, bins, bars)]
            if missing := histogram.nans + histogram.infinities:
                name.append(f" ({missing} NaN or inf)", "red")
        rows.append([name, Text(str(step), "dim"), *map(Text, figures)])
    hint = (
        "those without figures were abandoned"
        if patterns
        else "older ones have figures when chosen with --metric"
    )
    older = [Text(hint, "dim")] * (len(found) < len(some))
    return [*terminal.columns(_HEADERS, rows, width), *sections.more(keys), *older]


def shape(histogram: Histogram, bins: int, bars: str = _BARS) -> str:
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
