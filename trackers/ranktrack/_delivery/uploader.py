"""Which of the records that were read a backend does not have."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from ranktrack._delivery import cursors, outside_ids, rewriting
from ranktrack._delivery.axes import AxisSteps
from ranktrack._delivery.cursors import Address, Cursor, CursorFile, Item, RefusedSpans, kind_of, name_of
from ranktrack._delivery.destination import (
    SYNC_TRIES,
    BackendLostData,
    FailsAlone,
    GaveUp,
    LoggingRate,
    OutOfTime,
    RateLimiter,
    Retrier,
    UploaderControl,
    refusal,
    telling_outages_apart,
)
from ranktrack._delivery.feed import (
    CONSOLE,
    FILES,
    KINDS,
    POINT,
    Feed,
    FolderMoved,
    WatchdogFindings,
    describe,
    plural,
)
from ranktrack._delivery.masking import MaskedBackend
from ranktrack._delivery.reports import Confirmed, Handed, Opened, Reporter, UploaderReport, UploadTask
from ranktrack._delivery.rewriting import CurrentLabels
from ranktrack._journal import files
from ranktrack._journal.lines import JournalReader, damage_note
from ranktrack._journal.read import summary
from ranktrack._model.backend import Backend, Incompatible, KindRefused
from ranktrack._model.records import (
    Artifact,
    Notice,
    Point,
    Record,
    Reference,
    RunInfo,
    Status,
    Text,
    TrackerError,
)
from ranktrack._runtime.threads import start_thread
from ranktrack._runtime.warnings import Warnings


class Undelivered:
    """Owns a position's `behind` and `refused`. The follower's thread and the file thread call it.

    The records of one kind are answered in the journal's order, from `rewind` on.
    """

    def __init__(self, position: Cursor) -> None:
        self._lock = threading.Lock()
        self._behind = dict(position.behind)
        self._refused: defaultdict[str, RefusedSpans] = defaultdict(dict)
        for kind, by_name in position.refused.items():
            self._refused[kind] = {name: list(spans) for name, spans in by_name.items()}
        self._to_offer: defaultdict[str, dict[str, deque[tuple[Address, Address]]]] = defaultdict(dict)
        """What was refused before the last `rewind`, and has had no new answer."""
        self._growing: defaultdict[str, set[str]] = defaultdict(set)
        """The names whose latest record was refused: another refusal extends that span."""

    def expect(self, kind: str, first: Address) -> None:
        """The backend lacks all of the kind from here on, until they are answered."""
        with self._lock:
            self._behind[kind] = min(first, self._behind.get(kind, first))

    def behind(self, kind: str) -> Address | None:
        return self._behind.get(kind)

    def lacks(self, item: Item) -> bool:
        """For the records that are read again after `rewind`."""
        address, record = item
        kind = kind_of(record)
        with self._lock:
            if kind in self._behind and address >= self._behind[kind]:
                return True
            for first, last in self._to_offer[kind].get(name_of(record), ()):
                if address <= last:
                    return address >= first
        return False

    def was_refused(self, item: Item) -> bool:
        """Whether a record that is being sent has had an answer before."""
        first_unsent = self._behind.get(kind_of(item[1]))
        return first_unsent is None or item[0] < first_unsent

    def answer(self, items: Sequence[Item], *, is_refused: bool) -> None:
        (line, index), record = items[-1]
        kind = kind_of(record)
        with self._lock:
            if kind in self._behind:
                self._behind[kind] = max(self._behind[kind], (line, index + 1))
            if is_refused or self._growing[kind] or self._to_offer[kind]:
                for address, each in items:
                    self._note(kind, name_of(each), address, is_refused)
            if isinstance(record, Artifact | Reference | Text) and not is_refused:
                self._refused[kind].pop(record.name, None)  # offered later, it would replace this newer one

    def rewind(self, kind: str) -> None:
        """The kind's refused records are about to be offered again."""
        with self._lock:
            self._to_offer[kind] = {name: deque(spans) for name, spans in self._spans(kind).items()}
            self._refused[kind], self._growing[kind] = {}, set()

    def settle(self, kind: str) -> None:
        """All records of the kind that were read have been answered, or no longer exist."""
        with self._lock:
            self._behind.pop(kind, None)
            self._growing[kind] -= self._to_offer.pop(kind, {}).keys()

    def snapshot(self) -> tuple[dict[str, Address], dict[str, RefusedSpans]]:
        with self._lock:
            refused = {kind: self._spans(kind) for kind in {*self._refused, *self._to_offer}}
            return dict(self._behind), {kind: spans for kind, spans in refused.items() if spans}

    def _spans(self, kind: str) -> RefusedSpans:
        refused = self._refused[kind]
        to_offer = self._to_offer[kind]
        found = {name: [*refused.get(name, ()), *to_offer.get(name, ())] for name in {**refused, **to_offer}}
        return {name: spans for name, spans in found.items() if spans}

    def _note(self, kind: str, name: str, address: Address, is_refused: bool) -> None:
        growing = self._growing[kind]
        old = self._to_offer[kind].get(name)
        while old and old[0][1] < address:
            old.popleft()
            growing.discard(name)  # the backend has the records that lie between two spans
        if is_refused:
            spans = self._refused[kind].setdefault(name, [])
            spans.append((spans.pop()[0] if name in growing else address, address))
            growing.add(name)
        else:
            growing.discard(name)
        if old and old[0][0] <= address:
            _, last = old.popleft()
            if address < last:
                old.appendleft(((address[0], address[1] + 1), last))
            else:
                growing.discard(name)


