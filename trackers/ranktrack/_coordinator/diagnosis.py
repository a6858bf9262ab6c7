"""Connects the `Diagnoser` to the coordinator.

The diagnoser knows nothing of runs and connections. `Diagnosis` tells it what the coordinator knows, stores
the entries that it gives, and sends its requests to the ranks.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time

from ranktrack._coordinator.mailbox import Mailbox
from ranktrack._coordinator.membership import Membership
from ranktrack._coordinator.reopening import Reopening
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._diagnosis.diagnoser import Diagnoser, RunStatus
from ranktrack._diagnosis.rules.departures import Departure
from ranktrack._diagnosis.rules.values import ValueWatch
from ranktrack._model.entries import CauseEntry, FindingEntry, NewFile, NewMedia
from ranktrack._model.evidence import AbortRequest, ConsistencyReport, Evidence
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport import wire

_PICTURE_KEY = "findings/ranks"


class Diagnosis:
    """Owns the diagnoser, and knows which run its findings go to. Only the coordinator's thread calls it."""

    def __init__(
        self,
        writer: RunWriter,
        membership: Membership,
        values: ValueWatch,
        mailbox: Mailbox,
        warn: Warnings,
    ) -> None:
        self._writer = writer
        self._membership = membership
        self._mailbox = mailbox
        self._warn = warn
        self._diagnoser = Diagnoser(values, warn)

    def add(
        self, rank: int, message: Evidence | ConsistencyReport | FindingEntry | CauseEntry, now: float
    ) -> None:
        if not isinstance(message, CauseEntry):
            self._diagnoser.add(rank, message, now)
            return
        first = self._writer.outcome.first
        is_first_failure = first is not None and first.status == "failed" and first.time == message.time
        self._diagnoser.add_cause(message, wants_counts=is_first_failure and self._membership.joined > 1)
        self._pass_on_results()

    def watches(self, values: ValueWatch) -> bool:
        return values is self._diagnoser.values

    def move_to(self, writer: RunWriter, values: ValueWatch, now: float) -> None:
        """Follows a deferred tracker into its next run, or a pending run into the one that it becomes."""
        if not self.watches(values):
            self._diagnoser.begin_run(values, self._membership.host_of, now)
            self._pass_on_results()
        if writer is not self._writer:
            self._writer = writer
            self._diagnoser.note_new_folder()

    def update(self, world_size: int, now: float, *, final: bool) -> None:
        """Lets the diagnoser do what is due. Call it at each of the coordinator's ticks."""
        try:
            if self._diagnoser.tick(world_size, self._writer.folder, now) or final:
                if final:
                    self._look_for_departure(world_size, now)
                self._diagnoser.check(self._status(world_size), now, final=final)
        finally:
            self._pass_on_results()

    def lag(self) -> dict[str, float] | None:
        """Returns the system metrics that name the rank which holds up the job, or None if none does."""
        return self._diagnoser.lag_metrics(self._membership.joined)

    def _status(self, world_size: int) -> RunStatus:
        first = self._writer.outcome.first
        return RunStatus(
            world_size=world_size,
            folder=self._writer.folder,
            hosts=self._membership.host_of,
            last_heard=self._membership.last_heard(),
            finished=self._membership.finished,
            has_failed=self._writer.outcome.status != "finished",
            first_to_end=first.rank if first else None,
        )

    def _look_for_departure(self, world_size: int, now: float) -> None:
        first_failure = self._writer.outcome.first
        departure, is_certain = self._diagnoser.find_departure(self._status(world_size), first_failure, now)
        if departure and is_certain:
            self._fail_by(departure, self._writer)
        elif departure:
            Reopening(self._writer, world_size, functools.partial(self._fail_by, departure), self._warn)

    def _fail_by(self, departure: Departure, writer: RunWriter) -> None:
        """Marks the run as failed, with a finding. `Reopening` calls this with a further attempt."""
        self._writer = writer
        if not writer.outcome.first:
            cause = CauseEntry(
                "failed",
                "stopped early, while other ranks waited for it",
                time.time(),
                reason="exception",
                where=departure.where,
                restart_helps=False,
                suspects=departure.ranks,
            )
            writer.add(cause)
        self._diagnoser.report_departure(departure)
        self._pass_on_results()

    def _prepare_for_abort(self, cause: CauseEntry) -> None:
        """Stores the cause, and keeps the shutdown from waiting for ranks that cannot answer."""
        self._writer.add(cause)
        world_size = self._mailbox.world_size or 1
        heard = self._membership.last_heard()
        silent_since = time.monotonic() - wire.silent_after(world_size)
        for rank in range(1, world_size):
            if heard.get(rank, -math.inf) < silent_since:
                self._membership.finish(rank)

    def _pass_on_results(self) -> None:
        for entry in self._diagnoser.take_entries():
            self._writer.add(entry)
        for request in self._diagnoser.take_requests():
            if isinstance(request, AbortRequest):
                self._prepare_for_abort(request.cause)
            self._mailbox.send(request)
        timeline = self._diagnoser.take_picture()
        if timeline:
            with contextlib.suppress(OSError):  # The journal reports a full disk.
                path = self._writer.store_file("ranks.png", timeline.draw)
                self._writer.add(NewMedia(_PICTURE_KEY, None, "image", [NewFile(path)], time.time()))
