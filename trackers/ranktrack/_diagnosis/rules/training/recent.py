"""Keeps an optimizer's latest tables, so that a check can look back once it has seen something odd."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranktrack._diagnosis.rules.training.tables import StepTable
from ranktrack._model.arrays import Floats, Mask
from ranktrack._model.training import COLLECTIVES, FIELDS, SECONDS, TIME


def with_latest(tables: Sequence[StepTable], latest: StepTable, steps: int) -> list[StepTable]:
    """Adds a table, and drops those that end over so many `steps` before the newest one begins."""
    tables = [*tables, latest]
    oldest = max(table.steps[0] for table in tables) - steps
    return [table for table in tables if table.steps[-1] >= oldest]


def joined(tables: Sequence[StepTable], first: int, last: int) -> StepTable:
    """Returns one table with every step from `first` to `last`, and every rank of the tables."""
    ranks = np.unique(np.concatenate([table.ranks for table in tables]))
    fields = np.full((len(FIELDS), last - first + 1, len(ranks)), np.nan)
    for table in tables:
        is_wanted = (first <= table.steps) & (table.steps <= last)
        rows, columns = (table.is_present & is_wanted[:, None]).nonzero()
        places = np.searchsorted(ranks, table.ranks[columns])
        fields[:, table.steps[rows] - first, places] = table.fields[:, rows, columns]
    return StepTable(tables[0].optimizer, np.arange(first, last + 1), ranks, fields)


def steps_behind(fields: Floats, these: Mask, others: Mask) -> Floats:
    """Returns for each step and each of `these` ranks how many steps after the `others` it ended.

    Ranks that wait for each other end a step together, so a whole number says that their counts have parted.
    The number of collectives shows that exactly. Only where the steps make none does it take the clocks.
    """
    collectives = fields[COLLECTIVES]
    usual = np.median(collectives[:, others], axis=1, keepdims=True)
    in_one_step = np.median(np.diff(usual, axis=0)) if len(usual) > 1 else 0
    if in_one_step >= 1:
        by_collectives: Floats = (collectives[:, these] - usual) / in_one_step
        return by_collectives
    usual_end = np.median(fields[TIME][:, others], axis=1, keepdims=True)
    usual_seconds = max(float(np.median(fields[SECONDS][:, others])), 1e-9)
    behind: Floats = (fields[TIME][:, these] - usual_end) / usual_seconds
    return behind
