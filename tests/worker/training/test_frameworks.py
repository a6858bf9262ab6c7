"""What two ranks see inside the training loops of frameworks."""

import pytest

from tests.run.common import launch
from tests.support.jobs import ROOT, torchrun

pytestmark = pytest.mark.slow

START = f"""
import os, sys, torch
sys.path.append({str(ROOT)!r})
from ranktrack._model.training import IS_SCALED
from tests.worker.training.common import *

rank = int(os.environ["RANK"])
inputs = batch(0, rank)

def check(received, name, rtol=1e-5):
    "Each job makes three steps of two passes, with a learning rate of next to 0."
    if rank == 0:
        for each in range(2):
            expected = [own_values(small_model(), batch(0, each))] * 3
            assert_values(received.rows(each), expected, passes=2, rtol=rtol)
            assert received.rows(each)[IS_SCALED].tolist() == ["fp16" in name] * 3
        print("checked", name)
"""

TRAINERS = """
import accelerate, lightning, transformers

accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
model = small_model()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0))
with watching() as received:
    for _ in range(6):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, inputs))
            optimizer.step()
            optimizer.zero_grad()
check(received, "Accelerate")

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = small_model()

    def forward(self, x):
        return {"loss": loss_of(self.layers, inputs)}

    def training_step(self, x):
        return self(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)

arguments = transformers.TrainingArguments(
    "out", use_cpu=True, report_to="none", max_steps=3, gradient_accumulation_steps=2, learning_rate=0,
    per_device_train_batch_size=1, save_strategy="no",
)
with watching() as received:
    transformers.Trainer(Model(), arguments, train_dataset=[{"x": 0}] * 12).train()
check(received, "Transformers")

trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=3, accumulate_grad_batches=2, barebones=True
)
with watching() as received:
    trainer.fit(Model(), torch.utils.data.DataLoader(range(12)))
check(received, "Lightning")
torch.distributed.destroy_process_group()
"""

DEEPSPEED = """
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# DeepSpeed asks for a CPU with fast half precision, but any can compute in it.
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
type(deepspeed.get_accelerator()).supported_dtypes = lambda _: [torch.float, torch.half]
for stage, is_half in ((0, False), (2, True), (3, False)):
    config = {
        "train_micro_batch_size_per_gpu": 6,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-12, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "fp16": {"enabled": is_half, "initial_scale_power": 18, "hysteresis": 1},
    }
    model = small_model()
    groups = [{"params": list(part.parameters())} for part in (model[:2], model[2:])]
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
    with watching() as received:
        for _ in range(6):
            engine.backward(engine(inputs.half() if is_half else inputs).float().square().mean())
            engine.step()
    assert bool(engine.skipped_steps) == is_half
    check(received, f"stage {stage}" + " in fp16" * is_half, rtol=1e-2)
torch.distributed.destroy_process_group()
"""


@pytest.mark.preloaded("transformers")
def test_accelerate_transformers_and_lightning(jobs):
    output = jobs.run(*torchrun(2), jobs.script(START + TRAINERS)).output
    assert output.count("checked") == 3 and "could not watch" not in output


@pytest.mark.preloaded("deepspeed")
def test_deepspeed_counts_one_step_for_all_groups_and_for_an_overflow(jobs):
    output = jobs.run(*torchrun(2), jobs.script(START + DEEPSPEED)).output
    assert output.count("checked") == 3 and "could not watch" not in output


LAUNCHED = f"""
import sys, torch, wandb
sys.path.append({str(ROOT)!r})
from ranktrack._model.training import LOGGED_STEP
from tests.support.jobs import until
from tests.worker.training.common import *

wandb.init()
with receiving() as received:
    received.runs.append([])
    model = small_model()
    optimizer = sgd(model)
    for step in range(3):
        train(model, optimizer, 2)
        wandb.log(dict(loss=1), step=10 * step)
    wandb.finish()
    until(lambda: received.rows().shape[1] == 6)
    print("logged steps", received.rows()[LOGGED_STEP].tolist())
"""


@pytest.mark.preloaded("torch")
def test_a_launched_scripts_step_counts_as_logged_while_wandb_holds_its_row(jobs):
    job = launch(jobs, LAUNCHED)
    assert "logged steps [nan, nan, 0.0, 0.0, 10.0, 10.0]" in job.output
