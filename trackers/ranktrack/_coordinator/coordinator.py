"""Rank 0's life cycle, from opening the run to closing it."""

from __future__ import annotations

import enum
import math
import time
from collections import deque
from collections.abc import Callable

from ranktrack._capture.hardware import node_name
from ranktrack._capture.liveness import is_alive
from ranktrack._coordinator.dispatcher import Dispatcher
from ranktrack._coordinator.membership import Membership
from ranktrack._coordinator.runs.runs import Runs
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.entries import ConsoleEntry, StepsWanted
from ranktrack._model.evidence import EvidenceRequest
from ranktrack._model.messages import Poll, Request
from ranktrack._model.records import Status, TrackerError
from ranktrack._model.text import rank_ranges
from ranktrack._runtime.threads import Deadline, Loop
from ranktrack._runtime.warnings import Warnings, is_shortage
from ranktrack._transport import wire
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.receiver import Receiver, ReceiverLoop
from ranktrack._transport.store import StoreLoop, StoreSource

_IDLE = 0.25
_BRIEFLY = 0.002
_OWN_BATCH = 1 << 20  # keeps a turn short
_POLL_EVERY = 1.0
_SHARE_FOR_UPLOADS, _MOST_FOR_UPLOADS = 0.25, 5.0  # of the time limit, and in seconds


class Stage(enum.Enum):
    OPENING = enum.auto()
    """The run is opened, and its earlier attempts are read."""
    RUNNING = enum.auto()
    """Until rank 0's own worker has finished."""
    GATHERING = enum.auto()
    """It polls the other ranks, and waits for them as long as `Membership` says."""
    DELIVERING = enum.auto()
    """The journal has ended. It waits for the backends."""
    CLOSED = enum.auto()


