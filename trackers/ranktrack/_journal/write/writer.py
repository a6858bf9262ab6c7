"""The disk thread: it takes entries without ever making the caller wait, and writes them."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ranktrack._journal import files, lines, masking, packing
from ranktrack._journal.layout import FILES
from ranktrack._journal.write.background_sync import BackgroundSync
from ranktrack._journal.write.disk import StallClock
from ranktrack._journal.write.folder import FolderAddress, FolderGuard, RunFolder
from ranktrack._journal.write.scrubber import Scrubber
from ranktrack._model.blocks import Block
from ranktrack._model.entries import ArtifactEntry, EndEntry, FileEntry, FilePart, Line, RunSummary
from ranktrack._model.secrets import process_masker
from ranktrack._runtime.threads import Loop, wait_until
from ranktrack._runtime.warnings import Warnings, is_shortage

MAX_WAITING_BYTES = 64 << 20
MAX_BURST_BYTES = 1 << 30
"""While the disk takes what it is given, this much may wait: a few long texts can come at once."""
FROZEN_AFTER = 5.0
_CHECK_EVERY = 0.5
_PAUSE_IN_MASKING = 0.01
_LINES_PER_WRITE = 256


class _File(NamedTuple):
    """An entry that names a file. With `write`, the file has yet to be made in the run folder."""

    entry: FileEntry
    line: bytes
    write: Callable[[Path], object] | None = None
    staged: Path | None = None
    """Deleted once the run has its own copy."""
    size: int = 0
    """Of the contents, if they wait in memory."""


class JournalWriter:
    """Owns the entries that wait for the run folder, and the folder's `FolderGuard`.

    One thread adds entries, and any may read the properties. All work on the folder is done by the
    disk thread, or in `commit` if no thread can be started. While the disk refuses or does not
    answer, entries wait in memory.

    All that it writes is masked with the secrets that are known at that moment, and its `Scrubber`
    masks those that become known later.
    """

    def __init__(self, folder: RunFolder, run: RunSummary, warn: Warnings, moves: int = 0) -> None:
        self._keeper = FolderGuard(folder, warn, moves)
        self._summary = run
        self._warn = warn
        self._has_written_end = False
        self._queue: deque[bytes | _File] = deque()
        self._size = folder.size  # where the queue's first item goes
        self._dequeuing = threading.RLock()  # keeps those two in step for `rescue`
        self._offset = folder.size  # where the next item goes: packed points refer to earlier lines
        self._packer = packing.Packer()
        self._cuts = 0
        self._added = self._handled = self._dropped = 0
        self._contents_added = self._contents_written = 0  # bytes of the files that wait in memory
        self._end: EndEntry | None = None
        self._settles_at: Path | None = None
        self._delivered = 0.0
        self._stall = StallClock()
        self._checked = time.monotonic()
        self._is_refused = self._is_closing = self._is_discarding = self._is_abandoned = False
        self._disk = Loop("disk", self._turn, warn)
        self._upkeep = BackgroundSync(lambda: self._folder, warn)
        self._scrubber = Scrubber(folder, warn, self._stall.restart)
        self._masked_summary = masking.MaskedSummary()
        self._known = process_masker.known
        """As of the last `commit`."""

    def start(self) -> None:
        """Writes what has been added on this thread, and leaves the rest to the disk thread."""
        self._disk.run_tick_if_no_thread()
        self._disk.start()
        self._upkeep.start()

    @property
    def place(self) -> FolderAddress:
        return self._keeper.place

    @property
    def has_ended(self) -> bool:
        """Whether the disk thread is done with the end entry, and with masking."""
        return self._has_written_end and (self._scrubber.is_done or self._is_closing)

    @property
    def _folder(self) -> RunFolder:
        return self._keeper.folder

    @property
    def is_in_memory(self) -> bool:
        return self._folder.is_in_memory

    @property
    def has_caught_up(self) -> bool:
        """Whether the disk thread has tried all that it was asked for."""
        return self._handled == self._added

    @property
    def stalled_for(self) -> float:
        """Seconds for which the file system has not answered."""
        return self._stall.seconds()

    @property
    def is_frozen(self) -> bool:
        return self.stalled_for > FROZEN_AFTER

    @property
    def is_written(self) -> bool:
        return self._handled == self._added or self._is_refused or self.is_frozen

    def add(self, entry: Line) -> bool:
        """Returns whether there was room for it."""
        has_room = self._has_room()
        if has_room:
            self._put(_encode(entry))
        return has_room

    def add_points(self, blocks: Iterable[Block]) -> None:
        if self._cuts != self._keeper.cuts:  # the lines that name the keys may be gone
            self._cuts, self._packer = self._keeper.cuts, packing.Packer()
        for some in packing.lines_of(blocks):
            if self._has_room():
                try:
                    self._put(lines.encode(self._packer.pack(some, self._offset)))
                except BaseException:  # later lines must not count on the names in this one
                    self._packer = packing.Packer()
                    raise

    def add_file(
        self, entry: FileEntry, write: Callable[[Path], object] | None = None, staged: Path | None = None
    ) -> None:
        """With `write`, the file is first made in the run folder, under the name that ends `entry.path`."""
        entry = replace(entry, path=files.new_path(entry.path)) if write else entry
        self._put(_File(entry, _encode(entry), write, staged))

    def add_contents(self, entry: FileEntry, parts: Sequence[FilePart]) -> None:
        """Makes the file, or the folder of files, too: under the name that ends `entry.path`."""
        if self._has_room():
            size = sum(len(part.data or b"") for part in parts)
            entry = replace(entry, path=files.new_path(entry.path))
            self._put(_File(entry, _encode(entry), lambda to: files.write(parts, to), size=size))

    def add_staged(self, entry: FileEntry, *, keep: bool) -> None:
        """For an entry whose path is absolute. Unless `keep`, the file is moved."""
        source = Path(entry.path)
        self.add_file(entry, lambda to: files.link(source, to, self._stall.restart), None if keep else source)

    def take_over(self, artifacts: Iterable[tuple[ArtifactEntry, int]]) -> None:
        """Earlier attempts' artifacts, to be deleted when superseded. Call it before any `add_file`."""
        self._keeper.take_over(files.Copies(artifacts))

    def save_summary(self, run: RunSummary) -> None:
        self._summary = run
        self._added += 1

    def commit_at(self, path: Path) -> None:
        """As `FolderGuard.commit_at`, after what has been added so far."""
        self._settles_at = path
        self._added += 1

    def end(self, entry: EndEntry, run: RunSummary) -> None:
        self._summary = run
        self._end = entry
        self._added += 1

    def commit(self, delivered: float) -> None:
        """`delivered` is how far all of the run's backends have confirmed the journal."""
        self._delivered = delivered
        if self._known is not process_masker.known:  # a flush then waits for the first slice of masking
            self._known = process_masker.known
            self._added += 1
        if self._handled != self._added:
            self._disk.wake()
        self._disk.run_tick_if_no_thread()
        if self.is_frozen:
            self._warn(
                f"{self.place.path} has not answered for {FROZEN_AFTER:.0f} s: its file system is frozen or "
                f"overloaded. Training goes on, and up to {MAX_WAITING_BYTES >> 20} MiB wait in memory, "
                "neither stored nor delivered",
                "frozen",
            )

    def close(self, timeout: float, *, discard: bool = False) -> bool:
        """Returns whether the folder was closed in time. If not, it is closed when the disk answers."""
        self._is_discarding = discard
        self._is_closing = True
        self._disk.wake()
        self._disk.run_tick_if_no_thread()
        wait_until(lambda: self._disk.has_ended or self.is_frozen, timeout)
        return self._disk.has_ended

    def rescue(self, subfolders: Iterable[str]) -> JournalWriter:
        """Gives up on a frozen folder. Returns the writer of a temporary copy, which has all that waited."""
        with self._dequeuing:
            self._is_abandoned = True
            size, waiting = self._size, list(self._queue)
        old = self._folder
        path = Path(tempfile.mkdtemp(prefix="ranktrack-")) / old.path.name
        writer = JournalWriter(old.copy(path, size), self._summary, self._warn, self.place.moves + 1)
        (path / FILES).mkdir()
        writer._inherit(self, waiting)
        writer.start()  # before the files, which may take longer than there is time
        for name in subfolders:
            with contextlib.suppress(OSError):
                shutil.copytree(old.path / name, path / name, dirs_exist_ok=True)
        return writer

    def _inherit(self, old: JournalWriter, waiting: Iterable[bytes | _File]) -> None:
        for item in waiting:
            self._put(item)
        self._end, self._dropped = old._end, old._dropped

    def _has_room(self) -> bool:
        waiting = self._offset - self._size + self._contents_added - self._contents_written
        if waiting <= MAX_WAITING_BYTES or (
            waiting <= MAX_BURST_BYTES and not (self._is_refused or self.is_frozen)
        ):
            return True
        self._dropped += 1
        self._warn(f"{self.place.path} is too far behind: what is logged is lost until it catches up", "lost")
        return False

    def _put(self, item: bytes | _File) -> None:
        self._offset += len(item.line if isinstance(item, _File) else item)
        self._contents_added += item.size if isinstance(item, _File) else 0
        self._queue.append(item)
        self._added += 1

    # The disk thread.

    def _turn(self) -> float | None:
        added = self._added
        end = self._end
        run = self._summary
        is_last = self._is_closing
        self._stall.restart()
        try:
            if not (self._is_discarding or self._is_abandoned):
                with self._warn.on_error("writing the run folder"):
                    self._work(end, run, check=is_last or added != self._handled)
            if is_last or self._is_abandoned:
                with self._warn.on_error("closing the run folder"):
                    self._close_folder()
                return None
        finally:
            self._stall.stop()
            self._handled = added
        return _CHECK_EVERY if self._scrubber.is_done else _PAUSE_IN_MASKING

    def _work(self, end: EndEntry | None, run: RunSummary, *, check: bool) -> None:
        is_due = time.monotonic() - self._checked >= _CHECK_EVERY
        if is_due:
            self._checked = time.monotonic()
        if is_due and not self._has_written_end:
            with contextlib.suppress(OSError):
                self._folder.touch()
        if is_due or check:
            with contextlib.suppress(OSError):  # the next turn tries again
                self._keeper.mend(self._stall.restart, has_ended=self._has_written_end)
        settles_at = self._settles_at
        self._is_refused = not self._try(self._write_queue)
        if self._is_abandoned:
            return
        if settles_at:
            self._settles_at = None
            self._keeper.commit_at(settles_at)
        self._scrubber.work(self._folder)
        if end and not self._has_written_end:
            self._write_end(end)
        if not self._queue:  # or the journal on disk might name only a deleted copy
            self._keeper.copies.delete_superseded(self._folder.path, self._delivered)
        self._keeper.bound_copies()
        if self._has_written_end or not run.ended:
            self._keeper.save_summary(self._masked_summary.of(run))

    def _try(self, write: Callable[[], object]) -> bool:
        try:
            write()
        except OSError as error:
            if is_shortage(error):
                self._warn.of_shortage(error)
            else:
                self._warn(
                    f"cannot write to {self._folder.path}: {error.strerror}. Training goes on, "
                    f"and up to {MAX_WAITING_BYTES >> 20} MiB wait in memory for room",
                    "disk",
                )
            return False
        return True

    def _write_queue(self) -> None:
        stop = self._offset  # what is added meanwhile waits for the next turn
        while self._queue and self._size < stop and not self._is_abandoned:
            self._stall.restart()
            first = self._queue[0]
            if isinstance(first, _File):
                self._write_file(first)
                continue
            batch = []
            for index in range(min(len(self._queue), _LINES_PER_WRITE)):
                line = self._queue[index]
                if not isinstance(line, bytes):
                    break
                batch.append(line)
            data = masking.mask_lines(b"".join(batch), process_masker.known)
            written = self._folder.append(data)
            self._dequeue(len(batch) if written == len(data) else data.count(b"\n", 0, written))

    def _write_file(self, file: _File) -> None:
        if file.write:
            self._contents_written += file.size
            try:
                files.store(self._folder.path, file.entry.path, file.write)
            except OSError as error:
                self._warn(f"could not keep {files.label(file.entry)!r}: {error}. Training goes on")
                # Its line is written all the same, since the offsets of later ones count on it.
                self._queue[0] = file.line
                return
            with self._dequeuing:
                self._queue[0] = _File(file.entry, file.line)
                if self._is_abandoned:
                    return
            if file.staged:
                files.delete(file.staged)
        self._mask_copy(file.entry)
        self._folder.append(masking.mask_lines(file.line, process_masker.known))
        self._dequeue(1)
        self._keeper.copies.add(file.entry, self._size)

    def _mask_copy(self, entry: FileEntry) -> None:
        try:
            masked = files.mask_new(self._folder.path, entry, self._stall.restart)
            if masked:
                self._warn(files.masking_notice(masked[0]), files.MASKING_TOPIC)
        except OSError as error:
            if is_shortage(error):
                raise
            self._warn(f"could not keep {files.label(entry)!r}: {error}. Training goes on")

    def _dequeue(self, count: int) -> None:
        with self._dequeuing:
            self._size = self._folder.size
            for _ in range(count):
                self._queue.popleft()

    def _write_end(self, end: EndEntry) -> None:
        """What the disk has still not taken is given up, to make room for the last entry."""
        run = self._masked_summary.of(self._summary)
        dropped = self._dropped + len(self._queue)
        if dropped:
            self._warn(f"{dropped} journal entries found no room on the disk, and are lost")
        self._dequeue(len(self._queue))
        is_drafted = self._try(lambda: self._folder.release_reserve(run))
        self._try(lambda: self._folder.append(lines.encode(replace(end, dropped=dropped))))
        if is_drafted:
            self._keeper.publish_last_summary(run)
        self._has_written_end = True
        self._upkeep.finish()

    def _close_folder(self) -> None:
        self._upkeep.finish(cancel=self._is_discarding or self._is_abandoned)
        self._upkeep.wait(1)
        if self._is_discarding:
            self._folder.remove()
            return
        if not self._is_abandoned:
            self._scrubber.finish()
        self._folder.close()


def _encode(entry: Line) -> bytes:
    return lines.encode(masking.mask_labels(entry))
