"""Lets processes on any hosts take turns, also where the file system has no locks or keeps them to one host.

A lease is a series of files `NAME.lease-N`, of which the highest counts. A process takes the lease by
creating the next file, which only one can do. It keeps the lease by touching that file, and frees it by
writing a word into it. A `WriterLock` is no fit: each contender waits, and many keep each other out.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ranktrack._journal import locks
from ranktrack._runtime.threads import start_thread

_BEAT = 0.5
"""The seconds between two touches."""
SILENCE = 10.0
"""Where no lock can tell, a holder counts as dead once it has not touched its file for this many seconds."""
_FREE = b"(free)"


class Lease:
    """One process's view of a lease. One thread calls it, and it owns another that touches the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._held: locks.Lock | None = None
        self._released = threading.Event()
        self._last_sign = (0, 0)
        self._last_sign_at = 0.0
        self.is_lost = False
        """Whether another process has taken this one for dead, and has the lease now."""

    def is_taken(self) -> bool:
        """Returns whether a process has the lease that lives, or has not been silent for long enough."""
        return self._is_taken(self._latest())

    def acquire(self, on_beat: Callable[[], None] = lambda: None) -> bool:
        """Takes the lease without waiting, and then calls `on_beat` regularly on another thread."""
        number = self._latest() + 1
        if self._is_taken(number - 1):
            return False
        try:
            self._file(number).touch(exist_ok=False)
            lock = locks.Lock(self._file(number))
        except FileExistsError:
            return False
        if self._latest() != number:  # This process was so slow that the number has come and gone.
            lock.close()
            self._file(number).unlink(missing_ok=True)
            return False
        with contextlib.suppress(OSError):  # Without the host, as on a full disk, the touches must do.
            if lock.acquire() and lock.is_enforced:
                os.write(lock.descriptor, _this_host())
        self._file(number - 1).unlink(missing_ok=True)
        self._held = lock
        released = self._released = threading.Event()
        start_thread("lease", lambda: self._beat(number, released, on_beat))
        return True

    def release(self) -> None:
        self._released.set()
        if self._held:
            with contextlib.suppress(OSError):
                os.pwrite(self._held.descriptor, _FREE, 0)
            self._held.close()
            self._held = None

    def _beat(self, number: int, released: threading.Event, on_beat: Callable[[], None]) -> None:
        while not released.wait(_BEAT):
            with contextlib.suppress(OSError):
                self.is_lost = self._latest() > number
                os.utime(self._file(number))
                on_beat()

    def _is_taken(self, number: int) -> bool:
        if not number:
            return False
        try:
            with self._file(number).open("rb") as file:  # Only opening the file makes NFS ask its server.
                sign = number, os.fstat(file.fileno()).st_mtime_ns
                holder = file.read()
        except FileNotFoundError:
            return True  # It has just passed to another process.
        if holder.startswith(_FREE):
            return False
        if holder == _this_host():
            return bool(locks.is_held(self._file(number)))
        if sign != self._last_sign:
            self._last_sign = sign
            self._last_sign_at = time.monotonic()
        return time.monotonic() - self._last_sign_at < SILENCE

    def _latest(self) -> int:
        files = self._path.parent.glob(f"{self._path.stem}.lease-*[0-9]")
        return max((int(file.name.rpartition("-")[2]) for file in files), default=0)

    def _file(self, number: int) -> Path:
        return self._path.with_suffix(f".lease-{number}")


def _this_host() -> bytes:
    return os.fsencode(socket.gethostname())
