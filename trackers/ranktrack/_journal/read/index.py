"""index/: a saved replay, so that a reader need not go through the whole journal. It is only a cache.

`state` is replaced whole. It names a file of segments, which is only ever appended to.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from ranktrack._journal import lines
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.locks import Lock
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import is_shortage

INDEX = "index"
SMALLEST_JOURNAL = 1 << 20
"""A shorter journal gets no index: it is read in a few hundredths of a second."""
SMALLEST_UPDATE = 1 << 16
IN_MEMORY = 32 << 20
_VERSION = 2
_EDGE = 4096
_ROOM_TO_LEAVE = 256 << 20
State = TypeVar("State", bound=msgspec.Struct)


class _Header(msgspec.Struct):
    """Which journal the state was made from."""

    version: int
    fields: tuple[str, ...]
    """Of the state. A release that replays a new kind of entry has others."""
    segments: int
    """The number in the name of the file of segments."""
    offset: int
    crc: int
    """Of the journal up to `offset`."""
    edges_crc: int
    size: int
    modified: int
    mark: str = ""
    """From `rewrites.mark`."""


class Index:
    """One replay's view of the index. Any process may update it, while it holds the lock."""

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        self._folder = folder / INDEX
        self._is_read_only = read_only
        self._is_updating = False
        self.forget()

    def forget(self) -> None:
        """The next update begins a new index."""
        self._segments = secrets.randbits(48)
        self._offset = 0
        self._crc = 0
        self._is_copy = False
        self._mark = lines.rewrite_mark(self._folder.parent)

    @property
    def _is_outdated(self) -> bool:
        """Whether a secret has been masked in the journal since the replay began, which may still hold it."""
        return self._mark != lines.rewrite_mark(self._folder.parent)

    def load(self, journal: JournalReader, kind: type[State], stop: float) -> State | None:
        """None unless the index is sound, belongs to this journal, and covers it no further than `stop`."""
        self._mark = lines.rewrite_mark(self._folder.parent)
        try:
            crc, head, body = (self._folder / "state").read_bytes().split(b"\n", 2)
            if int(crc) != zlib.crc32(body, zlib.crc32(head)):
                return None
            header, now = msgspec.json.decode(head, type=_Header), journal.stat()
            if (header.version, header.fields, header.mark) != (_VERSION, kind.__struct_fields__, self._mark):
                return None
            if header.offset > min(stop, now.st_size) or header.edges_crc != _edges_crc(
                journal, header.offset
            ):
                return None
            # A journal that has changed but not grown was copied or edited. Only its contents tell which.
            is_touched = now.st_size <= header.size and now.st_mtime_ns != header.modified
            if is_touched and header.crc != journal.crc(0, header.offset):
                return None
            state = msgspec.json.decode(body, type=kind)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            if is_shortage(error):
                raise
            return None
        self._segments, self._offset, self._crc = header.segments, header.offset, header.crc
        self._is_copy = is_touched
        return state

    def is_due(self, size: float, *, eagerly: bool = False) -> bool:
        """Whether an update pays, with a journal of `size` bytes."""
        least = 1 if eagerly else SMALLEST_UPDATE
        return self._is_copy or size - self._offset >= (least if self._offset else SMALLEST_JOURNAL)

    @contextlib.contextmanager
    def updating(self, size: float) -> Iterator[bool]:
        """Gives False if the folder is read-only or short of room, or another process is at it."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                needed = _ROOM_TO_LEAVE + 2 * (size - self._offset)
                may_write = not (self._is_read_only or self._is_outdated)
                if may_write and shutil.disk_usage(self._folder.parent).free > needed:
                    self._folder.mkdir(exist_ok=True)
                    self._is_updating = stack.enter_context(
                        contextlib.closing(Lock(self._folder / "lock"))
                    ).acquire()
            try:
                yield self._is_updating
            finally:
                self._is_updating = False

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes than asked for if the file is gone or short."""
        try:
            with self._segments_path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            if is_shortage(error):
                raise
            return b""

    def write(self, segment: bytes) -> int | None:
        """Returns its offset, or None if it is not stored."""
        if self._is_updating:
            with contextlib.suppress(OSError), self._segments_path.open("ab") as file:
                file.write(segment)
                file.flush()
                return file.tell() - len(segment)
        return None

    def save(
        self, journal: JournalReader, before: os.stat_result, offset: int, state: msgspec.Struct
    ) -> None:
        """`before` is the journal's status from before it was read up to `offset`."""
        crc = journal.crc(self._offset, offset, self._crc)
        marks = offset, crc, _edges_crc(journal, offset), before.st_size, before.st_mtime_ns, self._mark
        head = msgspec.json.encode(_Header(_VERSION, state.__struct_fields__, self._segments, *marks))
        with contextlib.suppress(OSError, UnicodeEncodeError):
            body = msgspec.json.encode(state)
            draft = self._folder / "state.new"
            draft.write_bytes(b"%d\n%b\n%b" % (zlib.crc32(body, zlib.crc32(head)), head, body))
            draft.replace(self._folder / "state")
            if self._is_outdated:
                delete_state(self._folder.parent)
            self._offset = offset
            self._crc = crc
            self._is_copy = False
            for stale in set(self._folder.glob("segments-*")) - {self._segments_path}:
                stale.unlink()

    @property
    def _segments_path(self) -> Path:
        return self._folder / f"segments-{self._segments:012x}"


def delete_state(folder: Path) -> None:
    """The state has the params and the texts. The segments have only points."""
    for name in "state", "state.new":
        (folder / INDEX / name).unlink(missing_ok=True)


def _edges_crc(journal: JournalReader, offset: int) -> int:
    return journal.crc(max(0, offset - _EDGE), offset, journal.crc(0, min(_EDGE, offset)))


class Scratch:
    """Holds the segments that the index does not take: the first in memory, the rest in a temporary file."""

    def __init__(self) -> None:
        self.size = 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, segment: bytes) -> int:
        """Returns its offset."""
        if self._file is None and self.size + len(segment) <= IN_MEMORY:
            self._memory += segment
        else:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                self._file.write(segment)
                self._file.flush()
            except OSError as error:
                raise TrackerError(
                    f"cannot sort the run's points in a temporary file: {error.strerror}. "
                    "Set TMPDIR to a folder with room"
                ) from error
        self.size += len(segment)
        return self.size - len(segment)

    def read(self, offset: int, size: int) -> bytes:
        if self._file is None or offset < len(self._memory):
            return bytes(self._memory[offset : offset + size])
        return os.pread(self._file.fileno(), size, offset - len(self._memory))
