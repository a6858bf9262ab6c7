"""The uploader, which delivers one run to one backend.

A run has the training's journal, and one for each attached process. Whichever process has started the
uploader, it delivers them all. `deliver` opens the backend and runs an `Uploader`, which repeats two steps
until that process has ended:

1. It gives the `Sender` of each journal a turn (`sender.py`).
2. From time to time it flushes the backend. If that confirms the writes, it saves a `Cursor`, from which the
   next uploader would go on. A cursor is saved only after the backend has confirmed all that was answered
   when that cursor was taken.

The run is closed with the training's status, whatever has become of the others.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ranktrack._delivery import cursors
from ranktrack._delivery.axes import AxisSteps
from ranktrack._delivery.cursors import (
    POINT,
    Cursor,
)
from ranktrack._delivery.destination import (
    BackendLostData,
    Destination,
    GaveUp,
    Retrier,
)
from ranktrack._delivery.feed import Feed, FolderMoved
from ranktrack._delivery.reports import (
    GaveWay,
    Handed,
    Reporter,
    UploaderControl,
    UploadTask,
)
from ranktrack._delivery.rewriting import mean_over_steps
from ranktrack._delivery.roles import PartNaming, RoleNames
from ranktrack._delivery.sender import FileThread, Sender
from ranktrack._journal import attached
from ranktrack._journal.lines import JournalReader, damage_note
from ranktrack._model.backend import Backend, Incompatible, KindRefused
from ranktrack._model.records import TrackerError
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import Warnings

FLUSH_AFTER_RECORDS = 100_000
"""A backlog is flushed in parts of this size, since a backend may hold all that is not flushed in memory."""


def deliver(
    task: UploadTask,
    create: Callable[[], Backend],
    control: UploaderControl,
    reporter: Reporter,
    warn: Warnings,
) -> bool:
    """Delivers the task's run to the backend that `create` gives, and returns whether it has all of it.

    This needs a thread or a process to itself, and other threads steer it through `control`. After
    `BackendLostData`, call it again to go on from the saved cursor.
    """
    try:
        with contextlib.ExitStack() as stack:
            uploader = _open(task, create, control, reporter, warn, stack)
            return uploader.run() if uploader else True
    except GaveUp:
        return False
    except (Incompatible, TrackerError) as error:
        reporter.trouble(error, is_final=True)
        return False
    except BackendLostData:
        raise
    except Exception as error:
        reporter.trouble(error)  # An uploader process has no stderr that would show it.
        raise


def _open(
    task: UploadTask,
    create: Callable[[], Backend],
    control: UploaderControl,
    reporter: Reporter,
    warn: Warnings,
    stack: contextlib.ExitStack,
) -> Uploader | None:
    """Opens the journal and the backend, and returns their uploader, or None if nothing is to be sent."""

    retrier = Retrier(control, reporter)
    mean_over_steps(task.backend, task.options)  # A wrong value is reported before anything is created.
    journal = retrier.call(lambda: _open_journal(task.run, reporter))
    stack.callback(journal.close)
    destination = Destination(task, create, journal, retrier, warn)
    stack.callback(destination.unlock)
    destination.lock()
    cursor = destination.load_cursor()
    if not (_has_work(task, journal, cursor) or destination.has_lost_run()):
        return None
    is_training_sent = cursor.status not in ("running", None) and not next(journal.read(cursor.offset), None)
    has_ended = is_training_sent and (task.is_attached or (task.is_sync and cursor.closed))
    cursor = destination.open(cursor, has_ended=has_ended)
    return Uploader(task, journal, cursor, destination, retrier, stack, has_ended=has_ended)


def _open_journal(folder: Path, reporter: Reporter) -> JournalReader:
    return JournalReader(folder, lambda begin, end: reporter.remark(damage_note(folder, begin, end)))


def _has_work(task: UploadTask, journal: JournalReader, cursor: Cursor) -> bool:
    """Returns whether the backend lacks something that this task can give it, if only the run's status."""
    attempt = task.training_attempt
    if attempt is not None and cursor.attempt > attempt:
        return False  # A later attempt's uploader came first.
    if task.is_attached or cursor.lacking or cursor.offset <= (attempt or 0):
        return True
    if next(journal.read(cursor.offset), None) is not None or not cursors.has_all_parts(task.run, cursor):
        return True
    if cursor.closed:
        return False
    is_up_to_date = task.is_sync and cursor.status == "running" and task.run_is_live()
    return not is_up_to_date


