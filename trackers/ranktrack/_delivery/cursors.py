"""How far each destination has got: delivery/<backend>/<hash of the destination>.json."""

from __future__ import annotations

import contextlib
import hashlib
import time
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from ranktrack._journal import masking
from ranktrack._journal.layout import replace_file
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.locks import Lock
from ranktrack._journal.write.disk import call_unless_stuck
from ranktrack._model.entries import StartEntry
from ranktrack._model.records import (
    Artifact,
    Distribution,
    Image,
    Media,
    MetricDefinition,
    Point,
    Record,
    Reference,
    Rows,
    Status,
    Text,
)
from ranktrack._model.secrets import process_masker
from ranktrack._runtime.warnings import Warnings

DELIVERY = "delivery"
_CHECKED_BYTES = 256

Address = tuple[int, int]
"""Of a record: where its line begins in the journal, and its index in that line."""
RefusedSpans = dict[str, list[tuple[Address, Address]]]
"""For each key or name, the first and last address of each unbroken series of its records."""
WindowSizes = list[tuple[Address, int]]
"""Each value that `mean_over_steps` has had, after the address from which it applies."""


class Cursor(msgspec.Struct, frozen=True):
    offset: int = 0
    """The backend has the journal up to this byte, except for `behind` and `refused`."""
    console: int = 0
    """Bytes of console text before `offset`."""
    attempt: int = 0
    """Where the attempt that `offset` is in begins."""
    status: Status | None = None
    """That attempt's status as far as it was read; None before the first."""
    closed: bool = False
    url: str | None = None
    attempt_time: float | None = None
    checksum: int | None = None
    """Of the last bytes before `offset`. Release 0.1.0 saved neither this nor `attempt_time`."""
    behind: dict[str, Address] = {}
    """For a kind of record, the address from which the backend lacks all of that kind."""
    refused: dict[str, RefusedSpans] = {}
    """By kind, the records before `behind` that the backend has refused."""
    window_sizes: WindowSizes = []
    """Kept so that reading a line again gives the same means at the same addresses."""
    tags: tuple[str, ...] = ()
    """The tags that the backend has been given, so that those which the run loses can be removed."""

    @property
    def lacking(self) -> list[str]:
        """The kinds of which the backend lacks records before `offset`."""
        return sorted({*self.behind, *self.refused}, key=self.complete_to)

    def complete_to(self, kind: str) -> int:
        """The offset before which the backend has all records of this kind."""
        firsts = [spans[0][0] for spans in self.refused.get(kind, {}).values()]
        return min([self.behind.get(kind, (self.offset, 0)), *firsts])[0]

    def first_unsent(self, kind: str) -> Address:
        """An attempt that is over may have had records at `offset` itself: those that were salvaged."""
        return self.behind.get(kind, (self.offset + (self.status != "running"), 0))

    def with_window(self, steps: int, first: Address) -> Cursor:
        """With means over `steps` from the address `first` on."""
        sizes = [(address, size) for address, size in self.window_sizes if address < first]
        is_same = steps == (sizes[-1][1] if sizes else 1)
        return replace(self, window_sizes=sizes if is_same else [*sizes, (first, steps)])

    def save(self, path: Path) -> None:
        replace_file(path, masking.mask_lines(msgspec.json.encode(self), process_masker.known))


def path_for(folder: Path, backend: str, destination: str) -> Path:
    digest = hashlib.sha256(destination.encode(errors="replace")).hexdigest()[:16]
    return folder_for(folder, backend) / f"{digest}.json"


def load(path: Path) -> Cursor:
    """Raises OSError if the file is there but cannot be read: starting over would deliver all twice."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Cursor)
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return Cursor()


def furthest(folder: Path, backend: str) -> Cursor:
    """The position of the backend's most advanced destination."""
    found = [Cursor()]
    for path in folder_for(folder, backend).glob("*.json"):
        with contextlib.suppress(OSError):
            found.append(load(path))
    return max(found, key=progress)


