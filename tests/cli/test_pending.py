"""Readers of a live run that is still pending."""

import json
import shutil
import threading

import psutil
import pytest

from ranktrack import TrackerError, list_runs, make_tracker
from ranktrack._journal.read import summary
from tests.cli.runs import TERMINAL, record
from tests.support.jobs import until


def follow(jobs, *flags, **settings):
    return jobs.start("ranktrack", "show", "latest", "--follow", *flags, **settings)


def is_following(job):
    return any(file.path.endswith("journal.jsonl") for file in psutil.Process(job.process.pid).open_files())


def wait_for_pending_run():
    print("early words")
    until(lambda: any("early words" in run.console for run in list_runs()))
    return list_runs()[-1]


@pytest.mark.slow
def test_followers_go_on_when_the_run_gets_its_name(jobs):
    with make_tracker(defer=True) as tracker:
        wait_for_pending_run()
        screen, log = follow(jobs, env=TERMINAL), follow(jobs, "--console")
        as_json = follow(jobs, "--json")
        until(lambda: "running" in screen.output and "early words" in log.output and is_following(as_json))
        tracker.start_run(name="named")
        tracker.log_metrics({"loss": 3.125}, 0)
        print("late words")

    final = screen.wait().output.rpartition("\x1b[?1049l")[2]
    assert "finished" in final and "3.125" in final and "damaged" not in screen.output
    assert log.wait().output.splitlines() == ["early words", "late words"]
    shown = json.loads(as_json.wait().output[as_json.output.index("{") :])
    assert (shown["name"], shown["status"], shown["summary"]["loss"]) == ("named", "finished", 3.125)


@pytest.mark.slow
@pytest.mark.parametrize("is_continued", [False, True])
def test_a_follower_goes_along_when_the_run_gets_another_id(jobs, is_continued):
    if is_continued:
        record("other")
    with make_tracker(defer=True) as tracker:
        wait_for_pending_run()
        log = follow(jobs, "--console")
        until(lambda: "early words" in log.output)
        tracker.start_run(run_id="other")
        print("late words")
    assert "goes on as other" in log.wait().output
    assert log.output.endswith("early words\nlate words\n")


def test_a_run_is_listed_and_read_throughout_its_naming():
    def read():
        while not is_named.is_set():
            seen.append([run.console for run in list_runs()])

    is_named = threading.Event()
    seen = []
    with make_tracker(defer=True) as tracker:
        wait_for_pending_run()
        reader = threading.Thread(target=read)
        reader.start()
        until(lambda: seen)
        tracker.start_run(name="named")
        is_named.set()
        reader.join()
    assert seen == [["early words\n"]] * len(seen)


def test_a_listed_run_that_is_deleted_raises():
    record("a")
    (run,) = list_runs()
    shutil.rmtree(run.dir)
    with pytest.raises(TrackerError, match="is not a run folder"):
        _ = run.params


def test_a_run_that_goes_while_runs_are_listed_is_left_out_in_silence(monkeypatch, capfd):
    _ = record("stays")
    gone = record("goes")
    read_file = summary.read_file

    def read_too_late(folder, name):
        if folder == gone:
            shutil.rmtree(gone)
        return read_file(folder, name)

    monkeypatch.setattr(summary, "read_file", read_too_late)
    capfd.readouterr()
    assert [run.id for run in list_runs()] == ["stays"]
    assert not capfd.readouterr().err
