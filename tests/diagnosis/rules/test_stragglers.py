"""The straggler rule and the profiler, on simulated jobs. Every job is seeded, and no clock is read."""

import random
from dataclasses import replace

import pytest

from ranktrack._diagnosis.evidence.collectives import Counters
from ranktrack._diagnosis.evidence.profiles import Profiler
from ranktrack._diagnosis.evidence.progress import ProgressHistory
from ranktrack._diagnosis.evidence.sampling import Sample
from ranktrack._model.evidence import Location
from tests.diagnosis import simulation
from tests.diagnosis.simulation import FORWARD, LOADER, Job, Plan

SLOW = "data.py:60 in augment"
on_both = pytest.mark.parametrize("on_gpu", [False, True], ids=["gloo", "nccl"])


def doing(ranks, *operations, every=1, start=0, end=1e9):
    return lambda rank, step, now: (
        operations if rank in ranks and step % every == 0 and start <= now < end else ()
    )


def slower(ranks, factor, start=0):
    return lambda rank, step, now: factor if rank in ranks and now >= start else 1


def assert_named(job, ranks, where, words=""):
    [finding] = [finding for finding in job.open if finding.ranks]
    assert (finding.kind, finding.ranks, finding.where) == ("straggler", ranks, where)
    assert words in finding.text
    assert job.named == set(ranks)
    assert sum(update.alerts for update in job.updates) == 1


def assert_nobody(job, words=None):
    assert not job.named and not any(update.alerts for update in job.updates)
    assert [words in update.finding.text for update in job.updates] == [True] if words else not job.updates


@on_both
@pytest.mark.parametrize(
    ("layout", "ranks", "start"),
    [
        ({"replicas": 2}, (0,), 0),
        ({"replicas": 2}, (1,), 30),
        ({"replicas": 8}, (4, 5, 6, 7), 5),
        ({"replicas": 3, "tensor": 2}, (1, 4), 0),
        ({"replicas": 2, "stages": (1, 0.6)}, (1,), 0),
        ({"replicas": 1, "stages": (1, 0.6, 1)}, (0,), 20),
    ],
)
def test_a_slow_host_is_named_within_45_seconds_with_its_line_and_cost(layout, ranks, start, on_gpu):
    job = Job(
        Plan(**layout, on_gpu=on_gpu, extra=doing(ranks, ("work", SLOW, 0.085), start=start)), start + 45
    )
    assert_named(job, ranks, SLOW, f"of its time in {SLOW}, where 0% is usual")
    assert job.rule.share == pytest.approx(0.2, abs=0.06)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(factor=slower([2], 1.3)),
        Plan(factor=slower([2], 1.3), replicas=2, tensor=2, reads_every=50),
        Plan(factor=slower([2], 1.3, start=20), buckets=20, transfer=0.0005),
    ],
)
def test_a_slow_gpu_is_named_without_phases_and_not_the_mate_that_it_makes_late(plan):
    assert_named(Job(replace(plan, on_gpu=True), 60), (2,), None, "on its GPU")


@pytest.mark.parametrize("counters", ["untimed", "graphs"])
def test_where_the_counters_cannot_tell_only_a_host_that_is_shown_to_cost_time_is_named(counters):
    plan = Plan(on_gpu=True, counters=counters)
    assert_named(Job(replace(plan, extra=doing([2], ("work", SLOW, 0.15), start=15)), 60), (2,), SLOW)
    assert_nobody(Job(replace(plan, factor=slower([2], 1.4, start=15)), 60))
    assert_nobody(Job(replace(plan, extra=doing([2], ("work", SLOW, 0.2)), reads_every=50), 60))


@on_both
@pytest.mark.parametrize(
    ("rank", "pause", "words"),
    [
        (2, ("work", SLOW, 1.0), f"it works in {SLOW}"),
        (2, ("work", SLOW, 1.0, True), SLOW),
        (0, ("collect", SLOW, 1.0), "it collects garbage"),
    ],
)
def test_a_rank_that_pauses_at_every_tenth_step_is_named(rank, pause, words, on_gpu):
    job = Job(Plan(replicas=3, compute=0.1, on_gpu=on_gpu, extra=doing([rank], pause, every=10)), 30)
    assert_named(job, (rank,), SLOW, words)


