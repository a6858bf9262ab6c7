import csv
import io
import json
import math
import time

import pandas as pd
import pytest

from ranktrack import make_tracker, read_run
from tests.cli.runs import LOSSES, record


@pytest.mark.parametrize("form", ["csv", "json"])
def test_pandas_reads_the_points_that_read_run_gives(cli, form):
    began = time.time()
    odd = [(50, math.nan), (41, math.inf), (42, -math.inf), (50, 0.25)]
    record("a", {"loss": LOSSES, 'a,"b"\nc': odd, "system/x": LOSSES})
    folder = record("a", {"loss": [(1, 0.5)]})
    if form == "csv":
        frame = pd.read_csv(io.StringIO(cli("export", "a").stdout))
    else:
        frame = pd.read_json(io.StringIO(cli("export", "a", "--json").stdout))
    assert list(frame.columns) == ["key", "step", "value", "time"]
    expected = [[key, *pair] for key, pairs in sorted(read_run(folder).metrics.items()) for pair in pairs]
    assert repr(frame[["key", "step", "value"]].to_numpy().tolist()) == repr(expected)
    assert frame["time"].between(began - 1, time.time() + 1).all()


def test_values_keep_every_digit_and_the_json_is_strict(cli):
    record("a", {"x": [(0, 0.1 + 0.2), (1, math.nan)], "y": LOSSES})
    assert "x,0,0.30000000000000004," in cli("export", "a").stdout
    rows = json.loads(cli("export", "a", "--json", "-m", "x").stdout, parse_constant=pytest.fail)
    assert [row["value"] for row in rows] == [0.1 + 0.2, "NaN"]


def test_a_key_cannot_be_a_formula_and_no_two_merge(cli):
    keys = ["=1+1", "+x", "-x", "@x", "\t=x", " =x", "'=1+1"]
    record("a", {key: [(0, -1.0)] for key in keys})
    rows = list(csv.DictReader(io.StringIO(cli("export", "a").stdout)))
    assert [(row["key"], row["value"]) for row in rows] == [(f"'{key}", "-1.0") for key in sorted(keys)]


def test_a_run_without_points_gives_an_empty_table(cli):
    record("a", {})
    assert cli("export", "a").stdout == "key,step,value,time\n"
    assert json.loads(cli("export", "a", "--json").stdout) == []


def test_several_runs_get_a_column_for_their_ids(cli):
    record("a")
    record("b", {"acc": [(4, 0.5)]})
    for read, flags in ((pd.read_csv, ()), (pd.read_json, ("--json",))):
        frame = read(io.StringIO(cli("export", "a", "b", *flags).stdout))
        assert list(frame.columns) == ["run", "key", "step", "value", "time"]
        assert frame.iloc[:, :4].to_numpy().tolist() == [
            *(["a", "loss", *p] for p in LOSSES),
            ["b", "acc", 4, 0.5],
        ]
    assert cli("export", "a", "b", "-m", "acc").stdout.count("\n") == 2
    assert not cli("export", "a", "b", "-m", "nothing", status=1).stdout


def test_a_table_has_all_columns_of_its_rows_and_its_text_stays_text(cli):
    with make_tracker(run_id="a", console="off") as tracker:
        tracker.log_table("t", [{"text": '=a,"b"\nc', "run": -1}], 0)
        tracker.log_table("t", [{"=x": [1.0, math.inf]}], 1)
    record("b")
    assert list(csv.reader(io.StringIO(cli("export", "a", "--table", "t").stdout))) == [
        ["step", "rank", "text", "run", "'=x"],
        ["0", "0", '\'=a,"b"\nc', "-1", ""],
        ["1", "0", "", "", "[1.0, Infinity]"],
    ]
    assert json.loads(
        cli("export", "b", "a", "--table", "t", "--json").stdout, parse_constant=pytest.fail
    ) == [
        {"_run": "a", "step": 0, "rank": 0, "text": '=a,"b"\nc', "run": -1},
        {"_run": "a", "step": 1, "rank": 0, "=x": [1.0, "Infinity"]},
    ]
    assert "Those logged: t" in cli("export", "a", "--table", "u", status=1).stderr
