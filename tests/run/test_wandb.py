"""What a script gives to W&B is in the run."""

import json
import signal
import sys
from pathlib import Path

import pytest
from PIL import Image

from ranktrack import list_runs, read_run
from tests.run.common import LOCAL, RUN, launch, wandb_points
from tests.support.jobs import torchrun, until
from tests.support.readback import read_wandb
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

RANDOM_CALLS = """
import random
import numpy as np
import wandb

chance = random.Random(0)
run = wandb.init()
wandb.define_metric("val/*", step_metric="epoch")
wandb.define_metric("val/free", step_metric="tick", step_sync=False)
wandb.define_metric("b", step_metric=wandb.define_metric("tick"))
reused = np.zeros(1)
wandb.log({"val/x": 1})
for _ in range(1500):
    keys = chance.sample(["a", "b", "epoch", "tick", "val/x", "val/free"], chance.randint(0, 3))
    row = {key: chance.random() for key in keys}
    reused[0] = chance.random()
    row |= chance.choice([{}, {}, {"deep": {"er": {"x": np.int64(3)}}}, {"array": reused}, {"val/w": "hi"}])
    step = chance.choice([None, None, max(run.step + chance.randint(-2, 2), 0)])
    wandb.log(row, step=step, commit=chance.choice([None, None, True, False]))
wandb.log({"last": 1}, commit=False)
"""


def test_steps_and_commits_follow_the_real_sdk(jobs):
    jobs.python(RANDOM_CALLS, env={"WANDB_MODE": "offline"})

    job = launch(jobs, RANDOM_CALLS)

    assert the_run().metrics == wandb_points("wandb")
    assert job.output.count("is dropped") == 1


EVERYTHING = """
import argparse, json, pathlib
import matplotlib.pyplot as plt
import numpy as np
import torch
import wandb
from PIL import Image

assert wandb.login()
config = argparse.Namespace(lr=0.1, api_key="k" * 20)
run = wandb.init(project="p", name="n", group="g", tags=["a"], notes="why", config=config)
assert isinstance(run, wandb.Run) and wandb.run is run is wandb.init() and not run.disabled
wandb.config.update({"model": {"depth": 2}})
wandb.config.late = wandb.config.lr * 2
run.tags += ("b",)
wandb.define_metric("loss", summary="min")

red = np.full((4, 4, 3), [255, 0, 0], np.uint8)
Image.fromarray(red).save("clip.gif")
plt.plot([1, 2])
loss = torch.ones((), requires_grad=True) * 2
wandb.log({"loss": loss, "phase": "warm", "none": None, "": 1, "deep": {"x": "y"}}, step=3)
loss.detach().zero_()
wandb.log(
    {
        "loss": 5,
        "picture": wandb.Image(red, caption="red"),
        "pictures": [wandb.Image(red), wandb.Image(red)],
        "figure": plt,
        "weights": wandb.Histogram([1, 2, 3, 4]),
        "raw": torch.arange(100.0),
        "table": wandb.Table(["text", "shot"], [["hi", wandb.Image(red)]]),
        "chart": wandb.plot.line(wandb.Table(["x", "y"], [[1, 2]]), "x", "y"),
        "video": wandb.Video("clip.gif"),
        "page": wandb.Html("<b>bold</b>", inject=False),
    },
    step=4,
)
growing = wandb.Table(["n"], log_mode="INCREMENTAL")
for n in range(2):
    growing.add_data(n)
    wandb.log({"growing": growing})
model = torch.nn.Linear(2, 1)
wandb.watch(model, log_freq=1)
model(torch.ones(2)).backward()

assert (run.summary["loss"]["min"], run.summary["_step"], run.summary["deep"]["x"]) == (2, 5, "y")
run.summary["score"] = 0.9
pathlib.Path("notes.txt").write_text("first")
wandb.save("*.txt")
pathlib.Path("notes.txt").write_text("second")
pathlib.Path(run.dir, "model.bin").write_text("weights")
for version in ("one", "two"):
    artifact = wandb.Artifact("best", "model")
    with artifact.new_file("sub/w.txt") as file:
        file.write(version)
    assert wandb.log_artifact(artifact).wait() is artifact
assert artifact.version == "v1" and "best" in artifact.qualified_name
artifact.save()
wandb.alert("Low", "the accuracy fell", wandb.AlertLevel.WARN)
for _ in range(2):
    run.link_artifact(artifact, "registry/models")
pathlib.Path("seen.json").write_text(json.dumps([run.path, run.name, run.url]))
wandb.finish()
assert wandb.run is None
"""


