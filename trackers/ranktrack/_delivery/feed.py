"""From journal entries to the records that backends get."""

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

from ranktrack._delivery import cursors
from ranktrack._delivery.cursors import Cursor, Item, kind_of, name_of
from ranktrack._delivery.rewriting import KeyNaming, RewindFilter, StepAverager
from ranktrack._journal import diagnosis_files, files, lines
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read import scanning, series
from ranktrack._journal.read.replay import Replay
from ranktrack._model import buckets, cells, entries, records
from ranktrack._model.entries import (
    ConsoleEntry,
    EndEntry,
    Entry,
    FileEntry,
    FindingEntry,
    NamesEntry,
    PointBatch,
    StartEntry,
)
from ranktrack._model.names import KeyNames, best_name, last_name
from ranktrack._model.params import shortened
from ranktrack._model.records import (
    Annotation,
    Artifact,
    Console,
    Distribution,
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
    Text,
)

POINT = "Point"
CONSOLE = "Console"
ARTIFACT = "Artifact"
FILES = ARTIFACT, "Image", "Media"
_RESULTS = "MetricDefinition", "Annotation", "Rows", "Distribution", "Reference"
KINDS = POINT, CONSOLE, "Params", "Provenance", "Text", "Notice", *_RESULTS, *FILES
"""The names of the record classes, which positions are saved with."""
_PLURALS = {
    CONSOLE: "console output",
    "Distribution": "histograms",
    "MetricDefinition": "definitions",
    **{kind: kind.lower() for kind in ("Params", "Provenance", "Media", "Rows")},
}


def records_of(entry: entries.Entry, folder: Path, console_offset: int) -> list[Record]:
    """Records of one kind; none for what is not whole, or a superseded copy that is gone."""
    match entry:
        case entries.PointBatch():
            return _points(entry) if entry.whole else []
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
            return [Artifact(name=entry.name, path=path, time=entry.time)] if path else []
        case entries.ReferenceEntry():
            return [Reference(name=entry.name, uri=entry.uri, time=entry.time)]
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
        case entries.LabelsEntry():
            return []  # The writer restarts its uploaders, which open the run with the new labels.
        case entries.SourceEntry() | entries.NamesEntry() | entries.ConfigEntry() | entries.WandbStateEntry():
            return []
        case entries.StartEntry() | entries.CauseEntry() | entries.EndEntry() | entries.RewindEntry():
            return []
        case _:
            assert_never(entry)


def salvaged(folder: Path, attempt: int, stop: int, names: KeyNames) -> list[list[Record]]:
    """For an attempt whose writer died: the histograms that were not whole, and the best and last values.

    The histograms have their stored keys.
    """
    written = itertools.takewhile(lambda line: line[1] < stop, lines.read(folder, attempt, with_points=False))
    histograms = scanning.provisional_histograms(entry for entry, _, _ in written)
    replay = Replay(folder).advance(stop).with_names(names)
    found: list[list[Record]] = [list(map(_distribution, histograms))]
    summary = replay.best_values()
    last = replay.metrics.last()
    for key in series.after_rewinds(replay)[1] if replay.metrics.is_rewound else ():
        if last_name(key) not in replay.contents.annotated:
            summary[last_name(key)] = last[key][1] if key in last else math.nan
    if summary:
        found.append([Annotation(tags=(), notes=None, summary=summary, time=replay.contents.time)])
    return found


def _media(entry: entries.ImageEntry | entries.MediaEntry, path: Path) -> list[Record]:
    shared: dict[str, Any] = {
        name: getattr(entry, name) for name in ("key", "step", "time", "caption", "index")
    }
    if isinstance(entry, entries.ImageEntry):
        return [Image(path=path, **shared)]
    return (
        [Media(path=path, kind=records.MEDIA_KINDS[path.suffix], **shared)]
        if path.suffix in records.MEDIA_KINDS
        else []
    )


def _distribution(entry: entries.HistogramEntry) -> Distribution:
    histogram = buckets.decoded(entry.buckets).histogram()
    return Distribution(key=entry.key, step=entry.step or 0, histogram=histogram, time=entry.time)


def _points(tables: entries.PointBatch) -> list[Record]:
    """Table by table, then step by step, then key by key."""
    rows = zip(tables.steps, tables.us, strict=True)
    values = iter(np.frombuffer(tables.values, "<f8").tolist())
    found: list[Record] = []
    first = 0
    for *_, width, height in tables.shapes:
        keys = tables.keys[first : first + width]
        first = first + width
        found += [
            Point(key=key, step=step, value=value, time=us / 1e6)
            for step, us in itertools.islice(rows, height)
            for key, value in zip(keys, values, strict=False)
        ]
    return found


def plural(kind: str) -> str:
    return _PLURALS.get(kind, f"{kind.lower()}s")


