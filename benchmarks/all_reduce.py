"""The CPU that `all_reduce` takes: on two ranks beside one packed `dist.all_reduce`, and among many ranks.

Two ranks: real processes on gloo. A step is one `log_metrics` and one `all_reduce`, less the same steps
without `all_reduce`. Every thread of the process counts: gloo's, and on rank 0 the store's server and the
coordinator. The packed call makes a tensor of a list of floats and reduces it, as in the `calls` benchmark.

Many ranks: rank 0 is real, with a real TCPStore, and does all that any rank may have to: it arrives last,
decides the verdict, names the keys and deletes old rounds. The other ranks are only their check-ins, put in
the store beforehand. The group is torch's "fake" one, and the collective is replaced by a multiplication, as
if all ranks had the same values. The mode is disabled, in which one thread does all the work. So the
collective's own cost, the store's server and the storing of points are not counted.
"""

from __future__ import annotations

import importlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.measure import in_processes, show, spread, target
from ranktrack import make_tracker, read_run
from ranktrack._worker.all_reduce import agreement
from tests.support.jobs import free_port

REPEATS, STEPS, LIMITS = 5, {10: 100, 5000: 15}, {10: 2, 5000: 5}
MODES = ("disabled", "offline")
WORLDS, WORLD_KEYS, WORLD_STEPS, TRACKERS = (16, 1024, 16384), 1000, 20, 5


def values(keys: int, offset: float) -> dict[str, float]:
    return {f"layer{index}/norm": index + offset for index in range(keys)}


def cpu_per_step(step: Callable[[int], object], steps: range, then: Callable[[], object]) -> float:
    dist.barrier()
    began = time.process_time()
    for number in steps:
        step(number)
    then()
    return (time.process_time() - began) / len(steps)


def on_two_ranks(rank: int, keys: int, mode: str) -> dict[str, list[float]]:
    count, found = STEPS[keys], defaultdict(list)
    rows = [values(keys, step + rank) for step in range(count)]
    lists, results = [list(row.values()) for row in rows], []
    with make_tracker(mode=mode, system_metrics=False) as tracker:

        def log(step: int) -> None:
            tracker.log_metrics(rows[step % count], step)

        def log_and_reduce(step: int) -> None:
            log(step)
            results.append(tracker.all_reduce())

        def packed(step: int) -> None:
            dist.all_reduce(torch.tensor(lists[step], dtype=torch.float64))

        def drain() -> None:
            tracker.flush()
            dist.barrier()
            tracker.flush()

        for first in range(0, 2 * count * (REPEATS + 1), 2 * count):
            found["packed"].append(cpu_per_step(packed, range(count), lambda: None))
            logging = cpu_per_step(log, range(first, first + count), drain)
            assert tracker.all_reduce() == values(keys, count / 2)
            both = cpu_per_step(log_and_reduce, range(first + count, first + 2 * count), drain)
            found["ours"].append(both - logging)
            assert results == [values(keys, step + 0.5) for step in range(count)]
            results.clear()
    if tracker.run_dir:
        steps = range(2 * count * (REPEATS + 1))
        assert read_run(tracker.run_dir).metrics["layer0/norm"] == [(s, s % count + 0.5) for s in steps]
    return {name: samples[1:] for name, samples in found.items()}


def both_ranks(rank: int) -> list[Any]:
    everyone: list[Any] = [None, None]
    dist.all_gather_object(everyone, {(k, m): on_two_ranks(rank, k, m) for k in STEPS for m in MODES})
    return everyone


def among_many(size: int) -> list[list[float]]:
    """For each of several new trackers, the seconds of each call."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # which registers the backend
    server = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    dist.init_process_group("fake", rank=0, world_size=size, store=server)
    real_check_in, simulating = agreement._check_in, 0.0

    def check_in_last(store: Any, key: str, group: Any, check_in: agreement.CheckIn) -> Any:
        nonlocal simulating
        simulating -= time.thread_time()
        store.append(
            f"{key}/here",
            b"".join(agreement.encode_check_in(rank, check_in) for rank in range(size - 1, 0, -1)),
        )
        store.add(f"{key}/count", size - 1)
        simulating += time.thread_time()
        return real_check_in(store, key, group, check_in)

    def collective(tensor: torch.Tensor, op: Any) -> None:
        tensor *= size if tensor.is_floating_point() else 1  # the bytes are keys, which only rank 0 sends

    def one_call(tracker: Any, step: int) -> float:
        row = values(WORLD_KEYS, step)
        tracker.log_metrics(row, step, reduce="sum")
        began = time.thread_time() - simulating
        result = tracker.all_reduce()
        seconds = time.thread_time() - simulating - began
        assert result == {key: size * value for key, value in row.items()}
        return seconds

    found = []
    with (
        mock.patch.object(agreement, "_check_in", check_in_last),
        mock.patch.object(dist, "all_reduce", collective),
    ):
        for _ in range(TRACKERS + 1):
            with make_tracker(mode="disabled") as tracker:
                found.append([one_call(tracker, step) for step in range(WORLD_STEPS)])
    dist.destroy_process_group()
    return found[1:]


def all_worlds() -> dict[int, list[list[float]]]:
    return {size: among_many(size) for size in WORLDS}


def main() -> None:
    median, ranks = statistics.median, in_processes(both_ranks, ranks=2)
    show("microseconds of CPU per call on two ranks", "ours; packed")
    for keys, mode in ranks[0]:
        found = [rank[keys, mode] for rank in ranks]
        for rank, its in enumerate(found):
            show(
                f"{keys:,} keys, {mode}, rank {rank}",
                f"{spread(its['ours'], 1e6)}; {spread(its['packed'], 1e6)}",
            )
        worst = max(median(its["ours"]) / median(its["packed"]) for its in found)
        target("ours / packed, on the worse rank", worst, at_most=LIMITS[keys])

    worlds = in_processes(all_worlds)
    first = {size: [calls[0] for calls in trackers] for size, trackers in worlds.items()}
    later = {size: [median(calls[1:]) for calls in trackers] for size, trackers in worlds.items()}
    show(f"microseconds of rank 0's CPU, {WORLD_KEYS:,} keys", "the first call; later ones")
    for size in WORLDS:
        show(f"{size:,} simulated ranks", f"{spread(first[size], 1e6)}; {spread(later[size], 1e6)}")
    for name, seconds in (("the first call", first), ("later calls", later)):
        target(f"1,024 ranks / 16, {name}", median(seconds[1024]) / median(seconds[16]), at_most=2)
