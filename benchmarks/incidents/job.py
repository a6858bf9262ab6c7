"""Runs one plan on real ranks, as torchrun would: the store lives outside them."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
from torch.distributed import TCPStore

from .injector import BEGAN
from .plans import Plan

# Imported once, by the process that all ranks are forked from.
PRELOAD = (
    *("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"),
    *("ranktrack", f"{__package__}.training", __name__),
)


@dataclass(frozen=True)
class Job:
    folder: Path
    ranks: list[BaseProcess]

    @property
    def run_folder(self) -> Path:
        return self.folder / "runs" / "job"

    @property
    def fault_time(self) -> float | None:
        """When the fault began, by `time.time`; None until it has."""
        file = self.folder / BEGAN
        return float(file.read_text()) if file.exists() else None

    @property
    def finished(self) -> bool:
        return all(rank.exitcode == 0 for rank in self.ranks)

    def check(self) -> None:
        """Raises ChildProcessError if a rank has crashed."""
        for number, rank in enumerate(self.ranks):
            if rank.exitcode:
                output = (self.folder / f"rank{number}.log").read_text(errors="replace")
                raise ChildProcessError(f"rank {number} ended with {rank.exitcode}:\n{output[-1500:]}")

    def wait_for_fault(self, timeout: float = 120) -> float:
        deadline = time.monotonic() + timeout
        while (began := self.fault_time) is None:
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"the fault has not begun after {timeout} s; see {self.folder}")
            time.sleep(0.1)
        return began


@contextlib.contextmanager
def running(plan: Plan, folder: Path) -> Iterator[Job]:
    """Start the plan's job in a new `folder`. On leaving, all its processes are killed."""
    folder = folder.absolute()
    folder.mkdir(parents=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(PRELOAD))
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {
        **os.environ,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(plan.ranks)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "GROUP_RANK": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_RUN_ID": plan.name,
    }
    ranks = [context.Process(target=_rank, args=(plan, r, folder, environment)) for r in range(plan.ranks)]
    load = [context.Process(target=_load_a_core) for _ in os.sched_getaffinity(0) if plan.loaded]
    started = []
    try:
        for process in ranks + load:
            process.start()
            started.append(process)
        yield Job(folder, ranks)
    finally:
        _kill(started)


def _kill(processes: list[BaseProcess]) -> None:
    """SIGKILL ends a stopped process too. The group has a dead rank's children, if they stayed in it."""
    doomed = []
    for process in filter(BaseProcess.is_alive, processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            doomed += [found := psutil.Process(process.pid), *found.children(recursive=True)]
    for each in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _rank(plan: Plan, rank: int, folder: Path, environment: dict[str, str]) -> None:
    import torch

    from .training import Trainer

    os.setsid()  # as under torchrun; Linux shares the cores out by session
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    with Path(f"rank{rank}.log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    Trainer(plan, rank).run()


def _load_a_core() -> None:
    os.setsid()
    while multiprocessing.parent_process().is_alive():
        sum(range(10**6))