def test_every_kind_of_call_is_stored_or_reported_once(jobs):
    job = launch(jobs, EVERYTHING)

    run = the_run()
    assert (run.project, run.name, run.group, run.tags, run.notes) == ("p", "n", "g", ("a", "b"), "why")
    assert json.loads(Path("seen.json").read_text()) == [f"p/{run.id}", "n", run.dir.as_uri()]
    assert run.params == {"lr": 0.1, "api_key": "***", "model.depth": 2, "late": 0.2}
    assert (run.status, run.metrics) == ("finished", {"loss": [(3, 2), (4, 5)]})
    assert run.summary == {"loss": 5, "loss.best": 2, "score": 0.9, "phase": "warm", "deep.x": "y"}
    steps = {key: [step for step, _ in found] for key, found in (run.images | run.media).items()}
    assert steps == {key: [4] for key in ("picture", "figure", "table/shot", "video", "page")} | {
        "pictures": [4, 4]
    }
    assert Image.open(run.images["picture"][0][1]).getpixel((0, 0)) == (255, 0, 0)
    assert run.media["page"][0][1].read_text() == "<b>bold</b>"
    assert {key: [(step, found.count) for step, found in each] for key, each in run.histograms.items()} == {
        "weights": [(4, 4)],
        "raw": [(4, 100)],
        "gradients/weight": [(6, 2)],
        "gradients/bias": [(6, 1)],
    }
    assert run.tables == {
        "deep.x": [{"step": 3, "rank": 0, "value": "y"}],
        "phase": [{"step": 3, "rank": 0, "value": "warm"}],
        "table": [{"step": 4, "rank": 0, "text": "hi", "shot": "table/shot #0"}],
        "chart_table": [{"step": 4, "rank": 0, "x": 1, "y": 2}],
        "growing": [{"step": 4, "rank": 0, "n": 0}, {"step": 5, "rank": 0, "n": 1}],
    }
    files = {name: path / "sub/w.txt" if path.is_dir() else path for name, path in run.artifacts.items()}
    texts = {name: path.read_text() for name, path in files.items()}
    assert texts == {"notes.txt": "second", "model.bin": "weights", "best": "two"}
    assert run.texts == {"Low": "the accuracy fell"}
    assert job.output.count("link_artifact is not carried over") == 1 == run.console.count("link_artifact")
    assert "the value of '' is not carried over" in job.output
    assert not list(Path(".wandb-home").rglob("staging/*"))


SEVERAL = """
import os
import torch.distributed as dist
import wandb

dist.init_process_group("gloo")
rank = dist.get_rank()
for trial in range(3):
    wandb.init(name=f"trial-{trial}", config={"trial": trial}, reinit="finish_previous")
    for step in range(2):
        wandb.log({"loss": trial + step + rank}, step=step)
    print(f"trial {trial} has the id {wandb.run.id}.")
    if trial == 1:
        wandb.finish(exit_code=1)
wandb.finish()
os.environ["WANDB_MODE"] = "disabled"
wandb.init().log({"loss": 100})
dist.barrier()
dist.destroy_process_group()
"""


def test_calls_from_all_ranks_are_reduced_into_one_run_for_each_init(jobs):
    job = launch(jobs, SEVERAL, start=torchrun(2))

    runs = list_runs("runs")
    assert [(run.name, run.params, run.status, run.metrics) for run in runs] == [
        (
            f"trial-{n}",
            {"trial": n},
            "failed" if n == 1 else "finished",
            {"loss": [(0, n + 0.5), (1, n + 1.5)]},
        )
        for n in range(3)
    ]
    assert [job.output.count(f"trial {n} has the id {run.id}.") for n, run in enumerate(runs)] == [2, 2, 2]


