"""Replays a journal: adds its entries up to the run's present state.

Reading a run, resuming it, forking it and delivering a dead writer's last points all start from a `Replay`.
It hands points to a `PointStore` and all entries to `Contents`. It begins where the `Index` ends, and saves
its state there when that pays. If the index turns out to be damaged, it starts again from the journal, and
its caller notices nothing.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ranktrack._journal import lines
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read import segments
from ranktrack._journal.read.contents import Contents
from ranktrack._journal.read.index import Index
from ranktrack._journal.read.point_store import PointStore
from ranktrack._journal.read.segments import DamagedIndex, Pages, PointArrays
from ranktrack._model import cells
from ranktrack._model.code import Code
from ranktrack._model.entries import AtStep, CodeEntry, Entry, PointBatch, RewindEntry, StartEntry
from ranktrack._model.names import KeyNames, best_name, best_of
from ranktrack._model.records import TrackerError

T = TypeVar("T")


class Replay:
    """Owns a run's `contents` and `metrics`, as far as `advance` has read. One thread at a time may use it.

    By default, it gives each key the name that the key had at the last line read. `with_stored_keys` and
    `with_names` change that.
    """

    def __init__(
        self, folder: Path, skipped: Callable[[str], None] | None = None, *, read_only: bool = False
    ) -> None:
        """`skipped` gets a message for each damaged line. With `read_only`, no index is written."""
        self.folder = folder
        self._skipped = skipped
        self._reported_damage = 0
        """How many damaged lines `skipped` has been told of."""
        self._index = Index(folder, read_only=read_only)
        self._rebuilds = 0
        self._unread_rewinds: list[RewindEntry] = []
        """The entries given to `rewind`, which a rebuild must apply again."""
        self._given_names: KeyNames | msgspec.UnsetType | None = msgspec.UNSET
        self._named_contents: Contents | None = None
        """This caches `contents`."""
        self._begin(Contents())

    def advance(self, stop: float = math.inf, *, attempt: int = 0) -> Replay:
        """Takes in what has been written since the last call, up to the offset `stop`, and returns itself.

        A caller that needs only the last attempt passes its offset as `attempt`. Earlier attempts are then
        left out, unless the index has them anyway.
        """
        with self._open() as journal:
            if not self._stored.offset:
                self._begin(self._index.load(journal, Contents, stop) or Contents(offset=attempt))
            size = journal.stat().st_size
            may_save = self.metrics.is_in_index and not attempt and stop >= size
            should_save = may_save and self._index.is_due(size)
            with contextlib.suppress(DamagedIndex):  # The call below meets the damage again, and mends it.
                if not (should_save and self._read_into_index(journal, stop)):
                    self._read(journal, stop)
        self._rebuilding_if_damaged(lambda: self.metrics.replace_abandoned_last())
        if self._skipped:
            for begin, end in self._stored.damaged[self._reported_damage :]:
                self._skipped(lines.damage_note(self.folder, begin, end))
        self._reported_damage = len(self._stored.damaged)
        return self

    def update_index(self) -> None:
        """Brings the index up to date. Unlike `advance`, it reads nothing if the index cannot be written."""
        with self._open() as journal:
            self._begin(self._index.load(journal, Contents, math.inf) or Contents())
            if self._index.is_due(journal.stat().st_size, eagerly=True):
                try:
                    self._read_into_index(journal, math.inf)
                except DamagedIndex:
                    self._rebuild()

    def rewind(self, entry: RewindEntry) -> None:
        """Applies a rewind without reading it from the journal, which spares its writer a wait for the disk.

        Do not call `advance` afterwards.
        """
        self._unread_rewinds.append(entry)
        self._stored.rewind(entry)
        self._named_contents = None
        self._rebuilding_if_damaged(lambda: self.metrics.replace_abandoned_last())

    # Names.

    def with_stored_keys(self) -> Replay:
        """Switches to stored keys, for a caller that writes to the run or copies from it."""
        return self.with_names(None)

    def with_names(self, names: KeyNames | None) -> Replay:
        """Switches to these names, for a caller that has read further in the journal."""
        self._given_names = names
        self._named_contents = None
        self.metrics.use_names(names)
        return self

    def named(self, entry: Entry) -> Entry:
        """Gives an entry from the journal the same names as everything else that this replay returns."""
        return self._names.apply(entry) if self._names else entry

    @property
    def _names(self) -> KeyNames | None:
        return self._stored.names if self._given_names is msgspec.UNSET else self._given_names

    # The results.

    @property
    def contents(self) -> Contents:
        """Everything but the points, the console, the rows and the histograms."""
        if self._named_contents is None:
            self._named_contents = self._stored.named(self._names) if self._names else self._stored
        return self._named_contents

    def entries(self) -> Iterator[Entry]:
        """Reads the journal again, and yields all entries that survive, except for points."""
        attempts = iter(self._stored.attempts)
        attempt = None
        for entry, _, end in lines.read(self.folder, with_points=False):
            if end > self._stored.offset:
                return
            if isinstance(entry, StartEntry):
                attempt = next(attempts, None)
            if not (attempt and isinstance(entry, AtStep) and attempt.abandons(entry)):
                yield self.named(entry)

    def code(self, attempt: int) -> Code:
        """Reads the code that the attempt with this index has kept."""
        found = Code()
        with self._open() as journal:
            for offset in self._stored.facts[attempt].code:
                entries = (entry for entry, _, _ in journal.read(offset, with_points=False))
                entry = next(entries, None)
                if isinstance(entry, CodeEntry):
                    found.add(entry)
        return found

    def pages(
        self, keys: Sequence[str], *, with_abandoned: bool = False, kept_to: int | None = None
    ) -> Pages:
        """Calls `PointStore.pages`, and survives a damaged index."""
        return self._rebuilding_if_damaged(
            lambda: self.metrics.pages(keys, with_abandoned=with_abandoned, kept_to=kept_to)
        )

    def batches(self, keys: Sequence[str], size: int) -> Iterator[PointArrays]:
        """Calls `PointStore.batches`, and survives a damaged index without yielding any point twice."""
        given = 0
        while True:
            try:
                seen = 0
                for points in self.metrics.batches(keys, size):
                    new = points.take(slice(max(0, given - seen), None))
                    seen += len(points.keys)
                    given += len(new.keys)
                    yield new
                return
            except DamagedIndex:
                self._rebuild()

    def summary(self) -> dict[str, Any]:
        """Returns each key's last value, the best values, and the annotated values."""
        last = {key: value for key, (_, value) in self.metrics.last().items()}
        return last | self.best_values() | cells.restored(self.contents.annotated)

    def best_values(self) -> dict[str, float]:
        """Returns "KEY.best" for each key that has a defined best value, unless that name is annotated."""
        contents = self.contents
        sides = {}
        for key in self.metrics.last():
            side = best_of(key, contents.definitions)
            if side and best_name(key) not in contents.annotated:
                sides[key] = side
        if not sides:
            return {}
        totals = segments.totals(self.pages(list(sides)))
        found = {}
        for (key, side), total in zip(sides.items(), totals, strict=True):
            value = float(total[side])
            if not math.isnan(value):
                found[best_name(key)] = value
        return found

    # Reading the journal.

    def _begin(self, contents: Contents) -> None:
        """Starts over from a state: an empty one, or that of the index."""
        contents.folder = os.fsencode(self.folder)
        self._stored = contents
        self._named_contents = None
        self.metrics = PointStore(contents.metrics, contents.attempts, contents.names, self._index)
        self.metrics.use_names(self._names)

    def _open(self) -> contextlib.closing[JournalReader]:
        return contextlib.closing(JournalReader(self.folder, self._note_damage))

    def _note_damage(self, begin: int, end: int) -> None:
        self._stored.damaged.append((begin, end))
        self._stored.offset = end

    def _read(self, journal: JournalReader, stop: float) -> None:
        self._named_contents = None
        for entry, _, end in journal.read(self._stored.offset, stop):
            if isinstance(entry, PointBatch):
                self.metrics.add(entry)
            elif isinstance(entry, StartEntry):
                self.metrics.end_attempt()
            self._stored.add(entry, end)
        self.metrics.store()
        self.metrics.replace_abandoned_last()

    def _read_into_index(self, journal: JournalReader, stop: float) -> bool:
        """Reads, and saves the result. Returns False, having read nothing, if the index cannot be updated."""
        before = journal.stat()
        with self._index.updating(before.st_size) as is_allowed:
            if is_allowed:
                self._read(journal, stop)
                if self.metrics.is_in_index:
                    state = msgspec.structs.replace(self._stored, folder=b"", metrics=self.metrics.saved())
                    self._index.save(journal, before, state.offset, state)
        return is_allowed

    def _rebuilding_if_damaged(self, read: Callable[[], T]) -> T:
        """Calls `read`, which must look `self.metrics` up anew, since a rebuild replaces it."""
        while True:
            try:
                return read()
            except DamagedIndex:
                self._rebuild()

    def _rebuild(self) -> None:
        """Reads the journal again from its start, up to the same offset.

        The first rebuild makes a new index. The second does without one, since another process may keep
        replacing it. After that, only the temporary file can be to blame.
        """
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
        rewinds = self._unread_rewinds
        self._unread_rewinds = []
        for entry in rewinds:
            self.rewind(entry)
