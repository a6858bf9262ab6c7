"""Adds up a journal's entries, except for those that are too bulky to hold.

Points go to the `PointStore`. Of rows and histograms only counts and steps are kept, and of the console
nothing, since `scanning` reads those from the journal on demand. `Contents.add` has a case for every kind of
entry.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from typing_extensions import assert_never

from ranktrack._journal import causes, diagnosis_files, files
from ranktrack._journal.read.point_store import SavedPoints
from ranktrack._model.artifacts import Version, next_number
from ranktrack._model.entries import (
    AnnotationEntry,
    ArtifactEntry,
    BestEntry,
    CauseEntry,
    CodeEntry,
    ConfigEntry,
    ConfigLeaf,
    ConsoleEntry,
    DefinitionEntry,
    EndEntry,
    Entry,
    FindingEntry,
    HistogramEntry,
    ImageEntry,
    InputEntry,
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
from ranktrack._model.history import Attempt, Rewind
from ranktrack._model.names import KeyNames, record_key, rekeyed
from ranktrack._model.outcome import Outcome
from ranktrack._model.records import Status
from ranktrack._model.sources import WANDB

T = TypeVar("T")

_FIRST_FORMAT_WITH_SOURCES = 3
"""Earlier formats stored names, with no id of a source in front."""


class AttemptFacts(msgspec.Struct):
    """What the journal says of one attempt, beyond what its `Attempt` has."""

    start: StartEntry
    offset: int
    """The offset at which the line of its `StartEntry` ends."""
    started: float
    """When its tracker was made. That is before its `StartEntry` if a pending run was copied into it."""
    causes: list[CauseEntry] = []
    """Other causes may lie beside the journal. `Contents.causes_of` has both."""
    provenance: dict[str, str] = {}
    code: list[int] = []
    """The offsets from which to read each of its `CodeEntry`s."""
    replaced_params: dict[str, Any] = {}
    """The values that params had before this attempt, for those that it has changed."""
    ranks_moved_on: bool = False
    """Whether the ranks have gone on to a later run, so that the writer's death is no failure of this one."""


