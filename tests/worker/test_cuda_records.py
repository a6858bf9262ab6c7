"""Rows, histograms and images, on the stand-in's GPUs or on real ones. See tests/support/gpu/either.py."""

import gc
import math
import multiprocessing
import time

import numpy as np
import PIL.Image
import pytest
import torch

from ranktrack import TrackerError, make_tracker
from ranktrack._model import buckets
from ranktrack._worker import device
from ranktrack._worker.records import histograms
from tests.support.gpu.either import busy_gpu, run_on_gpus
from tests.support.jobs import until
from tests.support.runs import the_run

pytestmark = pytest.mark.slow


def odd_values(dtype):
    limits = torch.finfo(dtype)
    smallest = limits.tiny * limits.eps
    odd = [math.nan, -math.nan, math.inf, -math.inf, 0, -0.0, limits.max, smallest, -limits.tiny]
    return torch.tensor(odd, dtype=torch.float64)


def histograms_equal_the_hosts_and_never_synchronise(rank):
    histograms._CHUNK_VALUES = 30_000
    wide = torch.randn(200, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 100
    tensors = {"huge": wide * 1e290, "tiny": (wide * 1e-44).float(), "transposed": wide.half().T}
    for count in (100, wide.numel()):  # A few values are counted on the host, and many on the GPU.
        values = wide.flatten()[:count]
        tensors[f"integers {count}"] = values.long()
        tensors[f"flags {count}"] = values > 0
        for dtype in (torch.float64, torch.float32, torch.bfloat16):
            tensors[f"{dtype} {count}"] = torch.cat([values, odd_values(dtype)]).to(dtype)
    on_gpu = {key: tensor.cuda() for key, tensor in tensors.items()}
    with make_tracker(rank=0) as tracker:
        torch.cuda.set_sync_debug_mode("error")
        for key, tensor in on_gpu.items():
            tracker.log_histogram(key, [tensor[:0], tensor])
            tensor.zero_()
        torch.cuda.set_sync_debug_mode("default")
    stored = the_run().histograms
    for key, tensor in tensors.items():
        wanted = buckets.of_values(tensor.double().flatten().numpy()).histogram()
        ((_, found),) = stored[key]
        assert (found.edges, found.counts, found.nans) == (wanted.edges, wanted.counts, wanted.nans), key
        assert (found.sum, found.infinities) == (pytest.approx(wanted.sum), wanted.infinities), key


def cells_captions_and_pictures_are_as_they_were_at_the_call(rank):
    numbers = torch.tensor([2**60 + 1, 2], device="cuda")
    half = torch.tensor([[0.5, 1], [0, 1]], dtype=torch.bfloat16, device="cuda")
    with make_tracker(rank=0) as tracker:
        tracker.log_table("t", {"n": numbers, "pair": half, "flag": [numbers[0] > 2, None]})
        tracker.log_table("t", [{"one": half[0, :1], "list": [numbers[1], "a"]}])
        tracker.annotate(summary={"score": half[0, 0]})
        tracker.log_image("i", half.expand(2, 1, 2, 2), caption=numbers)
        with pytest.raises(TrackerError, match="the image 'i'"):
            tracker.log_image("i", numbers)
        numbers.zero_()
        half.zero_()
    run = the_run()
    rows = [list(row.values())[2:] for row in run.tables["t"]]
    assert repr(rows) == repr([[2**60 + 1, [0.5, 1.0], True], [2, [0.0, 1.0], None], [0.5, [2, "a"]]])
    pictures = [np.asarray(PIL.Image.open(path)).tolist() for _, path in run.images["i"]]
    assert pictures == [[[128, 255], [0, 255]]] * 2
    assert run.summary == {"score": 0.5}


def log_all(tracker, values):
    tracker.log_histogram("h", values)
    tracker.log_table("t", {"column": values[:2], "cell": [values[0].long(), values[:2].bfloat16()]})
    tracker.log_image("i", values[:8].reshape(2, 1, 2, 2), caption=values[:2])
    tracker.annotate(summary={"last": values[0]})


def nothing_waits_for_a_busy_gpu(rank):
    values = torch.zeros(100_000, device="cuda")
    with make_tracker(rank=0) as tracker:
        log_all(tracker, values)  # Loading a kernel may wait for the GPU.
        values += 1
        with busy_gpu():
            log_all(tracker, values)
            values += 1
    stored = the_run()
    assert [histogram.sum for _, histogram in stored.histograms["h"]] == [0, 100_000]
    assert [(row["column"], row["cell"]) for row in stored.tables["t"][2:]] == [(1, 1), (1, [1, 1])]
    assert [np.asarray(PIL.Image.open(path)).max() for _, path in stored.images["i"]] == [0, 0, 255, 255]
    assert stored.summary == {"last": 1}


def pinned_memory_is_used_again(rank):
    device._BLOCK_SLOTS = 1
    with make_tracker(rank=0) as tracker:
        allocations = []
        for count in (1, 2, 3):
            tracker.log_histogram("h", torch.ones(20_000, device="cuda"))
            tracker.flush()
            until(lambda count=count: len(the_run(tracker.run_dir.parent).histograms.get("h", ())) == count)
            allocations.append(sum(len(pool._blocks) for pool in device._pools.values()))
    assert allocations == [2, 2, 2]


def works_with_deterministic_algorithms_and_forked_workers(rank):
    torch.use_deterministic_algorithms(True)
    with make_tracker(rank=0) as tracker:
        with torch.inference_mode():
            log_all(tracker, torch.ones(100_000, device="cuda"))
        child = multiprocessing.get_context("fork").Process(target=gc.collect)
        child.start()
        child.join()
        assert child.exitcode == 0
        with torch.autocast("cuda"):
            log_all(tracker, torch.ones(100_000, device="cuda"))
    assert [histogram.sum for _, histogram in the_run().histograms["h"]] == [100_000] * 2


def leaves_a_graph_capture_intact(rank):
    values = torch.ones(100_000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with make_tracker(rank=0) as tracker:
        log_all(tracker, values)
        with torch.cuda.graph(graph):
            values += 1
            log_all(tracker, values)
            time.sleep(0.5)  # The worker runs its ticks meanwhile.
        graph.replay()
        tracker.log_histogram("h", values)
    run = the_run()
    assert [histogram.max for _, histogram in run.histograms["h"]] == [1, 2]
    assert (len(run.tables["t"]), len(run.images["i"])) == (2, 2)
    assert "a CUDA graph is being captured" in run.console


@pytest.mark.parametrize(
    "work",
    [
        histograms_equal_the_hosts_and_never_synchronise,
        cells_captions_and_pictures_are_as_they_were_at_the_call,
        nothing_waits_for_a_busy_gpu,
        pinned_memory_is_used_again,
        works_with_deterministic_algorithms_and_forked_workers,
        leaves_a_graph_capture_intact,
    ],
)
def test_logging(work, tmp_path):
    run_on_gpus(work, tmp_path)
