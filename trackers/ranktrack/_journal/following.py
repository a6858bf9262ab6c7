"""Follows a live run, also when it gets its id or turns out to continue another run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ranktrack._journal import lines, summary
from ranktrack._model.entries import LabelsEntry
from ranktrack._model.records import TrackerError
from ranktrack._runtime import Warnings, say

T = TypeVar("T")


def follow(folder: Path, watch: Callable[[Path, lines.JournalReader], T]) -> T:
    """Calls `watch` anew for each folder that the run has. It must return once its journal has gone."""
    while True:
        with contextlib.closing(lines.open_reader(folder, Warnings())) as journal:
            try:
                result = watch(folder, journal)
                if journal.is_in_place:
                    return result
            except (TrackerError, FileNotFoundError):
                if journal.is_in_place:
                    raise
            folder = _next_folder(folder, journal)
        say(f"the run goes on as {folder.name}: following it from its start")


def _next_folder(folder: Path, journal: lines.JournalReader) -> Path:
    """The open journal says where its run has gone."""
    ids = [entry.id for entry, _, _ in journal.read(with_points=False) if isinstance(entry, LabelsEntry)]
    found = folder.with_name(Path(ids[-1]).name) if ids else folder
    if not summary.is_run(found):
        raise TrackerError(f"the run {folder} is gone: it was deleted or moved. See `ranktrack ls`")
    return found
