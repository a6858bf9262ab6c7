"""The route of rank 0, and of a process without a group: the coordinator is in this process."""

from __future__ import annotations

from ranktrack._api.placement import Placement
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._model.messages import Request
from ranktrack._transport.connection import StoreLoop
from ranktrack._worker.worker import RankZero


class LocalRoute:
    """Also connects the coordinator to the store, once there is one. The worker's thread calls it."""

    leads_node = True

    def __init__(self, placement: Placement, coordinator: Coordinator, store_loop: StoreLoop) -> None:
        self.coordinator = coordinator
        self._placement, self._store_loop = placement, store_loop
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
        self.coordinator.notify(hurry=hurry)

    def close(self, timeout: float) -> None:
        self._store_loop.stop(wait=0.2)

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
