"""Searching 10,000 runs, against the plain `ls` from before it could search.

Each command is a fresh process that prints into a pipe, with compiled bytecode as after an install.
The old code is taken from git.
"""

from __future__ import annotations

import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from benchmarks.measure import metrics, show, spread, target
from ranktrack import make_tracker
from ranktrack._journal import lines
from ranktrack._journal.layout import JOURNAL, SYNOPSIS
from ranktrack._journal.read import summary
from ranktrack._journal.write.folder import save_summary
from ranktrack._model.entries import ParamsEntry

RUNS, REPEATS, BEFORE = 10_000, 5, "a9ec107"
SEARCHES = {
    "a hundredth of the runs": (RUNS // 100, "--where", f"trial<{RUNS // 100}", "--sort=-train/metric0"),
    "half of the runs": (RUNS // 2, "--where", f"trial<{RUNS // 2}", "--sort=-train/metric0"),
}


def write_runs() -> None:
    """Copies of one real run with 30 params and ten metrics, each with an id and a param of its own."""
    params = {f"model.option{index}": index / 7 for index in range(29)}
    with make_tracker(dir="first", params=params, project="sweep", console="off") as tracker:
        for step in range(100):
            tracker.log_metrics(metrics(step), step)
    assert tracker.run_dir
    journal, run = (tracker.run_dir / JOURNAL).read_bytes(), summary.load(tracker.run_dir)
    for trial in range(RUNS):
        folder = Path("runs", f"20260101-120000-{trial:06x}")
        folder.mkdir(parents=True)
        (folder / JOURNAL).write_bytes(journal + lines.encode(ParamsEntry({"trial": trial}, 0.0)))
        save_summary(msgspec.structs.replace(run, id=folder.name, name=f"trial-{trial}"), folder)


def ls(rows: int, *words: str, source: str = "") -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    command = [sys.executable, "-m", "ranktrack", "ls", *words]
    began, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    python = {"PYTHONPATH": source, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": "bytecode"}
    output = subprocess.check_output(command, env=os.environ | python)
    seconds = time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
    assert output.count(b"\n") == 1 + rows
    return seconds


def main() -> None:
    archive = subprocess.check_output(["git", "-C", Path(__file__).parents[1], "archive", BEFORE, "trackers"])
    subprocess.run(["tar", "x"], input=archive, check=True)
    write_runs()
    show("the first ls, which makes every synopsis; its CPU", "{:.1f} s; {:.1f} s".format(*ls(RUNS)))
    assert len(list(Path("runs").glob(f"*/{SYNOPSIS}"))) == RUNS
    ls(RUNS, source="trackers")
    cases = {"all runs": (RUNS,), **SEARCHES}
    rounds = [[ls(RUNS, source="trackers"), *(ls(*case) for case in cases.values())] for _ in range(REPEATS)]
    before = statistics.median(found[0][0] for found in rounds)
    for name, samples in zip((f"all runs at {BEFORE}", *cases), zip(*rounds, strict=True), strict=True):
        clock, cpu = zip(*samples, strict=True)
        show(f"{name}; its CPU", f"{spread(clock, 1, ' s')}; {spread(cpu, 1, ' s')}")
        if name in SEARCHES:
            target("  share of the old time", statistics.median(clock) / before, at_most=0.5)
