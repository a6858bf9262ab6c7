"""The Transformers callback, with the real Trainer."""

import json

import pytest

from ranktrack import list_runs
from tests.integrations.common import (
    EXAMPLES,
    assert_example_learned,
    finished_then_crashed,
    only_run,
    surviving,
)
from tests.support.jobs import torchrun
from tests.support.runs import versions

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("transformers")]

SCRIPT = """
import torch
from transformers import Trainer, TrainingArguments
from ranktrack import make_tracker
from ranktrack_integrations.transformers import RanktrackCallback

class Echo(torch.nn.Linear):
    "Its loss is its input."
    def forward(self, x, labels):
        if crash and args.process_index == 1 and trainer.state.global_step == 1:
            raise RuntimeError("rank 1 gave up")
        return {"loss": x.mean() + 0 * self.weight.sum(), "logits": x}

def rows(*values):
    return [{"x": torch.tensor([value]), "labels": 0} for value in values]

for crash in (False, True):
    args = TrainingArguments(
        "out", use_cpu=True, report_to="none", hub_token="hf_not_for_your_eyes", disable_tqdm=True,
        num_train_epochs=2, per_device_train_batch_size=1, per_device_eval_batch_size=1, logging_steps=1,
        eval_strategy="epoch", save_strategy="epoch", metric_for_best_model="loss",
    )
    with make_tracker() as tracker:
        trainer = Trainer(
            Echo(1, 1, bias=False), args, train_dataset=rows(1.0, 5.0), eval_dataset=rows(1.0, 2.0, 6.0),
            callbacks=[RanktrackCallback(tracker)],
        )
        tracker.log_metrics({"own": 1 + tracker.rank}, 0, reduce="sum")
        trainer.train()
        trainer.evaluate(rows(10.0, 20.0))
        trainer.predict(rows(7.0, 9.0))
        print("own total", tracker.all_reduce().get("own"))
"""


def test_losses_are_global_and_a_crash_on_rank_1_fails_the_run(jobs):
    run = finished_then_crashed(jobs.run(*torchrun(2), jobs.script(SCRIPT), check=False))
    assert run.metrics["train/loss"] == [(1, 3), (2, 3)]
    assert run.metrics["eval/loss"] == [(1, 3), (2, 3), (2, 15)]
    assert run.metrics["test/loss"] == [(2, 8)]
    assert "[rank 1] own total 3.0\n" in run.console, "evaluations leave the totals of all_reduce alone"
    assert run.params["num_train_epochs"] == 2
    assert "not_for_your_eyes" not in str(run.params)
    for name, step in (("checkpoint", 2), ("best-checkpoint", 1)):
        assert json.loads((run.artifacts[name] / "trainer_state.json").read_text())["global_step"] == step
        assert len(list(run.artifacts[name].glob("rng_state_*"))) == 2
    assert versions(run, "checkpoint") == [(1, "best"), (2,)]
    assert run.artifact("checkpoint", "best").is_dir()


RESUME = """
import torch
from transformers import Trainer, TrainingArguments
from ranktrack import make_tracker
from ranktrack_integrations.transformers import RanktrackCallback

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": loss + 0 * self.weight.sum(), "logits": x}

rows = [{"x": torch.ones(1), "labels": 0}] * 2
for loss, steps, checkpoint in ((1.0, 6, None), (2.0, 3, "out/checkpoint-2")):
    args = TrainingArguments(
        "out", use_cpu=True, report_to="none", disable_tqdm=True, max_steps=steps, logging_steps=1,
        per_device_train_batch_size=1, eval_strategy="epoch", save_strategy="epoch",
    )
    with make_tracker(run_id="same") as tracker:
        callbacks = [RanktrackCallback(tracker, checkpoints="reference")]
        trainer = Trainer(Model(1, 1), args, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)
        trainer.train(checkpoint)
"""


def test_a_resume_rewinds_to_the_checkpoint_which_can_be_a_reference(jobs):
    jobs.python(RESUME)
    run = only_run()
    assert surviving(run, "train/loss") == [(1, 1), (2, 1), (3, 2)]
    assert surviving(run, "eval/loss") == [(2, 1), (3, 2)]
    assert (run.artifacts, run.references) == (
        {},
        {"checkpoint": (jobs.folder / "out/checkpoint-3").as_uri()},
    )


