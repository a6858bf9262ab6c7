"""`ranktrack why`."""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from ranktrack._cli.commands import ranks as rank_table
from ranktrack._cli.render import findings, terminal
from ranktrack._cli.render.findings import absent, condition, last_location
from ranktrack._cli.runs import RunDetails
from ranktrack._diagnosis.findings import ERROR_AFTER_FINISH
from ranktrack._diagnosis.rules.stalls import SHORTEST_STALL
from ranktrack._diagnosis.rules.wording import ranks_on_hosts, some_ranks
from ranktrack._journal.diagnosis_files import RankSnapshot
from ranktrack._model.evidence import CollectiveCall, RankState

_ERROR_LINES = 3


def why(folder: Path, as_json: bool) -> None:
    report = RunDetails(folder)
    if as_json:
        terminal.print_json(_as_json(report))
        return
    console = terminal.console()
    width = console.width
    lines = [*report.overview.heading(width), *_summary(report, width)]
    ranks = None if report.overview.status == "finished" else report.ranks
    if report.findings:
        room = terminal.SCREEN_LINES - len(lines) - 1 - (2 + LEAST_LINES if ranks else 0)
        lines += [Text(), *findings.finding_lines(report, width, room, in_full=True)]
    if ranks:
        title = "WHERE THE RANKS ARE" if report.overview.status == "running" else "WHERE THE RANKS LAST WERE"
        lines += [Text(), Text.assemble((title, "bold"), "  ", findings.freshness(report, ranks))]
        lines += stack_lines(ranks, report.suspect_ranks, width, terminal.SCREEN_LINES - len(lines))
    console.print(Text("\n").join(lines))


def _summary(report: RunDetails, width: int) -> list[Text]:
    """How the run ended, or that all is well."""
    lines = [Text()]
    run = report.overview.run
    if report.suspect:
        lines += terminal.wrapped(findings.suspect_line(report, report.suspect), width, "bold red")
    cause = report.cause
    if cause:
        error = terminal.wrapped(_error(cause.text), width, indent=2) if cause.text.strip() else []
        is_cut = len(error) > _ERROR_LINES or "\n" in cause.text.strip()
        hint = "  (`ranktrack show` has the whole text)" * is_cut
        lines.append(Text.assemble(terminal.status(cause.status), f" on rank {cause.rank}", (hint, "dim")))
        lines += error[:_ERROR_LINES]
        if not run.ended and run.host != socket.gethostname() and report.suspect_ranks.get(0) == "stall":
            note = f"rank 0 may only be frozen: run this on {run.host} to tell"
            lines += terminal.wrapped(note, width, "yellow")
    error_after_finish = report.replay.contents.texts.get(ERROR_AFTER_FINISH)
    if error_after_finish:
        lines += terminal.wrapped("The process failed after the script had finished this run:", width, "red")
        lines += terminal.wrapped(_error(error_after_finish), width, indent=2)[:_ERROR_LINES]
        lines.append(Text("  --json has the whole text", "dim"))
    elif not report.current:
        lines += terminal.wrapped(_nothing_found(report), width)
    return lines if len(lines) > 1 else []


def _error(text: str) -> str:
    """Of a traceback, the last exception's own line. Its message may go on for many more."""
    lines = text.strip().splitlines()
    frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
    after = lines[frames[-1] :] if frames and lines[0].startswith("Traceback") else lines
    return next((line for line in after if line[:1].strip()), lines[0])


def _nothing_found(report: RunDetails) -> str:
    if not report.ranks:
        return f"This run has not been diagnosed: {findings.why_unknown(report)}."
    if report.cause:
        return "No finding explains this ending."
    if report.overview.status == "running" and findings.is_stale(report, report.ranks):
        return "Nothing was found, but rank 0 has stopped reporting: it, or its disk, may be frozen."
    if any(entry.found >= report.attempt_began for entry in report.findings):
        return "Nothing is wrong: all that was found is resolved."
    scope = " in the last attempt" * bool(report.findings)
    return f"Nothing is wrong{scope}: no stall, straggler, NaN, outlier or mismatch was found."


def _as_json(report: RunDetails) -> dict[str, Any]:
    return (
        {"error_after_finish": report.replay.contents.texts.get(ERROR_AFTER_FINISH)}
        | report.overview.as_json()
        | findings.findings_as_json(report)
        | rank_table.ranks_as_json(report)
    )


