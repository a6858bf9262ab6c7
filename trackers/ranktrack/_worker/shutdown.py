"""How a rank ends: by `finish`, an exit, a signal, or because another tracker replaces this one.

All four do the same. The thread that noticed the end finds out its cause, calls `Shutdown.begin`, which sends
that at once, and then `Shutdown.wait`. Meanwhile the worker's thread goes through `Shutdown._shut_down`,
the whole sequence. Rank 0's coordinator has a sequence of its own, which begins at step 5 of this one.

The waits are the `SHUTDOWN_` entries in the table of timeouts. All lie within one time limit,
RANKTRACK_FINISH_TIMEOUT, except the three kinds of overtime that keep a short limit from losing data.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ranktrack._capture import exits, leaving, signals
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._coordinator.runs.plan import RunPlan
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._model.causes import reading_of
from ranktrack._model.entries import CauseEntry, ConsoleEntry
from ranktrack._model.outcome import SIGNALS_TOGETHER
from ranktrack._model.records import Status
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Deadline, start_thread, wait_until
from ranktrack._worker.causes import CauseFinder, cause_under_way, completed
from ranktrack._worker.connection import RankZero
from ranktrack._worker.worker import FINISHED, Worker

_watched: list[Shutdown] = []
"""An exit or a signal ends these trackers. The list keeps them alive even if the program has dropped them."""
_exit_hook: exits.ExitHook | None = None


@dataclasses.dataclass(frozen=True)
class Handover:
    """What a deferred tracker leaves to the one that replaces it. At most one field is set."""

    pending_run: RunWriter | None = None
    """This is its run, still open, if nothing was logged into it."""
    plan: RunPlan | None = None
    """This is the run that it has finished, for the next tracker to continue."""
    printed: Sequence[ConsoleEntry] = ()
    """This is the output that no run has kept."""


class Shutdown:
    """Ends one worker. It owns the time limit, and sends the causes for which this rank ends.

    The public methods are for the user's threads, exit hooks and the signal watcher. They take no lock, and
    may be called again while a shutdown is under way, as when a signal comes during `finish`.
    """

    def __init__(self, worker: Worker) -> None:
        """From now on, an exit or a signal ends `worker` too."""
        self.worker = worker
        self.cause_finder = CauseFinder(worker.session.intake)
        self.ignores_causes_after = math.inf
        """A failure or signal after this time does not change the run's status."""
        self._warn = worker.session.warn
        self._before_finish = worker.settings.before_finish
        self._has_failed_or_was_killed = False
        self._reported: str | None = None
        self._deadline = Deadline()
        self._coordinator: Coordinator | None = None  # From step 5 on, it keeps the time on rank 0.
        self._began_at = math.inf
        self._bulk_sent = 0
        self._bulk_sent_at = 0.0
        self._steps = self._shut_down()
        _watch(self)

    @property
    def has_peers(self) -> bool:
        return (self.worker.session.placement.world_size or 1) > 1

    def _shut_down(self) -> Iterator[float]:
        """Ends this rank's part of the run. It runs on the worker's thread.

        At each `yield` the worker sleeps for that many seconds, and then runs one ordinary tick, in which it
        sends what was logged and answers rank 0. An error in one step is a warning, and the rest still run.
        """
        worker = self.worker
        connection = worker.connection
        self._began_at = time.time()
        self._bulk_sent = worker.records.bulk_sent

        # 1. A process that still waits for its group now decides whether it has a run of its own.
        with self._warn.on_error("connecting to rank 0"):
            connection.stop_waiting_for_group(has_failed=self._has_failed_or_was_killed)
            worker.follow_latest_run()

        # 2. The collectors stop, and give their last lines of output and their last heartbeat.
        with self._warn.on_error("capturing the console"):
            for message in worker.collectors.stop():
                connection.put(message)
        connection.flush_soon()
        yield 0

        # 3. The ticks drain what was logged, for as long as more can be expected to get out.
        with self._warn.on_error("finishing"):
            while self._has_time_to_drain():
                # The other ranks can reach the run only once it is open.
                is_busy = self._is_run_opening() or self._is_sending_bulk()
                if not (is_busy or self._is_waiting_for_gpu() or self._is_waiting_for_steps()):
                    break
                yield timeouts.WORKER_BUSY_TICK

        # 4. Whatever is left is sent if it is ready, and otherwise given up with a warning.
        with self._warn.on_error("finishing"):
            worker.take_in_metrics(skip_stuck=True)
            worker.records.send_last()
            if connection.channel.dropped_values:
                self._warn(f"this rank dropped {connection.channel.dropped_values} values in all")
            if connection.rank_zero is RankZero.LOCAL:  # It warns now, so that the run's log has it.
                connection.warn_if_not_reduced()

        # 5. `Finished` goes out. On rank 0, the coordinator gets the time that is left, and `Finished`
        # begins its own shutdown: it waits for the other ranks, and then for the backends.
        with self._warn.on_error("finishing"):
            self._pass_time_limit_to_coordinator()
            connection.finish()
        connection.flush_soon()
        yield 0

        # 6. Rank 0 waits until its coordinator has ended, and any other rank until rank 0 has all it sent.
        with self._warn.on_error("finishing"):
            while self._is_waiting_for_coordinator() or self._is_waiting_for_confirmation():
                yield timeouts.WORKER_BUSY_TICK

        # 7. The connection closes. A goodbye is tried even if no time is left, since rank 0 waits for it.
        with self._warn.on_error("finishing"):
            goodbye_time = min(self._seconds_left, timeouts.SHUTDOWN_GOODBYE)
            connection.close(max(goodbye_time, timeouts.STORE_THREAD_STOP))
            connection.warn_if_not_reduced()
        yield 0

        # 8. The worker's thread ends, and `wait` returns. `all_reduce` goes on working without it.
        worker.session.intake.detach(FINISHED)

    # The threads that notice the end call these.

    def finish(self, status: Status | None, error: BaseException | None, *, may_be_old: bool = False) -> None:
        """Shuts down, and waits for that. The arguments are as for `CauseFinder.find`."""
        if not self.worker.is_finishing:
            if error and status != "finished" and (not may_be_old or leaving.is_leaving(error)):
                leaving.print_early(error, has_peers=self.has_peers)
            self.worker.records.report_dropped()
            self.begin(self.cause_finder.find(status, error, may_be_old=may_be_old))
        self.wait()
        _unwatch(self)

    def finish_for_replacement(self) -> Handover:
        """Shuts a deferred tracker down, and returns what the next tracker can take over from it."""
        connection = self.worker.connection
        connection.note_replacement()
        if not (connection.is_used or connection.rank_zero.is_reachable):
            self._shorten_limit(timeouts.SHUTDOWN_LIMIT_WHEN_REPLACED)
        self.finish("finished", None)

        writer = self.worker.run_writer
        if writer and connection.coordinator and connection.coordinator.is_handed_over:
            return Handover(pending_run=writer)
        if writer:
            return Handover(plan=dataclasses.replace(writer.plan, run_id=writer.folder.name))
        unconfirmed = connection.channel.outbox.unconfirmed()
        return Handover(printed=[message for message in unconfirmed if isinstance(message, ConsoleEntry)])

    def begin(self, cause: CauseEntry | None) -> None:
        """Lets the program log its last, and requests the shutdown. It is for a thread of the user's."""
        self.report(cause)
        self._call_before_finish()
        if cause is None:
            self.worker.session.consistency.after_training()
        self.worker.session.phases.collect()  # Only a thread of the user's may ask a GPU for their times.
        self.request(cause)

    def begin_abruptly(self, cause: CauseEntry) -> None:
        """Like `begin`, for a process that may be stuck: `before_finish` gets a thread and a time limit."""
        self.report(cause)
        if self._before_finish:
            with contextlib.suppress(RuntimeError):  # No thread is to be had.
                thread = threading.Thread(target=self._call_before_finish, daemon=True)
                thread.start()
                thread.join(timeouts.SHUTDOWN_BEFORE_FINISH)
        self.request(cause)

    def begin_aborting(self, cause: CauseEntry, seconds: float) -> None:
        """Like `begin_abruptly`, within `seconds`, for a job that `abort_on` ends.

        Rank 0 has the cause already, and whatever goes wrong from now on follows from it. So none is sent.
        """
        self.ignores_causes_after = -math.inf
        self._has_failed_or_was_killed = True
        self._shorten_limit(seconds)
        self.begin_abruptly(cause)

    def report(self, cause: CauseEntry | None) -> None:
        """Sends a cause before anything waits, since the process may have only moments left."""
        if cause is None or cause.text == self._reported:
            return
        # An error counts from when it ends the program, however long before that it was raised.
        if (cause.time if cause.status == "killed" else time.time()) <= self.ignores_causes_after:
            self._reported = cause.text
            self._has_failed_or_was_killed = True
            with self._warn.on_error("describing the end"):
                cause = completed(cause)
            self.worker.send(cause)
            self.worker.session.intake.post(self.worker.connection.flush_soon)

    def request(self, cause: CauseEntry | None) -> None:
        """Starts the clock and `_shut_down`, and returns at once. `cause` is None if all is well."""
        limit = self.worker.settings.finish_timeout
        if cause and cause.status == "killed":
            limit = min(limit, timeouts.SHUTDOWN_LIMIT_AFTER_SIGNAL)
        self._shorten_limit(limit)
        self.worker.begin_finishing(self._steps)

    def wait(self) -> None:
        """Waits until the worker has ended or has used up its overtime, and then lets go of the store."""
        worker = self.worker

        def is_over() -> bool:
            worker.session.intake.buffer.check_device()  # Only the thread that logged may ask the GPU.
            return worker.has_ended or self._seconds_left < -timeouts.SHUTDOWN_OVERTIME_FOR_WORKER

        try:
            worker.wait_until(is_over)
        except KeyboardInterrupt:
            self._shorten_limit(0)
            raise
        worker.release()

    def _call_before_finish(self) -> None:
        before_finish = self._before_finish
        self._before_finish = None
        try:
            if before_finish:
                before_finish()
        except Exception as error:
            self._warn(f"before_finish raised {error!r}")

    # These keep the time limit. It is the worker's until step 5, and on rank 0 the coordinator's after that.

    @property
    def _seconds_left(self) -> float:
        return self._coordinator.seconds_left if self._coordinator else self._deadline.left

    def _shorten_limit(self, seconds: float) -> None:
        self._deadline.shorten_to(seconds)
        if self._coordinator:
            self._coordinator.limit_shutdown(seconds, seconds)

    def _pass_time_limit_to_coordinator(self) -> None:
        self._coordinator = self.worker.connection.coordinator
        if self._coordinator:
            # However long the last tick took, the coordinator gets its part of the overtime.
            seconds_left = max(self._deadline.left, -timeouts.SHUTDOWN_OVERTIME_TO_DRAIN)
            self._coordinator.limit_shutdown(seconds_left, self._deadline.limit)

    def _has_time_to_drain(self) -> bool:
        """Returns whether step 3 may go on. The limit is for waiting, so time spent on work is given back."""
        connection = self.worker.connection
        bulk_sent = self.worker.records.bulk_sent
        if bulk_sent > self._bulk_sent and not self._has_failed_or_was_killed:
            self._deadline.restart()
            self._bulk_sent_at = time.time()
        self._bulk_sent = bulk_sent
        is_reading_history = connection.rank_zero is RankZero.LOCAL and connection.channel.is_holding
        if is_reading_history and self._seconds_taken < timeouts.SHUTDOWN_LIMIT_AFTER_SIGNAL:
            self._deadline.extend_to_now()
        return self._deadline.left > -timeouts.SHUTDOWN_OVERTIME_TO_DRAIN

    # These are what steps 3 and 6 wait for.

    def _is_run_opening(self) -> bool:
        connection = self.worker.connection
        return connection.rank_zero is RankZero.LOCAL and not connection.channel.is_welcomed

    def _is_sending_bulk(self) -> bool:
        """Returns whether rows or files are left. If they do not move, they get half of the time limit."""
        records = self.worker.records
        limit = self.worker.settings.finish_timeout
        if self._has_failed_or_was_killed:
            limit = min(limit, timeouts.SHUTDOWN_LIMIT_AFTER_SIGNAL)
        has_bulk = records.is_behind or (records.has_files and self._may_hear_from_rank_zero())
        return has_bulk and time.time() - max(self._began_at, self._bulk_sent_at) < limit / 2

    def _is_waiting_for_gpu(self) -> bool:
        if self._has_failed_or_was_killed and self._seconds_taken > timeouts.SHUTDOWN_GPU_AFTER_FAULT:
            return False
        has_all_values = self.worker.session.intake.buffer.has_taken_all_before(self._began_at)
        return not has_all_values or self.worker.records.waits_for_gpu

    def _is_waiting_for_steps(self) -> bool:
        """Returns whether values are held until rank 0 says where a resumed run's automatic steps go on."""
        return self.worker.connection.channel.waits_for_next_steps and self._may_hear_from_rank_zero()

    def _is_waiting_for_coordinator(self) -> bool:
        is_running_here = self.worker.connection.rank_zero is RankZero.LOCAL
        return is_running_here and self._seconds_left > -timeouts.SHUTDOWN_OVERTIME_FOR_COORDINATOR

    def _is_waiting_for_confirmation(self) -> bool:
        outbox = self.worker.connection.channel.outbox
        return outbox.confirmed < outbox.end and self._seconds_left > 0 and self._may_hear_from_rank_zero()

    def _may_hear_from_rank_zero(self) -> bool:
        rank_zero = self.worker.connection.rank_zero
        if rank_zero is RankZero.UNSEEN or (
            rank_zero is RankZero.EXPECTED and self._has_failed_or_was_killed
        ):
            return self._seconds_taken < timeouts.SHUTDOWN_UNSEEN_RANK_ZERO
        return rank_zero is not RankZero.GONE and not self.worker.connection.rank_zero_has_died

    @property
    def _seconds_taken(self) -> float:
        return time.time() - self._began_at


