"""Rows, histograms and images on a real GPU. Like `test_cuda.py`, it uses no fixture of conftest.py."""

import gc
import math
import multiprocessing
import time

import numpy as np
import PIL.Image
import pytest
import torch

from ranktrack import make_tracker
from ranktrack._model import buckets
from tests.support.runs import the_run
from tests.worker.test_cuda import keep_busy, needs_gpus, run

pytestmark = [pytest.mark.slow, needs_gpus(1)]


def histograms_equal_the_hosts_and_never_synchronise(rank):
    wide = torch.randn(2500, 2000, device="cuda", dtype=torch.float64)
    wide[0, :5] = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0])
    tensors = {
        "huge": wide * 1e290,
        "tiny": (wide * 1e-42).float(),
        "bf16": wide.bfloat16().T,
        "half": wide.half()[:100],
        "integers": torch.arange(-50_000, 50_000, device="cuda"),
        "few": wide[0, :100].clone(),
    }
    expected = {
        key: buckets.of_values(t.double().cpu().flatten().numpy()).histogram() for key, t in tensors.items()
    }
    with make_tracker(rank=0) as tracker:
        torch.cuda.set_sync_debug_mode("error")
        for key, tensor in tensors.items():
            tracker.log_histogram(key, tensor)
            tensor.zero_()
        torch.cuda.set_sync_debug_mode("default")
    for key, wanted in expected.items():
        ((_, found),) = the_run().histograms[key]
        assert (found.edges, found.counts, found.nans) == (wanted.edges, wanted.counts, wanted.nans)
        assert (found.sum, found.infinities) == (pytest.approx(wanted.sum), wanted.infinities)


def log_all(tracker, values):
    tracker.log_histogram("h", values)
    tracker.log_table("t", {"column": values[:2], "cell": [values[0].long(), values[:2].bfloat16()]})
    tracker.log_image("i", values[:8].reshape(2, 1, 2, 2), caption=values[:2])
    tracker.annotate(summary={"last": values[0]})


def nothing_waits_for_a_busy_gpu(rank):
    values = torch.zeros(100_000, device="cuda")
    with make_tracker(rank=0) as tracker:
        log_all(tracker, values)  # loading a kernel waits for the GPU
        values += 1
        keep_busy()
        torch.cuda.set_sync_debug_mode("error")
        log_all(tracker, values)
        values += 1
        torch.cuda.set_sync_debug_mode("default")
        assert not torch.cuda.current_stream().query()
    stored = the_run()
    assert [histogram.sum for _, histogram in stored.histograms["h"]] == [0, 100_000]
    assert [(row["column"], row["cell"]) for row in stored.tables["t"][2:]] == [(1, 1), (1, [1, 1])]
    assert [np.asarray(PIL.Image.open(path)).max() for _, path in stored.images["i"]] == [0, 0, 255, 255]
    assert stored.summary == {"last": 1}


def works_with_deterministic_algorithms_and_forked_workers(rank):
    torch.use_deterministic_algorithms(True)
    with make_tracker(rank=0) as tracker:
        with torch.inference_mode():
            log_all(tracker, torch.ones(100_000, device="cuda"))
        child = multiprocessing.get_context("fork").Process(target=gc.collect)
        child.start()
        child.join()
        assert child.exitcode == 0
        log_all(tracker, torch.ones(100_000, device="cuda"))
    assert [histogram.count for _, histogram in the_run().histograms["h"]] == [100_000] * 2


def leaves_a_graph_capture_intact(rank):
    values, graph = torch.ones(100_000, device="cuda"), torch.cuda.CUDAGraph()
    with make_tracker(rank=0) as tracker:
        log_all(tracker, values)
        with torch.cuda.graph(graph):
            values += 1
            tracker.log_histogram("captured", values)
            time.sleep(0.5)  # the worker reads meanwhile
        graph.replay()
        tracker.log_histogram("h", values)
    assert {key: [h.max for _, h in found] for key, found in the_run().histograms.items()} == {"h": [1, 2]}


@pytest.mark.parametrize(
    "work",
    [
        histograms_equal_the_hosts_and_never_synchronise,
        nothing_waits_for_a_busy_gpu,
        works_with_deterministic_algorithms_and_forked_workers,
        leaves_a_graph_capture_intact,
    ],
)
def test_logging(work, tmp_path):
    run(work, tmp_path)
