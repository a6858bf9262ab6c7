"""Reads a journal from the saved position and feeds one backend, until the run has ended."""

from __future__ import annotations

import contextlib
import copy
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ranktrack._delivery import positions
from ranktrack._delivery.reports import Confirmed, Notice, Opened, Read, Report, Trouble
from ranktrack._delivery.translate import describe, records_of
from ranktrack._journal import summary
from ranktrack._journal.lines import JournalReader, damage_note
from ranktrack._journal.locks import Lock
from ranktrack._journal.replay import Replay
from ranktrack._journal.stalls import call_unless_stuck
from ranktrack._model.entries import ConsoleEntry, EndEntry, FileEntry, StartEntry
from ranktrack._model.records import Artifact, Backend, Console, Point, Record, RunInfo, TrackerError
from ranktrack._model.secrets import Masker
from ranktrack._model.text import cut, encodable
from ranktrack._runtime import Wakeup, Warnings, is_shortage

BATCH = 10_000
POLL = 1.0
FLUSH_EVERY, FLUSH_AFTER = 5.0, 100_000
"""Seconds and records. A backend may hold in memory all that it has not flushed."""
SYNC_TRIES = 4
_SAVE_WAIT = 2.0
T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    folder: Path
    backend: str
    options: Mapping[str, Any]
    attempt: int | None
    """Where the live attempt to follow begins. None delivers what is there now, for `sync`."""
    patience: float
    """How long to go on without progress once the process that asked is gone."""
    position: positions.Position | None = None
    """What an earlier uploader of this attempt had confirmed, in case it could not be saved."""


class GaveUp(Exception):
    pass


class Broken(Exception):
    """The backend has lost what it had not confirmed."""


