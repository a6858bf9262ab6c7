"""What a rule is: it takes a `JobState`, and gives findings."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ranktrack._model.entries import TextEntry
from ranktrack._model.evidence import CollectiveCounts, EvidenceRequest, RankState
from ranktrack._model.records import Finding

Hosts = Mapping[int, str]
"""This maps each rank that has joined to the name of its host."""


@dataclass(frozen=True, kw_only=True)
class JobState:
    """What a rule is told about the job at one check."""

    world_size: int
    hosts: Hosts = field(default_factory=dict)
    finished: Set[int] = frozenset()
    """These ranks have finished their trackers."""
    states: Sequence[RankState] = ()
    """This has the ranks that have joined, in order. It is empty unless the rule `reads_states`."""
    counts: Mapping[int, CollectiveCounts] = field(default_factory=dict)
    """This has each rank's latest. They still hold only if the rank has ended, or its heartbeat `is_idle`."""
    now: float = 0.0
    """This is the time by a monotonic clock, for measuring waits."""
    wall_time: float = 0.0
    """This is the Unix time, for findings."""
    message_delay: float = 0.0
    """A request or its answer may take this many seconds to arrive."""
    has_moving_goal: bool = False
    """A logged key, such as a reward, says that the job's losses may rise by design."""
    had_nonfinite_loss: bool = False
    """Weights that have become NaN are equal on all ranks, and have not been repaired by that."""
    has_failed: bool = False
    first_to_end: int | None = None
    """This rank's cause leads, if the job has failed."""
    is_final: bool = False
    """This is true at the last check, after which no more evidence comes.

    A rule that `reads_states` gets that check only if the job has failed.
    """


class LoopFacts(NamedTuple):
    """What the evidence from inside the training loop has shown, for the rules about logged values."""

    is_scaled: bool = False
    has_traced_nan: bool = False
    """A NaN that has not passed has been traced to its ranks."""


class FindingUpdate(NamedTuple):
    """A finding as it is now, from a rule that decides by itself when to print it and when to alert."""

    finding: Finding
    identity: Hashable
    """A later update with the same identity replaces this one."""
    signature: Hashable
    """It marks repeats of one trouble. Only the first of them is printed, unless a later one alerts."""
    alerts: bool
    began: float

    def as_resolved(self, last_line: str) -> FindingUpdate:
        text = f"{self.finding.text}\n  {last_line}"
        finding = dataclasses.replace(self.finding, text=text, resolved=True)
        return self._replace(finding=finding, alerts=False)


class Rule:
    """Finds one kind of trouble. Each lasts as long as its tracker, and only one thread calls it."""

    subscribes_to: ClassVar[tuple[type, ...]] = ()
    """Messages of these types are passed to `add`. Heartbeats need not be named: they are in the states."""
    reads_states: ClassVar[bool] = True
    """A rule that reads the states is checked only while they can be trusted, and less often if all is well.

    Any other rule is checked once in each interval between heartbeats.
    """

    def add(self, rank: int, message: Any, now: float) -> None:
        """Takes a message that the rule subscribes to. It should only note it, since there may be many."""

    def check(self, job: JobState) -> Iterable[Finding | FindingUpdate | TextEntry | EvidenceRequest]:
        """Gives the findings that are new or have changed, and any requests for the ranks.

        A plain `Finding` replaces the earlier one with its kind and key, and its `time` says when the trouble
        began. The first of its kind within a minute is printed, and alerts.
        """
        raise NotImplementedError
