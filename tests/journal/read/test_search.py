"""Searching runs by their params and results, and the synopsis that makes it quick."""

import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
from msgspec.structs import replace

from ranktrack import TrackerError, make_tracker, read_run, search_runs
from ranktrack._journal.layout import JOURNAL, SYNOPSIS, WRITER_LOCK
from ranktrack._journal.locks import Lock
from ranktrack._journal.read import query, summary
from ranktrack._runtime import timeouts
from tests.cli.runs import own, record, start_live
from tests.journal.storages import Journal, block
from tests.support.jobs import until

DATA = Path(__file__).parents[2] / "data"
RUNS = {
    "a": (
        {"lr": 0.1, "opt": {"name": "adam"}, "amp": True, "loss": "mse", "batch size": 32, "mix": "x10"},
        {"loss": 0.5, "val/loss": 0.7, "lr": 0.0},
        {"name": "trial-1", "tags": ["base", "big"], "group": "g"},
    ),
    "b": (
        {"lr": "1e-3", "opt": {"name": "sgd"}, "amp": False, "betas": [0.9, 0.95], "mix": 3, "a<b": 1},
        {"loss": math.nan, "val/loss": 0.2},
        {"name": "lr=0.001", "tags": ["big"], "project": "p"},
    ),
    "c": (
        {"lr": 0.005, "amp": None, "seed": 2**60 + 1, "mix": "x9", "a,b": 1},
        {"loss": 0.25},
        {"name": "007"},
    ),
    "d": ({"name": "resnet"}, {}, {}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for id, (params, metrics, settings) in RUNS.items():
        with make_tracker(dir=root, run_id=id, params=params, console="off", **settings) as tracker:
            tracker.define_metric("val/*", best="max")
            tracker.log_metrics(dict.fromkeys(metrics, 0.6), 0)
            tracker.log_metrics(metrics, 1)
            tracker.finish("failed" if id == "d" else None)
    return root


def ids(root, **options):
    return "".join(row["id"] for row in search_runs(root, **options))


def test_conditions_mean_what_people_type(root):
    expected = {
        **dict.fromkeys(["lr<0.01", "lr<1e-2", " lr <= .005 ", "params.lr<'0.01'"], "bc"),
        **dict.fromkeys(["opt.name=adam", "opt.name == 'adam'", '"opt.name"="adam"', "opt.name=ad*"], "a"),
        **dict.fromkeys(["amp=true", "amp=True", "amp=1", "batch size>=32", "params.`batch size`=32.0"], "a"),
        **dict.fromkeys(["amp=false", "lr=0.001", "loss=nan", "val/loss<0.5", "val/loss.best=0.6"], "b"),
        **dict.fromkeys(
            ["betas=[0.9, 0.95]", "betas=(0.9,0.95)", "'a<b'=1", "name=lr=0.001", "project=p"], "b"
        ),
        **dict.fromkeys(["tag=base", "group=g", "name=trial-*", "summary.lr=0", "loss=mse"], "a"),
        **dict.fromkeys(
            ["name=7", "name='trial-*'", f"seed={2**60}", "opt.name=Adam", "started<2020-01-01"], ""
        ),
        **dict.fromkeys(["amp=none", "tag!=big"], "cd"),
        **dict.fromkeys(["status=failed", "params.name=resnet", "step=none"], "d"),
        **dict.fromkeys(["loss<1", "loss>-inf"], "ac"),
        **dict.fromkeys(["name=007", f"seed={2**60 + 1}"], "c"),
        "lr!=0.1 ": "bcd",
        "mix>1": "b",
        "opt.name=__import__('os').abort()": "",
    }
    assert {text: ids(root, where=text) for text in expected} == expected
    assert ids(root, where=["tag=big", "lr<0.01"]) == "b"


def test_numbers_sort_first_and_what_is_missing_last(root):
    expected = {"lr": "bcad", "-lr": "acbd", "loss": "cabd", "-loss": "acbd", "mix": "bcad", "-mix": "bacd"}
    expected |= {"status,-lr": "dacb", "-a,b": "cabd"}
    assert {key: ids(root, sort=key) for key in expected} == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"where": "val_loss<1"}, "Did you mean 'val/loss'"),
        ({"sort": "-LR"}, "Did you mean 'lr'"),
        ({"columns": "metrics.loss"}, "Did you mean .*'loss'"),
        ({"columns": "zz*"}, "There are id, .* amp"),
        ({"where": "lr"}, "In a shell it needs those quotes"),
        ({"where": "lr=>1"}, "is no condition"),
        ({"where": "lr<"}, "has no value"),
        ({"where": "lr<0,01"}, "needs a number"),
        ({"where": "amp=true and lr<1"}, "give each by itself"),
        ({"where": "0.001<lr<0.01"}, "give each by itself"),
        ({"where": "status=done"}, "choose from running, finished"),
        ({"where": "started>yesterday"}, "such as 2026-12-24"),
        ({"where": {"lr": 0.1}}, "a string or a list of strings"),
    ],
)
def test_a_mistake_is_named_with_its_cure(root, options, words):
    with pytest.raises(TrackerError, match=words):
        search_runs(root, **options)


def test_a_condition_is_not_taken_for_a_folder():
    with pytest.raises(TrackerError, match="where='lr<1'"):
        search_runs("lr<1")
    assert search_runs(where="lr<1") == []


