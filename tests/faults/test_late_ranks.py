"""Rank 0's `finish` waits for ranks that are only late, and not for those that wait for rank 0."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack import make_tracker
from ranktrack._diagnosis.evidence.collectives import has_pending_collective
from ranktrack._runtime import timeouts
from tests.support.jobs import until
from tests.support.runs import the_run
from tests.support.threads import warnings_in

pytestmark = pytest.mark.slow

LATENESS = 7
BOTH = [(step, 0.5) for step in range(10)]
RANK_ZERO_ALONE = BOTH[:5] + [(step, 0) for step in range(5, 10)]
GLOO_IS_RECORDED = hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json")
NO_RECORDER = "this torch's flight recorder covers only NCCL"


def held_up_by(delay):
    """Rank 1 calls `delay` halfway, from when rank 0 has logged everything."""

    def work(rank):
        with make_tracker() as tracker:
            for step in range(10):
                if (rank, step) == (1, 5):
                    until(Path("finishing").exists)
                    delay()
                tracker.log_metrics({"a": rank}, step)
            Path("finishing").touch()
        Path(f"finished{rank}").touch()

    return work


@pytest.mark.parametrize("kind", ["table", "text"])
def test_a_rank_that_logs_no_metric_is_waited_for(ranks, kind):
    def log(tracker, text):
        if kind == "table":
            tracker.log_table("samples", {"text": text})
        else:
            tracker.log_text("sample", text, any_rank=True)

    def work(rank):
        timeouts.WORKER_FLUSH = 60
        with make_tracker() as tracker:
            if rank == 1:
                log(tracker, "first")
                tracker.flush()
            dist.barrier()
            if rank == 1:
                time.sleep(LATENESS)
                log(tracker, "last")

    ranks(work)
    run = the_run()
    rows = [row["text"] for row in run.tables.get("samples", ())]
    assert "last" in [*rows, *run.texts.values()]


def compute():
    end = time.monotonic() + LATENESS
    while time.monotonic() < end:
        torch.ones(100, 100) @ torch.ones(100, 100)


@pytest.mark.parametrize("delay", [lambda: time.sleep(LATENESS), compute], ids=["asleep", "computing"])
def test_a_rank_that_is_alive_and_behind_is_waited_for(ranks, delay):
    ranks(held_up_by(delay))
    assert (the_run().status, the_run().metrics) == ("finished", {"a": BOTH})
    assert warnings_in(ranks.output()) == []


@pytest.mark.skipif(not GLOO_IS_RECORDED, reason=NO_RECORDER)
def test_a_rank_whose_collectives_completed_out_of_order_is_not_taken_for_waiting(ranks):
    def work(rank):
        pending = []
        for _ in range(20):  # gloo runs two at a time, as with DDP's buckets.
            for started in [dist.all_reduce(torch.ones(size), async_op=True) for size in (2_000_000, 1)]:
                started.wait()
            until(lambda: not has_pending_collective(), 10)
        if rank == 0:
            started = dist.barrier(async_op=True)
            pending.append(has_pending_collective())
            Path("asked").touch()
            started.wait()
        else:
            until(Path("asked").exists)
            dist.barrier()
        return pending

    assert ranks(work) == [[True], []]


def crash():
    raise KeyError("boom")


@pytest.mark.parametrize(
    ("end", "code", "logged"),
    [
        (crash, 1, "KeyError: 'boom'"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            -signal.SIGKILL,
            "(vanished|killed by SIGKILL|died without)",
        ),
    ],
    ids=["raises", "is killed"],
)
def test_a_rank_that_dies_during_the_wait_fails_the_run(ranks, monkeypatch, end, code, logged):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "600")  # This is longer than the test waits.
    assert ranks.start(held_up_by(lambda: (time.sleep(LATENESS), end()))).exit_codes() == [0, code]
    assert (the_run().status, the_run().metrics) == ("failed", {"a": RANK_ZERO_ALONE})
    assert re.search(rf"\[rank 1\] {logged}", the_run().console)


def test_a_rank_that_is_later_than_the_limit_is_named(ranks, monkeypatch):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "3")
    ranks(held_up_by(lambda: until(Path("finished0").exists)))
    assert (the_run().status, the_run().metrics) == ("finished", {"a": RANK_ZERO_ALONE})
    (warning,) = warnings_in(ranks.output(0))
    assert "rank 1" in warning


WAITS = {
    "a barrier": lambda rank, model: dist.barrier(),
    "an async collective": lambda rank, model: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "DDP's backward": lambda rank, model: model(torch.ones(1)).sum().backward(),
    "a recv": lambda rank, model: dist.recv(torch.ones(1), 0) if rank else dist.send(torch.ones(1), 1),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_rank_that_waits_for_rank_zero_is_not_waited_for(ranks, monkeypatch, wait):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "600")  # This is longer than the test waits.
    needs_model = wait is WAITS["DDP's backward"]
    if not GLOO_IS_RECORDED and (needs_model or wait is WAITS["an async collective"]):
        pytest.skip(NO_RECORDER)

    def work(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)) if needs_model else None
        tracker = make_tracker()
        for step in range(10):
            tracker.log_metrics({"a": rank}, step)
        if rank == 0:
            tracker.finish()
        wait(rank, model)

    ranks(work)
    assert (the_run().status, the_run().metrics) == ("finished", {"a": BOTH})
