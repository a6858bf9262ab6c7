"""Decides when a job has stalled, when to tell a person, and when the stall is over.

A stall is 10 s in which ranks wait and those that they wait for make no progress, or in which no rank makes
any. If steps are slow, it is ten usual gaps. `waits.py` finds the suspects, and `stall_text.py` the words.

An evaluation, a checkpoint or a long generation looks just like a hang, and only time tells them apart. So:

- A stall with the same signature as an earlier one is not printed again. After three of them, another is
  recorded only if it lasts 1.5 times as long as the longest.
- A stall alerts when it has lasted 60 s, and three times as long as any pause that the job has come through.
  One that cannot end by itself, as with a dead rank, alerts at once.

In a process that is attached to a run, waiting for work counts as progress: see `WaitsForWork`.

A suspect stays one until it makes progress, and a stall is over only when progress has been seen.
"""

from __future__ import annotations

import math
import secrets
import statistics
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ranktrack._diagnosis.rules import stall_text
from ranktrack._diagnosis.rules.base import FindingUpdate, JobState, Rule
from ranktrack._diagnosis.rules.waits import SHORTEST_TIMEOUT, Holdup, Reason, find_holdup, has_timed_out
from ranktrack._diagnosis.rules.wording import duration, paragraph
from ranktrack._model.evidence import Heartbeat, RankState
from ranktrack._model.records import Finding

SHORTEST_STALL = 10.0
_USUAL_GAPS_IN_A_STALL = 10
"""A stall needs both so many seconds and so many of the job's usual gaps between signs of progress."""
_LONE_PROCESS_STALL = 120.0
"""A lone process that has made no progress yet gets this long, since it may be starting the other ranks."""
ALERT_AFTER = 60.0
"""A stall that may end by itself does not alert sooner, since checkpoints often take tens of seconds."""
_ALERT_FACTOR = 3
"""A stall alerts only when it is this many times as long as any pause that the job has come through."""
_ROUTINE_AFTER = 3
_ROUTINE_FACTOR = 1.5
"""A stall that has come back so many times is routine, and is noted only if it gets so much longer."""


@dataclass
class _Stall:
    began: float
    found_at: float
    """At this time the latest suspect was added, or else the stall was found."""
    identity: str = field(default_factory=secrets.token_hex)
    signature: Hashable = None
    """This is equal for the stalls that one cause brings about again and again."""
    suspects: set[int] = field(default_factory=set)
    others: set[int] = field(default_factory=set)
    """These ranks have been seen to wait or stand still in this stall, without being suspects."""
    victims: set[int] = field(default_factory=set)
    """These are the ones among them that have waited."""
    update: FindingUpdate | None = None
    """This is the latest that was reported. A routine stall has none."""
    has_alerted: bool = False


