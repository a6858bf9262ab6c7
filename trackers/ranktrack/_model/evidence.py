"""The messages and requests of diagnosis.

There are three groups. *Evidence* tells rank 0 where a rank is and where its time goes. *Evidence requests*
go from rank 0 to the ranks, and ask for more of it. *Consistency reports* describe things that should be
equal on all ranks.

`RankState` and the structs in it are also stored, in ranks.json. Their tags and the encoded names and order
of their fields are part of the run folder's format.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import msgspec

from ranktrack._model.entries import CauseEntry, Tagged
from ranktrack._model.profiles import DetailedProfile, Profile, ProfileRequest, Spending
from ranktrack._model.records import FindingKind
from ranktrack._model.resources import Usage
from ranktrack._model.training import OptimizerSteps

PART_BYTES = 2
"""A module's fingerprint has this many bytes for each parameter, enough to point at one that differs."""

ProcessId = tuple[str | None, int]
"""A process is named by the space in which process ids are unique, if that is known, and by its id."""
Activity = Literal["working", "communicating", "synchronizing"]
"""A thread that is "synchronizing", in a backward pass or with a GPU, may be waiting for other ranks."""
Members = tuple[tuple[int, int, int], ...]
"""A group's ranks are given as the arguments of `range`s, so that a huge group takes few bytes."""