RESUMED = """
import sys
import wandb

config = {} if sys.argv[3] else {"lr": 1}
run = wandb.init(project="p", resume=sys.argv[1], id=sys.argv[2] or None, config=config)
run.log({"resumed": run.resumed, "lr": run.config.lr})
sys.exit(0 if run.resumed else 1)
"""


@pytest.mark.parametrize("how", [("allow", "mine"), ("auto", "")])
def test_a_resumed_run_goes_on_from_its_step(jobs, how):
    env = LOCAL | {"RANKTRACK_PROJECT": "mine"}
    launch(jobs, RESUMED, *how, "", env=env, check=False)

    launch(jobs, RESUMED, *how, "again", env=env)

    run = the_run()
    assert (run.status, run.metrics) == ("finished", {"resumed": [(0, 0), (1, 1)], "lr": [(0, 1), (1, 1)]})
    assert how[1] in run.id


AGAIN = """
import atexit, os, pathlib, sys
import wandb

first = wandb.init()
first.log({"loss": 1}, step=5), first.finish()
for step in (None, 3):
    run = wandb.init(id=first.id, resume="must")
    run.log({"loss": 2}, step=step)
    if step is None:
        run.finish()
write = pathlib.Path(run.dir, "model.bin").touch
if sys.argv[1] == "abrupt":
    write(), os._exit(0)
atexit.register(write)
"""


@pytest.mark.parametrize("ending", ["abrupt", "late"])
def test_a_run_resumed_in_its_own_process_is_whole_however_the_script_ends(jobs, ending):
    launch(jobs, AGAIN, ending)

    run = the_run()
    assert (run.status, list(run.artifacts)) == ("finished", ["model.bin"])
    assert run.metrics == {"loss": [(5, 1), (6, 2), (3, 2)]}


UNEQUAL = """
import torch.distributed as dist
import wandb

dist.init_process_group("gloo")
rank = dist.get_rank()
wandb.init(name=f"rank-{rank}")
for _ in range(2):
    wandb.log({"loss": 1})
    if rank == 0:
        wandb.log({"val": 1})
dist.barrier()
dist.destroy_process_group()
"""


def test_ranks_whose_names_differ_are_reported(jobs):
    job = launch(jobs, UNEQUAL, start=torchrun(2))

    assert "are stored as one" in job.output


THREADS = """
import threading
import wandb

def trial(number):
    runs[number] = wandb.init(name=str(number), reinit="create_new", mode="offline")
    both_have_started.wait()
    runs[number].log({"x": number})

runs, both_have_started = {}, threading.Barrier(2)
threads = [threading.Thread(target=trial, args=[number]) for number in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
[run.finish() for run in runs.values()]
"""


def test_runs_at_the_same_time_are_kept_apart(jobs):
    launch(jobs, THREADS)

    found = {run.name: (run.status, run.metrics) for run in list_runs("runs")}
    assert found == {str(number): ("finished", {"x": [(0, number)]}) for number in range(2)}


SMALL = """
import wandb
wandb.init(project="theirs", name="n", config={"lr": 1}, mode="offline", dir="kept")
wandb.log({"loss": 2}, step=7)
"""


def test_with_no_backend_chosen_a_wandb_script_still_reaches_wandb(jobs):
    launch(jobs, SMALL, env={"RANKTRACK_PROJECT": "mine"})

    (stored,) = read_wandb("kept")
    assert (stored.id, stored.project, stored.name, stored.status) == (the_run().id, "mine", "n", "finished")
    assert (stored.params, stored.metrics) == ({"lr": 1}, {"loss": [(7, 2)]})