def test_a_rank_that_waits_for_its_gpu_with_the_gil_held_is_not_named_with_the_straggler():
    def extra(rank, step, now):
        return [("work", SLOW, 1.0)] * (rank == 2 and step % 10 == 0) + [("read", FORWARD, True)] * (
            rank == 1
        )

    assert_named(Job(Plan(on_gpu=True, reads_every=1000, compute=0.1, extra=extra), 60), (2,), SLOW)


def test_a_finding_stays_open_while_it_lasts_and_is_resolved_rank_by_rank():
    def extra(rank, step, now):
        return [("work", SLOW, 0.15)] * (now < {2: 100, 3: 150}.get(rank, 0))

    job = Job(Plan(replicas=6, extra=extra), 200)
    history = [(each.finding.ranks, each.finding.resolved, each.alerts) for each in job.updates]
    assert history == [
        ((2, 3), False, True),
        ((2, 3), True, False),
        ((3,), False, False),
        ((3,), True, False),
    ]
    assert 100 < job.updates[1].began < 150 < job.updates[3].began


def evaluation(seconds):
    return ("compute", seconds, "train.py:5 in evaluate"), ("read", "train.py:6 in evaluate")


@on_both
@pytest.mark.parametrize(
    "plan",
    [
        Plan(),
        Plan(transfer=0.15),
        Plan(replicas=2, tensor=2, transfer=0.1),
        Plan(factor=slower([3], 0.2)),
        Plan(extra=doing([0], *evaluation(0.4), every=6)),
        Plan(extra=doing([0], *evaluation(2), every=10)),
        Plan(extra=doing([0, 1], *evaluation(2), every=10), replicas=2, tensor=2),
        Plan(extra=doing([1], ("work", SLOW, 4), every=100)),
        Plan(others=lambda step: evaluation(1)),
        Plan(
            extra=doing(range(4), ("meet", "all", range(5))),
            others=lambda step: [("meet", "all", range(5)), *evaluation(0.6)],
        ),
        Plan(
            replicas=1,
            extra=doing([0], ("meet", "all", range(2))),
            others=lambda step: [("meet", "all", range(2)), *evaluation(0.6)],
        ),
    ],
)
def test_a_healthy_job_has_no_finding_and_few_surveys(plan, on_gpu):
    job = Job(replace(plan, on_gpu=on_gpu), 120)
    assert_nobody(job)
    assert job.rounds <= 8


@pytest.mark.parametrize(
    "plan",
    [
        Plan(extra=doing([2], ("work", SLOW, 0.2)), reads_every=50),
        Plan(factor=slower([2], 1.04), buckets=20, transfer=0.0005, jitter=0.01),
        Plan(compute=0.17, loading=0, transfer=0.031, jitter=0),
    ],
    ids=["a hidden loader", "overlapped collectives", "steps in time with the polls"],
)
def test_what_a_gpu_hides_costs_nothing(plan):
    assert_nobody(Job(replace(plan, on_gpu=True), 120))


def test_a_host_that_alone_reads_the_loss_is_not_said_to_have_a_slow_gpu():
    assert not Job(Plan(on_gpu=True, loading=0.07, reads_every=1000, extra=doing([0], ("read",))), 90).named


def test_a_lone_stage_whose_steps_double_is_not_taken_to_pause():
    job = Job(
        Plan(replicas=1, stages=(1,) * 4, compute=0.5, extra=doing([2], ("work", SLOW, 0.9), start=20)), 65
    )
    assert_named(job, (2,), SLOW)


def test_no_stage_is_named_when_all_become_slower():
    plan = Plan(replicas=1, stages=(1, 1), on_gpu=True, factor=slower([0, 1], 3.2, start=15), seed=8)
    assert not Job(plan, 60).named


def test_a_loader_that_hides_in_a_pipelines_bubble_costs_nothing():
    job = Job(Plan(replicas=2, stages=(1, 1, 1), compute=1.2, extra=doing([5], ("work", SLOW, 0.13))), 90)
    assert not job.named


def uneven(rank, step, now):
    return random.Random(f"{rank} {step}").uniform(0.3, 1.7)


def staggered(rank, step, now):
    return [("collect", FORWARD, 0.6)] * (step % 8 == 2 * rank)


