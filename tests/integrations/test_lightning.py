"""The Lightning logger, with the real Trainer, Fabric and LightningCLI."""

import sys
from pathlib import Path

import pytest
import torch

from ranktrack import list_runs, read_run
from tests.integrations.common import (
    EXAMPLES,
    assert_example_learned,
    finished_then_crashed,
    only_run,
    surviving,
)
from tests.support.runs import versions

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("lightning")]

MODULE = """
import os, signal, sys, lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from ranktrack_integrations.lightning import RanktrackLogger

class Echo(L.LightningModule):
    def __init__(self, error=None, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        if self.global_step == 1 and self.global_rank == self.trainer.world_size - 1:
            if self.hparams.error == "crash":
                raise RuntimeError("rank 1 gave up")
            if self.hparams.error:
                os.kill(os.getpid(), getattr(signal, self.hparams.error))
        self.log("loss", self.global_step + 10.0 * self.global_rank)
        self.log("count", 1.0 + self.global_rank, sync_dist=True, reduce_fx="sum")
        return self.layer(batch).sum()

    def test_step(self, batch):
        self.log("test", batch.mean() + self.global_rank)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

def data(value):
    return torch.utils.data.DataLoader(torch.full((4, 1), value))

def make_trainer(**how):
    logger = RanktrackLogger(project="echo")
    logger.log_hyperparams({"early": True})
    return L.Trainer(
        accelerator="cpu", max_epochs=2, log_every_n_steps=1, enable_progress_bar=False, logger=logger,
        callbacks=[ModelCheckpoint(monitor="loss"), ModelCheckpoint()], **how,
    )
"""
TWO_RANKS = """
if __name__ == "__main__":
    trainer, model = make_trainer(devices=2, strategy=sys.argv[1]), Echo()
    trainer.fit(model, data(0.0))
    for value in sys.argv[2:]:
        trainer.test(model, data(float(value)))
    trainer.logger.experiment.log_text("after", "in the first process")
    trainer.logger.experiment.finish()
    make_trainer(devices=2, strategy=sys.argv[1]).fit(Echo("crash"), data(0.0))
"""


@pytest.mark.parametrize(
    ("strategy", "tests", "points"),
    [("ddp", [1, 7], [(4, 1.5), (4, 7.5)]), ("ddp_spawn", [1], [(0, 1.5)])],
    ids=["ddp", "ddp_spawn"],
)
def test_fit_and_test_share_one_run_and_a_crash_on_rank_1_fails_the_run(jobs, strategy, tests, points):
    job = jobs.run(sys.executable, jobs.script(MODULE + TWO_RANKS), strategy, *tests, check=False)
    run = finished_then_crashed(job)
    assert run.metrics["loss"] == [(0, 5), (1, 6), (2, 7), (3, 8)]
    assert run.metrics["count"] == [(0, 3), (1, 3), (2, 3), (3, 3)]
    assert run.metrics["test"] == points
    assert (run.project, run.params["lr"], run.params["early"]) == ("echo", 0.1, True)
    assert list(run.texts) == ["after"]
    epochs = {name: torch.load(path)["epoch"] for name, path in run.artifacts.items()}
    assert epochs == {"best-loss.ckpt": 0, "last.ckpt": 1}
    assert versions(run, "best-loss.ckpt") == [(1, "best")]
    assert versions(run, "last.ckpt")[-1] == (3,)


def test_validating_keeps_the_users_totals_and_each_result_at_its_step(jobs):
    script = """
Echo.validation_step = Echo.test_step
trainer, model = make_trainer(), Echo()
trainer.logger.experiment.log_metrics({"own": 2}, 0, reduce="sum")
for value in (1.0, 7.0, 3.0):
    trainer.validate(model, data(value))
assert trainer.logger.experiment.all_reduce()["own"] == 2
"""
    jobs.python(MODULE + script)
    assert only_run().metrics["test"] == [(0, 1), (0, 7), (0, 3)]


