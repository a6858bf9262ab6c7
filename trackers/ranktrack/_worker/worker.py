"""Every rank's life cycle, from the first call until rank 0 has all that it logged."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from typing_extensions import assert_never

from ranktrack._capture import stacks
from ranktrack._capture.console import Listener
from ranktrack._model.entries import Cause
from ranktrack._model.messages import Answer, Message, NextSteps, Poll, Request, Welcome
from ranktrack._runtime import Deadline, Loop, Warnings
from ranktrack._transport.groups import has_pending_collective
from ranktrack._worker.calls import Calls
from ranktrack._worker.channel import Channel
from ranktrack._worker.intake import Intake

TICK = 0.2
FINISHED = "this tracker has finished, so what is logged now is not stored"
_BRIEFLY = 0.01
_FLUSH_WAIT = 2.0
_GPU_WAIT = 3.0
_OVERTIME = 3.0  # past the limit, for the journal's last entries


class Route(Protocol):
    """The way from a worker to the coordinator, be it in this process or another."""

    @property
    def channels(self) -> Sequence[Channel]:
        """Each gets every message. The first leads to the run."""

    @property
    def is_settled(self) -> bool:
        """Whether it has stopped looking for its rank or its process group."""

    def update(self) -> list[tuple[int, Request]]:
        """Take whichever steps have become possible. Returns rank 0's new requests, with their numbers."""

    def notify(self, *, hurry: bool) -> None:
        """The outboxes may have news. With `hurry`, somebody waits for it to arrive."""

    def prepare_to_leave(self, *, is_failing: bool) -> None: ...

    def may_deliver(self) -> bool:
        """Whether waiting for rank 0 has a point."""

    def is_done(self) -> bool:
        """After `Finished`: whether the rank may go."""

    def close(self) -> None: ...


