"""Who is behind a stall, and how to say so."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from ranktrack._diagnosis.wording import ranks_on_hosts, some_ranks
from ranktrack._model.evidence import RankState

K = TypeVar("K", bound=Hashable)
Outlook = Literal["ordinary", "suspicious", "hopeless"]
"""An ordinary stall looks like an evaluation, a checkpoint or compilation."""

_HEAD_START = 5.0
_MOST_GROUPS = 3
_WORLD = "0"  # torch's name for the default group
_SILENCES = {
    None: "does not answer: it may hold the GIL, be stopped, or have lost its node",
    "well": "runs, but is cut off from rank 0",
    "blocked": "holds the GIL",
    "stopped": "is stopped, by a signal or a debugger",
    "dead": "has died",
}
_ENDINGS = {"finished": "has finished its tracker", "failed": "has failed", "killed": "has been killed"}
_PLURALS = {"is": "are", "has": "have", "does": "do", "holds": "hold", "runs,": "run,"}


class Blame(NamedTuple):
    ranks: tuple[int, ...]
    where: str | None
    lines: list[str]
    outlook: Outlook
    signature: Hashable
    """Equal for the stalls that one cause brings about again and again."""


def is_waiting(state: RankState) -> bool:
    return state.pulse is not None and state.pulse.is_waiting and not state.is_silent


def is_seen_unwell(state: RankState) -> bool:
    """Whether a neighbour has confirmed that more is wrong with it than its connection."""
    return state.inspection is not None and state.inspection.state != "well"


def blame(stopped: Sequence[RankState], ended: Sequence[RankState], absent: Sequence[int]) -> Blame:
    """For a job in which no rank goes on. `ended` ranks have left it, and `absent` ones have no tracker."""
    waiting = [state for state in stopped if is_waiting(state)]
    silent = [state for state in stopped if state.is_silent]
    working = [state for state in stopped if not (state.is_silent or is_waiting(state))]
    confirmed = [state for state in silent if is_seen_unwell(state)]
    if len(silent) > max(1, len(stopped) / 2):  # the store or the network is the likelier cause
        silent = confirmed if len(confirmed) == 1 else []
    if not waiting:
        suspects = working if len(stopped) == 1 else confirmed if working else []
        return blame_alone(suspects, _without(stopped, suspects))
    if suspects := confirmed or [*silent, *working] or list(ended):
        return _blame_awaited(suspects, waiting)
    if len(absent) == 1 or 0 < len(absent) <= len(waiting):
        line = f"{some_ranks(absent)} never made a tracker, and may be stuck before that"
        return Blame(tuple(absent), None, [line, *_waits(waiting, len(absent))], "ordinary", tuple(absent))
    return _blame_odd_collective(waiting, has_heard_all=not absent and len(waiting) == len(stopped))


def blame_alone(suspects: Sequence[RankState], others: Sequence[RankState] = ()) -> Blame:
    """For ranks that have stopped, though nobody waits for them."""
    lines = [*_whereabouts(suspects), *_whereabouts(others)][: _MOST_GROUPS + 1]
    function = (_commonest_place([*suspects, *others]) or "").partition(" in ")[2]
    where = _commonest_place(suspects or others)
    return Blame(_ranks(suspects), where, lines, _outlook(suspects, others), (_ranks(suspects), function))


def _blame_awaited(suspects: Sequence[RankState], waiting: Sequence[RankState]) -> Blame:
    lines = list(_whereabouts(suspects))
    collectives = _grouped(waiting, lambda state: _operation(state, numbered=True))
    if name := next(iter(collectives)):
        lines[0] += f", and {'has' if len(suspects) == 1 else 'have'} not entered {name}"
    lines += _waits(waiting, len(suspects))
    signature = _ranks(suspects), _commonest_place(waiting)
    return Blame(_ranks(suspects), _commonest_place(suspects), lines, _outlook(suspects, waiting), signature)


def _blame_odd_collective(waiting: Sequence[RankState], *, has_heard_all: bool) -> Blame:
    """All wait, so the few that wait for something else than the rest have gone astray."""
    odd = _odd_ones(waiting) if has_heard_all else []
    groups = [
        states
        for part in (odd, _without(waiting, odd))
        for states in reversed(_grouped(part, lambda state: (_place(state), _operation(state))).values())
    ]
    lines = [
        f"{_subject(states)} {'waits' if len(states) == 1 else 'wait'} in {_place(states[0])}"
        + (f", in {name}" if (name := _operation(states[0], numbered=True)) else "")
        for states in [*groups[:-1][:_MOST_GROUPS], groups[-1]]
    ]
    if len(lines) > 1:
        lines.append("every rank waits for another: check that all make the same collectives, in one order")
    else:
        lines.append(
            "no rank that answers is late: the collective may be slow, or a GPU or the network stuck"
        )
    where = _commonest_place(odd or waiting)
    outlook: Outlook = "ordinary" if len(groups) == 1 else "suspicious"
    return Blame(_ranks(odd), where, lines, outlook, (_ranks(odd), where))


def _odd_ones(waiting: Sequence[RankState]) -> list[RankState]:
    if any(state.pulse and state.pulse.is_pipelined for state in waiting):
        # Stages wait in different places by design, but only for their neighbours and their own copies.
        of_all = [s for s in waiting if s.pulse and s.pulse.collective and s.pulse.collective.group == _WORLD]
        groups = [states for name, states in _grouped(of_all, _operation).items() if name]
        is_clear = groups and (len(groups) == 1 or len(groups[-1]) < len(groups[-2]))
        return groups[-1] if is_clear and 2 * len(groups[-1]) < len(waiting) else []
    for key in (_operation, _place, _sizes):
        usual, *rest = _grouped(waiting, key).values()
        if rest:
            return rest[0] if len(rest) == 1 and len(rest[0]) < len(usual) else []
    return []


def _whereabouts(states: Sequence[RankState]) -> Iterator[str]:
    groups = _grouped(states, _situation)
    for situation, some in list(groups.items())[:_MOST_GROUPS]:
        verb, *rest = situation.split(" ")
        yield " ".join([_subject(some), verb if len(some) == 1 else _PLURALS[verb], *rest])
    if left := [state for some in list(groups.values())[_MOST_GROUPS:] for state in some]:
        yield f"and {some_ranks(_ranks(left))} elsewhere"


def _situation(state: RankState) -> str:
    if state.ending:
        return _ENDINGS[state.ending]
    place = f" in {state.location.place}" if state.location else ""
    text = _SILENCES[state.inspection.state if state.inspection else None] if state.is_silent else "is"
    return text + place


def _waits(waiting: Sequence[RankState], awaited: int) -> Iterator[str]:
    for place, states in list(_grouped(waiting, _place).items())[:2]:
        who = f"rank {states[0].rank} waits" if len(states) == 1 else f"{len(states):,} ranks wait"
        yield f"{who} for {'it' if awaited == 1 else 'them'} in {place}"


def _outlook(suspects: Sequence[RankState], others: Sequence[RankState]) -> Outlook:
    if any(state.inspection and state.inspection.state in ("dead", "stopped") for state in suspects):
        return "hopeless"
    pulses = [state.pulse for state in suspects if state.pulse]
    is_starting = not any(pulse.usual_gap for pulse in pulses)
    # All have paused, and these are merely the last to come back.
    longest_wait = max((state.pulse.idle for state in others if state.pulse), default=math.inf)
    is_last = any(pulse.idle > longest_wait + _HEAD_START for pulse in pulses)
    # Work that only one rank does, such as saving a checkpoint, usually falls to rank 0.
    return "ordinary" if is_starting or is_last or 0 in _ranks(suspects) else "suspicious"


def _operation(state: RankState, *, numbered: bool = False) -> str | None:
    """None for a send or a receive too, which only NCCL records."""
    collective = state.pulse.collective if state.pulse else None
    if collective is None or collective.operation in ("send", "recv", "coalesced"):
        return None
    return f"{collective.operation} #{collective.number}" if numbered else collective.operation


def _sizes(state: RankState) -> str | None:
    return state.pulse.collective.sizes if state.pulse and state.pulse.collective else None


def _place(state: RankState) -> str | None:
    return state.location.place if state.location and not state.ending else None


def _commonest_place(states: Iterable[RankState]) -> str | None:
    return next(filter(None, _grouped(states, _place)), None)


def _grouped(states: Iterable[RankState], key: Callable[[RankState], K]) -> dict[K, list[RankState]]:
    """The largest group first."""
    groups = defaultdict(list)
    for state in states:
        groups[key(state)].append(state)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def _ranks(states: Iterable[RankState]) -> tuple[int, ...]:
    return tuple(sorted(state.rank for state in states))


def _without(states: Iterable[RankState], left_out: Iterable[RankState]) -> list[RankState]:
    ranks = {state.rank for state in left_out}
    return [state for state in states if state.rank not in ranks]


def _subject(states: Sequence[RankState]) -> str:
    return ranks_on_hosts(_ranks(states), {state.rank: state.host for state in states})
