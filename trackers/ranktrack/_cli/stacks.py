"""Where the ranks are, with equal stacks folded, in a given number of lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rich.text import Text

from ranktrack._cli import terminal
from ranktrack._cli.states import absent, condition, last_location
from ranktrack._diagnosis.stalls import SHORTEST, idle_seconds
from ranktrack._diagnosis.wording import ranks_on_hosts, some_ranks
from ranktrack._journal.ranks import Ranks
from ranktrack._model.evidence import Collective, RankState

_SUSPECT_FRAMES, _USUAL_FRAMES = 10, 4
LEAST_LINES = _SUSPECT_FRAMES + 4
"""For the first suspect, with a heading of two lines, and for the notes on absent and other ranks."""
_ORDINARY = ("working", "waiting", "finished")


def folded(ranks: Ranks, suspects: Mapping[int, str], width: int, height: int) -> list[Text]:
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
        is_suspect, is_last = states[0].rank in place_in_line, index == len(ordered) - 1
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
    if not (location := last_location(state)):
        return ""
    return location.stack[max(0, location.stack.find(location.place)) :] if state.ending else location.stack


def _collective(state: RankState) -> Collective | None:
    return state.pulse.collective if state.pulse and not (state.ending or state.is_silent) else None


def _heading(states: Sequence[RankState]) -> str:
    who = ranks_on_hosts([state.rank for state in states], {state.rank: state.host for state in states})
    first, pulses = states[0], [state.pulse for state in states if state.pulse]
    facts = [condition(first)]
    if collective := _collective(first):
        numbers = {pulse.collective.number for pulse in pulses if pulse.collective}
        facts[0] += f" in {collective.operation}" + f" #{collective.number}" * (len(numbers) == 1)
    if steps := sorted({pulse.step for pulse in pulses if pulse.step is not None}):
        facts.append(f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}")
    if first.is_silent and first.pulse and not first.location:
        facts.append(f"last seen {terminal.span(min(state.silence for state in states))} earlier")
    elif (idle := min(map(idle_seconds, states))) >= SHORTEST:
        facts.append(f"idle {terminal.span(idle)}")
    return f"{who}: {', '.join(facts)}"


def _frames(state: RankState, most: int, width: int) -> list[Text]:
    """The innermost first. The user's own innermost frame stays, whatever library frames come before it."""
    frames = _stack(state).splitlines()
    location = last_location(state)
    own = frames.index(location.place) if location and location.place in frames else 0
    start = max(0, own - most + 1)
    shown, outer = frames[start : start + most], max(0, len(frames) - start - most)
    lines = []
    for index, frame in enumerate(shown, start):
        note = f"  (+{outer} outer)" if outer and index == start + most - 1 else ""
        text = terminal.line(f"  {frame}", "" if index == own else "dim", max(1, width - len(note)))
        lines.append(text.append(note, "dim"))
    return lines
