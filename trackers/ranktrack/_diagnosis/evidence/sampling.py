"""Samples where one rank's training thread is, and tracks whether it makes progress.

*Progress* is a call that logs or a collective, so a script that logs on one rank only still shows progress on
all. `StackSampler` gathers both and makes the heartbeats. `ProgressHistory` knows the rank's usual pace, and
`build_profile` adds samples up to where the time went.
"""

from __future__ import annotations

import bisect
import heapq
import math
import statistics
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ranktrack._capture.stacks import frames_of
from ranktrack._diagnosis.evidence import collectives
from ranktrack._diagnosis.evidence.locations import Locator, has_run_out_of_data
from ranktrack._model.arrays import Floats
from ranktrack._model.evidence import (
    RECURRING_PAUSES,
    BusyShare,
    CollectiveCall,
    Heartbeat,
    Location,
    PhaseTotal,
    Profile,
)
from ranktrack._runtime.threads import users_thread

PhaseTotals = Mapping[str, PhaseTotal]
"""This maps the name of each phase to its total since the tracker was made."""

_PROFILE_WINDOW = 30.0
"""A heartbeat's profile covers this many seconds."""
_PROFILE_INTERVAL = 2.5
"""The profile is rebuilt only this often, since it is most of what a heartbeat costs."""
_SUSPENDED_AFTER = 5.0
"""If two samples are further apart than this, the whole process stood still between them."""
_MOMENTS_PER_BATCH = 8
"""About this many calls of each batch count as progress, which bounds the cost of fast logging."""
_SHORTEST_WAIT = 1.5
"""A rank must have been idle for this long before it finds out which collective it waits in."""
_WAIT_LINGERS = 5.0
"""A wait is reported this much longer than it lasts, so that a rank which times out still shows it."""

_SAME_MOMENT = 0.001
"""Signs of progress that are closer together than this count as one."""
_FEWEST_GAPS = 3
"""The usual pace is unknown until the rank has shown this many gaps."""
_PAUSE_FACTOR = 1.6
"""A gap is a pause if it is this many times the longest gap of an ordinary step."""
_SHORTEST_PAUSE = 0.1
"""A shorter gap is never a pause, since the scheduler alone can cause it."""
_LONG_PAUSE = 5.0
"""A pause of this length is left out of every profile, since it is a matter for the stall rule."""

_MOST_CODE_LINES = 6
_MOST_PHASES = 16
"""A profile names only the largest lines and phases, so that a heartbeat stays small."""


