"""Carries a dead rank's cause from its sentinel to rank 0, through one key of the store.

Rank 0 fetches that key with the slots, and empties it. A sentinel fills it only while it is empty, so the
store never holds more than one cause, however many ranks die.

Importing torch would take a sentinel seconds, and memory that the node may just have run out of. So `post`
speaks the protocol of torch's TCP store itself, and is the one place that knows it.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import time

import msgspec

from ranktrack._model import launchers
from ranktrack._model.entries import CauseEntry

_VALIDATE = struct.pack("=BI", 0, 0x3C85F7CE)
_COMPARE_SET = b"\x02"
_LENGTH = struct.Struct("=Q")
_PATIENCE = 5.0
_RETRY = 0.1


class Obituary(msgspec.Struct, frozen=True):
    rank: int
    join: bytes
    """This is the rank's encoded `Join`, which it may not have lived to send."""
    cause: CauseEntry


def key() -> str:
    """Returns the key. It has the number of restarts, since torchrun's store outlives them."""
    return f"obituary/{launchers.agent_restarts(os.environ)}"


def post(host: str, port: int, full_key: str, rank: int, join: bytes, cause: CauseEntry) -> None:
    """Puts a cause into the store. It gives up if the store is gone, or rank 0 does not make room."""
    value = msgspec.msgpack.encode(Obituary(rank, join, cause))
    parts = f"/{full_key}".encode(), b"", value
    request = _COMPARE_SET + b"".join(_LENGTH.pack(len(part)) + part for part in parts)
    with (
        contextlib.suppress(OSError, struct.error),
        socket.create_connection((host, port), _PATIENCE) as link,
    ):
        link.sendall(_VALIDATE)
        answers = link.makefile("rb")
        for _ in range(round(_PATIENCE / _RETRY)):
            link.sendall(request)
            (size,) = _LENGTH.unpack(answers.read(_LENGTH.size))
            if answers.read(size) == value:
                return
            time.sleep(_RETRY)
