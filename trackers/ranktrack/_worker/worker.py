"""Every rank's life cycle, from the first call until rank 0 has all that it logged."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from ranktrack._capture import exits, stacks
from ranktrack._capture.environment import SecretWatch
from ranktrack._diagnosis.evidence.collectives import may_have_pending_collective, pending_collective
from ranktrack._model.entries import CauseEntry
from ranktrack._model.evidence import EvidenceRequest
from ranktrack._model.messages import (
    LookUpAnswer,
    Message,
    NewRun,
    NextSteps,
    Poll,
    PollAnswer,
    Request,
    Secrets,
    Welcome,
)
from ranktrack._runtime.threads import Deadline, Loop, wait_until
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker.channel import Channel
from ranktrack._worker.metrics.calls import Calls
from ranktrack._worker.metrics.intake import Intake
from ranktrack._worker.pending import File, Later, LaterMessages, Slice

TICK = 0.2
FINISHED = "this tracker has finished, so what is logged now is not stored"
_BRIEFLY = 0.01
_FLUSH_WAIT = 2.0
_GPU_WAIT = 10.0
_ROWS_AHEAD = 2 << 20  # bytes in the outbox, where metrics queue behind them

# The waits of `finish`, in seconds. All lie within its time limit, except the two kinds of overtime.
_LIMIT_AFTER_A_SIGNAL = 20.0
_GPU_WAIT_AFTER_A_FAULT = 3.0
_WAIT_FOR_UNSEEN_RANK_ZERO = 5.0
_WAIT_WHEN_REPLACED = 1.0
_GOODBYE_WAIT = 2.0
_OVERTIME_FOR_JOURNAL = 3.0
_OVERTIME_FOR_WORKER = 5.0


class RankZero(enum.Enum):
    """What a worker knows of the coordinator."""

    LOCAL = enum.auto()
    """It is in this process."""
    CONNECTED = enum.auto()
    EXPECTED = enum.auto()
    """It has not answered yet, but something shows that it is there, or the store is out of reach."""
    UNSEEN = enum.auto()
    """Rank 0 may have no tracker at all."""
    GONE = enum.auto()
    """It has closed the run, or there is no store through which to reach it."""

    @property
    def is_reachable(self) -> bool:
        return self in (RankZero.LOCAL, RankZero.CONNECTED)


class Route(Protocol):
    """The way from a worker to the coordinator, be it in this process or another."""

    @property
    def channels(self) -> Sequence[Channel]:
        """Each gets every message."""

    @property
    def channel(self) -> Channel:
        """The one that leads to the run."""

    @property
    def rank_zero(self) -> RankZero: ...

    @property
    def is_settled(self) -> bool:
        """Whether it has stopped looking for its rank or its process group."""

    def update(self, *, is_last_chance: bool, has_failed: bool) -> list[tuple[int, Request]]:
        """Take whichever steps have become possible. Returns rank 0's new requests, with their numbers.

        With `is_last_chance`, it stops waiting for a process group.
        """

    def put(self, message: Message) -> None:
        """Gives it to each channel that it concerns."""

    def notify(self, *, hurry: bool) -> None:
        """The outboxes may have news. With `hurry`, somebody waits for it to arrive."""

    def warn_if_not_reduced(self) -> None: ...

    def close(self, timeout: float) -> None: ...


class Captured(Protocol):
    """What is recorded beside the calls, and what rank 0's diagnosis asks about."""

    def take(self, *, is_last: bool) -> Sequence[Message]: ...

    def note_calls(self, calls: Calls) -> None: ...

    def ask(self, inquiry: EvidenceRequest) -> None: ...


class WorkerState(enum.Enum):
    RUNNING = enum.auto()
    """Until `begin_finish`."""
    DRAINING = enum.auto()
    """It waits for values that a GPU still owes, or that are held until rank 0 says where the steps go on."""
    LEAVING = enum.auto()
    """`Finished` is sent. It waits for rank 0 to have it or, on rank 0, for the run to be closed."""
    CLOSED = enum.auto()


