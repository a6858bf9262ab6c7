"""The run's own copies of logged files, each at files/<random>/<name>."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from ranktrack._journal.lines import JOURNAL, Entry
from ranktrack._model.records import TrackerError
from ranktrack._model.text import checked_path

FILES = "files"
_FICLONE = 0x40049409


def store(root: Path, name: str, write: Callable[[Path], object]) -> str:
    """Have `write` fill a new place under `root`, and return its relative path. No half copy stays."""
    relative = f"{FILES}/{secrets.token_hex(6)}/{PurePosixPath(name).name}"
    target = root / relative
    try:
        target.parent.mkdir(parents=True)
        write(target)
    except BaseException:
        shutil.rmtree(target.parent, ignore_errors=True)
        raise
    return relative


def copy(source: Path, target: Path, leave_out: frozenset[Path] = frozenset()) -> None:
    """Copy a file or folder, following links."""
    if source.is_dir():
        target.mkdir()
        leave_out |= {source.resolve(), target.resolve()}  # a link may lead back to either
        for child in source.iterdir():
            is_copies = child.name == FILES and (source / JOURNAL).exists()  # they would double with each run
            if not is_copies and child.resolve() not in leave_out:
                copy(child, target / child.name, leave_out)
    elif source.is_file() and not _clone(source, target):
        shutil.copyfile(source, target)


def _clone(source: Path, target: Path) -> bool:
    """Share the blocks, copy-on-write, where the file system can (XFS, Btrfs, ZFS)."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), source.open("rb") as old, target.open("wb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
            return True
        # ext4 writes a truncated file out at close, so the plain copy must start from no file.
        target.unlink(missing_ok=True)
    return False


def locate(folder: Path, entry: Entry) -> Path | None:
    """The entry's file, unless it is gone or, in a folder from elsewhere, lies outside the run."""
    try:
        path = folder / checked_path(entry["path"], "path")
        checked_path(entry.get("name", "image"), "name")
    except TrackerError:
        return None
    inside = Path(os.path.realpath(path)).is_relative_to((folder / FILES).resolve())
    return path if inside and path.exists() else None


class Superseded:
    """Older copies of artifacts, which wait to be deleted until the backends have them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: dict[str, tuple[int, Entry]] = {}
        self._old: deque[tuple[int, Entry]] = deque()

    def add(self, entry: Entry, end: int) -> None:
        """`end` is where the artifact's entry ends in the journal."""
        if previous := self._latest.get(entry["name"]):
            self._old.append(previous)
        self._latest[entry["name"]] = end, entry

    def delete(self, delivered: float) -> None:
        for _ in range(len(self._old)):
            end, entry = self._old.popleft()
            if end > delivered:
                self._old.append((end, entry))
            elif path := locate(self._folder, entry):
                shutil.rmtree(path.parent, ignore_errors=True)
