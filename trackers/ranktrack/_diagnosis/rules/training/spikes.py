"""Finds spikes and divergence in the ranks' own losses and gradients, by the test in `../levels.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.levels import Curve
from ranktrack._diagnosis.rules.rises import RateJump, RiseWatch
from ranktrack._diagnosis.rules.training.tables import StepCheck, StepTable
from ranktrack._model.training import (
    BACKWARDS,
    COLLECTIVES,
    GRADIENT,
    HAS_GRADIENT,
    HAS_LOSS,
    LEARNING_RATE,
    LOGGED_STEP,
    LOSS,
    TIME,
)

_MOST_WATCHES = 32
"""Beyond this number, the watch that has been idle for the longest is dropped."""
_RATE_LEAP = 3


class SpikeCheck(StepCheck):
    """Owns a watch for each optimizer and number of backward passes, since a step's loss is their sum."""

    def __init__(self) -> None:
        self._watches: dict[tuple[int, float], RiseWatch] = {}
        self._spans: dict[int, tuple[float, float]] = {}
        """For each of the latest optimizers with a loss, this has the times of its first and latest step."""
        self._highest_rates: dict[int, float] = {}

    def check(self, tables: Sequence[StepTable], job: JobState) -> list[FindingUpdate]:
        return [update for table in tables if not table.is_late for update in self._add(table, job)]

    def _add(self, table: StepTable, job: JobState) -> Iterator[FindingUpdate]:
        fields = table.fields
        has_loss = fields[HAS_LOSS] == 1
        if not has_loss.any():
            return
        # A rank without a loss is an early stage of a pipeline, whose gradient follows the later stages'.
        has_gradient = has_loss & (fields[HAS_GRADIENT] == 1)
        values = np.where([has_loss, has_gradient], fields[[LOSS, GRADIENT]], np.nan)
        passes, logged_steps, times = np.fmax.reduce(fields[[BACKWARDS, LOGGED_STEP, TIME]], axis=2).tolist()
        whens = list(zip(table.steps.tolist(), logged_steps, times, strict=True))
        # After a skip or a `join`, a rank's step of some number is not the others' step of that number.
        collectives = fields[COLLECTIVES, -1]
        is_in_step = not np.fmin.reduce(collectives) < np.fmax.reduce(collectives)
        rate_jump = self._rate_jump(table)
        has_rival = self._has_rival(table.optimizer, times)

        for count in set(passes):
            watch = self._watches.pop((table.optimizer, count), None)
            watch = watch or RiseWatch([Curve(is_loss=True), Curve(is_loss=False)])
            self._watches[table.optimizer, count] = watch
            if len(self._watches) > _MOST_WATCHES:
                del self._watches[next(iter(self._watches))]
            watch.rate_jump = rate_jump or watch.rate_jump
            watch.may_name_ranks = is_in_step
            for curve in watch.curves:
                curve.may_wander |= has_rival or job.has_moving_goal
            rows = [row for row, each in enumerate(passes) if each == count]
            yield from watch.add(values[:, rows], table.ranks, [whens[row] for row in rows], job)

    def _rate_jump(self, table: StepTable) -> RateJump | None:
        """Returns a leap of the learning rate far beyond all before it, which no schedule makes."""
        jump = None
        highest = self._highest_rates.get(table.optimizer, 0.0)
        rates = np.fmax.reduce(table.fields[LEARNING_RATE], axis=1)
        for step, rate in zip(table.steps.tolist(), rates.tolist(), strict=True):
            if rate > _RATE_LEAP * highest > 0:
                jump = RateJump(step, highest, rate)
            highest = max(highest, rate)
        self._highest_rates[table.optimizer] = highest
        return jump

    def _has_rival(self, optimizer: int, times: list[float]) -> bool:
        """Returns whether another optimizer works on a loss of its own meanwhile, as in a GAN."""
        first, _ = self._spans.pop(optimizer, (times[0], 0))
        has_rival = any(first < end and begin < times[-1] for begin, end in self._spans.values())
        self._spans[optimizer] = first, times[-1]
        if len(self._spans) > _MOST_WATCHES:
            del self._spans[next(iter(self._spans))]
        return has_rival
