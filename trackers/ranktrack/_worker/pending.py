"""Messages that are made off the training thread, once a GPU has given their values."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ranktrack._model.messages import Message
from ranktrack._runtime.threads import wait_until
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport.outbox import Outbox

Later = Callable[[], Sequence[Message] | None]
"""Gives None until the messages can be made. The worker's thread calls it, so it makes no CUDA call."""

BUDGET = 0.05
"""Seconds for each of the queues in a turn, so that the worker soon gets back to metrics and pulses."""
LAST_BUDGET = 0.5


class Slice(NamedTuple):
    """Some of the rows of one call."""

    make: Later
    key: str
    rows: int


class File(NamedTuple):
    """A file that waits on this rank's disk to be sent to rank 0."""

    messages: Iterator[Message | None]
    """It gives None while it waits for a GPU, as for a caption."""
    name: str


class LaterMessages:
    """Owns three queues, each in order, so that nothing else waits behind rows or files.

    Any thread may add, and the worker's sends.
    """

    def __init__(self, put: Callable[[Message], None], warn: Warnings) -> None:
        self.is_behind = False
        """Whether the last `send` left anything for lack of time or room, rather than for a GPU."""
        self._waiting: deque[Later] = deque()
        self._slices: deque[Slice] = deque()
        self._files: deque[File] = deque()
        self.sent_bulk = 0
        """How many slices of rows and chunks of files have been sent."""
        self._put = put
        self._warn = warn

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    @property
    def is_owed(self) -> bool:
        """Whether a GPU holds anything up."""
        return bool(self._waiting or self._slices) and not self.is_behind

    def add(self, later: Later) -> None:
        self._waiting.append(later)

    def add_rows(self, slices: Sequence[Slice]) -> None:
        """In one step, so that no other call's rows come between them."""
        self._slices.extend(slices)

    def add_file(self, file: File) -> None:
        self._files.append(file)

    def send(self, has_room: Callable[[], bool], *, may_send_files: bool) -> None:
        """Rows and files are sent only while the outbox `has_room`."""
        is_behind = False
        end = time.monotonic() + BUDGET
        while self._waiting and self._send(self._waiting[0]):
            self._waiting.popleft()
            is_behind = bool(self._waiting) and time.monotonic() >= end
            if is_behind:
                break
        end = time.monotonic() + BUDGET
        while self._slices:
            if time.monotonic() >= end or not has_room():
                is_behind = True
                break
            if not self._send(self._slices[0].make):
                break
            self._slices.popleft()
            self.sent_bulk += 1
        end = time.monotonic() + BUDGET
        while self._files and may_send_files:
            if time.monotonic() >= end or not has_room():
                is_behind = True
                break
            if not self._send_chunk():
                break
        self.is_behind = is_behind

    def send_last(self) -> None:
        """What cannot be sent now is given up, with a warning."""
        while self._waiting:
            if not self._send(self._waiting.popleft()):
                self._warn_of_gpu()
        lost = Counter[str]()
        end = time.monotonic() + LAST_BUDGET
        while self._slices:
            make, key, rows = self._slices.popleft()
            if time.monotonic() >= end:
                lost[key] += rows
            elif not self._send(make):
                self._warn_of_gpu()
        self.is_behind = False
        while self._files:
            self._warn(
                f"the run ended before this rank could send {self._files.popleft().name!r}: it is lost"
            )
        for key, rows in lost.items():
            self._warn(
                f"the run ended before this rank could store {rows:,} rows of {key!r}, and they are lost: "
                "log fewer or smaller ones, or less often"
            )

    def _send(self, later: Later) -> bool:
        """Returns False if it must be asked again."""
        messages: Sequence[Message] | None = ()
        with self._warn.on_error("passing on what was logged"):
            messages = later()
            for message in messages or ():
                self._put(message)
        return messages is not None

    def _send_chunk(self) -> bool:
        """Returns False if the file must be asked again."""
        file = self._files[0]
        try:
            message = next(file.messages)
        except StopIteration:
            self._files.popleft()
            return True
        except OSError as error:
            self._warn(f"could not keep {file.name!r}: {error}. Training goes on")
            return True
        if message is not None:
            self._put(message)
            self.sent_bulk += 1
        return message is not None

    def _warn_of_gpu(self) -> None:
        self._warn("the GPU never gave some values that were logged, and they are lost", "stuck")


