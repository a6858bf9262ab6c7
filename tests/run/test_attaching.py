"""Unedited scripts add to another process's run, and fetch the artifacts of earlier runs."""

import sys
from pathlib import Path

import pytest

from ranktrack import read_run
from tests.run.common import LOCAL, RUN
from tests.support.jobs import torchrun, until
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "roles.py"


def start(jobs, name, source, *options):
    return jobs.start(sys.executable, *RUN, *options, jobs.script(source, name), env=LOCAL)


def statuses(run):
    return {role: [part.status for part in parts] for role, parts in run.attached.items()}


SECONDARY = """
import pathlib, wandb
from ranktrack_integrations._run.wandb import attaching

attaching._PRIMARY_SECONDS = 0
settings = wandb.Settings(mode="shared", x_primary=False, x_label="env-7", x_update_finish_state=False)
with wandb.init(id="rl", project="p", config={"lr": 9}, settings=settings) as run:
    assert run.id == "rl"
    run.log({"env/length": 5}, step=9)
    run.log({"env/length": 6}, step=2)
"""

RANKS = """
import multiprocessing, wandb
import torch.distributed as dist

def join(label, is_primary):
    settings = wandb.Settings(mode="shared", x_primary=is_primary, x_label=label)
    return wandb.init(id="rl", project="p", config={"lr": 1}, settings=settings)

def roll_out(rank):
    run = join(f"rollout_{rank}", False)
    assert run.id == "rl"
    run.log({"reward": rank})
    assert rank == 0, "the simulator broke"
    run.finish()

dist.init_process_group("gloo")
rank = dist.get_rank()
run = join(f"rank_{rank}", rank == 0)
assert not run.resumed
run.log({"loss": rank})
child = multiprocessing.get_context("fork").Process(target=roll_out, args=(rank,))
child.start()
child.join()
dist.barrier()
run.finish()
"""


@pytest.mark.preloaded("torch")
def test_shared_mode_keeps_ranks_in_the_training_and_attaches_the_other_processes(jobs):
    start(jobs, "env.py", SECONDARY).wait()
    jobs.run(*torchrun(2), *RUN, jobs.script(RANKS, "train.py"), env=LOCAL)

    run = the_run()
    assert (run.id, run.project, run.status, run.params) == ("rl", "p", "finished", {"lr": 1})
    assert run.metrics["loss"] == [(0, 0.5)]
    assert run.metrics["env/length"] == [(0, 5), (1, 6)]
    assert sorted(value for _, value in run.metrics["reward"]) == [0, 1]
    assert run.attached.keys() == {"env", "rollout"}
    assert "the simulator broke" in "".join(
        str(each.cause) for each in run.attempts if each.role == "rollout"
    )


TRAIN = """
import pathlib, time, wandb

run = wandb.init(project="p", id="a", job_type="train", config={"lr": 1})
pathlib.Path("data.txt").write_text("far away")
for epoch, loss in enumerate([3, 1, 2]):
    run.log({"loss": loss})
    pathlib.Path("m.txt").write_text(str(epoch))
    model = wandb.Artifact("model", "model", metadata={"epoch": epoch})
    model.add_file("m.txt")
    run.log_artifact(model, aliases=["best"] if loss == 1 else [])
data = wandb.Artifact("data", "dataset")
data.add_reference(pathlib.Path("data.txt").absolute().as_uri())
run.log_artifact(data, aliases=["clean"])
assert run.use_artifact(data) is data
pathlib.Path("saved").touch()
while not pathlib.Path("evaluated").exists():
    time.sleep(0.05)
"""

WHILE_LIVE = """
import wandb

run = wandb.init(project="p", id="a", resume="must", config={"split": "val"})
assert (run.id, run.resumed, run.config["lr"], run.step) == ("a", True, 1, 3)
run.log({"val/score": float(open(run.use_model("model:best")).read())})
"""

