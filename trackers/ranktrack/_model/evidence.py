"""What each rank tells rank 0 about where it is and where its time goes."""

from __future__ import annotations

import msgspec


class PhaseTotal(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Of all the times that a rank has been in a phase."""

    seconds: float
    count: int
    is_device_time: bool
    has_collectives: bool
    """If so, it includes waiting for other ranks."""
