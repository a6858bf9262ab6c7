"""Holds a live run's folder open for its only writer, and repairs it when someone moves or deletes it.

A `RunFolder` owns the writer's lock and the open journal. Since that file stays readable after it has been
deleted, the folder can be made again from it. The `FolderGuard` decides when to do so, and tells the user.
Any call in this module may block on the disk.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ranktrack._journal import layout
from ranktrack._journal.copies import Copies
from ranktrack._journal.layout import JOURNAL, RESERVE, SUMMARY, WRITER_LOCK, is_at
from ranktrack._journal.locks import WriterLock, is_held_by_pending_run
from ranktrack._journal.masking import MaskedSummary
from ranktrack._journal.read.summary import read_file
from ranktrack._model.entries import RunSummary
from ranktrack._model.records import TrackerError
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import Warnings

_RESERVE_BYTES = 1 << 15
"""The file .reserve holds this much room for the last entry and the last run.json, in case the disk fills."""
_COPY_CHUNK_BYTES = 1 << 20
"""A copy of the journal reports progress after each chunk, so that its disk does not count as frozen."""
_TAIL_BYTES = 1 << 16
"""The search for the journal's last newline reads this much at a time, which is more than most lines have."""
_LOCK_POLL = 0.01
"""A writer that waits for the lock tries this often, in seconds."""
_MOST_NAMED_FILES = 10
"""The warning about deleted files names this many, to stay short."""


class RunFolder:
    """Owns the writer's lock, the open journal and the reserve. Only the disk thread changes it.

    Without a lock, the journal lies in memory, until `rebuilt` finds room for it on the disk.
    """

    def __init__(self, path: Path, lock: WriterLock | None) -> None:
        """Opens the journal, or makes it. It takes `lock` over, and closes that if it fails."""
        self.path = path
        self._lock = lock
        with contextlib.ExitStack() as stack:
            if lock:
                stack.callback(lock.close)
                self._reserve = _open_reserve(path / RESERVE, stack)
                self._journal = _open(path / JOURNAL, stack)
            else:
                self._reserve = _open_in_memory(stack)
                self._journal = _open_in_memory(stack)
            self.size = self._drop_torn_line()
            """Where the journal's last intact line ends."""
            self._opened = stack.pop_all()
        with contextlib.suppress(OSError):
            os.write(self._reserve, os.urandom(_RESERVE_BYTES))  # A file system might compress zeros.

    @classmethod
    def in_memory(cls, path: Path) -> RunFolder:
        """Begins a new run on a disk that has no room even for an empty folder."""
        return cls(path, None)

    @property
    def is_in_memory(self) -> bool:
        return self._lock is None

    def append(self, lines: bytes) -> int:
        """Appends lines to the journal, and returns how many bytes the disk took, counting only entire lines.

        It raises OSError if the disk took none. The next call overwrites the torn rest.
        """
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
        """Makes the journal survive a crash of the node. Any thread may call it."""
        os.fsync(self._journal)

    def touch(self) -> None:
        """Shows that the writer lives. This write also reveals a frozen disk while nothing is logged."""
        if self._lock:
            self._lock.beat()

    def commit_at(self, path: Path) -> None:
        """Ends a run's time as a pending one, and renames it to `path`. Raises OSError if that is taken."""
        if path != self.path:
            if os.path.lexists(path):
                raise FileExistsError(path)
            if self._lock:
                self.path.rename(path)
            self.path = path
        if self._lock:
            self._lock.end_pending()

    # The end of the run.

    def release_reserve(self, run: RunSummary) -> None:
        """Writes the last summary into the reserve, and frees the rest of that for the last entry.

        This needs no new block on the disk, and no new file descriptor.
        """
        os.ftruncate(self._journal, self.size)
        size = os.pwrite(self._reserve, encode_summary(run), 0)
        os.ftruncate(self._reserve, size)

    def publish_last_summary(self) -> None:
        """Turns the released reserve into run.json."""
        (self.path / RESERVE).replace(self.path / SUMMARY)

    def drop_reserve(self) -> None:
        (self.path / RESERVE).unlink()

    def close(self) -> None:
        self._opened.close()

    def remove(self) -> None:
        """Removes the run's own files, and closes it. The folder and whatever else is in it stay."""
        if self._has_lock_in(self.path):
            layout.remove_own(self.path)
        self.close()

    # Changes from outside.

    @property
    def is_in_place(self) -> bool:
        """Whether `path` still holds the open journal and the lock."""
        return self._is_in(self.path)

    def repair_if_truncated(self) -> bool:
        """Returns whether someone has shortened the journal.

        The gap then becomes one damaged line, so that all offsets stay valid.
        """
        is_truncated = os.fstat(self._journal).st_size < self.size
        if is_truncated:
            os.pwrite(self._journal, b"\n", self.size - 1)
        return is_truncated

    def follow_move(self) -> bool:
        """Takes the folder's new path if it has been renamed as a whole, and returns whether it has."""
        import psutil  # It is slow to import.

        for file in psutil.Process().open_files():
            path = Path(file.path).parent
            if self._is_in(path):
                self.path = path
                return True
        return False

    def rebuilt(self, progress: Callable[[], object]) -> RunFolder:
        """Makes the folder again from the open journal: at `path`, or beside it if that is taken."""
        if self._lock and self._has_lock_in(self.path):
            self._lock.close()
        with contextlib.suppress(FileExistsError):  # A file has taken the folder's name.
            lock = try_lock(self.path)
            if lock:
                with contextlib.ExitStack() as stack:
                    stack.callback(lock.close)
                    if self._begins_with(self.path / JOURNAL):
                        self._copy_journal(self.path, self.size, progress)
                        stack.pop_all()
                        return RunFolder(self.path, lock)
        return self.copy(_beside(self.path), self.size, progress)

    def copy(self, path: Path, size: int, progress: Callable[[], object] = lambda: None) -> RunFolder:
        """Makes a new run folder with the journal's first `size` bytes. Any thread may call it."""
        path.mkdir(parents=True)
        self._copy_journal(path, size, progress)
        return RunFolder(path, wait_for_lock(path))

    def _is_in(self, folder: Path) -> bool:
        return is_at(self._journal, folder / JOURNAL) and self._has_lock_in(folder)

    def _has_lock_in(self, folder: Path) -> bool:
        return self._lock is not None and self._lock.is_at(folder / WRITER_LOCK)

    def _copy_journal(self, folder: Path, size: int, progress: Callable[[], object]) -> None:
        draft = layout.draft_of(folder / JOURNAL)
        with draft.open("wb") as file:
            for start in range(0, size, _COPY_CHUNK_BYTES):
                file.write(os.pread(self._journal, min(_COPY_CHUNK_BYTES, size - start), start))
                progress()
        draft.replace(folder / JOURNAL)

    def _begins_with(self, other: Path) -> bool:
        """Returns whether `other` holds nothing that the journal lacks, as when it is missing or a backup."""
        with contextlib.suppress(FileNotFoundError), other.open("rb") as file:
            while chunk := file.read(_COPY_CHUNK_BYTES):
                if chunk != os.pread(self._journal, len(chunk), file.tell() - len(chunk)):
                    return False
        return True

    def _drop_torn_line(self) -> int:
        """Cuts off what a killed writer left after the last newline, and returns the journal's new size."""
        size = os.fstat(self._journal).st_size
        end = size
        while end:
            start = max(0, end - _TAIL_BYTES)
            newline = os.pread(self._journal, end - start, start).rfind(b"\n")
            if newline >= 0:
                end = start + newline + 1
                break
            end = start
        if end < size:
            os.ftruncate(self._journal, end)
        return end


