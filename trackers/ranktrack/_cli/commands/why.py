"""`ranktrack why`: how a run ended, its findings, what was watched, and where its ranks are."""

from __future__ import annotations

import math
import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from ranktrack._cli.render import endings, findings, roles, terminal, watched
from ranktrack._cli.render.findings import last_location, state_word
from ranktrack._cli.runs import RunDetails
from ranktrack._diagnosis.findings import ERROR_AFTER_FINISH
from ranktrack._diagnosis.rules.stalls import SHORTEST_STALL
from ranktrack._diagnosis.rules.wording import ranks_on_hosts, some_ranks
from ranktrack._journal.diagnosis_files import RankSnapshot
from ranktrack._model.causes import classify
from ranktrack._model.evidence import CollectiveCall, RankState

_LONG_ENDING = 14
"""After so many lines, only one earlier attempt has room."""
_SUSPECT_FRAMES = 10
"""The most frames that are shown for a suspect."""
_USUAL_FRAMES = 4
"""The most frames that are shown for any other rank, if there are many different stacks."""
_LEAST_STACK_LINES = _SUSPECT_FRAMES + 6
"""The findings leave room for a title, the first suspect's stack, and notes on absent and further ranks."""
_ROLE_LINES = 4
"""The roles get only this many lines while the training itself is in trouble."""
_ORDINARY_STATES = ("working", "waiting", "finished")


class Stack(NamedTuple):
    """Where some ranks are, as both `why` and the report show it."""

    heading: str
    is_suspect: bool
    rank_count: int
    frames: list[str]
    own: int
    """The index of the user's own innermost frame."""
    note: str


def explain(folder: Path, *, as_json: bool) -> None:
    """Prints the four parts. Where room is short, the others give way to the first suspect's stack."""
    run = RunDetails(folder)
    error_after_finish = run.replay.contents.texts.get(ERROR_AFTER_FINISH)
    if as_json:
        fields = run.overview.as_json() | findings.findings_as_json(run) | endings.as_json(run)
        fields |= findings.ranks_as_json(run) | roles.as_json(run)
        fields["watched"] = [subject._asdict() for subject in watched.subjects(run)]
        changes = endings.changes(run)
        fields["changes"] = terminal.json_value(changes._asdict()) if changes else None
        terminal.print_json(fields | {"error_after_finish": error_after_finish})
        return

    console = terminal.console()
    width = console.width
    lines = run.overview.heading(width)
    conclusion = _ending(run, width) + endings.change_lines(run, width)
    if error_after_finish:
        conclusion += terminal.wrapped(
            "The process failed after the script had finished this run:", width, "red"
        )
        conclusion += terminal.wrapped(classify(error_after_finish).line, width, indent=2)[:3]
        conclusion.append(Text("  --json has the whole text", "dim"))
    elif not (run.unresolved or run.ending):
        troubled = next(filter(None, map(roles.trouble, sorted(run.roles, key=roles.urgency))), None)
        if troubled:
            conclusion += terminal.wrapped(f"The attached process {troubled}", width, "bold red")[:3]
        subject = "The training itself: " if troubled else ""
        conclusion += terminal.wrapped(subject + nothing_found(run), width)
    if conclusion:
        lines += [Text(), *conclusion]
    earlier = endings.earlier_attempts(run, width, most=4 if len(lines) < _LONG_ENDING else 1)
    if earlier:
        lines += [Text(), *earlier]
    if run.roles:
        lines += [
            Text(),
            *roles.lines(run, width, _ROLE_LINES if run.ending or run.unresolved else roles.HEIGHT),
        ]

    snapshot = None if run.overview.status == "finished" else run.ranks
    height = terminal.SCREEN_LINES - 1  # The last line points to the report.
    room = height - (_LEAST_STACK_LINES if snapshot else 0)
    if run.findings:
        lines.append(Text())
        lines += findings.finding_lines(run, width, room - len(lines), in_full=True)
    about_watching = [] if run.ending or (snapshot and run.unresolved) else watched.lines(run, width)
    if about_watching and len(lines) + len(about_watching) < room:
        lines += [Text(), *about_watching]
    if snapshot:
        title = "WHERE THE RANKS ARE" if run.is_live else "WHERE THE RANKS WERE"
        lines += [Text(), Text.assemble((title, "bold"), "  ", findings.freshness(run, snapshot))]
        lines += _stack_lines(run, snapshot, width, height - len(lines))
    lines.append(
        terminal.line(f"`ranktrack report {run.overview.run.id}` draws this on one page", "dim", width)
    )
    console.print(Text("\n").join(lines))


