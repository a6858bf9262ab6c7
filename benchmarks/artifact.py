"""How long `log_artifact` holds the caller for 1 GB, beside one plain copy."""

from __future__ import annotations

import filecmp
import os
import shutil
import statistics
from pathlib import Path

from benchmarks.measure import show, spread, target, timed
from ranktrack import make_tracker, read_run

REPEATS = 15


def main() -> None:
    source, block = Path("model.pt"), os.urandom(1_000_000)
    with source.open("wb") as file:
        file.writelines([block] * 1000)
    ours, plain = list[float](), list[float]()
    # Each copy is deleted before the next is made: otherwise the second pays for fresh memory.
    for _ in range(REPEATS):
        with make_tracker() as tracker:
            os.sync()
            plain.append(timed(shutil.copyfile, source, "copy"))
            Path("copy").unlink()
            os.sync()
            ours.append(timed(tracker.log_artifact, source))
        assert tracker.run_dir
        assert filecmp.cmp(source, read_run(tracker.run_dir).artifacts["model.pt"], shallow=False)
        shutil.rmtree(tracker.run_dir)
    show("log_artifact", spread(ours, 1e3, " ms"))
    show("shutil.copyfile", spread(plain, 1e3, " ms"))
    target("ours / one copy", statistics.median(ours) / statistics.median(plain), at_most=1)