def describe(record: Record) -> str:
    """Without the step, so that one bad key is one warning."""
    kind = kind_of(record)
    if isinstance(record, Artifact | Text | Reference):
        return f"the {kind.lower()} {record.name!r}"
    if isinstance(record, Point | Image):
        return f"a {kind.lower()} of {record.key!r}"
    name = name_of(record)
    return f"{plural(kind)} of {name!r}" if name else f"a {kind.lower()} record"


# MERGED from feed: Reads a journal as records with addresses.


class FolderMoved(Exception):
    """A file is missing, but may have moved with the folder. The writer starts a new uploader there."""


class Feed:
    """Owns how far the journal has been read, and the open windows of means. For the follower's thread.

    It yields the records of one line at a time. By then `position` is past that line.
    """

    def __init__(
        self,
        folder: Path,
        journal: JournalReader,
        position: Cursor,
        rewinds: RewindFilter | None = None,
        naming: KeyNaming | None = None,
    ) -> None:
        self.naming = naming or KeyNaming(journal)
        self._first_read = position.offset
        self._rewinds = rewinds or RewindFilter(journal, position.offset, position.attempt)
        self._folder = folder
        self._journal = journal
        self._at = position
        self._windows = StepAverager(position.window_sizes) if position.window_sizes else None
        if position.status == "running" and any(at < (position.offset, 0) for at, _ in position.window_sizes):
            for entry, begin, _ in journal.read(position.attempt, position.offset):
                if isinstance(entry, PointBatch):
                    self._items(entry, begin)  # fills the windows that were open there

    @property
    def position(self) -> Cursor:
        return self._at

    def read(
        self,
        *,
        stop: float = math.inf,
        last_attempt: float = math.inf,
        postpones_points: Callable[[int], bool] = lambda line: False,
    ) -> Iterator[list[Item]]:
        """Up to the offset `stop`, and not into an attempt that begins after `last_attempt`."""
        for entry, begin, end in self._journal.read(self._at.offset, stop):
            if isinstance(entry, StartEntry):
                if self._at.status == "running":
                    yield from self.salvage_results(begin)
                    yield self.salvage(begin)
                if begin > last_attempt:
                    break
                self._at = replace(self._at, attempt=begin, attempt_time=entry.time, status="running")
            if isinstance(entry, NamesEntry):
                self.naming.learn(entry, begin)
                yield from self._under_new_names(entry, begin)
            is_skipped = isinstance(entry, PointBatch) and not self._windows and postpones_points(begin)
            items = [] if is_skipped else self._items(entry, begin)
            self._at = replace(
                self._at,
                offset=end,
                console=self._at.console + _console_bytes(entry),
                status=entry.status if isinstance(entry, EndEntry) else self._at.status or "running",
                checksum=None,
            )
            yield items

    def salvage(self, stop: int) -> list[Item]:
        """For an attempt whose writer died, and which ends at `stop`: the points that never became whole."""
        replay = Replay(self._folder).advance(stop, attempt=self._at.attempt).with_stored_keys()
        self._at = replace(self._at, status=replay.contents.status(writer_is_alive=False))
        return self._addressed([*replay.metrics.provisional()], stop, is_last=True)

    def salvage_results(self, stop: int) -> list[list[Item]]:
        """To be sent before `salvage`, which ends the attempt: its open histograms and its best values."""
        kinds = salvaged(self._folder, self._at.attempt, stop, self.naming.names)
        return [self._to_send([((stop, i), each) for i, each in enumerate(some)]) for some in kinds]

    def last_values_after_a_restart(self) -> dict[str, float]:
        """Each key's, if the journal ends here with a later attempt that has finished. Else nothing."""
        if not self._at.attempt or self._at.status != "finished":
            return {}
        replay = Replay(self._folder).advance()
        if replay.contents.offset != self._at.offset:
            return {}
        return {key: value for key, (_, value) in replay.metrics.last().items()}

    def checksum(self) -> int:
        crc = self._at.checksum
        if crc is None:
            crc = cursors.checksum(self._journal, self._at.offset)
            self._at = replace(self._at, checksum=crc)
        return crc

    def read_again(self, kind: str, start: int, lacks: Callable[[Item], bool]) -> Iterator[list[Item]]:
        """The records of one kind that the backend `lacks`, from the offset `start` up to `position`."""
        if kind == POINT:
            for items in self._points_again(start):
                yield list(filter(lacks, items))
        elif kind in ("Params", "Provenance"):
            yield from _without_outdated_values(list(self._others_again(kind, start)), lacks)
        else:
            yield from ([item] for item in self._others_again(kind, start) if lacks(item))

    def _points_again(self, start: int) -> Iterator[list[Item]]:
        entries = self._journal.read(0, start, with_points=False)
        attempt = max((begin for entry, begin, _ in entries if isinstance(entry, StartEntry)), default=0)
        earlier = Cursor(offset=start, attempt=attempt, status="running", window_sizes=self._at.window_sizes)
        feed = Feed(self._folder, self._journal, earlier, self._rewinds, self.naming)
        for items in feed.read(stop=self._at.offset):
            if items and isinstance(items[0][1], Point):
                yield items
        if feed.position.status == "running" and self._at.status not in ("running", None):
            yield feed.salvage(self._at.offset)

    def _others_again(self, kind: str, start: int) -> Iterator[Item]:
        def entries() -> Iterator[tuple[Entry, int, int]]:
            return self._journal.read(start, self._at.offset, with_points=False)

        console = self._at.console
        if kind == CONSOLE:
            console -= sum(_console_bytes(entry) for entry, _, _ in entries())
        for entry, begin, _ in entries():
            records = enumerate(self._records(entry, console))
            yield from self._to_send([((begin, i), r) for i, r in records if kind_of(r) == kind])
            for items in self._under_new_names(entry, begin) if isinstance(entry, NamesEntry) else ():
                yield from (item for item in items if kind_of(item[1]) == kind)
            console += _console_bytes(entry)

    def _under_new_names(self, entry: NamesEntry, line: int) -> list[list[Item]]:
        """What the backend may have under names that the entry has changed. It has the entry's line."""
        stop = self.naming.outdated_to(entry, line, self._first_read)
        if not stop:
            return []
        naming = self.naming.settled()
        earlier = Feed(self._folder, self._journal, Cursor(window_sizes=self._at.window_sizes), naming=naming)
        records = (record for items in earlier.read(stop=stop) for _, record in items)
        kinds = self.naming.renamed_by(entry, records)
        return [[((line, index), record) for index, record in enumerate(some)] for some in kinds]

    def _to_send(self, items: list[Item]) -> list[Item]:
        return self.naming.at_step(self._rewinds.surviving(items, self.naming.names))

    def _items(self, entry: Entry, begin: int) -> list[Item]:
        records = self._records(entry, self._at.console)
        return self._addressed(records, begin, is_last=isinstance(entry, EndEntry))

    def _records(self, entry: Entry, console: int) -> list[Record]:
        records = records_of(self.naming.unless_at_step(entry), self._folder, console)
        if not records and isinstance(entry, FileEntry) and not self._journal.is_in_place:
            raise FolderMoved
        return records

    def _addressed(self, records: Sequence[Record], line: int, *, is_last: bool) -> list[Item]:
        addresses = zip(itertools.repeat(line), itertools.count())
        if not self._windows or (records and not isinstance(records[0], Point)):
            return self._to_send(list(zip(addresses, records, strict=False)))
        means = self._windows.means(cast("Sequence[Point]", records), line, is_last=is_last)
        return self._to_send([(at, mean) for at, mean in zip(addresses, means, strict=False) if mean])


