"""What a rank tells rank 0 about things that should be equal on all ranks."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import msgspec

from ranktrack._model.entries import Tagged

PART_BYTES = 2

Position = tuple[int, int, int]
"""Which call of a key it is: how often its steps have gone back, the step, and the calls before at it."""
Setting = tuple[str, int]
"""A param's name, and how often the rank had changed it before."""


class Fingerprint(Tagged, frozen=True):
    """One call of `check_same`."""

    key: str
    position: Position
    value: str
    """A number in full, or else what kind of thing it is. It is compared, and shown."""
    digest: bytes = b""
    parts: bytes = b""
    """For a module, `PART_BYTES` for each parameter."""
    names: tuple[str, ...] = ()
    """The parameters' names, from rank 0 alone."""
    time: float = 0.0
    """Of the call."""


class Versions(Tagged, frozen=True):
    """Each rank sends one."""

    values: dict[str, str]


class ParamValues(Tagged, frozen=True):
    """Packed, so that rank 0 needs no object for each value of each rank."""

    settings: bytes
    values: str
    """A line for each."""

    @classmethod
    def of(cls, values: Mapping[Setting, str]) -> ParamValues:
        return cls(zlib.compress(msgspec.msgpack.encode(list(values))), "\n".join(values.values()))

    def unpack_settings(self) -> list[Setting]:
        return msgspec.msgpack.decode(zlib.decompress(self.settings), type=list[Setting])


Claim = Fingerprint | Versions | ParamValues