class StallRule(Rule):
    """Owns the stall that is going on, and the lengths of the earlier ones. Its times are monotonic."""

    def __init__(self) -> None:
        self._stall: _Stall | None = None
        self._alone_at = -math.inf
        self._longest = 0.0
        self._longest_by_signature: dict[Hashable, float] = {}
        self._count_by_signature: Counter[Hashable] = Counter()

    @property
    def current(self) -> FindingUpdate | None:
        """Returns the stall that has been reported and is not over."""
        return self._stall.update if self._stall else None

    def seconds(self, now: float) -> float:
        """Returns how long the present stall has lasted."""
        return now - self._stall.began if self._stall else 0.0

    def check(self, job: JobState) -> list[FindingUpdate]:
        updates = []
        if self._stall and not job.has_failed and _is_over(self._stall, job):
            updates = self.resolve(job.now)
        holdup = self._find(job)
        if holdup is None:
            return updates
        if self._stall and _has_passed_on(self._stall, holdup, job):
            updates = self.resolve(job.now)
        if self._stall is None:
            self._stall = _Stall(job.now - holdup.seconds, job.now)
        return updates + self._report(self._stall, holdup, job)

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

    def alert_now(self) -> list[FindingUpdate]:
        """Returns the alert of the stall that is going on, unless it has had one."""
        stall = self._stall
        if stall is None or stall.update is None or stall.has_alerted:
            return []
        stall.has_alerted = True
        stall.update = stall.update._replace(alerts=True)
        return [stall.update]

    def _find(self, job: JobState) -> Holdup | None:
        """Returns what holds up the job, if that has lasted long enough to be a stall."""
        live = [state for state in job.states if has_timed_out(state) or not state.ending]
        gaps = [state.heartbeat.usual_gap for state in live if state.heartbeat and state.heartbeat.usual_gap]
        if job.world_size == 1 and not gaps:
            self._alone_at = job.now
        if any(map(has_timed_out, live)):
            limit = SHORTEST_TIMEOUT
        elif job.now - self._alone_at < SHORTEST_STALL / 2:  # Its heartbeat may be older than its new group.
            limit = _LONE_PROCESS_STALL
        else:
            limit = max(SHORTEST_STALL, _USUAL_GAPS_IN_A_STALL * statistics.median(gaps or [0]))
        if not any(state.idle_seconds >= limit for state in live):
            return None

        holdup = find_holdup(job, limit) if job.world_size > 1 else None
        if holdup and limit == SHORTEST_TIMEOUT and _reasons(holdup) & {"left", "finished", "failed"}:
            return None  # The wait has not timed out but was broken off, which `departures.py` explains.
        if holdup is None and (gaps or any(state.is_waiting for state in live)):
            holdup = _without_waits(live, job.world_size)
        return holdup if holdup and holdup.seconds >= limit else None

    def _report(self, stall: _Stall, holdup: Holdup, job: JobState) -> list[FindingUpdate]:
        """Returns an update if the stall is new, has other suspects, or has lasted long enough to alert."""
        if not _keeps_the_suspects(stall, holdup, job):
            # The finding stands as it is, but may be due for its alert.
            return self.alert_now() if self.seconds(job.now) >= self._alert_delay(0) else []

        text = stall_text.StallText(job, holdup)
        ranks = tuple(sorted(holdup.suspects))
        where = text.where()
        if not stall.suspects.issuperset(ranks):
            stall.found_at = job.now
        stall.suspects = set(ranks)
        stall.others.update(holdup.waiting, holdup.undecided)
        stall.victims.update(holdup.waiting)
        stall.signature = ranks, text.waiting_line() or (where or "").partition(" in ")[2]

        seconds = self.seconds(job.now)
        old = stall.update
        if not old and self._is_routine(stall.signature, seconds):
            return []
        is_due = _cannot_end(holdup, job) or seconds >= self._alert_delay(_head_start(holdup, job))
        alerts = is_due and not stall.has_alerted
        if old and not alerts and ranks == old.finding.ranks and not _has_moved(old.finding.where, where):
            return []

        headline, step = stall_text.headline(job.states, seconds)
        finding = Finding(
            kind="stall",
            ranks=ranks,
            step=step,
            where=where,
            text=paragraph(headline, *text.lines()),
            time=old.finding.time if old else job.wall_time,
        )
        # A stall that has been printed gets a new signature, and so is printed again, at a new suspect.
        signature = old.signature if old and set(ranks) <= set(old.finding.ranks) else stall.signature
        began = old.began if old else job.wall_time - seconds
        stall.has_alerted |= alerts
        stall.update = FindingUpdate(finding, stall.identity, signature, alerts, began)
        return [stall.update]

    def _is_routine(self, signature: Hashable, seconds: float) -> bool:
        """Returns whether such a stall has often passed before, and this one is not much longer yet."""
        if self._count_by_signature[signature] < _ROUTINE_AFTER:
            return False
        return seconds < _ROUTINE_FACTOR * self._longest_by_signature[signature]

    def _alert_delay(self, head_start: float) -> float:
        return max(ALERT_AFTER, _ALERT_FACTOR * max(self._longest, head_start))


