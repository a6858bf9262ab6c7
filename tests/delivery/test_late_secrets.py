"""What a backend gets is masked with all that rank 0 knows by then."""

import json
from pathlib import Path

import pytest

from ranktrack import make_tracker
from tests.support.jobs import until
from tests.support.secrets import HIDDEN, K, holding, log_everywhere, set_briefly

pytestmark = pytest.mark.slow


def test_what_an_uploader_holds_through_an_outage_goes_out_masked(ledger, capfd):
    ledger.switch("down")
    with make_tracker("ledger") as tracker:
        log_everywhere(tracker)
        tracker.flush()
        until(lambda: "delivery is retried" in capfd.readouterr().err)
        set_briefly(K)
        ledger.switch("down", on=False)
    assert holding(K, "ledger") == holding(K) == []
    assert f"é {HIDDEN} é\n" in ledger.console
    assert [(r["name"], r.get("content")) for r in ledger.records("Artifact")] == [
        ("page-***.txt", "key ***\n"),
        ("folder", None),
    ]


def test_masking_what_was_delivered_repeats_nothing(ledger, jobs):
    with make_tracker("ledger", run_id="a") as tracker:
        tracker.log_metrics({"loss": 1})
        print("first", K)
    with make_tracker("ledger", run_id="a", mode="offline") as tracker:
        set_briefly(K)
        print("second")
    jobs.run("ranktrack", "sync", "runs/a")
    assert holding(K) == []
    assert ledger.points("loss") == [(0, 1)]
    first, second = ledger.records("Console")
    assert (second["text"], second["offset"]) == ("second\n", len(first["text"]))


def test_tensorboards_files_end_up_masked_and_readable():
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    folder = Path("runs/a/tensorboard")
    with make_tracker("tensorboard", run_id="a") as tracker:
        log_everywhere(tracker)
        until(lambda: any(name.startswith("events") for name in holding(K, folder)))
        set_briefly(K)
        tracker.log_metrics({"last": 2})
    assert holding(K) == []
    assert json.loads((folder / "params.json").read_text())["url"] == "x/***"
    (events,) = folder.glob("events.*")
    tags = [value.tag for event in EventFileLoader(str(events)).Load() for value in event.summary.value]
    assert {f"of {HIDDEN}/text_summary", "last", "_hparams_/session_start_info"} <= set(tags)