def test_a_name_with_two_meanings_is_explained_once(root, capsys):
    search_runs(root, where=["lr>0", "lr<1"], sort="lr")
    assert (
        capsys.readouterr().err == "ranktrack: 'lr' is read as params.lr. For the other, write summary.lr\n"
    )


def test_pandas_takes_the_rows_as_they_are(root):
    frame = pd.DataFrame(search_runs(root)).set_index("id")
    assert (frame["summary.loss"].dtype, frame["summary.loss"].idxmin()) == (float, "c")
    assert frame.loc["a", ["params.lr", "summary.lr", "tags"]].tolist() == [0.1, 0.0, ["base", "big"]]
    assert read_run(frame.loc["b", "dir"]).id == "b"
    assert search_runs(root, where="id=b", columns=["batch size, val/*", "step"]) == [
        {"id": "b", "batch size": None, "val/loss": 0.2, "val/loss.best": 0.6, "step": 1}
    ]


def test_odd_texts_are_no_numbers():
    assert {query.as_number(text) for text in ("1_", "9" * 5000, "", "e5", "0x1", True)} == {None}


def logged(folder):
    (row,) = search_runs(folder.parent, where=f"dir={folder}")
    return {name: value for name, value in row.items() if "." in name and value is not None}


def expected(folder):
    run = read_run(folder)
    found = {f"params.{k}": v for k, v in run.params.items()} | {
        f"summary.{k}": v for k, v in run.summary.items()
    }
    return {name: value for name, value in sorted(found.items()) if value is not None}


def test_the_writer_leaves_a_synopsis_so_that_no_journal_is_read():
    folder = record("a", params={"lr": 0.1})
    before = expected(folder)
    journal = folder / JOURNAL
    journal.write_bytes(bytes(journal.stat().st_size))
    assert logged(folder) == before


def test_released_runs_get_a_synopsis_once_and_a_folder_that_takes_none_is_read():
    for source in DATA.glob("format-*"):
        folder = Path(shutil.copytree(source, Path("runs", source.name))).absolute()
        (folder / ".synopsis.new").mkdir()  # as good as read-only, also for root
        assert repr(logged(folder)) == repr(expected(folder))
        (folder / ".synopsis.new").rmdir()
        logged(folder)
        made = (folder / SYNOPSIS).stat()
        assert repr(logged(folder)) == repr(expected(folder))
        assert (folder / SYNOPSIS).stat().st_ino == made.st_ino
    assert len(search_runs()) >= 4


def test_a_damaged_or_outdated_synopsis_is_made_again():
    folder = record("a", params={"opt": "adam"})
    path = folder / SYNOPSIS
    old = path.read_bytes()
    record("a", {"loss": [(1, 0.125)]})
    for data in (old, b"", path.read_bytes().replace(b"adam", b"edam")):
        path.write_bytes(data)
        assert logged(folder) == expected(folder)
        assert logged(folder)["summary.loss"] == 0.125


def test_the_last_step_is_that_of_training_and_follows_a_resume():
    record("a", {"loss": [(300, 1.0)], own("time/data"): [(900, 1.0)], own("system/x"): [(900, 1.0)]})
    assert search_runs()[0]["last_step"] == 300
    record("a", {"loss": [(120, 1.0)]})
    assert search_runs()[0]["last_step"] == 120


def test_abandoned_points_do_not_count_and_a_fork_names_its_parent():
    with make_tracker(run_id="a", console="off") as tracker:
        tracker.define_metric("loss", best="min")
        for step in (100, 300):
            tracker.log_metrics({"loss": 1 / step}, step)
    with make_tracker(run_id="a", console="off") as tracker:
        tracker.rewind(100)
    record("b", {}, fork="a@100")
    assert ids(None, where=["step=100", "loss=0.01", "loss.best=0.01"]) == "ab"
    assert ids(None, where="parent=a@*") == "b"


def test_a_long_run_may_lag_only_while_its_writer_lives(tmp_path):
    journal = Journal(tmp_path / "a")
    folder = journal.commit(block({"loss": range(10_000)}))
    run = summary.load(folder)
    assert summary.load_synopsis(folder, run, print).last_step == 9999
    journal.commit(block({"loss": [1]}, [10_000]))
    lock = Lock(folder / WRITER_LOCK)
    assert lock.acquire()
    assert summary.load_synopsis(folder, run, print).last_step == 9999
    lock.close()
    run = replace(run, updated=0.0)
    assert summary.load_synopsis(folder, run, print).last_step == 10_000


@pytest.mark.slow
def test_the_writer_keeps_the_synopsis_fresh(monkeypatch):
    monkeypatch.setattr(timeouts, "JOURNAL_SYNOPSIS_INTERVAL", 0)
    with make_tracker(console="off") as tracker:
        for step in (5, 6):
            tracker.log_metrics({"loss": 1.0}, step)
            tracker.flush()
            until(
                lambda step=step: (
                    (found := summary._saved_synopsis(tracker.run_dir)) and found.last_step == step
                )
            )


@pytest.mark.slow
def test_a_killed_run_has_its_last_values(jobs):
    job = start_live(jobs)
    assert ids(None, where=["status=running", "loss=7.25"]) == "live"
    job.process.kill()
    job.wait(check=False)
    assert ids(None, where=["status=failed", "loss=7.25", "step=0"]) == "live"
