"""Holds what the coordinator's thread hands to the disk thread.

Lines and files wait in order in a `WriteQueue`. Everything else is a field of `DiskRequests`, where only the
latest value counts. Neither thread ever waits for the other, since the disk thread may be stuck for good.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ranktrack._model.entries import EndEntry, FileEntry, RunSummary

MAX_WAITING_BYTES = 64 << 20
"""This much may wait in memory while the disk is full or frozen."""
MAX_BURST_BYTES = 1 << 30
"""This much may wait while the disk takes what it is given, since a few long texts can come at once."""


@dataclass
class DiskRequests:
    """What the disk thread is asked for. The `JournalWriter` sets the fields, and that thread reads them."""

    summary: RunSummary
    """What run.json should hold."""
    count: int = 0
    """This rises after each request and each queued item, so the disk thread can say how far it has got."""
    commit_path: Path | None = None
    """Where a pending run should move. The disk thread resets this when it tries."""
    delivered: float = 0.0
    """The offset up to which all backends have the journal, so that superseded copies may be deleted."""
    dropped: int = 0
    """How many entries found no room in the queue."""
    end: EndEntry | None = None
    should_close: bool = False
    should_discard: bool = False


class QueuedFile(NamedTuple):
    """An entry that names a file, and its line. The line is written only once the file is there."""

    entry: FileEntry
    line: bytes
    write: Callable[[Path], object] | None = None
    """This makes the copy, unless the run folder has it already."""
    staged: Path | None = None
    """This file is deleted once the run has its own copy."""
    size: int = 0
    """How many bytes of the file's contents wait in memory."""


class WriteQueue:
    """The lines and files that wait for the disk. One thread calls `put`, and the disk thread takes them.

    Each line's offset in the journal is fixed when it is put, since packed points refer to earlier lines by
    distance. So no line may be skipped or change its length afterwards.
    """

    def __init__(self, offset: int) -> None:
        self.start_offset = offset
        """Where in the journal the first waiting line belongs."""
        self.end_offset = offset
        """Where the next line that is put belongs."""
        self.is_given_up = False
        """Whether another writer has taken the items over, so that the disk thread must leave them alone."""
        self._items: deque[bytes | QueuedFile] = deque()
        self._lock = threading.RLock()
        """This keeps `start_offset` and `_items` in step for `give_up`. It is never held during I/O."""
        # Each thread has its own counter, so the two need no lock.
        self._contents_put = 0
        self._contents_released = 0

    def __len__(self) -> int:
        return len(self._items)

    @property
    def waiting_bytes(self) -> int:
        """How much memory the lines and the files' contents take."""
        return self.end_offset - self.start_offset + self._contents_put - self._contents_released

    def put(self, item: bytes | QueuedFile) -> None:
        if isinstance(item, QueuedFile):
            self.end_offset += len(item.line)
            self._contents_put += item.size
        else:
            self.end_offset += len(item)
        self._items.append(item)

    def give_up(self) -> tuple[int, list[bytes | QueuedFile]]:
        """Stops the disk thread from taking more. Returns the journal's size, and all that follows it."""
        with self._lock:
            self.is_given_up = True
            return self.start_offset, list(self._items)

    # The disk thread calls the rest.

    def first(self) -> bytes | QueuedFile:
        return self._items[0]

    def first_lines(self, limit: int) -> list[bytes]:
        """Returns up to `limit` lines from the front, as far as the next file, and leaves them queued."""
        found = []
        for index in range(min(len(self._items), limit)):  # An iterator would fail if `put` were called.
            item = self._items[index]
            if not isinstance(item, bytes):
                break
            found.append(item)
        return found

    def release_contents(self, file: QueuedFile) -> None:
        """Stops counting a file's contents as waiting."""
        self._contents_released += file.size

    def replace_first(self, item: bytes | QueuedFile) -> bool:
        """Replaces a file by what is left to do for it. Returns False if the queue was given up before."""
        with self._lock:
            self._items[0] = item
            return not self.is_given_up

    def remove_first(self, count: int, journal_size: int) -> None:
        """Removes items that have been dealt with, after which the journal has `journal_size` bytes."""
        with self._lock:
            self.start_offset = journal_size
            for _ in range(count):
                self._items.popleft()