SEARCH = """
import optuna, torch
from transformers import Trainer, TrainingArguments
from ranktrack import make_tracker
from ranktrack_integrations.transformers import RanktrackCallback

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        if trainer.args.learning_rate == 0.25:
            raise ArithmeticError
        return {"loss": trainer.args.learning_rate + 0 * self.weight.sum(), "logits": x}

class PruneThird(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number == 2

rates = iter([0.5, 0.25, 0.125, 0.75, 0.5])
rows = [{"x": torch.ones(1), "labels": 0}]
for tracker, trials in ((lambda: make_tracker(), 4), (make_tracker(dir="one", console="off"), 1)):
    args = TrainingArguments(
        "out", use_cpu=True, report_to="none", disable_tqdm=True, max_steps=1, eval_strategy="epoch"
    )
    trainer = Trainer(
        None, args, model_init=lambda: Model(1, 1), train_dataset=rows, eval_dataset=rows,
        callbacks=[RanktrackCallback(tracker)],
    )
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", *[next(rates)] * 2)},
        n_trials=trials, backend="optuna", catch=ArithmeticError, pruner=PruneThird(),
    )
"""


def test_a_search_gets_a_run_per_trial_or_is_told_how(jobs):
    output = jobs.python(SEARCH).output
    runs = {run.params["trial.learning_rate"]: run for run in list_runs("runs")}
    assert {rate: (run.status, run.metrics.get("eval/loss")) for rate, run in runs.items()} == {
        0.5: ("finished", [(1, 0.5)]),
        0.25: ("failed", None),
        0.125: ("finished", [(1, 0.125)]),
        0.75: ("finished", [(1, 0.75)]),
    }
    state = json.loads((runs[0.75].artifacts["checkpoint"] / "trainer_state.json").read_text())
    assert state["trial_params"] == {"learning_rate": 0.75}
    assert output.count("ranktrack stores all trials of this search in one run") == 1


BY_NAME = """
import contextlib, torch
import ranktrack_integrations.transformers
from transformers import Trainer, TrainingArguments

class Echo(torch.nn.Linear):
    def forward(self, x, labels):
        if x.isnan():
            raise ArithmeticError
        return {"loss": x.mean() + 0 * self.weight.sum(), "logits": x}

def rows(*values):
    return [{"x": torch.tensor([value]), "labels": 0} for value in values]

def make(name, *values, report_to="ranktrack"):
    args = TrainingArguments(
        "out", use_cpu=True, report_to=report_to, run_name=name, disable_tqdm=True, num_train_epochs=1,
        per_device_train_batch_size=1, per_device_eval_batch_size=1, logging_steps=1,
    )
    return Trainer(Echo(1, 1, bias=False), args, train_dataset=rows(*values))

first, unused = make("first", 1.0, 5.0), make("unused")
first.train()
first.evaluate(rows(2.0, 4.0))
with contextlib.suppress(ArithmeticError):
    make("caught", torch.nan, torch.nan).train()
make(None, 6.0, 8.0, report_to=["ranktrack"]).train()
make("evaluates").evaluate(rows(10.0, 20.0))
first.predict(rows(7.0, 9.0))
"""


def test_by_name_each_trainer_has_a_run_of_its_own(jobs):
    jobs.run(*torchrun(2), jobs.script(BY_NAME), env={"RANKTRACK_PROJECT": "mine", "RANKTRACK_NAME": "unset"})
    runs = list_runs("runs")
    keys = "train/loss", "eval/loss", "test/loss"
    assert sorted((run.name, run.status, *map(run.metrics.get, keys)) for run in runs) == [
        ("caught", "failed", None, None, None),
        ("evaluates", "finished", None, [(0, 15)], None),
        ("first", "finished", [(1, 3)], [(1, 3)], [(1, 8)]),
        ("unset", "finished", [(1, 7)], None, None),
    ]
    for run in runs:
        assert (run.project, run.params["num_train_epochs"], run.artifacts) == ("mine", 1, {})
        assert ("checkpoint" in run.references) == ("train/loss" in run.metrics)


def test_the_example_learns(jobs):
    jobs.run(*torchrun(2), EXAMPLES / "transformers_mnist.py", "--epochs", 1)
    run = assert_example_learned("train/loss", "checkpoint", "eval_accuracy")
    assert run.params["model.model_type"] == "resnet"