class WaitsForWork:
    """Owns the times at which an attached role's ranks were last seen to wait for work.

    An evaluator or a rollout worker has nothing to do between its tasks, which is no stall. So a rank is idle
    only since it last waited for work, and one that waits for other ranks only since any of them did.
    """

    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}
        self._any_seen_at = -math.inf

    def discounted(self, rank: int, heartbeat: Heartbeat, now: float, *, is_alone: bool) -> Heartbeat:
        # A lone process that communicates waits for one outside its role, such as the trainer.
        if heartbeat.location.awaits_work or (is_alone and heartbeat.location.activity == "communicating"):
            self._seen_at[rank] = now
            self._any_seen_at = now
        since = self._any_seen_at if heartbeat.is_waiting else self._seen_at.get(rank, -math.inf)
        return replace(heartbeat, idle=min(heartbeat.idle, now - since))


def _without_waits(live: Sequence[RankState], world_size: int) -> Holdup:
    """Describes a job in which no wait is stalled. Only a lone, stopped or dead rank is then a suspect."""
    reasons: dict[int, Reason] = {}
    for state in live:
        if state.is_silent or state.heartbeat:
            reasons[state.rank] = "silent" if state.is_silent else "host"
    suspects = [state for state in live if world_size == 1 or _is_stopped_or_dead(state)]
    if suspects:
        seconds = max(state.idle_seconds for state in suspects)
        return Holdup([], [], {state.rank: reasons[state.rank] for state in suspects}, {}, False, seconds)
    # A silent rank cannot report its progress, so only those that answer show whether the job goes on.
    seconds = min((state.idle_seconds for state in live if not state.is_silent), default=0)
    return Holdup([], [], {}, reasons, False, seconds)


def _is_over(stall: _Stall, job: JobState) -> bool:
    """Returns whether a suspect has made progress since the stall was found, and so has another rank."""
    moved = set()
    for state in job.states:
        has_moved = (
            state.heartbeat is not None and state.idle_seconds + state.silence < job.now - stall.found_at
        )
        if state.ending == "finished" or (has_moved and not (state.ending or state.is_silent)):
            moved.add(state.rank)
    # A suspect that has finished may be the very cause, as after early stopping.
    if all(state.ending for state in job.states if state.rank in moved & (stall.suspects | stall.others)):
        return False
    return all(not ranks or not ranks.isdisjoint(moved) for ranks in (stall.suspects, stall.others))


def _has_passed_on(stall: _Stall, holdup: Holdup, job: JobState) -> bool:
    """Returns whether the suspects have gone on, and other ranks hold the job up instead."""
    are_others = bool(stall.suspects and holdup.suspects) and stall.suspects.isdisjoint(holdup.suspects)
    return are_others and _keeps_the_suspects(stall, holdup, job)


def _keeps_the_suspects(stall: _Stall, holdup: Holdup, job: JobState) -> bool:
    """Returns whether the holdup may replace the finding. It may not once the victims have begun to die."""
    states = {state.rank: state for state in job.states}
    if any(holdup.suspects[rank] in ("silent", "failed") for rank in holdup.suspects.keys() & stall.victims):
        return False
    since = job.now - stall.found_at
    dropped = stall.suspects - holdup.suspects.keys()
    return not any(rank not in states or states[rank].idle_seconds >= since for rank in dropped)


def _has_moved(old: str | None, new: str | None) -> bool:
    """Returns whether the suspect's place has become known, or is in another file, such as a worker's."""
    return new is not None and new.partition(":")[0] != (old or "").partition(":")[0]


def _head_start(holdup: Holdup, job: JobState) -> float:
    """Returns how long the waiting ranks had paused too, as in their own share of an evaluation."""
    idle = [state.idle_seconds for state in job.states if state.rank in holdup.suspects]
    return min(idle, default=0) - holdup.seconds


def _reasons(holdup: Holdup) -> set[Reason]:
    return {*holdup.suspects.values(), *holdup.undecided.values()}


def _cannot_end(holdup: Holdup, job: JobState) -> bool:
    if holdup.is_deadlock or "left" in _reasons(holdup):
        return True
    return any(_is_stopped_or_dead(state) for state in job.states if state.rank in holdup.suspects)


def _is_stopped_or_dead(state: RankState) -> bool:
    return state.inspection is not None and state.inspection.state in ("dead", "stopped")
