"""`make_tracker`'s arguments and variables, and the modes."""

import enum
import sys
from pathlib import Path

import ml_collections
import numpy as np
import pytest
from omegaconf import OmegaConf

from ranktrack import Tracker, TrackerError, list_runs, make_tracker
from ranktrack._api.settings import resolve_settings
from ranktrack._delivery import registry
from tests.support.runs import the_run


def test_variables_configure_the_run_and_arguments_beat_them(monkeypatch):
    given = {"PROJECT": "p", "NAME": "n", "TAGS": "a, b", "RUN_ID": "id", "DIR": "there", "CONSOLE": "OFF"}
    for name, value in given.items():
        monkeypatch.setenv(f"RANKTRACK_{name}", value)
    for _ in range(2):
        with make_tracker():
            print("unseen")
    make_tracker(project="q", name="m", tags=["c"], run_id="other", dir="here").finish()
    found = [
        (run.id, run.project, run.name, run.tags, run.console) for run in list_runs() + list_runs("here")
    ]
    assert found == [
        ("id", "p", "n", ("a", "b"), ""),
        ("id-2", "p", "n", ("a", "b"), ""),
        ("other", "q", "m", ("c",), ""),
    ]


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        ({"backend": "Off"}, {}),
        ({"backend": "ledger"}, {"RANKTRACK_BACKEND": " NONE "}),
        ({"backend": "ledger", "mode": "online"}, {"RANKTRACK_MODE": "disabled"}),
        ({"mode": "disabled"}, {"RANKTRACK_MODE": "online"}),
    ],
)
def test_the_stricter_mode_wins(ledger, monkeypatch, arguments, variables):
    for item in variables.items():
        monkeypatch.setenv(*item)
    make_tracker(**arguments).finish()
    assert not Path("runs").exists()


def test_the_variable_chooses_the_backend_and_offline_mode_opens_none(ledger, monkeypatch, capsys):
    monkeypatch.setenv("RANKTRACK_BACKEND", "local, Ledger")
    make_tracker(mode="offline").finish()
    assert (ledger.statuses, the_run().status) == ([], "finished")
    assert "ranktrack sync " in capsys.readouterr().err
    make_tracker().finish()
    assert ledger.statuses == ["finished"]
    assert "see the run on ledger: ledger://" in capsys.readouterr().err


def resolved(backend=None, **given):
    unset = dict.fromkeys(
        [
            "project",
            "name",
            "tags",
            "run_id",
            "dir",
            "console",
            "system_metrics",
            "diagnose",
            "options",
            "group",
            "notes",
            "fork",
        ]
    )
    return resolve_settings(backend, **unset | {"mode": "offline"} | given)


@pytest.mark.parametrize(
    "kind", [OmegaConf.create, tuple, set, iter, np.array, lambda x: dict.fromkeys(x).keys()]
)
def test_backends_and_tags_may_be_any_collection(kind):
    settings = resolved(kind(["comet", "wandb"]), tags=kind(["a", "b"]))
    assert (list(settings.config.backends), settings.config.tags) == (["comet", "wandb"], ["a", "b"])


@pytest.mark.parametrize("kind", [OmegaConf.create, ml_collections.ConfigDict])
def test_options_from_a_config_reach_the_sdk_as_dicts_and_lists(kind):
    options = resolved(options=kind({"wandb": {"settings": {"globs": ["a"]}}, "comet": None})).config.options
    assert repr(sorted(options.items())) == "[('comet', {}), ('wandb', {'settings': {'globs': ['a']}})]"


def test_settings_are_understood_as_yaml_reads_them():
    config = OmegaConf.create("{backend: off, name: 0.001, project: 2024, console: on, tags: [1, null, a]}")
    settings = resolved(**config)
    assert (settings.mode, settings.config.name, settings.config.project) == ("disabled", "0.001", "2024")
    assert (settings.console, settings.config.tags) == ("python", ["1", "a"])
    assert resolved(mode=enum.Enum("Mode", "OFFLINE").OFFLINE).mode == "offline"


