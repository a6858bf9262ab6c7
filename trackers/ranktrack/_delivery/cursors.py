"""How far a backend has got in a journal.

A `Cursor` is the saved form, one for each destination, in `delivery/<backend>/<hash of the
destination>.json`. It has one offset, and the exceptions to it for each kind of record. While an uploader
runs, a `KindCursor` for each kind keeps those exceptions up to date.
"""

from __future__ import annotations

import contextlib
import hashlib
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import get_args
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from ranktrack._delivery.leases import Lease
from ranktrack._journal import attached, masking
from ranktrack._journal.layout import replace_file
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.locks import Lock
from ranktrack._journal.read import summary
from ranktrack._journal.write.disk import call_unless_stuck
from ranktrack._model.entries import StartEntry
from ranktrack._model.records import (
    Artifact,
    MetricDefinition,
    Record,
    RecordAtStep,
    Reference,
    Status,
    Text,
)
from ranktrack._model.secrets import process_masker
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import Warnings

DELIVERY = "delivery"
"""The folder, within a run folder, that has the saved cursors."""
_CHECKSUM_BYTES = 256
"""How many bytes before a cursor's offset its checksum covers. They include the end of a line."""
# A kind of record is the name of its class.
POINT = "Point"
CONSOLE = "Console"
HISTOGRAM = "Distribution"
ARTIFACT = "Artifact"
FILE_KINDS = (ARTIFACT, "Image", "Media")
"""The kinds whose upload may take long, and that a backend may keep in a store of their own."""
KINDS = tuple(dict.fromkeys([POINT, CONSOLE, HISTOGRAM, *(kind.__name__ for kind in get_args(Record))]))
"""All kinds, in the order in which their queues are written. Those that wait for a batch are the oldest."""

Address = tuple[int, int]
"""Identifies a record by the offset at which its line begins in the journal, and its index in that line."""
Item = tuple[Address, Record]
RefusedSpans = dict[str, list[tuple[Address, Address]]]
"""For each key or name, the first and last address of each unbroken series of its refused records."""
WindowSizes = list[tuple[Address, int]]
"""Each value that `mean_over_steps` has had, after the address from which it applies."""


class Cursor(msgspec.Struct, frozen=True):
    """What one destination has confirmed of a journal. Its fields are the stored format."""

    offset: int = 0
    """The backend has the journal up to this byte, except for `behind` and `refused`."""
    console: int = 0
    """The number of bytes of console text before `offset`."""
    attempt: int = 0
    """The offset at which the attempt that `offset` lies in begins."""
    status: Status | None = None
    """That attempt's status as far as it was read, or None before the first attempt."""
    closed: bool = False
    """Whether the backend's run was closed with that status."""
    url: str | None = None
    attempt_time: float | None = None
    """When that attempt began."""
    checksum: int | None = None
    """The checksum of the last bytes before `offset`. Release 0.1.0 saved neither this nor `attempt_time`."""
    behind: dict[str, Address] = {}
    """For a kind of record, the address from which the backend lacks all of that kind."""
    refused: dict[str, RefusedSpans] = {}
    """For a kind of record, those before `behind` that the backend has refused."""
    window_sizes: WindowSizes = []
    """They are kept so that reading a line again gives the same means at the same addresses."""
    tags: tuple[str, ...] = ()
    """The tags that the backend has been given, so that those which the run loses can be removed."""
    parts: dict[str, Cursor] = {}
    """The training's cursor has that of each attached part, by its folder's name. All are saved at once."""
    names: dict[str, str] = {}
    """In a part's cursor, the name on the backend of each "key KEY" and "file NAME" that another role has."""

    @property
    def lacking(self) -> list[str]:
        """The kinds of which the backend lacks records before `offset`, the furthest behind first."""
        return sorted({*self.behind, *self.refused}, key=self.complete_to)

    @property
    def window(self) -> int:
        """The latest value of `mean_over_steps`."""
        return self.window_sizes[-1][1] if self.window_sizes else 1

    def complete_to(self, kind: str) -> int:
        """Returns the offset before which the backend has all records of this kind."""
        firsts = [spans[0][0] for spans in self.refused.get(kind, {}).values()]
        return min([self.behind.get(kind, (self.offset, 0)), *firsts])[0]

    def first_unsent(self, kind: str) -> Address:
        """Returns the address from which no record of this kind has been sent."""
        if kind in self.behind:
            return self.behind[kind]
        if self.status == "running":
            return self.offset, 0
        # The records that were salvaged from an attempt have the offset of its end, and they were sent.
        return self.offset + 1, 0

    def with_window(self, steps: int, first: Address) -> Cursor:
        """Returns the cursor with means over `steps` steps from the address `first` on."""
        sizes = [(address, size) for address, size in self.window_sizes if address < first]
        is_same = steps == (sizes[-1][1] if sizes else 1)
        return replace(self, window_sizes=sizes if is_same else [*sizes, (first, steps)])

    def with_kinds(self, kinds: Iterable[KindCursor]) -> Cursor:
        """Returns the cursor with the present `behind` and `refused` of these kinds."""
        behind = {}
        refused = {}
        for kind in kinds:
            first_unsent, spans = kind.snapshot()
            if first_unsent is not None:
                behind[kind.name] = first_unsent
            if spans:
                refused[kind.name] = spans
        return replace(self, behind=behind, refused=refused)

    def save(self, path: Path) -> None:
        replace_file(path, masking.mask_lines(msgspec.json.encode(self), process_masker.known))


