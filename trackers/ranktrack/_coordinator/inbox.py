"""Puts together the files that other ranks send in chunks, so that none is ever whole in memory."""

from __future__ import annotations

import os
from pathlib import Path

from msgspec.structs import replace

from ranktrack._journal import files
from ranktrack._model.entries import ArtifactEntry, FileChunk, Logged, NewMedia, SentFile
from ranktrack._runtime import Warnings


class Inbox:
    """Owns a temporary folder, and what has arrived of each rank's present file.

    A rank sends one file or folder at a time: its chunks, and then a `SentFile`. The coordinator's thread
    calls it.
    """

    def __init__(self, warn: Warnings) -> None:
        self._warn = warn
        self._staging = files.Staging()
        self._targets: dict[int, Path] = {}
        self._errors: dict[int, OSError] = {}

    def add(self, rank: int, chunk: FileChunk) -> None:
        try:
            if chunk.is_first:
                self._errors.pop(rank, None)
                self._targets[rank] = Path(self._staging.store_file(chunk.name, lambda _: None))
            if rank not in self._errors:
                files.append(self._targets[rank] / os.fsdecode(chunk.part.path), chunk.part)
        except OSError as error:
            self._errors[rank] = error

    def take(self, rank: int, sent: SentFile) -> Logged | None:
        """The entry for the file that has just arrived, with that file's path."""
        entry = sent.entry
        target = self._targets.pop(rank, None)
        if rank in self._errors or target is None:
            label = entry.name if isinstance(entry, ArtifactEntry) else entry.key
            self._warn(f"could not keep {label!r} of rank {rank}: {self._errors.pop(rank, None)}")
            if target:
                files.delete(target)
            return None
        if isinstance(entry, NewMedia):
            return replace(entry, files=[entry.files[0]._replace(path=str(target))], rank=rank)
        return replace(entry, path=str(target))

    def close(self) -> None:
        self._staging.close()
