"""What a continued run holds already, for a W&B script that reads it back."""

from __future__ import annotations

from typing import Any

import msgspec


class Earlier(msgspec.Struct, frozen=True, kw_only=True):
    """Keys have W&B's names. What a rewind abandons, or a fork leaves behind, does not count."""

    run_id: str
    name: str | None
    tags: list[str]
    notes: str | None
    next_step: int
    config: dict[str, Any]
    """Nested, as the script had it."""
    last: dict[str, Any]
    """Each metric's last value."""
    lowest: dict[str, float]
    highest: dict[str, float]
    annotated: dict[str, Any]
    """The summary values that the script has set."""
    artifacts: list[str]
    kept: dict[str, Any] = {}
    """What the tap last gave to `WandbSource.keep`."""