def test_each_fold_has_its_own_run_and_a_sharded_checkpoint_is_stored(jobs):
    script = """
from lightning.pytorch.plugins.io import TorchCheckpointIO

class Shards(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        for shard in range(2):
            super().save_checkpoint(checkpoint, f"{path}/{shard}.pt")

trainers = []
for fold in range(3):
    trainers.append(make_trainer(devices=2, strategy="ddp", plugins=[Shards()]))
    trainers[-1].fit(Echo("crash" if fold == 2 else None), data(0.0))
    if fold == 1:
        trainers[0].test(Echo(), data(1.0))
"""
    job = jobs.python(MODULE + script, check=False)
    runs = sorted(list_runs("runs"), key=lambda run: (run.status == "failed", "test" not in run.metrics))
    assert [run.status for run in runs] == ["finished", "finished", "failed"], job.output
    assert [run.console.count("`Trainer.fit` stopped") for run in runs] == [1, 1, 0]
    assert ["gave up" in run.console for run in runs] == [False, False, True]
    assert runs[0].metrics["test"] == [(4, 1.5)], "an earlier logger continues its run"
    shards = runs[1].artifacts["last.ckpt"].iterdir()
    assert [torch.load(shard)["epoch"] for shard in shards] == [1, 1]


def test_signals_kill_the_run_although_lightning_turns_them_into_exits(jobs):
    script = """
for name in ("SIGTERM", "SIGINT"):
    try:
        make_trainer().fit(Echo(name), data(0.0))
    except SystemExit:
        pass
"""
    jobs.python(MODULE + script)
    assert [run.status for run in list_runs("runs")] == ["killed", "killed"]


def test_fabric_gets_the_mean_and_a_crash_on_rank_1_fails_the_run(jobs):
    script = """
import lightning as L
from ranktrack_integrations.lightning import RanktrackLogger

logger = RanktrackLogger()
fabric = L.Fabric(accelerator="cpu", devices=2, loggers=logger)
logger.experiment.log_text("early", "before there are ranks")
fabric.launch()
logger.log_hyperparams({"lr": 0.1})
fabric.log("loss", 1.0 + 4 * fabric.global_rank, step=7)
logger.experiment.log_metrics({"weighed": 1.0 + 4 * fabric.global_rank}, 7, weight=[3, 1][fabric.global_rank])
fabric.barrier()
if fabric.global_rank == 1:
    raise RuntimeError("rank 1 gave up")
fabric.barrier()
"""
    jobs.python(script, check=False)
    run = only_run("failed")
    assert "RuntimeError: rank 1 gave up" in run.console
    assert list(run.texts) == ["early"]
    assert (run.params, run.metrics) == ({"lr": 0.1}, {"loss": [(7, 3)], "weighed": [(7, 2)]})


def test_the_calls_of_wandblogger_count_once_and_checkpoints_can_be_references(jobs):
    script = """
import inspect, pandas, pytest
from lightning.pytorch.loggers import WandbLogger

LOGGERS = RanktrackLogger, WandbLogger
for name in ("log_image", "log_table", "log_text"):
    ours, theirs = (inspect.signature(getattr(c, name)).parameters.values() for c in LOGGERS)
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]

class Shows(Echo):
    def validation_step(self, batch, index):
        if index == 0:
            self.logger.log_image("seen", [torch.rand(3, 4, 4), torch.rand(4, 4).numpy()], caption=["a", "b"])
            self.logger.log_image("none", [])
            self.logger.log_text(key="texts", columns=["in", "out"], data=[["hi", "ho"]])

logger = RanktrackLogger(checkpoints="reference")
L.Trainer(
    accelerator="cpu", devices=2, max_epochs=2, num_sanity_val_steps=0, logger=logger,
    callbacks=[ModelCheckpoint("memory://bucket/saved")],
).fit(Shows(), data(0.0), data(0.0))
logger.log_table("frame", dataframe=pandas.DataFrame({"x": [1]}), step=7)
logger.log_table("default", data=[[1, 2, torch.tensor(3)]], step=7)
if logger.experiment.is_writer:
    with pytest.raises(Exception, match="one cell for each"):
        logger.log_table("short", ["a", "b"], [[1]])
    with pytest.warns(UserWarning, match="without masks"):
        logger.log_image("masked", [torch.rand(4, 4)], 7, masks=[{}])
"""
    jobs.python(MODULE + script)
    run = only_run()
    assert {key: [step for step, _ in images] for key, images in run.images.items()} == {
        "seen": [1, 1, 3, 3],
        "masked": [7],
    }
    assert run.tables == {
        "texts": [{"step": step, "rank": 0, "in": "hi", "out": "ho"} for step in (1, 3)],
        "frame": [{"step": 7, "rank": 0, "x": 1}],
        "default": [{"step": 7, "rank": 0, "Input": 1, "Output": 2, "Expected": 3}],
    }
    assert run.artifacts == {}
    assert run.references == {"last.ckpt": "memory://bucket/saved/epoch=1-step=4.ckpt"}