class KindCursor:
    """Tracks the records of one kind, from when an uploader reads them until the backend has answered them.

    Records are *answered*, which is taken or refused, in the journal's order. A refused one is skipped, and
    noted so that `restart` can offer it again.

    A failing record is *in doubt* while it is unclear whether the backend refuses that record or its whole
    kind. If the backend answers a later one, those in doubt count as refused. If it does not, the kind is set
    *aside*: nothing of it is written until the uploader reads it again, from the first record that it lacks.

    The uploader's thread calls it, and for the kinds of file so does the file thread. The lock keeps the
    saved part consistent. The rest is safe, since the uploader leaves those kinds alone during an upload.
    """

    def __init__(self, name: str, saved: Cursor) -> None:
        self.name = name
        self._lock = threading.Lock()
        self.behind = saved.behind.get(name)
        """The address from which the backend lacks all records, or None if it has answered all."""
        self._refused = {key: list(spans) for key, spans in saved.refused.get(name, {}).items()}
        """The records that were refused since the last `restart`."""
        self._to_offer: dict[str, deque[tuple[Address, Address]]] = {}
        """The records that were refused before the last `restart`, and have had no new answer."""
        self._growing: set[str] = set()
        """The names whose latest record was refused, so that another refusal extends that span."""

        # The fields below are not saved.
        self.awaiting_axes: deque[list[Item]] = deque()
        """The lines that wait, from the first whose axis has no value for it yet."""
        self.queue: list[Item] = []
        """The records that wait to be written. Each stays here until it is answered or in doubt."""
        self.in_doubt: list[tuple[Item, Exception]] = []
        self.has_skipped = False
        """Whether records in doubt have been skipped. They get one more try when the run ends."""
        self.aside_until: float | None = None
        """The monotonic time at which the kind is tried again, or None if it is not aside."""
        self.why_lacking: str | None = None
        """The backend's latest reason for not taking a record."""

    @property
    def is_aside(self) -> bool:
        return self.aside_until is not None

    @property
    def has_pending(self) -> bool:
        """Whether a record that was read still has no answer."""
        return bool(self.awaiting_axes or self.queue or self.in_doubt or self.is_aside)

    def expect(self, first: Address) -> None:
        """Notes that the backend lacks all records from this address on, until they are answered."""
        with self._lock:
            self.behind = first if self.behind is None else min(first, self.behind)

    def answer(self, items: Sequence[Item], *, is_refused: bool) -> None:
        """Moves past records that the backend has taken or refused."""
        (line, index), last = items[-1]
        with self._lock:
            if self.behind is not None:
                self.behind = max(self.behind, (line, index + 1))
            if is_refused or self._growing or self._to_offer:  # Usually no span can change.
                for address, record in items:
                    self._update_spans(name_of(record), address, is_refused)
            if isinstance(last, Artifact | Reference | Text) and not is_refused:
                # An older version must not be offered later, since it would replace this one.
                self._refused.pop(last.name, None)

    def mark_caught_up(self) -> None:
        """Notes that all records that were read have been answered, or no longer exist."""
        with self._lock:
            self.behind = None
            self._growing -= self._to_offer.keys()
            self._to_offer = {}

    def put_in_doubt(self, item: Item, error: Exception) -> None:
        """Moves the first record of the queue, which has failed alone, to those in doubt."""
        if not self.is_aside:
            self.in_doubt.append((item, error))
            del self.queue[:1]

    def skip_those_in_doubt(self) -> list[tuple[Item, Exception]]:
        """Counts the records in doubt as refused, and returns them with their errors."""
        skipped = list(self.in_doubt)
        for item, _ in skipped:
            self.answer([item], is_refused=True)
            self.has_skipped = True
        self.in_doubt.clear()
        return skipped

    def set_aside(self, until: float) -> None:
        """Drops the records that wait. They stay lacking, so they are read from the journal again later."""
        self.aside_until = until
        self.queue.clear()
        self.in_doubt.clear()

    def restart(self) -> None:
        """Prepares for the lacking records, refused ones included, to be read and offered again."""
        self.awaiting_axes.clear()
        with self._lock:
            self._to_offer = {name: deque(spans) for name, spans in self._all_refused().items()}
            self._refused = {}
            self._growing = set()

    def offer_again(self, name: str, end: int) -> None:
        """Counts this name's records before the offset `end` as refused, so that `restart` offers them."""
        with self._lock:
            self._to_offer.pop(name, None)
            self._growing.discard(name)
            self._refused[name] = [((0, 0), (end, -1))]

    def lacks(self, item: Item) -> bool:
        """Returns whether a record that is read again after `restart` has to be sent."""
        address, record = item
        with self._lock:
            if self.behind is not None and address >= self.behind:
                return True
            for first, last in self._to_offer.get(name_of(record), ()):
                if address <= last:
                    return address >= first
        return False

    def was_refused(self, item: Item) -> bool:
        """Returns whether a record that is being sent has had an answer before."""
        behind = self.behind
        return behind is None or item[0] < behind

    def snapshot(self) -> tuple[Address | None, RefusedSpans]:
        """Returns this kind's part of a `Cursor`: its `behind` and its `refused`."""
        with self._lock:
            return self.behind, self._all_refused()

    def _all_refused(self) -> RefusedSpans:
        found = {}
        for name in {**self._refused, **self._to_offer}:
            spans = [*self._refused.get(name, ()), *self._to_offer.get(name, ())]
            if spans:
                found[name] = spans
        return found

    def _update_spans(self, name: str, address: Address, is_refused: bool) -> None:
        """Adds a refused record to its name's spans, and takes any answered one out of those to offer."""
        to_offer = self._to_offer.get(name)
        while to_offer and to_offer[0][1] < address:
            to_offer.popleft()
            self._growing.discard(name)  # The backend has the records that lie between two spans.

        if is_refused:
            spans = self._refused.setdefault(name, [])
            first = spans.pop()[0] if name in self._growing else address
            spans.append((first, address))
            self._growing.add(name)
        else:
            self._growing.discard(name)

        if to_offer and to_offer[0][0] <= address:
            _, last = to_offer.popleft()
            if address < last:
                line, index = address
                to_offer.appendleft(((line, index + 1), last))
            else:
                self._growing.discard(name)


