"""Each trial has a run of its own: after restarts, without a group, without locks and on a full disk."""

import errno
import fcntl
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from ranktrack import TrackerError, list_runs, make_tracker
from ranktrack._runtime import timeouts
from tests.support.jobs import free_port, require_namespaces, until
from tests.support.runs import the_run

pytestmark = pytest.mark.slow


def losses():
    return {
        run.name: (run.status, [value for _, value in run.metrics.get("loss", [])]) for run in list_runs()
    }


SEEDS = """
    import os, sys
    from ranktrack import make_tracker

    for seed in range(3):
        if not os.path.exists(f"done-{seed}"):
            with make_tracker(name=f"seed-{seed}") as tracker:
                tracker.log_metrics({"loss": seed})
                if seed == 1 and os.environ["SLURM_RESTART_COUNT"] == "0":
                    raise KeyboardInterrupt
            open(f"done-{seed}", "w").close()
"""


@pytest.mark.parametrize("run_id", [None, "job"])
def test_a_requeued_loop_that_skips_its_finished_trials_continues_the_right_run(jobs, run_id):
    for count in range(2):
        env = {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": count, "RANKTRACK_RUN_ID": run_id}
        jobs.python(SEEDS, env=env, check=bool(count))
    assert losses() == {
        "seed-0": ("finished", [0]),
        "seed-1": ("finished", [1, 1]),
        "seed-2": ("finished", [2]),
    }
    assert not run_id or [run.id for run in list_runs()] == ["job", "job-2", "job-3"]


def as_task(rank):
    os.environ.update(OMPI_COMM_WORLD_RANK=str(rank), OMPI_COMM_WORLD_SIZE="3")


@pytest.mark.parametrize("defer", [False, True])
def test_tasks_that_never_join_a_group_each_keep_what_they_logged(ranks, ledger, defer):
    Path("model.pt").write_text("weights")

    def work(rank):
        as_task(rank)
        with make_tracker(
            "ledger" if rank else None, name=f"task-{rank}", params={"n": rank}, defer=defer
        ) as tracker:
            print("task", rank)
            if rank < 2:
                tracker.log_metrics({"loss": rank})
                tracker.log_artifact("model.pt")
                tracker.log_artifact("model.pt", "own.pt", any_rank=True)

    ranks(work, 3, backend=None)
    assert losses() == {"task-0": ("finished", [0]), "task-1": ("finished", [1])}
    for run in list_runs():
        assert run.params == {"n": int(run.name[-1])} and f"task {run.name[-1]}" in run.console
        assert [path.read_text() for path in run.artifacts.values()] == ["weights"] * 2
    assert (ledger.points("loss"), ledger.statuses) == ([(0, 1)], ["finished"])
    assert "what it logs is a run of its own" in ranks.output(1)


def test_a_killed_task_without_a_group_keeps_its_values(ranks):
    def work(rank):
        as_task(1)
        make_tracker(name="task").log_metrics({"loss": 1})
        until(lambda: any(run.metrics for run in list_runs()))
        os.kill(os.getpid(), signal.SIGKILL)

    ranks.start(work, 1, None).exit_codes()
    assert losses() == {"task": ("failed", [1])}


def test_a_task_without_a_group_keeps_a_row_that_it_logs_just_before_it_finishes(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with make_tracker() as tracker:
        tracker.log_table("t", [{"a": 1}])
    assert [row["a"] for row in the_run().tables["t"]] == [1]


@pytest.mark.parametrize("was_alone", [False, True])
def test_ranks_whose_group_comes_late_are_still_reduced(ranks, was_alone):
    port = free_port()

    def work(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        timeouts.WORKER_GROUP = 0.1 if was_alone else 100
        with make_tracker(name=f"rank-{rank}") as tracker:
            tracker.log_metrics({"loss": rank})
            until(lambda: sum(bool(run.metrics) for run in list_runs()) == 2 or Path("go").exists())
            Path("go").touch()
            dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            tracker.log_metrics({"loss": 10 + rank})
            until(lambda: not was_alone or losses()["rank-1"][0] == "finished")

    ranks(work, backend=None)
    found = losses()
    assert found.pop("rank-0") == ("finished", [0.5, 10.5])
    assert list(found) == ["rank-1"] * was_alone


@pytest.fixture(params=["no locks", "locks for one host"])
def weak_locks(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    hosts = (f"node{number}" for number in range(10**6))
    monkeypatch.setattr(fcntl, "flock", refuse if request.param == "no locks" else lambda *_: None)
    if request.param != "no locks":
        monkeypatch.setattr(socket, "gethostname", lambda: next(hosts))


def test_a_second_writer_is_refused_where_locks_do_not_hold(weak_locks):
    with make_tracker(run_id="r") as first:
        with pytest.raises(TrackerError, match="another live tracker is writing the run"):
            make_tracker(run_id="r")
        first.log_metrics({"loss": 1})
        stale = Path("runs/r/writer.lock").read_bytes()
    with make_tracker(run_id="r") as tracker:
        tracker.log_metrics({"loss": 2})
    Path("runs/r/writer.lock").write_bytes(stale)  # A killed writer leaves it so.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeouts, "JOURNAL_LOCK_SILENCE", 0.1)
        with make_tracker(run_id="r") as tracker:
            tracker.log_metrics({"loss": 3})
    assert losses() == {"r": ("finished", [1, 2, 3])}


NO_INODES = """
    import contextlib, itertools, os, shutil, sys, time
    from ranktrack import list_runs, make_tracker

    with make_tracker(defer=True) as tracker:
        tracker.start_run(name="first")
        tracker.log_metrics({"loss": 0})
        os.mkdir("runs/other")
        with contextlib.suppress(OSError):
            for number in itertools.count():
                open(f"runs/other/{number}", "w").close()
        tracker.start_run(name="second")
        tracker.log_metrics({"loss": 1})
        tracker.flush()
        if "freed" in sys.argv:
            shutil.rmtree("runs/other")
            while len(list_runs()) < 2:
                time.sleep(0.05)
        tracker.log_metrics({"loss": 2})
"""


@pytest.mark.parametrize("room", ["freed", "never"])
def test_a_run_waits_in_memory_while_no_inode_is_free(jobs, room):
    require_namespaces()
    for name in ("runs", "tmp"):
        Path(name).mkdir()
    mounted = 'mount -t tmpfs -o size=4m,nr_inodes=100 none runs && "$@" && cp -r runs copy'
    command = [sys.executable, jobs.script(NO_INODES), room]
    job = jobs.run(
        "unshare", "-m", "sh", "-c", mounted, "-", *command, env={"TMPDIR": Path("tmp").absolute()}
    )

    runs = [run for folder in ["copy", *Path("tmp").iterdir()] for run in list_runs(folder)]
    assert [(run.name, run.status, run.metrics) for run in runs] == [
        ("first", "finished", {"loss": [(0, 0)]}),
        ("second", "finished", {"loss": [(0, 1), (1, 2)]}),
    ], job.output
    assert str(runs[1].dir) in job.output if room == "never" else runs[1].dir.parent.name == "copy"


def test_a_run_never_overwrites_a_file_of_the_scripts():
    Path("runs/taken").mkdir(parents=True)
    Path("runs/taken/run.json").write_text("theirs")
    with pytest.raises(TrackerError, match="was not written by ranktrack"):
        make_tracker(run_id="taken")
    with make_tracker(run_id="later", name="named") as tracker:
        tracker.flush()
        Path("runs/later/run.json").write_text('{"seed": 1}')
        tracker.annotate(tags=["a"])
        time.sleep(0.5)
    assert [path.read_text() for path in sorted(Path("runs").glob("*/run.json"))] == ['{"seed": 1}', "theirs"]
    assert (the_run().name, the_run().tags, the_run().status) == ("named", ("a",), "finished")
