"""What release 0.1.0 left on disk, as made by make_data.py, is still good."""

import hashlib
import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest

from ranktrack import Tracker, make_tracker
from tests.support.runs import the_run

DATA = Path(__file__).parents[1] / "data"
LOSS = [(step, step + 0.5) for step in range(6)]
UNSENT = LOSS[3:]


@pytest.fixture(params=[("format-1-partway", "finished"), ("format-1-killed", "failed")], ids=lambda p: p[0])
def status(request, ledger):
    """Copies a run into ./runs, as if this test's ledger had confirmed its first three losses."""
    name, status = request.param
    folder = shutil.copytree(DATA / name, Path("runs", name))
    position = folder / "delivery/ledger/DESTINATION.json"
    position.rename(position.with_stem(hashlib.sha256(bytes(ledger.folder)).hexdigest()[:16]))
    # A writer on another host counts as alive for a while, which must not depend on this machine's clock.
    summary = folder / "run.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"updated": 0}))
    return status


def sync(jobs):
    jobs.run(sys.executable, "-m", "ranktrack", "sync", "latest")


def test_a_run_opens_with_all_its_points(status):
    run = the_run()
    assert (run.status, run.params, run.metrics) == (status, {"lr": 0.1}, {"slow": [(0, 7)], "loss": LOSS})


@pytest.mark.slow
def test_sync_delivers_the_rest_once(status, jobs, ledger):
    sync(jobs)
    sync(jobs)
    assert (ledger.points("loss"), ledger.points("slow"), ledger.statuses) == (UNSENT, [(0, 7)], [status])
    assert [ledger.console.count(f"step {step}\n") for step in range(6)] == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("first", ["sync", "resume", "resume offline"])
@pytest.mark.slow
def test_a_resume_goes_on_and_every_point_is_delivered_once(status, jobs, ledger, first):
    if first == "sync":
        sync(jobs)
    with make_tracker(
        "ledger", run_id=the_run().id, mode="offline" if "offline" in first else None
    ) as tracker:
        tracker.log_metrics({"loss": 9, "slow": 8})
    if "offline" not in first:
        assert ledger.points("loss") == [*UNSENT, (6, 9)]
    sync(jobs)
    run = the_run()
    assert (run.status, ledger.statuses[-1]) == ("finished", "finished")
    assert run.metrics == {"slow": [(0, 7), (1, 8)], "loss": [*LOSS, (6, 9)]}
    assert (ledger.points("loss"), ledger.points("slow")) == ([*UNSENT, (6, 9)], [(0, 7), (1, 8)])


def test_a_pickled_tracker_loads_as_an_inert_copy(capsys):
    with pickle.loads((DATA / "tracker-0.1.0.pickle").read_bytes()) as tracker:
        assert isinstance(tracker, Tracker)
        assert (tracker.rank, tracker.world_size, tracker.is_writer) == (0, 1, False)
        assert tracker.run_id == tracker.run_dir.name == "format-1-partway"
        tracker.log_metrics({"loss": 1})
        assert tracker.all_reduce() == {}
    assert capsys.readouterr().err.count("copy, and logs nothing") == 1
    assert not Path("runs").exists()
