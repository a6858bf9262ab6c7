"""Calling a backend until it answers: what each error means, and how long to go on."""

from __future__ import annotations

import json
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from ranktrack._delivery import rewriting
from ranktrack._delivery.reports import Reporter
from ranktrack._model.backend import Backend, Incompatible, KindRefused, Throttled
from ranktrack._model.records import Record, TrackerError
from ranktrack._runtime.threads import Wakeup

SYNC_TRIES = 4
T = TypeVar("T")


class GaveUp(Exception):
    pass


class OutOfTime(GaveUp):
    """This call may take no longer, but others can still be made."""


class BackendLostData(Exception):
    """The backend has lost what it had not confirmed."""


class FailsAlone(KindRefused):
    """A write keeps failing although the backend answers other requests, so it is no outage."""


class UploaderControl:
    """What an uploader has been asked to do. Any thread may ask, and each request stays in force."""

    def __init__(self, *, is_sync: bool) -> None:
        self.is_sync = self.is_hurried = is_sync
        self.is_wrapping_up = self.is_stopping = self.is_orphaned = False
        self._wakeup = Wakeup()

    def hurry(self) -> None:
        """The run has ended: look now, and retry sooner."""
        self.is_hurried = True
        self._wakeup.wake()

    def wrap_up(self) -> None:
        """Time is nearly up: leave out what would have to be waited for, and close the run."""
        self.is_wrapping_up = True
        self.hurry()

    def stop(self) -> None:
        """Save the position and leave, even if there is more."""
        self.is_stopping = True
        self.hurry()

    def orphan(self) -> None:
        """The process that asked for this has died."""
        self.is_orphaned = True
        (self.stop if self.is_sync else self.hurry)()

    def sleep(self, seconds: float) -> None:
        """For the follower's thread. A request cuts it short."""
        self._wakeup.sleep(seconds)


class Retrier:
    """Holds no state of its own, so the follower's thread and the file thread share it."""

    def __init__(self, urgency: UploaderControl, reporter: Reporter) -> None:
        self.urgency = urgency
        self._reporter = reporter

    def call(
        self,
        call: Callable[[], T],
        *,
        setting_up: bool = False,
        can_skip: bool = False,
        before_pause: Callable[[], object] = lambda: None,
    ) -> T:
        """Waits out pauses and outages. `KindRefused` and `Incompatible` are left to the caller."""
        urgency = self.urgency
        failures = 0
        while True:
            was_hurried = urgency.is_hurried
            try:
                return call()
            except Throttled as asked:
                pause = asked
            except Exception as error:
                if isinstance(error, Incompatible) or (isinstance(error, KindRefused) and not setting_up):
                    raise
                why = encoding_trouble(error)
                if why:
                    raise Incompatible(why) from error
                failures += 1
                self._reporter.trouble(error)
                if isinstance(error, BrokenPipeError) and not urgency.is_stopping:
                    raise BackendLostData from error
                # A missing key or package does not turn up while `finish` waits.
                hopeless = setting_up and was_hurried and isinstance(error, TrackerError | ImportError)
                if hopeless or urgency.is_stopping:
                    raise GaveUp from error
                if (urgency.is_sync and failures >= SYNC_TRIES) or (can_skip and urgency.is_wrapping_up):
                    raise OutOfTime(self._reporter.explain(error)) from error
                self._back_off(failures)
                continue
            before_pause()
            self.pause(max(pause.seconds, 0.05), str(pause), can_skip=can_skip)

    def pause(self, seconds: float, why: str, *, can_skip: bool) -> None:
        """A wait that is no failure, and that the end of the run does not shorten."""
        self._reporter.waiting(why, seconds)
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if self.urgency.is_stopping:
                raise GaveUp
            if can_skip and self.urgency.is_wrapping_up:
                raise OutOfTime(why)
            time.sleep(min(left, 0.05))

    def _back_off(self, failures: int) -> None:
        def requests() -> tuple[bool, ...]:
            return self.urgency.is_hurried, self.urgency.is_wrapping_up, self.urgency.is_stopping

        before = requests()
        end = time.monotonic() + min(0.25 * 2 ** min(failures, 10), 2 if self.urgency.is_hurried else 30)
        while time.monotonic() < end and requests() == before:
            time.sleep(0.05)


