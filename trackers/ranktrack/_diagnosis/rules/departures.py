"""Finds that some ranks left the job before a collective that others went on to.

That happens after early stopping on one rank, with uneven data, or when one rank makes a collective after the
loop. The proof is each rank's count of its collectives, so ranks that merely end at different times get no
finding. The smaller side is at fault. These functions are no `Rule`: they are called once, at the end, and
what they find decides how the run ends.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.waits import side_at_fault
from ranktrack._diagnosis.rules.wording import paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.causes import reading_of
from ranktrack._model.entries import CauseEntry
from ranktrack._model.evidence import CollectiveCounts, GroupCounts


class Departure(NamedTuple):
    """The ranks at fault, if the evidence singles any out, and the text of the finding."""

    ranks: tuple[int, ...]
    text: str
    where: str | None = None


def behind_failure(cause: CauseEntry, job: JobState, line: str | None = None) -> Departure | None:
    """Returns the departure that explains a run's first failure, at `line`, if a collective broke there."""
    counts = job.counts
    groups = counts[cause.rank].groups if cause.rank in counts else ()
    role = reading_of(cause).role
    if not groups or role not in ("broken", "timeout"):
        return None
    group = next((each for each in groups if each.is_pending), groups[-1])
    endings = {state.rank: state.ending for state in job.states}
    # A rank that has failed too may be just another victim, and one that was killed did not choose to leave.
    behind = [rank for rank in _ranks_behind(group, counts) if endings.get(rank) in (None, "finished")]
    # A rank that has only finished its tracker is weaker evidence, since it may have entered it since.
    left = [rank for rank in behind if counts[rank].has_left or endings.get(rank) == "finished"]
    if not left:
        return _timed_out(cause.rank, group, job) if role == "timeout" else None
    effect = f"rank {cause.rank} then failed in it" + (f", in {line}" if line else "")
    departure = _departure(left, group, job, effect)
    return departure._replace(where=line) if cause.rank in departure.ranks else departure


def if_rank_zero_leaves(job: JobState) -> Departure | None:
    """Returns the departure that a finished rank 0 will have caused, unless it makes a further collective."""
    counts = job.counts
    pending = {
        (group.key, group.call.number): group
        for of_rank in counts.values()
        for group in of_rank.groups
        if group.is_pending
    }
    for group in pending.values():
        behind = _ranks_behind(group, counts)
        if 0 in behind:
            return _departure([rank for rank in behind if rank == 0 or counts[rank].has_left], group, job)
    return None


def _timed_out(rank: int, group: GroupCounts, job: JobState) -> Departure | None:
    """Returns the ranks that a collective has waited for in vain, and that themselves wait for nobody."""
    # Counts are current only while a rank stands still, and at its end.
    current = {
        state.rank: state
        for state in job.states
        if state.ending == "killed" or (not state.ending and state.heartbeat and state.heartbeat.is_idle)
    }
    late = [
        current[each]
        for each in _ranks_behind(group, job.counts)
        if each in current
        and not (current[each].is_waiting or any(own.is_pending for own in job.counts[each].groups))
    ]
    if not late or 2 * len(late) > job.world_size:
        return None
    ranks = tuple(state.rank for state in late)
    who = ranks_on_hosts(ranks, job.hosts)
    text = paragraph(f"{who} had not entered {group.call.label} when rank {rank} gave up on it")
    return Departure(ranks, text, late[0].location.where if late[0].location else None)


def _ranks_behind(group: GroupCounts, counts: Mapping[int, CollectiveCounts]) -> list[int]:
    """Returns the members that are known not to have queued the collective which `group` describes."""
    number = group.call.number
    return [rank for rank, queued in _queued(group, counts).items() if queued < number]


def _queued(group: GroupCounts, counts: Mapping[int, CollectiveCounts]) -> dict[int, int]:
    key = group.key
    return {rank: own.queued for rank in sorted(counts) for own in counts[rank].groups if own.key == key}


def _departure(left: Sequence[int], group: GroupCounts, job: JobState, effect: str = "") -> Departure:
    call = group.call
    entered = [rank for rank, queued in _queued(group, job.counts).items() if queued >= call.number]
    # Ranks that wait for those in other groups are on their side.
    pending = [rank for rank, counts in job.counts.items() if any(each.is_pending for each in counts.groups)]
    waiting = sorted({*entered, *pending} - set(left))
    at_fault = side_at_fault(left, waiting, job.world_size)

    if at_fault is left:
        lines = [
            f"{ranks_on_hosts(left, job.hosts)} stopped early, and never entered {call.label}",
            effect or f"{some_ranks(entered)} {'was' if len(entered) == 1 else 'were'} waiting in it",
            "all ranks must leave the loop together: share the decision to stop, and even out the data",
        ]
    else:
        lines = [
            f"{ranks_on_hosts(entered, job.hosts)} entered {call.label}, but {some_ranks(left)} had left",
            effect,
            "all ranks must make the same collectives: look for one that only some make, such as a forward "
            "pass through DDP, or for a loop that only some leave",
        ]
    return Departure(tuple(at_fault), paragraph(*lines))