class StackSample(NamedTuple):
    time: float
    seconds: float
    """The sample stands for the time since the one before, which is long if the GIL was held meanwhile."""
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

    def __init__(self, last_logged: Callable[[], float], phase_totals: Callable[[], PhaseTotals]) -> None:
        self.locator = Locator()
        self.thread = users_thread()
        self._last_logged = last_logged
        self._phase_totals = phase_totals
        self._progress = ProgressHistory(time.monotonic())
        self._samples: deque[StackSample] = deque()
        self._phase_history: deque[tuple[float, PhaseTotals]] = deque()

        # These two hold the progress that `_update_progress` has yet to enter into the history.
        self._logged: deque[_LoggedCalls] = deque(maxlen=256)
        self._collective_moments: list[float] = []

        self._collective_count = collectives.collective_count()
        self._has_explicit_steps = False
        self._startup_state = _startup_state()
        self._profile: Profile | None = None
        self._profile_due = 0.0
        self._wait: _LongWait | None = None
        self._pending_collective: CollectiveCall | None = None
        self._pending_asked_after = 0.0

    def note_calls(self, times: Floats, steps: Floats, automatic_step: int | None) -> None:
        self._logged.append(_LoggedCalls(times, steps, automatic_step))

    def sample(self, now: float) -> StackSample | None:
        """Samples the training thread, or the main thread if that one has ended."""
        frames = frames_of(self.thread) or frames_of(threading.main_thread().ident)
        self._look_for_progress(now)
        if not frames or self.locator.has_left_program(frames):  # The last sample then stands.
            return None
        location = self.locator.locate(frames)
        seconds = 0.0
        # If a rank's wait for the end of the epoch counted, uneven shards would make stragglers.
        if self._samples and not has_run_out_of_data(location):
            seconds = now - self._samples[-1].time
        self._samples.append(StackSample(now, seconds, location))
        return self._samples[-1]

    def heartbeat(self, *, is_last: bool = False) -> Heartbeat | None:
        """Describes the rank as of the latest sample. With `is_last`, it may have moved on since."""
        if not self._samples:
            return None
        progress = self._progress
        now, _, location = self._samples[-1]
        self._update_progress()
        if now >= self._profile_due or is_last:
            self._profile_due = now + _PROFILE_INTERVAL
            self._renew_profile(now)
        wait = self._long_wait(now, location, may_ask_torch=not is_last)
        return Heartbeat(
            location=wait.location if wait else location,
            idle=max(now - progress.last, 0),
            usual_gap=progress.usual_gap,
            step=progress.step,
            step_seconds=progress.step_seconds,
            is_waiting=wait is not None if self._is_idle(now) else location.activity != "working",
            collective=wait.collective if wait else None,
            profile=self._profile,
            is_pipelined=self.locator.has_seen_pipeline,
        )

    def profile(self, samples: list[StackSample], phases_at_start: PhaseTotals) -> Profile | None:
        """Returns the profile of `samples`, which must reach up to the present."""
        self._update_progress()
        return build_profile(samples, self._progress, self._phase_totals(), phases_at_start)

    def _look_for_progress(self, now: float) -> None:
        """Notes the progress that does not come through the worker: collectives, and starting up."""
        # After the process was suspended, the time that has gone by says nothing about the training.
        was_suspended = bool(self._samples) and now - self._samples[-1].time > _SUSPENDED_AFTER
        count = collectives.collective_count()
        if count != self._collective_count or was_suspended:
            self._collective_count = count
            self._collective_moments.append(now)
        if self._progress.step is None:
            state = _startup_state()
            if state != self._startup_state:
                self._startup_state = state
                self._progress.note_starting(now)

    def _update_progress(self) -> None:
        """Enters the collectives and the calls since the last time into the history."""
        moments = self._collective_moments
        self._collective_moments = []
        to_monotonic = time.monotonic() - time.time()
        for _ in range(len(self._logged)):
            moments += self._enter_steps(self._logged.popleft(), to_monotonic)
        if moments:
            self._progress.add_progress(moments)
        if self._is_idle(time.monotonic()):
            # If the buffer has a much later call, the training goes on and it is the worker that is behind.
            logged = self._last_logged() + to_monotonic
            if logged > self._progress.last + 1:
                self._progress.add_progress([logged])

    def _enter_steps(self, calls: _LoggedCalls, to_monotonic: float) -> list[float]:
        """Notes the latest step of some calls, and returns the moments of a few of them, the latest first."""
        stride = -max(1, len(calls.times) // _MOMENTS_PER_BATCH)
        moments = [moment + to_monotonic for moment in calls.times[::stride].tolist()]
        for step, moment in zip(calls.steps[::stride].tolist(), moments, strict=True):
            if not math.isnan(step):
                self._has_explicit_steps = True
                self._progress.add_step(int(step), moment)
                break
        if calls.automatic_step is not None and not self._has_explicit_steps:
            self._progress.add_step(calls.automatic_step, moments[0])
        return moments

    def _renew_profile(self, now: float) -> None:
        while self._samples[0].time < now - _PROFILE_WINDOW:
            self._samples.popleft()
        phases = self._phase_totals()
        self._phase_history.append((now, phases))
        while self._phase_history[0][0] < self._samples[0].time:
            self._phase_history.popleft()
        _, phases_at_start = self._phase_history[0]
        self._profile = None
        if self._progress.usual_gap:
            self._profile = build_profile(list(self._samples), self._progress, phases, phases_at_start)

    def _is_idle(self, now: float) -> bool:
        """Returns whether the rank has made no progress for unusually long."""
        return now - self._progress.last > max(_SHORTEST_WAIT, 2 * (self._progress.usual_gap or 0))

    def _long_wait(self, now: float, location: Location, *, may_ask_torch: bool) -> _LongWait | None:
        """Returns the wait for other ranks that keeps this rank idle, if there is one."""
        wait = self._wait
        if wait and wait.since != self._progress.last:
            wait = None
        if may_ask_torch and self._is_idle(now):
            is_pending = collectives.may_have_pending_collective()
            collective = self._collective_of_wait() if is_pending else None
            # Without a flight recorder, a backward pass that takes this long is taken to be waiting.
            may_wait = location.activity == "synchronizing" and is_pending is None
            if collective or may_wait or location.activity == "communicating":
                wait = _LongWait(self._progress.last, now, location, collective)
        if wait and now - wait.last_seen > _WAIT_LINGERS:
            self._progress.add_progress([wait.last_seen])
            wait = None
        self._wait = wait
        return wait

    def _collective_of_wait(self) -> CollectiveCall | None:
        """Returns the pending collective. torch is asked once for each wait, since that holds the GIL."""
        if self._pending_asked_after != self._progress.last:
            self._pending_collective = collectives.pending_collective()
            self._pending_asked_after = self._progress.last
        return self._pending_collective


def _startup_state() -> tuple[int, bool]:
    """Returns a value that changes while the program imports, which can take minutes, or joins its group."""
    return len(sys.modules), collectives.has_no_group()


class ProgressHistory:
    """Learns how often a rank makes progress and takes a step, and so what counts as a pause for it.

    A *gap* is the time from one progress to the next.
    """

    def __init__(self, start: float) -> None:
        self.last = start
        """This is the moment of the latest progress."""
        self.step: int | None = None
        self.pauses: deque[tuple[float, float]] = deque(maxlen=256)
        """These are the beginnings and ends of the latest pauses."""
        self._has_begun = False
        self._gaps: deque[float] = deque(maxlen=128)
        self._step_times: deque[float] = deque(maxlen=32)
        self._stepped_at = start

    @property
    def usual_gap(self) -> float | None:
        """Returns the upper quartile, since a step often shows several signs of progress close together."""
        if len(self._gaps) < _FEWEST_GAPS:
            return None
        return sorted(self._gaps)[len(self._gaps) * 3 // 4]

    @property
    def step_seconds(self) -> float | None:
        return statistics.median_low(self._step_times) if self._step_times else None

    @property
    def longest_without_pause(self) -> float:
        """Returns the length from which a gap is a pause: well over the longest gap that most steps have."""
        gaps = sorted(self._gaps, reverse=True)
        if not gaps:
            return _SHORTEST_PAUSE
        step_seconds = self.step_seconds
        steps = sum(gaps) / step_seconds if step_seconds else 0
        index = len(gaps) / 4
        if steps >= _FEWEST_GAPS:  # There are fewer if what is logged as a step is an epoch.
            # Each step has one longest gap, so the typical one of those is halfway down that many.
            index = min(index, steps / 2)
        return max(_PAUSE_FACTOR * gaps[int(index)], _SHORTEST_PAUSE)

    def add_progress(self, moments: Iterable[float]) -> None:
        longest = self.longest_without_pause
        for moment in sorted(moments):
            gap = moment - self.last
            if gap > longest:
                self.pauses.append((self.last, moment))
            if gap > _SAME_MOMENT and self._has_begun:
                self._gaps.append(gap)
            self.last = max(self.last, moment)
            self._has_begun = True

    def note_starting(self, moment: float) -> None:
        """Notes a sign of life before the training, which says nothing about its pace."""
        self.last = max(self.last, moment)

    def add_step(self, step: int, moment: float) -> None:
        if self.step is not None and step > self.step:
            self._step_times.append((moment - self._stepped_at) / (step - self.step))
        if step != self.step:
            self.step = step
            self._stepped_at = moment


def build_profile(
    samples: Sequence[StackSample],
    progress: ProgressHistory,
    phases: PhaseTotals,
    phases_at_start: PhaseTotals,
) -> Profile | None:
    """Adds the samples up to where the time went. It returns None if all of them fall into pauses."""
    if not samples:
        return None
    pauses = [(begin, end) for begin, end in progress.pauses if end > samples[0].time]
    if samples[-1].time - progress.last > progress.longest_without_pause:
        pauses.append((progress.last, samples[-1].time + 1e-6))  # This pause is still going on.
    steady, with_short_pauses = _without_pauses(samples, pauses)
    if not any(sample.seconds for sample in steady):
        return None

    # The lines of a pause that happens only now and then would explain nothing.
    counted = with_short_pauses if len(pauses) >= RECURRING_PAUSES else steady
    total = sum(sample.seconds for sample in counted)
    working: dict[str, float] = defaultdict(float)
    waiting: dict[str, float] = defaultdict(float)
    for _, seconds, location in counted:
        by_line = working if location.activity == "working" else waiting
        by_line[location.where] += seconds
    largest = heapq.nlargest(_MOST_CODE_LINES, working, working.__getitem__)

    busy = _busy_share(with_short_pauses)
    return Profile(
        seconds=samples[-1].time - samples[0].time,
        busy=busy,
        steady=_busy_share(steady) if pauses else busy,
        pauses=len(pauses),
        code_lines={where: round(working[where] / total, 3) for where in largest},
        waits_in=max(waiting, key=waiting.__getitem__, default=None),
        phases=_phases_since(phases, phases_at_start),
    )


def _without_pauses(
    samples: Sequence[StackSample], pauses: Sequence[tuple[float, float]]
) -> tuple[list[StackSample], list[StackSample]]:
    """Returns the samples that are outside all pauses, and those that are outside the long ones."""
    times = [sample.time for sample in samples]
    steady: list[StackSample] = []
    with_short_pauses: list[StackSample] = []
    start = 0
    for begin, end in pauses:
        first = bisect.bisect(times, begin)
        after = bisect.bisect(times, end)
        steady += samples[start:first]
        with_short_pauses += samples[start : after if end - begin < _LONG_PAUSE else first]
        start = after
    steady += samples[start:]
    with_short_pauses += samples[start:]
    return steady, with_short_pauses


def _busy_share(samples: Sequence[StackSample]) -> BusyShare:
    total = 0.0
    squares = 0.0
    working = 0.0
    for _, seconds, location in samples:
        total += seconds
        squares += seconds * seconds
        if location.activity == "working":
            working += seconds
    if not squares:
        return BusyShare(0, 0)
    # Samples of uneven weight are worth fewer even ones. This is Kish's effective sample size.
    return BusyShare(working / total, total * total / squares)


def _phases_since(phases: PhaseTotals, at_start: PhaseTotals) -> dict[str, PhaseTotal]:
    """Returns by how much the longest phases have grown."""
    grown = dict(phases)
    for name in grown.keys() & at_start.keys():
        new = grown[name]
        old = at_start[name]
        grown[name] = replace(new, seconds=new.seconds - old.seconds, count=new.count - old.count)
    longest = sorted(grown, key=lambda name: -grown[name].seconds)[:_MOST_PHASES]
    return {name: grown[name] for name in longest if grown[name].count}
