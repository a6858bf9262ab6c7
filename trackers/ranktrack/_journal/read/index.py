"""Saves a replay in the run folder's index/, so that the next reader need not go through the whole journal.

The index is only a cache. Whenever it is missing, damaged, of another release or of another journal, it is
ignored and made again. It has three files:

- `state` is replaced as a whole. Its three lines are a checksum, a `_Header`, and the replay's `Contents`.
- `segments-<random>` has the points, and is only ever appended to. The header says which one is meant.
- `lock` lets one process at a time update the index.

Where no index can be written, a replay keeps its segments in a `Scratch` instead.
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

from ranktrack._journal.layout import INDEX
from ranktrack._journal.lines import JournalReader, rewrite_mark
from ranktrack._journal.locks import Lock
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import is_shortage

SMALLEST_JOURNAL = 1 << 20
"""A journal of fewer bytes gets no index, since it is read in a few hundredths of a second."""
SMALLEST_UPDATE = 1 << 16
"""A reader updates the index only for this many new bytes, since each update rewrites the state."""
IN_MEMORY = 32 << 20
"""A `Scratch` holds this many bytes before it needs a temporary file."""

_VERSION = 2
"""Raise this when the layout of a segment changes, or that of a struct which `Contents` holds."""
_EDGE_BYTES = 4096
"""Each load checks this much at both ends of the indexed part, which detects an exchanged journal."""
_ROOM_TO_LEAVE = 256 << 20
"""No index is written if it could leave fewer bytes free, since the run itself needs them more."""

_Saved = TypeVar("_Saved", bound=msgspec.Struct)


class _Header(msgspec.Struct):
    """Identifies the release and the journal that a state was made from."""

    version: int
    fields: tuple[str, ...]
    """The names of the state's fields. A release that replays a new kind of entry has others."""
    segments: int
    """The number in the name of the file of segments."""
    offset: int
    """How far the state covers the journal."""
    crc: int
    """The checksum of the journal up to `offset`."""
    edges_crc: int
    size: int
    """The journal's size before it was read. `modified` is its time of modification then."""
    modified: int
    mark: str = ""
    """The `rewrite_mark`, which changes when a secret is masked in the journal."""


