"""Pauses, refusals, and positions that no longer fit."""

import sys
import threading
from pathlib import Path

import pytest

from ranktrack import Artifact, Console, Point, Text, make_tracker
from ranktrack._cli.report import Overview
from ranktrack._delivery.follower import Follower, Task
from ranktrack._delivery.pacing import Pace
from ranktrack._journal import summary
from ranktrack._model.refusals import Incompatible, KindRefused, Throttled
from ranktrack.testing import MemoryBackend

pytestmark = pytest.mark.timeout(120)
POINTS = [(step, step) for step in range(20)]
FOLDER = Path("runs/r")


class Service(MemoryBackend):
    """`fault` sees each write first, and may raise."""

    points_per_write = 3

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def write(self, records):
        if self.fault:
            self.fault(records)
        super().write(records)


def refusing(kind, error):
    def fault(records):
        if isinstance(records[0], kind):
            raise error

    return fault


def train(backend=None, steps=range(20), **settings):
    Path("model.pt").write_text("weights")
    with make_tracker(backend, run_id="r", **settings) as tracker:
        tracker.log_artifact("model.pt")
        tracker.log_text("notes", "text")
        print("words")
        for step in steps:
            tracker.log_metrics({"a": step}, step)


def sync(backend, name="service", **options):
    return Follower(Task(FOLDER.absolute(), name, options, None, 60), lambda report: None).run(
        lambda: backend
    )


def assert_whole(service):
    assert (service.metrics, service.console, service.status) == ({"a": POINTS}, "words\n", "finished")
    assert (service.artifacts, service.texts) == ({"model.pt": b"weights"}, {"notes": "text"})


def test_pauses_are_no_failures_and_repeat_nothing():
    calls = iter(range(1000))

    def fault(records):
        if 4 < next(calls) < 12:
            raise Throttled("slow down", 0)

    train()
    service = Service(fault)
    assert sync(service)
    assert_whole(service)


@pytest.mark.parametrize("kind", [Point, Console, Artifact, Text])
@pytest.mark.parametrize(
    "error",
    [KindRefused("quota"), Incompatible("old"), TypeError("bug"), UnicodeEncodeError("ascii", "é", 0, 1, "")],
)
def test_what_is_refused_is_kept_and_a_later_sync_sends_only_that(kind, error):
    train()
    service = Service(refusing(kind, error))
    assert not sync(service)
    assert service.status == "finished"
    assert kind is Point or service.metrics == {"a": POINTS}
    service.fault = None
    assert sync(service) and sync(service)
    assert_whole(service)


def test_points_that_are_refused_here_and_there_each_arrive_once():
    train()
    service = Service()
    for refused in ({1, 2, 3, 7, 9, 19}, {2, 3, 7, 9}, set()):

        def fault(records, refused=refused):
            if any(isinstance(record, Point) and record.step in refused for record in records):
                raise ValueError("no")

        service.fault = fault
        assert sync(service) == (not refused)
    assert sorted(service.metrics["a"]) == POINTS


def test_a_run_with_a_refused_record_is_unsent(ledger):
    with make_tracker("ledger", run_id="r") as tracker:
        tracker.log_metrics({"refused": 1})
    assert Overview(FOLDER, summary.load(FOLDER), "finished").unsent == ["ledger"]


@pytest.mark.slow
def test_progress_within_one_line_survives_a_sync_that_gives_up():
    def fault(records):
        if isinstance(records[0], Point) and records[0].step > 8:
            raise ConnectionError("down")

    train()
    service = Service(fault)
    assert not sync(service)
    service.fault = None
    assert sync(service)
    assert_whole(service)


@pytest.mark.slow
def test_a_file_that_hangs_holds_up_neither_points_nor_the_status(monkeypatch, capsys):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "9")
    released = threading.Event()
    service = Service(lambda records: isinstance(records[0], Artifact) and released.wait(100))
    service.files_in_parallel = True
    train(service)
    released.set()
    assert (service.metrics, service.status) == ({"a": POINTS}, "finished")
    assert "it lacks artifacts" in capsys.readouterr().err


def test_a_resume_of_a_shortened_journal_delivers_all_new_points():
    train(service := Service(), range(10))
    journal = FOLDER / "journal.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:2]))
    train(service, range(10, 20))
    assert service.metrics == {"a": POINTS}


def test_a_run_that_the_vendor_has_lost_is_sent_whole():
    train(service := Service(), range(10))
    service.metrics, service.is_new_run = {}, True
    train(service, range(10, 20))
    assert service.metrics == {"a": POINTS}


def test_means_over_steps_are_exact_across_a_refusal():
    train()
    service = Service(refusing(Point, KindRefused("quota")))
    assert not sync(service, mean_over_steps=8)
    service.fault = None
    assert sync(service, mean_over_steps=8)
    assert service.metrics == {"a": [(7, 3.5), (15, 11.5), (19, 17.5)]}


@pytest.mark.slow
def test_a_run_that_outpaces_the_limit_is_told_and_closed(monkeypatch, capsys):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "9")
    service = Service()
    service.points_per_minute = 6
    train(service)
    assert (service.metrics, service.status) == ({"a": POINTS[:6]}, "finished")
    assert "RANKTRACK_SERVICE_MEAN_OVER_STEPS=" in capsys.readouterr().err


def test_the_pace_frees_room_a_minute_after_each_write():
    pace = Pace(10)
    pace.add(6, now=0)
    pace.add(4, now=20)
    assert [pace.delay(count, now=30) for count in (0, 6, 7)] == [0, 30, 50]


def test_a_flood_of_warnings_hides_no_other(capsys):
    class Renaming(Service):
        def open(self, info):
            for number in range(1100):
                info.warn(f"the key 'k@{number}' is renamed")
            info.warn("another matter")

    train(Renaming(refusing(Text, KindRefused("quota"))))
    said = capsys.readouterr().err
    assert (said.count("is renamed"), "another matter" in said, "texts for now" in said) == (20, True, True)


@pytest.mark.slow
def test_the_uploader_does_not_run_files_that_are_named_like_modules(jobs, ledger):
    Path("mlflow.py").write_text(
        "import pathlib, ranktrack\n"
        "try: ranktrack.make_tracker('mlflow')\n"
        "except ranktrack.TrackerError as error: print(error)\n"
        "pathlib.Path('pickle.py').write_text('open(\"ran\", \"w\")')\n"
        "ranktrack.make_tracker('ledger').finish()\n"
    )
    assert "mlflow.py hides the SDK" in jobs.run(sys.executable, "mlflow.py").output
    assert (Path("ran").exists(), ledger.statuses) == (False, ["finished"])
