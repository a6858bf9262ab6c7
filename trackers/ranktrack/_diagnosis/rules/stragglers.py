"""Finds the ranks that the others keep waiting for.

A straggler works for a larger share of the time than its peers, who wait instead. That difference is its
*excess*, and is also the share of each step that it costs. A slow GPU is invisible to Python's stacks, so it
is found by the phases that the user times.

The five samples a second behind a heartbeat are enough to suspect a rank, but not to name it. So a suspicion
starts a *survey*, in which all ranks sample faster for a while, and only those fresh samples decide. Two
surveys in a row must agree, since one may fall on the end of an epoch.

`StragglerRule` runs the surveys. The functions after it measure an excess, and then say where it is spent.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState, Rule
from ranktrack._diagnosis.rules.wording import duration, paragraph, ranks_on_hosts
from ranktrack._model.profiles import RECURRING_PAUSES, BusyShare, DetailedProfile, Profile, ProfileRequest
from ranktrack._model.records import Finding

_Profiles = Mapping[int, Profile]

_SMALLEST_SHARE = 0.1
"""A straggler costs at least this share of each step."""
_CAUGHT_UP_BELOW = 0.05
"""It has caught up below this share. The margin keeps a finding from coming and going."""
_ERRORS_TO_SUSPECT = 0.9
_ERRORS_TO_NAME = 1.4
"""An excess needs so many standard errors beyond the largest that chance gives among that many ranks."""
_NEAR_THE_WORST = 0.5
"""Other ranks are named with the worst one if they have this share of its excess."""
_SURVEY_SECONDS = 8.0
_SURVEY_GAPS = 5
"""A survey lasts at least so many seconds and so many usual gaps, so that it covers several steps."""
_FEWEST_SURVEY_SAMPLES = 150
"""If no rank has more samples than this outside its pauses, the survey fell on a pause of the job."""
_SHORTEST_COOLDOWN = 0.1
_FIRST_COOLDOWN = 15.0
_LONGEST_COOLDOWN = 600.0
"""These bound the time after a survey in which its suspect starts no other, since surveys cost CPU time."""

_FEWEST_SAMPLES_TO_COMPARE = 25
"""A busy share from fewer samples is too uncertain to compare."""
_MOST_PEERS = 16
"""The profiles of this many peers are enough to tell which lines are usual."""
_SHORTEST_PHASE_WINDOW = 20.0
_FEWEST_PHASE_USES = 10
"""Phases are compared only over so many seconds and uses, since no survey confirms what they show."""
_EXPLAINS = 0.4
"""A function or a phase is named if it accounts for this share of the excess."""


class _Excess(NamedTuple):
    """By how much of the time a rank is busier than it should be."""

    share: float
    error: float
    """This is the standard error of the share."""
    usual_lines: Mapping[str, float]
    """This has the share of the time that a healthy rank like it spends in each line."""


class _PhaseExcess(NamedTuple):
    """By how much of the time a rank's GPU is longer in one phase than its peers' are."""

    phase: str
    share: float


@dataclass
class _Survey:
    request: ProfileRequest
    overdue_at: float
    suspects: frozenset[int]
    is_second: bool
    answers: dict[int, DetailedProfile] = field(default_factory=dict)


class _Cooldown(NamedTuple):
    """A time after a survey, in which its suspect is not suspected again. Each is twice the one before."""

    until: float = 0.0
    seconds: float = 0.0


class StragglerRule(Rule):
    """Owns the survey that is under way, and the finding that is open. Its times are wall times."""

    subscribes_to = (DetailedProfile,)

    def __init__(self) -> None:
        self.current: FindingUpdate | None = None
        self.share = 0.0
        """The ranks of `current` cost this share of each step."""
        self._survey: _Survey | None = None
        self._survey_count = 0
        self._cooldowns: dict[int, _Cooldown] = {}
        self._is_pipelined = False
        self._baseline: dict[int, DetailedProfile] | None = None
        """In a pipeline, this has the answers to the first survey, which is held without any suspicion."""
        self._reported: dict[tuple[int, ...], FindingUpdate] = {}

    def add(self, rank: int, message: DetailedProfile, now: float) -> None:
        if self._survey and self._survey.request.number == message.number:
            self._survey.answers[rank] = message

    def check(self, job: JobState) -> Sequence[FindingUpdate | ProfileRequest]:
        heartbeats = {
            state.rank: state.heartbeat
            for state in job.states
            if state.heartbeat and not (state.ending or state.is_silent)
        }
        gaps = [heartbeat.usual_gap for heartbeat in heartbeats.values() if heartbeat.usual_gap]
        if job.has_failed or len(gaps) < 2:
            return []
        self._is_pipelined = any(heartbeat.is_pipelined for heartbeat in heartbeats.values())

        survey = self._survey
        if survey:
            if len(survey.answers) < len(heartbeats) and job.wall_time < survey.overdue_at:
                return []
            self._survey = None
            updates, to_confirm = self._evaluate(survey, job)
            return [self._start_survey(to_confirm, gaps, job, is_second=True)] if to_confirm else updates

        profiles = {rank: heartbeat.profile for rank, heartbeat in heartbeats.items() if heartbeat.profile}
        updates = self._check_phases(profiles, job)
        if updates:
            return updates
        suspects = self._suspects(profiles, job.wall_time)
        if suspects or self._lacks_baseline:
            return [self._start_survey(suspects, gaps, job, is_second=False)]
        return []

    @property
    def _named(self) -> frozenset[int]:
        return frozenset(self.current.finding.ranks if self.current else ())

    @property
    def _lacks_baseline(self) -> bool:
        return self._is_pipelined and self._baseline is None

    def _suspects(self, profiles: _Profiles, now: float) -> frozenset[int]:
        """Returns the ranks that are worth a survey: they may have become stragglers, or ceased to be."""
        excesses = self._excesses(profiles)
        named = self._named
        changed = _significant(excesses, len(profiles), _ERRORS_TO_SUSPECT).keys() - named
        if not self._phase_excesses(profiles, _CAUGHT_UP_BELOW).keys() & named:
            for rank in named & profiles.keys():
                if rank not in excesses or excesses[rank].share < self.share / 2:
                    changed.add(rank)
        # A cooldown is forgotten once its rank has gone unsuspected for a little longer than it lasted.
        self._cooldowns = {
            rank: cooldown
            for rank, cooldown in self._cooldowns.items()
            if now < cooldown.until + cooldown.seconds + _FIRST_COOLDOWN
        }
        due = frozenset(rank for rank in changed if now >= self._cooldowns.get(rank, _Cooldown()).until)
        return due | named if due & named else due  # The ranks of one finding are judged together.

    def _start_survey(
        self, suspects: frozenset[int], gaps: Sequence[float], job: JobState, *, is_second: bool
    ) -> ProfileRequest:
        round_trip = 2 * job.message_delay
        seconds = max(_SURVEY_SECONDS, _SURVEY_GAPS * statistics.median(gaps), round_trip)
        self._survey_count += 1
        request = ProfileRequest(self._survey_count, seconds, wants_group=self._lacks_baseline)
        self._survey = _Survey(request, job.wall_time + seconds + round_trip, suspects, is_second)
        return request

    def _evaluate(self, survey: _Survey, job: JobState) -> tuple[list[FindingUpdate], frozenset[int]]:
        """Returns what a survey has shown, and the ranks that a second survey must confirm."""
        nobody: frozenset[int] = frozenset()
        profiles = {rank: answer.profile for rank, answer in survey.answers.items()}
        if not any(profile.steady.samples > _FEWEST_SURVEY_SAMPLES for profile in profiles.values()):
            return [], survey.suspects if survey.is_second else nobody
        if survey.request.wants_group:
            self._baseline = survey.answers
        excesses = self._excesses(profiles)
        significant = _significant(excesses, len(profiles), _ERRORS_TO_NAME)
        if not survey.is_second and significant.keys() - self._named:
            return [], frozenset(significant)

        for rank in survey.suspects:
            self._cool_down(rank, job.wall_time, was_close=rank in excesses)
        confirmed = {rank: excess for rank, excess in significant.items() if rank in survey.suspects}
        if confirmed:
            return self._report_confirmed(survey, confirmed, excesses, job), nobody
        has_caught_up = survey.suspects >= self._named and not excesses.keys() & self._named
        return self._resolve() if has_caught_up else [], nobody

    def _cool_down(self, rank: int, now: float, *, was_close: bool) -> None:
        if rank in self._cooldowns:
            seconds = min(max(_FIRST_COOLDOWN, 2 * self._cooldowns[rank].seconds), _LONGEST_COOLDOWN)
        else:  # A rank that fell just short of being named gets one more survey at once.
            seconds = _SHORTEST_COOLDOWN if was_close else _FIRST_COOLDOWN
        self._cooldowns[rank] = _Cooldown(now + seconds, seconds)

    def _report_confirmed(
        self, survey: _Survey, confirmed: dict[int, _Excess], excesses: dict[int, _Excess], job: JobState
    ) -> list[FindingUpdate]:
        """Reports the worst of the confirmed ranks, together with those that are slow in the same way."""
        profiles = {rank: answer.profile for rank, answer in survey.answers.items()}
        worst = max(confirmed, key=lambda rank: confirmed[rank].share)
        share = confirmed[worst].share
        function = _slow_function(profiles[worst], confirmed[worst])
        # Other ranks that lose time in the same function need less proof, as on one slow node.
        candidates = excesses if function else confirmed
        ranks = [
            rank
            for rank, excess in sorted(candidates.items())
            if excess.share >= _NEAR_THE_WORST * share and _slow_function(profiles[rank], excess) == function
        ]
        where, lines = _explain(profiles, worst, confirmed[worst])
        throttled = survey.answers[worst].throttled
        if throttled:
            lines.append(f"its GPU is slowed down: {throttled}")
        return self._report(tuple(ranks), share, where, lines, job)

    def _check_phases(self, profiles: _Profiles, job: JobState) -> list[FindingUpdate]:
        """Names the ranks whose GPUs are slow. Phases are timed exactly, so this needs no survey."""
        excesses = self._phase_excesses(profiles, _SMALLEST_SHARE)
        if not excesses or excesses.keys() & self._named:
            return []
        phase, worst = max(excesses.values(), key=lambda excess: excess.share)
        ranks = sorted(rank for rank, excess in excesses.items() if excess.share >= _NEAR_THE_WORST * worst)
        lines = [f"the time goes in the phase {phase!r}, on its GPU: check that GPU's clocks and temperature"]
        return self._report(tuple(ranks), worst, phase, lines, job)

    def _peer_groups(self, profiles: _Profiles) -> list[_Profiles]:
        """Groups the ranks that run the same code. In a pipeline, those are the ones that share gradients."""
        if not self._is_pipelined:
            return [profiles]
        groups: dict[str | int, dict[int, Profile]] = defaultdict(dict)
        for rank, answer in (self._baseline or {}).items():
            if rank in profiles:
                groups[answer.gradient_group or rank][rank] = profiles[rank]
        return list(groups.values())

    def _excesses(self, profiles: _Profiles) -> dict[int, _Excess]:
        """Compares each rank with its peers, or with its own past if it has none."""
        excesses: dict[int, _Excess] = {}
        alone: dict[int, Profile] = {}
        for group in self._peer_groups(profiles):
            excesses |= _excess_over_peers(group)
            if len(group) == 1:
                alone.update(group)
        baseline = {rank: self._baseline[rank].profile for rank in alone if self._baseline}
        return excesses | _excess_over_baseline(alone, baseline)

    def _phase_excesses(self, profiles: _Profiles, at_least: float) -> dict[int, _PhaseExcess]:
        timed = {
            rank: profile
            for rank, profile in profiles.items()
            if profile.phases and profile.seconds >= _SHORTEST_PHASE_WINDOW
        }
        excesses: dict[int, _PhaseExcess] = {}
        for group in self._peer_groups(timed):
            excesses |= _excess_in_gpu_phases(group, at_least)
        return excesses

    def _report(
        self, ranks: tuple[int, ...], share: float, where: str | None, lines: Sequence[str], job: JobState
    ) -> list[FindingUpdate]:
        """Makes `ranks` the current stragglers, in place of any others. Each set of ranks alerts once."""
        self.share = share
        if frozenset(ranks) == self._named:
            return []
        updates = self._resolve()
        heartbeats = [state.heartbeat for state in job.states if state.heartbeat]
        step_times = [heartbeat.step_seconds for heartbeat in heartbeats if heartbeat.step_seconds]
        cost = f"{share:.0%} of each step"
        if step_times:
            usual = statistics.median(step_times)
            cost += f" ({duration(share * usual)} of {duration(usual)})"
        who = ranks_on_hosts(ranks, {state.rank: state.host for state in job.states})
        earlier = self._reported.get(ranks)
        finding = Finding(
            kind="straggler",
            ranks=ranks,
            step=max(
                (heartbeat.step for heartbeat in heartbeats if heartbeat.step is not None), default=None
            ),
            where=where,
            text=paragraph(f"the other ranks keep waiting for {who}, which costs {cost}", *lines),
            time=earlier.finding.time if earlier else job.wall_time,
        )
        identity = "straggler", ranks
        self.current = FindingUpdate(finding, identity, identity, alerts=not earlier, began=job.wall_time)
        self._reported[ranks] = self.current
        for rank in ranks:
            self._cooldowns.pop(rank, None)
        return [*updates, self.current]

    def _resolve(self) -> list[FindingUpdate]:
        updates = [self.current.as_resolved("it has caught up since")] if self.current else []
        self.current = None
        return updates


# The next functions measure by how much a rank is busier than it should be.


def _significant(excesses: Mapping[int, _Excess], rank_count: int, margin: float) -> dict[int, _Excess]:
    """Returns the excesses that are large enough to matter, and too large to be chance."""
    by_chance = math.sqrt(2 * math.log(max(rank_count, 2)))  # The largest of so many normal draws is this.
    return {
        rank: excess
        for rank, excess in excesses.items()
        if excess.share >= max(_SMALLEST_SHARE, (by_chance + margin) * excess.error)
    }


def _excess_over_peers(profiles: _Profiles) -> dict[int, _Excess]:
    """Returns the ranks that are busier than the median of these, which all run the same code.

    Pauses count only if they keep coming back, and not on rank 0: there they are evaluations and checkpoints.
    """
    excesses = _excess_over_median(profiles, lambda profile: profile.steady)
    if any(profile.pauses >= RECURRING_PAUSES for profile in profiles.values()):
        with_pauses = _excess_over_median(profiles, lambda profile: profile.busy)
        if 0 not in with_pauses:
            excesses |= with_pauses
    return excesses


def _excess_over_median(profiles: _Profiles, measure: Callable[[Profile], BusyShare]) -> dict[int, _Excess]:
    """Returns the ranks whose busy share, by `measure`, is noticeably above the median rank's."""
    busy = {
        rank: measure(profile)
        for rank, profile in profiles.items()
        if measure(profile).samples >= _FEWEST_SAMPLES_TO_COMPARE
    }
    if len(busy) < 2:
        return {}
    order = sorted(busy, key=lambda rank: busy[rank].share)
    middle = (len(order) - 1) // 2
    median = busy[order[middle]]
    busier = [rank for rank in order[middle + 1 :] if busy[rank].share - median.share >= _CAUGHT_UP_BELOW]
    if not busier:
        return {}

    peers = order[max(0, middle + 1 - _MOST_PEERS) : middle + 1]
    usual_lines: dict[str, float] = defaultdict(float)
    for rank in peers:
        for where, share in profiles[rank].code_lines.items():
            usual_lines[where] += share / len(peers)
    # The median of n draws has about 1.6 / n of the variance of one.
    median_variance = _variance(median) * min(1, 1.6 / (len(order) - 1))
    excesses = {}
    for rank in busier:
        error = math.sqrt(_variance(busy[rank]) + median_variance)
        excesses[rank] = _Excess(busy[rank].share - median.share, error, usual_lines)
    return excesses


