"""The MNIST command, under every launcher."""

import contextlib
import functools
import io
import os
import resource
import signal
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from click.testing import CliRunner
from torch.utils.data import TensorDataset

from ranktrack import read_run
from ranktrack_integrations import Hook, fit, mnist
from ranktrack_integrations._trainer import mnist_faults
from ranktrack_integrations.mnist import load_data, main, make_model
from tests.integrations.common import assert_healthy, assert_loss_falls, only_run, values
from tests.support.jobs import require_program, torchrun
from tests.support.readback import read_comet, read_mlflow, read_wandb
from tests.support.slurm import in_slurm

pytestmark = pytest.mark.preloaded("torch")

MNIST = ["-m", "ranktrack_integrations.mnist"]
METRICS = {f"{part}/{name}" for part in ("train", "val") for name in ("loss", "accuracy")}
METRICS |= {"train/lr", "train/samples_per_second"}
PHASES = "data", "forward", "backward", "optimizer"


class NoHook(Hook):
    pass


def predict(checkpoint):
    """The labels and predictions for the whole validation set, in this one process."""
    model = make_model().eval()
    model.load_state_dict(torch.load(checkpoint)["model"])
    images, labels = load_data()[1].tensors
    return labels, model(images).argmax(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [[sys.executable, *MNIST, "--nproc", 2], [*torchrun(2), *MNIST]],
    ids=["nproc", "torchrun"],
)
def test_two_ranks_leave_one_complete_run_in_each_backend(jobs, tmp_path, command):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    env = {
        "RANKTRACK_BACKEND": "comet,wandb,mlflow",
        "RANKTRACK_FINISH_TIMEOUT": 200,
        "COMET_START_ONLINE": 0,
        "COMET_OFFLINE_DIRECTORY": tmp_path / "comet",
        "WANDB_MODE": "offline",
        "MLFLOW_TRACKING_URI": uri,
    }
    jobs.run(*command, "--epochs", 3, env=env)

    run = only_run()
    assert values(run, "val/accuracy")[-1] >= 0.92
    assert [step for step, _ in run.metrics["train/loss"]] == list(range(1, 3 * 63 + 1))
    assert [step for step, _ in run.images["val/confusion_matrix"]] == [63, 126, 189]
    assert {step for step, _ in run.images["val/misclassified"]} == {63, 126, 189}
    assert {len(run.metrics[f"time/{phase}"]) for phase in PHASES} == {189}
    assert run.summary["val/accuracy.best"] == max(values(run, "val/accuracy"))
    assert_healthy(run)
    for (stored,) in (read_comet(tmp_path / "comet"), read_wandb(tmp_path), read_mlflow(uri)):
        assert stored.status == "finished"
        params = {
            key: float(stored.params[key]) for key in ("epochs", "batch_size", "lr", "seed", "world_size")
        }
        assert params == {"epochs": 3, "batch_size": 32, "lr": 0.003, "seed": 0, "world_size": 2}
        assert {key: stored.metrics[key] for key in METRICS} == {key: run.metrics[key] for key in METRICS}
        assert stored.console.count("val/accuracy") == 1
        labels, guesses = predict(io.BytesIO(stored.artifacts["model.pt"]))
        assert (labels == guesses).double().mean() == pytest.approx(
            max(values(run, "val/accuracy")), abs=1e-12
        )


def assert_trained_one_epoch(ranks):
    run = only_run()
    assert run.params["world_size"] == ranks
    assert_loss_falls(run, "train/loss")
    labels, guesses = predict(run.artifacts["model.pt"])
    matrix = np.loadtxt(io.StringIO(run.texts["confusion_matrix.csv"]), delimiter=",")
    assert matrix.tolist() == (labels * 10 + guesses).bincount(minlength=100).view(10, 10).tolist()
    assert values(run, "val/accuracy") == pytest.approx([matrix.trace() / 1000], abs=1e-12)
    assert [(row["rank"], row["label"]) for row in run.tables["val/confusion"]] == [
        (rank, label) for rank in range(ranks) for label in range(10)
    ]
    assert run.histograms["val/true_probability"][0][1].count == 1000
    wrong = [(labels != guesses)[rank::ranks].sum() for rank in range(ranks)]
    shown = sum(min(count, len(range(rank, 32, ranks))) for rank, count in enumerate(wrong))
    assert len(run.images["val/misclassified"]) == shown


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stall", "straggler", "nonfinite", "outlier", "mismatch"])
def test_a_fault_is_found_on_its_rank_and_the_job_ends(jobs, kind):
    job = jobs.run("ranktrack-mnist", "--fault", kind)
    run = only_run()
    # A crowded machine may stall while the ranks start.
    found = next(finding for finding in run.findings if finding.kind == kind and finding.step is not None)
    assert (found.ranks, run.params["fault"]) == ((2,), kind)
    assert "on rank 2" in job.output or "rank 2 (" in job.output
    if kind in ("stall", "straggler"):
        assert found.where.endswith("in __getitem__")


