"""A tracker's connection to the other ranks: the mail thread, and where it finds the store."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from ranktrack._api.placement import Placement
from ranktrack._buffer.outbox import Outbox
from ranktrack._capture.hardware import node_name
from ranktrack._mailbox.group import Store, own_client
from ranktrack._mailbox.mail import Inbound, Outbound
from ranktrack._mailbox.slots import Phase, Receiver, Sender
from ranktrack._rules import launchers
from ranktrack._rules.tables import Event
from ranktrack._runtime import Bell, start_thread


def introduction() -> Event:
    return {"kind": "join", "host": socket.gethostname(), "node": node_name()}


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
        self.is_wanted = False
        """Whether there is a store, and there are other ranks."""
        self.was_waited_for = False
        self.error: str | None = None
        self._inbound: Inbound | None = None
        self._prefix, self._place, self._outbox = prefix, place, outbox
        self._agent = launchers.agent_address(os.environ)
        self._source: Store | tuple[str, int] | None = None
        self._work: Callable[[Store], None] | None = None
        self._bell = Bell()
        self._closed = False
        self.thread = start_thread("mail", self._run)

    def find_store(self) -> bool:
        """torchrun's store if there is one, so that a crash before `init_process_group` is heard of too."""
        place = self._place
        is_stranger = place.is_assumed and place.group and place.group.rank != place.rank
        if not self.is_wanted and place.rank is not None and (place.world_size or 1) > 1 and not is_stranger:
            if self._agent and "torch" in sys.modules:
                self._source = self._agent
            elif place.group:
                self._source = place.group.store
            self.is_wanted = self._source is not None
        return self.is_wanted

    def receive(self, inbound: Inbound, hello: dict[str, Any]) -> None:
        size = inbound.world_size = self._place.world_size or 1
        self._inbound = inbound
        self._start(lambda store: inbound.run(Receiver(store, size, hello, node_name())))

    def send(self) -> None:
        rank, size = self._place.rank or 0, self._place.world_size or 1
        self._start(
            lambda store: self.outbound.run(
                Sender(store, rank, self._outbox, introduction()), size, node_name()
            )
        )

    @property
    def is_started(self) -> bool:
        return self._work is not None

    def close(self) -> None:
        self._closed = self.outbound.leaving = True
        self._bell.ring()
        self.outbound.bell.ring()

    def _start(self, work: Callable[[Store], None]) -> None:
        self._work = work
        self._bell.ring()

    def _run(self) -> None:
        while not (self._work or self._closed):
            self._bell.sleep(60)
        try:
            if self._work:
                self._work(own_client(self._source, self._prefix))
        except RuntimeError as error:
            self.error = str(error).splitlines()[0]
        finally:
            if self._inbound:
                self._inbound.fall_silent()
            self._source = None
