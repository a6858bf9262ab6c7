"""Which finding is the likeliest cause, and which one explains how a run ended."""

from __future__ import annotations

from collections.abc import Iterable

from ranktrack._model.entries import FindingEntry


def likeliest_first(entries: Iterable[FindingEntry], attempt_began: float) -> list[FindingEntry]:
    """Unresolved before resolved, the last attempt before earlier ones, and causes before their effects."""
    return sorted(entries, key=lambda e: (e.resolved, e.found < attempt_began, _stage(e), e.began))


def current(entries: Iterable[FindingEntry], attempt_began: float) -> list[FindingEntry]:
    """What is still wrong in the last attempt."""
    return [entry for entry in entries if not entry.resolved and entry.found >= attempt_began]


def behind_ending(entries: Iterable[FindingEntry], attempt_began: float) -> FindingEntry | None:
    """For a run that failed or was killed. A stall is what times out, and a straggler ends no job."""
    found = current(likeliest_first(entries, attempt_began), attempt_began)
    stalls = [entry for entry in found if entry.what == "stall"]
    named = [entry for entry in [*stalls, *found] if entry.ranks and entry.what != "straggler"]
    return next(iter(named or stalls), None)


def _stage(entry: FindingEntry) -> int:
    """Each stage can bring about a later one. Among bad values only time tells, as any can cause another."""
    if entry.what == "mismatch" and entry.step is None:  # of versions or params, so there from the start
        return 0
    return {"stall": 2, "straggler": 3}.get(entry.what, 1)
