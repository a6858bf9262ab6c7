"""The findings that another rank leaves in the run folder while rank 0, which has the journal, is frozen."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import msgspec

from ranktrack._journal import masking
from ranktrack._model.entries import FindingEntry

DEPUTY_FILE = "stalls.jsonl"


def write(folder: Path, entry: FindingEntry) -> None:
    line = msgspec.json.encode(masking.labels(entry))
    with (folder / DEPUTY_FILE).open("ab") as file:
        file.write(b"\n" + line)  # a torn line before it then spoils nothing


def vouch(folder: Path) -> None:
    """Tells readers on other hosts that the run is live, though its writer's heartbeat has stopped."""
    with contextlib.suppress(OSError):
        os.utime(folder / DEPUTY_FILE)


def vouched_at(folder: Path) -> float:
    try:
        return (folder / DEPUTY_FILE).stat().st_mtime
    except OSError:
        return 0


def read_all(folder: Path) -> list[FindingEntry]:
    found = []
    with contextlib.suppress(OSError):
        for line in (folder / DEPUTY_FILE).read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError):
                found.append(msgspec.json.decode(line, type=FindingEntry))
    return found


def read(folder: Path) -> FindingEntry | None:
    """The latest."""
    return next(reversed(read_all(folder)), None)
