"""Thousands of keys, in the shapes in which real jobs log them."""

import itertools
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from ranktrack import make_tracker, read_run
from ranktrack._coordinator import dispatcher, membership
from ranktrack._transport import outbox
from tests.support.jobs import until
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

NAMES = [f"layer{index}/norm" for index in range(30_000)]


def log_key_by_key(rank):
    """3,000 calls a step, until it is stopped."""
    with make_tracker() as tracker:
        for step in itertools.count():
            for name in NAMES[:3000]:
                tracker.log_metrics({name: step + rank}, step)
            if dist.is_initialized():
                dist.barrier()
            Path(f".step{rank}").write_text(str(step))
            Path(f".step{rank}").rename(f"step{rank}")
            time.sleep(999 if step == 29 else 0.1)


def has_logged(rank, step):
    return Path(f"step{rank}").exists() and int(Path(f"step{rank}").read_text()) >= step


def test_thousands_of_calls_a_step_reach_the_disk_with_no_flush(ranks):
    (process,) = ranks.start(log_key_by_key, 1, None).processes
    until(lambda: has_logged(0, 29))
    until(lambda: len(the_run().metrics.get(NAMES[2999], ())) == 30)
    process.kill()
    process.join()
    assert (the_run().status, ranks.output()) == ("failed", "")
    assert the_run().metrics == {name: [(step, step) for step in range(30)] for name in NAMES[:3000]}


def test_sigterm_leaves_every_point_of_thousands_of_keys_exact(ranks):
    processes = ranks.start(log_key_by_key).processes
    until(lambda: has_logged(0, 29) and has_logged(1, 29))
    for process in processes:
        os.kill(process.pid, signal.SIGTERM)
    ranks.exit_codes()
    assert the_run().status == "killed"
    assert the_run().metrics == {name: [(step, step + 0.5) for step in range(30)] for name in NAMES[:3000]}


def test_each_rank_may_log_its_own_random_tenth_of_the_keys(ranks):
    def chosen(rank, step):
        return random.Random(2 * step + rank).sample(NAMES[:10_000], 1000)

    def work(rank):
        with make_tracker() as tracker:
            for step in range(60):
                tracker.log_metrics(dict.fromkeys(chosen(rank, step), 1 + rank), step, reduce="sum")
                time.sleep(0.01)

    ranks(work)
    expected = {}
    for step, rank in itertools.product(range(60), range(2)):
        for name in chosen(rank, step):
            expected.setdefault(name, {}).setdefault(step, 0)
            expected[name][step] += 1 + rank
    assert the_run().metrics == {name: list(points.items()) for name, points in expected.items()}


def test_a_rank_that_is_late_with_eleven_thousand_keys_still_counts(ranks):
    def work(rank):
        with make_tracker() as tracker:
            for step in range(100):
                tracker.log_metrics(dict.fromkeys(NAMES[:11_000], step + rank), step)
                if step == 0:
                    tracker.flush()
                    dist.barrier()
                    until(lambda: not rank or Path("ahead").exists())
            tracker.flush()
            Path("ahead").touch()

    ranks(work)
    run = the_run()
    assert (run.console, len(run.summary)) == ("", 11_000)
    for name in NAMES[:11_000:500]:
        assert run.series(name).values.tolist() == [step + 0.5 for step in range(100)]


def test_more_than_rank_zero_can_take_is_reported_and_no_point_passes_for_complete(ranks, ledger):
    def work(rank):
        membership.BEHIND = membership.WARN_AFTER = 0.1
        if rank == 0:
            outbox.MAX_BYTES = 300_000
        receive = dispatcher.Dispatcher.receive
        dispatcher.Dispatcher.receive = lambda *arguments: (time.sleep(0.7), receive(*arguments))
        with make_tracker("ledger") as tracker:
            tracker.flush()
            for step in itertools.count():
                if step % 200 == 0:
                    console = "" if rank else read_run(tracker.run_dir).console
                    has_warned = ["keep up" in console and "newer ones are dropped" in console]
                    dist.broadcast_object_list(has_warned)
                    if has_warned[0]:
                        break
                    time.sleep(0.01)
                tracker.log_metrics({"a": 1, "b": 1}, step, reduce="sum")
            dispatcher.Dispatcher.receive = receive

    ranks(work)
    assert {value for _, value in the_run().metrics["a"]} == {1, 2}
    assert {value for _, value in ledger.points("a")} == {2}
