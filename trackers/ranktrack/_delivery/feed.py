"""Reads a journal's entries as the records that backends get.

`records_of` translates one entry. A `Feed` walks through the journal, gives each record its address, and
applies rewinds, means and names to it (`rewriting.py`). It can also read one kind again, for a backend that
has fallen behind with it. `WatchdogFindings` reads the findings that could not be written into the journal.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from msgspec.structs import replace
from typing_extensions import assert_never

from ranktrack._delivery import cursors, endings
from ranktrack._delivery.aliases import AliasMoves, Move
from ranktrack._delivery.cursors import CONSOLE, POINT, Cursor, Item, kind_of
from ranktrack._delivery.rewriting import KeyNaming, RewindFilter, StepAverager
from ranktrack._journal import attached, diagnosis_files, files, lines
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read import scanning, series
from ranktrack._journal.read.replay import Replay
from ranktrack._model import buckets, cells, entries
from ranktrack._model.artifacts import LATEST
from ranktrack._model.entries import (
    ConsoleEntry,
    EndEntry,
    Entry,
    FileEntry,
    FindingEntry,
    NamesEntry,
    PointBatch,
    RewindEntry,
    StartEntry,
)
from ranktrack._model.names import KeyNames, best_name, last_name
from ranktrack._model.params import shortened
from ranktrack._model.records import (
    MEDIA_KINDS,
    Annotation,
    Artifact,
    Console,
    Distribution,
    Image,
    Input,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Provenance,
    Record,
    Reference,
    Rows,
    Text,
)
from ranktrack._runtime import timeouts


class FolderMoved(Exception):
    """A logged file is missing, but may have moved with the folder, where a new uploader will be started."""


class Feed:
    """Reads a journal from a cursor on, and yields the records of one line at a time, with their addresses.

    By the time that a line is yielded, `cursor` is past it. Reading a line again gives the same records at
    the same addresses, which is what lets a cursor name single records. Only the uploader's thread calls it.
    """

    def __init__(
        self,
        folder: Path,
        journal: JournalReader,
        cursor: Cursor,
        rewinds: RewindFilter | None = None,
        naming: KeyNaming | None = None,
    ) -> None:
        self.naming = naming or KeyNaming(journal)
        self.is_at_end = False
        """Whether the last `read` has yielded all that it could."""
        self._first_offset = cursor.offset
        self._rewinds = rewinds or RewindFilter(journal, cursor.offset, cursor.attempt)
        self._moves = AliasMoves(journal)
        self._folder = folder
        self._journal = journal
        self._cursor = cursor
        self._averager = StepAverager(cursor.window_sizes) if cursor.window_sizes else None
        was_averaging = any(address < (cursor.offset, 0) for address, _ in cursor.window_sizes)
        if cursor.status == "running" and was_averaging:
            # Reading the attempt's points once more fills the windows that were open at the cursor.
            for entry, begin, _ in journal.read(cursor.attempt, cursor.offset):
                if isinstance(entry, PointBatch):
                    self._items(entry, begin)

    @property
    def cursor(self) -> Cursor:
        """How far the journal has been read. Its `behind` and `refused` are not kept up to date."""
        return self._cursor

    def read(
        self,
        *,
        stop: float = math.inf,
        last_attempt: float = math.inf,
        skips_points: Callable[[int], bool] = lambda line: False,
        enough: float = math.inf,
    ) -> Iterator[list[Item]]:
        """Yields the lines up to the offset `stop`, and none of an attempt that begins after `last_attempt`.

        A line of points for whose offset `skips_points` is true is not unpacked, unless the means need it.
        Reading ends early after `enough` records.
        """
        self.is_at_end = False
        for entry, begin, end in self._journal.read(self._cursor.offset, stop):
            if enough <= 0:
                return
            if isinstance(entry, StartEntry):
                # An attempt that has no end entry lost its writer.
                if self._cursor.status == "running":
                    yield from self.salvage_results(begin)
                    yield self.salvage(begin)
                if begin > last_attempt:
                    break
                self._cursor = replace(self._cursor, attempt=begin, attempt_time=entry.time, status="running")
            if isinstance(entry, NamesEntry):
                self.naming.learn(entry, begin)
                yield from self._under_new_names(entry, begin)
            if isinstance(entry, EndEntry) and (entry.status != "finished" or attached.role_of(self._folder)):
                yield self._ending(begin, has_end=True)
            is_skipped = isinstance(entry, PointBatch) and not self._averager and skips_points(begin)
            items = [] if is_skipped else self._items(entry, begin)
            while items and isinstance(entry, RewindEntry):  # Its records may be of several kinds.
                yield [items.pop(0)]
            status = entry.status if isinstance(entry, EndEntry) else self._cursor.status
            self._cursor = replace(
                self._cursor,
                offset=end,
                console=self._cursor.console + _console_bytes(entry),
                status=status or "running",
                checksum=None,
            )
            enough -= len(items)
            yield items
        self.is_at_end = True

    def salvage(self, stop: int) -> list[Item]:
        """Ends an attempt whose writer died at the offset `stop`, and returns its provisional points."""
        replay = Replay(self._folder).advance(stop, attempt=self._cursor.attempt).with_stored_keys()
        self._cursor = replace(self._cursor, status=replay.contents.status(writer_is_alive=False))
        return self._addressed([*replay.metrics.provisional()], stop, is_last=True)

    def salvage_results(self, stop: int) -> list[list[Item]]:
        """Returns such an attempt's provisional histograms, best values and ending, before `salvage`."""
        kinds = _salvaged_results(self._folder, self._cursor.attempt, stop, self.naming.names)
        results = [self._rewritten(_with_addresses(records, stop)) for records in kinds]
        return [*results, self._ending(stop, has_end=False)]

    def last_values_after_a_restart(self) -> dict[str, float]:
        """Returns each key's last value if the journal ends here with a later attempt that has finished."""
        if not self._cursor.attempt or self._cursor.status != "finished":
            return {}
        replay = Replay(self._folder).advance()
        if replay.contents.offset != self._cursor.offset:
            return {}
        return {key: value for key, (_, value) in replay.metrics.last().items()}

    def checksum(self) -> int:
        """Returns the checksum for the cursor's offset.

        It is worked out only when asked for, not for each line.
        """
        crc = self._cursor.checksum
        if crc is None:
            crc = cursors.checksum(self._journal, self._cursor.offset)
            self._cursor = replace(self._cursor, checksum=crc)
        return crc

    def read_again(self, kind: str, start: int, lacks: Callable[[Item], bool]) -> Iterator[list[Item]]:
        """Yields the records of one kind that the backend `lacks`, from the offset `start` up to `cursor`."""
        if kind == POINT:
            for items in self._points_again(start):
                yield list(filter(lacks, items))
        elif kind in ("Params", "Provenance"):
            yield from _without_outdated_values(list(self._others_again(kind, start)), lacks)
        else:
            yield from ([item] for item in self._others_again(kind, start) if lacks(item))

    def _points_again(self, start: int) -> Iterator[list[Item]]:
        """Yields the lines of points from `start` on.

        A second feed reads them, so that the means are the same.
        """
        entries = self._journal.read(0, start, with_points=False)
        attempt = max((begin for entry, begin, _ in entries if isinstance(entry, StartEntry)), default=0)
        earlier = Cursor(
            offset=start, attempt=attempt, status="running", window_sizes=self._cursor.window_sizes
        )
        feed = Feed(self._folder, self._journal, earlier, self._rewinds, self.naming)
        for items in feed.read(stop=self._cursor.offset):
            if items and isinstance(items[0][1], Point):
                yield items
        if feed.cursor.status == "running" and self._cursor.status not in ("running", None):
            yield feed.salvage(self._cursor.offset)

    def _others_again(self, kind: str, start: int) -> Iterator[Item]:
        """Yields the records of any other kind from `start` on, without decoding the lines of points."""

        def entries() -> Iterator[tuple[Entry, int, int]]:
            return self._journal.read(start, self._cursor.offset, with_points=False)

        console = self._cursor.console
        if kind == CONSOLE:
            console -= sum(_console_bytes(entry) for entry, _, _ in entries())
        for entry, begin, _ in entries():
            if kind == "Text" and isinstance(entry, StartEntry | EndEntry):
                yield from self._ending(begin, has_end=isinstance(entry, EndEntry))
            items = _with_addresses(self._records(entry, begin, console), begin)
            yield from self._rewritten([item for item in items if kind_of(item[1]) == kind])
            if isinstance(entry, NamesEntry):
                for renamed in self._under_new_names(entry, begin):
                    yield from (item for item in renamed if kind_of(item[1]) == kind)
            console += _console_bytes(entry)
        if kind == "Text" and self._cursor.status in ("failed", "killed"):
            yield from self._ending(self._cursor.offset, has_end=False)

    def _ending(self, line: int, *, has_end: bool) -> list[Item]:
        """Returns the texts that tell of the attempt which ends at this offset."""
        return _with_addresses(endings.texts(self._folder, line, has_end=has_end), line)

    def _under_new_names(self, entry: NamesEntry, line: int) -> list[list[Item]]:
        """Returns the earlier records that the backend may have under a name which this entry changes.

        They are sent again under the new name, with addresses in the entry's line.
        """
        stop = self.naming.outdated_to(entry, line, self._first_offset)
        if not stop:
            return []
        start = Cursor(window_sizes=self._cursor.window_sizes)
        earlier = Feed(self._folder, self._journal, start, naming=self.naming.frozen())
        records = (record for items in earlier.read(stop=stop) for _, record in items)
        return [_with_addresses(of_one_kind, line) for of_one_kind in self.naming.renamed_by(entry, records)]

    def _rewritten(self, items: list[Item]) -> list[Item]:
        """Drops the records that a rewind has abandoned, and gives the others their keys' names."""
        return self.naming.name_records_with_step(self._rewinds.surviving(items, self.naming.names))

    def _items(self, entry: Entry, begin: int) -> list[Item]:
        records = self._records(entry, begin, self._cursor.console)
        return self._addressed(records, begin, is_last=isinstance(entry, EndEntry))

    def _records(self, entry: Entry, begin: int, console: int) -> list[Record]:
        if isinstance(entry, entries.AtStep) and self._rewinds.abandons(entry, begin):
            return []
        if isinstance(entry, RewindEntry):
            return [self._moved_back(move, entry, begin) for move in self._moves.at(begin)]
        records = records_of(self.naming.name_entry_without_step(entry), self._folder, console)
        if not records and isinstance(entry, FileEntry) and not self._journal.is_in_place:
            raise FolderMoved
        return records

    def _moved_back(self, move: Move, rewind: RewindEntry, line: int) -> Record:
        """Returns the version that aliases now mean once more, or else a note of which one that is."""
        meant = "no version"
        if move.version:
            aliases = tuple(alias for alias in move.aliases if alias != LATEST)
            again = replace(move.version.entry, aliases=aliases, time=rewind.time)
            for record in self._records(again, line, 0):
                return record
            meant = f"{move.version.title}, whose copy is gone"
        # The note has a name of its own, since the alias's says which version the backend holds.
        note = f"the rewind to step {rewind.step} moved it to {meant}"
        values = {f"artifact.{move.name}.{alias}.rewound": note for alias in move.aliases}
        return Provenance(values=values, time=rewind.time)

    def _addressed(self, records: Sequence[Record], line: int, *, is_last: bool) -> list[Item]:
        """Returns what is sent for a line's records. The attempt's last line also closes all open windows."""
        if not self._averager or (records and not isinstance(records[0], Point)):
            return self._rewritten(_with_addresses(records, line))
        means = self._averager.means(cast("Sequence[Point]", records), line, is_last=is_last)
        return self._rewritten([((line, index), mean) for index, mean in enumerate(means) if mean])


