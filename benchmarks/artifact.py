"""How long `log_artifact` holds the caller for 1 GB, beside one plain copy."""

from __future__ import annotations

import filecmp
import os
import shutil
import statistics
import time
from pathlib import Path

from benchmarks.measure import show, spread, target
from ranktrack import make_tracker, read_run

REPEATS = 7


def main() -> None:
    source, block = Path("model.pt"), os.urandom(1_000_000)
    with source.open("wb") as file:
        file.writelines([block] * 1000)
    ours, plain = list[float](), list[float]()
    for repeat in range(REPEATS):
        with make_tracker() as tracker:
            turns = [
                (ours, lambda: tracker.log_artifact(source)),
                (plain, lambda: shutil.copyfile(source, "copy")),
            ]
            for samples, copy in turns[:: 1 if repeat % 2 else -1]:
                os.sync()
                began = time.perf_counter()
                copy()
                samples.append(time.perf_counter() - began)
        assert tracker.run_dir
        assert filecmp.cmp(source, read_run(tracker.run_dir).artifacts["model.pt"], shallow=False)
        shutil.rmtree(tracker.run_dir)
        Path("copy").unlink()
    show("log_artifact", spread(ours, 1e3, " ms"))
    show("shutil.copyfile", spread(plain, 1e3, " ms"))
    target("ours / one copy", statistics.median(ours) / statistics.median(plain), at_most=1)
