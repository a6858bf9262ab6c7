"""The one replay of a journal. Reading a run, resuming it and salvaging a dead attempt all start here."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from typing_extensions import assert_never

from ranktrack._journal import files, lines, segments
from ranktrack._journal.index import Index
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.metrics import NO_LIMIT, PointStore, SavedPoints
from ranktrack._journal.points import PointArrays
from ranktrack._journal.segments import Damaged, Pages
from ranktrack._model import cells
from ranktrack._model.definitions import best_name, best_of
from ranktrack._model.endings import Verdict
from ranktrack._model.entries import (
    AnnotationEntry,
    ArtifactEntry,
    AtStep,
    BestEntry,
    Cause,
    ConsoleEntry,
    DefinitionEntry,
    EndEntry,
    Entry,
    FindingEntry,
    HistogramEntry,
    ImageEntry,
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
from ranktrack._model.records import Status, TrackerError

T = TypeVar("T")


class Contents(msgspec.Struct):
    """What the journal's entries add up to, as far as `offset`. The index saves it as it is."""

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
    """Each table's last step, as `histogram_steps` has each histogram's. They may be abandoned."""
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


class Replay:
    """Owns a run's contents and metrics, as far as `advance` has read. For one thread at a time.

    It begins where the index ends, and brings the index up to date when that pays.
    """

    def __init__(
        self, folder: Path, skipped: Callable[[str], None] | None = None, *, read_only: bool = False
    ) -> None:
        self.folder, self._skipped, self._index = folder, skipped, Index(folder, read_only=read_only)
        self._unwritten_rewind: int | None = None
        self._said = self._rebuilds = 0
        self._begin(Contents())

    def advance(self, stop: float = math.inf, *, attempt: int = 0) -> Replay:
        """Takes in what has been written since the last call, up to byte `stop`.

        With `attempt`, the offset of the last attempt before `stop`, earlier ones may be left out.
        """
        with contextlib.closing(JournalReader(self.folder, self._note_damage)) as journal:
            if not self.contents.offset:
                self._begin(self._index.load(journal, Contents, stop) or Contents(offset=attempt))
            size = journal.stat().st_size
            may_save = self.metrics.is_in_index and not attempt and stop >= size
            with contextlib.suppress(Damaged):  # met again below
                if not (may_save and self._index.is_due(size) and self._read_into_index(journal, stop)):
                    self._read(journal, stop)
        self._soundly(lambda: self.metrics.replace_abandoned_last())
        if self._skipped:
            for begin, end in self.contents.damaged[self._said :]:
                self._skipped(lines.damage_note(self.folder, begin, end))
        self._said = len(self.contents.damaged)
        return self

    def update_index(self) -> None:
        """For the writer, in place of `advance`: it reads nothing unless the index takes the result."""
        with contextlib.closing(JournalReader(self.folder, self._note_damage)) as journal:
            self._begin(self._index.load(journal, Contents, math.inf) or Contents())
            if self._index.is_due(journal.stat().st_size, eagerly=True):
                try:
                    self._read_into_index(journal, math.inf)
                except Damaged:
                    self._rebuild()

    def rewind(self, step: int) -> None:
        """For the writer, in place of reading its own rewind back. Do not `advance` afterwards."""
        self._unwritten_rewind = step
        self._rewind(step)
        self._soundly(lambda: self.metrics.replace_abandoned_last())

    def batches(self, keys: Sequence[str], size: int) -> Iterator[PointArrays]:
        """As `PointStore.batches`."""
        given = 0
        while True:
            try:
                seen = 0
                for points in self.metrics.batches(keys, size):
                    new, seen = points.take(slice(max(0, given - seen), None)), seen + len(points.keys)
                    given += len(new.keys)
                    yield new
                return
            except Damaged:
                self._rebuild()

    def pages(self, keys: Sequence[str], *, with_abandoned: bool = False, kept_to: int = NO_LIMIT) -> Pages:
        """As `PointStore.pages`."""
        return self._soundly(lambda: self.metrics.pages(keys, with_abandoned=with_abandoned, kept_to=kept_to))

    def entries(self) -> Iterator[Entry]:
        """All that survives but the points, read anew: the console, rows and histograms are too much."""
        attempts, attempt = iter(self.contents.attempts), None
        for entry, _, end in lines.read(self.folder, with_points=False):
            if end > self.contents.offset:
                return
            if isinstance(entry, StartEntry):
                attempt = next(attempts, None)
            if not (attempt and isinstance(entry, AtStep) and attempt.abandons(entry.step)):
                yield entry

    def console(self) -> Iterator[str]:
        return (entry.text for entry in self.entries() if isinstance(entry, ConsoleEntry))

    def best_values(self) -> dict[str, float]:
        """As "KEY.best", where a definition says which is best and nothing of that name is annotated."""
        definitions = self.contents.definitions
        defined = {key: side for key in self.metrics.last() if (side := best_of(key, definitions))}
        keys = [key for key in defined if best_name(key) not in self.contents.annotated]
        totals = segments.totals(self.pages(keys)) if keys else ()
        found = {best_name(key): float(total[defined[key]]) for key, total in zip(keys, totals, strict=True)}
        return {name: value for name, value in found.items() if not math.isnan(value)}

    def summary(self) -> dict[str, Any]:
        last = {key: value for key, (_, value) in self.metrics.last().items()}
        return last | self.best_values() | cells.restored(self.contents.annotated)

    def artifact_paths(self) -> dict[str, Path]:
        """The latest copy that exists under each name."""
        found: dict[str, Path | None] = dict.fromkeys(entry.name for entry, _ in self.contents.artifacts)
        for entry, _ in reversed(self.contents.artifacts):
            found[entry.name] = found[entry.name] or files.locate(self.folder, entry)
        return {name: path for name, path in found.items() if path}

    def image_paths(self, key: str) -> Iterator[tuple[int, Path]]:
        """The key's images that exist, the latest first."""
        for entry in reversed(self.contents.images[key]):
            if path := files.locate(self.folder, entry):
                yield entry.step, path

    def media_paths(self, key: str) -> Iterator[tuple[int, Path]]:
        """The key's media files that exist, in order."""
        for entry in self.contents.media[key]:
            if path := files.locate(self.folder, entry):
                yield entry.step, path

    def cause(self, writer_is_alive: bool) -> Cause | None:
        verdict = Verdict()
        for cause in self.contents.causes:
            verdict.add(cause)
        has_died = not (self.contents.end or writer_is_alive)
        return verdict.if_writer_died(self.contents.time) if has_died else verdict.first

    def status(self, writer_is_alive: bool) -> Status:
        if self.contents.end:
            return self.contents.end.status
        cause = None if writer_is_alive else self.cause(writer_is_alive)
        return cause.status if cause else "running"

    def _begin(self, contents: Contents) -> None:
        self.contents = contents
        self.metrics = PointStore(contents.metrics, contents.attempts, self._index.read, self._index.write)

    def _soundly(self, read: Callable[[], T]) -> T:
        while True:
            try:
                return read()
            except Damaged:
                self._rebuild()

    def _rebuild(self) -> None:
        """The second time it does without the index, which another process may keep replacing."""
        self._rebuilds += 1
        if self._rebuilds > 2:
            raise TrackerError(
                "a temporary file does not hold what was written to it: set TMPDIR to another folder"
            )
        stop = self.contents.offset
        self._index.forget()
        self._begin(Contents())
        try:
            with contextlib.closing(JournalReader(self.folder, self._note_damage)) as journal:
                if self._rebuilds > 1 or not self._read_into_index(journal, stop):
                    self._read(journal, stop)
        except Damaged:
            self._rebuild()
        if self._unwritten_rewind is not None:
            self.rewind(self._unwritten_rewind)

    def _read_into_index(self, journal: JournalReader, stop: float) -> bool:
        """Returns False, having read nothing, if the index cannot be updated."""
        before = journal.stat()
        with self._index.updating(before.st_size) as is_allowed:
            if is_allowed:
                self._read(journal, stop)
                if self.metrics.is_in_index:
                    state = msgspec.structs.replace(self.contents, metrics=self.metrics.saved())
                    self._index.save(journal, before, state.offset, state)
        return is_allowed

    def _read(self, journal: JournalReader, stop: float) -> None:
        for entry, _, end in journal.read(self.contents.offset, stop):
            self._add(entry, end)
            self.contents.offset = end
        self.metrics.store()
        self.metrics.replace_abandoned_last()

    def _rewind(self, step: int) -> None:
        contents = self.contents
        for attempt in contents.attempts[:-1]:
            attempt.kept_to = step if attempt.kept_to is None else min(attempt.kept_to, step)
        by_key: list[list[Any]] = [*contents.images.values(), *contents.media.values()]
        for entries in by_key:
            entries[:] = [
                entry for entry in entries if entry.step <= step or entry.path in contents.new_files
            ]

    def _note_damage(self, begin: int, end: int) -> None:
        self.contents.damaged.append((begin, end))
        self.contents.offset = end

    def _add(self, entry: Entry, end: int) -> None:
        contents = self.contents
        time = entry.us[-1] / 1e6 if isinstance(entry, Tables) else entry.time
        contents.time = max(contents.time, time)
        match entry:
            case Tables():
                self.metrics.add(entry)
            case StartEntry():
                contents.start, contents.causes, contents.end = entry, [], None
                contents.new_files = set()
                self.metrics.end_attempt()
                contents.attempts.append(Attempt(time, time, entry.inherited))
            case EndEntry():
                contents.end = entry
                for attempt in contents.attempts[-1:]:
                    attempt.status = entry.status
            case RewindEntry():
                self._rewind(entry.step)
            case Cause():
                contents.causes.append(entry)
            case FindingEntry():
                contents.findings[entry.id] = entry
            case ParamsEntry():
                contents.params.update(entry.values)
            case ProvenanceEntry():
                contents.provenance.update(entry.values)
            case TextEntry():
                contents.texts[entry.name] = entry.text
            case ArtifactEntry():
                contents.artifacts.append((entry, end))
            case ImageEntry():
                contents.images.setdefault(entry.key, []).append(entry)
                contents.new_files.add(entry.path)
            case MediaEntry():
                contents.media.setdefault(entry.key, []).append(entry)
                contents.new_files.add(entry.path)
            case ReferenceEntry():
                contents.references[entry.name] = entry.uri
            case DefinitionEntry():
                contents.definitions.append(entry)
            case AnnotationEntry():
                contents.annotated.update(entry.summary)
                contents.start = contents.start and annotated(contents.start, entry)
            case RowsEntry():
                contents.row_counts[entry.key] = entry.offset + len(entry.rows)
                contents.table_steps[entry.key] = entry.step or 0
            case HistogramEntry():
                # They are not written in the order of their steps.
                step = entry.step or 0
                contents.histogram_steps[entry.key] = max(step, contents.histogram_steps.get(entry.key, step))
            case ConsoleEntry() | BestEntry() | LastEntry():
                pass  # `console` and `summary` find them on demand
            case _:
                assert_never(entry)
        if contents.attempts and time > contents.attempts[-1].ended:
            contents.attempts[-1].ended = time
