"""Finds waiting that is no one rank's fault: load that moves between the ranks, and unbalanced stages."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ranktrack._diagnosis.rules.stragglers.peers import HARMLESS_SHARE, Layout, Round, busy_shares
from ranktrack._diagnosis.rules.wording import paragraph, some_ranks
from ranktrack._model.profiles import GroupUse

_POLL = 0.1
"""torch looks this often at what a GPU has started and completed."""
_RESOLUTION = {"thread": 0.04, "gpu": 1.5 * _POLL}
"""Sampling alone can make two equal times differ by this many seconds."""
_MOSTLY = 0.5
"""Garbage collections are given as the cause if they explain this share of the waiting."""


class Imbalance(NamedTuple):
    kind: str
    share: float
    """Perfect balance would save this share of the time."""
    text: str


def find_imbalance(rounds: Sequence[Round], layout: Layout) -> Imbalance | None:
    """Returns the costlier of the two kinds, if either can be measured."""
    found = [_moving_load(rounds, layout), _unbalanced_stages(rounds) if layout.has_stages else None]
    return max(filter(None, found), key=lambda imbalance: imbalance.share, default=None)


def _unbalanced_stages(rounds: Sequence[Round]) -> Imbalance | None:
    by_round = [busy_shares(answers) for answers in rounds]
    ranks = [rank for rank, answer in rounds[-1].items() if answer.measure in _RESOLUTION]
    if len(ranks) < len(rounds[-1]) or not all(rank in shares for shares in by_round for rank in ranks):
        return None
    busy = {rank: sum(shares[rank] for shares in by_round) / len(rounds) for rank in ranks}
    most = max(busy.values())
    least = min(busy.values())
    heavy = [rank for rank in ranks if busy[rank] > most - HARMLESS_SHARE]
    light = [rank for rank in ranks if busy[rank] < least + HARMLESS_SHARE]
    share = statistics.fmean(busy[rank] for rank in heavy) - statistics.fmean(busy.values())
    text = paragraph(
        f"the pipeline's stages are unbalanced, which costs about {share:.0%} of each step",
        f"the share of the time without waiting is {most:.0%} on {some_ranks(heavy)}, "
        f"but {least:.0%} on {some_ranks(light)}",
    )
    return Imbalance("stages", share, text)


def _moving_load(rounds: Sequence[Round], layout: Layout) -> Imbalance | None:
    """Compares peers' work between two collectives. Each loses the time that the last one needs more."""
    lost: dict[tuple[str, int], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    last: dict[tuple[str, int], Counter[int]] = defaultdict(Counter)
    for answers in rounds:
        for key, uses in _comparable_uses(answers, layout).items():
            for work in _uneven_work(uses, answers):
                latest_rank = max(work, key=work.__getitem__)
                last[key][latest_rank] += 1
                for rank, seconds in work.items():
                    lost[key][rank] += work[latest_rank] - seconds
    if not lost:
        return None

    # What even the slowest rank has lost cannot be due to any one rank.
    key = max(lost, key=lambda key: min(lost[key].values()))
    seconds = sum(next(iter(answers.values())).profile.seconds for answers in rounds)
    share = min(lost[key].values()) / seconds
    collecting = sum(each[rank].collecting for each in rounds for rank in lost[key] if rank in each) / len(
        rounds
    )
    if collecting >= _MOSTLY * share:
        cause = (
            "they collect garbage at different times: call gc.disable(), and gc.collect() at the same steps"
        )
    else:
        cause = "look for work that differs from step to step, such as sequences of uneven lengths"
    text = paragraph(
        f"the load moves between the ranks, which costs at least {share:.0%} of each step",
        f"{len(last[key])} different ranks were the last to arrive at {last[key].total()} collectives",
        cause,
    )
    return Imbalance("load", share, text)


def _comparable_uses(answers: Round, layout: Layout) -> dict[tuple[str, int], dict[int, GroupUse]]:
    """Returns what peers did in each group that they share, if they have sent the detail."""
    uses: dict[tuple[str, int], dict[int, GroupUse]] = defaultdict(dict)
    for peers in layout.peers:
        first = min(peers, default=0)
        for rank in peers:
            if rank in answers and answers[rank].measure in _RESOLUTION:
                for name, use in answers[rank].groups.items():
                    if use.work is not None:
                        uses[name, first][rank] = use
    return {key: of_group for key, of_group in uses.items() if len(of_group) > 1}


def _uneven_work(uses: Mapping[int, GroupUse], answers: Round) -> Iterator[dict[int, float]]:
    """Gives the ranks' work before each collective for which it differs by more than sampling explains."""
    rank, use = next(iter(uses.items()))
    answer = answers[rank]
    # The rank's other groups cut that work into pieces, each with its own error.
    operations = sum(each.operations for each in answer.groups.values())
    resolution = _RESOLUTION[answer.measure] * (operations / use.operations) ** 0.5
    if answer.measure == "gpu" and use.operations > answer.profile.seconds / _POLL:
        resolution += _POLL  # A poll sees several collectives complete, and the last gets the time of all.
    first = max(use.first for use in uses.values())
    last = min(use.last for use in uses.values())
    all_work = {rank: use.work or {} for rank, use in uses.items()}
    for number in {number for work in all_work.values() for number in work if first < number < last}:
        work = {rank: of_rank.get(number, 0.0) for rank, of_rank in all_work.items()}
        if max(work.values()) - min(work.values()) > resolution:
            yield work