def generation(rank, step, now):
    return [("compute", uneven(rank, step, now) ** 2, "rl.py:5 in generate"), ("read",)] * (step % 2)


@on_both
@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (Plan(factor=uneven), "sequences of uneven lengths"),
        (Plan(extra=staggered), "they collect garbage at different times"),
        (Plan(extra=generation), "the load moves between the ranks"),
        (Plan(replicas=2, stages=(0.5, 1.5)), "stages are unbalanced"),
        (Plan(replicas=1, stages=(1, 2, 1)), "stages are unbalanced"),
    ],
)
def test_waiting_that_is_no_ranks_fault_is_explained_once_without_suspects(plan, words, on_gpu):
    assert_nobody(Job(replace(plan, on_gpu=on_gpu), 120), words)


@on_both
def test_a_straggler_is_found_amid_moving_load(on_gpu):
    job = Job(Plan(on_gpu=on_gpu, factor=uneven, extra=doing([2], ("work", SLOW, 0.3), start=40)), 100)
    assert_named(job, (2,), SLOW)


def test_long_uneven_steps_do_not_single_out_one_of_two_ranks():
    for seed in (30, 32):  # In these, one rank has a run of long sequences.

        def lengths(rank, step, now, seed=seed):
            return random.Random(f"{seed} {rank} {step}").randint(2, 8) / 5

        plan = Plan(replicas=2, compute=0.68, loading=0.2, factor=lengths, logs_every=10, seed=seed)
        assert not Job(plan, 90).named


def test_a_gpu_is_not_called_slow_beside_one_whose_waits_are_unknown():
    assert not Job(Plan(replicas=2, on_gpu=True, untimed_ranks=(0,), reads_every=1000), 60).named


def test_two_slow_hosts_are_named_although_most_of_their_peers_wait_with_the_gil_held():
    def extra(rank, step, now):
        holds_gil = rank in (2, 4) and step % 3 == 0
        return [("work", SLOW, 0.6)] * (rank in (1, 3)) + [("read", FORWARD, holds_gil)] * (rank in (2, 4))

    assert_named(Job(Plan(replicas=5, on_gpu=True, reads_every=1000, extra=extra), 45), (1, 3), SLOW)


def test_ranks_that_all_generate_are_not_named_while_some_stand_still():
    def extra(rank, step, now):
        seconds = 12 if rank == 6 else 2 + rank
        return [("work", "rl.py:5 in generate", seconds), ("meet", "rewards", range(7))] * (step % 7 == 6)

    assert not Job(Plan(replicas=7, compute=0.6, extra=extra), 120).named


@on_both
def test_the_line_that_holds_the_gil_is_named_although_most_samples_come_in_the_next(on_gpu):
    def extra(rank, step, now):
        seen_in = SLOW if step % 30 == 10 else LOADER
        return [("work", seen_in, 1.0, True)] * (rank == 2 and step % 10 == 0)

    job = Job(Plan(replicas=3, compute=0.1, on_gpu=on_gpu, extra=extra), 30)
    assert_named(job, (2,), SLOW, "holds the GIL")


@pytest.mark.parametrize(("activity", "busy"), [("working", 1), ("communicating", 0)])
def test_during_a_hang_the_profile_shows_the_hang_alone(activity, busy):
    progress = ProgressHistory(0)
    profiler = Profiler(progress, None, dict)
    for tick in range(1, 160):
        now = tick / 5
        if now < 20:
            progress.add_progress([now])
        usual = Location(FORWARD, "", ["working", "communicating"][tick % 2])
        profiler.add(Sample(now, usual if now < 20 else Location(SLOW, "", activity), Counters()))
    profile = profiler.recent(is_last=False)
    assert (profile.busy.share, profile.code_lines) == (busy, {SLOW: 1} if busy else {})


def test_with_too_few_cores_rank_0_is_named_only_for_a_function_that_stands_out(monkeypatch):
    assert Job(Plan(factor=slower((0,), 1.4)), 60).named == {0}
    monkeypatch.setattr(simulation, "WITHOUT_CORE", 0.1)
    assert not Job(Plan(factor=slower((0,), 1.4)), 60).named
    assert Job(Plan(factor=slower((1,), 1.4)), 60).named == {1}
    assert Job(Plan(extra=doing((0,), ("work", SLOW, 0.15))), 60).named == {0}
