"""Rank-aware experiment tracking for distributed PyTorch."""

from ranktrack._records import (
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
    "RunInfo",
    "Status",
    "Text",
    "TrackerError",
]
