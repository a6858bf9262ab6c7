"""Dates a source's rewind within one attempt, as TensorBoard's `purge_step` makes it: a *purge*.

Each rank purges at a moment of its own, and their messages arrive in any order. So a purge is journaled with
times, and what it abandons never depends on where an entry lies in the journal:

- Rows, files and histograms have the time of one rank's call, and go by that rank's moment.
- A point has the time of its earliest value, and goes by the earliest moment. No value that a rank logged
  after its purge is older than that.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from ranktrack._model.blocks import Block
from ranktrack._model.entries import RewindEntry
from ranktrack._model.sources import source_of
from ranktrack._runtime import timeouts


@dataclass
class _Purge:
    """One purge, as far as the ranks have reported it."""

    entry: RewindEntry
    moments: dict[int, float] = field(default_factory=dict)
    """When each rank made it, by that rank's clock."""
    has_effect: bool = False
    """Whether any rank had logged to the source before. A purge at the start of an attempt needs no entry."""
    changed_at: float = math.inf
    """When the latest news came that the journal lacks, or inf if there is none."""
    earliest: float = math.inf
    """The lowest of `moments`."""

    def moment_of(self, rank: int) -> float:
        """Returns the rank's moment, or the earliest if the rank has not purged."""
        return self.moments.get(rank, self.earliest)


@dataclass
class _Source:
    purges: list[_Purge] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)
    """These ranks have the source, and so are expected to purge it too."""
    ranks_with_records: set[int] = field(default_factory=set)
    """The entries list the moments of only these ranks, which keeps them short in a large job."""


class Purges:
    """Owns this attempt's purges, by their sources' stored ids. It does no I/O and reads no clock.

    Each rank's Nth purge of a source to one step is the same purge.
    """

    def __init__(self) -> None:
        self._sources: defaultdict[str, _Source] = defaultdict(_Source)

    def expect(self, source: str, rank: int) -> None:
        """Notes that the rank has the source."""
        self._sources[source].ranks.add(rank)

    def add(self, entry: RewindEntry, source: str, now: float) -> None:
        """Notes one rank's purge. One that is in the journal already is due again."""
        purges = self._sources[source].purges
        alike = (each for each in purges if each.entry.step == entry.step and entry.rank not in each.moments)
        purge = next(alike, None)
        if purge is None:
            purge = _Purge(entry)
            purges.append(purge)
        purge.moments[entry.rank] = entry.time
        purge.earliest = min(purge.earliest, entry.time)
        purge.has_effect |= entry.before is not None
        purge.changed_at = now

    def note_record(self, source: str, rank: int, logged_at: float, now: float) -> None:
        """Notes rows, a file or a histogram.

        These queue on their rank, where a purge can overtake them. That purge is then due again, since its
        entry may lack their key and their rank's moment.
        """
        self._sources[source].ranks_with_records.add(rank)
        for purge in self._sources[source].purges:
            if logged_at < purge.moment_of(rank):
                purge.changed_at = min(purge.changed_at, now)

    def note_points(self, block: Block, now: float) -> None:
        """Does the same for points, whose values may have waited on their rank for their automatic steps."""
        for name, source in self._sources.items():
            for purge in source.purges:
                is_older = purge.has_effect and block.times.min() < purge.earliest
                if is_older and name in map(source_of, block.keys):
                    purge.changed_at = min(purge.changed_at, now)

    def count_before(self, source: str, rank: int, moment: float) -> int:
        """Returns how often the rank had purged the source by then."""
        return sum(purge.moments.get(rank, math.inf) <= moment for purge in self._sources[source].purges)

    def take(self, now: float) -> list[RewindEntry]:
        """Returns the entries of the purges that are due. With an infinite `now`, none is held back."""
        entries = []
        for source in self._sources.values():
            for purge in source.purges:
                if purge.has_effect and _is_due(purge, source, now):
                    purge.changed_at = math.inf
                    ranks = sorted(source.ranks_with_records & purge.moments.keys())
                    own = tuple((rank, purge.moments[rank]) for rank in ranks)
                    entries.append(replace(purge.entry, before=purge.earliest, before_on_ranks=own))
        return entries


def _is_due(purge: _Purge, source: _Source, now: float) -> bool:
    """Returns whether the purge has waited long enough for the other ranks.

    An entry cannot be taken back. If the earliest rank's messages were delayed, an entry without its moment
    would abandon what that rank has logged since its purge. So a rank that is expected gets longer.
    """
    if purge.changed_at == math.inf:
        return False
    has_all_ranks = source.ranks <= purge.moments.keys()
    wait = timeouts.COORDINATOR_PURGE if has_all_ranks else timeouts.COORDINATOR_PURGE_OF_LATE_RANK
    return now - purge.changed_at >= wait