def _excess_over_baseline(profiles: _Profiles, baseline: _Profiles) -> dict[int, _Excess]:
    """Returns, of ranks that differ by design, those that have become busier than they were.

    A rank's earlier share is scaled by how the others' shares have changed, since a longer step lowers all.
    """
    now = {}
    then = {}
    for rank, profile in profiles.items():
        if rank in baseline:
            earlier = baseline[rank].steady
            if min(profile.steady.samples, earlier.samples) >= _FEWEST_SAMPLES_TO_COMPARE:
                now[rank] = profile.steady
                then[rank] = earlier
    total_now = sum(busy.share for busy in now.values())
    total_then = sum(busy.share for busy in then.values())
    variance_now = sum(map(_variance, now.values()))
    variance_then = sum(map(_variance, then.values()))

    excesses = {}
    for rank in now:
        others_then = total_then - then[rank].share
        if others_then <= 0.02 or now[rank].share <= then[rank].share:  # Idle others give no scale.
            continue
        scale = (total_now - now[rank].share) / others_then
        share = now[rank].share - scale * then[rank].share
        if share >= _CAUGHT_UP_BELOW:
            # The error comes from the rank's own two shares, and through `scale` from the others'.
            own = _variance(now[rank]) + scale**2 * _variance(then[rank])
            of_others = variance_now + scale**2 * variance_then - own
            error = math.sqrt(own + (then[rank].share / others_then) ** 2 * of_others)
            usual_lines = {where: scale * old for where, old in baseline[rank].code_lines.items()}
            excesses[rank] = _Excess(share, error, usual_lines)
    return excesses


