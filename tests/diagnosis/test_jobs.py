"""Stalls in real gloo jobs. A stall is made to count sooner than it does for users."""

import ctypes
import datetime
import os
import signal
import sys
import time
import types
from pathlib import Path

import PIL.Image
import pytest
import torch
import torch.distributed as dist

from ranktrack import TrackerError, make_tracker, read_run
from ranktrack._diagnosis.rules import stalls
from ranktrack._journal import diagnosis_files as ranks_file
from ranktrack._journal.diagnosis_files import stalled_since
from ranktrack._journal.read import summary
from tests.support.jobs import until

pytestmark = pytest.mark.slow
RUN = Path("runs/run")
GO_ON = Path("go-on")


def read_shard(how):
    if how == "python":
        until(GO_ON.exists)
    elif how == "gil":
        ctypes.PyDLL(None).open(os.fsencode("fifo"), os.O_RDONLY)  # until somebody opens the other end
    elif how == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif how == "barrier":
        dist.barrier()


def training(faulty, how, at=8, timeout=None, **arguments):
    def work(rank):
        stalls.SHORTEST_STALL = 1000 if timeout else 5
        group = dist.new_group(timeout=datetime.timedelta(seconds=timeout)) if timeout else None
        model = torch.nn.Linear(4, 4)
        with make_tracker(run_id="run", **arguments) as tracker:
            for step in range(12):
                if (rank, step) == (faulty, at):
                    until((RUN / "ranks.json").exists)
                    read_shard(how)
                time.sleep(0.1)
                loss = model(torch.ones(4)).sum()
                loss.backward()
                dist.all_reduce(model.weight.grad, group=group)
                tracker.log_metrics({"loss": loss}, step)

    return work


def found(condition=lambda finding: True):
    def look():
        try:
            return [finding for finding in read_run(RUN).findings if condition(finding)]
        except TrackerError:
            return []

    return until(look)[-1]


@pytest.mark.parametrize(
    ("faulty", "how", "at", "words"),
    [
        (2, "python", 8, "and has not entered all_reduce #9\n  2 ranks wait for it in"),
        (0, "python", 0, "before the first logged step"),
        (2, "gil", 8, "holds the GIL in test_jobs.py"),
        (0, "gil", 8, "holds the GIL in test_jobs.py"),
        (1, "stop", 8, "is stopped"),
        (0, "stop", 8, "is stopped"),
    ],
)
def test_a_stall_is_named_while_it_lasts_and_resolved_after(ranks, faulty, how, at, words):
    os.mkfifo("fifo")
    ranks.start(training(faulty, how, at), size=3)
    finding = found(lambda finding: words in finding.text)
    assert (finding.kind, finding.ranks, finding.resolved) == ("stall", (faulty,), False)
    assert how == "stop" or finding.where.endswith(" in read_shard" if how == "gil" else " in until")
    until(lambda: stalled_since(summary.load(RUN), RUN))
    until(lambda: "ranktrack: no step for" in ranks.output(1 if faulty == 0 and how != "python" else 0))

    GO_ON.touch()
    os.close(os.open("fifo", os.O_RDWR))
    os.kill(ranks.processes[faulty].pid, signal.SIGCONT)
    assert ranks.exit_codes() == [0] * 3, ranks.output()
    run = read_run(RUN)
    assert run.status == "finished" and len(run.metrics["loss"]) == 12
    assert {(f.ranks, f.resolved) for f in run.findings} >= {((faulty,), True)}
    assert all(finding.resolved for finding in run.findings)
    assert "internal error" not in ranks.output()


def test_with_ranks_0_and_1_frozen_the_next_one_names_them(ranks):
    def work(rank):
        training(rank if rank < 2 else None, "gil")(rank)

    os.mkfifo("fifo")
    ranks.start(work, size=4)
    finding = found(lambda finding: finding.ranks == (0, 1))
    assert "hold the GIL in test_jobs.py" in finding.text
    assert "no step for" not in ranks.output(3)


def test_a_rank_that_is_still_importing_has_not_stalled(ranks):
    def work(rank):
        stalls.SHORTEST_STALL = 5
        with make_tracker(run_id="run"):
            for number in range(40 * rank):
                sys.modules[f"library_{number}"] = types.ModuleType("library")
                time.sleep(0.2)
            dist.barrier()

    ranks.start(work, size=2)

    assert ranks.exit_codes() == [0, 0], ranks.output()
    assert read_run(RUN).findings == []


def test_a_rank_in_another_collective_is_named_and_pictured(ranks):
    ranks.start(training(1, "barrier"), size=3)
    finding = found(lambda finding: finding.ranks)
    assert finding.ranks == (1,) and finding.where.endswith(" in read_shard")
    [(_, picture)] = until(lambda: read_run(RUN).images.get("findings/ranks"))
    assert PIL.Image.open(picture).width > 500


def test_a_timeout_blames_the_rank_that_was_waited_for_and_keeps_every_stack(ranks):
    ranks.start(training(2, "python", timeout=8), size=3)
    until(lambda: not ranks.processes[0].is_alive())
    run = read_run(RUN)
    assert run.status == "failed"
    assert [(finding.ranks, finding.resolved) for finding in run.findings] == [((2,), False)]
    assert "[rank 2] was here when the run ended" in run.console and "in read_shard" in run.console
    assert ["read_shard" in state.location.stack for state in ranks_file.read_ranks(RUN).states] == [
        False,
        False,
        True,
    ]


def test_a_rank_0_that_has_finished_is_not_taken_for_frozen(ranks):
    def work(rank):
        stalls.SHORTEST_STALL = 5
        tracker = make_tracker(run_id="run")
        until((RUN / "ranks.json").exists)
        if rank == 0:
            tracker.finish()
            time.sleep(9)
        dist.barrier()
        tracker.finish()

    ranks(work)
    assert all(finding.resolved for finding in read_run(RUN).findings) and "GIL" not in ranks.output()


def test_without_diagnosis_nothing_is_observed(ranks):
    ranks(training(None, None, diagnose=False))
    assert ranks_file.read_ranks(RUN) is None and read_run(RUN).findings == []
