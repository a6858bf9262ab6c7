"""Finds out which ranks can be compared, and by how much one waits less than they do.

*Peers* are ranks that wait for each other and do the same job. All take equally long for a step, so one that
waits less than its peers works longer. That difference, as a share of the time, is its *excess*. A rank that
is late only because it waited for a third has none, whichever groups the wait came through.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ranktrack._model.profiles import DetailedProfile, HeldPauses, Profile

Round = Mapping[int, DetailedProfile]
"""This has each rank's answer to one request."""

SMALLEST_SHARE = 0.1
"""A straggler costs at least this share of each step."""
HARMLESS_SHARE = 0.05
"""An excess below this is none. The margin keeps a finding from coming and going."""
_FEWEST_OPERATIONS = 2
"""A group ties its ranks together if it has this many operations in one round."""
_FEWEST_SLICES = 3
"""A round says nothing about a rank that has fewer slices outside its pauses."""
_FEWEST_SAMPLES = 25
"""A heartbeat's busy share from fewer samples is too uncertain to compare."""
_MOST_USUAL_RANKS = 16
"""This many peers are enough to tell what is usual."""
_SMALLEST_SCATTER = 0.04
"""Slices that happen to agree better than this are not trusted more for it."""
_ERRORS_TO_SUSPECT = 0.9
"""A heartbeat's excess needs so many standard errors beyond the largest that chance gives among the ranks."""
_CHANCE_OF_PAUSES = 0.0005
"""Pauses count against some ranks if pauses that fall on any rank would favour so few only this rarely."""
_CHANCE_OF_REGULAR_PAUSES = 0.032
"""Less is asked if they come at regular times and no other rank has had one, which chance seldom gives."""


class Layout(NamedTuple):
    """Which ranks of a job are compared with each other."""

    peers: Sequence[Sequence[int]]
    """These are sets of peers. In a pipeline a rank may be in several, or in none."""
    has_stages: bool = False


class Excess(NamedTuple):
    """By how much of the time a rank waits less than it should, over the latest rounds that all show it."""

    share: float
    error: float
    """This is the standard error of the share."""
    own: Sequence[DetailedProfile]
    usual: Sequence[DetailedProfile]
    """These are its answers in those rounds, and those of healthy ranks like it."""
    scatter: float
    """This is the standard deviation of its peers' busy shares."""
    scale: float | None = None
    """This is set if `usual` is the rank's own past. The shares of that time shrink by this factor."""


def by_chance(rank_count: int) -> float:
    """Returns the largest of so many draws from a standard normal distribution, roughly."""
    return math.sqrt(2 * math.log(max(rank_count, 2)))


# Who is compared with whom


def find_layout(answers: Round, *, is_pipelined: bool) -> Layout:
    """Derives the peers from the groups that were in use."""
    members: dict[str, list[int]] = defaultdict(list)
    carries: dict[str, set[str]] = defaultdict(set)
    for rank, answer in answers.items():
        for name, use in answer.groups.items():
            members[name].append(rank)
            if use.operations >= _FEWEST_OPERATIONS:
                carries[name].add(use.carries)
    groups = {name: members[name] for name in carries if len(members[name]) > 1}

    if is_pipelined or any("sends" in carries[name] for name in groups):
        # A group that sends, or that has all ranks, reaches across stages. So does one that ties the first
        # stage to the last, which shows in that the other stages have no such group.
        peers = [
            ranks
            for name, ranks in groups.items()
            if carries[name] == {"collectives"} and len(ranks) < len(answers)
        ]
        is_for_all = len({rank for ranks in peers for rank in ranks}) == len(answers)
        return Layout(peers if is_for_all else [], has_stages=True)
    if not groups:  # The collectives are too rare to see, or are replayed by CUDA graphs.
        return Layout([[rank for rank, answer in answers.items() if answer.measure == "host"]])
    return Layout(_alike(list(groups.values())))