def records_of(entry: entries.Entry, folder: Path, console_offset: int) -> list[Record]:
    """Returns the records of one entry, which are all of one kind.

    A provisional entry has none, and neither has a file whose superseded copy is gone.
    """
    match entry:
        case entries.PointBatch():
            return _points(entry) if entry.complete else []
        case entries.ParamsEntry():
            return [Params(values=shortened(entry.values), time=entry.time, dropped=entry.dropped)]
        case entries.ProvenanceEntry():
            return [Provenance(values=entry.values, time=entry.time)]
        case entries.ConsoleEntry():
            return [Console(text=entry.text, stream=entry.stream, offset=console_offset, time=entry.time)]
        case entries.TextEntry():
            return [Text(name=entry.name, text=entry.text, time=entry.time, alert=entry.alert)]
        case entries.ArtifactEntry():
            path = files.locate(folder, entry)
            return [Artifact(name=entry.name, path=path, time=entry.time, **_version(entry))] if path else []
        case entries.ReferenceEntry():
            return [Reference(name=entry.name, uri=entry.uri, time=entry.time, **_version(entry))]
        case entries.InputEntry():
            return [Input(run_id=entry.run, name=entry.name, version=entry.version, time=entry.time)]
        case entries.ImageEntry() | entries.MediaEntry():
            path = files.locate(folder, entry)
            return _media(entry, path) if path else []
        case entries.RowsEntry():
            return [Rows(key=entry.key, rows=scanning.rows_of(entry), offset=entry.offset, time=entry.time)]
        case entries.HistogramEntry():
            return [_distribution(entry)] if entry.whole else []
        case entries.DefinitionEntry():
            return [MetricDefinition(pattern=entry.pattern, x=entry.x, best=entry.best, time=entry.time)]
        case entries.AnnotationEntry():
            summary = cells.restored(entry.summary)
            return [Annotation(tags=entry.tags, notes=entry.notes, summary=summary, time=entry.time)]
        case entries.BestEntry() | entries.LastEntry():
            name = best_name if isinstance(entry, entries.BestEntry) else last_name
            summary = {name(key): value for key, value in cells.restored(entry.values).items()}
            return [Annotation(tags=(), notes=None, summary=summary, time=entry.time)]
        case entries.FindingEntry():
            return [Notice(id=entry.id, finding=entry.finding, alerts=entry.alerts, time=entry.time)]
        case entries.CodeEntry():
            return []  # If the backends are to have the code, the journal has it as texts too.
        case entries.LabelsEntry():
            return []  # The writer restarts its uploaders, which open the run with the new labels.
        case entries.SourceEntry() | entries.NamesEntry() | entries.ConfigEntry() | entries.WandbStateEntry():
            return []
        case entries.StartEntry() | entries.CauseEntry() | entries.EndEntry() | entries.RewindEntry():
            return []
        case _:
            assert_never(entry)


