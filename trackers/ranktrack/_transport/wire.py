"""What lies in the store, and how often it is visited. The sender and the receiver must agree on all of it.

Each rank has a *slot*, which holds one *frame*: a serial number and a part of a batch of messages. Rank 0
acknowledges a frame by posting its serial number on a *board*, which also says how many requests rank 0
has made. A frame stays in its slot until it is acknowledged, so it survives a broken connection, and its
serial number keeps it from being taken twice.

Whoever can reach a store can read it, and a `file://` store lies on a disk. So a batch that holds a secret
is *sealed*, that is, encrypted for rank 0. That does not stop those who write to the store, who could take
over the whole job in any case. Through a `file://` store every batch is sealed.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from ranktrack._transport.store import Store

FRAME = struct.Struct("<qqf")
"""A frame begins with its serial number, the bytes of the batch that are left for later frames, and the
seconds that the batch waited in the outbox. The frame's part of the batch follows."""
GOODBYE = b"!"
"""A rank puts this into its slot, in place of a frame, when it needs the store no more."""

BOARD = struct.Struct("<qqq")
"""A board begins with the fields of `Board`. One `SERIAL` for each of its ranks follows."""
SERIAL = struct.Struct("<q")
RANKS_PER_BOARD = 64
"""Each board serves only this many ranks, so that what a rank reads does not grow with the job."""

_NEVER_STORED = b"?"
_SEALED = b"\xc1"  # MessagePack never uses this byte, so no plain batch begins with it.


class Board(NamedTuple):
    """What rank 0 tells all ranks, ahead of the serial numbers that it acknowledges."""

    attempt: int
    """This random number tells rank 0's boards from those that torchrun's store kept through a restart."""
    requests: int
    """Rank 0 has published this many requests."""
    is_closed: bool
    """Rank 0 takes no more frames."""


def slot_key(rank: int) -> str:
    return f"slot/{rank}"


def board_key(rank: int) -> str:
    return f"board/{rank // RANKS_PER_BOARD}"


def request_key(attempt: int, number: int) -> str:
    return f"request/{attempt}/{number}"


def public_key_key(attempt: int) -> str:
    return f"public-key/{attempt}"


def peek(store: Store, key: str) -> bytes | None:
    """Returns the key's value, or None if it has none.

    A `compare_set` that cannot match only reads. It takes one request, where `check` and `get` take three.
    """
    value: bytes = store.compare_set(key, _NEVER_STORED, b"")
    return None if value == _NEVER_STORED else value


def claim_node(store: Store, attempt: int, node: str, rank: int) -> bool:
    """Returns whether this rank is the first of its node to ask. That rank samples the node's hardware."""
    return int(store.compare_set(f"node/{attempt}/{node}", "", str(rank))) == rank


def tick(world_size: int) -> float:
    """Returns the seconds between two visits to the store. Larger jobs send fewer, larger batches.

    It is 0.2 s up to about 100 ranks, and grows to 1 s at 512. From 8,192 ranks on it grows again, so that
    the store's server never gets more than 8,192 visits a second.
    """
    seconds = min(max(world_size / 512, 0.2), 1.0)
    return max(seconds, world_size / 8192)


def flush_tick(tick: float) -> float:
    """Returns the seconds between two visits while somebody waits: 10 ms in a small job."""
    return tick * min(tick, 1) / 4


def heartbeat_interval(world_size: int) -> float:
    """Returns the seconds between two heartbeats of one rank."""
    return max(1.0, 2 * tick(world_size))


def silent_after(world_size: int) -> float:
    """Returns the seconds without a message after which a rank has missed several heartbeats."""
    return 4 * heartbeat_interval(world_size)


def frame_bytes(world_size: int) -> int:
    """Returns how much of a batch fits into one frame.

    All ranks share 256 MiB of the store's memory, but each gets at least 64 KiB. The most is 2 MiB, since a
    `set` of 8 MiB kills the connection.
    """
    return min(max((256 << 20) // world_size, 64 << 10), 2 << 20)


def sealer(public_key: bytes) -> Callable[[bytes], bytes]:
    """Returns the function that encrypts a batch for the `Unsealer` with this key."""
    # PyNaCl is imported late, since a job of one rank has no use for it, nor has a rank without secrets.
    from nacl.public import PublicKey, SealedBox

    box = SealedBox(PublicKey(public_key))
    return lambda batch: _SEALED + box.encrypt(batch)


class Unsealer:
    """Decrypts the batches of all senders on rank 0. Its private key exists only in memory."""

    def __init__(self) -> None:
        from nacl.public import PrivateKey, SealedBox

        key = PrivateKey.generate()
        self.public_key = bytes(key.public_key)
        self._box = SealedBox(key)

    def unseal(self, batch: bytes) -> bytes:
        """Returns the plain batch. One that was sealed for an earlier attempt's key comes back empty."""
        from nacl.exceptions import CryptoError

        if not batch.startswith(_SEALED):
            return batch
        try:
            return self._box.decrypt(batch.removeprefix(_SEALED))
        except CryptoError:
            return b""
