import json
import math
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest
from rich.text import Text

from ranktrack import make_tracker
from tests.cli.runs import LOSSES, TERMINAL, has_curve, own, record, row, start_live
from tests.support.jobs import until

HOSTILE = "_[red]:smile:$\\frac{$<b>\x1b]0;x\x07\x9b2J\r\n\u202e"
SPELT = r"_[red]:smile:$\frac{$<b>\x1b]0;x\x07\x9b2J\r\n\u202e"


def test_it_shows_params_last_and_best_values_curves_and_files(cli):
    Path("model.pt").write_text("weights")
    with make_tracker(run_id="a", params={"opt": {"lr": 0.01}}) as tracker:
        for step, value in LOSSES:
            tracker.log_metrics({"loss": value, "accuracy": value / 10, "lr": value}, step)
        tracker.log_artifact("model.pt")
        tracker.log_image("digits", np.zeros((4, 4)))
    output = cli("show", "a").stdout
    assert "opt.lr=0.01" in output
    assert row(output, "loss") == ["loss", "2", "2", "1", "3", "1", "1"]
    assert row(output, "accuracy")[-2:] == ["0.3", "0"]
    assert row(output, "lr")[-2:] == ["-", "-"]
    assert has_curve(output)
    assert Path(row(output, "folder")[1], row(output, "artifact")[2]).read_text() == "weights"
    assert row(output, "image")[1] == "digits"
    assert "\x1b" not in output


def test_its_json_is_strict_and_has_the_documented_fields(cli):
    record("a", {"loss": [(0, 1.0), (1, math.inf), (2, math.nan)]}, params={"lr": 1})
    shown = json.loads(cli("show", "a", "--json").stdout, parse_constant=pytest.fail)
    (listed,) = json.loads(cli("ls", "--json").stdout)
    extra = {
        "params",
        "provenance",
        "metrics",
        "artifacts",
        "images",
        "links",
        "cause",
        "suspect",
        "findings",
        *("media", "references", "tables", "histograms", "group", "notes", "annotated"),
        *("parent", "wall_time", "goodput", "attempts", "roles", "versions", "inputs"),
    }
    assert shown.keys() == listed.keys() | extra
    assert shown["params"] == {"lr": 1}
    assert shown["metrics"]["loss"] == {
        "count": 3,
        "x": None,
        "last": {"step": 2, "value": "NaN"},
        "min": {"step": 0, "value": 1.0},
        "max": {"step": 1, "value": "Infinity"},
        "best": {"step": 0, "value": 1.0},
    }


@pytest.mark.parametrize("columns", [50, 80, 160])
def test_nothing_is_wider_than_the_terminal(cli, monkeypatch, columns):
    record("a", dict.fromkeys(["loss", "k" * 300, "损失", "x", "y"], LOSSES), params={"p" * 200: "v" * 100})
    monkeypatch.setenv("COLUMNS", str(columns))
    for words in (["show", "a"], ["compare", "a", "a"]):
        assert max(Text(line).cell_len for line in cli(*words).stdout.splitlines()) <= columns


def test_system_series_appear_only_when_asked_for(cli):
    record("a", {"loss": LOSSES, own("system/cpu_percent"): LOSSES})
    assert "system/" not in cli("show", "a").stdout
    chosen = cli("show", "a", "-m", "system/*").stdout
    assert "system/cpu_percent" in chosen
    assert "loss" not in chosen
    assert (
        "no metric matches 'los'. Among those logged: loss" in cli("show", "a", "-m", "los", status=1).stderr
    )


def test_phases_do_not_crowd_out_the_users_metrics(cli):
    record("a", {"val/x": LOSSES, **{own(f"time/loss{index}"): LOSSES for index in range(60)}})
    table, _, charts = cli("show", "a").stdout.partition("and 11 more")
    assert table.index("val/x") < table.index("time/loss0")
    assert "val/x" in charts
    assert "time/" not in charts
    assert has_curve(cli("show", "a", "-m", "time/loss1").stdout)


def test_a_long_list_of_metrics_is_cut_visibly(cli):
    record("a", {f"key{index}": LOSSES for index in range(60)})
    assert "and 10 more" in cli("show", "a").stdout


