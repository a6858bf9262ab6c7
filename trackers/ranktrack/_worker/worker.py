"""The background thread of every rank, which sends what is logged and answers rank 0.

The user's threads leave their work in two places: metrics in the intake's buffer, and records that are slow
to make in the record queue. Once a tick, the worker takes both, adds what the collectors have
captured, and puts it all into its connection. `Worker._tick` shows that order, and `shutdown.py` the end.

Only the worker's thread touches the connection and the step counters, so a signal handler can never find
them half changed. Other threads have it act for them through the intake's `post` and `call`, which also
keeps their request in order with the values that were logged before it.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ranktrack._capture import exits, leaving, stacks
from ranktrack._coordinator.runs.plan import Planner
from ranktrack._coordinator.runs.runs import Runs
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._diagnosis.evidence.collectives import has_pending_collective
from ranktrack._journal import files
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import ArtifactEntry, CauseEntry, ConsoleEntry
from ranktrack._model.messages import LookUp, Message, NewRun, Poll, PollAnswer, Welcome, encode
from ranktrack._model.records import TrackerError
from ranktrack._model.run_config import RunConfig
from ranktrack._model.text import cut, encodable
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop, wait_until
from ranktrack._transport import obituaries
from ranktrack._worker.causes import cause_under_way, completed
from ranktrack._worker.collectors import Collectors
from ranktrack._worker.connection import Connection, RankZero
from ranktrack._worker.metrics.calls import Calls
from ranktrack._worker.record_queue import OutgoingFile, QueuedMedia, RecordQueue
from ranktrack._worker.sentinel.link import Link
from ranktrack._worker.session import Session
from ranktrack._worker.settings import Settings

FINISHED = "this tracker has finished, so what is logged now is not stored"

_MAX_WARNING_LENGTH = 10_000
_SENTINEL_INTERVAL = 10.0
"""Once the run is known, the sentinel's orders seldom change, and are renewed only this often."""
_MOST_RUNS_DELIVERING = 4
"""`start_run` waits while more runs than this still upload, since each has a process for each backend."""


