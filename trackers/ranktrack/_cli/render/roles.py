"""Lists the processes that are attached to a run, by role, for `show`, `why` and `ranks`."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from ranktrack._cli.render import endings, findings, terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.read import scanning
from ranktrack._model.entries import ConsoleEntry

HEIGHT = 12
"""The list has at most this many lines, however many roles and processes there are."""
_MOST_NAMED = 3
"""So many of a role's processes are named with their trouble."""
_SILENT_AFTER = 30.0
"""A live process saves its summary every 5 s whatever its script does, unless it is frozen."""
_CONSOLE_LINES = 20
_CONSOLE_BYTES = 1 << 20
"""A process's last output has so many lines, and is sought in so much of the end of its journal."""


def lines(run: RunDetails, width: int, height: int = HEIGHT) -> list[Text]:
    """Returns a title and a line for each role, or nothing. Roles in trouble come first, with the details."""
    by_role: dict[str, list[RunDetails]] = defaultdict(list)
    for process in run.roles:
        by_role[process.role or ""].append(process)
    if not by_role:
        return []
    for processes in by_role.values():
        processes.sort(key=urgency)
    troubles = {role: list(filter(None, map(trouble, processes))) for role, processes in by_role.items()}
    found = [Text.assemble(("ROLES", "bold"), ("  --role NAME shows one", "dim"))]
    for index, role in enumerate(sorted(by_role, key=lambda role: urgency(by_role[role][0]))):
        later = len(by_role) - index - 1
        room = height - len(found) - 1
        if room < 1 and later:
            return [*found, Text(f"  and {later + 1:,} more: --json has all", "dim")]
        style = "red" if troubles[role] else ""
        found.append(terminal.line(f"  {role}: {_about(by_role[role])}", style, width))
        named = troubles[role][:_MOST_NAMED]
        if len(troubles[role]) > _MOST_NAMED:
            named.append(f"and {len(troubles[role]) - _MOST_NAMED:,} more in trouble")
        found += [
            terminal.line(f"    {text}", style, width) for text in named[: max(0, room - min(later, 1))]
        ]
        if len(found) + later < height:
            newest = max(
                by_role[role], key=lambda process: (bool(trouble(process)), process.overview.run.updated)
            )
            found += [terminal.line(f"    | {text}", "dim", width) for text in _last_output(newest)[-1:]]
    return found


def urgency(process: RunDetails) -> tuple[bool, bool, bool]:
    """Sorts first the processes that have died or hang, then those with a finding or an earlier failure."""
    return _state(process) in ("running", "finished"), not process.unresolved, not earlier_failure(process)


def earlier_failure(process: RunDetails) -> str | None:
    """Says how a process last failed before it was started again."""
    for each in reversed(process.attempts[:-1]):
        if each.cause:
            name = process.folder.name
            return f"{name} {each.status} in attempt {each.number}: {endings.cause_line(each)}"
    return None


def trouble(process: RunDetails) -> str | None:
    """Says how a process has died, that it is frozen, or what has been found in it and has not passed."""
    name = process.folder.name
    if process.ending:
        return f"{name} {process.overview.status}: {endings.cause_line(process.ending)}"
    silence = _silent_for(process)
    if silence:
        return f"{name} has not reported for {terminal.span(silence)}: it, or its disk, may be frozen"
    if process.unresolved:
        first = min(process.unresolved, key=lambda entry: entry.what != "stall")
        return f"{name} has a finding, {findings.title_of(process, first, 0)}"
    return None


def as_json(run: RunDetails) -> dict[str, Any]:
    return {"roles": list(map(_process_as_json, run.roles))}


def _process_as_json(process: RunDetails) -> dict[str, Any]:
    overview = process.overview
    return {
        "role": process.role,
        "process": process.folder.name,
        "dir": str(process.folder),
        "status": overview.status,
        "stalled_for": overview.stalled_for,
        "silent_for": _silent_for(process),
        "world_size": overview.run.world_size,
        "last_step": overview.run.last_step,
        "params": process.params,
        "console": _last_output(process),
        **findings.findings_as_json(process),
        **endings.as_json(process),
        **findings.ranks_as_json(process),
    }


def _about(processes: Sequence[RunDetails]) -> str:
    """Returns a line such as "63 running, 1 failed, step 120, 2 earlier failures"."""
    states = Counter(map(_state, processes))
    facts = [f"{count:,} {state}" if len(processes) > 1 else state for state, count in states.most_common()]
    ranks = sum(process.overview.run.world_size for process in processes)
    if ranks > len(processes):
        facts.append(f"{ranks:,} ranks")
    steps = [step for process in processes if (step := process.overview.run.last_step) is not None]
    if steps:
        facts.append(f"step {max(steps)}")
    failures = sum(bool(attempt.cause) for process in processes for attempt in process.attempts[:-1])
    found = sum(len(process.findings) for process in processes)
    for count, what in ((failures, "earlier failure"), (found, "finding")):
        if count:
            facts.append(f"{count:,} {terminal.plural(what, count)}")
    return ", ".join(facts)


def _state(process: RunDetails) -> str:
    if _silent_for(process):
        return "silent"
    return process.overview.status if process.overview.stalled_for is None else "stalled"


def _silent_for(process: RunDetails) -> float | None:
    seconds = time.time() - process.overview.run.updated
    return seconds if process.is_live and seconds > _SILENT_AFTER else None


def _last_output(process: RunDetails) -> list[str]:
    found: list[str] = []
    for entry, _ in scanning.backwards(process.replay, _CONSOLE_BYTES, with_points=False):
        if isinstance(entry, ConsoleEntry):
            found[:0] = entry.text.splitlines()
        if len(found) >= _CONSOLE_LINES:
            break
    return found[-_CONSOLE_LINES:]
