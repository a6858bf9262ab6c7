"""The uploader, which delivers one run to one backend.

`deliver` opens the backend and runs an `Uploader`, which repeats three steps until the run has ended:

1. It reads new records from the journal (`feed.py`).
2. It queues each record at the `KindCursor` of its kind (`cursors.py`), and writes the queues to the backend
   in batches (`destination.py`).
3. From time to time it flushes the backend. If that confirms the writes, it saves a `Cursor`, from which the
   next uploader would go on.

Kinds advance apart from each other, so a quota on images, or a slow checkpoint, does not hold up the points.
The rule that keeps delivery exact is that a record counts as lacking from the moment when it is read
(`KindCursor.expect`) until the backend has answered it, and that a cursor is saved only after the backend has
confirmed all that was answered when that cursor was taken.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from ranktrack._delivery import endings
from ranktrack._delivery.axes import AxisSteps
from ranktrack._delivery.cursors import (
    CONSOLE,
    FILE_KINDS,
    HISTOGRAM,
    KINDS,
    POINT,
    Address,
    Cursor,
    Item,
    KindCursor,
    kind_of,
)
from ranktrack._delivery.destination import (
    TRIES,
    BackendLostData,
    Destination,
    FailsAlone,
    GaveUp,
    LoggingRate,
    OutOfTime,
    Retrier,
)
from ranktrack._delivery.feed import Feed, FolderMoved, WatchdogFindings
from ranktrack._delivery.reports import Handed, Reporter, UploaderControl, UploadTask, describe, plural
from ranktrack._delivery.rewriting import CurrentLabels, mean_over_steps
from ranktrack._journal.lines import JournalReader, damage_note
from ranktrack._model.backend import Backend, Incompatible, KindRefused
from ranktrack._model.records import Artifact, Notice, Point, Record, Status, Text, TrackerError
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread
from ranktrack._runtime.warnings import Warnings

POINT_BATCH = 10_000
"""The most points in one write, as `Backend.write` promises. A backend may ask for fewer."""
CONSOLE_BATCH = 100
"""The most console records in one write. Each may have many lines."""
FLUSH_AFTER_RECORDS = 100_000
"""A backlog is flushed in parts of this size, since a backend may hold all that is not flushed in memory."""
MOST_IN_DOUBT = 20
"""If more records than this fail one after another, the backend is taken to refuse their whole kind."""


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

    def report_damage(begin: int, end: int) -> None:
        reporter.remark(damage_note(task.folder, begin, end))

    retrier = Retrier(control, reporter)
    window = mean_over_steps(task.backend, task.options)
    journal = retrier.call(lambda: JournalReader(task.folder, report_damage))
    stack.callback(journal.close)
    destination = Destination(task, create, journal, retrier, warn)
    stack.callback(destination.unlock)
    destination.lock()
    cursor = destination.load_cursor()
    if not (_has_work(task, journal, cursor) or destination.has_lost_run()):
        return None
    cursor = destination.open(cursor)
    feed = Feed(task.folder, journal, cursor.with_window(window, cursor.first_unsent(POINT)))
    axes = None
    if destination.members.takes_axes_as_steps:
        second_reader = retrier.call(lambda: JournalReader(task.folder, lambda begin, end: None))
        stack.callback(second_reader.close)
        axes = AxisSteps(second_reader, cursor.offset, feed.naming.names)
    return Uploader(task, journal, feed, axes, destination, control, reporter)


def _has_work(task: UploadTask, journal: JournalReader, cursor: Cursor) -> bool:
    """Returns whether the backend lacks something that this task can give it, if only the run's status."""
    if task.attempt is not None and cursor.attempt > task.attempt:
        return False  # A later attempt's uploader came first.
    if cursor.lacking or cursor.offset <= (task.attempt or 0):
        return True
    if next(journal.read(cursor.offset), None) is not None:
        return True
    if cursor.closed:
        return False
    is_up_to_date = task.is_sync and cursor.status == "running" and task.run_is_live()
    return not is_up_to_date


