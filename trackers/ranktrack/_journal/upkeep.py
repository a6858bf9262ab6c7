"""Slow work on a live run's folder, which must not hold up its journal. The run is sound without it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from ranktrack._journal import rewrites, synopsis
from ranktrack._journal.folder import RunFolder
from ranktrack._journal.replay import Replay
from ranktrack._model.records import TrackerError
from ranktrack._runtime import Loop, Warnings, wait_until

SYNOPSIS_EVERY = 10.0
_PAUSE = 1.0
_INDEX_SHARE = 0.01  # of a core, since it shares the GIL with training. Readers index what is left
_INDEX_BYTES_PER_KEY = 2048
_INDEX_EVERY = 1 << 20, 8 << 20
"""The least and the most journal bytes between updates of the index. Each has a cost for every key."""


class Upkeep:
    """Owns two threads: one calls fsync, and one updates the index and the synopsis.

    The journal's writer calls it.
    """

    def __init__(self, folder: Callable[[], RunFolder], warn: Warnings) -> None:
        """`folder` gives the present one, since it may be rebuilt."""
        self._folder = folder
        self._loops = Loop("fsync", self._fsync, warn), Loop("index", self._index, warn)
        self._synced: tuple[RunFolder, int] | None = None
        self._indexed, self._index_every = folder().size, _INDEX_EVERY[0]
        self._replay: Replay | None = None
        self._mark = ""
        """`rewrites.mark` when that replay began."""
        self._synopsis_size, self._synopsis_due = 0, time.monotonic() + SYNOPSIS_EVERY
        self._is_finishing = self._is_cancelled = False

    def start(self) -> None:
        for loop in self._loops:
            loop.start()

    def finish(self, *, cancel: bool = False) -> None:
        """Each thread ends after one more turn, or with `cancel` before it."""
        self._is_cancelled, self._is_finishing = cancel, True
        for loop in self._loops:
            loop.wake()

    def wait(self, timeout: float) -> None:
        wait_until(lambda: not any(loop.has_thread for loop in self._loops), timeout)

    def _fsync(self) -> float | None:
        """Makes what is written survive the node. A large checkpoint can hold fsync up for seconds."""
        is_last, folder = self._is_finishing, self._folder()
        if (written := (folder, folder.size)) != self._synced and not self._is_cancelled:
            with contextlib.suppress(OSError):
                folder.fsync()
                self._synced = written
        return None if is_last else _PAUSE

    def _index(self) -> float | None:
        is_last, folder, began = self._is_finishing, self._folder(), time.thread_time()
        if self._is_cancelled:
            return None
        is_synopsis_due = is_last or (
            folder.size != self._synopsis_size and time.monotonic() >= self._synopsis_due
        )
        with contextlib.suppress(OSError, TrackerError):  # a reader will do it
            if self._replay and self._replay.folder != folder.path:
                self._replay = None
            if is_synopsis_due and self._mark != rewrites.mark(folder.path):
                self._replay = None
            is_index_due = is_last or folder.size - self._indexed >= self._index_every
            if is_index_due or (is_synopsis_due and not self._replay):
                self._update_index(folder)
            if is_synopsis_due:
                self._renew_synopsis(folder)
        return None if is_last else max(_PAUSE, (time.thread_time() - began) / _INDEX_SHARE)

    def _update_index(self, folder: RunFolder) -> None:
        self._mark = rewrites.mark(folder.path)
        # A new replay, so that the points which the last one holds are freed.
        self._indexed, self._replay = folder.size, Replay(folder.path)
        self._replay.update_index()
        least, most = _INDEX_EVERY
        self._index_every = min(max(least, _INDEX_BYTES_PER_KEY * len(self._replay.metrics.keys)), most)

    def _renew_synopsis(self, folder: RunFolder) -> None:
        self._synopsis_size, self._synopsis_due = folder.size, time.monotonic() + SYNOPSIS_EVERY
        # Where no index can be written, this process must not read a long journal in its place.
        if self._replay and folder.size - self._replay.contents.offset <= _INDEX_EVERY[1]:
            synopsis.renew(self._replay, self._mark)