class Contents(msgspec.Struct):
    """What a journal holds up to `offset`, under the stored keys. Readers get the copy that `named` makes.

    A `Replay` fills it, and the index saves it as it is. An index with other fields is ignored, so a new
    field needs only a default.
    """

    folder: bytes = b""
    """Where the run is now. `Replay` sets it, so that the causes beside the journal can be found."""
    offset: int = 0
    params: dict[str, Any] = {}
    config: list[ConfigLeaf] | None = None
    """The params that are a W&B config, if the run has had one."""
    wandb_state: dict[str, Any] = {}
    sources: dict[str, SourceEntry] = {}
    names: KeyNames = msgspec.field(default_factory=KeyNames)
    provenance: dict[str, str] = {}
    texts: dict[str, str] = {}
    versions: dict[str, list[Version]] = {}
    """Each artifact's copies and references, including those that are abandoned."""
    inputs: list[tuple[str, str, str]] = []
    """The run's id, the name and the version of each artifact that was used."""
    images: dict[str, list[ImageEntry]] = {}
    """A rewind removes what it abandons from here, and from `media`."""
    media: dict[str, list[MediaEntry]] = {}
    new_files: set[str] = set()
    """The paths of the last attempt's images and media, since a rewind treats its own attempt differently."""
    definitions: list[DefinitionEntry] = []
    annotated: dict[str, Any] = {}
    """The summary values that were set, as `cells.stored` makes them."""
    row_counts: dict[str, int] = {}
    """How many rows each table has. This and the next two fields count what is abandoned too."""
    table_steps: dict[str, int] = {}
    """Each table's highest step."""
    histogram_steps: dict[str, int] = {}
    """Each histogram's highest step."""
    findings: dict[str, FindingEntry] = {}
    attempts: list[Attempt] = []
    facts: list[AttemptFacts] = []
    """There is one for each of the `attempts`."""
    start: StartEntry | None = None
    """This is the last attempt's, as is `end`."""
    end: EndEntry | None = None
    time: float = 0.0
    """The latest time of any entry."""
    damaged: list[tuple[int, int]] = []
    """The offsets at which each skipped line begins and ends."""
    metrics: SavedPoints = msgspec.field(default_factory=SavedPoints)
    """The points as the index had them. Their present state is in `Replay.metrics`."""

    def add(self, entry: Entry, end: int) -> None:
        """Takes in the next entry. `end` is the offset at which its line ends."""
        time = entry.us[-1] / 1e6 if isinstance(entry, PointBatch) else entry.time
        begin = self.offset
        self.offset = end
        self.time = max(self.time, time)
        match entry:
            case StartEntry():
                self._begin_attempt(entry)
            case LabelsEntry():
                self.start = StartEntry(**msgspec.structs.asdict(entry))
                if self.facts:
                    self.facts[-1].start = self.start
                    self.facts[-1].ranks_moved_on = entry.outcome == "finished"
            case EndEntry():
                self.end = entry
                if self.attempts:
                    self.attempts[-1].status = entry.status
            case RewindEntry():
                self.rewind(entry)
            case CauseEntry():
                if self.facts:
                    self.facts[-1].causes.append(entry)
            case FindingEntry():
                self.findings[entry.id] = entry
            case ParamsEntry():
                self._note_replaced_params(entry)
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
                if self.facts:
                    self._add_provenance(self.facts[-1], entry)
            case CodeEntry():
                if self.facts:
                    self.facts[-1].code.append(begin)
            case TextEntry():
                self.texts[entry.name] = entry.text
            case ArtifactEntry() | ReferenceEntry():
                versions = self.versions.setdefault(entry.name, [])
                number = next_number(versions) if entry.version is None else entry.version
                versions.append(Version(entry, number, end))
            case ImageEntry():
                self.images.setdefault(entry.key, []).append(entry)
                self.new_files.add(entry.path)
            case MediaEntry():
                self.media.setdefault(entry.key, []).append(entry)
                self.new_files.add(entry.path)
            case InputEntry():
                self.inputs.append((entry.run, entry.name, entry.version))
            case DefinitionEntry():
                self.definitions.append(entry)
            case AnnotationEntry():
                self.annotated.update(entry.summary)
                if self.start:
                    self.start = annotated(self.start, entry)
            case RowsEntry():
                self.row_counts[entry.key] = entry.offset + len(entry.rows)
                note_highest_step(self.table_steps, entry)
            case HistogramEntry():
                note_highest_step(self.histogram_steps, entry)
            case PointBatch() | ConsoleEntry() | BestEntry() | LastEntry():
                pass
            case _:
                assert_never(entry)
        if self.attempts and time > self.attempts[-1].ended:
            self.attempts[-1].ended = time

    def _note_replaced_params(self, entry: ParamsEntry) -> None:
        for name in entry.values.keys() & self.params.keys() if len(self.facts) > 1 else ():
            if repr(entry.values[name]) != repr(self.params[name]):
                self.facts[-1].replaced_params.setdefault(name, self.params[name])

    def _begin_attempt(self, entry: StartEntry) -> None:
        self.attempts.append(Attempt(entry.time, entry.time, entry.inherited, format=entry.format))
        self.facts.append(AttemptFacts(entry, self.offset, entry.time))
        self.start = entry
        self.end = None
        self.new_files = set()

    def _add_provenance(self, facts: AttemptFacts, entry: ProvenanceEntry) -> None:
        facts.provenance.update(entry.values)
        earliest = self.attempts[-2].ended if len(self.attempts) > 1 else facts.start.started
        facts.started = min(facts.started, max(entry.time, earliest))

    def rewind(self, entry: RewindEntry) -> None:
        """Applies a rewind by the last attempt: adds its cuts, and abandons images, media and versions."""
        rewind = Rewind.of(entry)
        for attempt in self.attempts[:-1]:
            attempt.add_cut(rewind.earlier_cut, rewind.keys)
        if self.attempts and rewind.own_cut:
            self.attempts[-1].add_cut(rewind.own_cut, rewind.keys)

        def survives(file: ImageEntry | MediaEntry) -> bool:
            cut = rewind.cut(file.key, is_own_attempt=file.path in self.new_files)
            return cut is None or not cut.abandons_entry(file)

        for images in self.images.values():
            images[:] = filter(survives, images)
        for media in self.media.values():
            media[:] = filter(survives, media)

        # A writer's purge is only about its own curves, whereas W&B's steps are those of the training.
        if self.facts and entry.source in (None, WANDB):
            for version in itertools.chain.from_iterable(self.versions.values()):
                cut = rewind.earlier_cut if version.end <= self.facts[-1].offset else rewind.own_cut
                if cut and version.entry.step is not None:
                    version.is_abandoned |= cut.abandons(version.entry.step, version.entry.time)

    def named(self, names: KeyNames) -> Contents:
        """Returns a copy with names in place of the stored keys."""

        def renamed(by_key: Mapping[str, T]) -> dict[str, T]:
            return rekeyed(by_key, lambda key: record_key(key, names.name))

        def renamed_files(by_key: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
            by_name = renamed(by_key)
            for name, entries in by_name.items():
                if entries and entries[0].key != name:
                    by_name[name] = list(map(names.apply, entries))
            return by_name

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

    @property
    def has_keys_without_sources(self) -> bool:
        """Whether any attempt has a format whose keys do not say which source logged them."""
        return any(attempt.format < _FIRST_FORMAT_WITH_SOURCES for attempt in self.attempts)

    def record_keys(self) -> Iterator[str]:
        """Yields the keys of all records but metrics and params. A key may come several times."""
        yield from self.texts
        yield from self.images
        yield from self.media
        yield from self.annotated
        yield from self.row_counts
        yield from self.histogram_steps

    def status(self, writer_is_alive: bool) -> Status:
        """Returns the last attempt's status. Without an end entry, that depends on whether it is live."""
        if self.end:
            return self.end.status
        if writer_is_alive:
            return "running"
        cause = self.cause(writer_is_alive)
        return cause.status if cause else "finished"

    def cause(self, writer_is_alive: bool, attempt: int = -1) -> CauseEntry | None:
        """Returns why an attempt has failed or was killed, if it was. `attempt` is an index."""
        outcome = Outcome()
        for cause in self.causes_of(attempt):
            outcome.add(cause)
        if self.has_writer_died(writer_is_alive, attempt):
            return outcome.if_writer_died(self.attempts[attempt].ended if self.attempts else self.time)
        return outcome.first

    def causes_of(self, attempt: int = -1) -> list[CauseEntry]:
        """Returns all causes of the attempt with this index, including those that lie beside the journal."""
        if not self.attempts:
            return []
        stored = self.facts[attempt].causes
        # A rank may crash after its run was closed, or in a later run.
        if not self.folder or self.attempts[attempt].status == "finished":
            return stored
        known = {(cause.rank, cause.time) for cause in stored}
        left = causes.read(Path(os.fsdecode(self.folder)), self.attempts[attempt].began)
        return stored + [cause for cause in left if (cause.rank, cause.time) not in known]

    def has_writer_died(self, writer_is_alive: bool, attempt: int = -1) -> bool:
        """Returns whether rank 0 died in the attempt with this index, before it could write the end."""
        if not self.attempts:  # The first line is damaged, or was never written.
            return not (self.end or writer_is_alive)
        is_live = writer_is_alive and self.attempts[attempt] is self.attempts[-1]
        return not (is_live or self.attempts[attempt].status or self.facts[attempt].ranks_moved_on)

    def all_findings(self) -> list[FindingEntry]:
        """Returns the latest version of each finding, including the watchdog's, the oldest first."""
        versions = [*self.findings.values(), *diagnosis_files.read_stalls(Path(os.fsdecode(self.folder)))]
        # The watchdog's last version counts, unless another has a later time.
        latest = {entry.id: entry for entry in versions}
        latest |= {entry.id: entry for entry in versions if entry.time > latest[entry.id].time}
        return sorted(latest.values(), key=lambda entry: entry.found)

    def artifact_paths(self, folder: Path) -> dict[str, Path]:
        """Returns the latest copy that still exists under each name, in the order of first logging."""
        found = {}
        for name in self.versions:
            for entry in self._newest_first(name):
                if isinstance(entry, ArtifactEntry):
                    path = files.locate(folder, entry)
                    if path:
                        found[name] = path
                        break
                elif entry.stamp:  # An older copy must not pass for the one that found no room.
                    break
        return found

    @property
    def references(self) -> dict[str, str]:
        """The latest URI under each name."""
        return {
            name: version.entry.uri
            for name, versions in self.versions.items()
            for version in versions
            if isinstance(version.entry, ReferenceEntry) and not version.is_abandoned
        }

    def _newest_first(self, name: str) -> Iterator[ArtifactEntry | ReferenceEntry]:
        return (version.entry for version in reversed(self.versions[name]) if not version.is_abandoned)


def note_highest_step(highest: dict[str, int], entry: RowsEntry | HistogramEntry) -> None:
    """Raises the key's highest step to the entry's. Entries do not come in the order of their steps."""
    step = entry.step or 0
    highest[entry.key] = max(step, highest.get(entry.key, step))
