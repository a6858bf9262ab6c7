"""Metrics of CUDA tensors, on the stand-in's GPUs or on real ones. See tests/support/gpu/either.py."""

import functools
import gc
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack import TrackerError, make_tracker
from ranktrack._runtime import timeouts
from tests.support import gpu
from tests.support.gpu.either import busy_gpu, run_on_gpus, stand_in_only
from tests.support.jobs import until
from tests.support.runs import the_run

pytestmark = pytest.mark.slow


def is_exact_and_never_synchronises(rank):
    value = torch.zeros((), device="cuda")
    weight = torch.ones((), device="cuda", dtype=torch.int64)
    with make_tracker(rank=0) as tracker:
        torch.cuda.set_sync_debug_mode("error")
        for step in range(1000):
            values = {"a": value, "big": weight * (2**53 - 1), "half": weight.bfloat16() / 2, "lr": 0.5}
            tracker.log_metrics(values, step, weight=weight, reduce="max")
            value += 1
        torch.cuda.set_sync_debug_mode("default")
        assert tracker.all_reduce() == {"a": 999, "big": 2**53 - 1, "half": 0.5, "lr": 0.5}
    assert the_run().metrics["a"] == [(step, step) for step in range(1000)]


def takes_each_kind_of_scalar_as_it_was_at_the_call(rank):
    count = torch.tensor(2**53 - 1, device="cuda")
    values = {
        "count": count,
        "double": torch.tensor([[0.1]], dtype=torch.float64, device="cuda"),
        "small": {"flag": count > 0, "eight": (count * 0 + 3).to(torch.float8_e4m3fn), "none": None},
        "on_host": torch.tensor(0.25),
    }
    with make_tracker(rank=0) as tracker:
        tracker.log_metrics(values, 0)  # Loading a kernel may wait for the GPU.
        count -= 1
        with busy_gpu():
            tracker.log_metrics(values, 1)
            count -= 1
    constants = {"double": 0.1, "small/flag": 1, "small/eight": 3, "on_host": 0.25}
    assert the_run().metrics == {
        "count": [(0, 2**53 - 1), (1, 2**53 - 2)],
        **{key: [(0, value), (1, value)] for key, value in constants.items()},
    }


def neither_waits_nor_allocates_once_warm(rank):
    values = {f"key{index}": torch.ones((), device="cuda") for index in range(10)}
    with make_tracker(rank=0) as tracker:
        tracker.log_metrics(values, reduce="sum")
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        with busy_gpu():
            for _ in range(20):
                tracker.log_metrics(values, reduce="sum")
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        assert tracker.all_reduce() == dict.fromkeys(values, 21)


def follows_each_stream(rank):
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with make_tracker(rank=0) as tracker:
        for step in range(20):
            with torch.cuda.stream(streams[step % 2]):
                if step == 2:
                    gpu.work(0.5)
                tracker.log_metrics({"a": torch.full((), step, device="cuda")}, step)
    assert the_run().metrics["a"] == [(step, step) for step in range(20)]


def survives_forked_workers(rank):
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    with make_tracker(rank=0) as tracker:
        for step in range(3):
            tracker.log_metrics({"a": torch.full((), step, device="cuda")}, step)
            assert sum(loader) == 6
        child = os.fork()
        if child == 0:
            gc.collect()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    assert the_run().metrics["a"] == [(step, step) for step in range(3)]


