"""The slowdown rule, on simulated jobs and on bare step times. Every job is seeded, and no clock is read."""

import math
import random
import re
from dataclasses import replace

import pytest

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.slowdowns import SlowdownRule
from ranktrack._diagnosis.rules.stragglers.rule import StragglerRule
from ranktrack._model.evidence import Heartbeat, Location, RankState
from ranktrack._model.profiles import GPU, BusyShare, PhaseTotal, Profile, Spending
from tests.diagnosis.rules.test_stragglers import SLOW, doing, evaluation, on_both, slower
from tests.diagnosis.rules.training.steps import message
from tests.diagnosis.simulation import Job, Plan

ALL = range(8)
QUICK = Plan(replicas=2, compute=0.01, loading=0.025, logs_every=10)


def from_step(first, seconds):
    return lambda rank, step, now: [("work", SLOW, seconds)] * (step >= first)


def numbers(text):
    return [float(number) for number in re.findall(r"(?<= )[\d.]+\b", text)]


@on_both
@pytest.mark.parametrize(
    ("plan", "seconds"),
    [
        (QUICK, 0.17),
        (QUICK, 1.75),
        (replace(QUICK, has_optimizer=False), 0.17),
        (replace(QUICK, replicas=1, logged_step=lambda step: None), 0.17),
    ],
    ids=["sixfold", "to 1.8 s", "without an optimizer", "one rank that logs nothing"],
)
def test_a_sudden_slowdown_is_found_in_half_a_minute_with_its_line_and_step(plan, seconds, on_gpu):
    job = Job(replace(plan, on_gpu=on_gpu, extra=from_step(150, seconds)), 36)
    [update] = job.slowdowns
    finding = update.finding
    assert (finding.kind, finding.ranks, finding.where, finding.resolved) == ("slowdown", (), SLOW, False)
    assert update.alerts and not job.updates
    headline, onset, line, _ = finding.text.splitlines()
    assert numbers(headline) == pytest.approx([0.04 + seconds, 0.04], rel=0.2)
    assert ("optimizer step" in onset) == plan.has_optimizer
    assert numbers(onset)[0] == pytest.approx(150, abs=3)
    assert SLOW in line and numbers(line) == pytest.approx([seconds], rel=0.25)


@on_both
def test_a_slowdown_is_resolved_when_the_pace_returns_and_alerts_only_once(on_gpu):
    def extra(rank, step, now):
        return [("work", SLOW, 0.8)] * (10 < now % 50 < 40)

    job = Job(Plan(replicas=2, on_gpu=on_gpu, extra=extra), 100)
    history = [(each.finding.resolved, each.alerts) for each in job.slowdowns]
    assert history == [(False, True), (True, False), (False, False), (True, False)]
    assert 40 < job.slowdowns[1].began < 50


@pytest.mark.parametrize("counters", ["timed", "untimed"])
def test_a_host_that_waits_for_slower_gpus_is_not_blamed_and_nobody_is_called(counters):
    job = Job(Plan(replicas=2, on_gpu=True, counters=counters, factor=slower(ALL, 3.5, start=10)), 110)
    [update] = job.slowdowns
    assert update.finding.where is None and not update.alerts
    assert "waiting for the GPU" in update.finding.text and "sequences" in update.finding.text
    assert ("may compute or communicate" in update.finding.text) == (counters == "untimed")


@on_both
def test_slower_communication_is_said_to_be_that(on_gpu):
    [update] = Job(Plan(on_gpu=on_gpu, congestion=lambda now: 200 if now > 10 else 1), 45).slowdowns
    assert update.finding.where is None and update.alerts
    assert numbers(update.finding.text.split("communication takes")[1])[0] == pytest.approx(1, rel=0.2)


def test_hosts_that_are_all_slower_are_no_stragglers_although_one_stage_hides_it():
    def extra(rank, step, now):
        return [("read",)] * (rank == 1) + [("work", SLOW, 0.6)] * (now > 20)

    job = Job(Plan(replicas=1, stages=(1, 1), on_gpu=True, reads_every=1000, extra=extra), 60)
    assert [update.finding.where for update in job.slowdowns] == [SLOW]
    assert not job.named


def logged_more_rarely(step):
    """Numbers the calls, which come at every tenth step from step 150 on."""
    if step < 150:
        return step
    return None if step % 10 else 135 + step // 10


