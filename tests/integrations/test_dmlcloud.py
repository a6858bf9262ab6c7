"""The dmlcloud callback, with real pipelines."""

import pytest

from ranktrack import list_runs
from tests.integrations.common import (
    EXAMPLES,
    assert_example_learned,
    finished_then_crashed,
    only_run,
    values,
)
from tests.support.jobs import torchrun
from tests.support.runs import versions

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

SCRIPT = """
import dmlcloud as dml, torch
from ranktrack import make_tracker
from ranktrack_integrations.dmlcloud import RanktrackCallback

class Count(dml.Stage):
    def pre_stage(self):
        self.add_column("Seen", "count")

    def run_epoch(self):
        for _ in range(30):
            self.log("loss", float(self.global_step + 10 * dml.rank()))
            self.log("count", 1 + dml.rank(), reduction="sum")
            self.finish_step()
        if self.config.error in ("stop", "crash") and dml.rank() == dml.world_size() - 1:
            raise KeyboardInterrupt if self.config.error == "stop" else RuntimeError("rank 1 gave up")
        if self.current_epoch == 1:
            self.log("late", float(dml.rank()), reduction="max", log_step=False)
        if dml.is_root():
            torch.save(self.current_epoch, self.run_dir / "model.pt")

def train(error):
    pipe = dml.Pipeline({"error": error, "optimizer": {"lr": 0.1}})
    pipe.append(Count("first", epochs=2))
    pipe.append(Count("second", epochs=1))
    pipe.enable_checkpointing("checkpoints")
    with make_tracker() as tracker:
        checkpoints = {"quiet": False, "refer": "reference"}.get(error, True)
        pipe.add_callback(RanktrackCallback(tracker, checkpoints=checkpoints))
        pipe.run()
"""


def test_reduced_values_arrive_unchanged_and_a_crash_on_rank_1_fails_the_run(jobs):
    script = jobs.script(SCRIPT + "train(None); train('crash')")
    run = finished_then_crashed(jobs.run(*torchrun(2), script, check=False))
    assert run.metrics["loss"] == [(1, 19.5), (2, 49.5), (3, 19.5)]
    assert run.metrics["count"] == [(1, 90), (2, 90), (3, 90)]
    assert run.metrics["late"] == [(2, 1)]
    # dmlcloud reduces after a stage's first step, then every 50 steps, and at the stage's end.
    assert run.metrics["step/loss"] == [(1, 5), (51, 30.5), (60, 60), (61, 5), (90, 20)]
    assert sum(values(run, "step/count")) == 270
    assert run.params["optimizer.lr"] == 0.1
    assert "Seen" in run.console
    assert list(run.artifacts) == ["model.pt"]
    assert versions(run, "model.pt") == [(1,), (2,), (3,)]


def test_ctrl_c_kills_the_run_although_the_pipeline_swallows_it(jobs):
    jobs.python(SCRIPT + "train('stop')")
    only_run("killed")


def test_checkpoints_can_be_turned_off_or_referred_to(jobs):
    jobs.python(SCRIPT + "train('quiet'); train('refer')")
    runs = {run.params["error"]: run for run in list_runs("runs")}
    assert [(len(run.metrics["loss"]), run.artifacts) for run in runs.values()] == [(3, {})] * 2
    assert (runs["quiet"].references, list(runs["refer"].references)) == ({}, ["model.pt"])


def test_the_example_learns(jobs):
    jobs.run(*torchrun(2), EXAMPLES / "dmlcloud_mnist.py", "--epochs", 2)
    run = assert_example_learned("train/loss", "model.pt", "Accuracy")
    assert values(run, "train/samples") == [4000, 4000]
