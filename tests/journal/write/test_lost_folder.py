"""The run folder is deleted, moved, replaced or frozen while a real job logs to it."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ranktrack import list_runs, make_tracker, read_run
from ranktrack._journal.write.disk import StallClock
from tests.support.jobs import require, require_program, until

pytestmark = pytest.mark.slow

JOB = """
    import pathlib, sys, time, ranktrack

    def reach(stage):
        print("reached", stage, flush=True)
        while not pathlib.Path(stage).exists():
            time.sleep(0.02)

    def log(name, steps):
        for step in steps:
            tracker.log_metrics({"a": step}, step)
        pathlib.Path(name).write_text(name)
        tracker.log_artifact(name)
        tracker.flush()

    with ranktrack.make_tracker(sys.argv[2:], run_id="r", dir=sys.argv[1], console="off") as tracker:
        log("early", range(25))
        reach("second")
        log("late", range(25, 50))
        reach("end")
    print("finished")
"""
POINTS = [(step, step) for step in range(50)]


def start(jobs, ledger, root, *others):
    job = jobs.start(sys.executable, jobs.script(JOB), root, "ledger", *others)
    until(lambda: "reached second" in job.output and ledger.records("Artifact"))
    until(lambda: all(f"see the run on {name}" in job.output for name in others))
    return job


def assert_delivered_once(ledger):
    assert ledger.points("a") == POINTS
    assert [record["content"] for record in ledger.records("Artifact")] == ["early", "late"]
    assert ledger.statuses[-1] == "finished"


def on_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars("a")]


GONE = "was deleted or replaced"
MOVED = "was moved"
MISHAPS = {
    "deleted": ("rm -r runs/r", GONE, "runs/r", ["late"]),
    "parent deleted": ("rm -r runs", GONE, "runs/r", ["late"]),
    "journal deleted": ("rm runs/r/journal.jsonl", GONE, "runs/r", ["early", "late"]),
    "lock deleted": ("rm runs/r/writer.lock", GONE, "runs/r", ["early", "late"]),
    "files deleted": ("rm -r runs/r/files", "are lost: 'early'", "runs/r", ["late"]),
    "renamed": ("mv runs/r runs/best", MOVED, "runs/best", ["early", "late"]),
    "moved out": ("mv runs/r kept", MOVED, "kept", ["early", "late"]),
    "parent moved": ("mv runs kept", MOVED, "kept/r", ["early", "late"]),
    "moved and replaced": ("mv runs/r kept; mkdir runs/r", MOVED, "kept", ["early", "late"]),
    "journal restored": (
        "cd runs/r; head -2 journal.jsonl >old; mv old journal.jsonl",
        GONE,
        "runs/r",
        ["early", "late"],
    ),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_mishap_is_said_at_once_and_the_run_and_its_backends_stay_whole(jobs, ledger, mishap):
    command, words, folder, artifacts = MISHAPS[mishap]
    job = start(jobs, ledger, "runs", "tensorboard")
    subprocess.run(command, shell=True, timeout=30)  # rm may find the folder being made again
    until(lambda: words in job.output)
    Path("second").touch()
    until(lambda: "reached end" in job.output)
    assert read_run(folder).status == "running"
    Path("end").touch()
    output = job.wait().output
    run = read_run(folder)
    assert (run.status, run.metrics["a"], list(run.artifacts)) == ("finished", POINTS, artifacts)
    assert ("are lost: 'early'" in output) == (artifacts == ["late"])
    assert "does not have the whole run" not in output
    assert len(list(Path().rglob("journal.jsonl"))) == 1
    assert_delivered_once(ledger)
    assert on_tensorboard(run.dir) == POINTS


@pytest.mark.parametrize(("command", "folder"), [("mv runs/r kept", "kept"), ("rm -r runs", "runs/r")])
def test_a_mishap_just_before_the_last_calls_loses_none_of_them(ledger, command, folder):
    Path("model").write_text("weights")
    with make_tracker("ledger", run_id="r") as tracker:
        tracker.log_metrics({"a": 0}, 0)
        until(lambda: ledger.pid)
        subprocess.run(command, shell=True, timeout=30)
        tracker.log_artifact("model")
        tracker.log_metrics({"a": 1}, 1)
    run = read_run(folder)
    assert (run.status, run.artifacts["model"].read_text()) == ("finished", "weights")
    assert run.metrics["a"] == ledger.points("a") == POINTS[:2]
    assert [record["content"] for record in ledger.records("Artifact")] == ["weights"]


def test_another_run_in_the_folders_place_is_left_alone(capsys):
    make_tracker(run_id="other").finish()
    theirs = Path("runs/other/journal.jsonl").read_bytes()
    with make_tracker(run_id="r") as tracker:
        tracker.log_metrics({"a": 0}, 0)
        Path("runs/other/journal.jsonl").replace("runs/r/journal.jsonl")
        tracker.log_metrics({"a": 1}, 1)
    (ours,) = Path("runs").glob("r-*")
    assert (read_run(ours).status, read_run(ours).metrics["a"]) == ("finished", POINTS[:2])
    assert Path("runs/r/journal.jsonl").read_bytes() == theirs
    assert f"goes on in {ours.absolute()}" in capsys.readouterr().err


def test_an_emptied_journal_is_reported_and_what_follows_is_kept(capsys):
    with make_tracker(run_id="r") as tracker:
        for step in range(3):
            tracker.log_metrics({"a": step}, step)
            tracker.flush()
        Path("runs/r/journal.jsonl").write_text("")
        until(lambda: "was cut short" in capsys.readouterr().err)
        tracker.log_metrics({"a": 3}, 3)
    assert (read_run("runs/r").status, read_run("runs/r").metrics["a"]) == ("finished", [(3, 3)])


class Disk:
    """A small file system of the test's own."""

    def __init__(self, path):
        self.path = path

    def freeze(self):
        assert self.path.is_mount()  # or fsfreeze would stop the machine's own disk
        subprocess.run(["fsfreeze", "--freeze", self.path], check=True, timeout=60)

    def thaw(self):
        subprocess.run(["fsfreeze", "--unfreeze", self.path], capture_output=True, timeout=60)


