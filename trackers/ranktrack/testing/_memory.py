"""`Stored`, which describes what a backend holds for one run, and a backend that holds it in memory."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ranktrack._model.records import (
    Annotation,
    Artifact,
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
)
from ranktrack.backends._files import files_in


@dataclass(kw_only=True)
class Stored:
    """What a backend holds for one run."""

    name: str | None = None
    project: str | None = None
    tags: list[str] = field(default_factory=list)
    status: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    """The latest value of each param."""
    provenance: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    times: dict[str, list[float]] = field(default_factory=dict)
    """The time of each point in `metrics`."""
    console: str = ""
    artifacts: dict[str, bytes] = field(default_factory=dict)
    """The latest content of each file. Those in a folder are named `<artifact>/<path>`."""
    images: dict[str, list[tuple[int, bytes]]] = field(default_factory=dict)
    """The step and the PNG file of each image, by its key."""
    texts: dict[str, str] = field(default_factory=dict)
    group: str | None = None
    notes: str | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    """The latest value of each key that was annotated."""
    axes: dict[str, str] = field(default_factory=dict)
    """The x axis of each pattern that has one."""
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    histograms: dict[str, dict[int, Histogram]] = field(default_factory=dict)
    """The latest histogram of each key and step."""
    media: dict[str, list[tuple[int, bytes]]] = field(default_factory=dict)
    captions: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    """The step and the caption of each image or other media that has one, by its key."""
    references: dict[str, str] = field(default_factory=dict)
    findings: dict[str, bool] = field(default_factory=dict)
    """The latest text of each finding, and whether it is resolved."""


class MemoryBackend(Stored):
    """A backend for tests.

    Pass one to `make_tracker`, and after `finish` look at its fields from `Stored`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._destination = uuid.uuid4().hex
        self._findings: dict[str, Finding] = {}

    def destination(self, info: RunInfo) -> str:
        """Returns a name that no other instance has, so that each gets the whole run."""
        return self._destination

    def open(self, info: RunInfo) -> None:
        self.name = info.name
        self.project = info.project
        self.group = info.group
        self.status = "running"
        self.tags = [tag for tag in self.tags if tag not in info.removed_tags]
        self._annotate(info.tags, info.notes)

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            match record:
                case Point():
                    self.metrics.setdefault(record.key, []).append((record.step, record.value))
                    self.times.setdefault(record.key, []).append(record.time)
                case Params():
                    for name in record.dropped:
                        self.params.pop(name, None)
                    self.params.update(record.values)
                case Provenance():
                    self.provenance.update(record.values)
                case Console():
                    self.console += record.text
                case Artifact():
                    self._replace(PurePosixPath(record.name), record.path)
                case Image() | Media():
                    files = self.images if isinstance(record, Image) else self.media
                    files.setdefault(record.key, []).append((record.step, record.path.read_bytes()))
                    if record.caption:
                        self.captions.setdefault(record.key, []).append((record.step, record.caption))
                case Text():
                    self.texts[record.name] = record.text
                case Reference():
                    self.references[record.name] = record.uri
                case Rows():
                    self.tables.setdefault(record.key, []).extend(map(dict, record.rows))
                case Distribution():
                    self.histograms.setdefault(record.key, {})[record.step] = record.histogram
                case MetricDefinition(x=str(x)):
                    self.axes[record.pattern] = x
                case Annotation():
                    self._annotate(record.tags, record.notes)
                    self.summary.update(record.summary)
                case Notice():
                    self._findings[record.id] = record.finding
                    self.findings = {each.text: each.resolved for each in self._findings.values()}

    def flush(self) -> None:
        pass

    def close(self, status: Status) -> None:
        self.status = status

    def _annotate(self, tags: Sequence[str], notes: str | None) -> None:
        self.tags = list(dict.fromkeys([*self.tags, *tags]))
        self.notes = self.notes if notes is None else notes

    def _replace(self, name: PurePosixPath, path: Path) -> None:
        """Replaces all files of the artifact `name` by those at `path`."""
        for old in [file for file in self.artifacts if PurePosixPath(file).is_relative_to(name)]:
            del self.artifacts[old]
        for file in files_in(path):
            self.artifacts[str(name / file.relative_to(path))] = file.read_bytes()
