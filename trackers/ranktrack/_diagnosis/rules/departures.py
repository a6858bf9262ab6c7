"""Finds that some ranks left the job before a collective that others went on to.

That happens after early stopping on one rank, with uneven data, or when one rank makes a collective after the
loop. The proof is each rank's count of its collectives, so ranks that merely end at different times get no
finding. The smaller side is at fault. These functions are no `Rule`: they are called once, at the end, and
what they find decides how the run ends.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.waits import side_at_fault
from ranktrack._diagnosis.rules.wording import paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.entries import CauseEntry
from ranktrack._model.evidence import CollectiveCounts, GroupCounts

_COMMUNICATION_ERROR = re.compile(r"^(RuntimeError: .*(gloo|NCCL)|torch\.distributed\.Dist\w*Error)", re.M)


class Departure(NamedTuple):
    """The ranks at fault, if the evidence singles any out, and the text of the finding."""

    ranks: tuple[int, ...]
    text: str
    where: str | None = None


def behind_failure(cause: CauseEntry, job: JobState, line: str | None = None) -> Departure | None:
    """Returns the departure that explains a run's first failure, at `line`, if a collective broke there."""
    counts = job.counts
    groups = counts[cause.rank].groups if cause.rank in counts else ()
    if not groups or not _COMMUNICATION_ERROR.search(cause.text):
        return None
    group = next((each for each in groups if each.is_pending), groups[-1])
    endings = {state.rank: state.ending for state in job.states}
    # A rank that has failed too may be just another victim, and one that was killed did not choose to leave.
    behind = [rank for rank in _ranks_behind(group, counts) if endings.get(rank) in (None, "finished")]
    # A rank that has only finished its tracker is weaker evidence, since it may have entered it since.
    left = [rank for rank in behind if counts[rank].has_left or endings.get(rank) == "finished"]
    if not left:
        return None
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
