"""The coordinator's thread on rank 0, and the interface that rank 0's worker has to it.

Its life has three parts, which `Coordinator._tick` shows in order. It opens the run. Then each tick lets the
`Dispatcher` store what the ranks have sent. Once rank 0's own worker has sent `Finished`, each tick advances
`shutdown.shut_down` instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ranktrack._coordinator.dispatcher import Dispatcher
from ranktrack._coordinator.mailbox import Mailbox
from ranktrack._coordinator.runs.plan import Planner
from ranktrack._coordinator.runs.runs import Runs
from ranktrack._coordinator.shutdown import ShutdownLimit, shut_down
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.messages import Request
from ranktrack._model.records import TrackerError
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop
from ranktrack._runtime.warnings import Warnings, is_shortage
from ranktrack._transport.cards import Cards
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.store import StoreLoop, StoreSource


class Coordinator:
    """Owns the mailbox, the runs and the dispatcher, and the thread that drives them.

    The worker's thread calls the methods, which only leave a note for the next tick unless they say
    otherwise. Any thread may read the properties, and call `add_warning` and `limit_shutdown`.
    """

    def __init__(
        self,
        planner: Planner,
        outbox: Outbox,
        names: MetricNames,
        warn: Warnings,
        *,
        world_size: int | None,
        is_deferred: bool,
        waits_for_group: bool,
        diagnose: bool,
        wake_worker: Callable[[], None],
        taken_over: RunWriter | None = None,
    ) -> None:
        """`outbox` is rank 0's own. `Runs` explains `is_deferred`, `waits_for_group` and `taken_over`."""
        self.runs: Runs | None = None
        """It is None until the first run is open."""
        self.has_tried_to_open = False
        self._planner = planner
        self._names = names
        self._warn = warn
        self._is_deferred = is_deferred
        self._waits_for_group = waits_for_group
        self._diagnose = diagnose
        self._wake_worker = wake_worker
        self._taken_over = taken_over
        self._mailbox = Mailbox(outbox, world_size, wake_worker)
        self._dispatcher: Dispatcher | None = None
        self._limit = ShutdownLimit()
        self._shutdown: Iterator[float] | None = None
        self._hands_over_if_unused = False
        self._is_discarded = False
        self._loop = Loop("coordinator", self._tick, warn)

    @property
    def world_size(self) -> int | None:
        """The number of ranks, or None while it is unknown. The worker sets it whenever it changes."""
        return self._mailbox.world_size

    @world_size.setter
    def world_size(self, size: int | None) -> None:
        self._mailbox.world_size = size

    @property
    def requests(self) -> Sequence[Request]:
        """All requests so far, which rank 0's worker reads here and the other ranks get through the store."""
        return self._mailbox.requests

    @property
    def has_ended(self) -> bool:
        return self._loop.has_ended

    @property
    def is_handed_over(self) -> bool:
        """Whether shutdown has left the pending run open, for the tracker that replaces this one."""
        return self.runs is not None and self.runs.is_handed_over

    @property
    def seconds_left(self) -> float:
        """What remains of shutdown's time limit. It is infinite before `limit_shutdown`."""
        return self._limit.seconds_left

    def open(self) -> None:
        """Opens the first run on the caller's thread. Raises `TrackerError` if it cannot be written.

        If nobody calls it, the first tick does, and an error is then only a warning.
        """
        try:
            self.runs = Runs(
                self._planner,
                self._mailbox,
                self._warn,
                is_deferred=self._is_deferred,
                waits_for_group=self._waits_for_group,
                taken_over=self._taken_over,
            )
        except OSError as error:
            if not is_shortage(error):
                raise
            self._warn.of_shortage(error)
        finally:
            self.has_tried_to_open = True

    def start(self) -> None:
        self._loop.start()

    def connect(self, loop: StoreLoop, source: StoreSource, world_size: int) -> Cards:
        """Starts to receive from the other ranks through this store. Returns where rank 0's card goes."""
        return self._mailbox.connect(loop, source, world_size, self._loop.wake).cards

    def notify(self, *, flush: bool) -> None:
        """Reports that rank 0's outbox may hold new messages. With `flush`, somebody waits for them.

        With other ranks, routine messages wait until a batch of theirs wakes the thread, so that one tick
        serves them all.
        """
        mailbox = self._mailbox
        if flush:
            mailbox.is_flushing = True
        if flush or (mailbox.has_own_batch and not mailbox.other_ranks):
            self._loop.wake()
        self._loop.run_tick_if_no_thread()

    def add_warning(self, line: str) -> None:
        """Adds a line to the run's log. Unlike a message, it gets there even if the last tick causes it."""
        self._mailbox.warnings.append(line)

    def stop_waiting_for_group(self) -> None:
        """Allows the pending run to be committed, since this process has turned out to be rank 0 or alone."""
        self._waits_for_group = False
        self._loop.wake()

    def discard(self) -> None:
        """Removes the pending run and waits for that, since this process is not rank 0 after all."""
        self._is_discarded = True
        self._loop.wake()
        self._loop.wait_until(lambda: self.has_ended, timeouts.COORDINATOR_DISCARD)

    def hand_over_if_unused(self) -> None:
        """Has shutdown leave the pending run open for the next tracker, if nothing was logged into it."""
        self._hands_over_if_unused = True

    def limit_shutdown(self, seconds_left: float, full_limit: float) -> None:
        """Sets shutdown's time limit, or shortens it. It is safe in a signal handler.

        `full_limit` is the whole limit, of which the worker's own shutdown has left `seconds_left`.
        """
        self._limit.shorten(seconds_left, full_limit)

    def _tick(self) -> float | None:
        """Does one tick's work. Returns the seconds until the next tick, or None after the last."""
        runs = self.runs
        if runs is None:
            return self._try_to_open()
        runs.waits_for_group = self._waits_for_group
        if self._is_discarded:
            return self._end_by_discarding(runs)
        if self._dispatcher is None:
            self._begin(runs)
        elif 0 not in self._dispatcher.membership.finished:
            self._receive(self._dispatcher)
        else:
            return self._advance_shutdown(runs, self._dispatcher)
        return self._pause()

    def _try_to_open(self) -> float | None:
        """Opens the run. If the process is short of resources, later ticks try again until time is up."""
        if self._is_discarded or self._limit.seconds_left <= -timeouts.COORDINATOR_OPEN_OVERTIME:
            return None
        try:
            self.open()
        except TrackerError as error:
            self._warn(f"{error}. Training goes on, but nothing is stored")
            return None
        return 0 if self.runs else timeouts.COORDINATOR_TICK

    def _begin(self, runs: Runs) -> None:
        """Reads the run's earlier attempts, which may take long and so is not left to `open`."""
        self._dispatcher = Dispatcher(self._mailbox, runs, self._names, self._warn, diagnose=self._diagnose)
        runs.read_history()
        runs.send_next_steps()

    def _receive(self, dispatcher: Dispatcher) -> None:
        if self._mailbox.has_own_batch:
            self._limit.extend_to_now()
        dispatcher.tick()
        self._limit.restart_at(dispatcher.bulk_arrived_at)

    def _pause(self) -> float:
        is_finishing = self._dispatcher is not None and 0 in self._dispatcher.membership.finished
        if is_finishing or self._mailbox.has_batches:
            return 0
        return timeouts.COORDINATOR_FLUSH_TICK if self._mailbox.is_flushing else timeouts.COORDINATOR_TICK

    def _advance_shutdown(self, runs: Runs, dispatcher: Dispatcher) -> float | None:
        steps = self._shutdown or shut_down(
            self._mailbox, dispatcher, runs, self._limit, self._warn, may_hand_over=self._hands_over_if_unused
        )
        # An exception ends a generator, as Ctrl-C can when the user's thread runs the ticks. The next tick
        # then starts shutdown again, so that the run still gets its end.
        self._shutdown = None
        pause = next(steps, None)
        self._shutdown = steps
        if pause is None:
            self._wake_worker()
        return pause

    def _end_by_discarding(self, runs: Runs) -> float | None:
        with self._warn.on_error("removing the pending run"):
            runs.latest.discard()
        self._wake_worker()
        return None
