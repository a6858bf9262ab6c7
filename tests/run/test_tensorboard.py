"""What a script gives to a `SummaryWriter` is in the run, and in the writer's own files."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.run.common import launch
from tests.support.jobs import torchrun
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

WRITERS = """
import torch
import torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter

dist.init_process_group("gloo")
rank = dist.get_rank()
train, val = (SummaryWriter(f"boards/{rank}/{name}") for name in ("train", "val"))
for step in range(2):
    train.add_scalar("loss", 0.1 + rank, global_step=step)
    val.add_scalar(tag="loss", scalar_value=torch.tensor(3.0), global_step=step + 0.5)
train.add_histogram("weights", torch.arange(10.0) + 10 * rank, 1)
if rank == 1:
    train.add_scalars("pair", {"a": 1, "b": 2}, 5)
    train.add_images("digits", torch.rand(2, 3, 4, 4), 1)
    train.add_audio("beep", torch.zeros(1, 100), 1)
    train.add_text("sample", "once upon", 1)
    train.add_text("config", "plain")
    train.add_hparams({"lr": 0.1}, {"score": 0.9})
    train.add_histogram_raw("binned", 1, 3, 4, 8, 18, [2, 3], [1, 3], 1)
    for step in range(2):
        train.add_pr_curve("pr", torch.ones(2), torch.ones(2), step)
train.close(), val.close()
dist.barrier()
dist.destroy_process_group()
"""


def test_the_writers_calls_are_taken_from_every_rank(jobs):
    job = launch(jobs, WRITERS, start=torchrun(2))

    run, mean = the_run(), pytest.approx(0.6, rel=1e-15)
    assert run.metrics == {
        "loss": [(0, mean), (1, mean)],
        "val/loss": [(0, 3), (1, 3)],
        "pair/a": [(5, 1)],
        "pair/b": [(5, 2)],
    }
    found = {key: (each[0][1].count, each[0][1].sum) for key, each in run.histograms.items()}
    assert found == {"weights": (20, 190), "binned": (4, 8)}
    assert (list(run.images), list(run.media), run.texts) == (["digits"], ["beep"], {"config": "plain"})
    assert run.tables == {"sample": [{"step": 1, "rank": 1, "text": "once upon"}]}
    assert (run.params, run.summary["score"]) == ({"lr": 0.1}, 0.9)
    assert job.output.count("pr_curves data") == 1
    assert [event.value for event in EventAccumulator("boards/0/val").Reload().Scalars("loss")] == [3, 3]


BOTH = """
import time
import wandb
from torch.utils.tensorboard import SummaryWriter

writer = SummaryWriter("boards")
writer.add_text("arguments", "from before the run has its name")
time.sleep(2.5)
wandb.init()
for step in (10, 20):
    writer.add_scalar("loss", step, step)
    wandb.log({"loss": step})
"""


def test_beside_wandb_the_writers_keys_are_kept_apart(jobs):
    launch(jobs, BOTH)

    assert the_run().metrics == {"loss": [(0, 10), (1, 20)], "tensorboard/loss": [(10, 10), (20, 20)]}
    assert list(the_run().texts) == ["arguments"]


FOLDS = """
import multiprocessing, os
from torch.utils.tensorboard import SummaryWriter

def fold(number):
    os.makedirs(f"fold{number}"), os.chdir(f"fold{number}")
    with SummaryWriter("tb") as writer:
        writer.add_scalar("loss", number, 0)
        writer.add_hparams({"lr": number}, {})
    assert number < 2, "the last fold broke"

for number in range(3):
    process = multiprocessing.get_context("fork").Process(target=fold, args=[number])
    process.start(), process.join()
"""


def test_the_writers_of_children_that_are_no_ranks_log_side_by_side_into_the_parents_run(jobs):
    launch(jobs, FOLDS)

    run = the_run()
    assert run.metrics == {"loss": [(0, 0)], "fold1/tb/loss": [(0, 1)], "fold2/tb/loss": [(0, 2)]}
    assert run.params == {"lr": 0, "fold1/tb/lr": 1, "fold2/tb/lr": 2}
    (traceback,) = run.texts.values()
    assert "the last fold broke" in traceback
