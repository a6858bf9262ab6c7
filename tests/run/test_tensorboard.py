"""What a script gives to a `SummaryWriter` is in the run, and in the writer's own files."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.run.common import launch
from tests.support.jobs import Jobs, torchrun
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
with SummaryWriter(f"boards/{rank}/test") as test:
    test.add_hparams({}, {"accuracy": 0})
    if rank == 0:
        test.add_scalar("accuracy", 0.75, 0)
train.close(), val.close()
dist.barrier()
dist.destroy_process_group()
"""


def test_the_writers_calls_are_taken_from_every_rank(jobs):
    job = launch(jobs, WRITERS, start=torchrun(2))

    run = the_run()
    mean = pytest.approx(0.6, rel=1e-15)
    assert run.metrics == {
        "train/loss": [(0, mean), (1, mean)],
        "val/loss": [(0, 3), (1, 3)],
        "accuracy": [(0, 0.75)],
        "pair/a": [(5, 1)],
        "pair/b": [(5, 2)],
    }
    found = {key: (each[0][1].count, each[0][1].sum) for key, each in run.histograms.items()}
    assert found == {"weights": (20, 190), "binned": (4, 8)}
    assert (list(run.images), list(run.media), run.texts) == (["digits"], ["beep"], {"config": "plain"})
    assert run.tables == {"sample": [{"step": 1, "rank": 1, "text": "once upon"}]}
    assert (run.params, run.summary["score"]) == ({"lr": 0.1}, 0.9)
    assert run.summary["accuracy"] == 0.75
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


def test_trials_that_each_enter_a_folder_are_named_after_it(jobs):
    script = """
        import os
        from tensorboardX import SummaryWriter

        top = os.getcwd()
        for trial in range(3):
            os.makedirs(f"{top}/multirun/{trial}")
            os.chdir(f"{top}/multirun/{trial}")
            with SummaryWriter("tb") as writer:
                writer.add_scalar("loss", trial, 0)
    """
    launch(jobs, script)
    assert the_run().metrics == {f"{trial}/loss": [(0, trial)] for trial in range(3)}


def test_beside_wandb_the_writers_keys_are_kept_apart(jobs):
    launch(jobs, BOTH)

    assert the_run().metrics == {"loss": [(0, 10), (1, 20)], "tensorboard/loss": [(10, 10), (20, 20)]}
    assert list(the_run().texts) == ["tensorboard/arguments"]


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
    assert run.metrics == {"fold0/loss": [(0, 0)], "fold1/loss": [(0, 1)], "fold2/loss": [(0, 2)]}
    assert run.params == {"fold0/lr": 0, "fold1/lr": 1, "fold2/lr": 2}
    (traceback,) = run.texts.values()
    assert "the last fold broke" in traceback


