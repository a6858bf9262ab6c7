"""Traces a NaN or infinity to its rank and optimizer step.

A *spell* is a series of one optimizer's steps in which some rank has such a value. Its first step shows where
the value came from, since the reduced gradient takes it to all ranks by the next.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.training.recent import joined, steps_behind, with_latest
from ranktrack._diagnosis.rules.training.tables import StepCheck, StepTable
from ranktrack._diagnosis.rules.wording import paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.arrays import Floats, Mask, widened
from ranktrack._model.records import Finding
from ranktrack._model.training import (
    BACKWARDS,
    GRADIENT,
    HAS_GRADIENT,
    HAS_LOSS,
    INCOMING,
    IS_SCALED,
    IS_STAGE,
    LOSS,
    OUTPUT,
    SECONDS,
)

_LOOK_BACK = 5
"""A spell's first step is judged with this many steps before it."""
_LASTING = 4
"""Under a scaler, a spell must be this long. After each resolved one, it must be this many times longer."""
_LASTING_OVERFLOW = 50
"""A scaler halves its scale at each overflow, so after this many in a row the scale is not the cause."""
_BLOWN_UP = 10
"""Once losses are this many times their first size, or 1, it is chance which rank's overflows first."""


class NonfiniteCheck(StepCheck):
    """Owns each optimizer's spells, and reports one at a time."""

    def __init__(self) -> None:
        self._optimizers: dict[int, _Optimizer] = {}
        self._spell: _Spell | None = None
        self._finding: Finding | None = None
        """These are the spell and the finding that are unresolved, if there are any."""
        self._resolved_count = 0

    @property
    def has_suspects(self) -> bool:
        """Returns whether an unresolved finding names ranks."""
        return bool(self._finding and self._finding.ranks)

    def check(self, tables: Sequence[StepTable], job: JobState) -> list[Finding | FindingUpdate]:
        for table in tables:
            if table.optimizer not in self._optimizers:
                self._optimizers[table.optimizer] = _Optimizer(table)
            self._optimizers[table.optimizer].add(table)
        spells = [spell for optimizer in self._optimizers.values() for spell in optimizer.take_spells()]
        spells.sort(key=lambda spell: (spell.is_over, spell.is_overflow, spell.began))

        found = []
        if self._spell and self._spell.is_over:
            spells.remove(self._spell)
            found += self._report(self._spell, job)
        due = self._spell or next((spell for spell in spells if self._is_due(spell, job)), None)
        if due:
            # One optimizer spoils the weights for the next, so the earliest spell shows the cause.
            others = [spell for spell in spells if not (spell.is_over or spell.is_overflow or due.is_over)]
            found += self._report(min([due, *others], key=lambda spell: spell.began), job)
        return found

    def _is_due(self, spell: _Spell, job: JobState) -> bool:
        if spell.is_overflow:
            least = _LASTING_OVERFLOW
        elif job.has_failed and not spell.is_over:
            return True
        else:
            # A scaler skips a step with a bad loss, so one that passes is noted, and raises no alert.
            least = _LASTING if spell.is_scaled and not spell.is_over else 1
        return bool(spell.length >= max(least, _LASTING**self._resolved_count))

    def _report(self, spell: _Spell, job: JobState) -> list[Finding | FindingUpdate]:
        """Returns the finding about a spell, if it has changed."""
        finding = dataclasses.replace(spell.describe(job), resolved=spell.is_over)
        if finding == self._finding:
            return []
        number = self._resolved_count
        alerts = not (self._finding or spell.is_over)
        self._spell = None if spell.is_over else spell
        self._finding = None if spell.is_over else finding
        self._resolved_count += spell.is_over
        if not number:
            return [finding]
        # A plain finding would take the place of the one that was survived, and would raise no alert.
        identity = "nonfinite", number
        found_now = dataclasses.replace(finding, time=job.wall_time)
        return [FindingUpdate(found_now, identity, identity, alerts=alerts, began=finding.time)]