class Worker:
    """Moves what the rank logs and prints into the route's channels, and answers rank 0, on one thread.

    The user's threads and the signal watcher call the public methods.
    """

    def __init__(
        self,
        intake: Intake,
        route: Route,
        captured: Captured,
        time_limit: float,
        deadline: Deadline,
        warn: Warnings,
    ) -> None:
        self._intake = intake
        self._route = route
        self._captured = captured
        self._time_limit = time_limit
        self._deadline = deadline
        self._warn = warn
        self._stage = WorkerState.RUNNING
        self._later = LaterMessages(self._put, warn)
        self._finish_causes: list[CauseEntry | None] = []
        self._finish_began = math.inf
        self._bulk_sent_at = 0.0
        self._should_hurry = self._has_sent_stack = self._has_sent_cause = False
        self._has_released = False
        self._timed_out_at = 0  # where the outbox ended when a flush last timed out
        self._secrets = SecretWatch()
        self._loop = Loop("worker", self._turn, warn)

    @property
    def is_finishing(self) -> bool:
        return bool(self._finish_causes)

    @property
    def welcome(self) -> Welcome | None:
        """What rank 0 has said of the run that this rank is in."""
        return self._route.channel.welcome

    def start(self) -> None:
        self._intake.attach(self._loop)
        self._loop.start()

    def send(self, message: Message) -> None:
        self._intake.post(lambda: self._put(message))

    def send_later(self, later: Later) -> None:
        """It wakes no thread: the next turn asks `later`, and so does each one until it answers."""
        if not self.is_finishing:
            self._later.add(later)

    def send_rows_later(self, slices: Sequence[Slice]) -> None:
        if not self.is_finishing:
            self._later.add_rows(slices)

    def send_file_later(self, file: File) -> None:
        if not self.is_finishing:
            self._later.add_file(file)
            self._loop.wake()

    def end_points(self) -> None:
        """Values that a GPU still owes were logged before, so it waits for them."""
        buffer = self._intake.buffer
        asked = time.time()
        wait_until(lambda: self._intake.call(lambda: buffer.has_taken_all_before(asked)), _GPU_WAIT)
        self._intake.call(lambda: self._each(lambda channel: channel.release_points(for_good=True)))

    def rewind(self, step: int) -> None:
        """It waits for a turn, which would otherwise take later calls before this one."""

        def rewind() -> None:
            self._each(lambda channel: channel.rewind(step))
            self._should_hurry = True

        self._intake.call(rewind)

    def start_run(self, message: NewRun) -> None:
        """What was logged so far must not get into the new run, so it waits for that to be sent."""
        channel = self._route.channel
        later = self._later

        def has_sent_all() -> bool:
            self._intake.call(self._send_ready)
            is_answered = not (channel.waits_for_next_steps and self._is_worth_waiting())
            return is_answered and not (later.is_behind or later.is_owed)

        def start() -> None:
            self._each(lambda each: each.start_run(message))
            self._should_hurry = True

        if channel.starts:
            self.end_points()
            sent = None
            while sent != later.sent_bulk:  # Rows and files are waited for as long as they move.
                sent = later.sent_bulk
                wait_until(has_sent_all, _GPU_WAIT)
        self._intake.call(start)

    def take_turn(self) -> None:
        """Returns once a turn has begun after this call, and has looked for the route."""
        for _ in range(2):  # The first task may fall into a turn that is under way.
            self._intake.call(lambda: None)

    def ask(self, question: Message) -> None:
        """For a message whose answer the caller waits for."""

        def ask() -> None:
            self._route.channel.put(question)
            self._should_hurry = True

        self._intake.post(ask)

    def start_round(self) -> None:
        """In a turn of the intake."""
        self._each(lambda channel: channel.start_round(self._intake.round))

    def flush(self) -> None:
        self._intake.post(lambda: self._each(Channel.release_points))
        self._wait_for_rank_zero()

    def report_signal(self, cause: CauseEntry) -> None:
        """There is no flush, since the program may go on with the points that it has begun."""
        self._has_sent_stack = True
        self.send(cause)
        self._wait_for_rank_zero()

    def begin_finish(self, cause: CauseEntry | None) -> None:
        """`cause` is None if all is well. A later one counts too, until the run has ended."""
        is_killed = cause is not None and cause.status == "killed"
        self._deadline.shorten_to(min(self._time_limit, _LIMIT_AFTER_A_SIGNAL if is_killed else math.inf))
        self._has_sent_stack = True
        if cause and self.is_finishing:
            self.send(cause)
        self._finish_causes.append(cause)
        self._loop.wake()

    def hurry_if_unconnected(self) -> None:
        """For a rank whose tracker is replaced: rank 0 may be past this one already."""
        if not self._route.rank_zero.is_reachable:
            self._deadline.shorten_to(_WAIT_WHEN_REPLACED)

    def wait_until_closed(self) -> None:
        def is_over() -> bool:
            self._intake.buffer.check_device()  # only the thread that logged may ask the GPU
            return self._loop.has_ended or self._deadline.left < -_OVERTIME_FOR_WORKER

        try:
            self.wait_until(is_over)
        except KeyboardInterrupt:
            self._deadline.shorten_to(0)
            raise

    def wait_until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        return self._loop.wait_until(condition, timeout)

    def _wait_for_rank_zero(self) -> None:
        """Until it has all so far. There is no wait while it has yet to answer the last one."""
        channel = self._route.channel
        outbox = self._route.channel.outbox
        end = time.monotonic() + (_FLUSH_WAIT if outbox.confirmed >= self._timed_out_at else 0)

        def wait_for(condition: Callable[[], bool]) -> bool:
            left = end - time.monotonic()
            return self.wait_until(
                lambda: condition() or self.is_finishing or not self._is_worth_waiting(), left
            )

        def hurry() -> int:
            self._should_hurry = True
            self._send_ready()
            self._each(Channel.write_now)
            return outbox.end

        if not self.is_finishing:
            target = self._intake.call(hurry)
            if channel.is_holding or self._later.is_behind:
                wait_for(lambda: not (channel.is_holding or self._later.is_behind))
                target = self._intake.call(hurry)
            in_time = wait_for(lambda: outbox.confirmed >= target and not channel.is_holding)
            self._timed_out_at = 0 if in_time else target

    def _turn(self) -> float | None:
        stage = self._stage
        requests = []
        begins_to_finish = stage is WorkerState.RUNNING and self.is_finishing
        if begins_to_finish:
            self._stage, self._finish_began = WorkerState.DRAINING, time.time()
        with self._warn.on_error("connecting to rank 0"):
            requests = self._route.update(
                is_last_chance=begins_to_finish, has_failed=any(self._finish_causes)
            )
        with self._warn.on_error("capturing the console"):
            for message in (
                self._captured.take(is_last=begins_to_finish) if stage is WorkerState.RUNNING else ()
            ):
                self._put(message)
        self._intake.turn(self._record)
        self._send_ready()
        for number, request in requests:
            with self._warn.on_error("answering rank 0"):
                self._answer(number, request)
        if stage is WorkerState.RUNNING and not self._later.is_behind:
            self._should_hurry |= self._route.channel.follow()
        if stage is WorkerState.DRAINING and self._is_drained():
            self._leave()
        elif stage is WorkerState.LEAVING and self._may_go():
            self._close()
        elif stage is WorkerState.CLOSED:
            self._intake.detach(FINISHED)
            return None
        should_hurry = self._should_hurry
        self._should_hurry = False
        self._route.notify(hurry=should_hurry or self._stage is not stage)
        if self._stage is not stage:
            return 0
        is_idle = stage is WorkerState.RUNNING and self._route.is_settled and not self._later.is_behind
        return TICK if is_idle else _BRIEFLY

    def _each(self, action: Callable[[Channel], None]) -> None:
        if self._stage in (WorkerState.RUNNING, WorkerState.DRAINING):
            for channel in self._route.channels:
                action(channel)

    def _put(self, message: Message) -> None:
        self._send_secrets()  # first, since the message may quote one
        self._route.put(message)

    def _send_secrets(self) -> None:
        secrets = self._secrets.take()
        if secrets:
            self._each(lambda channel: channel.outbox.put(Secrets(secrets)))

    def _send_ready(self) -> None:
        self._send_secrets()
        outbox = self._route.channel.outbox
        is_taken = self._route.rank_zero.is_reachable
        sent = self._later.sent_bulk
        self._later.send(
            lambda: not is_taken or outbox.end - outbox.taken < _ROWS_AHEAD,
            may_send_files=is_taken and self._route.channel.is_open,
        )
        if (
            self._later.sent_bulk > sent
            and self._stage is WorkerState.DRAINING
            and not any(self._finish_causes)
        ):
            self._deadline.restart()  # The limit is for waiting, and not for sending what is here.
            self._bulk_sent_at = time.time()
        self._should_hurry |= self._later.is_behind

    def _record(self, calls: Calls, is_dropped: bool) -> None:
        self._each(lambda channel: channel.add_calls(calls, self._intake.round, is_dropped=is_dropped))
        self._captured.note_calls(calls)

    def _answer(self, number: int, request: Request) -> None:
        match request:
            case Welcome() | NextSteps() | LookUpAnswer():
                pass  # The route has given it to its channel.
            case Poll():
                if request.wants_stack and self._stage is WorkerState.RUNNING and not self._has_released:
                    self._has_released = True
                    exits.release_held_values()
                    self._intake.turn(self._record)
                if self._stage is not WorkerState.LEAVING:
                    self._put(
                        PollAnswer(number, _waits_for_others(), self._stack() if request.wants_stack else "")
                    )
                    self._should_hurry = True
            case _:
                self._captured.ask(request)

    def _stack(self) -> str:
        was_sent = self._has_sent_stack
        self._has_sent_stack = True
        return "" if was_sent else f"was here when the run ended:\n{stacks.main_stack()}"

    def _is_worth_waiting(self) -> bool:
        rank_zero = self._route.rank_zero
        if rank_zero is RankZero.UNSEEN or (rank_zero is RankZero.EXPECTED and any(self._finish_causes)):
            return time.time() - self._finish_began < _WAIT_FOR_UNSEEN_RANK_ZERO
        return rank_zero is not RankZero.GONE

    def _is_drained(self) -> bool:
        is_reading_history = self._route.rank_zero is RankZero.LOCAL and self._route.channel.is_holding
        if is_reading_history and time.time() - self._finish_began < _LIMIT_AFTER_A_SIGNAL:
            self._deadline.extend_to_now()  # the limit is for waiting, not for storing what is here
        if self._deadline.left <= -_OVERTIME_FOR_JOURNAL / 2:
            return True
        if self._route.rank_zero is RankZero.LOCAL and not self._route.channel.is_welcomed:
            return False  # the run is still opening, and only then can the other ranks reach it
        gives_up_gpu = any(self._finish_causes) and time.time() - self._finish_began > _GPU_WAIT_AFTER_A_FAULT
        # Rows and files that do not move get half of the time, and the rest is for the ending.
        limit = min(self._time_limit, _LIMIT_AFTER_A_SIGNAL if any(self._finish_causes) else math.inf)
        has_bulk = self._later.is_behind or (self._later.has_files and self._is_worth_waiting())
        if has_bulk and time.time() - max(self._finish_began, self._bulk_sent_at) < limit / 2:
            self._send_cause()
            return False
        has_all = self._intake.buffer.has_taken_all_before(self._finish_began) and not self._later.is_owed
        waits_for_gpu = not (gives_up_gpu or has_all)
        return not (waits_for_gpu or (self._route.channel.waits_for_next_steps and self._is_worth_waiting()))

    def _leave(self) -> None:
        with self._warn.on_error("finishing"):
            self._intake.turn(self._record, skip_stuck=True)
            self._later.send_last()
            dropped = self._route.channel.dropped_values
            if dropped:
                self._warn(f"this rank dropped {dropped} values in all")
            if self._route.rank_zero is RankZero.LOCAL:  # now, so that the run's log has it
                self._route.warn_if_not_reduced()
        self._stage = WorkerState.LEAVING
        self._send_cause()
        for channel in self._route.channels:
            channel.finish(is_awaited=channel is self._route.channel and self._route.rank_zero.is_reachable)

    def _send_cause(self) -> None:
        cause = self._finish_causes[0]
        if cause and not self._has_sent_cause:
            self._has_sent_cause = True
            self._put(cause)

    def _may_go(self) -> bool:
        if self._route.rank_zero is RankZero.LOCAL:
            return self._deadline.left <= -_OVERTIME_FOR_JOURNAL
        outbox = self._route.channel.outbox
        return outbox.confirmed == outbox.end or self._deadline.left <= 0 or not self._is_worth_waiting()

    def _close(self) -> None:
        self._stage = WorkerState.CLOSED
        self._route.close(min(_GOODBYE_WAIT, max(self._deadline.left, 0.2)))
        self._route.warn_if_not_reduced()


def _waits_for_others() -> bool:
    return stacks.is_calling_other_ranks() or bool(may_have_pending_collective() and pending_collective())
