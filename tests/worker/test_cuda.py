"""What needs a real GPU. `make gpu` runs it without conftest.py, so it uses none of its fixtures."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from ranktrack import make_tracker
from ranktrack._capture import hardware
from tests.support.isolation import isolate
from tests.support.jobs import free_port
from tests.support.runs import the_run

pytestmark = pytest.mark.slow
TIME_LIMIT = 45


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA device(s)")


def start(rank, work, folder, *arguments):
    os.chdir(folder)
    isolate(os.environ)
    os.environ["RANKTRACK_SYSTEM_METRICS"] = "0"
    work(rank, *arguments)


def keep_busy():
    """About a second of work on the current stream."""
    torch.cuda._sleep(2_000_000_000)


def is_exact_and_never_synchronises(rank):
    value, weight = torch.zeros((), device="cuda"), torch.ones((), device="cuda", dtype=torch.int64)
    with make_tracker(rank=0) as tracker:
        torch.cuda.set_sync_debug_mode("error")
        for step in range(1000):
            values = {"a": value, "big": weight * (2**53 - 1), "half": weight.bfloat16() / 2, "lr": 0.5}
            tracker.log_metrics(values, step, weight=weight, reduce="max")
            value += 1
        torch.cuda.set_sync_debug_mode("default")
        assert tracker.all_reduce() == {"a": 999, "big": 2**53 - 1, "half": 0.5, "lr": 0.5}
    assert the_run().metrics["a"] == [(step, step) for step in range(1000)]


def neither_waits_nor_allocates_once_warm(rank):
    values = {f"key{index}": torch.ones((), device="cuda") for index in range(10)}
    with make_tracker(rank=0) as tracker:
        tracker.log_metrics(values, reduce="sum")
        keep_busy()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        for _ in range(20):
            tracker.log_metrics(values, reduce="sum")
        assert not torch.cuda.current_stream().query()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        assert tracker.all_reduce() == dict.fromkeys(values, 21)


def follows_each_stream(rank):
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with make_tracker(rank=0) as tracker:
        for step in range(20):
            with torch.cuda.stream(streams[step % 2]):
                if step == 2:
                    keep_busy()
                tracker.log_metrics({"a": torch.full((), step, device="cuda")}, step)
    assert the_run().metrics["a"] == [(step, step) for step in range(20)]


def survives_forked_workers(rank):
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    with make_tracker(rank=0) as tracker:
        for step in range(3):
            tracker.log_metrics({"a": torch.full((), step, device="cuda")}, step)
            assert sum(loader) == 6
    assert the_run().metrics["a"] == [(step, step) for step in range(3)]


def leaves_a_graph_capture_intact(rank):
    value, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with make_tracker(rank=0) as tracker:
        value += 0  # loads the kernel before the capture
        tracker.log_metrics({"a": value}, 0)
        with torch.cuda.graph(graph):
            value += 1
            tracker.log_metrics({"captured": value}, 0)
            time.sleep(0.5)  # The worker runs its ticks meanwhile.
        for step in (1, 2):
            graph.replay()
            tracker.log_metrics({"a": value}, step)
    assert the_run().metrics == {"a": [(0, 0), (1, 1), (2, 2)]}


def takes_two_devices_in_one_call(rank):
    with make_tracker(rank=0) as tracker:
        tracker.log_metrics({f"on{index}": torch.full((), index, device=f"cuda:{index}") for index in (0, 1)})
        assert tracker.all_reduce() == {"on0": 0, "on1": 1}


def reduces_over_nccl_on_its_own_gpu(rank, port, mode):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    with make_tracker(mode=mode) as tracker:
        tracker.log_metrics({"a": torch.full((), rank + 1.0, device="cuda")}, 0)
        assert tracker.all_reduce() == {"a": 1.5}
    assert not torch._C._cuda_hasPrimaryContext(1 - rank)
    dist.destroy_process_group()


def run(work, folder, *arguments, size=1):
    """In fresh processes, since a CUDA error lasts and a context cannot be closed."""
    job = torch.multiprocessing.spawn(start, (work, folder, *arguments), size, join=False)
    end = time.monotonic() + TIME_LIMIT
    try:
        while not job.join(1):
            assert time.monotonic() < end, f"it has not ended within {TIME_LIMIT} s"
    finally:
        for process in job.processes:
            process.kill()


@pytest.mark.parametrize(
    "work",
    [
        pytest.param(is_exact_and_never_synchronises, marks=needs_gpus(1)),
        pytest.param(neither_waits_nor_allocates_once_warm, marks=needs_gpus(1)),
        pytest.param(follows_each_stream, marks=needs_gpus(1)),
        pytest.param(survives_forked_workers, marks=needs_gpus(1)),
        pytest.param(leaves_a_graph_capture_intact, marks=needs_gpus(1)),
        pytest.param(takes_two_devices_in_one_call, marks=needs_gpus(2)),
    ],
)
def test_logging(work, tmp_path):
    run(work, tmp_path)


@needs_gpus(2)
@pytest.mark.parametrize("mode", ["online", "disabled"])
def test_nccl_alone_reduces_and_no_rank_touches_anothers_gpu(tmp_path, mode):
    run(reduces_over_nccl_on_its_own_gpu, tmp_path, free_port(), mode, size=2)


@needs_gpus(1)
def test_nvml_reports_each_gpu():
    assert 0 <= hardware._sample_gpus(hardware._open_nvml())["gpu/0/memory_percent"] <= 100
