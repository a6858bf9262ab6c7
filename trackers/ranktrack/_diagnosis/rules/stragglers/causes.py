"""Says why a rank waits less than its peers, and whether that is shown to make the step longer.

An excess alone does not show it. Collectives may run beside the computation, and then a rank that is a little
late is waited for in each of them, at hardly any cost. So the time must also be found: in a function of the
host, in a phase, in a lower clock, in a slower pace, or in few and long waits.
"""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ranktrack._diagnosis.rules.stragglers.peers import HARMLESS_SHARE, SMALLEST_SHARE, Excess, Round
from ranktrack._diagnosis.rules.wording import duration
from ranktrack._model.profiles import DetailedProfile, HeldPauses, Profile, function_of

_EXPLAINS = 0.4
"""A function or a phase is named if it accounts for this share of the excess."""
_SHARED_WORK = 0.25
"""A rank has another job if it was not seen in the functions that take this share of its peers' work."""
_DRY = 0.05
"""A host holds its GPU up if the GPU's queue is empty for this much more of the time than its peers' are."""
_HARDLY_DRY = 0.015
_SHORT_STEP = 0.15
_STANDS_OUT = 2.0
"""torch learns up to 0.1 s late that a queue is empty. So less, or in so short a step nothing, is enough for
a function in which the host spends so many times as long as its peers."""
_UNSEEN_DRY = 0.2
"""For the same reason, a GPU may be idle for this much more of the time than is seen."""
_CROWDED = 0.03
"""A node has too few cores if a rank's threads wait for one for this share of the time."""
_LOW_CLOCK = 0.9
"""A GPU's clock is low below this share of its peers'."""
_CLEAR_EXCESS = 0.15
_LONG_WAIT = 0.035
_SCATTERS = 2.5
"""An excess that nothing else confirms must be this large, must come to this share of the step for each
collective, and must be so many times the scatter among the peers."""
_ROUNDS = 2
_ROUNDS_UNCONFIRMED = 3
"""An excess must last so many rounds. One more guards against torch's polls keeping time with the step."""


class Circumstances(NamedTuple):
    """What is known beside one rank's excess."""

    slowdown: float
    """The job's pace has fallen by this share."""
    step_seconds: float | None
    has_stages: bool
    earlier: Mapping[int, Profile]
    """These are the ranks' profiles from before the pace fell."""
    tolerated: Mapping[int, float]
    """These are the excesses that earlier surveys saw, and for which they found no cost."""
    grown: Mapping[str, float]
    """In a pipeline, most ranks spend this much more of their time in these lines than at the start."""


class Cause(NamedTuple):
    """Why a rank is a straggler."""

    share: float
    where: str | None
    lines: Sequence[str]
    is_upper_bound: bool = False
    is_in_each_step: bool = True
    rounds: int = _ROUNDS
    """So many rounds must agree before the rank is named."""


class _SlowFunction(NamedTuple):
    """The shares of the time in a function, and in the line of it that has grown most."""

    more: float
    usual: float
    where: str
    in_line: float
    usual_in_line: float


def cause_of_pauses(held: HeldPauses) -> Cause:
    doing = {"code": "works", "gc": "collects garbage", "gil": "holds the GIL"}[held.cause]
    line = (
        f"it {doing} in {held.where} for about {duration(held.seconds)} at a time, {held.count} times lately"
    )
    return Cause(min(held.share, 1), held.where, [line], is_in_each_step=False)


def cause_of_excess(rank: int, excess: Excess, known: Circumstances) -> Cause | None:
    """Returns why the rank is slow, or None if it is not shown to cost anything."""
    has_slowed = (
        known.slowdown >= HARMLESS_SHARE and excess.share >= known.tolerated.get(rank, 0) + HARMLESS_SHARE
    )
    measure = excess.own[-1].measure
    if _has_other_job(excess) or (rank == 0 and _may_lack_cores(excess)):
        return None
    if excess.scale is not None and _have_all_slowed(excess, known):
        return None
    if excess.scale is not None or measure == "host":
        if not has_slowed:
            return None
    elif known.has_stages and -_more(excess, lambda answer: answer.in_collectives) < HARMLESS_SHARE:
        return (
            None  # Its peers wait longer only for other stages, so the delay hides in the pipeline's bubble.
        )

    cause = _on_host(rank, excess, known)
    # A peer whose GPU shows no starts counts as waiting all the time, so any rank would seem busier.
    is_comparable = all(answer.measure == measure for answer in (*excess.own, *excess.usual))
    if cause is None and measure in ("thread", "gpu") and is_comparable:
        cause = _elsewhere(excess, known, has_slowed=has_slowed)
    if cause is None:
        return None
    lines = [*cause.lines]
    waits_in = excess.usual[-1].profile.waits_in
    if waits_in and measure == "thread" and excess.scale is None:
        lines.append(f"the others wait for it in {waits_in}")
    return cause._replace(lines=lines)


