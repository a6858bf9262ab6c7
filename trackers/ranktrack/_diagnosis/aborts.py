"""Decides when `abort_on` ends a job. It does no I/O and reads no clock. `_worker/aborting.py` ends it.

A stall counts only for as long as those who hold the job up have shown no sign of work, which
`evidence/motion.py` looks for. A job in which nobody waits and some rank has left is over, and not hung.

Any other finding counts if it is worth an alert. One about the values must also outlast some further steps,
since only those could have resolved it. Of the logged keys, only a NaN that stays in a training loss counts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from ranktrack._diagnosis.rules import stalls
from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.batches import is_loss
from ranktrack._diagnosis.rules.wording import duration
from ranktrack._model.entries import CauseEntry
from ranktrack._model.evidence import AbortRequest, Beacon, Heartbeat, RankState
from ranktrack._model.records import BAD_VALUES, Finding, FindingKind
from ranktrack._model.text import words_of

_ABOUT_STEPS = ("nonfinite", "spike", "divergence", "outlier")
_FURTHER_STEPS = 3
_VALIDATION = frozenset(["val", "valid", "validation", "eval", "test", "dev"])
"""Scripts log NaN for such a loss while they have no value of it."""
_MOST_BEACONS = 256
"""Every rank fetches the request, so it names only so many frozen ranks. Their sentinels end the rest."""


@dataclass
class _Pending:
    update: FindingUpdate
    since: float
    steps: int = 0
    """At this many checks since, the training had gone on."""


class AbortPolicy:
    """Owns the unresolved findings that may end the job. Its times are those of `JobState.now`."""

    def __init__(self, limits: Mapping[FindingKind, float]) -> None:
        self.limits = limits
        self._pending: dict[Hashable, _Pending] = {}

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def note(self, update: FindingUpdate, now: float, *, is_serious: bool) -> None:
        """Takes any finding but a stall. It `is_serious` if it alerts, or would as the first of its kind."""
        finding = update.finding
        if finding.resolved or finding.kind == "stall" or finding.kind not in self.limits:
            self._pending.pop(update.identity, None)
        elif update.identity in self._pending:
            self._pending[update.identity].update = update
        elif is_serious and not _is_side_key(finding):
            self._pending[update.identity] = _Pending(update, now)

    def note_steps(
        self, job: JobState, stays_bad: Callable[[str], bool | None], *, has_stepped: bool
    ) -> None:
        """Counts one check. `stays_bad` is that of `ValueWatch`."""
        for pending in self._pending.values():
            finding = pending.update.finding
            if finding.kind != "nonfinite" or finding.key is None:
                pending.steps += has_stepped
                continue
            is_bad = stays_bad(finding.key)
            # The stages of a pipeline that have no loss may log NaN in its place.
            if is_bad is False or any(
                state.heartbeat and state.heartbeat.is_pipelined for state in job.states
            ):
                pending.steps = 0
                pending.since = job.now
            elif is_bad:
                pending.steps += 1

    def decide(
        self, job: JobState, stall: FindingUpdate | None, awake_since: float
    ) -> tuple[FindingUpdate, float] | None:
        """Returns the finding that ends the job, if any, and how long it has lasted.

        The time before `awake_since` does not count, since the whole job may have been suspended.
        """
        lengths = [
            (pending.update, job.now - pending.since)
            for pending in self._pending.values()
            if pending.steps >= _FURTHER_STEPS or pending.update.finding.kind not in _ABOUT_STEPS
        ]
        lengths.sort(key=lambda pair: not pair[0].finding.ranks)
        if stall and "stall" in self.limits:
            hung = _seconds_hung(job, stall.finding)
            if hung > stalls.SHORTEST_STALL:  # Until then, the finding may still lack its suspect.
                lengths.append((stall, hung))
        for update, seconds in lengths:
            seconds = min(seconds, job.now - awake_since)
            if seconds > self.limits[update.finding.kind]:
                return update, seconds
        return None


def request_for(
    finding: Finding, seconds: float, job: JobState, beacons: Mapping[int, Beacon]
) -> AbortRequest:
    """Returns the request that ends the job for this finding."""
    cause = CauseEntry(
        "failed",
        f"abort_on ended the job after {duration(seconds)} of this {finding.kind} finding\n{finding.text}",
        job.wall_time,
        rank=finding.ranks[0] if finding.ranks else 0,
        reason="aborted",
        where=finding.where,
        restart_helps=finding.kind not in BAD_VALUES,
        suspects=finding.ranks,
    )
    deaf = [state.rank for state in job.states if state.is_silent or state.ending]
    return AbortRequest(cause, [beacons[rank] for rank in deaf if rank in beacons][:_MOST_BEACONS])


def after_waiting_for_rank_zero(
    own: Heartbeat, limit: float, wall_time: float, beacon: Beacon | None
) -> AbortRequest | None:
    """Decides for a rank that can reach no other. All that wait do the same at about the same time."""
    if not own.is_waiting or own.idle <= max(limit, stalls.SHORTEST_STALL):
        return None
    text = f"abort_on ended the job after {duration(own.idle)} of waiting, with no word from rank 0"
    cause = CauseEntry("failed", text, wall_time, reason="aborted", restart_helps=True, suspects=())
    return AbortRequest(cause, [beacon] if beacon else [], speaker=1)


def _is_side_key(finding: Finding) -> bool:
    """Returns whether it is a NaN in a logged key that the training can do without."""
    if finding.kind != "nonfinite" or finding.key is None:
        return False
    return not (is_loss(finding.key) and _VALIDATION.isdisjoint(words_of(finding.key)))


def _seconds_hung(job: JobState, stall: Finding) -> float:
    """Returns how long ranks have waited for ranks that do nothing; or if none waits, how long all have."""
    live = [state for state in job.states if not state.ending]
    waiting = [state.idle_seconds for state in live if state.is_waiting]
    if waiting:
        suspects = set(stall.ranks)
        holders = [state for state in live if state.rank in suspects]
        holders = holders or [state for state in live if not state.is_waiting]
        return min([max(waiting), *map(_seconds_still, holders)])
    if job.finished or any(counts.has_left for counts in job.counts.values()):
        return 0.0
    return min(map(_seconds_still, live), default=0.0)


def _seconds_still(state: RankState) -> float:
    if not state.is_silent:
        return state.heartbeat.still if state.heartbeat else 0.0
    is_only_cut_off = state.inspection is not None and state.inspection.state == "well"
    return 0.0 if is_only_cut_off else state.silence
