"""The evidence about where a rank's time goes, from which stragglers and slowdowns are found.

A `Profile` and a `Spending` are part of each heartbeat, and so are also stored in ranks.json. The order of
their fields, and of those of the structs in them, is part of the run folder's format.
"""

from __future__ import annotations

from typing import Literal

import msgspec

from ranktrack._model.entries import Tagged

Measure = Literal["thread", "gpu", "queue", "host"]
"""This says how a rank knows when it waits for other ranks.

- "thread": It has no GPU group, and waits while its thread is blocked by a collective or a send.
- "gpu": It waits while its GPU is in a collective or a send, whatever its host does.
- "queue": NCCL does not show what the GPU has started, so it counts as waiting while anything is queued.
- "host": No collective is counted, as under CUDA graphs, so any wait for its GPU counts.
"""
PauseCause = Literal["code", "gc", "gil"]
"""With "gil" the thread held the GIL. Beside a GPU, it may have been waiting for that."""

GPU = "gpu"
COMMUNICATION = "communication"
GPU_OR_COMMUNICATION = "gpu or communication"
"""A *place* is one of these three things that a thread can wait for, or else the line in which it works."""
PROFILE_SECONDS = 30.0
"""A heartbeat's profile covers this many seconds."""
STRETCH_SECONDS = 1.0
"""Steps are timed in stretches, each of which ends with the first step after this many seconds."""


class PhaseTotal(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The sum of all the times that a rank has been in one phase."""

    seconds: float
    count: int
    is_device_time: bool


class BusyShare(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The share of some time in which a rank waited for no other, and from how many samples that is known."""

    share: float
    samples: float


class HeldPauses(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The commonest kind of the pauses of the last minutes in which a rank had more to do than in a step."""

    count: int
    seconds: float
    """This is the extra work in a typical one."""
    share: float
    """They take this share of the time. It is 0 unless they keep coming back."""
    is_regular: bool
    where: str
    cause: PauseCause

    @property
    def kind(self) -> str:
        return kind_of_pause(self.where, self.cause)


class Profile(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Where a rank's time has gone, over `seconds`. A pause is an unusually long time without progress."""

    seconds: float
    busy: BusyShare
    steady: BusyShare
    """This is like `busy`, but leaves out the pauses."""
    pauses: int
    code_lines: dict[str, float]
    """These are the lines in which the rank's thread worked most, each with its share of the time."""
    waits_in: str | None
    """This is the line in which the thread waited most, for other ranks or for its GPU."""
    phases: dict[str, PhaseTotal]
    pace: float | None = None
    """The rank has got through this many collectives a second in the last few seconds."""
    held: HeldPauses | None = None


class Spending(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Where a rank's last few seconds have gone."""

    milliseconds: int
    places: dict[str, int]
    """This has the milliseconds in each of the largest places."""
    collectives: int
    """The rank got through so many in that time. On a GPU, only those that have completed count."""
    marks: tuple[tuple[int, float], ...]
    """These are the logged steps that ended the latest stretches, each with the rank's monotonic time."""


class GroupUse(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """What a rank did in one process group during a `ProfileRequest`."""

    first: int
    last: int
    """These are the numbers of the operations that it was at, at the beginning and at the end."""
    carries: Literal["collectives", "sends", "both"]
    work: dict[int, float] | None
    """This has the seconds that it worked at each number. Only the job's first few ranks send it."""

    @property
    def operations(self) -> int:
        return abs(self.last - self.first)


class GpuClock(msgspec.Struct, frozen=True, gc=False, array_like=True):
    megahertz: int
    reasons: str
    """This phrase says what NVML gives as holding the clock down, if anything."""


class DetailedProfile(Tagged, frozen=True):
    """The answer to the `ProfileRequest` with the same `number`. All shares are of the time."""

    number: int
    profile: Profile
    measure: Measure
    slices: tuple[float | None, ...]
    """This is the busy share in each of some equal parts of the time, or None in a long pause."""
    working: float
    """For this share the thread worked, in any line."""
    in_collectives: float
    """For this share the rank waited in collectives, as opposed to sends and receives."""
    drained: float
    """For this share no collective was queued on its GPU."""
    collecting: float
    """For this share Python collected garbage."""
    functions: tuple[str, ...]
    """These functions were on the thread's stack, as `function_of` names them."""
    groups: dict[str, GroupUse]
    clock: GpuClock | None = None
    without_core: float = 0.0
    """For this share the process's Python threads were ready to run and had no core, added over them."""


class ProfileRequest(Tagged, frozen=True):
    """Asks each rank to sample faster for `seconds`, and then to send a `DetailedProfile`."""

    number: int
    seconds: float


def function_of(where: str) -> str:
    """Turns "data.py:41 in read_shard" into "data.py read_shard"."""
    return f"{where.partition(':')[0]} {where.rpartition(' in ')[2]}"


def kind_of_pause(where: str, cause: PauseCause) -> str:
    """Returns what is equal for pauses of one kind. A garbage collection can strike in any function."""
    return function_of(where) if cause == "code" else cause