def kind_of(record: Record) -> str:
    return type(record).__name__


def name_of(record: Record) -> str:
    """Returns the key or name by which a record's refusals are grouped, or "" for a kind that has none."""
    if isinstance(record, RecordAtStep):
        return record.key
    if isinstance(record, MetricDefinition):
        return record.pattern
    return record.name if isinstance(record, Artifact | Text | Reference) else ""


class CursorFile:
    """Owns the file of one saved cursor, and the lock that makes an uploader its only user.

    The uploader's thread calls it.
    """

    def __init__(self, path: Path, warn: Warnings) -> None:
        # Without `parents`, a run folder that was moved is not created again.
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(exist_ok=True)
        self._path = path
        self._warn = warn
        self._saving: Future[None] | None = None
        self.lock = Lock(path.with_suffix(".lock"))
        self.lease = Lease(path)
        """It keeps out the uploaders that the lock does not, as those on other hosts may be."""
        self.wanted = path.with_suffix(".wanted")
        """Touching this file asks an attached process's uploader to give way."""

    def load(self) -> Cursor:
        return load(self._path)

    def save(self, cursor: Cursor) -> None:
        """Saves the cursor if it can. On a full or frozen disk, delivery matters more than its record."""
        give_up_at = time.monotonic() + timeouts.UPLOADER_CURSOR_SAVE
        is_same_folder = self.lock.is_at(self._path.with_suffix(".lock"))
        if is_same_folder and (self._saving is None or self._saving.done()):
            self._saving = call_unless_stuck(
                lambda: cursor.save(self._path), lambda: time.monotonic() > give_up_at, self._warn
            )


def path_for(folder: Path, backend: str, destination: str) -> Path:
    """Returns the file of the saved cursor for one destination of a backend."""
    digest = hashlib.sha256(destination.encode(errors="replace")).hexdigest()[:16]
    return folder_for(folder, backend) / f"{digest}.json"


def folder_for(folder: Path, backend: str) -> Path:
    """Returns the folder with a backend's saved cursors."""
    return folder / DELIVERY / quote(backend, safe="").replace(".", "%2E")


def load(path: Path) -> Cursor:
    """Returns the saved cursor, or one at the journal's start if there is none.

    It raises `OSError` if the file is there but cannot be read, since starting over would deliver everything
    twice.
    """
    try:
        return msgspec.json.decode(path.read_bytes(), type=Cursor)
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return Cursor()