@pytest.mark.slow
def test_each_fault_inside_the_loop_is_found_and_its_run_ends(ranks):
    expected = {
        "spike": ("spike", (2,), "optimizer step 43"),
        "divergence": ("divergence", (), "loss"),
        "gradient": ("nonfinite", (2,), "gradient"),
        "drift": ("mismatch", (2,), "DDP's replica differs"),
        "skip": ("mismatch", (2,), "backward pass"),
    }

    def work(rank):
        # The runs share the group and the data, and draw nothing, since that is most of a job's time.
        mnist.process_group = lambda: contextlib.nullcontext(torch.device("cpu"))
        mnist.load_data = functools.cache(load_data)
        mnist.LogMistakes = lambda tracker: NoHook()
        os.environ |= {"RANK": str(rank), "WORLD_SIZE": "3"}
        for fault, (kind, _, _) in expected.items():
            os.environ["RANKTRACK_RUN_ID"] = fault
            mnist.main([f"--fault={fault}", f"--epochs={2 if fault == kind else 1}"], standalone_mode=False)

    ranks(work, size=3)
    for fault, (kind, suspects, words) in expected.items():
        run = read_run(f"runs/{fault}")
        found = [finding for finding in run.findings if finding.kind == kind]
        assert suspects in [finding.ranks for finding in found if words in finding.text], run.findings
        assert ({rank for finding in found for rank in finding.ranks}, run.status) == (
            set(suspects),
            "finished",
        )
    assert "weights" not in [finding.key for finding in read_run("runs/drift").findings]


@pytest.mark.slow
def test_the_leak_takes_no_memory_and_stays_below_its_limit_and_the_crash_is_native(ranks):
    def work(rank):
        mnist_faults.time = SimpleNamespace(sleep=lambda seconds: None)
        model = torch.nn.Linear(1, 2)
        data = TensorDataset(torch.zeros(10, 1), torch.zeros(10, dtype=torch.long))
        for kind in ("resource", "crash"):
            fault = mnist_faults.Fault(kind, data, model)
            fit(
                model, torch.optim.SGD(model.parameters()), fault, data, epochs=1, batch_size=1, hooks=[fault]
            )
            memory = psutil.Process().memory_info()
            assert 0 < resource.getrlimit(resource.RLIMIT_AS)[0] - memory.vms < 8 << 30
            assert memory.rss < 2 << 30

    assert ranks.start(work, size=1, backend=None).exit_codes() == [-signal.SIGSEGV], ranks.output()


@pytest.mark.slow
def test_a_slowdown_makes_the_second_half_five_times_as_slow(monkeypatch):
    """A job would need half a minute to show it."""
    sleeps = []
    monkeypatch.setattr(mnist_faults, "time", SimpleNamespace(sleep=sleeps.append))
    model = torch.nn.Linear(1, 2)
    data = TensorDataset(torch.zeros(10, 1), torch.zeros(10, dtype=torch.long))
    fault = mnist_faults.Fault("slowdown", data, model)
    fit(model, torch.optim.SGD(model.parameters()), fault, data, epochs=1, batch_size=1, hooks=[fault])
    assert sleeps == pytest.approx([1.4] * 5 + [7] * 5)


@pytest.mark.parametrize(("flags", "env"), [(["--nproc=2"], {}), ([], {"RANK": "0", "WORLD_SIZE": "2"})])
def test_a_fault_needs_a_majority(flags, env):
    result = CliRunner().invoke(main, ["--fault=stall", *flags], env=env)
    assert (result.exit_code, "at least 3 ranks" in result.output) == (2, True)


@pytest.mark.slow
def test_without_a_launcher_it_trains_alone_and_the_same_run_id_goes_on(jobs):
    env = {"RANKTRACK_RUN_ID": "again"}
    jobs.run("ranktrack-mnist", "--epochs", 1, env=env)
    assert_trained_one_epoch(ranks=1)
    jobs.run("ranktrack-mnist", "--epochs", 2, "--watch", 100, env=env)
    assert [step for step, _ in only_run().metrics["gradients/0.weight/norm"]] == [200]
    assert [step for step, _ in only_run().metrics["train/loss"]] == list(range(1, 251))


@pytest.mark.slow
def test_it_joins_mpirun_and_counts_mistakes_over_uneven_shards(jobs):
    require_program("mpirun", "openmpi-bin")
    jobs.run("mpirun", "--oversubscribe", "-n", 3, "ranktrack-mnist", "--epochs", 1)
    assert_trained_one_epoch(ranks=3)


@pytest.mark.slow
def test_it_joins_srun(jobs):
    in_slurm(jobs, "srun -n 2 ranktrack-mnist --epochs 1")
    assert_trained_one_epoch(ranks=2)


@pytest.mark.slow
def test_a_misspelt_backend_is_explained_without_a_traceback(jobs):
    job = jobs.run("ranktrack-mnist", "--nproc", 2, env={"RANKTRACK_BACKEND": "mlfow"}, check=False)
    assert job.returncode == 1
    assert "mlflow" in job.output
    assert "Traceback" not in job.output


@pytest.mark.parametrize(
    "flag", ["--nproc=0", "--epochs=0", "--batch-size=0", "--lr=0", "--data=cifar", "--fault=x", "--watch=0"]
)
def test_a_bad_option_is_named(flag):
    result = CliRunner().invoke(main, [flag])
    assert result.exit_code == 2
    assert flag.partition("=")[0] in result.output


def test_nproc_under_a_launcher_is_refused():
    result = CliRunner().invoke(main, ["--nproc=2"], env={"RANK": "0", "WORLD_SIZE": "2"})
    assert result.exit_code == 2
    assert "leave out --nproc" in result.output
