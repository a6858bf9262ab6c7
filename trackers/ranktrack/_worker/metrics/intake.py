"""Takes calls out of the buffer, adds them to the totals of `all_reduce`, and hands them to the worker.

`Intake` exists in every mode, since `all_reduce` works even when nothing is recorded. It also slows a caller
down that logs faster than the worker can follow. `Totals` does the arithmetic.
"""

from __future__ import annotations

import queue
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS, Partials, Reduce
from ranktrack._model.arrays import Indexes, widened
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker.metrics.buffer import FULL_BYTES, Buffer
from ranktrack._worker.metrics.calls import PHASE_LAYOUTS, REDUCTIONS, Calls, Keys

T = TypeVar("T")

BACKPRESSURE_BYTES = 8 << 20
"""While more bytes than this wait in the buffer, a thread that logs waits for the worker."""


class Intake:
    """Owns the buffer, the totals and the number of the round.

    Only `tick` touches the totals and the round. Other threads have their work done inside a tick, by `post`
    or `call`, so a signal handler or a KeyboardInterrupt can never find that state half changed.

    The worker's thread runs the ticks. Where there is no worker, as in disabled mode or after `finish`, a
    caller runs one whenever it needs an answer or the buffer is full.
    """

    def __init__(self, warn: Warnings) -> None:
        self.buffer = Buffer(warn, self._on_full)
        self.totals = Totals(self.buffer.keys)
        self.round = 0
        """How many `all_reduce` calls have returned."""
        self._first_logged: float | None = None
        self._last_logged = 0.0
        self._tasks: deque[Callable[[], object]] = deque()
        self._new_rounds: deque[Callable[[], None]] = deque()
        self._warning_at_next_call: str | None = None
        self._seconds_waited = 0.0
        self._stuck_at: int | None = None  # This is `buffer.taken` when a wait for the worker last timed out.
        self._warn = warn
        self._loop = self._loop_without_thread()

    @property
    def first_logged(self) -> float | None:
        """When the first metric was logged, whether or not it has been taken."""
        return self._first_logged or self.buffer.oldest_time()

    @property
    def last_logged(self) -> float:
        """When the latest metric was logged, or 0."""
        return self.buffer.newest_time() or self._last_logged

    def tick(self, record: Callable[[Calls, bool], None] | None = None, *, skip_stuck: bool = False) -> None:
        """Take what has been logged so far, batch by batch, and then run the tasks that were waiting.

        `record` gets each batch, and whether its values were dropped. `skip_stuck` is as in `Buffer.take`.
        """
        buffer = self.buffer
        # The tasks are counted before the rows, so that each task runs after all that was logged before it.
        task_count = len(self._tasks)
        end = buffer.taken + buffer.waiting
        with self._warn.on_error("taking in metrics"):
            while buffer.taken < end:
                calls = buffer.take(skip_stuck=skip_stuck)
                if calls is None:
                    break
                self._first_logged = self._first_logged or float(calls.time[0])
                self._last_logged = float(calls.time[-1])
                self._start_new_rounds()  # A round may have begun just before these calls were logged.
                self.totals.add(calls)
                if record:
                    record(calls, False)
            dropped = buffer.take_dropped()
            if dropped and record:
                record(dropped, True)
        self._start_new_rounds()
        for _ in range(task_count):
            with self._warn.on_error("passing on what was logged"):
                task = self._tasks.popleft()
                task()

    def post(self, task: Callable[[], object]) -> None:
        """Have `task` run in a tick, after all that has been logged so far has been taken."""
        self._tasks.append(task)
        self._loop.wake()

    def call(self, task: Callable[[], T]) -> T:
        """Run `task` as `post` does, wait for it, and return its result or raise its error."""
        self.buffer.check_device()
        # Unlike other queues and events, a `SimpleQueue` is safe to use in a signal handler.
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def run() -> None:
            try:
                results.put(task())
            except Exception as error:  # Otherwise the caller would wait for ever.
                results.put(error)

        self.post(run)
        while True:
            self._loop.run_tick_if_no_thread()  # The worker may have ended since the last look.
            try:
                result: T = results.get(timeout=timeouts.WORKER_TASK_POLL)
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            return result

    def wake(self) -> None:
        self._loop.wake()

    def start_round(self, announce: Callable[[], None]) -> None:
        """Have the next tick start a round and call `announce`, before it takes any later call."""
        self._new_rounds.append(announce)

    def attach(self, loop: Loop) -> None:
        """Leave the ticks to `loop`, which must call `tick` in each of its own."""
        self._loop = loop

    def detach(self, warning: str) -> None:
        """Leave the ticks to the callers again, and have the next `log_metrics` give `warning`."""
        self._warning_at_next_call = warning
        # A limit of 0 leads the next call to `_on_full`, so the hot path needs no check of its own.
        self.buffer.set_limit(0)
        self._loop = self._loop_without_thread()

    def clear(self) -> None:
        """Forget all that waits. A forked child calls it, since what was logged is its parent's."""
        self._new_rounds.clear()
        self._tasks.clear()
        self.buffer.clear()

    def _start_new_rounds(self) -> None:
        while self._new_rounds:
            self.totals.drop_taken()
            self.round += 1
            with self._warn.on_error("starting a round"):
                announce = self._new_rounds.popleft()
                announce()

    def _loop_without_thread(self) -> Loop:
        """Make a loop that is never started, so that those who wait for it run its ticks."""

        def tick() -> float:
            self.tick()
            return 0

        return Loop("intake", tick, self._warn)

    def _on_full(self) -> None:
        """Get a full buffer emptied. It runs inside `log_metrics`, on the caller's thread."""
        warning = self._warning_at_next_call
        if warning:
            self._warning_at_next_call = None
            self.buffer.set_limit(FULL_BYTES)
            self._warn(warning)
            return
        self._loop.wake()
        self._loop.run_tick_if_no_thread()
        if self.buffer.size > BACKPRESSURE_BYTES and self._stuck_at != self.buffer.taken:
            self._wait_for_worker()

    def _wait_for_worker(self) -> None:
        """Slow the caller down rather than drop its values.

        The wait takes no lock and has a timeout, since the worker may depend on a GPU, or on the very thread
        that a signal handler has interrupted. After a timeout, nobody waits until the worker has moved.
        """
        buffer = self.buffer
        began = time.monotonic()
        if not self._loop.wait_until(lambda: buffer.size <= BACKPRESSURE_BYTES, timeouts.WORKER_BACKPRESSURE):
            self._stuck_at = buffer.taken
        self._seconds_waited += time.monotonic() - began
        if self._seconds_waited >= timeouts.WORKER_BACKPRESSURE:
            self._warn(
                "metrics are logged faster than they can be processed, so log_metrics waits at times: "
                "log fewer values, or less often",
                "behind",
            )


