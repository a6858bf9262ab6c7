"""What `log_metrics` costs on two ranks, beside each SDK's own call and trackio's."""

from __future__ import annotations

import contextlib
import functools
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from benchmarks import forms, peers
from benchmarks.measure import BACKENDS, KEYS, in_processes, metrics, own_cpu, settle, show, spread, target
from ranktrack import make_tracker

REPEATS, STEPS, PEER_STEPS, PACED_STEPS, PACE = 11, 2000, 300, 1000, 0.002
EMPTY = "an empty function"
PEERS = (*BACKENDS, "trackio")


def per_step(log: Callable[..., object], rows: Sequence[Any], first: int = 0) -> float:
    began = time.perf_counter()
    for step, row in enumerate(rows, first):
        log(row, step)
    return (time.perf_counter() - began) / len(rows)


class Subject:
    """One way to log. `wait` returns once its background threads have done their part."""

    _all: ClassVar[list[Subject]] = []

    def __init__(self, log: Callable[..., object], wait: Callable[[], object], rank: int) -> None:
        self._log, self._wait, self._rank = log, wait, rank
        self.steps = 0
        claimed = {thread for other in self._all for thread in other._threads}
        self._threads = set(threading.enumerate()) - claimed - {threading.main_thread()}
        self._all.append(self)

    def _cpu(self) -> float:
        """The process's CPU time, without the idle threads of the other subjects."""
        foreign = [
            t.ident for other in self._all if other is not self for t in other._threads if t.is_alive()
        ]
        return own_cpu() - sum(time.clock_gettime(time.pthread_getcpuclockid(t)) for t in foreign if t)

    def measure(
        self, count: int, convert: Callable[[float], Any] = float, *, paced: bool = False
    ) -> list[float]:
        """Seconds per step: of the call, and of CPU in all threads of the process."""
        steps = range(self.steps, self.steps + count)
        rows = [{key: convert(value) for key, value in metrics(step, self._rank).items()} for step in steps]
        cpu, asleep = self._cpu(), 0.0

        def slowly(row: Any, step: int) -> None:
            nonlocal asleep
            self._log(row, step)
            asleep -= time.thread_time()
            time.sleep(PACE)
            asleep += time.thread_time()

        seconds = per_step(slowly if paced else self._log, rows, self.steps)
        self._wait()
        self.steps += count
        return [seconds, (self._cpu() - cpu - asleep) / count]


def work(rank: int) -> tuple[dict[str, list[list[float]]], Path, int]:
    found = defaultdict(list)
    tensor = functools.partial(torch.tensor, dtype=torch.float64)
    with contextlib.ExitStack() as stack:
        peers.keep_local(Path("ours").absolute())
        tracker = stack.enter_context(make_tracker("wandb"))
        ours = Subject(tracker.log_metrics, lambda: (tracker.flush(), dist.barrier(), tracker.flush()), rank)
        peers.keep_local(Path("theirs").absolute())
        others = {name: Subject(*stack.enter_context(peers.opened(name)), 0) for name in PEERS if rank == 0}
        if rank == 0:
            others[EMPTY] = Subject(lambda values, step: None, lambda: None, 0)
        for _ in range(REPEATS + 1):
            settle(rank)
            found["ranktrack"].append(ours.measure(STEPS))
            settle(rank)
            found["ranktrack, tensors"].append(ours.measure(STEPS, tensor))
            settle(rank)
            tensors = [{key: tensor(1.5) for key in KEYS} for _ in range(STEPS)]
            found["item"].append([per_step(lambda row, _: [v.item() for v in row.values()], tensors)])
            settle(rank)
            found["ranktrack paced"].append(ours.measure(PACED_STEPS, paced=True))
            settle(rank)
            rows = [list(metrics(0).values())] * PEER_STEPS
            found["all_reduce"].append([per_step(lambda row, _: dist.all_reduce(torch.tensor(row)), rows)])
            for name, subject in others.items():
                settle()
                found[name].append(subject.measure(PEER_STEPS))
                found[f"{name} paced"].append(subject.measure(PEER_STEPS // 2, paced=True))
        dist.barrier()
    return {name: samples[1:] for name, samples in found.items()}, tracker.run_dir or Path(), ours.steps


def main() -> None:
    found, run_dir, steps = in_processes(work, ranks=2)
    stored = peers.stored("wandb", Path("ours").absolute(), run_dir)
    for key in KEYS:
        assert stored[key] == [(s, (metrics(s, 0)[key] + metrics(s, 1)[key]) / 2) for s in range(steps)], key
    call, cpu = ({name: [1e6 * s[at] for s in samples] for name, samples in found.items()} for at in (0, -1))
    show("ten values, W&B on: microseconds per step", "the call; all CPU; all CPU with 2 ms between steps")
    for name in ("ranktrack", "ranktrack, tensors", *PEERS, EMPTY):
        show(name, "; ".join(map(spread, filter(None, [call[name], cpu[name], cpu.get(f"{name} paced")]))))
    show("ten .item() calls", spread(call["item"]))
    show("one packed all-reduce", spread(call["all_reduce"]))

    median = statistics.median
    ours, fastest = median(call["ranktrack"]), min(median(call[name]) for name in BACKENDS)
    # The SDKs are those of the backends. trackio has targets of its own, in `forms`.
    target("fastest SDK / ours", fastest / ours, at_least=100)
    target("(all-reduce + fastest SDK) / ours", (median(call["all_reduce"]) + fastest) / ours, at_least=500)
    target(
        "ours with tensors / ten .item()",
        median(call["ranktrack, tensors"]) / median(call["item"]),
        at_most=2.5,
    )
    for kind in ("", " paced"):
        leanest = min(median(cpu[name + kind]) for name in BACKENDS)
        target(f"leanest SDK's CPU / ours{kind}", leanest / median(cpu["ranktrack" + kind]), at_least=10)
    show("checked on the backend", f"{steps * len(KEYS):,} points")
    forms.main()
