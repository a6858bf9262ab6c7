"""Takes a live run's entries from the coordinator, without ever making it wait for the disk.

`JournalWriter` is the coordinator's side of writing. It encodes each entry, puts the line into a
`WriteQueue`, and returns. The `DiskThread` does all work on the folder. While the disk is full or does not
answer, lines wait in memory, up to a limit beyond which new ones are dropped and counted.
"""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ranktrack._journal import files, lines, masking, packing
from ranktrack._journal.copies import Copies
from ranktrack._journal.layout import FILES
from ranktrack._journal.write.disk import (
    MAX_BURST_BYTES,
    MAX_WAITING_BYTES,
    DiskRequests,
    DiskThread,
    QueuedFile,
    WriteQueue,
)
from ranktrack._journal.write.folder import FolderAddress, FolderGuard, RunFolder
from ranktrack._model.artifacts import Version
from ranktrack._model.blocks import Block
from ranktrack._model.entries import (
    CauseEntry,
    EndEntry,
    FileEntry,
    FilePart,
    Line,
    RunSummary,
)
from ranktrack._model.secrets import process_masker
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import Warnings

_CAUSES_IN_RESERVE = 1 << 14
_END_OF_CAUSE = 1500
"""The causes get this many bytes of the reserve, and each keeps so many of its last characters."""


