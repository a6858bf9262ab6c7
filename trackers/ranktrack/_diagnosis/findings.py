"""What becomes of the rules' findings.

While a job runs, `FindingRegistry` gives them ids, and decides which are printed. When a run is read, the
functions after it say which finding is the likeliest cause, and which one explains how the run ended.
"""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Hashable, Iterable

from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._model.entries import FindingEntry
from ranktrack._model.records import Finding

ERROR_AFTER_FINISH = "error-after-finish.log"
"""A launched run has a text of this name if its process failed after the script had finished the run."""
_BURST_SECONDS = 60.0
"""Findings of one kind within this time count as one fault, since a fault often shows in many keys."""


class FindingRegistry:
    """Remembers what has been reported in one attempt. One thread calls it, and its times are wall times."""

    def __init__(self) -> None:
        self._ids: dict[Hashable, str] = {}
        self._printed: set[Hashable] = set()
        self._latest: dict[Hashable, Finding] = {}
        self._burst_began: dict[str, float] = {}

    def update_for(self, finding: Finding, now: float) -> FindingUpdate:
        """Makes an update of a rule's plain finding. Only the first of a burst is printed, and alerts.

        The rule gives as the finding's `time` when the trouble began. In the update it is when it was found.
        """
        kind = finding.kind
        identity = kind, finding.key
        before = self._latest.get(identity)
        is_new_trouble = not before or (before.resolved and not finding.resolved)
        found_at = before.time if before and not is_new_trouble else now
        self._latest[identity] = dataclasses.replace(finding, time=found_at)

        begins_burst = not before and now >= self._burst_began.get(kind, 0) + _BURST_SECONDS
        if begins_burst:
            self._burst_began[kind] = now
        return FindingUpdate(
            self._latest[identity],
            identity,
            signature=(kind, self._burst_began.get(kind)),
            alerts=begins_burst and not finding.resolved,
            began=finding.time,
        )

    def enter(self, update: FindingUpdate, now: float) -> tuple[FindingEntry, bool]:
        """Returns the journal's entry for an update, and whether to print its text."""
        finding_id = self._ids.setdefault(update.identity, secrets.token_hex(6))
        is_to_print = update.alerts or not (update.signature in self._printed or update.finding.resolved)
        self._printed.add(update.signature)
        entry = FindingEntry.of(update.finding, finding_id, now, alerts=update.alerts, began=update.began)
        return entry, is_to_print


def likeliest_first(entries: Iterable[FindingEntry], attempt_began: float) -> list[FindingEntry]:
    """Sorts unresolved before resolved, the last attempt before earlier ones, and causes before effects."""
    return sorted(
        entries,
        key=lambda entry: (entry.resolved, entry.found < attempt_began, _causal_order(entry), entry.began),
    )


def unresolved(entries: Iterable[FindingEntry], attempt_began: float) -> list[FindingEntry]:
    """Returns what is still wrong in the last attempt."""
    return [entry for entry in entries if not entry.resolved and entry.found >= attempt_began]


def behind_ending(entries: Iterable[FindingEntry], attempt_began: float) -> FindingEntry | None:
    """Returns the finding that explains a failed or killed run, preferably one that names ranks.

    A stall comes first, since it is what times out. A straggler ends no job.
    """
    found = unresolved(likeliest_first(entries, attempt_began), attempt_began)
    stalls = [entry for entry in found if entry.what == "stall"]
    with_suspects = [entry for entry in [*stalls, *found] if entry.ranks and entry.what != "straggler"]
    return next(iter(with_suspects or stalls), None)


def _causal_order(entry: FindingEntry) -> int:
    """Returns a number that is lower for the kinds of trouble that can bring about the others.

    All findings about values share one number, since any of them can cause another.
    """
    if entry.what == "mismatch" and entry.step is None:  # Versions and params differ from the start.
        return 0
    return {"stall": 2, "straggler": 3}.get(entry.what, 1)
