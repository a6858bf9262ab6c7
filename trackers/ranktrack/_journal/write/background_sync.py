"""Does the slow work on a live run's folder, which must not hold up its journal: fsync, and the caches.

Each has a thread of its own, since a large checkpoint on the same disk can delay an fsync for seconds, and
the index takes CPU time. The run is intact without either. A reader updates the caches if the writer has not.
"""

from __future__ import annotations

import contextlib
import time

from ranktrack._journal.lines import rewrite_mark
from ranktrack._journal.read import summary
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.write.folder import FolderGuard, RunFolder
from ranktrack._model.records import TrackerError
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop, wait_until
from ranktrack._runtime.warnings import Warnings

_CPU_SHARE = 0.01
"""The caches get at most this share of a core, since their thread shares the GIL with the training."""

# An update of the index has a cost for every key. So the journal must grow by this much for each key between
# two updates, within the two bounds below.
_GROWTH_PER_KEY = 2048
_LEAST_GROWTH = 1 << 20
_MOST_GROWTH = 8 << 20


class BackgroundSync:
    """Owns the threads "fsync" and "index". The `DiskThread` starts and ends them."""

    def __init__(self, guard: FolderGuard, warn: Warnings) -> None:
        self._guard = guard
        self._loops = (Loop("fsync", self._fsync_tick, warn), Loop("index", self._caches_tick, warn))
        self._caches = _CacheUpdater(guard.folder.size)
        self._synced: tuple[RunFolder, int] | None = None
        """The folder and the journal's size at the last fsync."""
        self._is_finishing = False
        self._is_cancelled = False

    def start(self) -> None:
        for loop in self._loops:
            loop.start()

    def finish(self, *, cancel: bool = False) -> None:
        """Lets each thread end after one more tick or, with `cancel`, without it."""
        self._is_cancelled = cancel
        self._is_finishing = True
        for loop in self._loops:
            loop.wake()

    def wait(self, timeout: float) -> None:
        """Waits for both threads to end."""
        wait_until(lambda: not any(loop.has_thread for loop in self._loops), timeout)

    def _fsync_tick(self) -> float | None:
        is_last = self._is_finishing
        folder = self._guard.folder
        written = (folder, folder.size)
        if written != self._synced and not self._is_cancelled:
            with contextlib.suppress(OSError):
                folder.fsync()
                self._synced = written
        return None if is_last else timeouts.JOURNAL_SYNC_TICK

    def _caches_tick(self) -> float | None:
        is_last = self._is_finishing
        if self._is_cancelled:
            return None
        began = time.thread_time()
        with contextlib.suppress(OSError, TrackerError):  # The next reader will update the caches.
            self._caches.update(self._guard.folder, is_last=is_last)
        cpu_time = time.thread_time() - began
        return None if is_last else max(timeouts.JOURNAL_SYNC_TICK, cpu_time / _CPU_SHARE)


class _CacheUpdater:
    """Updates the index and the synopsis when they are due. Only the thread "index" calls it."""

    def __init__(self, journal_size: int) -> None:
        self._size_at_index = journal_size
        self._growth_until_index = _LEAST_GROWTH
        self._size_at_synopsis = 0
        self._synopsis_due = time.monotonic() + timeouts.JOURNAL_SYNOPSIS_INTERVAL
        self._replay: Replay | None = None
        """The replay of the last update of the index, from which each synopsis goes on."""
        self._mark = ""
        """The `rewrite_mark` when that replay began."""

    def update(self, folder: RunFolder, *, is_last: bool) -> None:
        has_grown = folder.size != self._size_at_synopsis
        is_synopsis_due = is_last or (has_grown and time.monotonic() >= self._synopsis_due)
        if self._replay and self._replay.folder != folder.path:
            self._replay = None
        if is_synopsis_due and self._mark != rewrite_mark(folder.path):  # The replay may hold a secret.
            self._replay = None

        is_index_due = is_last or folder.size - self._size_at_index >= self._growth_until_index
        if is_index_due or (is_synopsis_due and not self._replay):
            self._update_index(folder)
        if is_synopsis_due:
            self._renew_synopsis(folder)

    def _update_index(self, folder: RunFolder) -> None:
        self._mark = rewrite_mark(folder.path)
        self._size_at_index = folder.size
        self._replay = Replay(folder.path)  # A new replay frees the points that the last one holds.
        self._replay.update_index()
        growth = _GROWTH_PER_KEY * len(self._replay.metrics.keys)
        self._growth_until_index = min(max(_LEAST_GROWTH, growth), _MOST_GROWTH)

    def _renew_synopsis(self, folder: RunFolder) -> None:
        self._size_at_synopsis = folder.size
        self._synopsis_due = time.monotonic() + timeouts.JOURNAL_SYNOPSIS_INTERVAL
        # Where no index can be written, the training process must not read a long journal in its place.
        if self._replay and folder.size - self._replay.contents.offset <= _MOST_GROWTH:
            summary.renew_synopsis(self._replay, self._mark)
