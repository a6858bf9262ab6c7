"""The route of rank 0, and of a process without a group: the coordinator is in this process."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from ranktrack._capture.exits import is_child
from ranktrack._capture.hardware import node_name
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._model.entries import Logged, Result
from ranktrack._model.messages import LookUpAnswer, Message, NextSteps, Request, Welcome
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.placement import WAIT_FOR_GROUP, Placement
from ranktrack._transport.sender import Sender
from ranktrack._transport.store import StoreLoop
from ranktrack._worker.channel import Channel, is_record
from ranktrack._worker.session import Session
from ranktrack._worker.worker import RankZero


class LocalLink:
    """Also connects the coordinator to the store, once there is one. The worker's thread calls it."""

    leads_node = True

    def __init__(self, placement: Placement, coordinator: Coordinator, store_loop: StoreLoop) -> None:
        self.coordinator = coordinator
        self._placement = placement
        self._store_loop = store_loop
        self._is_connected = False
        self._requests_taken = 0

    @property
    def rank_zero(self) -> RankZero:
        return RankZero.GONE if self.coordinator.has_ended else RankZero.LOCAL

    @property
    def _may_connect(self) -> bool:
        return self._placement.rank == 0 and self.coordinator.runs is not None

    def update(self) -> list[tuple[int, Request]]:
        # First, so that the coordinator is connected by the time that the worker gets its `Welcome`.
        new = list(enumerate(self.coordinator.requests[self._requests_taken :], self._requests_taken + 1))
        if self._is_connected:
            self._store_loop.supervise()
        elif self._may_connect and (source := self._placement.store_source()) is not None:
            self._is_connected = True
            self.coordinator.connect(self._store_loop, source, self._placement.world_size or 1)
        self._requests_taken += len(new)
        return new

    def notify(self, *, hurry: bool) -> None:
        self.coordinator.notify(flush=hurry)

    def close(self, timeout: float) -> None:
        self._store_loop.stop()

    def why_not_reduced(self) -> str | None:
        placement = self._placement
        if placement.group and placement.wrongly_assumed_rank_zero:
            return (
                f"this process is rank {placement.group.rank}, but nothing said so when its tracker was "
                "made, and it has a run of its own: pass rank=, or call make_tracker after init_process_group"
            )
        if placement.rank == 0 and placement.expects_others and not placement.group:
            return "there are several ranks but no process group: rank 0's values are not reduced"
        if self._store_loop.server_has_ended:
            return f"lost the other ranks, so values are not reduced for now: {self._store_loop.error}"
        return None


# MERGED from remote: The route of every rank but 0: through the store.


_rank_zero_has_answered = False
"""If it has for an earlier tracker of this process, it may still be delivering that one's run."""


class RemoteLink:
    """Starts a sender once there is a store. The worker's thread calls it."""

    def __init__(self, session: Session, channel: Channel, store_loop: StoreLoop) -> None:
        self._session = session
        self._channel = channel
        self._store_loop = store_loop
        self._sender: Sender | None = None

    @property
    def leads_node(self) -> bool:
        return self._sender is not None and self._sender.leads_node

    @property
    def rank_zero(self) -> RankZero:
        sender = self._sender
        if not (sender and self._store_loop.is_running):
            return RankZero.GONE
        if sender.has_joined:
            return RankZero.CONNECTED
        has_met = _rank_zero_has_answered or self._session.all_reduce.run_id is not None
        is_expected = sender.has_seen_open_board or (has_met and not sender.board_is_closed)
        return RankZero.EXPECTED if is_expected or not self._store_loop.is_healthy else RankZero.UNSEEN

    def update(self) -> list[tuple[int, Request]]:
        global _rank_zero_has_answered
        placement = self._session.placement
        outbox = self._channel.outbox
        if self._sender is None:
            source = placement.store_source()
            if source is None:
                return []
            self._sender = Sender(placement.rank or 0, placement.world_size or 1, node_name(), outbox)
            wake = self._session.intake.wake
            self._sender.start(self._store_loop, source, wake)
        self._store_loop.supervise()
        _rank_zero_has_answered |= self._sender.has_joined
        return self._sender.take_requests()

    def notify(self, *, hurry: bool) -> None:
        if self._sender:
            self._sender.notify(flush=hurry)

    def close(self, timeout: float) -> None:
        if self._sender:
            self._sender.close(timeout)
        self._store_loop.stop()

    def why_not_reduced(self) -> str | None:
        placement = self._session.placement
        if not self._channel.has_unconfirmed_values or (
            placement.group and self.rank_zero is RankZero.CONNECTED
        ):
            return None
        has_joined = self._sender is not None and self._sender.has_joined
        why = "rank 0 has finished or does not answer" if has_joined else "rank 0 has no such tracker open"
        why = (self._store_loop.error or why) if placement.group else "there is no process group"
        return f"nobody collects the values of rank {placement.rank}: {why}"