def test_a_resume_rewinds_to_the_checkpoint_wherever_in_the_loop_it_was_saved(jobs):
    script = """
from pathlib import Path

class Attempt(Echo):
    def training_step(self, batch):
        self.log("loss", attempt)
        self.log("per_epoch", attempt, on_step=False, on_epoch=True)
        if name == "own-steps":
            self.log("step", 100.0 * (self.global_step + 1))
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.log("val", attempt)

    def on_train_epoch_end(self):
        self.logger.log_table("rows", ["attempt"], [[attempt]])

moments = {
    "epoch": {"save_on_train_epoch_end": True},
    "validation": {"save_on_train_epoch_end": False},
    "batch": {"every_n_train_steps": 2},
    "own-steps": {},
}
for name, moment in moments.items():
    for attempt, steps in ((1.0, 6), (2.0, 3)):
        logger = RanktrackLogger(run_id=name, checkpoints=False)
        L.Trainer(
            accelerator="cpu", max_steps=steps, accumulate_grad_batches=2, log_every_n_steps=1, logger=logger,
            callbacks=[ModelCheckpoint(name, save_top_k=-1, **moment)], enable_progress_bar=False,
        ).fit(Attempt(), data(0.0), data(0.0), ckpt_path=min(Path(name).glob("*.ckpt"), default=None))
        logger.experiment.finish()
"""
    jobs.python(MODULE + script)
    for name in ("epoch", "validation", "batch"):
        run = read_run(f"runs/{name}")
        assert surviving(run, "loss")[:-1] == [(0, 1), (1, 1)], name
        assert run.summary["loss"] == 2
        assert [row["step"] for row in run.tables["rows"] if row["attempt"] == 1] == [1], name
        for key in ("val", "per_epoch"):
            assert [point for point in surviving(run, key) if point[1] == 1] == [(1, 1)], (name, key)
    assert surviving(read_run("runs/own-steps"), "loss")[:2] == [(100, 1), (200, 1)]


CONFIG = """
trainer:
  {accelerator: cpu, devices: 2, max_epochs: 1, log_every_n_steps: 1, default_root_dir: out, logger: {
    class_path: ranktrack_integrations.lightning.RanktrackLogger,
    init_args: {backend: [local], project: echo, name: 7, tags: [a, b], dir: mine, console: off}}}
"""
CLI = """
import inspect, pytest, ranktrack
from lightning.pytorch.cli import LightningCLI

ours, theirs = (set(inspect.signature(c).parameters) for c in (RanktrackLogger, ranktrack.make_tracker))
assert theirs - ours == {"defer", "before_finish"}

Echo.train_dataloader = Echo.test_dataloader = lambda self: data(1.0)
for flag in ("--print_config", "--help"):
    with pytest.raises(SystemExit):
        LightningCLI(Echo, args=["fit", "-c", "given.yaml", flag])
for flag in ("run_id=same", "run_id=same", "mode=disabled", "options={wandb: {entity: lab}}"):
    cli = LightningCLI(Echo, args=["fit", "-c", "given.yaml", "--trainer.logger." + flag])
    cli.trainer.test(cli.model)
    assert os.path.isfile(cli.trainer.logger.log_dir + "/config.yaml")
"""


def test_lightning_cli_saves_each_launchs_config_beside_the_checkpoints(jobs):
    jobs.script(CONFIG, "given.yaml")
    jobs.python(MODULE + CLI)
    resumed, run = list_runs("mine")
    assert (run.status, run.project, run.name, list(run.tags)) == ("finished", "echo", "7", ["a", "b"])
    assert (run.metrics["loss"], run.metrics["test"]) == ([(0, 5), (1, 6)], [(2, 1.5)])
    assert len(resumed.metrics["test"]) == 2
    configs = {str(path.parent.relative_to("out/echo")) for path in Path("out").rglob("config.yaml")}
    assert len(configs) == 4 and configs > {"same", "same/attempt-2", run.id}
    assert Path("out/echo", run.id, "checkpoints/epoch=0-step=2.ckpt").exists()


def test_the_example_learns(jobs):
    jobs.run(sys.executable, EXAMPLES / "lightning_mnist.py", "--devices", 2, "--epochs", 1)
    assert_example_learned("train/loss", "last.ckpt", "test/accuracy")
