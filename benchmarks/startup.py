"""`import ranktrack` and `make_tracker`, beside importing one SDK; torch is already loaded."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import peers
from benchmarks.measure import show, spread, target
from ranktrack import list_runs

REPEATS = 5
CODE = {
    "ranktrack": "import ranktrack; tracker = ranktrack.make_tracker('wandb')",
    **{name: f"import {name}" for name in ("wandb", "comet_ml", "mlflow")},
}


def main() -> None:
    peers.keep_local(Path("store").absolute())
    found = defaultdict(list)
    for _ in range(REPEATS):
        for name, code in CODE.items():
            timed = f"import time, torch; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
            result = subprocess.run([sys.executable, "-c", timed], check=True, capture_output=True)
            found[name].append(float(result.stdout))
    assert [run.status for run in list_runs()] == ["finished"] * REPEATS
    for name, samples in found.items():
        show(CODE[name][:50], spread(samples, 1e3, " ms"))
    ours, *theirs = map(statistics.median, found.values())
    target("fastest SDK import / ours", min(theirs) / ours, at_least=1)
