"""File locks that say whether a process is alive: the kernel frees them however it ends.

filelock is no fit here: a reader must test a lock without creating or changing its file.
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
from ranktrack._runtime.threads import wait_until

_HEARTBEAT_WAIT = 3.0
"""A live writer touches its lock twice a second."""

_held: set[Lock] = set()


class Lock:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.is_enforced = True
        """False once the file system has turned out to have no locks."""
        _held.add(self)

    def acquire(self) -> bool:
        """False if someone else has it. On a file system without locks everyone succeeds."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            self.is_enforced = False
        return True

    def is_at(self, path: Path) -> bool:
        """Whether `path` still names the locked file."""
        return self in _held and is_at(self.descriptor, path)

    def close(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self.descriptor)


class _Claim(msgspec.Struct):
    """A line of a `WriterLock`'s file."""

    host: str
    process_id: int
    token: str
    is_pending: bool


class WriterLock(Lock):
    """Keeps a second writer out of a run, also where locks are missing or hold for one host only.

    Whoever wants the run appends a claim to the file, and the first claim whose process lives wins.
    """

    def __init__(self, path: Path, *, is_pending: bool = False) -> None:
        super().__init__(path)
        self._path = path
        self._claim = _Claim(socket.gethostname(), os.getpid(), secrets.token_hex(8), is_pending)
        self._has_won = False

    def acquire(self) -> bool:
        if not super().acquire():
            return False
        line = msgspec.json.encode(self._claim) + b"\n"
        # A full disk takes no claim, and the file system's own lock must do.
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            file.write(line)
        before, found, _ = self._path.read_bytes().partition(line)
        if self._is_any_alive(_claims(before)):
            if found:
                os.pwrite(self.descriptor, b" " * (len(line) - 1), len(before))
            return False
        self._has_won = True
        self._write(line)
        return True

    def end_pending(self) -> None:
        """From now on, nobody waits for this run to make way."""
        self._claim.is_pending = False
        self._write(msgspec.json.encode(self._claim) + b"\n")

    def beat(self) -> None:
        """Shows writers on other hosts that this one lives. A frozen file system shows in this call too."""
        os.utime(self.descriptor)

    def close(self) -> None:
        is_forked_copy = self._claim.process_id != os.getpid()
        if self._has_won and self in _held and not is_forked_copy:
            self._write(b"")
        super().close()

    def _write(self, text: bytes) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self.descriptor, os.pwrite(self.descriptor, text, 0))

    def _is_any_alive(self, claims: list[_Claim]) -> bool:
        import psutil  # It is slow to import.

        def may_live(claim: _Claim) -> bool:
            if claim.host != self._claim.host:
                return True
            return not self.is_enforced and psutil.pid_exists(claim.process_id)

        def changed_at() -> int:
            with self._path.open("rb") as file:  # Only opening it makes NFS ask its server.
                return os.fstat(file.fileno()).st_mtime_ns

        if not any(map(may_live, claims)):
            return False
        first = changed_at()
        return wait_until(lambda: changed_at() != first, _HEARTBEAT_WAIT)


def is_held_by_pending_run(path: Path) -> bool:
    return any(claim.is_pending for claim in _claims(path.read_bytes())[:1])


def _claims(text: bytes) -> list[_Claim]:
    found = []
    for line in text.splitlines():
        with contextlib.suppress(msgspec.DecodeError):
            found.append(msgspec.json.decode(line, type=_Claim))
    return found


def is_held(path: Path) -> bool | None:
    """None if the file system cannot tell."""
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


def _drop_in_child() -> None:
    # A forked DataLoader worker would keep a dead writer's lock.
    for lock in list(_held):
        lock.close()


os.register_at_fork(after_in_child=_drop_in_child)
