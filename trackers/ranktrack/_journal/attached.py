"""Says where the trackers that attach to a run keep what they log.

Each writes an ordinary run folder, RUN/attached/ROLE.N, and never the training's files. These folders and the
training's own are the run's *parts*. N tells apart the processes that have one role at the same time.

The launcher imports this module before it may load NumPy, so it must not import the rest of the package.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ranktrack._journal.layout import ATTACHED, is_run

_PART = re.compile(r"(?P<role>\w.*)\.(?P<number>[1-9][0-9]*)(-[0-9a-f]+)?")
"""A writer adds the suffix if it finds that another has taken its folder."""


def folders(run: Path) -> list[Path]:
    """Returns the run's attached parts, by role and number."""
    try:
        names = os.listdir(f"{run}/{ATTACHED}")  # noqa: PTH208 (pathlib is slow in a list of runs.)
    except (FileNotFoundError, NotADirectoryError):
        return []
    matches = filter(None, map(_PART.fullmatch, names))
    in_order = sorted(matches, key=lambda match: (match["role"], int(match["number"])))
    return list(filter(is_run, (run / ATTACHED / match[0] for match in in_order)))


def role_of(folder: Path) -> str | None:
    """Returns the role of an attached part, or None for any other folder."""
    match = _PART.fullmatch(folder.name) if folder.parent.name == ATTACHED else None
    return match["role"] if match else None


def run_of(folder: Path) -> Path:
    """Returns the folder of the run to which a part belongs."""
    return folder.parent.parent if role_of(folder) else folder


def candidates(run: Path, role: str) -> Iterator[Path]:
    """Yields without end the folders that a process with this role may take, the preferred one first."""
    return (run / ATTACHED / f"{role}.{number}" for number in itertools.count(1))


def move_all(old_run: Path, new_run: Path) -> None:
    """Moves a pending run's attached parts into the run that it has become. Their writers follow them."""
    for folder in folders(old_run):
        free = (path for path in candidates(new_run, role_of(folder) or "") if not path.exists())
        (new_run / ATTACHED).mkdir(exist_ok=True)
        folder.rename(next(free))
    with contextlib.suppress(OSError):
        (old_run / ATTACHED).rmdir()
