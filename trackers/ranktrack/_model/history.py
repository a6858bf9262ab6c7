"""Defines a run's history: its attempts, what a rewind abandons, and how a fork is asked for.

The journal is never shortened. A rewind only marks what was logged beyond a step as *abandoned*, and the
rest *survives*. `Cut.abandons` is the rule, for readers, forks and uploaders alike. `Rewind` gives the cuts
that a `RewindEntry` makes, and each `Attempt` collects those that apply to it. Only the `PointStore` takes a
shortcut, for speed: it compares steps with `Attempt.kept_to` directly.
"""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import msgspec

from ranktrack._model.entries import AtStep, HistogramEntry, RewindEntry
from ranktrack._model.records import Status, TrackerError

if TYPE_CHECKING:  # The launcher imports this module before it may load NumPy.
    from ranktrack._model.arrays import Floats, Mask
    from ranktrack._model.blocks import Ints

_ANY_TIME = sys.float_info.max
"""This stands for infinity, which the index cannot store, since it is JSON."""


class Cut(NamedTuple):
    """Abandons what was logged beyond `step`, if it was logged before the time `before`."""

    step: int
    before: float = _ANY_TIME
    before_on_ranks: tuple[tuple[int, float], ...] = ()
    """Pairs of a rank and the time that replaces `before` for its rows, files and histograms."""

    @overload
    def abandons(self, step: int, time: float, rank: int | None = None) -> bool: ...

    @overload
    def abandons(self, step: Ints, time: Floats) -> Mask: ...

    def abandons(self, step: Any, time: Any, rank: int | None = None) -> Any:
        """Returns whether what was logged at this step and time is abandoned. It also takes arrays.

        `rank` is the one whose call was made at `time`. A point has none: its time is its earliest value's.
        """
        before = self.before
        if rank is not None:
            before = dict(self.before_on_ranks).get(rank, before)
        return (step > self.step) & (time < before)

    def abandons_entry(self, entry: AtStep) -> bool:
        """Applies `abandons` to rows, a histogram or a file."""
        rank = entry.timed_by if isinstance(entry, HistogramEntry) else entry.rank
        return self.abandons(entry.step or 0, entry.time, rank)


class Rewind(NamedTuple):
    """The cuts that one `RewindEntry` makes.

    No rewind applies to system metrics and phases. Callers leave those out by `KeyNames.counts_own_steps`.
    """

    keys: frozenset[str] | None
    """The stored keys that go back, or None if all do."""
    earlier_cut: Cut
    """The cut in all attempts before the one that made the rewind."""
    own_cut: Cut | None
    """The cut in the attempt that made the rewind. Only the rewind of a single source can have one."""

    @classmethod
    def of(cls, entry: RewindEntry) -> Rewind:
        keys = None if entry.keys is None else frozenset(entry.keys)
        own_cut = None if entry.before is None else Cut(entry.step, entry.before, entry.before_on_ranks)
        return cls(keys, Cut(entry.step), own_cut)

    def cut(self, key: str, *, is_own_attempt: bool) -> Cut | None:
        """Returns the cut in a stored key, in the rewind's own attempt or else in an earlier one."""
        if self.keys is not None and key not in self.keys:
            return None
        return self.own_cut if is_own_attempt else self.earlier_cut

    def abandons(self, key: str, step: int, time: float, *, is_own_attempt: bool) -> bool:
        """Returns whether this rewind abandons a point."""
        cut = self.cut(key, is_own_attempt=is_own_attempt)
        return cut is not None and cut.abandons(step, time)

    def abandons_entry(self, entry: AtStep, *, is_own_attempt: bool) -> bool:
        """Returns whether this rewind abandons rows, a histogram or a file."""
        cut = self.cut(entry.key, is_own_attempt=is_own_attempt)
        return cut is not None and cut.abandons_entry(entry)


class Attempt(msgspec.Struct):
    """One start of a run, with the cuts that rewinds have made in it. The index saves these fields."""

    began: float
    ended: float
    """The time of the attempt's latest entry so far."""
    is_inherited: bool = False
    """Whether a fork has copied the attempt from its parent."""
    status: Status | None = None
    """This is None while the attempt is live, and if its writer died."""
    kept_to: int | None = None
    """The lowest step to which a later attempt has rewound all keys."""
    cuts_of_keys: dict[str, list[Cut]] = {}
    """The cuts in the stored keys of sources that were rewound alone."""
    format: int = 0

    @property
    def is_rewound(self) -> bool:
        return self.kept_to is not None or bool(self.cuts_of_keys)

    def add_cut(self, cut: Cut, keys: frozenset[str] | None) -> None:
        """Notes a cut in some stored keys or, if `keys` is None, in all."""
        if keys is not None:
            for key in keys:
                self.cuts_of_keys.setdefault(key, []).append(cut)
        elif self.kept_to is None or cut.step < self.kept_to:
            self.kept_to = cut.step

    def cuts(self, key: str) -> list[Cut]:
        """Returns all cuts that apply to a stored key."""
        own = self.cuts_of_keys.get(key, [])
        return own if self.kept_to is None else [*own, Cut(self.kept_to)]

    def abandons(self, entry: AtStep) -> bool:
        """Returns whether any rewind has abandoned this entry of the attempt."""
        return any(cut.abandons_entry(entry) for cut in self.cuts(entry.key))


class Fork(NamedTuple):
    """A user's request to begin a new run with the history of another, up to a step."""

    run: str
    """The parent's id, name or folder, as on the command line."""
    step: int

    @classmethod
    def parse(cls, given: object, source: str) -> Fork:
        """Reads "RUN@STEP". `source` names the argument or the variable, for the error message."""
        match = re.fullmatch(r"(.+)@\s*(-?\d{1,16})", given.strip()) if isinstance(given, str) else None
        if not match:
            raise TrackerError(
                f"{source}={given!r} must be RUN@STEP, as in 'baseline@1000', where RUN is an id, "
                "a name or a folder"
            )
        return cls(match[1].strip(), int(match[2]))

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"
