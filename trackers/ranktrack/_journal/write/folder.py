"""A run folder as its only writer holds it. Any call here may block on the disk."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from ranktrack._journal import layout
from ranktrack._journal.files import Copies
from ranktrack._journal.layout import JOURNAL, SUMMARY, WRITER_LOCK, is_at, replace_file
from ranktrack._journal.locks import WriterLock, is_held_by_pending_run
from ranktrack._journal.read.summary import read_file
from ranktrack._model.entries import RunSummary
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import Warnings

_RESERVE = ".reserve"
_WAIT_FOR_READER = 2.0
_WAIT_FOR_PENDING = 30.0
_CHUNK = 1 << 20


class RunFolder:
    """Owns the writer's lock and the open journal. Once it is made, only the disk thread changes it.

    Without a lock, the journal lies in memory, until `rebuilt` finds room for it on the disk.
    """

    def __init__(self, path: Path, lock: WriterLock | None) -> None:
        self.path = path
        self._lock = lock
        with contextlib.ExitStack() as stack:
            if lock:
                stack.callback(lock.close)
            self._reserve = _open_reserve(path / _RESERVE, stack) if lock else _open_in_memory(stack)
            self._journal = _open(path / JOURNAL, stack) if lock else _open_in_memory(stack)
            self.size = self._cut_torn_line()
            """Where the journal's last whole line ends."""
            self._opened = stack.pop_all()
        with contextlib.suppress(OSError):
            os.write(self._reserve, os.urandom(1 << 15))  # random, or the file system might compress it

    @classmethod
    def in_memory(cls, path: Path) -> RunFolder:
        """For a new run on a disk that has no room even for an empty folder."""
        return cls(path, None)

    @property
    def is_in_memory(self) -> bool:
        return self._lock is None

    @classmethod
    def claim(cls, path: Path) -> RunFolder:
        """Make the folder, or take over the one that is there."""
        return cls(path, wait_for_lock(path))

    def append(self, lines: bytes) -> int:
        """Returns how many bytes of whole lines the disk took. The next call overwrites a torn rest."""
        written = 0
        try:
            while written < len(lines):
                written += os.pwrite(self._journal, memoryview(lines)[written:], self.size + written)
        except OSError:
            written = lines.rfind(b"\n", 0, written) + 1
            if not written:
                raise
        self.size += written
        return written

    def fsync(self) -> None:
        """For any thread."""
        os.fsync(self._journal)

    def touch(self) -> None:
        """The smallest write, by which a frozen file system shows even while nothing is logged."""
        if self._lock:
            self._lock.beat()

    def release_reserve(self, run: RunSummary) -> None:
        """Frees room for the last entry, and drafts the last summary without a new block or descriptor."""
        os.ftruncate(self._journal, self.size)
        os.ftruncate(self._reserve, os.pwrite(self._reserve, encode_summary(run), 0))

    def publish_last_summary(self) -> None:
        (self.path / _RESERVE).replace(self.path / SUMMARY)

    def drop_reserve(self) -> None:
        (self.path / _RESERVE).unlink()

    def close(self) -> None:
        self._opened.close()

    def remove(self) -> None:
        """Removes the run's own files, and leaves the folder and whatever else is in it."""
        if self._has_lock_in(self.path):
            layout.remove_own(self.path)
        self.close()

    def commit_at(self, path: Path) -> None:
        """The run is pending no more, and belongs at `path`. Raises OSError if something is there."""
        if path != self.path:
            if os.path.lexists(path):
                raise FileExistsError(path)
            if self._lock:
                self.path.rename(path)
            self.path = path
        if self._lock:
            self._lock.end_pending()

    @property
    def is_in_place(self) -> bool:
        return is_at(self._journal, self.path / JOURNAL) and self._has_lock_in(self.path)

    def mend_if_cut(self) -> bool:
        """If someone has shortened the journal, the gap becomes one damaged line, and offsets stay valid."""
        is_cut = os.fstat(self._journal).st_size < self.size
        if is_cut:
            os.pwrite(self._journal, b"\n", self.size - 1)
        return is_cut

    def follow_move(self) -> bool:
        """If the whole folder has been renamed, takes its new path."""
        import psutil  # slow to import

        for file in psutil.Process().open_files():
            path = Path(file.path).parent
            if is_at(self._journal, path / JOURNAL) and self._has_lock_in(path):
                self.path = path
                return True
        return False

    def rebuilt(self, progress: Callable[[], object]) -> RunFolder:
        """The folder made again from the open journal: in its place, unless something else is there now."""
        if self._lock and self._has_lock_in(self.path):
            self._lock.close()
        with contextlib.suppress(FileExistsError):  # a file has taken its name
            lock = _try_lock(self.path)
            if lock:
                with contextlib.ExitStack() as stack:
                    stack.callback(lock.close)
                    if self._begins_with(self.path / JOURNAL):
                        self._copy_journal(self.path, self.size, progress)
                        stack.pop_all()
                        return RunFolder(self.path, lock)
        return self.copy(_beside(self.path), self.size, progress)

    def copy(self, path: Path, size: int, progress: Callable[[], object] = lambda: None) -> RunFolder:
        """A new folder with the journal's first `size` bytes. For any thread."""
        path.mkdir(parents=True)
        self._copy_journal(path, size, progress)
        return RunFolder.claim(path)

    def _has_lock_in(self, folder: Path) -> bool:
        return self._lock is not None and self._lock.is_at(folder / WRITER_LOCK)

    def _copy_journal(self, folder: Path, size: int, progress: Callable[[], object]) -> None:
        draft = folder / f".{JOURNAL}.new"
        with draft.open("wb") as file:
            for start in range(0, size, _CHUNK):
                file.write(os.pread(self._journal, min(_CHUNK, size - start), start))
                progress()
        draft.replace(folder / JOURNAL)

    def _begins_with(self, other: Path) -> bool:
        """Whether `other` holds nothing that the journal lacks, as when a backup was put in its place."""
        with contextlib.suppress(FileNotFoundError), other.open("rb") as file:
            while chunk := file.read(_CHUNK):
                if chunk != os.pread(self._journal, len(chunk), file.tell() - len(chunk)):
                    return False
        return True

    def _cut_torn_line(self) -> int:
        size = end = os.fstat(self._journal).st_size
        while end:
            start = max(0, end - (1 << 16))
            newline = os.pread(self._journal, end - start, start).rfind(b"\n")
            end = start + newline + 1
            if newline >= 0:
                break
        if end < size:
            os.ftruncate(self._journal, end)
        return end


