"""Decides when rank 0 visits the store, and lets the other ranks go at the end."""

from __future__ import annotations

import time
from collections.abc import Callable

from ranktrack._runtime import wait_until
from ranktrack._transport import wire
from ranktrack._transport.connection import Source, StoreLoop
from ranktrack._transport.groups import Store
from ranktrack._transport.receiver import Receiver

_GOODBYE_TIME = 1.5


class Downlink:
    """Drives a `Receiver` on the transport's thread. The coordinator calls the public methods."""

    def __init__(
        self, loop: StoreLoop, source: Source, receiver: Receiver, on_batch: Callable[[], None]
    ) -> None:
        self.receiver = receiver
        self._loop, self._on_batch = loop, on_batch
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
        receiver, now = self.receiver, time.monotonic()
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
        return wire.hurried(tick) if is_hurried else tick
