"""The saved position of one destination, as its only uploader holds it."""

from __future__ import annotations

import time
from concurrent.futures import Future
from pathlib import Path

from ranktrack._delivery import positions
from ranktrack._journal.frozen_disk import call_unless_stuck
from ranktrack._journal.locks import Lock
from ranktrack._runtime import Warnings

_SAVE_WAIT = 2.0


class PositionFile:
    """Owns the file and its lock. The follower's thread calls it."""

    def __init__(self, path: Path, warn: Warnings) -> None:
        for folder in (path.parent.parent, path.parent):  # never a run folder that was moved
            folder.mkdir(exist_ok=True)
        self._path, self._warn = path, warn
        self._saving: Future[None] | None = None
        self.lock = Lock(path.with_suffix(".lock"))

    def load(self) -> positions.Position:
        return positions.load(self._path)

    def save(self, position: positions.Position) -> None:
        """On a full or frozen disk, delivery matters more than its record."""
        give_up_at = time.monotonic() + _SAVE_WAIT
        is_same_folder = self.lock.is_at(self._path.with_suffix(".lock"))
        if is_same_folder and (self._saving is None or self._saving.done()):
            self._saving = call_unless_stuck(
                lambda: position.save(self._path), lambda: time.monotonic() > give_up_at, self._warn
            )
