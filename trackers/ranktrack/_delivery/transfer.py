"""Moves records from a journal to an open backend, and the position along with what it confirms."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ranktrack._delivery.axes import Axes
from ranktrack._delivery.deputy_watch import DeputyWatch
from ranktrack._delivery.feed import Feed
from ranktrack._delivery.labels import Labels
from ranktrack._delivery.positions import Position
from ranktrack._delivery.record_writer import BATCH, RecordWriter
from ranktrack._delivery.reports import Handed, Reporter
from ranktrack._delivery.retrying import GaveUp, OutOfTime, Retrier
from ranktrack._delivery.translate import CONSOLE, POINT, Item, kind_of, plural
from ranktrack._delivery.undelivered import Undelivered
from ranktrack._model.records import Artifact, Backend, Status, TrackerError
from ranktrack._model.refusals import Incompatible, KindRefused

FLUSH_EVERY, FLUSH_AFTER = 5.0, 100_000
"""Seconds and records. A backend may hold in memory all that it has not flushed."""


class Transfer:
    """Owns the `Undelivered` and the `RecordWriter` of one open backend. The follower's thread calls it."""

    def __init__(
        self,
        backend: Backend,
        feed: Feed,
        axes: Axes | None,
        labels: Labels,
        deputy: DeputyWatch,
        retrier: Retrier,
        reporter: Reporter,
        save: Callable[[Position], None],
        is_gone: Callable[[Artifact], bool],
        is_up: Callable[[], bool],
    ) -> None:
        self._backend, self._feed, self._urgency = backend, feed, retrier.urgency
        self._deputy, self._reporter, self._save = deputy, reporter, save
        self._retrier, self._undelivered = retrier, Undelivered(feed.position)
        self._writer = RecordWriter(
            backend, self._undelivered, self._retrier, reporter, self._checkpoint, is_gone, is_up
        )
        self._flushed_at, self._answered, self._urgent = time.monotonic(), 0, 0
        """As of the last flush, confirmed or not."""
        self._is_unconfirmed, self._reported = False, 0
        self._to_read_again = feed.position.lacking
        self._labels = labels
        self._axes = axes
        self._awaiting_axes: defaultdict[str, deque[list[Item]]] = defaultdict(deque)
        """By kind, the lines from the first whose axis has no value for it yet."""

    def postpones_points(self, line: int) -> bool:
        """Whether a line of points need not be unpacked now. If so, it is noted as lacking."""
        if is_aside := self._writer.is_aside(POINT):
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
            position, self._is_unconfirmed = self._without_console(position, error), False
        except Incompatible as error:  # `close` may still confirm
            self._reporter.remark(str(error), "incompatible")
            self._is_unconfirmed = True
        if not self._is_unconfirmed:
            self._writer.forget_console()
            self._save(position)
        self._flushed_at = time.monotonic()

    def _without_console(self, position: Position, error: KindRefused) -> Position:
        """Console text is the one kind that a backend holds back until a flush, so it is what was refused."""
        if not (first := self._writer.first_console):
            return position
        self._undelivered.expect(CONSOLE, first)
        self._writer.set_aside(CONSOLE, error)
        return replace(position, behind=position.behind | {CONSOLE: first})

    def _settle(self) -> None:
        for kind in self._writer.finished_kinds():
            if kind not in self._to_read_again and not self._awaiting_axes[kind]:
                self._undelivered.settle(kind)

    def _position(self) -> Position:
        behind, refused = self._undelivered.snapshot()
        crc = self._feed.checksum()
        position = replace(self._feed.position, closed=False, checksum=crc, tags=self._labels.tags)
        return replace(position, behind=behind, refused=refused)
