"""The records that a rank has logged but not yet sent: table rows, histograms, media, annotations and files.

The call that logs one only copies its input, and queues a `QueuedRecord`. The worker's thread does the slow
part: it waits for a GPU to deliver the values, masks secrets, and makes the message. The queue comes first in
this file, and the kinds of record follow.

The queue is bounded, so that such records never take the room that metrics need. While it is full, whoever
logs more waits for it to shrink. Records are dropped only if it is stuck.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ranktrack._journal import files
from ranktrack._model import cells as cell_rules
from ranktrack._model.entries import (
    AnnotationEntry,
    ArtifactEntry,
    FileChunk,
    HistogramEntry,
    NewFile,
    NewMedia,
    RowsEntry,
    SentFile,
)
from ranktrack._model.messages import Message
from ranktrack._model.secrets import process_masker
from ranktrack._model.text import encodable
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import wait_until
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker.connection import Connection
from ranktrack._worker.device import ArraySnapshot, GraphIsCapturing, has_failed
from ranktrack._worker.records import images
from ranktrack._worker.records.histograms import HistogramInTransit
from ranktrack._worker.records.tables import CellCopier, TableRow
from ranktrack._worker.settings import masked_notes

MAX_BYTES = 100 << 20
"""This bounds the queue together with the outbox. It is below the 128 MiB at which an outbox drops values."""
MAX_HISTOGRAM_BYTES = 1 << 30
"""Histograms have a bound of their own, since they shrink a hundredfold before they travel."""
MAX_CAPTION_LENGTH = 10_000
"""A caption is cut after this many characters."""
PNG_NAME = "image.png"

_SECONDS_PER_LANE = 0.05  # The worker spends this long on each lane in a tick, and then gets back to metrics.
_BULK_AHEAD_BYTES = 2 << 20  # Rows and files fill only this much of the outbox, where metrics queue too.
_SLICE_BYTES = 256 << 10  # This much of a table is masked in one go, which takes some milliseconds.
_ROW_OVERHEAD = 200  # A row takes about this many bytes of memory beside its cells.
_CHUNK_BYTES = 1 << 20  # A file travels in chunks, so that it is never whole in memory.
_QUIET_WAIT = 1.0  # The callers may wait for room for these seconds in all before the user is told.
_MOST_NAMED_DROPS = 10  # The report of what was dropped names this many keys.


class RecordQueue:
    """The queue of one rank's unsent records. Any thread may add, and the worker's thread sends.

    It has three lanes, each in order, so that nothing else waits behind table rows or files. Those two are
    the *bulk*, which is sent only as fast as rank 0 takes it. It takes no lock, since a signal handler may
    log too.
    """

    def __init__(self, connection: Connection, warn: Warnings) -> None:
        self.is_behind = False
        """Whether the last `send` left anything for lack of time or room, rather than for a GPU."""
        self.bulk_sent = 0
        """This many slices of tables and chunks of files have been sent."""
        self._connection = connection
        self._warn = warn
        self._records: deque[QueuedRecord] = deque()
        self._rows: deque[QueuedRows] = deque()
        self._files: deque[OutgoingFile] = deque()
        self._is_closed = False

        self._record_bytes = _ByteCount()
        self._histogram_bytes = _ByteCount()
        self._seconds_waited = 0.0
        self._stuck_at: tuple[int, ...] | None = None  # This was `_progress` when a wait last timed out.
        self._dropped: Counter[str] = Counter()

    @property
    def size(self) -> int:
        """The bytes that the queued records take, apart from histograms and files."""
        return self._record_bytes.size

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    @property
    def waits_for_gpu(self) -> bool:
        """Whether records are left because a GPU has yet to deliver their values, and still may."""
        return bool(self._records or self._rows) and not self.is_behind and not has_failed()

    # The threads that log call these.

    def wait_for_room(self, count: int, what: str, *, is_histogram: bool = False) -> bool:
        """Waits until there is room for one more call, of any size, and returns whether there is.

        If not, it counts `count` items as dropped. `what` names them, as in "rows of 'samples'".
        """

        def has_room() -> bool:
            unsent = self._connection.channel.outbox.unsent_bytes
            if is_histogram:
                return self._histogram_bytes.size < MAX_HISTOGRAM_BYTES and unsent < MAX_BYTES
            return self._record_bytes.size + unsent < MAX_BYTES

        if has_room() or self._wait_while_moving(has_room):
            return True
        self._dropped[what] += count
        self._warn(f"too much waits for rank 0, which takes none of it, so {what} are dropped")
        return False

    def add(self, record: QueuedRecord) -> None:
        """Queues a record. It wakes no thread: the worker's next tick finds it."""
        if not self._is_closed:
            self._byte_count_for(record).add(record.size)
            self._records.append(record)

    def add_call(self, make: Callable[[], Sequence[Message] | None]) -> None:
        """Queues a function that does the work of `QueuedRecord.read`, for messages that take no room."""
        self.add(_QueuedCall(make))

    def add_rows(self, slices: Sequence[QueuedRows]) -> None:
        """Queues the slices of one `log_table` call, in one step, so that no other rows get between them."""
        if not self._is_closed:
            self._record_bytes.add(sum(each.size for each in slices))
            self._rows.extend(slices)

    def add_file(self, file: OutgoingFile) -> None:
        if not self._is_closed:
            self._files.append(file)

    def close(self) -> None:
        """Ignores whatever is added from now on."""
        self._is_closed = True

    def report_dropped(self) -> None:
        """Tells the user how much was dropped since the last report, if anything."""
        dropped = self._dropped
        self._dropped = Counter()
        if not dropped:
            return
        named = dropped.most_common(_MOST_NAMED_DROPS)
        parts = [f"{count:,} {what}" for what, count in named]
        others = dropped.total() - sum(count for _, count in named)
        if others:
            parts.append(f"{others:,} others")
        self._warn(f"this rank dropped {', '.join(parts)} in all")

    def _wait_while_moving(self, has_room: Callable[[], bool]) -> bool:
        """Waits for room as long as the queue moves. Once it is stuck, nobody waits until it moves again."""
        began_at = time.monotonic()
        while not has_room() and self._progress() != self._stuck_at:
            before = self._progress()
            if not self._wait_for_progress(before, has_room):
                self._stuck_at = before
        self._seconds_waited += time.monotonic() - began_at
        if self._seconds_waited > _QUIET_WAIT and self._stuck_at is None:
            self._warn(
                "rows or media are logged faster than rank 0 can take them, so the calls wait at times"
            )
        return has_room()

    def _wait_for_progress(self, before: tuple[int, ...], has_room: Callable[[], bool]) -> bool:
        return wait_until(lambda: has_room() or self._progress() != before, timeouts.WORKER_QUEUE_STUCK)

    def _progress(self) -> tuple[int, ...]:
        """Returns counters that change whenever anything moves towards rank 0."""
        outbox = self._connection.channel.outbox
        return self._record_bytes.removed, self._histogram_bytes.removed, outbox.taken

    def _byte_count_for(self, record: QueuedRecord) -> _ByteCount:
        return self._histogram_bytes if isinstance(record, QueuedHistogram) else self._record_bytes

    # The worker's thread calls these.

    def send(self) -> None:
        """Sends what is ready from each lane, as far as time and the room in the outbox allow."""
        is_reachable = self._connection.rank_zero.is_reachable
        has_records_left = self._send_records()
        has_rows_left = self._send_rows(is_reachable)
        # A file stays on this rank's disk until somebody takes it.
        has_files_left = is_reachable and self._connection.channel.is_open and self._send_files()
        self.is_behind = has_records_left or has_rows_left or has_files_left

    def send_last(self) -> None:
        """Empties the queue at the shutdown. What cannot be sent now is given up, with a warning."""
        while self._records:
            if not self._try_to_send(self._records.popleft()):
                self._warn_of_gpu()

        lost_rows: Counter[str] = Counter()
        end = time.monotonic() + timeouts.SHUTDOWN_LAST_ROWS
        while self._rows:
            queued = self._rows.popleft()
            if time.monotonic() >= end:
                lost_rows[queued.table.key] += len(queued.rows)
            elif not self._try_to_send(queued):
                self._warn_of_gpu()
        self.is_behind = False

        while self._files:
            name = self._files.popleft().name
            self._warn(f"the run ended before this rank could send {name!r}: it is lost")
        for key, count in lost_rows.items():
            self._warn(
                f"the run ended before this rank could store {count:,} rows of {key!r}, and they are lost: "
                "log fewer or smaller ones, or less often"
            )

    def _send_records(self) -> bool:
        """Sends from the first lane. Like the next two, it returns whether it ran out of time or room."""
        end = time.monotonic() + _SECONDS_PER_LANE
        while self._records and self._try_to_send(self._records[0]):
            self._records.popleft()
            if self._records and time.monotonic() >= end:
                return True
        return False

    def _send_rows(self, is_reachable: bool) -> bool:
        end = time.monotonic() + _SECONDS_PER_LANE
        while self._rows:
            # While nobody empties the outbox, there is no point in waiting for room in it.
            if time.monotonic() >= end or (is_reachable and not self._has_room_for_bulk()):
                return True
            if not self._try_to_send(self._rows[0]):
                break
            self._rows.popleft()
            self.bulk_sent += 1
        return False

    def _send_files(self) -> bool:
        end = time.monotonic() + _SECONDS_PER_LANE
        while self._files:
            if time.monotonic() >= end or not self._has_room_for_bulk():
                return True
            file = self._files[0]
            try:
                message = next(file.messages)
            except StopIteration:
                self._files.popleft()
                continue
            except OSError as error:  # The error has ended the generator, so the next pass removes the file.
                self._warn(f"could not keep {file.name!r}: {error}. Training goes on")
                continue
            if message is None:
                break
            self._connection.put(message)
            self.bulk_sent += 1
        return False

    def _has_room_for_bulk(self) -> bool:
        return self._connection.channel.outbox.unsent_bytes < _BULK_AHEAD_BYTES

    def _try_to_send(self, record: QueuedRecord) -> bool:
        """Sends a record. Returns False if it must wait for a GPU. One that raises is dropped."""
        with self._warn.on_error("passing on what was logged"):
            messages = record.read()
            if messages is None:
                return False
            for message in messages:
                self._connection.put(message, any_rank=record.any_rank)
        self._byte_count_for(record).remove(record.size)
        return True

    def _warn_of_gpu(self) -> None:
        self._warn("the GPU never gave some values that were logged, and they are lost", "stuck")


