"""What the diagnosis adds to a 16 ms training step on two ranks, in CPU time, against `diagnose=False`.

All threads count, as if each microsecond of them held up training. The step ends with the backward pass and
the optimizer step of a small DDP model, so the training loop's hooks run with cold caches.
"""

from __future__ import annotations

import statistics
import time
from collections import Counter

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.measure import in_processes, metrics, show, spread, target
from benchmarks.shapes import cpu_by_thread, training_step
from ranktrack import make_tracker, read_run

TURNS, WARM_UP, STEPS = 3, 300, 1800
STEADY_FROM = 900
"""The first closer look for stragglers is usually over by this step. The target is held against all steps."""


def work(rank: int) -> list[list[list[Counter[str]]]]:
    """For each rank and turn: the extra CPU as a share of the training's by thread, whole and steady."""
    train = training_step()
    model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def turn(*, diagnose: bool) -> list[Counter[str]]:
        marks = []
        with make_tracker(system_metrics=False, diagnose=diagnose) as tracker:
            training = calls = 0.0
            for step in range(-WARM_UP, STEPS):
                if step in (0, STEADY_FROM):
                    marks.append((cpu_by_thread(), training, calls))
                training += train()
                optimizer.zero_grad()
                loss = model(torch.randn(64, 32)).square().mean()
                values, began = metrics(step + WARM_UP, rank), time.thread_time()
                loss.backward()
                optimizer.step()
                tracker.log_metrics(values, step + WARM_UP)
                calls += time.thread_time() - began
            at_end = cpu_by_thread()
        assert not tracker.run_dir or all(f.resolved for f in read_run(tracker.run_dir).findings)
        shares = []
        for before, training_before, calls_before in marks:
            used = {**(at_end - before), "MainThread": calls - calls_before}
            shares.append(Counter({name: used[name] / (training - training_before) for name in used}))
        return shares

    turns = []
    for _ in range(TURNS):
        extras = turn(diagnose=True)
        for extra, without in zip(extras, turn(diagnose=False), strict=True):
            extra.subtract(without)
        turns.append(extras)
    dist.all_gather_object(of_ranks := [turns] * 2, turns)
    return of_ranks


def main() -> None:
    for rank, turns in enumerate(in_processes(work, ranks=2)):
        totals = [whole.total() for whole, _ in turns]
        show(f"rank {rank}: extra CPU", spread(totals, 100, "%"))
        threads = sum((whole for whole, _ in turns), Counter[str]()).most_common(5)
        show("  by thread", ", ".join(f"{name} {share / TURNS:.2%}" for name, share in threads))
        show("  in the second half alone", spread([steady.total() for _, steady in turns], 100, "%"))
        target("  percent of the step", 100 * statistics.median(totals), at_most=0.5)