# MERGED from router: Chooses where a worker's messages go: to a coordinator in this process, or to rank
# 0's.


_START_AFTER = 0.3
"""Seconds from the first result until a process without a group writes its pending run."""

MakeCoordinator = Callable[[Outbox, bool], Coordinator]
"""The second argument says whether the process still waits for its group."""


class Connection:
    """The worker's `Route`. Its thread calls the methods, and any thread the properties and `note_*`.

    Rank 0 has a *local* channel, and the other ranks of a group have a *remote* one. A process that has no
    group yet fills both. Its local run stays pending, and is removed if a group makes the process another
    rank. If none comes, the process is *alone*, and keeps that run as its own.
    """

    def __init__(self, session: Session, make_coordinator: MakeCoordinator, *, is_deferred: bool) -> None:
        placement = session.placement
        keys = session.intake.buffer.keys
        self.is_alone = False
        self._session = session
        self._make_coordinator = make_coordinator
        self._is_deferred = is_deferred
        # A helper, such as a pool's worker, that never learns its rank and logs nothing has no run.
        self._is_optional = is_deferred and (is_child() or os.environ.get("LOCAL_RANK", "0") != "0")
        self._is_used = False
        self._is_replaced = False
        self._has_no_run = False
        self._first_result: float | None = None
        self._if_rank_zero: list[Callable[[], object]] = []
        self._store_loop = StoreLoop("transport", session.store_prefix, session.warn)

        self._local: Channel | None = None
        self._local_route: LocalLink | None = None
        self._remote: Channel | None = None
        self._remote_route: RemoteLink | None = None
        self._has_run = False
        """Whether the local run is for good."""
        if not (placement.rank and placement.group):
            self._local = Channel(keys, session.warn)
            self._local.open()
        if placement.rank != 0:
            self._remote = Channel(keys, self._warn_unless_alone)
        self._channel = self._remote or self._local
        self._choose(may_raise=True)
        self._store_loop.start_thread()

    @property
    def channel(self) -> Channel:
        assert self._channel
        return self._channel

    @property
    def channels(self) -> list[Channel]:
        return [channel for channel in (self._remote, self._local) if channel]

    @property
    def coordinator(self) -> Coordinator | None:
        """The one that has this process's run, if that is here."""
        route = self._local_route
        return route.coordinator if route and self._has_run else None

    @property
    def may_have_run(self) -> bool:
        """Whether what counts only on rank 0 counts here, or may turn out to."""
        return self._local is not None

    @property
    def rank_zero(self) -> RankZero:
        route = self._route
        if route:
            return route.rank_zero
        return RankZero.GONE if self._has_no_run else RankZero.UNSEEN

    @property
    def leads_node(self) -> bool:
        return self._route is not None and self._route.leads_node

    @property
    def is_settled(self) -> bool:
        placement = self._session.placement
        if placement.rank is None:
            return False
        return self.is_alone or bool(placement.group) or not placement.expects_others

    @property
    def is_used(self) -> bool:
        """Whether the program has logged anything on this rank."""
        return self._is_used or self._session.intake.first_logged is not None

    def note_use(self) -> None:
        self._is_used = True

    def note_result(self) -> None:
        self._first_result = self._first_result or time.time()

    def note_replacement(self) -> None:
        """Another tracker takes this one's place, so an unused run is handed over."""
        self._is_optional = True
        self._is_replaced = True

    def put(self, message: Message) -> None:
        self._note_if_result(message)
        if self._local:
            self._local.put(message)
        if self._remote and not (self.is_alone and is_record(message)):
            self._remote.put(message)

    def put_if_rank_zero(self, entry: Logged) -> None:
        if self._local:
            self._note_if_result(entry)
            self._local.put(entry)

    def if_rank_zero(self, task: Callable[[], object]) -> None:
        """Does it now, or once this process is known to have a run."""
        if self._has_run:
            task()
        elif self._local:
            self._if_rank_zero.append(task)

    def update(self, *, is_last_chance: bool, has_failed: bool) -> list[tuple[int, Request]]:
        placement = self._session.placement
        first_result = self._first_result_time
        placement.update(first_result)
        if is_last_chance and placement.rank is None:
            self._has_no_run = self._is_optional and not self.is_used
        if self._has_no_run:
            return []
        if is_last_chance:
            placement.stop_waiting_for_group()
        if has_failed and placement.rank and placement.has_agent and not self.is_alone:
            # The rank is on its way into torchrun's group, for all we know, and rank 0 hears of its failure.
            self._give_up_local_run()
        self._choose(is_last_chance=is_last_chance)
        if self._is_replaced and self.coordinator:
            self.coordinator.hand_over_if_unused()

        requests = []
        for route, channel in (self._remote_route, self._remote), (self._local_route, self._local):
            for number, request in route.update() if route and channel else ():
                if channel and isinstance(request, Welcome | NextSteps | LookUpAnswer):
                    channel.take_answer(request)
                else:
                    requests.append((number, request))

        has_lost_rank_zero = placement.group and self.rank_zero is RankZero.GONE
        if first_result and (has_lost_rank_zero or time.time() - first_result > WAIT_FOR_GROUP):
            self.warn_if_not_reduced()
        return requests

    def notify(self, *, hurry: bool) -> None:
        for route in self._local_route, self._remote_route:
            if route:
                route.notify(hurry=hurry)

    def warn_if_not_reduced(self) -> None:
        is_silent = self._is_deferred and self._session.intake.first_logged is None
        if self._route and not is_silent and (why := self._route.why_not_reduced()):
            self._session.warn(why, "not reduced")

    def close(self, timeout: float) -> None:
        route = self._remote_route or self._local_route
        if route:
            route.close(timeout)

    @property
    def _route(self) -> LocalLink | RemoteLink | None:
        return self._local_route if self._has_run else self._remote_route

    @property
    def _first_result_time(self) -> float | None:
        return self._session.intake.first_logged or self._first_result

    def _note_if_result(self, message: Message) -> None:
        if isinstance(message, Result):
            self.note_result()

    def _choose(self, *, may_raise: bool = False, is_last_chance: bool = False) -> None:
        """With `may_raise`, a run that cannot be written is an error, and otherwise a warning."""
        placement = self._session.placement
        if placement.rank and self._remote and not self._remote_route:
            self._remote_route = RemoteLink(self._session, self._remote, self._store_loop)
        if placement.rank and placement.group and self._remote:
            self._give_up_local_run()
            self._remote.open()
        elif self._has_run or not self._local:
            return
        elif placement.rank == 0:
            self._remote = None
            self._keep_local_run(self._local, may_raise=may_raise)
        elif placement.rank and self._has_waited_enough(self._local, is_last_chance=is_last_chance):
            self.is_alone = True
            self._keep_local_run(self._local, may_raise=False)
            self._session.warn(
                f"rank {placement.rank} has joined no process group, so what it logs is a run of its own",
                "not reduced",
            )
        elif not self._local_route and time.time() - (self._first_result_time or time.time()) > _START_AFTER:
            self._start_coordinator(self._local, waits_for_group=True)

    def _has_waited_enough(self, local: Channel, *, is_last_chance: bool) -> bool:
        """Whether a rank without a group has something to keep, and cannot wait for a group any longer."""
        first_result = self._first_result_time
        if is_last_chance or local.starts > 1:
            return bool(first_result or (local.starts and not self._is_replaced))
        return first_result is not None and time.time() - first_result > WAIT_FOR_GROUP

    def _start_coordinator(self, local: Channel, *, waits_for_group: bool, may_raise: bool = False) -> None:
        coordinator = self._make_coordinator(local.outbox, waits_for_group)
        if may_raise:
            coordinator.open()
        self._local_route = LocalLink(self._session.placement, coordinator, self._store_loop)
        coordinator.start()

    def _keep_local_run(self, local: Channel, *, may_raise: bool) -> None:
        if self._local_route:
            self._local_route.coordinator.stop_waiting_for_group()
        else:
            self._start_coordinator(local, waits_for_group=False, may_raise=may_raise)
        self._channel = local
        self._has_run = True
        while self._if_rank_zero:
            self._if_rank_zero.pop(0)()

    def _give_up_local_run(self) -> None:
        """A run that is on its backends already ends there, and a pending one is removed."""
        local = self._local
        route = self._local_route
        self._channel = self._remote
        self._local = None
        self._local_route = None
        if local and route and self._has_run:
            local.finish()
            route.notify(hurry=True)
        elif route:
            route.coordinator.discard()
        self._has_run = False
        self.is_alone = False

    def _warn_unless_alone(self, text: str, topic: str) -> None:
        if not self.is_alone:
            self._session.warn(text, topic)
