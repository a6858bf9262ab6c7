"""Reads a run attempt by attempt: when and where each ran, what was found in it, and why it ended.

`why`, `show`, `hosts` and the uploaders all take an ending from here, so they say the same.
"""

from __future__ import annotations

import bisect
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ranktrack._journal import attached, diagnosis_files, lines
from ranktrack._journal.layout import JOURNAL
from ranktrack._journal.read import index, summary
from ranktrack._journal.read.contents import Contents
from ranktrack._journal.read.replay import Replay
from ranktrack._model import explanation
from ranktrack._model.entries import FindingEntry, RunSummary
from ranktrack._model.evidence import RankState
from ranktrack._model.hosts import RANKS_BY_HOST, parse_hosts
from ranktrack._model.outcome import Verdict, judge
from ranktrack._model.records import Status
from ranktrack._model.resources import KINDS_OF_REASON, who_used


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One start of the training, or of a process that is attached to it.

    Attributes:
        role: The attached process's role, or None for the training.
        started: When it began, in seconds since the Unix epoch.
        ended: Its last sign of life, or None while it runs.
        provenance: Its own command, hosts, commit and versions.
        cause: Why it has failed or was killed, as `ranktrack why` explains it, or else None.
    """

    role: str | None
    status: Status
    started: float
    ended: float | None
    provenance: Mapping[str, str]
    cause: str | None


@dataclass(frozen=True, kw_only=True)
class RunAttempt:
    """All that is known of one start, of which `Attempt` is the public part. Times are Unix times."""

    folder: Path
    number: int
    """The run's own attempts count from 1, without those that a fork has inherited."""
    index: int
    """Its index in `Contents.attempts`."""
    status: Status
    started: float
    ended: float
    """The time of its last sign of life, so far."""
    replaced_at: float
    """When the next attempt began, or infinity."""
    world_size: int
    writers_host: str
    provenance: Mapping[str, str]
    findings: Sequence[FindingEntry]
    cause: Verdict | None
    """Why it has failed or was killed. A live attempt has one as soon as a rank has failed."""

    @cached_property
    def hosts(self) -> dict[int, str]:
        """The host of each rank for which that is known."""
        stored = parse_hosts(self.provenance.get(RANKS_BY_HOST, ""))
        if self.world_size > max(1, len(stored)):
            stored |= {state.rank: state.host for state in self._states}
        return ({0: self.writers_host} if self.writers_host else {}) | stored

    @cached_property
    def explanation(self) -> list[str]:
        """The sentences that say why it ended, or none. The indented ones quote evidence."""
        cause = self.cause
        if not cause:
            return []
        usage = []
        if cause.reason in KINDS_OF_REASON:
            usage = who_used(cause.reason, cause.cause.rank, self._states, cause.cause.time)
        return explanation.explain(cause, self.hosts, self.world_size, usage)

    @property
    def was_interrupted(self) -> bool:
        """Whether a person has stopped it with Ctrl-C."""
        return self.cause is not None and self.cause.line.startswith(("KeyboardInterrupt", "SIGINT"))

    def public(self) -> Attempt:
        return Attempt(
            role=attached.role_of(self.folder),
            status=self.status,
            started=self.started,
            ended=None if self.status == "running" else self.ended,
            provenance=dict(self.provenance),
            cause="\n".join(self.explanation) or None,
        )

    def follows_from_ending(self, finding: FindingEntry) -> bool:
        """Returns whether a finding only tells that the other ranks waited for one that had failed."""
        if not self.cause or finding.what != "stall" or finding.resolved:
            return False
        is_waiting_error = (
            self.cause.reason == "collective_timeout" or self.cause.rank != self.cause.cause.rank
        )
        is_basis = is_waiting_error and finding.ranks == self.cause.suspects
        return finding.found > self.cause.cause.time and not is_basis

    @cached_property
    def _states(self) -> list[RankState]:
        """The ranks' last states. They are lost once the next attempt has saved its own."""
        snapshot = diagnosis_files.read_ranks(self.folder)
        return snapshot.states if snapshot and self.started <= snapshot.time < self.replaced_at else []


def attempts_of(folder: Path, contents: Contents, writer_is_alive: bool) -> list[RunAttempt]:
    """Returns a run's own attempts, in order."""
    starts = [facts.started for facts in contents.facts]
    findings: list[list[FindingEntry]] = [[] for _ in starts]
    for entry in contents.all_findings() if starts else ():
        findings[max(0, bisect.bisect_right(starts, entry.found) - 1)].append(entry)

    found: list[RunAttempt] = []
    for position, (attempt, facts) in enumerate(zip(contents.attempts, contents.facts, strict=True)):
        if attempt.is_inherited:
            continue
        own = findings[position]
        world_size = max(facts.start.world_size, int(facts.provenance.get("world_size", 0)))
        died_at = attempt.ended if contents.has_writer_died(writer_is_alive, position) else None
        replaced_at = starts[position + 1] if position + 1 < len(starts) else math.inf
        is_live = writer_is_alive and replaced_at == math.inf
        shown = [entry.finding for entry in own]
        cause = judge(contents.causes_of(position), shown, world_size, died_at, is_live=is_live)
        status = attempt.status or ("running" if is_live else cause.cause.status if cause else "finished")
        signs = [attempt.ended, cause.cause.time if cause else 0.0, *(entry.time for entry in own)]
        found.append(
            RunAttempt(
                folder=folder,
                number=len(found) + 1,
                index=position,
                status=status,
                started=facts.started,
                ended=min(max(signs), replaced_at),
                replaced_at=replaced_at,
                world_size=world_size,
                writers_host=facts.start.host,
                provenance=facts.provenance,
                findings=own,
                cause=cause,
            )
        )
    return found


def skim_attempts(folder: Path, run: RunSummary) -> list[RunAttempt]:
    """Does the same without decoding points, for a look at many runs. `ended` may be too early."""
    is_alive = not run.ended and summary.writer_is_alive(run, folder)
    if (folder / JOURNAL).stat().st_size >= index.SMALLEST_JOURNAL:
        return attempts_of(folder, Replay(folder).advance().contents, is_alive)
    contents = Contents(folder=os.fsencode(folder))
    for entry, _, end in lines.read(folder, with_points=False):
        contents.add(entry, end)
    return attempts_of(folder, contents, is_alive)
