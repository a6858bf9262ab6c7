"""Pauses, refusals, and cursors that no longer fit."""

import contextlib
import sys
import threading
from pathlib import Path

import pytest

from ranktrack import Artifact, Console, Point, Text, make_tracker
from ranktrack._cli.runs import RunOverview
from ranktrack._delivery import cursors
from ranktrack._delivery.destination import RateLimiter, Retrier
from ranktrack._delivery.reports import Handed, Remark, Waiting
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read import summary
from ranktrack._model.backend import Incompatible, KindRefused, Throttled
from ranktrack.testing import MemoryBackend
from tests.delivery.syncing import sync_to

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


def sync(backend, name="service", report=lambda report: None, **options):
    return sync_to(lambda: backend, name, options=options, report=report)


def refusing_from(step):
    def fault(records):
        if isinstance(records[0], Point) and records[0].step >= step:
            raise KindRefused("quota")

    return fault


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


def test_new_points_are_kept_when_a_quota_strikes_while_refused_ones_are_offered_again():
    train(steps=range(10))
    service = Service(refusing(Point, ValueError("no")))
    assert not sync(service)
    train(steps=range(10, 20))
    service.fault = refusing(Point, KindRefused("quota"))
    assert not sync(service)
    service.fault = None
    assert sync(service)
    assert service.metrics == {"a": POINTS}


@pytest.mark.parametrize("method", ["flush", "close"])
def test_console_text_that_is_refused_only_later_is_kept_and_the_rest_is_not_repeated(method):
    class Holding(Service):
        held, is_full = (), True

        def write(self, records):
            if isinstance(records[0], Console):
                self.held += tuple(records)
            else:
                super().write(records)

        def flush(self):
            return self.store() if method == "flush" else False

        def close(self, status):
            super().close(status)
            self.store()

        def store(self):
            held, self.held = self.held, ()
            if held and self.is_full:
                raise KindRefused("the store is full")
            super().write(held)

    train()
    with make_tracker(run_id="r") as tracker:
        tracker.log_artifact("model.pt")  # a flush follows each artifact
    service, reports = Holding(), []
    assert not sync(service, report=reports.append)
    assert (service.status, service.console) == ("finished", "")
    assert "it lacks console output: the store is full" in str(reports)
    service.is_full = False
    assert sync(service)
    assert_whole(service)


def test_progress_stays_at_the_points_that_wait_during_a_pause():
    with make_tracker(run_id="r") as tracker:
        for step in range(20):
            tracker.log_metrics({"a": step}, step)
            tracker.flush()
    pauses, reports = [Throttled("slow down", 0)], []

    def fault(records):
        if isinstance(records[0], Point) and records[0].step > 5 and pauses:
            raise pauses.pop()

    assert sync(Service(fault), report=reports.append)
    pause = [type(report) for report in reports].index(Waiting)
    before, whole = ([r.offset for r in some if isinstance(r, Handed)] for some in (reports[:pause], reports))
    with contextlib.closing(JournalReader(FOLDER, print)) as journal:
        lines = [begin for entry, begin, _ in journal.read() if 6 in getattr(entry, "steps", ())]
    assert 0 < max(before) <= max(lines) < max(whole)


def test_a_run_with_a_refused_record_is_unsent(ledger):
    with make_tracker("ledger", run_id="r") as tracker:
        tracker.log_metrics({"refused": 1})
    assert RunOverview(FOLDER, summary.load(FOLDER), "finished").unsent == ["ledger"]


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


def test_a_cursor_is_moved_back_even_before_the_new_attempt_is_on_disk():
    train(Service())
    journal = FOLDER / "journal.jsonl"
    journal.write_bytes(start := journal.read_bytes().splitlines(keepends=True)[0])
    with contextlib.closing(JournalReader(FOLDER, print)) as reader:
        cursor = cursors.checked(cursors.furthest(FOLDER, "service"), reader, live_attempt=len(start))
    assert (cursor.offset, cursor.closed) == (len(start), False)


@pytest.mark.slow
def test_a_cursor_that_cannot_be_read_is_not_taken_for_none():
    train()
    service = Service()
    assert sync(service)
    (path,) = FOLDER.glob("delivery/service/*.json")
    path.unlink()
    path.symlink_to(path.name)
    assert not sync(service)
    assert_whole(service)


