"""File locks that say whether a process is alive: the kernel frees them however it ends.

filelock is no fit here: a reader must test a lock without creating or changing its file.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path

from ranktrack._journal.lines import is_at

_held: set[Lock] = set()


class Lock:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self)

    def acquire(self) -> bool:
        """False if someone else has it. On a file system without locks everyone succeeds."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def is_at(self, path: Path) -> bool:
        """Whether `path` still names the locked file."""
        return self in _held and is_at(self.descriptor, path)

    def write(self, note: bytes) -> None:
        """Replaces the file's text, which tells those who wait something about the holder."""
        with contextlib.suppress(OSError):  # a full disk
            os.ftruncate(self.descriptor, os.pwrite(self.descriptor, note, 0))

    def close(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self.descriptor)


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
