"""What `show` makes of resumes, rewinds and forks."""

import json
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from ranktrack import make_tracker
from ranktrack._cli import curves
from ranktrack._cli.render.charts import Charts
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.read import scanning
from ranktrack._model.entries import DefinitionEntry, RewindEntry
from tests.cli.incidents import build, finding
from tests.cli.runs import record, row
from tests.journal.storages import Journal, block


def attempt(steps, loss, rewind=None):
    with make_tracker(run_id="a", console="off") as tracker:
        if rewind is not None:
            tracker.rewind(rewind)
        for step in steps:
            tracker.log_metrics({"loss": loss(step), **({"overfit": 1} if step > 20 else {})}, step)
            tracker.log_table("samples", {"loss": loss(step)}, step)
            tracker.log_histogram("losses", loss(step), step)
    return tracker.run_dir


def spans(folder, x=None):
    lines = curves.polylines(RunDetails(folder).replay, "loss", x)
    return [(line.xs[0], line.xs[-1], line.is_abandoned) for line in lines]


def test_no_line_joins_two_attempts_or_goes_back():
    for steps in ([0, 1, 2], [3, 4], [1, 2, 0, 1]):
        folder = record("a", {"loss": [(step, 1.0) for step in steps]})
    assert spans(folder) == [(0, 2, False), (3, 4, False), (1, 2, False), (0, 1, False)]


@pytest.mark.slow
def test_after_a_rewind_all_follows_the_surviving_line(cli, monkeypatch):
    attempt(range(31), lambda step: 40 - step)
    folder = attempt(range(11, 16), lambda step: 24 + step % 14, rewind=10)
    assert spans(folder) == [(0, 10, False), (11, 30, True), (11, 15, False)]
    output = cli("show", "a", "--plot", "a.svg").stdout
    assert row(output, "loss") == ["loss", "25", "15", "24", "40", "24", "14"]
    assert (row(output, "samples"), row(output, "losses")[:4]) == (
        ["samples", "16", "15"],
        ["losses", "15", "1", "25"],
    )
    assert "overfit" not in output
    assert "..." in output
    assert "loss (faint: abandoned)" in output
    assert "..." in cli("compare", "a", "a").stdout
    assert Path("a.svg").read_text().count("stroke-opacity: 0.25; stroke-linecap") == 1

    console = Console(force_terminal=True, color_system="256", width=80)
    drawn = console.render(Charts({"loss": {0: RunDetails(folder).curves(["loss"])["loss"]}}))
    colours = {part.style.color.number for part in drawn if part.style and part.style.color}
    assert colours == {6, 8}

    shown = json.loads(cli("show", "a", "--json").stdout)
    assert sum(shown["wall_time"].values()) == pytest.approx(shown["duration"], abs=1e-5)
    assert shown["wall_time"]["restarts"] > 0
    assert shown["wall_time"]["abandoned"] > 0

    attempt([], float, rewind=12)
    rows = json.loads(cli("show", "a", "--table", "samples", "--rows", 3, "--json").stdout)
    assert [(found["step"], found["loss"]) for found in rows] == [(10, 30), (11, 35), (12, 36)]
    assert row(cli("show", "a").stdout, "losses")[:4] == ["losses", "12", "1", "36"]
    with make_tracker(run_id="b", fork="a@11", console="off") as fork:
        fork.log_table("samples", {"loss": 1}, 12)
    output = cli("show", "b").stdout
    assert "forked from a@11" in output
    assert (row(output, "loss")[1:3], row(output, "samples")) == (["35", "11"], ["samples", "13", "12"])
    assert json.loads(cli("show", "b", "--json").stdout)["wall_time"]["restarts"] == 0
    monkeypatch.setattr(scanning, "NEARBY", 100)
    assert "count abandoned ones too" in cli("show", "a").stdout


def test_a_tables_step_is_its_highest_with_or_without_a_rewind(cli):
    for steps in ([5, 2], []):
        with make_tracker(run_id="a", console="off") as tracker:
            tracker.rewind(9)
            for step in steps:
                tracker.log_table("samples", {"loss": 1}, step)
        assert row(cli("show", "a").stdout, "samples") == ["samples", "2", "5"]


@pytest.mark.parametrize("count", [3000, 300_000])
def test_a_long_curve_is_cut_at_the_rewind_and_keeps_its_own_axis(tmp_path, count):
    steps = np.arange(count)
    cut = count // 3
    journal = Journal(tmp_path)
    journal.commit(block({"loss": -steps, "tokens": steps}))
    journal.start()
    journal.add(RewindEntry(cut, 0.0))
    journal.add(DefinitionEntry("loss", "tokens", None, 0.0))
    later = steps[cut + 1 : 2 * cut + 1]
    journal.commit(block({"loss": -later}, later), block({"tokens": 2 * later[1:]}, later[1:]))
    assert spans(tmp_path) == [(0, cut, False), (cut + 1, count - 1, True), (cut + 1, 2 * cut, False)]
    assert spans(tmp_path, "tokens") == [(0, cut, False), (cut + 1, count - 1, True), (cut, 4 * cut, False)]


def test_a_forks_parent_is_named_and_a_stall_is_counted(cli):
    build("a", [finding(resolved=True)], status="finished", parent=("base", 100))
    assert "forked from base@100, started" in cli("show", "a").stdout
    shown = json.loads(cli("show", "a", "--json").stdout)
    assert shown["parent"] == ["base", 100]
    parts = {"training": shown["duration"] - 12, "stalls": 12, "restarts": 0, "abandoned": 0}
    assert shown["wall_time"] == pytest.approx(parts)
