"""The second half of `calls`: other forms of a call, and wide ones, each beside trackio given the same."""

from __future__ import annotations

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from benchmarks import peers
from benchmarks.measure import in_processes, settle, show, spread, target
from ranktrack import make_tracker, read_run

REPEATS = 11
Step = list[dict[str, Any]]
"""The calls of one step."""


class Form(NamedTuple):
    name: str
    keys: list[str]
    arrange: Callable[[dict[str, float]], Step] = lambda values: [values]
    chosen: int | None = None
    """How many of the keys each step has, in random order."""
    times_faster: float | None = None

    def calls(self, step: int, rank: int) -> Step:
        keys = random.Random(step).sample(self.keys, self.chosen) if self.chosen else self.keys
        return self.arrange({key: (step + 1) / 7 + index + rank for index, key in enumerate(keys)})


def named(prefix: str, count: int = 10) -> list[str]:
    return [f"{prefix}/metric{index}" for index in range(count)]


def nested(values: dict[str, float]) -> Step:
    groups: dict[str, dict[str, float]] = {}
    for key, value in values.items():
        group, name = key.split("/")
        groups.setdefault(group, {})[name] = value
    return [groups]


TEN = [
    Form("flat floats", named("flat"), times_faster=15),
    Form("nested", named("train", 5) + named("val", 5), nested, times_faster=5),
    Form("with a None", named("none"), lambda values: [values | {"none/metric4": None}], times_faster=5),
    Form(
        "NumPy", named("np"), lambda values: [{k: np.float32(v) for k, v in values.items()}], times_faster=5
    ),
    Form("changing keys", named("some", 30), chosen=10, times_faster=5),
]
WIDE = [
    Form("5,000 keys in one call", named("wide", 5000)),
    Form("a random tenth of 10,000 keys", named("sparse", 10_000), chosen=1000),
    Form("1,000 calls of one key", named("single", 1000), lambda values: [{k: v} for k, v in values.items()]),
]
# The forms, the backend, and the steps of a repeat: ours and trackio's.
PARTS = [(TEN, "wandb", 1000, 300), (WIDE, None, 5, 2)]


def per_step(log: Callable[..., object], form: Form, steps: range, rank: int) -> float:
    calls = [(values, step) for step in steps for values in form.calls(step, rank)]
    began = time.perf_counter()
    for values, step in calls:
        log(values, step)
    return (time.perf_counter() - began) / len(steps)


def schedule(forms: Sequence[Form], count: int) -> Iterator[tuple[Form, range]]:
    """The first of the repeats warms up."""
    for turn, form in enumerate([*forms] * (REPEATS + 1)):
        yield form, range(turn * count, (turn + 1) * count)


def work(rank: int, part: int) -> tuple[dict[str, list[tuple[float, float]]], Path]:
    forms, backend, count, peer_count = PARTS[part]
    found = defaultdict(list)
    peers.keep_local(Path(f"forms{part}").absolute())
    with make_tracker(backend) as tracker:
        peers.keep_local(Path(f"trackio{part}-{rank}").absolute())
        with peers.opened("trackio") as (log, wait):
            for form, steps in schedule(forms, count):
                settle(rank)
                theirs = per_step(log, form, steps[:peer_count], rank)
                wait()
                dist.barrier()
                found[form.name].append((per_step(tracker.log_metrics, form, steps, rank), theirs))
                tracker.flush()
        dist.barrier()
    return {name: samples[1:] for name, samples in found.items()}, tracker.run_dir or Path()


def leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}/")
        elif value is not None:
            yield prefix + key, float(value)


def expected(forms: Sequence[Form], count: int) -> peers.Points:
    points = defaultdict(list)
    for form, steps in schedule(forms, count):
        for step in steps:
            ranks = [[leaf for call in form.calls(step, rank) for leaf in leaves(call)] for rank in (0, 1)]
            for (key, first), (_, second) in zip(*ranks, strict=True):
                points[key].append((step, (first + second) / 2))
    return points


def main() -> None:
    for part, (forms, backend, count, _) in enumerate(PARTS):
        found, run_dir = in_processes(work, part, ranks=2)
        folder, points = Path(f"forms{part}").absolute(), expected(forms, count)
        stored = peers.stored(backend, folder, run_dir) if backend else read_run(run_dir).metrics
        system = ("system/", "ranktrack/system/")  # W&B has the second form.
        assert {key: its for key, its in stored.items() if not key.startswith(system)} == points
        show("microseconds per step", "ranktrack's calls; trackio's")
        for form in forms:
            ours, theirs = zip(*found[form.name], strict=True)
            show(form.name, f"{spread(ours, 1e6)}; {spread(theirs, 1e6)}")
            if form.times_faster:
                ratio = statistics.median(theirs) / statistics.median(ours)
                target(f"trackio / ours, {form.name}", ratio, at_least=form.times_faster)
        show(
            f"checked {'on the backend' if backend else 'in the journal'}",
            f"{sum(map(len, points.values())):,} points",
        )
