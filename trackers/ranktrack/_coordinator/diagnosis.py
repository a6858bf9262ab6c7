"""Runs the rules of `_diagnosis` on what the ranks send, and stores what they find."""

from __future__ import annotations

from ranktrack._coordinator.membership import Membership
from ranktrack._coordinator.storage import Storage
from ranktrack._diagnosis.agreement import Agreement
from ranktrack._diagnosis.values import ValueWatch
from ranktrack._model.claims import Claim
from ranktrack._model.entries import FindingEntry
from ranktrack._model.records import Finding


class Diagnosis:
    def __init__(self, storage: Storage, membership: Membership, values: ValueWatch) -> None:
        self._storage, self._membership, self._values = storage, membership, values
        self._agreement, self._due = Agreement(), 0.0

    def add(self, rank: int, message: Claim, now: float) -> None:
        self._agreement.add(rank, message, now)

    def update(self, world_size: int, now: float, *, final: bool) -> None:
        if now < self._due and not final:
            return
        self._due, hosts = now + 1, self._membership.host_of
        found = self._agreement.take_findings(world_size, hosts, now, final=final)
        for item in [*found, *self._values.take(hosts, now, final=final)]:
            if isinstance(item, Finding):
                self._storage.add(FindingEntry.of(item, f"{item.kind} {item.key}", item.time, alerts=True))
            else:
                self._storage.add(item)
