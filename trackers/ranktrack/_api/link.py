"""A tracker's connection to the other ranks: the mail thread, and where it finds the store."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from ranktrack._api.placement import Placement
from ranktrack._capture.hardware import node_name
from ranktrack._capture.liveness import own_process
from ranktrack._model import launchers
from ranktrack._model.tables import Event
from ranktrack._runtime import Wakeup, start_thread, wait_until
from ranktrack._transport.group import Store, own_client
from ranktrack._transport.mail import Inbound, Outbound
from ranktrack._transport.slots import Phase, Receiver, Sender
from ranktrack._worker.outbox import Outbox


def introduction() -> Event:
    return {"kind": "join", "host": socket.gethostname(), "node": node_name(), "process": own_process()}


def _own_agent() -> tuple[str, int] | None:
    """A program that a tracked worker starts inherits its rank, and must not take over its mailbox."""
    agent, me = launchers.agent_address(os.environ), str(os.getpid())
    return agent if agent and os.environ.setdefault("_RANKTRACK_WORKER", me) == me else None


class Link:
    def __init__(
        self,
        prefix: str,
        place: Placement,
        outbox: Outbox,
        on_hello: Callable[[dict[str, Any]], None],
        on_phase: Callable[[Phase], None],
    ) -> None:
        self.outbound = Outbound(outbox, on_hello, on_phase)
        self._prefix, self._place, self._outbox = prefix, place, outbox
        self._agent = _own_agent()
        self._source: Store | tuple[str, int] | None = None
        self._work: Callable[[Store], None] | None = None
        self._inbound: Inbound | None = None
        self._error: str | None = None
        self._wakeup = Wakeup()
        self._thread = start_thread("mail", self._run)

    @property
    def is_started(self) -> bool:
        return self._work is not None

    @property
    def is_up(self) -> bool:
        return self.is_started and self._thread.is_alive() and not self.outbound.leaving

    def receive(self, inbound: Inbound, hello: dict[str, Any]) -> None:
        """Start rank 0's end, if there is now a store and it has not been started. `send` does likewise."""
        if size := self._find_store():
            self._inbound, inbound.world_size = inbound, size
            self._start(lambda store: inbound.run(Receiver(store, size, hello, node_name())))

    def send(self) -> None:
        if (size := self._find_store()) and (rank := self._place.rank):
            join = introduction()
            self._start(
                lambda store: self.outbound.run(Sender(store, rank, self._outbox, join), size, join["node"])
            )

    def close(self, timeout: float) -> None:
        self.outbound.leaving = True
        self._wakeup.wake()
        self.outbound.wakeup.wake()
        wait_until(lambda: not self._thread.is_alive(), timeout)

    def problem(self, *, was_answered: bool) -> str | None:
        """Why this rank's values are not reduced with the others', if they are not."""
        place = self._place
        if place.group and place.is_mistaken:
            return (
                f"this process is rank {place.group.rank}, but nothing said so when its tracker was made, "
                "and it has a run of its own: pass rank=, or call make_tracker after init_process_group"
            )
        if place.rank == 0 and place.expects_others and not place.group:
            return "there are several ranks but no process group: rank 0's values are not reduced"
        if place.rank == 0 and self._error:
            return f"lost the other ranks, so values are not reduced from here on: {self._error}"
        if place.rank and not (was_answered and place.group and self.is_up) and self._outbox.has_values:
            why = (
                "rank 0 has finished or does not answer"
                if was_answered
                else "rank 0 has no such tracker open"
            )
            why = self._error or (why if place.group else "there is no process group")
            return f"nobody collects the values of rank {place.rank}: {why}"
        return None

    def _find_store(self) -> int:
        """Returns the world size if it is time to start. torchrun's store is there before any group is."""
        place, size = self._place, self._place.world_size or 1
        if self.is_started or size == 1 or place.is_mistaken:
            return 0
        self._source = (
            self._agent if self._agent and "torch" in sys.modules else place.group and place.group.store
        )
        return 0 if self._source is None else size

    def _start(self, work: Callable[[Store], None]) -> None:
        self._work = work
        self._wakeup.wake()

    def _run(self) -> None:
        while not (self._work or self.outbound.leaving):
            self._wakeup.sleep(60)
        try:
            if self._work:
                self._work(own_client(self._source, self._prefix))
        except RuntimeError as error:
            self._error = str(error).partition("\n")[0]
        finally:
            self._source = None
            if self._inbound:
                self._inbound.is_silent = True