def grown_on_most_ranks(now: Round, past: Round) -> dict[str, float]:
    """Returns by how much the share of each line has grown on more than half of the ranks."""
    pairs = [(now[rank].profile.code_lines, past[rank].profile.code_lines) for rank in now if rank in past]
    return {
        where: statistics.median_low(new.get(where, 0) - old.get(where, 0) for new, old in pairs)
        for where, count in Counter(where for new, _ in pairs for where in new).items()
        if 2 * count > len(pairs)
    }


def _have_all_slowed(excess: Excess, known: Circumstances) -> bool:
    """Returns whether a stage differs from its past only because the whole job has become slower.

    The same delay on all hosts holds up one stage's GPUs, and may be hidden on the others.
    """
    slow = _slowest_function(excess, 1)
    is_shared = known.grown.get(slow.where, 0) >= max(_EXPLAINS * slow.more, SMALLEST_SHARE)
    return is_shared or excess.share < _EXPLAINS * known.slowdown


def _may_lack_cores(excess: Excess) -> bool:
    """Returns whether the peers wait for cores, and no function of the rank's stands out.

    Rank 0 also runs the coordinator's threads, so too few cores slow it more than the others.
    """
    slow = _slowest_function(excess, excess.scale or 1)
    stands_out = slow.more >= max(_EXPLAINS * excess.share, (_STANDS_OUT - 1) * slow.usual)
    return not stands_out and statistics.fmean(each.without_core for each in excess.usual) >= _CROWDED


def _has_other_job(excess: Excess) -> bool:
    """Returns whether the rank runs other code than its peers, and not the same code more slowly."""
    own_functions = {function for answer in excess.own for function in answer.functions}
    if excess.own[-1].measure == "thread":
        usual = _line_shares(excess.usual)
        shared = sum(share for where, share in usual.items() if function_of(where) in own_functions)
        return sum(usual.values()) >= SMALLEST_SHARE and shared < _SHARED_WORK * sum(usual.values())
    # A host spends most of its time in waiting for its GPU, so the place of that shows what the GPU does.
    own = excess.own[-1]
    other = excess.usual[-1]
    if not (own.profile.waits_in and other.profile.waits_in) or own.working > 1 - SMALLEST_SHARE:
        return False
    is_apart = function_of(own.profile.waits_in) not in other.functions
    return is_apart and function_of(other.profile.waits_in) not in own_functions


def _on_host(rank: int, excess: Excess, known: Circumstances) -> Cause | None:
    """Returns the cause if the rank's host works longer than it should, and holds up any GPU."""
    measure = excess.own[-1].measure
    # A GPU's host fills a longer step with waits that may look like work, so its shares need not shrink.
    scale = excess.scale if excess.scale and measure == "thread" else 1
    slow = _slowest_function(excess, scale)
    working = _more(excess, lambda answer: answer.working, scale)
    share = min(excess.share, max(slow.more, working))
    if share < min(SMALLEST_SHARE, _EXPLAINS * excess.share):
        return None
    if measure in ("gpu", "queue") and not _runs_dry(excess, slow, known.step_seconds):
        return None
    if measure == "host":
        # A host that waits for its GPU in a launch looks busy too, but looked just so before the pace fell.
        earlier = known.earlier.get(rank)
        if not earlier or slow.in_line - earlier.code_lines.get(slow.where, 0) < SMALLEST_SHARE:
            return None
        share = min(share, max(known.slowdown, SMALLEST_SHARE))

    where = slow.where if slow.more >= _EXPLAINS * share else None
    collecting = _more(excess, lambda answer: answer.collecting)
    if collecting >= _EXPLAINS * share:
        line = f"it spends {collecting:.0%} more of its time in collecting garbage than is usual"
    elif where:
        line = f"it spends {slow.in_line:.0%} of its time in {where}, where {slow.usual_in_line:.0%} is usual"
    else:
        line = "its host is slower everywhere: look for other work on its node, or for larger batches"
    phase = _longer_phase(excess, share)
    lines = [f"{line} (phase {phase!r})" if phase else line]
    if rank == 0 and not where:
        lines.append("rank 0 also stores all that is logged, which takes long with very many keys")
    return Cause(share, where or phase, lines)


def _slowest_function(excess: Excess, scale: float) -> _SlowFunction:
    """Returns the function in which the rank's host spends most beyond what is usual."""
    own = _line_shares(excess.own)
    usual = {where: share * scale for where, share in _line_shares(excess.usual).items()}
    more = {where: own.get(where, 0) - usual.get(where, 0) for where in {**own, **usual}}
    lines_of: dict[str, list[str]] = defaultdict(list)
    for where in more:
        lines_of[function_of(where)].append(where)
    lines = max(lines_of.values(), key=lambda lines: sum(map(more.__getitem__, lines)), default=[])
    where = max(lines, key=more.__getitem__, default="")
    return _SlowFunction(
        more=sum(more[line] for line in lines),
        usual=sum(usual.get(line, 0) for line in lines),
        where=where,
        in_line=own.get(where, 0),
        usual_in_line=usual.get(where, 0),
    )