def _ending(run: RunDetails, width: int) -> list[Text]:
    """Explains a failure or a kill."""
    if not (run.ending and run.ending.cause):
        return []
    lines = endings.explanation_lines(run, width)
    if "\n" in run.ending.cause.cause.text.strip():
        lines.append(Text("`ranktrack show` has the whole text", "dim"))
    summary = run.overview.run
    if not summary.ended and summary.host != socket.gethostname() and _has_stalled_on_rank_zero(run):
        note = f"rank 0 may only be frozen: run this on {summary.host} to tell"
        lines += terminal.wrapped(note, width, "yellow")
    return lines


def _has_stalled_on_rank_zero(run: RunDetails) -> bool:
    findings = run.attempts[-1].findings
    return any(entry.what == "stall" and 0 in entry.ranks and not entry.resolved for entry in findings)


def nothing_found(run: RunDetails) -> str:
    """Says why there is no unresolved finding. It calls a run healthy only if that is known."""
    if run.overview.status in ("failed", "killed"):
        return "Nothing is known of why it ended."
    if not run.ranks:
        subject = "The last attempt" if run.findings else "This run"
        return f"{subject} has not been diagnosed: {findings.why_no_states(run)}."
    if run.is_live and findings.is_stale(run, run.ranks):
        return "Nothing was found, but rank 0 has stopped reporting: it, or its disk, may be frozen."
    passed = {entry.what for entry in run.last_attempts_findings} - watched.PACE_KINDS
    if passed:
        return f"What was found has passed, but may have harmed the model: {', '.join(sorted(passed))}."
    if run.ranks.watched and run.ranks.watched.had_nonfinite_loss:
        return "There is no finding, but a loss was NaN or infinite: `ranktrack ranks` shows whose."
    if run.last_attempts_findings:
        return "Nothing is wrong now: all that was found is resolved."
    scope = " in the last attempt" if run.findings or len(run.attempts) > 1 else ""
    return f"Nothing is wrong{scope}, as far as it was watched."


def stacks_of(run: RunDetails, snapshot: RankSnapshot) -> list[Stack]:
    """Returns the ranks' stacks, the most telling first. The cause's suspects replace the findings'."""
    cause = run.ending.cause if run.ending else None
    suspects = {rank: f"{kind} suspect" for rank, kind in run.suspect_ranks.items()}
    if cause and cause.suspects:
        suspects = {rank: suspects.get(rank, "suspect") for rank in cause.suspects}
    stacks = []
    others = snapshot.states
    if cause and cause.cause.where and cause.rank == cause.cause.rank and cause.reason != "aborted":
        # The rank has said where it ended, which was later than any state of it that was seen.
        heading = f"{ranks_on_hosts([cause.cause.rank], run.hosts)}: {cause.cause.status}"
        stacks.append(Stack(heading, True, 1, [cause.cause.where], 0, "where it ended"))
        others = [state for state in others if state.rank != cause.rank]
    for states in _groups_of_alike_ranks(others, suspects):
        kind = suspects.get(states[0].rank)
        heading = ", ".join(filter(None, (_heading_of(states), kind)))
        frames = _stack_of(states[0]).splitlines()
        location = last_location(states[0])
        own = frames.index(location.where) if location and location.where in frames else 0
        stacks.append(Stack(heading, bool(kind), len(states), frames, own, _age_of(run, snapshot, states)))
    return stacks


