"""Rank 0's CPU for many simulated ranks.

Rank 0 is the real receiver and coordinator. The other ranks are real `Sender`s in one second process, which
also hosts the TCPStore as torchrun's agent would; its server thread is measured apart.
All send pulses, and in the largest job one rank then hangs.
"""

from __future__ import annotations

import multiprocessing
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.measure import show, spread, target
from ranktrack import read_run
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._coordinator.runs.plan import Planner, RunPlan
from ranktrack._model import messages
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.evidence import CollectiveCall, Heartbeat, Location
from ranktrack._model.profiles import BusyShare, Profile
from ranktrack._runtime.threads import wait_until
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport import wire
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.sender import Sender
from ranktrack._transport.store import StoreLoop
from tests.support.jobs import free_port

SECONDS, WARM_UP, WINDOW = 28, 8, 4
NOWHERE = [-np.inf] * messages.POSITION_SIZE
HANGS_FOR = 32
CALLERS = "\ntrain.py:120 in train_epoch\ntrain.py:160 in main\ntrain.py:171 in <module>"
LOADER = Location("data.py:41 in read_shard", "data.py:41 in read_shard" + CALLERS, "working")
BACKWARD = Location(
    "train.py:88 in step", "graph.py:9 in backward\ntrain.py:88 in step" + CALLERS, "synchronizing"
)
PLACES = {f"model.py:{line} in forward": 0.08 for line in range(50, 56)}


class Load(NamedTuple):
    ranks: int
    keys: int
    steps_a_second: int
    is_busy: bool = False
    """Whether rank 0's main thread trains meanwhile."""
    faulty: int | None = None

    @property
    def names(self) -> list[str]:
        return [f"train/metric{index}" for index in range(self.keys)]


class Rank:
    """Fills an outbox as a worker would. Real encoders would need more than the core that they share."""

    def __init__(self, load: Load, rank: int, key_ids: bytes) -> None:
        self.outbox = Outbox(Warnings())
        self._load, self._rank, self._key_ids = load, rank, key_ids
        self._next_step, self._position = 0, NOWHERE
        self._pulse_due, self._random = (
            rank % 4 / 4 * wire.heartbeat_interval(load.ranks),
            random.Random(rank),
        )
        self.outbox.put(messages.Join(f"node{rank // 8}", "node", (None, 0)))
        self.outbox.put(messages.NewKeys(tuple((name, "mean") for name in load.names)))

    def log_until(self, seconds: float) -> None:
        """Each rank cuts its batches at other steps, as real ones do."""
        load = self._load
        end = min(int((seconds + self._rank % 50 / 100) * load.steps_a_second), SECONDS * load.steps_a_second)
        if end > self._next_step:
            rows = np.zeros((end - self._next_step, len(messages.VALUE_COLUMNS)))
            rows[:, :3] = 0, time.time(), 1
            rows[:, messages.STEP] = np.arange(self._next_step, end)
            values = rows[:, :1] / 7 + np.arange(self._rank, self._rank + load.keys)
            self.outbox.put(messages.Values("mean", 0, True, self._key_ids, rows.tobytes(), values.tobytes()))
            self._next_step = end
            self._move([0, 0, end - 1, 0, 0])
        if seconds >= self._pulse_due:
            self._pulse_due += wire.heartbeat_interval(load.ranks)
            self.outbox.put(self._pulse(max(seconds - SECONDS, 0)))

    def _pulse(self, idle: float) -> Heartbeat:
        is_waiting, gap = self._rank != self._load.faulty, 1 / self._load.steps_a_second
        busy = BusyShare(self._random.gauss(0.5, 0.04), 150)
        return Heartbeat(
            location=BACKWARD if is_waiting else LOADER,
            idle=idle,
            usual_gap=gap,
            step=self._next_step - 1,
            step_seconds=gap,
            is_waiting=is_waiting,
            collective=CollectiveCall("all_reduce", 9120, "0", "[[6553600]]")
            if idle and is_waiting
            else None,
            profile=Profile(30, busy, busy, 0, PLACES, BACKWARD.where, {}, pace=1 / gap),
        )

    def finish(self) -> None:
        self._move(NOWHERE)
        self.outbox.put(messages.Finished())

    def _move(self, to: list[float]) -> None:
        moves = np.array([self._load.keys, *self._position, *to], float)
        self.outbox.put(messages.Moves(self._key_ids, moves.tobytes()))
        self._position = to


def key_ids(load: Load) -> bytes:
    return b"".join(messages.key_id(name, "mean") for name in load.names)


