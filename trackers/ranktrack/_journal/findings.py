"""A run's findings, from its journal and from a rank that stood in for rank 0."""

from __future__ import annotations

from ranktrack._journal import stand_in
from ranktrack._journal.replay import Replay
from ranktrack._model.entries import FindingEntry


def entries(replay: Replay) -> list[FindingEntry]:
    """The latest version of each, in the order in which they were found."""
    found = replay.contents.findings
    if (extra := stand_in.read(replay.folder)) and extra.id not in found:
        return sorted([*found.values(), extra], key=lambda entry: entry.found)
    return list(found.values())
