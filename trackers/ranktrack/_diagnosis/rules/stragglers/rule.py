"""Runs the surveys that find stragglers, and keeps their findings.

The five samples a second behind a heartbeat are enough to suspect that, but not to name a rank. A suspicion
starts a *survey*, in whose *rounds* all ranks sample faster. It goes on while a rank may yet be named, and
several rounds in a row must agree. Long pauses are too rare for that, and the heartbeats count them instead.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState, Rule
from ranktrack._diagnosis.rules.stragglers import peers
from ranktrack._diagnosis.rules.stragglers.balance import find_imbalance
from ranktrack._diagnosis.rules.stragglers.causes import (
    Cause,
    Circumstances,
    cause_of_excess,
    cause_of_pauses,
    grown_on_most_ranks,
)
from ranktrack._diagnosis.rules.stragglers.peers import HARMLESS_SHARE, SMALLEST_SHARE, Excess, Layout, Round
from ranktrack._diagnosis.rules.wording import duration, paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.evidence import Heartbeat
from ranktrack._model.profiles import DetailedProfile, Profile, ProfileRequest
from ranktrack._model.records import Finding

_Results = list[FindingUpdate | ProfileRequest]

_ROUND_SECONDS = 8.0
_ROUND_GAPS = 5
_LONGEST_STEP = 30.0
"""A round lasts at least so many seconds and usual gaps, and one step unless that seems to be an epoch."""
_MOST_ROUNDS = 6
"""A survey ends after so many rounds, even if a rank is still in doubt."""
_ERRORS_TO_GO_ON = 2.0
"""A rank is worth another round if its excess is so many standard errors."""
_ERRORS_TO_NAME = 1.4
"""To be named, it must be above a harmless one by so many more than chance gives among that many ranks."""
_FEWEST_ERRORS_OVER_PEERS = 4.0
"""Even among few peers it takes so many, since uneven steps have them surveyed again and again."""
_LARGE_IMBALANCE = 0.1
"""An imbalance is reported if it costs this share of each step over two rounds."""

_FIRST_SURVEY_AFTER = 4.0
"""The ranks must have trained for this many seconds before their heartbeats mean anything."""
_MORE_WAITING = 0.14
"""A survey starts if the ranks wait for this much more of the time than at any survey before."""
_SLOWER = 0.11
"""So it does if their pace falls by this share."""
_PACES = 120
"""The usual pace is among the best of so many checks, which is about five minutes."""
_FIRST_COOLDOWN = 5.0
_LONGEST_COOLDOWN = 600.0
"""These bound the time after a survey in which its reason starts no other, since surveys cost CPU time."""
_COOLDOWN_MEMORY = 120.0
"""A cooldown is forgotten once its reason has been absent for as long again, and this many seconds more."""


@dataclass
class _Survey:
    reasons: set[Hashable]
    """These are the ranks that were suspected, and the names of any other reasons."""
    usual_paces: dict[str, float]
    began: float
    first_step: int | None
    rounds: list[Round] = field(default_factory=list)
    answers: dict[int, DetailedProfile] = field(default_factory=dict)
    overdue_at: float = 0.0


class _Cooldown(NamedTuple):
    """A time after a survey, in which its reason starts no other. Each is three times the one before."""

    until: float
    seconds: float


class _Pace:
    """Follows how fast the job gets on, in collectives a second or else in steps a second."""

    def __init__(self) -> None:
        self._latest: dict[str, float] = {}
        self._history: dict[str, deque[float]] = {}

    def add(self, heartbeats: Sequence[Heartbeat]) -> None:
        collectives = [each.profile.pace for each in heartbeats if each.profile and each.profile.pace]
        steps = [1 / each.step_seconds for each in heartbeats if each.step_seconds]
        self._latest = {}
        for unit, paces in (("collectives", collectives), ("steps", steps)):
            if paces:
                self._latest[unit] = statistics.median(paces)
                self._history.setdefault(unit, deque(maxlen=_PACES)).append(self._latest[unit])

    def usual(self) -> dict[str, float]:
        return {unit: sorted(paces)[len(paces) * 5 // 6] for unit, paces in self._history.items()}

    def slowdown(self, usual: Mapping[str, float]) -> float:
        return next((1 - pace / usual[unit] for unit, pace in self._latest.items() if unit in usual), 0.0)

    def forget(self) -> None:
        self._history.clear()


class StragglerRule(Rule):
    """Owns the survey that is under way, and the findings that are open."""

    subscribes_to = (DetailedProfile,)

    def __init__(self) -> None:
        self.current: FindingUpdate | None = None
        self.share = 0.0
        """The ranks of `current` cost this share of each step."""
        self._causes: dict[int, Cause] = {}
        """This has the ranks of `current`."""
        self._reported: dict[tuple[int, ...], FindingUpdate] = {}
        self._imbalance: FindingUpdate | None = None

        # These fields say when to survey.
        self._survey: _Survey | None = None
        self._request_count = 0
        self._cooldowns: dict[Hashable, _Cooldown] = {}
        self._pace = _Pace()
        self._surveyed_waiting = 0.0

        # These fields hold what is known of the job.
        self._layout = Layout([])
        self._is_layout_whole = False
        """This is false while the layout is from a round that some rank missed, as in a long pause."""
        self._first_round: Round | None = None
        """A pipeline's stages are compared with how they were in this round."""
        self._earlier: Mapping[int, Profile] = {}
        self._tolerated: dict[int, float] = {}

    def add(self, rank: int, message: DetailedProfile, now: float) -> None:
        if self._survey and message.number == self._request_count:
            self._survey.answers[rank] = message

    def check(self, job: JobState) -> _Results:
        by_rank = {
            state.rank: state.heartbeat
            for state in job.states
            if state.heartbeat and not (state.ending or state.is_silent)
        }
        heartbeats = list(by_rank.values())
        profiles = {rank: heartbeat.profile for rank, heartbeat in by_rank.items() if heartbeat.profile}
        if job.has_failed or len(profiles) < 2:
            return []
        self._pace.add(heartbeats)
        pausing = peers.pausing_ranks(profiles, self._layout)
        by_pauses = {rank: cause_of_pauses(held) for rank, held in pausing.items()}
        results: _Results = []
        if by_pauses.keys() - self._causes.keys():
            results += self._name(by_pauses | self._causes, job)

        survey = self._survey
        if survey is None:
            reasons = self._reasons_to_survey(profiles, heartbeats, by_pauses, job.now)
            if reasons:
                self._survey = _Survey(reasons, self._pace.usual(), job.now, _latest_step(job))
                results.append(self._start_round(self._survey, heartbeats, job))
        elif len(survey.answers) >= len(heartbeats) or job.now >= survey.overdue_at:
            updates, goes_on = self._end_round(survey, heartbeats, by_pauses, job)
            results += updates
            if goes_on and len(survey.rounds) < _MOST_ROUNDS:
                results.append(self._start_round(survey, heartbeats, job))
            else:
                self._end_survey(survey, profiles, job.now)
        return results

    # The next methods decide when to survey.

    def _reasons_to_survey(
        self,
        profiles: Mapping[int, Profile],
        heartbeats: Sequence[Heartbeat],
        by_pauses: Mapping[int, Cause],
        now: float,
    ) -> set[Hashable]:
        """Returns the ranks that may have become stragglers or ceased to be, and what else has changed."""
        slowdown = self._pace.slowdown(self._pace.usual())
        if slowdown < HARMLESS_SHARE:
            self._earlier = profiles
        if statistics.median(profile.seconds for profile in profiles.values()) < _FIRST_SURVEY_AFTER:
            return set()

        layout = self._layout if self._request_count else Layout([list(profiles)])
        excesses, suspects = peers.rough_excesses(profiles, layout)
        reasons: set[Hashable] = {*(suspects - self._causes.keys())}
        for rank, cause in self._causes.items():
            if rank not in by_pauses and excesses.get(rank, 0) < cause.share / 2:
                reasons.add(rank)
        if slowdown >= _SLOWER:
            reasons.add("slower")
        waiting = _usual_waiting(profiles)
        if waiting >= self._surveyed_waiting + _MORE_WAITING:
            reasons.add("more waiting")
        if self._imbalance and not self._imbalance.finding.resolved and waiting < self._surveyed_waiting / 2:
            reasons.add("less waiting")
        if not self._is_layout_whole:
            is_pausing = any(each.held and each.held.count > 1 for each in profiles.values())
            if is_pausing or any(heartbeat.has_sends for heartbeat in heartbeats):
                reasons.add("unknown peers")

        self._cooldowns = {
            reason: each
            for reason, each in self._cooldowns.items()
            if now < each.until + each.seconds + _COOLDOWN_MEMORY
        }
        is_due = any(
            reason not in self._cooldowns or now >= self._cooldowns[reason].until for reason in reasons
        )
        return reasons if is_due else set()

    def _start_round(self, survey: _Survey, heartbeats: Sequence[Heartbeat], job: JobState) -> ProfileRequest:
        round_trip = 2 * job.message_delay
        gap = statistics.median(heartbeat.usual_gap for heartbeat in heartbeats if heartbeat.usual_gap)
        step_seconds = min(_step_seconds(heartbeats) or 0, _LONGEST_STEP)
        seconds = max(_ROUND_SECONDS, _ROUND_GAPS * gap, step_seconds, round_trip)
        self._request_count += 1
        survey.answers = {}
        survey.overdue_at = job.now + seconds + round_trip
        return ProfileRequest(self._request_count, seconds)

    def _end_survey(self, survey: _Survey, profiles: Mapping[int, Profile], now: float) -> None:
        self._survey = None
        for reason in survey.reasons:
            before = self._cooldowns.get(reason)
            seconds = min(3 * before.seconds, _LONGEST_COOLDOWN) if before else _FIRST_COOLDOWN
            self._cooldowns[reason] = _Cooldown(now + seconds, seconds)
        if survey.rounds:
            self._surveyed_waiting = _usual_waiting(profiles)
            last = survey.rounds[-1]
            if "slower" in survey.reasons and len(peers.busy_shares(last)) == len(last):
                self._pace.forget()

    # The next methods judge a round.

    def _end_round(
        self, survey: _Survey, heartbeats: Sequence[Heartbeat], by_pauses: Mapping[int, Cause], job: JobState
    ) -> tuple[list[FindingUpdate], bool]:
        """Returns what the rounds so far have shown, and whether another is needed."""
        answers = survey.answers
        if 2 * len(answers) <= len(heartbeats):
            return [], False
        survey.rounds.append(answers)
        measured = peers.busy_shares(answers)
        is_in_pause = 2 * len(measured) <= len(answers)
        is_whole = len(answers) >= len(heartbeats) and any(answer.groups for answer in answers.values())
        if (is_whole and not is_in_pause) or not self._is_layout_whole:
            is_pipelined = any(heartbeat.is_pipelined for heartbeat in heartbeats)
            self._layout = peers.find_layout(answers, is_pipelined=is_pipelined)
            self._is_layout_whole = is_whole

        excesses = self._excesses(survey.rounds, self._layout)
        known = Circumstances(
            slowdown=self._pace.slowdown(survey.usual_paces),
            step_seconds=_mean_step_seconds(survey, job) or _step_seconds(heartbeats),
            has_stages=self._layout.has_stages,
            earlier=self._earlier,
            tolerated=self._tolerated,
            grown=grown_on_most_ranks(answers, self._first_round or {}),
        )
        confirmed, in_doubt = self._judge(excesses, known, len(answers))
        survey.reasons |= in_doubt
        still_slow = {
            rank: cause
            for rank, cause in self._causes.items()
            if rank in excesses or rank in by_pauses or rank not in measured
        }
        updates = self._name(still_slow | confirmed, job)
        if in_doubt:
            return updates, True
        if self._causes:
            return updates, False
        imbalance_updates, goes_on = self._judge_balance(survey, self._layout, job)
        return updates + imbalance_updates, goes_on or (is_in_pause and len(survey.rounds) == 1)

    def _excesses(self, rounds: Sequence[Round], layout: Layout) -> dict[int, Excess]:
        """Compares each rank with its peers, and in a pipeline also with its own past."""
        excesses = peers.excesses_over_peers(rounds, layout)
        if layout.has_stages and self._first_round:
            later = [answers for answers in rounds if answers is not self._first_round]
            excesses = peers.excesses_over_past(later, self._first_round) | excesses
        elif layout.has_stages and len(peers.busy_shares(rounds[-1])) == len(rounds[-1]):
            self._first_round = rounds[-1]
        return excesses

    def _judge(
        self, excesses: Mapping[int, Excess], known: Circumstances, rank_count: int
    ) -> tuple[dict[int, Cause], set[int]]:
        """Returns the new stragglers, and the ranks that more rounds may show to be."""
        errors_to_name = peers.by_chance(rank_count) + _ERRORS_TO_NAME
        confirmed = {}
        in_doubt = set()
        for rank, excess in excesses.items():
            # A rank that is slow in each step also pauses more, and may have been named for that first.
            is_named = rank in self._causes and self._causes[rank].is_in_each_step
            if is_named or excess.share < max(0.8 * SMALLEST_SHARE, _ERRORS_TO_GO_ON * excess.error):
                continue
            if 0 in excesses and not _is_slow_between_pauses(excess):
                continue  # Rank 0, and any rank that joins it, evaluates and saves checkpoints by design.
            cause = cause_of_excess(rank, excess, known)
            errors = errors_to_name if excess.scale else max(errors_to_name, _FEWEST_ERRORS_OVER_PEERS)
            is_sure = excess.share - HARMLESS_SHARE >= errors * excess.error
            if cause is None:
                if is_sure and len(excess.own) > 1:
                    self._tolerated[rank] = excess.share
                elif len(excess.own) == 1 and excess.share >= SMALLEST_SHARE + excess.error:
                    in_doubt.add(rank)
            elif is_sure and len(excess.own) >= cause.rounds:
                if cause.share >= SMALLEST_SHARE:
                    confirmed[rank] = cause
            else:
                in_doubt.add(rank)
        return confirmed, in_doubt

    def _judge_balance(
        self, survey: _Survey, layout: Layout, job: JobState
    ) -> tuple[list[FindingUpdate], bool]:
        """Reports an imbalance once, and resolves it. It also returns whether another round is needed."""
        rounds = survey.rounds
        imbalance = find_imbalance(rounds, layout)
        share = imbalance.share if imbalance else 0.0
        if self._imbalance and not self._imbalance.finding.resolved:
            if share >= HARMLESS_SHARE or "less waiting" not in survey.reasons:
                return [], False
            if len(rounds) == 1:
                return [], True
            self._imbalance = self._imbalance.as_resolved("the ranks have been in balance since")
            return [self._imbalance], False
        if imbalance is None or share < _LARGE_IMBALANCE or len(rounds) == 1:
            # The ranks must take turns before moving load shows, so it grows with the rounds.
            return [], share >= HARMLESS_SHARE + 0.02 * (len(rounds) - 1) and len(rounds) < _MOST_ROUNDS / 2
        finding = Finding(
            kind="straggler", ranks=(), step=_latest_step(job), text=imbalance.text, time=job.wall_time
        )
        identity = "straggler", imbalance.kind
        self._imbalance = FindingUpdate(finding, identity, identity, alerts=False, began=job.wall_time)
        return [self._imbalance], False

    # The last method keeps the finding.

    def _name(self, causes: dict[int, Cause], job: JobState) -> list[FindingUpdate]:
        """Makes these ranks the current stragglers, in place of any others. Each set of ranks alerts once."""
        if causes == self._causes:
            return []
        before = self.current
        has_grown = causes.keys() >= self._causes.keys()
        is_news = bool(causes.keys() - self._causes.keys())
        for rank in causes.keys() ^ self._causes.keys():
            self._cooldowns.pop(rank, None)
        self._causes = causes
        self.current = None
        updates = [before.as_resolved("it has caught up since")] if before and not has_grown else []
        if not causes:
            return updates

        ranks = tuple(sorted(causes))
        worst = max(causes.values(), key=lambda cause: cause.share)
        self.share = worst.share
        # A finding that gains ranks, or a better cause, stays the same finding.
        earlier = before if before and has_grown else self._reported.get(ranks)
        finding = Finding(
            kind="straggler",
            ranks=ranks,
            step=_latest_step(job),
            where=worst.where,
            text=_describe(causes, worst, self._survey, job),
            time=earlier.finding.time if earlier else job.wall_time,
        )
        signature = "straggler", ranks
        identity = earlier.identity if earlier else signature
        alerts = is_news and not earlier
        self.current = FindingUpdate(finding, identity, signature, alerts=alerts, began=job.wall_time)
        self._reported[ranks] = self.current
        return [*updates, self.current]