def watched() -> list[Shutdown]:
    """Returns the shutdowns of this process's trackers, except those whose `finish` has returned."""
    return list(_watched)


def forget_in_child() -> None:
    """Keeps a forked child's exit from ending its parent's trackers."""
    _watched.clear()
    _cancel_exit_hook()


def _on_signal(cause: CauseEntry) -> None:
    """Ends all trackers before a signal kills the process. One that the program handles is only reported."""
    shutdowns = watched()
    # The program's handler may have run already, and an exit may be its answer to this very signal.
    interrupted = cause_under_way(with_exit=not cause.handled)
    if any(shutdown.has_peers and shutdown.cause_finder.has_lost_sibling() for shutdown in shutdowns):
        cause = replace(cause, suspects=())
    if interrupted:  # It was raised before the signal, also if it is seen only now.
        interrupted = replace(interrupted, time=min(interrupted.time, math.nextafter(cause.time, 0)))
    if cause.handled:
        for shutdown in shutdowns:
            shutdown.cause_finder.note_handled(cause, interrupted)
            shutdown.worker.report_signal(cause)
        return
    for shutdown in shutdowns:
        shutdown.report(interrupted)
        shutdown.begin_abruptly(cause)
    _wait_for_all(shutdowns)
    # The launcher answers this death with SIGTERM for all. Only a gap tells that from a signal to all.
    if not interrupted and any(shutdown.has_peers for shutdown in shutdowns):
        wait_until(lambda: time.time() > cause.time + SIGNALS_TOGETHER, SIGNALS_TOGETHER)


