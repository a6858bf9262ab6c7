"""Describes a run's findings and its ranks' states, for `why`, `show` and `ranks`.

The first functions are about findings, and the rest about the states that rank 0 saves in ranks.json.
"""

from __future__ import annotations

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from ranktrack._cli.render import terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._diagnosis.rules.wording import duration, some_ranks
from ranktrack._journal.diagnosis_files import LatestStep, RankSnapshot
from ranktrack._model.entries import FindingEntry
from ranktrack._model.evidence import Location, RankState
from ranktrack._model.profiles import Profile

_SILENCES = {None: "silent", "well": "cut off", "blocked": "holds GIL", "stopped": "stopped", "dead": "dead"}
_STALE_AFTER = 15.0
_RANKS_PER_STALE_SECOND = 160
"""Rank 0 saves the states every 5 s, and less often in a large job. These allow for two missed saves."""


def findings_as_json(run: RunDetails) -> dict[str, Any]:
    return {
        "findings": [dataclasses.asdict(entry.finding) for entry in run.all_findings],
        "suspect": dataclasses.asdict(run.suspect.finding) if run.suspect else None,
    }


def finding_lines(run: RunDetails, width: int, height: int, *, in_full: bool) -> list[Text]:
    """Lists as many findings as fit, and the first in any case.

    With `in_full`, the unresolved ones come with their evidence. So does a spike that has passed, since that
    says which checkpoint is good. Stalls that are over share the last line.
    """
    pauses = []
    groups: dict[object, list[FindingEntry]] = defaultdict(list)
    repeats: Counter[object] = Counter()
    for entry in run.findings:
        if entry.what == "stall" and entry.resolved:
            pauses.append(entry)
        elif entry.key:  # One fault often shows in many keys.
            fault = entry.what, entry.ranks, entry.resolved, entry.found < run.attempt_began
            repeats[fault, entry.key] += 1
            groups[fault, repeats[fault, entry.key]].append(entry)
        else:
            groups[entry.id].append(entry)
    last_lines = terminal.wrapped(_describe_pauses(pauses), width, "dim")[:2] if pauses else []

    lines: list[Text] = []
    for index, (entry, *alike) in enumerate(groups.values()):
        is_first = index == 0
        later_count = len(groups) - index - 1
        room = height - len(last_lines) - len(lines)
        if room < 2 and later_count and not is_first:
            lines.append(Text(f"and {later_count + 1:,} more: --json has all", "dim"))
            break
        style = "" if entry in run.unresolved else "dim"
        lines.append(terminal.line(title_of(run, entry, len(alike)), style or "bold", width))
        is_earlier_hang = entry.what == "stall" and entry.found < run.attempt_began
        if in_full and (not entry.resolved or entry.what == "spike") and not is_earlier_hang:
            evidence = terminal.wrapped(entry.text, width, style, indent=2)
            room -= 1 + min(later_count, 3)  # The next three findings get at least their titles.
            if len(evidence) <= room:
                lines += evidence
            elif is_first:
                lines += [*evidence[: max(1, room - 1)], Text("  --json has the rest", "dim")]
    return [*lines, *last_lines]


def title_of(run: RunDetails, entry: FindingEntry, other_keys: int) -> str:
    """Returns a line such as "stall: rank 37, step 4812, data.py:41 in read_shard"."""
    notes = []
    if entry.found < run.attempt_began:
        notes.append("earlier attempt")
    if entry.resolved:
        notes.append("resolved")
    kind = f"{entry.what} ({', '.join(notes)})" if notes else entry.what
    keys = entry.key
    if other_keys:
        keys = f"{entry.key} and {other_keys:,} more {terminal.plural('key', other_keys)}"
    nobody = "the whole job" if entry.what == "slowdown" else "no single rank"
    if run.overview.run.world_size == 1:
        nobody = ""
    # A finding from inside the loop gives its optimizer step itself. The last logged step may be far back.
    has_step = entry.step is not None and (entry.key is not None or entry.what in ("stall", "straggler"))
    facts = [
        some_ranks(entry.ranks) if entry.ranks else nobody,
        f"step {entry.step}" if has_step else None,
        keys,
        entry.where,
    ]
    return f"{kind}: {', '.join(filter(None, facts))}".removesuffix(": ")


def _describe_pauses(pauses: Sequence[FindingEntry]) -> str:
    """Sums up the stalls that are over in one line, by their number and the longest of them."""
    longest = max(pauses, key=lambda entry: entry.time - entry.began)
    about_longest = duration(longest.time - longest.began)
    if longest.ranks:
        about_longest += f", on {some_ranks(longest.ranks)}"
    if longest.where:
        about_longest += f" in {longest.where}"
    if len(pauses) == 1:
        return f"1 pause, which is over: {about_longest}"
    where, count = Counter(entry.where for entry in pauses).most_common(1)[0]
    usual = f"; {count:,} were in {where}" if where and where != longest.where and count > 1 else ""
    return f"{len(pauses):,} pauses, all over: the longest took {about_longest}{usual}"


