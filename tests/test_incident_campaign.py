"""The incident campaign's own rules: a mistake in them would flatter the diagnosis."""

from collections import Counter
from dataclasses import replace

import psutil
import pytest

from benchmarks.incidents import plans
from benchmarks.incidents.job import running
from benchmarks.incidents.plans import Fault, Plan
from benchmarks.incidents.scoring import Outcome, report
from ranktrack import Finding, read_run
from tests.support.jobs import until

STALLED = Plan(0, "ddp", 4, 0.1, Fault("python", "sleep", rank=2, place="augment"))
HEALTHY = replace(STALLED, fault=None)
RIGHT = Finding(kind="stall", ranks=(2,), where="training.py:7 in augment", text="", time=110)


def read_once(*findings, now=112):
    outcome = Outcome(STALLED)
    outcome.read(findings, began=100, now=now)
    return outcome


def test_a_hundred_seeds_have_every_fault_on_every_layout_and_size():
    drawn = [plans.faulty(seed) for seed in range(100)]
    assert drawn == [plans.faulty(seed) for seed in range(100)]
    assert Counter(plan.fault.name for plan in drawn) == {
        name: 4 * n for name, (_, n) in plans.FAULTS.items()
    }
    assert {plan.ranks for plan in drawn} == set(range(2, 9))
    assert {plan.layout for plan in drawn} == {"ddp", "fsdp", "pipeline"}
    assert {plan.fault.kind for plan in drawn if plan.fault.rank == 0} >= {"stall", "straggler"}


@pytest.mark.parametrize(
    ("change", "misses"),
    [
        ({}, []),
        ({"where": "training.py:9 in read_shard"}, ["NOT THE FUNCTION"]),
        ({"where": "augment"}, ["NOT THE FUNCTION"]),
        ({"ranks": ()}, ["NOT FOUND"]),
        ({"kind": "straggler"}, ["NOT FOUND"]),
        ({"ranks": (1, 2)}, ["WRONG RANK", "NOT FOUND"]),
        ({"ranks": (1,), "resolved": True}, ["WRONG RANK", "NOT FOUND"]),
        ({"ranks": (1,), "resolved": True, "time": 99}, ["NOT FOUND"]),
    ],
)
def test_only_the_faulty_rank_and_its_function_are_right(change, misses):
    assert read_once(replace(RIGHT, **change)).misses == misses


def test_a_wrong_name_counts_though_it_is_corrected():
    outcome = read_once(replace(RIGHT, ranks=(0,)))
    outcome.read([RIGHT], began=100, now=113)
    assert (outcome.misses, outcome.seconds) == (["WRONG RANK"], 13)
    assert "earlier stall: ranks (0,)" in outcome.details()


def test_any_missed_target_fails_the_campaign():
    good = [read_once(RIGHT), Outcome(HEALTHY, [replace(RIGHT, resolved=True)])]
    assert report(good)[1]
    for bad in (
        read_once(),
        read_once(RIGHT, now=116),
        Outcome(HEALTHY, [RIGHT]),
        Outcome(HEALTHY, error="?"),
    ):
        assert not report([*good, bad])[1]


@pytest.mark.slow
def test_a_stopped_rank_does_not_outlive_its_job(tmp_path):
    plan = Plan(0, "ddp", 2, 0.02, Fault("stopped", "sigstop", rank=1, place="augment", after=0.1))
    with running(plan, tmp_path / "job") as job:
        job.wait_for_fault()
        until(lambda: psutil.Process(job.ranks[1].pid).status() == psutil.STATUS_STOPPED)
        until(lambda: "loss" in read_run(job.run_folder).metrics)
    assert [rank.exitcode for rank in job.ranks] == [-9, -9]
