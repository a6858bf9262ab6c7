"""Starts the coordinator in the process that is rank 0, and a tentative one while that is not known."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

from ranktrack._api.session import Session
from ranktrack._api.settings import Settings, new_run_id
from ranktrack._capture import provenance
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._coordinator.storage import RunPlan, Storage
from ranktrack._journal import resume
from ranktrack._journal.files import Staging
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.entries import Logged, ProvenanceEntry
from ranktrack._model.messages import Request
from ranktrack._runtime import Deadline, start_thread, wait_until
from ranktrack._transport.connection import Source, StoreLoop
from ranktrack._worker.channel import Channel

_TENTATIVE_AFTER = 0.3  # seconds after the first metric; most groups are there sooner


class Host:
    """Owns this process's coordinator, if it has one, and what only rank 0 logs.

    A process that waits for its group to learn its rank would lose all to SIGKILL. So it also sends
    everything to a tentative run of its own, which is removed once the rank is known.
    The worker's thread calls it, except where a method says otherwise.
    """

    def __init__(self, settings: Settings, session: Session, channel: Channel, deadline: Deadline) -> None:
        self.tentative_channels: list[Channel] = []
        self._settings, self._session, self._channel, self._deadline = settings, session, channel, deadline
        self._place, self._intake, self._warn = session.place, session.intake, session.warn
        self._marks = resume.launch_marks(
            os.environ, session.masker.command(provenance.command()), session.prefix
        )
        self._coordinator: Coordinator | None = None
        self._tentative: Coordinator | None = None
        self._if_rank_zero: list[Callable[[], None]] = []
        self._requests_taken = 0
        self._staging, self._cwd = Staging(), Path.cwd()
        self._is_reading_checkout: Callable[[], bool] = lambda: False
        if self._place.rank is None:
            self.tentative_channels.append(tentative := Channel(self._intake.buffer.keys, lambda *_: None))
            tentative.open()
            tentative.continue_from({})
        if not self._place.rank:
            self.log(ProvenanceEntry(provenance.of_process(session.masker), time.time()))
        if self._place.rank == 0:
            self._start_coordinator(open_now=True)

    @property
    def storage(self) -> Storage | None:
        """For any thread, as are the other properties."""
        return self._coordinator.storage if self._coordinator else None

    @property
    def has_tried_to_open(self) -> bool:
        return self._coordinator is not None and self._coordinator.has_tried_to_open

    @property
    def has_ended(self) -> bool:
        return self._coordinator is not None and self._coordinator.has_ended

    @property
    def is_connected(self) -> bool:
        return self._coordinator is not None and self._coordinator.is_connected

    def store_file(self, name: str, write: Callable[[Path], object]) -> str:
        """For any thread. Returns the path for the file's entry."""
        return (self.storage or self._staging).store_file(name, write)

    def add_warning(self, line: str) -> bool:
        """For any thread. Returns whether there is a coordinator to take it."""
        if self._coordinator:
            self._coordinator.add_warning(line)
        return self._coordinator is not None

    def log(self, entry: Logged) -> None:
        """It counts only if this turns out to be rank 0."""
        for channel in self.tentative_channels:
            channel.outbox.put(entry)
        self.if_rank_zero(lambda: self._channel.outbox.put(entry))

    def if_rank_zero(self, task: Callable[[], None]) -> None:
        if self._coordinator:
            task()
        else:
            self._if_rank_zero.append(task)

    def update(self) -> None:
        if self._place.rank is None:
            first = self._intake.first_logged
            if self._tentative is None and first and time.time() - first > _TENTATIVE_AFTER:
                self._start_tentative()
            return
        self._discard_tentative()
        if self._place.rank:
            self._if_rank_zero.clear()
        elif self._coordinator is None:
            self._start_coordinator(open_now=False)

    def connect(self, loop: StoreLoop, source: Source) -> None:
        if self._coordinator and self.storage:
            self._coordinator.connect(loop, source, self._place.world_size or 1)

    def take_requests(self) -> list[tuple[int, Request]]:
        new = self._coordinator.requests[self._requests_taken :] if self._coordinator else []
        numbered = list(enumerate(new, self._requests_taken + 1))
        self._requests_taken += len(new)
        return numbered

    def notify(self, *, hurry: bool) -> None:
        for coordinator in filter(None, (self._coordinator, self._tentative)):
            coordinator.notify(hurry=hurry)

    def wait_for_provenance(self) -> None:
        wait_until(lambda: not self._is_reading_checkout(), 2)

    def close(self) -> None:
        self._staging.close()

    @functools.cached_property
    def _plan(self) -> RunPlan:
        settings = self._settings
        return RunPlan(
            root=settings.root,
            run_id=settings.run_id or resume.restarted_run(settings.root, self._marks) or new_run_id(),
            name=settings.name,
            project=settings.project,
            tags=settings.tags,
            backends=settings.backends,
            options=settings.options,
            mode=settings.mode,
            finish_timeout=settings.finish_timeout,
            launch=self._marks,
        )

    def _new_coordinator(self, channel: Channel, names: MetricNames, *, tentative: bool) -> Coordinator:
        place, warn = self._place, self._warn

        def open_storage() -> Storage:
            return Storage(self._plan, place.world_size or 1, self._session.masker, warn, tentative=tentative)

        size = (lambda: 1) if tentative else (lambda: place.world_size)
        return Coordinator(open_storage, channel.outbox, size, names, self._deadline, warn, self._intake.wake)

    def _start_coordinator(self, *, open_now: bool) -> None:
        coordinator = self._new_coordinator(self._channel, self._session.names, tentative=False)
        if open_now:
            coordinator.open()
        self._coordinator = coordinator
        while self._if_rank_zero:
            self._if_rank_zero.pop(0)()
        coordinator.start()
        self._is_reading_checkout = start_thread("git", self._read_checkout, self._warn).is_alive

    def _read_checkout(self) -> None:
        if values := provenance.of_checkout(self._cwd):
            self._intake.post(lambda: self.log(ProvenanceEntry(values, time.time())))

    def _start_tentative(self) -> None:
        names = MetricNames(lambda text: None)
        self._tentative = self._new_coordinator(self.tentative_channels[0], names, tentative=True)
        self._tentative.start()

    def _discard_tentative(self) -> None:
        tentative, self._tentative, self.tentative_channels = self._tentative, None, []
        if tentative:
            tentative.discard()
