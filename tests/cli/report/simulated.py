"""The folder of a job of any size with a straggler, built from the structs and so without any process."""

import time

import numpy as np

from ranktrack._journal.rank_curves import CurveFile
from ranktrack._journal.rank_history import RankHistory
from ranktrack._model.resources import Gauge, Usage
from tests.cli import incidents

HOUR = 3600
SLOW_FROM = 0.6
"""The job has run for an hour, and its straggler has been slow from this share of that on."""


def job_with_straggler(world_size, straggler, *, silent=(), steps=600, samples=12, different_steps=10):
    """Returns the live run "large". The `silent` ranks stopped answering just now."""
    random = np.random.default_rng(0)
    start = time.time() - HOUR
    usage = Usage(gauges=(Gauge("host_memory", 9 << 30, 64 << 30, own=1 << 30),))

    def states(usual):
        shares = random.normal(usual, 0.015, world_size).tolist()
        return [incidents.state(rank, busy=share, usage=usage) for rank, share in enumerate(shares)]

    healthy = states(0.85)
    slow = states(0.35)
    slow[straggler] = incidents.state(straggler, incidents.READING, busy=0.98, usage=usage)
    text = f"the other ranks keep waiting for rank {straggler}"
    lasted = (1 - SLOW_FROM) * HOUR - 30
    finding = incidents.finding(
        "straggler", (straggler,), lasted=lasted, text=text, where=incidents.READING[0]
    )

    history = RankHistory()
    for share in np.arange(1, samples + 1) / samples:
        for rank in silent:
            slow[rank].is_silent = bool(share == 1)
        stored = history.add(slow if share > SLOW_FROM else healthy, float(start + share * HOUR))
    folder = incidents.build("large", [finding], slow)

    file = CurveFile(int(start * 1000), 0, world_size)
    values = random.normal(1, 0.03, (different_steps, 2, world_size)).astype(np.float32)
    rows = np.resize(file.rows(values, [straggler]), steps)
    rows["step"] = np.arange(1, steps + 1)
    rows["time"] = start + HOUR * rows["step"] / steps
    file.path(folder).parent.mkdir()
    rows.tofile(file.path(folder))
    (folder / history.name).write_bytes(stored)
    return folder
