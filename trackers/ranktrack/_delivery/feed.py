"""Reads a journal as records with addresses."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from ranktrack._delivery import positions
from ranktrack._delivery.averaging import Windows
from ranktrack._delivery.naming import Naming
from ranktrack._delivery.positions import Position
from ranktrack._delivery.rewinds import Rewinds
from ranktrack._delivery.translate import CONSOLE, POINT, Item, kind_of, records_of, salvaged
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.replay import Replay
from ranktrack._model.entries import ConsoleEntry, EndEntry, Entry, FileEntry, NamesEntry, StartEntry, Tables
from ranktrack._model.records import Params, Point, Provenance, Record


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
        position: Position,
        rewinds: Rewinds | None = None,
        naming: Naming | None = None,
    ) -> None:
        self.naming = naming or Naming(journal)
        self._first_read = position.offset
        self._rewinds = rewinds or Rewinds(journal, position.offset, position.attempt)
        self._folder, self._journal, self._at = folder, journal, position
        self._windows = Windows(position.window_sizes) if position.window_sizes else None
        if position.status == "running" and any(at < (position.offset, 0) for at, _ in position.window_sizes):
            for entry, begin, _ in journal.read(position.attempt, position.offset):
                if isinstance(entry, Tables):
                    self._items(entry, begin)  # fills the windows that were open there

    @property
    def position(self) -> Position:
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
            is_skipped = isinstance(entry, Tables) and not self._windows and postpones_points(begin)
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
        if (crc := self._at.checksum) is None:
            crc = positions.checksum(self._journal, self._at.offset)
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
        earlier = Position(
            offset=start, attempt=attempt, status="running", window_sizes=self._at.window_sizes
        )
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
        if not (stop := self.naming.outdated_to(entry, line, self._first_read)):
            return []
        naming = self.naming.settled()
        earlier = Feed(
            self._folder, self._journal, Position(window_sizes=self._at.window_sizes), naming=naming
        )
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
