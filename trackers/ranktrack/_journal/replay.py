"""The one replay of a journal. Reading a run, resuming it and salvaging a dead attempt all start here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from typing_extensions import assert_never

from ranktrack._journal import files, lines
from ranktrack._journal.sorting import Points
from ranktrack._model.endings import Verdict
from ranktrack._model.entries import (
    ArtifactEntry,
    Cause,
    ConsoleEntry,
    EndEntry,
    Entry,
    ImageEntry,
    ParamsEntry,
    PointsEntry,
    ProvenanceEntry,
    StartEntry,
    TextEntry,
)
from ranktrack._model.records import Status


class Replay:
    """What a journal's entries add up to, as far as `advance` has read. For one thread at a time."""

    def __init__(self, folder: Path, skipped: Callable[[str], None] = lambda message: None) -> None:
        self.folder, self._skipped = folder, skipped
        self.offset = 0
        self.points = Points()
        self.params: dict[str, Any] = {}
        self.provenance: dict[str, str] = {}
        self.texts: dict[str, str] = {}
        self.artifacts: list[tuple[ArtifactEntry, int]] = []
        """Each with where it ends in the journal."""
        self.images: dict[str, list[ImageEntry]] = {}
        self.start: StartEntry | None = None
        """Of the last attempt, as is `end`."""
        self.end: EndEntry | None = None
        self._verdict, self._time = Verdict(), 0.0

    def advance(self, stop: float = math.inf) -> Replay:
        """Take in what has been written since, up to byte `stop`."""
        for entry, _, end in lines.read(self.folder, self.offset, self._skipped):
            if end > stop:
                break
            self._add(entry, end)
            self.offset = end
        self.points.store()
        return self

    def _add(self, entry: Entry, end: int) -> None:
        self._time = max(self._time, entry.us[-1] / 1e6 if isinstance(entry, PointsEntry) else entry.time)
        match entry:
            case PointsEntry():
                self.points.add(entry)
            case StartEntry():
                self.start, self.end, self._verdict = entry, None, Verdict()
                self.points.begin_attempt()
            case EndEntry():
                self.end = entry
            case Cause():
                self._verdict.add(entry)
            case ParamsEntry():
                self.params.update(entry.values)
            case ProvenanceEntry():
                self.provenance.update(entry.values)
            case TextEntry():
                self.texts[entry.name] = entry.text
            case ArtifactEntry():
                self.artifacts.append((entry, end))
            case ImageEntry():
                self.images.setdefault(entry.key, []).append(entry)
            case ConsoleEntry():
                pass  # too much to hold: `console` reads it on demand
            case _:
                assert_never(entry)

    def console(self) -> Iterator[str]:
        for entry, _, end in lines.read(self.folder):
            if end > self.offset:
                return
            if isinstance(entry, ConsoleEntry):
                yield entry.text

    def artifact_paths(self) -> dict[str, Path]:
        """The latest copy that exists under each name."""
        found: dict[str, Path | None] = dict.fromkeys(entry.name for entry, _ in self.artifacts)
        for entry, _ in reversed(self.artifacts):
            found[entry.name] = found[entry.name] or files.locate(self.folder, entry)
        return {name: path for name, path in found.items() if path}

    def image_paths(self, key: str) -> Iterator[tuple[int, Path]]:
        """The key's images that exist, the latest first."""
        for entry in reversed(self.images[key]):
            if path := files.locate(self.folder, entry):
                yield entry.step or 0, path

    def cause(self, writer_is_alive: bool) -> Cause | None:
        if self.end or writer_is_alive:
            return self._verdict.first
        return self._verdict.if_writer_died(self._time)

    def status(self, writer_is_alive: bool) -> Status:
        if self.end:
            return self.end.status
        return "running" if writer_is_alive else self._verdict.if_writer_died(self._time).status
