"""Samples where one rank's training thread is, and notes its progress."""

from __future__ import annotations

import bisect
import heapq
import statistics
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ranktrack._capture.stacks import frames_of
from ranktrack._diagnosis.evidence import collectives
from ranktrack._diagnosis.evidence.collectives import collective_count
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
from ranktrack._worker.metrics.calls import Calls
from ranktrack._worker.metrics.intake import Intake
from ranktrack._worker.phases import Phases

_WINDOW = 30.0
_FROZEN = 5.0
_BETWEEN_PROFILES = 2.5  # a profile is most of what a pulse costs
_MOST_MOMENTS = 8  # of each batch of calls
_SHORTEST_WAIT = 1.5
_AFTER_A_WAIT = 5.0


class _Wait(NamedTuple):
    since: float
    until: float
    location: Location
    collective: CollectiveCall | None


class _Logged(NamedTuple):
    times: Floats
    steps: Floats
    automatic_step: int | None


def _loaded() -> tuple[int, bool]:
    """It changes while the program imports, which can take minutes, and when it joins the job."""
    return len(sys.modules), getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()


class StackSampler:
    """Make it on the training thread. The worker's thread calls `add_calls`, and the observer's the rest."""

    def __init__(self, intake: Intake, phases: Phases) -> None:
        self.locator = Locator()
        self.thread = users_thread()
        self._intake = intake
        self._phase_totals = phases.totals
        self._pace = ProgressHistory(time.monotonic())
        self._logged: deque[_Logged] = deque(maxlen=256)
        self._samples: deque[StackSample] = deque()
        self._totals: deque[tuple[float, Mapping[str, PhaseTotal]]] = deque()
        self._progress: list[float] = []
        self._count = collective_count()
        self._has_explicit_steps = False
        self._loaded = _loaded()
        self._profile: Profile | None = None
        self._profile_due = 0.0
        self._wait: _Wait | None = None
        self._pending: tuple[float, CollectiveCall | None] = 0, None  # and after which progress

    def add_calls(self, calls: Calls, automatic_step: int | None) -> None:
        self._logged.append(_Logged(calls.time, calls.step, automatic_step))

    def sample(self, now: float) -> StackSample | None:
        frames = frames_of(self.thread) or frames_of(threading.main_thread().ident)
        # After the process was suspended, the time that has gone by says nothing about the training.
        has_thawed = bool(self._samples) and now - self._samples[-1].time > _FROZEN
        count = collective_count()
        if count != self._count or has_thawed:
            self._count = count
            self._progress.append(now)
        if self._pace.step is None and (loaded := _loaded()) != self._loaded:
            self._loaded = loaded
            self._pace.note_starting(now)
        if not frames:
            return None
        location = self.locator.locate(frames)
        counts = self._samples and not has_run_out_of_data(location)  # or uneven shards would make stragglers
        self._samples.append(StackSample(now, now - self._samples[-1].time if counts else 0, location))
        return self._samples[-1]

    def pulse(self, *, is_last: bool = False) -> Heartbeat | None:
        """As of the latest sample. With `is_last`, the rank may have left that place since."""
        if not self._samples:
            return None
        pace, (now, _, location) = self._pace, self._samples[-1]
        self._catch_up()
        if now >= self._profile_due or is_last:
            self._profile_due = now + _BETWEEN_PROFILES
            self._renew_profile(now)
        wait = self._long_wait(now, location, may_ask=not is_last)
        return Heartbeat(
            location=wait.location if wait else location,
            idle=max(now - pace.last, 0),
            usual_gap=pace.usual_gap,
            step=pace.step,
            step_seconds=pace.step_seconds,
            is_waiting=wait is not None if self._is_paused(now) else location.activity != "working",
            collective=wait.collective if wait else None,
            profile=self._profile,
            is_pipelined=self.locator.has_seen_pipeline,
        )

    def profile(self, samples: list[StackSample], earlier: Mapping[str, PhaseTotal]) -> Profile | None:
        """`earlier` is the phases' totals at the first sample."""
        self._catch_up()
        return build_profile(samples, self._pace, self._phase_totals(), earlier)

    def _renew_profile(self, now: float) -> None:
        while self._samples[0].time < now - _WINDOW:
            self._samples.popleft()
        self._totals.append((now, totals := self._phase_totals()))
        while self._totals[0][0] < self._samples[0].time:
            self._totals.popleft()
        pace = self._pace
        earlier = self._totals[0][1]
        self._profile = build_profile(list(self._samples), pace, totals, earlier) if pace.usual_gap else None

    def _is_paused(self, now: float) -> bool:
        return now - self._pace.last > max(_SHORTEST_WAIT, 2 * (self._pace.usual_gap or 0))

    def _long_wait(self, now: float, location: Location, *, may_ask: bool) -> _Wait | None:
        """It counts a little longer than it lasts: the rank is then on its way to progress, or failing."""
        wait = self._wait if self._wait and self._wait.since == self._pace.last else None
        if may_ask and self._is_paused(now):
            is_pending = collectives.may_have_pending_collective()
            collective = self._pending_collective() if is_pending else None
            may_wait = location.activity == "synchronizing" and is_pending is None
            if collective or may_wait or location.activity == "communicating":
                wait = _Wait(self._pace.last, now, location, collective)
        if wait and now - wait.until > _AFTER_A_WAIT:
            self._pace.add_progress([wait.until])
            wait = None
        self._wait = wait
        return wait

    def _pending_collective(self) -> CollectiveCall | None:
        """Asked for once in a pause, since that holds up the training."""
        if self._pending[0] != self._pace.last:
            self._pending = self._pace.last, collectives.pending_collective()
        return self._pending[1]

    def _catch_up(self) -> None:
        moments, self._progress, offset = self._progress, [], time.monotonic() - time.time()
        for _ in range(len(self._logged)):
            times, steps, automatic_step = self._logged.popleft()
            stride = -max(1, len(times) // _MOST_MOMENTS)
            some = [moment + offset for moment in times[::stride].tolist()]
            moments += some
            explicit = [(s, t) for s, t in zip(steps[::stride].tolist(), some, strict=True) if s == s]
            self._has_explicit_steps |= bool(explicit)
            if explicit:
                self._pace.add_step(int(explicit[0][0]), explicit[0][1])
            elif automatic_step is not None and not self._has_explicit_steps:
                self._pace.add_step(automatic_step, some[0])
        if moments:
            self._pace.add_progress(moments)
        if not self._is_paused(time.monotonic()):
            return
        logged = self._intake.last_logged + offset
        if logged > self._pace.last + 1:
            self._pace.add_progress([logged])  # the training goes on, and it is the worker that is behind


# MERGED from pace: How often a rank makes progress, and so what counts as a pause for it.


_SAME_MOMENT = 0.001
_FEWEST_GAPS = 3
_PAUSE_FACTOR = 1.6
_SHORTEST_PAUSE = 0.1


class ProgressHistory:
    """Takes the moments of a rank's progress, and of its steps."""

    def __init__(self, start: float) -> None:
        self.last = start
        """The moment of the latest progress."""
        self.step: int | None = None
        self.pauses: deque[tuple[float, float]] = deque(maxlen=256)
        """The beginning and end of the latest ones."""
        self._has_begun = False
        self._gaps: deque[float] = deque(maxlen=128)
        self._step_times: deque[float] = deque(maxlen=32)
        self._stepped_at = start

    @property
    def usual_gap(self) -> float | None:
        """The upper quartile, since a step often shows several signs of progress close together."""
        return sorted(self._gaps)[len(self._gaps) * 3 // 4] if len(self._gaps) >= _FEWEST_GAPS else None

    @property
    def step_seconds(self) -> float | None:
        return statistics.median_low(self._step_times) if self._step_times else None

    @property
    def longest_without_pause(self) -> float:
        """Well over the longest gap that most steps have."""
        gaps = sorted(self._gaps, reverse=True)
        step = self.step_seconds
        steps = sum(gaps) / step if step else 0  # few, if what is logged as a step is an epoch
        place = int(min(steps / 2, len(gaps) / 4) if steps >= _FEWEST_GAPS else len(gaps) / 4)
        return max(_PAUSE_FACTOR * gaps[place], _SHORTEST_PAUSE) if gaps else _SHORTEST_PAUSE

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
        """A sign of life before the training, which says nothing about its pace."""
        self.last = max(self.last, moment)

    def add_step(self, step: int, moment: float) -> None:
        if self.step is not None and step > self.step:
            self._step_times.append((moment - self._stepped_at) / (step - self.step))
        if step != self.step:
            self.step = step
            self._stepped_at = moment


# MERGED from profiles: Turns samples of a rank's location into where its time goes.


_MOST_PLACES = 6
_MOST_PHASES = 16
_LONG_PAUSE = 5.0  # from here on it is a matter for the stall rules, and in no profile


class StackSample(NamedTuple):
    time: float
    seconds: float
    """Since the sample before, which is long ago if the GIL was held meanwhile."""
    location: Location


def build_profile(
    samples: Sequence[StackSample],
    pace: ProgressHistory,
    phases: Mapping[str, PhaseTotal],
    earlier: Mapping[str, PhaseTotal],
) -> Profile | None:
    """`phases` and `earlier` are the totals at the last sample and at the first."""
    if not samples:
        return None
    pauses = [pause for pause in pace.pauses if pause[1] > samples[0].time]
    if samples[-1].time - pace.last > pace.longest_without_pause:
        pauses.append((pace.last, samples[-1].time + 1e-6))
    times = [sample.time for sample in samples]
    kept = list[StackSample]()
    steady = list[StackSample]()
    start = 0
    for begin, end in pauses:
        first = bisect.bisect(times, begin)
        last = bisect.bisect(times, end)
        steady += samples[start:first]
        kept += samples[start : last if end - begin < _LONG_PAUSE else first]
        start = last
    kept = [*kept, *samples[start:]]
    steady = [*steady, *samples[start:]]
    if not any(sample.seconds for sample in steady):
        return None
    working = defaultdict[str, float](float)
    waiting = defaultdict[str, float](float)
    # Places in a pause that happens only now and then would explain nothing.
    shown = kept if len(pauses) >= RECURRING_PAUSES else steady
    total = sum(sample.seconds for sample in shown)
    for _, seconds, location in shown:
        (working if location.activity == "working" else waiting)[location.place] += seconds
    busy = _busy(kept)
    return Profile(
        seconds=times[-1] - times[0],
        busy=busy,
        steady=_busy(steady) if pauses else busy,
        pauses=len(pauses),
        places={
            place: round(working[place] / total, 3)
            for place in heapq.nlargest(_MOST_PLACES, working, working.__getitem__)
        },
        waits_in=max(waiting, key=waiting.__getitem__, default=None),
        phases=_since(phases, earlier),
    )


def _busy(samples: Sequence[StackSample]) -> BusyShare:
    total = squares = working = 0.0
    for _, seconds, location in samples:
        total += seconds
        squares += seconds * seconds
        working += seconds * (location.activity == "working")
    return BusyShare(working / total, total * total / squares) if squares else BusyShare(0, 0)


def _since(phases: Mapping[str, PhaseTotal], earlier: Mapping[str, PhaseTotal]) -> dict[str, PhaseTotal]:
    found = dict(phases)
    for name in found.keys() & earlier.keys():
        total = found[name]
        old = earlier[name]
        found[name] = replace(total, seconds=total.seconds - old.seconds, count=total.count - old.count)
    longest = sorted(found, key=lambda name: -found[name].seconds)[:_MOST_PHASES]
    return {name: found[name] for name in longest if found[name].count}