def _alike(groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """Returns the sets of ranks that these groups tie together, and whose groups have equal sizes."""
    groups_of: dict[int, list[int]] = defaultdict(list)
    for index, ranks in enumerate(groups):
        for rank in ranks:
            groups_of[rank].append(index)
    first_tied: dict[int, int] = {}
    for first in range(len(groups)):
        to_visit = [first]
        while to_visit:
            index = to_visit.pop()
            if index not in first_tied:
                first_tied[index] = first
                to_visit += {other for rank in groups[index] for other in groups_of[rank]}
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank, indices in groups_of.items():
        sizes = sorted(len(groups[index]) for index in indices)
        alike[(first_tied[indices[0]], *sizes)].append(rank)
    return [ranks for ranks in alike.values() if len(ranks) > 1]


def _usual_ranks(busy: Mapping[int, float], unmeasured: Sequence[float] = ()) -> list[int]:
    """Returns the median rank and a few below it, so that up to half of the ranks can be slow.

    `unmeasured` has the rough shares of further ranks. They count for the median, but are not returned.
    """
    median = statistics.median_low([*busy.values(), *unmeasured])
    order = sorted(busy, key=busy.__getitem__)
    middle = max(min(sum(share <= median for share in busy.values()), (len(order) + 1) // 2) - 1, 0)
    return order[min(len(order) // 3, middle) : middle + 1][-_MOST_USUAL_RANKS:]


# What the heartbeats show


def rough_excesses(profiles: Mapping[int, Profile], layout: Layout) -> tuple[dict[int, float], set[int]]:
    """Returns the excess of each rank that has peers, and the ranks whose excess is worth a survey."""
    excesses: dict[int, float] = {}
    doubted = set()
    errors = by_chance(len(profiles)) + _ERRORS_TO_SUSPECT
    for peers in layout.peers:
        steady = {rank: profiles[rank].steady for rank in peers if rank in profiles}
        busy = {rank: each.share for rank, each in steady.items() if each.samples >= _FEWEST_SAMPLES}
        if len(busy) < 2:
            continue
        usual = statistics.median_low(busy.values())
        # The median of n draws has about 1.6 / n of the variance of one.
        usual_variance = _variance(usual) * min(1, 1.6 / (len(busy) - 1))
        for rank, share in busy.items():
            excess = share - usual
            excesses[rank] = min(excess, excesses.get(rank, 1))
            variance = (_variance(share) + usual_variance) / steady[rank].samples
            if excess < SMALLEST_SHARE or excess < errors * math.sqrt(variance):
                doubted.add(rank)
    return excesses, excesses.keys() - doubted


def _variance(share: float) -> float:
    """Returns the variance of one sample. A share near 0 or 1 is trusted no more than one of 10%."""
    return max(share * (1 - share), 0.09)


def pausing_ranks(profiles: Mapping[int, Profile], layout: Layout) -> dict[int, HeldPauses]:
    """Returns the ranks that keep pausing in a way that their peers do not."""
    held = {rank: profile.held for rank, profile in profiles.items() if profile.held}
    found: dict[int, HeldPauses] = {}
    for kind in {each.kind for each in held.values() if each.share >= SMALLEST_SHARE}:
        alike = {rank: each for rank, each in held.items() if each.kind == kind}
        # Rank 0, and any rank that joins it, evaluates and saves checkpoints by design.
        if kind != "gc" and 0 in alike and 2 * alike[0].count >= max(each.count for each in alike.values()):
            continue
        pausing = _most_pausing(alike)
        peers = {peer for ranks in layout.peers if not pausing.keys().isdisjoint(ranks) for peer in ranks}
        # Any rank of a pipeline collects garbage, but a function may belong to one stage.
        rank_count = len(profiles) if layout.has_stages and kind in ("gc", "gil") else len(peers)
        if peers >= pausing.keys() and _is_beyond_chance(pausing, alike, rank_count):
            found |= pausing

    # A rank that held the GIL may have been waiting, so it is named only if no other can be the cause.
    for rank in [rank for rank, each in found.items() if each.cause == "gil"]:
        if any(other != rank and each.share >= found[rank].share / 2 for other, each in held.items()):
            del found[rank]
    return found


def _most_pausing(held: Mapping[int, HeldPauses]) -> dict[int, HeldPauses]:
    most = max(each.count for each in held.values())
    return {
        rank: each for rank, each in held.items() if each.share >= SMALLEST_SHARE and each.count > most / 2
    }


def _is_beyond_chance(
    pausing: Mapping[int, HeldPauses], held: Mapping[int, HeldPauses], rank_count: int
) -> bool:
    """Returns whether these ranks have had so many of all the pauses that they cannot fall on any rank."""
    theirs = sum(each.count for each in pausing.values())
    total = sum(each.count for each in held.values())
    if not 0 < len(pausing) <= rank_count / 2 or theirs < 0.8 * total:
        return False
    # This bounds the chance that any set of so many ranks gets so many of the pauses, as a logarithm.
    chance = math.log(math.comb(rank_count, len(pausing)) * math.comb(total, theirs))
    chance += theirs * math.log(len(pausing) / rank_count)
    is_regular = theirs == total and all(each.is_regular for each in pausing.values())
    return chance <= math.log(_CHANCE_OF_REGULAR_PAUSES if is_regular else _CHANCE_OF_PAUSES)


# What a survey shows


def busy_shares(answers: Round) -> dict[int, float]:
    """Returns the mean of the slices of each rank that has enough of them."""
    known = {rank: _known(answer.slices) for rank, answer in answers.items()}
    return {
        rank: sum(slices) / len(slices) for rank, slices in known.items() if len(slices) >= _FEWEST_SLICES
    }


def excesses_over_peers(rounds: Sequence[Round], layout: Layout) -> dict[int, Excess]:
    """Returns the ranks that have an excess in each of their sets of peers, with the smallest of those."""
    latest = busy_shares(rounds[-1])
    excesses: dict[int, Excess] = {}
    cleared: set[int] = set()
    for peers in layout.peers:
        busy = {rank: latest[rank] for rank in peers if rank in latest}
        # Those that wait for a straggler often do so with the GIL held, and then have too few slices.
        rough = [rounds[-1][rank].profile.busy for rank in peers if rank in rounds[-1] and rank not in busy]
        unmeasured = [each.share for each in rough if each.samples >= _FEWEST_SAMPLES]
        found = _excesses_among(busy, _usual_ranks(busy, unmeasured), rounds) if len(busy) > 1 else {}
        cleared.update(rank for rank in peers if rank not in found)
        for rank, excess in found.items():
            if rank not in excesses or excess.share < excesses[rank].share:
                excesses[rank] = excess
    return {rank: excess for rank, excess in excesses.items() if rank not in cleared}


def _excesses_among(
    busy: Mapping[int, float], usual_ranks: Sequence[int], rounds: Sequence[Round]
) -> dict[int, Excess]:
    busier = [rank for rank in busy if busy[rank] - busy[usual_ranks[-1]] >= HARMLESS_SHARE]
    if not busier:
        return {}
    usual = [[answers[rank] for rank in usual_ranks if rank in answers] for answers in rounds]
    usual_slices = [_mean_slices(answers) for answers in usual]
    total = sum(busy.values())
    squares = sum(share * share for share in busy.values())

    excesses = {}
    for rank in busier:
        differences, own = _latest_differences(rank, rounds, usual_slices)
        if own:
            others = len(busy) - 1
            variance = (squares - busy[rank] ** 2) / others - ((total - busy[rank]) / others) ** 2
            excesses[rank] = Excess(
                share=statistics.fmean(differences),
                error=_standard_error(differences),
                own=own,
                usual=[answer for answers in usual[-len(own) :] for answer in answers],
                scatter=math.sqrt(max(variance, 0)),
            )
    return excesses


def excesses_over_past(rounds: Sequence[Round], past: Round) -> dict[int, Excess]:
    """Returns the ranks whose busy share has grown against the others', for stages that differ by design."""
    now = busy_shares(rounds[-1])
    then = busy_shares(past)
    growth = {rank: now[rank] / then[rank] for rank in now if then.get(rank, 0) >= SMALLEST_SHARE}
    if len(growth) < 2:
        return {}
    usual_ranks = _usual_ranks(growth)
    scale = statistics.fmean(growth[rank] for rank in usual_ranks)
    usual_then = statistics.fmean(then[rank] for rank in usual_ranks)
    usual_slices = [
        _mean_slices([each[rank] for rank in usual_ranks if rank in each]) for each in (*rounds, past)
    ]

    excesses = {}
    for rank in growth:
        if rank in usual_ranks or now[rank] - scale * then[rank] < HARMLESS_SHARE:
            continue
        ratio = then[rank] / usual_then
        *expected, expected_then = [[share and ratio * share for share in slices] for slices in usual_slices]
        differences, own = _latest_differences(rank, rounds, expected)
        noise_then = _differences(past[rank].slices, expected_then)
        if own and len(noise_then) >= _FEWEST_SLICES:
            error = math.hypot(_standard_error(differences), scale * _standard_error(noise_then))
            excesses[rank] = Excess(statistics.fmean(differences), error, own, [past[rank]], 0, scale)
    return excesses


def _latest_differences(
    rank: int, rounds: Sequence[Round], expected: Sequence[Sequence[float | None]]
) -> tuple[list[float], list[DetailedProfile]]:
    """Returns by how much each slice is above what was expected, since the last round without excess."""
    differences: list[float] = []
    own: list[DetailedProfile] = []
    for answers, slices in zip(reversed(rounds), reversed(expected), strict=True):
        of_round = _differences(answers[rank].slices, slices) if rank in answers else []
        if len(of_round) < _FEWEST_SLICES or statistics.fmean(of_round) < HARMLESS_SHARE:
            break
        differences += of_round
        own.insert(0, answers[rank])
    return differences, own


def _mean_slices(answers: Sequence[DetailedProfile]) -> list[float | None]:
    columns = map(_known, zip(*(answer.slices for answer in answers), strict=True))
    return [statistics.fmean(known) if 2 * len(known) > len(answers) else None for known in columns]


def _differences(own: Sequence[float | None], usual: Sequence[float | None]) -> list[float]:
    pairs = zip(own, usual, strict=False)
    return [share - other for share, other in pairs if share is not None and other is not None]


def _known(slices: Iterable[float | None]) -> list[float]:
    return [share for share in slices if share is not None]


def _standard_error(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    variance = sum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return math.sqrt(max(variance, _SMALLEST_SCATTER**2) / len(values))