def _points(batch: entries.PointBatch) -> list[Record]:
    """Unpacks a batch block by block, then step by step, then key by key.

    Saved addresses rely on this order.
    """
    rows = zip(batch.steps, batch.us, strict=True)
    values = iter(np.frombuffer(batch.values, "<f8").tolist())
    found: list[Record] = []
    first = 0
    for *_, width, height in batch.shapes:
        keys = batch.keys[first : first + width]
        first += width
        found += [
            Point(key=key, step=step, value=value, time=us / 1e6)
            for step, us in itertools.islice(rows, height)
            for key, value in zip(keys, values, strict=False)
        ]
    return found


def _version(entry: entries.ArtifactEntry | entries.ReferenceEntry) -> dict[str, Any]:
    label = None if entry.version is None else f"v{entry.version}"
    return {"version": label, "step": entry.step, "aliases": entry.aliases}


def _distribution(entry: entries.HistogramEntry) -> Distribution:
    histogram = buckets.decoded(entry.buckets).histogram()
    return Distribution(key=entry.key, step=entry.step or 0, histogram=histogram, time=entry.time)


def _media(entry: entries.ImageEntry | entries.MediaEntry, path: Path) -> list[Record]:
    shared: dict[str, Any] = {
        name: getattr(entry, name) for name in ("key", "step", "time", "caption", "index")
    }
    if isinstance(entry, entries.ImageEntry):
        return [Image(path=path, **shared)]
    if path.suffix not in MEDIA_KINDS:
        return []
    return [Media(path=path, kind=MEDIA_KINDS[path.suffix], **shared)]