class Uploader:
    """Moves records from the feed to an open destination, and saves the cursor as they are confirmed.

    It owns one `KindCursor` for each kind of record. One thread calls `run`. If the backend takes files in
    parallel, a `FileThread` runs `_write_batch` for the kinds of file, and nothing else.
    """

    def __init__(
        self,
        task: UploadTask,
        journal: JournalReader,
        feed: Feed,
        axes: AxisSteps | None,
        destination: Destination,
        control: UploaderControl,
        reporter: Reporter,
    ) -> None:
        self._task = task
        self._feed = feed
        self._axes = axes
        self._destination = destination
        self._control = control
        self._reporter = reporter
        self._labels = CurrentLabels(destination.info, journal, feed.cursor.offset)
        self._watchdog = WatchdogFindings(task.folder, journal, task.attempt)

        lacking = feed.cursor.lacking
        self._kinds = {name: KindCursor(name, feed.cursor) for name in (*KINDS, *lacking)}
        self._to_read_again = [self._kinds[name] for name in lacking]
        """The kinds that lack records which the feed has already passed."""

        members = destination.members
        limit = members.points_per_minute
        self._batch_sizes = {
            POINT: min(members.points_per_write or POINT_BATCH, limit or POINT_BATCH, POINT_BATCH),
            CONSOLE: CONSOLE_BATCH,
            HISTOGRAM: members.histograms_per_write or 1,
        }
        """The most records in one write. Any other kind is written record by record."""
        self._logging_rate = LoggingRate(limit) if limit and not task.is_sync else None

        self._answered = 0
        """How many records the backend has taken or refused."""
        self._answered_at_flush = 0
        self._wants_flush = False
        """Whether a person waits for a record that was written, or an artifact's copy fills the disk."""
        self._flushed_at = time.monotonic()
        self._is_unconfirmed = False
        """Whether the last flush could not tell that the writes before it are safe."""
        self._first_unconfirmed_console: Address | None = None
        self._reported_offset = 0
        self._file_thread = FileThread.start(self._write_file) if members.files_in_parallel else None

    def run(self) -> bool:
        """Follows the run to its end, closes it on the backend, and returns whether that has all of it."""
        try:
            self._follow()
            if self._control.is_stopping:
                self._close("running")
                return False
            return self._close(self._feed.cursor.status or "failed")
        except GaveUp:
            self._save_what_can_be_confirmed()
            raise
        finally:
            self._close_file_thread()

    # Following the journal.

    def _follow(self) -> None:
        """Ticks until all is sent, or the uploader is told to stop."""
        control = self._control
        while not control.is_stopping:
            try:
                if self._tick():
                    self._send_the_rest()
                    return
            except FolderMoved:
                # The supervisor of a live run is about to stop this uploader. Any other must stop itself.
                if control.is_orphaned or self._task.is_sync:
                    control.stop()
            except GaveUp as error:
                was_stopped_in_a_pause = control.is_stopping and not error.__cause__
                if not was_stopped_in_a_pause:
                    raise
            control.sleep(timeouts.UPLOADER_FAST_TICK if control.is_finishing else timeouts.UPLOADER_TICK)

    def _tick(self) -> bool:
        """Sends what the journal has now, and returns whether that is all there will be for this task."""
        task = self._task
        feed = self._feed
        last_attempt = math.inf if task.attempt is None else task.attempt
        # This is asked before reading, since a writer that is found dead has written all that it will.
        is_writer_alive = task.run_is_live() if task.is_sync else not self._control.is_orphaned
        self._catch_up()
        self._send_new(
            self._watching_rate(feed.read(last_attempt=last_attempt, skips_points=self._skips_points))
        )
        if feed.cursor.status == "running" and not is_writer_alive and not self._control.is_stopping:
            if not task.is_sync:
                endings.wait_for_cause(task.folder, self._control)
            self._send_new(feed.salvage_results(feed.cursor.offset))
            self._send_new([feed.salvage(feed.cursor.offset)])
        # Until the live attempt's first line is read, the status is that of an earlier attempt.
        is_status_final = feed.cursor.offset > last_attempt or not is_writer_alive
        return task.is_sync or (is_status_final and feed.cursor.status != "running")

    def _skips_points(self, line: int) -> bool:
        """Returns whether a line of points need not be unpacked now, and if so notes it as lacking."""
        points = self._kinds[POINT]
        if points.is_aside:
            points.expect((line, 0))
        return points.is_aside

    def _watching_rate(self, lines: Iterator[list[Item]]) -> Iterator[list[Item]]:
        """Passes the lines on, and tells the user if the run logs more points than the backend takes."""
        rate = self._logging_rate
        for items in lines:
            if rate and items and isinstance(items[0][1], Point):
                factor = rate.excess(len(items), items[0][1].time, items[-1][1].time)
                if factor:
                    advice = rate.advice(factor, self._task.backend, self._feed.cursor.window)
                    self._reporter.remark(advice, "outpaced")
            yield items

    def _send_new(self, lines: Iterable[list[Item]]) -> None:
        """Sends records that are read for the first time. Each line has records of one kind."""
        late_points = 0
        for items in lines:
            if items:
                address, record = items[0]
                kind = self._kinds[kind_of(record)]
                kind.expect(address)
                if kind.name == POINT and self._control.is_wrapping_up:
                    # Closing the run with its status matters more than a backlog.
                    late_points += len(items)
                    if late_points > POINT_BATCH and not kind.is_aside:
                        self._set_aside(kind, OutOfTime("there was no time to send them all"))
                self._add(kind, items)
            if self._control.is_stopping:
                return
        self._release_awaiting_axes()
        self._write_queues()
        self._between_writes()

    def _catch_up(self, *, is_last_try: bool = False) -> None:
        """Offers again what an earlier uploader left, and the kinds that were set aside and are due."""
        self._to_read_again += self._take_back_due_kinds(is_last_try=is_last_try)
        for kind in list(self._to_read_again):
            start = self._cursor().complete_to(kind.name)
            kind.restart()
            for items in self._feed.read_again(kind.name, start, kind.lacks):
                if self._control.is_stopping:
                    raise GaveUp
                if kind.is_aside:
                    break
                if items:
                    self._add(kind, items)
            self._release_awaiting_axes()
            self._write_queues()
            self._to_read_again.remove(kind)

    def _take_back_due_kinds(self, *, is_last_try: bool) -> list[KindCursor]:
        """Returns the kinds whose time aside is over. For the last try, that is all which might succeed."""
        idle = self._idle_kinds()
        for kind in idle:
            if kind.in_doubt:  # No later record has come to show that the backend takes the kind.
                self._set_aside(kind, kind.in_doubt[-1][1])
        now = time.monotonic()
        due = []
        for kind in idle:
            if kind.aside_until is None:
                is_due = is_last_try and kind.has_skipped
            else:
                is_due = kind.aside_until < math.inf if is_last_try else kind.aside_until <= now
            if is_due:
                kind.aside_until = None
                due.append(kind)
        return due

    def _send_the_rest(self) -> None:
        """Waits for the files, and gives the kinds that were set aside a last try."""
        self._wait_for_files()
        if not (self._task.is_sync or self._control.is_out_of_time):
            self._catch_up(is_last_try=True)
        self._wait_for_files()

    def _wait_for_files(self) -> None:
        while self._has_files_under_way() and not self._control.is_out_of_time:
            self._send_new([])
            self._control.sleep(timeouts.UPLOADER_FAST_TICK)

    # Queueing records.

    def _add(self, kind: KindCursor, items: list[Item]) -> None:
        """Queues a line's records, unless they or earlier ones of the kind must wait for their axis."""
        if kind.name == "Annotation":
            items = [self._labels.current(item) for item in items]
        if kind.awaiting_axes or not self._queue_with_steps(kind, items):
            kind.awaiting_axes.append(items)

    def _release_awaiting_axes(self) -> None:
        """Queues the lines whose axis has got a value since they were read."""
        waiting = [kind for kind in self._kinds.values() if kind.awaiting_axes]
        if not (self._axes and waiting):
            return
        self._axes.read_on()
        if self._feed.cursor.status != "running":
            self._axes.end_attempt(self._feed.cursor.offset)
        for kind in waiting:
            while kind.awaiting_axes and self._queue_with_steps(kind, kind.awaiting_axes[0]):
                kind.awaiting_axes.popleft()

    def _queue_with_steps(self, kind: KindCursor, items: list[Item]) -> bool:
        """Queues a line's records with their final steps. Returns False if those are not known yet."""
        with_steps = self._axes.with_steps(items) if self._axes else items
        if with_steps:
            self._queue(kind, with_steps)
        return bool(with_steps)

    def _queue(self, kind: KindCursor, items: list[Item]) -> None:
        """Queues records, and writes all queues once this kind has a full batch."""
        if kind.is_aside:
            return
        if self._file_thread and kind.name in FILE_KINDS:
            self._file_thread.put(items)
            return
        kind.queue += items
        # Points are gathered up to the largest batch, even for a backend that takes them in smaller ones.
        enough = POINT_BATCH if kind.name == POINT else self._batch_sizes.get(kind.name, 1)
        if _is_for_a_person(items[0][1]):
            self._write_queue(kind)  # It goes ahead of the points, which may have to keep a pace.
        elif len(kind.queue) >= enough:
            self._write_queues()

    # Writing, and what the backend does not take.

    def _write_queues(self) -> None:
        for kind in self._kinds.values():
            self._write_queue(kind)

    def _write_queue(self, kind: KindCursor) -> None:
        while kind.queue:
            self._write_batch(kind, kind.queue[: self._batch_sizes.get(kind.name, 1)])

    def _write_file(self, item: Item) -> None:
        self._write_batch(self._kinds[kind_of(item[1])], [item])

    def _write_batch(self, kind: KindCursor, items: Sequence[Item], tries: int = TRIES) -> None:
        """Writes records of one kind. Afterwards each is answered or in doubt, or the kind is aside.

        A batch that fails is halved until the failing records stand alone. `KindCursor` explains the states.
        """
        if kind.is_aside:
            return
        if kind.in_doubt or (kind.has_skipped and len(items) == 1):
            tries = 1  # Such failures have been seen, and backing off for each would take too long.
        is_on_file_thread = self._file_thread is not None and kind.name in FILE_KINDS
        before_pause = None if is_on_file_thread else self._before_pause
        doubt: KindRefused | None = None
        try:
            refusal = self._destination.write([record for _, record in items], tries, before_pause)
        except KindRefused as error:
            if kind.name == CONSOLE and not isinstance(error, FailsAlone):
                self._set_aside(kind, error)  # The console is stored as one text, so no record would do.
                return
            doubt = error
            refusal = _reason(error) or repr(error)
        except (Incompatible, OutOfTime) as error:
            is_outage = isinstance(error, OutOfTime) and error.__cause__ is not None
            if is_outage and kind.name not in FILE_KINDS:
                raise  # Only files have a store of their own, so the other kinds would fail too.
            self._set_aside(kind, error)
            return

        if refusal and len(items) > 1:
            middle = len(items) // 2
            self._write_batch(kind, items[:middle], tries=1)
            self._write_batch(kind, items[middle:], tries=1)
        elif doubt and not kind.was_refused(items[0]):
            kind.why_lacking = _reason(doubt)
            kind.put_in_doubt(items[0], doubt)
            if len(kind.in_doubt) > MOST_IN_DOUBT:
                self._set_aside(kind, doubt)
        else:
            self._note_answer(kind, items, refusal)
            if not is_on_file_thread:
                self._between_writes()

    def _note_answer(self, kind: KindCursor, items: Sequence[Item], refusal: str | None) -> None:
        """Notes that the backend has taken these records, or has refused this one for the reason given."""
        for (_, skipped), error in kind.skip_those_in_doubt():
            self._report_skipped(skipped, str(error))
        address, record = items[0]
        if refusal:
            kind.why_lacking = refusal
            self._report_skipped(record, refusal)
        if not kind.is_aside:  # The flush before a pause may have set it aside.
            kind.answer(items, is_refused=bool(refusal))
            del kind.queue[: len(items)]
        if kind.name == CONSOLE and self._first_unconfirmed_console is None:
            self._first_unconfirmed_console = address
        self._answered += len(items)
        if isinstance(record, Artifact) or _is_for_a_person(record):
            self._wants_flush = True

    def _set_aside(self, kind: KindCursor, error: Exception) -> None:
        """Stops writing a kind: for a while if the backend has refused it, or else for good."""
        is_for_now = isinstance(error, KindRefused)
        kind.set_aside(time.monotonic() + timeouts.UPLOADER_RETRY_KIND if is_for_now else math.inf)
        kind.why_lacking = _reason(error)
        if not isinstance(error, OutOfTime):
            what = f"{plural(kind.name)} for now" if is_for_now else plural(kind.name)
            self._reporter.remark(
                f"it does not take {what}: {kind.why_lacking}. They are kept, and the rest is delivered",
                f"aside {kind.name}",
            )

    def _report_skipped(self, record: Record, why: str) -> None:
        what = describe(record)
        self._reporter.remark(f"skipped {what}, which it refuses: {why}", f"refused {what}")

    def _send_watchdog_findings(self) -> None:
        """Sends the findings from beside the journal. They have no address, so a refused one is lost."""
        for record in self._watchdog.news(self._feed.cursor):
            try:
                refusal = self._destination.write([record])
            except (KindRefused, Incompatible) as error:
                refusal = str(error)
            if refusal:
                self._report_skipped(record, refusal)
            self._flush()

    # Confirming, and saving the cursor.

    def _between_writes(self) -> None:
        """Reports progress, sends the watchdog's findings, and flushes if that is due."""
        self._report_progress()
        self._send_watchdog_findings()
        is_due = (
            self._wants_flush
            or self._answered - self._answered_at_flush >= FLUSH_AFTER_RECORDS
            or time.monotonic() - self._flushed_at > timeouts.UPLOADER_FLUSH_INTERVAL
        )
        if is_due and self._has_unconfirmed():
            self._flush()

    def _before_pause(self) -> None:
        """Saves the progress before a long wait. It writes nothing, since a write is about to be repeated."""
        self._report_progress()
        if self._has_unconfirmed():
            self._flush()

    def _has_unconfirmed(self) -> bool:
        return self._is_unconfirmed or self._answered > self._answered_at_flush

    def _report_progress(self) -> None:
        """Reports the offset of the first unsent point, since reading may run minutes ahead of writing."""
        points = self._kinds[POINT]
        unsent = None if points.is_aside else points.behind
        offset = unsent[0] if unsent else self._feed.cursor.offset
        if offset != self._reported_offset:
            self._reported_offset = offset
            self._reporter.send(Handed(offset))

    def _flush(self) -> None:
        """Flushes the backend, and saves the cursor if it confirms."""
        # All this is taken first, since a file that is uploaded during the flush is not confirmed by it.
        self._wants_flush = False
        self._answered_at_flush = self._answered
        self._mark_kinds_caught_up()
        cursor = self._cursor()
        try:
            is_confirmed = self._destination.flush()
        except KindRefused as error:
            cursor = self._without_console(cursor, error)
            is_confirmed = True
        except Incompatible as error:  # `close` may still confirm.
            self._reporter.remark(str(error), "incompatible")
            is_confirmed = False
        self._is_unconfirmed = not is_confirmed
        if is_confirmed:
            self._first_unconfirmed_console = None
            self._destination.save_cursor(cursor)
        self._flushed_at = time.monotonic()

    def _without_console(self, cursor: Cursor, error: KindRefused) -> Cursor:
        """Moves the console back after a refusal from `flush` or `close`, which is always about it."""
        first = self._first_unconfirmed_console
        if first is None:
            return cursor
        console = self._kinds[CONSOLE]
        console.expect(first)
        self._set_aside(console, error)
        return replace(cursor, behind=cursor.behind | {CONSOLE: first})

    def _mark_kinds_caught_up(self) -> None:
        for kind in self._idle_kinds():
            # A kind that only a later release knows stays as that release has saved it.
            if kind.name in KINDS and not kind.has_pending and kind not in self._to_read_again:
                kind.mark_caught_up()

    def _cursor(self) -> Cursor:
        """Returns the cursor that would be true if the backend confirmed all that it has answered."""
        checksum = self._feed.checksum()
        cursor = replace(self._feed.cursor, closed=False, checksum=checksum, tags=self._labels.tags)
        return cursor.with_kinds(self._kinds.values())

    # Ending.

    def _close(self, status: Status) -> bool:
        """Closes the backend's run, saves the cursor, and returns whether it has all that was read."""
        self._mark_kinds_caught_up()
        self._close_file_thread()
        cursor = self._cursor()
        if status != "running" and POINT not in cursor.lacking and not cursor.window_sizes:
            self._show_last_values()
        try:
            self._destination.close(status)
        except KindRefused as error:
            cursor = self._without_console(cursor, error)
        self._destination.save_cursor(replace(cursor, closed=status != "running"))

        reasons = []
        for name in cursor.lacking:
            kind = self._kinds[name]
            if kind.why_lacking is not None:
                reasons.append(f"{plural(name)}: {kind.why_lacking}")
            elif not kind.awaiting_axes:  # Records wait for an axis only in a run that has more to come.
                reasons.append(f"{plural(name)}: the upload takes longer")
        if reasons and not self._control.is_stopping:
            self._reporter.trouble("it lacks " + "; and ".join(reasons), is_final=True)
        return not reasons

    def _show_last_values(self) -> None:
        """Tells the backend each key's last value, if a restart or an axis may have made steps go back."""
        if self._destination.members.show_last_values is None:
            return
        values = self._feed.last_values_after_a_restart()
        if self._axes:
            values |= self._axes.last_values(self._feed.cursor.offset)
        if values:
            self._destination.show_last_values(values)

    def _save_what_can_be_confirmed(self) -> None:
        """Makes one last flush, without retries, when the uploader gives up."""
        if self._has_unconfirmed():
            with contextlib.suppress(Exception):
                cursor = self._cursor()
                if self._destination.flush_once():
                    self._destination.save_cursor(cursor)

    # The file thread.

    def _has_files_under_way(self) -> bool:
        return self._file_thread is not None and not self._file_thread.is_idle()

    def _idle_kinds(self) -> list[KindCursor]:
        """Returns the kinds that the file thread cannot change until this thread gives it more."""
        busy = FILE_KINDS if self._has_files_under_way() else ()
        return [kind for kind in self._kinds.values() if kind.name not in busy]

    def _close_file_thread(self) -> None:
        if self._file_thread:
            self._file_thread.close()


