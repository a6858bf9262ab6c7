"""What is written into the page, without a browser."""

import json
import math
import re
import shutil
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from ranktrack import make_tracker, read_run
from ranktrack._cli.report import thinning
from ranktrack._journal.diagnosis_files import RankSnapshot
from ranktrack._journal.layout import RANKS
from ranktrack._journal.read import series
from ranktrack._journal.read.replay import Replay
from ranktrack._model.entries import CodeEntry, CodeFile
from tests.cli import incidents
from tests.cli.histories import History, cause
from tests.cli.runs import record
from tests.journal.storages import Journal, block


def written(cli, *runs):
    """Returns the page without its scripts, and its data."""
    page = Path(cli("report", *runs).stdout.strip()).read_text()
    text, _, scripts = page.partition('<script type="application/json" id="data">')
    return text, json.loads(scripts.partition("</script>")[0])


def test_thinning_keeps_logged_points_with_every_spike_and_nan(monkeypatch):
    monkeypatch.setattr(series, "BATCH", 700)
    columns = {key: np.random.default_rng(0).normal(size=20_000) for key in "ab"}
    odd = {333: 90.0, 334: -80.0, 335: math.inf, 9000: math.nan, 19_000: 70.0}
    columns["b"][list(odd)] = list(odd.values())
    replay = Replay(Journal(Path("a")).commit(block(columns), block({"short": [1.0, 2.0, 3.0]}))).advance()
    parts = dict(thinning.thinned_parts(replay, ["a", "short", "b"], most=100))
    assert parts.pop("short").values.tolist() == [1.0, 2.0, 3.0]
    assert {0, *odd, 19_999} <= set(parts["b"].steps.tolist())
    for key, part in parts.items():
        assert 100 <= len(part.steps) < 150
        np.testing.assert_array_equal(part.values, columns[key][part.steps])
        for bucket in columns[key].reshape(50, -1):
            finite = bucket[np.isfinite(bucket)]
            assert {finite.min(), finite.max()} <= set(part.values.tolist())


def test_the_page_says_how_many_keys_it_left_out(cli, monkeypatch):
    monkeypatch.setattr(thinning, "_MOST_CURVES", 2)
    record("a", {key: [(0, 1.0)] for key in ("a", "b", "c", "z/loss")}, system_metrics=False)
    text, data = written(cli, "a")
    assert [curve["key"] for curve in data["curves"]["keys"]] == ["z/loss", "a"]
    assert "Left out: 2 more keys" in text


def test_rewound_points_and_an_own_axis_are_told_apart(cli):
    record("a", {"loss": [(step, 9.0) for step in range(4)], "epoch": [(0, 0.0), (2, 1.0)]})
    with make_tracker(run_id="a", console="off") as tracker:
        tracker.define_metric("loss", x="epoch")
        tracker.rewind(1)
        tracker.log_metrics({"loss": 5.0, "epoch": 0.5}, 2)
    _, data = written(cli, "a")
    (loss,) = data["curves"]["keys"][0]["runs"]
    assert [(line["steps"], line["xs"], line["isAbandoned"]) for line in loss["lines"]] == [
        ([0, 1], [0, 0], False),
        ([2, 3], [1, 1], True),
        ([2], [0.5], False),
    ]


@pytest.mark.parametrize("name", ["format-1", "format-1-killed", "format-2"])
def test_an_older_format_gives_a_page_with_its_curves(cli, name):
    shutil.copytree(Path(__file__).parents[2] / "data" / name, name)
    text, data = written(cli, name)
    run = read_run(name)
    assert f'class="status {run.status}"' in text
    shown = {curve["key"]: curve["runs"][0]["count"] for curve in data["curves"]["keys"]}
    assert shown.items() >= {key: len(points) for key, points in run.metrics.items()}.items()
    assert ('id="map"' in text) == bool(data["map"])


def test_the_policy_allows_no_network_and_no_other_script(cli):
    record("a", {})
    assert cli("report", "a", "-o", "b.html").stdout == f"{Path('b.html').absolute()}\n"
    policy = re.search('Content-Security-Policy" content="(.*?)"', Path("b.html").read_text())[1]
    sources = {
        source for rule in policy.split("; ") for source in rule.split()[1:] if "sha256-" not in source
    }
    assert policy.startswith("default-src 'none'")
    assert sources == {"'none'", "'unsafe-inline'", "data:", "blob:"}
    assert "unsafe" not in re.search("script-src[^;]*", policy)[0]


def test_without_the_extra_it_says_what_to_install(cli, monkeypatch):
    record("a", {})
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert "pip install plotly jinja2" in cli("report", "a", status=1).stderr


