"""Writes records to an open backend, and deals with what it does not take."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from ranktrack._delivery.file_thread import FileThread
from ranktrack._delivery.pacing import Pace
from ranktrack._delivery.positions import Address
from ranktrack._delivery.reports import Reporter
from ranktrack._delivery.retrying import (
    SYNC_TRIES,
    FailsAlone,
    OutOfTime,
    Retrier,
    refusal,
    telling_outages_apart,
)
from ranktrack._delivery.translate import CONSOLE, FILES, KINDS, POINT, Item, describe, kind_of, plural
from ranktrack._delivery.undelivered import Undelivered
from ranktrack._model.records import Artifact, Backend, Notice, Record, Text
from ranktrack._model.refusals import Incompatible, KindRefused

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
        self._backend, self._undelivered = backend, undelivered
        self._retrier, self._reporter = retrier, reporter
        self._checkpoint, self._is_gone = checkpoint, is_gone
        self._is_up = is_up
        limit: int | None = getattr(backend, "points_per_minute", None)
        self._pace = Pace(limit) if limit else None
        points = min(getattr(backend, "points_per_write", BATCH), limit or BATCH, BATCH)
        self._per_write = {POINT: points, CONSOLE: CONSOLE_BATCH}
        if histograms := getattr(backend, "histograms_per_write", None):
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
