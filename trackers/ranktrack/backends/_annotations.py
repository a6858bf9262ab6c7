"""Summaries and x axes, for the vendors that have only metrics and named texts to keep them in."""

from __future__ import annotations

import json

from ranktrack._model.records import Annotation, MetricDefinition, Point
from ranktrack.backends._names import digest, shorten
from ranktrack.backends._text import as_text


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
