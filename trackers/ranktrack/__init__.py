"""Rank-aware experiment tracking for distributed PyTorch."""

from ranktrack._api.factory import make_tracker
from ranktrack._api.protocol import Tracker
from ranktrack._journal.run import Run, list_runs, read_run
from ranktrack._journal.search import search_runs
from ranktrack._model.records import (
    Annotation,
    Artifact,
    Backend,
    Console,
    Distribution,
    Finding,
    Histogram,
    Image,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Provenance,
    Record,
    Reference,
    Rows,
    RunInfo,
    Status,
    Text,
    TrackerError,
)

__all__ = [
    "Annotation",
    "Artifact",
    "Backend",
    "Console",
    "Distribution",
    "Finding",
    "Histogram",
    "Image",
    "Media",
    "MetricDefinition",
    "Notice",
    "Params",
    "Point",
    "Provenance",
    "Record",
    "Reference",
    "Rows",
    "Run",
    "RunInfo",
    "Status",
    "Text",
    "Tracker",
    "TrackerError",
    "list_runs",
    "make_tracker",
    "read_run",
    "search_runs",
]
