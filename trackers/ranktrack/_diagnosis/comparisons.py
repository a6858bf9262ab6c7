"""Counts the calls of `check_same` that came out equal, so that `ranktrack why` can say so."""

from __future__ import annotations

from collections import OrderedDict

from ranktrack._model.evidence import CallId, Fingerprint
from ranktrack._model.replicas import is_replica_key

_MOST_CALLS = 1000
"""A call is not counted if its second fingerprint comes so many calls after its first."""


class EqualComparisons:
    """Counts the calls in which a second rank had the first one's fingerprint. Any other is for the rules."""

    def __init__(self) -> None:
        self.of_check_same = 0
        self._first_digests: OrderedDict[tuple[str, CallId], bytes | None] = OrderedDict()
        """It has None for a call that has been counted."""

    def add(self, fingerprint: Fingerprint) -> None:
        if is_replica_key(fingerprint.key):
            return
        call = fingerprint.key, fingerprint.call_id
        if call not in self._first_digests:
            self._first_digests[call] = fingerprint.digest
            if len(self._first_digests) > _MOST_CALLS:
                self._first_digests.popitem(last=False)
        elif self._first_digests[call] == fingerprint.digest:
            self._first_digests[call] = None
            self.of_check_same += 1
