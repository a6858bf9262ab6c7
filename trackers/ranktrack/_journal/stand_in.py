"""The findings that another rank leaves in the run folder while rank 0, which has the journal, is frozen."""

from __future__ import annotations

import contextlib
from pathlib import Path

import msgspec

from ranktrack._model.entries import FindingEntry

STAND_IN = "stalls.jsonl"


def write(folder: Path, entry: FindingEntry) -> None:
    with (folder / STAND_IN).open("ab") as file:
        file.write(b"\n" + msgspec.json.encode(entry))  # a torn line before it then spoils nothing


def read_all(folder: Path) -> list[FindingEntry]:
    found = []
    with contextlib.suppress(OSError):
        for line in (folder / STAND_IN).read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError):
                found.append(msgspec.json.decode(line, type=FindingEntry))
    return found


def read(folder: Path) -> FindingEntry | None:
    """The latest."""
    return next(reversed(read_all(folder)), None)
