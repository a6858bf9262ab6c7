"""Names the ranks that left the job before a collective that the others went on to.

That happens after early stopping on one rank, or with uneven data. The proof is each rank's count of its
collectives, so ranks that merely end at different times get no finding. These functions are no `Rule`: they
are called once, at the end, and what they find decides how the run ends.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ranktrack._diagnosis.rules.base import Hosts
from ranktrack._diagnosis.rules.wording import paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.entries import CauseEntry
from ranktrack._model.evidence import CollectiveCall, CollectiveCounts

_COMMUNICATION_ERROR = re.compile(r"^(RuntimeError: .*(gloo|NCCL)|torch\.distributed\.Dist\w*Error)", re.M)


class Departure(NamedTuple):
    """The ranks that left early, and the text of the finding about them."""

    ranks: tuple[int, ...]
    text: str


def behind_failure(
    cause: CauseEntry, counts: Mapping[int, CollectiveCounts], endings: Mapping[int, str | None], hosts: Hosts
) -> Departure | None:
    """Returns the departure that explains a run's first failure, if that was a broken collective."""
    collective = counts[cause.rank].latest if cause.rank in counts else None
    if collective is None or not _COMMUNICATION_ERROR.search(cause.text):
        return None
    # A rank that has failed too may be just another victim.
    behind = [rank for rank in _ranks_behind(collective, counts) if endings.get(rank) != "failed"]
    suspects = [rank for rank in behind if counts[rank].has_left]
    if not suspects:
        # This is weaker evidence: a rank that has only finished its tracker may have entered it since.
        suspects = [rank for rank in behind if endings.get(rank) == "finished"]
    if not suspects:
        return None
    return _departure(suspects, collective, f"rank {cause.rank} then failed in it", hosts)


def if_rank_zero_leaves(counts: Mapping[int, CollectiveCounts], hosts: Hosts) -> Departure | None:
    """Returns the departure that a finished rank 0 will have caused, unless it makes a further collective."""
    for collective in filter(None, (of_rank.pending for of_rank in counts.values())):
        behind = _ranks_behind(collective, counts)
        if 0 in behind:
            suspects = [rank for rank in behind if rank == 0 or counts[rank].has_left]
            waiting = [rank for rank, of_rank in counts.items() if of_rank.pending == collective]
            effect = f"{some_ranks(sorted(waiting))} {'was' if len(waiting) == 1 else 'were'} waiting in it"
            return _departure(suspects, collective, effect, hosts)
    return None


def _ranks_behind(collective: CollectiveCall, counts: Mapping[int, CollectiveCounts]) -> list[int]:
    """Returns the ranks that are known to be in the collective's group, and not to have begun it."""
    return [
        rank
        for rank, of_rank in counts.items()
        if collective.group in of_rank.begun and of_rank.begun[collective.group] < collective.number
    ]


def _departure(suspects: Collection[int], collective: CollectiveCall, effect: str, hosts: Hosts) -> Departure:
    text = paragraph(
        f"{ranks_on_hosts(suspects, hosts)} stopped early, and never entered {collective.label}",
        effect,
        "all ranks must leave the loop at the same step: share the decision to stop, and even out the data",
    )
    return Departure(tuple(sorted(suspects)), text)
