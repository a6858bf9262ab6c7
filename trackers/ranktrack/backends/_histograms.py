"""Smaller forms of a histogram, which may have thousands of buckets."""

from __future__ import annotations

import bisect
import itertools

from ranktrack._model.records import Distribution, Histogram, Point

BINS = 64


def coarsened(histogram: Histogram) -> tuple[list[float], list[int]]:
    """Edges and counts of at most `BINS` bins of about one width. No bucket is split, so counts are exact."""
    edges, counts = histogram.edges, histogram.counts
    if len(counts) <= BINS:
        return list(edges), list(counts)
    wanted = (edges[0] * (1 - n / BINS) + edges[-1] * (n / BINS) for n in range(1, BINS))
    cuts = sorted({0, len(counts), *(min(bisect.bisect_left(edges, x), len(counts)) for x in wanted)})
    return [edges[cut] for cut in cuts], [sum(counts[a:b]) for a, b in itertools.pairwise(cuts)]


def scalars(record: Distribution, *, is_drawn: bool) -> list[Point]:
    """What stands in for the histogram; or where the vendor draws it, what the drawing leaves out."""
    histogram = record.histogram
    values: dict[str, float] = {}
    if not (is_drawn and histogram.count):
        values["count"] = histogram.count
    if histogram.count and not is_drawn:
        values |= {"min": histogram.min, "max": histogram.max, "mean": histogram.sum / histogram.count}
        values |= {name: histogram.quantile(q) for name, q in {"p05": 0.05, "p50": 0.5, "p95": 0.95}.items()}
    if nonfinite := histogram.nans + histogram.infinities:
        values["nonfinite"] = nonfinite
    return [
        Point(key=f"{record.key}/histogram.{name}", step=record.step, value=float(value), time=record.time)
        for name, value in values.items()
    ]
