"""How far each destination has got: delivery/<backend>/<hash of the destination>.json."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from ranktrack._journal import masking
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.summary import replace_file
from ranktrack._model.entries import StartEntry
from ranktrack._model.records import Status
from ranktrack._model.secrets import process_masker

DELIVERY = "delivery"
_CHECKED_BYTES = 256

Address = tuple[int, int]
"""Of a record: where its line begins in the journal, and its index in that line."""
Spans = dict[str, list[tuple[Address, Address]]]
"""For each key or name, the first and last address of each unbroken series of its records."""
Sizes = list[tuple[Address, int]]
"""Each value that `mean_over_steps` has had, after the address from which it applies."""


class Position(msgspec.Struct, frozen=True):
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
    refused: dict[str, Spans] = {}
    """By kind, the records before `behind` that the backend has refused."""
    window_sizes: Sizes = []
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

    def with_window(self, steps: int, first: Address) -> Position:
        """With means over `steps` from the address `first` on."""
        sizes = [(address, size) for address, size in self.window_sizes if address < first]
        is_same = steps == (sizes[-1][1] if sizes else 1)
        return replace(self, window_sizes=sizes if is_same else [*sizes, (first, steps)])

    def save(self, path: Path) -> None:
        replace_file(path, masking.lines(msgspec.json.encode(self), process_masker.known))


def path_for(folder: Path, backend: str, destination: str) -> Path:
    digest = hashlib.sha256(destination.encode(errors="replace")).hexdigest()[:16]
    return folder_for(folder, backend) / f"{digest}.json"


def load(path: Path) -> Position:
    """Raises OSError if the file is there but cannot be read: starting over would deliver all twice."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Position)
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return Position()


def furthest(folder: Path, backend: str) -> Position:
    """The position of the backend's most advanced destination."""
    found = [Position()]
    for path in folder_for(folder, backend).glob("*.json"):
        with contextlib.suppress(OSError):
            found.append(load(path))
    return max(found, key=progress)


def progress(position: Position) -> tuple[int, bool, int]:
    """Sorts positions, the most advanced last."""
    return position.offset, position.closed, -len(position.lacking)


def checksum(journal: JournalReader, offset: int) -> int:
    return journal.crc(max(0, offset - _CHECKED_BYTES), offset)


def checked(position: Position, journal: JournalReader, live_attempt: int | None = None) -> Position:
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


def is_complete(folder: Path, position: Position) -> bool:
    """Whether the backend has all that can be read, and its run is closed."""
    if not position.closed or position.lacking:
        return False
    with contextlib.closing(JournalReader(folder, lambda begin, end: None)) as journal:
        if position.checksum is not None or position.offset > journal.stat().st_size:
            position = checked(position, journal)
        return next(journal.read(position.offset), None) is None


def _moved_back(position: Position, offset: int, crc: int) -> Position:
    end = offset, -1
    refused: dict[str, Spans] = {}
    for kind, by_name in position.refused.items():
        for name, spans in by_name.items():
            if kept := [(first, min(last, end)) for first, last in spans if first < end]:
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
