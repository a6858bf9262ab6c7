"""The coordinator's end of the connections: batches of messages come in, and requests go out.

Rank 0's own worker is in this process, so its batches are taken straight from its outbox, and it reads the
list of requests directly. The other ranks reach both through the store, by way of a `Receiver`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ranktrack._capture.hardware import node_name
from ranktrack._model.evidence import EvidenceRequest
from ranktrack._model.messages import Request
from ranktrack._runtime import timeouts
from ranktrack._transport import wire
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.receiver import Receiver
from ranktrack._transport.store import StoreLoop, StoreSource

_OWN_BATCH_BYTES = 1 << 20
"""The most that one tick takes from rank 0's outbox, so that the other ranks never wait long for theirs."""


class Mailbox:
    """Owns the requests, the receiver of the other ranks' batches, and the warnings for the run's log.

    The worker's thread calls `connect` and sets `world_size` and `is_flushing`. Any thread may append to
    `warnings`. The rest is for the coordinator's thread.
    """

    def __init__(self, outbox: Outbox, world_size: int | None, wake_worker: Callable[[], None]) -> None:
        self.world_size = world_size
        """It is None for as long as the process does not know it."""
        self.requests: list[Request] = []
        """All requests so far. A request's number is its index plus 1."""
        self.warnings: deque[str] = deque()
        self.is_flushing = False
        """Whether rank 0 waits for all that is in its outbox to be on disk."""
        self.other_ranks: Receiver | None = None
        """It is None until there is a store, and so always for a single process."""
        self._outbox = outbox
        self._wake_worker = wake_worker

    @property
    def has_own_batch(self) -> bool:
        return self._outbox.taken < self._outbox.end

    @property
    def has_batches(self) -> bool:
        if self.other_ranks and self.other_ranks.has_batches:
            return True
        return self.has_own_batch

    @property
    def delay(self) -> float:
        """The longest time for which one of the latest batches had waited on its rank."""
        if self.other_ranks:
            return max(self._outbox.delay, self.other_ranks.delay)
        return self._outbox.delay

    @property
    def store_tick(self) -> float:
        """How often the ranks visit the store. The interval grows with their number."""
        return wire.tick(self.world_size or 1)

    def connect(
        self, loop: StoreLoop, source: StoreSource, size: int, on_batch: Callable[[], None]
    ) -> Receiver:
        """Starts to receive from the other ranks. The transport's thread calls `on_batch` when it has one."""
        receiver = Receiver(size, node_name(), self.requests)
        receiver.start(loop, source, on_batch)
        self.other_ranks = receiver
        return receiver

    def take_batches(self) -> list[tuple[int, bytes]]:
        """Returns the batches that have arrived, each with its rank."""
        own = self._outbox.take(_OWN_BATCH_BYTES)
        batches = [(0, own)] if own else []
        if self.other_ranks:
            batches += self.other_ranks.take()
        return batches

    def confirm_own_batches(self) -> None:
        """Tells rank 0 that what was taken from its outbox is on disk, which is what its `flush` awaits."""
        self._outbox.confirm()
        if self._outbox.confirmed >= self._outbox.end:
            self.is_flushing = False

    def send(self, request: Request) -> None:
        """Sends a request to all ranks. One for evidence is not urgent, and waits for the usual tick."""
        self.requests.append(request)
        self._wake_worker()
        if self.other_ranks and not isinstance(request, EvidenceRequest):
            self.other_ranks.flush_for(timeouts.COORDINATOR_POLL)
