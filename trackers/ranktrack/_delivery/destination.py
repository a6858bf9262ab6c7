"""Every call that an uploader makes to a backend, and what each error from it means.

A `Destination` wraps the backend. It masks secrets in what goes out, keeps to the vendor's rate limit, and
owns the file in which the cursor is saved. Its `Retrier` repeats a call until it succeeds, or until the
uploader has to give up. The backend's errors come out of `Destination.write` as follows:

    Throttled                             The write is repeated after the pause.
    TrackerError, ValueError, TypeError   A record is refused, and the reason is returned.
    KindRefused, Incompatible             The error is raised, and the uploader decides about the kind.
    BrokenPipeError                       `BackendLostData` is raised, and the backend is opened anew.
    Any other                             It is an outage, and the write is repeated with backoff. If the
                                          backend answers other requests meanwhile, `FailsAlone` is raised.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ranktrack._delivery import cursors, masking, outside_ids
from ranktrack._delivery.cursors import FILE_KINDS, POINT, Cursor, CursorFile, kind_of
from ranktrack._delivery.reports import (
    Confirmed,
    GaveWay,
    Opened,
    Reporter,
    UploaderControl,
    UploadTask,
    backoff,
    explain,
)
from ranktrack._delivery.rewriting import AVERAGING_OPTION, averaging_variable
from ranktrack._journal import files
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read import summary
from ranktrack._model.backend import Backend, Incompatible, KindRefused, OptionalMembers, Throttled
from ranktrack._model.records import Artifact, Record, RunInfo, Status, TrackerError
from ranktrack._model.secrets import KnownSecrets
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import Warnings

TRIES = 4
"""After this many failures `sync` gives a call up, and a write to a backend that is up counts as refused."""
_SHORTEST_PAUSE = 0.05
"""The seconds that a pause lasts at least, so that a service which asks for none is not called in a loop."""
_MINUTE = 60.0
"""The seconds over which a vendor counts points."""
_SHORTEST_SAMPLE = 10.0
"""The seconds of a run from which its rate of logging can be told."""
_HEADROOM = 1.2
"""The advised window is larger than needed by this factor, since the rate of logging varies."""

_UNDERSTOOD = (Throttled, KindRefused, Incompatible, BrokenPipeError)
"""The errors by which a backend says exactly what has happened."""
T = TypeVar("T")


class GaveUp(Exception):
    """The uploader ends without closing the run. Its `__cause__` is the backend's error, if there was one."""


class OutOfTime(GaveUp):
    """This call may take no longer, but others can still be made."""


class BackendLostData(Exception):
    """The backend has lost what it had not confirmed."""


class FailsAlone(KindRefused):
    """A write keeps failing although the backend answers other requests, so it is no outage."""


