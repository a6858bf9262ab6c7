"""Samples where one rank's training thread is, and tracks whether the rank makes progress.

*Progress* is a call that logs, a collective or a graph's replay, so that ranks which log nothing show it too.
A host runs ahead of its GPU, so while the GPU has collectives pending, only what it completes counts.
`StackSampler` gathers all that, and makes the heartbeats.
"""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ranktrack._capture.stacks import Stack, stack_of
from ranktrack._diagnosis.evidence import activities, collectives
from ranktrack._diagnosis.evidence.collectives import CollectiveWatch, Counters
from ranktrack._diagnosis.evidence.locations import Locator, has_gpu_context, task_of
from ranktrack._diagnosis.evidence.progress import ProgressHistory
from ranktrack._diagnosis.evidence.spending import SpendingLog, place_of
from ranktrack._model.arrays import Floats
from ranktrack._model.evidence import CollectiveCall, CollectiveCounts, Heartbeat, Location
from ranktrack._runtime.threads import users_thread

_SUSPENDED_AFTER = 5.0
"""If two samples are further apart than this, the whole process stood still between them."""
_MOMENTS_PER_BATCH = 8
"""About this many calls of each batch count as progress, which bounds the cost of fast logging."""
_IDLE_AFTER = 1.5
"""A rank is idle after this many seconds without progress, or two of its usual gaps if that is longer."""
_WAIT_LINGERS = 5.0
"""A wait is reported this much longer than it lasts, so that a rank which times out still shows it."""


class Sample(Struct, frozen=True):
    """What the training thread and the rank's collectives were doing at one moment."""

    time: float
    location: Location
    counters: Counters = Counters()


class _LongWait(NamedTuple):
    """A wait for other ranks that has lasted unusually long."""

    since: float
    last_seen: float
    location: Location
    counts: CollectiveCounts


class _LoggedCalls(NamedTuple):
    times: Floats
    steps: Floats
    automatic_step: int | None
    taken_at: float
    """The worker takes calls only once their GPU has given their values."""


