"""Works out which aliases each rewind moves back, since a backend has them on what was abandoned."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read.contents import Contents
from ranktrack._model.artifacts import LATEST, Version, aliases_of
from ranktrack._model.entries import ArtifactEntry, ReferenceEntry, RewindEntry, StartEntry


class Move(NamedTuple):
    """These aliases of an artifact now mean this version, or none."""

    name: str
    aliases: tuple[str, ...]
    version: Version | None


class AliasMoves:
    """Replays a journal's versions, but only once a rewind is met. Only the uploader's thread calls it."""

    def __init__(self, journal: JournalReader) -> None:
        self._journal = journal
        self._contents = Contents()
        self._moves: dict[int, list[Move]] = {}

    def at(self, line: int) -> list[Move]:
        """Returns the moves of the rewind at this offset, each artifact's in the order of its versions."""
        contents = self._contents
        if line not in self._moves:
            for entry, begin, end in self._journal.read(contents.offset, with_points=False):
                if isinstance(entry, RewindEntry):
                    before = {name: aliases_of(versions) for name, versions in contents.versions.items()}
                    contents.add(entry, end)
                    self._moves[begin] = [move for name in before for move in self._moved(name, before[name])]
                elif isinstance(entry, StartEntry | ArtifactEntry | ReferenceEntry):
                    contents.add(entry, end)
                if begin >= line:
                    break
        return self._moves.get(line, [])

    def _moved(self, name: str, before: dict[str, Version]) -> Iterator[Move]:
        versions = self._contents.versions[name]
        after = aliases_of(versions)
        moved = [alias for alias, holder in before.items() if holder.is_abandoned]
        if moved and LATEST not in moved:
            moved.append(LATEST)  # A backend takes the last version that it gets for the latest.
        for version in (*versions, None):
            aliases = tuple(alias for alias in moved if after.get(alias) is version)
            if aliases:
                yield Move(name, aliases, version)
