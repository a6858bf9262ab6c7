"""Puts a stall into words. Each sentence says only what was observed."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.waits import Holdup, Reason
from ranktrack._diagnosis.rules.wording import duration, ranks_on_hosts, some_ranks
from ranktrack._model.evidence import RankState

K = TypeVar("K", bound=Hashable)

_MOST_GROUPS = 3
"""A finding describes at most this many groups of suspects, and as many of other ranks."""

# In these phrases, a slash separates the word for one rank from the word for several.
_SILENCES = {
    None: "does/do not answer, and may hold the GIL, be stopped, or have lost its/their node",
    "well": "runs/run, but is/are cut off from rank 0",
    "blocked": "holds/hold the GIL",
    "stopped": "is/are stopped, by a signal or a debugger",
    "dead": "has/have died",
}
_ENDINGS = {
    "finished": "has/have finished its/their tracker",
    "failed": "has/have failed",
    "killed": "has/have been killed",
}
_PHRASES: dict[Reason, str] = {
    "gpu": "is/are stuck on its/their GPU/GPUs, which has/have not started what the host has queued",
    "gpu wait": "is/are stuck on its/their GPU/GPUs, and the host waits for that",
    "gpu lag": "is/are stuck on its/their GPU/GPUs, where collectives that others completed are pending",
    "left": "has/have left the job",
    "absent": "has/have not joined: nothing has been heard from it/them",
}
_ON_GPU = ("gpu", "gpu wait", "gpu lag")


def headline(states: Sequence[RankState], seconds: float) -> tuple[str, int | None]:
    """Returns the first line of the finding, and the step at which the job is stuck."""
    heartbeats = [state.heartbeat for state in states if state.heartbeat]
    logging = [heartbeat for heartbeat in heartbeats if heartbeat.step is not None]
    stuck = [heartbeat for heartbeat in logging if heartbeat.idle >= seconds / 2]
    step = max((heartbeat.step or 0 for heartbeat in stuck or logging), default=None)
    step_times = [heartbeat.step_seconds for heartbeat in heartbeats if heartbeat.step_seconds]
    usual = f" (the usual step takes {duration(statistics.median(step_times))})" if step_times else ""
    if step is not None:
        return f"no step for {duration(seconds)}{usual}, at step {step}", step
    if all(heartbeat.usual_gap for heartbeat in heartbeats):  # The job is under way, but logs no steps.
        return f"no progress for {duration(seconds)}", None
    return f"no step for {duration(seconds)}, before the first logged step", None


class StallText:
    """Describes one holdup."""

    def __init__(self, job: JobState, holdup: Holdup) -> None:
        self._job = job
        self._holdup = holdup
        self._states = {state.rank: state for state in job.states}
        self._hosts = {state.rank: state.host for state in job.states}
        self._has_gpu = any(counts.has_gpu for counts in job.counts.values())
        self._call_of = {}
        self._missed_by = {}
        for wait in sorted(
            holdup.waits, key=lambda wait: len(wait.waiters)
        ):  # The largest has the last word.
            if wait.call:
                group_text = f" of {some_ranks(wait.members)}" if len(wait.members) < job.world_size else ""
                self._missed_by.update(dict.fromkeys(wait.awaited, wait.call.label + group_text))
                for rank, group in wait.waiters.items():
                    self._call_of[rank] = (
                        f"{group.operation if group else ''} #{wait.call.number}{group_text}"
                    )

    def where(self) -> str | None:
        """Returns the suspects' line, or else one that most ranks share. A hung GPU has none."""
        holdup = self._holdup
        if holdup.suspects:
            on_hosts = [rank for rank, reason in holdup.suspects.items() if reason not in _ON_GPU]
            return next(filter(None, _grouped(on_hosts, self._line)), None)
        ranks = list(holdup.undecided or holdup.waiting)
        shared = (line for line, some in _grouped(ranks, self._line).items() if 2 * len(some) > len(ranks))
        return next(shared, None)

    def waiting_line(self) -> str | None:
        """Returns the line in which most ranks wait."""
        return next(iter(_grouped(self._holdup.waiting, self._line)), None)

    def lines(self) -> list[str]:
        holdup = self._holdup
        lines = list(self._describe(holdup.suspects))
        if holdup.suspects and not {"odd", "extra"} & set(holdup.suspects.values()):
            return [*lines, *self._describe_victims()]
        lines += self._describe(holdup.undecided)
        lines += self._describe(dict.fromkeys(holdup.waiting, "odd"))
        return [*lines, self._conclusion()]

    def _describe(self, reasons: Mapping[int, Reason]) -> Iterator[str]:
        """Gives a line for each group of ranks, such as "rank 3 (node1) is in data.py:41 in read_shard"."""
        groups = list(_grouped(reasons, lambda rank: self._situation(rank, reasons[rank])).items())
        for (phrase, place, missed), ranks in groups[:_MOST_GROUPS]:
            location = self._states[ranks[0]].location if place else None
            text = f"{ranks_on_hosts(ranks, self._hosts)} {_inflected(phrase, len(ranks))}"
            if location:
                text += f" in {place} ({location.detail})" if location.detail else f" in {place}"
            if missed:
                text += f", {_inflected(missed, len(ranks))}"
            yield text
        left_out = [rank for _, ranks in groups[_MOST_GROUPS:] for rank in ranks]
        if left_out:
            yield f"and {some_ranks(sorted(left_out))} elsewhere"

    def _situation(self, rank: int, reason: Reason) -> tuple[str, str | None, str]:
        """Returns what a rank does, its line, and how it stands to the collective."""
        if reason in ("odd", "extra"):
            call = self._call_of.get(rank)
            return "waits/wait", self._line(rank), f"in {call}" if call else ""
        missed = self._missed_by.get(rank)
        missed = f"and has/have not entered {missed}" if missed else ""
        if reason in _PHRASES:
            line = self._line(rank) if reason == "gpu wait" else None
            return _PHRASES[reason], line, "" if reason in ("absent", "gpu lag") else missed
        state = self._states[rank]
        if state.ending:
            return _ENDINGS[state.ending], None, missed
        if state.is_silent:  # It may have entered the collective before it fell silent.
            seen = state.inspection.state if state.inspection else None
            may_wait = (
                seen == "blocked" and self._has_gpu and not (state.location and state.location.is_on_host)
            )
            note = "which may be a wait for its/their GPU/GPUs" if may_wait else ""
            return _SILENCES[seen], self._line(rank), note
        return (
            "is/are stuck on its/their host/hosts," if self._has_gpu else "is/are",
            self._line(rank),
            missed,
        )

    def _describe_victims(self) -> Iterator[str]:
        """Gives a line for each of the two largest groups, such as "63 ranks wait for it in train.py:88"."""
        whom = "it" if len(self._holdup.suspects) == 1 else "them"
        for where, ranks in list(_grouped(self._holdup.waiting, self._last_line).items())[:2]:
            who = f"rank {ranks[0]} waits" if len(ranks) == 1 else f"{len(ranks):,} ranks wait"
            yield f"{who} for {whom} in {where}"
        if {wait.kind for wait in self._holdup.waits} == {"graph"}:
            yield "they use CUDA graphs, whose collectives torch does not count"

    def _conclusion(self) -> str:
        """Says what to check, or which evidence is missing."""
        holdup = self._holdup
        if holdup.is_deadlock or {"left", "finished"} & set(holdup.undecided.values()):
            return "check that all ranks make the same collectives, in one order"
        if not holdup.waits:
            return ""
        if holdup.undecided:
            return "the evidence does not show which of these is at fault"
        groups = [group for rank in holdup.waiting for group in self._job.counts[rank].groups if group.on_gpu]
        if any(group.is_pending is None for group in groups):
            return (
                "torch records too little to tell more: set TORCH_NCCL_TRACE_BUFFER_SIZE=2000, "
                "and leave TORCH_NCCL_BLOCKING_WAIT unset"
            )
        unsure = [group for group in groups if group.is_pending and group.has_started is None]
        if any(not group.has_sends for group in unsure):
            return "a hung GPU cannot be told from one that waits: set TORCH_NCCL_ENABLE_TIMING=1"
        if unsure:
            return "a hung GPU cannot be told from one that waits, as sends and collectives share a group"
        if any(wait.kind == "graph" for wait in holdup.waits):
            return "a hung GPU cannot be told from one that waits, as torch counts nothing in CUDA graphs"
        if any(wait.awaited for wait in holdup.waits):
            return "every rank waits for another: check that all make the same calls, in one order"
        if groups:
            return "all have started it: it is slow, the network is stuck, or they mean different collectives"
        return "all have entered it: it is slow, or the network is stuck"

    def _line(self, rank: int) -> str | None:
        state = self._states.get(rank)
        if state is None or state.location is None or (state.ending and not state.is_waiting):
            return None
        return state.location.where

    def _last_line(self, rank: int) -> str | None:
        heartbeat = self._states[rank].heartbeat
        return heartbeat.location.where if heartbeat else None


def _inflected(phrase: str, count: int) -> str:
    """Chooses the words for one rank or for several, as from "is/are stopped"."""
    words = []
    for word in phrase.split(" "):
        forms = word.rstrip(",").split("/")
        words.append(forms[0 if count == 1 else -1] + ("," if word.endswith(",") else ""))
    return " ".join(words)


def _grouped(ranks: Iterable[int], aspect: Callable[[int], K]) -> dict[K, list[int]]:
    """Groups the ranks that are alike in one aspect. The largest group comes first."""
    groups = defaultdict(list)
    for rank in ranks:
        groups[aspect(rank)].append(rank)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))
