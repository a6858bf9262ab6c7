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


def work(rank: int) -> list[list[tuple[float, Counter[str]]]]:
    """For each rank and turn: the extra CPU as a share of the training's, in all and by thread."""
    train = training_step()
    model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def turn(*, diagnose: bool) -> Counter[str]:
        with make_tracker(system_metrics=False, diagnose=diagnose) as tracker:
            training = calls = 0.0
            for step in range(-WARM_UP, STEPS):
                if step == 0:
                    before, training, calls = cpu_by_thread(), 0.0, 0.0
                training += train()
                optimizer.zero_grad()
                loss = model(torch.randn(64, 32)).square().mean()
                values, began = metrics(step + WARM_UP, rank), time.thread_time()
                loss.backward()
                optimizer.step()
                tracker.log_metrics(values, step + WARM_UP)
                calls += time.thread_time() - began
            used = cpu_by_thread() - before
        assert not tracker.run_dir or all(f.resolved for f in read_run(tracker.run_dir).findings)
        used["MainThread"] = calls
        return Counter({name: seconds / training for name, seconds in used.items()})

    turns = []
    for _ in range(TURNS):
        extra = turn(diagnose=True)
        extra.subtract(turn(diagnose=False))
        turns.append((extra.total(), extra))
    dist.all_gather_object(of_ranks := [turns] * 2, turns)
    return of_ranks


def main() -> None:
    for rank, turns in enumerate(in_processes(work, ranks=2)):
        totals = [total for total, _ in turns]
        show(f"rank {rank}: extra CPU", spread(totals, 100, "%"))
        threads = sum((extra for _, extra in turns), Counter[str]()).most_common(5)
        show("  by thread", ", ".join(f"{name} {share / TURNS:.2%}" for name, share in threads))
        target("  percent of the step", 100 * statistics.median(totals), at_most=0.5)
