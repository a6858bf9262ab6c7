"""The Accelerate tracker, with the real Accelerate on two ranks."""

import pytest

from ranktrack import list_runs
from tests.integrations.common import EXAMPLES, assert_example_learned, finished_then_crashed
from tests.support.jobs import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

SCRIPT = """
from accelerate import Accelerator
from ranktrack import make_tracker
from ranktrack_integrations.accelerate import RanktrackTracker

for crash in (False, True):
    tracker = make_tracker()
    adapter = RanktrackTracker(tracker)
    accelerator = Accelerator(cpu=True, log_with=adapter)
    accelerator.init_trackers("ignored", config={"lr": 0.1})
    rank = accelerator.process_index
    accelerator.log({"rank 0 alone": 1.0 + rank, "note": "hello"}, step=3)
    tracker.log_metrics({"loss": [1.0, 5.0][rank]}, 3, weight=[30, 10][rank])
    accelerator.wait_for_everyone()
    if crash and rank == 1:
        raise RuntimeError("rank 1 gave up")
    accelerator.wait_for_everyone()
    adapter.finish()  # Unlike `end_training`, this keeps the process group for the second run.
"""


def test_both_ways_to_log_give_what_they_promise_and_a_crash_on_rank_1_fails_the_run(jobs):
    run = finished_then_crashed(jobs.run(*torchrun(2), jobs.script(SCRIPT), check=False))
    assert run.metrics == {"rank 0 alone": [(3, 1.0)], "loss": [(3, 2.0)]}
    assert (run.params, run.texts) == ({"lr": 0.1}, {"note": "hello"})


BY_NAME = """
import ranktrack_integrations.accelerate
from accelerate import Accelerator

for guarded in ("none", "init", "init and log"):
    accelerator = Accelerator(cpu=True, log_with=["ranktrack", "tensorboard"], project_dir="out")
    accelerator.state.destroy_process_group = lambda: None  # The next run needs it.
    rank = accelerator.process_index
    if rank == 0 or guarded == "none":
        accelerator.init_trackers("mine", {"lr": 0.1}, {"ranktrack": {"name": guarded, "dir": "elsewhere"}})
    print("hello")
    if rank == 0 or guarded != "init and log":
        accelerator.log({"loss": [1.0, 5.0][rank]}, 3, {"ranktrack": {"weight": [30, 10][rank]}})
    accelerator.get_tracker("tensorboard").log({"theirs": 1})
    accelerator.get_tracker("ranktrack").log({"own": rank}, 3)
    assert accelerator.get_tracker("ranktrack", unwrap=True).all_reduce()["own"] == 0.5
    accelerator.end_training()
"""


def test_by_name_all_ranks_that_log_count_whichever_of_them_calls_init_trackers(jobs):
    jobs.run(*torchrun(2), jobs.script(BY_NAME))
    runs = list_runs("elsewhere")
    assert {run.name: run.metrics for run in runs} == {
        guarded: {"loss": [(3, loss)], "own": [(3, 0.5)]}
        for guarded, loss in {"none": 2, "init": 2, "init and log": 1}.items()
    }
    for run in runs:
        assert (run.status, run.project, run.params) == ("finished", "mine", {"lr": 0.1})
        assert "[rank 1] hello" in run.console


def test_the_example_learns(jobs):
    jobs.run(*torchrun(2), EXAMPLES / "accelerate_mnist.py", "--epochs", 1)
    run = assert_example_learned("train/loss", "checkpoint", "epoch 1")
    assert len(list(run.artifacts["checkpoint"].glob("random_states_*"))) == 2