class Worker:
    """Owns one rank's thread, its connection, its collectors and its record queue.

    A tracker in disabled mode has no worker. Any thread may call the public methods, except where they say
    otherwise.
    """

    def __init__(
        self,
        session: Session,
        settings: Settings,
        planner: Planner,
        run_id: str | None,
        taken_over: RunWriter | None,
    ) -> None:
        """Starts the thread. On a known rank 0 it opens the run first, and raises `TrackerError` if it fails.

        `run_id` stands in until rank 0 has told the id. `taken_over` is a replaced tracker's pending run.
        """
        self.session = session
        self.settings = settings
        self.connection = Connection(session, settings, planner, taken_over)
        self.collectors = Collectors(session, settings, self.connection)
        self.records = RecordQueue(self.connection, session.warn)
        self._intake = session.intake
        self._warn = session.warn
        self._planner = planner
        self._expected_run_id = run_id
        self._staging = files.Staging()
        self._shutdown_steps: Iterator[float] | None = None
        self._has_sent_stack = False
        self._has_released_held_values = False
        self._unconfirmed_flush = 0  # The outbox ended at this offset when a flush last timed out.
        self._loop = Loop("worker", self._tick, session.warn)

        self._sentinel: Link | None = None
        self._sentinels_welcome: Welcome | None = None
        self._sentinel_due = 0.0
        if settings.diagnose:
            with contextlib.suppress(OSError, AttributeError):  # It needs Linux, and room for a process.
                has_peers = session.placement.expects_others
                self._sentinel = Link(settings, self.connection.channel.join, has_peers=has_peers)
                self.connection.on_cause = self._sentinel.note_cause
                self._update_sentinel()

        session.warn.copy_to(self._log_warning)
        self._intake.attach(self._loop)
        self._loop.start()
        if settings.diagnose:
            session.consistency.attach(self.records.add_call)

    # The worker's thread runs these.

    def _tick(self) -> float | None:
        """Passes on all that is new. Returns the seconds until the next tick, or None after the last."""
        shutdown_steps = self._shutdown_steps
        requests = []
        leaving.note_errors()
        with self._warn.on_error("connecting to rank 0"):
            requests = self.connection.update()
            self._write_card()
            welcome = self.connection.channel.welcome
            is_settled = welcome and welcome is self._sentinels_welcome and shutdown_steps is None
            if not is_settled or time.monotonic() > self._sentinel_due:
                self._sentinels_welcome = welcome if self.collectors.beacon else None
                self._update_sentinel()
        if shutdown_steps is None:
            with self._warn.on_error("capturing the console"):
                for message in self.collectors.take():
                    self.connection.put(message)
        self.take_in_metrics()
        self._send_steps(at_once=shutdown_steps is not None)
        self._send_queued_records()
        for number, request in requests:
            with self._warn.on_error("answering rank 0"):
                if isinstance(request, Poll):
                    self._answer_poll(number, request)
                else:
                    self.collectors.ask(request)

        pause: float | None
        if shutdown_steps is None:
            self.follow_latest_run()
            is_busy = self.records.is_behind or self.connection.is_looking_for_group
            pause = timeouts.WORKER_BUSY_TICK if is_busy else timeouts.WORKER_TICK
        else:
            pause = next(shutdown_steps, None)
        if pause is not None:
            self.connection.notify()
        return pause

    def _write_card(self) -> None:
        """Writes the rank's card, once there is a store and the observer has made the beacon."""
        cards = self.connection.cards
        if cards and not cards.is_written:
            beacon = self.collectors.beacon
            if beacon or not self.settings.diagnose:
                runs = self._runs
                self.connection.write_card(beacon, runs.latest.folder if runs else None)

    def _update_sentinel(self) -> None:
        """Tells the sentinel where this rank's cause would have to go."""
        if not self._sentinel:
            return
        self._sentinel_due = time.monotonic() + _SENTINEL_INTERVAL
        connection = self.connection
        placement = self.session.placement
        writer = self.run_writer
        welcome = connection.channel.welcome
        place = (welcome.folder, welcome.attempt) if welcome else (b"", 0.0)
        if writer:
            place = os.fsencode(writer.folder), writer.began
        rank = 0 if connection.has_run else placement.rank or 0
        outbox = connection.channel.outbox
        has_told_all = connection.has_finished and outbox.confirmed >= outbox.end
        source = placement.store_source()
        store = None
        if rank and isinstance(source, tuple) and not has_told_all:
            host, port = source
            store = host, port, f"{self.session.store_prefix}/{obituaries.key()}"
        is_observed = self._loop.has_thread and not self.is_finishing
        self._sentinel.update(rank, *place, store, self.collectors.beacon if is_observed else None)

    def take_in_metrics(self, *, skip_stuck: bool = False) -> None:
        """Sends the buffered metrics, and then does the posted tasks. It is only for the worker's thread."""
        self._intake.tick(self._send_calls, skip_stuck=skip_stuck)

    def follow_latest_run(self) -> None:
        """Enters a run that another rank has started. It is only for the worker's thread."""
        if not self.records.is_behind and self.connection.channel.follow():
            if self.collectors.steps:
                self.collectors.steps.begin_run()
            self.connection.flush_soon()

    def start_round(self) -> None:
        """Tells rank 0 that an `all_reduce` has returned. It is only for the worker's thread."""
        for channel in self.connection.channels:
            channel.start_round(self._intake.round)

    def _send_calls(self, calls: Calls, is_dropped: bool) -> None:
        for channel in self.connection.channels:
            channel.add_calls(calls, self._intake.round, is_dropped=is_dropped)
        self.collectors.note_calls(calls)

    def _send_steps(self, *, at_once: bool) -> None:
        if self.collectors.steps:
            with self._warn.on_error("watching the training loop"):
                self.collectors.steps.send(at_once=at_once)

    def _send_queued_records(self) -> None:
        self.connection.send_new_secrets()
        self.records.send()
        if self.records.is_behind:
            self.connection.flush_soon()

    def _answer_poll(self, number: int, poll: Poll) -> None:
        """Answers the question that rank 0 asks while it shuts down. After a failure it wants a stack."""
        is_interrupted = poll.wants_stack and not self.is_finishing
        if is_interrupted and not self._has_released_held_values:
            # The launcher is about to end this rank, so what a tap holds back must get out now.
            self._has_released_held_values = True
            exits.release_held_values()
            self.take_in_metrics()
        if self.connection.has_finished:
            return
        self._send_steps(at_once=True)
        stack = ""
        if is_interrupted and not self._has_sent_stack:
            self._has_sent_stack = True
            stack = f"was here when the run ended:\n{stacks.main_stack()}"
            cause = cause_under_way()
            if cause:  # The run is about to be closed, and this may be why the others have failed.
                self.connection.put(completed(cause))
        self.connection.put(PollAnswer(number, _waits_for_other_ranks(), stack))
        self.connection.flush_soon()

    # These log what is not a metric.

    def accepts(self, *, any_rank: bool) -> bool:
        """Returns whether what is logged now counts, or may turn out to. Otherwise only rank 0's does."""
        if not (any_rank or self.connection.may_have_run):
            return False
        if self.is_finishing:
            self._warn(FINISHED)
            return False
        self.connection.note_use()
        return True

    def send(self, message: Message, *, any_rank: bool = True) -> None:
        """Sends a message, after the metrics that were logged so far.

        With `any_rank=False` it counts only if this process has the run, as rank 0 or as a rank that is
        alone.
        """
        if isinstance(message, CauseEntry):  # The rank may not live to see the worker's next tick.
            self.connection.on_cause(message)
        self._intake.post(lambda: self.connection.put(message, any_rank=any_rank))

    def warn_if_rank_zero(self, text: str) -> None:
        """Warns now or later, if this process has the run or turns out to have it."""
        self._intake.post(lambda: self.connection.warn_if_rank_zero(text))

    def store_file(self, name: str, write: Callable[[Path], object]) -> str | None:
        """Has `write` make a file on rank 0's disk. Returns the path for its entry, or None if that fails."""
        self.wait_for_run()
        # Before its first `start_run`, rank 0 is in whichever run is the latest when the entry arrives.
        is_run_certain = not self.settings.defer or self.connection.channel.starts
        writer = self.run_writer if is_run_certain else None
        try:
            return (writer or self._staging).store_file(name, write)
        except OSError as error:
            self._warn_of_lost_file(name, error)
            return None

    def send_file(
        self, name: str, write: Callable[[Path], object], record: ArtifactEntry | QueuedMedia
    ) -> None:
        """Has `write` make a file on a rank other than 0. The worker sends it in chunks, then `record`."""
        try:
            copy = Path(self._staging.store_file(name, write))
        except OSError as error:
            self._warn_of_lost_file(name, error)
            return
        self.connection.note_result()
        self.records.add_file(OutgoingFile(name, copy, record))
        self._loop.wake()

    def _warn_of_lost_file(self, name: str, error: OSError) -> None:
        self._warn(f"could not keep {name!r}: {error}. Training goes on", f"keep {name!r}")

    def _log_warning(self, line: str) -> None:
        """Copies one of ranktrack's own warnings into the run's log."""
        line = encodable(cut(line, _MAX_WARNING_LENGTH))
        coordinator = self.connection.coordinator
        if coordinator:
            coordinator.add_warning(line)
        else:
            self.send(ConsoleEntry("stderr", line + "\n", time.time()))

    # These put a mark between the metrics that were logged so far and the later ones.

    def end_points(self) -> None:
        """Completes this rank's part of its open points. It first waits for values that are on a GPU."""
        asked_at = time.time()

        def has_all_values() -> bool:
            return self._intake.call(lambda: self._intake.buffer.has_taken_all_before(asked_at))

        wait_until(has_all_values, timeouts.WORKER_GPU_VALUES)
        self._intake.call(lambda: self._let_points_complete(ends_points=True))

    def rewind(self, step: int) -> None:
        """Abandons what earlier attempts logged beyond `step`.

        It waits for the worker's tick, since that tick could otherwise send later metrics first.
        """

        def rewind() -> None:
            for channel in self.connection.channels:
                channel.rewind(step)
            self.connection.flush_soon()

        self._intake.call(rewind)

    def flush(self) -> None:
        """Lets this rank's open points be delivered, and waits briefly for rank 0 to have all so far."""
        self._intake.post(lambda: self._let_points_complete(ends_points=False))
        self.wait_for_confirmation()

    def report_signal(self, cause: CauseEntry) -> None:
        """Tells rank 0 of a signal that the program handles. The points stay open, since it may go on."""
        self._has_sent_stack = True  # The cause holds the stack.
        self.send(cause)
        self.wait_for_confirmation()

    def _let_points_complete(self, *, ends_points: bool) -> None:
        for channel in self.connection.channels:
            channel.let_points_complete(ends_points=ends_points)

    def wait_for_confirmation(self) -> None:
        """Sends all that was logged, and waits until rank 0 has it.

        It does not wait while rank 0 has yet to confirm the last flush, or a loop that flushes in every step
        would crawl whenever rank 0 is out of reach.
        """
        if self.is_finishing:
            return
        channel = self.connection.channel
        end = time.monotonic()
        if channel.outbox.confirmed >= self._unconfirmed_flush:
            end += timeouts.WORKER_FLUSH

        def wait_for(condition: Callable[[], bool]) -> bool:
            return self.wait_until(
                lambda: condition() or self.is_finishing or self.connection.rank_zero is RankZero.GONE,
                end - time.monotonic(),
            )

        def has_sent_all() -> bool:
            return not (channel.is_holding or self.records.is_behind)

        def send_now() -> int:
            self.connection.flush_soon()
            self._send_steps(at_once=True)
            self._send_queued_records()
            for each in self.connection.channels:
                each.write_now()
            return channel.outbox.end

        target = self._intake.call(send_now)
        if not has_sent_all():
            wait_for(has_sent_all)
            target = self._intake.call(send_now)
        is_confirmed = wait_for(lambda: channel.outbox.confirmed >= target and not channel.is_holding)
        self._unconfirmed_flush = 0 if is_confirmed else target

    # These tell which run this rank is in, and move it to the next.

    @property
    def run_writer(self) -> RunWriter | None:
        """The writer of this rank's run, if the run is in this process and is open."""
        runs = self._runs
        return runs.writer_of_rank_zero(self.connection.channel.starts) if runs else None

    def known_run(self) -> tuple[str | None, Path | None]:
        """Returns the run's id and, on rank 0, its folder, as far as they are known yet."""
        writer = self.run_writer
        if writer:
            return writer.run_id, writer.folder
        welcome = self.connection.channel.welcome
        return (welcome.run_id if welcome else self._expected_run_id), None

    def urls(self) -> dict[str, str]:
        run = self.run_writer or self.connection.channel.welcome
        return dict(run.urls) if run else {}

    def wait_until_known(self) -> None:
        """Waits briefly for the rank's card to reach the store, if the process is in a group with others."""
        placement = self.session.placement
        placement.update()
        if not (placement.group and placement.store_source() is not None and self._loop.has_thread):
            return

        def is_known() -> bool:
            cards = self.connection.cards
            if not (cards and cards.is_written):
                self._loop.wake()
            return self.is_finishing or (cards is not None and cards.is_known)

        wait_until(is_known, timeouts.STORE_CARD)

    def wait_for_run(self) -> None:
        """Waits on rank 0 until the run is open. It may not be, if the rank has only just become known."""

        def has_opened_or_failed() -> bool:
            coordinator = self.connection.coordinator
            if not (coordinator and coordinator.has_tried_to_open):
                return False
            if not coordinator.runs or coordinator.has_ended:
                return True
            writer = self.run_writer
            return writer is not None and (self.settings.defer or not writer.is_pending)

        if self.session.find_rank() != 0:
            return
        if not (has_opened_or_failed() or self.connection.rank_zero is RankZero.GONE):
            self._intake.wake()
            self.wait_until(has_opened_or_failed, timeouts.WORKER_RUN_OPENING)

    def look_up(self, config: RunConfig, up_to_step: int | None) -> EarlierRun | None:
        """Returns what the run that `start_run(config)` would give holds from before, if anything.

        It asks the coordinator. Without one, it reads the runs folder that this process sees.
        """
        runs_before = self.connection.channel.starts
        # A whole tick connects a rank whose group has only just formed. The first call may be answered by a
        # tick that had begun already, so it takes two.
        self._intake.call(lambda: None)
        self._intake.call(lambda: None)
        if self._can_reach_run():
            question = hashlib.sha256(encode([runs_before, config, up_to_step])).hexdigest()

            def ask() -> None:
                self.connection.channel.put(LookUp(config, up_to_step, question))
                self.connection.flush_soon()

            self._intake.post(ask)
            self.wait_until(
                lambda: question in self.connection.channel.look_up_answers or not self._can_reach_run(),
                timeouts.WORKER_RUN_OPENING,
            )
            answer = self.connection.channel.look_up_answers.get(question)
            if answer:
                return answer.earlier
        with contextlib.suppress(TrackerError):  # `start_run` reports what cannot be planned.
            return self._planner.plan(runs_before, config).read_earlier(up_to_step)
        return None

    def start_run(self, message: NewRun) -> None:
        """Names this rank's first run, or moves it to its next, and waits briefly for that run's id."""
        runs_before = self.connection.channel.starts
        if runs_before:
            self.session.placement.stop_waiting_for_group()  # The run that ends has to be somebody's.
            self._send_all_of_last_run()

        def start() -> None:
            if runs_before:
                self.collectors.report_origin_now()
            if runs_before and self.collectors.steps:
                self._send_steps(at_once=True)
                self.collectors.steps.begin_run()
            for channel in self.connection.channels:
                channel.start_run(message)
            self.connection.flush_soon()

        self._intake.call(start)
        if message.config.run_id or runs_before:
            self._expected_run_id = message.config.run_id
        self.wait_for_run()
        if not self._can_reach_run():
            with contextlib.suppress(TrackerError):
                self._expected_run_id = self._planner.plan(runs_before, message.config).public_id

        self.wait_until(self._have_others_followed, timeouts.WORKER_WELCOME)
        if runs_before and self.connection.knows_rank_zero:
            self.wait_until(
                lambda: self._have_others_followed() or self.is_finishing, timeouts.WORKER_FOLLOWERS
            )
        runs = self._runs
        if runs:
            self.wait_until(lambda: self._has_caught_up(runs), self.settings.finish_timeout)
        self._update_sentinel()  # The run's folder may have been renamed.

    def _send_all_of_last_run(self) -> None:
        """Waits until all that was logged is in the outbox, so that none of it gets into the next run."""
        channel = self.connection.channel

        def has_sent_all() -> bool:
            self._intake.call(self._send_queued_records)
            waits_for_steps = channel.waits_for_next_steps and self.connection.rank_zero is not RankZero.GONE
            return not (waits_for_steps or self.records.is_behind or self.records.waits_for_gpu)

        self.end_points()
        bulk_sent = None
        while bulk_sent != self.records.bulk_sent:  # Rows and files are waited for as long as they move.
            bulk_sent = self.records.bulk_sent
            wait_until(has_sent_all, timeouts.WORKER_GPU_VALUES)

    def _have_others_followed(self) -> bool:
        """Returns whether the ranks that never call `start_run` are in this rank's run, or cannot be."""
        welcome = self.connection.channel.welcome
        return not self._can_reach_run() or (welcome is not None and welcome.is_followed)

    def _has_caught_up(self, runs: Runs) -> bool:
        """Returns whether rank 0's new run is committed, and few enough of the earlier ones still upload."""
        writer = self.run_writer
        # A run stays pending while an earlier one with its id is being closed.
        is_committed = writer is not None and not writer.is_pending
        return (is_committed and runs.delivering <= _MOST_RUNS_DELIVERING) or self.is_finishing

    def _can_reach_run(self) -> bool:
        """Returns whether this process has its run, or is in a group with the rank 0 that has it."""
        placement = self.session.placement
        placement.update()
        has_way = placement.rank == 0 or self.connection.is_alone or placement.group is not None
        return has_way and self.connection.rank_zero is not RankZero.GONE

    @property
    def _runs(self) -> Runs | None:
        coordinator = self.connection.coordinator
        return coordinator.runs if coordinator else None

    # `shutdown.py` uses these.

    @property
    def is_finishing(self) -> bool:
        """Whether a shutdown has been requested. It stays true after the end."""
        return self._shutdown_steps is not None

    @property
    def has_ended(self) -> bool:
        return self._loop.has_ended

    def begin_finishing(self, steps: Iterator[float]) -> None:
        """Accepts no more records, and advances `steps` after each tick. The thread ends when they do."""
        self._shutdown_steps = steps
        self.records.close()
        self._loop.wake()

    def wait_until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        """Waits for the worker to bring about `condition`, and runs its ticks if it has no thread."""
        return self._loop.wait_until(condition, timeout)

    def release(self) -> None:
        """Reports what was dropped, deletes the copies of files, and lets go of the store."""
        self.records.report_dropped()
        self._staging.close()
        if self._sentinel:
            self._sentinel.close()
        self.session.release()


def _waits_for_other_ranks() -> bool:
    """Returns whether this rank is inside a collective, or has one queued on its GPU."""
    return stacks.is_calling_other_ranks() or has_pending_collective()
