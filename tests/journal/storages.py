"""Helps tests to write runs: through the coordinator's `RunWriter`, or line by line."""

from pathlib import Path

import numpy as np

from ranktrack._coordinator.runs.plan import RunPlan
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._journal import lines, packing
from ranktrack._journal.layout import JOURNAL
from ranktrack._model.blocks import Block
from ranktrack._model.entries import StartEntry
from ranktrack._model.run_config import RunConfig
from ranktrack._runtime.warnings import Warnings


def open_storage(run_id="r", *, root="runs", backends=None, pending=False):
    instances = {name: backend for name, backend in (backends or {}).items() if backend is not None}
    config = RunConfig(backends=list(backends or ()))
    root = Path(root).absolute()
    plan = RunPlan(root=root, run_id=run_id, config=config, instances=instances, is_pending=pending)
    return RunWriter(plan, 1, Warnings())


def block(columns, steps=None, position=(0, 0, 0), complete=True):
    """Makes a block of `columns`, which has each key's values. A step's time is its number."""
    values = np.array(list(columns.values()), float).T
    steps = np.array(range(len(values)) if steps is None else steps, float)
    return Block(*position, tuple(columns), steps, steps, values, complete)


class Journal:
    """Appends to a journal directly, so that a test decides what each line holds."""

    def __init__(self, folder):
        self.folder = folder
        self.path = folder / JOURNAL
        folder.mkdir(exist_ok=True)
        self.start()

    def start(self):
        self._packer = packing.Packer()
        self.add(StartEntry(format=lines.FORMAT, id="a", started=0.0, time=0.0))

    def add(self, entry):
        with self.path.open("ab") as file:
            file.write(lines.encode(entry))

    def commit(self, *blocks):
        for some in packing.lines_of(blocks):
            self.add(self._packer.pack(some, self.path.stat().st_size))
        return self.folder
