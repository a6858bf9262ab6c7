"""Findings as `why` and `show` print them."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from ranktrack._cli import terminal
from ranktrack._cli.report import Report
from ranktrack._diagnosis.wording import duration, ranks_on_hosts, some_ranks
from ranktrack._model.entries import FindingEntry


def as_json(report: Report) -> dict[str, Any]:
    return {
        "findings": [dataclasses.asdict(entry.finding) for entry in report.findings],
        "suspect": report.suspect and dataclasses.asdict(report.suspect.finding),
        "cause": report.cause and {"rank": report.cause.rank, "text": report.cause.text},
    }


def suspect(report: Report, entry: FindingEntry) -> str:
    """The line that comes before the rank which ended the run."""
    if not entry.ranks:
        return f"suspect: no single rank, after a {entry.what}"
    facts = ranks_on_hosts(entry.ranks, report.hosts), entry.what, entry.key, entry.where
    return f"suspect: {', '.join(filter(None, facts))}"


def listed(report: Report, width: int, height: int, *, in_full: bool) -> list[Text]:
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


def _title(report: Report, entry: FindingEntry, other_keys: int) -> str:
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
