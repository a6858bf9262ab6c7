"""Gives findings their ids, and decides which are printed."""

from __future__ import annotations

import secrets
from collections.abc import Hashable
from typing import NamedTuple

from ranktrack._model.entries import FindingEntry
from ranktrack._model.records import Finding

_BURST = 60.0


class FindingUpdate(NamedTuple):
    """A finding as it is now."""

    finding: Finding
    identity: Hashable
    """A later report with the same identity replaces it."""
    scene: Hashable
    """Only the first report with this is printed, and one that alerts."""
    alerts: bool
    began: float


class Book:
    """Remembers what has been reported in one attempt."""

    def __init__(self) -> None:
        self._ids: dict[Hashable, str] = {}
        self._printed: set[Hashable] = set()
        self._bursts: dict[str, float] = {}

    def report_of(self, finding: Finding) -> FindingUpdate:
        """For a finding about a key. One fault often shows in many keys, and only the first is announced."""
        identity = finding.kind, finding.key
        is_first = identity not in self._ids and finding.time >= self._bursts.get(finding.kind, 0) + _BURST
        if is_first:
            self._bursts[finding.kind] = finding.time
        scene = finding.kind, self._bursts.get(finding.kind)
        return FindingUpdate(finding, identity, scene, is_first and not finding.resolved, finding.time)

    def enter(self, report: FindingUpdate, now: float) -> tuple[FindingEntry, bool]:
        """The journal's entry, and whether to print its text."""
        finding_id = self._ids.setdefault(report.identity, secrets.token_hex(6))
        is_to_print = report.alerts or not (report.scene in self._printed or report.finding.resolved)
        self._printed.add(report.scene)
        return FindingEntry.of(
            report.finding, finding_id, now, alerts=report.alerts, began=report.began
        ), is_to_print