@pytest.fixture
def disk(tmp_path, jobs, monkeypatch):
    require_program("mkfs.ext4", "e2fsprogs")
    require_program("fsfreeze", "util-linux")
    path = tmp_path / "disk"
    path.mkdir()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    command = "truncate -s 16M image && mkfs.ext4 -q image && mount -o loop image disk"
    mounted = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, timeout=60)
    require(mounted.returncode == 0, "loop devices need root and CAP_SYS_ADMIN")
    made = Disk(path)
    yield made
    made.thaw()
    subprocess.run(["umount", "--lazy", path], check=True, timeout=60)


def test_training_goes_on_while_the_disk_is_frozen_and_all_is_stored_after_the_thaw(jobs, ledger, disk):
    job = start(jobs, ledger, disk.path)
    disk.freeze()
    Path("second").touch()
    until(lambda: "reached end" in job.output and "frozen or overloaded" in job.output)
    disk.thaw()
    Path("end").touch()
    job.wait()
    (run,) = list_runs(disk.path)
    assert (run.status, run.metrics["a"], run.artifacts["late"].read_text()) == ("finished", POINTS, "late")
    assert len(list(disk.path.rglob("late"))) == 1
    assert not list(Path("tmp").glob("ranktrack-*"))
    assert_delivered_once(ledger)


def test_a_disk_that_is_still_frozen_at_the_end_gives_a_whole_copy_elsewhere(jobs, ledger, disk):
    job = start(jobs, ledger, disk.path, "tensorboard")
    disk.freeze()
    Path("second").touch()
    Path("end").touch()
    until(lambda: "finished\n" in job.output)
    run = read_run(re.search(r"The whole run is in (\S+):", job.output)[1])
    assert (run.status, run.metrics["a"], list(run.artifacts)) == ("finished", POINTS, ["early", "late"])
    assert "does not have the whole run" not in job.output
    assert_delivered_once(ledger)
    assert on_tensorboard(run.dir) == POINTS
    disk.thaw()
    job.wait()
    assert read_run(disk.path / "r").metrics["a"][:25] == POINTS[:25]


def test_a_stopped_process_does_not_take_its_disk_for_frozen(monkeypatch):
    clock = StallClock()
    now = 100.0
    monkeypatch.setattr("ranktrack._journal.write.disk.time", SimpleNamespace(monotonic=lambda: now))
    clock.restart()
    now += 3600
    assert clock.seconds() == 1
    now += 0.5
    assert clock.seconds() == 1.5
    clock.stop()
    assert clock.seconds() == 0
