"""Ten million points against one million: peak memory and time, with the backend up and down.

The backend is TensorBoard, the one that takes ten million points in minutes; "down" is an MLflow server
that refuses connections.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch.distributed as dist

from benchmarks.measure import KEYS, command, in_processes, metrics, show, spread, target
from ranktrack import make_tracker, read_run
from ranktrack._delivery import cursors

STEPS, REPEATS = (100_000, 1_000_000), 3


def peak(pid: int) -> int:
    """The most resident memory so far, in MiB."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def work(rank: int, backend: str, steps: int) -> tuple[Path, float, list[int]]:
    os.environ["MLFLOW_TRACKING_URI"] = "http://127.0.0.1:9"
    os.environ["RANKTRACK_FINISH_TIMEOUT"] = "1000" if backend == "tensorboard" else "5"
    began, uploader = time.perf_counter(), [0]

    def watch() -> None:
        while True:
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                uploader[0] = max([uploader[0], *(peak(child.pid) for child in psutil.Process().children())])
            time.sleep(0.5)

    threading.Thread(target=watch, daemon=True).start()
    with make_tracker(backend, system_metrics=False) as tracker:
        for step in range(steps):
            tracker.log_metrics(metrics(step, rank), step)
            if step % 200 == 0:  # about 25,000 steps a second, in step as training is
                dist.barrier()
                time.sleep(0.005)
    peaks = [0, 0]
    dist.all_gather_object(peaks, peak(os.getpid()))
    return tracker.run_dir or Path(), time.perf_counter() - began, peaks + uploader


def check(folder: Path, steps: int) -> None:
    run = read_run(folder)
    for index, key in enumerate(KEYS):
        series = run.series(key)
        np.testing.assert_array_equal(series.steps, np.arange(steps))
        np.testing.assert_allclose(series.values, (series.steps + 1) / 7 + index + 0.5, rtol=1e-15)
    assert cursors.is_complete(folder, cursors.furthest(folder, "tensorboard"))


def run(backend: str, steps: int) -> list[float]:
    """Seconds to log and to sync, and the three peaks."""
    folder, seconds, peaks = in_processes(work, backend, steps, ranks=2)
    began = time.perf_counter()
    if backend != "tensorboard":
        command("sync", folder, "--to", "tensorboard")
    found = [seconds, time.perf_counter() - began, *peaks]
    check(folder, steps)
    shutil.rmtree(folder)
    return found


def main() -> None:
    for state, backend in (("up", "tensorboard"), ("down", "mlflow")):
        found = np.array([[run(backend, steps) for steps in STEPS] for _ in range(REPEATS)])
        for steps, (logging, syncing, *peaks) in zip(STEPS, found.transpose(1, 2, 0), strict=True):
            show(f"backend {state}, {steps * len(KEYS):,} points", spread(logging, 1, " s"))
            show("  MiB in rank 0; rank 1; the uploader", "; ".join(map(spread, peaks)))
            if state == "down":
                show("  sync", spread(syncing, 1, " s"))
        short, long = np.median(found, axis=0)
        logging, syncing, *peaks = long / short
        target("  growth of the peak memory, at worst", max(peaks), at_most=1.1)
        target("  growth of the time", logging, at_most=11)
        if state == "down":
            target("  growth of the time of sync", syncing, at_most=11)
