"""The reference trainer and its hooks."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ranktrack import TrackerError, list_runs, make_tracker, read_run
from ranktrack_integrations import (
    Batch,
    Hook,
    LogMetrics,
    Resume,
    SaveBest,
    ShowProgress,
    State,
    default_hooks,
    fit,
)
from tests.integrations.common import EXAMPLES, assert_healthy, assert_loss_falls, only_run, values
from tests.support.jobs import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

SET_UP = """
import json, os, torch
from pathlib import Path
from torch import nn
from torch.utils.data import TensorDataset
from ranktrack import make_tracker
from ranktrack_integrations import *

def points(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))

def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))

def train(hooks, val=257, epochs=2):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return fit(
        model, optimizer, points(120, 0), points(val, 1),
        epochs=epochs, batch_size=16, hooks=hooks, scheduler=scheduler,
    )
"""


@pytest.fixture
def toy():
    """The names that SET_UP defines."""
    names = {}
    exec(SET_UP, names)
    return names


def small_state(**fields):
    model = nn.Linear(2, 2)
    return State(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), epochs=9, **fields)


def test_three_ranks_count_each_validation_sample_once_and_reshuffle_the_rest(jobs, toy):
    script = """
class Spy(Hook):
    seen = []
    def on_train_batch(self, state, batch):
        self.seen.append([state.epoch, state.step, batch.loss.item(), batch.inputs[:, 0].tolist()])
    def on_epoch_end(self, state):
        if tracker.is_writer:
            torch.save(state.model.state_dict(), f"{val}-{state.epoch}.pt")

with process_group():
    for val in (2, 97):  # First one rank has no batch, and then the ranks have 3, 2 and 2.
        with make_tracker(name=str(val)) as tracker:
            Spy.seen.clear()
            state = train([*default_hooks(tracker), Spy()], val)
    Path(f"{tracker.rank}.json").write_text(json.dumps([Spy.seen, state.scores]))
"""
    jobs.run(*torchrun(3), jobs.script(SET_UP + script))

    runs = list_runs("runs")
    assert [run.name for run in runs] == ["2", "97"]
    for run in runs:
        inputs, targets = toy["points"](int(run.name), 1).tensors
        for epoch in (0, 1):
            model = toy["network"]().eval()
            model.load_state_dict(torch.load(f"{run.name}-{epoch + 1}.pt"))
            outputs = model(inputs)
            right = (outputs.argmax(1) == targets).sum().item()
            assert values(run, "val/accuracy")[epoch] == pytest.approx(right / len(targets), abs=1e-12)
            loss = nn.functional.cross_entropy(outputs, targets).item()
            assert values(run, "val/loss")[epoch] == pytest.approx(loss, rel=1e-5)

    seen, scores = zip(*(json.loads(Path(f"{rank}.json").read_text()) for rank in range(3)), strict=True)
    assert scores[0] == scores[1] == scores[2]
    steps = list(zip(*seen, strict=True))
    assert values(run, "train/loss") == pytest.approx([sum(row[2] for row in step) / 3 for step in steps])
    first, second = (
        [x for step in steps for row in step if row[0] == epoch for x in row[3]] for epoch in (0, 1)
    )
    assert first != second
    assert sorted(first) == sorted(second) == sorted(toy["points"](120, 0).tensors[0][:, 0].tolist())


def test_a_restart_ends_with_the_weights_of_an_unbroken_run_though_ranks_share_no_folder(jobs):
    script = """
