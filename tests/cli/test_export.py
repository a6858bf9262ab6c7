import csv
import io
import json
import math
import time

import pandas as pd
import pytest

from ranktrack import read_run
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
