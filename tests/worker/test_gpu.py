"""The bookkeeping of GPU values, with CPU tensors and a stream that makes one copy when the test says so.

The four functions of `device` that ask CUDA something are replaced. `test_cuda*.py` run the real ones.
"""

import gc
import os
import weakref
from collections import Counter, deque

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ranktrack import TrackerError, make_tracker
from ranktrack._runtime import timeouts
from ranktrack._worker import device
from ranktrack._worker.metrics import buffer as buffers
from ranktrack._worker.metrics import intake
from ranktrack._worker.metrics.buffer import Buffer


class Stream:
    def __init__(self):
        self.queued = deque()

    def run(self, copies=None):
        for _ in range(len(self.queued) if copies is None else copies):
            pinned, source = self.queued.popleft()
            pinned.copy_(source)

    def query(self):
        return not self.queued


class Gpu:
    def __init__(self, patch):
        self.stream, self.is_capturing, self.is_instant = Stream(), False, False
        self.pinned = []
        patch(device, "is_on_device", lambda tensor: True)
        patch(device, "_current_stream", self._current_stream)
        patch(device, "_pinned", self._pin)
        patch(device, "_send", self._send)
        patch(device, "_pools", {})

    def _current_stream(self, _):
        if self.is_capturing:
            raise device.GraphIsCapturing
        return self.stream

    def _pin(self, shape, dtype, _):
        self.pinned.append(weakref.ref(pinned := torch.zeros(shape, dtype=dtype)))
        return pinned

    def _send(self, pinned, source):
        self.stream.queued.append((pinned, source))
        if self.is_instant:
            self.stream.run()


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch.setattr)


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def buffer(warnings):
    return Buffer(lambda text, _: warnings.append(text), lambda: None)


def taken(buffer, **options):
    calls = buffer.take(**options)
    return calls.value[calls.weight[calls.call] > 0].tolist() if calls else []


def test_the_careful_path_does_not_wait_either(gpu, buffer):
    buffer.log({"needs escaping \ud800": torch.tensor(2.0), "none": None})
    assert taken(buffer) == []
    gpu.stream.run()
    assert taken(buffer) == [2]


def test_neither_the_tensor_nor_its_graph_is_kept(gpu, buffer):
    loss = torch.ones(1, requires_grad=True) * 3
    alive = weakref.ref(loss)
    buffer.log({"loss": loss})
    del loss
    assert alive() is None
    gpu.stream.run()
    assert taken(buffer) == [3]


def test_rows_keep_their_order_and_wait_for_the_sequence_number(gpu, buffer):
    for step, value in enumerate([1, torch.tensor(2.0), 3]):
        buffer.log({"a": value}, step)
    assert taken(buffer) == [1]
    gpu.stream.run(1)
    assert taken(buffer) == []
    gpu.stream.run(1)
    assert (taken(buffer), buffer.size) == ([2, 3], 0)


def test_each_stream_is_waited_for(gpu, buffer):
    buffer.log({"a": torch.tensor(1.0)})
    first, gpu.stream = gpu.stream, Stream()
    buffer.log({"a": torch.tensor(2.0)})
    gpu.stream.run()
    assert taken(buffer) == []
    first.run()
    assert taken(buffer) == [1, 2]


def test_a_reused_slot_never_gives_its_old_values(gpu, buffer, monkeypatch):
    monkeypatch.setattr(device, "_BLOCK_SLOTS", 1)
    for step in range(40):
        values = [step, -step, 0.5, 7][: 3 + step % 2]
        buffer.log({str(index): torch.tensor(float(value)) for index, value in enumerate(values)})
        assert taken(buffer) == []
        gpu.stream.run()
        assert taken(buffer) == values
    assert len(gpu.pinned) == 2


def test_a_full_pool_grows_and_loses_nothing(gpu, buffer):
    for step in range(600):
        buffer.log({"a": torch.tensor(step)})
    gpu.stream.run()
    assert taken(buffer) == list(range(600))


