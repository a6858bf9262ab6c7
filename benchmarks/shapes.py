"""A 16 ms training step on two ranks with many keys, in four shapes, against the step with no logging."""

from __future__ import annotations

import functools
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.measure import in_processes, own_cpu, show, spread, target
from ranktrack import make_tracker, read_run

STEP, STEPS, TURNS = 0.016, 60, 7
NAMES = [f"model/layer{index}/grad_norm" for index in range(30_000)]
Rows = list[dict[str, float]]


@functools.cache
def tenth(step: int) -> list[str]:
    return random.Random(step).sample(NAMES[:10_000], 1000)


# What each logs at a step, given one value for all of its keys, and its target.
SHAPES: dict[str, tuple[Callable[[int, float], Rows], float]] = {
    "5,000 keys in one call": (lambda step, value: [dict.fromkeys(NAMES[:5000], value)], 1.10),
    "1,000 calls of one key": (lambda step, value: [{name: value} for name in NAMES[:1000]], 1.25),
    "a random tenth of 10,000 keys": (lambda step, value: [dict.fromkeys(tenth(step), value)], 1.15),
    "one key, after 30,000": (lambda step, value: [dict.fromkeys(["loss"] if step else NAMES, value)], 1.02),
}


def training_step() -> Callable[[], None]:
    """Small matrix products, which let go of the GIL as training does. Both ranks do as many."""
    matrix = torch.rand(192, 192)

    def multiply(count: int) -> float:
        began = time.thread_time()
        for _ in range(count):
            matrix @ matrix
        return time.thread_time() - began

    count = torch.tensor(STEP * 200 / min(multiply(200) for _ in range(10)))
    dist.broadcast(count, 0)
    return lambda: multiply(int(count)) and None


def work(rank: int, shape: str) -> tuple[list[tuple[float, float]], Path]:
    train, rows_at, seconds = training_step(), SHAPES[shape][0], []
    with make_tracker(system_metrics=False) as tracker:

        def turn(steps: range, *, logs: bool) -> np.ndarray:
            """Wall and CPU seconds, until rank 0 has stored all."""
            prepared = [rows_at(step, step / 7 + rank) for step in steps]
            dist.barrier()
            began = time.perf_counter(), own_cpu()
            for step, rows in zip(steps, prepared, strict=True):
                train()
                for row in rows if logs else ():
                    tracker.log_metrics(row, step)
            for _ in range(2):
                tracker.flush()
                dist.barrier()
            return np.array([time.perf_counter(), own_cpu()]) - began

        for steps in (range(first, first + STEPS) for first in range(0, (TURNS + 1) * STEPS, STEPS)):
            seconds += [turn(steps, logs=False), turn(steps, logs=True)]
        seconds.append(turn(steps, logs=False))
    # The first turn, in which the keys are new, is left out.
    ratios = [seconds[at] * 2 / (seconds[at - 1] + seconds[at + 1]) for at in range(3, len(seconds), 2)]
    return [tuple(ratio) for ratio in ratios], tracker.run_dir or Path()


def check(folder: Path, shape: str) -> None:
    expected: dict[str, list[tuple[int, float]]] = {}
    for step in range((TURNS + 1) * STEPS):
        for row in SHAPES[shape][0](step, (step / 7 + (step / 7 + 1)) / 2):
            for key, value in row.items():
                expected.setdefault(key, []).append((step, value))
    assert read_run(folder).metrics == expected


def main() -> None:
    for shape, (_, most) in SHAPES.items():
        ratios, folder = in_processes(work, shape, ranks=2)
        check(folder, shape)
        wall, cpu = zip(*ratios, strict=True)
        show(f"{shape}: time; rank 0's CPU", f"{spread(wall)}; {spread(cpu)}")
        target("  times as long as without", statistics.median(wall), at_most=most)