class Share(NamedTuple):
    """One rank's contribution to an `all_reduce`, with a row for each key that it has logged."""

    keys: Indexes
    """The keys' numbers, which ascend in the order of first logging."""
    partials: Partials


class Totals:
    """Reduces each key over all that this rank has logged since the last `all_reduce`.

    It owns a row for each key number, and the share that was last taken. Only the intake's ticks touch it.
    """

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._partials = Partials(np.empty(0), np.empty(0), np.empty(0))
        self._is_used = np.empty(0, bool)  # A row that is not used holds leftovers, and is reset when needed.
        self._taken: Share | None = None

    def add(self, calls: Calls) -> None:
        """Add the calls' values, except those of phases and those with a weight of 0."""
        is_counted = (calls.weight > 0) & (calls.layout < PHASE_LAYOUTS)
        for reduction in np.bincount(calls.reduction).nonzero()[0].tolist():
            reduce = REDUCTIONS[reduction]
            chosen_calls = (calls.reduction == reduction) & is_counted
            # Indexing by a slice copies nothing.
            chosen = slice(None) if chosen_calls.all() else chosen_calls[calls.call]
            weights = calls.weight[calls.call[chosen]]
            parts = AGGREGATIONS[reduce].start(calls.value[chosen], weights, np.zeros(len(weights)))
            self._merge(reduce, calls.key[chosen], parts)

    def take(self) -> Share:
        """Return the totals since `drop_taken` was last called.

        They include a share that was taken and not dropped, so an interrupted `all_reduce` loses no value.
        """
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
        """Forget the last share, once its `all_reduce` has returned."""
        self._taken = None

    def _merge(self, reduce: Reduce, keys: Indexes, parts: Partials) -> None:
        aggregation = AGGREGATIONS[reduce]
        size = keys.max(initial=0) + 1
        if len(self._is_used) < size:
            self._partials = Partials(*(widened(column, size, 0) for column in self._partials))
            self._is_used = widened(self._is_used, size, False)
        new = keys[~self._is_used[keys]]
        self._partials.total[new] = aggregation.identity
        self._partials.weight[new] = 0
        self._is_used[new] = True
        aggregation.merge(self._partials, keys, parts)
