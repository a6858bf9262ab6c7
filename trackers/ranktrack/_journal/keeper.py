"""Keeps a live run's folder sound, whatever is moved, cut or deleted in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ranktrack._journal import summary
from ranktrack._journal.files import Copies
from ranktrack._journal.folder import RunFolder
from ranktrack._model.entries import Summary
from ranktrack._runtime import Warnings


class Place(NamedTuple):
    path: Path
    moves: int
    """How often the folder has been moved or rebuilt."""


class Keeper:
    """Owns the folder, its run.json and its copies of logged files.

    The disk thread calls it, and any thread may read `folder`, `place` and `cuts`.
    """

    def __init__(self, folder: RunFolder, warn: Warnings, moves: int) -> None:
        self.folder, self.place, self._warn = folder, Place(folder.path, moves), warn
        self.cuts = 0
        """How often someone has shortened the journal."""
        self.copies = Copies()
        self._saved: Summary | None = None

    def take_over(self, copies: Copies) -> None:
        """For any thread: they are replaced whole, since the disk thread may be going through them."""
        self.copies = copies

    def mend(self, progress: Callable[[], object], *, has_ended: bool) -> None:
        """Raises OSError if that cannot be done now."""
        folder, was_at = self.folder, self.folder.path
        if folder.is_in_memory:
            self._move_to_disk(progress)
            return
        if folder.mend_if_cut():
            self.cuts += 1
            self._warn(f"the journal in {was_at} was cut short while the run was live: that part is lost")
        if not folder.is_in_place:
            if folder.follow_move():
                self._warn(f"the run folder {was_at} was moved. The run goes on in {folder.path}")
            else:
                self._rebuild(progress, has_ended)
            self.place = Place(self.folder.path, self.place.moves + 1)
        if lost := self.copies.forget_lost(self.folder.path, thorough=folder is not self.folder):
            some = ", ".join(map(repr, lost[:10])) + f" and {len(lost) - 10} more" * (len(lost) > 10)
            self._warn(f"logged files were deleted from {was_at}, and are lost: {some}")

    def settle_at(self, path: Path) -> None:
        """As `RunFolder.settle_at`. If that fails, `place` shows it."""
        with contextlib.suppress(OSError):
            self.folder.settle_at(path)
            self.place = self.place._replace(path=path)

    def bound_copies(self) -> None:
        with contextlib.suppress(OSError):  # the folder is gone, which `mend` deals with
            for name in self.copies.give_up_excess(self.folder.path):
                self._warn(
                    f"older copies of the artifact {name!r} take too much of the disk while they wait to be "
                    "delivered, so the oldest are deleted unsent. The latest is always kept"
                )

    def save_summary(self, run: Summary) -> None:
        if run is self._saved or self.folder.is_in_memory:
            return
        if summary.is_foreign(self.folder.path):
            self._warn(f"the script has written its own {summary.SUMMARY} into {self.folder.path}: it stays")
        else:
            with contextlib.suppress(OSError):  # the journal reports a full disk
                summary.save(run, self.folder.path)
                self._saved = run

    def publish_last_summary(self, run: Summary) -> None:
        """The one that `RunFolder.release_reserve` has drafted."""
        with contextlib.suppress(OSError):
            if summary.is_foreign(self.folder.path):
                self.folder.drop_reserve()
            else:
                self.folder.publish_last_summary()
                self._saved = run

    def _move_to_disk(self, progress: Callable[[], object]) -> None:
        old = self.folder
        try:
            self.folder = old.rebuilt(progress)
        except OSError as error:
            self._warn(f"cannot create {old.path}: {error.strerror}. The run waits in memory for room")
            raise
        old.close()
        self.place = Place(self.folder.path, self.place.moves + 1)

    def _rebuild(self, progress: Callable[[], object], has_ended: bool) -> None:
        old = self.folder
        gone = f"the run folder {old.path}, or a part of it, was deleted or replaced while the run was live"
        try:
            self.folder = old.rebuilt(progress)
        except OSError as error:
            self._warn(f"{gone}, and cannot be made again ({error.strerror}): the run is not on disk")
            raise
        old.close()
        self._saved = None
        if has_ended:
            self.folder.drop_reserve()
        self._warn(f"{gone}. Its journal is restored whole, and the run goes on in {self.folder.path}")
