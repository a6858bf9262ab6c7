"""The route of every rank but 0: through the store."""

from __future__ import annotations

from ranktrack._api.session import Session
from ranktrack._capture.hardware import node_name
from ranktrack._model.messages import Request
from ranktrack._transport.connection import StoreLoop
from ranktrack._transport.sender import Sender
from ranktrack._transport.sender_loop import SenderLoop
from ranktrack._worker.channel import Channel
from ranktrack._worker.worker import RankZero

_rank_zero_has_answered = False
"""If it has for an earlier tracker of this process, it may still be delivering that one's run."""


class RemoteRoute:
    """Starts a sender once there is a store. The worker's thread calls it."""

    def __init__(self, session: Session, channel: Channel, store_loop: StoreLoop) -> None:
        self._session, self._channel, self._store_loop = session, channel, store_loop
        self._sender: Sender | None = None
        self._sender_loop: SenderLoop | None = None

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
        placement, outbox = self._session.placement, self._channel.outbox
        if self._sender is None:
            if (source := placement.store_source()) is None:
                return []
            self._sender = Sender(placement.rank or 0, placement.world_size or 1, node_name(), outbox)
            wake = self._session.intake.wake
            self._sender_loop = SenderLoop(self._store_loop, source, self._sender, outbox, wake)
        self._store_loop.supervise()
        _rank_zero_has_answered |= self._sender.has_joined
        return self._sender.take_requests()

    def notify(self, *, hurry: bool) -> None:
        if self._sender_loop:
            self._sender_loop.notify(hurry=hurry)

    def close(self, timeout: float) -> None:
        if self._sender_loop:
            self._sender_loop.close(timeout)
        self._store_loop.stop(wait=0.2)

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
