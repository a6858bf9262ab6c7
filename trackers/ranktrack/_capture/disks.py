"""Finds the file systems that a process writes to, and reads how full they are.

Any call on a file system may hang for good. Each therefore goes through an `Attempt`, by the mount's name.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from ranktrack._capture.cgroups import read
from ranktrack._model.resources import Gauge
from ranktrack._model.text import encodable

T = TypeVar("T")

_SHARED_MEMORY = "/dev/shm"
_MOST_MOUNTS = 8
_MOST_PATHS = 16


class Places(NamedTuple):
    """What tells where a job writes."""

    root: Path
    """This folder holds the runs."""
    cwd: Path
    words: Sequence[str] = ()
    """These are the command's arguments and the params that are texts."""


class Attempt(Protocol):
    def __call__(self, name: str, call: Callable[[], T], /) -> T | None:
        """Returns the call's result, or None if it fails or an earlier call of that name still hangs."""


class Disks:
    """Owns the list of the mounts that one rank follows. Only the sampler's thread calls it."""

    def __init__(self, root: Path, attempt: Attempt) -> None:
        self._root = str(root)
        self._attempt = attempt
        self._followed: dict[str, None] = {}
        self._mount_of = functools.lru_cache(maxsize=256)(_mount_of)

    def follow_likely(self, cwd: Path, words: Iterable[str]) -> None:
        """Follows the disks of the folders that a job is likely to write to, as far as it may do so.

        A checkpoint is open too briefly to be seen. So besides the usual folders, these are the paths among
        the command's and the params' `words`, and what is mounted or linked in the working directory.
        """
        folders = [self._root, str(cwd), os.environ.get("TMPDIR") or "/tmp", _SHARED_MEMORY]
        folders += [str(cwd / word.rpartition("=")[2]) for word in words if "/" in word][:_MOST_PATHS]
        folders += [point for point in _mount_points() if point.startswith(f"{cwd}/")][:_MOST_PATHS]
        folders += self._attempt(str(cwd), functools.partial(_links_in, cwd)) or []
        for folder in folders:
            real = self._attempt(folder, functools.partial(_writable_folder, folder))
            if real:
                self._follow(self._mount_of(real))

    def scan_open_files(self, *, with_console: bool) -> dict[str, int]:
        """Follows the mounts of the files that are open for writing, and returns their bytes by mount.

        The console and the run's own files count for nobody, since all ranks may fill them.
        """
        paths = dict(_open_for_writing())
        console = {paths.get(f"/proc/self/fd/{number}") for number in (1, 2)}
        held: dict[str, int] = {}
        for path, link in {path: link for link, path in paths.items()}.items():
            mount = self._mount_of(path.rpartition("/")[0] or "/")
            is_own = path not in console and not path.startswith(f"{self._root}/")
            status = self._attempt(mount, Path(link).stat) if is_own or with_console else None
            if status and stat.S_ISREG(status.st_mode):
                self._follow(mount)
                held[mount] = held.get(mount, 0) + (status.st_blocks * 512 if is_own else 0)
        return held

    def read(self, held: dict[str, int]) -> list[Gauge]:
        gauges = []
        for mount in list(self._followed):
            disk = self._attempt(mount, functools.partial(os.statvfs, mount))
            if not disk or not disk.f_blocks or disk.f_flag & os.ST_RDONLY:
                continue
            key = "shared_memory" if mount == _SHARED_MEMORY else f"disk:{encodable(mount)}"
            used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
            gauges.append(Gauge(key, used, used + disk.f_bavail * disk.f_frsize, held.get(mount, 0)))
            if 0 < disk.f_files < 1 << 53:  # Some file systems have no such limit.
                gauges.append(Gauge(f"inodes:{encodable(mount)}", disk.f_files - disk.f_ffree, disk.f_files))
        return gauges

    def _follow(self, mount: str) -> None:
        if len(self._followed) < _MOST_MOUNTS:
            self._followed[mount] = None


def _open_for_writing() -> Iterable[tuple[str, str]]:
    """Gives each such descriptor's link in /proc, and its path. That touches no other file system."""
    with contextlib.suppress(OSError), os.scandir("/proc/self/fd") as links:
        for link in links:
            with contextlib.suppress(OSError):
                path = os.readlink(link.path)  # noqa: PTH115
                is_file = path.startswith("/") and not path.startswith("/memfd:")
                if is_file and link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    yield link.path, path


def _links_in(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return [entry.path for entry in itertools.islice(entries, 1000) if entry.is_symlink()][:_MOST_PATHS]


def _writable_folder(path: str) -> str | None:
    """Returns the real folder that the path is or would be made in, unless it is a file or read-only."""
    try:
        real = Path(os.path.realpath(path))
    except ValueError:  # A param may hold any text.
        return None
    existing = next(each for each in (real, *real.parents) if each.exists())
    return str(existing) if existing.is_dir() and os.access(existing, os.W_OK) else None


def _mount_points() -> list[str]:
    escaped = (line.split(" ")[4] for line in read(Path("/proc/self/mountinfo")).splitlines())
    return [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point) for point in escaped]


def _mount_of(folder: str) -> str:
    """Returns the mount point above a folder, or the folder itself where the mounts are not listed."""
    above = (point for point in _mount_points() if f"{folder}/".startswith(f"{point.rstrip('/')}/"))
    return max(above, key=len, default=folder)
