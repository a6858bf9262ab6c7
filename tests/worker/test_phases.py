"""`phase` in one process. `test_cuda_diagnosis.py` has the real events."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch

from ranktrack import TrackerError, make_tracker
from ranktrack._worker import phases
from tests.support.runs import the_run


def steps(key):
    return [step for step, _ in the_run().metrics[key]]


def test_each_use_is_a_point_and_none_is_in_all_reduce():
    with make_tracker() as tracker:
        shared = tracker.phase("shared")

        @tracker.phase("call")
        def call(depth):
            with shared:
                time.sleep(0.01)
                return call(depth - 1) + 1 if depth else 0

        tracker.log_metrics({"loss": 1, "time/own": 2})
        assert call(2) == 2
        threads = [threading.Thread(target=call, args=(0,)) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        with pytest.raises(KeyError), tracker.phase("own"):
            raise KeyError
        tracker.log_metrics({"loss": 3})
        assert tracker.all_reduce() == {"loss": 2, "time/own": 2}
        total = tracker._session.phases.totals()["shared"]
    assert steps("time/call") == steps("time/shared") == list(range(7))
    assert steps("loss") == [0, 1]
    assert (the_run().metrics["time/own"], steps("time/ranktrack/own")) == ([(0, 2)], [0])
    seconds = [value for _, value in the_run().metrics["time/shared"]]
    assert min(seconds) >= 0.01 and seconds[0] < seconds[1] < seconds[2]
    assert (total.seconds, total.count) == (pytest.approx(sum(seconds)), 7)
    assert not total.is_device_time


def test_mistakes_are_named_in_disabled_mode_too():
    tracker = make_tracker(mode="disabled")
    for name in ("", None, ["a"], lambda: None):
        with pytest.raises(TrackerError, match="phase name must be a non-empty string"):
            tracker.phase(name)
    with pytest.raises(TrackerError, match="cannot decorate a generator"):
        tracker.phase("data")(lambda: (yield))
    with tracker.phase("data"):
        pass
    assert tracker.all_reduce() == {}


@pytest.fixture
def gpu(monkeypatch):
    """Work takes as long as the test adds to `queued`, and is done as far as `done`."""
    gpu = SimpleNamespace(queued=0, done=-1, is_capturing=False, threads=set())

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            assert not gpu.is_capturing
            gpu.threads.add(threading.current_thread())
            self.at = gpu.queued

        def query(self):
            assert not gpu.is_capturing
            gpu.threads.add(threading.current_thread())
            return self.at <= gpu.done

        def elapsed_time(self, later):
            return 1000 * (later.at - self.at)

    monkeypatch.setattr(phases, "used_gpu", lambda: 0)
    monkeypatch.setattr(phases, "_events", [])
    monkeypatch.setattr(phases, "_free", {0: []})
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.is_capturing)
    return gpu


def test_device_times_are_read_later_by_one_thread_with_reused_events_and_never_in_a_capture(gpu):
    with make_tracker() as tracker:
        for seconds in range(1, 21):
            gpu.done = gpu.queued
            with tracker.phase("a"):
                gpu.queued += seconds
        gpu.is_capturing = True
        with tracker.phase("a"):
            tracker.flush()
        gpu.is_capturing, gpu.done = False, gpu.queued
        other = threading.Thread(target=tracker.phase("b")(tracker.flush))
        other.start()
        other.join()
        totals = tracker._session.phases.totals()
        assert (totals["a"].count, totals["a"].is_device_time, totals["b"].is_device_time) == (
            19,
            True,
            False,
        )
    assert the_run().metrics["time/a"] == [(step, step + 1) for step in range(20)]
    assert len(phases._events) == 4 and gpu.threads == {threading.current_thread()}


def test_times_that_are_given_up_keep_their_steps_and_all_reduce_takes_the_rest(gpu, monkeypatch):
    monkeypatch.setattr(phases, "MAX_UNREAD", 3)
    with make_tracker() as tracker:
        for _ in range(10):
            with tracker.phase("a"):
                gpu.queued += 1
        gpu.done = gpu.queued
        assert tracker.all_reduce() == {}
        assert tracker._session.phases.totals()["a"].count == 2
    assert the_run().metrics["time/a"] == [(8, 1), (9, 1)] and len(phases._events) == 6


@pytest.mark.slow
def test_inside_torch_compile_what_it_calls_is_still_compiled_and_every_use_counts(jobs):
    jobs.python("""
    import torch, ranktrack

    tracker, graphs = ranktrack.make_tracker(), []

    @tracker.phase("decorated")
    def double(x):
        return x.cos() * 0 + x * 2

    def layer(x):
        return x.relu()

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
    def train(x):
        x = x.abs()
        with tracker.phase("block"):
            x = layer(x)
        tracker.check_same("x", x, 0)
        return double(x).sum()

    assert train(torch.ones(2)).item() == 4
    first = len(graphs)
    assert [train(torch.full((2,), float(n))).item() for n in range(12)] == list(range(0, 48, 4))
    assert len(graphs) == first and all(op in "".join(graphs) for op in ("abs", "relu", "cos")), graphs
    """)
    assert steps("time/block") == steps("time/decorated") == list(range(13))
