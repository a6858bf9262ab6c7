"""Connects a worker to the coordinator, once it is known whether that is in this process."""

from __future__ import annotations

import time

from ranktrack._api.hosting import Host
from ranktrack._api.placement import WAIT_FOR_GROUP
from ranktrack._api.session import Session
from ranktrack._capture.hardware import Sampler, node_name
from ranktrack._model.messages import Request
from ranktrack._runtime import Deadline
from ranktrack._transport.connection import StoreLoop
from ranktrack._transport.sender import Sender
from ranktrack._transport.uplink import Uplink
from ranktrack._worker.channel import Channel

_WAIT_FOR_RANK_ZERO = 5.0  # at the end, while nothing says that it has a tracker at all


class Router:
    """The worker's `Route`: through `host` on rank 0, and through the store on the others.

    Only the worker's thread calls it, except for `may_deliver`.
    """

    _rank_zero_has_answered = False
    """If it has for one tracker of this process, later ones wait longer: it may be uploading that run."""

    def __init__(
        self, session: Session, channel: Channel, host: Host, sampler: Sampler, deadline: Deadline
    ) -> None:
        self._session = session
        self._place, self._intake, self._warn = session.place, session.intake, session.warn
        self._channel, self._host, self._sampler, self._deadline = channel, host, sampler, deadline
        self._store_loop = StoreLoop("transport", session.prefix, session.warn)
        self._uplink: Uplink | None = None
        self._give_up_joining = Deadline()
        self._is_failing = False
        self._store_loop.start_thread()

    @property
    def channels(self) -> list[Channel]:
        return [self._channel, *self._host.tentative_channels]

    @property
    def is_settled(self) -> bool:
        return self._place.rank is not None and bool(self._place.group or not self._place.expects_others)

    def update(self) -> list[tuple[int, Request]]:
        place = self._place
        place.update(self._intake.first_logged)
        self._host.update()
        if place.rank == 0:
            self._connect_coordinator()
        elif place.rank:
            self._connect_sender(place.rank)
        # Without a group nothing is reduced, under any launcher, though torchrun's store could carry it.
        if place.rank == 0 or (place.rank and place.group):
            self._channel.open()
        if self._uplink or self._host.is_connected:
            self._store_loop.supervise()
        first = self._intake.first_logged
        if first and (time.time() - first > WAIT_FOR_GROUP or self._has_lost_rank_zero()):
            self._warn_if_alone()
        return self._uplink.take_requests() if self._uplink else self._host.take_requests()

    def notify(self, *, hurry: bool) -> None:
        self._host.notify(hurry=hurry)
        if self._uplink:
            self._uplink.notify(hurry=hurry)

    def prepare_to_leave(self, *, is_failing: bool) -> None:
        self._sampler.stop()
        self._place.settle()
        self._give_up_joining.within(_WAIT_FOR_RANK_ZERO)
        self._is_failing = is_failing
        self._host.update()
        if self._place.rank == 0:
            self._warn_if_alone()
            self._host.wait_for_provenance()

    def may_deliver(self) -> bool:
        if not self._place.rank:
            return not self._host.has_ended
        if not (self._uplink and self._store_loop.is_running):
            return False
        sender = self._uplink.sender
        if sender.has_joined or self._give_up_joining.left > 0:
            return True
        has_met = Router._rank_zero_has_answered or self._session.all_reduce.run_id is not None
        is_expected = sender.has_seen_open_board or (has_met and not sender.board_is_closed)
        return not self._is_failing and (is_expected or not self._store_loop.is_healthy)

    def is_done(self) -> bool:
        if self._place.rank == 0:
            return self._host.has_ended
        outbox = self._channel.outbox
        return outbox.confirmed == outbox.end or self._deadline.left <= 0 or not self.may_deliver()

    def close(self) -> None:
        if self._uplink:
            self._uplink.close(min(2, max(self._deadline.left, 0.2)))
        self._store_loop.stop(wait=0.2)
        self._host.close()
        if self._place.rank:
            self._warn_if_alone()

    def _connect_coordinator(self) -> None:
        self._sampler.start(leads_node=True)
        if not self._host.is_connected and (source := self._place.store_source()) is not None:
            self._host.connect(self._store_loop, source)

    def _connect_sender(self, rank: int) -> None:
        if self._uplink is None and (source := self._place.store_source()) is not None:
            outbox = self._channel.outbox
            sender = Sender(rank, self._place.world_size or 1, node_name(), outbox)
            self._uplink = Uplink(self._store_loop, source, sender, outbox, self._intake.wake)
        if self._uplink and self._uplink.sender.has_joined:
            Router._rank_zero_has_answered = True
            self._sampler.start(leads_node=self._uplink.sender.leads_node)

    def _has_lost_rank_zero(self) -> bool:
        return self._uplink is not None and not self._store_loop.is_running

    def _warn_if_alone(self) -> None:
        if problem := self._problem():
            self._warn(problem, "alone")

    def _problem(self) -> str | None:
        """Why this rank's values are not reduced with the others', if they are not."""
        place, loop = self._place, self._store_loop
        if place.group and place.is_mistaken:
            return (
                f"this process is rank {place.group.rank}, but nothing said so when its tracker was made, "
                "and it has a run of its own: pass rank=, or call make_tracker after init_process_group"
            )
        if place.rank == 0 and place.expects_others and not place.group:
            return "there are several ranks but no process group: rank 0's values are not reduced"
        if place.rank == 0 and loop.is_refused:
            return f"lost the other ranks, so values are not reduced for now: {loop.error}"
        has_joined = self._uplink is not None and self._uplink.sender.has_joined
        if (
            place.rank
            and self._channel.has_unconfirmed_values
            and not (has_joined and place.group and loop.is_running)
        ):
            why = (
                "rank 0 has finished or does not answer" if has_joined else "rank 0 has no such tracker open"
            )
            why = (loop.error or why) if place.group else "there is no process group"
            return f"nobody collects the values of rank {place.rank}: {why}"
        return None