class Follower:
    """Owns one backend and its position. `run` has a thread or a process to itself, and calls `report`.

    Any thread may call `hurry`, `stop` and `orphan`.
    """

    def __init__(self, task: Task, report: Callable[[Report], None], warn: Warnings | None = None) -> None:
        """`warn` is the tracker's, if this runs in the training process."""
        self._task, self._report, self._tracker_warn = task, report, warn
        self._saving: Future[None] | None = None
        self._masker = Masker()
        self._masker.learn({**os.environ, "options": task.options})
        self._wakeup = Wakeup()
        self._hurried = task.attempt is None
        self._stopping = self._orphaned = self._opened = self._unflushed = False
        self._written = 0
        self._flushed = time.monotonic()

    def hurry(self) -> None:
        """The run has ended: look now, and retry sooner."""
        self._hurried = True
        self._wakeup.wake()

    def stop(self) -> None:
        """Save the position and leave, even if there is more."""
        self._stopping = True
        self.hurry()

    def orphan(self) -> None:
        """The process that asked for this has died."""
        self._orphaned = True
        (self.stop if self._task.attempt is None else self.hurry)()

    def run(self, create: Callable[[], Backend]) -> bool:
        """Returns whether all was delivered. After `Broken`, another call goes on from the saved position."""
        self._opened = self._unflushed = False
        try:
            with contextlib.ExitStack() as stack:
                self._journal = self._retry(lambda: JournalReader(self._task.folder, self._note_damage))
                stack.callback(self._journal.close)
                self._info = self._retry(self._run_info)
                self._backend = self._retry(create, setting_up=True)
                name = getattr(self._backend, "destination", lambda info: "")
                destination = self._retry(lambda: name(self._info), setting_up=True)
                self._is_in_folder = (
                    destination == "the run folder" or f"{self._task.folder}/" in f"{destination}/"
                )
                self._path = positions.path_for(self._task.folder, self._task.backend, destination)
                self._lock = self._retry(self._make_lock)
                stack.callback(self._lock.close)
                self._wait_for_lock()
                return self._follow()
        except GaveUp:
            return False
        except Broken:
            raise
        except Exception as error:
            self._complain(error)  # an uploader process has no stderr
            raise

    def _make_lock(self) -> Lock:
        for folder in (self._path.parent.parent, self._path.parent):  # never a run folder that was moved
            folder.mkdir(exist_ok=True)
        return Lock(self._path.with_suffix(".lock"))

    def _wait_for_lock(self) -> None:
        while not self._lock.acquire():
            if self._task.attempt is None and self._writer_is_alive():
                self._report(Trouble("the run is live, and its own uploader is delivering it"))
                raise GaveUp
            if self._stopping:
                raise GaveUp
            self._wakeup.sleep(0.1)

    def _follow(self) -> bool:
        saved = self._retry(lambda: positions.load(self._path))
        at = self._at = max(
            saved, copy.copy(self._task.position) or saved, key=lambda at: (at.offset, at.closed)
        )
        if at is not saved:
            self._save()
        if at.attempt > self._last_attempt:
            return True  # a later attempt's uploader came first
        if self._task.attempt is not None and at.offset <= self._task.attempt:
            self._open()  # at once, so that the link is printed
        while True:
            alive = self._writer_is_alive()  # first: a writer found dead has written all that it will
            self._write_all(self._read())
            if at.status == "running" and not alive and not self._stopping:
                self._write_all(self._salvage(at.offset))
            is_mine = at.offset > self._last_attempt or not alive
            if self._stopping or self._task.attempt is None or (is_mine and at.status != "running"):
                break
            self._wakeup.sleep(0.05 if self._hurried else POLL)
        if self._opened or not (at.closed or self._stopping or at.status == "running"):
            self._open()
            status = "running" if self._stopping else at.status or "failed"
            self._retry(lambda: self._backend.close(status))
            at.closed = status != "running"
            self._save()
        return not self._stopping

    @property
    def _last_attempt(self) -> float:
        return math.inf if self._task.attempt is None else self._task.attempt

    def _writer_is_alive(self) -> bool:
        if self._task.attempt is None:
            return summary.writer_is_alive(summary.load(self._task.folder), self._task.folder)
        return not self._orphaned

    def _read(self) -> Iterator[list[Record]]:
        """Each entry's records. The position moves past an entry once they have been taken."""
        at = self._at
        for entry, begin, end in self._journal.read(at.offset):
            if self._stopping:
                return
            if isinstance(entry, StartEntry):
                if at.status == "running":
                    yield from self._salvage(begin)
                if begin > self._last_attempt:
                    return
            records = records_of(entry, self._task.folder, at.console)
            if not records and isinstance(entry, FileEntry) and not self._journal.is_in_place:
                # The file may have moved with the folder. The writer starts a new uploader there.
                self._stopping = self._stopping or self._orphaned or self._task.attempt is None
                return
            yield records
            if isinstance(entry, StartEntry):
                at.attempt, at.status = begin, "running"
            elif isinstance(entry, ConsoleEntry):
                at.console += len(entry.text.encode())
            at.status = entry.status if isinstance(entry, EndEntry) else at.status or "running"
            at.offset, at.closed = end, False

    def _salvage(self, stop: float) -> Iterator[list[Record]]:
        """For an attempt whose writer died, and which ends at `stop`: the points that never became whole."""
        replay = Replay(self._task.folder).advance(stop, attempt=self._at.attempt)
        yield [*replay.metrics.provisional()]
        self._at.status = replay.status(writer_is_alive=False)

    def _write_all(self, groups: Iterator[list[Record]]) -> None:
        """Gathers points and console lines into large writes."""
        points: list[Record] = []
        console: list[Record] = []

        def write_gathered(*, confirm: bool) -> None:
            # Here the position covers exactly the groups before the current one.
            for gathered in (points, console):
                for start in range(0, len(gathered), BATCH):
                    self._write(gathered[start : start + BATCH])
                gathered.clear()
            self._report(Read(self._at.offset))
            is_due = self._written >= FLUSH_AFTER or time.monotonic() - self._flushed > FLUSH_EVERY
            if confirm or (self._unflushed and is_due):
                self._flush()

        after_artifact = False  # its local copy may be waiting to be deleted
        for records in groups:
            first = records[0] if records else None
            alone = not isinstance(first, Point | Console | None)
            if alone or after_artifact or len(points) + len(records) > BATCH or len(console) >= 100:
                write_gathered(confirm=after_artifact)
            if alone:
                self._write(records)
            else:
                (points if isinstance(first, Point) else console).extend(records)
            after_artifact = isinstance(first, Artifact)
        write_gathered(confirm=after_artifact)

    def _write(self, records: Sequence[Record]) -> None:
        self._open()
        self._unflushed = True
        self._written += len(records)
        refusal = self._retry(lambda: _refusal(self._backend, records))
        if refusal and len(records) > 1:
            self._write(records[: len(records) // 2])
            self._write(records[len(records) // 2 :])
        elif refusal:
            self._warn(f"skipped {describe(records[0])}, which it refuses: {refusal}")

    def _open(self) -> None:
        if not self._opened:
            self._retry(lambda: self._backend.open(self._info), setting_up=True)
            self._opened = True
            if url := getattr(self._backend, "url", None):
                self._at.url = encodable(self._masker.text(str(url)))
                self._report(Opened(self._at.url))

    def _flush(self) -> None:
        if self._retry(self._backend.flush) is not False:
            self._unflushed = False
            self._save()
        self._flushed, self._written = time.monotonic(), 0

    def _save(self) -> None:
        """On a full or frozen disk, delivery matters more than its record."""
        position, give_up_at = copy.copy(self._at), time.monotonic() + _SAVE_WAIT
        is_same_folder = self._lock.is_at(self._path.with_suffix(".lock"))
        if is_same_folder and (self._saving is None or self._saving.done()):
            self._saving = call_unless_stuck(
                lambda: position.save(self._path),
                lambda: time.monotonic() > give_up_at,
                self._tracker_warn or Warnings(),
            )
        self._report(Confirmed(position, self._is_in_folder))

    def _retry(self, call: Callable[[], T], *, setting_up: bool = False) -> T:
        tries = 0
        while True:
            was_hurried = self._hurried
            try:
                return call()
            except Exception as error:
                tries += 1
                self._complain(error)
                if isinstance(error, BrokenPipeError) and not self._stopping:
                    raise Broken from error
                # A missing key or package does not turn up while `finish` waits.
                hopeless = setting_up and was_hurried and isinstance(error, TrackerError | ImportError)
                if hopeless or self._stopping or (self._task.attempt is None and tries >= SYNC_TRIES):
                    raise GaveUp from error
            self._wakeup.sleep(min(0.25 * 2 ** min(tries, 10), 2 if self._hurried else 30))

    def _run_info(self) -> RunInfo:
        run = summary.load(self._task.folder)
        return RunInfo(
            id=run.id,
            name=run.name,
            project=run.project,
            tags=tuple(run.tags),
            time=run.started,
            dir=self._task.folder,
            options=self._task.options,
            warn=self._warn,
        )

    def _complain(self, error: Exception) -> None:
        speaks = isinstance(error, TrackerError | OSError) and str(error)
        text = self._masked((speaks or f"{type(error).__name__}: {error}").rstrip(". "))
        self._report(Trouble(text, self._tracker_warn is not None and is_shortage(error)))

    def _note_damage(self, begin: int, end: int) -> None:
        self._warn(damage_note(self._task.folder, begin, end))

    def _warn(self, text: str) -> None:
        self._report(Notice(self._masked(text)))

    def _masked(self, text: str) -> str:
        return encodable(cut(self._masker.text(text), 2000))


def _refusal(backend: Backend, records: Sequence[Record]) -> str | None:
    """Write, and say why if the backend will never accept one of the records."""
    try:
        backend.write(records)
    except (OSError, json.JSONDecodeError):
        raise  # some of these are ValueErrors too, but they come from the way there
    except (TrackerError, ValueError, TypeError) as error:
        return str(error) or repr(error)
    return None
