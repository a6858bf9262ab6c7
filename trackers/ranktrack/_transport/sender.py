"""The end of the transport on every rank but 0. `wire.py` describes the protocol."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Callable

from ranktrack._model.evidence import WatchdogRequest
from ranktrack._model.messages import Request, decode_request
from ranktrack._model.secrets import process_masker
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import drain, wait_until
from ranktrack._transport import wire
from ranktrack._transport.cards import Cards
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.store import Store, StoreLoop, StoreSource, get_large, server_address

_LEEWAY = 0.05
"""The sender sleeps this many seconds longer than a tick, and news may wake it this much earlier. So a visit
to the store follows the worker's tick, instead of just missing it."""


class Sender:
    """Sends an outbox to rank 0 frame by frame, and fetches rank 0's requests.

    After `start`, the transport's thread calls `exchange` once a tick. The worker's thread calls `notify`,
    `take_requests` and `close`, and reads the attributes.

    The store may still hold the board of an earlier attempt. So the sender's first frame is empty and has a
    random serial number, and it believes nothing on the board until that frame is acknowledged.
    """

    _loop: StoreLoop
    _wake_worker: Callable[[], None]

    def __init__(self, rank: int, world_size: int, node: str, outbox: Outbox) -> None:
        self.requests: deque[tuple[int, Request]] = deque()
        """These requests, each with its number, have been fetched and wait for the worker."""
        self.has_joined = False
        """Whether rank 0 has acknowledged the first frame."""
        self.leads_node = False
        self.cards = Cards(rank)
        self.board_is_closed = False
        """Whether rank 0 takes no more frames. Before `has_joined`, that may be an earlier attempt's."""
        self._rank = rank
        self._world_size = world_size
        self._node = node
        self._outbox = outbox

        self._attempt: int | None = None
        self._requests_fetched = 0
        self._has_watchdog_request = False
        self._public_key = b""
        self._seals_all = False  # Otherwise, only the batches that hold a secret are sealed.

        self._frame_bytes = wire.frame_bytes(world_size)
        self._serial = secrets.randbits(62) + 1
        self._frame = wire.FRAME.pack(self._serial, 0, 0)
        self._written_at: float | None = None  # It is None while `_frame` has yet to be written.
        self._rest_of_batch = memoryview(b"")

        self._started_at = time.monotonic()
        self._next_tick_at = self._started_at
        self._flush_up_to = 0  # Somebody waits until the outbox is confirmed up to this offset.
        self._woken_for = 0  # The outbox ended at this offset when the thread was last woken.
        self._is_leaving = False

    @property
    def has_seen_open_board(self) -> bool:
        return self._attempt is not None and not self.board_is_closed

    def start(self, loop: StoreLoop, source: StoreSource, wake_worker: Callable[[], None]) -> None:
        """Has the loop's thread visit the store from now on, and wake the worker for each request."""
        self._loop = loop
        self._wake_worker = wake_worker
        # A file keeps all that was ever in it, and any text may later turn out to hold a secret.
        self._seals_all = server_address(source) is None
        loop.run(source, self._tick)

    def notify(self, *, flush: bool) -> None:
        """Says that the outbox may have news. With `flush`, somebody waits for it to be confirmed."""
        end = self._outbox.end
        if flush:
            self._flush_up_to = end
        # Waking a thread costs more than a tick's values do, so routine news waits for the next tick.
        is_due = time.monotonic() > self._next_tick_at - _LEEWAY or self._has_backlog
        if flush or (is_due and end != self._woken_for):
            self._woken_for = end
            self._loop.wake()

    def take_requests(self) -> list[tuple[int, Request]]:
        """Takes out the requests that have arrived, each with its number."""
        return drain(self.requests)

    def close(self, timeout: float) -> None:
        """Says goodbye to rank 0, and waits up to `timeout` seconds for that to reach the store."""
        self._is_leaving = True
        self._loop.wake()
        wait_until(lambda: not self._loop.is_running or self._loop.error, timeout)

    def exchange(self, store: Store, *, may_have_lost_writes: bool = False) -> None:
        """Visits the store once: reads the board, writes the next frame if it is due, and fetches requests.

        A broken connection may cut it short at any call, and it is then safe to repeat.
        """
        self._exchange_cards(store)
        posted = wire.peek(store, wire.board_key(self._rank))
        if posted is None:
            return
        board = wire.Board(*wire.BOARD.unpack_from(posted))
        if board.attempt != self._attempt:
            if self.has_joined:  # A later attempt's rank 0 has replaced ours.
                self.board_is_closed = True
                return
            self._attempt = board.attempt
            self._written_at = None
        self.board_is_closed = bool(board.is_closed)

        acknowledged = self._acknowledged_serial(posted)
        if acknowledged not in (0, self._serial) and not self.has_joined:
            return  # Another process has the slot, as when a second job has been given the same port.
        if acknowledged == self._serial:
            if not self.has_joined:
                self._join(store, board)
            if self._frame or self._outbox.taken < self._outbox.end:
                self._prepare_next_frame()
        if self._must_write(may_have_lost_writes):
            store.set(wire.slot_key(self._rank), self._frame)
            self._written_at = time.monotonic()
        if self.has_joined:
            self._fetch_requests(store, board)

    def say_goodbye(self, store: Store) -> None:
        """Tells rank 0 that this rank needs the store no more. Rank 0 may host it, and waits for this."""
        store.set(wire.slot_key(self._rank), wire.GOODBYE)
        # A `set` is not answered, so only a further call shows that it has arrived.
        store.check([wire.slot_key(self._rank)])

    @property
    def _has_backlog(self) -> bool:
        """Whether more waits than one frame holds."""
        waiting = len(self._rest_of_batch) + self._outbox.unsent_bytes
        return self.has_joined and waiting > self._frame_bytes

    def _tick(self, store: Store) -> float | None:
        """Makes one visit. Returns the seconds until the next one, or None after the goodbye."""
        now = time.monotonic()
        if self._is_leaving or (self.has_joined and self.board_is_closed):
            if self.has_joined:
                self.say_goodbye(store)
            else:
                self.cards.withdraw(store)
            return None
        self.exchange(store, may_have_lost_writes=self._loop.breaks > 0)
        if self.requests:
            self._wake_worker()

        tick = wire.tick(self._world_size)
        self._next_tick_at = now + tick
        if self.has_joined and self.board_is_closed:
            return 0
        is_joining = not self.has_joined and now - self._started_at < timeouts.STORE_JOINING
        is_flushing = self._outbox.confirmed < self._flush_up_to
        if is_joining or is_flushing or self._has_backlog:
            return wire.flush_tick(tick)
        return tick + _LEEWAY

    def _exchange_cards(self, store: Store) -> None:
        """Posts this rank's card. Rank 0's holds a request, unless a newer one has been fetched already."""
        self.cards.post(store)
        if self.cards.of_rank_zero and not self._has_watchdog_request:
            self._has_watchdog_request = True
            self.requests.append((0, decode_request(self.cards.of_rank_zero)))

    def _acknowledged_serial(self, posted: bytes) -> int:
        """Returns the serial number that the board has for this rank, which is 0 before the first frame."""
        offset = wire.BOARD.size + wire.SERIAL.size * (self._rank % wire.RANKS_PER_BOARD)
        serial: int = wire.SERIAL.unpack_from(posted, offset)[0] if offset < len(posted) else -1
        return serial

    def _join(self, store: Store, board: wire.Board) -> None:
        self._public_key = store.get(wire.public_key_key(board.attempt))
        self.leads_node = wire.claim_node(store, board.attempt, self._node, self._rank)
        self.has_joined = True

    def _must_write(self, may_have_lost_writes: bool) -> bool:
        """Returns whether the frame is new, or has gone unanswered for long enough to be written again."""
        if self._written_at is None:
            return True
        is_overdue = time.monotonic() - self._written_at > timeouts.STORE_RESEND
        return may_have_lost_writes and bool(self._frame) and is_overdue

    def _prepare_next_frame(self) -> None:
        """Cuts the next frame from the present batch, or from a new one if rank 0 has all of that."""
        if not self._rest_of_batch:
            self._outbox.confirm()
            self._rest_of_batch = memoryview(self._next_batch())
        part = self._rest_of_batch[: self._frame_bytes]
        self._rest_of_batch = self._rest_of_batch[self._frame_bytes :]
        if part:
            self._serial += 1
            self._frame = wire.FRAME.pack(self._serial, len(self._rest_of_batch), self._outbox.delay) + part
        else:  # The slot is emptied, or rank 0 would fetch the last frame for ever.
            self._frame = b""
        self._written_at = None

    def _next_batch(self) -> bytes:
        """Takes a batch from the outbox, and seals it if necessary."""
        if self._seals_all or process_masker.known.secrets:
            wire.sealer(self._public_key)  # If PyNaCl fails to load, it must do so before a batch is taken.
        batch = self._outbox.take(self._frame_bytes) or b""
        if batch and (self._seals_all or process_masker.known.occur_in(batch)):
            return wire.sealer(self._public_key)(batch)
        return batch

    def _fetch_requests(self, store: Store, board: wire.Board) -> None:
        for number in range(self._requests_fetched + 1, board.requests + 1):
            request = decode_request(get_large(store, wire.request_key(board.attempt, number)))
            self.requests.append((number, request))
            self._requests_fetched = number
            self._has_watchdog_request |= isinstance(request, WatchdogRequest)
