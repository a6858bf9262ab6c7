"""The DeepSpeed adapter, with real engines on the CPU."""

import json
from pathlib import Path

import pytest

from ranktrack import read_run
from tests.integrations.common import EXAMPLES, assert_example_learned, finished_then_crashed
from tests.support.jobs import free_port, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("deepspeed")]

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 0.5, "torch_adam": True}},
    "zero_optimization": {"stage": 1},
    "csv_monitor": {"enabled": True, "output_path": "csv"},
}
SCRIPT = """
import deepspeed, torch
from ranktrack import make_tracker
from ranktrack_integrations.deepspeed import track

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
for crash in (False, True):
    model = torch.nn.Linear(1, 1)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config="config.json")
    with make_tracker() as tracker:
        track(engine, tracker)
        for micro in range(4):
            if crash and tracker.rank == 1 and micro == 2:
                raise RuntimeError("rank 1 gave up")
            loss = engine(torch.ones(1, 1)).sum() * 0 + micro + 10 * tracker.rank
            if micro < 2:
                engine.backward(loss)
            else:
                engine.backward(loss / 2, scale_wrt_gas=False)
            engine.step()
        engine.save_checkpoint("checkpoints")
"""


def test_the_loss_is_global_under_its_own_launcher_and_a_crash_on_rank_1_fails_the_run(jobs):
    Path("config.json").write_text(json.dumps(CONFIG))
    Path("hosts").write_text("localhost slots=2\n")
    launch = ["deepspeed", "--hostfile", "hosts", "--no_ssh_check", "--master_addr", "127.0.0.1"]
    job = jobs.run(*launch, "--master_port", free_port(), jobs.script(SCRIPT), check=False)

    run = finished_then_crashed(job)
    assert run.metrics == {
        "Train/Samples/train_loss": [(0, 5.5), (4, 7.5)],
        "Train/Samples/lr": [(4, 0.5), (8, 0.5)],
    }
    assert (run.params["optimizer.params.lr"], run.params["train_batch_size"]) == (0.5, 4)
    assert len(list(run.artifacts["checkpoint"].glob("*zero_pp_rank_*"))) == 2
    assert list(Path("csv").rglob("*lr.csv")), "the engine's own monitor still gets its events"


WITHOUT_MONITOR = """
import itertools, json, sys, deepspeed, torch
from ranktrack import make_tracker
from ranktrack_integrations.deepspeed import track

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()
config = {**json.load(open("config.json")), "csv_monitor": {}}
batches = itertools.repeat((torch.ones(1, 1), torch.ones(1, 1)))

def loss(output, label):
    return output.sum() * 0 + 3

def plain(engine):
    for _ in range(4):
        engine.backward(loss(engine(torch.ones(1, 1)), None))
        engine.step()

def pipeline(engine):
    engine.train_batch(batches)
    engine.train_batch(batches)
    engine.eval_batch(batches)

def count_reads(frame, event, function):
    global reads
    if event == "c_call" and function.__name__ == "item":
        reads += frame.f_globals["__name__"].startswith("deepspeed")

for train in (plain, pipeline):
    counts = []
    for mode in ("untracked", "tracked"):
        model = torch.nn.Linear(1, 1)
        if train is pipeline:
            model = deepspeed.PipelineModule([model], num_stages=1, loss_fn=loss)
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        if mode == "tracked":
            track(engine, make_tracker(run_id=train.__name__), checkpoints="reference")
        reads = 0
        sys.setprofile(count_reads)
        train(engine)
        sys.setprofile(None)
        counts.append(reads)
    assert counts[0] == counts[1], (train, counts)
    if train is plain:
        engine.save_checkpoint("checkpoints")
"""


def test_tracking_makes_deepspeed_read_no_more_tensors(jobs):
    Path("config.json").write_text(json.dumps(CONFIG))
    jobs.run(*torchrun(1), jobs.script(WITHOUT_MONITOR))
    assert read_run("runs/plain").artifacts == {}
    assert read_run("runs/plain").references == {
        "checkpoint": (jobs.folder / "checkpoints/global_step2").as_uri()
    }
    rates = [(2, 0.5), (4, 0.5)]
    assert read_run("runs/plain").metrics == {
        "Train/Samples/train_loss": [(0, 3), (2, 3)],
        "Train/Samples/lr": rates,
    }
    assert read_run("runs/pipeline").metrics == {
        "Train/Samples/train_loss": [(2, 3), (4, 3)],
        "Train/Samples/eval_loss": [(4, 3)],
        "Train/Samples/lr": rates,
    }


def test_the_example_learns(jobs):
    jobs.run(*torchrun(2), EXAMPLES / "deepspeed_mnist.py", "--epochs", 1)
    assert_example_learned("Train/Samples/train_loss", "checkpoint", "epoch 1")
