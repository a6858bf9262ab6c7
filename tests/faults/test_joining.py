"""A rank is heard while its group is being formed, and is missed from the moment that it has a tracker."""

import gc
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack import list_runs, make_tracker, read_run
from ranktrack._runtime import timeouts
from ranktrack._transport.receiver import Receiver
from ranktrack._worker.channel import Channel
from tests.support.jobs import free_port, until

pytestmark = pytest.mark.slow


def console_has(text):
    return Path("runs/a/run.json").exists() and text in read_run("runs/a").console


def as_if_launched(rank, size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    timeouts.STORE_RENDEZVOUS = 0.1


@pytest.mark.parametrize(("method", "backend"), [("env", "gloo"), ("tcp", "gloo"), ("env", "nccl")])
def test_ranks_are_heard_while_they_wait_for_another_and_do_not_count_as_it(ranks, request, method, backend):
    """With NCCL, rank 1 has its group at once, while rank 0 still waits in the rendezvous."""
    port = free_port()
    if backend == "nccl":
        request.getfixturevalue("gpus")

    def work(rank):
        as_if_launched(rank, 3, port)
        url = "env://" if method == "env" else f"tcp://127.0.0.1:{port}"
        tracker = make_tracker(run_id="a", console="python") if rank < 2 else None
        print(f"rank {rank} waits", flush=True)
        if rank == 2:
            until(lambda: console_has("[rank 1] rank 1 waits"))
        if backend == "nccl":
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, url, rank=rank, world_size=3)
        with tracker or make_tracker(run_id="a") as tracker:
            tracker.log_metrics({"rank": rank}, 0)
            dist.barrier()

    ranks(work, 3, backend=None)
    assert read_run("runs/a").metrics["rank"] == [(0, 1)]
    assert "ranktrack:" not in ranks.output()


@pytest.mark.parametrize("port", ["the same", "another"])
def test_a_rendezvous_that_has_failed_can_be_tried_again(ranks, port):
    first = free_port()
    second = first if port == "the same" else free_port()

    def work(rank):
        as_if_launched(rank, 2, first)
        with make_tracker(run_id="a", console="python") as tracker:
            print(f"rank {rank} waits", flush=True)
            with pytest.raises(ConnectionAbortedError):
                dist.init_process_group("failing")
            gc.collect()  # The error may be all that keeps the first store open.
            Path(f"failed-{rank}").touch()
            until(lambda: Path(f"failed-{1 - rank}").exists())
            os.environ["MASTER_PORT"] = str(second)
            dist.init_process_group("gloo")
            tracker.log_metrics({"rank": rank})
            dist.barrier()

    def fail_once_heard(*_):
        until(lambda: console_has("[rank 1] rank 1 waits"))
        raise ConnectionAbortedError

    def register_and_work(rank):
        dist.Backend.register_backend("failing", fail_once_heard, devices=["cpu"])
        work(rank)

    ranks(register_and_work, backend=None)
    assert read_run("runs/a").metrics["rank"] == [(0, 0.5)]


def test_a_rank_that_is_killed_before_rank_zero_has_a_tracker_fails_the_run(ranks):
    def work(rank):
        timeouts.STORE_CARD = 100 if rank else 0
        timeouts.COORDINATOR_QUIET = 0.5
        if rank == 1:
            make_tracker(run_id="a")
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError):
            dist.barrier()
        with make_tracker(run_id="a") as tracker:
            until(lambda: tracker._worker.connection.coordinator._dispatcher)
            until(lambda: tracker._worker.connection.coordinator._dispatcher.membership.joined == 2)

    assert ranks.start(work).exit_codes() == [0, -signal.SIGKILL]
    assert read_run("runs/a").status == "failed"
    assert any(console_has(f"[rank 1] {how}") for how in ("vanished", "killed by SIGKILL", "died without"))


def test_a_rank_that_has_finished_before_rank_zero_has_a_tracker_is_not_missed(ranks):
    def work(rank):
        timeouts.SHUTDOWN_UNSEEN_RANK_ZERO = 0
        timeouts.SHUTDOWN_GOODBYE = timeouts.STORE_CARD = 100
        timeouts.COORDINATOR_QUIET = 0.5
        if rank == 0:
            with pytest.raises(RuntimeError):
                dist.barrier()
        make_tracker(run_id="a").finish()

    ranks(work)
    assert read_run("runs/a").status == "finished"


def test_rank_zero_is_watched_even_if_it_freezes_before_its_first_answer(ranks):
    def work(rank):
        timeouts.STORE_CARD = 100
        Receiver._post_boards = lambda *_: None
        if rank == 0:
            dist.barrier()
        tracker = make_tracker(run_id="a", diagnose=True)
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()
        until(lambda: tracker._worker.collectors.observer._watchdog)
        Path("watched").touch()

    ranks.start(work)
    until(Path("watched").exists)


def test_start_run_waits_for_a_rank_that_is_slow_to_follow(ranks):
    def work(rank):
        timeouts.WORKER_WELCOME = 0
        timeouts.STORE_JOINING = 60
        follow = Channel.follow
        unaware_until = [time.monotonic()]

        def follow_slowly(channel):
            if channel._latest_run <= channel._run:
                unaware_until[0] = time.monotonic()
            return time.monotonic() > unaware_until[0] + 1 and follow(channel)

        if rank == 1:
            Channel.follow = follow_slowly
        with make_tracker(defer=True) as tracker:
            for trial in range(2):
                if rank == 0:
                    tracker.start_run(name=str(trial))
                dist.barrier()
                tracker.log_table("rows", [{"trial": trial}])
                tracker.flush()
                dist.barrier()

    ranks(work)
    found = {run.name: [row["trial"] for row in run.tables["rows"]] for run in list_runs()}
    assert found == {"0": [0, 0], "1": [1, 1]}


def test_a_rank_does_not_wait_for_a_rank_0_that_has_died_while_the_store_lives_on(ranks):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = store.port

    def work(rank):
        os.environ["RANKTRACK_FINISH_TIMEOUT"] = "3600"
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)
        with make_tracker(run_id="a", console="python") as tracker:
            print(f"rank {rank} is here", flush=True)
            until(Path("killed").exists)
            tracker.log_metrics({"loss": 1}, 0)

    ranks.start(work, 2, backend=None)
    until(lambda: console_has("[rank 1] rank 1 is here") and Path("runs/a/ranks.json").exists())
    ranks.processes[0].kill()
    ranks.processes[0].join()
    Path("killed").touch()
    assert ranks.exit_codes() == [-signal.SIGKILL, 0]
