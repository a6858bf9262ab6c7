"""Compares the ranks' versions and commits."""

from __future__ import annotations

import dataclasses

from ranktrack._diagnosis.votes import Difference, minority, mismatch
from ranktrack._diagnosis.wording import Hosts
from ranktrack._model.claims import Versions
from ranktrack._model.records import Finding

PATIENCE = 30.0
"""After this many seconds, versions are compared without the ranks that have sent none."""


class VersionCheck:
    """Owns each rank's versions and, from one rank of each node, the commit."""

    def __init__(self) -> None:
        self._sides: dict[str, dict[str, list[int]]] = {}
        self._count = self._judged = 0
        self._last = 0.0
        self._findings: dict[str | None, Finding] = {}

    def add(self, rank: int, claim: Versions, now: float) -> None:
        self._count, self._last = self._count + 1, now
        for name, value in claim.values.items():
            self._sides.setdefault(name, {}).setdefault(value, []).append(rank)

    def take(self, world_size: int, hosts: Hosts, now: float, *, final: bool) -> list[Finding]:
        missing = max(0, world_size - self._count)
        if self._judged == self._count or (missing and not final and now - self._last < PATIENCE):
            return []
        self._judged, changed = self._count, []
        found = [
            Difference(name, sides, minority(sides, sum(map(len, sides.values())) + missing))
            for name, sides in self._sides.items()
            if len(sides) > 1
        ]
        for key, what, cure in (
            ("versions", "the version of", "start every node from the same environment or image"),
            ("git_commit", "the code's", "check out the same commit on every node"),
        ):
            if alike := [each for each in found if (each.name == "git_commit") == (key == "git_commit")]:
                new = mismatch(key, what, alike, cure, hosts)
                old = self._findings.get(key)
                new = self._findings[key] = dataclasses.replace(new, time=(old or new).time)
                changed += [new] * (new != old)
        return changed
