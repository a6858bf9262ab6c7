"""Finds that a job has stalled, and which rank is behind it.

`StallRule` decides *when*: a stall is 10 s without progress, or ten usual gaps if that is longer. The
functions below it decide *who*. The suspect is a rank that does not wait while the others do. If all wait, it
is the minority that waits for something else than the rest.

An evaluation or a checkpoint on rank 0 looks like a stall too, so stalls are reported with restraint:

- A stall with the same signature as an earlier one is not printed again. After three of them, another is
  recorded only if it lasts 1.5 times as long as the longest.
- A stall alerts when it has lasted three times as long as any earlier one, and if it may be harmless, at
  least 60 s. A stopped or dead suspect alerts at once.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState, Rule
from ranktrack._diagnosis.rules.wording import duration, paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.evidence import WORLD_GROUP, CollectiveCall, RankState
from ranktrack._model.records import Finding

K = TypeVar("K", bound=Hashable)

SHORTEST_STALL = 10.0
_USUAL_GAPS_IN_A_STALL = 10
"""A stall needs both so many seconds and so many of the job's usual gaps between signs of progress."""
_SHORTEST_TIMEOUT = 2.0
"""A rank that fails after it has waited this long has timed out, and the cause lies elsewhere."""
_LONE_PROCESS_STALL = 120.0
"""A lone process that has made no progress yet gets this long, since it may be starting the other ranks."""
_HARMLESS_ALERTS_AFTER = 60.0
"""A stall that may be harmless does not alert sooner, since checkpoints often take tens of seconds."""
_ALERT_FACTOR = 3
"""A stall alerts only when it is this many times as long as any that the job has recovered from."""
_ROUTINE_AFTER = 3
_ROUTINE_FACTOR = 1.5
"""A stall that has come back so many times is routine, and is noted only if it gets so much longer."""
_HEAD_START = 5.0
"""A suspect that paused this many seconds before the others began to wait is merely last to return."""
_MOST_GROUPS = 3
"""A finding describes at most this many groups of ranks, so that it stays short in a huge job."""

_SILENCES = {
    None: "does not answer: it may hold the GIL, be stopped, or have lost its node",
    "well": "runs, but is cut off from rank 0",
    "blocked": "holds the GIL",
    "stopped": "is stopped, by a signal or a debugger",
    "dead": "has died",
}
_ENDINGS = {"finished": "has finished its tracker", "failed": "has failed", "killed": "has been killed"}
_PLURALS = {"is": "are", "has": "have", "does": "do", "holds": "hold", "runs,": "run,"}

_Severity = Literal["may be harmless", "suspicious", "cannot recover"]
"""A stall may be harmless if it looks like an evaluation, a checkpoint or a compilation."""


class _Blame(NamedTuple):
    """Who is behind a stall, and the evidence for that."""

    ranks: tuple[int, ...]
    where: str | None
    lines: list[str]
    severity: _Severity
    signature: Hashable
    """This is equal for the stalls that one cause brings about again and again."""


@dataclass
class _Stall:
    began: float
    signature: Hashable
    update: FindingUpdate | None = None
    """This is the latest that was reported. A routine stall has none."""
    has_alerted: bool = False