# MERGED from stacks: Where the ranks are, with equal stacks folded, in a given number of lines.


_SUSPECT_FRAMES = 10
_USUAL_FRAMES = 4
LEAST_LINES = _SUSPECT_FRAMES + 4
"""For the first suspect, with a heading of two lines, and for the notes on absent and other ranks."""
_ORDINARY = ("working", "waiting", "finished")


def stack_lines(ranks: RankSnapshot, suspects: Mapping[int, str], width: int, height: int) -> list[Text]:
    """The first suspect's stack is shown even if there is no room."""
    place_in_line = {rank: index for index, rank in enumerate(suspects)}
    groups: dict[object, list[RankState]] = defaultdict(list)
    for state in ranks.states:
        collective = _collective(state)
        key = (
            suspects.get(state.rank),
            condition(state),
            _stack(state),
            collective and collective.operation,
        )
        groups[key].append(state)

    def order(states: Sequence[RankState]) -> tuple[int, bool, int]:
        return (
            place_in_line.get(states[0].rank, len(suspects)),
            condition(states[0]) in _ORDINARY,
            -len(states),
        )

    missing = absent(ranks)
    lines = terminal.wrapped(f"{some_ranks(missing)}: never made a tracker", width) if missing else []
    ordered = sorted(groups.values(), key=order)
    for index, states in enumerate(ordered):
        is_suspect = states[0].rank in place_in_line
        is_last = index == len(ordered) - 1
        style = "bold red" if is_suspect else "bold"
        note = f", {suspects[states[0].rank]} suspect" if is_suspect else ""
        heading = terminal.wrapped(_heading(states) + note, width, style)
        room = height - len(lines) - len(heading) - (not is_last)
        if index and room < 1:
            left = sum(map(len, ordered[index:]))
            return [*lines, Text(f"and {left:,} more elsewhere: --json has every stack", "dim")]
        if is_suspect and not index:
            most = _SUSPECT_FRAMES
        else:
            most = max(1, min(room, _SUSPECT_FRAMES if is_suspect or len(ordered) < 3 else _USUAL_FRAMES))
        lines += [*heading, *_frames(states[0], most, width)]
    return lines


def _stack(state: RankState) -> str:
    """Without the frames in which a rank that has ended was reporting that."""
    location = last_location(state)
    if not location:
        return ""
    return location.stack[max(0, location.stack.find(location.where)) :] if state.ending else location.stack


def _collective(state: RankState) -> CollectiveCall | None:
    return state.heartbeat.collective if state.heartbeat and not (state.ending or state.is_silent) else None


def _heading(states: Sequence[RankState]) -> str:
    who = ranks_on_hosts([state.rank for state in states], {state.rank: state.host for state in states})
    first = states[0]
    pulses = [state.heartbeat for state in states if state.heartbeat]
    facts = [condition(first)]
    collective = _collective(first)
    if collective:
        numbers = {pulse.collective.number for pulse in pulses if pulse.collective}
        facts[0] += f" in {collective.operation}" + f" #{collective.number}" * (len(numbers) == 1)
    steps = sorted({pulse.step for pulse in pulses if pulse.step is not None})
    if steps:
        facts.append(f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}")
    if first.is_silent and first.heartbeat and not first.location:
        facts.append(f"last seen {terminal.span(min(state.silence for state in states))} earlier")
    elif (idle := min(state.idle_seconds for state in states)) >= SHORTEST_STALL:
        facts.append(f"idle {terminal.span(idle)}")
    return f"{who}: {', '.join(facts)}"


def _frames(state: RankState, most: int, width: int) -> list[Text]:
    """The innermost first. The user's own innermost frame stays, whatever library frames come before it."""
    frames = _stack(state).splitlines()
    location = last_location(state)
    own = frames.index(location.where) if location and location.where in frames else 0
    start = max(0, own - most + 1)
    shown = frames[start : start + most]
    outer = max(0, len(frames) - start - most)
    lines = []
    for index, frame in enumerate(shown, start):
        note = f"  (+{outer} outer)" if outer and index == start + most - 1 else ""
        text = terminal.line(f"  {frame}", "" if index == own else "dim", max(1, width - len(note)))
        lines.append(text.append(note, "dim"))
    return lines