@pytest.mark.parametrize("spelling", ["comet", " Comet ", "comet_ml", "COMET-ML"])
def test_a_backends_name_is_understood_however_it_is_spelt(spelling):
    assert registry.canonical(spelling) == "comet"


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"backend": "wanbd"}, {}, "no backend 'wanbd': choose from local, comet, wandb, mlflow"),
        ({"backend": "offline"}, {}, "is a mode"),
        ({"backend": object()}, {}, "must be a name, or an instance"),
        (
            {},
            {"RANKTRACK_MODE": "ofline"},
            "RANKTRACK_MODE='ofline' is not known: choose from online, offline",
        ),
        ({"console": "all"}, {}, "choose from python, native, off"),
        ({}, {"RANKTRACK_SYSTEM_METRICS": "maybe"}, "RANKTRACK_SYSTEM_METRICS"),
        ({}, {"RANKTRACK_FINISH_TIMEOUT": "1m"}, "RANKTRACK_FINISH_TIMEOUT='1m' must be a number"),
        ({"run_id": "../up"}, {}, "cannot name a folder"),
        ({"rank": -1}, {}, "rank=-1"),
        ({"params": "lr=1"}, {}, "params must be a mapping"),
        ({"tags": OmegaConf.create(["${nowhere}"])}, {}, "tags cannot be read: .*nowhere"),
        ({"options": OmegaConf.create({"wandb": {"entity": "???"}})}, {}, "options cannot be read: .*entity"),
        ({"dir": 5}, {}, "must be the path of a folder"),
        ({"options": {"entity": "lab"}}, {}, "per backend"),
        ({"backend": "wandb", "options": {"wandb": {"f": lambda: 0}}}, {}, "cannot be sent"),
        ({"dir": "/dev/null/runs"}, {}, "cannot create the run folder .* RANKTRACK_DIR"),
    ],
)
def test_bad_settings_raise_at_once_with_the_cure(monkeypatch, arguments, variables, message):
    for item in variables.items():
        monkeypatch.setenv(*item)
    with pytest.raises(TrackerError, match=message):
        make_tracker(**arguments)
    assert not Path("runs").exists()


def use_every_member(tracker):
    with tracker as entered:
        assert entered is tracker
        assert isinstance(tracker, Tracker)
        tracker.log_params({"lr": 1})
        tracker.log_metrics({"a": 1})
        tracker.log_artifact(__file__)
        tracker.log_image("i", [[0, 1]])
        tracker.log_text("t", "text")
        tracker.flush()
        assert tracker.all_reduce() == {"a": 1}
    tracker.finish()
    members = tracker.rank, tracker.world_size, tracker.is_writer, tracker.run_id
    assert list(map(type, members)) == [int, int, bool, str]
    return tracker.run_dir


@pytest.mark.slow
def test_every_member_works_off_rank_zero_and_creates_no_file(ranks, ledger):
    def work(rank):
        return use_every_member(
            make_tracker("ledger", dir=f"runs{rank}")
        ), "tests.support.ledger" in sys.modules

    (folder, _), (no_folder, imported) = ranks(work)
    assert (folder, no_folder, imported) == (the_run("runs0").dir, None, False)
    assert not Path("runs1").exists()
    assert len(ledger.records("open")) == 1


def test_every_member_works_in_disabled_mode():
    assert use_every_member(make_tracker("disabled")) is None
    assert list(Path().iterdir()) == []


WITHOUT_SDKS = """
    import sys
    sys.modules.update(dict.fromkeys(["comet_ml", "wandb", "mlflow", "tensorboard"]))
    import threading, psutil, ranktrack

    tracker = ranktrack.make_tracker("comet", mode="disabled")
    for step in range(20_000):
        tracker.log_metrics({"a": step})
    assert tracker.all_reduce() == {"a": 9999.5}
    assert threading.active_count() == 1 and not psutil.Process().children()
    ranktrack.make_tracker("comet", mode="offline").finish()
    assert threading.active_count() == 1
    assert ranktrack.list_runs()[0].status == "finished" and "torch" not in sys.modules
    ranktrack.make_tracker("comet")
"""


def test_only_online_mode_needs_the_sdk_and_nothing_needs_torch(jobs):
    output = jobs.python(WITHOUT_SDKS, check=False).output
    assert output.endswith("TrackerError: the comet backend needs its SDK: pip install comet-ml\n")


@pytest.mark.parametrize(
    "given",
    [
        " Stall, nonfinite : 2.5",
        ["stall:300", "nonfinite:2.5"],
        OmegaConf.create("[stall, nonfinite: 2.5]"),
        OmegaConf.create({"stall": None, "nonfinite": 2.5}),
    ],
)
def test_abort_on_takes_the_forms_of_configs_and_beats_its_variable(monkeypatch, given):
    monkeypatch.setenv("RANKTRACK_ABORT_ON", "spike")
    assert resolve_settings(abort_on=given).abort_on == {"stall": 300, "nonfinite": 2.5}
    assert resolve_settings().abort_on == {"spike": 10}
    assert resolve_settings(abort_on="straggler,resource").abort_on == {"straggler": 300, "resource": 300}
    assert [resolve_settings(abort_on=off).abort_on for off in ([], "", "off", False)] == [{}] * 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"abort_on": "hang"}, "'hang', which is no kind of finding: use stall, "),
        ({"abort_on": True}, "no kind of finding"),
        ({"abort_on": "stall:5m"}, "give a number of seconds"),
        ({"abort_on": "stall:-1"}, "give a number of seconds"),
        ({"abort_on": "stall:nan"}, "give a number of seconds"),
        ({"abort_on": "stall", "diagnose": False}, "needs the diagnosis"),
    ],
)
def test_a_bad_abort_on_is_an_error_at_the_start(arguments, words):
    with pytest.raises(TrackerError, match=words):
        make_tracker(**arguments)