def test_without_taps_wandb_gets_the_calls_itself(jobs):
    jobs.run("ranktrack", "run", "--no-taps", jobs.script(SMALL))

    assert (wandb_points("kept"), the_run().metrics) == ({"loss": [(7, 2)]}, {})


def test_a_row_that_is_not_committed_survives_a_signal(jobs):
    script = jobs.script(SMALL + "import time; print('logged', flush=True); time.sleep(200)")
    job = jobs.start(sys.executable, *RUN, script, env=LOCAL)
    until(lambda: "logged" in job.output)

    job.process.send_signal(signal.SIGTERM)

    job.wait(check=False)
    assert (the_run().status, the_run().metrics) == ("killed", {"loss": [(7, 2)]})


BOTH = """
import os
import wandb
from ranktrack import make_tracker

def with_wandb():
    wandb.init(config={"lr": 1}, tags=["theirs"])
    wandb.log({"loss": 1}, step=0)

def with_tracker():
    os.mkdir("elsewhere"), os.chdir("elsewhere")
    make_tracker(before_finish=print).log_metrics({"loss": 2}, 1)

%s(), %s()
wandb.log({"loss": 3}, step=1)
"""


@pytest.mark.parametrize("order", [("with_wandb", "with_tracker"), ("with_tracker", "with_wandb")])
def test_wandb_calls_join_the_scripts_own_tracker(jobs, order):
    launch(jobs, BOTH % order)

    run = the_run()
    assert (run.metrics["wandb/loss"][-1], run.metrics["loss"][-1]) == ((1, 3), (1, 2))
    assert (run.params, run.tags) == ({"lr": 1}, ("theirs",))


MORE = """
import pathlib
import numpy as np
import torch
import wandb

def part(points, **how):
    with wandb.init(**how) as run:
        for step, value in points:
            run.log({"v": value}, step=step)

part([(10, 1), (20, 2), (30, 3)], id="base", config={"opt": {"lr": 1}})
part([(30, 6), (40, 7)], resume_from="base?_step=20")
part([(40, 9)], id="twig", fork_from="base?_step=30")
for how in ({"resume_from": "nowhere?_step=1"}, {"fork_from": "nowhere?_step=1"}):
    try:
        part([], **how)
    except wandb.UsageError as error:
        print(error)

run = wandb.init(id="rest", name="first", tags=["kept", "removed"])
run.name = "second"
run.tags = ["kept"]
masks = {"truth": {"mask_data": np.eye(4, dtype=np.uint8), "class_labels": {1: "road"}}}
box = {"position": {"minX": 0.1, "maxX": 0.2, "minY": 0.3, "maxY": 0.4}, "class_id": 1}
boxes = {"found": {"box_data": [box], "class_labels": {1: "car"}}}
run.log({"scene": wandb.Image(np.zeros((4, 4, 3), np.uint8), masks=masks, boxes=boxes)})
run.log({"density": wandb.Histogram(np_histogram=([0.25, 0.75], [0, 1, 2]))})
torch.save({"config": wandb.config, "summary": wandb.summary, "run": run}, "whole.pt")
pathlib.Path(run.dir, "last.pt").write_text("weights")
run.link_model(pathlib.Path(run.dir, "last.pt"), "registered", name="model")
run.finish()

run = wandb.init(id="rest", resume="must")
assert wandb.restore("last.pt").read() == "weights"
run.log({"late": 1}, step=9)
wandb.teardown(exit_code=1)
"""