def leaves_a_graph_capture_intact(rank):
    value = torch.zeros((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with make_tracker(rank=0) as tracker:
        value += 0  # This loads the kernel before the capture.
        tracker.log_metrics({"a": value}, 0)
        with torch.cuda.graph(graph):
            value += 1
            tracker.log_metrics({"captured": value}, 0)
            time.sleep(0.5)  # The worker runs its ticks meanwhile.
        for step in (1, 2):
            graph.replay()
            tracker.log_metrics({"a": value}, step)
    assert the_run().metrics == {"a": [(0, 0), (1, 1), (2, 2)]}


@pytest.mark.parametrize(
    "work",
    [
        is_exact_and_never_synchronises,
        takes_each_kind_of_scalar_as_it_was_at_the_call,
        neither_waits_nor_allocates_once_warm,
        follows_each_stream,
        survives_forked_workers,
        leaves_a_graph_capture_intact,
    ],
)
def test_logging(work, tmp_path):
    run_on_gpus(work, tmp_path)


def takes_two_devices_in_one_call(rank):
    with make_tracker(rank=0) as tracker:
        tracker.log_metrics({f"on{index}": torch.full((), index, device=f"cuda:{index}") for index in (0, 1)})
        assert tracker.all_reduce() == {"on0": 0, "on1": 1}


def test_one_call_takes_two_devices(tmp_path):
    run_on_gpus(takes_two_devices_in_one_call, tmp_path, gpus=2)


def stays_on_the_device_of_its_tensors(rank):
    values = torch.ones(20_000, device="cuda:1")
    with make_tracker(rank=0) as tracker:
        with tracker.phase("step"):
            tracker.log_metrics({"a": values[0]})
            tracker.log_histogram("h", values)
            tracker.log_table("t", {"column": values[:2]})
            tracker.check_same("values", values, 0)
        assert tracker.all_reduce() == {"a": 1}
    assert not torch._C._cuda_hasPrimaryContext(0)


def test_no_memory_is_taken_on_gpu_0_by_a_program_that_never_sets_its_device(tmp_path):
    run_on_gpus(stays_on_the_device_of_its_tensors, tmp_path, gpus=2)


def reduces_over_nccl_on_its_own_gpu(mode, rank):
    with make_tracker(mode=mode) as tracker:
        tracker.log_metrics({"a": torch.full((), rank + 1.0, device="cuda")}, 0)
        tracker.log_metrics({"most": rank, f"only{rank}": 5}, 0, reduce="max")
        assert tracker.all_reduce() == {"a": 1.5, "most": 1, "only0": 5, "only1": 5}
    assert not torch._C._cuda_hasPrimaryContext(1 - rank)


@pytest.mark.parametrize("mode", ["online", "disabled"])
def test_nccl_alone_reduces_and_no_rank_touches_anothers_gpu(tmp_path, mode):
    run_on_gpus(functools.partial(reduces_over_nccl_on_its_own_gpu, mode), tmp_path, 2, "nccl")


def samples_the_gpus(rank):
    del os.environ["RANKTRACK_SYSTEM_METRICS"]
    timeouts.HARDWARE_TICK = 0.2
    with make_tracker(rank=0) as tracker:
        tracker.log_metrics({"a": torch.ones((), device="cuda")})
        tracker.flush()
        until(lambda: any(key.startswith("system/gpu") for key in the_run().metrics))


def test_nvml_reports_the_gpus(tmp_path):
    run_on_gpus(samples_the_gpus, tmp_path)


@stand_in_only
def test_all_reduce_works_again_after_one_ranks_gpu_was_too_slow(tmp_path):
    def work(rank):
        with make_tracker() as tracker:
            if rank == 1:
                gpu.hang()
            tracker.log_metrics({"a": torch.full((), rank + 1.0, device="cuda")}, 0)
            if rank == 0:
                torch.cuda.synchronize()
            with pytest.raises(TrackerError, match="for the GPU" if rank else "gave up waiting"):
                tracker.all_reduce(timeout=0.2)
            gpu.resume()
            dist.barrier()
            assert tracker.all_reduce() == {"a": 1.5}

    run_on_gpus(work, tmp_path, 2, "nccl")


def log_around_a_failure(tracker):
    """Logs before the GPU fails, behind the work that it never ends, and afterwards."""
    values = torch.ones(20_000, device="cuda")
    tracker.log_metrics({"early": values[0]}, 0)
    torch.cuda.synchronize()
    gpu.hang()
    with tracker.phase("step"):
        tracker.log_metrics({"lost": values[0]}, 1)
        tracker.log_histogram("lost", values)
        tracker.log_table("lost", {"column": values[:2]})
        tracker.log_image("lost", values[:4].view(2, 2))
        tracker.check_same("lost", values, 1)
        gpu.fail()
    tracker.log_metrics({"late": 2}, 2)
    tracker.log_histogram("late", [2])


@stand_in_only
def test_a_failed_gpu_costs_only_its_own_values_and_is_not_waited_for(tmp_path):
    def work(rank):
        os.environ["RANKTRACK_FINISH_TIMEOUT"] = "10000"
        with make_tracker(rank=0) as tracker:
            log_around_a_failure(tracker)
            assert tracker.all_reduce(timeout=10_000) == {"early": 1, "late": 2}

    run_on_gpus(work, tmp_path)
    run = the_run()
    assert (run.metrics, list(run.histograms)) == ({"early": [(0, 1)], "late": [(2, 2)]}, ["late"])
    assert "never finished, first of 'lost'" in Path(".rank-0.log").read_text()


@stand_in_only
def test_a_failed_gpu_is_not_waited_for_when_it_owes_only_a_record(tmp_path):
    def work(rank):
        os.environ["RANKTRACK_FINISH_TIMEOUT"] = "10000"
        with make_tracker(rank=0) as tracker:
            gpu.hang()
            tracker.log_histogram("lost", torch.ones(2, device="cuda"))
            gpu.fail()

    run_on_gpus(work, tmp_path)
    assert "the GPU never gave some values" in Path(".rank-0.log").read_text()


@stand_in_only
def test_a_cuda_error_is_the_runs_cause(tmp_path):
    def work(rank):
        with pytest.raises(RuntimeError, match="ECC"), make_tracker(rank=0) as tracker:
            log_around_a_failure(tracker)
            torch.cuda.synchronize()

    run_on_gpus(work, tmp_path)
    run = the_run()
    assert (run.status, run.metrics) == ("failed", {"early": [(0, 1)], "late": [(2, 2)]})
    assert "uncorrectable ECC error" in run.console
