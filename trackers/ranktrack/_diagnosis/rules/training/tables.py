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
from ranktrack._model.training import (
    FIELDS,
    GRADIENT,
    LOGGED_STEP,
    LOSS,
    OPTIMIZER,
    STEP,
    TIME,
    OptimizerSteps,
)

_PATIENCE = 4.0
"""A step waits this many seconds for ranks that have yet to report it, beyond a message's usual delay."""
_ROW_BYTES = 8 * len(FIELDS)
_SMALL_TABLE = 4096
_MOST_CELLS_PER_ROW = 8
"""A table with more cells than a small one has at most so many for each row that was sent."""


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
    """Owns the steps that some rank has yet to report. None waits for long, which bounds their memory."""

    def __init__(self, earlier: StepLineup | None = None) -> None:
        """The steps that the lineup of an `earlier` run has had are left out, if slow ranks report them."""
        self._earlier_steps: dict[int, int] = {}
        if earlier:
            highest = {optimizer: waiting.highest for optimizer, waiting in earlier._optimizers.items()}
            self._earlier_steps = earlier._earlier_steps | highest
        self._ranks: list[int] = []
        self._rows: list[bytes] = []
        self._optimizers: dict[int, _WaitingSteps] = {}

    def add(self, rank: int, message: OptimizerSteps) -> None:
        if message.rows:
            self._ranks.append(rank)
            self._rows.append(message.rows)

    @property
    def new_bytes(self) -> int:
        """Returns the size of the rows that have come since the last `take`."""
        return sum(map(len, self._rows))

    def are_new_steps_finite(self) -> bool:
        """Looks at those rows without NumPy, whose first calls are slow with cold caches."""
        values = memoryview(b"".join(self._rows)).cast("d")
        return math.isfinite(sum(values[LOSS :: len(FIELDS)]) + sum(values[GRADIENT :: len(FIELDS)]))

    def take(self, job: JobState) -> list[StepTable]:
        """Returns the steps that all ranks have reported, and those that have waited long enough."""
        if self._rows:
            rows = np.frombuffer(b"".join(self._rows)).reshape(-1, len(FIELDS))
            ranks = np.array(self._ranks).repeat([len(each) // _ROW_BYTES for each in self._rows])
            self._ranks.clear()
            self._rows.clear()
            arrived = _Rows(rows, rows[:, STEP].astype(np.intp), ranks)
            optimizers = sorted(set(rows[:, OPTIMIZER].tolist()))
            for optimizer in map(int, optimizers):
                own = arrived.where(rows[:, OPTIMIZER] == optimizer) if len(optimizers) > 1 else arrived
                self._add_rows(optimizer, own, job.now)
        return [table for waiting in self._optimizers.values() for table in waiting.take(job)]

    def _add_rows(self, optimizer: int, rows: _Rows, now: float) -> None:
        if optimizer in self._earlier_steps:
            rows = rows.where(rows.steps > self._earlier_steps[optimizer])
        if not len(rows.steps):
            return
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = _WaitingSteps(optimizer, now)
        self._optimizers[optimizer].add(rows, now)


class _Rows(NamedTuple):
    """Some rows as they were sent, with the step and the sender of each."""

    fields: Floats
    steps: Indexes
    ranks: Indexes

    def where(self, is_wanted: Mask) -> _Rows:
        wanted = is_wanted.nonzero()[0]
        return _Rows(self.fields.take(wanted, 0), self.steps.take(wanted), self.ranks.take(wanted))


class _WaitingSteps:
    """One optimizer's rows that are in no table yet, and how far each rank has come with it."""

    def __init__(self, optimizer: int, now: float) -> None:
        self._optimizer = optimizer
        self._first_heard = now
        self._rows = _Rows(np.empty((0, len(FIELDS))), np.arange(0), np.arange(0))
        self._step_of_rank: Indexes = np.arange(0)
        """This has each rank's latest step, or 0 if it has reported none."""
        self._arrivals: deque[tuple[float, int]] = deque()
        """This has the times at which rows arrived, each with the highest step so far."""
        self.highest = 0
        self._taken_until = 0

    def add(self, rows: _Rows, now: float) -> None:
        self._step_of_rank = widened(self._step_of_rank, int(rows.ranks.max()) + 1, 0)
        np.maximum.at(self._step_of_rank, rows.ranks, rows.steps)
        self._rows = _Rows._make(map(np.concatenate, zip(self._rows, rows, strict=True)))
        self.highest = int(self._step_of_rank.max())
        self._arrivals.append((now, self.highest))

    def take(self, job: JobState) -> list[StepTable]:
        rows = self._rows
        if not len(rows.steps):
            return []
        tables = []
        if rows.steps.min() <= self._taken_until:
            tables += self._tables(rows.where(rows.steps <= self._taken_until), is_late=True)
            rows = rows.where(rows.steps > self._taken_until)
        self._taken_until = max(self._taken_until, self._last_due_step(job))
        tables += self._tables(rows.where(rows.steps <= self._taken_until), is_late=False)
        self._rows = rows.where(rows.steps > self._taken_until)
        return tables

    def _last_due_step(self, job: JobState) -> int:
        """Returns the step up to which no rank is worth waiting for any more."""
        if job.is_final:
            return self.highest
        heard_before = job.now - _PATIENCE - job.message_delay
        overdue = 0
        while self._arrivals and self._arrivals[0][0] <= heard_before:
            _, overdue = self._arrivals.popleft()

        step_of_rank = widened(self._step_of_rank, job.world_size, 0)[: job.world_size]
        if job.finished:
            step_of_rank = np.delete(step_of_rank, list(job.finished))
        if self._first_heard <= heard_before:  # A rank that has still made no step does other work.
            step_of_rank = step_of_rank[step_of_rank > 0]
        return max(overdue, int(step_of_rank.min(initial=self.highest)))

    def _tables(self, rows: _Rows, *, is_late: bool) -> list[StepTable]:
        """Returns one table, or several if it would be large and mostly empty, with ranks far apart."""
        if not len(rows.steps):
            return []
        steps, step_indexes = _numbered(rows.steps)
        ranks, rank_indexes = _numbered(rows.ranks)
        if len(steps) * len(ranks) > max(_SMALL_TABLE, _MOST_CELLS_PER_ROW * len(rows.steps)):
            is_early = step_indexes < len(steps) // 2
            halves = rows.where(is_early), rows.where(~is_early)
            return [table for half in halves for table in self._tables(half, is_late=is_late)]
        fields = np.full((len(FIELDS), len(steps), len(ranks)), np.nan)
        fields[:, step_indexes, rank_indexes] = rows.fields.T
        return [StepTable(self._optimizer, steps, ranks, fields, is_late)]


def _numbered(numbers: Indexes) -> tuple[Indexes, Indexes]:
    """Returns the distinct numbers in order, and each one's index among them. `np.unique` would sort."""
    lowest = numbers.min()
    offsets = numbers - lowest
    distinct = np.bincount(offsets).nonzero()[0]
    has_gaps = distinct[-1] >= len(distinct)
    return distinct + lowest, distinct.searchsorted(offsets) if has_gaps else offsets
