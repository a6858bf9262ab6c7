"""Rank-aware experiment tracking for distributed PyTorch."""

from ranktrack._api.factory import make_tracker
from ranktrack._api.protocol import Tracker
from ranktrack._journal.run import Run, list_runs, read_run
from ranktrack._model.records import (
    Artifact,
    Backend,
    Console,
    Image,
    Params,
    Point,
    Provenance,
    Record,
    RunInfo,
    Status,
    Text,
    TrackerError,
)

__all__ = [
    "Artifact",
    "Backend",
    "Console",
    "Image",
    "Params",
    "Point",
    "Provenance",
    "Record",
    "Run",
    "RunInfo",
    "Status",
    "Text",
    "Tracker",
    "TrackerError",
    "list_runs",
    "make_tracker",
    "read_run",
]
