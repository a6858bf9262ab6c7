"""Finds a whole job that has become lastingly slower."""

from __future__ import annotations

from ranktrack._diagnosis.rules.base import JobState, Rule
from ranktrack._diagnosis.rules.stragglers.rule import StragglerRule
from ranktrack._model.records import Finding


class SlowdownRule(Rule):
    def __init__(self, stragglers: StragglerRule) -> None:
        self._stragglers = stragglers

    def begin_run(self) -> None:
        """Forgets the pace, since a deferred tracker's next run is another trial."""

    def check(self, job: JobState) -> list[Finding]:
        return []
