"""Times the parts of a step."""

from __future__ import annotations

import contextlib

from ranktrack._model.evidence import PhaseTotal


class Phases:
    def time(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def collect(self) -> None:
        """On a user's thread, before a flush and at the end: log the times that a GPU has by now."""

    def totals(self) -> dict[str, PhaseTotal]:
        """Since the start. Any thread may ask."""
        return {}