def furthest(folder: Path, backend: str) -> Cursor:
    """Returns the cursor of the backend's most advanced destination."""
    return max(_all(folder, backend), key=progress, default=Cursor())


def _all(folder: Path, backend: str) -> list[Cursor]:
    found = []
    for path in folder_for(folder, backend).glob("*.json"):
        with contextlib.suppress(OSError):
            found.append(load(path))
    return found


def begun(folder: Path) -> list[str]:
    """Returns the backends that have a saved cursor."""
    return sorted({unquote(path.parent.name) for path in folder.glob(f"{DELIVERY}/*/*.json")})


def furthest_of_part(folder: Path, backend: str) -> Cursor:
    """Returns the most advanced cursor of the journal in `folder`, which may be an attached part's."""
    run = attached.run_of(folder)
    if run == folder:
        return furthest(run, backend)
    found = [replace(each.parts.get(folder.name, Cursor()), url=each.url) for each in _all(run, backend)]
    return max(found, key=progress, default=Cursor())


def progress(cursor: Cursor) -> tuple[int, bool, int]:
    """Returns a sort key by which the most advanced cursor comes last."""
    offset = cursor.offset + sum(part.offset for part in cursor.parts.values())
    return offset, cursor.closed, -len(cursor.lacking)


def is_complete(folder: Path, cursor: Cursor) -> bool:
    """Returns whether the backend has all that can be read of the journals, and its run is closed."""
    return cursor.closed and _has_all(folder, cursor) and has_all_parts(folder, cursor)


def has_all_parts(run: Path, cursor: Cursor) -> bool:
    """Returns whether the backend has each attached part up to the end of its last attempt."""
    return all(_has_all(part, cursor.parts.get(part.name, Cursor())) for part in attached.folders(run))


def may_move(folder: Path) -> bool:
    """Returns whether a run or a part is pending, and so may yet be renamed or copied into another."""
    run = summary.load(folder)
    return run.is_pending and summary.writer_is_alive(run, folder)


def _has_all(folder: Path, cursor: Cursor) -> bool:
    if cursor.status in ("running", None) or cursor.lacking:
        return False
    with contextlib.closing(JournalReader(folder, lambda begin, end: None)) as journal:
        if cursor.checksum is not None or cursor.offset > journal.stat().st_size:
            cursor = checked(cursor, journal)
        return next(journal.read(cursor.offset), None) is None


def checksum(journal: JournalReader, offset: int) -> int:
    """Returns the value of `Cursor.checksum` for this offset."""
    return journal.crc(max(0, offset - _CHECKSUM_BYTES), offset)


def checked(cursor: Cursor, journal: JournalReader, live_attempt: int | None = None) -> Cursor:
    """Returns the cursor, moved back if the journal lost its end and new attempts were written over that.

    A node's crash can cut a journal after an uploader has delivered its end. The cursor then goes to the
    start of the first attempt that it has not seen. `live_attempt` is the offset of the one being written.
    """
    if cursor.checksum == checksum(journal, cursor.offset):
        return cursor
    is_beyond_live_start = live_attempt is not None and cursor.offset > live_attempt
    if live_attempt is not None and is_beyond_live_start and not next(journal.read(live_attempt), None):
        # The uploader has started before the attempt's first line reached the disk.
        return _moved_back(cursor, live_attempt, checksum(journal, live_attempt))
    for entry, begin, _ in journal.read(0, with_points=False):
        if begin >= cursor.offset:
            break
        if isinstance(entry, StartEntry):
            seen_at = cursor.attempt_time
            is_later = begin == live_attempt if seen_at is None else entry.time > seen_at
            if is_later or begin > cursor.attempt:
                return _moved_back(cursor, begin, checksum(journal, begin))
    return cursor


def _moved_back(cursor: Cursor, offset: int, crc: int) -> Cursor:
    """Returns the cursor at an earlier offset, without the exceptions that lie beyond that."""
    end = offset, -1
    refused: dict[str, RefusedSpans] = {}
    for kind, by_name in cursor.refused.items():
        for name, spans in by_name.items():
            kept = [(first, min(last, end)) for first, last in spans if first < end]
            if kept:
                refused.setdefault(kind, {})[name] = kept
    behind = {kind: address for kind, address in cursor.behind.items() if address < end}
    # `console` stays, or new text would overwrite what only the backend still has.
    return replace(
        cursor,
        offset=offset,
        attempt=min(cursor.attempt, offset),
        status=None,
        closed=False,
        checksum=crc,
        behind=behind,
        refused=refused,
    )