CASES = """
import contextlib, io
import PIL.Image, tensorboardX, torch
from lightning.fabric.loggers import TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

def train(writer, tag):
    for step in range(3):
        writer.add_scalar(tag, 3 - step, step)

with SummaryWriter("placeholders") as writer:
    writer.add_hparams({"a_lr": 1}, {"a_loss": 999, "a_never": 0}, run_name=".")
    writer.flush()
    train(writer, "a_loss")
    writer.add_hparams({"a_lr": 1}, {"a_errors": 0})

with SummaryWriter("results") as writer:
    train(writer, "b_loss")
    writer.add_hparams({"b_layers": 2, "b_api_key": "hunter2hunter2"}, {"b_best": torch.tensor(0.5)})
    writer.add_scalar("b_test", 1, 0)
print("the key is hunter2hunter2")

with contextlib.suppress(MemoryError), SummaryWriter("failed") as writer:
    writer.add_hparams({}, {"a_failed": 0})
    raise MemoryError

with SummaryWriter("late-placeholder") as writer:
    writer.add_scalar("i_size", 7, 0)
    writer.add_hparams({}, {"i_loss": 999})
    train(writer, "i_loss")

with SummaryWriter("only-zero") as writer:
    writer.add_hparams({}, {"c_errors": 0})

never_closed = tensorboardX.SummaryWriter("only-results")
never_closed.add_hparams({"c_optimizer": torch.optim.SGD}, {"c_score": 0.1})

for name, metrics in [("d", None), ("e", {"e_loss": 0, "e_never": float("inf")})]:
    logger = TensorBoardLogger(f"lightning-{name}")
    logger.log_hyperparams({f"{name}_lr": 0.5}, metrics)
    train(logger.experiment, f"{name}_loss")
    logger.finalize("success")
logger = TensorBoardLogger("lightning-d", version=0)
logger.log_hyperparams({"d_lr": 0.5})  # as `Trainer.test` does after `fit`
logger.finalize("success")

with SummaryWriter("trials") as writer:
    for number in range(3):
        writer.add_hparams({"f_lr": number}, {"f_score": 10 * number})

with SummaryWriter("repeats") as writer:
    for epoch in range(2):
        for batch in range(700):
            writer.add_scalar("g_loss", batch + 0.1, epoch)
    for value in (0, 0, 5):
        writer.add_scalar("g_free", value)
    writer.add_scalar("g_last", 0)
    for text in ("one", "two"):
        writer.add_text("g_notes", text)
    writer.add_text("../g_odd", "no path")
    PIL.Image.new("L", (2, 2)).save(gif := io.BytesIO(), "GIF")
    video = Summary.Value(tag="g_video", image=Summary.Image(encoded_image_string=gif.getvalue()))
    writer.file_writer.add_summary(Summary(value=[video]), 4)

with tensorboardX.SummaryWriter("defaults") as writer:
    for value in (1, 2):
        with writer.use_metadata(global_step=0):
            writer.add_scalar("h loss", value)
    for event in tensorboardX.summary.hparams({"h_lr": 0.25}, {"h_score": 0}):
        writer.file_writer.add_summary(event)
    writer.add_scalar("h_score", 0.75)
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("cases"))
    try:
        assert "not carried over" not in launch(jobs, CASES).output
    finally:
        jobs.clean_up()
    return the_run(jobs.folder / "runs")


def of_case(letters, by_key):
    return {key: value for key, value in by_key.items() if key[0] in letters}


def test_a_placeholder_is_no_result_and_no_point(cases):
    losses = {f"{case}_loss": [(0, 3), (1, 2), (2, 1)] for case in "ade"}
    assert of_case("ade", cases.metrics) == losses
    assert of_case("ade", cases.summary) == {"a_loss": 1, "a_errors": 0, "d_loss": 1, "e_loss": 1}
    assert of_case("ade", cases.params) == {"a_lr": 1, "d_lr": 0.5, "e_lr": 0.5}
    assert cases.summary["i_loss"] == 1
    assert not [key for key in cases.summary if "hp_metric" in key]


def test_a_result_that_comes_only_with_hparams_is_kept(cases):
    assert of_case("bc", cases.summary) == {
        "b_loss": 1,
        "b_best": 0.5,
        "b_test": 1,
        "c_score": 0.1,
        "c_errors": 0,
    }
    assert of_case("bch", cases.params) == {
        "b_layers": 2,
        "b_api_key": "***",
        "c_optimizer": "SGD",
        "h_lr": 0.25,
    }
    assert cases.summary["h_score"] == 0.75
    assert "the key is ***" in cases.console


def test_several_trials_of_one_writer_make_a_table(cases):
    assert [(row["f_lr"], row["f_score"]) for row in cases.tables["hparams"]] == [(0, 0), (1, 10), (2, 20)]
    assert (cases.params["f_lr"], cases.summary["f_score"]) == (2, 20)


def test_each_scalar_is_a_point_with_all_its_bits(cases):
    assert of_case("gh", cases.metrics) == {
        "g_loss": [(epoch, batch + 0.1) for epoch in range(2) for batch in range(700)],
        "g_free": [(0, 0), (1, 0), (2, 5)],
        "g_last": [(0, 0)],
        "h loss": [(0, 1), (0, 2)],
    }


def test_no_text_or_video_is_lost(cases):
    assert cases.texts == {"g_notes": "two"}
    assert [row["text"] for row in cases.tables["g_notes"]] == ["one", "two"]
    assert [row["text"] for row in cases.tables["../g_odd"]] == ["no path"]
    assert [(step, path.suffix) for step, path in cases.media["g_video"]] == [(4, ".gif")]


CHILD = """
import multiprocessing
import numpy as np, torch
from torch.utils.tensorboard import SummaryWriter

def work():
    writer, value = SummaryWriter("tb"), torch.zeros(1, requires_grad=True)
    writer.add_hparams({"lr": torch.tensor([0.5])}, {"loss": -1})
    for step in range(3):
        writer.add_scalar("loss", value, step // 2)
        value.data += 1
    writer.add_histogram("weights", np.arange(1000.0), 0)
    writer.add_image("digit", torch.zeros(1, 2, 2), 0)
    writer.add_hparams({}, {"errors": 0})

process = multiprocessing.get_context("fork").Process(target=work)
process.start(), process.join()
"""


def test_a_child_sends_its_values_as_they_were_at_the_call(jobs):
    launch(jobs, CHILD)

    run = the_run()
    assert run.metrics == {"loss": [(0, 0), (0, 1), (1, 2)]}
    assert (run.params, run.summary) == ({"lr": [0.5]}, {"loss": 2, "errors": 0})
    ((_, weights),) = run.histograms["weights"]
    assert (weights.count, weights.sum, weights.min, weights.max) == (1000, 499500, 0, 999)
    assert list(run.images) == ["digit"]
