"""A rank leaves the loop before the others, which then fail or hang in a collective."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from ranktrack import make_tracker
from ranktrack._diagnosis.rules import departures
from ranktrack._model.entries import CauseEntry
from ranktrack._model.evidence import CollectiveCall, CollectiveCounts
from tests.faults.test_late_ranks import GLOO_IS_RECORDED, NO_RECORDER
from tests.support.jobs import until
from tests.support.runs import the_run

needs_ranks = pytest.mark.skipif(not GLOO_IS_RECORDED, reason=NO_RECORDER)


def train(tracker, stops_early):
    for step in range(6):
        dist.all_reduce(torch.ones(1))
        tracker.log_metrics({"a": step}, step)
        if stops_early and step == 3:
            break


def exits(stops_early):
    train(make_tracker("ledger"), stops_early)
    sys.exit()


def destroys_its_group_and_works_on(stops_early):
    with make_tracker("ledger") as tracker:
        train(tracker, stops_early)
        dist.destroy_process_group()
        until(lambda: "Connection" in the_run().console)


def finishes_and_exits(stops_early):
    with make_tracker("ledger") as tracker:
        train(tracker, stops_early)
    sys.exit()


def finishes_and_is_terminated(stops_early):
    with make_tracker("ledger") as tracker:
        train(tracker, stops_early)
    dist.destroy_process_group()
    os.kill(os.getpid(), signal.SIGTERM)  # The launcher does so once the others have failed.
    time.sleep(99)


@needs_ranks
@pytest.mark.slow
@pytest.mark.parametrize(
    ("early", "work"),
    [
        (0, exits),
        (0, destroys_its_group_and_works_on),
        (0, finishes_and_exits),
        (0, finishes_and_is_terminated),
        (1, exits),
        (2, finishes_and_exits),
    ],
)
def test_the_run_fails_and_the_rank_that_stopped_is_the_suspect(ranks, jobs, ledger, early, work):
    codes = ranks.start(lambda rank: work(rank == early), 3).exit_codes()
    assert [code for rank, code in enumerate(codes) if rank != early] == [1, 1]
    run = the_run()
    assert (run.status, ledger.statuses[-1]) == ("failed", "failed")
    assert run.metrics["a"] == ledger.points("a") == [(step, step) for step in range(4)]
    (finding,) = run.findings
    assert (finding.ranks, finding.resolved) == ((early,), False)
    assert "never entered all_reduce #5" in finding.text
    assert f"suspect: rank {early}" in jobs.run(sys.executable, "-m", "ranktrack", "why", "latest").output


@needs_ranks
@pytest.mark.slow
def test_ranks_that_end_at_different_times_are_healthy(ranks):
    def work(rank):
        pair = dist.new_group([1, 2])
        tracker = make_tracker()
        train(tracker, stops_early=False)
        if rank == 0:
            dist.destroy_process_group()
            return
        if rank == 2:
            time.sleep(3)
        dist.barrier(pair)  # Rank 0 has left, but nobody needs it.
        tracker.finish()

    ranks(work, 3)
    assert (the_run().status, the_run().findings) == ("finished", [])


def report(number, *, has_left=False):
    return CollectiveCounts({"0": number}, CollectiveCall("all_reduce", number, "0", ""), None, has_left)


@pytest.mark.parametrize(
    ("error", "others", "endings", "suspects"),
    [
        ("RuntimeError: [gloo/pair.cc] closed", [report(4), report(4)], ["finished", "finished"], (1, 2)),
        (
            "torch.distributed.DistBackendError",
            [report(4, has_left=True), report(4)],
            [None, "finished"],
            (1,),
        ),
        ("KeyError: 'gloo'", [report(4, has_left=True), report(5)], ["finished", None], None),
        ("RuntimeError: [gloo] closed", [report(4, has_left=True), report(4)], ["failed", "killed"], None),
        ("RuntimeError: [gloo] closed", [report(5, has_left=True), report(5)], ["finished", None], None),
    ],
)
def test_a_suspect_has_left_without_failing_before_the_collective_that_failed(
    error, others, endings, suspects
):
    reports = dict(enumerate([report(5), *others]))
    found = departures.behind_failure(
        CauseEntry("failed", error, 0), reports, dict(enumerate(endings, 1)), {}
    )
    assert (found and found.ranks) == suspects
