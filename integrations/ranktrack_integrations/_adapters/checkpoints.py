"""Finds and logs the checkpoints that a framework saves.

Rank 0 copies them, on the training thread. If several nodes write one checkpoint, the copy is complete only
on a shared file system.
"""

from __future__ import annotations

import itertools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import Literal

from ranktrack import Tracker, TrackerError

Checkpoints = bool | Literal["reference"]
"""Whether an adapter copies checkpoints into the run, leaves them out, or records only where they are."""


def checked_choice(checkpoints: Checkpoints) -> Checkpoints:
    """Returns an adapter's `checkpoints` argument, or raises `TrackerError` if it is not known."""
    if isinstance(checkpoints, str) and checkpoints != "reference":
        raise TrackerError(f"checkpoints={checkpoints!r} is not known: choose from True, False, 'reference'.")
    return checkpoints


def log_checkpoint(
    tracker: Tracker,
    path: str | Path,
    name: str,
    checkpoints: Checkpoints,
    step: int | None,
    *,
    is_best: bool = False,
) -> None:
    """Logs a file or folder as a version of the artifact `name`, in the way that `checkpoints` asks for."""
    if checkpoints and tracker.is_writer:  # The tracker would take a reference from every rank.
        aliases = ["best"] if is_best else []
        tracker.log_artifact(path, name, copy=checkpoints != "reference", step=step, aliases=aliases)


def versions_in(path: Path) -> dict[Path, tuple[int, int]]:
    """Returns the modification time and size of a file, or of each file below a folder.

    A file that vanishes meanwhile is left out, since other ranks may be deleting their old checkpoints.
    """
    found = {}
    # Unlike `Path.rglob`, `os.walk` goes on if a folder vanishes.
    below = [Path(parent, name) for parent, _, names in os.walk(path) for name in names]
    for file in [path, *below]:
        with suppress(OSError):
            stat = file.stat()
            if S_ISREG(stat.st_mode):
                found[file] = (stat.st_mtime_ns, stat.st_size)
    return found


class SavedFiles:
    """Logs the files that appear or change in a folder, for frameworks that do not announce them."""

    def __init__(
        self,
        tracker: Tracker,
        folder: str | Path,
        patterns: str | Sequence[str],
        checkpoints: Checkpoints = True,
    ) -> None:
        self._tracker = tracker
        self._folder = Path(folder)
        self._checkpoints = checkpoints
        self._patterns = [patterns] if isinstance(patterns, str) else patterns
        self._seen = dict(self._scan())  # The files that are there already belong to an earlier run.

    def log_new(self, step: int | None = None) -> None:
        """Logs the matching files that are new or have changed since the last call.

        Only its name can tell that a file is the best, as in `best.pt`.
        """
        for path, version in self._scan():
            if self._seen.get(path) != version:
                self._seen[path] = version
                name = path.relative_to(self._folder).as_posix()
                is_best = "best" in re.split("[^a-z]", name.lower())
                try:
                    log_checkpoint(self._tracker, path, name, self._checkpoints, step, is_best=is_best)
                except TrackerError as error:  # The user never asked for this file, and it may be gone.
                    warnings.warn(f"ranktrack skips a checkpoint: {error}", stacklevel=1)

    def _scan(self) -> Iterator[tuple[Path, tuple[int, int]]]:
        """Yields the path and the version of each file that matches a pattern, at any depth."""
        if self._tracker.run_dir is None:  # This is not rank 0, or tracking is disabled.
            return
        # The run's own copies may lie within the folder, under the same names.
        own = self._tracker.run_dir.resolve()
        for (parent, _, _), pattern in itertools.product(os.walk(self._folder), self._patterns):
            with suppress(OSError):  # The folder has vanished.
                for match in Path(parent).glob(pattern):
                    for path, version in versions_in(match).items():
                        if not path.resolve().is_relative_to(own):
                            yield path, version