# MERGED from file_thread: Uploads files beside the other records, for a backend that allows it.


class FileThread:
    """Owns the files that wait, and the thread that gives them to `send`. The follower's thread calls it."""

    def __init__(self, send: Callable[[Item], None]) -> None:
        self._send = send
        self._waiting: deque[Item] = deque()
        self._arrivals = threading.Semaphore(0)
        self._error: Exception | None = None
        self._is_closed = False
        self.has_started = start_thread("files", self._run).ident is not None

    def put(self, item: Item) -> None:
        self._waiting.append(item)
        self._arrivals.release()

    def is_idle(self) -> bool:
        """Raises what has ended the thread, if anything has."""
        if self._error:
            raise self._error
        return not self._waiting

    def close(self) -> None:
        """An upload that is under way cannot be interrupted, but no other begins."""
        self._is_closed = True
        self._arrivals.release()

    def _run(self) -> None:
        try:
            while self._arrivals.acquire() and not self._is_closed:
                self._send(self._waiting[0])
                self._waiting.popleft()
        except Exception as error:
            self._error = error


# MERGED from record_writer: Writes records to an open backend, and deals with what it does not take.


BATCH = 10_000
CONSOLE_BATCH = 100
HISTOGRAM = "Distribution"
RETRY_KIND_AFTER = 60.0
MOST_IN_DOUBT = 20
"""If more records than this fail one after another, the backend refuses their whole kind."""


