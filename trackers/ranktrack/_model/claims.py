"""What a rank tells rank 0 about things that should be equal on all ranks."""

from __future__ import annotations

from ranktrack._model.entries import Tagged


class Fingerprint(Tagged, frozen=True):
    key: str
    step: int


class Traits(Tagged, frozen=True):
    values: dict[str, str]


Claim = Fingerprint | Traits