def _excess_in_gpu_phases(profiles: _Profiles, at_least: float) -> dict[int, _PhaseExcess]:
    """Returns each rank's largest excess over the median, among the phases that all time on their GPUs.

    A phase with collectives says nothing, since it includes the waiting for other ranks.
    """
    shares: dict[str, dict[int, float]] = defaultdict(dict)
    unfit = set()
    for rank, profile in profiles.items():
        for phase, total in profile.phases.items():
            if total.has_collectives or not total.is_device_time:
                unfit.add(phase)
            elif total.count >= _FEWEST_PHASE_USES:
                shares[phase][rank] = total.seconds / profile.seconds
    excesses: dict[int, _PhaseExcess] = {}
    for phase in shares.keys() - unfit:
        usual = statistics.median_low(shares[phase].values())
        for rank, share in shares[phase].items():
            to_beat = excesses[rank].share if rank in excesses else at_least
            if share - usual >= to_beat:
                excesses[rank] = _PhaseExcess(phase, share - usual)
    return excesses


def _variance(busy: BusyShare) -> float:
    """Returns the binomial variance of a share. One near 0 or 1 is trusted no more than one of 10%."""
    return max(busy.share * (1 - busy.share), 0.09) / busy.samples


# The remaining functions say where a straggler loses its time.


