"""Writes and reads the causes that lie beside the journal, in the folder `causes`.

Only rank 0 may write the journal, and it may be the one that dies, or be killed before it has stored another
rank's error. So whoever knows a cause also leaves it in a file. The file's name begins with the time at which
its attempt began, so that it stays with that attempt even if the next one has started by then.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import msgspec

from ranktrack._journal.layout import CAUSES, is_run, replace_file
from ranktrack._model.entries import CauseEntry
from ranktrack._model.secrets import masked_fields, process_masker

_MOST_FILES = 32
"""An attempt gets about this many files. The first failure comes first, and thousands may follow from it."""


def leave(folder: Path, attempt: float, cause: CauseEntry) -> None:
    """Stores a cause of the attempt that began at the time `attempt`, if the run folder can be reached."""
    prefix = _prefix(attempt)
    data = msgspec.json.encode(masked_fields(cause, ("text", "where"), process_masker.text))
    with contextlib.suppress(OSError):
        if is_run(folder):
            (folder / CAUSES).mkdir(exist_ok=True)
            if sum(name.startswith(prefix) for name in names(folder)) < _MOST_FILES:
                replace_file(folder / CAUSES / f"{prefix}{cause.rank}-{cause.time * 1e6:.0f}.json", data)


def read(folder: Path, attempt: float) -> list[CauseEntry]:
    """Returns the causes that were left for the attempt that began at the time `attempt`."""
    found = []
    for name in names(folder):
        if name.startswith(_prefix(attempt)):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                found.append(msgspec.json.decode((folder / CAUSES / name).read_bytes(), type=CauseEntry))
    return found


def names(folder: Path) -> list[str]:
    """Returns the names of the files of all attempts, in order."""
    try:
        return sorted(os.listdir(f"{folder}/{CAUSES}"))  # noqa: PTH208 (pathlib is slow in a list of runs.)
    except OSError:
        return []


def _prefix(attempt: float) -> str:
    return f"{attempt * 1e6:.0f}-"
