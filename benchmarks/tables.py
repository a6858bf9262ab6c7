"""Rows of 2 kB from each of two ranks, beside `gather_object` and a W&B table on rank 0."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks.measure import in_processes, own_cpu, settle, show, spread, target
from benchmarks.peers import keep_local
from ranktrack import make_tracker, read_run

STEPS, ROWS_A_SECOND = 20, 1280
WORDS = (
    *("the", "answer", "is", "so", "we", "first", "add", "42,"),
    *("then", "divide", "by", "seven.", "x = 3\n"),
)

Rows = list[dict[str, Any]]


def completions(count: int) -> Rows:
    def text(length: int) -> str:
        return " ".join(random.choices(WORDS, k=length))[:length]

    return [{"prompt": text(400), "completion": text(1600), "reward": random.random()} for _ in range(count)]


def time_steps(log: Callable[[Rows, int], object], count: int) -> tuple[list[float], float]:
    """How long each step held the caller, and the CPU time of this process for a step."""
    held, steps = [], [completions(count) for _ in range(STEPS)]
    cpu = own_cpu()
    for step, rows in enumerate(steps):
        dist.barrier()  # as the gradients' all-reduce would, so that nobody waits for a late rank
        began = time.perf_counter()
        log(rows, step)
        held.append(time.perf_counter() - began)
        time.sleep(count / ROWS_A_SECOND)
    return held, (own_cpu() - cpu) / STEPS


def ours(rank: int, count: int) -> tuple[list[float], float]:
    with make_tracker(system_metrics=False) as tracker:
        settle(rank)
        found = time_steps(lambda rows, step: tracker.log_table("samples", rows, step), count)
    if tracker.run_dir:
        assert len(read_run(tracker.run_dir).tables["samples"]) == 2 * STEPS * count
    return found


def gathered(rank: int, count: int) -> tuple[list[float], float]:
    """With an incremental table, which is W&B's quickest way to append."""
    import wandb

    keep_local(Path("peers").absolute())
    run = wandb.init(settings=wandb.Settings(console="off", silent=True)) if rank == 0 else None
    table = wandb.Table(["step", "prompt", "completion", "reward"], log_mode="INCREMENTAL")

    def log(rows: Rows, step: int) -> None:
        parts: list[Any] = [None, None]
        dist.gather_object(rows, parts if run else None)
        if run:
            for row in parts[0] + parts[1]:
                table.add_data(step, *row.values())
            run.log({"samples": table}, step)

    settle(rank)
    found = time_steps(log, count)
    if run:
        run.finish()
    return found


def main() -> None:
    for count in (64, 640):
        (held, cpu), (theirs, their_cpu) = (in_processes(work, count, ranks=2) for work in (ours, gathered))
        show(f"{count} rows: log_table holds rank 0", spread(held, 1e3, " ms"))
        show(f"{count} rows: gather_object and W&B hold it", spread(theirs, 1e3, " ms"))
        show(
            "CPU time of rank 0's process for a step", f"{cpu * 1e3:.1f} ms, and W&B {their_cpu * 1e3:.1f} ms"
        )
        target("theirs / ours", statistics.median(theirs) / statistics.median(held), at_least=20)
        first, last = statistics.median(held[: STEPS // 4]), statistics.median(held[-STEPS // 4 :])
        target("our last quarter of the steps / our first", last / first, at_most=1.5)