class FolderAddress(NamedTuple):
    """Where a live run is. Whoever reads the folder must open it again when this changes."""

    path: Path
    moves: int
    """How often the folder has been moved or rebuilt, which may have left the path as it was."""


class FolderGuard:
    """Owns the present `RunFolder`, its run.json and its copies of logged files.

    Training goes on whatever happens to the folder. `repair` warns of each of these:

    - If the folder is moved or renamed, alone or with a parent, the run goes on in the new place.
    - If it is deleted in whole or in part, or moved to another file system, it is made again with the entire
      journal. Logged files that were deleted are lost.
    - If an older copy of itself replaces it, that copy's journal is brought up to date.
    - If another run replaces it, that run is left alone, and this one goes on in "<folder>-<random>".
    - If the journal is emptied or shortened, that part is lost, and what is logged afterwards is kept.

    The disk thread calls it, and any thread may read `folder`, `address` and `truncations`.
    """

    def __init__(self, folder: RunFolder, warn: Warnings, moves: int) -> None:
        self.folder = folder
        self.address = FolderAddress(folder.path, moves)
        self.truncations = 0
        """How often someone has shortened the journal."""
        self.copies = Copies()
        self._warn = warn
        self._masked_summary = MaskedSummary()
        self._saved: RunSummary | None = None
        """What run.json holds."""
        self._drafted: RunSummary | None = None
        """What the reserve holds, at the end of the run."""

    def repair(self, progress: Callable[[], object], *, has_ended: bool) -> None:
        """Checks the folder, repairs what it can, and warns. Raises OSError if that cannot be done now."""
        folder = self.folder
        old_path = folder.path
        if folder.is_in_memory:
            self._move_to_disk(progress)
            return
        if folder.repair_if_truncated():
            self.truncations += 1
            self._warn(f"the journal in {old_path} was cut short while the run was live: that part is lost")
        if not folder.is_in_place:
            if folder.follow_move():
                self._warn(f"the run folder {old_path} was moved. The run goes on in {folder.path}")
            else:
                self._rebuild(progress, has_ended)
            self._note_move()
        lost = self.copies.forget_lost(self.folder.path, thorough=folder is not self.folder)
        if lost:
            names = ", ".join(map(repr, lost[:_MOST_NAMED_FILES]))
            if len(lost) > _MOST_NAMED_FILES:
                names += f" and {len(lost) - _MOST_NAMED_FILES} more"
            self._warn(f"logged files were deleted from {old_path}, and are lost: {names}")

    def commit_at(self, path: Path) -> None:
        """Calls `RunFolder.commit_at`. If that fails, `address` stays as it is."""
        with contextlib.suppress(OSError):
            self.folder.commit_at(path)
            self.address = self.address._replace(path=path)

    def tidy_copies(self, delivered: float, backends: Sequence[str]) -> None:
        """Calls `Copies.tidy`, and tells the user what that has given up."""
        with contextlib.suppress(OSError):  # The folder is gone, which `repair` deals with.
            for notice in self.copies.tidy(self.folder.path, delivered, backends):
                self._warn(notice)

    def save_summary(self, run: RunSummary) -> None:
        """Replaces run.json, unless it holds this very summary with all known secrets masked."""
        run = self._masked_summary.of(run)
        if run is self._saved or self.folder.is_in_memory:
            return
        if has_foreign_summary(self.folder.path):
            self._warn(f"the script has written its own {SUMMARY} into {self.folder.path}: it stays")
            return
        with contextlib.suppress(OSError):  # Writing the journal reports a full disk.
            save_summary(run, self.folder.path)
            self._saved = run

    def draft_last_summary(self, run: RunSummary) -> None:
        """Prepares the last run.json in the reserve, which also frees room for the last entry."""
        self._drafted = self._masked_summary.of(run)
        self.folder.release_reserve(self._drafted)

    def publish_last_summary(self) -> None:
        """Puts the draft in place of run.json, unless the script has its own."""
        with contextlib.suppress(OSError):
            if has_foreign_summary(self.folder.path):
                self.folder.drop_reserve()
            else:
                self.folder.publish_last_summary()
                self._saved = self._drafted

    def _move_to_disk(self, progress: Callable[[], object]) -> None:
        old = self.folder
        try:
            self.folder = old.rebuilt(progress)
        except OSError as error:
            self._warn(f"cannot create {old.path}: {error.strerror}. The run waits in memory for room")
            raise
        old.close()
        self._note_move()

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

    def _note_move(self) -> None:
        self.address = FolderAddress(self.folder.path, self.address.moves + 1)


