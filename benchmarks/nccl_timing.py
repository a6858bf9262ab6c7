"""What NCCL's timing costs. Diagnosis turns it on, to tell a hung GPU from one that waits for its peers.

It is a part of the `cuda` benchmark. Without a GPU it runs on the tests' stand-in, where the figures cover
torch's own work but not the driver's.
"""

from __future__ import annotations

import os
import time
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.measure import in_processes, show, spread
from tests.support import gpu

REPEATS = 41
COLLECTIVES = 100
"""A step has this many. They fit into a stream's queue, so the host never waits while it queues them."""
GPU_WORK = 0.0005
"""The GPU works this many seconds before each collective, so that the host runs ahead, as in training."""


class Step(NamedTuple):
    """The seconds for each collective of one step."""

    in_call: float
    """It is the calling thread's CPU time."""
    cpu: float
    """It includes torch's watchdog and, on the stand-in, the threads that play the GPU."""
    whole: float


def main() -> None:
    if torch.cuda.is_available():
        name = torch.cuda.get_device_name()
        ranks = min(2, torch.cuda.device_count())
        environment = {}
    elif gpu.what_is_missing():
        show("skipped", str(gpu.what_is_missing()))
        return
    else:
        name = "stand-in"
        ranks = 2
        environment = gpu.environment(".")
    with mock.patch.dict(os.environ, environment):
        os.environ.pop("TORCH_NCCL_ENABLE_TIMING", None)
        steps = in_processes(_measure, ranks=ranks)

    show(f"{name}, {ranks} ranks, microseconds a collective", "the call; CPU of all threads; the step")
    differences = [
        Step(*(on - off for on, off in zip(timed, untimed, strict=True))) for untimed, timed in steps
    ]
    rows = {
        "NCCL's timing off": [untimed for untimed, _ in steps],
        "NCCL's timing on": [timed for _, timed in steps],
        "the difference": differences,
    }
    for label, samples in rows.items():
        show(label, "; ".join(spread(column, 1e6) for column in zip(*samples, strict=True)))


def _measure(rank: int = 0) -> list[tuple[Step, Step]]:
    """Alternates between two groups, since a group's timing cannot be turned off again."""
    if not dist.is_initialized():  # With one GPU, there is one rank.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.cuda.set_device(rank)
    untimed = dist.new_group(backend="nccl")
    timed = dist.new_group(backend="nccl")
    timed._enable_collectives_timing()
    values = torch.zeros(1024, device="cuda")
    steps = [(_step(untimed, values), _step(timed, values)) for _ in range(1 + REPEATS)]
    return steps[1:]  # The first makes the communicators and the events.


def _step(group: dist.ProcessGroup, values: torch.Tensor) -> Step:
    began_cpu = time.process_time()
    began = time.perf_counter()
    in_call = 0.0
    for _ in range(COLLECTIVES):
        gpu.work(GPU_WORK)
        called = time.thread_time()
        dist.all_reduce(values, group=group)
        in_call += time.thread_time() - called
    torch.cuda.synchronize()
    whole = time.perf_counter() - began
    group._wait_for_pending_works()  # The watchdog's share of the work counts too.
    cpu = time.process_time() - began_cpu
    return Step(in_call / COLLECTIVES, cpu / COLLECTIVES, whole / COLLECTIVES)
