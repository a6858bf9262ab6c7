"""Works out who waits for whom in a job, and so which ranks hold it up.

An idle rank waits in each group in which it has a collective pending. That *wait* is for the members that
have not queued the collective, or whose GPUs have not started it. A wait for a rank that goes on will end by
itself. The other waits are *stalled*, and their suspects are the awaited ranks that wait for nobody.

torch does not count with whom a rank exchanges sends, nor what a CUDA graph replays. Such a wait is for all
ranks that could be meant.

The evidence against a rank may be *doubtful*, which means that the rank could itself be waiting. It is then
named only if nobody else explains the stall. If all ranks wait for each other, the few that are in another
collective than the rest of their group are named.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._model.evidence import CollectiveCall, CollectiveCounts, GroupCounts, RankState

Reason = Literal[
    "host", "gpu", "gpu wait", "gpu lag", "silent", "failed", "finished", "left", "absent", "odd", "extra"
]
"""This says why a rank is a suspect. `stall_text.py` has each in words."""

SHORTEST_TIMEOUT = 2.0
"""A rank that fails or dies after it has waited this long has timed out, and the cause lies elsewhere."""
_EQUAL_SIZES = ("all_reduce", "broadcast")
"""Only these collectives need tensors of the same sizes on all ranks."""
_SENDS_UNTIL_NOTICED = 8
"""A job's first few sends may not show in any counter, and a GPU that waits in one looks as if it hung."""
_GROUPS_THAT_PROVE_A_LAG = 2
"""In one group, a rank may lag only because a broadcast's root has finished before it."""


@dataclass
class Wait:
    """One place in which ranks wait, and the ranks that it cannot end without."""

    kind: Literal["collective", "sends", "graph", "unknown"]
    awaited: set[int]
    call: CollectiveCall | None = None
    members: Sequence[int] = ()
    """These ranks must take part in the collective."""
    waiters: dict[int, GroupCounts | None] = field(default_factory=dict)


class Holdup(NamedTuple):
    """The stalled waits of a job, and who is behind them."""

    waits: list[Wait]
    waiting: list[int]
    """These ranks wait in them, and are no suspects."""
    suspects: dict[int, Reason]
    undecided: dict[int, Reason]
    """These ranks wait for nobody, but are too many or too doubtful to be named."""
    is_deadlock: bool
    """This is true if the waits cannot end, since the ranks disagree about their collectives."""
    seconds: float


def find_holdup(job: JobState, limit: float) -> Holdup | None:
    """Returns what holds up the job, or None if no wait is stalled.

    A rank goes on if it does not wait, and has made progress within `limit` seconds.
    """
    graph = _WaitGraph(job, limit)
    waits = graph.stalled_waits()
    if not waits:
        return None
    waiters = sorted({rank for wait in waits for rank in wait.waiters})
    certain, doubtful = graph.candidates(waits)
    seconds = statistics.median_low(graph.states[rank].idle_seconds for rank in waiters)
    held_up = [graph.states[rank].idle_seconds for rank, reason in certain.items() if reason != "left"]
    seconds = min(seconds, max(held_up, default=seconds))

    if set(certain.values()) == {"left"}:  # Those that have only finished their trackers are about to follow.
        certain |= {rank: reason for rank, reason in doubtful.items() if reason == "finished"}
    if job.first_to_end in certain.keys() | doubtful.keys():  # Its launcher has killed the others that ended.
        doubtful = {
            rank: why for rank, why in doubtful.items() if why != "failed" or rank == job.first_to_end
        }
    candidates = certain or graph.held_up_on_host(waits) or doubtful
    suspects: dict[int, Reason] = {}
    if not candidates:
        suspects = graph.lagging_gpus() or _odd_ones(waits)
    elif candidates is not doubtful or graph.is_one_cause(doubtful):
        suspects = _outvoted(candidates, [rank for rank in waiters if rank not in candidates], job.world_size)

    undecided = {rank: reason for rank, reason in candidates.items() if rank not in suspects}
    is_deadlock = any(len(_sides(wait)) > 1 for wait in waits) or "odd" in suspects.values()
    waiting = [rank for rank in waiters if rank not in suspects and rank not in undecided]
    return Holdup(waits, waiting, suspects, undecided, is_deadlock, seconds)