def ranks_as_json(run: RunDetails) -> dict[str, Any]:
    snapshot = run.ranks
    if not snapshot:
        return {"ranks_time": None, "ranks_stale": False, "ranks": []}
    suspects = run.suspect_ranks
    ranks = [
        _rank_as_json(state, snapshot, state.rank in suspects)
        | {"stack_age": stack_age(run, snapshot, state)}
        for state in snapshot.states
    ]
    blank = {"host": None, "state": "absent", "silence": None, "stack_age": None}
    for rank in absent_ranks(snapshot):
        ranks.append(_rank_as_json(RankState(rank, ""), snapshot, rank in suspects) | blank)
    return {
        "ranks_time": snapshot.time,
        "ranks_stale": is_stale(run, snapshot),
        "ranks": sorted(ranks, key=lambda rank: rank["rank"]),
    }


def _rank_as_json(state: RankState, snapshot: RankSnapshot, is_suspect: bool) -> dict[str, Any]:
    latest = snapshot.watched.latest_of(state.rank) if snapshot.watched else LatestStep()
    heartbeat = state.heartbeat
    profile = state.profile
    location = last_location(state)
    key, share = state.distance or (None, 0.0)
    return {
        "rank": state.rank,
        "host": state.host,
        "state": state_word(state),
        "suspect": is_suspect,
        "step": heartbeat.step if heartbeat else None,
        "silence": state.silence,
        "idle": state.idle_seconds if heartbeat else None,
        "where": location.where if location else None,
        "stack": location.stack.splitlines() if location else [],
        "collective": heartbeat.collective.label if heartbeat and heartbeat.collective else None,
        "waiting": 1 - profile.busy.share if profile else None,
        "places": profile.code_lines if profile else {},
        "phases": phase_shares(profile) if profile else {},
        "distance": {"key": key, "share": terminal.json_number(share)} if key else None,
        "optimizer_step": latest.step,
        "loss": terminal.json_value(latest.loss),
        "step_seconds": latest.seconds,
    }


def state_word(state: RankState) -> str:
    """Returns what a rank is doing, in a word or two."""
    if state.ending:
        return state.ending
    if state.is_silent:
        return _SILENCES[state.inspection.state if state.inspection else None]
    if not state.heartbeat:
        return "starting"
    is_held_up = state.heartbeat.is_idle and state.heartbeat.location.activity == "synchronizing"
    if is_held_up and not state.is_waiting:  # It waits for its GPU or its backward pass, and no rank.
        return "blocked"
    return "waiting" if state.is_waiting else "working"


def last_location(state: RankState) -> Location | None:
    """Returns where a rank is, or where it last was if it is silent and nobody could inspect it."""
    return state.location or (state.heartbeat.location if state.heartbeat else None)


def stack_age(run: RunDetails, snapshot: RankSnapshot, state: RankState) -> float | None:
    """Returns the seconds from when a rank's stack was seen until now, or until the run's end."""
    if not last_location(state):
        return None
    is_inspected = state.is_silent and state.location
    return _age(run, snapshot) + (0.0 if is_inspected else state.silence)


def phase_shares(profile: Profile) -> dict[str, float]:
    """Returns each phase's share of the time."""
    if not profile.seconds:
        return {}
    return {name: total.seconds / profile.seconds for name, total in profile.phases.items()}


def absent_ranks(snapshot: RankSnapshot) -> list[int]:
    """Returns the ranks that never made a tracker."""
    return sorted(set(range(snapshot.world_size)) - {state.rank for state in snapshot.states})


def freshness(run: RunDetails, snapshot: RankSnapshot) -> Text:
    """Says how old the states are, and warns if rank 0 has stopped saving them."""
    seconds = _age(run, snapshot)
    if run.is_live:
        when = f"{terminal.span(seconds)} ago"
    elif _predates_stall(run, snapshot):
        when = "before the stall"
    else:
        when = f"{terminal.span(seconds)} before the end" if seconds >= 1 else "at the end"
    if is_stale(run, snapshot):
        return Text(f"{when}; rank 0 {'has stopped' if run.is_live else 'stopped'} updating this", "yellow")
    return Text(when, "dim")


def is_stale(run: RunDetails, snapshot: RankSnapshot) -> bool:
    """Returns whether rank 0 has stopped saving the states."""
    limit = max(_STALE_AFTER, snapshot.world_size / _RANKS_PER_STALE_SECOND)
    return _predates_stall(run, snapshot) or _age(run, snapshot) > limit


def why_no_states(run: RunDetails) -> str:
    """Gives the reasons for which a run may have no states."""
    reasons = "it has diagnose=False or RANKTRACK_DIAGNOSE=0, is from a release without diagnosis, or "
    return reasons + ("has only just begun" if run.is_live else "died at once")


def _age(run: RunDetails, snapshot: RankSnapshot) -> float:
    """Returns the seconds from when the states were saved until now, or until the run's end."""
    return max(0.0, (time.time() if run.is_live else run.overview.run.updated) - snapshot.time)


def _predates_stall(run: RunDetails, snapshot: RankSnapshot) -> bool:
    """Returns whether the watchdog has found a stall since. For its own, rank 0 saves the states."""
    return any(entry.what == "stall" and entry.found > snapshot.time for entry in run.unresolved)
