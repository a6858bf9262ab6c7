"""The end of the transport on every rank but 0."""

from __future__ import annotations

import secrets
import time
from collections import deque

from ranktrack._model.messages import Request, decode_request
from ranktrack._model.secrets import process_masker
from ranktrack._runtime import drain
from ranktrack._transport import sealing, wire
from ranktrack._transport.connection import get_large
from ranktrack._transport.groups import Store
from ranktrack._transport.outbox import Outbox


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
        self._rank, self._node, self._outbox = rank, node, outbox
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
        if (data := wire.peek(store, wire.board_key(self._rank))) is None:
            return
        board = wire.Board(*wire.BOARD.unpack_from(data))
        place = wire.BOARD.size + wire.SERIAL.size * (self._rank % wire.RANKS_PER_BOARD)
        is_taken = data[place : place + wire.SERIAL.size] == wire.SERIAL.pack(self._serial)
        if board.attempt != self._attempt:
            if self.has_joined:  # a later attempt has replaced ours
                self.board_is_closed = True
                return
            self._attempt, self._written_at = board.attempt, None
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
        part, self._unsent = self._unsent[: self._frame_bytes], self._unsent[self._frame_bytes :]
        self._serial += bool(part)
        head = wire.FRAME.pack(self._serial, len(self._unsent), self._outbox.delay)
        self._frame, self._written_at = head + part if part else b"", None

    def _next_batch(self) -> bytes:
        if self.seals_all or process_masker.known.secrets:
            sealing.sealer(self._public_key)  # first, so that an import that fails costs no batch
        batch = self._outbox.take(self._frame_bytes) or b""
        if batch and (self.seals_all or process_masker.known.occur_in(batch)):
            return sealing.sealer(self._public_key)(batch)
        return batch