class _ByteCount:
    """Counts queued bytes without a lock: the user's threads only add, and the worker's only removes.

    Should two of the user's threads add at the very same moment, one size is missed. `remove` makes up for
    that by never removing more than was added.
    """

    def __init__(self) -> None:
        self.removed = 0
        self._added = 0

    @property
    def size(self) -> int:
        return self._added - self.removed

    def add(self, size: int) -> None:
        self._added += size

    def remove(self, size: int) -> None:
        self.removed = min(self.removed + size, self._added)


@contextlib.contextmanager
def skipped_during_capture(key: str, warn: Warnings) -> Iterator[None]:
    """Surrounds the copying of a record's GPU tensors. In a graph capture, it warns and skips the rest."""
    try:
        yield
    except GraphIsCapturing:
        warn(
            f"skipped {key!r}, since a CUDA graph is being captured and its tensors have no values yet: "
            "log them after each replay",
            "capture",
        )


@dataclass(kw_only=True)
class QueuedRecord:
    """What a call has copied of its input. Each kind of record that is slow to make has a subclass."""

    size: int = 0
    """It takes about this many bytes until it is sent."""
    any_rank: bool = True
    """Otherwise it counts only if this process has the run."""
    logged_at: float = field(default_factory=time.time)

    def read(self) -> Sequence[Message] | None:
        """Returns the messages, or None while a GPU has yet to deliver their values.

        The worker's thread calls it, so it must make no CUDA call.
        """
        raise NotImplementedError