class JournalWriter:
    """Encodes one attempt's entries, and owns the queue and the thread that bring them to the run folder.

    The coordinator's thread calls the methods, and any thread may read the properties. Only `start`, `close`
    and `rescue` wait for the disk, and `submit` if the process could not start the disk thread.
    """

    def __init__(self, folder: RunFolder, run: RunSummary, warn: Warnings, moves: int = 0) -> None:
        """`moves` is where `address.moves` begins to count."""
        self._warn = warn
        self._guard = FolderGuard(folder, warn, moves)
        self._queue = WriteQueue(folder.size)
        self._requests = DiskRequests(run)
        self._disk = DiskThread(self._guard, self._queue, self._requests, warn)
        self._packer = packing.Packer()
        self._truncations = 0
        """The guard's count when `_packer` was made."""
        self._known_secrets = process_masker.known
        """The secrets that were known at the last `submit`."""

    def start(self) -> None:
        """Writes what has been added so far on this thread, and then starts the disk thread."""
        self._disk.start()

    # Adding entries.

    def add(self, entry: Line) -> bool:
        """Adds an entry that names no file. Returns whether there was room for it."""
        if isinstance(entry, CauseEntry) and not entry.handled:
            self._keep_for_full_disk(entry)
        has_room = self._check_room()
        if has_room:
            self._put(_encode(entry))
        return has_room

    def _keep_for_full_disk(self, cause: CauseEntry) -> None:
        """Keeps a short form of the first causes, for which the reserve has room."""
        if len(self._requests.causes) < _CAUSES_IN_RESERVE:
            text = masking.mask_labels(cause).text
            line = _encode(replace(cause, text=text[-_END_OF_CAUSE:]))
            if len(self._requests.causes) + len(line) <= _CAUSES_IN_RESERVE:
                self._requests.causes += line

    def add_points(self, blocks: Iterable[Block]) -> None:
        if self._truncations != self._guard.truncations:  # The lines that name the keys may be gone.
            self._truncations = self._guard.truncations
            self._packer = packing.Packer()
        for blocks_of_line in packing.lines_of(blocks):
            if self._check_room():
                try:
                    self._put(lines.encode(self._packer.pack(blocks_of_line, self._queue.end_offset)))
                except BaseException:  # Later lines must not count on the names in this one.
                    self._packer = packing.Packer()
                    raise

    def add_file(
        self, entry: FileEntry, write: Callable[[Path], object] | None = None, staged: Path | None = None
    ) -> None:
        """Adds an entry whose copy is in the run folder already, or is to be made there by `write`.

        A new copy gets the name that ends `entry.path`. `staged` is deleted once that copy exists.
        """
        if write:
            entry = replace(entry, path=files.new_path(entry.path))
        self._put(QueuedFile(entry, _encode(entry), write, staged))

    def add_staged(self, entry: FileEntry, *, keep: bool) -> None:
        """Adds an entry whose path is absolute, in a staging folder. Unless `keep`, the file is moved."""
        source = Path(entry.path)

        def link(target: Path) -> None:
            files.link(source, target, self._disk.clock.restart)

        self.add_file(entry, link, None if keep else source)

    def add_contents(self, entry: FileEntry, parts: Sequence[FilePart]) -> None:
        """Adds an entry whose file or folder is given in memory. It gets the name that ends `entry.path`."""
        if self._check_room():
            size = sum(len(part.data or b"") for part in parts)
            entry = replace(entry, path=files.new_path(entry.path))
            self._put(QueuedFile(entry, _encode(entry), lambda target: files.write(parts, target), size=size))

    def _put(self, item: bytes | QueuedFile) -> None:
        self._queue.put(item)
        self._requests.count += 1

    def _check_room(self) -> bool:
        """Returns whether another entry may wait. If not, it counts that entry as dropped, and warns."""
        waiting = self._queue.waiting_bytes
        if waiting <= MAX_WAITING_BYTES:
            return True
        if waiting <= MAX_BURST_BYTES and not (self._disk.is_refused or self.is_frozen):
            return True
        self._requests.dropped += 1
        path = self.address.path
        self._warn(f"{path} is too far behind: what is logged is lost until it catches up", "lost")
        return False

    # Other requests to the disk thread.

    def take_over(self, versions: Mapping[str, Sequence[Version]]) -> None:
        """Has earlier attempts' artifacts deleted when they are superseded. Call it before adding a file."""
        # The object is replaced and not changed, since the disk thread may be going through it.
        self._guard.copies = Copies(versions)

    def make_room(self, size: int) -> None:
        """Has older copies deleted, if they crowd a disk on which a file of this size found no room."""
        self._guard.copies.refused.append(size)
        self._requests.count += 1

    def save_summary(self, run: RunSummary) -> None:
        """Has run.json replaced."""
        self._requests.summary = run
        self._requests.count += 1

    def commit_at(self, path: Path) -> None:
        """Has a pending run's folder renamed to `path`, after what was added so far has been written.

        If something else is there, the folder stays, and `address` shows that.
        """
        self._requests.commit_path = path
        self._requests.count += 1

    def end(self, entry: EndEntry, run: RunSummary) -> None:
        """Has the last entry and the last run.json written. `has_ended` shows when that is done."""
        self._requests.summary = run
        self._requests.end = entry
        self._requests.count += 1

    def submit(self, delivered: float) -> None:
        """Wakes the disk thread for all that was added or requested, and warns if the disk is frozen.

        `delivered` is the offset up to which all of the run's backends have confirmed the journal.
        """
        self._requests.delivered = delivered
        if self._known_secrets is not process_masker.known:
            # A new secret counts as a request, so that a flush waits for the first slice of masking.
            self._known_secrets = process_masker.known
            self._requests.count += 1
        self._disk.wake()
        if self.is_frozen:
            self._warn(
                f"{self.address.path} has not answered for {timeouts.JOURNAL_FROZEN_AFTER:.0f} s: its file "
                f"system is frozen or overloaded. Training goes on, and up to {MAX_WAITING_BYTES >> 20} MiB "
                "wait in memory, neither stored nor delivered",
                "frozen",
            )

    def close(self, timeout: float, *, discard: bool = False) -> bool:
        """Closes the folder, and with `discard` removes the run. Returns whether that was done in time.

        If not, it is done when the disk answers.
        """
        self._requests.should_discard = discard
        self._requests.should_close = True
        return self._disk.wait_for_close(timeout)

    def rescue(self, subfolders: Iterable[str]) -> JournalWriter:
        """Gives up on a frozen folder, and returns the writer of a copy in a temporary folder.

        A frozen file system can still be read. The copy gets the journal, all that waited, and `subfolders`.
        """
        size, waiting = self._queue.give_up()
        old = self._guard.folder
        path = Path(tempfile.mkdtemp(prefix="ranktrack-")) / old.path.name
        writer = JournalWriter(
            old.copy(path, size), self._requests.summary, self._warn, self.address.moves + 1
        )
        (path / FILES).mkdir()
        for item in waiting:
            writer._put(item)
        writer._requests.end = self._requests.end
        writer._requests.dropped = self._requests.dropped
        writer.start()  # The journal comes first, since the files may take longer than there is time.
        for name in subfolders:
            with contextlib.suppress(OSError):
                shutil.copytree(old.path / name, path / name, dirs_exist_ok=True)
        return writer

    # The state of the disk.

    @property
    def address(self) -> FolderAddress:
        """Where the run is now."""
        return self._guard.address

    @property
    def is_in_memory(self) -> bool:
        """Whether the disk has had no room even for the folder."""
        return self._guard.folder.is_in_memory

    @property
    def stalled_for(self) -> float:
        """For how many seconds the file system has not answered."""
        return self._disk.clock.seconds()

    @property
    def is_frozen(self) -> bool:
        """Whether the file system has not answered for so long that nobody should wait for it."""
        return self._disk.is_frozen

    @property
    def has_caught_up(self) -> bool:
        """Whether the disk thread has tried all that it was asked for."""
        return self._disk.has_caught_up

    @property
    def is_written(self) -> bool:
        """Whether a flush can return, because all is written or because the disk is full or frozen."""
        return self.has_caught_up or self._disk.is_refused or self.is_frozen

    @property
    def has_ended(self) -> bool:
        """Whether the disk thread is done with the end entry, and with masking."""
        return self._disk.has_ended_run


def _encode(entry: Line) -> bytes:
    return lines.encode(masking.mask_labels(entry))
