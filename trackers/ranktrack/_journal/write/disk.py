"""Runs the disk thread, which does all of a writer's work on the run folder.

The coordinator's thread hands it lines and files, in order, through a `WriteQueue`. Everything else is a
field of `DiskRequests`, where only the latest value counts.

`DiskThread._work` shows one tick from top to bottom. Any call in it may block for good, as under `fsfreeze`
or when an NFS server is gone, and such a call cannot be interrupted. So other threads watch a `StallClock`,
and stop waiting when that has run for too long. `call_unless_stuck` does the same for a single write.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ranktrack._journal import files, lines, masking
from ranktrack._journal.write.background_sync import BackgroundSync
from ranktrack._journal.write.folder import FolderGuard, RunFolder
from ranktrack._journal.write.scrubber import Scrubber
from ranktrack._model.entries import EndEntry, FileEntry, RunSummary
from ranktrack._model.secrets import process_masker
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop, start_thread, wait_until
from ranktrack._runtime.warnings import Warnings, is_shortage

T = TypeVar("T")

MAX_WAITING_BYTES = 64 << 20
"""This much may wait in memory while the disk is full or frozen."""
MAX_BURST_BYTES = 1 << 30
"""This much may wait while the disk takes what it is given, since a few long texts can come at once."""
_LINES_PER_WRITE = 256
"""This many lines share one system call, and one search for secrets."""
_LONGEST_COUNTED_GAP = 1.0
"""A `StallClock` adds at most this many seconds from one reading to the next."""
_STUCK_POLL = 0.1
"""`call_unless_stuck` asks this often, in seconds, whether it should stop waiting."""


class DiskThread:
    """Writes the queue to the folder, and carries out the other requests. It owns the scrubber and the sync.

    All that it writes is masked with the secrets that are known at that moment, and the `Scrubber` masks
    those that become known later. The coordinator's thread calls the public methods, and any thread may read
    the state. If the process can start no thread, those methods run the ticks themselves.
    """

    def __init__(self, guard: FolderGuard, queue: WriteQueue, requests: DiskRequests, warn: Warnings) -> None:
        self.clock = StallClock()
        self.is_refused = False
        """Whether the last attempt to write the queue failed, as on a full disk."""
        self._guard = guard
        self._queue = queue
        self._requests = requests
        self._warn = warn
        self._loop = Loop("disk", self._tick, warn)
        self._scrubber = Scrubber(guard.folder, warn, self.clock.restart)
        self._sync = BackgroundSync(guard, warn)
        self._handled = 0
        """The count of requests when the last finished tick began."""
        self._checked_at = time.monotonic()
        self._has_written_end = False

    def start(self) -> None:
        """Runs the first tick on the caller's thread, so that the run is on disk when this returns."""
        self._loop.run_tick_if_no_thread()
        self._loop.start()
        self._sync.start()

    def wake(self) -> None:
        """Brings the next tick forward, if there is anything new."""
        if not self.has_caught_up:
            self._loop.wake()
        self._loop.run_tick_if_no_thread()

    def wait_for_close(self, timeout: float) -> bool:
        """Waits for the last tick, unless the disk is frozen. Returns whether the thread has ended."""
        self._loop.wake()
        self._loop.run_tick_if_no_thread()
        wait_until(lambda: self._loop.has_ended or self.is_frozen, timeout)
        return self._loop.has_ended

    @property
    def has_caught_up(self) -> bool:
        return self._handled == self._requests.count

    @property
    def is_frozen(self) -> bool:
        return self.clock.seconds() > timeouts.JOURNAL_FROZEN_AFTER

    @property
    def has_ended_run(self) -> bool:
        return self._has_written_end and (self._scrubber.is_done or self._requests.should_close)

    # The rest runs on the disk thread.

    @property
    def _folder(self) -> RunFolder:
        return self._guard.folder

    def _tick(self) -> float | None:
        """Returns the seconds until the next tick, or None after the last."""
        # The count is read first, so that a request which comes meanwhile never counts as handled.
        count = self._requests.count
        end = self._requests.end
        run = self._requests.summary
        is_last = self._requests.should_close
        self.clock.restart()
        try:
            if not (self._requests.should_discard or self._queue.is_given_up):
                with self._warn.on_error("writing the run folder"):
                    self._work(end, run, has_news=is_last or count != self._handled)
            if is_last or self._queue.is_given_up:
                with self._warn.on_error("closing the run folder"):
                    self._close_folder()
                return None
        finally:
            self.clock.stop()
            self._handled = count
        return timeouts.JOURNAL_TICK if self._scrubber.is_done else timeouts.JOURNAL_MASKING_TICK

    def _work(self, end: EndEntry | None, run: RunSummary, *, has_news: bool) -> None:
        self._check_folder(has_news)

        # The path is read before the queue is written, so that all entries from before it are in the folder.
        commit_path = self._requests.commit_path
        self.is_refused = not self._try(self._write_queue)
        if self._queue.is_given_up:
            return
        if commit_path:
            self._requests.commit_path = None
            self._guard.commit_at(commit_path)

        self._scrubber.work(self._folder)
        if end and not self._has_written_end:
            self._write_end(end)

        # While the disk refuses lines, the journal on it might name only a copy that counts as superseded.
        self._guard.tidy_copies(0 if self.is_refused else self._requests.delivered, run.backends)
        if self._has_written_end or not run.ended:  # run.json must not say "ended" before the journal does.
            self._guard.save_summary(run)

    def _check_folder(self, has_news: bool) -> None:
        """Repairs the folder before each write, and at regular intervals, when it also touches the lock."""
        now = time.monotonic()
        is_due = now - self._checked_at >= timeouts.JOURNAL_TICK
        if is_due:
            self._checked_at = now
        if is_due and not self._has_written_end:
            with contextlib.suppress(OSError):
                self._folder.touch()
        if is_due or has_news:
            with contextlib.suppress(OSError):  # The next tick tries again.
                self._guard.repair(self.clock.restart, has_ended=self._has_written_end)

    def _try(self, write: Callable[[], object]) -> bool:
        """Calls `write`, and returns whether it succeeded. A refusal by the disk becomes a warning."""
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
        queue = self._queue
        stop = queue.end_offset  # What is added meanwhile waits for the next tick.
        while queue and queue.start_offset < stop and not queue.is_given_up:
            self.clock.restart()
            first = queue.first()
            if isinstance(first, QueuedFile):
                self._write_file(first)
            else:
                self._write_lines(queue.first_lines(_LINES_PER_WRITE))

    def _write_lines(self, batch: list[bytes]) -> None:
        data = masking.mask_lines(b"".join(batch), process_masker.known)
        written = self._folder.append(data)
        line_count = len(batch) if written == len(data) else data.count(b"\n", 0, written)
        self._queue.remove_first(line_count, self._folder.size)

    def _write_file(self, file: QueuedFile) -> None:
        """Makes the copy, masks it, and writes its line. After an error, no finished part is repeated."""
        if file.write:
            self._queue.release_contents(file)
            try:
                files.store(self._folder.path, file.entry.path, file.write)
            except OSError as error:
                self._warn_of_lost_file(file.entry, error)
                # The line is written all the same, since the offsets of later ones count on it.
                self._queue.replace_first(file.line)
                return
            if not self._queue.replace_first(QueuedFile(file.entry, file.line)):
                return  # The writer that has taken the queue over still needs the staged file.
            if file.staged:
                files.delete(file.staged)
        self._mask_copy(file.entry)
        self._write_lines([file.line])
        self._guard.copies.add(file.entry, self._queue.start_offset)

    def _mask_copy(self, entry: FileEntry) -> None:
        try:
            masked = files.mask_new(self._folder.path, entry, self.clock.restart)
        except OSError as error:
            if is_shortage(error):
                raise
            self._warn_of_lost_file(entry, error)
            return
        if masked:
            self._warn(files.masking_notice(masked[0]), files.MASKING_TOPIC)

    def _warn_of_lost_file(self, entry: FileEntry, error: OSError) -> None:
        self._warn(f"could not keep {files.label(entry)!r}: {error}. Training goes on")

    def _write_end(self, end: EndEntry) -> None:
        """Writes the last entry and the last run.json, for which even a full disk has a reserve.

        Whatever the disk has still not taken is dropped.
        """
        dropped = self._requests.dropped + len(self._queue)
        if dropped:
            self._warn(f"{dropped} journal entries found no room on the disk, and are lost")
        self._queue.remove_first(len(self._queue), self._folder.size)
        is_drafted = self._try(lambda: self._guard.draft_last_summary(self._requests.summary))
        causes = masking.mask_lines(self._requests.causes, process_masker.known) if dropped else b""
        self._try(lambda: self._folder.append(causes + lines.encode(replace(end, dropped=dropped))))
        if is_drafted:
            self._guard.publish_last_summary()
        self._has_written_end = True
        self._sync.finish()

    def _close_folder(self) -> None:
        self._sync.finish(cancel=self._requests.should_discard or self._queue.is_given_up)
        self._sync.wait(timeouts.JOURNAL_SYNC_CLOSE)
        if self._requests.should_discard:
            self._folder.remove()
            return
        if not self._queue.is_given_up:
            self._scrubber.finish()
        self._folder.close()