def _explain(profiles: _Profiles, rank: int, excess: _Excess) -> tuple[str | None, list[str]]:
    """Returns the line or phase in which the rank loses the time, and the evidence for the finding."""
    own = profiles[rank]
    where = None
    function = _slow_function(own, excess)
    if function is None:
        lines = ["it is slower everywhere: look for other work on its node, or for larger batches"]
        if rank == 0:
            lines.append("rank 0 also stores all that is logged, which takes long with very many keys")
    else:
        by_line = _excess_by_line(own, excess)
        where = max((line for line in by_line if _function_of(line) == function), key=by_line.__getitem__)
        usual = excess.usual_lines.get(where, 0)
        lines = [f"it spends {own.code_lines[where]:.0%} of its time in {where}, where {usual:.0%} is usual"]

    healthy_share = own.busy.share - excess.share
    peer = min(profiles.values(), key=lambda profile: abs(profile.busy.share - healthy_share))
    longer_by = {
        phase: total.seconds - peer.phases[phase].seconds
        for phase, total in own.phases.items()
        if phase in peer.phases
    }
    phase = max(longer_by, key=longer_by.__getitem__, default=None)
    if phase is not None and longer_by[phase] >= _EXPLAINS * excess.share * own.seconds:
        lines[0] += f" (phase {phase!r})"
        where = where or phase
    if peer.waits_in:
        lines.append(f"the others wait for it in {peer.waits_in}")
    return where, lines


def _slow_function(own: Profile, excess: _Excess) -> str | None:
    """Returns the function that accounts for most of the excess, unless that is spread over many."""
    by_function: dict[str, float] = defaultdict(float)
    for where, share in _excess_by_line(own, excess).items():
        by_function[_function_of(where)] += share
    function = max(by_function, key=by_function.__getitem__, default=None)
    return function if function and by_function[function] >= _EXPLAINS * excess.share else None


def _excess_by_line(own: Profile, excess: _Excess) -> dict[str, float]:
    return {
        where: own.code_lines.get(where, 0) - excess.usual_lines.get(where, 0)
        for where in {*own.code_lines, *excess.usual_lines}
    }


def _function_of(where: str) -> str:
    """Turns "data.py:41 in read_shard" into "data.py read_shard"."""
    return f"{where.partition(':')[0]} {where.rpartition(' in ')[2]}"