# MERGED from backlog: Bounds the rows, histograms and media that wait on a rank, so that they never crowd
# out its metrics.


MAX_BYTES = 100 << 20
"""Below the 128 MiB at which an outbox drops metrics."""
MAX_HISTOGRAM_BYTES = 1 << 30
"""For the histograms that wait for the worker or a GPU. They shrink a hundredfold before they travel."""


_STUCK_AFTER = 5.0
_QUIET_WAIT = 1.0
"""Seconds that callers may wait in all before they are told."""


class Backlog:
    """Owns the sizes of what waits for the worker, and counts what is dropped. Any thread may call it.

    While it is full, whoever logs more waits for it to shrink. Only if it is stuck is anything dropped.
    """

    def __init__(self, outbox: Callable[[], Outbox], warn: Warnings) -> None:
        self.records = Waiting()
        self.histograms = Waiting()
        self._outbox = outbox
        self._warn = warn
        self._dropped: Counter[str] = Counter()
        self._waited = 0.0
        self._stuck_at: tuple[int, ...] | None = None

    def wait_for_room(self) -> bool:
        """Returns whether there is any. One call of any size fits then."""
        return self._wait_until(lambda: self.records.size + self._unsent_bytes < MAX_BYTES)

    def wait_for_room_for_histogram(self) -> bool:
        return self._wait_until(
            lambda: self.histograms.size < MAX_HISTOGRAM_BYTES and self._unsent_bytes < MAX_BYTES
        )

    def drop(self, count: int, what: str) -> None:
        """`what` is as in "rows of 'samples'"."""
        self._dropped[what] += count
        self._warn(f"too much waits for rank 0, which takes none of it, so {what} are dropped")

    def report(self) -> None:
        dropped = self._dropped
        self._dropped = Counter()
        if dropped:
            counts = [f"{count:,} {what}" for what, count in dropped.most_common(10)]
            rest = dropped.total() - sum(count for _, count in dropped.most_common(10))
            self._warn(f"this rank dropped {', '.join(counts + [f'{rest:,} others'] * bool(rest))} in all")

    @property
    def _unsent_bytes(self) -> int:
        return self._outbox().end - self._outbox().taken

    def _progress(self) -> tuple[int, ...]:
        return self.records.removed, self.histograms.removed, self._outbox().taken

    def _wait_until(self, has_room: Callable[[], bool]) -> bool:
        if has_room():
            return True
        began = time.monotonic()
        while not has_room() and self._progress() != self._stuck_at:
            before = self._progress()
            if not wait_until(lambda: has_room() or self._progress() != before, _STUCK_AFTER):  # noqa: B023
                self._stuck_at = before
        self._waited += time.monotonic() - began
        if self._waited > _QUIET_WAIT and self._stuck_at is None:
            self._warn(
                "rows or media are logged faster than rank 0 can take them, so the calls wait at times"
            )
        return has_room()


class Waiting:
    """The bytes of what waits. It takes no lock, since a signal handler may log too.

    Each sum has one writer. Should two of the user's threads add at the very same moment, one size is
    missed, which `remove` makes up for.
    """

    def __init__(self) -> None:
        self._added = self.removed = 0

    @property
    def size(self) -> int:
        return self._added - self.removed

    def add(self, size: int) -> None:
        self._added += size

    def remove(self, size: int) -> None:
        """For the worker's thread."""
        self.removed = min(self.removed + size, self._added)
