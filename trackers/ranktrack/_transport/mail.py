"""The loops that the mail thread runs: one for rank 0, one for the others."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ranktrack._model.tables import Batch
from ranktrack._runtime import Wakeup, wait_until
from ranktrack._transport.slots import Phase, Receiver, Sender, batch_bytes, tick
from ranktrack._worker.outbox import Outbox

EAGER = 0.01
_EAGER_START = 2.0  # a rank that is killed before it has joined is never missed
_LINGER = 1.5
_LEEWAY = 0.05  # around a sender's tick, in which news starts its turn instead of just missing it


class Inbound:
    """Rank 0: fetches batches for the collector, which takes them from `rounds` and sets `phase`."""

    def __init__(self, on_mail: Callable[[], None]) -> None:
        self.rounds: deque[list[Batch]] = deque()
        self.phase = Phase.OPEN
        self.world_size = 1
        """1 while there is no mailbox."""
        self.is_silent = False
        """Nothing more will be added to `rounds`."""
        self.wakeup = Wakeup()
        self._on_mail = on_mail

    def run(self, receiver: Receiver) -> None:
        world_size, started = self.world_size, time.monotonic()
        try:
            receiver.post(self.phase)
            while self.phase != Phase.CLOSED:
                batches = receiver.fetch() if len(self.rounds) < 2 else []  # unfetched batches stay put
                if batches:
                    self.rounds.append(batches)
                    self._on_mail()
                receiver.post(min(self.phase, Phase.KILLED))
                joining = len(receiver.present) < world_size - 1 and time.monotonic() - started < _EAGER_START
                full = batch_bytes(world_size) // 2
                backlog = any(sum(len(t.data) for t in batch.tables) > full for batch in batches[:8])
                self.wakeup.sleep(EAGER if joining or backlog or self.phase else tick(world_size))
        finally:
            self.is_silent = True
        receiver.post(Phase.CLOSED)
        wait_until(lambda: (receiver.fetch(), not receiver.present)[1], _LINGER)


class Outbound:
    """Any other rank: sends its outbox. The callbacks run on the mail thread and must not block."""

    def __init__(
        self, outbox: Outbox, on_hello: Callable[[dict[str, Any]], None], on_phase: Callable[[Phase], None]
    ) -> None:
        self.eager_until: float = 0
        """Poll quickly until this many bytes of the outbox are confirmed."""
        self.leaving = False
        self.last_phase: Phase | None = None
        """As last read, which before rank 0 has answered may be an earlier attempt's."""
        self.wakeup = Wakeup()
        self._outbox, self._on_hello, self._on_phase = outbox, on_hello, on_phase
        self._next_turn = 0.0

    def is_due(self) -> bool:
        return time.monotonic() > self._next_turn - _LEEWAY

    def run(self, sender: Sender, world_size: int, node: str) -> None:
        outbox, limit, started = self._outbox, batch_bytes(world_size), time.monotonic()
        phase: Phase | None = None
        while not self.leaving and phase != Phase.CLOSED:
            sender.turn(limit)
            self.last_phase = sender.phase
            if sender.hello is not None and sender.phase != phase:
                if phase is None:
                    self._on_hello({**sender.hello, "leads_node": sender.claim(node)})
                phase = sender.phase
                self._on_phase(phase or Phase.OPEN)
            joining = phase is None and time.monotonic() - started < _EAGER_START
            called = bool(phase) and outbox.confirmed_bytes < outbox.put_bytes
            backlog = phase is not None and outbox.put_bytes - outbox.taken_bytes > limit
            behind = backlog or outbox.confirmed_bytes < self.eager_until
            self._next_turn = time.monotonic() + tick(world_size)
            self.wakeup.sleep(EAGER if joining or called or behind else tick(world_size) + _LEEWAY)
        if sender.hello is not None:
            sender.leave()
