"""Runs a test on the stand-in's GPUs, or on real ones under `make gpu`, which sets TEST_REAL_GPUS.

`make gpu` runs with the user's own Python and without conftest.py, so nothing here needs a fixture.
"""

import contextlib
import functools
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from tests.support import gpu
from tests.support.isolation import isolate
from tests.support.jobs import TIMEOUT, free_port

ARE_REAL = "TEST_REAL_GPUS" in os.environ

stand_in_only = pytest.mark.skipif(ARE_REAL, reason="it needs a GPU that can be made to hang or to fail")


def run_on_gpus(work, folder, size=1, backend=None, gpus=1):
    """Runs `work(rank)` in fresh processes, since a CUDA error lasts and a context cannot be closed.

    On the stand-in it also checks that no background thread, such as ranktrack's, has called CUDA.
    """
    if ARE_REAL:
        _run_on_real_gpus(work, folder, size, backend, gpus)
    else:
        _run_on_stand_in(work, folder, size, backend)


@contextlib.contextmanager
def busy_gpu():
    """Keeps the current stream busy, and fails the test if the block waits for it.

    The stand-in hangs until the block ends. A real GPU gets some seconds of work.
    """
    if ARE_REAL:
        gpu.work(3)
    else:
        gpu.hang()
    stream = torch.cuda.current_stream()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
        assert not stream.query()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        if not ARE_REAL:
            gpu.resume()


def _run_on_stand_in(work, folder, size, backend):
    from tests.support.ranks import Ranks, gpu_environment  # It needs cloudpickle.

    ranks = Ranks(folder)
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        stack.callback(ranks.clean_up)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in gpu_environment(folder).items():
            patch.setenv(name, value)
        calls = ranks(functools.partial(_background_calls_of, work), size, backend)
    assert not any(calls), f"background threads have called CUDA: {calls}"


def _background_calls_of(work, rank):
    work(rank)
    return gpu.background_calls()


def _run_on_real_gpus(work, folder, size, backend, gpus):
    needed = size if backend == "nccl" else gpus
    if torch.cuda.device_count() < needed:
        pytest.skip(f"needs {needed} CUDA device(s)")
    job = torch.multiprocessing.spawn(_start, (work, folder, size, backend, free_port()), size, join=False)
    deadline = time.monotonic() + TIMEOUT
    try:
        while not job.join(1):
            assert time.monotonic() < deadline, f"it has not ended within {TIMEOUT} s"
    finally:
        for process in job.processes:
            process.kill()


def _start(rank, work, folder, size, backend, port):
    os.chdir(folder)
    isolate(os.environ)
    os.environ["RANKTRACK_SYSTEM_METRICS"] = "0"
    if backend == "nccl":
        torch.cuda.set_device(rank)
    if backend:
        dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    work(rank)
    if backend:
        dist.destroy_process_group()
