"""Processes that attach to a run, and what readers make of them."""

import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from ranktrack import TrackerError, list_runs, make_tracker, read_run, search_runs
from ranktrack._journal import attached
from ranktrack._model import roles
from tests.support.jobs import torchrun, until

DATA = Path(__file__).parents[1] / "data"


def parts(run="runs/base"):
    return [folder.name for folder in attached.folders(Path(run))]


def names_in(folder):
    return [path.name for path in Path(folder).iterdir()]


def own_files(folder):
    names = "journal.jsonl", "run.json"
    return [Path(folder, name).read_bytes() for name in names]


@pytest.fixture
def base():
    with make_tracker(run_id="base", name="mine", params={"lr": 1}) as tracker:
        for step in range(3):
            tracker.log_metrics({"loss": 3 - step}, step)


def test_names_keep_every_series_apart_whoever_comes_first():
    by_role = {"eval": ["loss", "acc", "time/step"], "probe": ["acc", "norm"]}
    expected = {
        "eval": {"loss": "eval/eval/loss", "acc": "eval/acc", "time/step": "time/eval/step"},
        "probe": {"acc": "probe/acc", "norm": "norm"},
    }
    assert roles.names(["loss", "eval/loss"], by_role) == expected
    assert roles.names(["eval/loss", "loss"], dict(reversed(by_role.items()))) == expected
    assert [roles.as_role(label) for label in ("GPU node/3", "..", "eval")] == [
        "GPU-node-3",
        "attached",
        "eval",
    ]


@pytest.mark.slow
def test_an_evaluation_adds_to_an_ended_run_and_changes_nothing_of_it(base, capfd, monkeypatch):
    before = own_files("runs/base")
    monkeypatch.setenv("RANKTRACK_RUN_ID", "inherited")
    Path("scores.txt").write_text("good")
    with (
        pytest.raises(ValueError),
        make_tracker(attach="mine", role="eval", name="x", params={"lr": 2}) as tracker,
    ):
        assert (tracker.run_id, tracker.run_dir) == ("base", Path("runs/base").absolute())
        print("evaluating")
        tracker.log_metrics({"loss": 9, "acc": 0.5})
        tracker.log_table("answers", [{"text": "a"}])
        tracker.log_image("sample", np.zeros((2, 2), "uint8"))
        tracker.log_histogram("lengths", [1, 2])
        tracker.log_artifact("scores.txt")
        tracker.annotate(tags=["evaluated"], summary={"grade": "A"})
        raise ValueError("no more data")
    with make_tracker(attach="runs/base", role="eval") as tracker:
        tracker.log_metrics({"loss": 8, "acc": 0.25})
    assert own_files("runs/base") == before
    assert capfd.readouterr().err.count("several roles log the key 'loss'") == 1

    (run,) = list_runs()
    assert (run.status, run.name, run.tags, run.params, run.console) == (
        "finished",
        "mine",
        (),
        {"lr": 1},
        "",
    )
    assert run.metrics == {
        "loss": [(0, 3), (1, 2), (2, 1)],
        "eval/loss": [(0, 9), (1, 8)],
        "acc": [(0, 0.5), (1, 0.25)],
    }
    assert run.summary == {"loss": 1, "eval/loss": 8, "acc": 0.25, "grade": "A"}
    assert [*run.tables, *run.images, *run.histograms] == ["answers", "sample", "lengths"]
    assert run.artifacts["scores.txt"].read_text() == "good"
    assert [(each.role, each.status) for each in run.attempts] == [
        (None, "finished"),
        ("eval", "failed"),
        ("eval", "finished"),
    ]
    assert "no more data" in run.attempts[1].cause
    (evaluator,) = run.attached["eval"]
    assert "evaluating\n" in evaluator.console
    assert evaluator.params == {"lr": 2}
    rows = search_runs(sort="acc", columns="acc,acc.best,eval/loss.best,loss.best")
    assert rows == [{"id": "base", "acc": 0.25, "acc.best": 0.5, "eval/loss.best": 8, "loss.best": 1}]

    with make_tracker(run_id="base") as tracker:
        tracker.rewind(0)
    with make_tracker(run_id="fork", fork="base@0"):
        pass
    assert read_run("runs/base").series("eval/loss").values.tolist() == [9, 8]
    assert list(read_run("runs/fork").metrics) == ["loss"]


def test_the_processes_of_one_role_add_to_one_series_of_a_live_run():
    with make_tracker(run_id="base") as training:
        workers = [make_tracker(attach=training.run_dir, role="rollout") for _ in range(2)]
        for number, worker in enumerate(workers):
            worker.define_metric("reward", best="max")
            for step in (0, 2 - number):
                worker.log_metrics({"reward": 10 * number + step}, step)
        workers[0].finish()
    workers[1].finish()
    run = read_run("runs/base")
    assert parts() == ["rollout.1", "rollout.2"]
    assert run.metrics == {"reward": [(0, 0), (0, 10), (1, 11), (2, 2)]}
    assert run.series("reward").values.tolist() == [0, 10, 11, 2]
    assert run.summary == {"reward": 2, "reward.best": 11}


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"attach": "other"}, "cannot attach to other: there is no run"),
        ({"attach": "base", "run_id": "base"}, "give only one"),
        ({"attach": "base", "fork": "base@1"}, "give only one"),
        ({"attach": True}, "must be a run's id"),
        ({"attach": "base", "role": "../up"}, "cannot name a role"),
        ({"role": "eval"}, "needs a run"),
    ],
)
def test_bad_arguments_are_refused_and_leave_nothing(base, arguments, error):
    with pytest.raises(TrackerError, match=error):
        make_tracker(**arguments)
    assert (names_in("runs"), parts()) == (["base"], [])


