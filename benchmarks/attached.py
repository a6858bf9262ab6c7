"""64 attached processes that each log 1,000 values a second: what the trainer pays, and whether all arrive.

The trainer's uploader delivers them, to BENCH_BACKEND. BENCH_PROCESSES and BENCH_SECONDS set the size.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

import psutil

from benchmarks import peers
from benchmarks.measure import KEYS, metrics, show, target
from ranktrack import Tracker, make_tracker

PROCESSES = int(os.environ.get("BENCH_PROCESSES", 64))
SECONDS = int(os.environ.get("BENCH_SECONDS", 20))
BACKEND = os.environ.get("BENCH_BACKEND", "tensorboard")
STEPS_PER_SECOND = 1000 // len(KEYS)
STEPS = SECONDS * STEPS_PER_SECOND


def attached(number: int, ready: Barrier) -> None:
    with make_tracker(attach="r", role="rollout", system_metrics=False, console="off", code="off") as tracker:
        tracker.flush()
        ready.wait()
        began = time.monotonic()
        for step in range(STEPS):
            tracker.log_metrics({f"rollout/{key}": x for key, x in metrics(step, number).items()}, step)
            if step % 10 == 0:
                time.sleep(max(0.0, began + step / STEPS_PER_SECOND - time.monotonic()))


def uploaders() -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "_delivery.process" in " ".join(child.cmdline()):
                found.append(child)
    return found


def cpu_of(processes: list[psutil.Process]) -> float:
    """Returns the CPU seconds of these processes, and of the helpers of their SDKs."""
    return sum(sum(each.cpu_times()[:2]) for one in processes for each in (one, *one.children()))


def take_step(tracker: Tracker) -> None:
    tracker.log_metrics(metrics(0))
    time.sleep(0.1)


def train(tracker: Tracker) -> tuple[float, float]:
    """Logs ten steps a second. Returns the percent of a core that this process and the uploaders take."""

    def cpu() -> tuple[float, float]:
        return time.process_time(), cpu_of(running)

    running = uploaders()
    began = time.monotonic()
    before = cpu()
    while time.monotonic() < began + SECONDS:
        take_step(tracker)
    own, theirs = (100 * (b - a) / (time.monotonic() - began) for a, b in zip(before, cpu(), strict=True))
    return own, theirs


def main() -> None:
    store = Path("store").absolute()
    peers.keep_local(store)
    os.environ["RANKTRACK_FINISH_TIMEOUT"] = "3600"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.attached"])
    ready = context.Barrier(PROCESSES + 1)
    processes = [context.Process(target=attached, args=(n, ready), daemon=True) for n in range(PROCESSES)]
    with make_tracker(BACKEND, run_id="r", system_metrics=False, console="off") as tracker:
        while not tracker.urls:
            time.sleep(0.1)
        alone, _ = train(tracker)
        for process in processes:
            process.start()
            take_step(tracker)
        while ready.n_waiting < PROCESSES and all(process.is_alive() for process in processes):
            take_step(tracker)
        ready.wait(10)
        began = time.monotonic()
        running = uploaders()
        spent = -cpu_of(running)
        beside, uploader = train(tracker)
        logged_at = time.monotonic()
        while any(process.is_alive() for process in processes):
            take_step(tracker)
        ended_at = time.monotonic()
        spent += cpu_of(running)
    assert tracker.run_dir
    stored = peers.stored(BACKEND, store, tracker.run_dir)
    for key in KEYS:
        steps = sorted(step for step, _ in stored[f"rollout/{key}"])
        assert steps == sorted(list(range(STEPS)) * PROCESSES), f"{key} has {len(steps)} points"
    points = PROCESSES * STEPS * len(KEYS)
    show(
        f"{BACKEND}: points, all delivered once",
        f"{points:,}, at {points / (ended_at - began):,.0f} a second",
    )
    show("uploader processes; their share of a core", f"{len(running)}; {uploader:.0f}%")
    show("the uploader's CPU for a point", f"{1e6 * spent / points:.1f} us")
    show("the last process has ended after the logging", f"{ended_at - logged_at:.1f} s")
    show("the trainer's share of a core: alone; beside them", f"{alone:.2f}%; {beside:.2f}%")
    target("the trainer's extra share, in percent", beside - alone, at_most=1)
