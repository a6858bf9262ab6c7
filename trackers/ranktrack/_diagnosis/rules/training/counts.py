"""Finds ranks whose counts of backward passes or optimizer steps differ.

A rank that leaves out a backward pass or an optimizer step goes on without an error. Its next pass is simply
paired with the others' next, and from then on its count of steps is ahead of theirs, or behind. That shift
tells a fault from a rank that has more microbatches by design, and still steps with the others. If the loop
has other collectives, a skipped pass hangs the job at once instead.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.training.recent import joined, steps_behind, with_latest
from ranktrack._diagnosis.rules.training.tables import StepCheck, StepTable
from ranktrack._diagnosis.rules.wording import paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.arrays import Floats, Mask
from ranktrack._model.records import Finding
from ranktrack._model.training import BACKWARDS

_AROUND = 8
"""An odd step is judged by this many steps before it, and as many from it on."""


class CountCheck(StepCheck):
    """Reports only the first skip, since after it the ranks' steps no longer line up."""

    def __init__(self) -> None:
        self._recent: dict[int, list[StepTable]] = {}
        self._first_odd_step: dict[int, int] = {}
        self._last_odd_step: dict[int, int] = {}
        """For each optimizer, the counts differed at these steps, or a rank made no pass."""
        self._unjudged: list[tuple[int, int]] = []
        """These are optimizers, each with an odd step that came after many usual ones."""
        self._has_reported = False

    def check(self, tables: Sequence[StepTable], job: JobState) -> list[Finding]:
        if self._has_reported:
            return []
        for table in tables:
            if not table.is_late:
                self._add(table)
        for optimizer, step in list(self._unjudged):
            recent = self._recent[optimizer]
            table = joined(recent, step - _AROUND, min(step + _AROUND - 1, recent[-1].steps[-1]))
            is_alone = 2 * table.is_present[_AROUND].sum() <= table.is_present[0].sum()
            if job.is_final or is_alone or len(table.steps) == 2 * _AROUND:
                self._unjudged.remove((optimizer, step))
                finding = _judge(table, job, is_first=step == self._first_odd_step[optimizer])
                if finding:
                    self._has_reported = not finding.resolved
                    return [finding]
        return []

    def _add(self, table: StepTable) -> None:
        optimizer = table.optimizer
        self._recent[optimizer] = with_latest(self._recent.get(optimizer, []), table, 2 * _AROUND)
        fewest = np.fmin.reduce(table.fields[BACKWARDS], axis=1)
        most = np.fmax.reduce(table.fields[BACKWARDS], axis=1)
        for step in table.steps[(fewest < most) | (fewest == 0)].tolist():
            # An optimizer's first step has no duration, and so cannot be among those before.
            if step - self._last_odd_step.get(optimizer, 1) > _AROUND:
                self._unjudged.append((optimizer, step))
            self._first_odd_step.setdefault(optimizer, step)
            self._last_odd_step[optimizer] = step


def _judge(table: StepTable, job: JobState, *, is_first: bool) -> Finding | None:
    """Returns a finding if few ranks broke with the count that all had, and fell out of step by it.

    If they stayed in step, that may be meant. So it is noted only if the counts had never differed before.
    """
    passes = table.fields[BACKWARDS]
    was_there = table.is_present[:_AROUND].all(axis=0)
    has_step = table.is_present[_AROUND]
    usual = passes[0, was_there.argmax()]
    is_odd = was_there & has_step & (passes[_AROUND] != usual)
    is_other = was_there & ~is_odd
    is_few = 0 < is_odd.sum() <= is_other.sum() and 2 * was_there.sum() > len(table.ranks)
    counts = np.unique(passes[_AROUND, is_odd]).astype(int).tolist()
    if not (is_few and len(counts) == 1 and usual > 0 and (passes[:_AROUND, was_there] == usual).all()):
        return None

    has_passed = False
    others = some_ranks(table.ranks[is_other].tolist())
    is_complete = np.all(table.is_present[:, was_there], axis=1)
    if counts == [0] and not has_step[is_other].any():
        effect = f"{others} had not ended that step"
    elif is_complete[_AROUND] and _has_shifted(table.fields[:, is_complete], is_odd, is_other, usual):
        effect = f"its count of steps then ran {'ahead of' if counts == [0] else 'behind'} that of {others}"
    elif is_first and 0 < counts[0] < usual and is_complete[-1] and _is_in_step(table, is_odd, is_other):
        has_passed = bool((passes[-1, is_odd] == usual).all())
        since = "only that step's gradient" if has_passed else "each gradient since"
        effect = f"it has kept in step with {others}, and {since} has lacked a part"
    else:
        return None
    suspects = tuple(table.ranks[is_odd].tolist())
    moment = table.moment(_AROUND)
    skipped = "a backward pass of" if counts[0] < usual else "a step before"
    text = paragraph(
        f"{ranks_on_hosts(suspects, job.hosts)} skipped {skipped} {moment}",
        f"that step had {counts[0]} backward passes there, where all ranks had been making {usual:.0f}",
        effect,
        "all ranks must skip together: share the decision, as with an all_reduce",
    )
    return Finding(
        kind="mismatch",
        ranks=suspects,
        step=moment.logged_step,
        text=text,
        resolved=has_passed,
        time=moment.time,
    )


def _is_in_step(table: StepTable, is_odd: Mask, is_other: Mask) -> bool:
    """Returns whether the odd ranks have kept in step after the odd step, and all counts are steady."""
    later = table.fields[:, _AROUND + 1 :]
    passes = later[BACKWARDS][:, is_odd | is_other]
    if not passes.size or (passes != passes[0]).any():
        return False
    return bool((abs(np.median(steps_behind(later, is_odd, is_other), axis=0)) < 0.5).all())


def _has_shifted(fields: Floats, is_odd: Mask, is_other: Mask, usual: float) -> bool:
    """Returns whether the odd ranks were in step, and then off by the whole steps that their passes make."""
    behind = steps_behind(fields, is_odd, is_other)
    expected = np.cumsum(fields[BACKWARDS, _AROUND:][:, is_odd] / usual - 1, axis=0)
    were_together = abs(np.median(behind[:_AROUND], axis=0)) < 0.5
    are_as_expected = abs(np.median(behind[_AROUND:] - expected, axis=0)) < 0.5
    is_whole = (expected != 0) & (expected % 1 == 0)
    return bool(were_together.all() and are_as_expected.all() and is_whole.all())
