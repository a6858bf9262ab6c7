"""The finding that another rank leaves in the run folder while rank 0, which has the journal, is frozen."""

from __future__ import annotations

from pathlib import Path

import msgspec

from ranktrack._model.entries import FindingEntry

STAND_IN = "stall.json"


def read(folder: Path) -> FindingEntry | None:
    try:
        return msgspec.json.decode((folder / STAND_IN).read_bytes(), type=FindingEntry)
    except (OSError, msgspec.DecodeError):
        return None
