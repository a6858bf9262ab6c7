"""Brings what a rank has said about its writers into each run that they log to. No I/O."""

from __future__ import annotations

from ranktrack._model.entries import RewindEntry, SentFile, SourceEntry
from ranktrack._model.messages import Message, NewKeys
from ranktrack._model.names import Space, with_keys
from ranktrack._model.sources import source_of


class Announcements:
    """A writer is announced once, but may outlive a run, and its rank may follow another into the next."""

    def __init__(self) -> None:
        self._writers: dict[int, dict[str, SourceEntry]] = {}  # by rank and id
        self._runs: dict[tuple[int, str], int] = {}  # the latest run that each was brought into

    def add(self, entry: SourceEntry) -> None:
        self._writers.setdefault(entry.rank, {})[entry.id] = entry
        self._runs.pop((entry.rank, entry.id), None)

    def needed_for(self, message: Message, rank: int, run: int) -> list[SourceEntry]:
        """The announcements that the run must get before this message."""
        if not (writers := self._writers.get(rank)):
            return []
        ids = [id for id in _sources_in(message) if id in writers and self._runs.get((rank, id)) != run]
        self._runs.update(((rank, id), run) for id in ids)
        return [writers[id] for id in ids]


def _sources_in(message: Message) -> set[str]:
    if isinstance(message, NewKeys):
        return {source_of(key) for key, _ in message.keys}
    if isinstance(message, RewindEntry):
        return {message.source or ""}
    if isinstance(message, SentFile):
        return _sources_in(message.entry)
    found = set()

    def note(space: Space, key: str) -> str:
        found.add(source_of(key))
        return key

    with_keys(message, note)
    return found
