"""`ranktrack sync` of a million points, beside a plain loop over each SDK's best public call.

Both include starting Python, importing the SDK and closing the run.
BENCH_POINTS and BENCH_REPEATS set the size.
"""

from __future__ import annotations

import os
import shutil
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.measure import BACKENDS, KEYS, command, in_processes, metrics, show, spread, target, timed
from ranktrack import make_tracker

STEPS = int(os.environ.get("BENCH_POINTS", 1_000_000)) // len(KEYS)
REPEATS = int(os.environ.get("BENCH_REPEATS", 3))


def plain_loop(backend: str) -> None:
    if backend == "mlflow":
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        client = MlflowClient()
        run = client.create_run("0").info.run_id
        for first in range(0, STEPS, 100):
            steps, now = range(first, first + 100), int(time.time() * 1000)
            client.log_batch(
                run, [Metric(k, v, now, step) for step in steps for k, v in metrics(step).items()]
            )
        client.set_terminated(run)
    elif backend == "tensorboard":  # the package's own writer, which needs no torch
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        writer = EventFileWriter("board")
        for step in range(STEPS):
            values = [{"tag": key, "simple_value": value} for key, value in metrics(step).items()]
            writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))
        writer.close()
    else:
        with peers.opened(backend) as (log, _):
            for step in range(STEPS):
                log(metrics(step), step)


def main() -> None:
    with make_tracker(system_metrics=False, console="off") as tracker:
        for step in range(STEPS):
            tracker.log_metrics(metrics(step), step)
            if step % 1000 == 0:
                tracker.flush()
    assert tracker.run_dir
    for backend in BACKENDS:
        ours, theirs = list[float](), list[float]()
        for repeat in range(REPEATS):
            folder, store = Path(shutil.copytree(tracker.run_dir, "copy")), Path("store").absolute()
            peers.keep_local(store)
            ours.append(timed(command, "sync", folder, "--to", backend))
            if repeat == 0:
                stored = peers.stored(backend, store, folder)
                for key in KEYS:
                    expected = [(step, metrics(step)[key]) for step in range(STEPS)]
                    np.testing.assert_allclose(stored[key], expected, rtol=1e-7 * (backend == "tensorboard"))
            peers.keep_local(store / "theirs")
            theirs.append(timed(in_processes, plain_loop, backend))
            shutil.rmtree(folder)
            shutil.rmtree(store)
        show(f"{backend}: sync; the plain loop", f"{spread(ours, 1, ' s')}; {spread(theirs, 1, ' s')}")
        target("  plain loop / sync", statistics.median(theirs) / statistics.median(ours), at_least=1)