def progress(position: Cursor) -> tuple[int, bool, int]:
    """Sorts positions, the most advanced last."""
    return position.offset, position.closed, -len(position.lacking)


def checksum(journal: JournalReader, offset: int) -> int:
    return journal.crc(max(0, offset - _CHECKED_BYTES), offset)


def checked(position: Cursor, journal: JournalReader, live_attempt: int | None = None) -> Cursor:
    """The position, moved back if the journal lost its end and new attempts were written in its place."""
    if position.checksum == checksum(journal, position.offset):
        return position
    if (
        live_attempt is not None
        and position.offset > live_attempt
        and not next(journal.read(live_attempt), None)
    ):
        # The uploader has started before the attempt's first line reached the disk.
        return _moved_back(position, live_attempt, checksum(journal, live_attempt))
    for entry, begin, _ in journal.read(0, with_points=False):
        if begin >= position.offset:
            break
        if isinstance(entry, StartEntry):
            seen = position.attempt_time
            is_later = begin == live_attempt if seen is None else entry.time > seen
            if is_later or begin > position.attempt:
                return _moved_back(position, begin, checksum(journal, begin))
    return position


def is_complete(folder: Path, position: Cursor) -> bool:
    """Whether the backend has all that can be read, and its run is closed."""
    if not position.closed or position.lacking:
        return False
    with contextlib.closing(JournalReader(folder, lambda begin, end: None)) as journal:
        if position.checksum is not None or position.offset > journal.stat().st_size:
            position = checked(position, journal)
        return next(journal.read(position.offset), None) is None


def _moved_back(position: Cursor, offset: int, crc: int) -> Cursor:
    end = offset, -1
    refused: dict[str, RefusedSpans] = {}
    for kind, by_name in position.refused.items():
        for name, spans in by_name.items():
            kept = [(first, min(last, end)) for first, last in spans if first < end]
            if kept:
                refused.setdefault(kind, {})[name] = kept
    behind = {kind: address for kind, address in position.behind.items() if address < end}
    # `console` stays, or new text would overwrite what only the backend still has.
    return replace(
        position,
        offset=offset,
        attempt=min(position.attempt, offset),
        status=None,
        closed=False,
        checksum=crc,
        behind=behind,
        refused=refused,
    )


def folder_for(folder: Path, backend: str) -> Path:
    return folder / DELIVERY / quote(backend, safe="").replace(".", "%2E")


# MERGED from position_file: The saved position of one destination, as its only uploader holds it.


_SAVE_WAIT = 2.0


class CursorFile:
    """Owns the file and its lock. The follower's thread calls it."""

    def __init__(self, path: Path, warn: Warnings) -> None:
        for folder in (path.parent.parent, path.parent):  # never a run folder that was moved
            folder.mkdir(exist_ok=True)
        self._path = path
        self._warn = warn
        self._saving: Future[None] | None = None
        self.lock = Lock(path.with_suffix(".lock"))

    def load(self) -> Cursor:
        return load(self._path)

    def save(self, position: Cursor) -> None:
        """On a full or frozen disk, delivery matters more than its record."""
        give_up_at = time.monotonic() + _SAVE_WAIT
        is_same_folder = self.lock.is_at(self._path.with_suffix(".lock"))
        if is_same_folder and (self._saving is None or self._saving.done()):
            self._saving = call_unless_stuck(
                lambda: position.save(self._path), lambda: time.monotonic() > give_up_at, self._warn
            )


Item = tuple[Address, Record]


def kind_of(record: Record) -> str:
    return type(record).__name__


def name_of(record: Record) -> str:
    if isinstance(record, Point | Image | Media | Rows | Distribution):
        return record.key
    if isinstance(record, MetricDefinition):
        return record.pattern
    return record.name if isinstance(record, Artifact | Text | Reference) else ""
