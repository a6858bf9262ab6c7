"""What `show` makes of tables, histograms, media, annotations and definitions."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from ranktrack import make_tracker, read_run
from ranktrack._cli import curves
from ranktrack._cli.render import sections
from ranktrack._cli.runs import RunDetails
from ranktrack._journal import lines
from ranktrack._journal.read import scanning
from ranktrack._journal.read.replay import Replay
from ranktrack._model import buckets
from ranktrack._model.entries import ConsoleEntry, DefinitionEntry, HistogramEntry, RowsEntry
from tests.cli.runs import LOSSES, row
from tests.journal.storages import Journal, block


def histogram(key, step, values, id=0):
    return HistogramEntry(key, step, buckets.of_values(np.array(values, float)).encoded(), 0.0, id=id)


def test_it_shows_every_kind(cli):
    Path("clip.html").write_text("<p>")
    with make_tracker(run_id="a", group="seeds", notes="A first try") as tracker:
        for step in range(12):
            tracker.log_table("samples", {"text": ["Yes.", "No."], "reward": [step / 3, math.nan]}, step)
            tracker.log_histogram("returns", [step, 100, 200, math.inf], step)
        tracker.log_media("clip", "clip.html")
        tracker.log_artifact("s3://bucket/step-100", "weights", copy=False)
        tracker.annotate(summary={"test": {"acc": 0.93123456}, "worst": math.inf})
    output = cli("show", "a").stdout
    assert "group seeds\nA first try\n" in output
    assert row(output, "test/acc=0.9312") == ["test/acc=0.9312", "worst=inf"]
    assert row(output, "samples") == ["samples", "24", "11"]
    assert " ".join(row(output, "returns")[:10]) == "returns (1 NaN or inf) 11 3 11 100 200"
    assert Path("runs/a", row(output, "media")[2]).read_text() == "<p>"
    assert row(output, "reference") == ["reference", "weights", "s3://bucket/step-100"]
    assert "samples" not in cli("show", "a", "-m", "ret*").stdout

    shown = json.loads(cli("show", "a", "--json").stdout, parse_constant=pytest.fail)
    assert (shown["group"], shown["notes"]) == ("seeds", "A first try")
    assert shown["annotated"] == {"test/acc": 0.93123456, "worst": "Infinity"}
    assert shown["tables"] == {"samples": {"rows": 24, "last_step": 11, "with_abandoned": False}}
    assert shown["histograms"] == {"returns": {"last_step": 11, "with_abandoned": False}}
    assert shown["references"] == {"weights": "s3://bucket/step-100"}
    assert Path(shown["media"]["clip"]) == read_run(tracker.run_dir).media["clip"][0][1]


def test_a_tables_latest_rows_are_a_grid_or_else_paragraphs(cli):
    with make_tracker(run_id="a") as tracker:
        for step in range(12):
            tracker.log_table("short", {"text": ["Yes.", "No."], "reward": [step / 3, math.nan]}, step)
        tracker.log_table("short", {"ids": [[1, 2]]}, 11)
        tracker.log_table("long", {"completion": ["One.\n  Two. " + "word " * 30, "x" * 100_000]})
    grid = cli("show", "a", "--table", "short").stdout
    assert "the last 10 of 25 rows" in grid
    assert row(grid, "step") == ["step", "rank", "text", "reward", "ids"]
    assert row(grid, "11") == ["11", "0", "Yes.", "3.667"]
    assert json.loads(cli("show", "a", "--table", "short", "--rows", 2, "--json").stdout) == [
        {"step": 11, "rank": 0, "text": "No.", "reward": "NaN"},
        {"step": 11, "rank": 0, "ids": [1, 2]},
    ]
    paragraphs = cli("show", "a", "--table", "long").stdout
    assert "step 0, rank 0\ncompletion  One.\n              Two. word" in paragraphs
    assert paragraphs.count("word") == 30
    assert "--json has all 100,000 characters" in paragraphs
    assert (
        "no table 'x'. Among those logged: long, short" in cli("show", "a", "--table", "x", status=1).stderr
    )
    assert "--rows needs --table" in cli("show", "a", "--rows", 3, status=2).stderr
    assert "leave out" in cli("show", "a", "--table", "long", "-f", status=2).stderr


def test_reading_backwards_gives_each_entry_once_whatever_its_size(tmp_path):
    journal = Journal(tmp_path)
    for size in [*np.random.default_rng(0).choice([1, 90, 8000, 70_000], 300), 9 << 20, 1]:
        journal.add(ConsoleEntry("stdout", "x" * size, 0.0))
    found = [entry for entry, _ in scanning.backwards(Replay(tmp_path).advance(), with_points=False)]
    assert found[::-1] == [entry for entry, _, _ in lines.read(tmp_path)]


def test_the_latest_rows_and_histograms_are_those_of_all_ranks(tmp_path):
    journal = Journal(tmp_path)
    for rank in (1, 0):
        for step in range(5):
            journal.add(RowsEntry("t", step, [{"n": 0}, {"n": 1}], 0.0, rank, 10 * (1 - rank) + 2 * step))
    for step, values, id in [(4, [1], 0), (4, [1, 2], 0), (4, [3], 1), (3, [9], 2)]:
        journal.add(histogram("h", step, values, id))
    replay = Replay(tmp_path).advance()
    run = read_run(tmp_path)
    for count in (1, 5, 99):
        assert scanning.last_rows(replay, "t", count) == run.tables["t"][-count:]
    assert scanning.last_histograms(replay, ["h"], math.inf) == {"h": run.histograms["h"][-1]}


def test_only_a_histogram_that_is_asked_for_is_sought_far_back(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "NEARBY", 10_000)
    journal = Journal(tmp_path / "a")
    journal.add(histogram("old", 1, [4, 4]))
    for _ in range(100):
        journal.add(ConsoleEntry("stdout", "x" * 1000, 0.0))
    journal.add(histogram("new", 2, [math.nan]))
    output = cli("show", "a").stdout
    assert (row(output, "old"), row(output, "new")[5:]) == (["old", "1"], ["2", "0", "-", "-", "-"])
    assert "when chosen with --metric" in output
    assert row(cli("show", "a", "-m", "old").stdout, "old") == ["old", "1", "2", "4", "4", "4", "█"]


@pytest.mark.parametrize(
    ("values", "shape"),
    [
        (np.linspace(100, 101, 4000), "████"),
        ([0] * 1000 + [10], "█  ▁"),
        ([-1.7e308, 1.7e308], "█  █"),
        ([-3, 0, 0, 3], "▄ █▄"),
        ([7], "  █ "),
    ],
)
def test_a_histograms_shape(values, shape):
    assert sections.sparkline(buckets.of_values(np.array(values, float)).histogram(), 4) == shape


def test_a_defined_best_replaces_the_guess(cli):
    with make_tracker(run_id="a") as tracker:
        tracker.define_metric("loss", best="max")
        tracker.define_metric("k?", best="min")
        for step, value in LOSSES:
            tracker.log_metrics({"loss": value, "kl": value}, step)
    output = cli("show", "a").stdout
    assert (row(output, "loss")[-2:], row(output, "kl")[-2:]) == (["3", "0"], ["1", "1"])


@pytest.mark.slow
def test_a_key_is_drawn_against_its_x_axis(cli, tmp_path):
    for name, x in (("a", "epoch"), ("b", "never")):
        journal = Journal(tmp_path / name)
        journal.commit(block({"epoch": [0.25, math.nan, 0.75]}, [10, 20, 30]))
        journal.commit(block({"loss": [5, 4, 3, 2]}, [5, 10, 25, 31]))
        journal.add(DefinitionEntry("*", x, None, 0.0))
    a, b = (RunDetails(tmp_path / name).curves(["loss"])["loss"] for name in "ab")
    x, [(_, line)] = curves.drawing({0: a})
    assert (x, line.xs.tolist(), line.values.tolist()) == ("epoch", [0.25, 0.25, 0.75], [4, 3, 2])
    assert curves.drawing({0: b}).x is curves.drawing({0: a, 1: b}).x is None
    output = cli("show", "a", "--plot", "a.svg").stdout
    assert "loss by epoch" in output
    assert row(output, "0.3") == ["0.3", "0.4", "0.5", "0.6", "0.7"]
    assert "epoch" in ElementTree.parse("a.svg").getroot().itertext()
    shown = json.loads(cli("show", "a", "--json").stdout)["metrics"]
    assert (shown["loss"]["x"], shown["epoch"]["x"]) == ("epoch", None)


def test_extreme_x_axes_are_drawn(cli, tmp_path):
    axes = {"huge": [-1.7e308, 1.7e308], "tiny": [0, 5e-324], "flat": [1, 1], "close": [1e15, 1e15 + 1]}
    journal = Journal(tmp_path / "a")
    journal.commit(block(axes | {f"{name}/loss": [1, 2] for name in axes}))
    for name in axes:
        journal.add(DefinitionEntry(f"{name}/*", name, None, 0.0))
    assert cli("show", "a").stdout.count("loss by") == 4


def test_it_shows_versions_and_inputs_of_the_training_and_of_a_role(cli):
    with make_tracker(run_id="a") as tracker:
        for step in range(3):
            Path("model").write_text(str(step))
            tracker.log_artifact("model", step=step, aliases=["best"] if step == 1 else [])
    with make_tracker(attach="a", role="eval") as tracker:
        best = tracker.use_artifact("a", "model", "best")
        tracker.log_artifact(best, "export", aliases="shipped")
        tracker.log_artifact(best, "model")
    run = read_run("runs/a")
    assert [run.artifact(name).read_text() for name in ("model", "eval/model", "export")] == ["2", "1", "1"]
    assert run.inputs == [("a", "model", "v1")]
    shown = " ".join(cli("show", "a").output.split())
    assert "model v2 at step 2 (latest), v1 at step 1 (best), 3 in all" in shown
    assert "export v0 (latest, shipped)" in shown
    assert "input model:v1 from a" in shown
    versions = json.loads(cli("show", "a", "--json").output)["versions"]["model"]
    assert [version["aliases"] for version in versions] == [[], ["best"], ["latest"]]

    assert "gone" not in shown
    best.unlink()
    shown = " ".join(cli("show", "a").output.split())
    assert "v2 at step 2 (latest), v1 at step 1 (best; its copy is gone)" in shown
