"""Decides when a job has stalled, when to call a person, and when it is over."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ranktrack._diagnosis.book import FindingUpdate
from ranktrack._diagnosis.suspects import Blame, blame, blame_alone, is_seen_unwell, is_waiting
from ranktrack._diagnosis.wording import duration
from ranktrack._model.evidence import RankState
from ranktrack._model.records import Finding

SHORTEST, USUAL_GAPS = 10.0, 10
_SHORTEST_TIMEOUT = 2.0
"""A rank that fails after it has waited this long has timed out, and the cause lies elsewhere."""
_ORDINARY_ALERTS_AFTER, _WAIT_FOR_OWN_RANKS = 60.0, 120.0
_ALERT_FACTOR = 3
_ROUTINE_AFTER, _ROUTINE_FACTOR = 3, 1.5  # a pause that keeps coming back is noted only if it gets longer


@dataclass
class _Stall:
    began: float
    signature: Hashable
    report: FindingUpdate | None = None
    has_alerted: bool = False


class Stalls:
    """Owns the stall that is going on, and the lengths of the earlier ones. Times are wall times."""

    def __init__(self) -> None:
        self._open: _Stall | None = None
        self._longest = 0.0
        self._all_paused_at = self._alone_at = -math.inf
        self._repeats: Counter[Hashable] = Counter()
        self._longest_of: dict[Hashable, float] = {}  # both by signature

    @property
    def current(self) -> FindingUpdate | None:
        return self._open.report if self._open else None

    def update(self, states: Sequence[RankState], world_size: int, now: float) -> list[FindingUpdate]:
        live = [state for state in states if _has_timed_out(state) or _is_live(state)]
        gaps = [state.pulse.usual_gap for state in live if state.pulse and state.pulse.usual_gap]
        limit = max(SHORTEST, USUAL_GAPS * statistics.median(gaps) if gaps else 0)
        if world_size == 1 and not gaps:  # it may be waiting for ranks that it has just started
            self._alone_at = now
        if now - self._alone_at < SHORTEST / 2:  # its pulse may be older than the group
            limit = _WAIT_FOR_OWN_RANKS
        if any(map(_has_timed_out, live)):
            limit = _SHORTEST_TIMEOUT
        # A silent rank cannot tell of its progress, so only those that answer show whether the job goes on.
        idle = [idle_seconds(state) for state in live if not state.is_silent]
        if min(idle, default=0) < limit / 2:
            left_behind = [state for state in live if idle_seconds(state) >= limit and _should_go_on(state)]
            if not left_behind:
                return self.resolve(now)
            if now - self._all_paused_at < limit / 2:  # their pulses may be older than the end of that pause
                return []
            seconds, who = max(map(idle_seconds, left_behind)), blame_alone(left_behind)
        else:
            self._all_paused_at, seconds = now, statistics.median_high(idle)
            if seconds < limit or not (gaps or any(map(is_waiting, live))):
                return []
            who = _blame_all(states, live, world_size)
        is_another = self._open is not None and now - seconds > self._open.began + limit
        reports = self.resolve(now - seconds) if is_another else []
        self._open = self._open or _Stall(now - seconds, who.signature)
        return [*reports, *self._report(self._open, who, *_headline(live, seconds), now)]

    def resolve(self, now: float) -> list[FindingUpdate]:
        stall, self._open = self._open, None
        if stall is None:
            return []
        seconds, signature = now - stall.began, stall.signature
        self._longest = max(self._longest, seconds)
        self._longest_of[signature] = max(self._longest_of.get(signature, 0), seconds)
        self._repeats[signature] += 1
        return [stall.report.as_resolved(f"it was over after {duration(seconds)}")] if stall.report else []

    def _report(
        self, stall: _Stall, who: Blame, headline: str, step: int | None, now: float
    ) -> list[FindingUpdate]:
        seconds, old = now - stall.began, stall.report
        is_routine = self._repeats[who.signature] >= _ROUTINE_AFTER
        if not old and is_routine and seconds < _ROUTINE_FACTOR * self._longest_of[who.signature]:
            return []
        patience = max(_ALERT_FACTOR * self._longest, _ORDINARY_ALERTS_AFTER * (who.outlook == "ordinary"))
        alerts = (seconds >= patience or who.outlook == "hopeless") and not stall.has_alerted
        is_news = not old or who.ranks != old.finding.ranks or (who.where and not old.finding.where)
        if not (alerts or is_news):
            return []
        text, found = "\n  ".join([headline, *who.lines]), old.finding.time if old else now
        finding = Finding(kind="stall", ranks=who.ranks, step=step, where=who.where, text=text, time=found)
        stall.signature, stall.has_alerted = who.signature, stall.has_alerted or alerts
        # A stall that has been printed is printed again only when it first gets a suspect.
        signature = old.signature if old and (old.finding.ranks or not who.ranks) else who.signature
        stall.report = FindingUpdate(finding, ("stall", stall.began), signature, alerts, stall.began)
        return [stall.report]


def idle_seconds(state: RankState) -> float:
    return (state.pulse.idle if state.pulse else 0) + (state.silence if state.is_silent else 0)


def _is_live(state: RankState) -> bool:
    """A rank may freeze before its first pulse."""
    return not state.ending and (state.pulse is not None or state.is_silent)


def _has_timed_out(state: RankState) -> bool:
    return state.ending == "failed" and is_waiting(state) and idle_seconds(state) >= _SHORTEST_TIMEOUT


def _blame_all(states: Sequence[RankState], live: Sequence[RankState], world_size: int) -> Blame:
    ended = [state for state in states if state.ending and not _has_timed_out(state)]
    absent = sorted(set(range(world_size)) - {state.rank for state in states})
    # A rank that has timed out counts as one that still waits.
    stopped = [RankState(s.rank, s.host, s.pulse) if s.ending else s for s in live]
    return blame(stopped, ended, absent)


def _should_go_on(state: RankState) -> bool:
    """Of a rank that has stopped while others go on. One that waits for them is merely early."""
    if state.is_silent:
        return is_seen_unwell(state)
    return state.pulse is not None and state.pulse.step_seconds is not None and not is_waiting(state)


def _headline(live: Sequence[RankState], seconds: float) -> tuple[str, int | None]:
    pulses = [state.pulse for state in live if state.pulse]
    logging = [pulse for pulse in pulses if pulse.step is not None]
    stuck = [pulse for pulse in logging if pulse.idle >= seconds / 2]
    step = max((pulse.step or 0 for pulse in stuck or logging), default=None)
    times = [pulse.step_seconds for pulse in pulses if pulse.step_seconds]
    usual = f" (the usual step takes {duration(statistics.median(times))})" if times else ""
    when = "before the first logged step" if step is None else f"at step {step}"
    return f"no step for {duration(seconds)}{usual}, {when}", step
