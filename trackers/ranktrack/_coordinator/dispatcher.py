"""Turns the messages of all ranks into what the run stores."""

from __future__ import annotations

import time
from collections.abc import Callable

import msgspec

from ranktrack._coordinator.console import ConsoleMerger
from ranktrack._coordinator.diagnosis import Diagnosis
from ranktrack._coordinator.membership import Membership
from ranktrack._coordinator.overload import Overload
from ranktrack._coordinator.reducing.reducer import Reducer
from ranktrack._coordinator.storage import Storage
from ranktrack._coordinator.system import SystemSeries
from ranktrack._model import messages
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.claims import Claim
from ranktrack._model.entries import Cause, ConsoleEntry, FindingEntry, Logged, ProvenanceEntry
from ranktrack._model.evidence import Evidence, Inquiry
from ranktrack._runtime import Warnings

_ForDiagnosis = Evidence | Claim | FindingEntry
_HOLD = 0.15  # most points are whole one tick later, and so are written only once


class Dispatcher:
    """Hands each message to what deals with its kind, and the results to the storage.

    A `Logged` kind that needs nothing from other ranks goes to the storage as it is, with no code here.
    Only the coordinator's thread calls it.
    """

    def __init__(
        self,
        storage: Storage,
        membership: Membership,
        names: MetricNames,
        ask: Callable[[Inquiry], None] | None,
        warn: Warnings,
    ) -> None:
        """Without `ask`, by which the ranks are reached, there is no diagnosis."""
        self._storage, self._membership, self._warn = storage, membership, warn
        self._reducer = Reducer(names, warn, diagnose=ask is not None)
        self._console, self._system = ConsoleMerger(), SystemSeries()
        self._diagnosis = Diagnosis(storage, membership, self._reducer.values, ask, warn) if ask else None
        self._overload = Overload(warn)
        self._should_hurry = False
        self._hosts_written = 0, 0

    def receive(self, rank: int, batch: bytes, now: float) -> None:
        has_values, diagnosis = False, self._diagnosis
        for message in messages.decode_messages(batch):
            if isinstance(message, messages.Metrics):
                self._reducer.add(rank, message)
                has_values |= isinstance(message, messages.Values | messages.Moves)
            elif isinstance(message, _ForDiagnosis):
                if diagnosis:
                    diagnosis.add(rank, message, now)
            else:
                with self._warn.on_error("storing a record"):
                    self._receive_other(rank, message, now)
        self._membership.hear(rank, now, has_values=has_values)

    def add_cause(self, cause: Cause) -> None:
        self._storage.add(cause)
        if self._diagnosis:
            self._diagnosis.add(cause.rank, cause, time.monotonic())
        self._console.add_report(cause.rank, cause.text)
        self._should_hurry = True

    def store_results(self, world_size: int | None, now: float, delay: float, *, final: bool) -> None:
        """`delay` is the longest that the latest batches had waited on their ranks."""
        is_behind = self._overload.update(delay, now)
        hold, self._should_hurry = 0 if self._should_hurry else _HOLD, False
        with self._warn.on_error("reducing metrics"):
            for block in self._reducer.collect(world_size, now, hold=hold, final=final, is_behind=is_behind):
                self._storage.add_points(block)
        if self._diagnosis:
            with self._warn.on_error("diagnosing the job"):
                self._diagnosis.update(world_size or 1, now, final=final)
        for stream, text in self._console.take(now):
            self._storage.add(ConsoleEntry(stream, text, time.time()))
        if values := self._system.take(len(self._membership.nodes), now, final=final):
            lag = self._diagnosis.lag() if self._diagnosis else None
            lag = self._reducer.lag.slowest_rank_metrics(time.time()) if lag is None else lag
            self._storage.add_system(values | lag)
        self._store_hosts(world_size or 1, final)
        if final and self._reducer.dropped:
            self._warn(f"late values of {self._reducer.dropped} points were dropped in all")

    def _receive_other(self, rank: int, message: messages.Control | Logged, now: float) -> None:
        if "rank" in message.__struct_fields__:  # its sender may not have known it yet
            message = msgspec.structs.replace(message, rank=rank)
        match message:
            case messages.Join():
                self._membership.join(rank, message, now)
            case messages.Answer():
                self._membership.answer(rank, message, now)
                self._console.add_report(rank, message.stack)
            case messages.Finished():
                self._membership.finish(rank)
                self._reducer.finish(rank)
                self._should_hurry = True
            case messages.WriteNow():
                self._should_hurry = True
            case messages.SystemSample():
                self._system.add(rank, message.values, now)
            case ConsoleEntry():
                self._console.add(rank, message.stream, message.text)
            case Cause():
                self.add_cause(message)
            case _:
                self._storage.add(message)

    def _store_hosts(self, world_size: int, final: bool) -> None:
        """Once for rank 0 alone, and again when all have joined: not for each of thousands."""
        joined = self._membership.joined
        self._storage.set_world_size(world_size)
        if self._hosts_written != (joined, world_size) and (joined in (1, world_size) or final):
            self._hosts_written = joined, world_size
            values = {"hosts": ", ".join(self._membership.hosts()), "world_size": str(world_size)}
            self._storage.add(ProvenanceEntry(values, time.time()))
