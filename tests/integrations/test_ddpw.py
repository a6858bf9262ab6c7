"""ddpw 5 and 6. TEST_DDPW6 names a folder with a second copy, of version 6, if 5 is the one installed."""

import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.integrations.common import EXAMPLES, assert_example_learned, finished_then_crashed
from tests.support.jobs import free_port, require

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

DDPW6 = os.environ.get("TEST_DDPW6") and Path(os.environ["TEST_DDPW6"]).resolve()

SCRIPT = """
import sys, ddpw, torch, torch.distributed as dist
from ranktrack_integrations.ddpw import tracked

# ddpw starts one rank per GPU, and has no way to ask for two on a CPU. The rest of it is real.
V5 = hasattr(ddpw.Platform, "n_gpus")
if V5:
    ddpw.platform.device_count = lambda: 2
else:
    ddpw.functional.set_default_device = lambda *args: None
    ddpw.Platform.world_size = 2

def task(*args, tracker, **kwargs):
    rank, crash = (args[0], args[3]) if V5 else (kwargs["global_rank"], args[0])
    for epoch in (1, 2):
        for loss, size in [[(1.0, 20), (4.0, 10)], [(6.0, 10)]][rank]:
            tracker.log_metrics({"loss": loss / epoch}, epoch, weight=size)
        dist.barrier()
    print("hello from", rank)
    if crash and rank == 1:
        raise RuntimeError("rank 1 gave up")
    dist.barrier()

if __name__ == "__main__":
    assert V5 == (sys.argv[1] == "5")
    for crash, port in zip((False, True), sys.argv[2:]):
        how = {"n_gpus" if V5 else "n_gpus_per_node": 2, "master_addr": "127.0.0.1", "master_port": port}
        platform = ddpw.Platform(device="gpu", backend="gloo", **how)
        ddpw.Wrapper(platform).start(tracked(task, params={"lr": 0.1}), crash)
"""


@pytest.fixture(params=["5", "6"])
def major(request, monkeypatch):
    if not version("ddpw").startswith(request.param):
        if request.param == "5":
            pytest.skip("ddpw 6 is installed, not 5")
        cure = "pip install --no-deps --ignore-requires-python --target DIR 'ddpw==6.2.*'; set TEST_DDPW6=DIR"
        require(DDPW6 and (DDPW6 / "ddpw").is_dir(), cure)
        monkeypatch.setenv("PYTHONPATH", str(DDPW6), prepend=os.pathsep)
    return request.param


def test_the_epoch_loss_is_the_true_mean_and_a_crash_on_rank_1_fails_the_run(jobs, major):
    job = jobs.run(sys.executable, jobs.script(SCRIPT), major, free_port(), free_port(), check=False)
    run = finished_then_crashed(job)
    assert run.metrics == {"loss": [(1, 3.0), (2, 1.5)]}
    assert run.params == {"lr": 0.1}
    assert "[rank 1] hello from 1" in run.console


def test_the_example_learns(jobs, major):
    jobs.run(sys.executable, EXAMPLES / "ddpw_mnist.py", "--epochs", 2)
    assert_example_learned("train/loss", "model.pt", "epoch 2")


def test_mistakes_show_before_anything_is_launched():
    from ranktrack_integrations.ddpw import tracked

    with pytest.raises(TypeError, match="keyword argument `tracker`"):
        tracked(lambda global_rank, local_rank, group, args: None)
    with pytest.raises(TypeError, match="projcet"):
        tracked(lambda tracker: None, projcet="mnist")
