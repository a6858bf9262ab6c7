"""What a rank reports about its use of memory and disks, and about its GPU's health."""

from __future__ import annotations

from ranktrack._model.entries import Tagged


class Usage(Tagged, frozen=True, kw_only=True, omit_defaults=True):
    """One rank's latest reading. It is also stored, in ranks.json."""