class _Optimizer:
    """Owns one optimizer's latest tables, and its spells. A scaler's overflows have spells of their own."""

    def __init__(self, table: StepTable) -> None:
        losses = abs(table.fields[LOSS, 0])
        self._first_loss = float(losses[np.isfinite(losses)].max(initial=1))
        self._recent: list[StepTable] = []
        self._spells: list[_Spell] = []

    def add(self, table: StepTable) -> None:
        self._recent = with_latest(self._recent, table, _LOOK_BACK)
        fields = table.fields
        if not self._spells and np.isfinite(fields[LOSS]).all() and np.isfinite(fields[GRADIENT]).all():
            return
        has_bad_loss = _is_bad(fields, HAS_LOSS, LOSS)
        has_bad_gradient = _is_bad(fields, HAS_GRADIENT, GRADIENT)
        is_scaled = fields[IS_SCALED] == 1
        self._follow(table, has_bad_loss | (has_bad_gradient & ~is_scaled), is_overflow=False)
        self._follow(table, has_bad_gradient & is_scaled, is_overflow=True)
        for spell in self._spells:
            spell.add_evidence(table)

    def take_spells(self) -> list[_Spell]:
        """Returns the spells, and forgets those that are over."""
        spells = self._spells
        self._spells = [spell for spell in spells if not spell.is_over]
        return spells

    def _follow(self, table: StepTable, is_bad: Mask, *, is_overflow: bool) -> None:
        lasting = (spell for spell in self._spells if spell.is_overflow == is_overflow and not spell.is_over)
        spell = next(lasting, None)
        is_present = table.is_present
        for index, bad_count in enumerate(np.count_nonzero(is_bad, axis=1).tolist()):
            if bad_count and not spell:
                spell = _Spell(self._recent, self._first_loss, is_overflow=is_overflow)
                self._spells.append(spell)
            if spell:
                spell.add_step(table, index, is_bad[index], is_present[index])
                spell = None if spell.is_over else spell


class _Spell:
    """Lasts until each rank that had a bad value has made a step without one."""

    def __init__(self, recent: list[StepTable], first_loss: float, *, is_overflow: bool) -> None:
        self.is_overflow = is_overflow
        self.is_scaled = False
        self.is_over = False
        self.length = 0
        self.began = math.inf
        self._first = 0
        self._last = 0
        self._first_loss = first_loss
        self._tables = recent
        """These have the first step, and those just before it."""
        self._is_still_bad: Mask = np.empty(0, bool)
        """This is indexed by rank."""
        self._finding: Finding | None = None

    def add_step(self, table: StepTable, index: int, is_bad: Mask, is_present: Mask) -> None:
        self._is_still_bad = widened(self._is_still_bad, table.ranks[-1] + 1, False)
        self._is_still_bad[table.ranks[is_present]] = is_bad[is_present]
        self.is_over = not self._is_still_bad.any()
        if not is_bad.any():
            return
        step = int(table.steps[index])
        if not self._first or step < self._first:
            self._first = step
            self.began = table.moment(index).time
            self.is_scaled = bool(table.fields[IS_SCALED, index, is_bad].all())
        if step > self._last:
            self._last = step
            self.length += 1

    def add_evidence(self, table: StepTable) -> None:
        """Keeps a table that shows more of the beginning, as a late one may."""
        if table.steps[0] <= self._first and table.steps[-1] >= self._first - _LOOK_BACK:
            self._tables = [*self._tables, table]
            self._finding = None

    def describe(self, job: JobState) -> Finding:
        if not self._finding:
            self._finding = self._describe(joined(self._tables, self._first - _LOOK_BACK, self._first), job)
        return self._finding

    def _describe(self, table: StepTable, job: JobState) -> Finding:
        """The table's last step is the spell's first."""
        first = table.fields[:, -1]
        # A bad loss comes before the bad gradients that it brings about, perhaps on other ranks.
        is_loss = bool(_is_bad(first, HAS_LOSS, LOSS).any())
        has_value, value = (HAS_LOSS, LOSS) if is_loss else (HAS_GRADIENT, GRADIENT)
        is_bad = _is_bad(first, has_value, value)
        is_fine = (first[has_value] == 1) & ~is_bad
        bad_ranks = tuple(table.ranks[is_bad].tolist())
        is_few = len(bad_ranks) <= max(1, is_fine.sum() - 1) and 2 * is_fine.sum() >= len(table.ranks)
        is_pipeline = _is_pipeline(first)
        is_source = _sources_in_pipeline(table, is_bad, is_loss=is_loss) if is_pipeline else is_bad
        doubt = _growth_of_losses(table, is_fine, self._first_loss)
        if is_pipeline:
            is_few = is_source.sum() == 1
            doubt = doubt if is_few else "In a pipeline, it may have come from another stage."
        elif is_fine.any():
            doubt = doubt or _reason_to_doubt(table, is_bad, is_fine)
        # The first of the overflows may have been a routine one.
        is_routine = self.is_overflow and not self._is_still_bad[table.ranks[is_bad]].all()
        suspects = tuple(table.ranks[is_source].tolist()) if is_few and not (doubt or is_routine) else ()

        moment = table.moment(-1)
        what = "NaN" if np.isnan(first[value, is_bad]).any() else "infinite"
        headline = f"the {'loss' if is_loss else 'gradient'} is {what} at {moment}"
        advice = "Look at the learning rate, the data, and what the ranks share."
        if suspects:
            headline += f", first on {ranks_on_hosts(suspects, job.hosts)}"
            advice = "Look at that batch, and at that GPU if it happens there again."
        elif job.world_size == 1:
            advice = "Look at that batch, and at the learning rate."
        elif len(bad_ranks) == job.world_size:
            headline += " on all ranks at once"
            if moment.step == 1:
                advice = "If the job has loaded a checkpoint, that may hold NaNs: try an earlier one."
        else:
            headline += f" on {ranks_on_hosts(bad_ranks, job.hosts)}"

        evidence = []
        if is_fine.any():
            evidence.append(f"It was finite on {some_ranks(table.ranks[is_fine].tolist())}.")
        if doubt and (is_fine.any() or is_pipeline):
            evidence.append(doubt)
        if suspects and is_pipeline:
            evidence.append("What the other stages had passed to that one was finite.")
        if not is_loss and first[HAS_LOSS, is_bad].any():
            evidence.append("The loss was still finite.")
        if self.is_overflow:
            evidence.append(f"Under a loss scaler, {_LASTING_OVERFLOW} steps in a row have overflowed.")
        if table.is_present[-2].any() and is_loss and not is_fine.any():
            evidence.append(f"The last finite one was at {table.moment(-2)}, whose update may be to blame.")
        elif table.is_present[-2].any():
            evidence.append(f"The last good step was {table.moment(-2)}.")
        text = paragraph(headline, " ".join(evidence), advice)
        return Finding(kind="nonfinite", ranks=suspects, step=moment.logged_step, text=text, time=self.began)