class StallRule(Rule):
    """Owns the stall that is going on, and the lengths of the earlier ones. Its times are wall times."""

    def __init__(self) -> None:
        self._stall: _Stall | None = None
        self._all_idle_at = -math.inf
        self._alone_at = -math.inf
        self._longest = 0.0
        self._longest_by_signature: dict[Hashable, float] = {}
        self._count_by_signature: Counter[Hashable] = Counter()

    @property
    def current(self) -> FindingUpdate | None:
        """Returns the stall that has been reported and is not over."""
        return self._stall.update if self._stall else None

    def check(self, job: JobState) -> list[FindingUpdate]:
        now = job.wall_time
        live = [state for state in job.states if _has_timed_out(state) or _is_live(state)]
        gaps = [state.heartbeat.usual_gap for state in live if state.heartbeat and state.heartbeat.usual_gap]
        if job.world_size == 1 and not gaps:
            self._alone_at = now
        limit = self._idle_limit(live, gaps, now)

        # A silent rank cannot report its progress, so only those that answer show whether the job goes on.
        idle = [state.idle_seconds for state in live if not state.is_silent]
        if min(idle, default=0) < limit / 2:  # Some rank goes on.
            stuck = [state for state in live if state.idle_seconds >= limit and _should_go_on(state)]
            if not stuck:
                return self.resolve(now)
            if now - self._all_idle_at < limit / 2:  # Their heartbeats may predate the end of that pause.
                return []
            seconds = max(state.idle_seconds for state in stuck)
            blame = _blame_unawaited(stuck)
        else:
            self._all_idle_at = now
            seconds = statistics.median_high(idle)
            is_starting = not gaps and not any(state.is_waiting for state in live)
            if seconds < limit or is_starting:
                return []
            blame = _blame_in_idle_job(job, live)

        updates = []
        began = now - seconds
        if self._stall and began > self._stall.began + limit:  # The job went on between two checks.
            updates = self.resolve(began)
        if self._stall is None:
            self._stall = _Stall(began, blame.signature)
        return updates + self._report(self._stall, blame, live, seconds, now)

    def resolve(self, now: float) -> list[FindingUpdate]:
        """Ends the stall that is going on, if there is one, and remembers its length."""
        stall = self._stall
        if stall is None:
            return []
        self._stall = None
        seconds = now - stall.began
        signature = stall.signature
        self._longest = max(self._longest, seconds)
        self._longest_by_signature[signature] = max(self._longest_by_signature.get(signature, 0), seconds)
        self._count_by_signature[signature] += 1
        return [stall.update.as_resolved(f"it was over after {duration(seconds)}")] if stall.update else []

    def _idle_limit(self, live: Sequence[RankState], gaps: Sequence[float], now: float) -> float:
        """Returns how many seconds without progress make a stall."""
        if any(map(_has_timed_out, live)):
            return _SHORTEST_TIMEOUT
        if now - self._alone_at < SHORTEST_STALL / 2:  # Its heartbeat may be older than its new group.
            return _LONE_PROCESS_STALL
        usual_gap = statistics.median(gaps) if gaps else 0
        return max(SHORTEST_STALL, _USUAL_GAPS_IN_A_STALL * usual_gap)

    def _report(
        self, stall: _Stall, blame: _Blame, live: Sequence[RankState], idle_seconds: float, now: float
    ) -> list[FindingUpdate]:
        """Returns an update if the stall is new, has other suspects, or has lasted long enough to alert."""
        seconds = now - stall.began
        old = stall.update
        if not old and self._is_routine(blame, seconds):
            return []
        alerts = not stall.has_alerted and seconds >= self._alert_delay(blame)
        is_news = not old or blame.ranks != old.finding.ranks or (blame.where and not old.finding.where)
        if not (alerts or is_news):
            return []

        headline, step = _headline(live, idle_seconds)
        finding = Finding(
            kind="stall",
            ranks=blame.ranks,
            step=step,
            where=blame.where,
            text=paragraph(headline, *blame.lines),
            time=old.finding.time if old else now,
        )
        # A stall that has been printed gets a new signature, and so is printed again, at its first suspect.
        signature = blame.signature
        if old and (old.finding.ranks or not blame.ranks):
            signature = old.signature
        stall.signature = blame.signature
        stall.has_alerted |= alerts
        stall.update = FindingUpdate(finding, ("stall", stall.began), signature, alerts, stall.began)
        return [stall.update]

    def _is_routine(self, blame: _Blame, seconds: float) -> bool:
        """Returns whether such a stall has often passed before, and this one is not much longer yet."""
        if self._count_by_signature[blame.signature] < _ROUTINE_AFTER:
            return False
        return seconds < _ROUTINE_FACTOR * self._longest_by_signature[blame.signature]

    def _alert_delay(self, blame: _Blame) -> float:
        """Returns how long the stall must last before a person is called."""
        if blame.severity == "cannot recover":
            return -math.inf
        delay = _ALERT_FACTOR * self._longest
        return max(delay, _HARMLESS_ALERTS_AFTER) if blame.severity == "may be harmless" else delay