AFTERWARDS = """
import pathlib, pytest, wandb

with wandb.init(project="p", id="b") as run:
    best = run.use_artifact("team/p/model:best", type="model")
    assert (best.name, best.aliases, best.metadata) == ("model:v1", ["best"], {"epoch": 1})
    assert pathlib.Path(best.download(), "m.txt").read_text() == "1"
    assert best.download() == str(pathlib.Path("artifacts/model:v1").absolute())
    assert open(run.use_artifact("p/model:v2").get_entry("m.txt").download("here")).read() == "2"
    assert open(run.use_artifact("data:clean").file()).read() == "far away"
    with pytest.raises(wandb.errors.CommError, match="model:v2.*model:best"):
        run.use_artifact("model:worst")
    with pytest.raises(wandb.errors.CommError, match="not found"):
        run.use_artifact("elsewhere/model:best")
    with pytest.raises(ValueError, match="does not match"):
        run.use_artifact("model:best", type="dataset")

run = wandb.init(project="p", id="a", resume="must", job_type="test")
run.log({"test/score": 0.5})
raise RuntimeError("the test crashed")
"""

OFFLINE = """
import pathlib, pytest, wandb

run = wandb.init(project="p", id="a", resume="must", job_type="tune", mode="offline")
assert open(run.use_artifact("model:best").file()).read() == "1"
pathlib.Path("m.txt").write_text("tuned")
run.log_model("m.txt", name="model", aliases=["best"])
got = [open(run.use_model(f"model:{each}")).read() for each in ("best", "latest", "v0", "v1")]
assert got == ["tuned", "tuned", "tuned", "1"]
with pytest.raises(TypeError, match="offline"):
    run.use_artifact("model:worst")
"""

BOARD = """
from tensorboardX import SummaryWriter

SummaryWriter("board").add_scalar("probe", 4, 7)
import wandb
wandb.init(project="another", name="other").log({"seen": 1})
"""


def test_evaluations_add_to_a_live_or_finished_run_and_fetch_its_artifacts(jobs):
    training = start(jobs, "train.py", TRAIN)
    until(lambda: Path("saved").exists() or training.returncode is not None)
    start(jobs, "val.py", WHILE_LIVE).wait()
    Path("evaluated").touch()
    training.wait()
    crashed = start(jobs, "test.py", AFTERWARDS)
    crashed.wait(check=False)
    start(jobs, "probe.py", BOARD, "--attach", "a", "--role", "probe").wait()

    assert "the test crashed" in crashed.output
    assert sorted(path.name for path in Path("runs").iterdir()) == ["a", "b"]
    run = read_run("runs/a")
    assert (run.status, run.project, run.name, run.params) == ("finished", "p", "a", {"lr": 1})
    assert run.provenance["command"].endswith("train.py")
    assert statuses(run) == {"attached": ["finished"], "probe": ["finished"], "test": ["failed"]}
    assert (run.metrics["val/score"], run.metrics["test/score"]) == ([(3, 1)], [(3, 0.5)])
    assert (run.metrics["tensorboard/probe"], run.metrics["seen"]) == ([(7, 4)], [(0, 1)])
    assert read_run("runs/b").inputs == [("a", "model", "v1"), ("a", "model", "v2"), ("a", "data", "v0")]

    tuning = start(jobs, "tune.py", OFFLINE)
    tuning.wait()
    assert tuning.output.count("as in 'tune/model'") == 1
    assert ("a", "tune/model", "v0") in read_run("runs/a").inputs


@pytest.mark.preloaded("torch")
def test_the_example_has_a_trainer_rollouts_and_an_evaluator_in_one_run(jobs):
    rollouts = [jobs.start(sys.executable, EXAMPLE, "rollout") for _ in range(2)]
    jobs.run(*torchrun(2), EXAMPLE, "train")
    for rollout in rollouts:
        rollout.wait()
    jobs.run(sys.executable, EXAMPLE, "eval")

    run = the_run()
    assert (run.status, run.attached.keys()) == ("finished", {"rollout", "eval"})
    assert (len(run.metrics["train/reward"]), len(run.metrics["rollout/reward"])) == (30, 10)
    assert run.summary["eval/reward"] > 0.7
