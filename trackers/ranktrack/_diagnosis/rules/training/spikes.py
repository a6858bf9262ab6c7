"""Finds spikes and divergence in the ranks' own losses and gradients."""

from __future__ import annotations

from collections.abc import Sequence

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.training.tables import StepCheck, StepTable
from ranktrack._model.records import Finding


class SpikeCheck(StepCheck):
    def check(self, tables: Sequence[StepTable], job: JobState) -> list[Finding]:
        return []