def _is_live(state: RankState) -> bool:
    """Returns whether the rank is in the job. A silent one may have frozen before its first heartbeat."""
    return not state.ending and (state.heartbeat is not None or state.is_silent)


def _has_timed_out(state: RankState) -> bool:
    """Returns whether the rank failed while it waited for others, which makes it a victim."""
    return state.ending == "failed" and state.is_waiting and state.idle_seconds >= _SHORTEST_TIMEOUT


def _should_go_on(state: RankState) -> bool:
    """Returns whether an idle rank is at fault while others go on. One that waits is merely early."""
    if state.is_silent:
        return _is_confirmed_frozen(state)
    has_stepped = state.heartbeat is not None and state.heartbeat.step_seconds is not None
    return has_stepped and not state.is_waiting


def _is_confirmed_frozen(state: RankState) -> bool:
    """Returns whether a neighbour has seen that more is wrong with a silent rank than its connection."""
    return state.inspection is not None and state.inspection.state != "well"


def _headline(live: Sequence[RankState], seconds: float) -> tuple[str, int | None]:
    """Returns the first line of the finding, and the step at which the job is stuck."""
    heartbeats = [state.heartbeat for state in live if state.heartbeat]
    logging = [heartbeat for heartbeat in heartbeats if heartbeat.step is not None]
    stuck = [heartbeat for heartbeat in logging if heartbeat.idle >= seconds / 2]
    step = max((heartbeat.step or 0 for heartbeat in stuck or logging), default=None)
    step_times = [heartbeat.step_seconds for heartbeat in heartbeats if heartbeat.step_seconds]
    usual = f" (the usual step takes {duration(statistics.median(step_times))})" if step_times else ""
    when = "before the first logged step" if step is None else f"at step {step}"
    return f"no step for {duration(seconds)}{usual}, {when}", step


# The next functions decide who is to blame.


def _blame_in_idle_job(job: JobState, live: Sequence[RankState]) -> _Blame:
    """Finds the suspects in a job in which no rank goes on, by the strongest evidence that there is."""
    ended = [state for state in job.states if state.ending and not _has_timed_out(state)]
    absent = sorted(set(range(job.world_size)) - {state.rank for state in job.states})
    # A rank that has timed out counts as one that still waits.
    idle = [RankState(state.rank, state.host, state.heartbeat) if state.ending else state for state in live]

    waiting = [state for state in idle if state.is_waiting]
    silent = [state for state in idle if state.is_silent]
    working = [state for state in idle if not (state.is_silent or state.is_waiting)]
    frozen = [state for state in silent if _is_confirmed_frozen(state)]
    if len(silent) > max(1, len(idle) / 2):  # The store or the network is the likelier cause.
        silent = frozen if len(frozen) == 1 else []

    if not waiting:
        suspects = []
        if working:
            suspects = working if len(idle) == 1 else frozen
        return _blame_unawaited(suspects, _without(idle, suspects))
    suspects = frozen or [*silent, *working] or ended
    if suspects:
        return _blame_awaited(suspects, waiting)
    if len(absent) == 1 or 0 < len(absent) <= len(waiting):
        lines = [
            f"{some_ranks(absent)} never made a tracker, and may be stuck before that",
            *_describe_waiting(waiting, len(absent)),
        ]
        return _Blame(tuple(absent), None, lines, "may be harmless", tuple(absent))
    return _blame_odd_collective(waiting, has_heard_all=not absent and len(waiting) == len(idle))