@dataclass
class DiskRequests:
    """What the disk thread is asked for. The `JournalWriter` sets the fields, and that thread reads them."""

    summary: RunSummary
    """What run.json should hold."""
    count: int = 0
    """This rises after each request and each queued item, so the disk thread can say how far it has got."""
    commit_path: Path | None = None
    """Where a pending run should move. The disk thread resets this when it tries."""
    delivered: float = 0.0
    """The offset up to which all backends have the journal, so that superseded copies may be deleted."""
    dropped: int = 0
    """How many entries found no room in the queue."""
    causes: bytes = b""
    """These lines go before the end if entries were dropped, since a full disk may be the very cause."""
    end: EndEntry | None = None
    should_close: bool = False
    should_discard: bool = False


class QueuedFile(NamedTuple):
    """An entry that names a file, and its line. The line is written only once the file is there."""

    entry: FileEntry
    line: bytes
    write: Callable[[Path], object] | None = None
    """This makes the copy, unless the run folder has it already."""
    staged: Path | None = None
    """This file is deleted once the run has its own copy."""
    size: int = 0
    """How many bytes of the file's contents wait in memory."""


class WriteQueue:
    """The lines and files that wait for the disk. One thread calls `put`, and the disk thread takes them.

    Each line's offset in the journal is fixed when it is put, since packed points refer to earlier lines by
    distance. So no line may be skipped or change its length afterwards.
    """

    def __init__(self, offset: int) -> None:
        self.start_offset = offset
        """Where in the journal the first waiting line belongs."""
        self.end_offset = offset
        """Where the next line that is put belongs."""
        self.is_given_up = False
        """Whether another writer has taken the items over, so that the disk thread must leave them alone."""
        self._items: deque[bytes | QueuedFile] = deque()
        self._lock = threading.RLock()
        """This keeps `start_offset` and `_items` in step for `give_up`. It is never held during I/O."""
        # Each thread has its own counter, so the two need no lock.
        self._contents_put = 0
        self._contents_released = 0

    def __len__(self) -> int:
        return len(self._items)

    @property
    def waiting_bytes(self) -> int:
        """How much memory the lines and the files' contents take."""
        return self.end_offset - self.start_offset + self._contents_put - self._contents_released

    def put(self, item: bytes | QueuedFile) -> None:
        if isinstance(item, QueuedFile):
            self.end_offset += len(item.line)
            self._contents_put += item.size
        else:
            self.end_offset += len(item)
        self._items.append(item)

    def give_up(self) -> tuple[int, list[bytes | QueuedFile]]:
        """Stops the disk thread from taking more. Returns the journal's size, and all that follows it."""
        with self._lock:
            self.is_given_up = True
            return self.start_offset, list(self._items)

    # The disk thread calls the rest.

    def first(self) -> bytes | QueuedFile:
        return self._items[0]

    def first_lines(self, limit: int) -> list[bytes]:
        """Returns up to `limit` lines from the front, as far as the next file, and leaves them queued."""
        found = []
        for index in range(min(len(self._items), limit)):  # An iterator would fail if `put` were called.
            item = self._items[index]
            if not isinstance(item, bytes):
                break
            found.append(item)
        return found

    def release_contents(self, file: QueuedFile) -> None:
        """Stops counting a file's contents as waiting."""
        self._contents_released += file.size

    def replace_first(self, item: bytes | QueuedFile) -> bool:
        """Replaces a file by what is left to do for it. Returns False if the queue was given up before."""
        with self._lock:
            self._items[0] = item
            return not self.is_given_up

    def remove_first(self, count: int, journal_size: int) -> None:
        """Removes items that have been dealt with, after which the journal has `journal_size` bytes."""
        with self._lock:
            self.start_offset = journal_size
            for _ in range(count):
                self._items.popleft()


