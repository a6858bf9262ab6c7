"""The keys in the store, which both ends must agree on.

Each rank has a slot for one frame. Rank 0 acknowledges the frames on a board, which also says how many
requests it has made. A frame stays in its slot until then, so it survives a broken connection, and its
serial number keeps it from being taken twice.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from ranktrack._transport.store import Store

FRAME = struct.Struct("<qqf")
"""The serial number, how many bytes of the batch are left for later frames, and for how many seconds the
batch waited in the outbox. The frame's part of the batch follows."""
GOODBYE = b"!"
"""In place of a frame: the rank needs the store no more."""
_NEVER_STORED = b"?"

RANKS_PER_BOARD = 64  # so that what a rank reads does not grow with the world
BOARD = struct.Struct("<qqq")
SERIAL = struct.Struct("<q")

JOINING_TIME = 2.0
"""For this long both ends hurry, since a rank that is killed before it has joined is never missed."""
RESEND_AFTER = 1.0
"""Once a connection has broken, what is not answered in this time is written again."""


class Board(NamedTuple):
    """Each rank's last serial number follows it."""

    attempt: int
    """A random number. torchrun's store outlives a restart, and keeps the boards of the attempt before."""
    requests: int
    is_closed: bool


def slot_key(rank: int) -> str:
    return f"slot/{rank}"


def board_key(rank: int) -> str:
    return f"board/{rank // RANKS_PER_BOARD}"


def request_key(attempt: int, number: int) -> str:
    return f"request/{attempt}/{number}"


def public_key_key(attempt: int) -> str:
    return f"public-key/{attempt}"


def peek(store: Store, key: str) -> bytes | None:
    """The key's value, in one request where `check` and `get` make three."""
    value: bytes = store.compare_set(key, _NEVER_STORED, b"")
    return None if value == _NEVER_STORED else value


def claim_node(store: Store, attempt: int, node: str, rank: int) -> bool:
    """Whether this rank is the first of its node to ask."""
    return int(store.compare_set(f"node/{attempt}/{node}", "", str(rank))) == rank


def tick(world_size: int) -> float:
    """Seconds between two visits to the store. Larger worlds send fewer, larger batches."""
    return max(min(max(world_size / 512, 0.2), 1.0), world_size / 8192)


def flush_tick(tick: float) -> float:
    """The seconds between two visits while somebody waits."""
    return tick * min(tick, 1) / 4


def heartbeat_interval(world_size: int) -> float:
    return max(1.0, 2 * tick(world_size))


def silent_after(world_size: int) -> float:
    """A rank from which nothing has come for this long has missed several pulses."""
    return 4 * heartbeat_interval(world_size)


def frame_bytes(world_size: int) -> int:
    """Far below 8 MiB, at which a `set` kills the connection, and bounded over all ranks."""
    return min(max((256 << 20) // world_size, 64 << 10), 2 << 20)


# MERGED from sealing: Encrypts a batch for rank 0, so that no secret lies readable in the store.
# MERGED from sealing: Whoever can reach a store can read it, and a `file://` store is on a disk. This hides
# a batch from those who
# MERGED from sealing: read the store. It does not stop those who write to it, who could take over the whole
# job in any case.
# MERGED from sealing: PyNaCl is imported late, since a job of one rank has no use for it, and neither has a
# rank without secrets.


_SEALED = b"\xc1"  # MessagePack never uses this byte, so no plain batch begins with it


def sealer(public_key: bytes) -> Callable[[bytes], bytes]:
    """The function that encrypts a batch for the `Unsealer` with this key."""
    from nacl.public import PublicKey, SealedBox

    box = SealedBox(PublicKey(public_key))
    return lambda batch: _SEALED + box.encrypt(batch)


class Unsealer:
    """Rank 0's end, for all senders. Its private key exists only in memory."""

    def __init__(self) -> None:
        from nacl.public import PrivateKey, SealedBox

        key = PrivateKey.generate()
        self.public_key = bytes(key.public_key)
        self._box = SealedBox(key)

    def open(self, batch: bytes) -> bytes:
        """A batch that is not sealed is returned as it is, and one for an earlier attempt's key as empty."""
        from nacl.exceptions import CryptoError

        if not batch.startswith(_SEALED):
            return batch
        try:
            return self._box.decrypt(batch.removeprefix(_SEALED))
        except CryptoError:
            return b""
