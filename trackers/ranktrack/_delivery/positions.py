"""How far each destination has got: delivery/<backend>/<hash of the destination>.json."""

from __future__ import annotations

import hashlib
from pathlib import Path
from urllib.parse import quote

import msgspec

from ranktrack._journal.lines import JOURNAL
from ranktrack._journal.summary import replace_file
from ranktrack._model.records import Status
from ranktrack._runtime import is_shortage

DELIVERY = "delivery"


class Position(msgspec.Struct):
    offset: int = 0
    """The backend has the journal up to this byte."""
    console: int = 0
    """Bytes of console text before `offset`."""
    attempt: int = 0
    """Where the attempt that `offset` is in begins."""
    status: Status | None = None
    """That attempt's status as far as it was read; None before the first."""
    closed: bool = False
    url: str | None = None

    def save(self, path: Path) -> None:
        replace_file(path, msgspec.json.encode(self))


def path_for(folder: Path, backend: str, destination: str) -> Path:
    digest = hashlib.sha256(destination.encode(errors="replace")).hexdigest()[:16]
    return _folder_for(folder, backend) / f"{digest}.json"


def load(path: Path) -> Position:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Position)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        if is_shortage(error):  # starting over would deliver everything twice
            raise
        return Position()


def furthest(folder: Path, backend: str) -> Position:
    """The position of the backend's most advanced destination."""
    found = map(load, _folder_for(folder, backend).glob("*.json"))
    return max(found, key=lambda position: (position.offset, position.closed), default=Position())


def is_complete(folder: Path, position: Position) -> bool:
    """Whether the backend has all that can be read, and its run is closed."""
    with (folder / JOURNAL).open("rb") as journal:
        journal.seek(position.offset)
        return position.closed and not journal.readline().endswith(b"\n")


def _folder_for(folder: Path, backend: str) -> Path:
    return folder / DELIVERY / quote(backend, safe="").replace(".", "%2E")
