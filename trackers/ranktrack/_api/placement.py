"""Which rank this process is, as far as can be known yet."""

from __future__ import annotations

import contextlib
import dataclasses
import os

import psutil

from ranktrack._capture.exits import is_child
from ranktrack._model import launchers
from ranktrack._model.records import TrackerError
from ranktrack._transport.group import Group, live_group


class Placement:
    def __init__(self, rank: int | None, *, keeps_store: bool = False) -> None:
        if rank is not None and (isinstance(rank, bool) or not isinstance(rank, int) or rank < 0):
            raise TrackerError(f"rank={rank!r} must be a whole number from 0 up")
        self._keeps_store = keeps_store
        self.group = self._live_group()
        """The first default group that was seen, even if it has been destroyed since."""
        self._variables = None if self.group else launchers.detect(os.environ)
        self.rank, self.world_size, self.reason = self._decide(rank)
        self._is_assumed = self.reason == "no launcher"

    @classmethod
    def fixed(cls, rank: int, world_size: int | None) -> Placement:
        place = cls.__new__(cls)
        place.rank, place.world_size, place.group = rank, world_size, Group(rank, world_size or 1, None)
        return place

    def _decide(self, rank: int | None) -> tuple[int | None, int | None, str]:
        group, found = self.group, self._variables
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
    def is_mistaken(self) -> bool:
        """Whether it took itself for a world of one, and a later group says that it is not rank 0."""
        return bool(self.group and self.group.rank and self._is_assumed)

    def look(self) -> None:
        """Adopt the process group, if one has appeared."""
        if self.group is None and (group := self._live_group()):
            self.group, self.world_size = group, group.size
        if self.rank is None and self.group:
            self.rank = self.group.rank

    def release(self) -> None:
        """Let go of the store, so that its server can end with the group."""
        self._keeps_store = False
        self.group = self.group and dataclasses.replace(self.group, store=None)

    def _live_group(self) -> Group | None:
        group = live_group()
        return group if self._keeps_store or not group else dataclasses.replace(group, store=None)

    def settle(self) -> None:
        """Stop waiting for a group."""
        self.look()
        if self.rank is None:
            found = self._variables
            self._is_assumed = found is None
            self.world_size = found.world_size if found else 1
            self.rank = found.rank if found else 0


def _was_set_here(variable: str) -> bool:
    """A child inherits its parent's rank, as with mp.spawn under srun. One that it set is its own."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process().environ().get(variable) != os.environ.get(variable)
    return False
