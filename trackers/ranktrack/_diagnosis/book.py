"""Gives findings their ids, and decides which are printed."""

from __future__ import annotations

import dataclasses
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
    signature: Hashable
    """Of the reports with the same signature, only the first is printed, and those that alert."""
    alerts: bool
    began: float

    def as_resolved(self, last_line: str) -> FindingUpdate:
        finding = dataclasses.replace(self.finding, text=f"{self.finding.text}\n  {last_line}", resolved=True)
        return self._replace(finding=finding, alerts=False)


class Book:
    """Remembers what has been reported in one attempt."""

    def __init__(self) -> None:
        self._ids: dict[Hashable, str] = {}
        self._latest: dict[Hashable, Finding] = {}  # of the findings about keys
        self._printed: set[Hashable] = set()
        self._bursts: dict[str, float] = {}  # when the latest began, for each kind of finding

    def report_of(self, finding: Finding, now: float) -> FindingUpdate:
        """For a finding about a key, whose rule gives as its `time` when the trouble began.

        One fault often shows in many keys, and only the first is announced.
        """
        identity, began = (finding.kind, finding.key), finding.time
        before = self._latest.get(identity)
        found = now if not before or (before.resolved and not finding.resolved) else before.time
        finding = self._latest[identity] = dataclasses.replace(finding, time=found)
        is_first = not before and now >= self._bursts.get(finding.kind, 0) + _BURST
        if is_first:
            self._bursts[finding.kind] = now
        signature = finding.kind, self._bursts.get(finding.kind)
        return FindingUpdate(finding, identity, signature, is_first and not finding.resolved, began)

    def enter(self, report: FindingUpdate, now: float) -> tuple[FindingEntry, bool]:
        """The journal's entry, and whether to print its text."""
        finding_id = self._ids.setdefault(report.identity, secrets.token_hex(6))
        is_to_print = report.alerts or not (report.signature in self._printed or report.finding.resolved)
        self._printed.add(report.signature)
        entry = FindingEntry.of(report.finding, finding_id, now, alerts=report.alerts, began=report.began)
        return entry, is_to_print
