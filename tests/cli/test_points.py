"""What the commands make of long and corrected series."""

import json
import tracemalloc

import numpy as np
import pytest

from ranktrack._cli import curves
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.read import point_store
from tests.journal.storages import Journal, block


def test_a_much_later_correction_takes_back_the_best_value(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(point_store, "SEGMENT_POINTS", 1000)
    values = np.full(30_000, 2.0)
    values[[5, 20_000]] = 0.1, 0.5
    journal = Journal(tmp_path / "a")
    journal.commit(block({"loss": values}), block({"loss": [1.5]}, [30_000], complete=False))
    journal.commit(block({"loss": [1.0]}, [5]))
    loss = json.loads(cli("show", "a", "--json").stdout)["metrics"]["loss"]
    assert loss["count"] == 30_001
    assert (loss["best"], loss["last"]) == ({"step": 20_000, "value": 0.5}, {"step": 30_000, "value": 1.5})


@pytest.mark.parametrize("count", [50_000, 600_000])
def test_thinning_keeps_every_spike(tmp_path, count):
    values = np.ones(count)
    spikes = {777: 9.0, 20_001: 3.0, 40_404: -2.0, 45_000: 0.5}
    values[list(spikes)] = list(spikes.values())
    curve = RunDetails(Journal(tmp_path).commit(block({"loss": values}))).curves(["loss"])["loss"]
    (line,) = curve.by_step
    assert len(line.xs) <= 2 * curves.COLUMNS
    assert (np.diff(line.xs) >= 0).all()
    assert dict(zip(line.xs, line.values, strict=True)).items() >= spikes.items()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_points(tmp_path, monkeypatch):
    monkeypatch.setattr(point_store, "SEGMENT_POINTS", 50_000)
    monkeypatch.setattr(curves, "COLUMNS", 100)

    def peak(count):
        folder = Journal(tmp_path / str(count)).commit(block({"loss": np.arange(count)}))
        tracemalloc.start()
        try:
            curve = RunDetails(folder).curves(["loss"])["loss"]
            assert (curve.count, curve.by_step[0].values[-1]) == (count, count - 1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(300_000) < 1.2 * peak(100_000)
