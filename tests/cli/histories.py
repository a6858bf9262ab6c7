"""Run folders with several attempts, in which the test decides every time."""

import json
from pathlib import Path

import numpy as np

from ranktrack._journal import lines, packing
from ranktrack._journal.layout import JOURNAL
from ranktrack._journal.rank_curves import CurveFile
from ranktrack._journal.write.folder import save_summary
from ranktrack._model.blocks import Block
from ranktrack._model.entries import CauseEntry, EndEntry, ProvenanceEntry, RunSummary, StartEntry
from ranktrack._model.hosts import RANKS_BY_HOST, describe_hosts

ERROR = 'Traceback (most recent call last):\n  File "train.py", line 7, in step\nValueError: bad batch\n'
SEGFAULT = 'SIGSEGV at:\n  File "model.py", line 3, in forward\n'
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


def cause(time, rank=1, text=ERROR, **fields):
    return CauseEntry(fields.pop("status", "failed"), text, time, rank, **fields)


class History:
    """Appends attempts to the run `runs/ID`. Its run.json says that the run has ended."""

    def __init__(self, id="a"):
        self.id = id
        self.folder = Path("runs", id).absolute()
        self.folder.mkdir(parents=True)
        self.path = self.folder / JOURNAL

    def add(self, *entries):
        with self.path.open("ab") as file:
            file.write(b"".join(map(lines.encode, entries)))

    def attempt(
        self, began, ended, *entries, points=(), stepping=None, hosts="aabb", has_end=True, pending=0
    ):
        """`points` are pairs of a step and a time, and `stepping` has when each optimizer step ended.

        For the first `pending` seconds, the attempt was a pending run that was then copied into this one.
        """
        about = {"format": lines.FORMAT, "id": self.id, "started": 0.0, "world_size": len(hosts)}
        self.add(StartEntry(**about, host=hosts[0], time=began + pending))
        self.add(ProvenanceEntry({RANKS_BY_HOST: describe_hosts(dict(enumerate(hosts)))}, began))
        if len(points):
            steps, times = np.array(points, float).T
            packer = packing.Packer()
            for some in packing.lines_of([Block(0, 0, 0, ("loss",), steps, times, steps[:, None], True)]):
                self.add(packer.pack(some, self.path.stat().st_size))
        if stepping:
            file = CurveFile(int(began * 1000), 0, len(hosts))
            rows = np.zeros(len(stepping), file.row_type)
            rows["step"] = np.arange(len(stepping)) + 1
            rows["time"] = stepping
            file.path(self.folder).parent.mkdir(exist_ok=True)
            rows.tofile(file.path(self.folder))
        status = next((entry.status for entry in entries if isinstance(entry, CauseEntry)), "finished")
        self.add(*entries, *[EndEntry(status, ended)] * has_end)
        save_summary(RunSummary(**about, ended=True, outcome=status), self.folder)
        summary = self.folder / "run.json"
        summary.write_text(json.dumps(json.loads(summary.read_text()) | {"updated": ended}))
        return self
