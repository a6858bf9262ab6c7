"""The messages of one rank that rank 0 does not have yet."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

import msgspec

from ranktrack._model import messages
from ranktrack._model.entries import CauseEntry, ConsoleEntry
from ranktrack._model.evidence import Heartbeat

MAX_BYTES = 128 << 20
"""Past this many unsent bytes, console text and values are dropped. Past twice this, other records are too.

It holds a million steps of ten keys.
"""
_MESSAGE_OVERHEAD = 100
"""A queued message takes about this many bytes of memory beside its encoding."""

# These are dropped first, since a later one makes up for them, or since they can come in floods.
_EXPENDABLE = (ConsoleEntry, messages.SystemSample, messages.WriteNow, messages.NewRound, Heartbeat)
# These are never dropped here. The channel bounds those of metrics, and a rank sends only a few others.
_ESSENTIAL = (
    messages.NewKeys,
    messages.Values,
    messages.Moves,
    messages.Dropped,
    messages.Join,
    messages.PollAnswer,
    messages.NewRun,
    messages.Follow,
    messages.Finished,
    messages.Secrets,
    messages.LookUp,
    CauseEntry,
)


class Outbox:
    """A queue of encoded messages, bounded in bytes.

    The worker's thread puts. One other thread takes and confirms: the sender's or, on rank 0, the
    coordinator's. Each counter has only one writer, so there is no lock, and any thread may read them.
    """

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.end = 0
        """This many bytes have been put so far."""
        self.taken = 0
        """This many of them have been taken."""
        self.confirmed = 0
        """This many of them are known to have reached rank 0."""
        self.delay = 0.0
        """The oldest message of the last batch had waited for this many seconds."""
        self._encoded: deque[bytes] = deque()
        self._times: deque[float] = deque()
        self._unconfirmed_batch: bytes | None = None
        self._warn = warn

    @property
    def unsent_bytes(self) -> int:
        return self.end - self.taken

    @property
    def fullness(self) -> float:
        """The unsent bytes as a share of `MAX_BYTES`."""
        return self.unsent_bytes / MAX_BYTES

    def put(self, message: messages.Message) -> None:
        """Appends a message, or drops it with a warning if there is no room for its kind."""
        room = MAX_BYTES if isinstance(message, _EXPENDABLE) else 2 * MAX_BYTES
        if self.end - self.taken >= room and not isinstance(message, _ESSENTIAL):
            self._warn(f"over {room >> 20} MiB wait for rank 0; newer records are dropped", f"outbox {room}")
            return
        encoded = messages.encode(message)
        self._times.append(time.monotonic())
        self._encoded.append(encoded)
        self.end += len(encoded) + _MESSAGE_OVERHEAD

    def take(self, limit: int) -> bytes | None:
        """Takes the oldest message, and those after it that fit in `limit` bytes.

        Returns them as one batch for `decode_messages`, or None if the outbox is empty.
        """
        batch: list[msgspec.Raw] = []
        size = 0
        self.delay = time.monotonic() - self._times[0] if self._encoded else 0
        while self._encoded:
            next_size = len(self._encoded[0]) + _MESSAGE_OVERHEAD
            if batch and size + next_size > limit:
                break
            batch.append(msgspec.Raw(self._encoded.popleft()))
            self._times.popleft()
            size += next_size
        self.taken += size
        self._unconfirmed_batch = messages.encode(batch) if batch else None
        return self._unconfirmed_batch

    def confirm(self) -> None:
        """Notes that rank 0 has all that was taken."""
        self.confirmed = self.taken
        self._unconfirmed_batch = None

    def unconfirmed(self) -> list[messages.Message]:
        """Returns the messages that a sender has left at its end: its last batch, and all after that."""
        last_batch = self._unconfirmed_batch
        unsent = messages.encode([msgspec.Raw(encoded) for encoded in list(self._encoded)])
        under_way = messages.decode_messages(last_batch) if last_batch else []
        return under_way + messages.decode_messages(unsent)