def test_a_straggler_is_not_called_the_suspect_of_an_ending_that_blames_nobody(cli):
    states = [incidents.state(rank) for rank in range(4)]
    text, data = written(cli, incidents.build("a", [incidents.finding("straggler", (3,))], states, "killed"))
    assert "straggler: rank 3" in text
    assert "Suspect:" not in text
    assert [row["isSuspect"] for row in data["map"]["rows"]] == [False] * 4


def test_a_failed_rank_is_shown_where_it_ended_as_in_why(cli):
    folder = History().attempt(0, 61, cause(50, 2, where="train.py:7 in step")).folder
    states = [
        incidents.state(rank, incidents.READING if rank == 2 else incidents.WAITING) for rank in range(4)
    ]
    (folder / RANKS).write_bytes(msgspec.json.encode(RankSnapshot(48, 4, states)))
    for text in (written(cli, "a")[0].partition('id="stacks"')[2], cli("why", "a").stdout):
        assert "train.py:7 in step" in text and incidents.WAITING[0] in text
        assert incidents.READING[0] not in text


def test_code_that_cannot_be_compared_is_not_called_equal(cli):
    for name in "ab":
        History(name).attempt(0, 5, CodeEntry(time=1.0, commit=name * 40))
    assert "From a to b: cannot be compared" in written(cli, "a", "b")[0]


def test_a_roles_earlier_failure_and_a_copy_that_is_gone_are_told(cli):
    Path("model.pt").write_text("weights")
    with make_tracker(run_id="a", console="off", system_metrics=False) as tracker:
        tracker.log_params({"limit": None})
        tracker.log_artifact("model.pt", step=10)
    shutil.rmtree("runs/a/files")
    History("b").attempt(0, 9, cause(8)).attempt(20, 30)
    shutil.copytree("runs/b", "runs/a/attached/rollout.2")
    text, _ = written(cli, "a")
    assert "Attached: rollout.2 failed in attempt 1: exception" in text
    cells = "|".join(re.findall("<td[^>]*>(.*?)</td>", text))
    for row in ("rollout.2|finished|failed in attempt 1", "latest|the copy is gone", "limit|null"):
        assert row in cells


def test_a_live_run_is_shown_as_it_is_now(cli):
    with make_tracker(run_id="a", console="off", system_metrics=False) as tracker:
        tracker.log_metrics({"loss": 1.0}, 0)
        tracker.flush()
        text, data = written(cli, "a")
    assert 'class="status running"' in text
    assert "This is the run as it was on" in text
    assert data["curves"]["keys"][0]["runs"][0]["lines"][0]["values"] == [1.0]


def test_code_is_compared_between_attempts_and_between_runs(cli):
    def kept(text):
        return CodeEntry(time=1.0, commit="c" * 40, files=[CodeFile("model.py", "size = 0\n", text)])

    History("a").attempt(0, 5, kept("size = 1\n")).attempt(10, 15, kept("size = '<b>'\n"))
    History("b").attempt(0, 5, kept("size = 3\n"))

    def changed_lines(*runs):
        return re.findall(r'class="(?:added|removed)">(.size.*)</span>', written(cli, *runs)[0])

    hostile = "size = &#39;&lt;b&gt;&#39;"
    assert changed_lines("a") == ["-size = 1", f"+{hostile}", "-size = 0", f"+{hostile}"]
    assert changed_lines("a", "b") == [f"-{hostile}", "+size = 3"]


def test_roles_and_the_versions_of_checkpoints_are_listed(cli):
    Path("model.pt").write_text("weights")
    with make_tracker(run_id="a", console="off", system_metrics=False) as tracker:
        tracker.log_metrics({"loss": 1.0}, 0)
        tracker.log_artifact("model.pt", step=10, aliases="best")
        tracker.log_artifact("model.pt", step=20)
    with make_tracker(attach="a", role="judge", console="off", system_metrics=False) as tracker:
        tracker.log_metrics({"loss": 2.0}, 0)
        tracker.log_table("answers", [{"answer": "forty-two"}], 0)
    text, data = written(cli, "a")
    values = {curve["key"]: curve["runs"][0]["lines"][0]["values"] for curve in data["curves"]["keys"]}
    assert values == {"loss": [1.0], "judge/loss": [2.0]}
    cells = "|".join(re.findall("<td[^>]*>(.*?)</td>", text))
    for row in ("judge.1|finished", "model.pt|v1|20|latest", "model.pt|v0|10|best", "forty-two"):
        assert row in cells
