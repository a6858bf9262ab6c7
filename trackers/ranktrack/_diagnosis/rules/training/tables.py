"""Lines up the ranks' optimizer steps, which arrive in any order, as tables of steps against ranks."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._model.arrays import Floats, Indexes, Mask, widened
from ranktrack._model.entries import TextEntry
from ranktrack._model.records import Finding
from ranktrack._model.training import FIELDS, LOGGED_STEP, OPTIMIZER, STEP, TIME, OptimizerSteps

_PATIENCE = 4.0
"""A step waits this many seconds for ranks that have yet to report it, beyond a message's usual delay."""
_RANK = len(FIELDS)
"""A waiting row has its sender in this further field."""


class StepTable(NamedTuple):
    """Some steps of one optimizer, in order, on the ranks that have reported any of them."""

    optimizer: int
    steps: Indexes
    ranks: Indexes
    fields: Floats
    """It is indexed by field, step and rank. A step that a rank has not reported has NaN in all fields."""
    is_late: bool = False
    """If so, an earlier table has had these steps, and these ranks had not reported them by then."""

    @property
    def is_present(self) -> Mask:
        """Returns for each step and rank whether the rank has reported that step."""
        present: Mask = ~np.isnan(self.fields[STEP])
        return present

    def moment(self, index: int) -> Moment:
        """Returns when the step in one row of the table was."""
        logged = np.fmax.reduce(self.fields[LOGGED_STEP, index])
        return Moment(
            step=int(self.steps[index]),
            logged_step=None if math.isnan(logged) else int(logged),
            time=float(np.fmin.reduce(self.fields[TIME, index])),
        )


class Moment(NamedTuple):
    """One optimizer step of the job."""

    step: int
    logged_step: int | None
    """The job had last logged at this step by then."""
    time: float

    def __str__(self) -> str:
        if self.logged_step is None:
            return f"optimizer step {self.step}"
        return f"optimizer step {self.step} (after logged step {self.logged_step})"


class StepCheck:
    """Finds one kind of trouble in the tables. Each run has its own, and one thread calls it."""

    def check(
        self, tables: Sequence[StepTable], job: JobState
    ) -> Iterable[Finding | FindingUpdate | TextEntry]:
        """Takes the tables since the last check, of which there may be none. It gives what has changed."""
        raise NotImplementedError


class StepLineup:
    """Owns the steps that some rank has yet to report."""

    def __init__(self) -> None:
        self._ranks: list[int] = []
        self._rows: list[bytes] = []
        self._optimizers: dict[int, _WaitingSteps] = {}

    def add(self, rank: int, message: OptimizerSteps) -> None:
        self._ranks.append(rank)
        self._rows.append(message.rows)

    def take(self, job: JobState) -> list[StepTable]:
        """Returns the steps that all ranks have reported, and those that have waited long enough."""
        if self._rows:
            rows = np.frombuffer(b"".join(self._rows)).reshape(-1, len(FIELDS))
            counts = np.fromiter(map(len, self._rows), np.intp) // rows[0].nbytes
            rows = np.column_stack([rows, np.repeat(self._ranks, counts)])
            self._ranks.clear()
            self._rows.clear()
            for optimizer in sorted(set(rows[:, OPTIMIZER].astype(int).tolist())):
                if optimizer not in self._optimizers:
                    self._optimizers[optimizer] = _WaitingSteps(optimizer, job.now)
                self._optimizers[optimizer].add(rows[rows[:, OPTIMIZER] == optimizer], job.now)
        return [table for waiting in self._optimizers.values() for table in waiting.take(job)]


class _WaitingSteps:
    """One optimizer's rows that are in no table yet, and how far each rank has come with it."""

    def __init__(self, optimizer: int, now: float) -> None:
        self._optimizer = optimizer
        self._first_heard = now
        self._rows: Floats = np.empty((0, _RANK + 1))
        self._step_of_rank: Floats = np.empty(0)
        """This has each rank's latest step, or 0 if it has reported none."""
        self._arrivals: deque[tuple[float, float]] = deque()
        """This has the times at which rows arrived, each with the highest step among them."""
        self._taken_until = 0.0

    def add(self, rows: Floats, now: float) -> None:
        ranks = rows[:, _RANK].astype(np.intp)
        self._step_of_rank = widened(self._step_of_rank, ranks.max() + 1, 0)
        np.maximum.at(self._step_of_rank, ranks, rows[:, STEP])
        self._rows = np.concatenate([self._rows, rows])
        self._arrivals.append((now, rows[:, STEP].max()))

    def take(self, job: JobState) -> list[StepTable]:
        if not len(self._rows):
            return []
        steps = self._rows[:, STEP]
        is_late = steps <= self._taken_until
        self._taken_until = max(self._taken_until, self._last_due_step(job))
        is_due = steps <= self._taken_until
        tables = []
        if is_late.any():
            tables.append(self._table(self._rows[is_late])._replace(is_late=True))
        if (is_due & ~is_late).any():
            tables.append(self._table(self._rows[is_due & ~is_late]))
        self._rows = self._rows[~is_due]
        return tables

    def _last_due_step(self, job: JobState) -> float:
        """Returns the step up to which no rank is worth waiting for any more."""
        highest = float(self._step_of_rank.max())
        if job.is_final:
            return highest
        heard_before = job.now - _PATIENCE - job.message_delay
        overdue = 0.0
        while self._arrivals and self._arrivals[0][0] <= heard_before:
            _, step = self._arrivals.popleft()
            overdue = max(overdue, step)

        step_of_rank = widened(self._step_of_rank, job.world_size, 0)[: job.world_size]
        is_awaited = np.ones(job.world_size, bool)
        if self._first_heard <= heard_before:  # A rank that has still made no step does other work.
            is_awaited = step_of_rank > 0
        is_awaited[list(job.finished)] = False
        return max(overdue, float(step_of_rank[is_awaited].min(initial=highest)))

    def _table(self, rows: Floats) -> StepTable:
        steps, step_indexes = np.unique(rows[:, STEP].astype(np.intp), return_inverse=True)
        ranks, rank_indexes = np.unique(rows[:, _RANK].astype(np.intp), return_inverse=True)
        fields = np.full((len(FIELDS), len(steps), len(ranks)), np.nan)
        fields[:, step_indexes, rank_indexes] = rows[:, :_RANK].T
        return StepTable(self._optimizer, steps, ranks, fields)
