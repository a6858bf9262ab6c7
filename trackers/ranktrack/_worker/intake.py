"""Takes what `log_metrics` has buffered, for the totals and for whoever records."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from ranktrack._runtime import Loop, Warnings
from ranktrack._worker.buffer import FULL, Buffer
from ranktrack._worker.calls import Calls
from ranktrack._worker.tasks import Tasks
from ranktrack._worker.totals import Totals

T = TypeVar("T")

BEHIND = 8 << 20
"""While more bytes than this wait in the buffer, whoever logs waits for the worker."""
PATIENCE = 1.0
"""The longest such wait in seconds, and how much of it in all goes without a warning."""


class Intake:
    """Owns the buffer, the totals and the round, in every mode.

    Only `turn` touches the totals, and others ask it with `call`, so a signal handler or a KeyboardInterrupt
    can never find them half changed. A worker takes the turns on its thread; without one, the callers do.
    """

    def __init__(self, warn: Warnings) -> None:
        self.buffer = Buffer(warn, self._on_full)
        self.totals = Totals(self.buffer.keys)
        self.round = 0
        """How many `all_reduce` calls have returned."""
        self._first_logged: float | None = None
        self._last_logged = 0.0
        self._tasks = Tasks(warn)
        self._new_rounds: deque[Callable[[], None]] = deque()
        self._complaint: str | None = None
        self._waited = 0.0
        self._stuck_at: int | None = None  # `buffer.taken` when a wait for the worker last ran out
        self._warn = warn
        self._loop = Loop("intake", self._turn_alone, warn)

    @property
    def first_logged(self) -> float | None:
        return self._first_logged or self.buffer.oldest_time()

    @property
    def last_logged(self) -> float:
        return self.buffer.newest_time() or self._last_logged

    def attach(self, loop: Loop) -> None:
        """From now on, `loop` calls `turn`."""
        self._loop = loop

    def detach(self, complaint: str) -> None:
        """Nobody records any more, and the next `log_metrics` says `complaint`."""
        self._complaint = complaint
        self.buffer.set_limit(0)
        self._loop = Loop("intake", self._turn_alone, self._warn)

    def clear(self) -> None:
        """For a forked child, where what was logged is the parent's."""
        self._new_rounds.clear()
        self._tasks.clear()
        self.buffer.clear()

    def start_round(self, announce: Callable[[], None]) -> None:
        """Without waiting: the next turn starts it, before it records what is logged from now on."""
        self._new_rounds.append(announce)

    def post(self, task: Callable[[], object]) -> None:
        """Have `task` done in a turn, after all that has been logged so far."""
        self._tasks.post(task, self._loop)

    def wake(self) -> None:
        self._loop.wake()

    def call(self, task: Callable[[], T]) -> T:
        """As `post`, but waits for the result."""
        self.buffer.check_device()
        return self._tasks.call(task, lambda: self._loop)

    def turn(self, record: Callable[[Calls, bool], None] | None = None, *, skip_stuck: bool = False) -> None:
        """Take in what has been logged so far, piece by piece, and then do the tasks.

        `record` gets the calls, and whether they were dropped.
        """
        buffer, waiting = self.buffer, len(self._tasks)
        end = buffer.taken + buffer.waiting
        with self._warn.on_error("taking in metrics"):
            while buffer.taken < end and (calls := buffer.take(skip_stuck=skip_stuck)):
                self._first_logged = self._first_logged or float(calls.time[0])
                self._last_logged = float(calls.time[-1])
                self._start_new_rounds()  # only now, since one may have begun just before these calls
                self.totals.add(calls)
                if record:
                    record(calls, False)
            if (dropped := buffer.take_dropped()) and record:
                record(dropped, True)
        self._start_new_rounds()
        self._tasks.run(waiting)

    def _start_new_rounds(self) -> None:
        while self._new_rounds:
            self.totals.drop_taken()
            self.round += 1
            with self._warn.on_error("starting a round"):
                self._new_rounds.popleft()()

    def _turn_alone(self) -> float:
        self.turn()
        return 0

    def _on_full(self) -> None:
        if complaint := self._complaint:
            self._complaint = None
            self.buffer.set_limit(FULL)
            self._warn(complaint)
        else:
            self._loop.wake()
            self._loop.run_turn_if_no_thread()
            if self.buffer.size > BEHIND and self._stuck_at != self.buffer.taken:
                self._wait_for_worker()

    def _wait_for_worker(self) -> None:
        """Slow the caller down rather than drop its values.

        It takes no lock and has a time limit, since the worker may depend on a GPU, or on the very thread
        that a signal handler has interrupted. After a wait in vain there is none until the worker moves.
        """
        buffer, began = self.buffer, time.monotonic()
        if not self._loop.wait_until(lambda: buffer.size <= BEHIND, PATIENCE):
            self._stuck_at = buffer.taken
        self._waited += time.monotonic() - began
        if self._waited >= PATIENCE:
            self._warn(
                "metrics are logged faster than they can be processed, so log_metrics waits at times: "
                "log fewer values, or less often",
                "behind",
            )