def _salvaged_results(folder: Path, attempt: int, stop: int, names: KeyNames) -> list[list[Record]]:
    """Returns what a dead writer would have written at the end of the attempt, in one list for each kind.

    That is the provisional histograms, with their stored keys, and the best and last values.
    """
    written = itertools.takewhile(lambda line: line[1] < stop, lines.read(folder, attempt, with_points=False))
    histograms = scanning.provisional_histograms(entry for entry, _, _ in written)
    replay = Replay(folder).advance(stop).with_names(names)
    found: list[list[Record]] = [list(map(_distribution, histograms))]
    summary = replay.best_values()
    last = replay.metrics.last()
    if replay.metrics.is_rewound:
        for key in series.after_rewinds(replay)[1]:
            if last_name(key) not in replay.contents.annotated:
                summary[last_name(key)] = last[key][1] if key in last else math.nan
    if summary:
        found.append([Annotation(tags=(), notes=None, summary=summary, time=replay.contents.time)])
    return found


def _with_addresses(records: Sequence[Record], line: int) -> list[Item]:
    # This runs for every point, so the loops are left to `zip`.
    addresses = zip(itertools.repeat(line), itertools.count())
    return list(zip(addresses, records, strict=False))


def _console_bytes(entry: Entry) -> int:
    return len(entry.text.encode()) if isinstance(entry, ConsoleEntry) else 0


