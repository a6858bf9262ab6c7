"""Findings as `why` and `show` print them."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from ranktrack._cli.render import terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._diagnosis.rules.wording import duration, ranks_on_hosts, some_ranks
from ranktrack._journal.diagnosis_files import RankSnapshot
from ranktrack._model.entries import FindingEntry
from ranktrack._model.evidence import Location, RankState


def findings_as_json(report: RunDetails) -> dict[str, Any]:
    return {
        "findings": [dataclasses.asdict(entry.finding) for entry in report.findings],
        "suspect": report.suspect and dataclasses.asdict(report.suspect.finding),
        "cause": report.cause and {"rank": report.cause.rank, "text": report.cause.text},
    }


def suspect_line(report: RunDetails, entry: FindingEntry) -> str:
    """The line that comes before the rank which ended the run."""
    if not entry.ranks:
        return f"suspect: no single rank, after a {entry.what}"
    facts = ranks_on_hosts(entry.ranks, report.hosts), entry.what, entry.key, entry.where
    return f"suspect: {', '.join(filter(None, facts))}"


def finding_lines(report: RunDetails, width: int, height: int, *, in_full: bool) -> list[Text]:
    """As many as fit, and the first in any case. With `in_full`, unresolved ones have their evidence."""
    pauses = [entry for entry in report.findings if entry.what == "stall" and entry.resolved]
    groups: dict[object, list[FindingEntry]] = defaultdict(list)
    for entry in report.findings:
        if entry.key:  # one fault often shows in many keys
            groups[entry.what, entry.ranks, entry.resolved, entry.found < report.attempt_began].append(entry)
        elif not (entry.what == "stall" and entry.resolved):
            groups[entry.id].append(entry)
    last = terminal.wrapped(_pauses(pauses), width, "dim")[:2] if pauses else []
    lines: list[Text] = []
    for index, (entry, *alike) in enumerate(groups.values()):
        later = len(groups) - index - 1
        room = height - len(last) - len(lines)
        if index and room < 2 and later:
            lines.append(Text(f"and {later + 1:,} more: --json has all", "dim"))
            break
        style = "" if entry in report.current else "dim"
        lines.append(terminal.line(_title(report, entry, len(alike)), style or "bold", width))
        if in_full and not entry.resolved:
            text = terminal.wrapped(entry.text, width, style, indent=2)
            room -= 1 + min(later, 3)  # the next ones get at least their titles
            if len(text) <= room:
                lines += text
            elif not index:
                lines += [*text[: max(1, room - 1)], Text("  --json has the rest", "dim")]
    return [*lines, *last]


def _title(report: RunDetails, entry: FindingEntry, other_keys: int) -> str:
    notes = ["earlier attempt"] * (entry.found < report.attempt_began) + ["resolved"] * entry.resolved
    facts = [
        some_ranks(entry.ranks) if entry.ranks else "no single rank",
        entry.step is not None and f"step {entry.step}",
        f"{entry.key} and {other_keys:,} more key{'s' * (other_keys > 1)}" if other_keys else entry.key,
        entry.where,
    ]
    note = f" ({', '.join(notes)})" if notes else ""
    return f"{entry.what}{note}: {', '.join(fact for fact in facts if fact)}"


def _pauses(pauses: Sequence[FindingEntry]) -> str:
    longest = max(pauses, key=lambda entry: entry.time - entry.began)
    who = f", on {some_ranks(longest.ranks)}" if longest.ranks else ""
    where = f" in {longest.where}" if longest.where else ""
    length = f"{duration(longest.time - longest.began)}{who}{where}"
    if len(pauses) == 1:
        return f"1 pause, which is over: {length}"
    place, count = Counter(entry.where for entry in pauses).most_common(1)[0]
    usual = f"; {count:,} were in {place}" if place and place != longest.where and count > 1 else ""
    return f"{len(pauses):,} pauses, all over: the longest took {length}{usual}"


# MERGED from states: What `why` and `ranks` share: the ranks' states in a word each, and how old that
# knowledge is.


_SILENCES = {None: "silent", "well": "cut off", "blocked": "holds GIL", "stopped": "stopped", "dead": "dead"}
# Rank 0 writes every 5 s, and less often in a large job. These allow for two writes that are missed.
_STALE_AFTER = 15.0
_RANKS_PER_STALE_SECOND = 160


def condition(state: RankState) -> str:
    if state.ending:
        return state.ending
    if state.is_silent:
        return _SILENCES[state.inspection.state if state.inspection else None]
    return "starting" if not state.heartbeat else "waiting" if state.heartbeat.is_waiting else "working"


def last_location(state: RankState) -> Location | None:
    """Of a silent rank that nobody could look into, the last that it sent."""
    return state.location or (state.heartbeat.location if state.heartbeat else None)


def absent(ranks: RankSnapshot) -> list[int]:
    """Those that never made a tracker."""
    return sorted(set(range(ranks.world_size)) - {state.rank for state in ranks.states})


def age(report: RunDetails, ranks: RankSnapshot) -> float:
    """Seconds from when the states were written until now, or until the run's end."""
    is_live = report.overview.status == "running"
    return max(0.0, (time.time() if is_live else report.overview.run.updated) - ranks.time)


def is_stale(report: RunDetails, ranks: RankSnapshot) -> bool:
    limit = max(_STALE_AFTER, ranks.world_size / _RANKS_PER_STALE_SECOND)
    return _predates_stall(report, ranks) or age(report, ranks) > limit


def freshness(report: RunDetails, ranks: RankSnapshot) -> Text:
    seconds = age(report, ranks)
    is_live = report.overview.status == "running"
    span = terminal.span(seconds)
    when = f"{span} ago" if is_live else f"{span} before the end" if seconds >= 1 else "at the end"
    if not is_live and _predates_stall(report, ranks):
        when = "before the stall"
    if is_stale(report, ranks):
        return Text(f"{when}; rank 0 {'has ' * is_live}stopped updating this", "yellow")
    return Text(when, "dim")


def why_unknown(report: RunDetails) -> str:
    """For a run without the ranks' states."""
    reason = "it has diagnose=False, is from a release without diagnosis, or "
    return reason + ("has only just begun" if report.overview.status == "running" else "died at once")


def _predates_stall(report: RunDetails, ranks: RankSnapshot) -> bool:
    """Rank 0 writes the states as soon as it finds a stall. So a later one was found by its deputy."""
    return any(entry.what == "stall" and entry.found > ranks.time for entry in report.current)
