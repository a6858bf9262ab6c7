"""Gives findings their ids, and decides which are printed."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Hashable, Iterable

from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._model.entries import FindingEntry
from ranktrack._model.records import Finding

_BURST = 60.0


class FindingRegistry:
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
        identity = (finding.kind, finding.key)
        began = finding.time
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


# MERGED from causes: Which finding is the likeliest cause, and which one explains how a run ended.


def likeliest_first(entries: Iterable[FindingEntry], attempt_began: float) -> list[FindingEntry]:
    """Unresolved before resolved, the last attempt before earlier ones, and causes before their effects."""
    return sorted(entries, key=lambda e: (e.resolved, e.found < attempt_began, _stage(e), e.began))


def unresolved(entries: Iterable[FindingEntry], attempt_began: float) -> list[FindingEntry]:
    """What is still wrong in the last attempt."""
    return [entry for entry in entries if not entry.resolved and entry.found >= attempt_began]


def behind_ending(entries: Iterable[FindingEntry], attempt_began: float) -> FindingEntry | None:
    """For a run that failed or was killed. A stall is what times out, and a straggler ends no job."""
    found = unresolved(likeliest_first(entries, attempt_began), attempt_began)
    stalls = [entry for entry in found if entry.what == "stall"]
    named = [entry for entry in [*stalls, *found] if entry.ranks and entry.what != "straggler"]
    return next(iter(named or stalls), None)


def _stage(entry: FindingEntry) -> int:
    """Each stage can bring about a later one. Among bad values only time tells, as any can cause another."""
    if entry.what == "mismatch" and entry.step is None:  # of versions or params, so there from the start
        return 0
    return {"stall": 2, "straggler": 3}.get(entry.what, 1)