def _stack_lines(run: RunDetails, snapshot: RankSnapshot, width: int, height: int) -> list[Text]:
    """Shows where the ranks are, in `height` lines. The first suspect's stack is shown in any case."""
    absent = findings.absent_ranks(snapshot)
    lines = (
        terminal.wrapped(f"{some_ranks(absent)}: not joined, and never heard from", width) if absent else []
    )
    stacks = stacks_of(run, snapshot)
    for index, stack in enumerate(stacks):
        heading = terminal.wrapped(stack.heading, width, "bold red" if stack.is_suspect else "bold")
        room = height - len(lines) - len(heading)
        if index < len(stacks) - 1:
            room -= 1  # The note on the ranks that are left out may need this line.
        if index > 0 and room < 1:
            left_out = sum(each.rank_count for each in stacks[index:])
            return [*lines, Text(f"and {left_out:,} more elsewhere: --json has every stack", "dim")]

        most_frames = _SUSPECT_FRAMES if stack.is_suspect or len(stacks) < 3 else _USUAL_FRAMES
        lines += [*heading, *_frames(stack, max(1, min(room, most_frames)), width)]
    return lines


def _groups_of_alike_ranks(states: Sequence[RankState], suspects: Mapping[int, str]) -> list[list[RankState]]:
    """Groups ranks with equal stacks. Suspects come first, then unusual states, then the larger groups."""
    groups: dict[object, list[RankState]] = defaultdict(list)
    for state in states:
        collective = _collective(state)
        operation = collective.operation if collective else None
        groups[suspects.get(state.rank), state_word(state), _stack_of(state), operation].append(state)
    index_of_suspect = {rank: index for index, rank in enumerate(suspects)}

    def order(group: Sequence[RankState]) -> tuple[int, bool, int]:
        first = group[0]
        return (
            index_of_suspect.get(first.rank, len(suspects)),
            state_word(first) in _ORDINARY_STATES,
            -len(group),
        )

    return sorted(groups.values(), key=order)


def _heading_of(states: Sequence[RankState]) -> str:
    """Returns a line such as "ranks 0-36 (5 hosts): waiting in all_reduce #9120, step 4812, idle 42s"."""
    first = states[0]
    heartbeats = [state.heartbeat for state in states if state.heartbeat]
    facts = [state_word(first)]
    collective = _collective(first)
    if collective:
        numbers = {heartbeat.collective.number for heartbeat in heartbeats if heartbeat.collective}
        facts[0] += f" in {collective.label if len(numbers) == 1 else collective.operation}"
    steps = sorted({heartbeat.step for heartbeat in heartbeats if heartbeat.step is not None})
    if steps:
        facts.append(f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}")
    idle = min(state.idle_seconds for state in states)
    if idle >= SHORTEST_STALL and first.location:
        facts.append(f"idle {terminal.span(idle)}")
    who = ranks_on_hosts([state.rank for state in states], {state.rank: state.host for state in states})
    return f"{who}: {', '.join(facts)}"


def _age_of(run: RunDetails, snapshot: RankSnapshot, states: Sequence[RankState]) -> str:
    """Says how old the oldest of these stacks is. None is called the last, since a rank may have gone on."""
    oldest = max(findings.stack_age(run, snapshot, state) or 0.0 for state in states)
    age = terminal.span(max(1, math.ceil(oldest)))
    return f"seen {age} ago" if run.is_live else f"seen {age} before the end"


def _frames(stack: Stack, most: int, width: int) -> list[Text]:
    """Returns some frames, the innermost first. The user's own innermost frame is always among them."""
    start = max(0, stack.own - most + 1)
    end = start + most
    lines = []
    for index, frame in enumerate(stack.frames[start:end], start):
        notes = [stack.note] if index == start else []
        if index == end - 1 and len(stack.frames) > end:
            notes.append(f"+{len(stack.frames) - end} outer")
        note = f"  ({', '.join(notes)})" if notes else ""
        line = terminal.line(f"  {frame}", "" if index == stack.own else "dim", max(1, width - len(note)))
        lines.append(line.append(note, "dim"))
    return lines


def _stack_of(state: RankState) -> str:
    """Returns a rank's stack, without the frames in which a rank that has ended was reporting that."""
    location = last_location(state)
    if not location:
        return ""
    return location.stack[max(0, location.stack.find(location.where)) :] if state.ending else location.stack


def _collective(state: RankState) -> CollectiveCall | None:
    return state.heartbeat.collective if state.heartbeat and not (state.ending or state.is_silent) else None