def wait_for_lock(path: Path) -> WriterLock:
    """A reader holds the lock for an instant to test it, and another rank's pending run until it knows."""
    began = time.monotonic()
    while not (lock := _try_lock(path)):
        with contextlib.suppress(FileNotFoundError):
            limit = _WAIT_FOR_PENDING if is_held_by_pending_run(path / WRITER_LOCK) else _WAIT_FOR_READER
            if time.monotonic() - began > limit:
                raise TrackerError(
                    f"another live tracker is writing the run {path}: "
                    "finish or stop it, or use another run_id"
                )
        time.sleep(0.01)
    return lock


def lock_new(path: Path) -> tuple[Path, WriterLock]:
    """For a pending run: `path` if no run is there, or else a new folder beside it."""
    free = path
    while True:
        is_taken = (free / JOURNAL).exists()
        if not is_taken and (lock := _try_lock(free, is_pending=True)):
            if not (free / JOURNAL).exists():
                return free, lock
            lock.close()
        free = _beside(path)


def _try_lock(folder: Path, *, is_pending: bool = False) -> WriterLock | None:
    for is_last_try in (False, False, True):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = WriterLock(folder / WRITER_LOCK, is_pending=is_pending)
            break
        except (FileNotFoundError, FileExistsError):  # A pending run, or its root, is just being removed.
            if is_last_try:
                raise
    with contextlib.ExitStack() as stack:
        stack.callback(lock.close)
        with contextlib.suppress(FileNotFoundError):
            if lock.acquire() and lock.is_at(folder / WRITER_LOCK):
                stack.pop_all()
                return lock
    return None


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}-{secrets.token_hex(3)}")


def _open(path: Path, stack: contextlib.ExitStack) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    stack.callback(os.close, descriptor)
    return descriptor


def _open_reserve(path: Path, stack: contextlib.ExitStack) -> int:
    """A run can be continued without a reserve, if there is no room for one."""
    try:
        return _open(path, stack)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return _open_in_memory(stack)


def _open_in_memory(stack: contextlib.ExitStack) -> int:
    if sys.platform != "linux":
        return stack.enter_context(tempfile.TemporaryFile()).fileno()
    descriptor = os.memfd_create("ranktrack")
    stack.callback(os.close, descriptor)
    return descriptor


def encode_summary(run: RunSummary) -> bytes:
    return json.dumps(msgspec.structs.asdict(run) | {"updated": time.time()}, indent=1).encode()


