"""Keeps a rank's recent moments, for the profile in each heartbeat and for when rank 0 asks for more."""

from __future__ import annotations

import gc
import itertools
import operator
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ranktrack._diagnosis.evidence import moments as judging
from ranktrack._diagnosis.evidence.collectives import CollectiveWatch
from ranktrack._diagnosis.evidence.locations import has_run_out_of_data
from ranktrack._diagnosis.evidence.moments import LONG_PAUSE, Moment, Pause, PhaseTotals
from ranktrack._diagnosis.evidence.progress import ProgressHistory
from ranktrack._diagnosis.evidence.sampling import Sample
from ranktrack._diagnosis.evidence.surveys import Survey, seconds_without_core
from ranktrack._model.profiles import (
    PROFILE_SECONDS,
    DetailedProfile,
    HeldPauses,
    Measure,
    PauseCause,
    Profile,
    ProfileRequest,
    kind_of_pause,
)
from ranktrack._runtime import timeouts

_PROFILE_INTERVAL = 2.5
"""The profile is rebuilt only this often, since it is most of what a heartbeat costs."""
_SAMPLES_PER_SURVEY = 320
"""This many samples give a busy share to two or three percentage points."""
_HELD_UP_BY = 0.1
"""A sample that comes this much later than it can be due was held up, most likely by the GIL."""
_STANDSTILL = 5.0
"""During a pause of this length, the profile shows that pause alone. Afterwards it leaves it out."""

_PACE_WINDOW = 8.0
_SHORTEST_PACE_WINDOW = 2.0
"""The pace is measured over few seconds, so that a slower one shows soon."""

_EXTRA_WORK = 0.3
"""A rank has a part in a pause if it worked this many seconds longer in it than in an ordinary step."""
_LONGEST_HELD_PAUSE = 10.0
"""A longer pause is a matter for the stall rule."""
_PAUSE_MEMORY = 300.0
"""The pauses in which a rank had a part are remembered for this many seconds."""
_RECURRING = 3
"""So many pauses make a pattern, which has ended once so many more have failed to come."""
_REGULAR = 0.12
"""Pauses are regular if most of the times between them are within this share of the median."""
_LATEST_PAUSES = 10
"""Only the latest pauses say how often they come and where they are, since that may have changed."""


def _full_collections() -> int:
    """Returns how often Python has collected all its garbage. A callback would slow the training."""
    return int(gc.get_stats()[-1]["collections"])


