"""A batch as bytes: a serial number, the events as JSON, then each table's header and float64 rows."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Sequence

from ranktrack._model.tables import Batch, Event, Header, Table

_START = struct.Struct("<qI")
_TABLE = struct.Struct("<II")


def encode(serial: int, tables: Sequence[Table], events: Sequence[Event]) -> bytes:
    text = json.dumps(events).encode() if events else b""
    parts: list[bytes | memoryview] = [_START.pack(serial, len(text)), text]
    for header, data in tables:
        head = json.dumps(header).encode()
        parts += [_TABLE.pack(len(head), len(data)), head, data]
    return b"".join(parts)


def serial_of(message: bytes) -> int:
    serial: int = _START.unpack_from(message)[0]
    return serial


def decode(rank: int, message: bytes) -> Batch:
    """Makes few containers, and no memoryviews: thousands of them set off full garbage collections."""
    at = _START.size + _START.unpack_from(message)[1]
    events = json.loads(message[_START.size : at]) if at > _START.size else ()
    tables = []
    while at < len(message):
        head_size, data_size = _TABLE.unpack_from(message, at)
        head_end = at + _TABLE.size + head_size
        header = _header(message[at + _TABLE.size : head_end])
        at = head_end + data_size
        tables.append(Table(header, message[head_end:at]))
    return Batch(rank, tables, events)


@functools.lru_cache(maxsize=256)  # most ranks send the same header
def _header(text: bytes) -> Header:
    keys, *rest = json.loads(text)
    return Header(tuple(keys), *rest)
