"""A `multiprocessing` child, which cannot tell whether a process group is yet to come."""

import signal
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.multiprocessing

from ranktrack import list_runs, make_tracker
from tests.support.jobs import free_port
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

POINTS = [(step, step) for step in range(20)]
KILLED = """
    import multiprocessing, os, pathlib, signal, sys, time
    from ranktrack import make_tracker

    def work():
        tracker = make_tracker("ledger", params={"lr": 0.1})
        pathlib.Path("model.pt").write_text("weights")
        tracker.log_artifact("model.pt")
        for step in range(20):
            tracker.log_metrics({"a": step}, step)
            time.sleep(0.05)
        for _ in range(40):  # These may be lost.
            tracker.log_metrics({"last": 1})
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    if __name__ == "__main__":
        child = multiprocessing.get_context(sys.argv[1]).Process(target=work)
        child.start()
        child.join()
        print("exit code", child.exitcode)
"""


def kill_a_child(jobs, method, **env):
    job = jobs.run(sys.executable, jobs.script(KILLED), method, env=env)
    assert f"exit code {-signal.SIGKILL}" in job.output


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_killed_child_leaves_a_failed_run_that_can_be_delivered(jobs, ledger, method):
    kill_a_child(jobs, method)
    run = the_run()
    assert (run.status, run.params, run.metrics["a"]) == ("failed", {"lr": 0.1}, POINTS)
    assert run.artifacts["model.pt"].read_text() == "weights"
    jobs.run(sys.executable, "-m", "ranktrack", "sync", "latest")
    assert (ledger.points("a"), ledger.statuses) == (POINTS, ["failed"])


def test_the_run_of_a_killed_child_is_resumed_by_its_id(jobs, ledger):
    kill_a_child(jobs, "fork", RANKTRACK_RUN_ID="r")
    assert (the_run().id, the_run().status, the_run().metrics["a"]) == ("r", "failed", POINTS)
    with make_tracker("ledger", run_id="r") as tracker:
        tracker.log_metrics({"a": 20})
    assert the_run().status == "finished"
    assert the_run().metrics["a"] == ledger.points("a") == [*POINTS, (20, 20)]


def test_a_killed_child_that_was_to_resume_a_run_leaves_its_values_beside_it(jobs, ledger):
    with make_tracker("ledger", run_id="r") as tracker:
        tracker.log_metrics({"a": 5}, -1)
    kill_a_child(jobs, "fork", RANKTRACK_RUN_ID="r")
    found = [(run.id[:2], run.status, run.metrics["a"]) for run in list_runs()]
    assert found == [("r", "finished", [(-1, 5)]), ("r-", "failed", POINTS)]


@pytest.mark.parametrize("run_id", [None, "new", "resumed"])
def test_ranks_that_log_long_before_their_group_leave_one_run_and_nothing_else(ranks, ledger, run_id):
    def train(rank, port):
        with make_tracker("ledger", run_id=run_id, params={"rank": rank}) as tracker:
            for step in range(20):
                tracker.log_metrics({"a": step + 10 * rank}, step)
                time.sleep(0.1)
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            tracker.log_metrics({"a": 20 + 10 * rank})
        dist.destroy_process_group()

    def spawn(_):
        torch.multiprocessing.start_processes(train, [free_port()], nprocs=2, start_method="fork")

    if run_id == "resumed":
        make_tracker(run_id=run_id).finish()
    ranks(spawn, 1, None)
    run = the_run()
    assert list(Path("runs").iterdir()) == [Path("runs", run_id or run.id)]
    assert (run.status, run.params) == ("finished", {"rank": 0})
    assert run.metrics["a"] == ledger.points("a") == [(step, step + 5) for step in range(21)]
    assert [record["id"] for record in ledger.records("open")] == [run.id]
    assert ledger.statuses[-1] == "finished" and "failed" not in ledger.statuses
