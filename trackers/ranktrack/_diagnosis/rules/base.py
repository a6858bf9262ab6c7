"""MERGED: write a docstring."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from ranktrack._model.records import Finding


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
