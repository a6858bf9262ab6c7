"""The mailbox: each rank has a slot for one batch, and rank 0 posts which ones it has taken.

Both ends block on the store, so each is driven by a daemon thread that nobody waits for without a limit.
"""

from __future__ import annotations

import enum
import itertools
import json
import secrets
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ranktrack._model.tables import Batch, Event
from ranktrack._transport import wire
from ranktrack._transport.group import Store
from ranktrack._worker.outbox import Outbox

_RANKS_PER_BOARD = 256  # so that what a rank reads does not grow with the world
_BOARD = struct.Struct("<qq")  # rank 0's token and phase; each rank's last serial follows
_GOODBYE = b"!"


class Phase(enum.IntEnum):
    OPEN = 0
    CLOSING = 1
    """Every rank is asked to send what it has, and so to show that it is alive."""
    KILLED = 2
    """Likewise, and its stack."""
    CLOSED = 3


def tick(world_size: int) -> float:
    """Seconds between two visits to the store. Larger worlds send fewer, larger batches."""
    return min(max(world_size / 512, 0.2), 1.0)


def batch_bytes(world_size: int) -> int:
    """Far below 8 MiB, at which a `set` kills the connection, and bounded over all ranks."""
    return min(max((256 << 20) // world_size, 64 << 10), 2 << 20)


def _claim(store: Store, token: int, node: str, rank: int) -> bool:
    return int(store.compare_set(f"node/{token}/{node}", "", str(rank))) == rank


class Receiver:
    """Rank 0's end."""

    def __init__(self, store: Store, world_size: int, hello: Mapping[str, Any], node: str) -> None:
        self._store = store
        self._slots = [f"slot/{rank}" for rank in range(1, world_size)]
        self._serials = np.zeros(world_size, "<i8")
        self._last = [0] * world_size
        self._token = secrets.randbits(62)
        self._posted: list[bytes] = []
        self.present: set[int] = set()
        """The ranks that have written and not said goodbye."""
        # Under torchrun the keys survive a restart: wipe the slots, then announce a new token.
        store.multi_set(self._slots, [b""] * len(self._slots))
        store.set("hello", zlib.compress(json.dumps(hello).encode()))
        _claim(store, self._token, node, 0)

    def fetch(self) -> list[Batch]:
        batches = []
        # In slices: one reply of many megabytes costs three times the CPU, in page faults.
        slices = (self._slots[start : start + 128] for start in range(0, len(self._slots), 128))
        for rank, message in enumerate(itertools.chain.from_iterable(map(self._store.multi_get, slices)), 1):
            if message == _GOODBYE:
                self.present.discard(rank)
            elif message and (serial := wire.serial_of(message)) != self._last[rank]:
                self._last[rank] = serial
                batches.append(wire.decode(rank, message))
        self.present.update(batch.rank for batch in batches)
        return batches

    def post(self, phase: Phase) -> None:
        """Acknowledge what was fetched. Only news is written, since a file store never shrinks."""
        self._serials[:] = self._last
        head = _BOARD.pack(self._token, phase)
        starts = range(0, len(self._serials), _RANKS_PER_BOARD)
        boards = [head + self._serials[start : start + _RANKS_PER_BOARD].tobytes() for start in starts]
        if boards != self._posted:
            self._store.multi_set([f"board/{index}" for index in range(len(boards))], boards)
            self._posted = boards


class Sender:
    """Any other rank's end. Nothing on the board is believed until it acknowledges this very sender."""

    def __init__(self, store: Store, rank: int, outbox: Outbox, join: Event) -> None:
        self._store, self._rank, self._outbox = store, rank, outbox
        self._slot, self._board = f"slot/{rank}", f"board/{rank // _RANKS_PER_BOARD}"
        self._serial = secrets.randbits(62) + 1
        self._message = wire.encode(self._serial, [], [join])
        self._covers = 0
        self._token: int | None = None
        self.phase: Phase | None = None
        self.hello: dict[str, Any] | None = None

    def turn(self, limit: int) -> None:
        if self.phase is None and not self._store.check([self._board]):
            return
        board = self._store.get(self._board)
        token, phase = _BOARD.unpack_from(board)
        self.phase = Phase(phase)
        at = _BOARD.size + 8 * (self._rank % _RANKS_PER_BOARD)
        taken = int.from_bytes(board[at : at + 8], "little") == self._serial
        if taken and self.hello is None:
            self.hello = json.loads(zlib.decompress(self._store.get("hello")))
        if taken:
            self._outbox.confirmed_bytes = self._covers
            if self.phase != Phase.CLOSED:
                self._send_next(limit)
        elif token != self._token:
            self._store.set(self._slot, self._message)
        self._token = token

    def claim(self, node: str) -> bool:
        """Whether this rank is the first of its node to ask."""
        assert self._token is not None
        return _claim(self._store, self._token, node, self._rank)

    def leave(self) -> None:
        """Rank 0 may host the store, and keeps it up until every rank has said this."""
        self._store.set(self._slot, _GOODBYE)
        self._store.check([self._slot])  # a `set` is not answered, so it may not have arrived

    def _send_next(self, limit: int) -> None:
        tables, events = self._outbox.take(limit)
        if tables or events:
            self._serial += 1
            self._message, self._covers = wire.encode(self._serial, tables, events), self._outbox.taken_bytes
            self._store.set(self._slot, self._message)
        elif self._message:
            self._message = b""  # or rank 0 would fetch the last batch for ever
            self._store.set(self._slot, self._message)
