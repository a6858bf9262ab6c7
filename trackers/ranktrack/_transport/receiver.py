"""Rank 0's end of the transport. `wire.py` describes the protocol."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from ranktrack._model.messages import Finished, Request, encode
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import drain, wait_until
from ranktrack._transport import obituaries, wire
from ranktrack._transport.cards import Cards
from ranktrack._transport.store import Store, StoreLoop, StoreSource, set_large

MAX_WAITING_BYTES = 64 << 20
"""This bounds the batches that the coordinator has not taken, and again those that are still arriving.

Frames that there is no room for stay in their slots. One batch may always arrive, however large.
"""
_SLOTS_PER_CALL = 128
"""Slots are fetched in groups, since one reply of many megabytes costs three times the CPU in page faults."""

Batch = tuple[int, bytes]
"""A batch is a rank and its encoded messages."""


class Receiver:
    """Fetches and acknowledges every rank's frames, and publishes the coordinator's requests.

    After `start`, the transport's thread calls `exchange` once a tick. The coordinator's thread calls `take`,
    `flush_for` and `close`, reads the attributes, and appends to the list of `requests` that it passed in.
    """

    _loop: StoreLoop
    _wake_coordinator: Callable[[], None]

    def __init__(self, world_size: int, node: str, requests: Sequence[Request]) -> None:
        self.world_size = world_size
        self.present: set[int] = set()
        """These ranks have joined, and have not said goodbye."""
        self.delay = 0.0
        """The longest that a frame of the last fetch had waited in its rank's outbox, in seconds."""
        self.cards = Cards(0)
        self._node = node
        self._attempt = secrets.randbits(62)
        self._unsealer: wire.Unsealer | None = None
        self._is_announced = False

        # Rank 0 sends no frames, so the key for the causes of dead ranks takes the place of its slot.
        self._slots = [obituaries.key(), *map(wire.slot_key, range(1, world_size))]
        self._serials = [0] * world_size  # Each rank's last accepted frame has this serial number.
        self._dead: set[int] = set()
        self._arriving: dict[int, bytearray] = {}  # These ranks' batches still lack frames.
        self._arriving_bytes = 0
        self._has_backlog = False  # A large frame in the last fetch suggests that more is waiting.
        self._batches: deque[Batch] = deque()
        # Each of the two threads writes only one of these sums, so they need no lock.
        self._fetched_bytes = 0
        self._taken_bytes = 0

        self._requests = requests
        self._requests_published = 0
        self._boards: list[bytes] = []
        self._posted_at = 0.0

        self._started_at = time.monotonic()
        self._flush_until = 0.0
        self._closed_at: float | None = None
        self._has_stopped_fetching = False

    @property
    def has_batches(self) -> bool:
        return bool(self._batches)

    @property
    def is_up(self) -> bool:
        """Whether batches may still arrive."""
        return self._loop.is_running

    @property
    def is_healthy(self) -> bool:
        """Whether the store answers, so that a rank's silence is its own."""
        return self._loop.is_healthy

    @property
    def has_ended(self) -> bool:
        """Whether the store may go: all ranks have said goodbye, or have had the time to."""
        if self._closed_at is not None and time.monotonic() - self._closed_at > timeouts.STORE_GOODBYES:
            return True
        return not self.is_up

    def start(self, loop: StoreLoop, source: StoreSource, wake_coordinator: Callable[[], None]) -> None:
        """Has the loop's thread visit the store from now on, and wake the coordinator for new batches."""
        self._loop = loop
        self._wake_coordinator = wake_coordinator
        loop.run(source, self._tick)

    def take(self) -> list[Batch]:
        """Takes out the batches that have arrived. Each rank's are in the order in which it sent them."""
        batches = drain(self._batches)
        self._taken_bytes += sum(len(batch) for _, batch in batches)
        return batches

    def flush_for(self, seconds: float) -> None:
        """Visits the store now, and often during the next `seconds`, since somebody waits for answers."""
        self._flush_until = time.monotonic() + seconds
        self._loop.wake()

    def close(self) -> None:
        """Stops acknowledging frames. When it returns, `take` gives all that was acknowledged."""
        self._closed_at = time.monotonic()
        self._loop.wake()
        wait_until(lambda: self._has_stopped_fetching or not self.is_up, timeouts.STORE_LAST_FETCH)

    def exchange(self, store: Store, *, is_closed: bool = False, may_have_lost_writes: bool = False) -> None:
        """Visits the store once: fetches the frames, publishes new requests, and posts the boards.

        A broken connection may cut it short at any call, and it is then safe to repeat.
        """
        self.cards.post(store)
        # A second try of `init_process_group` opens an empty store.
        if may_have_lost_writes and not store.check([wire.public_key_key(self._attempt)]):
            self._is_announced = False
        if not self._is_announced:
            self._announce(store)
        self._fetch_frames(store, is_closed)
        if not is_closed:
            for rank, batch in self.cards.batches(store, self.world_size, self._is_heard):
                self._add_batch(rank, batch)
        self._publish_requests(store)
        self._post_boards(store, is_closed, may_have_lost_writes)

    def _tick(self, store: Store) -> float | None:
        """Makes one visit. Returns the seconds until the next one, or None after the goodbyes."""
        now = time.monotonic()
        is_closed = self._closed_at is not None
        self._has_stopped_fetching = is_closed
        self.exchange(store, is_closed=is_closed, may_have_lost_writes=self._loop.breaks > 0)
        if self.has_batches:
            self._wake_coordinator()
        if is_closed and (self.has_ended or not self.present):
            return None

        tick = wire.tick(self.world_size)
        lacks_ranks = len(self.present) < self.world_size - 1
        is_joining = lacks_ranks and now - self._started_at < timeouts.STORE_JOINING
        if is_joining or is_closed or self._has_backlog or now < self._flush_until:
            return wire.flush_tick(tick)
        return tick

    def _is_heard(self, rank: int) -> bool:
        return bool(self._serials[rank]) or rank in self._dead

    def _announce(self, store: Store) -> None:
        """Prepares the store, before the first board invites the ranks to write."""
        store.multi_set(
            self._slots[1:], [b""] * (self.world_size - 1)
        )  # An earlier attempt may have left frames.
        store.compare_set(self._slots[0], "", b"")  # A rank may have died already.
        self._requests_published = 0
        self._boards = []
        self._unsealer = self._unsealer or wire.Unsealer()
        store.set(wire.public_key_key(self._attempt), self._unsealer.public_key)
        wire.claim_node(store, self._attempt, self._node, 0)
        self._is_announced = True

    def _fetch_frames(self, store: Store, is_closed: bool) -> None:
        has_backlog = False
        longest_delay = 0.0
        serials = self._serials
        half_full = wire.frame_bytes(self.world_size) // 2
        obituary = b""
        for start in range(0, self.world_size, _SLOTS_PER_CALL):
            frames = store.multi_get(self._slots[start : start + _SLOTS_PER_CALL])
            for rank, frame in enumerate(frames, start):
                if rank == 0:
                    obituary = frame
                elif frame == wire.GOODBYE:
                    self.present.discard(rank)
                elif frame and not is_closed:
                    serial, bytes_left, delay = wire.FRAME.unpack_from(frame)
                    # A rank's first serial number is random. After that, only the next one is new.
                    is_next = serial == serials[rank] + 1 or not serials[rank]
                    if is_next and self._accept(rank, frame[wire.FRAME.size :], bytes_left):
                        serials[rank] = serial
                        self.present.add(rank)
                        has_backlog |= len(frame) > half_full
                    if is_next and delay > longest_delay:
                        longest_delay = delay
        self._has_backlog = has_backlog
        self.delay = longest_delay
        if obituary and not is_closed:
            store.set(self._slots[0], b"")
            self._accept_obituary(msgspec.msgpack.decode(obituary, type=obituaries.Obituary))

    def _accept_obituary(self, obituary: obituaries.Obituary) -> None:
        """Ends a dead rank as if it had sent the cause itself, unless that is an earlier attempt's."""
        rank = obituary.rank
        if rank < self.world_size and obituary.cause.time > self.cards.process_began:
            join = [] if self._serials[rank] else [msgspec.Raw(obituary.join)]
            self._add_batch(rank, encode([*join, obituary.cause, Finished()]))
            self._dead.add(rank)
            self.present.discard(rank)

    def _accept(self, rank: int, part: bytes, bytes_left: int) -> bool:
        """Adds a frame's part to its rank's batch. Returns False if there is no room for it yet."""
        if self._fetched_bytes - self._taken_bytes >= MAX_WAITING_BYTES:
            return False
        if bytes_left and rank not in self._arriving:
            if self._arriving_bytes >= MAX_WAITING_BYTES:
                return False
            self._arriving[rank] = bytearray()
            self._arriving_bytes += len(part) + bytes_left

        batch = part
        if rank in self._arriving:
            self._arriving[rank] += part
            if bytes_left:
                return True
            batch = bytes(self._arriving.pop(rank))
            self._arriving_bytes -= len(batch)
        assert self._unsealer
        batch = self._unsealer.unseal(batch)
        if batch:
            self._add_batch(rank, batch)
        return True

    def _add_batch(self, rank: int, batch: bytes) -> None:
        self._fetched_bytes += len(batch)
        self._batches.append((rank, batch))

    def _publish_requests(self, store: Store) -> None:
        for number in range(self._requests_published + 1, len(self._requests) + 1):
            key = wire.request_key(self._attempt, number)
            set_large(store, key, encode(self._requests[number - 1]))
            store.check([key])  # A `set` is not answered, so only a further call shows that it has arrived.
            self._requests_published = number

    def _post_boards(self, store: Store, is_closed: bool, may_have_lost_writes: bool) -> None:
        """Writes the boards if they have changed or may have been lost. A file store grows by each write."""
        head = wire.BOARD.pack(*wire.Board(self._attempt, self._requests_published, is_closed))
        serials = np.array(self._serials, "<i8")
        first_ranks = range(0, self.world_size, wire.RANKS_PER_BOARD)
        boards = [head + serials[rank : rank + wire.RANKS_PER_BOARD].tobytes() for rank in first_ranks]
        is_due = may_have_lost_writes and time.monotonic() - self._posted_at > timeouts.STORE_RESEND
        if boards != self._boards or is_due:
            store.multi_set([wire.board_key(rank) for rank in first_ranks], boards)
            self._boards = boards
            self._posted_at = time.monotonic()