class Crash(Hook):
    def on_train_batch(self, state, batch):
        if (state.step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (10, "1", "0"):
            raise RuntimeError("rank 1 gave up")

node = "node" + os.environ["RANK"]
os.makedirs(node, exist_ok=True)
os.chdir(node)
with process_group():
    with make_tracker() as tracker:
        resumed = train([*default_hooks(tracker), Crash()], epochs=4)
    unbroken = train([], epochs=4)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
"""
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    jobs.run(*torchrun(2, "--max-restarts", 1), jobs.script(SET_UP + script), env=env)

    run = only_run(folder="node0/runs")
    assert not list(Path("node1").iterdir())
    assert "Resuming after epoch 2 of 4" in run.console
    assert [step for step, _ in run.metrics["val/loss"]] == [4, 8, 12, 16]
    assert run.series("train/loss").steps.tolist() == list(range(1, 17))


def test_a_resume_abandons_the_unfinished_epoch_and_keeps_the_checkpoints_own_scores(toy):
    class Crash(Hook):
        def on_train_batch(self, state, batch):
            if state.step == crash_at:
                raise InterruptedError

    for crash_at in (5, 3, 14, 10):  # An epoch has 8 steps.
        with pytest.raises(InterruptedError), make_tracker(run_id="same") as tracker:
            toy["train"]([*default_hooks(tracker), Crash()])
        run = only_run("failed")
        assert run.series("train/loss").steps.tolist() == list(range(1, crash_at + 1))
    assert run.series("val/loss").steps.tolist() == [8]
    assert len(run.metrics["train/loss"]) == 5 + 3 + 14 + 2


def test_a_fork_with_no_checkpoint_is_refused_and_keeps_its_history(toy):
    with make_tracker(run_id="parent") as tracker:
        toy["train"](default_hooks(tracker))
    with pytest.raises(TrackerError, match="fork of parent"), make_tracker(fork="parent@8") as tracker:
        toy["train"](default_hooks(tracker))
    assert read_run(tracker.run_dir).series("train/loss").steps[-1] == 8


def test_the_best_score_survives_a_resume_and_nan_never_beats_it():
    for attempt in ([(1, math.nan), (2, 0.5), (3, 0.2), (4, 0.3)], [(5, 0.25), (6, math.nan)]):
        with make_tracker(run_id="same") as tracker:
            hook = SaveBest(tracker, "val/loss", "min")
            state = small_state()
            hook.on_start(state)
            for state.epoch, state.scores["val/loss"] in attempt:
                hook.on_epoch_end(state)
        assert torch.load(only_run().artifact("model.pt", "best"))["epoch"] == 3


def test_a_checkpoint_that_cannot_be_written_leaves_the_last_one_and_training_goes_on():
    with make_tracker() as tracker:
        hook = Resume(tracker)
        hook.on_epoch_end(small_state(epoch=1))
        (tracker.run_dir / "trainer/last.partial").symlink_to("/dev/full")
        with pytest.warns(UserWarning, match="No space left"):
            hook.on_epoch_end(small_state(epoch=2))
        state = small_state()
        hook.on_start(state)
    assert state.epoch == 1


def test_a_checkpoint_that_is_damaged_or_of_another_model_is_explained(toy):
    with make_tracker() as tracker:
        Resume(tracker).on_epoch_end(small_state(epoch=1))
        with pytest.raises(TrackerError, match="new run id"):
            toy["train"]([Resume(tracker)])
        (tracker.run_dir / "trainer/last.pt").write_text("noise")
        with pytest.raises(TrackerError, match=r"last\.pt; delete it"):
            toy["train"]([Resume(tracker)])


def test_hooks_work_in_a_loop_of_ones_own_and_without_classes():
    with make_tracker() as tracker:
        hook = LogMetrics(tracker)
        state = small_state(step=7)
        for size, loss in ((3, 1.0), (1, 5.0)):
            zeros = torch.zeros(size, 1)
            hook.on_val_batch(
                state, Batch(inputs=zeros, targets=zeros, outputs=zeros, loss=torch.tensor(loss))
            )
        hook.on_epoch_end(state)
    assert state.scores == {"val/loss": 2.0}
    assert only_run().metrics == {"val/loss": [(7, 2.0)]}


def test_a_regression_with_a_numpy_learning_rate_resumes(capsys):
    data = torch.utils.data.TensorDataset(torch.ones(8, 2), torch.ones(8, 1))
    for epochs in (1, 2):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), np.logspace(-1, 0)[0])
        with make_tracker(run_id="r") as tracker:
            hooks = [LogMetrics(tracker), ShowProgress("val/loss"), Resume(tracker)]
            fit(model, optimizer, data, data, epochs=epochs, batch_size=4, hooks=hooks, loss_fn=nn.MSELoss())
    assert [step for step, _ in only_run().metrics["val/loss"]] == [2, 4]
    assert capsys.readouterr().out.count("val/loss") == 2


def test_disabled_mode_gives_the_same_scores_and_no_file(toy, tmp_path):
    scores = []
    for mode in ("disabled", "offline"):
        assert not list(tmp_path.iterdir())
        with make_tracker(mode=mode) as tracker:
            scores.append(toy["train"](default_hooks(tracker)).scores["val/loss"])
    assert scores[0] == scores[1]


def test_hooks_in_the_wrong_order_or_of_the_wrong_kind_are_explained(toy):
    with make_tracker("disabled") as tracker, pytest.raises(TrackerError, match="Put LogMetrics before"):
        toy["train"]([SaveBest(tracker), LogMetrics(tracker)])
    for wrong in (print, Hook):
        with pytest.raises(TypeError, match="not a hook"):
            toy["train"]([wrong])
    with pytest.raises(ValueError, match="batch_size"):
        fit(None, None, [], [], epochs=1, batch_size=0)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(small_state().optimizer)
    with pytest.raises(TypeError, match="step it in a hook"):
        fit(None, None, [], [], epochs=1, batch_size=1, scheduler=plateau)


def test_a_terminal_gets_a_bar_and_the_run_gets_the_table(jobs):
    jobs.script(SET_UP + "with make_tracker() as tracker: train(default_hooks(tracker))", "train.py")
    terminal = f"import pty; pty.spawn([{sys.executable!r}, 'train.py'])"
    job = jobs.python(terminal, env={"TERM": "xterm"})
    assert "epoch 2/2" in job.output
    run = only_run()
    assert f"{values(run, 'val/loss')[-1]:.4f}" in run.console


def test_the_search_trains_each_trial_on_two_ranks_and_loads_the_best_checkpoint(jobs):
    job = jobs.run(*torchrun(2), EXAMPLES / "optuna_search.py", "--trials", 2, "--epochs", 1)
    runs = list_runs("runs")
    assert [(run.name, run.status, run.params["world_size"]) for run in runs] == [
        (f"trial-{number}", "finished", 2) for number in (0, 1)
    ]
    assert (len({run.group for run in runs}), len({run.params["lr"] for run in runs})) == (1, 2)
    assert_healthy(runs[1])
    best = max(runs, key=lambda run: run.summary["val/accuracy.best"])
    assert f"{best.name} is the best" in job.output
    assert f"its checkpoint scores {best.summary['val/accuracy.best']:.4f}" in job.output


@pytest.mark.parametrize(
    ("example", "key"), [("own_loop.py", "val/accuracy"), ("custom_hook.py", "train/grad_norm")]
)
def test_the_example_learns_on_two_ranks(jobs, example, key):
    jobs.run(*torchrun(2), EXAMPLES / example, "--epochs", 1)
    run = only_run()
    assert_loss_falls(run, "train/loss")
    assert key in run.metrics
    assert "model.pt" in run.artifacts
    assert_healthy(run)
