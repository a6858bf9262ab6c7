"""Groups points into the rows in which W&B and TensorBoard store them."""

from __future__ import annotations

import bisect
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ranktrack._model.records import (
    Annotation,
    Distribution,
    Finding,
    Histogram,
    MetricDefinition,
    Notice,
    Point,
    Text,
)
from ranktrack.backends._names import digest, shorten
from ranktrack.backends._text import as_text

SAME_MOMENT = 0.1
"""Seconds by which a point's time may differ from that of its row."""


class PointRow(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


def group_into_rows(points: Iterable[Point], keys: Mapping[str, str]) -> list[PointRow]:
    """One row per step where possible, under the names in `keys`. Each key's points stay in order."""
    found: list[PointRow] = []
    row_of_step: dict[int, int] = {}
    row_of_key: dict[str, int] = {}
    for point in points:
        index = row_of_step.get(point.step, -1)
        if index <= row_of_key.get(point.key, -1) or abs(point.time - found[index].time) > SAME_MOMENT:
            index = row_of_step[point.step] = len(found)
            found.append(PointRow(point.step, point.time, {}))
        found[index].values[keys[point.key]] = point.value
        row_of_key[point.key] = index
    return found


# MERGED from _annotations: Summaries and x axes, for the vendors that have only metrics and named texts to
# keep them in.


def summary_points(record: Annotation) -> list[Point]:
    """The numbers. All are at step 0, because a list of runs shows the latest value of the highest step.

    The prefix keeps a final value out of the curve of a metric with the same key.
    """
    return [
        Point(
            key=key if key.endswith((".best", ".last")) else f"summary/{key}",
            step=0,
            value=float(x),
            time=record.time,
        )
        for key, x in record.summary.items()
        if _is_number(x)
    ]


def summary_texts(record: Annotation) -> dict[str, str]:
    return {f"summary.{key}": as_text(x) for key, x in record.summary.items() if not _is_number(x)}


def axis_texts(record: MetricDefinition) -> dict[str, str]:
    """The pattern is in the value, since a name cannot hold a `*`."""
    if not record.x:
        return {}
    axis = {shorten(record.pattern, 400): shorten(record.x, 400)}
    return {f"x_axis.{digest(record.pattern)}": json.dumps(axis, ensure_ascii=False)}


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**1000)


# MERGED from _histograms: Smaller forms of a histogram, which may have thousands of buckets.


BINS = 64


def coarsened(histogram: Histogram) -> tuple[list[float], list[int]]:
    """Edges and counts of at most `BINS` bins of about one width. No bucket is split, so counts are exact."""
    edges = histogram.edges
    counts = histogram.counts
    if len(counts) <= BINS:
        return list(edges), list(counts)
    wanted = (edges[0] * (1 - n / BINS) + edges[-1] * (n / BINS) for n in range(1, BINS))
    cuts = sorted({0, len(counts), *(min(bisect.bisect_left(edges, x), len(counts)) for x in wanted)})
    return [edges[cut] for cut in cuts], [sum(counts[a:b]) for a, b in itertools.pairwise(cuts)]


def histogram_scalars(record: Distribution, *, is_drawn: bool) -> list[Point]:
    """What stands in for the histogram; or where the vendor draws it, what the drawing leaves out."""
    histogram = record.histogram
    values: dict[str, float] = {}
    if not (is_drawn and histogram.count):
        values["count"] = histogram.count
    if histogram.count and not is_drawn:
        values |= {"min": histogram.min, "max": histogram.max, "mean": histogram.sum / histogram.count}
        values |= {name: histogram.quantile(q) for name, q in {"p05": 0.05, "p50": 0.5, "p95": 0.95}.items()}
    nonfinite = histogram.nans + histogram.infinities
    if nonfinite:
        values["nonfinite"] = nonfinite
    return [
        Point(key=f"{record.key}/histogram.{name}", step=record.step, value=float(value), time=record.time)
        for name, value in values.items()
    ]


# MERGED from _findings: What a finding becomes where there are only tags and texts.


FINDING_TAG_PREFIX = "finding:"


def finding_text(finding: Finding) -> str:
    return "Resolved: " * finding.resolved + finding.text


def alert_id(record: Notice | Text) -> str:
    """The same when a record is delivered again. The time tells apart two with one id or name."""
    if isinstance(record, Text):
        return f"text {digest(record.name)} {record.time}"
    return f"{record.id} {record.finding.time}"


class FindingTracker:
    """The run has the tag `finding:<kind>` for as long as a finding of that kind is unresolved."""

    def __init__(self) -> None:
        self._unresolved: dict[str, set[str]] = {}
        self._names: dict[str, str] = {}

    def tag(self, notice: Notice) -> tuple[str, bool]:
        """The tag of this finding's kind, and whether the run should have it now."""
        ids = self._unresolved.setdefault(notice.finding.kind, set())
        (ids.discard if notice.finding.resolved else ids.add)(notice.id)
        return FINDING_TAG_PREFIX + notice.finding.kind, bool(ids)

    def text(self, notice: Notice) -> Text:
        """Named after the place and the suspect, so that a pause in each epoch stays one text."""
        finding = notice.finding
        parts = finding.kind, finding.key or finding.where, finding.ranks and f"rank{finding.ranks[0]}"
        name = "-".join(re.sub(r"[^A-Za-z0-9]+", "_", part)[:60] for part in parts if part)
        name = self._names.setdefault(notice.id, name)
        return Text(name=f"findings/{name}", text=finding_text(finding), time=notice.time)


def retagged(tags: Iterable[str], tag: str, is_wanted: bool) -> list[str]:
    return list(dict.fromkeys([*tags, tag])) if is_wanted else [each for each in tags if each != tag]
