"""Findings reach a backend at once, also while rank 0 is frozen."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from ranktrack import make_tracker
from ranktrack._journal import diagnosis_files, lines
from ranktrack._journal.layout import JOURNAL
from ranktrack._model.entries import FindingEntry, TextEntry
from ranktrack._model.records import Finding, Notice
from ranktrack._runtime import timeouts
from tests.delivery.syncing import sync_to
from tests.support.jobs import until

FOLDER = Path("runs/r")


def stall(text, id="stall"):
    return FindingEntry.of(
        Finding(kind="stall", ranks=(0,), text=text, time=0), id, time.time(), alerts=False
    )


class Diary:
    def __init__(self):
        self.calls = []

    def open(self, info):
        pass

    def write(self, records):
        self.calls += [r.finding.text if isinstance(r, Notice) else type(r).__name__ for r in records]

    def flush(self):
        self.calls.append("flush")

    def close(self, status):
        pass


def sync(name):
    diary = Diary()
    assert sync_to(lambda: diary, name)
    return diary.calls


def test_a_notice_is_flushed_at_once_and_outdates_the_watchdogs_finding_with_its_id(monkeypatch):
    monkeypatch.setattr(timeouts, "UPLOADER_FLUSH_INTERVAL", 9999)
    with make_tracker(run_id="r") as tracker:
        tracker.log_metrics({"a": 1})
    diagnosis_files.append_stall(FOLDER, stall("frozen"))
    with (FOLDER / JOURNAL).open("ab") as journal:
        journal.write(lines.encode(stall("resolved")))
    calls = sync("first")
    assert (calls[calls.index("resolved") + 1], "frozen" in calls) == ("flush", False)
    for text in ("again", "still"):
        diagnosis_files.append_stall(FOLDER, stall(text))
    calls = sync("second")
    assert [calls.count(text) for text in ("frozen", "again", "still")] == [0, 1, 1]


def test_only_a_text_that_alerts_is_flushed_at_once(monkeypatch):
    monkeypatch.setattr(timeouts, "UPLOADER_FLUSH_INTERVAL", 9999)
    make_tracker(run_id="r").finish()
    with (FOLDER / JOURNAL).open("ab") as journal:
        journal.writelines(lines.encode(TextEntry("a", "", 0.0, alert)) for alert in (None, "warn", None))
    assert sync("diary")[-4:] == ["Text", "Text", "flush", "Text"]


@pytest.mark.slow
def test_each_version_of_a_watchdogs_finding_arrives_once_while_rank_0_is_stopped(jobs, ledger):
    def texts():
        return [notice["finding"]["text"] for notice in ledger.records("Notice")]

    script = jobs.script("""
        import os, signal, sys
        from ranktrack import make_tracker

        with make_tracker("ledger", run_id="r") as tracker:
            tracker.log_metrics({"a": 1})
            tracker.flush()
            if sys.argv[1:]:
                os.kill(os.getpid(), signal.SIGSTOP)
    """)
    job = jobs.start(sys.executable, script, "freeze")
    until(lambda: os.waitpid(job.process.pid, os.WUNTRACED | os.WNOHANG)[0])
    for text in ("for 10 s", "for 60 s"):
        diagnosis_files.append_stall(FOLDER, stall(text))
        until(lambda text=text: text in texts())
    job.process.send_signal(signal.SIGCONT)
    job.wait()
    jobs.run(sys.executable, script)
    assert (texts(), ledger.statuses) == (["for 10 s", "for 60 s"], ["finished"] * 2)
