"""A 16 ms training step on two ranks with many keys, in four shapes, against the step with no logging.

The target is held against CPU time: that of the calls and of all other threads of rank 0, as if each
microsecond of it held up training. Wall time is shown too, but a shared machine's drift swamps a few percent.
"""

from __future__ import annotations

import functools
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.measure import in_processes, own_cpu, show, spread, target
from ranktrack import make_tracker, read_run

STEP, STEPS, TURNS = 0.016, 100, 5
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


def training_step() -> Callable[[], float]:
    """Small matrix products, which let go of the GIL as training does. It returns its CPU time."""
    matrix = torch.rand(192, 192)

    def multiply(count: int) -> float:
        began = time.thread_time()
        for _ in range(count):
            matrix @ matrix
        return time.thread_time() - began

    count = torch.tensor(STEP * 200 / statistics.median(multiply(200) for _ in range(20)))
    dist.broadcast(count, 0)
    return functools.partial(multiply, int(count))


def work(rank: int, shape: str) -> tuple[list[tuple[float, float, float]], Path]:
    """For each turn: the ratios of wall time and of CPU time, and the milliseconds of a step."""
    train, rows_at, turns = training_step(), SHAPES[shape][0], []
    with make_tracker(system_metrics=False) as tracker:

        def turn(steps: range, *, logs: bool) -> tuple[float, float, float]:
            """Seconds of wall time, of all CPU and of training's own, until rank 0 has stored all."""
            prepared = [rows_at(step, step / 7 + rank) if logs else [] for step in steps]
            dist.barrier()
            wall, cpu, training = time.perf_counter(), own_cpu(), 0.0
            for step, rows in zip(steps, prepared, strict=True):
                training += train()
                for row in rows:
                    tracker.log_metrics(row, step)
            for _ in range(2):
                tracker.flush()
                dist.barrier()
            return time.perf_counter() - wall, own_cpu() - cpu, training

        for steps in (range(first, first + STEPS) for first in range(0, (TURNS + 1) * STEPS, STEPS)):
            (wall, cpu, training), (wall_without, *_) = turn(steps, logs=True), turn(steps, logs=False)
            turns.append((wall / wall_without, cpu / training, 1e3 * training / STEPS))
    return turns[1:], tracker.run_dir or Path()  # in the first turn, the keys are new


def check(folder: Path, shape: str) -> None:
    expected: dict[str, list[tuple[int, float]]] = {}
    for step in range((TURNS + 1) * STEPS):
        for row in SHAPES[shape][0](step, (step / 7 + (step / 7 + 1)) / 2):
            for key, value in row.items():
                expected.setdefault(key, []).append((step, value))
    assert read_run(folder).metrics == expected


def main() -> None:
    for shape, (_, most) in SHAPES.items():
        turns, folder = in_processes(work, shape, ranks=2)
        check(folder, shape)
        wall, cpu, step = zip(*turns, strict=True)
        show(f"{shape}: CPU; wall time", f"{spread(cpu)}; {spread(wall)}; a step is {spread(step, 1, ' ms')}")
        target("  times the CPU of the step alone", statistics.median(cpu), at_most=most)