def _blame_unawaited(suspects: Sequence[RankState], others: Sequence[RankState] = ()) -> _Blame:
    """Blames ranks that have stopped though nobody waits for them. There may be no suspects."""
    lines = [*_describe_situations(suspects), *_describe_situations(others)][: _MOST_GROUPS + 1]
    function = (_commonest_line([*suspects, *others]) or "").partition(" in ")[2]
    where = _commonest_line(suspects or others)
    ranks = _ranks(suspects)
    return _Blame(ranks, where, lines, _severity(suspects, others), (ranks, function))


def _blame_awaited(suspects: Sequence[RankState], waiting: Sequence[RankState]) -> _Blame:
    """Blames ranks that the others are waiting for."""
    lines = list(_describe_situations(suspects))
    commonest_collective = next(iter(_grouped(waiting, _collective_label)))
    if commonest_collective:
        lines[0] += f", and {'has' if len(suspects) == 1 else 'have'} not entered {commonest_collective}"
    lines += _describe_waiting(waiting, len(suspects))
    ranks = _ranks(suspects)
    signature = ranks, _commonest_line(waiting)
    return _Blame(ranks, _commonest_line(suspects), lines, _severity(suspects, waiting), signature)


def _blame_odd_collective(waiting: Sequence[RankState], *, has_heard_all: bool) -> _Blame:
    """Blames, in a job in which all ranks wait, the few that wait for something else than the rest."""
    odd = _odd_ones(waiting) if has_heard_all else []
    groups: list[list[RankState]] = []  # The odd ranks come first, and the largest group last.
    for part in (odd, _without(waiting, odd)):
        groups += reversed(_grouped(part, lambda state: (_line(state), _operation(state))).values())

    lines = []
    for states in [*groups[:-1][:_MOST_GROUPS], groups[-1]]:
        text = f"{_subject(states)} {'waits' if len(states) == 1 else 'wait'} in {_line(states[0])}"
        collective = _collective_label(states[0])
        lines.append(f"{text}, in {collective}" if collective else text)
    severity: _Severity
    if len(groups) > 1:
        severity = "suspicious"
        advice = "every rank waits for another: check that all make the same collectives, in one order"
    else:
        severity = "may be harmless"
        advice = "no rank that answers is late: the collective may be slow, or a GPU or the network stuck"
    where = _commonest_line(odd or waiting)
    return _Blame(_ranks(odd), where, [*lines, advice], severity, (_ranks(odd), where))


def _odd_ones(waiting: Sequence[RankState]) -> list[RankState]:
    """Returns the one minority that differs in its collective, or else its line, or else its tensors."""
    if any(state.heartbeat and state.heartbeat.is_pipelined for state in waiting):
        return _odd_ones_in_pipeline(waiting)
    for aspect in (_operation, _line, _sizes):
        usual, *others = _grouped(waiting, aspect).values()
        if others:
            is_one_minority = len(others) == 1 and len(others[0]) < len(usual)
            return others[0] if is_one_minority else []
    return []


def _odd_ones_in_pipeline(waiting: Sequence[RankState]) -> list[RankState]:
    """Returns the few ranks that wait in a collective of the whole job.

    Stages wait in different lines by design, but only for their neighbours and their own copies.
    """
    in_world = []
    for state in waiting:
        collective = _collective(state)
        if collective and collective.group == WORLD_GROUP:
            in_world.append(state)
    groups = list(_grouped(in_world, _operation).values())
    if not groups:
        return []
    smallest = groups[-1]
    is_tied = len(groups) > 1 and len(groups[-2]) == len(smallest)
    return smallest if not is_tied and 2 * len(smallest) < len(waiting) else []


