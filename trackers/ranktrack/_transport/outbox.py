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
"""Past this, console text and values are dropped. Past twice this, other records are too."""
_OVERHEAD = 100  # what a message costs in memory beside its bytes

_EXPENDABLE = ConsoleEntry, messages.SystemSample, messages.WriteNow, messages.NewRound, Heartbeat
# The encoder bounds its own messages, and a rank sends only a few of the others.
_ESSENTIAL = (
    *(messages.NewKeys, messages.Values, messages.Moves, messages.Dropped),
    *(messages.Join, messages.PollAnswer, messages.NewRun, messages.Follow, messages.Finished, CauseEntry),
    messages.Secrets,
    messages.LookUp,
)


class Outbox:
    """A queue, bounded in bytes. The worker puts, and one other thread takes and confirms, without a lock.

    `end`, `taken` and `confirmed` count the bytes so far that were put, were taken, and reached rank 0.
    """

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.end = self.taken = self.confirmed = 0
        self.delay = 0.0
        """How long the oldest message of the last batch had waited."""
        self._encoded: deque[bytes] = deque()
        self._times: deque[float] = deque()
        self._last_batch: bytes | None = None  # until it is confirmed
        self._warn = warn

    @property
    def fullness(self) -> float:
        """1 at `MAX_BYTES`."""
        return (self.end - self.taken) / MAX_BYTES

    def put(self, message: messages.Message) -> None:
        room = MAX_BYTES if isinstance(message, _EXPENDABLE) else 2 * MAX_BYTES
        if self.end - self.taken >= room and not isinstance(message, _ESSENTIAL):
            self._warn(f"over {room >> 20} MiB wait for rank 0; newer records are dropped", f"outbox {room}")
            return
        encoded = messages.encode(message)
        self._times.append(time.monotonic())
        self._encoded.append(encoded)
        self.end += len(encoded) + _OVERHEAD

    def take(self, limit: int) -> bytes | None:
        """A batch for `decode_messages`: the oldest message, and those after it that fit in `limit` bytes."""
        batch = list[msgspec.Raw]()
        size = 0
        self.delay = time.monotonic() - self._times[0] if self._encoded else 0
        while self._encoded and (not batch or size + len(self._encoded[0]) + _OVERHEAD <= limit):
            batch.append(msgspec.Raw(self._encoded.popleft()))
            self._times.popleft()
            size += len(batch[-1]) + _OVERHEAD
        self.taken += size
        self._last_batch = messages.encode(batch) if batch else None
        return self._last_batch

    def confirm(self) -> None:
        """Rank 0 has all that was taken."""
        self.confirmed = self.taken
        self._last_batch = None

    def unconfirmed(self) -> list[messages.Message]:
        """What a sender, which has one batch under way at a time, has left when it ends."""
        batches = self._last_batch, messages.encode(list(map(msgspec.Raw, list(self._encoded))))
        return [message for batch in batches if batch for message in messages.decode_messages(batch)]
