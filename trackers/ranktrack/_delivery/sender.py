"""Sends one journal of a run to an open backend.

A `Sender` reads new records from the journal (`feed.py`). It queues each at the `KindCursor` of its kind
(`cursors.py`), and writes the queues to the backend in batches (`destination.py`).

Kinds advance apart from each other, so a quota on images, or a slow checkpoint, does not hold up the points.
The rule that keeps delivery exact is that a record counts as lacking from the moment when it is read
(`KindCursor.expect`) until the backend has answered it.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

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
    Destination,
    FailsAlone,
    GaveUp,
    LoggingRate,
    OutOfTime,
)
from ranktrack._delivery.feed import Feed, WatchdogFindings
from ranktrack._delivery.reports import (
    Reporter,
    UploaderControl,
    UploadTask,
    describe,
    plural,
)
from ranktrack._delivery.rewriting import CurrentLabels
from ranktrack._delivery.roles import PartNaming
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read import summary
from ranktrack._model.backend import Incompatible, KindRefused
from ranktrack._model.records import Artifact, Notice, Point, Record, Status, Text, TrackerError
from ranktrack._model.sources import is_own
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread

POINT_BATCH = 10_000
"""The most points in one write, as `Backend.write` promises. A backend may ask for fewer."""
CONSOLE_BATCH = 100
"""The most console records in one write. Each may have many lines."""
MOST_IN_DOUBT = 20
"""If more records than this fail one after another, the backend is taken to refuse their whole kind."""
_TRAINING_TURN = 10 * POINT_BATCH
"""The records after which the training's journal gives way to others. An attached one has one batch."""
_NAMED_KINDS = {
    "key": (POINT, HISTOGRAM, "Rows", "Image", "Media", "Text", "Annotation"),
    "file": ("Artifact", "Reference"),
}
"""The kinds that have a name in each of the two namespaces that roles share."""


class Flusher(Protocol):
    """What a sender needs of its uploader, which flushes the backend for all senders together."""

    def note_answers(self, count: int, *, is_awaited: bool) -> None: ...
    def between_writes(self) -> None: ...
    def before_pause(self) -> None: ...
    def flush(self) -> None: ...


