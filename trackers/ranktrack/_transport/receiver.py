"""Rank 0's end of the transport."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ranktrack._model.messages import Request, encode
from ranktrack._runtime.threads import drain, wait_until
from ranktrack._transport import wire
from ranktrack._transport import wire as sealing
from ranktrack._transport.store import Store, StoreLoop, StoreSource, set_large

MAX_WAITING_BYTES = 64 << 20
"""For batches that the coordinator has not taken, and again for those that are still arriving.

Frames that there is no room for stay in their slots. One batch may always arrive, however large.
"""
_SLOTS_PER_CALL = 128  # one reply of many megabytes costs three times the CPU, in page faults

Batch = tuple[int, bytes]
"""A rank, and its encoded messages."""


class Receiver:
    """Fetches every rank's frames and publishes `requests`, a list that the coordinator appends to.

    The transport's thread calls `exchange`, and the coordinator `take`.
    """

    def __init__(self, world_size: int, node: str, requests: Sequence[Request]) -> None:
        self.world_size = world_size
        self.present: set[int] = set()
        """The ranks that have joined and not said goodbye."""
        self.has_backlog = False
        self.delay = 0.0
        """Of the last fetch: whether a frame was large, and the longest that one had waited on its rank."""
        self._node = node
        self._requests = requests
        self._slots = [wire.slot_key(rank) for rank in range(world_size)]
        self._serials = [0] * world_size
        self._arriving: dict[int, bytearray] = {}
        self._arriving_bytes = 0
        self._batches: deque[Batch] = deque()
        self._fetched_bytes = self._taken_bytes = 0
        self._attempt = secrets.randbits(62)
        self._opener: sealing.Unsealer | None = None
        self._is_announced = False
        self._requests_published = 0
        self._boards: list[bytes] = []
        self._posted_at = 0.0

    @property
    def has_batches(self) -> bool:
        return bool(self._batches)

    def take(self) -> list[Batch]:
        batches = drain(self._batches)
        self._taken_bytes += sum(len(batch) for _, batch in batches)
        return batches

    def exchange(self, store: Store, *, is_closed: bool = False, may_have_lost_writes: bool = False) -> None:
        if not self._is_announced:
            store.multi_set(self._slots, [b""] * len(self._slots))  # an earlier attempt may have left frames
            self._opener = self._opener or sealing.Unsealer()
            store.set(wire.public_key_key(self._attempt), self._opener.public_key)
            wire.claim_node(store, self._attempt, self._node, 0)
            self._is_announced = True
        self._fetch(store, is_closed)
        for number in range(self._requests_published + 1, len(self._requests) + 1):
            key = wire.request_key(self._attempt, number)
            set_large(store, key, encode(self._requests[number - 1]))
            store.check([key])  # a `set` is not answered, so only this shows that it has arrived
            self._requests_published = number
        self._post(store, is_closed, may_have_lost_writes)

    def _fetch(self, store: Store, is_closed: bool) -> None:
        has_backlog = False
        longest = 0.0
        serials = self._serials
        half_full = wire.frame_bytes(self.world_size) // 2
        for start in range(1, self.world_size, _SLOTS_PER_CALL):
            frames = store.multi_get(self._slots[start : start + _SLOTS_PER_CALL])
            for rank, frame in enumerate(frames, start):
                if frame == wire.GOODBYE:
                    self.present.discard(rank)
                elif frame and not is_closed:
                    serial, left, delay = wire.FRAME.unpack_from(frame)
                    is_next = serial == serials[rank] + 1 or not serials[rank]
                    if is_next and self._accept(rank, frame[wire.FRAME.size :], left):
                        serials[rank] = serial
                        self.present.add(rank)
                        has_backlog |= len(frame) > half_full
                    if is_next and delay > longest:
                        longest = delay
        self.has_backlog = has_backlog
        self.delay = longest

    def _accept(self, rank: int, part: bytes, left: int) -> bool:
        """Returns whether there was room."""
        if self._fetched_bytes - self._taken_bytes >= MAX_WAITING_BYTES:
            return False
        if left and rank not in self._arriving:
            if self._arriving_bytes >= MAX_WAITING_BYTES:
                return False
            self._arriving[rank] = bytearray()
            self._arriving_bytes += len(part) + left
        if rank in self._arriving:
            self._arriving[rank] += part
            if left:
                return True
            part = bytes(self._arriving.pop(rank))
            self._arriving_bytes -= len(part)
        assert self._opener
        part = self._opener.open(part)
        if part:
            self._fetched_bytes += len(part)
            self._batches.append((rank, part))
        return True

    def _post(self, store: Store, is_closed: bool, may_have_lost_writes: bool) -> None:
        """Only news is written, since a file store never shrinks."""
        head = wire.BOARD.pack(*wire.Board(self._attempt, self._requests_published, is_closed))
        serials = np.array(self._serials, "<i8")
        ranks = range(0, self.world_size, wire.RANKS_PER_BOARD)
        boards = [head + serials[rank : rank + wire.RANKS_PER_BOARD].tobytes() for rank in ranks]
        is_due = may_have_lost_writes and time.monotonic() - self._posted_at > wire.RESEND_AFTER
        if boards != self._boards or is_due:
            store.multi_set(list(map(wire.board_key, ranks)), boards)
            self._boards, self._posted_at = boards, time.monotonic()


# MERGED from receiver_loop: Decides when rank 0 visits the store, and lets the other ranks go at the end.


_GOODBYE_TIME = 1.5


class ReceiverLoop:
    """Drives a `Receiver` on the transport's thread. The coordinator calls the public methods."""

    def __init__(
        self, loop: StoreLoop, source: StoreSource, receiver: Receiver, on_batch: Callable[[], None]
    ) -> None:
        self.receiver = receiver
        self._loop = loop
        self._on_batch = on_batch
        self._started = time.monotonic()
        self._hurry_until = 0.0
        self._closed_at: float | None = None
        self._has_stopped_fetching = False
        loop.run(source, self._turn)

    @property
    def is_up(self) -> bool:
        """Whether batches may still arrive."""
        return self._loop.is_running

    @property
    def is_healthy(self) -> bool:
        return self._loop.is_healthy

    @property
    def has_ended(self) -> bool:
        is_overdue = self._closed_at is not None and time.monotonic() - self._closed_at > _GOODBYE_TIME
        return is_overdue or not self.is_up

    def hurry(self, seconds: float) -> None:
        self._hurry_until = time.monotonic() + seconds
        self._loop.wake()

    def close(self) -> None:
        """Acknowledge nothing more. Returns once the receiver has all that was acknowledged."""
        self._closed_at = time.monotonic()
        self._loop.wake()
        wait_until(lambda: self._has_stopped_fetching or not self.is_up, 1)

    def _turn(self, store: Store) -> float | None:
        receiver = self.receiver
        now = time.monotonic()
        is_closed = self._has_stopped_fetching = self._closed_at is not None
        receiver.exchange(store, is_closed=is_closed, may_have_lost_writes=self._loop.breaks > 0)
        if receiver.has_batches:
            self._on_batch()
        if is_closed and (self.has_ended or not receiver.present):
            return None
        tick = wire.tick(receiver.world_size)
        is_joining = (
            len(receiver.present) < receiver.world_size - 1 and now - self._started < wire.JOINING_TIME
        )
        is_hurried = is_joining or is_closed or receiver.has_backlog or now < self._hurry_until
        return wire.flush_tick(tick) if is_hurried else tick
