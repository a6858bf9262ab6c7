"""Adds a rank's samples up to where its time goes, for each heartbeat and when rank 0 asks for more."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ranktrack._capture import hardware
from ranktrack._diagnosis.evidence import collectives
from ranktrack._diagnosis.evidence.locations import has_run_out_of_data
from ranktrack._diagnosis.evidence.progress import ProgressHistory
from ranktrack._diagnosis.evidence.sampling import Sample
from ranktrack._model.evidence import Location
from ranktrack._model.profiles import (
    RECURRING_PAUSES,
    BusyShare,
    DetailedProfile,
    PhaseTotal,
    Profile,
    ProfileRequest,
)
from ranktrack._runtime import timeouts

PhaseTotals = Mapping[str, PhaseTotal]
"""This maps the name of each phase to its total since the tracker was made."""

_PROFILE_WINDOW = 30.0
"""A heartbeat's profile covers this many seconds."""
_PROFILE_INTERVAL = 2.5
"""The profile is rebuilt only this often, since it is most of what a heartbeat costs."""
_SAMPLES_PER_DETAILED_PROFILE = 500
"""This many samples give a busy share to about two percentage points."""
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


@dataclass
class _Profiling:
    """A `ProfileRequest` whose samples are being taken."""

    request: ProfileRequest
    ends_at: float
    phases_at_start: PhaseTotals
    samples: list[StackSample] = field(default_factory=list)


class Profiler:
    """Owns a rank's recent samples, and the request being answered. Only the observer's thread calls it."""

    def __init__(self, progress: ProgressHistory, phase_totals: Callable[[], PhaseTotals]) -> None:
        self._progress = progress
        self._phase_totals = phase_totals
        self._samples: deque[StackSample] = deque()
        self._phase_history: deque[tuple[float, PhaseTotals]] = deque()
        self._profile: Profile | None = None
        self._profile_due = 0.0
        self._profiling: _Profiling | None = None

    @property
    def interval(self) -> float:
        """Returns the seconds until the next sample should be taken."""
        if self._profiling:
            return min(
                timeouts.OBSERVER_TICK, self._profiling.request.seconds / _SAMPLES_PER_DETAILED_PROFILE
            )
        return timeouts.OBSERVER_TICK

    def add(self, sample: Sample) -> None:
        seconds = 0.0
        # If a rank's wait for the end of the epoch counted, uneven shards would make stragglers.
        if self._samples and not has_run_out_of_data(sample.location):
            seconds = sample.time - self._samples[-1].time
        self._samples.append(StackSample(sample.time, seconds, sample.location))
        if self._profiling:
            self._profiling.samples.append(self._samples[-1])

    def start(self, request: ProfileRequest, now: float) -> None:
        self._profiling = _Profiling(request, now + request.seconds, self._phase_totals())

    def take_answer(self, now: float) -> DetailedProfile | None:
        """Returns the answer to the request, once its time is over. It is called at each heartbeat."""
        profiling = self._profiling
        if profiling is None or now < profiling.ends_at:
            return None
        self._profiling = None
        # The first sample stands for the time before the request came.
        samples = profiling.samples[1:]
        profile = build_profile(samples, self._progress, self._phase_totals(), profiling.phases_at_start)
        if profile is None:
            return None
        request = profiling.request
        group = collectives.gradient_group() if request.wants_group else None
        return DetailedProfile(request.number, profile, group, hardware.why_throttled())

    def recent(self, *, is_last: bool) -> Profile | None:
        """Returns the profile for a heartbeat."""
        now = self._samples[-1].time
        if now < self._profile_due and not is_last:
            return self._profile
        self._profile_due = now + _PROFILE_INTERVAL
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
        return self._profile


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
