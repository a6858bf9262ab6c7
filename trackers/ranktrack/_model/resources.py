"""What a rank reports about its use of memory and disks and about its GPU's health, and how that is told.

`Usage` is also stored, in ranks.json, so the order of the fields of the structs in it is part of the format.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from ranktrack._model.entries import Tagged
from ranktrack._model.text import cut, printable

if TYPE_CHECKING:
    from ranktrack._model.evidence import RankState

GPU_FAULT = "gpu_fault"
"""The key of a finding about a GPU that is lost or reports errors. Other keys are those of `Gauge`s."""

_NAMES = {
    "host_memory": "host memory",
    "address_space": "address space (ulimit -v)",
    "gpu_memory": "GPU memory",
    "shared_memory": "shared memory (/dev/shm)",
    "disk": "space on",
    "inodes": "room for files (inodes) on",
}
KINDS_OF_REASON = {
    "host_memory": ("host_memory", "address_space"),
    "gpu_memory": ("gpu_memory",),
    "disk_full": ("disk", "inodes", "shared_memory"),
}
_MOST_HOLDERS = 3


class Rise(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A quantity has grown by `amount` in the last `seconds`."""

    amount: int
    seconds: float


class Shortage(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Says that a resource will run out, by the rule in `growth.py`."""

    rise: Rise
    seconds_left: float
    share: float
    """This part of the rise is the reporting rank's own."""


class Gauge(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """How full one resource is, in bytes or in inodes."""

    key: str
    """It is one of `_NAMES`. For a disk and its inodes, a colon and the mount point follow."""
    used: int
    limit: int
    own: int = 0
    """The rank itself holds this much: with its workers, in its tensors, or in the files that it has open."""
    rise: Rise | None = None
    own_rise: Rise | None = None
    shortage: Shortage | None = None

    @property
    def kind(self) -> str:
        return self.key.partition(":")[0]

    @property
    def name(self) -> str:
        """Names the resource for a person, as in "space on /scratch"."""
        mount = printable(cut(self.key.partition(":")[2], 100)).replace("\n", " ")
        return f"{_NAMES.get(self.kind, self.kind)} {mount}".strip()

    @property
    def fullness(self) -> float:
        return self.used / max(self.limit, 1)

    def amount(self, number: float) -> str:
        return f"{number:,.0f} files" if self.kind == "inodes" else size(number)


class GpuFault(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """What one GPU has reported since the job began."""

    uuid: str
    index: int
    text: str
    """It completes a sentence about the GPU, as in "is lost"."""


class Usage(Tagged, frozen=True, kw_only=True, omit_defaults=True):
    """One rank's latest reading."""

    time: float = 0.0
    gauges: tuple[Gauge, ...] = ()
    gpu: str | None = None
    """This is the UUID of the GPU on which the rank has most memory."""
    faults: tuple[GpuFault, ...] = ()
    """The rank that leads a node also reports the other ranks' GPUs, since a fault may kill their ranks."""
    hardware: dict[str, float] = msgspec.field(default_factory=dict)
    """This is the latest sample of the node, or of a GPU that only this rank sees, as under `system/`."""

    def gauge(self, key: str) -> Gauge | None:
        return next((gauge for gauge in self.gauges if gauge.key == key), None)


def size(number: float) -> str:
    """Returns a number of bytes as in "1.5 GiB"."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if number >= scale:
            return f"{number / scale:.{1 if number < 10 * scale else 0}f} {unit}"
    return f"{number:.0f} B"


def period(seconds: float) -> str:
    """Returns a rough length of time, from "1 s" to "12 days"."""
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def who_used(reason: str | None, rank: int, states: Sequence[RankState], died_at: float) -> list[str]:
    """Says how full the resource was of which a rank died, who held it, and since when they grew.

    It returns a few lines, or none for another reason or without a reading. Of several disks it takes the
    fullest on the rank's host.
    """
    dead = next((state for state in states if state.rank == rank), None)
    if not dead:
        return []
    own_gpu = dead.usage.gpu if dead.usage else None
    readings = [
        (state.rank, state.usage.time, gauge)
        for state in states
        if state.usage and state.host == dead.host and (reason != "gpu_memory" or state.usage.gpu == own_gpu)
        for gauge in state.usage.gauges
        if gauge.kind in KINDS_OF_REASON.get(reason or "", ())
    ]
    # The ranks of one host may have limits of their own, and the others' later readings lack the dead rank.
    of_dead = [reading for reading in readings if reading[0] == rank and reason != "disk_full"]
    if not readings:
        return []
    _, read_at, fullest = max(of_dead or readings, key=lambda reading: reading[2].fullness)
    when = f"{period(died_at - read_at)} before" if read_at < died_at - 1 else "at the end"
    fill = f"{fullest.amount(fullest.used)} of {fullest.amount(fullest.limit)}"
    lines = [f"{fullest.name}: {fill} in use {when}{_risen(fullest, fullest.rise)}"]

    holders = [(holder, gauge) for holder, _, gauge in readings if gauge.key == fullest.key and gauge.own]
    holders.sort(key=lambda holder: -holder[1].own)
    for holder, gauge in holders[:_MOST_HOLDERS]:
        lines.append(f"rank {holder} held {gauge.amount(gauge.own)}{_risen(gauge, gauge.own_rise)}")
    if len(holders) > _MOST_HOLDERS:
        most = fullest.amount(holders[_MOST_HOLDERS][1].own)
        lines.append(f"no other rank on its host held more than {most}")
    return lines


def _risen(gauge: Gauge, rise: Rise | None) -> str:
    return f", after growing by {gauge.amount(rise.amount)} in {period(rise.seconds)}" if rise else ""
