"""Runs a function on several ranks: real processes in a real group, forked from one that has torch loaded."""

import gc
import multiprocessing
import os
import pickle
import sys
from pathlib import Path

import cloudpickle

from tests.support.jobs import free_port, until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "ranktrack._api.factory", "pytest", "cloudpickle"])


def _main(work, rank, size, port, backend, folder, environ, path):
    import torch.distributed as dist

    gc.freeze()  # Collecting the preloaded modules would be slow, and would copy their pages.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    sys.path[:] = path
    with Path(f".rank-{rank}.log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if backend:
        dist.init_process_group(backend, init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    Path(f".rank-{rank}.result").write_bytes(pickle.dumps(pickle.loads(work)(rank)))
    if dist.is_initialized():
        dist.destroy_process_group()


class Ranks:
    """Call it to get what `work(rank)` returns on each rank."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []
        self.processes = []

    def __call__(self, work, size=2, backend="gloo"):
        assert self.start(work, size, backend).exit_codes() == [0] * size, self.output()
        return [pickle.loads((self._folder / f".rank-{rank}.result").read_bytes()) for rank in range(size)]

    def start(self, work, size=2, backend="gloo"):
        shared = size, free_port(), backend, self._folder, dict(os.environ), sys.path
        work = cloudpickle.dumps(work)
        self.processes = [_context.Process(target=_main, args=(work, rank, *shared)) for rank in range(size)]
        self._started += self.processes
        for process in self.processes:
            process.start()
        return self

    def exit_codes(self):
        until(lambda: not any(process.is_alive() for process in self.processes), timeout=150)
        return [process.exitcode for process in self.processes]

    def output(self, rank="*"):
        return "".join(log.read_text() for log in sorted(self._folder.glob(f".rank-{rank}.log")))

    def clean_up(self):
        for process in self._started:
            process.kill()
            process.join()
