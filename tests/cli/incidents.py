"""Run folders with findings and ranks' states, built from the structs and so without any process."""

import socket
import time
from pathlib import Path

import msgspec

from ranktrack._journal import lines
from ranktrack._journal.diagnosis_files import RankSnapshot
from ranktrack._journal.layout import JOURNAL, RANKS
from ranktrack._journal.write.folder import save_summary
from ranktrack._model.entries import CauseEntry, EndEntry, FindingEntry, RunSummary, StartEntry
from ranktrack._model.evidence import CollectiveCall, Heartbeat, Location, RankState
from ranktrack._model.profiles import BusyShare, PhaseTotal, Profile

STALL = (
    "no step for 12 s (the usual step takes 0.4 s), at step 4812\n"
    "  rank 37 (node4) is in data.py:41 in read_shard, and has not entered all_reduce #9120\n"
    "  16,383 ranks wait for it in train.py:88 in step"
)
TIMEOUT = (
    'Traceback (most recent call last):\n  File "train.py", line 88, in step\n    loss.backward()\n'
    "RuntimeError: Timed out waiting 1800000ms for recv operation to complete\nframe #0: c10::Error\n"
)
READING = "data.py:41 in read_shard", "data.py:90 in __getitem__", "train.py:80 in step", "train.py:9 in main"
WAITING = "graph.py:1072 in _engine_run_backward", "train.py:88 in step", "train.py:9 in main"


def finding(what="stall", ranks=(37,), ago=30.0, lasted=12.0, **fields):
    found = time.time() - ago
    usual = {"step": 4812, "key": None, "where": None, "text": f"the {what}'s text", "resolved": False}
    times = {"began": found - lasted, "found": found, "time": found}
    return FindingEntry(
        id=f"{what}{found}{fields}", what=what, ranks=ranks, alerts=True, **usual | times | fields
    )


def state(rank, stack=WAITING, busy=0.6, idle=0.0, places=None, **fields):
    is_waiting = stack is WAITING
    phases = {"forward": PhaseTotal(6.0, 70, True)}
    places = places or {"model.py:12 in forward": busy}
    heartbeat = Heartbeat(
        location=Location(stack[is_waiting], "\n".join(stack), "synchronizing" if is_waiting else "working"),
        idle=idle,
        step=4812,
        is_waiting=is_waiting,
        collective=CollectiveCall("all_reduce", 9120, "0", "[[8]]") if is_waiting and idle else None,
        profile=Profile(30.0, BusyShare(busy, 150), BusyShare(busy, 150), 0, places, WAITING[1], phases),
    )
    return RankState(rank, **{"host": f"node{rank // 8}", "heartbeat": heartbeat} | fields)


def stalled(world_size, suspect=37):
    return [state(rank, READING if rank == suspect else WAITING, idle=12.0) for rank in range(world_size)]


def build(run_id, findings=(), states=None, status="running", *, age=2.0, began=3600.0, **about):
    """A live run is written from another host. `began` and `age` are the attempt's and the states' ages."""
    folder = Path("runs", run_id).absolute()
    now = time.time()
    folder.mkdir(parents=True)
    stalls = [entry.began for entry in findings if entry.what == "stall" and not entry.resolved]
    about = {
        "format": lines.FORMAT,
        "id": run_id,
        "started": now - 3600,
        "world_size": len(states or "1"),
    } | about
    about = {"host": f"not-{socket.gethostname()}", "stalled_since": max(stalls, default=None)} | about
    entries = [StartEntry(**about, time=now - began), *findings]
    entries += [CauseEntry(status, TIMEOUT, now)] * (status == "failed")
    if status == "killed":
        entries += [
            CauseEntry(status, "SIGTERM received at:", now, rank) for rank in range(about["world_size"])
        ]
    entries += [EndEntry(status, now)] * (status != "running")
    (folder / JOURNAL).write_bytes(b"".join(map(lines.encode, entries)))
    ending = {} if status == "running" else {"ended": True, "outcome": status}
    save_summary(RunSummary(**about | ending), folder)
    if states is not None:
        (folder / RANKS).write_bytes(
            msgspec.json.encode(RankSnapshot(now - age, about["world_size"], states))
        )
    return folder