class Stage(enum.Enum):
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
        self, intake: Intake, route: Route, console: Listener | None, deadline: Deadline, warn: Warnings
    ) -> None:
        self.stage = Stage.RUNNING
        self.run_id: str | None = None
        self._intake, self._route, self._console = intake, route, console
        self._deadline, self._warn = deadline, warn
        self._endings: list[Cause | None] = []
        self._finish_began = 0.0
        self._is_awaited = self._has_sent_stack = False
        self._awaited_in_vain = 0  # where the outbox ended when a flush last timed out
        self._loop = Loop("worker", self._turn, warn)

    @property
    def is_finishing(self) -> bool:
        return bool(self._endings)

    def start(self) -> None:
        self._intake.attach(self._loop)
        self._loop.start()

    def send(self, message: Message) -> None:
        self._intake.post(lambda: self._put(message))

    def end_points(self) -> None:
        self._intake.call(lambda: self._each(lambda channel: channel.flush(end_points=True)))

    def start_round(self) -> None:
        """In a turn of the intake."""
        self._each(lambda channel: channel.start_round(self._intake.round))

    def flush(self) -> None:
        self._intake.post(lambda: self._each(Channel.flush))
        self._wait_for_rank_zero()

    def report_signal(self, cause: Cause) -> None:
        """There is no flush, since the program may go on with the points that it has begun."""
        self._has_sent_stack = True
        self.send(cause)
        self._wait_for_rank_zero()

    def begin_finish(self, cause: Cause | None) -> None:
        """`cause` is None if all is well. A later one counts too, until the run has ended."""
        self._has_sent_stack = True
        if cause and self._endings:
            self.send(cause)
        self._endings.append(cause)
        self._loop.wake()

    def wait_until_closed(self) -> None:
        try:
            self.wait_until(lambda: self._loop.has_ended or self._deadline.left < -_OVERTIME - 2)
        except KeyboardInterrupt:
            self._deadline.within(0)
            raise

    def wait_until(self, condition: Callable[[], object], timeout: float = float("inf")) -> bool:
        return self._loop.wait_until(condition, timeout)

    def _wait_for_rank_zero(self) -> None:
        """Until it has all so far. There is no wait while it has yet to answer the last one."""
        channel = self._route.channels[0]
        end = time.monotonic() + _FLUSH_WAIT * (channel.outbox.confirmed >= self._awaited_in_vain)

        def wait_for(condition: Callable[[], bool]) -> bool:
            left = end - time.monotonic()
            return self.wait_until(
                lambda: condition() or self.is_finishing or not self._route.may_deliver(), left
            )

        def hurry() -> int:
            self._is_awaited = True
            self._each(Channel.write_now)
            return channel.outbox.end

        if not self.is_finishing:
            target = self._intake.call(hurry)
            if channel.is_holding:
                wait_for(lambda: not channel.is_holding)
                target = self._intake.call(hurry)
            in_time = wait_for(lambda: channel.outbox.confirmed >= target and not channel.is_holding)
            self._awaited_in_vain = 0 if in_time else channel.outbox.end + channel.is_holding

    def _turn(self) -> float | None:
        stage, was_asked_to_finish, requests = self.stage, self.is_finishing, []
        with self._warn.on_error("connecting to rank 0"):
            if was_asked_to_finish and stage is Stage.RUNNING:
                self._route.prepare_to_leave(is_failing=self._endings[0] is not None)
            requests = self._route.update()
        with self._warn.on_error("capturing the console"):
            self._send_console(is_last=was_asked_to_finish)
        self._intake.turn(self._record)
        for number, request in requests:
            with self._warn.on_error("answering rank 0"):
                self._answer(number, request)
        match stage:
            case Stage.RUNNING:
                if was_asked_to_finish:
                    self.stage, self._finish_began = Stage.DRAINING, time.time()
            case Stage.DRAINING:
                if self._is_drained():
                    self._leave()
            case Stage.LEAVING:
                if self._deadline.left <= -_OVERTIME or self._route.is_done():
                    self._close()
            case Stage.CLOSED:
                self._intake.detach(FINISHED)
                return None
        is_awaited, self._is_awaited = self._is_awaited, False
        self._route.notify(hurry=is_awaited or self.stage is not stage)
        if self.stage is not stage:
            return 0
        return TICK if stage is Stage.RUNNING and self._route.is_settled else _BRIEFLY

    def _each(self, action: Callable[[Channel], None]) -> None:
        if self.stage in (Stage.RUNNING, Stage.DRAINING):
            for channel in self._route.channels:
                action(channel)

    def _put(self, message: Message) -> None:
        for channel in self._route.channels:
            channel.outbox.put(message)

    def _record(self, calls: Calls) -> None:
        self._each(lambda channel: channel.add_calls(calls, self._intake.round))

    def _send_console(self, *, is_last: bool) -> None:
        if console := self._console:
            if is_last:
                self._console = None
                console.close()
            for entry in console.take(everything=is_last):
                self._put(entry)

    def _answer(self, number: int, request: Request) -> None:
        match request:
            case Welcome():
                self.run_id = request.run_id
            case NextSteps():
                self._route.channels[0].continue_from(request.steps)
            case Poll():
                if self.stage is not Stage.LEAVING:
                    self._put(
                        Answer(number, _waits_for_others(), self._stack() if request.wants_stack else "")
                    )
                    self._is_awaited = True
            case _:
                assert_never(request)

    def _stack(self) -> str:
        was_sent, self._has_sent_stack = self._has_sent_stack, True
        return "" if was_sent else f"was here when the run was killed:\n{stacks.main_stack()}"

    def _is_drained(self) -> bool:
        is_failing, waited = self._endings[0] is not None, time.time() - self._finish_began
        has_all = self._intake.buffer.has_given_all_before(self._finish_began)
        if not (has_all or self._deadline.left <= 0 or (is_failing and waited > _GPU_WAIT)):
            return False
        is_waiting = self._route.channels[0].waits_for_next_steps and self._route.may_deliver()
        return not is_waiting or self._deadline.left <= -_OVERTIME / 2

    def _leave(self) -> None:
        with self._warn.on_error("finishing"):
            self._intake.turn(self._record, skip_stuck=True)
            if dropped := self._route.channels[0].dropped_values:
                self._warn(f"this rank dropped {dropped} values in all")
        self.stage = Stage.LEAVING
        if cause := self._endings[0]:
            self._put(cause)
        self._route.channels[0].finish()

    def _close(self) -> None:
        self.stage = Stage.CLOSED
        self._route.close()


def _waits_for_others() -> bool:
    return stacks.is_calling_other_ranks() or has_pending_collective()
