"""Holds what all parts of one rank's training code share, and does the work of its device."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.incidents.injector import Injector
from benchmarks.incidents.outcome import LEDGER_FILE, Event, append_line
from benchmarks.incidents.plans import Plan
from tests.support import gpu

LENGTH = 5
WIDTH = 16
BATCH_SIZE = 16
"""A batch of sequences has this shape, unless the plan makes it uneven: (BATCH_SIZE, LENGTH, WIDTH)."""


class Process:
    def __init__(self, plan: Plan, rank: int) -> None:
        self.plan = plan
        self.rank = rank
        self.injector = Injector(plan, rank)
        self.has_gpu = plan.backend == "nccl"
        self.device = torch.device("cuda", rank) if self.has_gpu else torch.device("cpu")
        self.stage = plan.stage_of(rank)
        self.is_last_stage = self.stage == plan.stages - 1

    def compute(self, seconds: float) -> None:
        """Runs kernels for about this long. A GPU only queues them, and a CPU makes the caller wait."""
        jitter = self.plan.jitter / 3  # Kernels vary less than storage does.
        seconds *= random.uniform(1 - jitter, 1 + jitter)
        if self.has_gpu:
            gpu.work(seconds + self.injector.extra_kernel_seconds(seconds))
        else:
            time.sleep(seconds)

    def synchronize(self) -> None:
        if self.has_gpu:
            torch.cuda.current_stream().synchronize()

    @contextlib.contextmanager
    def planned_pause(self) -> Iterator[None]:
        """Records a time in which others may wait for this rank by design. Its GPU's backlog is no part."""
        self.synchronize()
        began = time.time()
        yield
        append_line(Path(LEDGER_FILE), Event("pause", self.rank, began, time.time()))

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.has_gpu or self.plan.has_blocking_copy:
            return tensor.to(self.device)
        return tensor.pin_memory().to(self.device, non_blocking=True)