@on_both
@pytest.mark.parametrize(
    "plan",
    [
        Plan(extra=doing([1], ("work", SLOW, 1.5), start=10)),
        Plan(extra=doing([1], ("work", SLOW, 1.5), start=10, end=35)),
        Plan(factor=slower([0], 5, start=10)),
        Plan(compute=0.05, extra=doing(ALL, *evaluation(8), every=25, start=1)),
        Plan(compute=0.1, backwards=lambda step: 1 if step < 80 else 8),
        Plan(loading=0.08, reads_every=1000, steps_ahead=60),
        Plan(compute=0.05, has_optimizer=False, logged_step=logged_more_rarely),
    ],
    ids=["straggler", "brief straggler", "slow GPU", "evaluations", "ramp", "host ahead", "rarer logging"],
)
def test_what_only_looks_like_a_slowdown_is_none(plan, on_gpu):
    assert not Job(replace(plan, replicas=2, on_gpu=on_gpu), 100).slowdowns


class Steps:
    """Plays one rank's step times to the rule. All of the time goes in one place, and in one phase."""

    def __init__(self, place=SLOW):
        self.rule = SlowdownRule(StragglerRule())
        self.step = 0
        self.now = 0.0
        self.findings = []
        phases = {"forward": PhaseTotal(30, 1, is_device_time=True)}
        profile = Profile(30, BusyShare(1, 150), BusyShare(1, 150), 0, {}, None, phases)
        spending = Spending(3000, {place: 3000}, 0, ())
        heartbeat = Heartbeat(
            location=Location(SLOW, "", "working"), idle=0, profile=profile, spending=spending
        )
        self.states = [RankState(0, "node", heartbeat)]

    def play(self, times, optimizer=0):
        for seconds in times:
            self.step += 1
            self.now += seconds
            self.rule.add(
                0, message([self.step], seconds=seconds, time=self.now, optimizer=optimizer), self.now
            )
            job = JobState(world_size=1, states=self.states, now=self.now, wall_time=self.now)
            self.findings += [update.finding for update in self.rule.check(job)]
        return self.findings


def test_a_creep_over_two_days_is_found_amid_noise_and_evaluations():
    noise = random.Random(0)
    times = [(20 + step / 250) * noise.uniform(0.8, 1.2) + 300 * (step % 100 == 99) for step in range(5000)]
    findings = Steps().play(times)
    assert findings and {(each.where, each.resolved) for each in findings} == {(SLOW, False)}


def test_steps_that_are_slower_only_on_average_are_found():
    [finding] = Steps().play([1.0] * 100 + [1.0, 1.0, 1.0, 9.0] * 20)
    assert numbers(finding.text)[:2] == [3, 1]


def test_a_finding_follows_a_slowdown_that_goes_on_growing():
    findings = Steps().play([1.0] * 50 + [2.0] * 25 + [8.0] * 40)
    assert numbers(findings[0].text)[0] == 2 and numbers(findings[-1].text)[0] == 8
    assert len({each.time for each in findings}) == 1


def test_time_on_the_gpu_is_given_to_a_phase():
    finding = Steps(GPU).play([0.5] * 50 + [2.0] * 30)[-1]
    assert finding.where == "forward"
    assert "the phase 'forward' takes about 2 s of each step. Before, it took about 0.5 s" in finding.text


@pytest.mark.parametrize(
    "times",
    [
        [60, 30, 5, 5] + [1] * 200,
        ([0.2] * 32 + [40]) * 20,
        [random.Random(step).lognormvariate(1, 0.5) for step in range(1500)],
        [random.Random(step // 20).choice([0.25, 0.5]) for step in range(150)] * 10,
    ],
    ids=["compilation", "generations", "uneven steps", "a drifting machine"],
)
def test_uneven_steps_are_no_slowdown(times):
    assert not Steps().play(times)


@pytest.mark.parametrize("sign", ["run", "count", "optimizer"])
def test_a_next_trial_is_judged_by_its_own_pace(sign):
    steps = Steps()
    optimizer = int(sign == "optimizer")
    steps.play([0.5] * 50)
    if sign == "run":
        steps.rule.begin_run()
    elif sign == "count":
        steps.rule.add(0, message([1], seconds=math.nan), steps.now)
    assert not steps.play([2.0] * 250, optimizer)
    assert steps.play([8.0] * 20, optimizer)
