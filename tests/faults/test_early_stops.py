"""A rank leaves the loop before the others, which then fail or hang in a collective."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack import make_tracker
from ranktrack._diagnosis.rules import departures
from ranktrack._model.entries import CauseEntry
from tests.diagnosis.rules.states import group, job, rank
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
    assert (
        f"ank {early} ("
        in jobs.run(sys.executable, "-m", "ranktrack", "why", "latest").output.splitlines()[3]
    )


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


@needs_ranks
@pytest.mark.slow
@pytest.mark.parametrize(("size", "suspects"), [(3, (0,)), (2, ())])
def test_a_collective_that_one_rank_makes_after_the_loop_is_not_blamed_on_the_others(ranks, size, suspects):
    def work(rank):
        with make_tracker() as tracker:
            train(tracker, stops_early=False)
            if rank == 0:
                until(lambda: len(list(Path().glob("finished-*"))) == size - 1)
                dist.broadcast(torch.ones(1), 1)
        Path(f"finished-{rank}").touch()
        sys.exit()

    assert ranks.start(work, size).exit_codes()[0] == 1
    (finding,) = the_run().findings
    assert (the_run().status, finding.ranks) == ("failed", suspects)
    assert "entered broadcast #7, but rank" in finding.text and finding.text.count(" in work") == 1
    assert bool(finding.where) == bool(suspects)


LEFT = {"has_left": True}
GLOO = "RuntimeError: [gloo/pair.cc] closed"


@pytest.mark.parametrize(
    ("error", "others", "suspects"),
    [
        (GLOO, [(4, LEFT), (5, {})], (1,)),
        ("torch.distributed.DistBackendError", [(4, {"ending": "finished"}), (5, {})], (1,)),
        (GLOO, [(4, LEFT), (4, {"ending": "finished"})], (0,)),
        (GLOO, [(4, LEFT), (4, {})], ()),  # Rank 2 has yet to show which side it is on.
        ("KeyError: 'gloo'", [(4, LEFT), (5, {})], None),
        (GLOO, [(4, LEFT | {"ending": "failed"}), (4, LEFT | {"ending": "killed"})], None),
        (GLOO, [(5, LEFT), (5, {})], None),
    ],
)
def test_the_smaller_side_of_a_broken_collective_is_at_fault(error, others, suspects):
    states = [
        rank(number, group(3, queued), **rest) for number, (queued, rest) in enumerate([(5, {}), *others])
    ]
    found = departures.behind_failure(CauseEntry("failed", error, 0), job(states))
    assert (found and found.ranks) == suspects