# Taking the lock.


def wait_for_lock(path: Path) -> WriterLock:
    """Makes the folder if need be, and takes its lock. Raises `TrackerError` if another writer keeps that.

    It waits a little, since a reader holds the lock for an instant to test it. It waits longer for another
    rank's pending run, which makes way once it knows that it is not the real one.
    """
    began = time.monotonic()
    while True:
        lock = try_lock(path)
        if lock:
            return lock
        with contextlib.suppress(FileNotFoundError):
            is_pending = is_held_by_pending_run(path / WRITER_LOCK)
            timeout = timeouts.JOURNAL_LOCK_PENDING_RUN if is_pending else timeouts.JOURNAL_LOCK_READER
            if time.monotonic() - began > timeout:
                raise TrackerError(
                    f"another live tracker is writing the run {path}: "
                    "finish or stop it, or use another run_id"
                )
        time.sleep(_LOCK_POLL)


def lock_new(path: Path) -> tuple[Path, WriterLock]:
    """Locks a folder for a pending run: `path` if no run is there, or else a new folder beside it."""
    candidate = path
    while True:
        if not (candidate / JOURNAL).exists():
            lock = try_lock(candidate, is_pending=True)
            if lock:
                if not (candidate / JOURNAL).exists():  # Another writer may have come and gone meanwhile.
                    return candidate, lock
                lock.close()
        candidate = _beside(path)


def try_lock(folder: Path, *, is_pending: bool = False) -> WriterLock | None:
    """Makes the folder if need be, and returns its lock, or None if someone else has that."""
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
            # The last holder may have deleted the file before it let go.
            if lock.acquire() and lock.is_at(folder / WRITER_LOCK):
                stack.pop_all()
                return lock
    return None


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}-{secrets.token_hex(3)}")


# Writing files.


def encode_summary(run: RunSummary) -> bytes:
    """Returns the contents of run.json, with the present time as `updated`."""
    return json.dumps(msgspec.structs.asdict(run) | {"updated": time.time()}, indent=1).encode()


def save_summary(run: RunSummary, folder: Path) -> None:
    layout.replace_file(folder / SUMMARY, encode_summary(run))


def has_foreign_summary(folder: Path) -> bool:
    """Returns whether the script has put a run.json of its own there. The journal then stands in for ours."""
    with contextlib.suppress(OSError, ValueError):
        fields = json.loads(read_file(folder, SUMMARY))
        return not (isinstance(fields, dict) and {"format", "id", "started"} <= fields.keys())
    return False


def _open(path: Path, stack: contextlib.ExitStack) -> int:
    """Opens or makes a file, which `stack` will close, and returns its descriptor."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    stack.callback(os.close, descriptor)
    return descriptor


def _open_reserve(path: Path, stack: contextlib.ExitStack) -> int:
    """Opens the reserve, or a stand-in if the disk has no room, so that a run can still be continued."""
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
