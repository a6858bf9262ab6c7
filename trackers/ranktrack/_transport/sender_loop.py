"""Decides when a rank other than 0 visits the store."""

from __future__ import annotations

import time
from collections.abc import Callable

from ranktrack._runtime import wait_until
from ranktrack._transport import wire
from ranktrack._transport.connection import Source, StoreLoop, server_address
from ranktrack._transport.groups import Store
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.sender import Sender

_LEEWAY = 0.05  # around a tick, in which news starts the turn instead of just missing it


class SenderLoop:
    """Drives a `Sender` on the transport's thread. The worker calls the public methods."""

    def __init__(
        self, loop: StoreLoop, source: Source, sender: Sender, outbox: Outbox, on_request: Callable[[], None]
    ) -> None:
        self._sender = sender
        # A file keeps all that was ever in it, and any text may turn out to hold a secret.
        sender.seals_all = server_address(source) is None
        self._loop, self._outbox, self._on_request = loop, outbox, on_request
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
        sender, now = self._sender, time.monotonic()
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
        return wire.hurried(tick) if is_joining or is_awaited or sender.has_backlog else tick + _LEEWAY
