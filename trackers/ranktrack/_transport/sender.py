"""The end of the transport on every rank but 0."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Callable

from ranktrack._model.messages import Request, decode_request
from ranktrack._model.secrets import process_masker
from ranktrack._runtime.threads import drain, wait_until
from ranktrack._transport import wire
from ranktrack._transport import wire as sealing
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.store import Store, StoreLoop, StoreSource, get_large, server_address


class Sender:
    """Sends an outbox frame by frame, and fetches rank 0's requests. Only the transport's thread calls it.

    Nothing on the board is believed until it acknowledges this sender's first frame, which is empty.
    """

    def __init__(self, rank: int, world_size: int, node: str, outbox: Outbox) -> None:
        self.requests: deque[tuple[int, Request]] = deque()
        self.has_joined = self.leads_node = False
        self.board_is_closed = False
        """Before `has_joined`, that may be the board of an earlier attempt."""
        self.world_size = world_size
        self.seals_all = False
        """Otherwise, only the batches that hold a secret are encrypted."""
        self._public_key = b""
        self._rank = rank
        self._node = node
        self._outbox = outbox
        self._frame_bytes = wire.frame_bytes(world_size)
        self._serial = secrets.randbits(62) + 1
        self._frame = wire.FRAME.pack(self._serial, 0, 0)
        self._unsent = memoryview(b"")  # the rest of the batch that the frame is from
        self._written_at: float | None = None
        self._attempt: int | None = None
        self._requests_fetched = 0

    @property
    def has_seen_open_board(self) -> bool:
        return self._attempt is not None and not self.board_is_closed

    @property
    def has_backlog(self) -> bool:
        waiting = len(self._unsent) + self._outbox.end - self._outbox.taken
        return self.has_joined and waiting > self._frame_bytes

    def take_requests(self) -> list[tuple[int, Request]]:
        """With their numbers. This alone is for the worker's thread."""
        return drain(self.requests)

    def exchange(self, store: Store, *, may_have_lost_writes: bool = False) -> None:
        data = wire.peek(store, wire.board_key(self._rank))
        if data is None:
            return
        board = wire.Board(*wire.BOARD.unpack_from(data))
        place = wire.BOARD.size + wire.SERIAL.size * (self._rank % wire.RANKS_PER_BOARD)
        is_taken = data[place : place + wire.SERIAL.size] == wire.SERIAL.pack(self._serial)
        if board.attempt != self._attempt:
            if self.has_joined:  # a later attempt has replaced ours
                self.board_is_closed = True
                return
            self._attempt = board.attempt
            self._written_at = None
        self.board_is_closed = bool(board.is_closed)
        if is_taken and not self.has_joined:
            self._public_key = store.get(wire.public_key_key(board.attempt))
            self.leads_node = wire.claim_node(store, board.attempt, self._node, self._rank)
            self.has_joined = True
        if is_taken and (self._frame or self._outbox.taken < self._outbox.end):
            self._next_frame()
        waited = time.monotonic() - (self._written_at or 0)
        if self._written_at is None or (may_have_lost_writes and self._frame and waited > wire.RESEND_AFTER):
            store.set(wire.slot_key(self._rank), self._frame)
            self._written_at = time.monotonic()
        while self.has_joined and self._requests_fetched < board.requests:
            number = self._requests_fetched + 1
            request = decode_request(get_large(store, wire.request_key(board.attempt, number)))
            self.requests.append((number, request))
            self._requests_fetched = number

    def say_goodbye(self, store: Store) -> None:
        """Rank 0 may host the store, and keeps it up until every rank has said this."""
        store.set(wire.slot_key(self._rank), wire.GOODBYE)
        store.check([wire.slot_key(self._rank)])  # a `set` is not answered, so it may not have arrived

    def _next_frame(self) -> None:
        """With nothing to send the slot is emptied, or rank 0 would fetch the last frame for ever."""
        if not self._unsent:
            self._outbox.confirm()
            self._unsent = memoryview(self._next_batch())
        part = self._unsent[: self._frame_bytes]
        self._unsent = self._unsent[self._frame_bytes :]
        self._serial += bool(part)
        head = wire.FRAME.pack(self._serial, len(self._unsent), self._outbox.delay)
        self._frame = head + part if part else b""
        self._written_at = None

    def _next_batch(self) -> bytes:
        if self.seals_all or process_masker.known.secrets:
            sealing.sealer(self._public_key)  # first, so that an import that fails costs no batch
        batch = self._outbox.take(self._frame_bytes) or b""
        if batch and (self.seals_all or process_masker.known.occur_in(batch)):
            return sealing.sealer(self._public_key)(batch)
        return batch


# MERGED from sender_loop: Decides when a rank other than 0 visits the store.


_LEEWAY = 0.05  # around a tick, in which news starts the turn instead of just missing it


class SenderLoop:
    """Drives a `Sender` on the transport's thread. The worker calls the public methods."""

    def __init__(
        self,
        loop: StoreLoop,
        source: StoreSource,
        sender: Sender,
        outbox: Outbox,
        on_request: Callable[[], None],
    ) -> None:
        self._sender = sender
        # A file keeps all that was ever in it, and any text may turn out to hold a secret.
        sender.seals_all = server_address(source) is None
        self._loop = loop
        self._outbox = outbox
        self._on_request = on_request
        self._started = self._next_turn = time.monotonic()
        self._hurry_until = self._announced = 0
        self._is_leaving = False
        loop.run(source, self._turn)

    def notify(self, *, hurry: bool) -> None:
        """There may be news in the outbox. With `hurry`, somebody waits for it to be confirmed."""
        end = self._outbox.end
        if hurry:
            self._hurry_until = end
        # Waking a thread costs more than a tick's values do, so routine news waits for its turn.
        is_due = time.monotonic() > self._next_turn - _LEEWAY or self._sender.has_backlog
        if hurry or (is_due and end != self._announced):
            self._announced = end
            self._loop.wake()

    def close(self, timeout: float) -> None:
        self._is_leaving = True
        self._loop.wake()
        wait_until(lambda: not self._loop.is_running or self._loop.error, timeout)

    def _turn(self, store: Store) -> float | None:
        sender = self._sender
        now = time.monotonic()
        if self._is_leaving or (sender.has_joined and sender.board_is_closed):
            if sender.has_joined:
                sender.say_goodbye(store)
            return None
        sender.exchange(store, may_have_lost_writes=self._loop.breaks > 0)
        if sender.requests:
            self._on_request()
        tick = wire.tick(sender.world_size)
        self._next_turn = now + tick
        if sender.has_joined and sender.board_is_closed:
            return 0
        is_joining = not sender.has_joined and now - self._started < wire.JOINING_TIME
        is_awaited = self._outbox.confirmed < self._hurry_until
        return wire.flush_tick(tick) if is_joining or is_awaited or sender.has_backlog else tick + _LEEWAY
