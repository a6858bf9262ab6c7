"""Where real ranks are found to be: in loaders' workers, in autograd's threads, and in torch's waits.

Most tests look at a rank with a locator of their own, so that they need not wait for a stall's finding.
"""

import contextlib
import ctypes
import functools
import os
import queue
import signal
import threading
import time
from pathlib import Path

import msgspec
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ranktrack import TrackerError, make_tracker, read_run
from ranktrack._capture.child_stacks import frames_of_child
from ranktrack._diagnosis.evidence import beacons
from ranktrack._diagnosis.evidence.locations import Locator
from ranktrack._diagnosis.rules import stalls
from ranktrack._model.evidence import Beacon
from tests.support import gpu
from tests.support.jobs import until

pytestmark = pytest.mark.slow
GO_ON = Path("go-on")


@contextlib.contextmanager
def held_until_seen(condition, release=GO_ON.touch, *, is_stuck=True):
    """Watches the calling thread, and calls `release` once its location meets `condition`.

    It gives a list, which then has that location.
    """
    thread = threading.get_ident()
    locator = Locator()
    seen = []

    def is_seen():
        seen[:] = [locator.locate_thread(thread, is_stuck=is_stuck)]
        return condition(seen[0])

    def watch():
        try:
            until(is_seen, timeout=240)
        finally:
            release()

    GO_ON.unlink(missing_ok=True)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield seen
    watcher.join()
    assert condition(seen[0]), seen


def is_in(function):
    return lambda location: location.where.endswith(f" in {function}")


def communicates_in(call):
    return lambda location: (location.activity, location.call) == ("communicating", call)


def open_fifo(library=ctypes.CDLL):
    """Blocks until somebody opens the other end. Through `PyDLL`, it holds the GIL."""
    return library(None).open(b"fifo", os.O_RDONLY)


def release_fifo():
    os.close(os.open("fifo", os.O_WRONLY))


class Samples:
    """Its fourth sample hangs, which is the second worker's."""

    def __init__(self, hang=open_fifo):
        self.hang = hang

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 3:
            self.hang()
        return index


def forked_loader(samples, workers, batch_size=None, **options):
    return DataLoader(samples, batch_size, num_workers=workers, multiprocessing_context="fork", **options)


def read_batches(loader):
    return list(loader)


def stop_self():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    ("context", "library", "is_stuck"), [("fork", ctypes.PyDLL, False), ("forkserver", ctypes.CDLL, True)]
)
def test_the_line_is_that_of_the_worker_which_owes_the_batch(ranks, context, library, is_stuck):
    def work(rank):
        samples = Samples(functools.partial(open_fifo, library))
        loader = DataLoader(
            samples, None, num_workers=2, multiprocessing_context=context, persistent_workers=True
        )
        for _ in range(2):
            with held_until_seen(is_in("open_fifo"), release_fifo, is_stuck=is_stuck) as seen:
                assert read_batches(loader) == [*range(6)]
        return seen[0]

    os.mkfifo("fifo")
    [location] = ranks(work, size=1, backend=None)
    assert location.detail.startswith("in loader worker 1 [pid ")
    assert location.detail.endswith(" in read_batches waits")
    assert (location.activity, location.is_on_host) == ("working", True)
    functions = [line.rpartition(" in ")[2] for line in location.stack.splitlines()]
    assert functions[:5] == ["open_fifo", "__getitem__", "a loader's worker)", "read_batches", "work"]


def test_a_worker_that_holds_the_gil_also_holds_back_the_tensors_that_it_has_sent(ranks):
    def hang():
        until(Path("sent").exists)
        open_fifo(ctypes.PyDLL)

    def work(rank):
        batches = iter(forked_loader(Samples(hang), 1, collate_fn=torch.tensor, batch_size=3))
        until(lambda: not batches._data_queue.empty())
        Path("sent").touch()
        pid = batches._workers[0].pid
        until(lambda: [frame[2] for frame in frames_of_child(pid)[:1]] == ["open_fifo"])
        with held_until_seen(is_in("open_fifo"), release_fifo):
            assert len(read_batches(batches)) == 2

    os.mkfifo("fifo")
    ranks(work, size=1, backend=None)


def test_a_stopped_worker_is_found_behind_a_prefetching_thread(ranks):
    def work(rank):
        batches = iter(forked_loader(Samples(stop_self), 2))
        pid = batches._workers[1].pid
        prefetched = queue.Queue()
        threading.Thread(target=lambda: prefetched.put(list(batches))).start()

        def is_stopped(location):
            return is_in("stop_self")(location) and f"worker 1 [pid {pid}, stopped]" in location.detail

        with held_until_seen(is_stopped, lambda: os.kill(pid, signal.SIGCONT)):
            assert prefetched.get() == [*range(6)]

    ranks(work, size=1, backend=None)