class Uploader:
    """Gives the senders of a run's journals their turns, and saves the cursor as the backend confirms.

    It owns the senders and the file thread. One thread calls `run`. The senders call it as their `Flusher`.
    """

    def __init__(
        self,
        task: UploadTask,
        journal: JournalReader,
        cursor: Cursor,
        destination: Destination,
        retrier: Retrier,
        stack: contextlib.ExitStack,
        *,
        has_ended: bool,
    ) -> None:
        """Takes the training's `journal`, and a `stack` that closes what the uploader opens."""
        self._task = task
        self._destination = destination
        self._retrier = retrier
        self._control = retrier.control
        self._reporter = retrier.reporter
        self._stack = stack
        self._was_opened_as_ended = has_ended
        self._answered = 0
        """How many records the backend has taken or refused."""
        self._answered_at_flush = 0
        self._wants_flush = False
        """Whether a person waits for a record that was written, or an artifact's copy fills the disk."""
        self._has_waiting_process = False
        """Whether an attached process may be waiting, at its end, for the next confirmation."""
        self._flushed_at = time.monotonic()
        self._is_unconfirmed = False
        """Whether the last flush could not tell that the writes before it are safe."""
        self._reported_offset = 0
        self._file_thread = FileThread.start() if destination.members.files_in_parallel else None
        stack.callback(self._close_file_thread)
        self._names = RoleNames()
        self._saved_parts = cursor.parts
        self._training = self._sender(task.run, journal, cursor, None)
        self._attached: dict[str, Sender] = {}
        self._in_turn = self._training

    def run(self) -> bool:
        """Follows the run until the task's process has ended, and returns whether the backend has all."""
        try:
            self._follow()
            return self._close() and not self._control.is_stopping
        except GaveUp:
            self._save_what_can_be_confirmed()
            raise

    @property
    def _senders(self) -> list[Sender]:
        return [self._training, *self._attached.values()]

    def _sender(
        self, folder: Path, journal: JournalReader, cursor: Cursor, naming: PartNaming | None
    ) -> Sender:
        task = self._task
        window = mean_over_steps(task.backend, task.options)
        feed = Feed(folder, journal, cursor.with_window(window, cursor.first_unsent(POINT)))
        axes = None
        if self._destination.members.takes_axes_as_steps:
            second_reader = self._retrier.call(lambda: JournalReader(folder, lambda begin, end: None))
            self._stack.callback(second_reader.close)
            axes = AxisSteps(second_reader, cursor.offset, feed.naming.names)
        shared = self._destination, self._file_thread, self, self._control, self._reporter
        return Sender(task, folder, journal, feed, axes, naming, *shared)

    # Following the journals.

    def _follow(self) -> None:
        """Goes round the journals until all is sent, or the uploader is told to stop."""
        control = self._control
        while not control.is_stopping:
            try:
                self._go_round()
                if self._is_done():
                    self._send_the_rest()
                    return
                self._reopen_for_a_new_status()
                if any(sender.has_backlog for sender in self._senders):
                    continue
            except FolderMoved:
                # The supervisor of a live run is about to stop this uploader. Any other must stop itself.
                if control.is_orphaned or self._task.is_sync:
                    control.stop()
            except GaveUp as error:
                was_stopped_in_a_pause = control.is_stopping and not error.__cause__
                if not was_stopped_in_a_pause:
                    raise
            control.sleep(timeouts.UPLOADER_FAST_TICK if control.is_finishing else timeouts.UPLOADER_TICK)

    def _go_round(self) -> None:
        """Gives each journal a turn. The training's gets one every tick, however long the others take."""
        self._destination.require_lease()
        self._take_turn(self._training)
        turn_at = time.monotonic()
        self._look_at_attached()
        for sender in self._attached.values():
            if self._control.is_stopping:
                return
            if self._control.is_wrapping_up and sender.folder != self._task.folder:
                continue
            self._take_turn(sender)
            if time.monotonic() - turn_at > timeouts.UPLOADER_TICK:
                self._take_turn(self._training)
                turn_at = time.monotonic()

    def _take_turn(self, sender: Sender) -> None:
        self._in_turn = sender
        handed = sender.handed
        sender.take_turn()
        has_just_ended = sender.is_over and sender.handed != handed
        if (
            has_just_ended
            and sender.folder not in (self._task.run, self._task.folder)
            and not self._task.is_sync
        ):
            self._has_waiting_process = True

    def _look_at_attached(self) -> None:
        """Makes a sender for each new attached part, and reads the keys that all parts have gained."""
        for folder in attached.folders(self._task.run):
            if folder.name not in self._attached:
                with contextlib.suppress(TrackerError, FileNotFoundError):  # It may have just moved.
                    self._add_attached(folder)
        if self._attached:
            self._names.advance(sender.folder for sender in self._senders)

    def _add_attached(self, folder: Path) -> None:
        is_own = folder == self._task.folder
        if is_own or not cursors.may_move(folder):
            journal = _open_journal(folder, self._reporter)
            self._stack.callback(journal.close)
            saved = self._saved_parts.get(folder.name, Cursor())
            cursor = cursors.checked(saved, journal, self._task.attempt if is_own else None)
            self._attached[folder.name] = self._sender(
                folder, journal, cursor, PartNaming(folder, self._names)
            )

    def _reopen_for_a_new_status(self) -> None:
        """Has an attached process's uploader begin anew if the training has ended, or has started again.

        A backend learns the run's status only when it is opened or closed.
        """
        has_changed = self._training.is_over != self._was_opened_as_ended
        can_leave = not (
            self._control.is_finishing or any(each.has_files_under_way() for each in self._senders)
        )
        if self._task.is_attached and has_changed and can_leave:
            self._reporter.send(GaveWay())
            self._control.stop()

    def _is_done(self) -> bool:
        task = self._task
        own = self._attached.get(task.folder.name) if task.is_attached else self._training
        if own is None or own.holds_up_the_end():
            return False
        return self._control.is_wrapping_up or not any(each.holds_up_the_end() for each in self._senders)

    def _send_the_rest(self) -> None:
        """Waits for the files, and gives the kinds that were set aside a last try."""
        self._wait_for_files()
        for sender in self._senders:
            if not (self._task.is_sync or self._control.is_out_of_time):
                sender.try_a_last_time()
        self._wait_for_files()

    def _wait_for_files(self) -> None:
        while any(each.has_files_under_way() for each in self._senders) and not self._control.is_out_of_time:
            self.between_writes()
            self._control.sleep(timeouts.UPLOADER_FAST_TICK)

    # Confirming, and saving the cursor.

    def note_answers(self, count: int, *, is_awaited: bool) -> None:
        self._answered += count
        self._wants_flush |= is_awaited

    def between_writes(self) -> None:
        """Reports progress, sends the watchdog's findings, and flushes if that is due."""
        self._report_progress()
        self._in_turn.send_watchdog_findings()
        waited = time.monotonic() - self._flushed_at
        is_due = (
            self._wants_flush
            or self._answered - self._answered_at_flush >= FLUSH_AFTER_RECORDS
            or waited
            > (timeouts.UPLOADER_TICK if self._has_waiting_process else timeouts.UPLOADER_FLUSH_INTERVAL)
        )
        if is_due and self._has_unconfirmed():
            self.flush()

    def before_pause(self) -> None:
        """Saves the progress before a long wait. It writes nothing, since a write is about to be repeated."""
        self._report_progress()
        if self._has_unconfirmed():
            self.flush()

    def flush(self) -> None:
        """Flushes the backend, and saves the cursor if it confirms."""
        # All this is taken first, since a file that is uploaded during the flush is not confirmed by it.
        self._wants_flush = False
        self._answered_at_flush = self._answered
        has_last_files = any(each.is_over and each.has_files_under_way() for each in self._attached.values())
        for sender in self._senders:
            sender.mark_kinds_caught_up()
        cursor = self._cursor()
        try:
            is_confirmed = self._destination.flush(is_awaited=self._has_waiting_process)
        except KindRefused as error:
            cursor = self._training.without_console(cursor, error)
            is_confirmed = True
        except Incompatible as error:  # `close` may still confirm.
            self._reporter.remark(str(error), "incompatible")
            is_confirmed = False
        self._is_unconfirmed = not is_confirmed
        if is_confirmed:
            self._has_waiting_process &= has_last_files
            self._training.note_confirmed()
            self._destination.save_cursor(cursor)
        self._flushed_at = time.monotonic()

    def _has_unconfirmed(self) -> bool:
        return self._is_unconfirmed or self._has_waiting_process or self._answered > self._answered_at_flush

    def _report_progress(self) -> None:
        offset = sum(sender.handed for sender in self._senders)
        if offset != self._reported_offset:
            self._reported_offset = offset
            self._reporter.send(Handed(offset))

    def _cursor(self) -> Cursor:
        """Returns the cursor that would be true if the backend confirmed all that it has answered."""
        parts = {name: sender.cursor() for name, sender in self._attached.items()}
        return replace(self._training.cursor(), parts=self._saved_parts | parts)

    # Ending.

    def _close(self) -> bool:
        """Closes the backend's run, saves the cursor, and returns whether it has all that the task is for."""
        task = self._task
        for sender in self._senders:
            sender.mark_kinds_caught_up()
        self._close_file_thread()
        cursor = self._cursor()
        status = "running" if self._control.is_stopping and not task.is_attached else self._training.status
        if status != "running" and POINT not in cursor.lacking and not cursor.window_sizes:
            self._training.show_last_values()
        try:
            self._destination.close(status)
        except KindRefused as error:
            cursor = self._training.without_console(cursor, error)
        self._destination.save_cursor(replace(cursor, closed=status != "running"))

        reasons = [] if task.is_attached else self._training.reasons_for_lacking(cursor)
        for name, sender in self._attached.items():
            if sender.folder == task.folder or not task.is_attached:
                reasons += [f"{name}'s {each}" for each in sender.reasons_for_lacking(cursor.parts[name])]
                if self._control.is_out_of_time and sender.holds_up_the_end():
                    reasons.append(f"the rest of {name}: there was no time to send it")
        if reasons and not self._control.is_stopping:
            self._reporter.trouble("it lacks " + "; and ".join(reasons), is_final=True)
        return not reasons

    def _save_what_can_be_confirmed(self) -> None:
        """Makes one last flush, without retries, when the uploader gives up."""
        if self._has_unconfirmed():
            with contextlib.suppress(Exception):
                cursor = self._cursor()
                if self._destination.flush_once():
                    self._destination.save_cursor(cursor)

    def _close_file_thread(self) -> None:
        if self._file_thread:
            self._file_thread.close()
