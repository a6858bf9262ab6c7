"""A histogram of CPU values, beside `wandb.Histogram` of the same."""

from __future__ import annotations

import statistics

import numpy as np
import wandb

from benchmarks.measure import show, spread, target, timed
from ranktrack import make_tracker, read_run

REPEATS = 15


def main() -> None:
    for count in (1_000_000, 10_000_000):
        for kind in ("float32", "float64"):
            values = np.random.default_rng(0).normal(size=count).astype(kind)
            ours, theirs = list[float](), list[float]()
            with make_tracker(system_metrics=False) as tracker:
                for _ in range(REPEATS):
                    ours.append(timed(tracker.log_histogram, "weights", values))
                    theirs.append(timed(wandb.Histogram, values))
            assert tracker.run_dir
            stored = read_run(tracker.run_dir).histograms["weights"]
            assert [histogram.count for _, histogram in stored] == [count] * REPEATS
            show(f"{count:,} {kind}: log_histogram", spread(ours, 1e3, " ms"))
            show(f"{count:,} {kind}: wandb.Histogram", spread(theirs, 1e3, " ms"))
            target("ours / theirs", statistics.median(ours) / statistics.median(theirs), at_most=1)