class Sender:
    """Moves one journal's records from its feed to an open destination.

    It owns one `KindCursor` for each kind of record. The uploader's thread calls it. If the backend takes
    files in parallel, the `FileThread` runs `_write_batch` for the kinds of file, and nothing else.
    """

    def __init__(
        self,
        task: UploadTask,
        folder: Path,
        journal: JournalReader,
        feed: Feed,
        axes: AxisSteps | None,
        naming: PartNaming | None,
        destination: Destination,
        file_thread: FileThread | None,
        flusher: Flusher,
        control: UploaderControl,
        reporter: Reporter,
    ) -> None:
        """Takes a `naming` if the journal in `folder` is an attached process's."""
        self.folder = folder
        self._task = task
        self._journal = journal
        self._feed = feed
        self._axes = axes
        self._naming = naming
        self._destination = destination
        self._file_thread = file_thread
        self._flusher = flusher
        self._control = control
        self._reporter = reporter
        self._own_attempt = task.attempt if folder == task.folder else None
        """Where the attempt begins that has started this uploader, if that writes this journal."""
        self._labels = None if naming else CurrentLabels(destination.info, journal, feed.cursor.offset)
        self._watchdog = WatchdogFindings(folder, journal, self._own_attempt)
        self._size_at_start = journal.stat().st_size
        self._dead_since = math.inf
        self.has_backlog = True
        """Whether the last turn has ended before the journal did."""
        self.is_over = False
        """Whether the last turn has read the journal to the end of an attempt, with none after it."""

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

        self._first_unconfirmed_console: Address | None = None
        self._late_points = 0
        self._renamed = dict(feed.cursor.names)
        self._files_under_way: deque[Item] = deque()

    @property
    def status(self) -> Status:
        """The status of the journal's writer. It is "running" until all that it has written is read."""
        return (self._feed.cursor.status or "failed") if self.is_over else "running"

    @property
    def handed(self) -> int:
        """The offset of the first unsent point, since reading may run minutes ahead of writing."""
        points = self._kinds[POINT]
        unsent = None if points.is_aside else points.behind
        return unsent[0] if unsent else self._feed.cursor.offset

    def holds_up_the_end(self) -> bool:
        """Returns whether the uploader must stay for this journal.

        It need not for another process that lives, which finds an uploader by itself.
        """
        if self.is_over:
            return False
        if self._own_attempt is not None:
            return True
        is_behind_start = self.has_backlog and self._feed.cursor.offset < self._size_at_start
        return (self._task.is_sync and is_behind_start) or not self._is_writer_alive()

    # Following the journal.

    def take_turn(self) -> None:
        """Sends what the journal has now, or a share of it if that is much."""
        feed = self._feed
        if self._naming and not self._take_new_names(self._naming):
            self.has_backlog = self.is_over = False
            return
        before = feed.cursor
        last_attempt = math.inf if self._own_attempt is None else self._own_attempt
        # This is asked before reading, since a writer that is found dead has written all that it will.
        if self._own_attempt is not None:
            is_dead = self._control.is_orphaned
        else:
            is_dead = before.status in ("running", None) and self._is_writer_known_dead()
        self._catch_up()
        stop = self._naming.known_to if self._naming else math.inf
        is_dead = is_dead and stop >= self._journal.stat().st_size
        lines = feed.read(
            stop=stop,
            last_attempt=last_attempt,
            skips_points=self._skips_points,
            enough=POINT_BATCH if self._naming else _TRAINING_TURN,
        )
        self._send_new(self._watching_rate(lines))
        self.has_backlog = not feed.is_at_end
        if self._own_attempt is None and feed.cursor.offset != before.offset:
            is_dead = False  # The new lines may be those of a writer that has just begun.
        if feed.cursor.status == "running" and is_dead and feed.is_at_end and not self._control.is_stopping:
            if self._own_attempt is not None:
                endings.wait_for_cause(self.folder, self._control)
            self._send_new(feed.salvage_results(feed.cursor.offset))
            self._send_new([feed.salvage(feed.cursor.offset)])
        # Until the live attempt's first line is read, the status is that of an earlier attempt.
        has_begun = feed.cursor.offset > (self._own_attempt or 0) or is_dead
        self.is_over = has_begun and feed.is_at_end and feed.cursor.status != "running"

    def _is_writer_alive(self) -> bool:
        try:
            return summary.writer_is_alive(summary.load(self.folder), self.folder)
        except TrackerError:  # The folder has been moved or deleted, which says nothing about its writer.
            return not self._task.is_sync

    def _is_writer_known_dead(self) -> bool:
        """Returns whether another process's writer is dead, and its cause has had time to be stored."""
        if self._is_writer_alive():
            self._dead_since = math.inf
            return False
        self._dead_since = min(self._dead_since, time.monotonic())
        return self._task.is_sync or time.monotonic() - self._dead_since > endings.CAUSE_WAIT

    def _take_new_names(self, naming: PartNaming) -> bool:
        """Goes over to the latest names, and has what was sent under an older one go again.

        It returns False if that must wait for the file thread.
        """
        keys, files = naming.latest()
        changes = {}
        for space, names, in_use in (("key", keys, naming.keys), ("file", files, naming.files)):
            for key, name in names.items():
                if name != self._renamed.get(f"{space} {key}", key) and not is_own(key):
                    # A key that has turned up since the last turn cannot have been sent.
                    may_be_sent = key in in_use or not naming.known_to
                    changes[space, key, name] = may_be_sent and self._feed.cursor.offset > 0
        if any(changes.values()) and self.has_files_under_way():
            return False
        for (space, key, name), was_sent in changes.items():
            self._renamed[f"{space} {key}"] = name
            if was_sent:
                self._send_again(key, _NAMED_KINDS[space])
        naming.use(keys, files)
        self._send_unaddressed(naming.new_axes())
        return True

    def _send_again(self, key: str, kinds: Sequence[str]) -> None:
        end = self._feed.cursor.offset + (self._feed.cursor.status != "running")
        for name in kinds:
            kind = self._kinds[name]
            kind.offer_again("" if name == "Annotation" else key, end)
            if kind not in self._to_read_again:
                self._to_read_again.append(kind)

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
        for items in lines:
            if items:
                address, record = items[0]
                kind = self._kinds[kind_of(record)]
                kind.expect(address)
                if kind.name == POINT and self._control.is_wrapping_up:
                    # Closing the run with its status matters more than a backlog.
                    self._late_points += len(items)
                    if self._late_points > POINT_BATCH and not kind.is_aside:
                        self._set_aside(kind, OutOfTime("there was no time to send them all"))
                self._add(kind, items)
            if self._control.is_stopping:
                return
        self._release_awaiting_axes()
        self._write_queues()
        self._flusher.between_writes()

    def _catch_up(self, *, is_last_try: bool = False) -> None:
        """Offers again what an earlier uploader left, and the kinds that were set aside and are due."""
        self._to_read_again += self._take_back_due_kinds(is_last_try=is_last_try)
        for kind in list(self._to_read_again):
            start = self.cursor().complete_to(kind.name)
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

    def try_a_last_time(self) -> None:
        """Gives the kinds that were set aside a last try."""
        self._catch_up(is_last_try=True)

    # Queueing records.

    def _add(self, kind: KindCursor, items: list[Item]) -> None:
        """Queues a line's records, unless they or earlier ones of the kind must wait for their axis."""
        if kind.name == "Annotation" and self._labels:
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
            for item in items:
                self._files_under_way.append(item)
                self._file_thread.put(self._write_file)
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

    def _write_file(self) -> None:
        item = self._files_under_way[0]
        self._write_batch(self._kinds[kind_of(item[1])], [item])
        self._files_under_way.popleft()

    def _write_batch(self, kind: KindCursor, items: Sequence[Item], tries: int = TRIES) -> None:
        """Writes records of one kind. Afterwards each is answered or in doubt, or the kind is aside.

        A batch that fails is halved until the failing records stand alone. `KindCursor` explains the states.
        """
        if kind.is_aside:
            return
        if kind.in_doubt or (kind.has_skipped and len(items) == 1):
            tries = 1  # Such failures have been seen, and backing off for each would take too long.
        is_on_file_thread = self._file_thread is not None and kind.name in FILE_KINDS
        before_pause = None if is_on_file_thread else self._flusher.before_pause
        doubt: KindRefused | None = None
        records: Sequence[Record] = [record for _, record in items]
        if self._naming:
            records = self._naming.in_run(records)
        try:
            refusal = self._destination.write(records, tries, before_pause) if records else None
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
                self._flusher.between_writes()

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
        if kind.name == CONSOLE and self._first_unconfirmed_console is None and not self._naming:
            self._first_unconfirmed_console = address
        self._flusher.note_answers(
            len(items), is_awaited=isinstance(record, Artifact) or _is_for_a_person(record)
        )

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

    def send_watchdog_findings(self) -> None:
        found = self._watchdog.news(self._feed.cursor)
        if found:
            self._send_unaddressed(self._naming.in_run(found) if self._naming else found)
            self._flusher.flush()

    def _send_unaddressed(self, records: Iterable[Record]) -> None:
        """Sends records that are not the journal's own. They have no address, so a refused one is lost."""
        for record in records:
            try:
                refusal = self._destination.write([record])
            except (KindRefused, Incompatible) as error:
                refusal = str(error)
            if refusal:
                self._report_skipped(record, refusal)

    # The cursor.

    def note_confirmed(self) -> None:
        self._first_unconfirmed_console = None

    def without_console(self, cursor: Cursor, error: KindRefused) -> Cursor:
        """Moves the console back after a refusal from `flush` or `close`, which is always about it."""
        first = self._first_unconfirmed_console
        if first is None:
            return cursor
        console = self._kinds[CONSOLE]
        console.expect(first)
        self._set_aside(console, error)
        return replace(cursor, behind=cursor.behind | {CONSOLE: first})

    def mark_kinds_caught_up(self) -> None:
        for kind in self._idle_kinds():
            # A kind that only a later release knows stays as that release has saved it.
            if kind.name in KINDS and not kind.has_pending and kind not in self._to_read_again:
                kind.mark_caught_up()

    def cursor(self) -> Cursor:
        """Returns the cursor that would be true if the backend confirmed all that it has answered."""
        checksum = self._feed.checksum()
        tags = self._labels.tags if self._labels else ()
        cursor = replace(
            self._feed.cursor, closed=False, checksum=checksum, tags=tags, names=dict(self._renamed)
        )
        return cursor.with_kinds(self._kinds.values())

    # Ending.

    def reasons_for_lacking(self, cursor: Cursor) -> list[str]:
        """Says why the backend lacks each kind that the cursor has it lack."""
        reasons = []
        for name in cursor.lacking:
            kind = self._kinds[name]
            if kind.why_lacking is not None:
                reasons.append(f"{plural(name)}: {kind.why_lacking}")
            elif not kind.awaiting_axes:  # Records wait for an axis only in a run that has more to come.
                reasons.append(f"{plural(name)}: the upload takes longer")
        return reasons

    def show_last_values(self) -> None:
        """Tells the backend each key's last value, if a restart or an axis may have made steps go back."""
        if self._destination.members.show_last_values is None:
            return
        values = self._feed.last_values_after_a_restart()
        if self._axes:
            values |= self._axes.last_values(self._feed.cursor.offset)
        if values:
            self._destination.show_last_values(values)

    # The file thread.

    def has_files_under_way(self) -> bool:
        if self._file_thread:
            self._file_thread.raise_error()
        return bool(self._files_under_way)

    def _idle_kinds(self) -> list[KindCursor]:
        """Returns the kinds that the file thread cannot change until this thread gives it more."""
        busy = FILE_KINDS if self.has_files_under_way() else ()
        return [kind for kind in self._kinds.values() if kind.name not in busy]


class FileThread:
    """Owns the thread that uploads the files of all senders in order. The uploader's thread calls it."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._arrivals = threading.Semaphore(0)
        self._error: Exception | None = None
        self._is_closed = False

    @classmethod
    def start(cls) -> FileThread | None:
        """Returns a running instance, or None if the process can start no more threads."""
        files = cls()
        thread = start_thread("files", files._run)
        return None if thread.ident is None else files

    def put(self, upload: Callable[[], None]) -> None:
        self._waiting.append(upload)
        self._arrivals.release()

    def raise_error(self) -> None:
        """Raises the error that has ended the thread, if one has."""
        if self._error:
            raise self._error

    def close(self) -> None:
        """Lets no further upload begin. One that is under way cannot be interrupted."""
        self._is_closed = True
        self._arrivals.release()

    def _run(self) -> None:
        try:
            while self._arrivals.acquire() and not self._is_closed:
                self._waiting.popleft()()
        except Exception as error:
            self._error = error


def _is_for_a_person(record: Record) -> bool:
    return isinstance(record, Notice) or (isinstance(record, Text) and record.alert is not None)


def _reason(error: Exception) -> str:
    """Returns the error's text in a form that a sentence can go on from."""
    return str(error).rstrip(". ")
