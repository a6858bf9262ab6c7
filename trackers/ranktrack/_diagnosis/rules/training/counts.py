"""Finds ranks whose counts of backward passes or optimizer steps differ.

A rank that leaves out a backward pass or an optimizer step goes on without an error. Its next pass is simply
paired with the others' next, and from then on its count of steps is ahead of theirs, or behind. That shift
tells a fault from a rank that has more microbatches by design, and still steps with the others.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.training.recent import joined, steps_behind, with_latest
from ranktrack._diagnosis.rules.training.tables import StepCheck, StepTable
from ranktrack._diagnosis.rules.wording import paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.records import Finding
from ranktrack._model.training import BACKWARDS

_AROUND = 8
"""An odd step is judged by this many steps before it, and as many from it on."""


class CountCheck(StepCheck):
    """Reports only the first skip, since after it the ranks' steps no longer line up."""

    def __init__(self) -> None:
        self._recent: dict[int, list[StepTable]] = {}
        self._last_odd_step: dict[int, int] = {}
        """For each optimizer, the ranks' counts last differed at this step."""
        self._unjudged: list[tuple[int, int]] = []
        """These are optimizers, each with a step at which the counts began to differ."""
        self._has_reported = False

    def check(self, tables: Sequence[StepTable], job: JobState) -> list[Finding]:
        if self._has_reported:
            return []
        for table in tables:
            if not table.is_late:
                self._add(table)
        for optimizer, step in list(self._unjudged):
            recent = self._recent[optimizer]
            last = min(step + _AROUND, recent[-1].steps[-1] + 1) - 1
            if job.is_final or last == step + _AROUND - 1:
                self._unjudged.remove((optimizer, step))
                finding = _judge(joined(recent, step - _AROUND, last), job)
                if finding:
                    self._has_reported = True
                    return [finding]
        return []

    def _add(self, table: StepTable) -> None:
        optimizer = table.optimizer
        self._recent[optimizer] = with_latest(self._recent.get(optimizer, []), table, 2 * _AROUND)
        passes = table.fields[BACKWARDS]
        for step in table.steps[np.fmin.reduce(passes, axis=1) < np.fmax.reduce(passes, axis=1)].tolist():
            # An optimizer's first step has no duration, and so cannot be among those before.
            if step - self._last_odd_step.get(optimizer, 1) > _AROUND:
                self._unjudged.append((optimizer, step))
            self._last_odd_step[optimizer] = step


def _judge(table: StepTable, job: JobState) -> Finding | None:
    """Returns a finding if few ranks broke with the count that all had, and their steps shifted with it."""
    passes = table.fields[BACKWARDS]
    was_there = table.is_present[: _AROUND + 1].all(axis=0)
    usual = passes[0, was_there.argmax()]
    is_odd = was_there & (passes[_AROUND] != usual)
    is_other = was_there & ~is_odd
    is_few = 0 < is_odd.sum() <= is_other.sum() and 2 * was_there.sum() > len(table.ranks)
    if not (is_few and usual > 0 and (passes[:_AROUND, was_there] == usual).all()):
        return None

    is_complete = table.is_present[:, was_there].all(axis=1)
    fields = table.fields[:, is_complete]
    behind = steps_behind(fields, is_odd, is_other)
    expected = np.cumsum(fields[BACKWARDS, _AROUND:][:, is_odd] / usual - 1, axis=0)
    were_together = abs(np.median(behind[:_AROUND], axis=0)) < 0.5
    have_shifted = abs(np.median(behind[_AROUND:] - expected, axis=0)) < 0.5
    is_whole = (expected != 0) & (expected % 1 == 0)
    if not (were_together.all() and have_shifted.all() and is_whole.all()):
        return None

    suspects = tuple(table.ranks[is_odd].tolist())
    counts = sorted(set(passes[_AROUND, is_odd].astype(int).tolist()))
    moment = table.moment(_AROUND)
    skipped = "a backward pass" if counts[0] < usual else "an optimizer step"
    text = paragraph(
        f"{ranks_on_hosts(suspects, job.hosts)} skipped {skipped} at {moment}",
        f"backward passes for that step: {' or '.join(map(str, counts))} there, and {usual:.0f} on "
        f"{some_ranks(table.ranks[is_other].tolist())}, as on all before",
        f"its count of steps then ran {'ahead of' if counts[0] < usual else 'behind'} theirs",
        "all ranks must skip together: share the decision, or multiply that rank's loss by zero",
    )
    return Finding(kind="mismatch", ranks=suspects, step=moment.logged_step, text=text, time=moment.time)