def _runs_dry(excess: Excess, slow: _SlowFunction, step_seconds: float | None) -> bool:
    """Returns whether the rank's GPU runs out of work. If not, it hides whatever the host does."""
    dry = _more(excess, lambda answer: answer.drained)
    may_be_dry = dry >= _HARDLY_DRY or (step_seconds is not None and step_seconds < _SHORT_STEP)
    return dry >= _DRY or (may_be_dry and slow.more + slow.usual >= _STANDS_OUT * slow.usual)


def _elsewhere(excess: Excess, known: Circumstances, *, has_slowed: bool) -> Cause | None:
    """Returns the cause if the time goes where no line shows it: on the GPU, or inside a backward pass."""
    dry = _more(excess, lambda answer: answer.drained)
    if dry >= _HARDLY_DRY:
        # A host that waits for its GPU at each step leaves it idle during the work that other hosts hide.
        idle = min(_mean(excess.own, lambda answer: answer.working), dry + _UNSEEN_DRY)
        excess = excess._replace(share=excess.share - idle)
        if excess.share < SMALLEST_SHARE:
            return None
    phase = _longer_phase(excess, excess.share)
    clock = _low_clock(excess)
    is_confirmed = has_slowed or phase or clock
    if not (is_confirmed or _has_long_waits(excess, known.step_seconds)):
        return None
    if excess.own[-1].measure == "gpu":
        line = "the time goes on its GPU, which is slower or has more to do"
    else:
        line = "the time goes in its backward passes: look for other work on its node, or for larger batches"
    lines = [f"{line} (phase {phase!r})" if phase else line, clock]
    rounds = _ROUNDS if phase or clock or known.slowdown >= SMALLEST_SHARE else _ROUNDS_UNCONFIRMED
    return Cause(excess.share, phase, lines, is_upper_bound=True, rounds=rounds)


def _has_long_waits(excess: Excess, step_seconds: float | None) -> bool:
    """Returns whether the excess comes from so few collectives that overlap cannot have made much of it."""
    latest = excess.own[-1]
    operations = max(
        (use.operations for use in latest.groups.values() if use.carries == "collectives"), default=1
    )
    per_step = operations * step_seconds / latest.profile.seconds if step_seconds else 1
    return excess.share >= max(_CLEAR_EXCESS, _LONG_WAIT * per_step, _SCATTERS * excess.scatter)


def _low_clock(excess: Excess) -> str:
    """Returns a sentence if the GPU's clock was low in every round."""
    own = [answer.clock for answer in excess.own if answer.clock]
    usual = [answer.clock.megahertz for answer in excess.usual if answer.clock]
    if not (own and usual) or max(clock.megahertz for clock in own) >= _LOW_CLOCK * min(usual):
        return ""
    text = f"its GPU runs at {own[-1].megahertz} MHz, where {statistics.median_low(usual)} MHz is usual"
    return f"{text}, because of {own[-1].reasons}" if own[-1].reasons else text


def _longer_phase(excess: Excess, share: float) -> str | None:
    """Returns the phase that explains so large a share. Waiting makes only the peers' phases longer."""

    def more_in(name: str) -> float:
        def share_of(answer: DetailedProfile) -> float:
            total = answer.profile.phases.get(name)
            return total.seconds / answer.profile.seconds if total else 0.0

        return _more(excess, share_of, excess.scale or 1)

    # The host's clock says nothing about a GPU's work.
    has_gpu = excess.own[-1].measure != "thread"
    names = [
        name for name, total in excess.own[-1].profile.phases.items() if total.is_device_time or not has_gpu
    ]
    phase = max(names, key=more_in, default=None)
    return phase if phase is not None and more_in(phase) >= max(_EXPLAINS * share, HARMLESS_SHARE) else None


def _line_shares(answers: Sequence[DetailedProfile]) -> dict[str, float]:
    shares: dict[str, float] = defaultdict(float)
    for answer in answers:
        for where, share in answer.profile.code_lines.items():
            shares[where] += share / len(answers)
    return dict(shares)


def _more(excess: Excess, share_of: Callable[[DetailedProfile], float], scale: float = 1) -> float:
    """Returns by how much a share of the rank's time is above the usual one."""
    return _mean(excess.own, share_of) - _mean(excess.usual, share_of) * scale


def _mean(answers: Sequence[DetailedProfile], share_of: Callable[[DetailedProfile], float]) -> float:
    return statistics.fmean(map(share_of, answers))