class Destination:
    """Owns one backend, and the saved cursor of the server or folder that it delivers to.

    The uploader's thread calls `lock`, `load_cursor` and `open` in that order, and then the rest. The file
    thread calls only `write`.
    """

    def __init__(
        self,
        task: UploadTask,
        create: Callable[[], Backend],
        journal: JournalReader,
        retrier: Retrier,
        warn: Warnings,
    ) -> None:
        """Creates the backend, and asks it where the run goes. Nothing is created there yet."""
        self._task = task
        self._journal = journal
        self._retrier = retrier
        self._control = retrier.control
        self._reporter = retrier.reporter
        self.info = retrier.call(self._run_info)
        self._backend = retrier.call(create, setting_up=True)
        self.members = OptionalMembers(self._backend)
        if self.members.takes_outside_ids:
            self.info = retrier.call(self._info_with_outside_id, setting_up=True)
        name = retrier.call(lambda: self.members.destination(self.info), setting_up=True)
        self._is_in_run_folder = name == "the run folder" or f"{task.run}/" in f"{name}/"
        path = cursors.path_for(task.run, task.backend, name)
        self._cursor_file = retrier.call(lambda: CursorFile(path, warn))
        self._rate_limiter: RateLimiter | None = None
        self._masked_in_stored_files = KnownSecrets()
        """The secrets that were known when the backend's own files were last masked."""

    # The saved cursor.

    def lock(self) -> None:
        """Waits until no other uploader is delivering the run to this destination."""
        file = self._cursor_file
        asked_at = self._asked_at()

        def give_way_if_asked() -> None:
            if self._task.is_attached and self._asked_at() != asked_at and not self._control.is_stopping:
                self._reporter.send(GaveWay())
                self._control.stop()

        while not (file.lock.acquire() and self._take_lease(give_way_if_asked)):
            if self._task.is_sync and self._task.run_is_live():
                self._reporter.trouble("the run is live, and its own uploader is delivering it")
                raise GaveUp
            if self._control.is_stopping:
                raise GaveUp
            if self._task.is_sync:
                self._reporter.remark("waiting for another process that is delivering this run")
            if not self._task.is_attached:
                with contextlib.suppress(OSError):
                    file.wanted.touch()
            self._control.sleep(timeouts.UPLOADER_LOCK_RETRY)

    def _take_lease(self, on_beat: Callable[[], None]) -> bool:
        try:
            return self._cursor_file.lease.acquire(on_beat)
        except OSError:  # On a full disk the lock must do.
            return True

    def _asked_at(self) -> int:
        """Returns when another uploader has last asked for the lock."""
        try:
            with self._cursor_file.wanted.open("rb") as file:  # Only opening it makes NFS ask its server.
                return os.fstat(file.fileno()).st_mtime_ns
        except OSError:
            return 0

    def require_lease(self) -> None:
        """Makes this uploader begin anew if it was suspended for so long that another has taken over."""
        if self._cursor_file.lease.is_lost:
            raise BackendLostData

    def unlock(self) -> None:
        self._cursor_file.lease.release()
        self._cursor_file.lock.close()

    def load_cursor(self) -> Cursor:
        """Returns the cursor to go on from: the saved one or the task's, checked against the journal."""
        saved = self._retrier.call(self._cursor_file.load)
        furthest = max(self._task.cursor or saved, saved, key=cursors.progress)
        cursor = cursors.checked(furthest, self._journal, self._task.training_attempt)
        if cursor != furthest:
            self._reporter.remark(
                "the journal has lost a part that was already delivered. What was logged since is sent",
                "shortened",
            )
        if cursor != saved:
            self.save_cursor(cursor)
        return cursor

    def save_cursor(self, cursor: Cursor) -> None:
        """Saves the cursor, and reports it to the supervisor, which keeps it in case the disk has not."""
        self.require_lease()
        self._cursor_file.save(cursor)
        self._reporter.send(Confirmed(cursor, self._is_in_run_folder))

    # The backend.

    def has_lost_run(self) -> bool:
        """Asks, for `sync`, whether a run that was delivered whole has been deleted since.

        Opening the run would tell too, but would mark it as running.
        """
        try:
            return self._task.is_sync and self.members.has_run(self.info) is False
        except Exception as error:
            self._reporter.remark(f"could not ask whether it still has the run: {explain(error)}")
            return False

    def open(self, cursor: Cursor, *, has_ended: bool) -> Cursor:
        """Opens the run, and returns the cursor to go on from. That is a new one if the run was deleted.

        `has_ended` says that the training has, and that only attached processes have something to add.
        """
        if self._control.is_stopping:
            raise GaveUp
        removed_tags = tuple(tag for tag in cursor.tags if tag not in self.info.tags)
        info = dataclasses.replace(self.info, removed_tags=removed_tags)
        open_run = (self.members.open_ended if has_ended else None) or self._backend.open
        self._retrier.call(lambda: open_run(masking.masked_info(info)), setting_up=True)
        limit = self.members.points_per_minute
        if limit:
            self._rate_limiter = RateLimiter(limit)
        if cursor.offset and self.members.is_new_run:
            self._reporter.remark("it no longer has this run, so the whole run is sent again", "vanished")
            cursor = Cursor()
            self.save_cursor(cursor)
        if self.members.url:
            url = self._reporter.masked(str(self.members.url))
            self._reporter.send(Opened(url))
            if url != cursor.url:  # The other uploaders link to the run, even if it fails at once.
                cursor = replace(cursor, url=url)
                self.save_cursor(cursor)
        return cursor

    def write(
        self,
        records: Sequence[Record],
        tries: int | None = None,
        before_pause: Callable[[], None] | None = None,
    ) -> str | None:
        """Writes records of one kind. Returns None, or the reason why the backend refuses one of them.

        A server may reject a record with any status. So the last of `tries` failures in a row raises
        `FailsAlone`, if the backend was up after each of them. Without `tries`, each failure is an outage.
        """
        failures = 0

        def try_once() -> str | None:
            nonlocal failures
            try:
                return self._write_unless_deleted(records)
            except _UNDERSTOOD:
                raise
            except Exception as error:
                if tries is not None:
                    failures = failures + 1 if self._is_up() else 0
                    if failures >= tries:
                        raise FailsAlone(explain(error)) from error
                raise

        kind = kind_of(records[0])
        limiter = self._rate_limiter if kind == POINT else None
        if limiter and limiter.delay(len(records), time.monotonic()):
            if before_pause:
                before_pause()
            why = f"it takes at most {limiter.limit:,} points a minute"
            self._retrier.pause(limiter.delay(len(records), time.monotonic()), why, can_skip=True)
        can_skip = kind == POINT or kind in FILE_KINDS
        refusal = self._retrier.call(try_once, can_skip=can_skip, before_pause=before_pause)
        if limiter and not refusal:
            limiter.add(len(records), time.monotonic())
        return refusal

    def flush(self, *, is_awaited: bool) -> bool:
        """Flushes the backend, and returns whether it confirms all that was written."""
        if is_awaited and self.members.hurry:
            self._retrier.call(self.members.hurry)
        return self._retrier.call(self.flush_once)

    def flush_once(self) -> bool:
        """Does what `flush` does, without repeating the call after an error."""
        is_confirmed = self._backend.flush() is not False
        if masking.known_secrets() is not self._masked_in_stored_files:
            self._mask_stored_files()
        return is_confirmed

    def show_last_values(self, values: Mapping[str, float]) -> None:
        """Passes each key's last value on. A refusal is ignored, since the points themselves are stored."""
        show = self.members.show_last_values
        if show:
            with contextlib.suppress(KindRefused, TrackerError):
                self._retrier.call(lambda: show(values))

    def close(self, status: Status) -> None:
        def close_once() -> None:
            self._backend.close(status)
            self._mask_stored_files()  # The backend may just have written what it had kept in memory.

        self._retrier.call(close_once)

    def _write_unless_deleted(self, records: Sequence[Record]) -> str | None:
        """Writes once. An artifact whose copy is deleted, before or meanwhile, counts as written."""
        try:
            return None if self._is_deleted(records[0]) else self._write_once(records)
        except Exception as error:
            if self._is_deleted(records[0]) and not isinstance(error, BrokenPipeError):
                return None
            raise

    def _write_once(self, records: Sequence[Record]) -> str | None:
        """Calls the backend's `write`, and returns the reason if its error means a refusal of a record."""
        try:
            self._backend.write(masking.masked_records(records))
        except _UNDERSTOOD:
            raise
        except Exception as error:
            trouble = _encoding_trouble(error)
            if trouble:
                return trouble
            # Some of these are ValueErrors too, but they come from the way to the server, not from the data.
            is_outage = isinstance(error, OSError | json.JSONDecodeError)
            if is_outage or not isinstance(error, TrackerError | ValueError | TypeError):
                raise
            return str(error) or repr(error)
        return None

    def _is_deleted(self, record: Record) -> bool:
        """Returns whether this is an artifact whose superseded copy was deleted to keep room on the disk."""
        if not isinstance(record, Artifact):
            return False
        return not files.follow_renaming(record.path).exists() and self._journal.is_in_place

    def _is_up(self) -> bool:
        """Returns whether the backend answers a question. One without `has_run` never counts as up."""
        try:
            return bool(self.members.has_run(self.info))
        except Exception:
            return False

    def _mask_stored_files(self) -> None:
        known = masking.known_secrets()
        self._masked_in_stored_files = known
        masking.mask_stored_files(self.members, known)

    def _run_info(self) -> RunInfo:
        run = summary.load(self._task.run)
        return RunInfo(
            id=run.id,
            name=run.name,
            project=run.project,
            tags=tuple(run.tags),
            group=run.group,
            notes=run.notes,
            time=run.started,
            dir=self._task.run,
            options={key: value for key, value in self._task.options.items() if key != AVERAGING_OPTION},
            warn=self._reporter.remark,
        )

    def _info_with_outside_id(self) -> RunInfo:
        return outside_ids.resolved(self.info, self.members, self._task.backend, is_sync=self._task.is_sync)