def _is_bad(fields: Floats, has_value: int, value: int) -> Mask:
    is_bad: Mask = (fields[has_value] == 1) & ~np.isfinite(fields[value])
    return is_bad


def _is_pipeline(fields: Floats) -> bool:
    """Returns whether, at one step, some ranks had a loss and others made their passes without one."""
    has_loss = fields[HAS_LOSS] == 1
    return bool(has_loss.any() and (~has_loss & (fields[BACKWARDS] > 0)).any())


def _sources_in_pipeline(table: StepTable, is_bad: Mask, *, is_loss: bool) -> Mask:
    """Returns the ranks that may have made the bad value of the table's last step, and not been given it.

    A bad output spoils all later stages, and a bad gradient all earlier ones.
    """
    last = table.fields[:, -1]
    is_seen = (last[HAS_LOSS] == 1) | (last[IS_STAGE] == 1)
    if not is_seen.all():
        return np.zeros_like(is_bad)
    if is_loss:
        has_bad_output = _is_bad(last, IS_STAGE, OUTPUT)
        return has_bad_output if has_bad_output.any() else is_bad
    return is_bad & ~_is_bad(last, IS_STAGE, INCOMING)


def _growth_of_losses(table: StepTable, is_fine: Mask, first_loss: float) -> str:
    """Returns a sentence if the losses had blown up by the table's last step, so that any might overflow."""
    losses = table.fields[LOSS, -1, is_fine & (table.fields[HAS_LOSS, -1] == 1)]
    if not len(losses):
        losses = table.fields[LOSS, -2, table.fields[HAS_LOSS, -2] == 1]
    usual_loss = float(np.median(abs(losses))) if len(losses) else 0
    return f"The losses had grown to {usual_loss:.3g}." if usual_loss > _BLOWN_UP * first_loss else ""


def _reason_to_doubt(table: StepTable, is_bad: Mask, is_fine: Mask) -> str:
    """Returns why the ranks that are bad at the table's last step may be innocent, or "" if nothing does."""
    # Unknown losses count as equal too.
    earlier_losses = table.fields[LOSS, -2, is_bad]
    if len(np.unique(earlier_losses)) < len(earlier_losses):
        return (
            "The ranks that had it may share one loss, as in tensor parallelism, and so may have it from one."
        )
    is_timed = ~np.isnan(table.fields[SECONDS][:, is_bad | is_fine]).any(axis=1)
    if is_timed.any():
        behind = np.median(steps_behind(table.fields[:, is_timed], is_bad, is_fine), axis=0)
        if behind.max() > 0.75:
            return "They had made that step earlier, so it may have come from one of their later steps."
    return ""
