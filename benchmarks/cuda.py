"""The time of a GPU step that logs ten CUDA tensors, beside `.item()` plus W&B."""

from __future__ import annotations

import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.measure import KEYS, show, spread
from ranktrack import make_tracker, read_run

REPEATS, STEPS = 5, 500


def main() -> None:
    if not torch.cuda.is_available():
        show("skipped", "there is no GPU")
        return
    peers.keep_local(Path("store").absolute())
    matrix, found = torch.randn(2048, 2048, device="cuda"), defaultdict(list)
    with make_tracker("wandb") as tracker, peers.opened("wandb") as (log, _):
        ways = {
            "no logging": lambda values, step: None,
            "ranktrack": tracker.log_metrics,
            ".item() and W&B": lambda values, step: log({k: v.item() for k, v in values.items()}, step),
        }
        for repeat in range(REPEATS):
            for name, way in ways.items():
                torch.cuda.synchronize()
                began = time.perf_counter()
                torch.cuda.set_sync_debug_mode("error" if name == "ranktrack" else "default")
                for step in range(repeat * STEPS, (repeat + 1) * STEPS):
                    way(dict(zip(KEYS, (matrix @ matrix)[0, :10] * 0 + step, strict=True)), step)
                torch.cuda.set_sync_debug_mode("default")
                torch.cuda.synchronize()
                found[name].append((time.perf_counter() - began) / STEPS)
    assert tracker.run_dir
    assert read_run(tracker.run_dir).metrics[KEYS[0]] == [(step, step) for step in range(REPEATS * STEPS)]
    for name, samples in found.items():
        show(name, spread(samples, 1e6, " µs"))
