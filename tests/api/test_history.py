"""Rewinds and forks as a user calls them. tests/journal/read/test_history.py has random histories."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from ranktrack import TrackerError, list_runs, make_tracker, read_run
from ranktrack._journal.read import index
from ranktrack._journal.read.replay import Replay
from tests.support.jobs import ROOT, until


def line(run_id, key="loss"):
    steps, values, _ = read_run(f"runs/{run_id}").series(key)
    return list(zip(steps.tolist(), values.tolist(), strict=True))


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_nlink) for path in Path(folder).rglob("*")}


def train(tracker, steps):
    for step in steps:
        tracker.log_metrics({"loss": step})
        tracker.log_histogram("weights", [step])
        tracker.log_image("sample", np.zeros((2, 2), "uint8"))


@pytest.fixture
def base():
    with make_tracker(run_id="base-1", name="mine", project="p", params={"lr": 1, "seed": 7}) as tracker:
        train(tracker, range(3))
        Path("model.pt").write_text("weights")
        tracker.log_artifact("model.pt")
        tracker.flush()
        train(tracker, range(3, 6))
        tracker.log_text("late", "text")
        tracker.annotate(summary={"score": 1})


@pytest.mark.slow
def test_a_rewind_leaves_this_attempts_points_alone_and_deletes_nothing(base):
    with make_tracker(run_id="base-1") as tracker:
        tracker.log_metrics({"early": 1}, 5)
        tracker.rewind(np.int64(1))
        tracker.rewind(4)
        train(tracker, [20])
    run = read_run("runs/base-1")
    assert (line(run.id), line(run.id, "early")) == ([(0, 0), (1, 1), (2, 20)], [(5, 1)])
    assert (len(run.metrics["loss"]), run.summary) == (7, {"loss": 20, "early": 1, "score": 1})
    assert [(step, histogram.max) for step, histogram in run.histograms["weights"]] == line(run.id)
    assert [step for step, _ in run.images["sample"]] == [0, 1, 2]


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_rewind_checks_its_step_and_does_nothing_to_a_new_run(mode):
    with make_tracker(mode=mode) as tracker:
        for step in (None, "latest", 1.5):
            with pytest.raises(TrackerError, match="the step of rewind"):
                tracker.rewind(step)
        tracker.rewind(5)
        tracker.log_metrics({"a": 1})
    assert [run.metrics for run in list_runs()] == [{"a": [(0, 1)]}] * (mode == "offline")


@pytest.mark.slow
@pytest.mark.parametrize("callers", [(0,), (1,)])
def test_automatic_steps_follow_a_rewind_that_only_one_rank_calls(base, ranks, callers):
    def work(rank):
        import torch.distributed as dist

        with make_tracker(run_id="base-1") as tracker:
            if rank in callers:
                tracker.rewind(1)
                until(lambda: len(line("base-1")) == 2)
            dist.barrier()
            tracker.log_metrics({"loss": 10 + rank})

    ranks(work)
    assert line("base-1") == [(0, 0), (1, 1), (2, 10.5)]


@pytest.mark.slow
def test_a_fork_is_self_contained_and_leaves_its_parent_untouched(base, monkeypatch):
    monkeypatch.setattr(index, "SMALLEST_JOURNAL", 1)  # Any other reader would now write an index.
    monkeypatch.setenv("RANKTRACK_FORK", "mine@2")
    before = snapshot("runs/base-1")
    with make_tracker(run_id="f", params={"lr": 2}, mode="offline") as tracker:
        train(tracker, [30])
    assert snapshot("runs/base-1") == before
    shutil.rmtree("runs/base-1")
    with make_tracker(run_id="f") as tracker:  # A restart needs no parent.
        train(tracker, [40])
    run = read_run("runs/f")
    assert (run.parent, run.project, run.params) == (("base-1", 2), "p", {"lr": 2, "seed": 7})
    assert line("f") == run.metrics["loss"] == [(0, 0), (1, 1), (2, 2), (3, 30), (4, 40)]
    assert [(step, histogram.max) for step, histogram in run.histograms["weights"]] == line("f")
    assert [step for step, _ in run.images["sample"]] == [0, 1, 2, 3, 4]
    assert (run.artifacts["model.pt"].read_text(), run.texts, run.summary) == ("weights", {}, {"loss": 40})
    assert [each.is_inherited for each in Replay(run.dir).advance().contents.attempts] == [True, False, False]


@pytest.mark.slow
def test_a_live_run_and_one_of_format_1_can_be_forked():
    with make_tracker(run_id="live") as parent:
        train(parent, range(3))
        parent.flush()
        make_tracker(run_id="a", fork="li@2").finish()
        train(parent, [3])
    assert (line("a"), len(line("live"))) == ([(0, 0), (1, 1), (2, 2)], 4)
    old = shutil.copytree(ROOT / "tests/data/format-1-killed", "elsewhere@2/old")
    with make_tracker(run_id="b", fork=f"{old}@1") as tracker:
        tracker.log_metrics({"loss": 9})
    assert (line("b"), line("b", "slow")) == ([(0, 0.5), (1, 1.5), (2, 9)], [(0, 7)])


@pytest.mark.slow
def test_a_requeue_continues_the_fork(base, jobs):
    script = jobs.script("import ranktrack; ranktrack.make_tracker(fork='latest@1').log_metrics({'loss': 9})")
    for requeues in "01":
        jobs.run(sys.executable, script, env={"SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": requeues})
    _, fork = list_runs()
    assert (fork.parent, line(fork.id)) == (("base-1", 1), [(0, 0), (1, 1), (2, 9), (3, 9)])


@pytest.mark.slow
def test_what_cannot_be_forked_or_continued_is_refused_and_leaves_nothing(base):
    shutil.copytree("runs/base-1", "runs/copy")
    for arguments, message in [
        ({"fork": "base-1"}, "must be RUN@STEP"),
        ({"fork": "other@1"}, "cannot fork other@1: there is no run 'other'"),
        ({"fork": "base-1@6"}, "has no step 6 to fork from: choose one from 0 to 5"),
        ({"fork": "base-1@1", "run_id": "base-1"}, "exists, and is no fork of base-1@1"),
        ({"run_id": "copy"}, "pass fork='copy@5'"),
    ]:
        with pytest.raises(TrackerError, match=re.escape(message)):
            make_tracker(**arguments)
    assert sorted(path.name for path in Path("runs").iterdir()) == ["base-1", "copy"]
    make_tracker(fork="copy@5", run_id="own").finish()
    shutil.move("runs/base-1", Path("moved/base-1"))
    with make_tracker(run_id="base-1", dir="moved") as tracker:
        tracker.log_metrics({"loss": 6})
    assert read_run("moved/base-1").metrics["loss"] == [*line("own"), (6, 6)]


@pytest.mark.slow
def test_a_renamed_folder_goes_on_as_a_run_of_its_own_with_its_whole_history():
    from mlflow import MlflowClient

    with make_tracker("mlflow", run_id="first") as tracker:
        tracker.log_metrics({"loss": 2}, 0)
    Path("runs/first").rename("runs/best")
    with make_tracker("mlflow", run_id="best") as tracker:
        tracker.log_metrics({"loss": 1}, 1)
    assert tracker.run_id == read_run("runs/best").id == "best"
    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    stored = {
        run.data.tags["ranktrack.id"]: [
            point.value for point in client.get_metric_history(run.info.run_id, "loss")
        ]
        for run in client.search_runs(["0"])
    }
    assert stored == {"first": [2], "best": [2, 1]}


def test_a_fork_restarts_after_its_parent_is_deleted():
    for run_id in ("base", "base-2"):
        with make_tracker(run_id=run_id) as tracker:
            tracker.log_metrics({"loss": 1}, 5)
    make_tracker(run_id="child", fork="base@5").finish()
    shutil.rmtree("runs/base")
    make_tracker(run_id="child", fork="base@5").finish()
    assert read_run("runs/child").parent == ("base", 5)