class StackSampler:
    """Owns one rank's latest sample and its progress. Times are those of `time.monotonic`.

    Make it on the training thread. The worker's thread calls `note_calls`, and the observer's the rest.
    """

    def __init__(self, last_logged: Callable[[], float]) -> None:
        self.locator = Locator()
        self.thread = users_thread()
        self.groups = CollectiveWatch()
        self.progress = ProgressHistory(time.monotonic())
        self.counts: CollectiveCounts | None = None
        """These go with the latest heartbeat. Only an idle rank has any."""
        self._spending = SpendingLog()
        self._last_logged = last_logged
        self._latest: Sample | None = None
        self._wait: _LongWait | None = None
        self._has_explicit_steps = False
        self._startup_state = _startup_state()

        # These two hold the progress that `_update_progress` has yet to enter into the history.
        self._logged: deque[_LoggedCalls] = deque(maxlen=256)
        self._collective_moments: list[float] = []

        self._counters: Counters | None = None
        self._reads_all = True
        """The sample after a heartbeat reads all counters, so that sends show even without a wait."""
        self._gpu_moved_at = time.monotonic()
        """At this time the GPU last completed a collective, or had none pending."""

    def note_calls(self, times: Floats, steps: Floats, automatic_step: int | None) -> None:
        self._logged.append(_LoggedCalls(times, steps, automatic_step, time.monotonic()))

    def sample(self, now: float) -> Sample | None:
        """Samples the training thread. It returns None if that has left the program."""
        # The stack comes first. Reading the counters gives the GIL back to a thread that has just held it.
        is_stuck = self._is_idle(now)
        location = self.locator.locate_thread(self.thread, is_stuck=is_stuck)
        is_working = location is not None and location.activity == "working"
        has_gpu = has_gpu_context()
        is_in_doubt = has_gpu and location and is_working and not location.is_on_host
        stack = stack_of(self.thread) if is_in_doubt else None
        counters = self._read_counters(now, is_working=is_working and not (is_stuck or self._reads_all))
        self._reads_all = False
        if location is None:  # The last sample then stands.
            return None
        if self._latest and now - self._latest.time > _SUSPENDED_AFTER:
            self.progress.restart_clock(now)  # The time that has gone by says nothing about the training.
        if self.progress.usual_gap is None:
            self._look_for_startup(now)
        may_wait = stack is not None and self._may_wait_for_gpu(stack, counters)
        place = place_of(location, counters, has_gpu=has_gpu, may_wait_for_gpu=may_wait)
        self._spending.add(now, place, counters)
        self._latest = Sample(now, location, counters)
        return self._latest

    def heartbeat(self, *, is_last: bool = False) -> Heartbeat | None:
        """Describes the rank as of the latest sample. With `is_last`, it may have moved on since."""
        if self._latest is None:
            return None
        progress = self.progress
        now = self._latest.time
        location = self._latest.location
        self._reads_all = True
        is_starting = progress.usual_gap is None
        self._update_progress()
        if is_starting and progress.usual_gap is not None:
            self._spending.forget_samples()
        self.counts = None
        if self._is_idle(now) and not is_last:
            self.counts = self._read_counts(location)
        wait = self._long_wait(now, location)
        if wait:
            self.counts = wait.counts
        is_idle = self._is_idle(now)
        return Heartbeat(
            location=wait.location if wait else location,
            idle=max(now - progress.last, 0),
            usual_gap=progress.usual_gap,
            step=progress.step,
            step_seconds=progress.step_seconds,
            is_idle=self.counts is not None,
            is_waiting=wait is not None if is_idle else location.activity != "working",
            collective=_pending_call(wait.counts) if wait else None,
            spending=self._spending.summary(),
            is_pipelined=self.locator.has_seen_stages,
            has_sends=self.groups.has_sends or self.locator.has_seen_pipeline,
        )

    def present_counts(self, *, is_exiting: bool) -> CollectiveCounts:
        """Returns the counts as they are now. After a wait that has just failed, they still show that."""
        self._read_counters(time.monotonic())
        counts = self.groups.counts(has_left=is_exiting)
        self._update_progress()
        if self._wait and self._wait.since == self.progress.last:
            return replace(self._wait.counts, has_left=counts.has_left)
        return counts

    def _may_wait_for_gpu(self, stack: Stack, counters: Counters) -> bool:
        """Returns whether a thread that seems to work may be launching a kernel into a full queue."""
        if activities.is_in_python(stack):
            return False
        if activities.is_in_backward(stack.frames):  # What seems to work is a hook.
            return counters.gpu_is_pending
        if activities.activity_of(stack, has_gpu=True, stands_still=True) != "working":
            return True
        # Not every launch is known by its name, so while the GPU has work it takes a sign from Linux.
        return counters.gpu_is_pending and not activities.sleeps_on_host(task_of(self.thread))

    def _read_counters(self, now: float, *, is_working: bool = False) -> Counters:
        """Reads torch's counters, and notes the progress that they show."""
        counters = self.groups.read(is_working=is_working)
        before = self._counters or counters
        self._counters = counters
        has_completed = counters.completed != before.completed
        if has_completed or not counters.gpu_is_pending:
            self._gpu_moved_at = now
        if has_completed or counters.queued != before.queued or counters.replays != before.replays:
            self._collective_moments.append(now)
        return counters

    def _look_for_startup(self, now: float) -> None:
        """Gives a rank time while it imports, which can take minutes, or joins its group."""
        state = _startup_state()
        if state != self._startup_state and not self._wait:  # While a rank waits, only other threads import.
            self.progress.restart_clock(now)
            self._spending.forget_samples()
        self._startup_state = state

    def _update_progress(self) -> None:
        """Enters the collectives and the calls since the last time into the history."""
        moments = self._collective_moments
        self._collective_moments = []
        to_monotonic = time.monotonic() - time.time()
        for _ in range(len(self._logged)):
            moments += self._enter_calls(self._logged.popleft(), to_monotonic)
        self._add_progress(moments)
        if self._is_idle(time.monotonic()):
            # If the buffer has a much later call, the training goes on and it is the worker that is behind.
            logged = self._last_logged() + to_monotonic
            if logged > self.progress.last + 1:
                self._add_progress([logged])

    def _add_progress(self, moments: list[float]) -> None:
        """Leaves out what the host did while its GPU stood still, and what a clock that was set back gave."""
        latest = min(self._gpu_moved_at + _IDLE_AFTER, time.monotonic() + _IDLE_AFTER)
        moments = [moment for moment in moments if moment <= latest]
        if moments:
            self.progress.add_progress(moments)

    def _enter_calls(self, calls: _LoggedCalls, to_monotonic: float) -> list[float]:
        """Notes the latest step of some calls, and returns the moments of a few of them."""
        stride = -max(1, len(calls.times) // _MOMENTS_PER_BATCH)
        moments = [min(moment + to_monotonic, calls.taken_at) for moment in calls.times[::stride].tolist()]
        for step, moment in zip(calls.steps[::stride].tolist(), moments, strict=True):
            if not math.isnan(step):
                self._has_explicit_steps = True
                self.progress.add_step(int(step), moment)
                self._spending.add_step(int(step), moment)
                break
        if calls.automatic_step is not None and not self._has_explicit_steps:
            self.progress.add_step(calls.automatic_step, moments[0])
            # Such a step counts calls. Only collectives can tell rarer logging from slower steps.
            if self._counters and self._counters.queued:
                self._spending.add_step(calls.automatic_step, moments[0])
        if calls.taken_at - moments[0] > _IDLE_AFTER:  # The GPU is working off a backlog.
            moments.append(calls.taken_at)
        return moments

    def _is_idle(self, now: float) -> bool:
        return now - self.progress.last > max(_IDLE_AFTER, 2 * (self.progress.usual_gap or 0))

    def _read_counts(self, location: Location) -> CollectiveCounts:
        counts = self.groups.counts(has_left=location.call == "destroy_process_group")
        pending = [group for group in counts.groups if group.is_pending]
        # NCCL's counters name no operation. A barrier blocks its thread, so it is the last that was queued.
        if location.call == "barrier" and len(pending) == 1 and pending[0].call.number == pending[0].queued:
            groups = [
                replace(each, operation="barrier") if each.is_pending else each for each in counts.groups
            ]
            return replace(counts, groups=tuple(groups))
        return counts

    def _long_wait(self, now: float, location: Location) -> _LongWait | None:
        """Returns the wait for other ranks that keeps this rank idle, if there is one."""
        wait = self._wait
        if wait and wait.since != self.progress.last:
            wait = None
        if self.counts and _is_waiting(self.counts, location):
            wait = _LongWait(self.progress.last, now, location, self.counts)
        if wait and now - wait.last_seen > _WAIT_LINGERS:
            self.progress.add_progress([wait.last_seen])
            self.counts = None
            wait = None
        self._wait = wait
        return wait


def _is_waiting(counts: CollectiveCounts, location: Location) -> bool:
    """Returns whether an idle rank waits for others, or cannot be told from one that does."""
    if counts.is_stuck_on_gpu and not counts.uses_graphs:
        return False
    if any(group.is_pending for group in counts.groups):
        return True
    if location.activity == "communicating":
        return location.call != "destroy_process_group"
    if counts.has_left:
        return False
    # What is left are the waits that torch does not record.
    is_unrecorded = not (counts.groups or collectives.has_no_group())
    return location.activity == "synchronizing" and (counts.may_hide_waits or is_unrecorded)


def _pending_call(counts: CollectiveCounts) -> CollectiveCall | None:
    """Returns the collective that the rank waits in, unless that may as well be another."""
    pending = [group for group in counts.groups if group.is_pending and group.has_started is not False]
    return pending[0].call if len(pending) == 1 and pending[0].completed is not None else None


def _startup_state() -> tuple[int, bool]:
    return len(sys.modules), collectives.has_no_group()