def _is_slow_between_pauses(excess: Excess) -> bool:
    """Returns whether the excess is there without the short pauses too, or those are garbage collections."""
    own = statistics.fmean(answer.profile.steady.share + answer.collecting for answer in excess.own)
    usual = statistics.fmean(answer.profile.steady.share + answer.collecting for answer in excess.usual)
    return own - usual * (excess.scale or 1) >= 0.7 * excess.share


def _describe(causes: Mapping[int, Cause], worst: Cause, survey: _Survey | None, job: JobState) -> str:
    cost = f"{'up to ' if worst.is_upper_bound else ''}{worst.share:.0%} of each step"
    step_seconds = _mean_step_seconds(survey, job) if survey else None
    if step_seconds and worst.is_in_each_step:
        cost += f" ({duration(worst.share * step_seconds)} of {duration(step_seconds)})"
    who = ranks_on_hosts(causes, {state.rank: state.host for state in job.states})
    lines = [*worst.lines]
    elsewhere = [rank for rank in sorted(causes) if causes[rank].where != worst.where]
    if elsewhere:
        alike = [rank for rank in causes if rank not in elsewhere]
        lines[0] = f"{some_ranks(alike)}: {lines[0]}"
        lines.append(f"{some_ranks(elsewhere[:1])}: {causes[elsewhere[0]].lines[0]}")
    return paragraph(f"the other ranks keep waiting for {who}, which costs {cost}", *lines)


def _usual_waiting(profiles: Mapping[int, Profile]) -> float:
    return 1 - statistics.median_low(profile.busy.share for profile in profiles.values())


def _step_seconds(heartbeats: Sequence[Heartbeat]) -> float | None:
    step_times = [heartbeat.step_seconds for heartbeat in heartbeats if heartbeat.step_seconds]
    return statistics.median(step_times) if step_times else None


def _mean_step_seconds(survey: _Survey, job: JobState) -> float | None:
    """Returns the survey's time for each step. A host that runs ahead logs most steps in no time at all."""
    step = _latest_step(job)
    if step is None or survey.first_step is None or step <= survey.first_step:
        return None
    return (job.now - survey.began) / (step - survey.first_step)


def _latest_step(job: JobState) -> int | None:
    steps = (state.heartbeat.step for state in job.states if state.heartbeat)
    return max((step for step in steps if step is not None), default=None)