def _console_bytes(entry: Entry) -> int:
    return len(entry.text.encode()) if isinstance(entry, ConsoleEntry) else 0


def _without_outdated_values(items: list[Item], lacks: Callable[[Item], bool]) -> list[list[Item]]:
    """A value that is offered late must not replace a newer one that the backend has."""
    newer: set[str] = set()
    found: list[list[Item]] = []
    for address, record in reversed(items):
        assert isinstance(record, Params | Provenance)
        dropped = record.dropped if isinstance(record, Params) else ()
        if not lacks((address, record)):
            newer.update(record.values, dropped)
            continue
        changes: dict[str, Any] = {
            "values": {k: value for k, value in record.values.items() if k not in newer}
        }
        if dropped:
            changes["dropped"] = tuple(name for name in dropped if name not in newer)
        if any(changes.values()):
            found.append([(address, dataclasses.replace(record, **changes))])
    return found[::-1]


# MERGED from deputy_watch: Watches for the finding that another rank leaves beside the journal while rank 0
# is frozen.


LOOK_EVERY = 0.9
"""Seconds. A little less than between two polls of the journal, so that each of those looks."""


class WatchdogFindings:
    """Remembers how many versions it has seen, in memory only. The follower's thread calls it."""

    def __init__(self, folder: Path, journal: JournalReader, live_attempt: int | None) -> None:
        self._folder = folder
        self._journal = journal
        self._first_attempt = live_attempt or 0
        self._looked_at = -math.inf
        self._seen = 0
        self._times_in_journal: dict[str, float] = {}
        self._searched_to = 0

    def news(self, position: Cursor) -> list[Record]:
        """Each version once, unless it is an earlier attempt's, or the journal has it or a newer one."""
        if time.monotonic() - self._looked_at < LOOK_EVERY or position.offset <= self._first_attempt:
            return []
        self._looked_at = time.monotonic()
        versions = diagnosis_files.read_stalls(self._folder)[self._seen :]
        self._seen += len(versions)
        return [
            record
            for entry in versions
            if entry.time >= (position.attempt_time or 0) and not self._is_in_journal(entry, position.attempt)
            for record in records_of(entry, self._folder, position.console)
        ]

    def _is_in_journal(self, finding: FindingEntry, attempt: int) -> bool:
        for entry, _, end in self._journal.read(max(attempt, self._searched_to), with_points=False):
            self._searched_to = end
            if isinstance(entry, FindingEntry):
                self._times_in_journal[entry.id] = entry.time
        return finding.time <= self._times_in_journal.get(finding.id, -math.inf)
