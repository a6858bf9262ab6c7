"""Rank 0's CPU for many simulated ranks, each with 100 steps of ten keys a second.

Rank 0 is the real receiver and collector. The other ranks are real `Sender`s in one second process, which
also hosts the TCPStore as torchrun's agent would; its server thread is measured apart.
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from ranktrack._coordinator.collector import Collector
from ranktrack._model.tables import Header, Table
from ranktrack._transport.mail import Inbound
from ranktrack._transport.slots import Receiver, Sender, batch_bytes
from ranktrack._worker.outbox import Outbox

from benchmarks.measure import KEYS, show, spread, target
from ranktrack import read_run
from ranktrack._coordinator.storage import RunPlan, Storage
from ranktrack._model.secrets import Masker
from ranktrack._runtime import Deadline, Warnings, start_thread
from tests.support.jobs import free_port

SECONDS, WARM_UP, RATE, WINDOW = 25, 5, 100, 4
HEADER = Header(tuple(KEYS), "mean", 0, 0, 0)


def put_steps(outbox: Outbox, rank: int, second: int) -> None:
    """Each rank cuts its batches at other steps, as real ones do."""
    start, stop = (min(max(s * RATE + rank % 50, 0), SECONDS * RATE) for s in (second - 1, second))
    rows = np.ones((stop - start, 3 + len(KEYS)))
    rows[:, 0], rows[:, 1] = np.arange(start, stop), time.time()
    rows[:, 3:] = rows[:, :1] / 7 + np.arange(len(KEYS)) + rank
    if len(rows):
        outbox._put(Table(HEADER, rows.tobytes()), rows.nbytes)


def other_ranks(port: int, size: int, pipe: Any) -> None:
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    outboxes = {rank: Outbox(Warnings()) for rank in range(1, size)}
    join = {"kind": "join", "host": "host", "node": "node", "process": (None, 0)}
    senders = [Sender(store, rank, outbox, join) for rank, outbox in outboxes.items()]
    pipe.send("up")
    while not all(sender.hello for sender in senders):
        for sender in senders:
            sender.turn(0)
    pipe.send("joined")
    began, server_cpu = time.monotonic(), time.process_time() - time.thread_time()
    for second in range(10**6):
        for (rank, outbox), sender in zip(outboxes.items(), senders, strict=True):
            put_steps(outbox, rank, second)
            if second == SECONDS + 1:
                outbox.put_events([{"kind": "done"}])
            sender.turn(batch_bytes(size))
        if second == SECONDS:
            share = (time.process_time() - time.thread_time() - server_cpu) / (time.monotonic() - began)
        if second > SECONDS and all(o.confirmed_bytes == o.put_bytes for o in outboxes.values()):
            break
        time.sleep(max(0, began + second + 1 - time.monotonic()))
    for sender in senders:
        sender.leave()
    pipe.send((share, time.monotonic() - began - SECONDS))
    pipe.recv()


def simulate(size: int) -> float:
    context, port = multiprocessing.get_context("spawn"), free_port()
    pipe, theirs = context.Pipe()
    others = context.Process(target=other_ranks, args=(port, size, theirs), daemon=True)
    others.start()
    pipe.recv()
    warn, folder = Warnings(), Path(f"run{size}").absolute()
    outbox, recorder = (
        Outbox(warn),
        Storage(
            RunPlan(folder.parent, folder.name, None, None, (), {}, {}, "online", 60, {}),
            size,
            Masker(),
            warn,
        ),
    )
    collector = Collector(outbox, lambda: size, Deadline(), warn)
    inbound: Inbound = collector.inbound
    inbound.world_size = size
    receiver = Receiver(dist.TCPStore("127.0.0.1", port), size, {"run_id": "run"}, "node")
    mail = start_thread("mail", lambda: inbound.run(receiver))
    thread = start_thread("collector", lambda: collector.run(recorder))
    pipe.recv()
    began, marks = time.monotonic(), []
    for second in range(SECONDS + 2):
        put_steps(outbox, 0, second)
        if WARM_UP <= second <= SECONDS and (second - WARM_UP) % WINDOW == 0:
            marks.append(time.process_time())
        time.sleep(max(0, began + second + 1 - time.monotonic()))
    server, behind = pipe.recv()
    outbox.put_events([{"kind": "done"}])
    thread.join()
    mail.join()
    pipe.send("bye")
    others.join()
    stored = read_run(folder).metrics
    steps = np.arange(SECONDS * RATE)
    for index, key in enumerate(KEYS):
        np.testing.assert_allclose(stored[key], np.c_[steps, steps / 7 + index + (size - 1) / 2], rtol=1e-12)
    shares = list(np.diff(marks) / WINDOW)
    show(f"{size:,} ranks: rank 0, of a core", spread(shares, 100, "%"))
    show("  the store's server; all acknowledged after", f"{server:.1%}; {behind:.1f} s")
    return statistics.median(shares)


def main() -> None:
    small, large = simulate(1024), simulate(4096)
    target("percent of a core at 1,024 ranks", 100 * small, at_most=5)
    show("16,384 ranks, extrapolated", f"{large + (large - small) * 4:.0%} of a core")