@pytest.mark.slow
def test_a_deferred_tracker_attaches_at_start_run_or_by_its_variable(base, monkeypatch):
    with make_tracker(defer=True) as tracker:
        print("early")
        tracker.start_run(attach="latest", role="eval")
        tracker.log_metrics({"acc": 1})
        assert tracker.run_id == "base"
    monkeypatch.setenv("RANKTRACK_ATTACH", "base")
    monkeypatch.setenv("RANKTRACK_ROLE", "eval")
    with make_tracker(defer=True) as tracker:
        tracker.start_run(run_id="ignored")
        tracker.log_metrics({"acc": 2})
    make_tracker(defer=True)
    with make_tracker() as tracker:
        tracker.log_metrics({"acc": 3})
    run = read_run("runs/base")
    assert (names_in("runs"), names_in("runs/base/attached")) == (["base"], ["eval.1"])
    assert (run.metrics["acc"], len(run.attempts)) == ([(0, 1), (1, 2), (2, 3)], 4)
    assert run.attached["eval"][0].console == "early\n"


@pytest.mark.slow
@pytest.mark.parametrize("run_id", ["base", "new"])
def test_an_attached_tracker_follows_a_pending_run_into_the_one_that_it_becomes(base, run_id):
    with make_tracker(defer=True) as training:
        training.log_metrics({"early": 1}, 0)
        with make_tracker(attach=training.run_dir, role="eval") as evaluator:
            evaluator.log_metrics({"acc": 1}, 0)
            evaluator.flush()
            training.start_run(run_id=run_id)
            until(lambda: evaluator.run_dir.name == run_id)
            evaluator.log_metrics({"acc": 2}, 1)
    assert set(names_in("runs")) == {"base", run_id}
    assert read_run(f"runs/{run_id}").metrics["acc"] == [(0, 1), (1, 2)]


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_folder_of_an_older_format_takes_an_attached_process(name):
    shutil.copytree(DATA / name, "old")
    before = read_run("old").metrics
    with make_tracker(attach="old", mode="offline") as tracker:
        tracker.log_metrics({"new": 1})
    assert own_files("old") == own_files(DATA / name)
    assert repr(read_run("old").metrics) == repr(before | {"new": [(0, 1.0)]})  # A NaN equals no other.
    assert list(read_run("old").attached) == ["attached"]


JOB = """
import multiprocessing, os, subprocess, sys
from ranktrack import make_tracker

def work(role, value):
    with make_tracker(attach="base", role=role) as tracker:
        tracker.log_metrics({role: value}, 0)

if sys.argv[1:]:
    work("spawned", int(os.environ["RANK"]))
    sys.exit()

import torch.distributed as dist

early = make_tracker(attach="base", role="early")
dist.init_process_group("gloo")
rank = dist.get_rank()
with make_tracker(run_id="own") as tracker:
    early.log_metrics({"early": rank}, 0)
    tracker.log_metrics({"loss": rank}, 0)
    work("group", rank)
    dist.barrier()
    if rank == 1:
        subprocess.run([sys.executable, __file__, "child"], check=True)
        child = multiprocessing.get_context("fork").Process(target=work, args=("forked", rank))
        child.start()
        child.join()
    dist.barrier()
early.finish()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.preloaded("torch")
def test_a_group_attaches_as_one_and_a_ranks_child_as_no_rank(base, jobs):
    jobs.run(*torchrun(2), jobs.script(JOB))
    run = read_run("runs/base")
    assert parts() == ["early.1", "forked.1", "group.1", "spawned.1"]
    assert run.summary == {"loss": 1, "early": 0.5, "group": 0.5, "spawned": 1, "forked": 1}
    assert {each.status for each in run.attempts} == {"finished"}
    assert read_run("runs/own").metrics == {"loss": [(0, 0.5)]}


@pytest.mark.slow
def test_a_killed_process_keeps_its_points_and_its_successor_goes_on(base, jobs):
    script = jobs.script("""
        import time, ranktrack
        tracker = ranktrack.make_tracker()
        tracker.log_metrics({"reward": 1})
        tracker.flush()
        print("logged", flush=True)
        time.sleep(600)
    """)
    job = jobs.start(
        sys.executable, "-m", "ranktrack", "run", "--attach", "base", "--role", "rollout", script
    )
    until(lambda: "reward" in read_run("runs/base").summary)
    assert read_run("runs/base").attempts[-1].ended is None
    job.process.send_signal(signal.SIGKILL)
    job.wait(check=False)
    with make_tracker(attach="base", role="rollout") as tracker:
        tracker.log_metrics({"reward": 2})
    (run,) = list_runs()
    assert (run.status, run.metrics["reward"], parts()) == ("finished", [(0, 1), (1, 2)], ["rollout.1"])
    assert [bool(each.cause) for each in run.attempts] == [False, True, False]
