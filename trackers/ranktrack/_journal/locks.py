"""Provides file locks, which also show whether their holder lives: the kernel frees them however it ends.

A `Lock` is a plain `flock`. A `WriterLock` guards a run folder, and also works where the file system has no
locks, or keeps them to one host. The package filelock is no fit here, since a reader must be able to test a
lock without creating or changing its file.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import socket
from pathlib import Path

import msgspec

from ranktrack._journal.layout import is_at
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import wait_until

_open_locks: set[Lock] = set()


class Lock:
    """An open lock file. `acquire` takes the lock, and `close` or the end of the process frees it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.is_enforced = True
        """This becomes False if the file system turns out to have no locks."""
        _open_locks.add(self)

    def acquire(self) -> bool:
        """Takes the lock, or returns False if someone else has it.

        On a file system without locks, everyone succeeds.
        """
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            self.is_enforced = False
        return True

    def is_at(self, path: Path) -> bool:
        """Returns whether `path` still names the locked file."""
        return self in _open_locks and is_at(self.descriptor, path)

    def close(self) -> None:
        if self in _open_locks:
            _open_locks.remove(self)
            os.close(self.descriptor)


class _Candidate(msgspec.Struct):
    """A process that wants to write the run. Each is one line of a `WriterLock`'s file."""

    host: str
    process_id: int
    token: str
    """A random token makes the line unique, so that its process can find it again."""
    is_pending: bool


class WriterLock(Lock):
    """Keeps a second writer out of a run, also where locks are missing or hold for one host only.

    Whoever wants the run appends a line to the file, and the first candidate that lives wins. The winner
    shows that it lives by calling `beat`.
    """

    def __init__(self, path: Path, *, is_pending: bool = False) -> None:
        super().__init__(path)
        self._path = path
        self._me = _Candidate(socket.gethostname(), os.getpid(), secrets.token_hex(8), is_pending)
        self._has_won = False

    def acquire(self) -> bool:
        if not super().acquire():
            return False
        line = self._line()
        # A full disk takes no line. The file system's own lock must then do.
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            file.write(line)
        before, found, _ = self._path.read_bytes().partition(line)
        if self._is_any_alive(_candidates(before)):
            if found:  # The line is blanked in place, since others may have appended theirs.
                os.pwrite(self.descriptor, b" " * (len(line) - 1), len(before))
            return False
        self._has_won = True
        self._write(line)
        return True

    def end_pending(self) -> None:
        """Marks the run as committed, so that other writers stop waiting for it to make way."""
        self._me.is_pending = False
        self._write(self._line())

    def beat(self) -> None:
        """Shows writers on other hosts that this one lives."""
        os.utime(self.descriptor)

    def close(self) -> None:
        is_forked_copy = self._me.process_id != os.getpid()
        if self._has_won and self in _open_locks and not is_forked_copy:
            self._write(b"")
        super().close()

    def _line(self) -> bytes:
        return msgspec.json.encode(self._me) + b"\n"

    def _write(self, text: bytes) -> None:
        """Replaces the file's contents."""
        with contextlib.suppress(OSError):
            size = os.pwrite(self.descriptor, text, 0)
            os.ftruncate(self.descriptor, size)

    def _is_any_alive(self, candidates: list[_Candidate]) -> bool:
        """Waits for a `beat`, unless all of these candidates are known to be dead."""
        import psutil  # It is slow to import.

        def may_live(candidate: _Candidate) -> bool:
            if candidate.host != self._me.host:
                return True
            return not self.is_enforced and psutil.pid_exists(candidate.process_id)

        def changed_at() -> int:
            with self._path.open("rb") as file:  # Only opening the file makes NFS ask its server.
                return os.fstat(file.fileno()).st_mtime_ns

        if not any(map(may_live, candidates)):
            return False
        first = changed_at()
        return wait_until(lambda: changed_at() != first, timeouts.JOURNAL_LOCK_SILENCE)


def is_held(path: Path) -> bool | None:
    """Returns whether a live process holds the lock, or None if the file system cannot tell."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def is_held_by_pending_run(path: Path) -> bool:
    """Returns whether the holder of a `WriterLock` is a pending run, which may yet make way."""
    candidates = _candidates(path.read_bytes())
    return bool(candidates) and candidates[0].is_pending


def _candidates(text: bytes) -> list[_Candidate]:
    found = []
    for line in text.splitlines():
        with contextlib.suppress(msgspec.DecodeError):
            found.append(msgspec.json.decode(line, type=_Candidate))
    return found


def _close_in_child() -> None:
    """Closes the locks after a fork. Otherwise a DataLoader's worker would keep a dead writer's lock."""
    for lock in list(_open_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_in_child)
