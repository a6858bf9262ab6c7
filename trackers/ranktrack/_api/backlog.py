"""Bounds the rows, histograms and media that wait on a rank, so that they never crowd out its metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from ranktrack._runtime import Warnings

MAX_BYTES = 100 << 20
"""Below the 128 MiB at which an outbox drops metrics."""
MAX_HISTOGRAM_BYTES = 1 << 30
"""For the histograms that wait for the worker or a GPU. They shrink a hundredfold before they travel."""


class Backlog:
    """Owns the sizes of what waits for the worker, and counts what is dropped. Any thread may call it."""

    def __init__(self, unsent_bytes: Callable[[], float], warn: Warnings) -> None:
        self.records, self.histograms = Waiting(), Waiting()
        self._unsent_bytes, self._warn = unsent_bytes, warn
        self._dropped: Counter[str] = Counter()

    @property
    def room(self) -> float:
        return MAX_BYTES - self.records.size - self._unsent_bytes()

    @property
    def has_room_for_histogram(self) -> bool:
        return self.histograms.size < MAX_HISTOGRAM_BYTES and self._unsent_bytes() < MAX_BYTES

    def drop(self, count: int, what: str) -> None:
        """`what` is as in "rows of 'samples'"."""
        self._dropped[what] += count
        self._warn(
            f"{what} are logged faster than rank 0 can take them, so some are dropped: "
            "log fewer or smaller ones, or less often"
        )

    def report(self) -> None:
        dropped, self._dropped = self._dropped, Counter()
        if dropped:
            counts = [f"{count:,} {what}" for what, count in dropped.most_common(10)]
            rest = dropped.total() - sum(count for _, count in dropped.most_common(10))
            self._warn(f"this rank dropped {', '.join(counts + [f'{rest:,} others'] * bool(rest))} in all")


class Waiting:
    """The bytes of what waits. It takes no lock, since a signal handler may log too.

    Each sum has one writer. Should two of the user's threads add at the very same moment, one size is
    missed, which `remove` makes up for.
    """

    def __init__(self) -> None:
        self._added = self._removed = 0

    @property
    def size(self) -> int:
        return self._added - self._removed

    def add(self, size: int) -> None:
        self._added += size

    def remove(self, size: int) -> None:
        """For the worker's thread."""
        self._removed = min(self._removed + size, self._added)
