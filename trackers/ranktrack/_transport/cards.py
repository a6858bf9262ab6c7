"""Makes a rank known to the others even if it is killed or frozen the moment after its tracker was made.

A sender's first messages take several visits of both ends to arrive, and rank 0 may have no tracker yet. So
each rank also leaves a *card* in the store, which takes one visit and needs nobody else. A card says where
the rank runs, and how to inspect it. Rank 0 reads the cards of the ranks that it has not heard. Rank 1 reads
rank 0's, which makes it the watchdog.

Torchrun's store outlives a restart. So a card's key has the number of restarts, and a reader ignores a card
that is older than its own process.
"""

from __future__ import annotations

import contextlib
import math
import os
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator

import psutil

from ranktrack._model import launchers
from ranktrack._model.messages import Finished, encode
from ranktrack._transport import wire
from ranktrack._transport.store import Store

_WRITTEN_AT = struct.Struct("<d")
"""A card begins with the time at which it was written."""
_WITHDRAWN = b"-"
"""This replaces the card of a rank that has finished without reaching rank 0, so that it is not missed."""
_CARDS_PER_VISIT = 16
"""Each card takes a request of its own, so rank 0 goes through the ranks of a large job in turns."""


class Cards:
    """Owns this rank's card, and knows which cards of other ranks have been read.

    The worker's thread calls `write`, any thread may read the attributes, and the transport's thread calls
    the rest. A broken connection may cut any method short, and it is then safe to repeat.
    """

    def __init__(self, rank: int) -> None:
        self.is_written = False
        self.is_known = False
        """Whether the card is in the store, and rank 0 and rank 1 have done what they can for each other."""
        self.of_rank_zero: bytes | None = None
        """On rank 1, the request on rank 0's card. It is empty if rank 0 wants no watchdog."""
        self.process_began = _process_began()
        self._rank = rank
        self._card = b""
        self._is_posted = False
        self._restarts = launchers.agent_restarts(os.environ)
        self._unheard: deque[int] | None = None
        self._read: set[int] = set()

    def write(self, contents: bytes) -> None:
        """Has the next visit post a card. Rank 0's holds a request, and another rank's a batch."""
        self._card = _WRITTEN_AT.pack(time.time()) + contents
        self.is_written = True

    def post(self, store: Store) -> None:
        """Posts the card once it is written, and does rank 0's and rank 1's part for each other.

        Rank 0 may host the store, which then freezes with it. So it is not known until rank 1, if that has a
        tracker already, has read its card. Each posts before it looks, so one of them sees the other.
        """
        if not self.is_written:
            return
        if not self._is_posted:
            self._set(store, self._key(self._rank), self._card)
            self._is_posted = True
        written_at = self._card[: _WRITTEN_AT.size]
        if self._rank == 0 and not self.is_known:
            has_request = self._card != written_at
            is_awaited = has_request and self._contents(wire.peek(store, self._key(1))) is not None
            self.is_known = not is_awaited or wire.peek(store, self._key("read")) == written_at
            return
        if self._rank == 1 and self.of_rank_zero is None:
            self._read_rank_zeros(store)
        self.is_known = True

    def of(self, store: Store, rank: int) -> bytes | None:
        """Returns what another rank's card says, if it has one."""
        return self._contents(wire.peek(store, self._key(rank)))

    def withdraw(self, store: Store) -> None:
        if self.is_written:
            self._set(store, self._key(self._rank), _WITHDRAWN)

    def batches(
        self, store: Store, size: int, is_heard: Callable[[int], object]
    ) -> Iterator[tuple[int, bytes]]:
        """Yields on rank 0 what the cards of some unheard ranks newly say, each with its rank."""
        if self._unheard is None:
            self._unheard = deque(range(1, size))
        reads_left = min(_CARDS_PER_VISIT, len(self._unheard))
        while self._unheard and reads_left:
            rank = self._unheard[0]
            if is_heard(rank):
                self._unheard.popleft()
                continue
            reads_left -= 1
            card = wire.peek(store, self._key(rank))
            contents = self._contents(card)
            self._unheard.rotate(-1)
            if contents and rank not in self._read:
                self._read.add(rank)
                yield rank, contents
            elif card == _WITHDRAWN and rank in self._read:
                self._read.remove(rank)
                yield rank, encode([Finished()])

    def _read_rank_zeros(self, store: Store) -> None:
        card = wire.peek(store, self._key(0))
        contents = self._contents(card)
        if card and contents is not None:
            self.of_rank_zero = contents
            store.set(self._key("read"), card[: _WRITTEN_AT.size])

    def _contents(self, card: bytes | None) -> bytes | None:
        """Returns what a card says, or None if there is none of this attempt."""
        if card is None or card == _WITHDRAWN:
            return None
        (written_at,) = _WRITTEN_AT.unpack_from(card)
        return card[_WRITTEN_AT.size :] if written_at > self.process_began else None

    def _key(self, name: int | str) -> str:
        return f"card/{self._restarts}/{name}"

    @staticmethod
    def _set(store: Store, key: str, value: bytes) -> None:
        store.set(key, value)
        store.check([key])  # A `set` is not answered, so only a further call shows that it has arrived.


def _process_began() -> float:
    """Returns when this process began. If that cannot be seen, it is infinite, and no card is believed."""
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process().create_time()
    return math.inf
