"""Kills a process in each of the real ways, and uses up memory or a disk."""

from __future__ import annotations

import ctypes
import math
import mmap
import operator
import os
import random
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from tests.support import gpu

from ..plans import Fault, Plan

_DISK = Path("disk")
_SHAPES: dict[str, Callable[[float], float]] = {
    "steady": lambda time: time,
    "bursts": lambda time: math.floor(12 * time) / 12,
    "noisy": lambda time: time + random.uniform(-0.04, 0.04),
    "quickening": lambda time: time**2,
    "saturating": lambda time: 1 - math.exp(-3 * time),
    "capped": lambda time: min(time, 1),
    "rotating": lambda time: math.floor(4 * time) / 4,
}
"""Each gives the share of a fault's size that has been taken, after a share of its seconds."""
_KEPT_CHECKPOINTS = 3


def deadly_calls(way: str, plan: Plan) -> list[Callable[[], object]]:
    """Returns the calls that end the process. None is our Python code, so the caller's line is to blame."""
    if way == "bus_error":
        with tempfile.TemporaryFile() as file:
            file.truncate(mmap.PAGESIZE)
            shard = mmap.mmap(file.fileno(), mmap.PAGESIZE)
            file.truncate(0)
        return [shard.read_byte]
    if way == "memory":
        return [partial(torch.ones, plan.limit[1], dtype=torch.uint8)]
    if way == "disk":
        state = torch.ones(plan.limit[1] + 1, dtype=torch.uint8)
        path = _DISK / "last.pt"
        return [random.choice((partial(torch.save, state, path), partial(path.write_bytes, state.numpy())))]
    if way == "cuda_error":
        gpu.fail(random.choice((gpu.ECC_ERROR, gpu.DEVICE_SIDE_ASSERT)))
        return [torch.cuda.synchronize]
    errors = (
        partial(int, "n/a"),
        partial(operator.getitem, {}, "label"),
        partial(open, "missing-shard"),
        partial(torch.add, torch.ones(2), torch.ones(3)),
    )
    return {
        "error": [random.choice(errors)],
        "exit": [partial(sys.exit, 3)],
        "bare_exit": [partial(os._exit, 3)],
        "segfault": [partial(ctypes.string_at, 0)],
        "abort": [os.abort],
        "sigkill": [partial(os.kill, os.getpid(), signal.SIGKILL)],
        "sigterm": [partial(os.kill, os.getpid(), signal.SIGTERM), partial(time.sleep, 60)],
        "terminate_job": [partial(os.kill, os.getppid(), signal.SIGTERM)],
        "gpu_memory": [partial(torch.empty, 1 << 36, device="cuda")],
    }[way]


class Hoard:
    """Holds as much of a resource as the fault's shape asks for."""

    def __init__(self, fault: Fault) -> None:
        self._fault = fault
        self._began = time.monotonic()
        self._taken = 0
        self._pieces: list[tuple[int, torch.Tensor | Path]] = []

    def grow(self) -> None:
        fault = self._fault
        wanted = int(fault.size * _SHAPES[fault.shape]((time.monotonic() - self._began) / fault.seconds))
        while self._pieces and self._taken > wanted:
            self._taken -= self._release(-1)
        if wanted > self._taken:
            self._pieces.append((wanted - self._taken, self._take(wanted - self._taken)))
            self._taken = wanted
        if fault.shape == "rotating" and len(self._pieces) > _KEPT_CHECKPOINTS:
            self._release(0)

    def _take(self, size: int) -> torch.Tensor | Path:
        if self._fault.way == "gpu_memory":
            # The stand-in never runs out, and its NVML says only what it is told.
            torch.cuda.set_per_process_memory_fraction(0.99)
            piece = torch.empty(size, dtype=torch.uint8, device="cuda")
            gpu.set_state(torch.cuda.current_device(), memory_used=torch.cuda.memory_reserved() + (1 << 29))
            return piece
        piece = torch.ones(size, dtype=torch.uint8)
        if self._fault.way == "disk":
            path = _DISK / f"{uuid.uuid4().hex}.pt"
            torch.save(piece, path)
            return path
        return piece.share_memory_() if self._fault.way == "shared_memory" else piece

    def _release(self, index: int) -> int:
        size, piece = self._pieces.pop(index)
        if isinstance(piece, Path):
            piece.unlink()
        return size
