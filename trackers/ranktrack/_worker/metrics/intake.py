"""Takes what `log_metrics` has buffered, for the totals and for whoever records."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS, Partials, Reduce
from ranktrack._model.arrays import Indexes, widened
from ranktrack._runtime.threads import Loop
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker.metrics.buffer import FULL, Buffer
from ranktrack._worker.metrics.calls import PHASE_LAYOUTS, REDUCTIONS, Calls, Keys
from ranktrack._worker.tasks import Tasks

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
        buffer = self.buffer
        waiting = len(self._tasks)
        end = buffer.taken + buffer.waiting
        with self._warn.on_error("taking in metrics"):
            while buffer.taken < end and (calls := buffer.take(skip_stuck=skip_stuck)):
                self._first_logged = self._first_logged or float(calls.time[0])
                self._last_logged = float(calls.time[-1])
                self._start_new_rounds()  # only now, since one may have begun just before these calls
                self.totals.add(calls)
                if record:
                    record(calls, False)
            dropped = buffer.take_dropped()
            if dropped and record:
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
        complaint = self._complaint
        if complaint:
            self._complaint = None
            self.buffer.set_limit(FULL)
            self._warn(complaint)
        else:
            self._loop.wake()
            self._loop.run_tick_if_no_thread()
            if self.buffer.size > BEHIND and self._stuck_at != self.buffer.taken:
                self._wait_for_worker()

    def _wait_for_worker(self) -> None:
        """Slow the caller down rather than drop its values.

        It takes no lock and has a time limit, since the worker may depend on a GPU, or on the very thread
        that a signal handler has interrupted. After a wait in vain there is none until the worker moves.
        """
        buffer = self.buffer
        began = time.monotonic()
        if not self._loop.wait_until(lambda: buffer.size <= BEHIND, PATIENCE):
            self._stuck_at = buffer.taken
        self._waited += time.monotonic() - began
        if self._waited >= PATIENCE:
            self._warn(
                "metrics are logged faster than they can be processed, so log_metrics waits at times: "
                "log fewer values, or less often",
                "behind",
            )


# MERGED from totals: This rank's share of what `all_reduce` returns: each key reduced over all since the
# last call.


class Share(NamedTuple):
    """One rank's partial results, with a row for each key that it has logged."""

    keys: Indexes
    """Their numbers, which ascend in the order of first logging."""
    partials: Partials


class Totals:
    """Owns a row for each key number, and the share that was last taken. Only the intake's turns touch it."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._partials = Partials(np.empty(0), np.empty(0), np.empty(0))
        self._is_used = np.empty(0, bool)  # the other rows hold leftovers
        self._taken: Share | None = None

    def add(self, calls: Calls) -> None:
        counts = (calls.weight > 0) & (calls.layout < PHASE_LAYOUTS)
        for reduction in np.bincount(calls.reduction).nonzero()[0].tolist():
            reduce = REDUCTIONS[reduction]
            chosen = (calls.reduction == reduction) & counts
            some = slice(None) if chosen.all() else chosen[calls.call]
            weights = calls.weight[calls.call[some]]
            parts = AGGREGATIONS[reduce].start(calls.value[some], weights, np.zeros(len(weights)))
            self._merge(reduce, calls.key[some], parts)

    def take(self) -> Share:
        """All since `drop_taken`. So whatever interrupts an `all_reduce`, the next one has its values."""
        taken = self._taken
        if taken:
            reductions = np.array([self._keys.by_number[key][1] for key in taken.keys.tolist()], str)
            for reduce in REDUCTIONS:
                chosen = reductions == reduce
                self._merge(reduce, taken.keys[chosen], taken.partials.select(chosen))
        keys = self._is_used.nonzero()[0]
        self._taken = Share(keys, self._partials.select(keys))
        self._is_used[keys] = False
        return self._taken

    def drop_taken(self) -> None:
        self._taken = None

    def _merge(self, reduce: Reduce, keys: Indexes, parts: Partials) -> None:
        aggregation = AGGREGATIONS[reduce]
        size = keys.max(initial=0) + 1
        if len(self._is_used) < size:
            self._partials = Partials(*(widened(column, size, 0) for column in self._partials))
            self._is_used = widened(self._is_used, size, False)
        new = keys[~self._is_used[keys]]
        self._partials.total[new], self._partials.weight[new] = aggregation.identity, 0
        self._is_used[new] = True
        aggregation.merge(self._partials, keys, parts)