def save_summary(run: RunSummary, folder: Path) -> None:
    replace_file(folder / SUMMARY, encode_summary(run))


def has_foreign_summary(folder: Path) -> bool:
    """Whether the script has put a run.json of its own there. The journal then stands in for ours."""
    with contextlib.suppress(OSError, ValueError):
        fields = json.loads(read_file(folder, SUMMARY))
        return not (isinstance(fields, dict) and {"format", "id", "started"} <= fields.keys())
    return False


# MERGED from keeper: Keeps a live run's folder sound, whatever is moved, cut or deleted in it.


class FolderAddress(NamedTuple):
    path: Path
    moves: int
    """How often the folder has been moved or rebuilt."""


class FolderGuard:
    """Owns the folder, its run.json and its copies of logged files.

    The disk thread calls it, and any thread may read `folder`, `place` and `cuts`.
    """

    def __init__(self, folder: RunFolder, warn: Warnings, moves: int) -> None:
        self.folder = folder
        self.place = FolderAddress(folder.path, moves)
        self._warn = warn
        self.cuts = 0
        """How often someone has shortened the journal."""
        self.copies = Copies()
        self._saved: RunSummary | None = None

    def take_over(self, copies: Copies) -> None:
        """For any thread: they are replaced whole, since the disk thread may be going through them."""
        self.copies = copies

    def mend(self, progress: Callable[[], object], *, has_ended: bool) -> None:
        """Raises OSError if that cannot be done now."""
        folder = self.folder
        was_at = self.folder.path
        if folder.is_in_memory:
            self._move_to_disk(progress)
            return
        if folder.mend_if_cut():
            self.cuts += 1
            self._warn(f"the journal in {was_at} was cut short while the run was live: that part is lost")
        if not folder.is_in_place:
            if folder.follow_move():
                self._warn(f"the run folder {was_at} was moved. The run goes on in {folder.path}")
            else:
                self._rebuild(progress, has_ended)
            self.place = FolderAddress(self.folder.path, self.place.moves + 1)
        lost = self.copies.forget_lost(self.folder.path, thorough=folder is not self.folder)
        if lost:
            some = ", ".join(map(repr, lost[:10])) + f" and {len(lost) - 10} more" * (len(lost) > 10)
            self._warn(f"logged files were deleted from {was_at}, and are lost: {some}")

    def commit_at(self, path: Path) -> None:
        """As `RunFolder.commit_at`. If that fails, `place` shows it."""
        with contextlib.suppress(OSError):
            self.folder.commit_at(path)
            self.place = self.place._replace(path=path)

    def bound_copies(self) -> None:
        with contextlib.suppress(OSError):  # the folder is gone, which `mend` deals with
            for name in self.copies.give_up_excess(self.folder.path):
                self._warn(
                    f"older copies of the artifact {name!r} take too much of the disk while they wait to be "
                    "delivered, so the oldest are deleted unsent. The latest is always kept"
                )

    def save_summary(self, run: RunSummary) -> None:
        if run is self._saved or self.folder.is_in_memory:
            return
        if has_foreign_summary(self.folder.path):
            self._warn(f"the script has written its own {SUMMARY} into {self.folder.path}: it stays")
        else:
            with contextlib.suppress(OSError):  # the journal reports a full disk
                save_summary(run, self.folder.path)
                self._saved = run

    def publish_last_summary(self, run: RunSummary) -> None:
        """The one that `RunFolder.release_reserve` has drafted."""
        with contextlib.suppress(OSError):
            if has_foreign_summary(self.folder.path):
                self.folder.drop_reserve()
            else:
                self.folder.publish_last_summary()
                self._saved = run

    def _move_to_disk(self, progress: Callable[[], object]) -> None:
        old = self.folder
        try:
            self.folder = old.rebuilt(progress)
        except OSError as error:
            self._warn(f"cannot create {old.path}: {error.strerror}. The run waits in memory for room")
            raise
        old.close()
        self.place = FolderAddress(self.folder.path, self.place.moves + 1)

    def _rebuild(self, progress: Callable[[], object], has_ended: bool) -> None:
        old = self.folder
        gone = f"the run folder {old.path}, or a part of it, was deleted or replaced while the run was live"
        try:
            self.folder = old.rebuilt(progress)
        except OSError as error:
            self._warn(f"{gone}, and cannot be made again ({error.strerror}): the run is not on disk")
            raise
        old.close()
        self._saved = None
        if has_ended:
            self.folder.drop_reserve()
        self._warn(f"{gone}. Its journal is restored whole, and the run goes on in {self.folder.path}")