@dataclass
class TableCall:
    """What the slices of one `log_table` call have in common."""

    key: str
    step: int | None
    names: Mapping[Any, str]
    """It maps each column, as the user gave it, to the name under which it is stored."""
    cells: CellCopier
    logged_at: float

    def slices(self, rows: list[TableRow]) -> list[QueuedRows]:
        """Cuts the rows into slices that are quick to mask. No rows give one slice, since the step counts."""
        overhead = _ROW_OVERHEAD + self.cells.device_bytes // max(len(rows), 1)
        sizes = (overhead + sum(map(cell_rules.size, row.values())) for row in rows)
        bytes_before = [0, *itertools.accumulate(sizes)]
        slices = []
        first = 0
        has_more = True
        while has_more:
            end = min(bisect.bisect_left(bytes_before, bytes_before[first] + _SLICE_BYTES), len(rows))
            has_more = end < len(rows)
            size = bytes_before[end] - bytes_before[first]
            slices.append(QueuedRows(self, rows[first:end], has_more, size=size))
            first = end
        return slices


@dataclass
class QueuedRows(QueuedRecord):
    """A slice of the rows of one `log_table` call."""

    table: TableCall
    rows: list[TableRow]
    has_more: bool
    """Whether another slice of the call follows, which must get the same automatic step."""

    def read(self) -> list[RowsEntry] | None:
        table = self.table
        names = table.names
        cells = table.cells
        if not cells.read():
            return None
        masked_names = {column: process_masker.text(name) for column, name in names.items()}
        stored = [
            {
                masked_names[column]: cell_rules.stored(names[column], cells.filled(cell), process_masker)
                for column, cell in row.items()
            }
            for row in self.rows
        ]
        return [RowsEntry(table.key, table.step, stored, table.logged_at, has_more=self.has_more)]


