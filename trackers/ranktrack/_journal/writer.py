"""Appends to a run's journal, as its only writer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from ranktrack._journal import lines
from ranktrack._journal.locks import Lock
from ranktrack._journal.summary import WRITER_LOCK
from ranktrack._model.records import TrackerError
from ranktrack._runtime import Wakeup, start_thread, wait_until

MAX_UNWRITTEN_BYTES = 64 << 20
_SYNC_EVERY = 1.0
_RESERVE = ".reserve"


class JournalWriter:
    """While the disk refuses, lines wait in memory, and the file ends in at most one torn line."""

    def __init__(self, folder: Path, warn: Callable[[str, str], None]) -> None:
        self._folder, self._warn = folder, warn
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = Lock(folder / WRITER_LOCK)
        if not wait_until(self._lock.acquire, 2):  # a reader holds it for an instant to test it
            self._lock.close()
            raise TrackerError(
                f"another live tracker is writing the run {folder}: finish or stop it, or use another run_id"
            )
        self._file = (folder / lines.JOURNAL).open("a+b", buffering=0)
        self._unwritten = bytearray()
        self.size = self._cut_torn_line()
        """Where the next entry begins, counting what is not on disk yet."""
        self.dropped = 0
        self._wakeup = Wakeup()
        self._syncer = start_thread("fsync", self._sync_until_closed)
        with contextlib.suppress(OSError):
            (folder / _RESERVE).write_bytes(os.urandom(1 << 15))  # room for the last entry on a full disk

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten)

    def append(self, entry: lines.Entry) -> None:
        if len(self._unwritten) > MAX_UNWRITTEN_BYTES:
            self.dropped += 1
            return
        line = lines.encode(entry)
        self._unwritten += line
        self.size += len(line)

    def write(self) -> None:
        try:
            while self._unwritten:
                del self._unwritten[: os.write(self._file.fileno(), self._unwritten)]
        except OSError as error:
            self._warn(
                f"cannot write to {self._folder}: {error.strerror}. Training goes on, "
                f"and up to {MAX_UNWRITTEN_BYTES >> 20} MiB wait in memory for room",
                "disk",
            )

    def _sync_until_closed(self) -> None:
        """Makes what is written survive the node. A large checkpoint can hold fsync up for seconds."""
        synced = 0
        with contextlib.suppress(OSError), (self._folder / lines.JOURNAL).open("rb") as file:
            while True:
                is_last, size = self._file.closed, os.fstat(file.fileno()).st_size
                if size != synced:
                    os.fsync(file.fileno())
                    synced = size
                if is_last:
                    return
                self._wakeup.sleep(_SYNC_EVERY)

    def end(self, entry: lines.Entry) -> None:
        """Write the last entry, giving up what the disk has still not taken to make room for it."""
        self.write()
        with contextlib.suppress(OSError):
            self.dropped += self._unwritten.count(b"\n")
            self._unwritten.clear()
            self.size = self._cut_torn_line()
            (self._folder / _RESERVE).unlink()
        self.append({**entry, "dropped": self.dropped})
        self.write()

    def close(self) -> None:
        self._file.close()
        self._lock.close()
        self._wakeup.wake()
        wait_until(lambda: not self._syncer.is_alive(), 1)

    def _cut_torn_line(self) -> int:
        size = end = self._file.seek(0, os.SEEK_END)
        while end:
            start = max(0, end - (1 << 16))
            newline = os.pread(self._file.fileno(), end - start, start).rfind(b"\n")
            end = start + newline + 1
            if newline >= 0:
                break
        if end < size:
            self._file.truncate(end)
        return end