class Retrier:
    """Repeats calls to a backend or the disk. It has no state, so the uploader's two threads share it."""

    def __init__(self, control: UploaderControl, reporter: Reporter) -> None:
        self.control = control
        self.reporter = reporter

    def call(
        self,
        call: Callable[[], T],
        *,
        setting_up: bool = False,
        can_skip: bool = False,
        before_pause: Callable[[], None] | None = None,
    ) -> T:
        """Returns the result of `call`, after waiting out any pauses and outages.

        `Incompatible` is left to the caller, and so is `KindRefused` unless the backend is `setting_up`. If
        the run can be closed without this call (`can_skip`), `OutOfTime` ends the wait when time is short.
        """
        control = self.control
        failures = 0
        while True:
            was_finishing = control.is_finishing
            try:
                return call()
            except Throttled as error:
                throttled = error
            except Exception as error:
                if isinstance(error, Incompatible) or (isinstance(error, KindRefused) and not setting_up):
                    raise
                trouble = _encoding_trouble(error)
                if trouble:
                    raise Incompatible(trouble) from error
                failures += 1
                self.reporter.trouble(error)
                if control.is_stopping:
                    raise GaveUp from error
                if isinstance(error, BrokenPipeError):
                    raise BackendLostData from error
                if setting_up and was_finishing and isinstance(error, TrackerError | ImportError):
                    raise GaveUp from error  # A missing key or package does not turn up while `finish` waits.
                if (control.is_sync and failures >= TRIES) or (can_skip and control.is_wrapping_up):
                    raise OutOfTime(explain(error)) from error
                self._back_off(failures)
                continue
            if before_pause:
                before_pause()
            self.pause(max(throttled.seconds, _SHORTEST_PAUSE), str(throttled), can_skip=can_skip)

    def pause(self, seconds: float, why: str, *, can_skip: bool) -> None:
        """Waits because of a service's limits. That is no failure, and the run's end does not shorten it."""
        self.reporter.waiting(why, seconds)
        end = time.monotonic() + seconds
        left = seconds
        while left > 0:
            if self.control.is_stopping:
                raise GaveUp
            if can_skip and self.control.is_wrapping_up:
                raise OutOfTime(why)
            time.sleep(min(left, timeouts.UPLOADER_FAST_TICK))
            left = end - time.monotonic()

    def _back_off(self, failures: int) -> None:
        """Waits before the next try. A new command ends the wait, so that the call gets a try at once."""

        def commands() -> tuple[bool, ...]:
            return self.control.is_finishing, self.control.is_wrapping_up, self.control.is_stopping

        before = commands()
        seconds = backoff(timeouts.UPLOADER_FIRST_BACKOFF, failures, is_finishing=self.control.is_finishing)
        end = time.monotonic() + seconds
        while time.monotonic() < end and commands() == before:
            time.sleep(timeouts.UPLOADER_FAST_TICK)


