"""Which rank this process is, as far as can be known yet."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time

import psutil

from ranktrack._capture.exits import is_child
from ranktrack._model import launchers
from ranktrack._model.records import TrackerError
from ranktrack._transport.store import Address, ProcessGroup, StoreSource, default_group

WAIT_FOR_GROUP = 30.0
"""Seconds after the first metric."""


class Placement:
    """Any thread may ask and update it. `keeps_store` is for a tracker that will send or receive."""

    def __init__(
        self, rank: int | None, *, keeps_store: bool = False, group: ProcessGroup | None = None
    ) -> None:
        if rank is not None and (isinstance(rank, bool) or not isinstance(rank, int) or rank < 0):
            raise TrackerError(f"rank={rank!r} must be a whole number from 0 up")
        self._keeps_store = keeps_store
        self.group = group or self._default_group()
        """The first default group that was seen, even if it has been destroyed since."""
        self._variables = None if self.group else launchers.detect(os.environ)
        self.rank, self.world_size, self.reason = self._decide(rank)
        self._is_guessed = rank is None and self.group is None
        self._agent = _own_agent() if keeps_store else None

    def _decide(self, rank: int | None) -> tuple[int | None, int | None, str]:
        group = self.group
        found = self._variables
        if rank is not None:
            size = group.size if group else found.world_size if found and found.rank == rank else None
            if size is not None and rank >= size:
                raise TrackerError(f"rank={rank} must be below the world size, {size}")
            return rank, size, "the rank argument"
        if group:
            return group.rank, group.size, "the process group"
        if is_child() and not (found and _was_set_here(found.variable)):
            return None, None, "a multiprocessing child, which waits for its process group"
        if found:
            return found.rank, found.world_size, f"{found.launcher}, by {found.variable}"
        if launchers.has_local_rank(os.environ):
            return None, None, "only LOCAL_RANK is set, so the process group has to tell"
        return 0, 1, "no launcher"

    @property
    def expects_others(self) -> bool:
        return bool(self.rank) or (self.world_size or 1) > 1

    @property
    def has_agent(self) -> bool:
        """Whether torchrun's store connects it with the other ranks, even without a group."""
        return self._agent is not None

    @property
    def wrongly_assumed_rank_zero(self) -> bool:
        """Whether it took itself for rank 0, and a later group says that it is not."""
        return bool(self.rank == 0 and self.group and self.group.rank and self._is_guessed)

    def update(self, first_logged: float | None = None) -> None:
        """Adopt the process group if one has appeared, and stop waiting for one that is overdue."""
        if self.group is None and (group := self._default_group()):
            # An outer launcher's variables may have given the node's number.
            takes_rank = self.rank is None or (
                self.rank and group.rank and self._is_guessed and not self._agent
            )
            # In this order, since other threads act on the rank, and then on the group.
            self.world_size, self.rank, self.group = (
                group.size,
                group.rank if takes_rank else self.rank,
                group,
            )
        if self.rank is None and first_logged and time.time() - first_logged > WAIT_FOR_GROUP:
            self.stop_waiting_for_group()

    def store_source(self) -> StoreSource | None:
        """Where the other ranks can be reached, if at all yet. torchrun's store is there before a group."""
        if (self.world_size or 1) == 1 or self.wrongly_assumed_rank_zero:
            return None
        return self._agent if self._agent and "torch" in sys.modules else self.group and self.group.store

    def release(self) -> None:
        """Let go of the store, so that its server can end with the group."""
        self._keeps_store = False
        self.group = self.group and dataclasses.replace(self.group, store=None)

    def _default_group(self) -> ProcessGroup | None:
        group = default_group()
        return group if self._keeps_store or not group else dataclasses.replace(group, store=None)

    def stop_waiting_for_group(self) -> None:
        """Stop waiting for a group."""
        self.update()
        if self.rank is None:
            found = self._variables
            self.world_size = found.world_size if found else 1
            self.rank = found.rank if found else 0


def _own_agent() -> Address | None:
    """A program that a tracked worker starts inherits its rank, and must not take over its slot."""
    agent = launchers.agent_address(os.environ)
    me = str(os.getpid())
    return agent if agent and os.environ.setdefault("_RANKTRACK_WORKER", me) == me else None


def _was_set_here(variable: str) -> bool:
    """A child inherits its parent's rank, as with mp.spawn under srun. One that it set is its own."""
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process().environ().get(variable) != os.environ.get(variable)
    return False
