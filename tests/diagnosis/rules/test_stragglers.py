"""The straggler rules, on simulated ranks: real paces and profiles, and no processes."""

import itertools
import random

import pytest

from ranktrack._diagnosis.evidence.profiles import StackSample, build_profile
from ranktrack._diagnosis.evidence.progress import ProgressHistory
from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.stragglers import StragglerRule
from ranktrack._model.evidence import Heartbeat, Location, RankState
from ranktrack._model.profiles import DetailedProfile, PhaseTotal

WAITING = Location("train.py:88 in main", "", "synchronizing")
FORWARD = "model.py:7 in forward"
LOADER = "data.py:41 in read_shard"


class Job:
    """`work(rank, step, now)` gives the seconds in each line. Then all wait for the last, and 0.1 s more."""

    def __init__(self, size, work, *, groups=None, phases=lambda rank, now: {}, seed=0):
        self.size = size
        self.work = work
        self.groups = groups
        self.phases = phases
        self.random = random.Random(seed)
        self.rule = StragglerRule()
        self.paces = [ProgressHistory(0) for _ in range(size)]
        self.samples = [[] for _ in range(size)]
        self.now = 0.0
        self.step = 0
        self.survey = None
        self.surveys = 0
        self.findings = []

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            second = int(self.now)
            self._step()
            if int(self.now) != second:
                self._judge()
        return self

    @property
    def open(self):
        latest = {finding.ranks: finding for finding in self.findings}
        return [finding for finding in latest.values() if not finding.resolved]

    def _step(self):
        works = [self.work(rank, self.step, self.now) for rank in range(self.size)]
        end = self.now + max(sum(work.values()) for work in works) + 0.1
        for work, samples, pace in zip(works, self.samples, self.paces, strict=True):
            moment = samples[-1].time if samples else 0
            while moment < end:
                gap = (0.02 if self.survey else 0.2) * self.random.uniform(0.5, 1.5)
                moment += gap
                samples.append(StackSample(moment, gap, WAITING))
            for index in range(len(samples) - 1, -1, -1):
                into = samples[index].time - self.now
                if into < 0:
                    break
                ends = zip(work, itertools.accumulate(work.values()), strict=True)
                where = next((line for line, line_end in ends if into < line_end), None)
                samples[index] = samples[index]._replace(
                    location=Location(where, "", "working") if where else WAITING
                )
            pace.add_progress([end])
            pace.add_step(self.step, end)
        self.now, self.step = end, self.step + 1

    def _profile(self, rank, since):
        samples = [sample for sample in self.samples[rank][-2000:] if since < sample.time <= self.now]
        return build_profile(
            samples, self.paces[rank], self.phases(rank, self.now), self.phases(rank, max(since, 0))
        )

    def _judge(self):
        if self.survey and self.now >= self.survey[1] + self.survey[0].seconds:
            (request, since), self.survey = self.survey, None
            for rank in range(self.size):
                group = self.groups[rank] if self.groups else None
                self.rule.add(
                    rank, DetailedProfile(request.number, self._profile(rank, since), group, None), 0
                )
        heartbeats = (
            Heartbeat(
                location=WAITING,
                idle=0,
                usual_gap=pace.usual_gap,
                step=pace.step,
                step_seconds=pace.step_seconds,
                profile=self._profile(rank, self.now - 30),
                is_pipelined=self.groups is not None,
            )
            for rank, pace in enumerate(self.paces)
        )
        states = [RankState(rank, "node", heartbeat) for rank, heartbeat in enumerate(heartbeats)]
        job = JobState(world_size=self.size, states=states, wall_time=self.now, message_delay=2)
        for item in self.rule.check(job):
            if isinstance(item, FindingUpdate):
                self.findings.append(item.finding)
            else:
                self.survey, self.surveys = (item, self.now), self.surveys + 1


def slow(ranks, start=0, end=1e9, forward=lambda rank: 0.14):
    """A fifth of the step."""
    return lambda rank, step, now: {
        FORWARD: forward(rank),
        LOADER: 0.06 * (rank in ranks and start <= now < end),
    }


@pytest.mark.parametrize(("size", "ranks"), [(2, (0,)), (2, (1,)), (8, (5,)), (8, (4, 5, 6, 7))])
def test_a_straggler_is_named_within_a_minute_with_its_line_and_cost(size, ranks):
    job = Job(size, slow(ranks, start=30)).run(90)
    [finding] = job.open
    assert (finding.kind, finding.ranks, finding.where) == ("straggler", ranks, LOADER)
    assert job.rule.share == pytest.approx(0.2, abs=0.08)
    assert "the others wait for it in train.py:88" in finding.text


def test_it_stays_open_while_it_lasts_and_is_then_resolved():
    job = Job(4, slow([2], end=150)).run(150)
    assert [finding.resolved for finding in job.findings] == [False]
    assert not job.run(90).open


def test_ranks_that_catch_up_one_after_the_other_are_resolved():
    def work(rank, step, now):
        return {FORWARD: 0.1, LOADER: 0.1 * (now < {2: 50, 3: 65}.get(rank, 0))}

    job = Job(6, work).run(50)
    assert [finding.ranks for finding in job.open] == [(2, 3)]
    assert not job.run(120).open


def test_a_rank_that_hiccups_now_and_then_is_a_straggler():
    job = Job(4, lambda rank, step, now: {FORWARD: 0.1, LOADER: 0.8 * (rank == 2 and step % 8 == 0)}).run(60)
    assert [(finding.ranks, finding.where) for finding in job.open] == [((2,), LOADER)]


@pytest.mark.parametrize(
    "work",
    [
        slow([]),
        lambda rank, step, now: {FORWARD: 0.3, "train.py:5 in save": 0.4 * (rank == 0 and step % 6 == 0)},
        lambda rank, step, now: {FORWARD: 0.2 * (rank == 1 or step % 80 < 74)},  # its shard is longer
        lambda rank, step, now: {
            FORWARD: 0.1,
            "train.py:9 in evaluate": 1.5 * (rank == 0 and step % 10 == 0),
        },
        lambda rank, step, now: {FORWARD: 0.02 if rank == 3 else 0.2},  # one rank is early
        lambda rank, step, now: {FORWARD: 0.1, LOADER: 0.1 * (rank == step % 4)},
        lambda rank, step, now: {FORWARD: 0.1, LOADER: 4 * (rank == 1 and step == 100)},
    ],
)
def test_a_healthy_job_has_no_straggler_and_few_surveys(work):
    job = Job(4, work).run(200)
    assert job.findings == []
    assert job.surveys <= 6


def test_in_a_pipeline_a_rank_is_compared_with_its_own_stage_or_its_own_past():
    def stages(rank):
        return [0.14, 0.06][rank % 2]

    for groups in (["a", "b", "a", "b"], [None] * 4):
        assert Job(4, slow([], forward=stages), groups=groups).run(120).findings == []
        job = Job(4, slow([2], start=20, forward=stages), groups=groups).run(90)
        assert [(finding.ranks, finding.where) for finding in job.open] == [((2,), LOADER)]


def test_a_slow_gpu_is_named_by_its_phase_and_not_those_that_wait_in_theirs():
    def phases(rank, now):
        forward = 0.5 if rank == 1 else 0.3
        return {
            "forward": PhaseTotal(forward * now, int(4 * now), True, False),
            "backward": PhaseTotal((1 - forward) * now, int(4 * now), True, True),
        }

    job = Job(2, slow([]), phases=phases).run(120)
    assert [(finding.ranks, finding.where, finding.resolved) for finding in job.findings] == [
        ((1,), "forward", False)
    ]
