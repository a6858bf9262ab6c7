"""Follows a run for one backend: from the saved position, until the run has ended."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ranktrack._delivery import averaging, outside_ids, positions
from ranktrack._delivery.axes import Axes
from ranktrack._delivery.deputy_watch import DeputyWatch
from ranktrack._delivery.feed import Feed, FolderMoved
from ranktrack._delivery.labels import Labels
from ranktrack._delivery.masking import MaskedBackend
from ranktrack._delivery.pacing import LoggingRate
from ranktrack._delivery.position_file import PositionFile
from ranktrack._delivery.positions import Position
from ranktrack._delivery.reports import Confirmed, Opened, Report, Reporter
from ranktrack._delivery.retrying import BackendLostData, GaveUp, Retrier, Urgency
from ranktrack._delivery.transfer import Transfer
from ranktrack._delivery.translate import POINT, Item
from ranktrack._journal import files, summary
from ranktrack._journal.lines import JournalReader, damage_note
from ranktrack._model.records import Artifact, Backend, Point, RunInfo, TrackerError
from ranktrack._model.refusals import Incompatible
from ranktrack._runtime import Warnings

POLL = 1.0


@dataclass(frozen=True)
class Task:
    folder: Path
    backend: str
    options: Mapping[str, Any]
    attempt: int | None
    """Where the live attempt to follow begins. None delivers what is there now, for `sync`."""
    patience: float
    """How long to go on without progress once the process that asked is gone."""
    position: Position | None = None
    """What an earlier uploader of this attempt had confirmed, in case it could not be saved."""


def wrap_up_time(seconds: float) -> float:
    """How much of the time that is left is kept for closing the run."""
    return min(seconds / 3, 10.0)


class Follower:
    """Owns one backend, its open journal and its position file, and decides when its run opens and ends.

    `run` has a thread or a process to itself. Other threads use only `urgency`.
    """

    def __init__(self, task: Task, report: Callable[[Report], None], warn: Warnings | None = None) -> None:
        """`warn` is the tracker's, if this runs in the training process."""
        self.urgency = Urgency(is_sync=task.attempt is None)
        self._task, self._warn = task, warn or Warnings()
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
                deputy = DeputyWatch(self._task.folder, self._journal, self._task.attempt)
                backend = MaskedBackend(self._backend)
                transfer = Transfer(
                    backend,
                    feed,
                    self._axes(feed, stack),
                    Labels(self._info, self._journal, position.offset),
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
        task, folder = self._task, self._task.folder
        self._window = averaging.mean_over_steps(task.backend, task.options)
        self._journal = self._retry(lambda: JournalReader(folder, self._note_damage))
        stack.callback(self._journal.close)
        self._info = self._retry(self._run_info)
        self._backend = self._retry(create, setting_up=True)
        self._info = self._retry(self._with_outside_id, setting_up=True)
        name = getattr(self._backend, "destination", lambda info: "")
        destination = self._retry(lambda: name(self._info), setting_up=True)
        self._is_in_folder = destination == "the run folder" or f"{folder}/" in f"{destination}/"
        path = positions.path_for(folder, task.backend, destination)
        self._file = self._retry(lambda: PositionFile(path, self._warn))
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

    def _axes(self, feed: Feed, stack: contextlib.ExitStack) -> Axes | None:
        if not getattr(self._backend, "takes_axes_as_steps", False):
            return None
        journal = self._retry(lambda: JournalReader(self._task.folder, lambda begin, end: None))
        stack.callback(journal.close)
        return Axes(journal, feed.position.offset, feed.naming.names)

    def _load_position(self) -> Position:
        saved = self._retry(self._file.load)
        found = max(self._task.position or saved, saved, key=positions.progress)
        position = positions.checked(found, self._journal, self._task.attempt)
        if position != found:
            self._reporter.remark(
                "the journal has lost a part that was already delivered. What was logged since is sent",
                "shortened",
            )
        if position != saved:
            self._save(position)
        return position

    def _has_work(self, position: Position) -> bool:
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

    def _open(self, position: Position) -> Position:
        """Returns the position to go on from."""
        if self.urgency.is_stopping:
            raise GaveUp
        removed = tuple(tag for tag in position.tags if tag not in self._info.tags)
        info = dataclasses.replace(self._info, removed_tags=removed)
        self._retry(lambda: MaskedBackend(self._backend).open(info), setting_up=True)
        if position.offset and getattr(self._backend, "is_new_run", False):
            self._reporter.remark("it no longer has this run, so the whole run is sent again", "vanished")
            self._save(position := Position())
        if url := getattr(self._backend, "url", None):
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

    def _save(self, position: Position) -> None:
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
            options={key: value for key, value in self._task.options.items() if key != averaging.OPTION},
            warn=self._reporter.remark,
        )

    def _note_damage(self, begin: int, end: int) -> None:
        self._reporter.remark(damage_note(self._task.folder, begin, end))