class Index:
    """One replay's view of the index. Any process may update the index, while it holds the lock."""

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        self._run_folder = folder
        self._folder = folder / INDEX
        self._is_read_only = read_only
        self._is_updating = False
        self.forget()

    def forget(self) -> None:
        """Forgets what was loaded, so that the next update begins a new index."""
        self._segments = secrets.randbits(48)
        self._offset = 0
        self._crc = 0
        self._is_copy = False
        """Whether the folder was copied. Until the header is renewed, each load checks the whole journal."""
        self._mark = rewrite_mark(self._run_folder)

    def load(self, journal: JournalReader, kind: type[_Saved], stop: float) -> _Saved | None:
        """Returns the saved state, if that is intact, belongs to this journal, and ends before `stop`."""
        self._mark = rewrite_mark(self._run_folder)
        try:
            crc, head, body = (self._folder / "state").read_bytes().split(b"\n", 2)
            if int(crc) != zlib.crc32(body, zlib.crc32(head)):
                return None
            header = msgspec.json.decode(head, type=_Header)
            if (header.version, header.fields, header.mark) != (_VERSION, kind.__struct_fields__, self._mark):
                return None
            now = journal.stat()
            if header.offset > min(stop, now.st_size):
                return None
            if header.edges_crc != _edges_crc(journal, header.offset):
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
        self._segments = header.segments
        self._offset = header.offset
        self._crc = header.crc
        self._is_copy = is_touched
        return state

    def is_due(self, size: float, *, eagerly: bool = False) -> bool:
        """Returns whether an update pays for a journal of `size` bytes. `eagerly` takes any growth."""
        if self._is_copy:
            return True
        if not self._offset:
            return size >= SMALLEST_JOURNAL
        return size - self._offset >= (1 if eagerly else SMALLEST_UPDATE)

    @contextlib.contextmanager
    def updating(self, size: float) -> Iterator[bool]:
        """Holds the lock for an update up to `size`.

        It gives False if the folder is read-only or short of room, or if another process has the lock.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                # The index has about the size of the journal, so twice that is a safe guess.
                needed = _ROOM_TO_LEAVE + 2 * (size - self._offset)
                may_write = not (self._is_read_only or self._is_outdated)
                if may_write and shutil.disk_usage(self._run_folder).free > needed:
                    self._folder.mkdir(exist_ok=True)
                    lock = Lock(self._folder / "lock")
                    stack.callback(lock.close)
                    self._is_updating = lock.acquire()
            try:
                yield self._is_updating
            finally:
                self._is_updating = False

    def read(self, offset: int, size: int) -> bytes:
        """Reads from the file of segments. It returns fewer bytes if that is gone or too short."""
        try:
            with self._segments_path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            if is_shortage(error):
                raise
            return b""

    def write(self, segment: bytes) -> int | None:
        """Appends a segment, and returns its offset. Returns None outside `updating`, or if that fails."""
        if self._is_updating:
            with contextlib.suppress(OSError), self._segments_path.open("ab") as file:
                file.write(segment)
                file.flush()
                return file.tell() - len(segment)
        return None

    def save(
        self, journal: JournalReader, before: os.stat_result, offset: int, state: msgspec.Struct
    ) -> None:
        """Replaces the state. `before` is the journal's status from before it was read up to `offset`."""
        header = _Header(
            version=_VERSION,
            fields=state.__struct_fields__,
            segments=self._segments,
            offset=offset,
            crc=journal.crc(self._offset, offset, self._crc),
            edges_crc=_edges_crc(journal, offset),
            size=before.st_size,
            modified=before.st_mtime_ns,
            mark=self._mark,
        )
        head = msgspec.json.encode(header)
        with contextlib.suppress(OSError, UnicodeEncodeError):
            body = msgspec.json.encode(state)
            draft = self._folder / "state.new"
            draft.write_bytes(b"%d\n%b\n%b" % (zlib.crc32(body, zlib.crc32(head)), head, body))
            draft.replace(self._folder / "state")
            if self._is_outdated:
                delete_state(self._run_folder)
            self._offset = offset
            self._crc = header.crc
            self._is_copy = False
            for stale in set(self._folder.glob("segments-*")) - {self._segments_path}:
                stale.unlink()

    @property
    def _is_outdated(self) -> bool:
        """Whether a secret has been masked in the journal since the replay began, which may still hold it."""
        return self._mark != rewrite_mark(self._run_folder)

    @property
    def _segments_path(self) -> Path:
        return self._folder / f"segments-{self._segments:012x}"


def delete_state(folder: Path) -> None:
    """Deletes the part of a run's index that can hold a secret. The segments have only numbers."""
    for name in "state", "state.new":
        (folder / INDEX / name).unlink(missing_ok=True)


def _edges_crc(journal: JournalReader, offset: int) -> int:
    first_edge = journal.crc(0, min(_EDGE_BYTES, offset))
    return journal.crc(max(0, offset - _EDGE_BYTES), offset, first_edge)


class Scratch:
    """Holds the segments that the index does not take: the first in memory, the rest in a temporary file."""

    def __init__(self) -> None:
        self.size = 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, segment: bytes) -> int:
        """Appends a segment, and returns its offset."""
        offset = self.size
        if self._file is None and offset + len(segment) <= IN_MEMORY:
            self._memory += segment
        else:
            self._write_to_file(segment)
        self.size += len(segment)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        if self._file is None or offset < len(self._memory):
            return bytes(self._memory[offset : offset + size])
        return os.pread(self._file.fileno(), size, offset - len(self._memory))

    def _write_to_file(self, segment: bytes) -> None:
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
