"""Finds ranks that should agree and do not."""

from __future__ import annotations

from ranktrack._diagnosis.wording import Hosts
from ranktrack._model.claims import Claim
from ranktrack._model.records import Finding


class Agreement:
    def add(self, rank: int, claim: Claim, now: float) -> None:
        raise NotImplementedError

    def take_findings(self, world_size: int, hosts: Hosts, now: float, *, final: bool) -> list[Finding]:
        """New ones, and changes to earlier ones with the same key."""
        return []