class Profiler:
    """Owns a rank's recent moments, and the request being answered. Only the observer's thread calls it."""

    def __init__(
        self,
        progress: ProgressHistory,
        groups: CollectiveWatch,
        phase_totals: Callable[[], PhaseTotals],
        full_collections: Callable[[], int] = _full_collections,
        without_core: Callable[[], float] = seconds_without_core,
    ) -> None:
        self._progress = progress
        self._groups = groups
        self._phase_totals = phase_totals
        self._full_collections = full_collections
        self._collections = full_collections()
        self._without_core = without_core
        self._without_core_at_start = 0.0
        self._moments: deque[Moment] = deque()
        self._phase_history: deque[tuple[float, PhaseTotals]] = deque()
        self._ledger = _PauseLedger()
        self._profile: Profile | None = None
        self._profile_due = 0.0
        self._survey: Survey | None = None
        self._sending: dict[str, bool] = {}
        """This has the groups with sends, and whether each has collectives too. Finding that out is slow."""
        self._sending_at_start: dict[str, int] = {}

    @property
    def interval(self) -> float:
        """Returns the seconds until the next sample should be taken."""
        if self._survey:
            return min(timeouts.OBSERVER_TICK, self._survey.request.seconds / _SAMPLES_PER_SURVEY)
        return timeouts.OBSERVER_TICK

    def add(self, sample: Sample) -> None:
        seconds = 0.0
        # If a rank's wait for the end of the epoch counted, uneven shards would make stragglers.
        if self._moments and not has_run_out_of_data(sample.location):
            seconds = sample.time - self._moments[-1].time
        is_late = seconds > 1.5 * self.interval + _HELD_UP_BY
        # A thread that is still in the same wait has not held the GIL, so the scheduler was late.
        was_held_up = is_late and (
            sample.location.activity == "working" or sample.location != self._moments[-1].location
        )
        collections = self._full_collections()
        moment = judging.judge(
            sample,
            seconds,
            was_held_up=was_held_up,
            has_collected=collections != self._collections,
        )
        self._collections = collections
        self._moments.append(moment)
        if self._survey:
            self._survey.add(moment, self._groups.positions())

    def start(self, request: ProfileRequest, rank: int, now: float) -> None:
        self._survey = Survey(request, rank, now, self._phase_totals())
        self._without_core_at_start = self._without_core()
        if not self._sending:
            self._sending_at_start = self._groups.sending_groups()

    def take_answer(self, now: float) -> DetailedProfile | None:
        """Returns the answer to the request, once its time is over. It is called at each heartbeat."""
        survey = self._survey
        if survey is None or now < survey.ends_at:
            return None
        self._survey = None
        if not self._sending:
            for name, collectives in self._groups.sending_groups().items():
                self._sending[name] = collectives > self._sending_at_start.get(name, collectives) + 1
        answer = survey.answer(self._progress, self._phase_totals(), self._sending)
        without_core = (self._without_core() - self._without_core_at_start) / survey.request.seconds
        return answer and replace(answer, without_core=without_core)

    def recent(self, *, is_last: bool) -> Profile | None:
        """Returns the profile for a heartbeat."""
        now = self._moments[-1].time
        if now < self._profile_due and not is_last:
            return self._profile
        self._profile_due = now + _PROFILE_INTERVAL
        while self._moments[0].time < now - PROFILE_SECONDS:
            self._moments.popleft()
        self._phase_history.append((now, self._phase_totals()))
        while self._phase_history[0][0] < self._moments[0].time:
            self._phase_history.popleft()
        self._profile = self._build(list(self._moments)) if self._progress.usual_gap else None
        return self._profile

    def _build(self, window: Sequence[Moment]) -> Profile | None:
        now = window[-1].time
        pauses = judging.pauses_during(window, self._progress)
        if pauses and pauses[-1].end == now and pauses[-1].seconds >= _STANDSTILL:
            _, standstill = judging.measured(judging.within(window, pauses[-1]))
            # Without its earlier pauses, those of the other ranks would seem to be theirs alone.
            return replace(judging.build_profile(standstill, pauses[-1:], {}), held=self._ledger.summary(now))

        measure, window = judging.measured(window)
        self._ledger.note(window, pauses, self._progress, measure)
        moments = judging.outside(window, [pause for pause in pauses if pause.seconds >= _STANDSTILL])
        phases = judging.phases_since(self._phase_history[-1][1], self._phase_history[0][1])
        profile = judging.build_profile(moments, pauses, phases)
        if not profile.busy.samples:
            return None
        pace = _pace(judging.within(window, Pause(now - _PACE_WINDOW, now)), pauses, measure)
        return replace(profile, pace=pace, held=self._ledger.summary(now))


def _pace(moments: Sequence[Moment], pauses: Sequence[Pause], measure: Measure) -> float | None:
    """Returns how many collectives a second the rank gets through outside long pauses, if known."""
    counter = {"host": "replays", "thread": "queued"}.get(measure, "completed")
    positions = map(operator.attrgetter("time", f"counters.{counter}"), moments)
    seconds = 0.0
    collectives = 0
    long_pauses = [pause for pause in pauses if pause.seconds >= LONG_PAUSE]
    # The time runs from one change of the counter to another, so that no part of a step is cut off.
    changes = [later for earlier, later in itertools.pairwise(positions) if later[1] != earlier[1]]
    for (began, before), (ended, position) in itertools.pairwise(changes):
        if position < before:  # NCCL mixes the numbers of sends into the counter.
            return None
        middle = (began + ended) / 2
        if not (long_pauses and any(pause.begin < middle < pause.end for pause in long_pauses)):
            seconds += ended - began
            collectives += position - before
    return collectives / seconds if seconds >= _SHORTEST_PACE_WINDOW else None


