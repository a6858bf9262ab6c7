"""A store connection that breaks or goes silent costs nothing."""

import os
import threading
import time
from pathlib import Path

import cloudpickle
import pytest
import torch.distributed as dist

from ranktrack import make_tracker
from tests.support.connections import Proxy, reset_connections
from tests.support.jobs import ROOT, free_port, torchrun, until
from tests.support.runs import the_run

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

UNDER_TORCHRUN = """
    import os, pathlib, pickle, torch.distributed as dist
    pickle.loads(pathlib.Path("work").read_bytes())(int(os.environ["RANK"]), int(os.environ["MASTER_PORT"]))
    dist.destroy_process_group()
"""


@pytest.fixture
def launch(ranks, jobs):
    """Runs `work(rank, port)` on two ranks, which are to form their group through the store at `port`."""

    def run(store, work):
        if store == "torchrun":
            Path("work").write_bytes(cloudpickle.dumps(work))
            jobs.run(*torchrun(), jobs.script(UNDER_TORCHRUN), env={"PYTHONPATH": ROOT})
        else:
            port = free_port()
            ranks(lambda rank: work(rank, port), backend=None)

    return run


def join(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)


def connected_tracker():
    tracker = make_tracker()
    tracker.all_reduce()
    tracker.flush()
    return tracker


def log(tracker, steps, pause=0.01):
    for step in steps:
        tracker.log_metrics({"mean": step + 10 * tracker.rank}, step)
        tracker.log_metrics({"sum": 1}, step, reduce="sum")  # A sum shows a value that arrives twice.
        print("step", step)
        time.sleep(pause)


def totals(steps):
    return {"mean": sum(steps) / len(steps) + 5, "sum": 2 * len(steps)}


def assert_exact(count):
    run = the_run()
    steps = range(count)
    assert run.metrics == {"mean": [(step, step + 5) for step in steps], "sum": [(step, 2) for step in steps]}
    assert run.status == "finished", run.console
    assert [run.console.count(f"[rank 1] step {step}\n") for step in steps] == [1] * count


@pytest.mark.parametrize(("store", "victim"), [("tcp", 0), ("tcp", 1), ("torchrun", 1)])
def test_a_reset_in_mid_run_loses_nothing(launch, store, victim):
    def work(rank, port):
        join(rank, port)
        with connected_tracker() as tracker:
            log(tracker, range(30))
            assert rank != victim or reset_connections(port)
            log(tracker, range(30, 60))

    launch(store, work)
    assert_exact(60)


@pytest.mark.parametrize("store", ["tcp", "torchrun"])
def test_resets_again_and_again_on_both_ranks_lose_and_repeat_nothing(launch, store):
    def work(rank, port):
        def keep_resetting():
            for _ in range(30):
                reset_connections(port)
                time.sleep(0.07 + 0.04 * rank)

        join(rank, port)
        with connected_tracker() as tracker:
            threading.Thread(target=keep_resetting, daemon=True).start()
            for start in range(0, 200, 20):
                steps = range(start, start + 20)
                log(tracker, steps)
                assert tracker.all_reduce(timeout=60) == totals(steps)

    launch(store, work)
    assert_exact(200)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("moment", ["before", "during"])
@pytest.mark.parametrize("call", ["all_reduce", "finish"])
def test_a_reset_around_a_call_that_waits_loses_nothing(launch, call, moment, victim):
    def work(rank, port):
        def reset():
            reset_connections(port)
            Path("reset").touch()

        join(rank, port)
        with connected_tracker() as tracker:
            if rank != victim:  # It stays away, so that the victim is still waiting at the reset.
                until(Path("reset").exists)
            log(tracker, range(20), pause=0)
            if rank == victim and moment == "before":
                reset()
            elif rank == victim:
                is_brief = (call, rank) == ("finish", 1)  # That call waits only for rank 0's thread.
                threading.Timer(0.005 if is_brief else 0.5, reset).start()
            if call == "all_reduce":
                assert tracker.all_reduce(timeout=60) == totals(range(20))
        dist.barrier()

    launch("tcp", work)
    assert_exact(20)


def test_a_tracker_made_after_a_reset_works(launch):
    def work(rank, port):
        join(rank, port)
        dist.barrier()
        assert reset_connections(port)
        with connected_tracker() as tracker:
            log(tracker, range(20), pause=0)

    launch("tcp", work)
    assert_exact(20)


@pytest.mark.parametrize(("store", "victim", "reduces"), [("tcp", 1, True), ("torchrun", 0, False)])
def test_a_connection_that_goes_silent_for_ever_is_replaced(launch, store, victim, reduces):
    def work(rank, port):
        if rank == victim:
            proxy = Proxy(port)
            port = proxy.port
            os.environ["MASTER_PORT"] = str(port)
        join(rank, port)
        with connected_tracker() as tracker:
            log(tracker, range(30))
            if rank == victim:
                proxy.silence()
            log(tracker, range(30, 60))
            if reduces:
                assert tracker.all_reduce(timeout=60) == totals(range(60))

    launch(store, work)
    assert_exact(60)


ACROSS_A_CABLE = """
    from pathlib import Path
    import torch.distributed as dist
    from tests.faults.test_connections import connected_tracker, log, until

    dist.init_process_group("gloo")
    with connected_tracker() as tracker:
        log(tracker, range(100))  # By now gloo's connections are idle, so they outlast the cut.
        Path(f"ready{tracker.rank}").touch()
        log(tracker, range(100, 400))
        until(Path("mended").exists)
        log(tracker, range(400, 440))
        dist.barrier()
    dist.destroy_process_group()
"""


def test_a_link_that_is_cut_until_the_kernel_gives_up_loses_nothing(jobs, two_nodes):
    def connections():
        return set(jobs.run(*two_nodes[1], "ss", "-Htn", "state", "established").output.split()[2::4])

    script = jobs.script(ACROSS_A_CABLE)
    env = {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": ROOT}
    started = []
    for node, prefix in enumerate(two_nodes):
        jobs.run(*prefix, "sh", "-c", "echo 3 > /proc/sys/net/ipv4/tcp_retries2")  # It is per namespace.
        flags = (
            f"--nnodes 2 --node-rank {node} --nproc-per-node 1 --master-addr 10.77.0.1 --master-port 29500"
        )
        started.append(jobs.start(*prefix, "torchrun", *flags.split(), script, env=env))
    until(lambda: Path("ready0").exists() and Path("ready1").exists())
    before = connections()
    jobs.run(*two_nodes[0], "ip", "link", "set", "eth0", "down")
    until(lambda: before - connections())
    jobs.run(*two_nodes[0], "ip", "link", "set", "eth0", "up")
    Path("mended").touch()
    for job in started:
        job.wait()
    assert_exact(440)
