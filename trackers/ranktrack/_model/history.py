"""The rules of a run's history: what a rewind abandons, and how a fork is asked for."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from ranktrack._model.entries import AtStep, HistogramEntry
from ranktrack._model.records import Status, TrackerError


class Cut(NamedTuple):
    """What was logged beyond `step`, and before the time `before`, is abandoned."""

    step: int
    before: float = sys.float_info.max  # the index is JSON, which has no infinity
    before_on_ranks: tuple[tuple[int, float], ...] = ()
    """As in `RewindEntry`."""

    def abandons(self, entry: AtStep) -> bool:
        before = self.before
        if not isinstance(entry, HistogramEntry):
            before = dict(self.before_on_ranks).get(entry.rank, before)
        return (entry.step or 0) > self.step and entry.time < before


class Attempt(msgspec.Struct):
    """One start of a run. Times are seconds since the Unix epoch."""

    began: float
    ended: float
    """The time of its latest entry, so far."""
    is_inherited: bool = False
    """Whether a fork has it from its parent."""
    status: Status | None = None
    """None while it is live, or if its writer died."""
    kept_to: int | None = None
    """What it logged beyond this step is abandoned: the lowest step that a later attempt has rewound to."""
    cuts_of_keys: dict[str, list[Cut]] = {}
    """For the stored keys whose source was rewound alone."""
    format: int = 0

    def cuts(self, key: str) -> list[Cut]:
        own = self.cuts_of_keys.get(key, [])
        return own if self.kept_to is None else [*own, Cut(self.kept_to)]

    def abandons(self, entry: AtStep) -> bool:
        return any(cut.abandons(entry) for cut in self.cuts(entry.key))

    def rewind(self, cut: Cut, keys: Iterable[str] | None) -> None:
        """Without `keys`, all go back."""
        if keys is None:
            self.kept_to = cut.step if self.kept_to is None else min(self.kept_to, cut.step)
        for key in keys or ():
            self.cuts_of_keys.setdefault(key, []).append(cut)


class Fork(NamedTuple):
    run: str
    """As on the command line."""
    step: int

    @classmethod
    def parse(cls, given: object, source: str) -> Fork:
        match = isinstance(given, str) and re.fullmatch(r"(.+)@\s*(-?\d{1,16})", given.strip())
        if not match:
            raise TrackerError(
                f"{source}={given!r} must be RUN@STEP, as in 'baseline@1000', where RUN is an id, "
                "a name or a folder"
            )
        return cls(match[1].strip(), int(match[2]))

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"
