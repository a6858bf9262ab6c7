"""Encrypts a batch for rank 0, so that no secret lies readable in the store.

Whoever can reach a store can read it, and a `file://` store is on a disk. The two ends agree on a key by
Diffie-Hellman, and SHAKE-256 stretches it to the batch's length. This hides a batch from those who read the
store. It does not stop those who write to it, who could take over the whole job in any case.
"""

from __future__ import annotations

import hashlib
import secrets

import numpy as np

_PRIME = int(  # ffdhe2048 of RFC 7919, whose generator is 2
    "FFFFFFFFFFFFFFFFADF85458A2BB4A9AAFDC5620273D3CF1D8B9C583CE2D3695A9E13641146433FBCC939DCE249B3EF9"
    "7D2FE363630C75D8F681B202AEC4617AD3DF1ED5D5FD65612433F51F5F066ED0856365553DED1AF3B557135E7F57C935"
    "984F0C70E0E68B77E2A689DAF3EFE8721DF158A136ADE73530ACCA4F483A797ABC0AB182B324FB61D108A94BB2C8E3FB"
    "B96ADAB760D7F4681D4F42A3DE394DF4AE56EDE76372BB190B07A7C8EE0A6D709E02FCE1CDF7E2ECC03404CD28342F61"
    "9172FE9CE98583FF8E4F1232EEF28183C3FE3B1B4C6FAD733BB5FCBC2EC22005C58EF1837D1683B2C6F34A26C1B2EFFA"
    "886B423861285C97FFFFFFFFFFFFFFFF",
    16,
)
_GENERATOR = b"\x02"
_EXPONENT_BITS = 256
_KEY_BYTES = 256
_NONCE_BYTES = 16
_SEALED = b"\xc1"  # MessagePack never uses this byte, so no plain batch begins with it
_PIECE_BYTES = 1 << 20  # hashing holds the GIL


class Seal:
    """A sender's end. The key is worked out at the first use, since that costs each end milliseconds."""

    def __init__(self, receivers_public_key: bytes) -> None:
        self._receivers_public_key = receivers_public_key
        self._public_key = b""
        self._key = b""

    def close(self, batch: bytes) -> bytes:
        if not self._key:
            exponent = secrets.randbits(_EXPONENT_BITS)
            self._public_key = _power(_GENERATOR, exponent)
            self._key = _power(self._receivers_public_key, exponent)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return b"".join([_SEALED, self._public_key, nonce, _apply_stream(self._key + nonce, batch)])


class Opener:
    """Rank 0's end, for all senders."""

    def __init__(self) -> None:
        self._exponent = secrets.randbits(_EXPONENT_BITS)
        self.public_key = _power(_GENERATOR, self._exponent)
        self._keys: dict[bytes, bytes] = {}

    def open(self, batch: bytes) -> bytes:
        """A batch that is not sealed is returned as it is."""
        if not batch.startswith(_SEALED):
            return batch
        nonce_at = len(_SEALED) + _KEY_BYTES
        body_at = nonce_at + _NONCE_BYTES
        public_key = batch[len(_SEALED) : nonce_at]
        if public_key not in self._keys:
            self._keys[public_key] = _power(public_key, self._exponent)
        return _apply_stream(self._keys[public_key] + batch[nonce_at:body_at], batch[body_at:])


def _power(base: bytes, exponent: int) -> bytes:
    return pow(int.from_bytes(base, "big"), exponent, _PRIME).to_bytes(_KEY_BYTES, "big")


def _apply_stream(seed: bytes, data: bytes) -> bytes:
    """Encrypts, and decrypts."""
    result = np.frombuffer(data, np.uint8).copy()
    for start in range(0, len(result), _PIECE_BYTES):
        piece = result[start : start + _PIECE_BYTES]
        stream = hashlib.shake_256(seed + start.to_bytes(8, "big")).digest(len(piece))
        piece ^= np.frombuffer(stream, np.uint8)
    return result.tobytes()
