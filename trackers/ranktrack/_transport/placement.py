"""Which rank this process is, as far as can be known yet, and where it can reach the other ranks.

A tracker may be made before `init_process_group`. The rank then comes from the launcher's variables
(`_model/launchers.py`) or, where those cannot be trusted, stays unknown until a process group appears. The
launcher makes a placement before its script may load NumPy, so this module must not import that.
"""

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
from ranktrack._runtime import timeouts
from ranktrack._transport import rendezvous
from ranktrack._transport.store import Address, ProcessGroup, StoreSource, default_group

_group_at_fork: object = None
"""A forked child has a copy of its parent's group, but is no member of it."""


class Placement:
    """Owns this process's rank, the world size and the process group. Any thread may read and update it.

    The rank comes from the first of these that has one: the `rank` argument, a live process group, and a
    launcher's variables. With none of them, the process is a job of one rank.
    """

    def __init__(
        self,
        rank: int | None,
        *,
        keeps_store: bool = False,
        group: ProcessGroup | None = None,
        trusts_variables: bool = True,
    ) -> None:
        """`keeps_store` is for a tracker that will send or receive. `group` stands in for torch's.

        An attached tracker does not trust the variables, since a rank of the training may have started it.
        """
        if rank is not None and (isinstance(rank, bool) or not isinstance(rank, int) or rank < 0):
            raise TrackerError(f"rank={rank!r} must be a whole number from 0 up")
        self._keeps_store = keeps_store
        self._ignored_group = None if trusts_variables else _group_at_fork
        self.group = group or self._default_group()
        """This is the first default group that was seen, even if it has been destroyed since."""
        self._detected = None if self.group else launchers.detect(os.environ)
        self.rank, self.world_size, self.reason = self._decide(rank)
        if not (trusts_variables or self.group) and rank is None:
            self._detected = None
            if self.expects_others:
                self.rank = None
                self.world_size = None
        self._is_guessed = rank is None and self.group is None
        self._agent = _own_agent() if keeps_store and (trusts_variables or self.group) else None
        # A worker's child has no slot in torchrun's store, and stays apart there by its group's prefix.
        self._follows_rendezvous = keeps_store and not launchers.agent_address(os.environ)
        self._rendezvous_address = self._address_of(self.group) if self.group else None
        self._last_rendezvous: rendezvous.Rendezvous | None = None
        self._next_look = 0.0

    @property
    def expects_others(self) -> bool:
        """Whether the job is known to have more ranks than this one."""
        return bool(self.rank) or (self.world_size or 1) > 1

    @property
    def has_store_without_group(self) -> bool:
        """Whether torchrun's store, or that of a rendezvous, connects it with the ranks in any case."""
        return bool(self._agent or self._rendezvous_address)

    @property
    def wrongly_assumed_rank_zero(self) -> bool:
        """Whether it took itself for rank 0, and a later group says that it is not."""
        return bool(self.rank == 0 and self.group and self.group.rank and self._is_guessed)

    def update(self, first_logged: float | None = None) -> None:
        """Adopts the process group if one has appeared, and stops waiting for one that is overdue."""
        if self.group is None:
            group = self._default_group()
            if group:
                self._adopt(group)
            elif self._follows_rendezvous:
                self._look_for_rendezvous()
        if self.rank is None and first_logged and time.time() - first_logged > timeouts.WORKER_GROUP:
            self.stop_waiting_for_group()

    def stop_waiting_for_group(self) -> None:
        """Fixes an unknown rank now: by the variables after all, or else as a job of one rank."""
        self.update()
        if self.rank is None:
            detected = self._detected
            self.world_size = detected.world_size if detected else 1
            self.rank = detected.rank if detected else 0

    def store_source(self) -> StoreSource | None:
        """Returns where the other ranks can be reached, if they can yet."""
        if (self.world_size or 1) == 1 or self.wrongly_assumed_rank_zero:
            return None
        if self._agent and "torch" in sys.modules:  # Torchrun's store is there before any group.
            return self._agent
        if self._keeps_store and self._rendezvous_address:
            return self._rendezvous_address
        return self.group.store if self.group else None

    def release(self) -> None:
        """Lets go of the store, so that its server can end with the group."""
        self._keeps_store = False
        if self.group:
            self.group = dataclasses.replace(self.group, store=None)

    def _decide(self, rank: int | None) -> tuple[int | None, int | None, str]:
        """Returns the rank and the world size, where they are known, and the reason that `doctor` shows."""
        group = self.group
        detected = self._detected
        if rank is not None:
            size = None
            if group:
                size = group.size
            elif detected and detected.rank == rank:
                size = detected.world_size
            if size is not None and rank >= size:
                raise TrackerError(f"rank={rank} must be below the world size, {size}")
            return rank, size, "the rank argument"
        if group:
            return group.rank, group.size, "the process group"
        # A child inherits its parent's rank variable, as with mp.spawn under srun.
        if is_child() and not (detected and _was_set_here(detected.variable)):
            return None, None, "a multiprocessing child, which waits for its process group"
        if detected:
            return detected.rank, detected.world_size, f"{detected.launcher}, by {detected.variable}"
        if launchers.has_local_rank(os.environ):
            return None, None, "only LOCAL_RANK is set, so the process group has to tell"
        return 0, 1, "no launcher"

    def _adopt(self, group: ProcessGroup) -> None:
        # An outer launcher's variable may have given the node's number, so the group corrects a guess. It
        # cannot once the rank is in use: as rank 0, which has a run, or for a slot in the store.
        may_correct = self._is_guessed and self.rank and group.rank and not self.has_store_without_group
        # The order matters, since other threads act on the rank, and then on the group.
        self.world_size = group.size
        if self.rank is None or may_correct:
            self.rank = group.rank
        self._rendezvous_address = self._address_of(group)
        self.group = group

    def _address_of(self, group: ProcessGroup) -> Address | None:
        return rendezvous.address_of(group) if self._follows_rendezvous else None

    def _look_for_rendezvous(self) -> None:
        """Adopts the store of a rendezvous that keeps this process waiting, if that has the same rank."""
        if self.world_size == 1 or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + timeouts.STORE_RENDEZVOUS
        found = rendezvous.in_progress()
        has_lasted = found == self._last_rendezvous
        self._last_rendezvous = found
        if not (found and has_lasted) or self.group:
            return
        if self.rank in (None, found.rank) and self.world_size in (None, found.size):
            self.world_size = found.size
            self.rank = found.rank
            self._rendezvous_address = found.address

    def _default_group(self) -> ProcessGroup | None:
        if self._ignored_group is not None and _torchs_group() is self._ignored_group:
            return None
        group = default_group()
        if group and not self._keeps_store:
            return dataclasses.replace(group, store=None)
        return group


def _torchs_group() -> object:
    """Returns torch's own object for the default group, or None."""
    return getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)


def _note_fork() -> None:
    global _group_at_fork
    _group_at_fork = _torchs_group()


os.register_at_fork(after_in_child=_note_fork)


def _own_agent() -> Address | None:
    """Returns the address of torchrun's store, if this process is the worker that torchrun started.

    A program that a tracked worker starts inherits its rank, and must not take over its slot. So the first
    process with a tracker leaves its id in a variable.
    """
    agent = launchers.agent_address(os.environ)
    process_id = str(os.getpid())
    if agent and os.environ.setdefault("_RANKTRACK_WORKER", process_id) == process_id:
        return agent
    return None


def _was_set_here(variable: str) -> bool:
    """Returns whether this process has changed a variable since it was started."""
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process().environ().get(variable) != os.environ.get(variable)
    return False
