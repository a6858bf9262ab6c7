"""`log_histogram`, and the buckets behind it."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ranktrack import Distribution, Histogram, TrackerError, make_tracker
from ranktrack._coordinator import mergers
from ranktrack._model import buckets
from ranktrack._model.entries import HistogramEntry
from tests.support.collector import Collector
from tests.support.runs import the_run

NUMBERS = st.one_of(
    st.floats(1e-300, 1e300),
    st.floats(-1e300, -1e-300),
    st.floats(width=32),
    st.integers(-200, 200).map(float),
)
BINS = Histogram(count=5, sum=9.5, min=-3, max=7, edges=(-4, 0, 2, 4, 8), counts=(1, 3, 0, 1), nans=2)


def assert_describes(histogram, values):
    values = np.asarray(values, np.float64)
    finite = np.sort(values[np.isfinite(values)])
    assert (histogram.nans, histogram.infinities) == (np.isnan(values).sum(), np.isinf(values).sum())
    assert histogram.count == sum(histogram.counts) == len(finite)
    assert len(histogram.edges) == len(histogram.counts) + 1
    if not len(finite):
        assert np.isnan([histogram.min, histogram.max, histogram.quantile(0.5)]).all()
        return
    assert (
        (histogram.min, histogram.max) == (histogram.edges[0], histogram.edges[-1]) == (finite[0], finite[-1])
    )
    assert list(histogram.edges) == sorted(histogram.edges)
    assert histogram.sum == pytest.approx(math.fsum(finite), abs=1e-12 * np.abs(finite).sum())
    assert (np.repeat(histogram.edges[:-1], histogram.counts) <= finite).all()
    assert (finite <= np.repeat(histogram.edges[1:], histogram.counts)).all()
    for q in np.linspace(0, 1, 23):
        assert histogram.quantile(q) == pytest.approx(np.quantile(finite, q, method="lower"), rel=0.01, abs=0)


@given(st.lists(st.lists(NUMBERS, max_size=30), min_size=1, max_size=4))
def test_the_ranks_histograms_merge_into_that_of_the_joined_values(ranks):
    joined = np.array(list(itertools.chain(*ranks)))
    sent = [buckets.of_values(np.array(values)).encoded() for values in ranks]
    histogram = buckets.merged(list(map(buckets.decoded, sent))).histogram()
    assert_describes(histogram, joined)
    assert histogram.counts == buckets.of_values(joined).histogram().counts


def test_every_kind_of_values_counts_as_it_was_at_the_call():
    wide = torch.randn(300, 500, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    wide[0, :3] = torch.tensor([math.nan, math.inf, 0])
    tensors = {
        "double": wide * 1e300,
        "bf16": wide.bfloat16().T,
        "tiny": (wide * 1e-42).float().requires_grad_(),
        "integers": torch.arange(-70_000, 70_000),
        "few": torch.tensor([True, False]),
        "largest": torch.tensor([torch.finfo(torch.float64).max, 1], dtype=torch.float64),
        "nans": torch.full((2,), math.nan),
    }
    expected = {key: tensor.detach().double().flatten().numpy().copy() for key, tensor in tensors.items()}
    others = {
        "list": [1, 2.0, np.float32(3)],
        "ragged": [[1], (2, torch.tensor(3.0))],
        "generator": (n for n in (1, 2, 3)),
        "series": pd.Series([1, 2, 3]),
        "big-endian": np.array([[1, 2, 3]], ">i2"),
        "masked": np.ma.masked_equal([1, 2, 3, 9], 9),
    }
    with make_tracker() as tracker:
        for key, values in (tensors | others | {"one": 1, "none": []}).items():
            tracker.log_histogram(key, values, 5)
        for tensor in tensors.values():
            tensor.detach().zero_()
    expected |= dict.fromkeys(others, (1, 2, 3)) | {"one": [1]}
    assert the_run().histograms.keys() == expected.keys()
    for key, ((step, histogram),) in the_run().histograms.items():
        assert step == 5
        assert_describes(histogram, expected[key])


@pytest.mark.parametrize("mode", ["online", "disabled"])
@pytest.mark.parametrize("values", ["12", None, {"a": 1}, [1, "a"], [1j], torch.eye(2).to_sparse()])
def test_what_is_no_numbers_raises_with_its_key(mode, values):
    with make_tracker(mode=mode) as tracker, pytest.raises(TrackerError, match="the histogram 'h'"):
        tracker.log_histogram("h", values)


@given(st.lists(NUMBERS, max_size=30))
def test_a_histogram_that_was_read_back_counts_the_same_again(values):
    histogram = buckets.of_values(np.array(values)).histogram()
    assert repr(buckets.of_histogram(histogram).histogram()) == repr(histogram)


def test_bins_that_were_counted_elsewhere_keep_their_figures_and_merge_with_values():
    with make_tracker() as tracker:
        tracker.log_histogram("bins", BINS)
        tracker.log_histogram("empty", buckets.Buckets().histogram())
        tracker.log_histogram("both", BINS, 0)
        tracker.log_histogram("both", [10, math.inf], 0)
    found = {key: histogram for key, ((_, histogram),) in the_run().histograms.items()}
    assert {key: (h.count, h.sum, h.min, h.max, h.nans, h.infinities) for key, h in found.items()} == {
        "bins": (5, 9.5, -3, 7, 2, 0),
        "both": (6, 19.5, -3, 10, 2, 1),
    }
    assert [found["both"].quantile(q) for q in (0.3, 0.7, 0.9)] == pytest.approx([1, 1, 6], rel=0.01)


@pytest.mark.parametrize("mode", ["online", "disabled"])
@pytest.mark.parametrize(
    "fault",
    [{"counts": (1, 4)}, {"counts": (1, 5, 0, -1)}, {"edges": (-math.inf, 0, 2, 4, 8)}, {"max": math.nan}],
)
def test_bins_that_do_not_fit_together_raise_with_their_key(mode, fault):
    with make_tracker(mode=mode) as tracker, pytest.raises(TrackerError, match="the histogram 'h' needs"):
        tracker.log_histogram("h", replace(BINS, **fault))


def test_a_step_reaches_a_backend_once_and_a_resume_goes_on_counting():
    backend = Collector()
    for _ in range(2):
        with make_tracker(backend, run_id="r") as tracker:
            tracker.log_histogram("auto", [1])
            for _ in range(3):
                tracker.log_histogram("same", [1], 7)
                tracker.flush()
    expected = {"auto": [(0, 1), (1, 1)], "same": [(7, 3), (7, 3)]}
    for key, found in the_run().histograms.items():
        assert [(step, histogram.count) for step, histogram in found] == expected[key]
        assert [
            (record.step, record.histogram) for record in backend.of(Distribution) if record.key == key
        ] == found


def test_a_histogram_is_complete_once_all_ranks_have_passed_it_or_none_adds_to_it(monkeypatch):
    merger = mergers.HistogramMerger()
    one = buckets.of_values(np.ones(1)).encoded()

    def after(now, *calls):
        for rank, step in calls:
            merger.add(HistogramEntry("h", step, one, 0, rank), step, now)
        return [(e.step, buckets.decoded(e.buckets).sum, e.whole) for e in merger.take(2, now)]

    assert after(0, (0, 0), (0, 1)) == [(0, 1, False), (1, 1, False)]
    assert after(1, (1, 0)) == [(0, 2, False)]
    assert after(2, (1, 1)) == [(0, 2, True), (1, 2, False)]
    assert after(3, (0, 2)) == [(2, 1, False)]
    assert after(4) == []
    assert after(40) == [(1, 2, True), (2, 1, True)]
    assert after(41, (1, 2)) == [(2, 2, False)]
    monkeypatch.setattr(mergers, "MAX_OPEN_BYTES", 0)
    assert after(42) == [(2, 2, True)]


def test_values_that_come_after_their_histogram_was_forgotten_are_still_in_the_run(monkeypatch):
    monkeypatch.setattr(mergers, "MAX_ARCHIVE_BYTES", 0)
    with make_tracker() as tracker:
        for step in (0, 1, 0):
            tracker.log_histogram("h", [step], step)
            tracker.flush()
    assert [(step, histogram.count) for step, histogram in the_run().histograms["h"]] == [(0, 2), (1, 1)]


@pytest.mark.slow
def test_all_ranks_make_one_histogram_and_a_dtensor_counts_once(ranks):
    values = np.random.default_rng(0).normal(size=101)

    def work(rank):
        from torch.distributed.tensor import (
            DTensor,
            Partial,
            Replicate,
            Shard,
            distribute_tensor,
            init_device_mesh,
        )

        mesh = init_device_mesh("cpu", (2,))
        tensor = torch.from_numpy(values)
        backend = Collector()
        with make_tracker(backend) as tracker:
            for step in range(3):
                tracker.log_histogram("split", values[rank::2])
                tracker.log_histogram("one rank's", values if rank == step % 2 else [])
                tracker.log_histogram("sharded", distribute_tensor(tensor, mesh, [Shard(0)]))
                tracker.log_histogram("replicated", distribute_tensor(tensor, mesh, [Replicate()]))
                if rank:
                    tracker.log_histogram("alone", values)
                tracker.flush()
            with pytest.raises(TrackerError, match="full_tensor"):
                tracker.log_histogram("partial", DTensor.from_local(tensor, mesh, [Partial()]))
        return backend.of(Distribution)

    records, _ = ranks(work)
    assert len({(record.key, record.step) for record in records}) == len(records) == 15
    for record in records:
        assert_describes(record.histogram, values)
        assert the_run().histograms[record.key][record.step] == (record.step, record.histogram)


@pytest.mark.slow
def test_a_compiled_function_may_log_histograms_and_rows(ranks):
    def work(rank):
        with make_tracker() as tracker:

            @torch.compile(backend="eager")
            def step(values):
                tracker.log_histogram("h", values * 2)
                tracker.log_table("t", {"value": values})
                return values + 1

            step(step(torch.ones(3)))

    ranks(work, 1)
    assert [histogram.sum for _, histogram in the_run().histograms["h"]] == [6, 12]
    assert [row["value"] for row in the_run().tables["t"]] == [1, 1, 1, 2, 2, 2]
