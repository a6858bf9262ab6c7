"""On two ranks and with no edit, MLflow gets the points that the real W&B SDK stores for the same script."""

import re
import sys
from pathlib import Path

import pytest

from ranktrack import list_runs
from tests.run.common import RUN, launch, wandb_points
from tests.support.jobs import torchrun, until
from tests.support.readback import read_mlflow
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("scripts")
CLOCK = re.compile(r"runtime|per_second|time|profiling/", re.IGNORECASE)


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def compare(jobs, name, *arguments, start=None, axis=None):
    """Returns MLflow's run, whose steps are the values of `axis` if the framework declares one."""
    start = start or torchrun(2)
    uri = f"sqlite:///{Path.cwd()}/mlflow.db"
    jobs.run(*start, SCRIPTS / name, *arguments, env={"WANDB_MODE": "offline"})
    expected = wandb_points(".")

    env = {"RANKTRACK_BACKEND": "mlflow", "MLFLOW_TRACKING_URI": uri}
    jobs.run(*start, *RUN, SCRIPTS / name, *arguments, env=env)

    (stored,) = read_mlflow(uri)
    assert (stored.status, the_run().status) == ("finished", "finished")
    assert expected and stored.metrics.keys() == expected.keys()
    in_folder = the_run().metrics
    step_on_axis = dict(expected[axis]) if axis else {}
    for key, points in expected.items():
        part = 0 if CLOCK.search(key) else slice(None)
        assert [point[part] for point in in_folder[key]] == [point[part] for point in points], key
        on_axis = [(step_on_axis.get(step, step), value) for step, value in points]
        assert [point[part] for point in stored.metrics[key]] == [point[part] for point in on_axis], key
    return stored


@pytest.mark.parametrize("logger", [0, 1], ids=["rank-0", "last-rank"])
@pytest.mark.preloaded("torch")
def test_a_plain_loop(jobs, logger):
    stored = compare(jobs, "loop.py", logger)

    assert (stored.project, stored.name, stored.params) == ("plain", "loop", {"lr": "0.1"})
    assert "rank 0 is done" in stored.console and "rank 1 is done" in stored.console


def test_a_hang_in_a_plain_loop_is_named(jobs):
    script = SCRIPTS / "loop.py"
    jobs.start(*torchrun(2), *RUN, script, 0, "hang", env={"RANKTRACK_BACKEND": "local"})

    (finding,) = until(lambda: [finding for run in list_runs("runs") for finding in run.findings], 200)

    assert (finding.kind, finding.ranks) == ("stall", (1,))
    assert re.search(r"loop\.py:\d+ in read_batch", finding.text)


@pytest.mark.preloaded("transformers")
def test_transformers(jobs):
    stored = compare(jobs, "transformers_trainer.py", axis="train/global_step")

    assert (stored.name, stored.params["hidden_size"]) == ("tiny", "8")
    assert stored.summary["train_loss"] > 0


@pytest.mark.preloaded("lightning")
def test_lightning(jobs):
    stored = compare(jobs, "lightning_trainer.py", "ddp", start=[sys.executable], axis="trainer/global_step")

    assert "sample" in stored.images and stored.params == {"lr": "0.1"}
    assert [(row["word"], row["count"]) for row in the_run().tables["words"]] == [("one", 1), ("two", 2)]
    assert list(stored.tables) == ["words"]


def test_lightning_with_spawned_ranks(jobs):
    launch(jobs, (SCRIPTS / "lightning_trainer.py").read_text(), "ddp_spawn")

    run = the_run()
    assert (run.status, run.project, list(run.tables)) == ("finished", "lit", ["words"])
    assert [value for _, value in run.metrics["trainer/global_step"]][:4] == [0, 1, 2, 3]


@pytest.mark.preloaded("torch")
def test_accelerate(jobs):
    stored = compare(jobs, "accelerate_loop.py")

    assert (stored.project, stored.params) == ("accelerated", {"lr": "0.1"})


@pytest.mark.preloaded("transformers")
def test_trls_grpo_trainer(jobs):
    stored = compare(jobs, "grpo.py", axis="train/global_step")

    assert {"prompt", "completion", "length_reward"} <= the_run().tables["completions"][0].keys()
    assert list(stored.tables) == ["completions"]
