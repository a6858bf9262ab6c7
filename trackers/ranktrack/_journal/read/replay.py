"""The one replay of a journal. Reading a run, resuming it and salvaging a dead attempt all start here."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ranktrack._journal import lines
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read import segments
from ranktrack._journal.read.contents import Contents
from ranktrack._journal.read.index import Index
from ranktrack._journal.read.point_store import NO_LIMIT, PointStore
from ranktrack._journal.read.segments import DamagedIndex, Pages, PointArrays
from ranktrack._model import cells
from ranktrack._model.entries import AtStep, Entry, PointBatch, RewindEntry, StartEntry
from ranktrack._model.names import KeyNames, best_name, best_of
from ranktrack._model.records import TrackerError

T = TypeVar("T")


class Replay:
    """Owns a run's contents and metrics, as far as `advance` has read. For one thread at a time.

    It begins where the index ends, and brings the index up to date when that pays. All that it gives has
    the keys' names as of the last line that it has read, until `with_stored_keys` or `with_names`.
    """

    def __init__(
        self, folder: Path, skipped: Callable[[str], None] | None = None, *, read_only: bool = False
    ) -> None:
        self.folder = folder
        self._skipped = skipped
        self._index = Index(folder, read_only=read_only)
        self._shown: Contents | None = None
        self._unwritten_rewinds: list[RewindEntry] = []
        self._given_names: KeyNames | msgspec.UnsetType | None = msgspec.UNSET
        self._said = self._rebuilds = 0
        self._begin(Contents())

    @property
    def contents(self) -> Contents:
        if self._shown is None:
            self._shown = self._stored.named(self._names) if self._names else self._stored
        return self._shown

    def with_stored_keys(self) -> Replay:
        """For those who write to the run or copy from it."""
        return self.with_names(None)

    def with_names(self, names: KeyNames | None) -> Replay:
        """For those who know of later names."""
        self._given_names = names
        self._shown = None
        self.metrics.show(names)
        return self

    def named(self, entry: Entry) -> Entry:
        """For an entry that is read from the journal."""
        return self._names.apply(entry) if self._names else entry

    def advance(self, stop: float = math.inf, *, attempt: int = 0) -> Replay:
        """Takes in what has been written since the last call, up to byte `stop`.

        With `attempt`, the offset of the last attempt before `stop`, earlier ones may be left out.
        """
        with self._open() as journal:
            if not self._stored.offset:
                self._begin(self._index.load(journal, Contents, stop) or Contents(offset=attempt))
            size = journal.stat().st_size
            may_save = self.metrics.is_in_index and not attempt and stop >= size
            with contextlib.suppress(DamagedIndex):  # met again below
                if not (may_save and self._index.is_due(size) and self._read_into_index(journal, stop)):
                    self._read(journal, stop)
        self._soundly(lambda: self.metrics.replace_abandoned_last())
        if self._skipped:
            for begin, end in self._stored.damaged[self._said :]:
                self._skipped(lines.damage_note(self.folder, begin, end))
        self._said = len(self._stored.damaged)
        return self

    def update_index(self) -> None:
        """For the writer, in place of `advance`: it reads nothing unless the index takes the result."""
        with self._open() as journal:
            self._begin(self._index.load(journal, Contents, math.inf) or Contents())
            if self._index.is_due(journal.stat().st_size, eagerly=True):
                try:
                    self._read_into_index(journal, math.inf)
                except DamagedIndex:
                    self._rebuild()

    def rewind(self, entry: RewindEntry) -> None:
        """For the writer, in place of reading its own rewind back. Do not `advance` afterwards."""
        self._unwritten_rewinds.append(entry)
        self._stored.rewind(entry)
        self._shown = None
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
            except DamagedIndex:
                self._rebuild()

    def pages(self, keys: Sequence[str], *, with_abandoned: bool = False, kept_to: int = NO_LIMIT) -> Pages:
        """As `PointStore.pages`."""
        return self._soundly(lambda: self.metrics.pages(keys, with_abandoned=with_abandoned, kept_to=kept_to))

    def entries(self) -> Iterator[Entry]:
        """All that survives but the points, read anew: the console, rows and histograms are too much."""
        attempts = iter(self._stored.attempts)
        attempt = None
        for entry, _, end in lines.read(self.folder, with_points=False):
            if end > self._stored.offset:
                return
            if isinstance(entry, StartEntry):
                attempt = next(attempts, None)
            if not (attempt and isinstance(entry, AtStep) and attempt.abandons(entry)):
                yield self.named(entry)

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

    @property
    def _names(self) -> KeyNames | None:
        return self._stored.names if self._given_names is msgspec.UNSET else self._given_names

    def _open(self) -> contextlib.closing[JournalReader]:
        return contextlib.closing(JournalReader(self.folder, self._note_damage))

    def _begin(self, contents: Contents) -> None:
        self._stored = contents
        self._shown = None
        self.metrics = PointStore(
            contents.metrics, contents.attempts, contents.names, self._index.read, self._index.write
        )
        self.metrics.show(self._names)

    def _soundly(self, read: Callable[[], T]) -> T:
        while True:
            try:
                return read()
            except DamagedIndex:
                self._rebuild()

    def _rebuild(self) -> None:
        """The second time it does without the index, which another process may keep replacing."""
        self._rebuilds += 1
        if self._rebuilds > 2:
            raise TrackerError(
                "a temporary file does not hold what was written to it: set TMPDIR to another folder"
            )
        stop = self._stored.offset
        self._index.forget()
        self._begin(Contents())
        try:
            with self._open() as journal:
                if self._rebuilds > 1 or not self._read_into_index(journal, stop):
                    self._read(journal, stop)
        except DamagedIndex:
            self._rebuild()
        rewinds = self._unwritten_rewinds
        self._unwritten_rewinds = []
        for entry in rewinds:
            self.rewind(entry)

    def _read_into_index(self, journal: JournalReader, stop: float) -> bool:
        """Returns False, having read nothing, if the index cannot be updated."""
        before = journal.stat()
        with self._index.updating(before.st_size) as is_allowed:
            if is_allowed:
                self._read(journal, stop)
                if self.metrics.is_in_index:
                    state = msgspec.structs.replace(self._stored, metrics=self.metrics.saved())
                    self._index.save(journal, before, state.offset, state)
        return is_allowed

    def _read(self, journal: JournalReader, stop: float) -> None:
        self._shown = None
        for entry, _, end in journal.read(self._stored.offset, stop):
            if isinstance(entry, PointBatch):
                self.metrics.add(entry)
            elif isinstance(entry, StartEntry):
                self.metrics.end_attempt()
            self._stored.add(entry, end)
        self.metrics.store()
        self.metrics.replace_abandoned_last()

    def _note_damage(self, begin: int, end: int) -> None:
        self._stored.damaged.append((begin, end))
        self._stored.offset = end