@pytest.mark.slow
def test_extreme_values_are_drawn(cli):
    cases = {
        "nan": [(0, math.nan), (1, math.nan)],
        "huge": [(0, 1.7e308), (1, -1.7e308), (2, math.inf)],
        "tiny": [(0, 5e-324), (1, 0.0)],
        "flat": [(-5, 1.0), (2**52, 1.0)],
        "close": [(7, 1.0), (8, 1.0000001)],
        "single": [(3, 1.0)],
    }
    record("a", cases)
    output = cli("show", "a", "-m", "*", "--plot", "a.png").stdout
    assert "nan (2 NaN or inf)" in output
    assert "1.0000001┤" in output
    assert PIL.Image.open("a.png").format == "PNG"


@pytest.mark.slow
def test_users_text_stays_text_in_terminals_and_pictures(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    with make_tracker(
        run_id="a",
        name=HOSTILE,
        project=HOSTILE,
        tags=[HOSTILE],
        params={HOSTILE: HOSTILE},
        group=HOSTILE,
        notes=HOSTILE,
    ) as run:
        run.define_metric("loss", x=HOSTILE)
        run.log_metrics({HOSTILE: 1, "loss": 1})
        run.log_metrics({HOSTILE: 2, "loss": 2})
        run.log_table(HOSTILE, {"a": 1})
        run.log_table("short", {HOSTILE: [HOSTILE, [HOSTILE]]})
        run.log_table("long", {HOSTILE: HOSTILE * 20})
        run.log_histogram(HOSTILE, [1])
        run.log_artifact(f"s3://{HOSTILE}", "weights", copy=False)
        run.annotate(summary={HOSTILE: HOSTILE})
        print(HOSTILE.replace("\r\n", ""))
    record("b")
    shows = (f"show a --{option}" for option in ("plot a.svg", "console", "table short", "table long"))
    for command in ("ls", *shows, "compare a b", "export a"):
        output = cli(*command.split()).stdout
        assert "[red]:smile:" in output
        assert not set("\x1b\x07\x9b\r\u202e") & set(output)
    texts = list(ElementTree.parse("a.svg").getroot().itertext())
    assert SPELT in texts
    assert f"a  {SPELT}" in texts


def test_a_plot_that_cannot_be_made_is_explained(cli):
    record("empty", {})
    assert "no metrics" in cli("show", "empty").stdout
    assert ".png or .svg" in cli("show", "empty", "--plot", "a.gif", status=2).stderr
    assert "no metrics to plot" in cli("show", "empty", "--plot", "a.png", status=1).stderr
    assert "leave out" in cli("show", "empty", "--console", "--json", status=2).stderr


def test_a_damaged_line_is_named_and_the_rest_is_shown(cli):
    journal = record("a") / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b"\n", b"\ngarbage\n", 1) + b'{"crc":"torn')
    result = cli("show", "a")
    assert "skipped a damaged line" in result.stderr
    assert row(result.stdout, "loss")[1] == "2"


@pytest.mark.slow
def test_a_failed_run_ends_with_the_rank_and_its_traceback(cli, ranks):
    def work(rank):
        with make_tracker(run_id="a") as tracker:
            tracker.log_metrics({"loss": rank})
            tracker.all_reduce()
            if rank == 1:
                raise ValueError("a [bold]bad batch")

    ranks.start(work).exit_codes()
    output = cli("show", "a").stdout
    assert "2 ranks" in output
    assert "failed first: it ended with an error" in output
    assert "RANK 1 REPORTED\nTraceback" in output
    assert output.endswith("ValueError: a [bold]bad batch\n")
    assert json.loads(cli("show", "a", "--json").stdout)["cause"]["rank"] == 1
    assert "[rank 1] ValueError" in cli("show", "a", "--console").stdout


@pytest.mark.slow
def test_follow_stays_until_the_run_ends(jobs):
    start_live(jobs)
    screen, left = (jobs.start("ranktrack", "show", "live", "--follow", env=TERMINAL) for _ in range(2))
    log = jobs.start(sys.executable, "-m", "ranktrack", "show", "live", "--follow", "--console")
    as_json = jobs.start("ranktrack", "show", "live", "--follow", "--json")
    until(lambda: "7.25" in screen.output and "7.25" in left.output and "early words" in log.output)
    assert "running" in screen.output

    left.process.send_signal(signal.SIGINT)
    assert left.wait(check=False).returncode == 130
    assert "Traceback" not in left.output

    Path("go").touch()
    final = screen.wait().output.rpartition("\x1b[?1049l")[2]  # after it has left the alternate screen
    assert "finished" in final
    assert "3.125" in final
    assert log.wait().output == "early words\nlate words\n"
    assert json.loads(as_json.wait().output)["status"] == "finished"
