"""`show` and `export` stream the journal, and must still agree with `read_run`."""

import json
import math
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktrack import read_run
from ranktrack._cli import curves
from ranktrack._cli.report import Report
from ranktrack._journal import lines, sorting
from ranktrack._journal.points import entries
from ranktrack._model.blocks import Block
from ranktrack._model.entries import StartEntry

START = StartEntry(format=1, id="a", started=0.0, time=0.0)


def table(keys, steps, values, where=(0, 0, 0), whole=True):
    steps = np.array(steps, float)
    return list(
        entries(
            Block(*where, tuple(keys), steps, steps, np.array(values, float).reshape(len(steps), -1), whole)
        )
    )


def write(folder, *groups):
    folder.mkdir(exist_ok=True)
    with (folder / lines.JOURNAL).open("wb") as journal:
        journal.writelines(lines.encode(entry) for group in ([START], *groups) for entry in group)
    return folder


@st.composite
def tables(draw):
    keys = draw(st.sampled_from([["a"], ["b"], ["a", "b"]]))
    steps = sorted(draw(st.sets(st.integers(-2, 12), min_size=1, max_size=5)))
    values = [draw(st.floats() | st.sampled_from([0.0, 1.0])) for _ in range(len(keys) * len(steps))]
    where = draw(st.tuples(st.integers(0, 1), st.integers(0, 1), st.integers(-1, 1)) | st.just((0, 0, 0)))
    return table(keys, steps, values, where, draw(st.booleans()))


@pytest.mark.slow
@given(st.lists(tables() | tables() | tables() | st.just([START]), max_size=15), st.integers(1, 20))
def test_any_journal_gives_what_read_run_gives(groups, batch):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorting, "BATCH", batch)
        patch.setattr(curves, "COLUMNS", 2)
        folder = write(Path(scratch), *groups)
        report, expected = Report(folder), read_run(folder).metrics
        assert report.points.steps.keys() == expected.keys()
        for key, pairs in expected.items():
            found = [pair for rows in report.points.of(key) for pair in rows[["step", "value"]].tolist()]
            assert repr(found) == repr(pairs)
            curve, numbers = report.curve(key), [pair for pair in pairs if not math.isnan(pair[1])]
            assert (curve.count, repr(tuple(curve.last))) == (len(pairs), repr(pairs[-1]))
            assert curve.min == min(numbers, key=lambda pair: pair[1], default=None)
            assert curve.max == max(numbers, key=lambda pair: pair[1], default=None)


def test_a_much_later_correction_takes_back_the_best_value(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "BATCH", 1000)
    values = np.full(30_000, 2.0)
    values[[5, 20_000]] = 0.1, 0.5
    write(
        tmp_path / "a",
        table(["loss"], range(30_000), values),
        table(["loss"], [30_000], [1.5], whole=False),
        table(["loss"], [5], [1.0]),
    )
    loss = json.loads(cli("show", "a", "--json").stdout)["metrics"]["loss"]
    assert loss["count"] == 30_001
    assert (loss["best"], loss["last"]) == ({"step": 20_000, "value": 0.5}, {"step": 30_000, "value": 1.5})


def test_thinning_keeps_every_spike(tmp_path):
    values, spikes = np.ones(50_000), {777: 9.0, 20_001: 3.0, 40_404: -2.0, 45_000: 0.5}
    values[list(spikes)] = list(spikes.values())
    curve = Report(write(tmp_path, table(["loss"], range(50_000), values))).curve("loss")
    assert len(curve.steps) <= 2 * curves.COLUMNS
    assert dict(zip(curve.steps, curve.values, strict=True)).items() >= spikes.items()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_points(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "BATCH", 5000)
    monkeypatch.setattr(sorting, "IN_MEMORY", 1)

    def peak(count):
        folder = write(tmp_path / str(count), table(["loss"], range(count), np.arange(count)))
        tracemalloc.start()
        try:
            assert Report(folder).curve("loss").count == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(150_000) < 1.2 * peak(30_000)
