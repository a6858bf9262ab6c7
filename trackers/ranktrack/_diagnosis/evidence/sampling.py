"""Samples where one rank's training thread is, and tracks whether it makes progress.

*Progress* is a call that logs or a collective, so a script that logs on one rank only still shows progress on
all. `StackSampler` gathers both and makes the heartbeats. `ProgressHistory` knows the rank's usual pace, and
`build_profile` adds samples up to where the time went.
"""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ranktrack._diagnosis.evidence import collectives
from ranktrack._diagnosis.evidence.locations import Locator
from ranktrack._diagnosis.evidence.progress import ProgressHistory
from ranktrack._model.arrays import Floats
from ranktrack._model.evidence import CollectiveCall, Heartbeat, Location
from ranktrack._runtime.threads import users_thread

_SUSPENDED_AFTER = 5.0
"""If two samples are further apart than this, the whole process stood still between them."""
_MOMENTS_PER_BATCH = 8
"""About this many calls of each batch count as progress, which bounds the cost of fast logging."""
_SHORTEST_WAIT = 1.5
"""A rank must have been idle for this long before it finds out which collective it waits in."""
_WAIT_LINGERS = 5.0
"""A wait is reported this much longer than it lasts, so that a rank which times out still shows it."""


class Sample(NamedTuple):
    """What the training thread and the rank's collectives were doing at one moment."""

    time: float
    location: Location


class _LongWait(NamedTuple):
    """A wait for other ranks that has lasted unusually long."""

    since: float
    last_seen: float
    location: Location
    collective: CollectiveCall | None


class _LoggedCalls(NamedTuple):
    times: Floats
    steps: Floats
    automatic_step: int | None


class StackSampler:
    """Owns one rank's recent samples and its progress. Times are those of `time.monotonic`.

    Make it on the training thread. The worker's thread calls `note_calls`, and the observer's the rest.
    """

    def __init__(self, last_logged: Callable[[], float]) -> None:
        self.locator = Locator()
        self.thread = users_thread()
        self._last_logged = last_logged
        self.progress = ProgressHistory(time.monotonic())
        self._latest: Sample | None = None

        # These two hold the progress that `_update_progress` has yet to enter into the history.
        self._logged: deque[_LoggedCalls] = deque(maxlen=256)
        self._collective_moments: list[float] = []

        self._collective_count = collectives.collective_count()
        self._has_explicit_steps = False
        self._startup_state = _startup_state()
        self._wait: _LongWait | None = None
        self._pending_collective: CollectiveCall | None = None
        self._pending_asked_after = 0.0

    def note_calls(self, times: Floats, steps: Floats, automatic_step: int | None) -> None:
        self._logged.append(_LoggedCalls(times, steps, automatic_step))

    def sample(self, now: float) -> Sample | None:
        """Samples the training thread. It returns None if that has left the program."""
        self._look_for_progress(now)
        location = self.locator.locate_thread(self.thread, is_stuck=self._is_idle(now))
        if location is None:  # The last sample then stands.
            return None
        self._latest = Sample(now, location)
        return self._latest

    def heartbeat(self, *, is_last: bool = False) -> Heartbeat | None:
        """Describes the rank as of the latest sample. With `is_last`, it may have moved on since."""
        if self._latest is None:
            return None
        progress = self.progress
        now, location = self._latest
        self._update_progress()
        wait = self._long_wait(now, location, may_ask_torch=not is_last)
        return Heartbeat(
            location=wait.location if wait else location,
            idle=max(now - progress.last, 0),
            usual_gap=progress.usual_gap,
            step=progress.step,
            step_seconds=progress.step_seconds,
            is_waiting=wait is not None if self._is_idle(now) else location.activity != "working",
            collective=wait.collective if wait else None,
            is_pipelined=self.locator.has_seen_pipeline,
        )

    def _look_for_progress(self, now: float) -> None:
        """Notes the progress that does not come through the worker: collectives, and starting up."""
        # After the process was suspended, the time that has gone by says nothing about the training.
        was_suspended = self._latest is not None and now - self._latest.time > _SUSPENDED_AFTER
        count = collectives.collective_count()
        if count != self._collective_count or was_suspended:
            self._collective_count = count
            self._collective_moments.append(now)
        if self.progress.step is None:
            state = _startup_state()
            if state != self._startup_state:
                self._startup_state = state
                self.progress.note_starting(now)

    def _update_progress(self) -> None:
        """Enters the collectives and the calls since the last time into the history."""
        moments = self._collective_moments
        self._collective_moments = []
        to_monotonic = time.monotonic() - time.time()
        for _ in range(len(self._logged)):
            moments += self._enter_steps(self._logged.popleft(), to_monotonic)
        if moments:
            self.progress.add_progress(moments)
        if self._is_idle(time.monotonic()):
            # If the buffer has a much later call, the training goes on and it is the worker that is behind.
            logged = self._last_logged() + to_monotonic
            if logged > self.progress.last + 1:
                self.progress.add_progress([logged])

    def _enter_steps(self, calls: _LoggedCalls, to_monotonic: float) -> list[float]:
        """Notes the latest step of some calls, and returns the moments of a few of them, the latest first."""
        stride = -max(1, len(calls.times) // _MOMENTS_PER_BATCH)
        moments = [moment + to_monotonic for moment in calls.times[::stride].tolist()]
        for step, moment in zip(calls.steps[::stride].tolist(), moments, strict=True):
            if not math.isnan(step):
                self._has_explicit_steps = True
                self.progress.add_step(int(step), moment)
                break
        if calls.automatic_step is not None and not self._has_explicit_steps:
            self.progress.add_step(calls.automatic_step, moments[0])
        return moments

    def _is_idle(self, now: float) -> bool:
        """Returns whether the rank has made no progress for unusually long."""
        return now - self.progress.last > max(_SHORTEST_WAIT, 2 * (self.progress.usual_gap or 0))

    def _long_wait(self, now: float, location: Location, *, may_ask_torch: bool) -> _LongWait | None:
        """Returns the wait for other ranks that keeps this rank idle, if there is one."""
        wait = self._wait
        if wait and wait.since != self.progress.last:
            wait = None
        if may_ask_torch and self._is_idle(now):
            is_pending = collectives.may_have_pending_collective()
            collective = self._collective_of_wait() if is_pending else None
            # Without a flight recorder, a backward pass that takes this long is taken to be waiting.
            may_wait = location.activity == "synchronizing" and is_pending is None
            if collective or may_wait or location.activity == "communicating":
                wait = _LongWait(self.progress.last, now, location, collective)
        if wait and now - wait.last_seen > _WAIT_LINGERS:
            self.progress.add_progress([wait.last_seen])
            wait = None
        self._wait = wait
        return wait

    def _collective_of_wait(self) -> CollectiveCall | None:
        """Returns the pending collective. torch is asked once for each wait, since that holds the GIL."""
        if self._pending_asked_after != self.progress.last:
            self._pending_collective = collectives.pending_collective()
            self._pending_asked_after = self.progress.last
        return self._pending_collective


def _startup_state() -> tuple[int, bool]:
    """Returns a value that changes while the program imports, which can take minutes, or joins its group."""
    return len(sys.modules), collectives.has_no_group()
