"""Slow work on a live run's folder, which must not hold up its journal. The run is sound without it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from ranktrack._journal import lines
from ranktrack._journal.read import summary
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.write.folder import RunFolder
from ranktrack._model.records import TrackerError
from ranktrack._runtime.threads import Loop, wait_until
from ranktrack._runtime.warnings import Warnings

SYNOPSIS_EVERY = 10.0
_PAUSE = 1.0
_INDEX_SHARE = 0.01  # of a core, since it shares the GIL with training. Readers index what is left
_INDEX_BYTES_PER_KEY = 2048
_INDEX_EVERY = 1 << 20, 8 << 20
"""The least and the most journal bytes between updates of the index. Each has a cost for every key."""


class BackgroundSync:
    """Owns two threads: one calls fsync, and one updates the index and the synopsis.

    The journal's writer calls it.
    """

    def __init__(self, folder: Callable[[], RunFolder], warn: Warnings) -> None:
        """`folder` gives the present one, since it may be rebuilt."""
        self._folder = folder
        self._loops = Loop("fsync", self._fsync, warn), Loop("index", self._index, warn)
        self._synced: tuple[RunFolder, int] | None = None
        self._indexed = folder().size
        self._index_every = _INDEX_EVERY[0]
        self._replay: Replay | None = None
        self._mark = ""
        """`rewrites.mark` when that replay began."""
        self._synopsis_size = 0
        self._synopsis_due = time.monotonic() + SYNOPSIS_EVERY
        self._is_finishing = self._is_cancelled = False

    def start(self) -> None:
        for loop in self._loops:
            loop.start()

    def finish(self, *, cancel: bool = False) -> None:
        """Each thread ends after one more turn, or with `cancel` before it."""
        self._is_cancelled = cancel
        self._is_finishing = True
        for loop in self._loops:
            loop.wake()

    def wait(self, timeout: float) -> None:
        wait_until(lambda: not any(loop.has_thread for loop in self._loops), timeout)

    def _fsync(self) -> float | None:
        """Makes what is written survive the node. A large checkpoint can hold fsync up for seconds."""
        is_last = self._is_finishing
        folder = self._folder()
        written = (folder, folder.size)
        if written != self._synced and not self._is_cancelled:
            with contextlib.suppress(OSError):
                folder.fsync()
                self._synced = written
        return None if is_last else _PAUSE

    def _index(self) -> float | None:
        is_last = self._is_finishing
        folder = self._folder()
        began = time.thread_time()
        if self._is_cancelled:
            return None
        is_synopsis_due = is_last or (
            folder.size != self._synopsis_size and time.monotonic() >= self._synopsis_due
        )
        with contextlib.suppress(OSError, TrackerError):  # a reader will do it
            if self._replay and self._replay.folder != folder.path:
                self._replay = None
            if is_synopsis_due and self._mark != lines.rewrite_mark(folder.path):
                self._replay = None
            is_index_due = is_last or folder.size - self._indexed >= self._index_every
            if is_index_due or (is_synopsis_due and not self._replay):
                self._update_index(folder)
            if is_synopsis_due:
                self._renew_synopsis(folder)
        return None if is_last else max(_PAUSE, (time.thread_time() - began) / _INDEX_SHARE)

    def _update_index(self, folder: RunFolder) -> None:
        self._mark = lines.rewrite_mark(folder.path)
        # A new replay, so that the points which the last one holds are freed.
        self._indexed, self._replay = folder.size, Replay(folder.path)
        self._replay.update_index()
        least, most = _INDEX_EVERY
        self._index_every = min(max(least, _INDEX_BYTES_PER_KEY * len(self._replay.metrics.keys)), most)

    def _renew_synopsis(self, folder: RunFolder) -> None:
        self._synopsis_size, self._synopsis_due = folder.size, time.monotonic() + SYNOPSIS_EVERY
        # Where no index can be written, this process must not read a long journal in its place.
        if self._replay and folder.size - self._replay.contents.offset <= _INDEX_EVERY[1]:
            summary.renew_synopsis(self._replay, self._mark)
