"""Encodes and decodes the journal's lines: JSON objects whose first field is a checksum of the rest.

`encode` makes a line, and `JournalReader` reads lines between two byte offsets. Offsets are how the index,
the uploaders and packed points refer to a line, so no line ever moves or changes its length.

A line is overwritten only to mask a secret. The last part of this module makes that safe for readers, through
the file .journal.masked. The writer lists the new lines there first, so a reader that finds a line half
overwritten, for an instant or because the writer was killed, takes it from that list. The file begins with a
random *mark* that changes with every rewrite, by which the caches know that they may still hold the secret.
"""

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

from ranktrack._journal.layout import JOURNAL, MASKED, is_at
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
"""The format that this release writes. It reads all earlier ones too."""

_CHECKSUM = b'{"crc":"%08x",'
BODY_OFFSET = len(_CHECKSUM % 0)
"""Where in a line the body begins, which is the part that the checksum covers."""

# A body begins with its kind, so lines can be picked or skipped without being decoded.
_POINTS = b'"kind":"pack"', b'"kind":"whole"', b'"kind":"points"'
_PACK_WITH_KEYS = b'"kind":"pack","names"'
_NAMES = b'"kind":"names"'

_KNOWN_KINDS = [kind.__struct_config__.tag for kind in get_args(Line)]
_DAMAGE = ValueError, zlib.error, msgspec.DecodeError

_FIRST_READ_BYTES = 1 << 13
"""Reads begin small, since many callers want one line, and grow up to `_LARGEST_READ_BYTES`."""
_LARGEST_READ_BYTES = 1 << 20
_MARK_LENGTH = 16
"""The mark has this many hexadecimal digits."""

_decoder: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)
# Unlike msgspec's encoder, this one writes only ASCII, and takes lone surrogates.
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def encode(entry: Line) -> bytes:
    """Returns the entry's line, with its checksum and its newline."""
    # Points take the quicker encoder, which is safe since they hold no text.
    is_pack = isinstance(entry, PackEntry)
    text = msgspec.json.encode(entry) if is_pack else _dumps(msgspec.to_builtins(entry)).encode()
    body = memoryview(text)[1:]
    return b"".join([checksum_field(body), body, b"\n"])


def checksum_field(body: bytes | memoryview) -> bytes:
    """Returns what comes before `body` in its line: the opening brace and the checksum."""
    return _CHECKSUM % zlib.crc32(body)


def check_format(found: object, folder: Path) -> None:
    """Raises `TrackerError` unless this release can read the format."""
    if found not in range(1, FORMAT + 1):
        raise TrackerError(
            f"{folder} has run format {found!r}, and this ranktrack reads formats 1 to {FORMAT}: "
            "upgrade ranktrack"
        )


