"""Which run on the backend a run goes to, and how a change of its labels gets there."""

import json
import shutil
import uuid
from pathlib import Path

import pytest

from ranktrack import Params, make_tracker
from ranktrack._delivery import outside_ids
from ranktrack.testing import MemoryBackend
from tests.backends.places import LOCAL, NOW, ONLINE, at, points
from tests.delivery.syncing import sync_to
from tests.support.jobs import until
from tests.support.readback import wandb_records

pytestmark = pytest.mark.slow


def offer_an_id(place, monkeypatch):
    outside_id = uuid.uuid4().hex
    if place.name == "mlflow":
        from mlflow import MlflowClient

        outside_id = MlflowClient().create_run("0").info.run_id
    monkeypatch.setenv(outside_ids.VARIABLES[place.name], outside_id)
    return outside_id


def train(backend, value, step=0, **settings):
    with make_tracker(backend, **settings) as tracker:
        tracker.log_metrics({"loss": value}, step)


def sync(place, folder):
    return sync_to(place.make, place.name, folder=folder)


def losses(place, outside_id):
    """Those of the run that has the id, and those of each other run."""
    runs = {run.id: [value for _, value in run.metrics["loss"]] for run in place.read()}
    return runs.pop(outside_id), sorted(runs.values())


@at(*ONLINE)
def test_an_id_from_outside_names_only_the_first_run_which_keeps_it(place, monkeypatch, capsys):
    outside_id = offer_an_id(place, monkeypatch)
    train(place.make(), 1, run_id="first")
    train(place.make(), 2, run_id="second")
    assert outside_ids.VARIABLES[place.name] in capsys.readouterr().err
    for value, settings in {3: {"fork": "first@0"}, 4: {"dir": "elsewhere"}}.items():
        outside_ids._seen_by_this_process.clear()  # as in a later process
        train(place.make(), value, step=1, **settings)
    monkeypatch.delenv(outside_ids.VARIABLES[place.name])
    train(place.make(), 5, step=1, run_id="first")
    assert losses(place, outside_id) == ([1, 5], [[1, 3], [2], [4]])


@at("mlflow-online")
def test_sync_gives_an_id_to_one_run_and_moves_none_that_is_delivered(place, monkeypatch):
    for value, run_id in enumerate(["delivered", "first", "second"]):
        train(None, value, run_id=run_id)
        summary = json.loads(Path("runs", run_id, "run.json").read_text())
        Path("runs", run_id, "run.json").write_text(json.dumps(summary | {"launch": {}}))  # three jobs
    assert sync(place, "runs/delivered")
    outside_id = offer_an_id(place, monkeypatch)
    assert all(sync(place, f"runs/{run_id}") for run_id in ("delivered", "first", "second"))
    monkeypatch.delenv("MLFLOW_RUN_ID")
    train(None, 3, step=1, run_id="first")
    assert sync(place, shutil.copytree("runs/first", "copies/first"))
    assert losses(place, outside_id) == ([1, 3], [[0], [2]])


@at("mlflow-online")
def test_a_run_whose_outside_id_is_unknown_to_the_store_is_delivered_as_its_own(place):
    place.deliver(points("a", [0]), outside_id="0" * 32)
    assert place.run.metrics == {"a": [(0, 0)]} and "MLFLOW_RUN_ID" in place.warnings[0]


@at("wandb-offline")
def test_a_sweeps_trial_is_only_its_first_run_and_the_next_trial_gets_the_next_id(place, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    trial = offer_an_id(place, monkeypatch)
    train(place.make(), 1)
    train(place.make(), 2, run_id="extra", dir="elsewhere")
    next_trial = offer_an_id(place, monkeypatch)
    train(place.make(), 3)
    assert [run.id for run in place.read()] == [trial, "extra", next_trial]
    file = next(Path().rglob("run-extra.wandb"))
    assert {record.run.sweep_id for record in wandb_records(file)} == {""}


@at(*ONLINE, *LOCAL)
def test_opening_a_run_again_applies_its_new_labels_and_dropped_params_go(place):
    first = [Params(values={"kept": 1, "old": 2}, time=NOW)]
    place.deliver(first, status="running", name="a", group="a", notes="a", tags=("kept", "old"))
    labels = {"name": "b", "group": "b", "notes": "b", "tags": ("kept", "new"), "removed_tags": ("old",)}
    place.deliver([Params(values={}, dropped=("old",), time=NOW + 1)], **labels)
    run = place.run
    assert (run.name, run.group, run.notes) == ("b", "b", "b")
    is_archive = place.name == "comet" and not place.server
    assert sorted(run.tags) == (["kept", "new", "old"] if is_archive else ["kept", "new"])
    if place.name == "tensorboard":
        assert json.loads(Path("tensorboard/params.json").read_text()) == {"kept": 1}
    else:
        assert run.params.get("old") == (None if place.name == "wandb" else "(removed)")


def test_a_run_that_is_relabelled_while_live_loses_its_old_tags_also_in_a_later_sync():
    live, later = MemoryBackend(), MemoryBackend()
    live.tags = ["added by hand"]
    with make_tracker(live, run_id="r", name="old", tags=["kept", "old"]) as tracker:
        tracker.annotate(tags=["annotated"], notes="old")
        until(lambda: "annotated" in live.tags)
        tracker.relabel("new", ["kept", "new"])
        until(lambda: live.name == "new")
    assert live.tags == ["added by hand", "kept", "new"]
    train(None, 1, run_id="r", notes="new")
    assert sync_to(lambda: later, "later")
    assert (later.name, later.tags, later.notes) == ("new", ["kept", "new"], "new")
