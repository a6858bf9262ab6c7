"""The rules of a run's history: what a rewind abandons, and how a fork is asked for."""

from __future__ import annotations

import re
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

    def abandons(self, step: int | None) -> bool:
        return self.kept_to is not None and (step or 0) > self.kept_to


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


def counts_own_steps(key: str) -> bool:
    """Whether the metric's steps are not the training's, so that no step abandons them."""
    return key.startswith(("system/", "time/"))


def last_name(key: str) -> str:
    return f"{key}.last"
