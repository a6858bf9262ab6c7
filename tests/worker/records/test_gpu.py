"""Rows, histograms and images of GPU tensors, on the simulated GPU of `test_gpu.py`."""

import math
import threading

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ranktrack import TrackerError, make_tracker
from ranktrack._model import buckets
from tests.support.runs import the_run
from tests.worker.test_gpu import Gpu

WAITING_OPERATIONS = {"_local_scalar_dense", "nonzero", "bincount", "index", "masked_select", "_unique2"}


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch.setattr)


class NeverWaits(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in WAITING_OPERATIONS
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("count", [0, 100, 40_000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_device_counts_the_same_buckets_as_the_host(gpu, dtype, count):
    values = torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 100
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        odd = [
            math.nan,
            -math.nan,
            math.inf,
            -math.inf,
            0,
            -0.0,
            limits.max,
            limits.tiny * limits.eps,
            -limits.tiny,
        ]
        values = torch.cat([values, torch.tensor(odd, dtype=torch.float64)])
    values = values.to(dtype)
    expected = buckets.of_values(values.double().numpy()).histogram()
    with make_tracker() as tracker:
        with NeverWaits():
            tracker.log_histogram("h", values)
            tracker.log_histogram("h", [torch.zeros(0), values], 0)
        values.zero_()
        tracker.flush()
        assert the_run().histograms == {}
        gpu.stream.run()
    assert gpu.threads == {threading.current_thread()}
    for _, found in the_run().histograms["h"] if len(values) else ():
        assert (found.edges, found.counts) == (expected.edges, tuple(2 * n for n in expected.counts))
        assert (found.nans, found.infinities) == (2 * expected.nans, 2 * expected.infinities)
        assert found.sum == pytest.approx(2 * expected.sum)


def test_cells_captions_and_pictures_are_as_they_were_at_the_call(gpu):
    numbers, half = torch.tensor([2**60 + 1, 2]), torch.tensor([[0.5, 1], [0, 1]], dtype=torch.bfloat16)
    with make_tracker() as tracker:
        with NeverWaits():
            tracker.log_table("t", {"n": numbers, "pair": half, "flag": [numbers[0] > 2, None]})
            tracker.log_table("t", [{"one": half[0, :1], "list": [numbers[1], "a"]}])
            tracker.annotate(summary={"score": half[0, 0]})
            tracker.log_image("i", half.expand(2, 1, 2, 2), caption=numbers)
        with pytest.raises(TrackerError, match="the image 'i'"):
            tracker.log_image("i", numbers)
        numbers.zero_()
        half.zero_()
        gpu.stream.run()
    run = the_run()
    assert repr([list(row.values())[2:] for row in run.tables["t"]]) == repr(
        [[2**60 + 1, [0.5, 1.0], True], [2, [0.0, 1.0], None], [0.5, [2, "a"]]]
    )
    assert [np.asarray(PIL.Image.open(path)).tolist() for _, path in run.images["i"]] == [
        [[128, 255], [0, 255]]
    ] * 2
    assert (run.summary, gpu.threads) == ({"score": 0.5}, {threading.current_thread()})


def test_pinned_memory_is_used_again(gpu):
    gpu.is_instant = True
    with make_tracker() as tracker:
        for _ in range(20):
            tracker.log_histogram("h", torch.ones(20_000))
            tracker.flush()
    assert (len(the_run().histograms["h"]), len(gpu.pinned)) == (20, 4)


def test_nothing_is_logged_during_a_graph_capture(gpu, capsys):
    gpu.is_capturing = True
    with make_tracker() as tracker:
        tracker.log_histogram("h", torch.ones(20_000))
        tracker.log_table("t", {"a": torch.ones(2)})
        tracker.log_image("i", torch.ones(2, 2))
    assert (the_run().histograms, the_run().tables, the_run().images) == ({}, {}, {})
    assert "a CUDA graph is being captured" in capsys.readouterr().err
