"""The rules of a run's history: what a rewind abandons, and how a fork is asked for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from ranktrack._model.records import Status, TrackerError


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
    keys_kept_to: dict[str, int] = {}
    """The same for single stored keys, whose source was rewound alone."""
    format: int = 0

    def limit(self, key: str) -> float:
        """The highest step of the stored key that survives."""
        return min(math.inf if self.kept_to is None else self.kept_to, self.keys_kept_to.get(key, math.inf))

    def abandons(self, key: str, step: int | None) -> bool:
        return (step or 0) > self.limit(key)

    def rewind(self, step: int, keys: Iterable[str] | None) -> None:
        if keys is None:
            self.kept_to = step if self.kept_to is None else min(self.kept_to, step)
        for key in keys or ():
            self.keys_kept_to[key] = min(step, self.keys_kept_to.get(key, step))


class Fork(NamedTuple):
    run: str
    """As on the command line."""
    step: int

    @classmethod
    def parse(cls, given: object, source: str) -> Fork:
        if not (match := isinstance(given, str) and re.fullmatch(r"(.+)@\s*(-?\d{1,16})", given.strip())):
            raise TrackerError(
                f"{source}={given!r} must be RUN@STEP, as in 'baseline@1000', where RUN is an id, "
                "a name or a folder"
            )
        return cls(match[1].strip(), int(match[2]))

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"


def last_name(key: str) -> str:
    return f"{key}.last"
