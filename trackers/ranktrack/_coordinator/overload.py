"""Notices when the ranks log more than rank 0 gets through."""

from __future__ import annotations

import math
from collections.abc import Callable

BEHIND = 3.0
"""A batch that has waited this long on its rank shows a backlog."""
WARN_AFTER = 3.0  # the backlog after an outage is usually gone sooner
_BETWEEN_BATCHES = 2.0


class Overload:
    """Knows whether rank 0 is behind, and warns if it stays so. Only the coordinator's thread calls it."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._began, self._last_seen = math.inf, -math.inf

    def update(self, delay: float, now: float) -> bool:
        """`delay` is how long the latest batches had waited. Returns whether there is a backlog."""
        if delay > BEHIND:
            self._began, self._last_seen = min(self._began, now), now
            if now - self._began > WARN_AFTER:
                self._warn(
                    f"more is logged than rank 0 can keep up with. It is {delay:.0f} s behind, which a kill "
                    "would lose: log fewer keys, or less often",
                    "behind",
                )
        elif now - self._last_seen > _BETWEEN_BATCHES:
            self._began = math.inf
        return self._began <= now
