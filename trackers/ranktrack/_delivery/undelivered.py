"""Which of the records that were read a backend does not have."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Sequence

from ranktrack._delivery.positions import Address, Position, Spans
from ranktrack._delivery.translate import Item, kind_of, name_of
from ranktrack._model.records import Artifact, Reference, Text


class Undelivered:
    """Owns a position's `behind` and `refused`. The follower's thread and the file thread call it.

    The records of one kind are answered in the journal's order, from `rewind` on.
    """

    def __init__(self, position: Position) -> None:
        self._lock = threading.Lock()
        self._behind = dict(position.behind)
        self._refused: defaultdict[str, Spans] = defaultdict(dict)
        for kind, by_name in position.refused.items():
            self._refused[kind] = {name: list(spans) for name, spans in by_name.items()}
        self._to_offer: defaultdict[str, dict[str, deque[tuple[Address, Address]]]] = defaultdict(dict)
        """What was refused before the last `rewind`, and has had no new answer."""
        self._growing: defaultdict[str, set[str]] = defaultdict(set)
        """The names whose latest record was refused: another refusal extends that span."""

    def expect(self, kind: str, first: Address) -> None:
        """The backend lacks all of the kind from here on, until they are answered."""
        with self._lock:
            self._behind[kind] = min(first, self._behind.get(kind, first))

    def behind(self, kind: str) -> Address | None:
        return self._behind.get(kind)

    def lacks(self, item: Item) -> bool:
        """For the records that are read again after `rewind`."""
        address, record = item
        kind = kind_of(record)
        with self._lock:
            if kind in self._behind and address >= self._behind[kind]:
                return True
            for first, last in self._to_offer[kind].get(name_of(record), ()):
                if address <= last:
                    return address >= first
        return False

    def was_refused(self, item: Item) -> bool:
        """Whether a record that is being sent has had an answer before."""
        first_unsent = self._behind.get(kind_of(item[1]))
        return first_unsent is None or item[0] < first_unsent

    def answer(self, items: Sequence[Item], *, is_refused: bool) -> None:
        (line, index), record = items[-1]
        kind = kind_of(record)
        with self._lock:
            if kind in self._behind:
                self._behind[kind] = max(self._behind[kind], (line, index + 1))
            if is_refused or self._growing[kind] or self._to_offer[kind]:
                for address, each in items:
                    self._note(kind, name_of(each), address, is_refused)
            if isinstance(record, Artifact | Reference | Text) and not is_refused:
                self._refused[kind].pop(record.name, None)  # offered later, it would replace this newer one

    def rewind(self, kind: str) -> None:
        """The kind's refused records are about to be offered again."""
        with self._lock:
            self._to_offer[kind] = {name: deque(spans) for name, spans in self._spans(kind).items()}
            self._refused[kind], self._growing[kind] = {}, set()

    def settle(self, kind: str) -> None:
        """All records of the kind that were read have been answered, or no longer exist."""
        with self._lock:
            self._behind.pop(kind, None)
            self._growing[kind] -= self._to_offer.pop(kind, {}).keys()

    def snapshot(self) -> tuple[dict[str, Address], dict[str, Spans]]:
        with self._lock:
            refused = {kind: self._spans(kind) for kind in {*self._refused, *self._to_offer}}
            return dict(self._behind), {kind: spans for kind, spans in refused.items() if spans}

    def _spans(self, kind: str) -> Spans:
        refused, to_offer = self._refused[kind], self._to_offer[kind]
        found = {name: [*refused.get(name, ()), *to_offer.get(name, ())] for name in {**refused, **to_offer}}
        return {name: spans for name, spans in found.items() if spans}

    def _note(self, kind: str, name: str, address: Address, is_refused: bool) -> None:
        growing, old = self._growing[kind], self._to_offer[kind].get(name)
        while old and old[0][1] < address:
            old.popleft()
            growing.discard(name)  # the backend has the records that lie between two spans
        if is_refused:
            spans = self._refused[kind].setdefault(name, [])
            spans.append((spans.pop()[0] if name in growing else address, address))
            growing.add(name)
        else:
            growing.discard(name)
        if old and old[0][0] <= address:
            _, last = old.popleft()
            if address < last:
                old.appendleft(((address[0], address[1] + 1), last))
            else:
                growing.discard(name)
