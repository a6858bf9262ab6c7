"""Turns records into the simpler things that every vendor can store: rows, points, tags and texts.

Few vendors have a place for summaries, x axes, histograms or findings. The stand-ins are defined here once,
so that they have the same names on every vendor.
"""

from __future__ import annotations

import bisect
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ranktrack._model.records import (
    Annotation,
    Artifact,
    Distribution,
    Finding,
    Histogram,
    Input,
    MetricDefinition,
    Notice,
    Point,
    Reference,
    Text,
)
from ranktrack.backends._names import digest, shorten
from ranktrack.backends._text import as_text

SAME_MOMENT = 0.1
"""The seconds by which a point's time may differ from that of its row."""
MOST_BINS = 64
"""The number of bins to which a histogram is reduced. It is W&B's default, and enough for a chart."""
FINDING_TAG_PREFIX = "finding:"
"""A run has the tag `finding:<kind>` for as long as a finding of that kind is unresolved."""
_LONGEST_AXIS_NAME = 400
"""A pattern and its axis, at this many characters each, fit into one of Comet's texts."""
_LONGEST_NAME_PART = 60
"""The characters that each part of a finding's name may have, so that the whole is a valid file name."""
_QUANTILES = {"p05": 0.05, "p50": 0.5, "p95": 0.95}


class PointRow(NamedTuple):
    """The values of several keys at one step, which W&B and TensorBoard store as one row."""

    step: int
    time: float
    values: dict[str, float]


def group_into_rows(points: Iterable[Point], keys: Mapping[str, str]) -> list[PointRow]:
    """Groups points into one row for each step where possible, under the names in `keys`.

    A key that repeats a step, or goes back, begins a new row, so that each key's points stay in order.
    """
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


def summary_points(record: Annotation) -> list[Point]:
    """Returns a summary's numbers as points.

    All are at step 0, because a list of runs shows the latest value of the highest step. The prefix keeps a
    final value out of the curve of a metric with the same key.
    """
    points = []
    for key, value in record.summary.items():
        if _is_number(value):
            name = key if key.endswith((".best", ".last")) else f"summary/{key}"
            points.append(Point(key=name, step=0, value=float(value), time=record.time))
    return points


def summary_texts(record: Annotation) -> dict[str, str]:
    """Returns the values of a summary that are not numbers, as named texts."""
    return {f"summary.{key}": as_text(x) for key, x in record.summary.items() if not _is_number(x)}


def _is_number(value: object) -> bool:
    """Returns whether the value can be stored as a float.

    A bool, or an int beyond a float's range, cannot.
    """
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**1000)


def axis_texts(record: MetricDefinition) -> dict[str, str]:
    """Returns a declared x axis as a named text.

    The pattern is in the value, since a name cannot hold a `*`.
    """
    if not record.x:
        return {}
    axis = {shorten(record.pattern, _LONGEST_AXIS_NAME): shorten(record.x, _LONGEST_AXIS_NAME)}
    return {f"x_axis.{digest(record.pattern)}": json.dumps(axis, ensure_ascii=False)}


def lineage_texts(record: Artifact | Reference | Input) -> dict[str, str]:
    """Returns as named texts which version the aliases stand for, or which version the run has used."""
    if isinstance(record, Input):
        used = f"{record.run_id}/{record.name}:{record.version}"
        return {f"input.{digest(used)}": used}
    if record.version is None or (record.version == "v0" and record.step is None and not record.aliases):
        return {}
    text = record.version if record.step is None else f"{record.version} at step {record.step}"
    return {f"artifact.{record.name}.{alias}": text for alias in ("latest", *record.aliases)}


def under_aliases(record: Artifact | Reference) -> list[Artifact | Reference]:
    """Returns the record under its name and as NAME@ALIAS, for a store in which a name has one version."""
    return [record, *(replace(record, name=f"{record.name}@{alias}") for alias in record.aliases)]


def coarsened(histogram: Histogram) -> tuple[list[float], list[int]]:
    """Returns the edges and counts of at most `MOST_BINS` bins of about equal width.

    A histogram may have thousands of buckets. None of them is split, so the counts stay exact.
    """
    edges = histogram.edges
    counts = histogram.counts
    if len(counts) <= MOST_BINS:
        return list(edges), list(counts)
    boundaries = {0, len(counts)}
    for number in range(1, MOST_BINS):
        share = number / MOST_BINS
        wanted_edge = edges[0] * (1 - share) + edges[-1] * share
        boundaries.add(min(bisect.bisect_left(edges, wanted_edge), len(counts)))
    cuts = sorted(boundaries)
    merged_counts = [sum(counts[start:stop]) for start, stop in itertools.pairwise(cuts)]
    return [edges[cut] for cut in cuts], merged_counts


def histogram_scalars(record: Distribution, *, is_drawn: bool) -> list[Point]:
    """Returns the points that stand in for a histogram.

    If the vendor draws the histogram (`is_drawn`), they are only what the drawing leaves out.
    """
    histogram = record.histogram
    values: dict[str, float] = {}
    if not (is_drawn and histogram.count):
        values["count"] = histogram.count
    if histogram.count and not is_drawn:
        values |= {"min": histogram.min, "max": histogram.max, "mean": histogram.sum / histogram.count}
        values |= {name: histogram.quantile(q) for name, q in _QUANTILES.items()}
    nonfinite = histogram.nans + histogram.infinities
    if nonfinite:
        values["nonfinite"] = nonfinite
    return [
        Point(key=f"{record.key}/histogram.{name}", step=record.step, value=float(value), time=record.time)
        for name, value in values.items()
    ]


class FindingTracker:
    """Remembers the findings that a backend has seen, and gives the tag and the text for each notice."""

    def __init__(self) -> None:
        self._unresolved_ids: dict[str, set[str]] = {}
        """The ids of the unresolved findings, by their kind."""
        self._text_names: dict[str, str] = {}
        """The name of each finding's text, by its id."""

    def tag(self, notice: Notice) -> tuple[str, bool]:
        """Returns the tag of this finding's kind, and whether the run should have it now."""
        ids = self._unresolved_ids.setdefault(notice.finding.kind, set())
        if notice.finding.resolved:
            ids.discard(notice.id)
        else:
            ids.add(notice.id)
        return FINDING_TAG_PREFIX + notice.finding.kind, bool(ids)

    def text(self, notice: Notice) -> Text:
        """Returns the finding as a text.

        It is named after the location and the suspect, so that a pause in each epoch stays one text.
        """
        finding = notice.finding
        suspect = f"rank{finding.ranks[0]}" if finding.ranks else None
        parts = [finding.kind, finding.key or finding.where, suspect]
        name = "-".join(re.sub(r"[^A-Za-z0-9]+", "_", part)[:_LONGEST_NAME_PART] for part in parts if part)
        name = self._text_names.setdefault(notice.id, name)
        return Text(name=f"findings/{name}", text=finding_text(finding), time=notice.time)


def finding_text(finding: Finding) -> str:
    """Returns what a person is shown of a finding."""
    return f"Resolved: {finding.text}" if finding.resolved else finding.text


def alert_id(record: Notice | Text) -> str:
    """Returns an id that stays the same when the record is delivered again, so that nobody is alerted twice.

    The time tells apart two alerts with one id or name.
    """
    if isinstance(record, Text):
        return f"text {digest(record.name)} {record.time}"
    return f"{record.id} {record.finding.time}"


def retagged(tags: Iterable[str], tag: str, is_wanted: bool) -> list[str]:
    """Returns the tags with `tag` added or removed."""
    return list(dict.fromkeys([*tags, tag])) if is_wanted else [each for each in tags if each != tag]
