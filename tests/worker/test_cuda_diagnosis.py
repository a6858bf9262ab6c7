"""`phase` and `check_same`, on the stand-in's GPUs or on real ones. See tests/support/gpu/either.py."""

import os

import pytest
import torch

from ranktrack import make_tracker
from ranktrack._capture import provenance
from ranktrack._worker import consistency, phases
from tests.support import gpu
from tests.support.gpu.either import busy_gpu, run_on_gpus
from tests.support.jobs import until
from tests.support.runs import the_run

pytestmark = pytest.mark.slow


def begin(value):
    parts, _ = consistency.comparable_parts("w", value)
    return consistency.begin_fingerprint("w", (0, 0, 0), parts, with_names=False)


def phases_are_device_time_and_do_not_wait(rank):
    torch.zeros(1, device="cuda")
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with make_tracker(rank=0) as tracker:
        with busy_gpu():
            with tracker.phase("busy"):
                first.record()
                gpu.work(0.3)
                last.record()
            with tracker.phase("idle"):
                pass
        assert tracker.all_reduce() == {}
        made = len(phases._events)
        for _ in range(50):
            with tracker.phase("idle"):
                pass
            torch.cuda.synchronize()
        assert len(phases._events) == made
        assert tracker._session.phases.totals()["busy"].is_device_time
        with tracker.phase("last"):
            gpu.work(0.05)
    metrics = the_run().metrics
    assert metrics["time/busy"][0][1] >= first.elapsed_time(last) / 1000
    assert (len(metrics["time/idle"]), len(metrics["time/last"])) == (51, 1)


def phases_leave_a_capture_and_forked_workers_whole(rank):
    value, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with make_tracker(rank=0) as tracker:
        with tracker.phase("a"):
            value += 1
            gpu.work(0.2)
        with tracker.phase("around"), torch.cuda.graph(graph), tracker.phase("a"):
            value += 1
            tracker.check_same("value", value, 0)
            tracker.flush()
        with tracker.phase("a"):
            graph.replay()
            if not (child := os.fork()):
                with tracker.phase("a"):
                    pass
        if not child:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
        assert len(list(loader)) == 4
    assert value.tolist() == [2] * 4 and len(the_run().metrics["time/a"]) == 2


def fingerprints_equal_the_cpus_with_no_synchronisation_and_little_memory(rank):
    consistency.PIECE = 1 << 16
    large = torch.randn(5, consistency.PIECE + 3)
    large[1, 7] = torch.nan
    kinds = torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.complex64, torch.bool
    values = [large, large.T, *(large[:, :999].to(kind) for kind in kinds), torch.arange(-9, 9) << 58]
    values += [torch.tensor(-(2**60) - 1), torch.tensor([0.1]), torch.tensor(True), torch.nn.Linear(9, 1)]
    expected = [begin(value)() for value in values]
    values = [value.cuda() for value in values]
    for value in values:  # loading a kernel may wait for the GPU
        until(begin(value))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with busy_gpu():
        begun = [begin(value) for value in values]
    assert [until(finish) for finish in begun] == expected
    assert torch.cuda.max_memory_allocated() - before <= 50 * consistency.PIECE
    assert provenance.VersionWatch().take()["nccl"][0].isdecimal()


def one_bit_on_one_rank_is_found(rank):
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64).to("cuda" if rank else "cpu")
    with make_tracker() as tracker:
        for step in range(4):
            if (rank, step) == (1, 2):
                model.bias.data.view(torch.int32)[5] ^= 1
            tracker.check_same("model", model, step)


@pytest.mark.parametrize(
    "work",
    [
        phases_are_device_time_and_do_not_wait,
        phases_leave_a_capture_and_forked_workers_whole,
        fingerprints_equal_the_cpus_with_no_synchronisation_and_little_memory,
    ],
)
def test_one_rank(work, tmp_path):
    run_on_gpus(work, tmp_path)


def test_ranks_on_a_gpu_and_a_cpu_are_compared(tmp_path):
    run_on_gpus(one_bit_on_one_rank_is_found, tmp_path, 3, "gloo")
    found = [each for each in the_run(tmp_path / "runs").findings if each.kind == "mismatch"]
    assert [(each.key, each.ranks, each.step) for each in found] == [("model", (1,), 2)]