class JournalReader:
    """Reads entries from a journal, which it holds open, whatever happens to the folder.

    It gives the points of every format as a `PointBatch`. It skips a damaged line, and calls `damaged` with
    the offsets at which that begins and ends. One thread at a time may use it.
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
        self._searched_to = 0
        """How far `_unpack` has searched for the lines that name keys."""
        self._provisional: dict[int, PointBatch] = {}
        """The latest provisional points, by their offset. A `CompleteEntry` usually refers to these."""

    @property
    def is_in_place(self) -> bool:
        """Whether the open journal is still at its path, and has not been moved or deleted."""
        return is_at(self._file.fileno(), self._path)

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def crc(self, begin: int, end: int, crc: int = 0) -> int:
        """Returns the CRC-32 of the bytes between two offsets, continuing from `crc`."""
        for start in range(begin, end, _LARGEST_READ_BYTES):
            size = min(_LARGEST_READ_BYTES, end - start)
            crc = zlib.crc32(os.pread(self._file.fileno(), size, start), crc)
        return crc

    def read(
        self, start: int = 0, stop: float = math.inf, *, with_points: bool = True
    ) -> Iterator[tuple[Entry, int, int]]:
        """Yields each entry between two offsets, with the offsets at which its line begins and ends.

        A torn last line is left for a later call, since the writer may be in the middle of it.
        """
        for line, begin in self._lines(start, stop):
            if not with_points and line.startswith(_POINTS, BODY_OFFSET):
                continue
            try:
                entry = self._entry(line, begin)
            except _DAMAGE:
                self._damaged(begin, begin + len(line))
                continue
            if entry is not None:
                yield entry, begin, begin + len(line)

    def read_names(self) -> Iterator[tuple[NamesEntry, int]]:
        """Yields each `NamesEntry` with where it ends. It decodes no other line, and reports no damage."""
        for line, begin in self._lines(0, math.inf):
            if line.startswith(_NAMES, BODY_OFFSET):
                with contextlib.suppress(*_DAMAGE):
                    entry = self._decode(line)
                    if isinstance(entry, NamesEntry):
                        yield entry, begin + len(line)

    def close(self) -> None:
        self._file.close()

    def _lines(self, begin: int, stop: float) -> Iterator[tuple[bytes, int]]:
        """Yields each line that has its newline, with its offset.

        No line is put together from two reads, since a new attempt may have replaced a torn end in between.
        """
        size = _FIRST_READ_BYTES
        while begin < stop:
            chunk = os.pread(self._file.fileno(), int(min(size, stop - begin)), begin)
            end_of_lines = chunk.rfind(b"\n") + 1
            for line in io.BytesIO(chunk[:end_of_lines]):
                yield line, begin
                begin += len(line)
            if end_of_lines:
                size = min(4 * size, _LARGEST_READ_BYTES)
            elif len(chunk) == size:  # The line is longer than the read.
                size *= 4
            else:
                return

    def _entry(self, line: bytes, begin: int) -> Entry | None:
        """Decodes a line, and unpacks its points. Raises one of `_DAMAGE` if it is damaged."""
        try:
            found = self._decode(line)
        except ValueError:  # The writer may be masking a secret in this line.
            line = reread_line(self._path.parent, self._file.fileno(), begin, len(line))
            found = self._decode(line)
        match found:
            case PackEntry():
                batch = _checked(self._unpack(found, begin))
                if not batch.complete:
                    self._provisional = {begin: batch}
                return batch
            case CompleteEntry():
                return self._provisional_at(begin - found.back, begin)._replace(complete=True)
            case PointsEntry():
                return _checked(_from_format_1(found))
            case StartEntry():
                check_format(found.format, self._path.parent)
        return found

    def _decode(self, line: bytes) -> Line | None:
        """Checks and decodes a line. Returns None for a kind that a later release has added."""
        if line[:BODY_OFFSET] != _CHECKSUM % zlib.crc32(line[BODY_OFFSET:].rstrip(b"\r\n")):
            raise ValueError("wrong checksum")
        try:
            return _decoder.decode(line)
        except msgspec.DecodeError:  # The line has an unknown kind, a newer format or a lone surrogate.
            fields = json.loads(line)
            if fields.get("kind") not in _KNOWN_KINDS:
                return None
            check_format(fields.get("format", FORMAT), self._path.parent)
            entry: Line = msgspec.convert(fields, Line)
            return entry

    def _unpack(self, entry: PackEntry, begin: int) -> PointBatch:
        """Unpacks points. If reading began after the lines that name their keys, it goes back for those."""
        known_since = self._unpacker.since
        with contextlib.suppress(UnknownKey):
            return self._unpacker.unpack(entry, begin)

        start = self._unpacker.since
        if start == known_since:  # The numbering is the same, so what earlier searches found still holds.
            start = max(start, self._searched_to)
        for line, offset in self._lines(max(start, 0), begin):
            self._searched_to = offset + len(line)
            if line.startswith(_PACK_WITH_KEYS, BODY_OFFSET):
                with contextlib.suppress(*_DAMAGE):  # This includes `UnknownKey`, so the search goes on.
                    earlier = self._decode(line)
                    if isinstance(earlier, PackEntry):
                        self._unpacker.learn(earlier)
                        return self._unpacker.unpack(entry, begin)
        raise UnknownKey

    def _provisional_at(self, begin: int, stop: int) -> PointBatch:
        """Returns the points of the earlier line that begins at `begin`."""
        if begin in self._provisional:
            return self._provisional[begin]
        line, _ = next(self._lines(max(begin, 0), stop), (b"", 0))
        entry = self._decode(line)
        if not isinstance(entry, PackEntry):
            raise ValueError("no points are there")
        return _checked(self._unpack(entry, begin))


def open_reader(folder: Path, skipped: Callable[[str], None]) -> JournalReader:
    """Opens a reader that calls `skipped` with a message about each damaged line."""
    return JournalReader(folder, lambda begin, end: skipped(damage_note(folder, begin, end)))


def read(
    folder: Path,
    start: int = 0,
    skipped: Callable[[str], None] = lambda message: None,
    *,
    with_points: bool = True,
) -> Iterator[tuple[Entry, int, int]]:
    """Opens the journal, yields what `JournalReader.read` does, and closes it."""
    with contextlib.closing(open_reader(folder, skipped)) as reader:
        yield from reader.read(start, with_points=with_points)


def damage_note(folder: Path, begin: int, end: int) -> str:
    """Returns the message that tells the user of a damaged line."""
    return f"skipped a damaged line of {folder / JOURNAL}, bytes {begin} to {end}"


def _from_format_1(entry: PointsEntry) -> PointBatch:
    """Transposes the values, which format 1 stored key by key."""
    key_count = len(entry.keys)
    step_count = len(entry.steps)
    values = np.frombuffer(entry.values, "<f8").reshape(key_count, step_count).T.tobytes()
    shape = (*entry.round_lap_visit, key_count, step_count)
    return PointBatch(entry.complete, [shape], entry.keys, entry.steps, entry.us, values)


def _checked(batch: PointBatch) -> PointBatch:
    """Raises `ValueError` unless the lengths of the fields fit the shapes, which all readers count on."""
    keys = 0
    steps = 0
    values = 0
    for _, _, _, key_count, step_count in batch.shapes:
        if key_count < 1 or step_count < 1:
            raise ValueError("an empty block")
        keys += key_count
        steps += step_count
        values += key_count * step_count
    lengths = (len(batch.keys), len(batch.steps), len(batch.us), len(batch.values))
    if not values or lengths != (keys, steps, steps, 8 * values):
        raise ValueError("the sizes do not match")
    if len(batch.ranks) / values not in (0, 1, 2, 4, 8):
        raise ValueError("the ranks do not match the values")
    return batch


# Overwriting lines while others read them.


def announce_rewrite(folder: Path, lines: Mapping[int, bytes]) -> None:
    """Lists the lines that the writer is about to overwrite, under a new mark.

    `lines` has each new line, with its newline, by its offset. Call it again with none once they are written.
    """
    mark = secrets.token_hex(_MARK_LENGTH // 2).encode()
    listed = b"".join(b"%d %b" % (offset, line) for offset, line in lines.items())
    draft = folder / f"{MASKED}.new"
    draft.write_bytes(mark + b"\n" + listed)
    draft.replace(folder / MASKED)


def rewrite_mark(folder: Path) -> str:
    """Returns the present mark, which is empty if no line was ever overwritten."""
    return _read_announcement(folder, _MARK_LENGTH).decode(errors="replace")


def announced_lines(folder: Path) -> dict[int, bytes]:
    """Returns the lines of a rewrite that has begun and not ended, by their offset."""
    found = {}
    for item in _read_announcement(folder).split(b"\n")[1:-1]:
        offset, _, line = item.partition(b" ")
        with contextlib.suppress(ValueError):
            found[int(offset)] = line + b"\n"
    return found


def reread_line(folder: Path, descriptor: int, begin: int, size: int) -> bytes:
    """Reads a line that has failed its checksum once more, in a way that no rewrite can disturb."""
    while True:
        mark = rewrite_mark(folder)
        line = announced_lines(folder).get(begin, b"")
        if len(line) != size:
            line = os.pread(descriptor, size, begin)
        if rewrite_mark(folder) == mark:
            return line


def _read_announcement(folder: Path, size: int = -1) -> bytes:
    try:
        with (folder / MASKED).open("rb") as file:
            return file.read(size)
    except OSError as error:
        if is_shortage(error):
            raise
        return b""
