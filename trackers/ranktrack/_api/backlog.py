"""Bounds the rows, histograms and media that wait on a rank, so that they never crowd out its metrics."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

from ranktrack._runtime import Warnings, wait_until
from ranktrack._transport.outbox import Outbox

MAX_BYTES = 100 << 20
"""Below the 128 MiB at which an outbox drops metrics."""
MAX_HISTOGRAM_BYTES = 1 << 30
"""For the histograms that wait for the worker or a GPU. They shrink a hundredfold before they travel."""


_STUCK_AFTER = 5.0
_QUIET_WAIT = 1.0
"""Seconds that callers may wait in all before they are told."""


class Backlog:
    """Owns the sizes of what waits for the worker, and counts what is dropped. Any thread may call it.

    While it is full, whoever logs more waits for it to shrink. Only if it is stuck is anything dropped.
    """

    def __init__(self, outbox: Callable[[], Outbox], warn: Warnings) -> None:
        self.records = Waiting()
        self.histograms = Waiting()
        self._outbox = outbox
        self._warn = warn
        self._dropped: Counter[str] = Counter()
        self._waited = 0.0
        self._stuck_at: tuple[int, ...] | None = None

    def wait_for_room(self) -> bool:
        """Returns whether there is any. One call of any size fits then."""
        return self._wait_until(lambda: self.records.size + self._unsent_bytes < MAX_BYTES)

    def wait_for_room_for_histogram(self) -> bool:
        return self._wait_until(
            lambda: self.histograms.size < MAX_HISTOGRAM_BYTES and self._unsent_bytes < MAX_BYTES
        )

    def drop(self, count: int, what: str) -> None:
        """`what` is as in "rows of 'samples'"."""
        self._dropped[what] += count
        self._warn(f"too much waits for rank 0, which takes none of it, so {what} are dropped")

    def report(self) -> None:
        dropped, self._dropped = self._dropped, Counter()
        if dropped:
            counts = [f"{count:,} {what}" for what, count in dropped.most_common(10)]
            rest = dropped.total() - sum(count for _, count in dropped.most_common(10))
            self._warn(f"this rank dropped {', '.join(counts + [f'{rest:,} others'] * bool(rest))} in all")

    @property
    def _unsent_bytes(self) -> int:
        return self._outbox().end - self._outbox().taken

    def _progress(self) -> tuple[int, ...]:
        return self.records.removed, self.histograms.removed, self._outbox().taken

    def _wait_until(self, has_room: Callable[[], bool]) -> bool:
        if has_room():
            return True
        began = time.monotonic()
        while not has_room() and self._progress() != self._stuck_at:
            before = self._progress()
            if not wait_until(lambda: has_room() or self._progress() != before, _STUCK_AFTER):  # noqa: B023
                self._stuck_at = before
        self._waited += time.monotonic() - began
        if self._waited > _QUIET_WAIT and self._stuck_at is None:
            self._warn(
                "rows or media are logged faster than rank 0 can take them, so the calls wait at times"
            )
        return has_room()


class Waiting:
    """The bytes of what waits. It takes no lock, since a signal handler may log too.

    Each sum has one writer. Should two of the user's threads add at the very same moment, one size is
    missed, which `remove` makes up for.
    """

    def __init__(self) -> None:
        self._added = self.removed = 0

    @property
    def size(self) -> int:
        return self._added - self.removed

    def add(self, size: int) -> None:
        self._added += size

    def remove(self, size: int) -> None:
        """For the worker's thread."""
        self.removed = min(self.removed + size, self._added)