def _severity(suspects: Sequence[RankState], others: Sequence[RankState]) -> _Severity:
    """Judges from the suspects' states how likely the job is to go on by itself."""
    if any(state.inspection and state.inspection.state in ("dead", "stopped") for state in suspects):
        return "cannot recover"
    heartbeats = [state.heartbeat for state in suspects if state.heartbeat]
    is_starting = not any(heartbeat.usual_gap for heartbeat in heartbeats)
    # All ranks may have paused, and the suspects are merely the last to come back.
    longest_wait = max((state.heartbeat.idle for state in others if state.heartbeat), default=math.inf)
    is_last = any(heartbeat.idle > longest_wait + _HEAD_START for heartbeat in heartbeats)
    # Work that only one rank does, such as saving a checkpoint, usually falls to rank 0.
    is_rank_zero = 0 in _ranks(suspects)
    return "may be harmless" if is_starting or is_last or is_rank_zero else "suspicious"


# The remaining functions put ranks' states into words, and group them.


def _describe_situations(states: Sequence[RankState]) -> Iterator[str]:
    """Gives a line for each group of ranks, such as "rank 3 (node1) is in data.py:41 in read_shard"."""
    groups = list(_grouped(states, _situation).items())
    for situation, some in groups[:_MOST_GROUPS]:
        verb, *rest = situation.split(" ")
        yield " ".join([_subject(some), verb if len(some) == 1 else _PLURALS[verb], *rest])
    left_out = [state for _, some in groups[_MOST_GROUPS:] for state in some]
    if left_out:
        yield f"and {some_ranks(_ranks(left_out))} elsewhere"


def _situation(state: RankState) -> str:
    if state.ending:
        return _ENDINGS[state.ending]
    text = "is"
    if state.is_silent:
        text = _SILENCES[state.inspection.state if state.inspection else None]
    return f"{text} in {state.location.where}" if state.location else text


def _describe_waiting(waiting: Sequence[RankState], suspect_count: int) -> Iterator[str]:
    """Gives a line for each of the two largest groups, such as "63 ranks wait for it in train.py:88"."""
    for where, states in list(_grouped(waiting, _line).items())[:2]:
        who = f"rank {states[0].rank} waits" if len(states) == 1 else f"{len(states):,} ranks wait"
        yield f"{who} for {'it' if suspect_count == 1 else 'them'} in {where}"


def _collective(state: RankState) -> CollectiveCall | None:
    """Returns the collective that the rank waits in. A send or a receive does not count."""
    collective = state.heartbeat.collective if state.heartbeat else None
    if collective is None or collective.operation in ("send", "recv", "coalesced"):
        return None
    return collective


def _operation(state: RankState) -> str | None:
    collective = _collective(state)
    return collective.operation if collective else None


def _collective_label(state: RankState) -> str | None:
    collective = _collective(state)
    return collective.label if collective else None


def _sizes(state: RankState) -> str | None:
    return state.heartbeat.collective.sizes if state.heartbeat and state.heartbeat.collective else None


def _line(state: RankState) -> str | None:
    return state.location.where if state.location and not state.ending else None


def _commonest_line(states: Iterable[RankState]) -> str | None:
    return next(filter(None, _grouped(states, _line)), None)


def _grouped(states: Iterable[RankState], aspect: Callable[[RankState], K]) -> dict[K, list[RankState]]:
    """Groups the ranks that are alike in one aspect. The largest group comes first."""
    groups = defaultdict(list)
    for state in states:
        groups[aspect(state)].append(state)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def _ranks(states: Iterable[RankState]) -> tuple[int, ...]:
    return tuple(sorted(state.rank for state in states))


def _without(states: Iterable[RankState], left_out: Iterable[RankState]) -> list[RankState]:
    ranks = {state.rank for state in left_out}
    return [state for state in states if state.rank not in ranks]


def _subject(states: Sequence[RankState]) -> str:
    return ranks_on_hosts(_ranks(states), {state.rank: state.host for state in states})
