"""Marks a run as failed after it was closed, if rank 0 then leaves the other ranks waiting.

Rank 0 may finish its tracker while the other ranks wait for it in a collective. That is healthy if it goes on
to the collective, as with a barrier after `finish`, and a fault if its process ends instead. Only time tells
which, so the run is closed as finished, and a failure is added later as a further attempt.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable

from ranktrack._capture import exits, signals
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._diagnosis.evidence.collectives import has_no_group, recorded_operations
from ranktrack._model.entries import CauseEntry
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop, wait_until
from ranktrack._runtime.warnings import Warnings


class Reopening:
    """Watches rank 0 from the end of its run until it joins a collective or its process ends.

    It owns a thread for that, since a signal may stop the main thread in the middle of its exit hooks. That
    thread calls `add_failure` with the writer of the further attempt.
    """

    def __init__(
        self, closed: RunWriter, world_size: int, add_failure: Callable[[RunWriter], None], warn: Warnings
    ) -> None:
        self._closed = closed
        self._world_size = world_size
        self._add_failure = add_failure
        self._warn = warn
        self._operations_at_close = recorded_operations()
        self._is_leaving = False
        self._loop = Loop("reopening", self._tick, warn)
        exits.ExitHook(lambda error, is_urgent: self._leave())
        signals.watch(self._on_signal, warn)
        self._loop.start()

    def _on_signal(self, cause: CauseEntry) -> None:
        """The other ranks fail once the group is destroyed, and the launcher then ends this process too."""
        if not cause.handled and (has_no_group() or exits.is_ending()):
            self._leave()

    def _leave(self) -> None:
        """Holds up the end of the process until the run is marked."""
        self._is_leaving = True
        self._loop.wake()
        self._loop.wait_until(lambda: self._loop.has_ended, timeouts.COORDINATOR_REOPEN)

    def _tick(self) -> float | None:
        is_leaving = self._is_leaving  # It is read first, so that a collective just before the exit counts.
        if recorded_operations() != self._operations_at_close:
            return None
        if not is_leaving:
            return timeouts.COORDINATOR_REOPEN_TICK
        with self._warn.on_error("marking the run as failed"):
            self._reopen()
        return None

    def _reopen(self) -> None:
        plan = dataclasses.replace(self._closed.plan, run_id=self._closed.folder.name, parent=None)
        writer = RunWriter(plan, self._world_size, self._warn)
        try:
            writer.read_history()
            self._add_failure(writer)
            writer.end()
            give_up_at = time.monotonic() + min(plan.finish_timeout, timeouts.COORDINATOR_REOPEN)
            wait_until(lambda: writer.poll_end(give_up_at - time.monotonic()))
        finally:
            writer.close()
