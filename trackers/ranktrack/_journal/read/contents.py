"""What a journal's entries add up to, but for the points."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from typing_extensions import assert_never

from ranktrack._journal import files
from ranktrack._journal.read.point_store import SavedPoints
from ranktrack._model.entries import (
    AnnotationEntry,
    ArtifactEntry,
    BestEntry,
    CauseEntry,
    ConfigEntry,
    ConfigLeaf,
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
    NamesEntry,
    ParamsEntry,
    PointBatch,
    ProvenanceEntry,
    ReferenceEntry,
    RewindEntry,
    RowsEntry,
    SourceEntry,
    StartEntry,
    TextEntry,
    WandbStateEntry,
    annotated,
)
from ranktrack._model.history import Attempt, Cut
from ranktrack._model.names import KeyNames, record_key, rekeyed
from ranktrack._model.outcome import Outcome
from ranktrack._model.records import Status

T = TypeVar("T")

_FIRST_FORMAT_WITH_SOURCES = 3


class Contents(msgspec.Struct):
    """Of the journal as far as `offset`. A `Replay` fills it, and the index saves it as it is.

    It has the stored keys. Readers get the copy that `named` makes.
    """

    offset: int = 0
    params: dict[str, Any] = {}
    config: list[ConfigLeaf] | None = None
    """The params that are a W&B config, if the run has had one."""
    wandb_state: dict[str, Any] = {}
    sources: dict[str, SourceEntry] = {}
    names: KeyNames = msgspec.field(default_factory=KeyNames)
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
    causes: list[CauseEntry] = []
    end: EndEntry | None = None
    is_left: bool = False
    """Whether its ranks have gone on to a later run, so that the writer's death is no failure of this one."""
    time: float = 0.0
    """The latest of any entry."""
    damaged: list[tuple[int, int]] = []
    """Where each line that was skipped begins and ends."""
    metrics: SavedPoints = msgspec.field(default_factory=SavedPoints)
    """As of the index. The present state is `Replay.metrics`."""

    def add(self, entry: Entry, end: int) -> None:
        """`end` is where the entry ends in the journal."""
        time = entry.us[-1] / 1e6 if isinstance(entry, PointBatch) else entry.time
        self.offset, self.time = end, max(self.time, time)
        match entry:
            case StartEntry():
                self.start = entry
                self.causes = []
                self.end = None
                self.is_left = False
                self.new_files = set()
                self.attempts.append(Attempt(time, time, entry.inherited, format=entry.format))
            case LabelsEntry():
                self.start = StartEntry(**msgspec.structs.asdict(entry))
                self.is_left = entry.outcome == "finished"
            case EndEntry():
                self.end = entry
                for attempt in self.attempts[-1:]:
                    attempt.status = entry.status
            case RewindEntry():
                self.rewind(entry)
            case CauseEntry():
                self.causes.append(entry)
            case FindingEntry():
                self.findings[entry.id] = entry
            case ParamsEntry():
                self.params.update(entry.values)
                for name in entry.dropped:
                    self.params.pop(name, None)
            case ConfigEntry():
                self.config = entry.leaves
            case WandbStateEntry():
                self.wandb_state = entry.state
            case SourceEntry():
                self.sources[entry.id] = entry
            case NamesEntry():
                self.names.add(entry)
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
            case PointBatch() | ConsoleEntry() | BestEntry() | LastEntry():
                pass  # `Replay` keeps the points, and finds the rest on demand
            case _:
                assert_never(entry)
        if self.attempts and time > self.attempts[-1].ended:
            self.attempts[-1].ended = time

    def rewind(self, entry: RewindEntry) -> None:
        keys = None if entry.keys is None else frozenset(entry.keys)
        for attempt in self.attempts[:-1]:
            attempt.rewind(Cut(entry.step), keys)
        own_cut = None if entry.before is None else Cut(entry.step, entry.before, entry.before_on_ranks)
        if own_cut and self.attempts:
            self.attempts[-1].rewind(own_cut, keys)

        def survives(file: ImageEntry | MediaEntry) -> bool:
            cut = own_cut if file.path in self.new_files else Cut(entry.step)
            return not (cut and cut.abandons(file))

        by_key: list[tuple[str, list[Any]]] = [*self.images.items(), *self.media.items()]
        for key, of_key in by_key:
            if keys is None or key in keys:
                of_key[:] = filter(survives, of_key)

    @property
    def has_keys_without_sources(self) -> bool:
        """Whether an attempt is from before keys said who logged them."""
        return any(attempt.format < _FIRST_FORMAT_WITH_SOURCES for attempt in self.attempts)

    def record_keys(self) -> Iterator[str]:
        """Of all but metrics and params."""
        for by_key in (self.texts, self.images, self.media, self.annotated, self.row_counts):
            yield from by_key
        yield from self.histogram_steps

    def named(self, names: KeyNames) -> Contents:
        """A copy with names in place of the stored keys."""

        def renamed(by_key: Mapping[str, T]) -> dict[str, T]:
            return rekeyed(by_key, lambda key: record_key(key, names.name))

        def renamed_files(by_key: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
            return {
                name: some if not some or some[0].key == name else list(map(names.apply, some))
                for name, some in renamed(by_key).items()
            }

        return msgspec.structs.replace(
            self,
            params=rekeyed(self.params, lambda name: names.name("params", name)),
            texts=renamed(self.texts),
            images=renamed_files(self.images),
            media=renamed_files(self.media),
            definitions=list(map(names.apply, self.definitions)),
            annotated=renamed(self.annotated),
            row_counts=renamed(self.row_counts),
            table_steps=renamed(self.table_steps),
            histogram_steps=renamed(self.histogram_steps),
            findings={id: names.apply(finding) for id, finding in self.findings.items()},
        )

    def cause(self, writer_is_alive: bool) -> CauseEntry | None:
        verdict = Outcome()
        for cause in self.causes:
            verdict.add(cause)
        has_died = not (self.end or writer_is_alive or self.is_left)
        return verdict.if_writer_died(self.time) if has_died else verdict.first

    def status(self, writer_is_alive: bool) -> Status:
        if self.end:
            return self.end.status
        if writer_is_alive:
            return "running"
        cause = self.cause(writer_is_alive)
        return cause.status if cause else "finished"

    def artifact_paths(self, folder: Path) -> dict[str, Path]:
        """The latest copy that exists under each name."""
        found: dict[str, Path | None] = dict.fromkeys(entry.name for entry, _ in self.artifacts)
        for entry, _ in reversed(self.artifacts):
            found[entry.name] = found[entry.name] or files.locate(folder, entry)
        return {name: path for name, path in found.items() if path}