class Coordinator:
    """Owns the runs, and takes the batches of rank 0's `outbox` and of the other ranks on one thread.

    The worker calls the public methods. It reads `requests` too, as the other ranks do through the store.
    """

    _dispatcher: Dispatcher  # from RUNNING on

    def __init__(
        self,
        open_runs: Callable[[Callable[[Request], None]], Runs],
        outbox: Outbox,
        world_size: Callable[[], int | None],
        names: MetricNames,
        deadline: Deadline,
        warn: Warnings,
        wake_worker: Callable[[], None],
        *,
        diagnose: bool,
    ) -> None:
        """`open_runs` gets the function by which it can answer the ranks."""
        self._stage = Stage.OPENING
        self._diagnose = diagnose
        self.runs: Runs | None = None
        self.has_tried_to_open = False
        self.requests: list[Request] = []
        self._open_runs = open_runs
        self._outbox = outbox
        self._world_size = world_size
        self._names = names
        self._deadline = deadline
        self._warn = warn
        self._wake_worker = wake_worker
        self._membership = Membership(is_alive)
        self._receiver_loop: ReceiverLoop | None = None
        self._warnings: deque[str] = deque()
        self.is_handed_over = False
        """Whether it has ended and left its pending run open, for the tracker that replaces this one."""
        self._hands_over_if_unused = False
        self._is_discarded = False
        self._has_stopped_waiting = False
        self._should_hurry = False
        self._polled: tuple[Status | None, float] = None, -math.inf
        self._kept_for_uploads = 0.0
        self._loop = Loop("coordinator", self._turn, warn)

    @property
    def has_ended(self) -> bool:
        return self._loop.has_ended

    def open(self) -> None:
        """Raises `TrackerError` if the run cannot be written. If nobody calls it, the first turn does."""
        try:
            self.runs = self._open_runs(self._request)
        except OSError as error:
            if not is_shortage(error):
                raise
            self._warn.of_shortage(error)
        finally:
            self.has_tried_to_open = True

    def start(self) -> None:
        self._loop.start()

    def connect(self, loop: StoreLoop, source: StoreSource, world_size: int) -> None:
        self._receiver_loop = ReceiverLoop(
            loop, source, Receiver(world_size, node_name(), self.requests), self._loop.wake
        )

    def notify(self, *, hurry: bool) -> None:
        """There may be news in the outbox. With other ranks, routine news waits until theirs arrives."""
        self._should_hurry |= hurry
        if hurry or (self._outbox.taken < self._outbox.end and not self._receiver_loop):
            self._loop.wake()
        self._loop.run_tick_if_no_thread()

    def add_warning(self, line: str) -> None:
        """For the run's log. Unlike a message, it gets there even if the last turn gives rise to it."""
        self._warnings.append(line)

    def discard(self) -> None:
        """Removes the pending run, since this process is not rank 0 after all, and waits for that."""
        self._is_discarded = True
        self._loop.wake()
        self._loop.wait_until(lambda: self.has_ended, 5)

    def stop_waiting_for_group(self) -> None:
        """This process has turned out to be rank 0, or alone, so its pending run may be settled."""
        self._has_stopped_waiting = True
        self._loop.wake()

    def hand_over_if_unused(self) -> None:
        """When rank 0 finishes, a pending run in which nothing was logged is left open."""
        self._hands_over_if_unused = True

    def _turn(self) -> float | None:
        runs = self.runs
        if runs is None:
            return self._try_to_open()
        if self._has_stopped_waiting:
            runs.waits_for_group = False
        if self._is_discarded and self._stage is not Stage.CLOSED:
            self._stage = Stage.CLOSED
            runs.latest.discard()
        match self._stage:
            case Stage.OPENING:
                self._begin_running(runs)
            case Stage.RUNNING:
                self._receive(runs)
                if 0 in self._membership.finished:
                    self._begin_gathering(runs)
            case Stage.GATHERING:
                self._receive(runs)
                if not self._poll_and_should_wait(runs.latest.verdict.status):
                    self._end_journal(runs)
            case Stage.DELIVERING:
                if self._deadline.left <= 0 or self._is_delivered(runs):
                    self._stage = Stage.CLOSED
                    runs.close()
                    self._dispatcher.inbox.close()
            case Stage.CLOSED:
                self._wake_worker()
                return None
        return self._pause()

    def _pause(self) -> float:
        has_batches = self._receiver_loop and self._receiver_loop.receiver.has_batches
        if self._stage in (Stage.RUNNING, Stage.GATHERING) and (
            has_batches or self._outbox.taken < self._outbox.end
        ):
            return 0
        if self._stage is Stage.RUNNING:
            return _BRIEFLY if self._should_hurry else _IDLE
        return 0 if self._stage is Stage.CLOSED else wire.flush_tick(wire.tick(self._world_size() or 1))

    def _try_to_open(self) -> float | None:
        try:
            if not self._is_discarded and self._deadline.left > -1:
                self.open()
                return 0 if self.runs else _IDLE
        except TrackerError as error:
            self._warn(f"{error}. Training goes on, but nothing is stored")
        self._stage = Stage.CLOSED
        return None

    def _begin_running(self, runs: Runs) -> None:
        ask = self._request if self._diagnose else None
        self._dispatcher = Dispatcher(runs, self._membership, self._names, ask, self._warn)
        self._stage = Stage.RUNNING
        runs.read_history()
        runs.send_next_steps()

    def _request(self, request: Request) -> None:
        self.requests.append(request)
        self._wake_worker()
        if self._receiver_loop and not isinstance(request, EvidenceRequest):
            self._receiver_loop.hurry(_POLL_EVERY)

    def _receive(self, runs: Runs, *, final: bool = False) -> None:
        if runs.is_written:
            self._outbox.confirm()
            self._should_hurry &= self._outbox.confirmed < self._outbox.end
        now = time.monotonic()
        own = self._outbox.take(_OWN_BATCH)
        if own and self._stage is Stage.RUNNING:
            self._deadline.extend_to_now()  # the limit is for waiting, not for writing what is here
        batches = [(0, own)] if own else []
        batches += self._receiver_loop.receiver.take() if self._receiver_loop else []
        with self._warn.on_error("receiving messages"):
            for rank, batch in batches:
                self._dispatcher.receive(rank, batch, now)
        if self._dispatcher.bulk_arrived_at == now and runs.latest.verdict.status == "finished":
            self._deadline.restart()  # The limit is for waiting, and not for taking what is on its way.
        with self._warn.on_error("opening the run"):
            runs.settle(math.inf if final else now)
        runs.send_next_steps()
        with self._warn.on_error("storing the results"):
            delay = max(self._outbox.delay, self._receiver_loop.receiver.delay if self._receiver_loop else 0)
            self._dispatcher.store_results(self._world_size(), now, delay, final=final)
            for _ in range(len(self._warnings)):
                runs.latest.add(ConsoleEntry("stderr", self._warnings.popleft() + "\n", time.time()))
        with self._warn.on_error("writing the journal"):
            runs.commit()

    def _begin_gathering(self, runs: Runs) -> None:
        self._stage = Stage.GATHERING
        if self._hands_over_if_unused and runs.is_unused:
            if self._receiver_loop:  # What was acknowledged is in the run, and the ranks keep the rest.
                self._receiver_loop.close()
                self._receive(runs)
            if runs.is_unused:
                self.is_handed_over = True
                self._stage = Stage.CLOSED
                return
        runs.latest.add(StepsWanted())  # there may be no time left to ask
        self._kept_for_uploads = min(self._deadline.left * _SHARE_FOR_UPLOADS, _MOST_FOR_UPLOADS)
        self._membership.begin_waiting(time.monotonic(), wire.tick(self._world_size() or 1))

    def _poll_and_should_wait(self, status: Status) -> bool:
        receiver_loop = self._receiver_loop
        now = time.monotonic()
        if not (receiver_loop and receiver_loop.is_up and self._deadline.left > self._kept_for_uploads):
            return False
        polled_status, polled_at = self._polled
        if status != polled_status or now - polled_at > _POLL_EVERY:
            self._polled = status, now
            self._request(Poll(wants_stack=status != "finished"))
            if status not in ("finished", polled_status):
                self._membership.note_fault(len(self.requests), now)
        if status == "finished" and not receiver_loop.is_healthy:  # the silence is not the other ranks'
            self._membership.begin_waiting(now, wire.tick(receiver_loop.receiver.world_size))
        return self._membership.should_wait(receiver_loop.receiver.world_size, now)

    def _end_journal(self, runs: Runs) -> None:
        self._stage = Stage.DELIVERING
        if self._receiver_loop:
            with self._warn.on_error("letting the other ranks go"):
                self._account_for_ranks(runs, self._receiver_loop)
        self._receive(runs, final=True)
        runs.end_all(self._deadline.left)

    def _account_for_ranks(self, runs: Runs, receiver_loop: ReceiverLoop) -> None:
        could_hear = receiver_loop.is_healthy
        receiver_loop.close()
        self._receive(runs)
        verdict = runs.latest.verdict
        vanished = self._membership.vanished(time.monotonic()) if could_hear else {}
        for rank, moment in vanished.items():
            self._dispatcher.add_cause(verdict.vanished(rank, moment + time.time() - time.monotonic()))
        late = set(range(receiver_loop.receiver.world_size)) - self._membership.finished - vanished.keys()
        if late and verdict.status == "finished":
            self._warn(
                f"the run is closed, but {rank_ranges(late)} did not finish: later values are not in it"
            )

    def _is_delivered(self, runs: Runs) -> bool:
        return runs.poll_end(self._deadline.left) and (
            self._receiver_loop is None or self._receiver_loop.has_ended
        )
