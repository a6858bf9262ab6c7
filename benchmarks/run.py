"""An unchanged W&B script under `ranktrack run`, beside W&B itself and trackio in its place."""

from __future__ import annotations

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import peers
from benchmarks.measure import show, spread, timed
from ranktrack import list_runs

REPEATS, SIZES = 5, ((10, 2000), (100, 2000), (10, 20_000))
SCRIPT = """
import sys, time
wandb, keys, steps = __import__(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
wandb.init(project="peer")
rows = [{f"key{key}": step + key / 8 for key in range(keys)} for step in range(steps)]
began = time.perf_counter()
for step, row in enumerate(rows):
    wandb.log(row, step=step)
open("seconds", "w").write(str((time.perf_counter() - began) / steps))
wandb.finish()
"""
LAUNCHER = ("-m", "ranktrack", "run")
WAYS = {"ranktrack run": (LAUNCHER, "wandb"), "wandb": ((), "wandb"), "trackio": ((), "trackio")}


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def main() -> None:
    peers.keep_local(Path("store").absolute())
    Path("script.py").write_text(SCRIPT)
    for keys, steps in SIZES:
        calls, totals = defaultdict(list), defaultdict(list)
        for _ in range(REPEATS):
            for name, (launcher, module) in WAYS.items():
                totals[name].append(timed(python, *launcher, "script.py", module, keys, steps))
                calls[name].append(float(Path("seconds").read_text()))
        metrics = list_runs()[-1].metrics
        assert all(metrics[f"key{k}"] == [(s, s + k / 8) for s in range(steps)] for k in range(keys))
        show(f"{keys} keys, {steps:,} steps", "one call; the whole process")
        for name in WAYS:
            show(name, f"{spread(calls[name], 1e6, ' µs')}; {spread(totals[name], 1, ' s')}")
    Path("empty.py").touch()
    show("an empty script", spread([timed(python, *LAUNCHER, "empty.py") for _ in range(REPEATS)], 1, " s"))
