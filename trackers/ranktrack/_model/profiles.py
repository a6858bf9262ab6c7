"""The evidence about where a rank's time goes, from which stragglers are found.

A `Profile` is part of each heartbeat, and so is also stored in ranks.json. The order of its fields, and of
those of the structs in it, is part of the run folder's format.
"""

from __future__ import annotations

import msgspec

from ranktrack._model.entries import Tagged

RECURRING_PAUSES = 3
"""From this many pauses in one profile on, they count as a pattern and not as a single event."""


class PhaseTotal(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The sum of all the times that a rank has been in one phase."""

    seconds: float
    count: int
    is_device_time: bool
    has_collectives: bool
    """If the phase has collectives, its time includes the waiting for other ranks."""


class BusyShare(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The share of some time in which a rank was working, and from how many samples that is known."""

    share: float
    samples: float


class Profile(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Where a rank's time has gone, over `seconds`. A pause is an unusually long time without progress."""

    seconds: float
    busy: BusyShare
    steady: BusyShare
    """This is like `busy`, but leaves out the pauses."""
    pauses: int
    code_lines: dict[str, float]
    """These are the lines in which the rank worked most, each with its share of the time."""
    waits_in: str | None
    """This is the line in which the rank waited most."""
    phases: dict[str, PhaseTotal]


class DetailedProfile(Tagged, frozen=True):
    """The answer to the `ProfileRequest` with the same `number`."""

    number: int
    profile: Profile
    gradient_group: str | None
    """In a pipeline, this is the group in which the rank reduces gradients. Its ranks run the same stage."""
    throttled: str | None
    """If the rank's GPU is slowed down, this says why."""


class ProfileRequest(Tagged, frozen=True):
    """Asks each rank to sample faster for `seconds`, and then to send a `DetailedProfile`."""

    number: int
    seconds: float
    wants_group: bool