class StallClock:
    """Times one thread's current call to the file system, for other threads that read the clock often.

    A long gap between two readings counts as only one second. The whole process was then stopped, or some
    thread held the GIL, and the file system is not to blame.
    """

    def __init__(self) -> None:
        self._began: float | None = None
        self._last_reading = (0.0, 0.0)
        """When the clock was last read, and what it showed. They are one tuple, so they change together."""

    def restart(self) -> None:
        """Notes that the file system has just answered, and that another call begins."""
        self._began = time.monotonic()

    def stop(self) -> None:
        self._began = None

    def seconds(self) -> float:
        """Returns how long the current call has taken so far."""
        began = self._began
        read_at, seconds = self._last_reading
        now = time.monotonic()
        if began is None:
            return 0.0
        if read_at <= began:  # The last reading was of an earlier call.
            read_at = began
            seconds = 0.0
        seconds += min(now - read_at, _LONGEST_COUNTED_GAP)
        self._last_reading = (now, seconds)
        return seconds


def call_unless_stuck(work: Callable[[], T], is_stuck: Callable[[], bool], warn: Warnings) -> Future[T]:
    """Runs `work` on a thread of its own, and waits until it is done or `is_stuck()`.

    In the second case the future is not done yet, and the thread is left behind.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = start_thread("write", run, warn)
    if thread.ident is None:  # No thread could be started.
        run()
    while not (outcome.done() or is_stuck()):
        thread.join(_STUCK_POLL)
    return outcome