def test_rewinds_forks_later_labels_overlays_and_restored_files(jobs):
    job = launch(jobs, MORE)

    base, twig, rest = (read_run(f"runs/{name}") for name in ("base", "twig", "rest"))
    assert len(list_runs("runs")) == 3
    assert base.series("v").values.tolist() == [1, 2, 6, 7]
    assert twig.series("v").values.tolist() == [1, 2, 6, 9]
    assert base.params == twig.params == {"opt.lr": 1}
    assert job.output.count("needs an earlier run, but the run 'nowhere' is not in") == 2
    assert (rest.status, rest.metrics, set(rest.artifacts)) == (
        "failed",
        {"late": [(9, 1)]},
        {"last.pt", "model"},
    )
    mask = Image.open(rest.images["scene/masks/truth"][0][1]).convert("L")
    assert (mask.getpixel((0, 0)), mask.getpixel((1, 0))) == (1, 0)
    assert [(row["label"], row["position.maxY"]) for row in rest.tables["scene/boxes/found"]] == [
        ("car", 0.4)
    ]
    assert [(row["low"], row["value"]) for row in rest.tables["density"]] == [(0, 0.25), (1, 0.75)]
    assert b"ranktrack_integrations" not in Path("whole.pt").read_bytes()
    assert (rest.name, rest.tags) == ("second", ("kept",))


LIVE = """
import os, pathlib, time
import wandb

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)

run = wandb.init(config={"data": {"size": 1}, "opt": {"name": "sgd", "momentum": 0.9}})
wandb.save("*.pt")
wandb.save("*.end", policy="end")
for name in ("model.pt", "not.end", f"{run.dir}/inside.bin"):
    pathlib.Path(name).write_bytes(b"whole")
log = open(f"{run.dir}/train.log", "w")
print("a line", file=log, flush=True)
wait_for("go on")
half = open("model.pt", "wb", buffering=0)
half.write(b"ha")
time.sleep(0.1)
run.config["data"]["classes"] = 7
run.config.update({"opt": {"name": "adam"}}, allow_val_change=True)
run.log({"phase": "late"})
for value in (5, 1):
    run.log({"loss": value}, step=3)
    time.sleep(1)
pathlib.Path("last.pt").write_bytes(b"whole")
wait_for("never")
"""


def test_whole_files_the_config_and_the_waiting_row_survive_a_sigkill(jobs):
    job = jobs.start(sys.executable, *RUN, jobs.script(LIVE), env=LOCAL)
    names = {"model.pt", "inside.bin", "train.log"}
    until(lambda: any(set(run.artifacts) == names for run in list_runs("runs")))
    Path("go on").touch()
    until(lambda: "last.pt" in the_run().artifacts)

    job.process.kill()

    job.wait(check=False)
    run = the_run()
    stored = {name: path.read_text() for name, path in run.artifacts.items()}
    assert stored == {
        "model.pt": "whole",
        "inside.bin": "whole",
        "last.pt": "whole",
        "train.log": "a line\n",
    }
    assert run.params == {"data.size": 1, "data.classes": 7, "opt.name": "adam"}
    assert (run.metrics, run.summary) == ({"loss": [(3, 1)]}, {"phase": "late", "loss": 1})


CHILDREN = """
import multiprocessing, time
import numpy as np
import wandb

def by_object(run):
    assert (type(run), run.name, run.config.lr, run.summary["first"]) == (wandb.Run, "main", 1, 1)
    run.log({"picture": wandb.Table(["shot"], [[wandb.Image(np.zeros((2, 2, 3), np.uint8))]])})
    run.config.seen = True

def by_id(run_id):
    wandb.attach(run_id).log({"attached": 1})

def unjoined():
    time.sleep(0.5)
    for step in range(50):
        wandb.log({"late": step})

if __name__ == "__main__":
    run = wandb.init(name="main", config={"lr": 1})
    run.log({"first": 1})
    for method, target, argument in [("spawn", by_object, run), ("fork", by_id, run.id)]:
        child = multiprocessing.get_context(method).Process(target=target, args=[argument])
        child.start()
        child.join()
        assert child.exitcode == 0
    multiprocessing.get_context("fork").Process(target=unjoined).start()
"""


def test_children_attach_to_their_parents_run_and_need_not_be_joined(jobs):
    launch(jobs, CHILDREN)

    run = the_run()
    late = [(3 + step, step) for step in range(50)]
    assert run.metrics == {"first": [(0, 1)], "attached": [(2, 1)], "late": late}
    assert (run.params, list(run.images)) == ({"lr": 1, "seen": True}, ["picture/shot"])
