"""`ranktrack report` on ten million points, on 5,000 keys, and on 16,384 simulated ranks.

The command is timed in a fresh process, on a run that has its index, as a writer leaves it. A page is usable
once its map and its first six curves are drawn, in a Chromium that is running already.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.measure import KEYS, command, target, timed
from ranktrack._model.blocks import Block
from tests.cli.report.browser import chromium, opened
from tests.cli.report.simulated import job_with_straggler
from tests.journal.storages import open_storage

REPEATS = 3
POINTS_IN_A_FLUSH = 100_000


def noisy_run(run_id: str, keys: Sequence[str], step_count: int) -> Path:
    random = np.random.default_rng(0)
    storage = open_storage(run_id)
    for steps in np.array_split(
        np.arange(step_count, dtype=float), len(keys) * step_count // POINTS_IN_A_FLUSH
    ):
        values = random.normal(1, 0.1, (len(steps), len(keys))) / np.log(steps + 2)[:, None]
        storage.add_points(Block(0, 0, 0, tuple(keys), steps, time.time() + 0 * steps, values, True))
        storage.flush()
        while not storage.is_written:
            time.sleep(0.001)
    storage.close()
    return storage.folder


def main() -> None:
    folders = {
        "ten million points": noisy_run("long", KEYS, 10_000_000 // len(KEYS)),
        "5,000 keys of 1,000 points": noisy_run("wide", [f"layer{n}/norm" for n in range(5000)], 1000),
        "16,384 ranks": job_with_straggler(16_384, 9001, steps=100_000, samples=100, different_steps=200),
    }
    with chromium() as browser:
        for name, folder in folders.items():
            page = Path(f"{folder.name}.html").absolute()
            seconds = [timed(command, "report", folder) for _ in range(REPEATS)]
            target(f"{name}: seconds to write", statistics.median(seconds), at_most=10)
            target("  MB", page.stat().st_size / 1e6, at_most=15)
            seconds = []
            for _ in range(REPEATS):
                with opened(browser, page) as shown:
                    seconds.append(shown.evaluate("performance.now()") / 1000)
            target("  seconds until it is usable", statistics.median(seconds), at_most=2)
