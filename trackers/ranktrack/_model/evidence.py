"""What each rank tells rank 0 about where it is and where its time goes.

`RankState` and the structs in it are also stored, in ranks.json: their fields are part of the format.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Literal

import msgspec

from ranktrack._model.entries import Tagged

ProcessId = tuple[str | None, int]
"""A name for the space in which process ids are unique, if it is known, and the id."""


class PhaseTotal(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Of all the times that a rank has been in a phase."""

    seconds: float
    count: int
    is_device_time: bool
    has_collectives: bool
    """If so, it includes waiting for other ranks."""


class Location(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Where a training thread is."""

    place: str
    """The innermost frame of the user's own code, as in "data.py:41 in read_shard"."""
    stack: str
    """A line for each of the user's frames, and for the library call in them, the innermost first."""
    activity: Literal["working", "communicating", "synchronizing"]
    """A thread that is "synchronizing", in a backward pass or with a GPU, may be waiting for other ranks."""


class CollectiveCall(msgspec.Struct, frozen=True, gc=False, array_like=True):
    operation: str
    number: int
    group: str
    sizes: str


class BusyShare(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The share of some time in which a rank was working, and from how many samples that is known."""

    share: float
    samples: float


class Profile(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Where a rank's time has gone, over `seconds`."""

    seconds: float
    busy: BusyShare
    steady: BusyShare
    """Without the `pauses`, the stretches with no progress that are far longer than usual."""
    pauses: int
    places: dict[str, float]
    """The places where it worked most, with their shares of the time."""
    waits_in: str | None
    phases: dict[str, PhaseTotal]


class Heartbeat(Tagged, tag="Pulse", frozen=True, kw_only=True, omit_defaults=True):
    """Each rank sends one about every second. Progress is a call that logs, or a collective."""

    location: Location
    idle: float
    """Seconds since its last progress."""
    usual_gap: float | None = None
    """The usual time from one progress to the next. None until it has made some."""
    step: int | None = None
    step_seconds: float | None = None
    is_waiting: bool = False
    """Whether it waits for other ranks, as far as it can tell."""
    collective: CollectiveCall | None = None
    """The one that it has long been in."""
    profile: Profile | None = None
    is_pipelined: bool = False


class DetailedProfile(Tagged, frozen=True):
    """The answer to a `ProfileRequest`."""

    look: int
    profile: Profile
    gradient_group: str | None
    """In a pipeline: the group in which it reduces gradients, whose ranks all run the same stage."""
    throttled: str | None
    """Why its GPU is slowed down, if it is."""


class Beacon(Tagged, frozen=True):
    """How another process on its node can look into a rank that does not answer."""

    process: ProcessId
    descriptor: int | None
    """Of the file that has its heartbeat, and that gets its stacks."""
    observer_thread: int
    """The kernel's id of the thread that may be signalled."""
    training_thread: int
    """Python's id."""


class Inspection(Tagged, frozen=True):
    """What a neighbour has seen of the rank `of`, which does not answer."""

    of: int
    state: Literal["dead", "stopped", "blocked", "well"]
    """A "blocked" one runs, but none of its Python threads get a turn. A "well" one is only cut off."""
    location: Location | None = None


class CollectiveCounts(Tagged, frozen=True):
    """How far a rank has come in its process groups. It is sent at the end, and on request."""

    begun: dict[str, int]
    """The number of its latest collective in each group, by the group's name."""
    latest: CollectiveCall | None
    pending: CollectiveCall | None
    has_left: bool
    """Whether it can make no more, since its process is exiting or has destroyed its groups."""


Evidence = Heartbeat | DetailedProfile | Beacon | Inspection | CollectiveCounts


class ProfileRequest(Tagged, frozen=True):
    """Asks each rank to take many samples for a while."""

    look: int
    seconds: float
    wants_group: bool


class InspectRequest(Tagged, frozen=True):
    """Asks the rank `by` for an `Inspection`."""

    by: int
    of: int
    beacon: Beacon


class WatchdogRequest(Tagged, frozen=True):
    """Asks rank 1 to speak up if rank 0 freezes."""

    folder: bytes
    host: str
    beacon: Beacon


class CollectiveCountsRequest(Tagged, frozen=True):
    """Asks each rank that waits in a collective, or has left its groups, for its `CollectiveCounts`."""


EvidenceRequest = ProfileRequest | InspectRequest | WatchdogRequest | CollectiveCountsRequest


class RankState(msgspec.Struct, gc=False, omit_defaults=True):
    """All that rank 0 knows of a rank."""

    rank: int
    host: str
    pulse: Heartbeat | None = None
    silence: float = 0.0
    """Seconds since anything came from it."""
    is_silent: bool = False
    inspection: Inspection | None = None
    ending: Literal["finished", "failed", "killed"] | None = None
    distance: tuple[str, float] | None = None
    """The key in which it is furthest from the median, and by what share of the median."""

    @property
    def location(self) -> Location | None:
        """Where it is, if that is known. A silent rank's last pulse does not tell."""
        source = self.inspection if self.is_silent else self.pulse
        return source.location if source else None


# MERGED from claims: What a rank tells rank 0 about things that should be equal on all ranks.


PART_BYTES = 2

CallId = tuple[int, int, int]
"""Which call of a key it is: how often its steps have gone back, the step, and the calls before at it."""
ParamChange = tuple[str, int]
"""A param's name, and how often the rank had changed it before."""


class Fingerprint(Tagged, frozen=True):
    """One call of `check_same`."""

    key: str
    position: CallId
    value: str
    """A number in full, or else what kind of thing it is. It is compared, and shown."""
    digest: bytes = b""
    parts: bytes = b""
    """For a module, `PART_BYTES` for each parameter."""
    names: tuple[str, ...] = ()
    """The parameters' names, from rank 0 alone."""
    time: float = 0.0
    """Of the call."""


class Versions(Tagged, frozen=True):
    """Each rank sends one."""

    values: dict[str, str]


class ParamValues(Tagged, frozen=True):
    """Packed, so that rank 0 needs no object for each value of each rank."""

    settings: bytes
    values: str
    """A line for each."""

    @classmethod
    def of(cls, values: Mapping[ParamChange, str]) -> ParamValues:
        return cls(zlib.compress(msgspec.msgpack.encode(list(values))), "\n".join(values.values()))

    def unpack_settings(self) -> list[ParamChange]:
        return msgspec.msgpack.decode(zlib.decompress(self.settings), type=list[ParamChange])


ConsistencyReport = Fingerprint | Versions | ParamValues


RECURRING_PAUSES = 3
"""With this many pauses in one profile, they count as a pattern."""