class _HeldPause(NamedTuple):
    end: float
    seconds: float
    where: str
    cause: PauseCause
    is_usual_line: bool
    """This is true if samples that were not held up have seen the thread in that line."""


class _PauseLedger:
    """Remembers the pauses in which this rank had a part. They are too rare for a survey to count."""

    def __init__(self) -> None:
        self._held: deque[_HeldPause] = deque()
        self._noted_until = 0.0

    def note(
        self, moments: Sequence[Moment], pauses: Sequence[Pause], progress: ProgressHistory, measure: Measure
    ) -> None:
        """Enters the pauses that have ended since the last time."""
        for pause in pauses:
            if not self._noted_until < pause.end <= progress.last or pause.end > moments[-1].time:
                continue
            self._noted_until = pause.end
            busy = [moment for moment in judging.within(moments, pause) if judging.is_work(moment)]
            if measure == "host":  # A launch that waits for a full queue looks like work.
                busy = [moment for moment in busy if moment.is_collecting]
            if not busy or pause.seconds >= _LONGEST_HELD_PAUSE:
                continue
            where, cause = _what_took_longest(busy)
            worked = min(sum(moment.seconds for moment in busy), pause.seconds)
            extra = worked - (progress.usual_gap or 0)
            is_long = pause.seconds >= LONG_PAUSE
            if extra >= _EXTRA_WORK and (
                is_long or cause == "gc" or (cause == "gil" and measure != "thread")
            ):
                is_usual_line = any(each.location.where == where and not each.was_held_up for each in moments)
                self._held.append(_HeldPause(pause.end, extra, where, cause, is_usual_line))

    def summary(self, now: float) -> HeldPauses | None:
        while self._held and self._held[0].end < now - _PAUSE_MEMORY:
            self._held.popleft()
        if not self._held:
            return None
        by_kind: dict[str, list[_HeldPause]] = defaultdict(list)
        for each in self._held:
            by_kind[kind_of_pause(each.where, each.cause)].append(each)
        held = max(by_kind.values(), key=len)
        latest = held[-_LATEST_PAUSES:]
        seconds = statistics.median(each.seconds for each in latest)
        share = 0.0
        is_regular = False
        if len(latest) >= _RECURRING:
            periods = [after.end - each.end for each, after in itertools.pairwise(latest)]
            period = statistics.median(periods)
            on_time = sum(abs(each - period) < _REGULAR * period for each in periods)
            is_regular = 3 * on_time >= 2 * len(periods)  # A pause may have gone unnoticed.
            if now - latest[-1].end < _RECURRING * period:
                share = seconds / period
        # A thread that has held the GIL often gets to its next blocking call before it is sampled. Other
        # samples see it in that line too, but never in the one that holds the GIL.
        unusual = [each for each in latest if not each.is_usual_line]
        where = statistics.mode(each.where for each in unusual or latest)
        return HeldPauses(len(held), seconds, share, is_regular, where, latest[-1].cause)


def _what_took_longest(moments: Sequence[Moment]) -> tuple[str, PauseCause]:
    """Returns the line in which most of the time went, and why."""
    by_line: dict[str, float] = defaultdict(float)
    for moment in moments:
        by_line[moment.location.where] += moment.seconds
    where = max(by_line, key=by_line.__getitem__)
    longest = max(moments, key=lambda moment: moment.seconds)
    if longest.is_collecting:
        return where, "gc"
    is_mostly_held = longest.was_held_up and 2 * longest.seconds > sum(by_line.values())
    return where, "gil" if longest.is_waiting is None or is_mostly_held else "code"
