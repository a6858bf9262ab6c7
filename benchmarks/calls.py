"""What one `log_metrics` call with ten values costs, on two ranks with W&B on, beside each SDK's own call."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import peers
from benchmarks.measure import BACKENDS, KEYS, in_processes, metrics, settle, show, spread, target
from ranktrack import make_tracker

REPEATS, STEPS, PEER_STEPS, PACED_STEPS = 7, 2000, 300, 1000


def per_step(log: Callable[..., object], rows: Sequence[Any], first: int, pause: float = 0) -> float:
    began = time.perf_counter()
    for step, row in enumerate(rows, first):
        log(row, step)
        if pause:
            time.sleep(pause)
    return (time.perf_counter() - began) / len(rows)


def work(rank: int) -> tuple[dict[str, list[float]], Path, int]:
    peers.keep_local(Path("ours").absolute())
    tracker, found, first = make_tracker("wandb"), defaultdict(list), 0
    peers.keep_local(Path("theirs").absolute())

    def measure(
        name: str, log: Callable[..., object], wait: Callable[[], object], rows: Sequence[Any]
    ) -> None:
        cpu = time.process_time()
        found[name].append(per_step(log, rows, first))
        wait()
        found[f"{name} cpu"].append((time.process_time() - cpu) / len(rows))

    def everyone_flushed() -> None:
        tracker.flush()
        dist.barrier()

    with contextlib.ExitStack() as stack:
        others = {name: stack.enter_context(peers.opened(name)) for name in BACKENDS if rank == 0}
        for _ in range(REPEATS + 1):
            for name, convert in (
                ("floats", float),
                ("tensors", lambda v: torch.tensor(v, dtype=torch.float64)),
            ):
                rows = [{k: convert(v) for k, v in metrics(first + i, rank).items()} for i in range(STEPS)]
                settle(rank)
                measure(name, tracker.log_metrics, everyone_flushed, rows)
                first += STEPS
            found["item"].append(per_step(lambda row, _: [value.item() for value in row.values()], rows, 0))
            rows = [metrics(first + index, rank) for index in range(PACED_STEPS)]
            settle(rank)
            for name, log in (("idle", lambda *_: None), ("paced", tracker.log_metrics)):
                cpu, own = time.process_time(), time.thread_time()
                per_step(log, rows, first, pause=0.001)
                # The tracker's threads also tick during the empty loop, so only its own thread is subtracted.
                used = time.thread_time() - own if name == "idle" else time.process_time() - cpu
                found[name].append(used / len(rows))
            first += PACED_STEPS
            everyone_flushed()
            settle(rank)
            packed = lambda row, _: dist.all_reduce(torch.tensor(list(row.values())))  # noqa: E731
            found["all_reduce"].append(per_step(packed, rows[:PEER_STEPS], 0))
            for name, (log, wait) in others.items():
                settle()
                measure(name, log, wait, rows[:PEER_STEPS])
            everyone_flushed()
    tracker.finish()
    return {name: samples[1:] for name, samples in found.items()}, tracker.run_dir or Path(), first


def main() -> None:
    found, run_dir, steps = in_processes(work, ranks=2)
    stored = peers.stored("wandb", Path("ours").absolute(), run_dir)
    for key in KEYS:
        assert stored[key] == [(s, (metrics(s, 0)[key] + metrics(s, 1)[key]) / 2) for s in range(steps)], key
    found["paced cpu"] = [paced - idle for paced, idle in zip(found["paced"], found["idle"], strict=True)]
    median = {name: statistics.median(samples) for name, samples in found.items()}
    for name in ("floats", "tensors", *BACKENDS):
        label = name if name in BACKENDS else f"ranktrack, {name}"
        show(label, f"{spread(found[name], 1e6, ' µs')}; CPU {spread(found[f'{name} cpu'], 1e6, ' µs')}")
    show("ranktrack, floats, a step every millisecond", f"CPU {spread(found['paced cpu'], 1e6, ' µs')}")
    show("ten .item() calls", spread(found["item"], 1e6, " µs"))
    show("one packed all-reduce", spread(found["all_reduce"], 1e6, " µs"))
    fastest, leanest = (min(median[name + kind] for name in BACKENDS) for kind in ("", " cpu"))
    target("fastest SDK / ours", fastest / median["floats"], at_least=100)
    target(
        "(all-reduce + fastest SDK) / ours", (fastest + median["all_reduce"]) / median["floats"], at_least=500
    )
    target("ours with tensors / ten .item()", median["tensors"] / median["item"], at_most=2.5)
    target("leanest SDK's CPU / ours", leanest / median["floats cpu"], at_least=10)
    target("the same, with ours at a step every millisecond", leanest / median["paced cpu"], at_least=10)
    show("checked on the backend", f"{steps * len(KEYS):,} points")
