"""The extension for pytorch-pfn-extras, with a real manager on two ranks."""

import sys

import pytest
import torch

from ranktrack import list_runs
from tests.integrations.common import EXAMPLES, assert_example_learned, finished_then_crashed
from tests.support.jobs import require_program, torchrun
from tests.support.runs import versions

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

SCRIPT = """
import pytorch_pfn_extras as ppe, torch
from pytorch_pfn_extras.training import extensions, triggers
from ranktrack import make_tracker
from ranktrack_integrations import process_group
from ranktrack_integrations.ppe import RanktrackExtension

# Rank 0 is best in epoch 2 and rank 1 in epoch 4, but their mean in epoch 3.
LOSSES = [[5, 1, 2, 9], [5, 7, 2, 1]]

def train(tracker, crash):
    rank = tracker.rank
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    manager = ppe.training.ExtensionsManager(model, optimizer, 4, iters_per_epoch=2)
    checkpoints = "reference" if crash else True
    manager.extend(RanktrackExtension(tracker, sync=["val/loss", "train/loss"], checkpoints=checkpoints))
    for key in ("val", "train"):
        snapshot = extensions.snapshot(filename=f"snapshot_{key}_{{.epoch}}", saver_rank=0)
        manager.extend(snapshot, trigger=triggers.MinValueTrigger(f"{key}/loss"))
    manager.extend(extensions.snapshot(filename="snapshot_last", saver_rank=0))
    while not manager.stop_trigger:
        with manager.run_iteration(step_optimizers=["main"]):
            if crash and rank == 1 and manager.iteration == 4:
                raise RuntimeError("rank 1 gave up")
            model(torch.ones(1)).backward()
            loss = LOSSES[rank][manager.epoch]
            ppe.reporting.report({"train/loss": torch.tensor(float(loss))})
            if manager.iteration % 2:
                ppe.reporting.report({"val/loss": loss, "weighed": ([1.0, 5.0][rank], [3, 1][rank])})

with process_group():
    for crash in (False, True):
        with make_tracker() as tracker:
            train(tracker, crash)
"""


def test_best_value_triggers_fire_alike_on_all_ranks_and_a_crash_on_rank_1_fails_the_run(jobs):
    run = finished_then_crashed(jobs.run(*torchrun(2), jobs.script(SCRIPT), check=False))
    assert run.metrics["val/loss"] == [(2, 5), (4, 4), (6, 2), (8, 5)]
    assert run.metrics["train/loss"] == list(enumerate([5, 5, 4, 4, 2, 2, 5, 5], 1))
    assert run.metrics["weighed"] == [(2, 2), (4, 2), (6, 2), (8, 2)]
    best = {f"snapshot_{key}_{epoch}" for key in ("val", "train") for epoch in (1, 2, 3)}
    assert set(run.artifacts) == {*best, "snapshot_last"}
    assert torch.load(run.artifacts["snapshot_last"], weights_only=False)["_start_iteration"] == 8
    assert (versions(run, "snapshot_val_2"), versions(run, "snapshot_last")[-1]) == ([(4,)], (8,))
    assert run.params["optimizers.main.lr"] == 0.1
    crashed = list_runs("runs")[1]
    assert crashed.artifacts == {}
    assert crashed.references["snapshot_val_1"] == (jobs.folder / "result/snapshot_val_1").as_uri()


def test_the_example_learns(jobs):
    require_program("mpirun", "openmpi-bin")
    jobs.run("mpirun", "--oversubscribe", "-n", 2, sys.executable, EXAMPLES / "ppe_mnist.py", "--epochs", 1)
    run = assert_example_learned("train/loss", "snapshot_best", "val/loss")
    assert run.metrics["val/loss"][0][0] == 63
