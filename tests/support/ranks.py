"""Runs a function on several ranks, which are real processes in a real process group.

They are forked from `multiprocessing`'s fork server, which has torch and ranktrack loaded, so that a rank
starts in milliseconds. The function travels by cloudpickle, so it may be a closure. The server has
the GPU stand-in loaded too, so that NCCL ranks start as fast as gloo ones.
"""

import gc
import multiprocessing
import os
import pickle
import sys
from pathlib import Path

import cloudpickle

from tests.support import gpu
from tests.support.jobs import free_port, require, until

TIMEOUT = 300
"""A test fails if its ranks still run after this many seconds."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "ranktrack._api.factory", "pytest", "cloudpickle"])


def gpu_environment(folder, count=8):
    """Returns the variables that give processes the stand-in's GPUs. It skips the test if they cannot."""
    require(not gpu.what_is_missing(), gpu.what_is_missing())
    return gpu.environment(folder, count)


def _uses_nccl(backend):
    return "nccl" in (backend or "")


def _main(work, rank, size, port, backend, folder, environ, path):
    """Runs in a rank's process, which first takes over the folder and the settings of its test."""
    import torch.distributed as dist

    gc.freeze()  # Collecting the preloaded modules would be slow, and would copy their pages.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    sys.path[:] = path
    with Path(f".rank-{rank}.log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if _uses_nccl(backend):
        sys.modules["torch"].cuda.set_device(rank)
    if backend:
        dist.init_process_group(backend, init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    Path(f".rank-{rank}.result").write_bytes(pickle.dumps(pickle.loads(work)(rank)))
    if dist.is_initialized():
        dist.destroy_process_group()


class Ranks:
    """The ranks of one test. `processes` holds those of the latest start, in the order of their ranks."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []
        self.processes = []

    def __call__(self, work, size=2, backend="gloo"):
        """Returns what `work(rank)` returns on each rank. Every rank must exit with 0."""
        assert self.start(work, size, backend).exit_codes() == [0] * size, self.output()
        return [pickle.loads((self._folder / f".rank-{rank}.result").read_bytes()) for rank in range(size)]

    def start(self, work, size=2, backend="gloo"):
        """Starts `work(rank)` on each rank. With None as the backend, the ranks form no process group.

        With NCCL, each rank's current device is the stand-in's GPU of its number.
        """
        environ = dict(os.environ)
        if _uses_nccl(backend):
            environ.pop("CUDA_VISIBLE_DEVICES", None)
            environ |= gpu_environment(self._folder, max(size, 8))
        gpu.start_fork_server()
        shared = size, free_port(), backend, self._folder, environ, sys.path
        work = cloudpickle.dumps(work)
        self.processes = [_context.Process(target=_main, args=(work, rank, *shared)) for rank in range(size)]
        self._started += self.processes
        for process in self.processes:
            process.start()
        return self

    def exit_codes(self):
        """Waits for the ranks to end, and returns their exit codes."""
        until(lambda: not any(process.is_alive() for process in self.processes), timeout=TIMEOUT)
        return [process.exitcode for process in self.processes]

    def output(self, rank="*"):
        """Returns what one rank, or else every rank, has printed in this test."""
        return "".join(log.read_text() for log in sorted(self._folder.glob(f".rank-{rank}.log")))

    def clean_up(self):
        for process in self._started:
            process.kill()
            process.join()
