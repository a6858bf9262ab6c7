"""Samples where one rank's training thread is, and notes its progress."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ranktrack._capture.frames import Locator, has_run_out_of_data
from ranktrack._capture.stacks import frames_of
from ranktrack._diagnosis.pace import Pace
from ranktrack._diagnosis.profiles import Sample, profile
from ranktrack._model.arrays import Floats
from ranktrack._model.evidence import Collective, Location, PhaseTotal, Profile, Pulse
from ranktrack._runtime import users_thread
from ranktrack._transport import flight_recorder
from ranktrack._transport.sequence import collective_count
from ranktrack._worker.calls import Calls
from ranktrack._worker.intake import Intake
from ranktrack._worker.phases import Phases

_WINDOW, _FROZEN = 30.0, 5.0
_BETWEEN_PROFILES = 2.5  # a profile is most of what a pulse costs
_MOST_MOMENTS = 8  # of each batch of calls
_SHORTEST_PAUSE, _AFTER_A_WAIT = 1.5, 5.0


class _Wait(NamedTuple):
    since: float
    until: float
    location: Location
    collective: Collective | None


class _Logged(NamedTuple):
    times: Floats
    steps: Floats
    automatic_step: int | None


def _loaded() -> tuple[int, bool]:
    """It changes while the program imports, which can take minutes, and when it joins the job."""
    return len(sys.modules), getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()


class Sampling:
    """Make it on the training thread. The worker's thread calls `add_calls`, and the observer's the rest."""

    def __init__(self, intake: Intake, phases: Phases) -> None:
        self.locator, self.thread = Locator(), users_thread()
        self._intake, self._phase_totals, self._pace = intake, phases.totals, Pace(time.monotonic())
        self._logged: deque[_Logged] = deque(maxlen=256)
        self._samples: deque[Sample] = deque()
        self._totals: deque[tuple[float, Mapping[str, PhaseTotal]]] = deque()
        self._progress: list[float] = []
        self._count, self._has_explicit_steps = collective_count(), False
        self._loaded = _loaded()
        self._profile: Profile | None = None
        self._profile_due = 0.0
        self._wait: _Wait | None = None
        self._pending: tuple[float, Collective | None] = 0, None  # and after which progress

    def add_calls(self, calls: Calls, automatic_step: int | None) -> None:
        self._logged.append(_Logged(calls.time, calls.step, automatic_step))

    def sample(self, now: float) -> Sample | None:
        frames = frames_of(self.thread) or frames_of(threading.main_thread().ident)
        # After the process was suspended, the time that has gone by says nothing about the training.
        has_thawed = bool(self._samples) and now - self._samples[-1].time > _FROZEN
        if (count := collective_count()) != self._count or has_thawed:
            self._count = count
            self._progress.append(now)
        if self._pace.step is None and (loaded := _loaded()) != self._loaded:
            self._loaded = loaded
            self._pace.note_starting(now)
        if not frames:
            return None
        location = self.locator.locate(frames)
        counts = self._samples and not has_run_out_of_data(location)  # or uneven shards would make stragglers
        self._samples.append(Sample(now, now - self._samples[-1].time if counts else 0, location))
        return self._samples[-1]

    def pulse(self, *, is_last: bool = False) -> Pulse | None:
        """As of the latest sample. With `is_last`, the rank may have left that place since."""
        if not self._samples:
            return None
        pace, (now, _, location) = self._pace, self._samples[-1]
        self._catch_up()
        if now >= self._profile_due or is_last:
            self._profile_due = now + _BETWEEN_PROFILES
            self._renew_profile(now)
        wait = self._long_wait(now, location, may_ask=not is_last)
        return Pulse(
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

    def profile(self, samples: list[Sample], earlier: Mapping[str, PhaseTotal]) -> Profile | None:
        """`earlier` is the phases' totals at the first sample."""
        self._catch_up()
        return profile(samples, self._pace, self._phase_totals(), earlier)

    def _renew_profile(self, now: float) -> None:
        while self._samples[0].time < now - _WINDOW:
            self._samples.popleft()
        self._totals.append((now, totals := self._phase_totals()))
        while self._totals[0][0] < self._samples[0].time:
            self._totals.popleft()
        pace, earlier = self._pace, self._totals[0][1]
        self._profile = profile(list(self._samples), pace, totals, earlier) if pace.usual_gap else None

    def _is_paused(self, now: float) -> bool:
        return now - self._pace.last > max(_SHORTEST_PAUSE, 2 * (self._pace.usual_gap or 0))

    def _long_wait(self, now: float, location: Location, *, may_ask: bool) -> _Wait | None:
        """It counts a little longer than it lasts: the rank is then on its way to progress, or failing."""
        wait = self._wait if self._wait and self._wait.since == self._pace.last else None
        if may_ask and self._is_paused(now):
            is_pending = flight_recorder.may_have_pending_collective()
            collective = self._pending_collective() if is_pending else None
            may_wait = location.activity == "synchronizing" and is_pending is None
            if collective or may_wait or location.activity == "communicating":
                wait = _Wait(self._pace.last, now, location, collective)
        if wait and now - wait.until > _AFTER_A_WAIT:
            self._pace.add_progress([wait.until])
            wait = None
        self._wait = wait
        return wait

    def _pending_collective(self) -> Collective | None:
        """Asked for once in a pause, since that holds up the training."""
        if self._pending[0] != self._pace.last:
            self._pending = self._pace.last, flight_recorder.pending_collective()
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
        if (logged := self._intake.last_logged + offset) > self._pace.last + 1:
            self._pace.add_progress([logged])  # the training goes on, and it is the worker that is behind
