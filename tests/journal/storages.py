"""Writing runs as the coordinator does."""

from pathlib import Path

import numpy as np

from ranktrack._coordinator.storage import RunPlan, Storage
from ranktrack._model.blocks import Block
from ranktrack._model.secrets import Masker
from ranktrack._runtime import Warnings


def open_storage(run_id="r", *, root="runs", backends=None, tentative=False):
    plan = RunPlan(Path(root).absolute(), run_id, None, None, (), backends or {}, {}, "online", 60, {})
    return Storage(plan, 1, Masker(), Warnings(), tentative=tentative)


def block(columns, steps=None, position=(0, 0, 0), whole=True):
    """`columns` has each key's values. A step's time is its number."""
    values = np.array(list(columns.values()), float).T
    steps = np.array(range(len(values)) if steps is None else steps, float)
    return Block(*position, tuple(columns), steps, steps, values, whole)
