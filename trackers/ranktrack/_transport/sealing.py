"""Encrypts a batch for rank 0, so that no secret lies readable in the store.

Whoever can reach a store can read it, and a `file://` store is on a disk. This hides a batch from those who
read the store. It does not stop those who write to it, who could take over the whole job in any case.
PyNaCl is imported late, since a job of one rank has no use for it, and neither has a rank without secrets.
"""

from __future__ import annotations

from collections.abc import Callable

_SEALED = b"\xc1"  # MessagePack never uses this byte, so no plain batch begins with it


def sealer(public_key: bytes) -> Callable[[bytes], bytes]:
    """The function that encrypts a batch for the `Opener` with this key."""
    from nacl.public import PublicKey, SealedBox

    box = SealedBox(PublicKey(public_key))
    return lambda batch: _SEALED + box.encrypt(batch)


class Opener:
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
