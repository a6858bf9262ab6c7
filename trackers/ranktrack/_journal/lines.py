"""The journal's format: one JSON object per line, whose first field is a checksum of the rest."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np

from ranktrack._journal.layout import JOURNAL, is_at
from ranktrack._journal.packing import UnknownKey, Unpacker
from ranktrack._model.entries import (
    CompleteEntry,
    Entry,
    Line,
    NamesEntry,
    PackEntry,
    PointBatch,
    PointsEntry,
    StartEntry,
)
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import is_shortage

FORMAT = 3

_PREFIX = b'{"crc":"%08x",'
_BODY = len(_PREFIX % 0)
_KINDS = [kind.__struct_config__.tag for kind in get_args(Line)]
_POINTS = b'"kind":"pack"', b'"kind":"whole"', b'"kind":"points"'
_NAMES = b'"kind":"pack","names"'
_KEY_NAMES = b'"kind":"names"'
_DAMAGE = ValueError, zlib.error, msgspec.DecodeError
_CHUNK = 1 << 20
_decoder: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)
# Unlike msgspec's encoder, it writes only ASCII, and takes lone surrogates.
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def encode(entry: Line) -> bytes:
    is_pack = isinstance(entry, PackEntry)  # it holds no text, and speed matters
    whole = msgspec.json.encode(entry) if is_pack else _dumps(msgspec.to_builtins(entry)).encode()
    body = memoryview(whole)[1:]
    return b"".join([_PREFIX % zlib.crc32(body), body, b"\n"])


def check_format(found: object, folder: Path) -> None:
    if found not in range(1, FORMAT + 1):
        raise TrackerError(
            f"{folder} has run format {found!r}, and this ranktrack reads formats 1 to {FORMAT}: "
            "upgrade ranktrack"
        )


def damage_note(folder: Path, begin: int, end: int) -> str:
    return f"skipped a damaged line of {folder / JOURNAL}, bytes {begin} to {end}"


class JournalReader:
    """Holds a journal open, so that it reads the same file whatever happens to the folder.

    It gives the points of every format as `PointBatch`. `damaged` gets the offsets of each skipped line.
    """

    def __init__(self, folder: Path, damaged: Callable[[int, int], None]) -> None:
        self._path = folder / JOURNAL
        self._damaged = damaged
        try:
            self._file = self._path.open("rb", buffering=0)
        except OSError as error:
            if is_shortage(error):
                raise
            raise TrackerError(f"cannot read {self._path}: {error.strerror}") from error
        self._unpacker = Unpacker()
        self._searched = 0
        self._provisional: dict[int, PointBatch] = {}
        """The latest such entry by its offset, since a "whole" entry most often means that one."""

    @property
    def is_in_place(self) -> bool:
        return is_at(self._file.fileno(), self._path)

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def crc(self, begin: int, end: int, crc: int = 0) -> int:
        for start in range(begin, end, _CHUNK):
            crc = zlib.crc32(os.pread(self._file.fileno(), min(_CHUNK, end - start), start), crc)
        return crc

    def read(
        self, start: int = 0, stop: float = math.inf, *, with_points: bool = True
    ) -> Iterator[tuple[Entry, int, int]]:
        """Each entry between two offsets, with where it begins and ends. A torn last line is left alone."""
        for line, begin in self._lines(start, stop):
            if with_points or not line.startswith(_POINTS, _BODY):
                try:
                    entry = self._entry(line, begin)
                except _DAMAGE:
                    self._damaged(begin, begin + len(line))
                else:
                    if entry is not None:
                        yield entry, begin, begin + len(line)

    def read_names(self) -> Iterator[tuple[NamesEntry, int]]:
        """Each with where it ends. It decodes no other line, and reports no damage."""
        for line, begin in self._lines(0, math.inf):
            if line.startswith(_KEY_NAMES, _BODY):
                with contextlib.suppress(*_DAMAGE):
                    entry = self._decode(line)
                    if isinstance(entry, NamesEntry):
                        yield entry, begin + len(line)

    def close(self) -> None:
        self._file.close()

    def _lines(self, begin: int, stop: float) -> Iterator[tuple[bytes, int]]:
        """A line is always taken from one read: the torn end of an earlier one may have been replaced."""
        size = 1 << 13
        while begin < stop:
            chunk = os.pread(self._file.fileno(), int(min(size, stop - begin)), begin)
            whole = chunk.rfind(b"\n") + 1
            for line in io.BytesIO(chunk[:whole]):
                yield line, begin
                begin += len(line)
            if not whole and len(chunk) < size:
                return
            size = min(4 * size, _CHUNK) if whole else 4 * size

    def _entry(self, line: bytes, begin: int) -> Entry | None:
        try:
            found = self._decode(line)
        except ValueError:  # a secret in it may be half masked
            line = reread_line(self._path.parent, self._file.fileno(), begin, len(line))
            found = self._decode(line)
        match found:
            case PackEntry():
                tables = _checked(self._unpack(found, begin))
                if not tables.whole:
                    self._provisional = {begin: tables}
                return tables
            case CompleteEntry():
                return self._provisional_at(begin - found.back, begin)._replace(whole=True)
            case PointsEntry():
                height = len(found.steps)
                width = len(found.keys)
                values = np.frombuffer(found.values, "<f8").reshape(width, height).T.tobytes()
                shape = *found.position, width, height
                return _checked(PointBatch(found.whole, [shape], found.keys, found.steps, found.us, values))
            case StartEntry():
                check_format(found.format, self._path.parent)
        return found

    def _decode(self, line: bytes) -> Line | None:
        """None for a kind that a later release has added."""
        if line[:_BODY] != _PREFIX % zlib.crc32(line[_BODY:].rstrip(b"\r\n")):
            raise ValueError("wrong checksum")
        try:
            return _decoder.decode(line)
        except msgspec.DecodeError:  # an unknown kind, a newer format or a lone surrogate
            fields = json.loads(line)
            if fields.get("kind") not in _KINDS:
                return None
            check_format(fields.get("format", FORMAT), self._path.parent)
            entry: Line = msgspec.convert(fields, Line)
            return entry

    def _unpack(self, entry: PackEntry, begin: int) -> PointBatch:
        since = self._unpacker.since
        try:
            return self._unpacker.unpack(entry, begin)
        except UnknownKey:  # reading began after the lines with the names
            start = max(since, self._searched) if since == self._unpacker.since else self._unpacker.since
        for line, at in self._lines(max(start, 0), begin):
            self._searched = at + len(line)
            if line.startswith(_NAMES, _BODY):
                with contextlib.suppress(*_DAMAGE):  # or a name is in a later line still
                    named = self._decode(line)
                    if isinstance(named, PackEntry):
                        self._unpacker.learn(named)
                        return self._unpacker.unpack(entry, begin)
        raise UnknownKey

    def _provisional_at(self, begin: int, stop: int) -> PointBatch:
        tables = self._provisional.get(begin)
        if tables:
            return tables
        line, _ = next(self._lines(max(begin, 0), stop), (b"", 0))
        entry = self._decode(line)
        if not isinstance(entry, PackEntry):
            raise ValueError("no points are there")
        return _checked(self._unpack(entry, begin))


def _checked(tables: PointBatch) -> PointBatch:
    keys = steps = values = 0
    for _, _, _, width, height in tables.shapes:
        if width < 1 or height < 1:
            raise ValueError("an empty table")
        keys = keys + width
        steps = steps + height
        values = values + width * height
    found = len(tables.keys), len(tables.steps), len(tables.us), len(tables.values)
    if not values or found != (keys, steps, steps, 8 * values):
        raise ValueError("the sizes do not match")
    if len(tables.ranks) / values not in (0, 1, 2, 4, 8):
        raise ValueError("the ranks do not match the values")
    return tables


def open_reader(folder: Path, skipped: Callable[[str], None]) -> JournalReader:
    """`skipped` gets a note about each damaged line."""
    return JournalReader(folder, lambda begin, end: skipped(damage_note(folder, begin, end)))


def read(
    folder: Path,
    start: int = 0,
    skipped: Callable[[str], None] = lambda message: None,
    *,
    with_points: bool = True,
) -> Iterator[tuple[Entry, int, int]]:
    """As `JournalReader.read`, for one pass."""
    with contextlib.closing(open_reader(folder, skipped)) as reader:
        yield from reader.read(start, with_points=with_points)


# MERGED from rewrites: .journal.masked: the file that makes it safe to overwrite lines of the journal while
# others read it.
# MERGED from rewrites: The writer puts the new lines here first. A reader that finds a line half
# overwritten, be it for an
# MERGED from rewrites: instant or because the writer was killed, takes it from here. The file begins with a
# mark that changes
# MERGED from rewrites: with every rewrite, by which the caches know that they may hold what is now masked.


MASKED = ".journal.masked"
_MARK_LENGTH = 16


def announce_rewrite(folder: Path, lines: Mapping[int, bytes]) -> None:
    """`lines` are by their offset, and end in a newline. Call it with none once they are written."""
    listed = b"".join(b"%d %b" % item for item in lines.items())
    draft = folder / f"{MASKED}.new"
    draft.write_bytes(secrets.token_hex(_MARK_LENGTH // 2).encode() + b"\n" + listed)
    draft.replace(folder / MASKED)


def rewrite_mark(folder: Path) -> str:
    """Empty if no line was ever overwritten."""
    return _read(folder, _MARK_LENGTH).decode(errors="replace")


def announced_lines(folder: Path) -> dict[int, bytes]:
    found = {}
    for item in _read(folder).split(b"\n")[1:-1]:
        offset, _, line = item.partition(b" ")
        with contextlib.suppress(ValueError):
            found[int(offset)] = line + b"\n"
    return found


def reread_line(folder: Path, journal: int, begin: int, size: int) -> bytes:
    """For a line that has failed its checksum. `journal` is a descriptor."""
    while True:
        before = rewrite_mark(folder)
        line = announced_lines(folder).get(begin, b"")
        if len(line) != size:
            line = os.pread(journal, size, begin)
        if rewrite_mark(folder) == before:
            return line


def _read(folder: Path, size: int = -1) -> bytes:
    try:
        with (folder / MASKED).open("rb") as file:
            return file.read(size)
    except OSError as error:
        if is_shortage(error):
            raise
        return b""
