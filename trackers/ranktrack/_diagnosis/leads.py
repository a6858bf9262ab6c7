"""Measures by how much of the time a rank is busier than it should be, while the others wait."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ranktrack._diagnosis.profiles import RECURRING
from ranktrack._model.evidence import Busy, Profile

Profiles = Mapping[int, Profile]

_FEWEST_SAMPLES = 25
_MOST_PEERS = 16  # enough to tell what is usual
_FEWEST_USES = 10


class Lead(NamedTuple):
    share: float
    """Of the time, and so of each step."""
    error: float
    """The standard error of that."""
    usual: Mapping[str, float]
    """The shares of the places where a rank like it works."""


def over_peers(profiles: Profiles, at_least: float) -> dict[int, Lead]:
    """The ranks that are `at_least` busier than the median of these, which all run the same code.

    Pauses count only if they keep coming back, and not on rank 0: there they are evaluations and checkpoints.
    """
    leads = _over_median(profiles, lambda profile: profile.steady, at_least)
    if any(profile.pauses >= RECURRING for profile in profiles.values()):
        with_pauses = _over_median(profiles, lambda profile: profile.busy, at_least)
        if with_pauses.keys() - {0} and 0 not in with_pauses:
            return leads | with_pauses
    return leads


def over_baseline(profiles: Profiles, baseline: Profiles, at_least: float) -> dict[int, Lead]:
    """For ranks that differ by design: those that have become busier, beside the others, than they were."""
    pairs = {r: (p.steady, baseline[r].steady) for r, p in profiles.items() if r in baseline}
    pairs = {rank: pair for rank, pair in pairs.items() if min(b.samples for b in pair) >= _FEWEST_SAMPLES}
    totals = [sum(pair[side].share for pair in pairs.values()) for side in (0, 1)]
    variances = [sum(_variance(pair[side]) for pair in pairs.values()) for side in (0, 1)]
    leads = {}
    for rank, (now, then) in pairs.items():
        if (others_then := totals[1] - then.share) > 0.02 and now.share > then.share:
            scale, ratio = (totals[0] - now.share) / others_then, then.share / others_then
            of_others = variances[0] - _variance(now) + scale**2 * (variances[1] - _variance(then))
            error = math.sqrt(_variance(now) + scale**2 * _variance(then) + ratio**2 * of_others)
            if (share := now.share - scale * then.share) >= at_least:
                leads[rank] = Lead(share, error, {p: scale * s for p, s in baseline[rank].places.items()})
    return leads


def in_device_phases(profiles: Profiles, at_least: float) -> dict[int, tuple[str, float]]:
    """A slow GPU shows only in its phases. Those with collectives say nothing: they include the waiting."""
    shares: dict[str, dict[int, float]] = defaultdict(dict)
    unfit = set()
    for rank, profile in profiles.items():
        for name, total in profile.phases.items():
            if total.has_collectives or not total.is_device_time:
                unfit.add(name)
            elif total.count >= _FEWEST_USES:
                shares[name][rank] = total.seconds / profile.seconds
    found: dict[int, tuple[str, float]] = {}
    for name in shares.keys() - unfit:
        usual = statistics.median_low(shares[name].values())
        for rank, share in shares[name].items():
            if share - usual >= max(at_least, found.get(rank, ("", 0))[1]):
                found[rank] = name, share - usual
    return found


def _over_median(profiles: Profiles, pick: Callable[[Profile], Busy], at_least: float) -> dict[int, Lead]:
    shares = {rank: busy for rank, p in profiles.items() if (busy := pick(p)).samples >= _FEWEST_SAMPLES}
    if len(shares) < 2:
        return {}
    order = sorted(shares, key=lambda rank: shares[rank].share)
    middle = (len(order) - 1) // 2
    median = shares[order[middle]]
    if not (ahead := [rank for rank in order[middle + 1 :] if shares[rank].share - median.share >= at_least]):
        return {}
    peers = order[max(0, middle + 1 - _MOST_PEERS) : middle + 1]
    usual: dict[str, float] = defaultdict(float)
    for rank in peers:
        for place, share in profiles[rank].places.items():
            usual[place] += share / len(peers)
    of_median = _variance(median) * min(1, 1.6 / (len(order) - 1))
    return {
        rank: Lead(shares[rank].share - median.share, math.sqrt(_variance(shares[rank]) + of_median), usual)
        for rank in ahead
    }


def _variance(busy: Busy) -> float:
    return max(busy.share * (1 - busy.share), 0.09) / busy.samples
