"""The deferred path for GPU tensors: on the CPU everywhere, and for real where there is a GPU."""

import time
import weakref

import pytest
import torch

from ranktrack import TrackerError, make_tracker
from ranktrack._capture import hardware
from ranktrack._worker.buffer import Buffer
from ranktrack._worker.device import Snapshot
from tests.support.runs import the_run


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA device(s)")


def test_a_snapshot_is_exact_and_keeps_neither_the_tensor_nor_its_graph():
    loss = torch.ones(1, requires_grad=True) * 3
    count, alive = torch.tensor(16777217), weakref.ref(loss)
    snapshot = Snapshot([0.5, loss, count, torch.tensor(True), torch.tensor(1.5, dtype=torch.bfloat16)])
    count += 1
    del loss
    assert alive() is None
    assert snapshot.is_ready()
    assert snapshot.values() == [0.5, 3, 16777217, 1, 1.5]


class Pending(Snapshot):
    """CPU tensors whose copy ends when the test says so."""

    ready = False

    def is_ready(self):
        return self.ready


def deferred(weight=1.0):
    warnings = []
    buffer = Buffer(lambda text, _: warnings.append(text), lambda: None)
    pending = Pending([1, 0.0, torch.tensor(weight), torch.tensor(2.0)])
    buffer.log({"a": 1}, 0)
    buffer._rows.append((buffer.keys.layout(["a"], "mean"), pending))
    buffer.log({"a": 3}, 2)
    return buffer, pending, warnings


def taken(calls):
    return calls.value[calls.weight[calls.call] > 0].tolist() if calls else []


def test_rows_keep_their_order_behind_one_that_is_not_ready():
    buffer, pending, _ = deferred()
    assert (taken(buffer.take()), taken(buffer.take())) == ([1], [])
    pending.ready = True
    assert taken(buffer.take()) == [2, 3]


def test_a_stuck_device_costs_only_its_own_values():
    buffer, _, warnings = deferred()
    assert taken(buffer.take(skip_stuck=True)) == [1, 3]
    assert "never finished, first of 'a'" in warnings[0]


def test_a_bad_deferred_weight_is_reported_later():
    buffer, pending, warnings = deferred(weight=-1.0)
    pending.ready = True
    assert taken(buffer.take()) == [1, 3]
    assert warnings == ["skipped a value of 'a' with the weight -1.0"]


def test_all_reduce_works_again_after_one_ranks_device_was_too_slow(ranks):
    def work(rank):
        with make_tracker() as tracker:
            pending = Pending([0, time.time(), 1, torch.tensor(rank + 1.0)])
            pending.ready = rank == 0
            buffer = tracker._session.intake.buffer
            buffer._rows.append((buffer.keys.layout(["a"], "mean"), pending))
            with pytest.raises(TrackerError, match="for the GPU" if rank else "waiting for rank 1"):
                tracker.all_reduce(timeout=0.2)
            pending.ready = True
            return tracker.all_reduce()

    assert ranks(work) == [{"a": 1.5}] * 2


@needs_gpus(1)
def test_cuda_tensors_are_logged_without_a_sync(ranks):
    def work(rank):
        value, weight = torch.zeros((), device="cuda"), torch.ones((), device="cuda", dtype=torch.int64)
        with make_tracker() as tracker:
            torch.cuda.set_sync_debug_mode("error")
            for step in range(100):
                tracker.log_metrics({"a": value, "half": value.half(), "lr": 0.5}, step, weight=weight)
                value += 1
            torch.cuda.set_sync_debug_mode("default")
            return tracker.all_reduce()

    assert ranks(work, 1, None) == [{"a": 49.5, "half": 49.5, "lr": 0.5}]
    assert the_run().metrics["a"] == [(step, step) for step in range(100)]


@needs_gpus(2)
@pytest.mark.parametrize("mode", ["online", "disabled"])
def test_nccl_alone_reduces_and_no_rank_touches_anothers_gpu(ranks, mode):
    def work(rank):
        torch.cuda.set_device(rank)
        with make_tracker(mode=mode) as tracker:
            tracker.log_metrics({"a": torch.full((), rank + 1.0, device="cuda")}, 0)
            return tracker.all_reduce(), torch._C._cuda_hasPrimaryContext(1 - rank)

    assert ranks(work, 2, "nccl") == [({"a": 1.5}, False)] * 2


@needs_gpus(1)
def test_nvml_reports_each_gpu():
    assert 0 <= hardware._gpus(hardware._open_nvml())["gpu/0/memory_percent"] <= 100