def has_timed_out(state: RankState) -> bool:
    """Returns whether the rank failed while it waited for others, which makes it a victim."""
    return state.ending == "failed" and _was_waiting(state)


def side_at_fault(left: Sequence[int], waiting: Sequence[int], world_size: int) -> Sequence[int]:
    """Decides between ranks that have left the job and ranks that wait for them. A tie names nobody."""
    if len(waiting) > len(left):
        return left
    return waiting if 2 * len(left) > world_size else ()


class _WaitGraph:
    """The waits of all ranks at one check."""

    def __init__(self, job: JobState, limit: float) -> None:
        self.states = {state.rank: state for state in job.states}
        self._world_size = job.world_size
        self._limit = limit
        self._counts = {
            rank: counts
            for rank, counts in job.counts.items()
            if rank in self.states and _counts_hold(self.states[rank])
        }
        self._groups: dict[Hashable, dict[int, GroupCounts]] = defaultdict(dict)
        """For each group, this has the counts of its members that have sent any."""
        for rank, counts in self._counts.items():
            for group in counts.groups:
                self._groups[group.key][rank] = group
        self._lowest = {key: min(each.queued for each in of.values()) for key, of in self._groups.items()}
        self._has_gpu = any(counts.has_gpu for counts in self._counts.values())

        self._waits: dict[Hashable, Wait] = {}
        self._waits_of: dict[int, list[Wait]] = defaultdict(list)
        for rank, counts in self._counts.items():
            state = self.states[rank]
            if not state.ending or has_timed_out(state):
                self._add_waits(state, counts)

    def stalled_waits(self) -> list[Wait]:
        """Returns the waits that depend on no rank which goes on, directly or through other waits."""
        stalled = list(self._waits.values())
        moving = {rank for rank, state in self.states.items() if self._goes_on(state)}
        while moving:
            stalled = [wait for wait in stalled if wait.awaited.isdisjoint(moving)]
            still_waiting = {rank for wait in stalled for rank in wait.waiters}
            released = self._waits_of.keys() - still_waiting
            if released <= moving:
                break
            moving |= released
        return stalled

    def candidates(self, waits: Sequence[Wait]) -> tuple[dict[int, Reason], dict[int, Reason]]:
        """Returns the awaited ranks that certainly wait for nobody, and those of which that is doubtful."""
        counted = _awaited(wait for wait in waits if wait.kind == "collective")
        likely = _awaited(wait for wait in waits if wait.kind in ("sends", "graph"))
        # A rank that had stopped long before the others began to wait may be idle by design.
        longest_wait = max(self.states[rank].idle_seconds for wait in waits for rank in wait.waiters)
        recent = longest_wait + self._limit

        certain = {}
        doubtful = {}
        for rank in sorted(_awaited(waits)):
            reason, is_certain = self._reason_against(rank, is_counted=rank in counted)
            if reason is None:
                continue
            if (
                is_certain
                and (rank in counted or (rank in likely and self.states[rank].idle_seconds <= recent))
            ) or (is_certain and reason == "silent"):
                certain[rank] = reason
            else:
                doubtful[rank] = reason
        return certain, doubtful

    def held_up_on_host(self, waits: Sequence[Wait]) -> dict[int, Reason]:
        """Returns the awaited ranks whose hosts are stuck, after queueing what they did not wait for."""
        found: dict[int, Reason] = {}
        for rank in sorted(_awaited(waits) & self._waits_of.keys()):
            state = self.states[rank]
            if state.location and state.location.is_on_host and not (state.ending or state.is_silent):
                found[rank] = "host"
        return found

    def is_one_cause(self, doubtful: Mapping[int, Reason]) -> bool:
        """Returns whether the ranks are one, or are all gone or stuck in one way, as when a node is lost."""
        reasons = set(doubtful.values())
        if len(doubtful) == 1 or reasons in ({"absent"}, {"failed"}, {"finished"}):
            return True
        states = [self.states[rank] for rank in doubtful if rank in self.states]
        if reasons == {"silent"}:
            return (
                not any(state.inspection for state in states) and len({state.host for state in states}) == 1
            )
        return reasons == {"host"} and len({state.location.where for state in states if state.location}) == 1

    def lagging_gpus(self) -> dict[int, Reason]:
        """Returns the ranks that have not completed collectives which their peers have, and so wait for none.

        After a lasting CUDA error, torch can no longer see what completes.
        """
        lags: dict[int, int] = defaultdict(int)
        for members in self._groups.values():
            completed = {rank: each.completed for rank, each in members.items() if each.completed is not None}
            furthest = max(completed.values(), default=0)
            for rank, number in completed.items():
                if members[rank].on_gpu and number < min(furthest, members[rank].queued):
                    lags[rank] += 1
        return {rank: "gpu lag" for rank in sorted(lags) if lags[rank] >= _GROUPS_THAT_PROVE_A_LAG}

    def _goes_on(self, state: RankState) -> bool:
        if state.ending or state.rank in self._waits_of:
            return False
        return state.idle_seconds < self._limit

    def _reason_against(self, rank: int, *, is_counted: bool) -> tuple[Reason | None, bool]:
        """Returns why an awaited rank may be the cause, and whether it is certain to wait for nobody."""
        state = self.states.get(rank)
        if state is None:  # It may have no tracker, and wait like the others.
            return "absent", False
        counts = self._counts.get(rank, CollectiveCounts(()))
        waits = self._waits_of.get(rank, [])
        if state.is_silent:
            return "silent", not waits and self._is_frozen_by_itself(state)
        if waits:
            # A hung GPU cannot be told from one that waits inside a graph, but its group's counters show it.
            may_be_hung = is_counted and not state.ending and all(wait.kind == "graph" for wait in waits)
            return "gpu wait" if may_be_hung else None, False
        if counts.has_left and is_counted and state.ending in (None, "finished"):
            return "left", True
        if state.ending:
            return "finished" if state.ending == "finished" else "failed", False
        if counts.is_stuck_on_gpu:
            return "gpu", max(group.queued for group in counts.groups) > _SENDS_UNTIL_NOTICED
        assert state.location  # A rank without one has only just joined, and so goes on.
        if counts.has_gpu and state.location.activity == "synchronizing":
            return "gpu wait", True
        return "host", state.location.is_on_host or not counts.may_hide_waits

    def _is_frozen_by_itself(self, state: RankState) -> bool:
        """Returns whether a silent rank is known not to wait. On a GPU, some waits hold the GIL."""
        seen = state.inspection
        if seen is None or seen.state == "well":
            return False
        is_on_host = seen.location is not None and seen.location.is_on_host
        return seen.state != "blocked" or not self._has_gpu or is_on_host

    def _add_waits(self, state: RankState, counts: CollectiveCounts) -> None:
        heartbeat = state.heartbeat
        assert heartbeat
        for group in counts.groups:
            number = self._collective_waited_in(group, is_working=heartbeat.location.activity == "working")
            if number:
                self._enter(state.rank, "collective", group, number)
            elif group.is_pending and group.has_started is not False:
                self._enter(state.rank, "sends" if heartbeat.usual_gap else "unknown", group)
        if state.rank in self._waits_of or not heartbeat.is_waiting:
            return
        if not heartbeat.usual_gap:  # It may wait for a rank that has yet to make its first send or replay.
            self._enter(state.rank, "unknown")
        elif counts.uses_graphs and heartbeat.location.activity != "communicating":
            self._enter(state.rank, "graph")
        else:
            self._enter(state.rank, "sends" if heartbeat.has_sends else "unknown")

    def _collective_waited_in(self, group: GroupCounts, *, is_working: bool) -> int | None:
        """Returns the number of the collective that a rank waits in, as far as the counters show one."""
        if group.has_started is False and group.is_pending:
            return None
        if group.is_pending and group.completed is not None:
            return group.completed + 1
        # A rank cannot have completed what another has not queued. The status may fail to show that, since
        # a send's number can equal the collective's.
        is_ahead = group.on_gpu and group.queued > self._lowest[group.key]
        return self._lowest[group.key] + 1 if is_ahead and (group.is_pending or not is_working) else None

    def _enter(
        self,
        rank: int,
        kind: Literal["collective", "sends", "graph", "unknown"],
        group: GroupCounts | None = None,
        number: int = 0,
    ) -> None:
        key = kind, group.key if group else None, number
        if key not in self._waits:
            members = list(group.ranks if group else range(self._world_size))
            wait = Wait(kind, {each for each in members if self._may_be_awaited(each, kind, group, number)})
            if group and number:
                wait.call = CollectiveCall(group.operation, number, group.name, group.sizes)
                wait.members = members
            self._waits[key] = wait
        self._waits[key].waiters[rank] = group
        self._waits_of[rank].append(self._waits[key])

    def _may_be_awaited(self, rank: int, kind: str, group: GroupCounts | None, number: int) -> bool:
        state = self.states.get(rank)
        if kind == "collective" and group:
            own = self._groups[group.key].get(rank)
            if own is None or own.queued < number:
                return True
            return bool(own.is_pending) and (own.has_started is False or own.call.number < number)
        if state is None or state.heartbeat is None:
            return True
        if kind == "sends":
            return state.heartbeat.has_sends or state.is_silent
        if kind == "graph":
            return self._counts[rank].uses_graphs if rank in self._counts else state.is_silent
        return True