class Location(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The line of code that a training thread is in, and what it does there."""

    where: str
    """This is the innermost frame of the user's own code, as in "data.py:41 in read_shard"."""
    stack: str
    """It has a line for each of the user's frames and for the library call in them, the innermost first."""
    activity: Activity
    call: str | None = None
    """This is the blocking function of torch.distributed that the thread is in, such as "barrier"."""
    detail: str | None = None
    """This phrase says more about `where`, such as that it is in a loader's worker."""
    is_on_host: bool = False
    """This is true only if the thread was seen to be held up by something else than a GPU or other ranks."""
    awaits_work: bool = False
    """This is true if an idle thread sleeps, or waits for a queue, a socket, a pipe, an event or a child."""


class CollectiveCall(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """One call of a collective, as torch's flight recorder describes it."""

    operation: str
    number: int
    """The collectives of each process group are numbered from 1."""
    group: str
    sizes: str

    @property
    def label(self) -> str:
        """Names the call for a person, as in "all_reduce #9120"."""
        return f"{self.operation} #{self.number}"


class GroupCounts(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """How far one rank has come in one process group. A field that is None is not known."""

    name: str
    members: Members
    on_gpu: bool = False
    queued: int = 0
    """The rank has queued this many collectives. Sends and receives do not count."""
    completed: int | None = 0
    is_pending: bool | None = False
    """This is true if a collective has been queued and has not completed; or on a GPU, a send or receive."""
    has_started: bool | None = None
    """This is false if the rank's GPU has yet to reach the oldest pending operation."""
    has_sends: bool = False
    operation: str = "collective"
    sizes: str = ""
    """These two describe the oldest pending collective, or else the latest, as far as that is known."""

    @property
    def key(self) -> tuple[str, bool, Members]:
        """Returns what is equal on all ranks of the group, and for no other group."""
        return self.name, self.on_gpu, self.members

    @property
    def ranks(self) -> Iterator[int]:
        return (rank for bounds in self.members for rank in range(*bounds))

    @property
    def call(self) -> CollectiveCall:
        """Returns the oldest pending collective if that is known, or else the latest."""
        number = self.completed + 1 if self.is_pending and self.completed is not None else self.queued
        return CollectiveCall(self.operation, number, self.name, self.sizes)


def pack_ranks(ranks: Iterable[int]) -> Members:
    """Returns a range for each run of evenly spaced ranks. A group of a mesh has only one."""
    runs: list[range] = []
    for rank in sorted(ranks):
        last = runs[-1] if runs else range(0)
        if len(last) == 1:
            runs[-1] = range(last.start, rank + 1, rank - last.start)
        elif last and rank == last[-1] + last.step:
            runs[-1] = range(last.start, rank + 1, last.step)
        else:
            runs.append(range(rank, rank + 1))
    return tuple((run.start, run.stop, run.step) for run in runs)


class Heartbeat(Tagged, tag="Pulse", frozen=True, kw_only=True, omit_defaults=True):
    """What each rank sends about once a second. `evidence/sampling.py` says what *progress* is."""

    location: Location
    idle: float
    """This many seconds have passed since the rank's last progress."""
    usual_gap: float | None = None
    """This is the usual time from one progress to the next. It is None until the rank has made some."""
    step: int | None = None
    step_seconds: float | None = None
    is_idle: bool = False
    """This is true if `idle` is unusually long. The rank's latest `CollectiveCounts` then still hold."""
    is_waiting: bool = False
    """This is true if the rank waits for other ranks, as far as it can tell."""
    collective: CollectiveCall | None = None
    """It is set only once the rank has been in that collective for an unusually long time."""
    profile: Profile | None = None
    spending: Spending | None = None
    is_pipelined: bool = False
    has_sends: bool = False
    """This is true if the rank has been seen to send or receive. torch does not count with whom."""
    still: float = 0.0
    """The rank has shown no sign of work for this many seconds. That is measured only for `abort_on`."""


class Beacon(Tagged, frozen=True):
    """What another process on the same node needs in order to inspect a rank that does not answer."""

    process: ProcessId
    descriptor: int | None
    """This open file holds the time of the rank's last sign of life, and receives its stacks."""
    observer_thread: int
    """This is the kernel's id of the one thread that may be signalled."""
    training_thread: int
    """This is Python's id of the thread whose stack is wanted."""
    started: float = 0.0
    """The process began at this time, which tells it from a later one with the same id."""


class Inspection(Tagged, frozen=True):
    """What a neighbour on its node has seen of the rank `of`, which does not answer."""

    of: int
    state: Literal["dead", "stopped", "blocked", "well"]
    """A "blocked" process runs, but one of its threads holds the GIL. A "well" one is only cut off."""
    location: Location | None = None


class CollectiveCounts(Tagged, frozen=True):
    """How far a rank has come in its groups. It is sent while it is idle, at the end, and on request."""

    groups: tuple[GroupCounts, ...]
    """The group of gloo's latest collective comes last."""
    has_left: bool = False
    """This is true if the rank can make no more collectives: it is exiting or destroying its groups."""
    uses_graphs: bool = False
    """If so, its GPU may be waiting in a collective that a CUDA graph replays, which torch does not count."""

    @property
    def has_gpu(self) -> bool:
        return any(group.on_gpu for group in self.groups)

    @property
    def may_hide_waits(self) -> bool:
        """Returns whether the GPU may be waiting for other ranks although nothing is seen to be pending."""
        return self.uses_graphs or any(group.is_pending is None for group in self.groups)

    @property
    def is_stuck_on_gpu(self) -> bool:
        """Returns whether operations are pending, and the GPU is known to have reached none of them."""
        starts = {group.has_started for group in self.groups if group.is_pending is not False}
        return starts == {False}


class AbortOn(Tagged, frozen=True):
    """Tells rank 0 which kinds of finding end the job, and after how many seconds."""

    limits: dict[FindingKind, float]


Evidence = (
    Heartbeat | DetailedProfile | Beacon | Inspection | CollectiveCounts | OptimizerSteps | Usage | AbortOn
)


class InspectRequest(Tagged, frozen=True):
    """Asks the rank `by` for an `Inspection` of the rank `of`."""

    by: int
    of: int
    beacon: Beacon


class WatchdogRequest(Tagged, frozen=True):
    """Asks the other ranks to report a stall if rank 0 freezes. It describes rank 0 and its run."""

    folder: bytes
    host: str
    beacon: Beacon


class CollectiveCountsRequest(Tagged, frozen=True):
    """Asks each rank that waits in a collective, or has left its groups, for its `CollectiveCounts`."""


class AbortRequest(Tagged, frozen=True):
    """Asks every rank to end, because of `abort_on`."""

    cause: CauseEntry
    frozen: list[Beacon]
    """These ranks will not hear of it, so their neighbours must kill them."""
    speaker: int = 0
    """This rank has decided it, and says so."""


EvidenceRequest = ProfileRequest | InspectRequest | WatchdogRequest | CollectiveCountsRequest | AbortRequest


class RankState(msgspec.Struct, gc=False, omit_defaults=True):
    """All that rank 0 knows of one rank."""

    rank: int
    host: str
    heartbeat: Heartbeat | None = msgspec.field(default=None, name="pulse")
    """Only the latest is kept, since each rank does its own counting."""
    silence: float = 0.0
    """This many seconds have passed since any message came from the rank."""
    is_silent: bool = False
    inspection: Inspection | None = None
    ending: Literal["finished", "failed", "killed"] | None = None
    distance: tuple[str, float] | None = None
    """This is the key in which the rank is furthest from the median, and by what share of the median."""
    usage: Usage | None = None

    @property
    def location(self) -> Location | None:
        """Returns where the rank is, if that is known. A silent rank has left its last known location."""
        seen = self.inspection if self.is_silent else self.heartbeat
        return seen.location if seen else None

    @property
    def profile(self) -> Profile | None:
        return self.heartbeat.profile if self.heartbeat else None

    @property
    def idle_seconds(self) -> float:
        """Returns the time since the rank's last progress. A silent rank is taken to have made none."""
        idle = self.heartbeat.idle if self.heartbeat else 0
        return idle + self.silence if self.is_silent else idle

    @property
    def is_waiting(self) -> bool:
        """Returns whether the rank is known to be waiting for other ranks."""
        return self.heartbeat is not None and self.heartbeat.is_waiting and not self.is_silent


CallId = tuple[int, int, int]
"""A call of `check_same` is named by its key's lap, its step, and the number of earlier calls at that step.

The lap is how often the key's steps have gone back. Calls with equal ids on different ranks are compared.
"""
ParamChange = tuple[str, int]
"""A value of a param is named by the param's name, and by how often the rank had changed it before."""


class Fingerprint(Tagged, frozen=True):
    """What one rank passed to one call of `check_same`."""

    key: str
    call_id: CallId
    value: str
    """This is a number in full, or else says what kind of thing was passed. It is compared, and shown."""
    digest: bytes = b""
    parts: bytes = b""
    """For a module, this has `PART_BYTES` for each parameter."""
    names: tuple[str, ...] = ()
    """Only rank 0 sends the names of the parameters."""
    time: float = 0.0
    replicas: int = 0
    """So many ranks hold a copy of the module, if ranktrack took the fingerprint by itself."""
    is_last: bool = False
    """If so, that was when the training was over."""


class Versions(Tagged, frozen=True):
    """The versions of a rank's Python and packages, and its commit. Later ones add what has changed."""

    values: dict[str, str]


class ParamValues(Tagged, frozen=True):
    """The params that a rank has set or changed, packed so that rank 0 needs no object for each value."""

    changes: bytes
    """This is a compressed list of `ParamChange`. It is equal on ranks that have set the same params."""
    values: str
    """This has one line for each change."""

    @classmethod
    def of(cls, values: Mapping[ParamChange, str]) -> ParamValues:
        changes = zlib.compress(msgspec.msgpack.encode(list(values)))
        return cls(changes, "\n".join(values.values()))

    def unpack_changes(self) -> list[ParamChange]:
        return msgspec.msgpack.decode(zlib.decompress(self.changes), type=list[ParamChange])


ConsistencyReport = Fingerprint | Versions | ParamValues
