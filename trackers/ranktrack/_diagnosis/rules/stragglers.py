"""Finds the ranks that the others keep waiting for.

Five samples a second are enough to suspect a rank, but not to name it. So a suspicion makes all ranks sample
faster for a while, and only those fresh samples decide. Two such looks in a row must agree, since one may
fall on the end of an epoch.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._diagnosis.rules.wording import duration, ranks_on_hosts
from ranktrack._model.evidence import (
    RECURRING_PAUSES,
    BusyShare,
    DetailedProfile,
    Profile,
    ProfileRequest,
    RankState,
)
from ranktrack._model.records import Finding

SMALLEST_SHARE = 0.1
_GONE_BELOW = 0.05
_LOOK_SECONDS = 8.0
_LOOK_GAPS = 5
# In standard errors, beyond the largest that chance is expected to give among so many ranks.
_TO_SUSPECT = 0.9
_TO_NAME = 1.4
_NEAR_THE_WORST = 0.5
_FEWEST_SAMPLES = 150
_FIRST_REST = 15.0
_LONGEST_REST = 600.0
_SHORTEST_PHASE_WINDOW = 20.0


@dataclass
class _Look:
    request: ProfileRequest
    overdue_at: float
    suspects: frozenset[int]
    is_second: bool
    answers: dict[int, DetailedProfile] = field(default_factory=dict)


class _Rest(NamedTuple):
    """A time after a look, in which its suspect is not suspected again. Each is twice the one before."""

    until: float = 0.0
    seconds: float = 0.0


class StragglerRule:
    """Owns the look that is under way, and the finding that is open. Times are wall times."""

    def __init__(self) -> None:
        self.current: FindingUpdate | None = None
        self.share = 0.0
        """Of each step, that the ranks of `current` cost."""
        self._look: _Look | None = None
        self._looks = 0
        self._is_pipelined = False
        self._rests: dict[int, _Rest] = {}
        self._baseline: dict[int, DetailedProfile] | None = (
            None  # in a pipeline, the answers to the first look
        )
        self._reported: dict[tuple[int, ...], FindingUpdate] = {}

    def add(self, rank: int, answer: DetailedProfile) -> None:
        if self._look and self._look.request.look == answer.look:
            self._look.answers[rank] = answer

    def update(
        self, states: Sequence[RankState], now: float, delay: float
    ) -> list[FindingUpdate | ProfileRequest]:
        """`delay` is how long a request and its answer may take."""
        pulses = {s.rank: s.pulse for s in states if s.pulse and not (s.ending or s.is_silent)}
        gaps = [pulse.usual_gap for pulse in pulses.values() if pulse.usual_gap]
        if len(gaps) < 2:
            return []
        profiles = {rank: pulse.profile for rank, pulse in pulses.items() if pulse.profile}
        self._is_pipelined = any(pulse.is_pipelined for pulse in pulses.values())
        seconds = max(_LOOK_SECONDS, _LOOK_GAPS * statistics.median(gaps), 2 * delay)

        def look_at(suspects: frozenset[int], *, is_second: bool) -> list[FindingUpdate | ProfileRequest]:
            self._looks += 1
            request = ProfileRequest(self._looks, seconds, wants_group=self._lacks_baseline)
            self._look = _Look(request, now + seconds + 2 * delay, suspects, is_second)
            return [request]

        look = self._look
        if look:
            if len(look.answers) < len(pulses) and now < look.overdue_at:
                return []
            self._look = None
            reports, again = self._judge(look, states, now)
            return look_at(again, is_second=True) if again else [*reports]
        reports = self._judge_phases(profiles, states, now)
        if reports:
            return [*reports]
        suspects = self._suspects(profiles, now)
        return look_at(suspects, is_second=False) if suspects or self._lacks_baseline else []

    @property
    def _lacks_baseline(self) -> bool:
        return self._is_pipelined and self._baseline is None

    def _suspects(self, profiles: Profiles, now: float) -> frozenset[int]:
        """Those that may have become stragglers, or may have ceased to be."""
        found = self._leads(profiles, _GONE_BELOW)
        named = set(self._named)
        changed = (_significant(found, len(profiles), _TO_SUSPECT).keys() - named) | {
            rank
            for rank in named & profiles.keys()
            if rank not in found or found[rank].share < self.share / 2
        }
        if self._phase_leads(profiles, _GONE_BELOW).keys() & named:
            changed -= named
        # A rest is forgotten once its rank has gone unsuspected for a little longer than it lasted.
        self._rests = {
            r: rest for r, rest in self._rests.items() if now < rest.until + rest.seconds + _FIRST_REST
        }
        due = frozenset(rank for rank in changed if now >= self._rests.get(rank, _Rest()).until)
        return due | named if due & named else due

    def _judge(
        self, look: _Look, states: Sequence[RankState], now: float
    ) -> tuple[list[FindingUpdate], frozenset[int]]:
        """Also returns the ranks that call for a second look."""
        profiles = {rank: answer.profile for rank, answer in look.answers.items()}
        if not any(profile.steady.samples > _FEWEST_SAMPLES for profile in profiles.values()):
            return [], look.suspects if look.is_second else frozenset()  # the job was pausing meanwhile
        if look.request.wants_group:
            self._baseline = look.answers
        found = self._leads(profiles, _GONE_BELOW)
        clear = _significant(found, len(profiles), _TO_NAME)
        if not look.is_second and clear.keys() - set(self._named):
            return [], frozenset(clear)
        for rank in look.suspects:
            # One that is only just short of being named gets one more chance at once.
            rest = 0.1 if rank in found and rank not in self._rests else _FIRST_REST
            rest = min(max(rest, 2 * self._rests.get(rank, _Rest()).seconds), _LONGEST_REST)
            self._rests[rank] = _Rest(now + rest, rest)
        named = {rank: lead for rank, lead in clear.items() if rank in look.suspects}
        if named:
            worst = max(named, key=lambda rank: named[rank].share)
            share = named[worst].share
            function = slow_function(profiles[worst], named[worst])
            # Others that lose time in the same function need less proof, as on one slow node.
            ranks = [
                rank
                for rank, lead in sorted((found if function else named).items())
                if lead.share >= _NEAR_THE_WORST * share and slow_function(profiles[rank], lead) == function
            ]
            where, lines = explain(profiles, worst, named[worst])
            lines += [f"its GPU is slowed down: {why}"] if (why := look.answers[worst].throttled) else []
            return self._report(ranks, share, where, lines, states, now), frozenset()
        is_gone = look.suspects >= set(self._named) and not found.keys() & set(self._named)
        return self._resolve() if is_gone else [], frozenset()

    def _judge_phases(
        self, profiles: Profiles, states: Sequence[RankState], now: float
    ) -> list[FindingUpdate]:
        found = self._phase_leads(profiles, SMALLEST_SHARE)
        if not found or found.keys() & set(self._named):
            return []
        phase, worst = max(found.values(), key=lambda lead: lead[1])
        ranks = sorted(rank for rank, (_, share) in found.items() if share >= _NEAR_THE_WORST * worst)
        lines = [f"the time goes in the phase {phase!r}, on its GPU: check that GPU's clocks and temperature"]
        return self._report(ranks, worst, phase, lines, states, now)

    @property
    def _named(self) -> tuple[int, ...]:
        return self.current.finding.ranks if self.current else ()

    def _peer_groups(self, profiles: Profiles) -> list[Profiles]:
        """The ranks that run the same code. In a pipeline, those are the ones that share their gradients."""
        if not self._is_pipelined:
            return [profiles]
        groups: dict[str | int, dict[int, Profile]] = defaultdict(dict)
        for rank, answer in (self._baseline or {}).items():
            if rank in profiles:
                groups[answer.gradient_group or rank][rank] = profiles[rank]
        return list(groups.values())

    def _leads(self, profiles: Profiles, at_least: float) -> dict[int, Lead]:
        found: dict[int, Lead] = {}
        alone: dict[int, Profile] = {}
        for group in self._peer_groups(profiles):
            found |= over_peers(group, at_least)
            alone |= group if len(group) == 1 else {}
        baseline = {rank: self._baseline[rank].profile for rank in alone if self._baseline}
        return found | over_baseline(alone, baseline, at_least)

    def _phase_leads(self, profiles: Profiles, at_least: float) -> dict[int, tuple[str, float]]:
        timed = {rank: p for rank, p in profiles.items() if p.phases and p.seconds >= _SHORTEST_PHASE_WINDOW}
        groups = self._peer_groups(timed)
        return {r: lead for group in groups for r, lead in in_device_phases(group, at_least).items()}

    def _report(
        self,
        ranks: Sequence[int],
        share: float,
        where: str | None,
        lines: Sequence[str],
        states: Sequence[RankState],
        now: float,
    ) -> list[FindingUpdate]:
        self.share = share
        if tuple(ranks) == self._named:
            return []
        reports = self._resolve()
        pulses = [state.pulse for state in states if state.pulse]
        times = [pulse.step_seconds for pulse in pulses if pulse.step_seconds]
        step = max((pulse.step for pulse in pulses if pulse.step is not None), default=None)
        cost = f"{share:.0%} of each step"
        if times:
            usual = statistics.median(times)
            cost += f" ({duration(share * usual)} of {duration(usual)})"
        who = ranks_on_hosts(ranks, {state.rank: state.host for state in states})
        headline = f"the other ranks keep waiting for {who}, which costs {cost}"
        earlier = self._reported.get(tuple(ranks))
        finding = Finding(
            kind="straggler",
            ranks=tuple(ranks),
            step=step,
            where=where,
            text="\n  ".join([headline, *lines]),
            time=earlier.finding.time if earlier else now,
        )
        identity = "straggler", tuple(ranks)
        self.current = self._reported[tuple(ranks)] = FindingUpdate(
            finding, identity, identity, not earlier, now
        )
        for rank in ranks:
            self._rests.pop(rank, None)
        return [*reports, self.current]

    def _resolve(self) -> list[FindingUpdate]:
        report = self.current
        self.current = None
        return [report.as_resolved("it has caught up since")] if report else []


def _significant(found: Mapping[int, Lead], ranks: int, margin: float) -> dict[int, Lead]:
    errors = math.sqrt(2 * math.log(max(ranks, 2))) + margin
    return {
        rank: lead for rank, lead in found.items() if lead.share >= max(SMALLEST_SHARE, errors * lead.error)
    }


# MERGED from leads: Measures by how much of the time a rank is busier than it should be, while the others
# wait.


Profiles = Mapping[int, Profile]

_FEWEST_SAMPLES_TO_COMPARE = 25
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
    if any(profile.pauses >= RECURRING_PAUSES for profile in profiles.values()):
        with_pauses = _over_median(profiles, lambda profile: profile.busy, at_least)
        if with_pauses.keys() - {0} and 0 not in with_pauses:
            return leads | with_pauses
    return leads


def over_baseline(profiles: Profiles, baseline: Profiles, at_least: float) -> dict[int, Lead]:
    """For ranks that differ by design: those that have become busier, beside the others, than they were."""
    pairs = {r: (p.steady, baseline[r].steady) for r, p in profiles.items() if r in baseline}
    pairs = {
        rank: pair
        for rank, pair in pairs.items()
        if min(b.samples for b in pair) >= _FEWEST_SAMPLES_TO_COMPARE
    }
    totals = [sum(pair[side].share for pair in pairs.values()) for side in (0, 1)]
    variances = [sum(_variance(pair[side]) for pair in pairs.values()) for side in (0, 1)]
    leads = {}
    for rank, (now, then) in pairs.items():
        others_then = totals[1] - then.share
        if others_then > 0.02 and now.share > then.share:
            scale = (totals[0] - now.share) / others_then
            ratio = then.share / others_then
            of_others = variances[0] - _variance(now) + scale**2 * (variances[1] - _variance(then))
            error = math.sqrt(_variance(now) + scale**2 * _variance(then) + ratio**2 * of_others)
            share = now.share - scale * then.share
            if share >= at_least:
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


def _over_median(
    profiles: Profiles, pick: Callable[[Profile], BusyShare], at_least: float
) -> dict[int, Lead]:
    shares = {
        rank: busy for rank, p in profiles.items() if (busy := pick(p)).samples >= _FEWEST_SAMPLES_TO_COMPARE
    }
    if len(shares) < 2:
        return {}
    order = sorted(shares, key=lambda rank: shares[rank].share)
    middle = (len(order) - 1) // 2
    median = shares[order[middle]]
    ahead = [rank for rank in order[middle + 1 :] if shares[rank].share - median.share >= at_least]
    if not ahead:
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


def _variance(busy: BusyShare) -> float:
    return max(busy.share * (1 - busy.share), 0.09) / busy.samples


# MERGED from slow_places: Says where a straggler loses its time.


_EXPLAINS = 0.4  # a function or phase is named if it has this much of the lead


def _excess(own: Profile, lead: Lead) -> dict[str, float]:
    return {
        place: own.places.get(place, 0) - lead.usual.get(place, 0) for place in {*own.places, *lead.usual}
    }


def slow_function(own: Profile, lead: Lead) -> str | None:
    by_function: dict[str, float] = defaultdict(float)
    for place, share in _excess(own, lead).items():
        by_function[_function(place)] += share
    function = max(by_function, key=by_function.__getitem__, default=None)
    return function if function and by_function[function] >= _EXPLAINS * lead.share else None


def explain(profiles: Profiles, rank: int, lead: Lead) -> tuple[str | None, list[str]]:
    """The line in which the rank loses the time, and the evidence."""
    own = profiles[rank]
    where = None
    function = slow_function(own, lead)
    if function is None:
        lines = ["it is slower everywhere: look for other work on its node, or for larger batches"]
        lines += ["rank 0 also stores all that is logged, which takes long with very many keys"] * (rank == 0)
    else:
        excess = _excess(own, lead)
        where = max((place for place in excess if _function(place) == function), key=excess.__getitem__)
        usual = lead.usual.get(where, 0)
        lines = [f"it spends {own.places[where]:.0%} of its time in {where}, where {usual:.0%} is usual"]
    peer = min(profiles.values(), key=lambda profile: abs(profile.busy.share - (own.busy.share - lead.share)))
    longer = {n: t.seconds - peer.phases[n].seconds for n, t in own.phases.items() if n in peer.phases}
    phase = max(longer, key=longer.__getitem__, default=None)
    if phase is not None and longer[phase] >= _EXPLAINS * lead.share * own.seconds:
        lines[0] += f" (phase {phase!r})"
        where = where or phase
    return where, lines + [f"the others wait for it in {peer.waits_in}"] * bool(peer.waits_in)


def _function(place: str) -> str:
    """Without the line."""
    return f"{place.partition(':')[0]} {place.rpartition(' in ')[2]}"