def telling_outages_apart(write: Callable[[], T], is_up: Callable[[], bool], tries: int) -> Callable[[], T]:
    """Wraps a write for `Retrier.call`, which would repeat it for ever.

    A server may reject a record with any status. So the last of `tries` failures in a row raises
    `FailsAlone`, if the backend was up after each of them.
    """
    failures = 0

    def call() -> T:
        nonlocal failures
        try:
            return write()
        except (Throttled, KindRefused, Incompatible, BrokenPipeError):
            raise
        except Exception as error:
            failures = failures + 1 if is_up() else 0
            if failures >= tries:
                raise FailsAlone(Reporter.explain(error)) from error
            raise

    return call


def refusal(backend: Backend, records: Sequence[Record]) -> str | None:
    """Write, and say why if the backend does not accept one of the records."""
    try:
        backend.write(records)
    except (Throttled, KindRefused, Incompatible, BrokenPipeError):
        raise
    except Exception as error:
        why = encoding_trouble(error)
        if why:
            return why
        # Some of the first two are ValueErrors too, but they come from the way there.
        is_outage = isinstance(error, OSError | json.JSONDecodeError)
        if is_outage or not isinstance(error, TrackerError | ValueError | TypeError):
            raise
        return str(error) or repr(error)
    return None


def encoding_trouble(error: BaseException) -> str | None:
    """An SDK may wrap this error in one that reads like an outage, but it would come on every try."""
    for each in (error, error.__cause__):
        if isinstance(each, UnicodeEncodeError):
            return f"UnicodeEncodeError: {each}. If the locale is not UTF-8, set PYTHONUTF8=1"
    return None


# MERGED from pacing: Keeping to a vendor's limit of points per minute.


_MINUTE = 60.0
_SHORTEST_SAMPLE = 10.0


class RateLimiter:
    """Counts the points that were sent in the last minute."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._sent: deque[tuple[float, int]] = deque()

    def add(self, count: int, now: float) -> None:
        self._sent.append((now, count))
        while self._sent[0][0] <= now - _MINUTE:
            self._sent.popleft()

    def delay(self, count: int, now: float) -> float:
        """Seconds until `count` more points are within the limit."""
        for sent_at, some in reversed(self._sent):
            count += some
            if count > self.limit:
                return max(0.0, sent_at + _MINUTE - now)
        return 0.0


class LoggingRate:
    """Measures how fast a run logs, by the times of its points."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._since = -math.inf
        self._count = 0

    def excess(self, count: int, first_time: float, last_time: float) -> float | None:
        """Takes in more points. Returns how many times too fast they come, once that is clear."""
        if first_time - self._since > _MINUTE:
            self._since = last_time
            self._count = 0
            if count <= self._limit:
                return None  # the time in which these were made is unknown
            self._since = first_time
        self._count += count
        seconds = last_time - self._since
        factor = self._count / max(seconds, 1.0) * _MINUTE / self._limit
        is_clear = seconds >= _SHORTEST_SAMPLE or self._count > self._limit
        return factor if is_clear and factor > 1 else None

    def advice(self, factor: float, backend: str, window: int) -> str:
        steps = math.ceil(window * factor * 1.2)
        return (
            f"the run logs about {factor * self._limit:,.0f} points a minute, and it takes {self._limit:,}: "
            f"each hour of training will take {factor:,.1f} hours to deliver, and `ranktrack sync` sends "
            f"the rest at the end. To send fewer points, set {rewriting.averaging_variable(backend)}={steps} "
            "or the "
            f"option {rewriting.AVERAGING_OPTION}. The run folder keeps all"
        )
