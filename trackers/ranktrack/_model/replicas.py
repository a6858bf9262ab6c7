"""Tells the automatic fingerprints of DDP's replicas from those of `check_same`, by their keys."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

_MARK = "\0replicas"


def replica_key(group_size: int, identity: Sequence[object]) -> str:
    """Returns a key that only ranks with an equal `identity` have, and that says how many they should be."""
    return f"{_MARK} {group_size} {zlib.crc32(repr(identity).encode()):08x}"


def is_replica_key(key: str) -> bool:
    return key.startswith(_MARK)


def group_size_in(key: str) -> int:
    return int(key.split()[1])
