"""Finds ranks that should agree and do not."""

from __future__ import annotations

import dataclasses

from typing_extensions import assert_never

from ranktrack._diagnosis.params import ParamCheck
from ranktrack._diagnosis.sameness import Sameness
from ranktrack._diagnosis.versions import VersionCheck
from ranktrack._diagnosis.wording import Hosts
from ranktrack._model.claims import Claim, Fingerprint, ParamValues, Versions
from ranktrack._model.records import Finding


class ClaimChecks:
    """Hands each claim to the rule for its kind. Only the coordinator's thread calls it."""

    def __init__(self) -> None:
        self._sameness, self._versions, self._params = Sameness(), VersionCheck(), ParamCheck()
        self._rule_of_key: dict[str | None, str] = {}

    def add(self, rank: int, claim: Claim, now: float) -> None:
        match claim:
            case Fingerprint():
                self._sameness.add(rank, claim, now)
            case Versions():
                self._versions.add(rank, claim, now)
            case ParamValues():
                self._params.add(rank, claim)
            case _:
                assert_never(claim)

    def take_findings(self, world_size: int, hosts: Hosts, now: float, *, final: bool) -> list[Finding]:
        """New ones, and changes to earlier ones with the same key."""
        by_rule = {
            "version": self._versions.take(world_size, hosts, now, final=final),
            "param": self._params.take(world_size, hosts),
            "check_same": self._sameness.take(world_size, hosts, now, final=final),
        }
        return [self._with_own_key(finding, rule) for rule, found in by_rule.items() for finding in found]

    def _with_own_key(self, finding: Finding, rule: str) -> Finding:
        """A param may be named like a key of `check_same`, and one finding must not replace the other."""
        if self._rule_of_key.setdefault(finding.key, rule) == rule:
            return finding
        return dataclasses.replace(finding, key=f"{finding.key} ({rule})")