def _counts_hold(state: RankState) -> bool:
    """Returns whether a rank's latest counts say where it is. One that fell silent may have moved on."""
    if state.heartbeat is None:
        return False
    if state.is_silent:
        return _was_waiting(state)
    return state.heartbeat.is_idle or state.ending is not None


def _was_waiting(state: RankState) -> bool:
    heartbeat = state.heartbeat
    if heartbeat is None:
        return False
    return heartbeat.is_idle and heartbeat.is_waiting and heartbeat.idle >= SHORTEST_TIMEOUT


def _awaited(waits: Iterable[Wait]) -> set[int]:
    return set().union(*(wait.awaited for wait in waits))


def _outvoted(candidates: Mapping[int, Reason], waiting: Sequence[int], world_size: int) -> dict[int, Reason]:
    """Returns the candidates, unless they outnumber the ranks that wait, which may then be the odd ones."""
    if set(candidates.values()) <= {"left", "finished"}:
        at_fault = side_at_fault(list(candidates), waiting, world_size)
        return {rank: candidates.get(rank, "extra") for rank in at_fault}
    return dict(candidates) if len(candidates) <= max(len(waiting), 1) else {}


def _odd_ones(waits: Sequence[Wait]) -> dict[int, Reason]:
    """Returns the ranks in the one collective that has the fewest, if they are under half of its group."""
    awaited = _awaited(waits)
    minorities = []
    for wait in waits:
        sides = _sides(wait)
        for side in sides:
            # Ranks that nobody waits for may simply be early.
            if 2 * len(side) < len(wait.members) and (len(sides) > 1 or awaited.issuperset(side)):
                minorities.append(side)
    fewest = min(map(len, minorities), default=0)
    smallest = {tuple(side) for side in minorities if len(side) == fewest}
    return dict.fromkeys(smallest.pop(), "odd") if len(smallest) == 1 else {}


def _sides(wait: Wait) -> list[list[int]]:
    """Splits the ranks of a collective by what each takes it to be."""
    sides = defaultdict(list)
    for rank, group in wait.waiters.items():
        if wait.call and group:
            sides[group.operation, group.sizes if group.operation in _EQUAL_SIZES else ""].append(rank)
    return list(sides.values())
