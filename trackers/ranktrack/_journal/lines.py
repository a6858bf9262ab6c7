"""The journal's format: one JSON object per line, whose first field is a checksum of the rest."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ranktrack._model.records import TrackerError

FORMAT = 1
JOURNAL = "journal.jsonl"
Entry = dict[str, Any]

_PREFIX = b'{"crc":"%08x",'
_BODY = len(_PREFIX % 0)
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def encode(entry: Entry) -> bytes:
    body = _dumps(entry)[1:].encode()
    return b"%b%b\n" % (_PREFIX % zlib.crc32(body), body)


def decode(line: bytes) -> Entry | None:
    """None if the line is damaged."""
    line = line.rstrip(b"\r\n")
    if len(line) <= _BODY or line[:_BODY] != _PREFIX % zlib.crc32(line[_BODY:]):
        return None
    entry: Entry = json.loads(line)
    return entry


def check_format(found: object, folder: Path) -> None:
    if found != FORMAT:
        raise TrackerError(
            f"{folder} has run format {found!r}, and this ranktrack reads format {FORMAT}: upgrade ranktrack"
        )


def read(
    folder: Path, start: int = 0, skipped: Callable[[str], None] = lambda message: None
) -> Iterator[tuple[Entry, int, int]]:
    """Each entry from byte `start` on, with where it begins and ends. A torn last line is left alone."""
    path = folder / JOURNAL
    try:
        file = path.open("rb")
    except OSError as error:
        raise TrackerError(f"cannot read {path}: {error.strerror}") from error
    with file:
        file.seek(start)
        for line in file:
            if not line.endswith(b"\n"):
                return
            entry, end = decode(line), start + len(line)
            if entry is None:
                skipped(f"skipped a damaged line of {path}, bytes {start} to {end}")
            else:
                if entry["kind"] == "start":
                    check_format(entry["format"], folder)
                yield entry, start, end
            start = end
