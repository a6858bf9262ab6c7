"""Names the ranks that left the job before a collective that others went on to. The counts are the proof."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ranktrack._diagnosis.rules.wording import Hosts, ranks_on_hosts, some_ranks
from ranktrack._model.entries import CauseEntry
from ranktrack._model.evidence import CollectiveCall, CollectiveCounts

_COMMUNICATION_ERROR = re.compile(r"^(RuntimeError: .*(gloo|NCCL)|torch\.distributed\.Dist\w*Error)", re.M)


class Departure(NamedTuple):
    ranks: tuple[int, ...]
    text: str


def behind_failure(
    cause: CauseEntry,
    reports: Mapping[int, CollectiveCounts],
    endings: Mapping[int, str | None],
    hosts: Hosts,
) -> Departure | None:
    """For a run whose first failure is `cause`. A rank that has failed too may be just another victim."""
    collective = reports[cause.rank].latest if cause.rank in reports else None
    if collective is None or not _COMMUNICATION_ERROR.search(cause.text):
        return None
    behind = [rank for rank in _behind(collective, reports) if endings.get(rank) != "failed"]
    # One that has only finished its tracker may have entered the collective since.
    suspects = [rank for rank in behind if reports[rank].has_left]
    suspects = suspects or [rank for rank in behind if endings.get(rank) == "finished"]
    if not suspects:
        return None
    return _departure(suspects, collective, f"rank {cause.rank} then failed in it", hosts)


def if_rank_zero_leaves(reports: Mapping[int, CollectiveCounts], hosts: Hosts) -> Departure | None:
    """For a run whose rank 0 has finished. It holds if that rank makes no further collective."""
    for collective in filter(None, (report.pending for report in reports.values())):
        behind = _behind(collective, reports)
        if 0 in behind:
            suspects = [rank for rank in behind if rank == 0 or reports[rank].has_left]
            waiting = [rank for rank, report in reports.items() if report.pending == collective]
            effect = f"{some_ranks(sorted(waiting))} {'was' if len(waiting) == 1 else 'were'} waiting in it"
            return _departure(suspects, collective, effect, hosts)
    return None


def _behind(collective: CollectiveCall, reports: Mapping[int, CollectiveCounts]) -> list[int]:
    """The ranks that are known to be in the collective's group, and not to have begun it."""
    group = collective.group
    return [
        rank
        for rank, report in reports.items()
        if report.begun.get(group, collective.number) < collective.number
    ]


def _departure(suspects: Collection[int], collective: CollectiveCall, effect: str, hosts: Hosts) -> Departure:
    name = f"{collective.operation} #{collective.number}"
    lines = [
        f"{ranks_on_hosts(suspects, hosts)} stopped early, and never entered {name}",
        effect,
        "all ranks must leave the loop at the same step: share the decision to stop, and even out the data",
    ]
    return Departure(tuple(sorted(suspects)), "\n  ".join(lines))