def other_ranks(port: int, load: Load, pipe: Any) -> None:
    store = dist.PrefixStore("run", dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False))
    ids, tick = key_ids(load), wire.tick(load.ranks)
    ranks = [Rank(load, rank, ids) for rank in range(1, load.ranks)]
    senders = [Sender(number, load.ranks, "node", rank.outbox) for number, rank in enumerate(ranks, 1)]

    def exchange_until_confirmed() -> None:
        pairs = list(zip(ranks, senders, strict=True))
        while pairs := [(rank, sender) for rank, sender in pairs if rank.outbox.confirmed < rank.outbox.end]:
            for _, sender in pairs:
                sender.exchange(store)
            time.sleep(0.05)

    pipe.send("up")
    exchange_until_confirmed()
    pipe.send("joined")
    began, server_cpu, turns = time.monotonic(), time.process_time() - time.thread_time(), 0
    while (seconds := time.monotonic() - began) < SECONDS:
        for rank, sender in zip(ranks, senders, strict=True):
            rank.log_until(seconds)
            sender.exchange(store)
        turns += 1
        time.sleep(max(0, began + turns * tick - time.monotonic()))
    server = (time.process_time() - time.thread_time() - server_cpu) / (time.monotonic() - began)
    while load.faulty and (seconds := time.monotonic() - began) < SECONDS + HANGS_FOR:
        for rank, sender in zip(ranks, senders, strict=True):
            rank.log_until(seconds)
            sender.exchange(store)
        time.sleep(max(0, began + seconds + tick - time.monotonic()))
    stopped = time.monotonic()
    for rank in ranks:
        rank.log_until(SECONDS)
        rank.finish()
    exchange_until_confirmed()
    pipe.send((server, turns * tick / SECONDS, time.monotonic() - stopped))
    pipe.recv()


def start_coordinator(load: Load, outbox: Outbox, port: int) -> Coordinator:
    warn = Warnings()
    planner = Planner(RunPlan(root=Path.cwd(), run_id=str(load.ranks)), [], lambda: 0)
    coordinator = Coordinator(
        planner,
        outbox,
        MetricNames(warn),
        warn,
        world_size=load.ranks,
        is_deferred=False,
        waits_for_group=False,
        diagnose=True,
        wake_worker=lambda: None,
    )
    coordinator.open()
    coordinator.start()
    loop = StoreLoop("transport", "run", warn)
    loop.start_thread()
    coordinator.connect(loop, ("127.0.0.1", port), load.ranks)
    return coordinator


def pass_time(until: float, *, is_busy: bool) -> None:
    """If busy, in small torch operations, between which the thread holds the GIL."""
    matrix = torch.rand(64, 64)
    while is_busy and time.monotonic() < until:
        (matrix @ matrix).relu().sum().item()
    time.sleep(max(0, until - time.monotonic()))


def report_hang(load: Load, own: Rank, began: float) -> None:
    cpu, hung_at = time.process_time() - time.thread_time(), time.time()
    for second in range(SECONDS + 1, SECONDS + HANGS_FOR):
        pass_time(began + second, is_busy=False)
        own.log_until(second)
    share = (time.process_time() - time.thread_time() - cpu) / (time.time() - hung_at)
    [finding] = read_run(str(load.ranks)).findings
    assert (finding.ranks, finding.where) == ((load.faulty,), LOADER.where), finding
    command = [sys.executable, "-m", "ranktrack", "why", str(Path(str(load.ranks)).absolute())]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    show(
        "the rank that hangs is named after; rank 0 meanwhile", f"{finding.time - hung_at:.0f} s; {share:.1%}"
    )
    target("  lines of `ranktrack why`", len(report.splitlines()), at_most=40)


def simulate(load: Load) -> tuple[float, float]:
    """The shares of a core that rank 0's background threads and the store's server take."""
    context, port = multiprocessing.get_context("spawn"), free_port()
    pipe, theirs = context.Pipe()
    others = context.Process(target=other_ranks, args=(port, load, theirs), daemon=True)
    others.start()
    pipe.recv()
    own = Rank(load, 0, key_ids(load))
    coordinator = start_coordinator(load, own.outbox, port)
    pipe.recv()
    began, marks = time.monotonic(), []
    for second in range(SECONDS + 1):
        pass_time(began + second, is_busy=load.is_busy)
        own.log_until(second)
        if second >= WARM_UP and (second - WARM_UP) % WINDOW == 0:
            marks.append(time.process_time() - time.thread_time())
    if load.faulty:
        report_hang(load, own, began)
    server, pace, behind = pipe.recv()
    own.finish()
    wait_until(lambda: coordinator.has_ended)
    pipe.send("bye")
    others.join()
    stored, steps = read_run(str(load.ranks)).metrics, np.arange(SECONDS * load.steps_a_second)
    for index, key in enumerate(load.names):
        np.testing.assert_allclose(
            stored[key], np.c_[steps, steps / 7 + index + (load.ranks - 1) / 2], rtol=1e-12
        )
    shares = list(np.diff(marks) / WINDOW)
    show(
        f"{load.ranks:,} ranks, {load.steps_a_second} x {load.keys} values a second: rank 0",
        spread(shares, 100, "%"),
    )
    show("  the store's server; all acknowledged after", f"{server:.1%}; {behind:.1f} s")
    show("  visits to the store, of those that were due", f"{min(pace, 1):.0%}")
    return statistics.median(shares), server


def main() -> None:
    share, _ = simulate(Load(1024, keys=10, steps_a_second=100))
    target("percent of a core at 1,024 ranks", 100 * share, at_most=5)
    simulate(Load(4096, keys=10, steps_a_second=100))
    share, server = simulate(Load(16_384, keys=100, steps_a_second=2, is_busy=True, faulty=9037))
    target("percent of a core at 16,384 ranks, beside training", 100 * share, at_most=20)
    target("  and of the store's server", 100 * server, at_most=50)