class RecordWriter:
    """Owns the records between the journal and the backend, and the kinds that are set aside.

    The follower's thread calls it; the file thread runs only `_send`. `checkpoint` is called on the
    follower's thread between writes, with whether the position should be saved at once.

    A failing record is *in doubt* while it is unclear whether the backend refuses that record or its
    whole kind. If the backend takes a later record of the kind, those in doubt are skipped. If it does
    not, the kind is set aside, and tried again from the first of them.
    """

    def __init__(
        self,
        backend: Backend,
        undelivered: Undelivered,
        retrier: Retrier,
        reporter: Reporter,
        checkpoint: Callable[[bool], None],
        is_gone: Callable[[Artifact], bool],
        is_up: Callable[[], bool],
    ) -> None:
        self._backend = backend
        self._undelivered = undelivered
        self._retrier = retrier
        self._reporter = reporter
        self._checkpoint = checkpoint
        self._is_gone = is_gone
        self._is_up = is_up
        limit: int | None = getattr(backend, "points_per_minute", None)
        self._pace = RateLimiter(limit) if limit else None
        points = min(getattr(backend, "points_per_write", BATCH), limit or BATCH, BATCH)
        self._per_write = {POINT: points, CONSOLE: CONSOLE_BATCH}
        histograms = getattr(backend, "histograms_per_write", None)
        if histograms:
            self._per_write[HISTOGRAM] = histograms
        self._gathered: dict[str, list[Item]] = {kind: [] for kind in KINDS}
        """Each record stays here until it has been answered, unless it is for the file thread."""
        self._aside: dict[str, float] = {}
        """The kinds of which nothing is written for now, and when each is tried again."""
        self._in_doubt: dict[str, list[tuple[Item, KindRefused]]] = {kind: [] for kind in KINDS}
        self._skipped_kinds: set[str] = set()
        """Of the records that were in doubt. They get one more try at the end."""
        self._files: FileThread | None = None
        if getattr(backend, "files_in_parallel", False):
            files = FileThread(lambda item: self._send([item], lambda now: None))
            self._files = files if files.has_started else None
        self.answered = 0
        """How many records the backend has taken or refused."""
        self.urgent = 0
        """How many of those ask for a flush at once: a person waits, or an artifact's copy fills the disk."""
        self.why_lacking: dict[str, str] = {}
        self.first_console: Address | None = None
        """Of the console records that were written since `forget_console`."""

    def add(self, items: list[Item]) -> None:
        """Takes records of one kind. Points and console lines are gathered into large writes."""
        kind = kind_of(items[0][1])
        if kind in self._aside:
            return
        if kind in FILES and self._files:
            for item in items:
                self._files.put(item)
            return
        self._gathered[kind] += items
        if _is_for_a_person(items[0][1]):  # ahead of the points, which may have to keep a pace
            self._write_gathered(kind)
            return
        enough = BATCH if kind == POINT else self._per_write.get(kind, 1)
        if len(self._gathered[kind]) >= enough:
            self.write_gathered()

    def write_gathered(self) -> None:
        for kind in self._gathered:
            self._write_gathered(kind)

    def write_unaddressed(self, record: Record) -> None:
        """For a record from outside the journal. If it is refused, nothing will offer it again."""
        try:
            why = self._retrier.call(lambda: self._write([record]))
        except (KindRefused, Incompatible) as error:
            why = str(error)
        if why:
            self._say_skipped(record, why)

    def has_files_under_way(self) -> bool:
        return self._files is not None and not self._files.is_idle()

    def finished_kinds(self) -> list[str]:
        """Those of which every record that was added has been answered."""
        busy = FILES if self.has_files_under_way() else ()  # first: the file thread may set a kind aside
        idle = [kind for kind in KINDS if kind not in busy]
        return [k for k in idle if not (self._in_doubt[k] or k in self._aside or self._gathered[k])]

    def is_aside(self, kind: str) -> bool:
        return kind in self._aside

    def set_aside(self, kind: str, why: Exception) -> None:
        is_for_now = isinstance(why, KindRefused)
        self._aside[kind] = time.monotonic() + RETRY_KIND_AFTER if is_for_now else math.inf
        self._gathered[kind].clear()
        self._in_doubt[kind].clear()
        text = self.why_lacking[kind] = str(why).rstrip(". ")
        if not isinstance(why, OutOfTime):
            self._reporter.remark(
                f"it does not take {plural(kind)}{' for now' * is_for_now}: {text}. "
                "They are kept, and the rest is delivered",
                f"aside {kind}",
            )

    def take_back(self, *, early: bool) -> list[str]:
        """Ends the wait of the kinds that are due, or `early` of all that have hope, and returns them."""
        busy = FILES if self.has_files_under_way() else ()
        self._set_aside_those_in_doubt(busy)
        now = time.monotonic() + RETRY_KIND_AFTER * early
        due = [kind for kind, at in list(self._aside.items()) if at <= now and kind not in busy]
        if early:
            due += sorted(self._skipped_kinds - {*self._aside, *busy})
        for kind in due:
            self._aside.pop(kind, None)
        return due

    def forget_console(self) -> None:
        self.first_console = None

    def close(self) -> None:
        if self._files:
            self._files.close()

    def _set_aside_those_in_doubt(self, busy: Sequence[str]) -> None:
        for kind, in_doubt in self._in_doubt.items():
            if kind not in busy and in_doubt:
                self.set_aside(kind, in_doubt[-1][1])

    def _write_gathered(self, kind: str) -> None:
        while items := self._gathered[kind]:
            self._send(items[: self._per_write.get(kind, 1)], self._checkpoint)

    def _say_skipped(self, record: Record, why: str) -> None:
        what = describe(record)
        self._reporter.remark(f"skipped {what}, which it refuses: {why}", f"refused {what}")

    def _send(
        self, items: Sequence[Item], checkpoint: Callable[[bool], None], tries: int = SYNC_TRIES
    ) -> None:
        kind = kind_of(items[0][1])
        if kind in self._aside:
            return
        records = [record for _, record in items]
        if self._in_doubt[kind] or (kind in self._skipped_kinds and len(items) == 1):
            tries = 1
        failure: KindRefused | None = None
        try:
            if kind == POINT:
                self._keep_pace(len(records))
            why = self._retrier.call(
                telling_outages_apart(lambda: self._write(records), self._is_up, tries),
                can_skip=kind == POINT or kind in FILES,
                before_pause=lambda: checkpoint(True),
            )
        except KindRefused as error:
            if kind == CONSOLE and not isinstance(error, FailsAlone):  # It is stored as one text.
                self.set_aside(kind, error)
                return
            failure = error
            why = str(error).rstrip(". ") or repr(error)
        except (Incompatible, OutOfTime) as error:
            # An outage on anything but a file would be one for the later records too.
            if isinstance(error, OutOfTime) and error.__cause__ and kind not in FILES:
                raise
            self.set_aside(kind, error)
            return
        if why and len(items) > 1:
            self._send(items[: len(items) // 2], checkpoint, tries=1)
            self._send(items[len(items) // 2 :], checkpoint, tries=1)
            return
        if failure and not self._undelivered.was_refused(items[0]):
            self._put_in_doubt(items[0], failure)
            return
        self._skip_those_in_doubt(kind)
        if why:
            self.why_lacking[kind] = why
            self._say_skipped(records[0], why)
        elif self._pace and kind == POINT:
            self._pace.add(len(records), time.monotonic())
        if kind not in self._aside:  # the flush before a pause may have done that
            self._undelivered.answer(items, is_refused=bool(why))
            del self._gathered[kind][: len(items)]
        if kind == CONSOLE:
            self.first_console = self.first_console or items[0][0]
        self.answered += len(items)
        self.urgent += isinstance(records[0], Artifact) or _is_for_a_person(records[0])
        checkpoint(False)

    def _put_in_doubt(self, item: Item, failure: KindRefused) -> None:
        kind = kind_of(item[1])
        self.why_lacking[kind] = str(failure).rstrip(". ")
        if kind not in self._aside:
            self._in_doubt[kind].append((item, failure))
            del self._gathered[kind][:1]
        if len(self._in_doubt[kind]) > MOST_IN_DOUBT:
            self.set_aside(kind, failure)

    def _skip_those_in_doubt(self, kind: str) -> None:
        for item, failure in self._in_doubt[kind]:
            self._undelivered.answer([item], is_refused=True)
            self._say_skipped(item[1], str(failure))
            self._skipped_kinds.add(kind)
        self._in_doubt[kind].clear()

    def _write(self, records: Sequence[Record]) -> str | None:
        def is_gone() -> bool:
            """A superseded copy may be deleted at any moment, to keep room on the disk."""
            return isinstance(records[0], Artifact) and self._is_gone(records[0])

        try:
            return None if is_gone() else refusal(self._backend, records)
        except Exception as error:
            if is_gone() and not isinstance(error, BrokenPipeError):
                return None
            raise

    def _keep_pace(self, count: int) -> None:
        if self._pace and self._pace.delay(count, time.monotonic()):
            self._checkpoint(True)
            why = f"it takes at most {self._pace.limit:,} points a minute"
            self._retrier.pause(self._pace.delay(count, time.monotonic()), why, can_skip=True)


def _is_for_a_person(record: Record) -> bool:
    return isinstance(record, Notice) or (isinstance(record, Text) and record.alert is not None)


# MERGED from transfer: Moves records from a journal to an open backend, and the position along with what it
# confirms.


FLUSH_EVERY = 5.0
FLUSH_AFTER = 100_000
"""Seconds and records. A backend may hold in memory all that it has not flushed."""


class Transfer:
    """Owns the `Undelivered` and the `RecordWriter` of one open backend. The follower's thread calls it."""

    def __init__(
        self,
        backend: Backend,
        feed: Feed,
        axes: AxisSteps | None,
        labels: CurrentLabels,
        deputy: WatchdogFindings,
        retrier: Retrier,
        reporter: Reporter,
        save: Callable[[Cursor], None],
        is_gone: Callable[[Artifact], bool],
        is_up: Callable[[], bool],
    ) -> None:
        self._backend = backend
        self._feed = feed
        self._urgency = retrier.urgency
        self._deputy = deputy
        self._reporter = reporter
        self._save = save
        self._retrier = retrier
        self._undelivered = Undelivered(feed.position)
        self._writer = RecordWriter(
            backend, self._undelivered, self._retrier, reporter, self._checkpoint, is_gone, is_up
        )
        self._flushed_at = time.monotonic()
        self._answered = 0
        self._urgent = 0
        """As of the last flush, confirmed or not."""
        self._is_unconfirmed = False
        self._reported = 0
        self._to_read_again = feed.position.lacking
        self._labels = labels
        self._axes = axes
        self._awaiting_axes: defaultdict[str, deque[list[Item]]] = defaultdict(deque)
        """By kind, the lines from the first whose axis has no value for it yet."""

    def postpones_points(self, line: int) -> bool:
        """Whether a line of points need not be unpacked now. If so, it is noted as lacking."""
        is_aside = self._writer.is_aside(POINT)
        if is_aside:
            self._undelivered.expect(POINT, (line, 0))
        return is_aside

    def has_files_under_way(self) -> bool:
        return self._writer.has_files_under_way()

    def send(self, lines: Iterable[list[Item]]) -> None:
        """Sends records that are read for the first time."""
        late_points = 0
        for items in lines:
            if items:
                self._undelivered.expect(kind := kind_of(items[0][1]), items[0][0])
                late_points += len(items) if kind == POINT and self._urgency.is_wrapping_up else 0
                # The status matters more than a backlog.
                if late_points > BATCH and not self._writer.is_aside(POINT):
                    self._writer.set_aside(POINT, OutOfTime("there was no time to send them all"))
                self._add(items)
            if self._urgency.is_stopping:
                return
        self._release_waiting()
        self._writer.write_gathered()
        self._checkpoint(False)

    def catch_up(self, *, early: bool = False) -> None:
        """Offers again what an earlier uploader left, and the kinds that were set aside and are due."""
        self._to_read_again += self._writer.take_back(early=early)
        for kind in list(self._to_read_again):
            start = self._position().complete_to(kind)
            self._undelivered.rewind(kind)
            self._awaiting_axes[kind].clear()
            for items in self._feed.read_again(kind, start, self._undelivered.lacks):
                if self._urgency.is_stopping:
                    raise GaveUp
                if self._writer.is_aside(kind):
                    break
                if items:
                    self._add(items)
            self._release_waiting()
            self._writer.write_gathered()
            self._to_read_again.remove(kind)

    def close(self, status: Status) -> bool:
        """Ends the backend's run. Returns whether it has all that was read."""
        self._settle()
        self._writer.close()
        position = self._position()
        if status != "running" and POINT not in position.lacking and not position.window_sizes:
            self._show_last_values()
        try:
            self._retrier.call(lambda: self._backend.close(status))
        except KindRefused as error:
            position = self._without_console(position, error)
        self._save(replace(position, closed=status != "running"))
        why = self._writer.why_lacking
        # Records wait for their axis only in a live run, which has more to come anyway.
        lacking = [kind for kind in position.lacking if kind in why or not self._awaiting_axes[kind]]
        if lacking and not self._urgency.is_stopping:
            parts = (f"{plural(kind)}: {why.get(kind, 'the upload takes longer')}" for kind in lacking)
            self._reporter.trouble("it lacks " + "; and ".join(parts), is_final=True)
        return not lacking

    def abandon(self) -> None:
        """Keeps what progress one last flush can confirm."""
        if self._is_unconfirmed or self._writer.answered > self._answered:
            with contextlib.suppress(Exception):
                position = self._position()
                if self._backend.flush() is not False:
                    self._save(position)

    def release(self) -> None:
        self._writer.close()

    def _add(self, items: list[Item]) -> None:
        kind = kind_of(items[0][1])
        if kind == "Annotation":
            items = [self._labels.current(item) for item in items]
        waiting = self._awaiting_axes[kind]
        if waiting or not self._add_unless_early(items):
            waiting.append(items)

    def _add_unless_early(self, items: list[Item]) -> bool:
        with_steps = self._axes.with_steps(items) if self._axes else items
        if with_steps:
            self._writer.add(with_steps)
        return bool(with_steps)

    def _release_waiting(self) -> None:
        if not (self._axes and any(self._awaiting_axes.values())):
            return
        self._axes.read_on()
        if self._feed.position.status != "running":
            self._axes.end_attempt(self._feed.position.offset)
        for waiting in list(self._awaiting_axes.values()):
            while waiting and self._add_unless_early(waiting[0]):
                waiting.popleft()

    def _show_last_values(self) -> None:
        """An axis or a restart may go back. A list of runs would then show an older value."""
        show = getattr(self._backend, "show_last_values", None)
        if not show:
            return
        values = self._feed.last_values_after_a_restart()
        if self._axes:
            values |= self._axes.last_values(self._feed.position.offset)
        if values:
            with contextlib.suppress(KindRefused, TrackerError):
                self._retrier.call(lambda: show(values))

    def _checkpoint(self, now: bool) -> None:
        self._report_progress()
        if not now:  # else a write is about to be repeated, and no other may come between
            for record in self._deputy.news(self._feed.position):
                self._writer.write_unaddressed(record)
                self._flush()
        new = self._writer.answered - self._answered
        now = now or new >= FLUSH_AFTER or self._writer.urgent > self._urgent
        if (new or self._is_unconfirmed) and (now or time.monotonic() - self._flushed_at > FLUSH_EVERY):
            self._flush()

    def _report_progress(self) -> None:
        """Reading runs ahead of writing, by minutes where the points are paced."""
        unsent = None if self._writer.is_aside(POINT) else self._undelivered.behind(POINT)
        offset = unsent[0] if unsent else self._feed.position.offset
        if offset != self._reported:
            self._reported = offset
            self._reporter.send(Handed(offset))

    def _flush(self) -> None:
        # Taken first, since a file that is uploaded during the flush is not confirmed by it.
        self._answered, self._urgent = self._writer.answered, self._writer.urgent
        self._settle()
        position = self._position()
        try:
            self._is_unconfirmed = self._retrier.call(self._backend.flush) is False
        except KindRefused as error:
            position = self._without_console(position, error)
            self._is_unconfirmed = False
        except Incompatible as error:  # `close` may still confirm
            self._reporter.remark(str(error), "incompatible")
            self._is_unconfirmed = True
        if not self._is_unconfirmed:
            self._writer.forget_console()
            self._save(position)
        self._flushed_at = time.monotonic()

    def _without_console(self, position: Cursor, error: KindRefused) -> Cursor:
        """Console text is the one kind that a backend holds back until a flush, so it is what was refused."""
        first = self._writer.first_console
        if not first:
            return position
        self._undelivered.expect(CONSOLE, first)
        self._writer.set_aside(CONSOLE, error)
        return replace(position, behind=position.behind | {CONSOLE: first})

    def _settle(self) -> None:
        for kind in self._writer.finished_kinds():
            if kind not in self._to_read_again and not self._awaiting_axes[kind]:
                self._undelivered.settle(kind)

    def _position(self) -> Cursor:
        behind, refused = self._undelivered.snapshot()
        crc = self._feed.checksum()
        position = replace(self._feed.position, closed=False, checksum=crc, tags=self._labels.tags)
        return replace(position, behind=behind, refused=refused)


# MERGED from follower: Follows a run for one backend: from the saved position, until the run has ended.


POLL = 1.0


class Uploader:
    """Owns one backend, its open journal and its position file, and decides when its run opens and ends.

    `run` has a thread or a process to itself. Other threads use only `urgency`.
    """

    def __init__(
        self, task: UploadTask, report: Callable[[UploaderReport], None], warn: Warnings | None = None
    ) -> None:
        """`warn` is the tracker's, if this runs in the training process."""
        self.urgency = UploaderControl(is_sync=task.attempt is None)
        self._task = task
        self._warn = warn or Warnings()
        self._last_attempt = math.inf if task.attempt is None else task.attempt
        self._reporter = Reporter(report, task.options, in_trainer=warn is not None)
        self._retrier = Retrier(self.urgency, self._reporter)
        self._retry = self._retrier.call

    def run(self, create: Callable[[], Backend]) -> bool:
        """Returns whether all was delivered. After `BackendLostData`, call it again to go on."""
        try:
            with contextlib.ExitStack() as stack:
                self._set_up(create, stack)
                position = self._load_position()
                if not (self._has_work(position) or self._may_be_deleted()):
                    return True
                position = self._open(position)
                position = position.with_window(self._window, position.first_unsent(POINT))
                feed = Feed(self._task.folder, self._journal, position)
                deputy = WatchdogFindings(self._task.folder, self._journal, self._task.attempt)
                backend = MaskedBackend(self._backend)
                transfer = Transfer(
                    backend,
                    feed,
                    self._axes(feed, stack),
                    CurrentLabels(self._info, self._journal, position.offset),
                    deputy,
                    self._retrier,
                    self._reporter,
                    self._save,
                    self._is_gone,
                    self._is_up,
                )
                stack.callback(transfer.release)
                try:
                    return self._follow(feed, transfer)
                except GaveUp:
                    transfer.abandon()
                    raise
        except GaveUp:
            return False
        except (Incompatible, TrackerError) as error:
            self._reporter.trouble(error, is_final=True)
            return False
        except BackendLostData:
            raise
        except Exception as error:
            self._reporter.trouble(error)  # an uploader process has no stderr
            raise

    def _set_up(self, create: Callable[[], Backend], stack: contextlib.ExitStack) -> None:
        task = self._task
        folder = self._task.folder
        self._window = rewriting.mean_over_steps(task.backend, task.options)
        self._journal = self._retry(lambda: JournalReader(folder, self._note_damage))
        stack.callback(self._journal.close)
        self._info = self._retry(self._run_info)
        self._backend = self._retry(create, setting_up=True)
        self._info = self._retry(self._with_outside_id, setting_up=True)
        name = getattr(self._backend, "destination", lambda info: "")
        destination = self._retry(lambda: name(self._info), setting_up=True)
        self._is_in_folder = destination == "the run folder" or f"{folder}/" in f"{destination}/"
        path = cursors.path_for(folder, task.backend, destination)
        self._file = self._retry(lambda: CursorFile(path, self._warn))
        stack.callback(self._file.lock.close)
        while not self._file.lock.acquire():
            if self.urgency.is_sync and self._writer_is_alive():
                self._reporter.trouble("the run is live, and its own uploader is delivering it")
                raise GaveUp
            if self.urgency.is_stopping:
                raise GaveUp
            if self.urgency.is_sync:
                self._reporter.remark("waiting for another process that is delivering this run")
            self.urgency.sleep(0.1)

    def _with_outside_id(self) -> RunInfo:
        if not isinstance(self._backend, outside_ids.TakesOutsideIds):
            return self._info
        is_sync = self.urgency.is_sync
        return outside_ids.resolved(self._info, self._backend, self._task.backend, is_sync=is_sync)

    def _axes(self, feed: Feed, stack: contextlib.ExitStack) -> AxisSteps | None:
        if not getattr(self._backend, "takes_axes_as_steps", False):
            return None
        journal = self._retry(lambda: JournalReader(self._task.folder, lambda begin, end: None))
        stack.callback(journal.close)
        return AxisSteps(journal, feed.position.offset, feed.naming.names)

    def _load_position(self) -> Cursor:
        saved = self._retry(self._file.load)
        found = max(self._task.position or saved, saved, key=cursors.progress)
        position = cursors.checked(found, self._journal, self._task.attempt)
        if position != found:
            self._reporter.remark(
                "the journal has lost a part that was already delivered. What was logged since is sent",
                "shortened",
            )
        if position != saved:
            self._save(position)
        return position

    def _has_work(self, position: Cursor) -> bool:
        if position.attempt > self._last_attempt:
            return False  # a later attempt's uploader came first
        if position.lacking or position.offset <= (self._task.attempt or 0):
            return True
        is_waiting = self.urgency.is_sync and position.status == "running" and self._writer_is_alive()
        has_more = next(self._journal.read(position.offset), None) is not None
        return has_more or not (position.closed or is_waiting)

    def _may_be_deleted(self) -> bool:
        """For a run that was delivered whole. Opening it would tell too, but would mark it as running."""
        has_run = getattr(self._backend, "has_run", None)
        try:
            return bool(self.urgency.is_sync and has_run and not has_run(self._info))
        except Exception as error:
            self._reporter.remark(
                f"could not ask whether it still has the run: {self._reporter.explain(error)}"
            )
            return False

    def _open(self, position: Cursor) -> Cursor:
        """Returns the position to go on from."""
        if self.urgency.is_stopping:
            raise GaveUp
        removed = tuple(tag for tag in position.tags if tag not in self._info.tags)
        info = dataclasses.replace(self._info, removed_tags=removed)
        self._retry(lambda: MaskedBackend(self._backend).open(info), setting_up=True)
        if position.offset and getattr(self._backend, "is_new_run", False):
            self._reporter.remark("it no longer has this run, so the whole run is sent again", "vanished")
            self._save(position := Cursor())
        url = getattr(self._backend, "url", None)
        if url:
            self._reporter.send(Opened(url := self._reporter.masked(str(url))))
        return replace(position, url=url or position.url)

    def _follow(self, feed: Feed, transfer: Transfer) -> bool:
        urgency = self.urgency
        limit = None if urgency.is_sync else getattr(self._backend, "points_per_minute", None)
        rate = LoggingRate(limit) if limit else None
        while not urgency.is_stopping:
            alive = self._writer_is_alive()  # first: a writer found dead has written all that it will
            try:
                transfer.catch_up()
                lines = feed.read(last_attempt=self._last_attempt, postpones_points=transfer.postpones_points)
                transfer.send(self._watch_rate(lines, rate) if rate else lines)
                if feed.position.status == "running" and not alive and not urgency.is_stopping:
                    transfer.send(feed.salvage_results(feed.position.offset))
                    transfer.send([feed.salvage(feed.position.offset)])
                is_mine = feed.position.offset > self._last_attempt or not alive
                if urgency.is_sync or (is_mine and feed.position.status != "running"):
                    self._deliver_the_rest(transfer)
                    break
            except FolderMoved:
                if urgency.is_orphaned or urgency.is_sync:
                    urgency.stop()
            except GaveUp as error:
                if error.__cause__ or not urgency.is_stopping:  # else it was stopped in a pause
                    raise
            urgency.sleep(0.05 if urgency.is_hurried else POLL)
        if urgency.is_stopping:
            transfer.close("running")
            return False
        return transfer.close(feed.position.status or "failed")

    def _deliver_the_rest(self, transfer: Transfer) -> None:
        """Waits for the files, and gives the kinds that were set aside a last try."""
        urgency = self.urgency
        for is_last in (False, True):
            while transfer.has_files_under_way() and not (urgency.is_wrapping_up or urgency.is_stopping):
                transfer.send([])
                urgency.sleep(0.05)
            if not (is_last or urgency.is_sync or urgency.is_wrapping_up or urgency.is_stopping):
                transfer.catch_up(early=True)

    def _watch_rate(self, lines: Iterator[list[Item]], rate: LoggingRate) -> Iterator[list[Item]]:
        for items in lines:
            if items and isinstance(first := items[0][1], Point):
                factor = rate.excess(len(items), first.time, items[-1][1].time)
                if factor:
                    self._reporter.remark(rate.advice(factor, self._task.backend, self._window), "outpaced")
            yield items

    def _writer_is_alive(self) -> bool:
        if self.urgency.is_sync:
            return summary.writer_is_alive(summary.load(self._task.folder), self._task.folder)
        return not self.urgency.is_orphaned

    def _is_gone(self, artifact: Artifact) -> bool:
        return not files.follow_renaming(artifact.path).exists() and self._journal.is_in_place

    def _is_up(self) -> bool:
        """Whether the backend answers a question. Without `has_run`, every failure counts as an outage."""
        has_run = getattr(self._backend, "has_run", None)
        try:
            return bool(has_run and has_run(self._info))
        except Exception:
            return False

    def _save(self, position: Cursor) -> None:
        self._file.save(position)
        self._reporter.send(Confirmed(position, self._is_in_folder))

    def _run_info(self) -> RunInfo:
        run = summary.load(self._task.folder)
        return RunInfo(
            id=run.id,
            name=run.name,
            project=run.project,
            tags=tuple(run.tags),
            group=run.group,
            notes=run.notes,
            time=run.started,
            dir=self._task.folder,
            options={
                key: value for key, value in self._task.options.items() if key != rewriting.AVERAGING_OPTION
            },
            warn=self._reporter.remark,
        )

    def _note_damage(self, begin: int, end: int) -> None:
        self._reporter.remark(damage_note(self._task.folder, begin, end))
