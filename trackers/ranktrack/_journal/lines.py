"""The journal's format: one JSON object per line, whose first field is a checksum of the rest."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import get_args

import msgspec

from ranktrack._model.entries import Entry, StartEntry
from ranktrack._model.records import TrackerError

FORMAT = 1
JOURNAL = "journal.jsonl"

_PREFIX = b'{"crc":"%08x",'
_BODY = len(_PREFIX % 0)
_KINDS = {kind.__struct_config__.tag for kind in get_args(Entry)}
_decoder: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)
# Unlike msgspec's encoder, it writes only ASCII, and takes lone surrogates.
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def encode(entry: Entry) -> bytes:
    body = _dumps(msgspec.to_builtins(entry))[1:].encode()
    return b"%b%b\n" % (_PREFIX % zlib.crc32(body), body)


def check_format(found: object, folder: Path) -> None:
    if found != FORMAT:
        raise TrackerError(
            f"{folder} has run format {found!r}, and this ranktrack reads format {FORMAT}: upgrade ranktrack"
        )


def is_at(descriptor: int, path: Path) -> bool:
    """Whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


class JournalReader:
    """Holds a journal open, so that it reads the same file whatever happens to the folder."""

    def __init__(self, folder: Path, skipped: Callable[[str], None] = lambda message: None) -> None:
        self._path, self._skipped = folder / JOURNAL, skipped
        try:
            self._file = self._path.open("rb", buffering=0)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise TrackerError(f"cannot read {self._path}: {error.strerror}") from error

    @property
    def is_in_place(self) -> bool:
        return is_at(self._file.fileno(), self._path)

    def read(self, start: int = 0) -> Iterator[tuple[Entry, int, int]]:
        """Each entry from byte `start` on, with where it begins and ends. A torn last line is left alone."""
        # A new buffer each time: a torn line in the old one may have been replaced since.
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(start)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                end = start + len(line)
                try:
                    entry = self._decode(line.rstrip(b"\r\n"))
                except (ValueError, msgspec.DecodeError):
                    self._skipped(f"skipped a damaged line of {self._path}, bytes {start} to {end}")
                else:
                    if entry is not None:
                        yield entry, start, end
                start = end

    def close(self) -> None:
        self._file.close()

    def _decode(self, line: bytes) -> Entry | None:
        """None for a kind that a later release has added."""
        if line[:_BODY] != _PREFIX % zlib.crc32(line[_BODY:]):
            raise ValueError("wrong checksum")
        try:
            entry = _decoder.decode(line)
        except msgspec.DecodeError:  # an unknown kind, a newer format or a lone surrogate
            fields = json.loads(line)
            if fields.get("kind") not in _KINDS:
                return None
            check_format(fields.get("format", FORMAT), self._path.parent)
            entry = msgspec.convert(fields, Entry)
        if isinstance(entry, StartEntry):
            check_format(entry.format, self._path.parent)
        return entry


def read(
    folder: Path, start: int = 0, skipped: Callable[[str], None] = lambda message: None
) -> Iterator[tuple[Entry, int, int]]:
    """As `JournalReader.read`, for one pass."""
    reader = JournalReader(folder, skipped)
    try:
        yield from reader.read(start)
    finally:
        reader.close()
