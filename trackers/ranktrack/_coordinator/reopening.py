"""Fails a run after it was closed, if rank 0 then leaves the other ranks waiting."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable

from ranktrack._capture import exits, signals
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._diagnosis.evidence import collectives
from ranktrack._model.entries import CauseEntry
from ranktrack._runtime.threads import Loop, wait_until
from ranktrack._runtime.warnings import Warnings

_TIME_LIMIT = 20.0  # launchers send SIGKILL 30 s after the others have failed
_BETWEEN_LOOKS = 1.0


class Reopening:
    """For a run that rank 0 finishes while other ranks wait for it in a collective.

    That is healthy if rank 0 goes on to the collective, as with a barrier after `finish`. Only the end of the
    process tells, so that is when `add_failure` is called, with a further attempt of the run.
    """

    def __init__(
        self, storage: RunWriter, world_size: int, add_failure: Callable[[RunWriter], None], warn: Warnings
    ) -> None:
        self._storage = storage
        self._world_size = world_size
        self._add_failure = add_failure
        self._warn = warn
        self._recorded = collectives.recorded_operations()
        self._has_left = False
        # It has a thread of its own, since a signal may stop the main thread in the middle of its exit hooks.
        self._loop = Loop("reopening", self._turn, warn)
        exits.ExitHook(lambda error, is_urgent: self._leave())
        signals.watch(self._on_signal, warn)
        self._loop.start()

    def _on_signal(self, cause: CauseEntry) -> None:
        """The others fail once the group is destroyed, and the launcher then ends this process too."""
        if not cause.handled and (collectives.has_no_group() or exits.is_ending()):
            self._leave()

    def _leave(self) -> None:
        self._has_left = True
        self._loop.wake()
        self._loop.wait_until(lambda: self._loop.has_ended, _TIME_LIMIT)

    def _turn(self) -> float | None:
        has_left = self._has_left
        if collectives.recorded_operations() == self._recorded:
            if not has_left:
                return _BETWEEN_LOOKS
            with self._warn.on_error("marking the run as failed"):
                self._reopen()
        return None

    def _reopen(self) -> None:
        plan = dataclasses.replace(self._storage.plan, run_id=self._storage.folder.name, parent=None)
        storage = RunWriter(plan, self._world_size, self._warn)
        try:
            storage.read_history()
            self._add_failure(storage)
            storage.end()
            end = time.monotonic() + min(plan.finish_timeout, _TIME_LIMIT)
            wait_until(lambda: storage.poll_end(end - time.monotonic()))
        finally:
            storage.close()
