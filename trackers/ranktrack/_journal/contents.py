"""What a journal's entries add up to, but for the points."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
from typing_extensions import assert_never

from ranktrack._journal import files
from ranktrack._journal.metrics import SavedPoints
from ranktrack._model.endings import Verdict
from ranktrack._model.entries import (
    AnnotationEntry,
    ArtifactEntry,
    BestEntry,
    Cause,
    ConsoleEntry,
    DefinitionEntry,
    EndEntry,
    Entry,
    FindingEntry,
    HistogramEntry,
    ImageEntry,
    LabelsEntry,
    LastEntry,
    MediaEntry,
    ParamsEntry,
    ProvenanceEntry,
    ReferenceEntry,
    RewindEntry,
    RowsEntry,
    StartEntry,
    Tables,
    TextEntry,
    annotated,
)
from ranktrack._model.history import Attempt
from ranktrack._model.records import Status


class Contents(msgspec.Struct):
    """Of the journal as far as `offset`. A `Replay` fills it, and the index saves it as it is."""

    offset: int = 0
    params: dict[str, Any] = {}
    provenance: dict[str, str] = {}
    texts: dict[str, str] = {}
    artifacts: list[tuple[ArtifactEntry, int]] = []
    """Each with where it ends in the journal."""
    images: dict[str, list[ImageEntry]] = {}
    """Those that survive, as for `media`."""
    media: dict[str, list[MediaEntry]] = {}
    new_files: set[str] = set()
    """The paths of the last attempt's images and media, which its own rewinds leave alone."""
    references: dict[str, str] = {}
    definitions: list[DefinitionEntry] = []
    annotated: dict[str, Any] = {}
    """Values are as `cells.stored` makes them."""
    row_counts: dict[str, int] = {}
    table_steps: dict[str, int] = {}
    """Each table's highest step, as `histogram_steps` has each histogram's. They may be abandoned."""
    histogram_steps: dict[str, int] = {}
    findings: dict[str, FindingEntry] = {}
    attempts: list[Attempt] = []
    """In order, with when each began and ended, and how far it survives."""
    start: StartEntry | None = None
    """Of the last attempt, as are `causes` and `end`."""
    causes: list[Cause] = []
    end: EndEntry | None = None
    time: float = 0.0
    """The latest of any entry."""
    damaged: list[tuple[int, int]] = []
    """Where each line that was skipped begins and ends."""
    metrics: SavedPoints = msgspec.field(default_factory=SavedPoints)
    """As of the index. The present state is `Replay.metrics`."""

    def add(self, entry: Entry, end: int) -> None:
        """`end` is where the entry ends in the journal."""
        time = entry.us[-1] / 1e6 if isinstance(entry, Tables) else entry.time
        self.offset, self.time = end, max(self.time, time)
        match entry:
            case StartEntry():
                self.start, self.causes, self.end = entry, [], None
                self.new_files = set()
                self.attempts.append(Attempt(time, time, entry.inherited))
            case LabelsEntry():
                self.start = StartEntry(**msgspec.structs.asdict(entry))
            case EndEntry():
                self.end = entry
                for attempt in self.attempts[-1:]:
                    attempt.status = entry.status
            case RewindEntry():
                self.rewind(entry.step)
            case Cause():
                self.causes.append(entry)
            case FindingEntry():
                self.findings[entry.id] = entry
            case ParamsEntry():
                self.params.update(entry.values)
            case ProvenanceEntry():
                self.provenance.update(entry.values)
            case TextEntry():
                self.texts[entry.name] = entry.text
            case ArtifactEntry():
                self.artifacts.append((entry, end))
            case ImageEntry():
                self.images.setdefault(entry.key, []).append(entry)
                self.new_files.add(entry.path)
            case MediaEntry():
                self.media.setdefault(entry.key, []).append(entry)
                self.new_files.add(entry.path)
            case ReferenceEntry():
                self.references[entry.name] = entry.uri
            case DefinitionEntry():
                self.definitions.append(entry)
            case AnnotationEntry():
                self.annotated.update(entry.summary)
                self.start = self.start and annotated(self.start, entry)
            case RowsEntry():
                self.row_counts[entry.key] = entry.offset + len(entry.rows)
                step = entry.step or 0
                self.table_steps[entry.key] = max(step, self.table_steps.get(entry.key, step))
            case HistogramEntry():
                # They are not written in the order of their steps.
                step = entry.step or 0
                self.histogram_steps[entry.key] = max(step, self.histogram_steps.get(entry.key, step))
            case Tables() | ConsoleEntry() | BestEntry() | LastEntry():
                pass  # `Replay` keeps the points, and finds the rest on demand
            case _:
                assert_never(entry)
        if self.attempts and time > self.attempts[-1].ended:
            self.attempts[-1].ended = time

    def rewind(self, step: int) -> None:
        for attempt in self.attempts[:-1]:
            attempt.kept_to = step if attempt.kept_to is None else min(attempt.kept_to, step)
        by_key: list[list[Any]] = [*self.images.values(), *self.media.values()]
        for entries in by_key:
            entries[:] = [entry for entry in entries if entry.step <= step or entry.path in self.new_files]

    def cause(self, writer_is_alive: bool) -> Cause | None:
        verdict = Verdict()
        for cause in self.causes:
            verdict.add(cause)
        has_died = not (self.end or writer_is_alive)
        return verdict.if_writer_died(self.time) if has_died else verdict.first

    def status(self, writer_is_alive: bool) -> Status:
        if self.end:
            return self.end.status
        cause = None if writer_is_alive else self.cause(writer_is_alive)
        return cause.status if cause else "running"

    def artifact_paths(self, folder: Path) -> dict[str, Path]:
        """The latest copy that exists under each name."""
        found: dict[str, Path | None] = dict.fromkeys(entry.name for entry, _ in self.artifacts)
        for entry, _ in reversed(self.artifacts):
            found[entry.name] = found[entry.name] or files.locate(folder, entry)
        return {name: path for name, path in found.items() if path}
