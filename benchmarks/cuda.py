"""What NCCL's timing costs, and a GPU step that logs ten CUDA tensors, beside `.item()` alone and W&B."""

from __future__ import annotations

import contextlib
import importlib.util
import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks import nccl_timing, peers
from benchmarks.measure import KEYS, show, spread
from ranktrack import make_tracker, read_run

REPEATS, STEPS = 5, 500


def main() -> None:
    nccl_timing.main()
    if not torch.cuda.is_available():
        show("the rest is skipped", "there is no GPU, so nothing was checked on one")
        return
    peers.keep_local(Path("store").absolute())
    has_wandb = importlib.util.find_spec("wandb") is not None
    matrix, found = torch.randn(2048, 2048, device="cuda"), defaultdict(list)
    with contextlib.ExitStack() as stack:
        tracker = stack.enter_context(make_tracker(rank=0))
        ways = {
            "no logging": lambda values, step: None,
            "ranktrack": tracker.log_metrics,
            ".item()": lambda values, step: [value.item() for value in values.values()],
        }
        if has_wandb:
            log, _ = stack.enter_context(peers.opened("wandb"))
            ways[".item() and W&B"] = lambda values, step: log({k: v.item() for k, v in values.items()}, step)
        for repeat in range(REPEATS):
            for name, way in ways.items():
                torch.cuda.synchronize()
                began, in_call = time.perf_counter(), 0.0
                torch.cuda.set_sync_debug_mode("error" if name == "ranktrack" else "default")
                for step in range(repeat * STEPS, (repeat + 1) * STEPS):
                    values = dict(zip(KEYS, (matrix @ matrix)[0, :10] * 0 + step, strict=True))
                    in_call -= time.perf_counter()
                    way(values, step)
                    in_call += time.perf_counter()
                torch.cuda.set_sync_debug_mode("default")
                torch.cuda.synchronize()
                found[name].append(((time.perf_counter() - began) / STEPS, in_call / STEPS))
    assert tracker.run_dir
    stored = read_run(tracker.run_dir).metrics
    for key in KEYS:
        assert stored[key] == [(step, step) for step in range(REPEATS * STEPS)], key
    show(f"{torch.cuda.get_device_name()}, microseconds", "the step; the call")
    for name, samples in found.items():
        show(name, "; ".join(spread(column, 1e6) for column in zip(*samples, strict=True)))
