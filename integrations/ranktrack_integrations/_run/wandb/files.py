"""Stores the files of `wandb.save` and those in `run.dir` as artifacts, and follows them as they change."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from ranktrack import Tracker
from ranktrack_integrations._adapters.checkpoints import versions_in
from ranktrack_integrations._run.patching import reporting

Version = tuple[int, int]
"""A file's modification time in nanoseconds, and its size."""

_BYTES_PER_SECOND = 10 << 20
"""A file that keeps changing is copied at no more than this average rate, to leave the disk to the job."""
_LOG_PAUSE_SHARE = 0.1
"""A log changes at every look, so the pause between its copies grows, as this share of its age."""
_LONGEST_PAUSE = 600.0
"""A file that has changed is copied within this many seconds, however large or old it is."""
_LOG_TAIL_BYTES = 4096
"""This much of a file's end is read to tell a text log from a binary file."""


class SaveCall(NamedTuple):
    """A call of `wandb.save`, with absolute paths."""

    pattern: str
    base: Path
    policy: str
    """When the files are stored: "now", "live" or "end"."""


class FoundFile(NamedTuple):
    path: Path
    version: Version


class _Copy(NamedTuple):
    """A file's last copied version, the time of its first copy, and the earliest time for its next."""

    version: Version
    first_at: float
    next_at: float


class RunFiles:
    """Copies a file of the run again whenever it has changed and is complete. Any thread may call it.

    A file is complete once it has stayed the same between two looks, and the job no longer has it open for
    writing. A log, which is text that ends with a newline, is complete at any time.
    """

    def __init__(self, folder: Path, step: Callable[[], int | None]) -> None:
        self.folder = folder
        self._step = step
        self._lock = threading.RLock()
        self._saved: dict[SaveCall, None] = {}
        self._media: set[Path] = set()
        self._seen: dict[str, FoundFile] = {}
        self._copies: dict[str, _Copy] = {}
        self._is_closed = False

    def close(self) -> None:
        """Stops copying. It waits for a copy in progress, since the tracker may go on to another run."""
        with self._lock:
            self._is_closed = True

    def leave_out(self, media: Path) -> None:
        """Ignores the file of a logged image or table, which the SDK keeps in the run's folder."""
        self._media.add(media)

    def save(self, tracker: Tracker, saved: SaveCall) -> None:
        """Takes a call of `wandb.save`."""
        if saved.policy != "now":
            self._saved[saved] = None
        if saved.policy != "end":
            files = self._changed(_matches(saved, with_folders=True))
            self.store(tracker, files, is_last_chance=saved.policy == "now")

    def find_the_rest(self) -> dict[str, FoundFile]:
        """Returns the files that have changed since their last copy, for the end of the run."""
        return self._changed(self._find(is_end=True))

    def store(self, tracker: Tracker, files: dict[str, FoundFile], *, is_last_chance: bool) -> None:
        """Copies the complete ones among `files`, while the script waits.

        At the last chance, a file that has no copy yet is stored even if it is incomplete.
        """
        complete = _complete(files)
        for name, found in files.items():
            if name in complete or (is_last_chance and name not in self._copies):
                with self._lock, reporting(f"the file {name!r}"):
                    self._store(tracker, name, found)

    def look(self, tracker: Tracker) -> None:
        """Copies the live files that are due, while the script goes on."""
        files = self._find(is_end=False)
        due = {}
        for name, found in self._changed(files).items():
            is_steady = self._seen.get(name) == found or _is_log(found.path)
            if is_steady and (name not in self._copies or time.monotonic() >= self._copies[name].next_at):
                due[name] = found
        self._seen = files
        for name, found in _complete(due).items():
            with self._lock, reporting(f"the file {name!r}"), contextlib.suppress(FileNotFoundError):
                self._store_if_steady(tracker, name, found)

    def _store_if_steady(self, tracker: Tracker, name: str, found: FoundFile) -> None:
        """Stores a snapshot of a file, unless the script has begun to write the file again meanwhile."""
        if self._is_closed or not self._changed({name: found}):
            return
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as folder:
            snapshot = Path(shutil.copy(found.path, folder))
            if _version(found.path) == found.version or _is_log(snapshot):
                self._store(tracker, name, FoundFile(snapshot, found.version))

    def _store(self, tracker: Tracker, name: str, found: FoundFile) -> None:
        now = time.monotonic()
        first_at = self._copies[name].first_at if name in self._copies else now
        pause = (now - first_at) * _LOG_PAUSE_SHARE if _is_log(found.path) else 0
        _, size = found.version
        pause = min(max(pause, size / _BYTES_PER_SECOND), _LONGEST_PAUSE)
        self._copies[name] = _Copy(found.version, first_at, now + pause)
        tracker.log_artifact(found.path, name, any_rank=True, step=self._step())

    def _changed(self, files: dict[str, FoundFile]) -> dict[str, FoundFile]:
        return {
            name: found
            for name, found in files.items()
            if name not in self._copies or self._copies[name].version != found.version
        }

    def _find(self, *, is_end: bool) -> dict[str, FoundFile]:
        """Returns the saved files and those in the run's folder, by their names in the run.

        `wandb.save` leaves a link in the folder, which counts only by the policy that it was given. A saved
        folder is not followed live, since it may hold the run's own copies.
        """
        files = {}
        for entry in self.folder.glob("*"):
            if (is_end or entry.name != "media") and not entry.is_symlink():
                for path, version in versions_in(entry).items():
                    if path not in self._media and not path.is_symlink():
                        files[path.relative_to(self.folder).as_posix()] = FoundFile(path, version)
        for saved in list(self._saved):
            if is_end or saved.policy == "live":
                files.update(_matches(saved, with_folders=is_end))
        return files


def _matches(saved: SaveCall, *, with_folders: bool) -> dict[str, FoundFile]:
    """Returns the files of a `wandb.save`.

    A folder counts only if the script, and not a wildcard, has named it.
    """
    files = {}
    for match in sorted(glob.glob(saved.pattern)):  # noqa: PTH207 - Path.glob takes no absolute pattern
        if not Path(match).is_dir() or (with_folders and match == saved.pattern):
            for path, version in versions_in(Path(match)).items():
                files[path.relative_to(saved.base).as_posix()] = FoundFile(path, version)
    return files


def _complete(files: dict[str, FoundFile]) -> dict[str, FoundFile]:
    """Returns the files that are logs, or that the job does not have open for writing."""
    being_written = _open_for_writing() if files else set()
    return {
        name: found
        for name, found in files.items()
        if os.path.realpath(found.path) not in being_written or _is_log(found.path)
    }


def _version(path: Path) -> Version:
    stat = path.stat()
    return stat.st_mtime_ns, stat.st_size


def _is_log(path: Path) -> bool:
    """Whether the file is text that ends with a newline."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LOG_TAIL_BYTES, 0))
        end = file.read()
        return end.endswith(b"\n") and b"\0" not in end
    return False


def _open_for_writing() -> set[str]:
    """Returns the files that this process or its children have open for writing.

    Only Linux tells the mode.
    """
    paths = set()
    with contextlib.suppress(psutil.Error):
        me = psutil.Process()
        for process in [me, *me.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError):
                paths |= {file.path for file in process.open_files() if getattr(file, "mode", "r") != "r"}
    return paths