class FileThread:
    """Owns the files that wait, and the thread that uploads them in order. The uploader's thread calls it."""

    def __init__(self, upload: Callable[[Item], None]) -> None:
        self._upload = upload
        self._waiting: deque[Item] = deque()
        """A file stays here while it is being uploaded."""
        self._arrivals = threading.Semaphore(0)
        self._error: Exception | None = None
        self._is_closed = False

    @classmethod
    def start(cls, upload: Callable[[Item], None]) -> FileThread | None:
        """Returns a running instance, or None if the process can start no more threads."""
        files = cls(upload)
        thread = start_thread("files", files._run)
        return None if thread.ident is None else files

    def put(self, items: Iterable[Item]) -> None:
        for item in items:
            self._waiting.append(item)
            self._arrivals.release()

    def is_idle(self) -> bool:
        """Returns whether all files have been dealt with. If an error has ended the thread, it is raised."""
        if self._error:
            raise self._error
        return not self._waiting

    def close(self) -> None:
        """Lets no further upload begin. One that is under way cannot be interrupted."""
        self._is_closed = True
        self._arrivals.release()

    def _run(self) -> None:
        try:
            while self._arrivals.acquire() and not self._is_closed:
                self._upload(self._waiting[0])
                self._waiting.popleft()
        except Exception as error:
            self._error = error


def _is_for_a_person(record: Record) -> bool:
    return isinstance(record, Notice) or (isinstance(record, Text) and record.alert is not None)


def _reason(error: Exception) -> str:
    """Returns the error's text in a form that a sentence can go on from."""
    return str(error).rstrip(". ")