def _without_outdated_values(items: list[Item], lacks: Callable[[Item], bool]) -> list[list[Item]]:
    """Returns the lacking params or provenance, without the values of which the backend has a newer one."""
    newer: set[str] = set()
    found: list[list[Item]] = []
    for address, record in reversed(items):
        assert isinstance(record, Params | Provenance)
        dropped = record.dropped if isinstance(record, Params) else ()
        if not lacks((address, record)):
            newer.update(record.values, dropped)
            continue
        values = {name: value for name, value in record.values.items() if name not in newer}
        changes: dict[str, Any] = {"values": values}
        if dropped:
            changes["dropped"] = tuple(name for name in dropped if name not in newer)
        if any(changes.values()):
            found.append([(address, dataclasses.replace(record, **changes))])
    return found[::-1]


class WatchdogFindings:
    """Reads the findings that the watchdog leaves beside the journal while rank 0 is frozen.

    It remembers only in memory how many it has seen. The uploader's thread calls it.
    """

    def __init__(self, folder: Path, journal: JournalReader, live_attempt: int | None) -> None:
        self._folder = folder
        self._journal = journal
        self._first_attempt = live_attempt or 0
        self._looked_at = -math.inf
        self._seen = 0
        self._times_in_journal: dict[str, float] = {}
        self._searched_to = 0

    def news(self, cursor: Cursor) -> list[Record]:
        """Returns each version of a finding once, unless it is an earlier attempt's or is in the journal."""
        # The wait is a little less than a tick, so that each tick looks, but not each write.
        is_too_soon = time.monotonic() - self._looked_at < 0.9 * timeouts.UPLOADER_TICK
        if is_too_soon or cursor.offset <= self._first_attempt:
            return []
        self._looked_at = time.monotonic()
        versions = diagnosis_files.read_stalls(self._folder)[self._seen :]
        self._seen += len(versions)
        found = []
        for entry in versions:
            if entry.time >= (cursor.attempt_time or 0) and not self._is_in_journal(entry, cursor.attempt):
                found += records_of(entry, self._folder, cursor.console)
        return found

    def _is_in_journal(self, finding: FindingEntry, attempt: int) -> bool:
        """Returns whether the journal has this version of the finding, or a newer one."""
        for entry, _, end in self._journal.read(max(attempt, self._searched_to), with_points=False):
            self._searched_to = end
            if isinstance(entry, FindingEntry):
                self._times_in_journal[entry.id] = entry.time
        return finding.time <= self._times_in_journal.get(finding.id, -math.inf)
