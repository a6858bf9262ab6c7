"""A run's findings, from its journal and from a rank that stood in for rank 0."""

from __future__ import annotations

from pathlib import Path

from ranktrack._journal import deputy_file
from ranktrack._journal.replay import Replay
from ranktrack._model.entries import FindingEntry, Summary


def entries(replay: Replay) -> list[FindingEntry]:
    """The latest version of each, in the order in which they were found."""
    versions = [*replay.contents.findings.values(), *deputy_file.read_all(replay.folder)]
    latest = {entry.id: entry for entry in versions}
    latest |= {entry.id: entry for entry in versions if entry.time > latest[entry.id].time}
    return sorted(latest.values(), key=lambda entry: entry.found)


def stalled_since(run: Summary, folder: Path) -> float | None:
    """For a live run. It reads no journal."""
    entry = deputy_file.read(folder)
    return entry.began if entry and not entry.resolved and entry.time > run.updated else run.stalled_since
