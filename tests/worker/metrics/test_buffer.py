"""The quick paths of `log_metrics` agree with the careful one, and what waits is bounded in bytes."""

import enum
import random
import signal
import threading
import tracemalloc
from collections import OrderedDict, defaultdict
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrack import TrackerError, make_tracker
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker.metrics import buffer as buffers
from ranktrack._worker.metrics import calls as keys
from ranktrack._worker.metrics import intake as intakes
from ranktrack._worker.metrics.buffer import Buffer
from ranktrack._worker.metrics.intake import Intake


def new_buffer():
    return Buffer(lambda *_: None, lambda: None)


def points(buffer):
    """As text, so that NaN equals NaN."""
    found = []
    while calls := buffer.take():
        named = [buffer.keys.by_number[key] for key in calls.key.tolist()]
        columns = (
            column.tolist() for column in (calls.step[calls.call], calls.weight[calls.call], calls.value)
        )
        found += map(repr, zip(named, *columns, strict=True))
    return found


class Level(enum.IntEnum):
    HIGH = 3


GOOD = [True, 2**60 + 1, np.float32(0.1), np.float16(2), np.uint64(2**63), np.bool_(1), np.array([1.5]), None]
GOOD += [Decimal(2), Level.HIGH, torch.tensor(0.1), torch.tensor([[3]]), torch.nn.Parameter(torch.ones(()))]
BAD = ["1", b"1", [1], 10**400, 1j, np.complex64(1), np.str_("1"), torch.ones(2), torch.tensor(1j)]
KEYS = st.sampled_from(["a", "b", "a/b", "1", "True", 1] * 4 + [True, 1.0, "", "\ud800", np.str_("b")])
KINDS = st.sampled_from([dict, dict, OrderedDict, MappingProxyType, lambda items: defaultdict(int, items)])


def mappings(values):
    return st.builds(lambda kind, items: kind(items), KINDS, st.dictionaries(KEYS, values, max_size=4))


LEAVES = st.floats() | st.sampled_from(GOOD * 4 + [None] * 15 + BAD)
WIDE = st.builds(
    lambda some, odd_index: {f"w{index}": some if index == odd_index else index / 7 for index in range(120)},
    LEAVES,
    st.sampled_from([0, 60, 119]),
)
CALLS = st.tuples(
    mappings(st.recursive(LEAVES, mappings, max_leaves=5)) | WIDE,
    st.sampled_from([None, 0, -3, 2**40, 2.0, True, np.int64(7), torch.tensor(4)] * 4 + [2**53, 0.5, "1"]),
    st.sampled_from([1, 1, 0, 2.5, True, np.int32(2), torch.tensor(3)] * 4 + [-1, np.nan, np.inf, None]),
    st.sampled_from(["mean"] * 8 + ["max", "max", "median", []]),
)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(CALLS, max_size=5))
def test_the_quick_paths_give_what_the_careful_one_gives(calls):
    def outcome(log, values, step, weight, reduce):
        try:
            log(values, step, weight=weight, reduce=reduce)
        except TrackerError as error:
            return str(error), points(log.__self__)
        return points(log.__self__)

    quick, careful = new_buffer().log, new_buffer()._log_carefully
    for call in calls * 3:  # new keys, then a new layout, then a known one
        assert outcome(quick, *call) == outcome(careful, *call)


def test_keys_that_are_equal_but_read_differently_stay_apart():
    buffer = new_buffer()
    for key in (1, True, 1, True):
        buffer.log({"class": {key: 0.5}})
    assert [buffer.keys.by_number[key][0] for key in buffer.take().key] == ["class/1", "class/True"] * 2


@pytest.mark.parametrize(
    "values",
    [
        {"b": True, "a": np.float32(1)},
        {"a": torch.tensor(1.0), "b": None},
        OrderedDict(c=defaultdict(int, {0: torch.ones(1, requires_grad=True)})),
    ],
)
def test_common_forms_need_no_careful_path(values, monkeypatch):
    buffer = new_buffer()
    monkeypatch.delattr(Buffer, "_log_carefully")
    buffer.log(values, np.int64(3), weight=torch.tensor(2))
    calls = buffer.take()
    assert (calls.step[0], calls.weight[0], calls.value[0]) == (3, 2, 1)


def test_a_layout_keeps_its_number_and_shares_it_with_no_other():
    buffer = new_buffer()
    for names, reduce in [("ab", "mean"), ("ba", "mean"), ("ab", "sum")] * 3:
        buffer.log(dict.fromkeys(names, 1), reduce=reduce)
    assert buffer.take().layout.tolist() == [0, 1, 2] * 3


