"""One uneven validation set on two ranks, scored three ways beside the truth."""

from __future__ import annotations

import torch
import torch.distributed as dist

from benchmarks.measure import in_processes, show
from ranktrack import make_tracker

SAMPLES, BATCH = 257, 64


def work(rank: int) -> dict[str, float]:
    # Sorted from hard to easy, as a set that is sorted by length or class often is.
    correct = (
        torch.rand(SAMPLES, generator=torch.Generator().manual_seed(0)) < torch.linspace(0, 1, SAMPLES)
    ).double()
    shard = correct.tensor_split(2)[rank]
    batches = shard.split(BATCH)
    batch_means = torch.stack([batch.mean() for batch in batches]).mean()
    dist.all_reduce(batch_means)
    with make_tracker("disabled") as tracker:
        for batch in batches:
            tracker.log_metrics({"accuracy": batch.mean()}, 0, weight=len(batch))
        return {
            "the truth, in one pass": correct.mean().item(),
            "rank 0 alone": shard.mean().item(),
            "all-reduced batch means": batch_means.item() / 2,
            "ranktrack": tracker.all_reduce()["accuracy"],
        }


def main() -> None:
    for name, accuracy in in_processes(work, ranks=2).items():
        show(name, f"{accuracy:.6f}")
