"""Plain mp.spawn, with Comet's tracker made before the process group."""

import sys

import pytest

from tests.integrations.common import EXAMPLES, assert_example_learned, finished_then_crashed
from tests.support.jobs import free_port
from tests.support.readback import read_comet

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

SCRIPT = """
import sys, torch.distributed as dist, torch.multiprocessing as mp
from ranktrack import make_tracker

def train(rank, crash, port):
    tracker = make_tracker("comet", params={"lr": 0.1})  # The script never finishes it.
    tracker.log_metrics({"early": rank}, 0)
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    tracker.log_metrics({"loss": [1.0, 5.0][rank]}, 1, weight=[30, 10][rank])
    dist.barrier()
    if crash and rank == 1:
        raise RuntimeError("rank 1 gave up")
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    for crash, port in zip((False, True), sys.argv[1:]):
        mp.spawn(train, (crash, port), nprocs=2)
"""


@pytest.fixture(autouse=True)
def _comet_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("COMET_START_ONLINE", "0")
    monkeypatch.setenv("COMET_OFFLINE_DIRECTORY", str(tmp_path / "comet"))


def test_comet_gets_the_mean_and_a_crash_on_rank_1_fails_the_run(jobs):
    finished_then_crashed(
        jobs.run(sys.executable, jobs.script(SCRIPT), free_port(), free_port(), check=False)
    )
    finished, crashed = read_comet("comet")
    assert (finished.status, crashed.status) == ("finished", "failed")
    assert finished.metrics == crashed.metrics == {"early": [(0, 0.5)], "loss": [(1, 2.0)]}


@pytest.mark.parametrize(("nodes", "gpus"), [(1, 2), (2, 1)])
def test_the_example_learns(jobs, tmp_path, nodes, gpus):
    command = [sys.executable, EXAMPLES / "spawn_mnist.py", "--epochs", 1, "--nodes", nodes, "--gpus", gpus]
    command += ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    other = tmp_path / "other-node"
    other.mkdir()
    for job in [jobs.start(*command, "--nr", nr, cwd=other if nr else tmp_path) for nr in range(nodes)]:
        job.wait()

    run = assert_example_learned("train/loss", "model.pt", "on 2 ranks")
    assert not list(other.iterdir())
    (stored,) = read_comet("comet")
    assert (stored.status, stored.metrics) == ("finished", run.metrics)
    assert "model.pt" in stored.artifacts
