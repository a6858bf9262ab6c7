"""Readers of a live run whose tentative folder gives way to the real one."""

import json
import shutil
import threading
from pathlib import Path

import psutil
import pytest

from ranktrack import TrackerError, list_runs, make_tracker
from ranktrack._journal import replacing, summary
from tests.cli.runs import TERMINAL, record
from tests.support.jobs import until


def follow(jobs, *flags, **settings):
    return jobs.start("ranktrack", "show", "latest", "--follow", *flags, **settings)


def is_following(job):
    return any(file.path.endswith("journal.jsonl") for file in psutil.Process(job.process.pid).open_files())


def wait_for_draft():
    print("early words")
    until(lambda: any("early words" in run.console for run in list_runs()))
    return list_runs()[-1]


@pytest.mark.slow
def test_followers_go_on_when_the_run_gets_its_name(jobs):
    with make_tracker(defer=True) as tracker:
        wait_for_draft()
        screen, log = follow(jobs, env=TERMINAL), follow(jobs, "--console")
        as_json = follow(jobs, "--json")
        until(lambda: "running" in screen.output and "early words" in log.output and is_following(as_json))
        tracker.start_run(name="named", notes="They move each later line of the journal.")
        tracker.log_metrics({"loss": 3.125}, 0)
        print("late words")

    final = screen.wait().output.rpartition("\x1b[?1049l")[2]
    assert "finished" in final and "3.125" in final and "damaged" not in screen.output
    early, notice, *again = log.wait().output.splitlines()
    assert (early, again) == ("early words", ["early words", "late words"]) and "from its start" in notice
    shown = json.loads(as_json.wait().output[as_json.output.index("{") :])
    assert (shown["name"], shown["status"], shown["summary"]["loss"]) == ("named", "finished", 3.125)


@pytest.mark.slow
def test_a_follower_is_told_when_the_run_gets_another_id(jobs):
    with make_tracker(defer=True) as tracker:
        wait_for_draft()
        log = follow(jobs, "--console")
        until(lambda: "early words" in log.output)
        tracker.start_run(run_id="other")
        assert log.wait(check=False).returncode == 1
    assert "has given it another id" in log.output and "Traceback" not in log.output


@pytest.mark.parametrize("has_read", [False, True])
def test_a_listed_run_is_read_although_its_folder_is_away_for_a_moment(has_read):
    with make_tracker() as tracker:
        wait_for_draft()
        shutil.copytree(tracker.run_dir, "copies/live")
    (run,) = list_runs("copies")
    if has_read:
        assert run.findings == []
    run.dir.rename("away")
    threading.Timer(0.2, Path("away").rename, [run.dir]).start()
    assert run.console == "early words\n"


def test_a_follower_may_start_while_the_folder_is_away():
    folder = record("done")
    folder.rename("away")
    threading.Timer(0.2, Path("away").rename, [folder]).start()
    assert replacing.follow(folder, lambda journal: next(journal.read())[0].id) == "done"


def test_a_listed_run_that_is_deleted_raises(monkeypatch):
    monkeypatch.setattr(replacing, "_LONGEST_GAP", 0.1)
    with make_tracker(run_id="live") as tracker:
        wait_for_draft()
        shutil.copytree(tracker.run_dir, "copies/live")
    (live,), (ended,) = list_runs("copies"), list_runs()
    for run, message in ((live, "is gone"), (ended, "cannot read")):
        shutil.rmtree(run.dir)
        with pytest.raises(TrackerError, match=message):
            _ = run.params


def test_a_run_that_goes_while_runs_are_listed_is_left_out_in_silence(monkeypatch, capfd):
    _, gone = record("stays"), record("goes")
    read_file = summary.read_file

    def read_too_late(folder, name):
        if folder == gone:
            shutil.rmtree(gone)
        return read_file(folder, name)

    monkeypatch.setattr(summary, "read_file", read_too_late)
    capfd.readouterr()
    assert [run.id for run in list_runs()] == ["stays"]
    assert not capfd.readouterr().err