def _on_exit(error: BaseException | None, is_urgent: bool) -> None:
    """Ends all trackers as the process exits. An urgent exit is `os._exit` with a status other than 0."""
    shutdowns = watched()
    for shutdown in shutdowns:
        cause = shutdown.cause_finder.find(None, error, at_exit=True)
        if is_urgent and cause:
            shutdown.begin_abruptly(cause)
        else:
            shutdown.begin(cause)
    if is_urgent:  # Once rank 0 has the cause, the uploaders can do the rest.
        waiting = start_thread("exit", lambda: _wait_for_all(shutdowns))
        wait_until(lambda: not waiting.is_alive(), timeouts.SHUTDOWN_URGENT_EXIT)
    else:
        _wait_for_all(shutdowns)
    _watched.clear()
    signals.wait_if_dying()


def _report_cuda_error() -> None:
    """Reports an uncaught CUDA error before threads are joined and exit hooks run, which may be too late."""
    cause = None if exits.is_interactive() else exits.cause_of(getattr(sys, "last_value", None))
    if cause and reading_of(cause).reason == "cuda_error":
        for shutdown in watched():
            shutdown.report(cause)


@functools.cache
def _watch_uncaught_errors() -> None:
    exits.before_threads_are_joined(_report_cuda_error)


def _wait_for_all(shutdowns: list[Shutdown]) -> None:
    """Waits for shutdowns that have all begun, so that their time limits run side by side."""
    for shutdown in shutdowns:
        shutdown.wait()


def _watch(shutdown: Shutdown) -> None:
    global _exit_hook
    _watched.append(shutdown)
    _exit_hook = _exit_hook or exits.ExitHook(_on_exit)
    _watch_uncaught_errors()
    warn = shutdown.worker.session.warn
    with warn.on_error("watching for signals"):
        signals.watch(_on_signal, warn)


def _unwatch(shutdown: Shutdown) -> None:
    """Forgets a tracker. After the last one, signals and exits are as they were without ranktrack."""
    if shutdown in _watched:
        _watched.remove(shutdown)
    if not _watched:
        signals.unwatch(_on_signal)
        _cancel_exit_hook()


def _cancel_exit_hook() -> None:
    global _exit_hook
    hook = _exit_hook
    _exit_hook = None
    if hook:
        hook.cancel()