def _encoding_trouble(error: BaseException) -> str | None:
    """Returns a message if the error comes from encoding a text, or else None.

    An SDK may wrap that error in one that reads like an outage, but it would come on every try.
    """
    for each in (error, error.__cause__):
        if isinstance(each, UnicodeEncodeError):
            return f"UnicodeEncodeError: {each}. If the locale is not UTF-8, set PYTHONUTF8=1"
    return None


class RateLimiter:
    """Keeps to a vendor's limit of points per minute, by counting those that were sent in the last minute."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._writes: deque[tuple[float, int]] = deque()
        """The time and the number of points of each write, oldest first."""

    def add(self, count: int, now: float) -> None:
        self._writes.append((now, count))
        while self._writes[0][0] <= now - _MINUTE:
            self._writes.popleft()

    def delay(self, count: int, now: float) -> float:
        """Returns the seconds until `count` more points are within the limit."""
        for sent_at, sent in reversed(self._writes):
            count += sent
            if count > self.limit:
                return max(0.0, sent_at + _MINUTE - now)
        return 0.0


class LoggingRate:
    """Measures how fast a run logs, by the times of its points, to warn if it outpaces a vendor's limit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._since = -math.inf
        """When the current sample began. A sample lasts about a minute."""
        self._count = 0

    def excess(self, count: int, first_time: float, last_time: float) -> float | None:
        """Takes in more points, and returns how many times too fast they come, once that is clear."""
        if first_time - self._since > _MINUTE:
            self._count = 0
            if count <= self._limit:
                # It is unknown how long these points took to make, so the new sample begins after them.
                self._since = last_time
                return None
            self._since = first_time
        self._count += count
        seconds = last_time - self._since
        factor = self._count / max(seconds, 1.0) * _MINUTE / self._limit
        is_clear = seconds >= _SHORTEST_SAMPLE or self._count > self._limit
        return factor if is_clear and factor > 1 else None

    def advice(self, factor: float, backend: str, window: int) -> str:
        """Returns the warning, with the value of `mean_over_steps` that would keep to the limit."""
        steps = math.ceil(window * factor * _HEADROOM)
        return (
            f"the run logs about {factor * self._limit:,.0f} points a minute, and it takes {self._limit:,}: "
            f"each hour of training will take {factor:,.1f} hours to deliver, and `ranktrack sync` sends "
            f"the rest at the end. To send fewer points, set {averaging_variable(backend)}={steps} or the "
            f"option {AVERAGING_OPTION}. The run folder keeps all"
        )