def test_the_error_of_a_signal_handler_is_not_swallowed(monkeypatch):
    def time_out():
        monkeypatch.undo()
        raise TimeoutError

    buffer = new_buffer()
    buffer.log({"a": 1})
    monkeypatch.setattr(buffers, "time", time_out)
    with pytest.raises(TimeoutError):
        buffer.log({"a": 1})


def test_take_hands_over_bounded_batches_in_order():
    buffer, values = new_buffer(), {f"key{index}": 0.5 for index in range(5000)}
    for step in range(100):
        buffer.log(values, step)
    batches = list(iter(buffer.take, None))
    assert max(12 * len(batch.value) for batch in batches) <= buffers.BATCH_BYTES
    assert np.concatenate([batch.step for batch in batches]).tolist() == list(range(100))
    assert buffer.size == 0


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_disabled_mode_is_bounded_with_50_000_keys_a_call():
    values = {f"key{index}": 1.0 for index in range(50_000)}
    with make_tracker(mode="disabled") as tracker:
        tracker.log_metrics(values, reduce="sum")
        peak = peak_bytes(lambda: [tracker.log_metrics(values, reduce="sum") for _ in range(60)])
        assert tracker.all_reduce() == dict.fromkeys(values, 61)
    assert peak < 20 << 20  # the rows alone are 24 MB


@pytest.mark.slow
@pytest.mark.parametrize("as_none", [False, True])
def test_disabled_mode_is_bounded_when_three_of_2000_keys_are_missing_at_random(as_none, monkeypatch):
    monkeypatch.setattr(keys, "MAX_LAYOUT_BYTES", 1 << 18)
    monkeypatch.setattr(buffers, "FULL_BYTES", 1 << 16)
    ones, chance = {f"key{index}": 1.0 for index in range(2000)}, random.Random(0)
    expected = dict.fromkeys(ones, 151)

    def work():
        for _ in range(150):
            values = dict(ones)
            for key in chance.sample(list(ones), 3):
                expected[key] -= 1
                values[key] = None
                if not as_none:
                    del values[key]
            tracker.log_metrics(values, reduce="sum")

    with make_tracker(mode="disabled") as tracker:
        tracker.log_metrics(ones, reduce="sum")
        peak = peak_bytes(work)
        assert tracker.all_reduce() == expected
    assert peak < 1.5 * 2**20  # the layouts alone are 2.4 MB


class SlowWorker:
    """A real loop, which records one batch each time that it is let."""

    def __init__(self, monkeypatch):
        for name, size in {"FULL_BYTES": 1000, "BATCH_BYTES": 2000, "MAX_BYTES": 20_000}.items():
            monkeypatch.setattr(buffers, name, size)
        monkeypatch.setattr(intakes, "BACKPRESSURE_BYTES", 5000)
        monkeypatch.setattr(timeouts, "WORKER_BACKPRESSURE", 0.1)
        self.intake, self.steps, self.pause = Intake(Warnings()), [], threading.Event()
        self.seconds_per_batch, self._is_over, self.dropped_steps = 0.0, False, []
        self._loop = Loop("test", self._tick, Warnings())
        self.intake.attach(self._loop)
        self._loop.start()

    def _tick(self):
        self.intake.tick(self._record)
        return None if self._is_over else 60

    def _record(self, calls, is_dropped):
        self.pause.wait(self.seconds_per_batch)
        (self.dropped_steps if is_dropped else self.steps).extend(calls.step.tolist())

    def finish(self):
        self.pause.set()
        self.intake.call(lambda: setattr(self, "_is_over", True))
        return self.steps


def test_a_caller_waits_for_a_slow_worker_and_is_told_once(monkeypatch, capsys):
    worker = SlowWorker(monkeypatch)
    worker.seconds_per_batch = 0.01
    for step in range(500):
        worker.intake.buffer.log({"a": 1}, step)
    assert worker.finish() == list(range(500))
    assert capsys.readouterr().err.count("logged faster than they can be processed") == 1


def test_a_stuck_worker_hangs_neither_training_nor_a_signal_handler(monkeypatch, capsys):
    worker = SlowWorker(monkeypatch)
    worker.seconds_per_batch, buffer = 60, worker.intake.buffer
    previous = signal.signal(signal.SIGUSR1, lambda *_: buffer.log({"b": 1}))
    try:
        for step in range(500):
            buffer.log({"a": 1}, step)
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert buffer.size < buffers.MAX_BYTES + 200
    kept = len(worker.finish())
    assert worker.steps == list(range(kept))
    assert repr(worker.dropped_steps) == repr([float(kept)] * (499 - kept) + [499.0, float("nan")])
    assert capsys.readouterr().err.count("newer ones are dropped") == 1
