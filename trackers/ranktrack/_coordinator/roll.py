"""Who is there, and how long rank 0 waits for them at the end. No I/O, and no clock of its own."""

from __future__ import annotations

import math
from collections.abc import Callable

from ranktrack._model.records import Status
from ranktrack._model.tables import Batch

SILENCE = 5.0
_NO_ANSWER = 3.0  # a live rank answers within two ticks
_AFTER_A_CAUSE = 0.5
_MAY_BE_BUSY = 20.0  # a rank that holds the GIL, as in a large pickle, cannot answer


class Roll:
    def __init__(self, is_alive: Callable[[str | None, int], bool | None]) -> None:
        self._is_alive = is_alive
        self._processes: dict[int, tuple[str | None, int]] = {}
        self.hosts: dict[int, str] = {}
        self.nodes: set[str] = set()
        self.heard: dict[int, float] = {}
        self.done: set[int] = set()
        self._answers: dict[int, int] = {}
        self._last_values = self._called = -math.inf

    def note(self, batch: Batch, now: float) -> None:
        self.heard[batch.rank] = now
        if batch.tables and batch.rank:
            self._last_values = now
        for event in batch.events:
            if event["kind"] == "join":
                self.hosts[batch.rank] = event["host"]
                self.nodes.add(event["node"])
                self._processes[batch.rank] = event["process"]
            elif event["kind"] == "present":
                self._answers[batch.rank] = event["phase"]
            elif event["kind"] == "done":
                self.done.add(batch.rank)

    def call(self, now: float) -> None:
        self._called = now

    def is_over(self, world_size: int, status: Status, phase: int, now: float) -> bool:
        """Whether waiting any longer for the other ranks is pointless."""
        if len(self.done) >= world_size:
            return True
        quiet, waited = now - max(self._last_values, self._called), now - self._called
        unanswered = [r for r in self.heard if r not in self.done and self._answers.get(r, 0) < phase]
        if status == "finished":
            return quiet > SILENCE and (quiet > _MAY_BE_BUSY or None not in map(self._alive, unanswered))
        # The launcher is about to end the job: wait only for what the ranks have logged by now.
        if any(self._alive(rank) is not False for rank in unanswered):
            return now - max(self._called, *(self.heard[rank] for rank in unanswered)) > SILENCE
        return waited > SILENCE or (len(self.heard) >= world_size and quiet > _AFTER_A_CAUSE)

    def last_seen(self, rank: int) -> float:
        """The earliest that a vanished rank can have died: a launcher reacts within seconds."""
        return max(self.heard[rank] - _NO_ANSWER, self._called - 2 * SILENCE)

    def vanished(self, now: float) -> list[int]:
        """The ranks that joined, and then neither finished nor answered."""
        missing = self.heard.keys() - self.done - self._answers.keys() - {0}
        overdue = {rank for rank in missing if now - max(self._called, self.heard[rank]) > _NO_ANSWER}
        return [
            r for r in sorted(missing) if (r in overdue if (alive := self._alive(r)) is None else not alive)
        ]

    def _alive(self, rank: int) -> bool | None:
        return self._is_alive(*self._processes.get(rank, (None, 0)))