def test_sync_alone_sends_a_deleted_run_again_and_opens_no_other():
    class Asked(Service):
        def has_run(self, info):
            if self.fault:
                raise ConnectionError("down")
            return not self.is_new_run

    train()
    service, reports = Asked(), []
    assert sync(service)
    service.metrics, service.console, service.status, service.is_new_run = {}, "", "untouched", False
    assert sync(service) and service.status == "untouched"
    service.is_new_run, service.fault = True, print
    assert sync(service, report=reports.append) and service.status == "untouched"
    assert reports == [Remark("could not ask whether it still has the run: down")]
    service.fault = None
    assert sync(service)
    assert_whole(service)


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


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (4, 1, [(3, 1.5), (7, 5.5), (11, 9.5), *POINTS[12:]]),
        (4, 2, [(3, 1.5), (7, 5.5), (11, 9.5), (12, 12), (13, 13), (15, 14.5), (17, 16.5), (19, 18.5)]),
        (1, 8, [*POINTS[:12], (15, 13.5), (19, 17.5)]),
    ],
)
def test_each_point_counts_once_when_the_window_changes_within_a_line(before, after, expected):
    train()
    service = Service(refusing_from(12))
    assert not sync(service, mean_over_steps=before)
    assert not sync(service, mean_over_steps=3)
    service.fault = None
    assert sync(service, mean_over_steps=after)
    assert service.metrics == {"a": expected}


def test_a_window_that_is_open_when_the_variable_changes_is_sent_as_it_is(monkeypatch):
    service = Service()
    with make_tracker(run_id="r", mode="offline") as tracker:
        for steps, window in ((range(11), "8"), (range(11, 14), " "), (range(14, 20), "4")):
            monkeypatch.setenv("RANKTRACK_MY_SERVICE_MEAN_OVER_STEPS", window)
            for step in steps:
                tracker.log_metrics({"a": step}, step)
            tracker.end_points()
            tracker.flush()
            assert sync(service, "my-service")
    assert sync(service, "my-service")
    assert service.metrics == {"a": [(7, 3.5), (10, 9), *POINTS[11:14], (15, 14.5), (19, 17.5)]}


def test_a_refused_mean_is_offered_again_as_it_was_whatever_the_window_is_now():
    train()
    service = Service(refusing(Point, ValueError("no")))
    assert not sync(service, mean_over_steps=8)
    service.fault = None
    assert sync(service)
    assert service.metrics == {"a": [(7, 3.5), (15, 11.5), (19, 17.5)]}


@pytest.mark.slow
def test_the_variable_reaches_an_uploader_process_and_a_bad_value_is_named(ledger, monkeypatch, capsys):
    monkeypatch.setenv("RANKTRACK_LEDGER_MEAN_OVER_STEPS", "ten")
    train("ledger", range(10))
    assert "RANKTRACK_LEDGER_MEAN_OVER_STEPS must be a whole number" in capsys.readouterr().err
    monkeypatch.setenv("RANKTRACK_LEDGER_MEAN_OVER_STEPS", "10")
    train("ledger", range(10, 20))
    assert ledger.points("a") == [(9, 4.5), (19, 14.5)]


@pytest.mark.slow
def test_a_run_that_outpaces_the_limit_is_told_and_closed(monkeypatch, capsys):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "9")
    service = Service()
    service.points_per_minute = 6
    train(service)
    assert (service.metrics, service.status) == ({"a": POINTS[:6]}, "finished")
    assert "RANKTRACK_SERVICE_MEAN_OVER_STEPS=" in capsys.readouterr().err


def test_the_pace_frees_room_a_minute_after_each_write():
    pace = RateLimiter(10)
    pace.add(6, now=0)
    pace.add(4, now=20)
    assert [pace.delay(count, now=30) for count in (0, 6, 7)] == [0, 30, 50]


def test_a_flood_of_warnings_hides_no_other(capsys):
    class Renaming(Service):
        def open(self, info):
            for number in range(1100):
                info.warn(f"the key 'k@{number}' is renamed")
            info.warn("another matter")

        def close(self, status):
            if outages:
                raise outages.pop()

    outages = [ConnectionError("the server is down")]
    train(Renaming(refusing(Text, KindRefused("quota"))))
    said = capsys.readouterr().err
    assert (said.count("is renamed"), "another matter" in said, "texts for now" in said) == (20, True, True)
    assert "the server is down" in said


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


@pytest.mark.parametrize("error", [KindRefused("bad request"), ConnectionError("status 500")])
def test_records_that_fail_while_later_ones_are_taken_are_skipped_and_offered_again(error, monkeypatch):
    monkeypatch.setattr(Retrier, "_back_off", lambda self, failures: None)

    def fault(records):
        if any(isinstance(record, Point) and record.step % 2 == 0 for record in records):
            raise error

    service = Service(fault)
    service.has_run = lambda info: True
    for steps in (range(60), range(60, 64)):  # More are offered again than may be in doubt.
        train(steps=steps)
        assert not sync(service)
    assert service.metrics == {"a": [(step, step) for step in range(1, 64, 2)]}
    service.fault = None
    assert sync(service)
    assert sorted(service.metrics["a"]) == [(step, step) for step in range(64)]


def test_a_kind_that_always_fails_is_tried_only_a_few_times_and_then_arrives_in_order():
    train(steps=range(500))
    tries = []
    refuse = refusing(Point, KindRefused("quota"))
    service = Service(lambda records: tries.append(records) or refuse(records))
    assert not sync(service)
    assert len(tries) < 50
    service.fault = None
    assert sync(service)
    assert service.metrics == {"a": [(step, step) for step in range(500)]}