@dataclass
class QueuedHistogram(QueuedRecord):
    """The values of one `log_histogram` call, while they are counted into buckets."""

    key: str
    step: int | None
    histogram: HistogramInTransit

    def read(self) -> list[HistogramEntry] | None:
        buckets = self.histogram.read()
        if buckets is None:
            return None
        encoded = b"" if buckets.is_empty else buckets.encoded()
        return [HistogramEntry(self.key, self.step, encoded, self.logged_at)]


@dataclass
class QueuedAnnotation(QueuedRecord):
    """One `annotate` call. Its summary values are cells, which may be on a GPU."""

    tags: Sequence[str]
    notes: str | None
    summary: Mapping[str, Any]
    cells: CellCopier

    def read(self) -> list[AnnotationEntry] | None:
        if not self.cells.read():
            return None
        summary = {
            name: cell_rules.stored(name, self.cells.filled(value), process_masker)
            for name, value in self.summary.items()
        }
        tags = tuple(dict.fromkeys(map(process_masker.text, self.tags)))
        return [AnnotationEntry(tags, masked_notes(self.notes), summary, self.logged_at)]


class GpuPicture:
    """A picture that is on its way from a GPU. The worker's thread turns it into a PNG."""

    def __init__(self, tensor: Any) -> None:
        self._snapshot = ArraySnapshot([tensor])
        self._shape = tuple(tensor.shape)

    @property
    def has_arrived(self) -> bool:
        return self._snapshot.read() is not None

    def as_file(self, key: str) -> NewFile:
        import torch

        pixels = torch.from_numpy(self._snapshot.read()).reshape(self._shape)
        return NewFile(PNG_NAME, images.to_png(pixels, key))


@dataclass
class QueuedMedia(QueuedRecord):
    """The files of one `log_image` or `log_media` call. Their captions are cells, which may be on a GPU."""

    key: str
    step: int | None
    kind: Literal["image", "media"]
    cells: CellCopier
    items: list[tuple[NewFile | GpuPicture, Any]] = field(default_factory=list)
    """Each is a file and its caption. A call that has lost its files is still sent, since its step counts."""

    def read(self) -> list[NewMedia] | None:
        on_gpu = [item for item, _ in self.items if isinstance(item, GpuPicture)]
        if not (self.cells.read() and all(picture.has_arrived for picture in on_gpu)):
            return None
        captioned = []
        for item, cell in self.items:
            file = item.as_file(self.key) if isinstance(item, GpuPicture) else item
            caption = self.cells.filled(cell)
            if caption is not None:
                caption = encodable(process_masker.text(str(caption), MAX_CAPTION_LENGTH))
            captioned.append(file._replace(caption=caption))
        return [NewMedia(self.key, self.step, self.kind, captioned, self.logged_at)]


@dataclass
class _QueuedCall(QueuedRecord):
    make: Callable[[], Sequence[Message] | None]

    def read(self) -> Sequence[Message] | None:
        return self.make()


class OutgoingFile:
    """A copy of a file or folder that waits on the disk of a rank other than 0, and the record it is for."""

    def __init__(self, name: str, copy: Path, record: ArtifactEntry | QueuedMedia) -> None:
        self.name = name
        self.messages = _file_messages(name, copy, record)
        """It gives the chunks and then the record, or None while a caption is still on a GPU."""


def _file_messages(name: str, copy: Path, record: ArtifactEntry | QueuedMedia) -> Iterator[Message | None]:
    try:
        for number, part in enumerate(files.parts_of(copy, _CHUNK_BYTES)):
            yield FileChunk(name, part, is_first=number == 0)
    finally:
        files.delete(copy)
    if isinstance(record, ArtifactEntry):
        yield SentFile(record)
        return
    entries = record.read()
    while entries is None:
        yield None
        entries = record.read()
    yield SentFile(entries[0])
