"""Chooses a worker's route, once its rank is known."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from ranktrack._api.placement import WAIT_FOR_GROUP
from ranktrack._api.routes.coordinators import Coordinators
from ranktrack._api.routes.local import LocalRoute
from ranktrack._api.routes.remote import RemoteRoute
from ranktrack._api.routes.tentative import TentativeRun
from ranktrack._api.session import Session
from ranktrack._capture.exits import is_child
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._model.entries import Logged
from ranktrack._model.messages import Request
from ranktrack._transport.connection import StoreLoop
from ranktrack._worker.channel import Channel
from ranktrack._worker.worker import RankZero


class Router:
    """The worker's `Route`. Its thread calls the methods, and any thread the properties and `note_*`."""

    def __init__(self, session: Session, coordinators: Coordinators, *, is_deferred: bool) -> None:
        self._is_deferred = is_deferred
        # A helper, such as a pool's worker, that never learns its rank and logs nothing has no run.
        self._is_optional = is_deferred and (is_child() or os.environ.get("LOCAL_RANK", "0") != "0")
        self._is_used = self._is_replaced = self._has_no_run = False
        self._session, self._coordinators = session, coordinators
        self._channel = Channel(session.intake.buffer.keys, session.warn)
        self._store_loop = StoreLoop("transport", session.store_prefix, session.warn)
        self._route: LocalRoute | RemoteRoute | None = None
        self._if_rank_zero: list[Callable[[], object]] = []
        self._tentative: TentativeRun | None = None
        if session.placement.rank is None:
            self._tentative = TentativeRun(coordinators, session.intake)
        else:
            self._choose_route(may_raise=True)
        self._store_loop.start_thread()

    @property
    def channel(self) -> Channel:
        return self._channel

    @property
    def channels(self) -> list[Channel]:
        tentative = self._tentative
        return [self._channel, tentative.channel] if tentative else [self._channel]

    @property
    def coordinator(self) -> Coordinator | None:
        return self._route.coordinator if isinstance(self._route, LocalRoute) else None

    @property
    def rank_zero(self) -> RankZero:
        if self._route:
            return self._route.rank_zero
        return RankZero.GONE if self._has_no_run else RankZero.UNSEEN

    @property
    def leads_node(self) -> bool:
        return self._route is not None and self._route.leads_node

    @property
    def is_settled(self) -> bool:
        placement = self._session.placement
        return placement.rank is not None and bool(placement.group or not placement.expects_others)

    @property
    def is_used(self) -> bool:
        """Whether the program has logged anything on this rank."""
        return self._is_used or self._session.intake.first_logged is not None

    def note_use(self) -> None:
        self._is_used = True

    def note_replacement(self) -> None:
        """Another tracker takes this one's place, so an unused run is not wanted."""
        self._is_optional = self._is_replaced = True

    def put_if_rank_zero(self, entry: Logged) -> None:
        if self._tentative:
            self._tentative.channel.outbox.put(entry)
        self.if_rank_zero(lambda: self._channel.outbox.put(entry))

    def if_rank_zero(self, task: Callable[[], object]) -> None:
        """Now, or once the rank is known."""
        if self.coordinator:
            task()
        elif self._route is None:
            self._if_rank_zero.append(task)

    def update(self, *, is_last_chance: bool) -> list[tuple[int, Request]]:
        placement, first_logged = self._session.placement, self._session.intake.first_logged
        placement.update(first_logged)
        if is_last_chance and placement.rank is None:
            self._has_no_run = self._is_optional and not self.is_used
        if self._has_no_run:
            return []
        if is_last_chance:
            placement.stop_waiting_for_group()
        if self._route is None and placement.rank is not None:
            self._choose_route(may_raise=False)
        if self._route is None:
            return []
        if self._is_replaced and self.coordinator:
            self.coordinator.discard_if_unused()
        # Without a group nothing is reduced, under any launcher, though torchrun's store could carry it.
        if placement.rank == 0 or placement.group:
            self._channel.open()
        requests = self._route.update()
        has_lost_rank_zero = placement.group and self.rank_zero is RankZero.GONE
        if first_logged and (has_lost_rank_zero or time.time() - first_logged > WAIT_FOR_GROUP):
            self.warn_if_not_reduced()
        return requests

    def notify(self, *, hurry: bool) -> None:
        if taker := self._route or self._tentative:
            taker.notify(hurry=hurry)

    def warn_if_not_reduced(self) -> None:
        is_silent = self._is_deferred and self._session.intake.first_logged is None
        if self._route and not is_silent and (why := self._route.why_not_reduced()):
            self._session.warn(why, "not reduced")

    def close(self, timeout: float) -> None:
        if self._route:
            self._route.close(timeout)

    def _choose_route(self, *, may_raise: bool) -> None:
        """With `may_raise`, a run that cannot be written is an error, and otherwise a warning."""
        tentative, self._tentative = self._tentative, None
        if tentative:
            tentative.discard()
        tasks, self._if_rank_zero = self._if_rank_zero, []
        if self._session.placement.rank:
            self._route = RemoteRoute(self._session, self._channel, self._store_loop)
            return
        coordinator = self._coordinators.make(self._channel.outbox, tentative=False)
        if may_raise:
            coordinator.open()
        self._route = LocalRoute(self._session.placement, coordinator, self._store_loop)
        coordinator.start()
        for task in tasks:
            task()