class Pinned:
    def __init__(self, index):
        self.index = index

    def pin_memory(self):
        while not GO_ON.exists():
            time.sleep(0.01)
        return self.index


def test_the_threads_that_torch_starts_for_a_gpu_are_looked_at(ranks):
    def slow(value):
        while not GO_ON.exists():
            time.sleep(0.1)
        return value

    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda context, value: value * 2)
        backward = staticmethod(lambda context, gradient: slow(gradient))

    def step(loss):
        loss.backward()

    def work(rank):
        weight = torch.ones((), device="cuda", requires_grad=True)
        hooked = weight * 2
        hooked.register_hook(slow)
        GO_ON.touch()
        recomputed = checkpoint(lambda value: slow(value).sin(), weight, use_reentrant=False)
        for loss in (hooked, Slow.apply(weight), recomputed):
            with held_until_seen(is_in("slow"), is_stuck=False) as seen:
                step(loss)
            assert seen[0].activity == "working"
            assert seen[0].detail.startswith("in autograd's thread") and " in step\n" in seen[0].stack
        with held_until_seen(lambda location: is_in("slow")(location) and location.is_on_host):
            step(Slow.apply(weight))

        loader = forked_loader(range(2), 1, collate_fn=Pinned, pin_memory=True)
        with held_until_seen(lambda location: " in pin_memory" in (location.detail or "")):
            assert read_batches(loader) == [0, 1]

    ranks(work, size=1, backend="nccl")


def test_the_waits_for_a_gpu_are_told(ranks):
    def branch(values):
        if values[0] < 0:
            raise AssertionError

    def fill_queue(values):
        while not GO_ON.exists():
            values.add_(1)

    def release():
        GO_ON.touch()
        gpu.resume()

    def work(rank):
        values = torch.ones(2, device="cuda")
        for wait in (branch, fill_queue, print, lambda values: torch.cuda.synchronize()):
            gpu.hang()
            with held_until_seen(lambda location: location.activity == "synchronizing", release):
                wait(values)
            torch.cuda.synchronize()

    ranks(work, size=1, backend="nccl")


def test_the_waits_for_other_ranks_are_told(ranks):
    def work(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
        value = torch.ones(2, 2)
        waits = [
            ("barrier", dist.barrier),
            ("all_gather_object", lambda: dist.all_gather_object([None, None], rank)),
            ("recv", lambda: dist.send(value, 0) if rank else dist.recv(value, 1)),
            ("new_group", dist.new_group),
            (None, lambda: dist.all_reduce(value, async_op=True).wait()),
            (None, lambda: model(value)),
        ]
        for number, (call, wait) in enumerate(waits):
            turn = Path(f"turn-{number}")
            if rank == 1:
                until(turn.exists, timeout=240)
                wait()
                continue
            with held_until_seen(communicates_in(call), turn.touch):
                wait()

    ranks(work)


def test_a_hook_that_holds_the_gil_is_found_by_a_neighbour(ranks):
    def work(rank):
        def keep_beacon():
            beacon = beacons.make_beacon(threading.main_thread().ident)
            Path("beacon").write_bytes(msgspec.json.encode(beacon))
            has_beacon.set()
            threading.Event().wait()

        def hook(gradient):
            Path("hooked").touch()
            open_fifo(ctypes.PyDLL)

        has_beacon = threading.Event()
        threading.Thread(target=keep_beacon, daemon=True).start()
        has_beacon.wait()
        loss = torch.ones((), device="cuda", requires_grad=True) * 2
        loss.register_hook(hook)
        loss.backward()

    def look():
        location = beacons.inspect(0, beacon, Locator()).location
        return location and is_in("open_fifo")(location) and location

    os.mkfifo("fifo")
    ranks.start(work, size=1, backend="nccl")
    until(Path("hooked").exists)
    beacon = msgspec.json.decode(Path("beacon").read_bytes(), type=Beacon)
    assert until(look).detail.startswith("in autograd's thread")
    release_fifo()
    assert ranks.exit_codes() == [0], ranks.output()


def test_a_stalls_finding_has_the_workers_line_and_the_loops(ranks):
    def work(rank):
        stalls.SHORTEST_STALL = 5
        samples = Samples(open_fifo if rank == 1 else int)
        batches = iter(forked_loader(samples, 1))
        with make_tracker(run_id="run") as tracker:
            for step in batches:
                dist.all_reduce(torch.ones(1))
                tracker.log_metrics({"loss": 1}, step)

    def look():
        with contextlib.suppress(TrackerError):
            return [finding for finding in read_run("runs/run").findings if "open_fifo" in finding.text]

    os.mkfifo("fifo")
    ranks.start(work)
    [finding] = until(look)
    assert (finding.kind, finding.ranks) == ("stall", (1,))
    assert is_in("open_fifo")(finding)
    release_fifo()
    assert ranks.exit_codes() == [0, 0], ranks.output()