@pytest.mark.parametrize("width", [1, 10, 200])
@pytest.mark.slow
def test_a_call_is_one_stack_and_two_copies_and_allocates_nothing(gpu, buffer, width):
    operations = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations[str(operation)] += not operation.is_view
            return operation(*args, **kwargs or {})

    gpu.is_instant = True
    values = {f"key{index}": torch.ones((), requires_grad=True) for index in range(width)}
    buffer.log(values)
    with Counting():
        buffer.log(values)
    assert +operations == {"aten.stack.out": 1, "aten.copy_.default": 2}
    assert taken(buffer) == [1] * 2 * width


def test_slots_made_in_inference_mode_serve_outside_it(gpu, buffer, monkeypatch):
    monkeypatch.setattr(device, "_BLOCK_SLOTS", 1)
    gpu.is_instant = True
    with torch.inference_mode():
        buffer.log(values := dict(zip("abc", torch.arange(3.0), strict=True)))
    assert taken(buffer) == [0, 1, 2]
    buffer.log(values)
    assert taken(buffer) == [0, 1, 2]


def test_a_tensor_that_is_no_real_number_is_refused(gpu, buffer):
    buffer.log({"a": 1})
    for value, cause in [(torch.ones(2), "'a' is a tensor of shape"), (torch.tensor(1j), "pass one real")]:
        with pytest.raises(TrackerError, match=cause):
            buffer.log({"a": value})


def test_a_call_during_graph_capture_is_skipped_with_a_warning(gpu, buffer, warnings):
    gpu.is_capturing = True
    buffer.log({"a": torch.tensor(1.0)})
    buffer.log({"a": 2})
    assert (taken(buffer), gpu.pinned, len(gpu.stream.queued)) == ([2], [], 0)
    assert "log them after each replay" in warnings[0]


def test_a_stuck_device_costs_only_its_own_values(gpu, buffer, warnings):
    for value in [1, torch.tensor(2.0), 3]:
        buffer.log({"a": value})
    assert taken(buffer, skip_stuck=True) == [1, 3]
    assert "never finished, first of 'a'" in warnings[0]


def test_behind_a_stuck_device_the_buffer_is_bounded_and_recovers(gpu, monkeypatch, capsys):
    monkeypatch.setattr(buffers, "FULL_BYTES", 4000)
    monkeypatch.setattr(buffers, "MAX_BYTES", 20_000)
    monkeypatch.setattr(intake, "BACKPRESSURE_BYTES", 10_000)
    monkeypatch.setattr(timeouts, "WORKER_BACKPRESSURE", 0.01)
    with make_tracker(mode="disabled") as tracker:
        for step in range(100):
            tracker.log_metrics({"a": torch.tensor(1)}, step, reduce="sum")
        kept = len(gpu.stream.queued) // 2
        gpu.stream.run()
        assert tracker.all_reduce() == {"a": kept}
        tracker.log_metrics({"a": 7}, 100, reduce="sum")
        assert tracker.all_reduce() == {"a": 7}
    assert kept < 20
    assert capsys.readouterr().err.count("newer ones are dropped, first of 'a'") == 1


def test_a_bad_weight_is_reported_later(gpu, buffer, warnings):
    for weight in [1, torch.tensor(-1.0), torch.tensor(1.0)]:
        buffer.log({"a": 5}, weight=weight)
    gpu.stream.run()
    assert taken(buffer) == [5, 5]
    assert warnings == ["skipped a value of 'a' with the weight -1.0"]


def test_a_forked_child_frees_nothing(ranks):
    def work(rank):
        gpu = Gpu(setattr)
        with make_tracker(mode="disabled") as tracker:
            tracker.log_metrics({"a": torch.tensor(1.0)})
            if not (child := os.fork()):
                gpu.stream.queued.clear()
                gc.collect()
                os._exit(sum(pinned() is not None for pinned in gpu.pinned))
            gpu.stream.run()
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), tracker.all_reduce()

    assert ranks(work, 1, None) == [(2, {"a": 1})]
