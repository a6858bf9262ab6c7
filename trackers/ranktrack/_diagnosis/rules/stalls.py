"""Decides when a job has stalled, when to call a person, and when it is over."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._diagnosis.rules.wording import duration, ranks_on_hosts, some_ranks
from ranktrack._model.evidence import RankState
from ranktrack._model.records import Finding

SHORTEST_STALL = 10.0
USUAL_GAPS = 10
_SHORTEST_TIMEOUT = 2.0
"""A rank that fails after it has waited this long has timed out, and the cause lies elsewhere."""
_ORDINARY_ALERTS_AFTER = 60.0
_WAIT_FOR_OWN_RANKS = 120.0
_ALERT_FACTOR = 3
_ROUTINE_AFTER, _ROUTINE_FACTOR = 3, 1.5  # a pause that keeps coming back is noted only if it gets longer


@dataclass
class _Stall:
    began: float
    signature: Hashable
    report: FindingUpdate | None = None
    has_alerted: bool = False


class StallRule:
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
        limit = max(SHORTEST_STALL, USUAL_GAPS * statistics.median(gaps) if gaps else 0)
        if world_size == 1 and not gaps:  # it may be waiting for ranks that it has just started
            self._alone_at = now
        if now - self._alone_at < SHORTEST_STALL / 2:  # its pulse may be older than the group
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
            seconds = max(map(idle_seconds, left_behind))
            who = blame_alone(left_behind)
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
        stall = self._open
        self._open = None
        if stall is None:
            return []
        seconds = now - stall.began
        signature = stall.signature
        self._longest = max(self._longest, seconds)
        self._longest_of[signature] = max(self._longest_of.get(signature, 0), seconds)
        self._repeats[signature] += 1
        return [stall.report.as_resolved(f"it was over after {duration(seconds)}")] if stall.report else []

    def _report(
        self, stall: _Stall, who: Blame, headline: str, step: int | None, now: float
    ) -> list[FindingUpdate]:
        seconds = now - stall.began
        old = stall.report
        is_routine = self._repeats[who.signature] >= _ROUTINE_AFTER
        if not old and is_routine and seconds < _ROUTINE_FACTOR * self._longest_of[who.signature]:
            return []
        patience = max(_ALERT_FACTOR * self._longest, _ORDINARY_ALERTS_AFTER * (who.outlook == "ordinary"))
        alerts = (seconds >= patience or who.outlook == "hopeless") and not stall.has_alerted
        is_news = not old or who.ranks != old.finding.ranks or (who.where and not old.finding.where)
        if not (alerts or is_news):
            return []
        text = "\n  ".join([headline, *who.lines])
        found = old.finding.time if old else now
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


# MERGED from suspects: Who is behind a stall, and how to say so.


K = TypeVar("K", bound=Hashable)
Outlook = Literal["ordinary", "suspicious", "hopeless"]
"""An ordinary stall looks like an evaluation, a checkpoint or compilation."""

_HEAD_START = 5.0
_MOST_GROUPS = 3
_WORLD = "0"  # torch's name for the default group
_SILENCES = {
    None: "does not answer: it may hold the GIL, be stopped, or have lost its node",
    "well": "runs, but is cut off from rank 0",
    "blocked": "holds the GIL",
    "stopped": "is stopped, by a signal or a debugger",
    "dead": "has died",
}
_ENDINGS = {"finished": "has finished its tracker", "failed": "has failed", "killed": "has been killed"}
_PLURALS = {"is": "are", "has": "have", "does": "do", "holds": "hold", "runs,": "run,"}


class Blame(NamedTuple):
    ranks: tuple[int, ...]
    where: str | None
    lines: list[str]
    outlook: Outlook
    signature: Hashable
    """Equal for the stalls that one cause brings about again and again."""


def is_waiting(state: RankState) -> bool:
    return state.pulse is not None and state.pulse.is_waiting and not state.is_silent


def is_seen_unwell(state: RankState) -> bool:
    """Whether a neighbour has confirmed that more is wrong with it than its connection."""
    return state.inspection is not None and state.inspection.state != "well"


def blame(stopped: Sequence[RankState], ended: Sequence[RankState], absent: Sequence[int]) -> Blame:
    """For a job in which no rank goes on. `ended` ranks have left it, and `absent` ones have no tracker."""
    waiting = [state for state in stopped if is_waiting(state)]
    silent = [state for state in stopped if state.is_silent]
    working = [state for state in stopped if not (state.is_silent or is_waiting(state))]
    confirmed = [state for state in silent if is_seen_unwell(state)]
    if len(silent) > max(1, len(stopped) / 2):  # the store or the network is the likelier cause
        silent = confirmed if len(confirmed) == 1 else []
    if not waiting:
        suspects = working if len(stopped) == 1 else confirmed if working else []
        return blame_alone(suspects, _without(stopped, suspects))
    suspects = confirmed or [*silent, *working] or list(ended)
    if suspects:
        return _blame_awaited(suspects, waiting)
    if len(absent) == 1 or 0 < len(absent) <= len(waiting):
        line = f"{some_ranks(absent)} never made a tracker, and may be stuck before that"
        return Blame(tuple(absent), None, [line, *_waits(waiting, len(absent))], "ordinary", tuple(absent))
    return _blame_odd_collective(waiting, has_heard_all=not absent and len(waiting) == len(stopped))


def blame_alone(suspects: Sequence[RankState], others: Sequence[RankState] = ()) -> Blame:
    """For ranks that have stopped, though nobody waits for them."""
    lines = [*_whereabouts(suspects), *_whereabouts(others)][: _MOST_GROUPS + 1]
    function = (_commonest_place([*suspects, *others]) or "").partition(" in ")[2]
    where = _commonest_place(suspects or others)
    return Blame(_ranks(suspects), where, lines, _outlook(suspects, others), (_ranks(suspects), function))


def _blame_awaited(suspects: Sequence[RankState], waiting: Sequence[RankState]) -> Blame:
    lines = list(_whereabouts(suspects))
    collectives = _grouped(waiting, lambda state: _operation(state, numbered=True))
    name = next(iter(collectives))
    if name:
        lines[0] += f", and {'has' if len(suspects) == 1 else 'have'} not entered {name}"
    lines += _waits(waiting, len(suspects))
    signature = _ranks(suspects), _commonest_place(waiting)
    return Blame(_ranks(suspects), _commonest_place(suspects), lines, _outlook(suspects, waiting), signature)


def _blame_odd_collective(waiting: Sequence[RankState], *, has_heard_all: bool) -> Blame:
    """All wait, so the few that wait for something else than the rest have gone astray."""
    odd = _odd_ones(waiting) if has_heard_all else []
    groups = [
        states
        for part in (odd, _without(waiting, odd))
        for states in reversed(_grouped(part, lambda state: (_place(state), _operation(state))).values())
    ]
    lines = [
        f"{_subject(states)} {'waits' if len(states) == 1 else 'wait'} in {_place(states[0])}"
        + (f", in {name}" if (name := _operation(states[0], numbered=True)) else "")
        for states in [*groups[:-1][:_MOST_GROUPS], groups[-1]]
    ]
    if len(lines) > 1:
        lines.append("every rank waits for another: check that all make the same collectives, in one order")
    else:
        lines.append(
            "no rank that answers is late: the collective may be slow, or a GPU or the network stuck"
        )
    where = _commonest_place(odd or waiting)
    outlook: Outlook = "ordinary" if len(groups) == 1 else "suspicious"
    return Blame(_ranks(odd), where, lines, outlook, (_ranks(odd), where))


def _odd_ones(waiting: Sequence[RankState]) -> list[RankState]:
    if any(state.pulse and state.pulse.is_pipelined for state in waiting):
        # Stages wait in different places by design, but only for their neighbours and their own copies.
        of_all = [s for s in waiting if s.pulse and s.pulse.collective and s.pulse.collective.group == _WORLD]
        groups = [states for name, states in _grouped(of_all, _operation).items() if name]
        is_clear = groups and (len(groups) == 1 or len(groups[-1]) < len(groups[-2]))
        return groups[-1] if is_clear and 2 * len(groups[-1]) < len(waiting) else []
    for key in (_operation, _place, _sizes):
        usual, *rest = _grouped(waiting, key).values()
        if rest:
            return rest[0] if len(rest) == 1 and len(rest[0]) < len(usual) else []
    return []


def _whereabouts(states: Sequence[RankState]) -> Iterator[str]:
    groups = _grouped(states, _situation)
    for situation, some in list(groups.items())[:_MOST_GROUPS]:
        verb, *rest = situation.split(" ")
        yield " ".join([_subject(some), verb if len(some) == 1 else _PLURALS[verb], *rest])
    left = [state for some in list(groups.values())[_MOST_GROUPS:] for state in some]
    if left:
        yield f"and {some_ranks(_ranks(left))} elsewhere"


def _situation(state: RankState) -> str:
    if state.ending:
        return _ENDINGS[state.ending]
    place = f" in {state.location.place}" if state.location else ""
    text = _SILENCES[state.inspection.state if state.inspection else None] if state.is_silent else "is"
    return text + place


def _waits(waiting: Sequence[RankState], awaited: int) -> Iterator[str]:
    for place, states in list(_grouped(waiting, _place).items())[:2]:
        who = f"rank {states[0].rank} waits" if len(states) == 1 else f"{len(states):,} ranks wait"
        yield f"{who} for {'it' if awaited == 1 else 'them'} in {place}"


def _outlook(suspects: Sequence[RankState], others: Sequence[RankState]) -> Outlook:
    if any(state.inspection and state.inspection.state in ("dead", "stopped") for state in suspects):
        return "hopeless"
    pulses = [state.pulse for state in suspects if state.pulse]
    is_starting = not any(pulse.usual_gap for pulse in pulses)
    # All have paused, and these are merely the last to come back.
    longest_wait = max((state.pulse.idle for state in others if state.pulse), default=math.inf)
    is_last = any(pulse.idle > longest_wait + _HEAD_START for pulse in pulses)
    # Work that only one rank does, such as saving a checkpoint, usually falls to rank 0.
    return "ordinary" if is_starting or is_last or 0 in _ranks(suspects) else "suspicious"


def _operation(state: RankState, *, numbered: bool = False) -> str | None:
    """None for a send or a receive too, which only NCCL records."""
    collective = state.pulse.collective if state.pulse else None
    if collective is None or collective.operation in ("send", "recv", "coalesced"):
        return None
    return f"{collective.operation} #{collective.number}" if numbered else collective.operation


def _sizes(state: RankState) -> str | None:
    return state.pulse.collective.sizes if state.pulse and state.pulse.collective else None


def _place(state: RankState) -> str | None:
    return state.location.place if state.location and not state.ending else None


def _commonest_place(states: Iterable[RankState]) -> str | None:
    return next(filter(None, _grouped(states, _place)), None)


def _grouped(states: Iterable[RankState], key: Callable[[RankState], K]) -> dict[K, list[RankState]]:
    """The largest group first."""
    groups = defaultdict(list)
    for state in states:
        groups[key(state)].append(state)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def _ranks(states: Iterable[RankState]) -> tuple[int, ...]:
    return tuple(sorted(state.rank for state in states))


def _without(states: Iterable[RankState], left_out: Iterable[RankState]) -> list[RankState]:
    ranks = {state.rank for state in left_out}
    return [state for state in states if state.rank not in ranks]


def _subject(states: Sequence[RankState]) -> str:
    return ranks_on_hosts(_ranks(states), {state.rank: state.host for state in states})
