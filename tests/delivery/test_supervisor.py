"""Outages, refusals and dying uploaders."""

import os
import signal
import sys
import threading

import psutil
import pytest

from ranktrack import Point, list_runs, make_tracker, read_run
from ranktrack._delivery import sender, uploader
from tests.support.jobs import until
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

POINTS = [(step, step) for step in range(50)]


def log(tracker, steps=range(50)):
    for step in steps:
        tracker.log_metrics({"a": step}, step)
    tracker.flush()


def test_an_outage_gives_one_warning_and_then_every_point_once(ledger):
    ledger.switch("down")
    with make_tracker("ledger") as tracker:
        log(tracker)
        until(lambda: "refused" in read_run(tracker.run_dir).console)
        ledger.switch("down", on=False)
    assert (ledger.points("a"), ledger.statuses) == (POINTS, ["finished"])
    assert ledger.console.count("delivery is retried") == 1
    assert "hunter2" not in ledger.console


@pytest.mark.parametrize("fault", ["hang", "down", "no-key"])
def test_finish_gives_up_leaves_no_process_and_gives_the_sync_command(ledger, monkeypatch, capsys, fault):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "9999" if fault == "no-key" else "0.5")
    ledger.switch(fault)
    with make_tracker("ledger") as tracker:
        log(tracker)
        pid = until(lambda: ledger.pid)
    assert not psutil.pid_exists(pid)
    assert (the_run().status, the_run().metrics["a"]) == ("finished", POINTS)
    assert f"ranktrack sync {tracker.run_dir} --to ledger" in capsys.readouterr().err


class Collecting:
    def __init__(self):
        self.points, self.status, self.threads = [], None, set()

    def open(self, info):
        self.threads.add(threading.current_thread())

    def write(self, records):
        self.points += [(record.step, record.value) for record in records if isinstance(record, Point)]

    def flush(self):
        pass

    def close(self, status):
        self.status = status


def test_one_backends_failure_does_not_touch_the_others(ledger):
    ledger.switch("no-key")
    first, second = Collecting(), Collecting()
    with make_tracker([first, "ledger", second]) as tracker:
        log(tracker)
    assert (first.points, first.status) == (second.points, second.status) == (POINTS, "finished")
    assert threading.current_thread() not in first.threads


def test_an_instance_that_lost_its_helper_gets_the_unconfirmed_points_again():
    class Fragile(Collecting):
        broke = False

        def close(self, status):
            if not self.broke:
                self.broke, self.points = True, []
                raise BrokenPipeError
            super().close(status)

        def flush(self):
            return False

    with make_tracker(backend := Fragile()) as tracker:
        log(tracker)
    assert (backend.points, backend.status) == (POINTS, "finished")


def test_what_a_backend_instance_prints_is_not_fed_back_to_it():
    class Printing(Collecting):
        def write(self, records):
            super().write(records)
            print(records)

    with make_tracker(backend := Printing()) as tracker:
        log(tracker)
        until(lambda: backend.points)
    assert the_run().console == ""


def test_a_dead_uploader_is_restarted(ledger):
    with make_tracker("ledger") as tracker:
        log(tracker, range(25))
        os.kill(until(lambda: ledger.pid), signal.SIGKILL)
        log(tracker, range(25, 50))
    assert (ledger.points("a"), ledger.statuses) == (POINTS, ["finished"])


def test_a_record_that_is_never_accepted_is_reported_and_skipped(ledger, capsys):
    with make_tracker("ledger") as tracker:
        for step in range(50):
            tracker.log_metrics({"a": step, "refused": 1}, step)
    assert (ledger.points("a"), ledger.statuses) == (POINTS, ["finished"])
    assert capsys.readouterr().err.count("skipped a point of 'refused', which it refuses: bad key") == 1


def test_an_orphaned_uploader_leaves_when_its_backend_never_answers(jobs, ledger):
    ledger.switch("hang")
    script = jobs.script("import ranktrack, time; ranktrack.make_tracker('ledger'); time.sleep(999)")
    job = jobs.start(sys.executable, script, env={"RANKTRACK_FINISH_TIMEOUT": "0.5"})
    until(lambda: ledger.pid)
    job.process.kill()
    until(lambda: not jobs.alive())
    assert (list_runs()[0].status, ledger.statuses) == ("failed", [])


def test_what_was_never_confirmed_is_delivered_by_the_next_attempt(ledger, monkeypatch):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "0.5")
    ledger.switch("down")
    with make_tracker("ledger", run_id="r") as tracker:
        log(tracker, range(25))
    ledger.switch("down", on=False)
    monkeypatch.delenv("RANKTRACK_FINISH_TIMEOUT")
    with make_tracker("ledger", run_id="r") as tracker:
        log(tracker, range(25, 50))
    assert (ledger.points("a"), ledger.statuses) == (POINTS, ["finished"])


def test_an_instance_is_kept_beside_a_backend_of_the_same_name(ledger):
    instance = type("LedgerBackend", (Collecting,), {})()
    with make_tracker([instance, "ledger"]) as tracker:
        log(tracker)
    assert instance.points == ledger.points("a") == POINTS


def test_the_last_word_on_a_failed_delivery_gives_its_cause(ledger, capsys):
    ledger.switch("no-key")
    make_tracker("ledger").finish()
    assert "does not have the whole run (there is no API key)" in capsys.readouterr().err


def test_a_long_backlog_is_flushed_in_parts(monkeypatch):
    class Counting(Collecting):
        def flush(self):
            flushed.append(len(self.points))

    monkeypatch.setattr(sender, "POINT_BATCH", 10)
    monkeypatch.setattr(uploader, "FLUSH_AFTER_RECORDS", 10)
    flushed = []
    with make_tracker(Counting()) as tracker:
        for start in range(0, 50, 10):
            log(tracker, range(start, start + 10))
    assert len(set(flushed)) >= 3
