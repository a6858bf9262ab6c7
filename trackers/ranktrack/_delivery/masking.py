"""Masks a record at the last moment before a backend gets it.

An uploader may have read the record long before, as during an outage, or be ahead of the scrubber.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import threading
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from ranktrack._journal import files, masking
from ranktrack._model.backend import Backend
from ranktrack._model.records import (
    Artifact,
    Console,
    Media,
    MetricDefinition,
    Notice,
    Point,
    Record,
    RunInfo,
    Status,
)
from ranktrack._model.secrets import KnownSecrets, NewSecrets, process_masker

_USERS_FIELDS = "name", "key", "text", "caption", "uri", "where", "group", "notes", "tags"
_USERS_DATA = "values", "dropped", "rows", "summary"
_Masked = TypeVar("_Masked")

_inlet: _Inlet | None = None
"""In an uploader process."""


class MaskedBackend:
    """Stands for an open backend. A logged file is masked where it lies, in the run folder.

    A backend that writes files on this machine may have `mask_stored`, to mask what it got earlier.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stored_without = KnownSecrets()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def open(self, info: RunInfo) -> None:
        self._backend.open(masked_info(info))

    def write(self, records: Sequence[Record]) -> None:
        """For records of one kind."""
        known = _known()
        self._backend.write(_records(records, known) if known.secrets else records)

    def flush(self) -> bool | None:
        is_confirmed = self._backend.flush()
        if _known() is not self._stored_without:
            self._mask_stored()
        return is_confirmed

    def close(self, status: Status) -> None:
        self._backend.close(status)
        self._mask_stored()  # it may just have written what it had kept in memory

    def _mask_stored(self) -> None:
        known = self._stored_without = _known()
        mask_stored = getattr(self._backend, "mask_stored", None)
        if mask_stored and known.secrets:
            with contextlib.suppress(FileNotFoundError):  # the run folder is being moved
                mask_stored(lambda data: masking.mask_bytes(data, known), masking.mask_backend_copy)


def masked_info(info: RunInfo) -> RunInfo:
    return _fields(info, _known())


def _known() -> KnownSecrets:
    if _inlet:
        _inlet.read()
    return process_masker.known


def _records(records: Sequence[Record], known: KnownSecrets) -> Sequence[Record]:
    if not isinstance(records[0], Point):
        return [_record(record, known) for record in records]
    points = cast("Sequence[Point]", records)
    keys = {point.key for point in points}
    if not known.without_words.occur_in("\n".join(keys).encode(errors="replace")):
        return records
    masked = {key: _metric_key(key, known) for key in keys}
    return [dataclasses.replace(point, key=masked[point.key]) for point in points]


def _metric_key(key: str, known: KnownSecrets) -> str:
    """A short checksum keeps apart the curves whose keys differ only in a secret."""
    masked = known.without_words.text(key)
    return key if masked == key else f"{masked}-{zlib.crc32(key.encode()) & 0xFFFF:04x}"


def _record(record: Record, known: KnownSecrets) -> Record:
    if isinstance(record, Console):
        return dataclasses.replace(record, text=known.text(record.text, keep_size=True))
    if isinstance(record, MetricDefinition):
        x = record.x and _metric_key(record.x, known)
        return dataclasses.replace(record, pattern=known.without_words.text(record.pattern), x=x)
    if isinstance(record, Notice):
        return dataclasses.replace(record, finding=_fields(record.finding, known))
    if isinstance(record, Artifact | Media):
        with contextlib.suppress(FileNotFoundError):  # a superseded copy may be deleted at any moment
            masking.mask_stored_copy(files.follow_renaming(record.path))
        record = dataclasses.replace(record, path=files.follow_renaming(record.path))
    return _fields(record, known)


def _fields(record: _Masked, known: KnownSecrets) -> _Masked:
    instance: Any = record
    names = [name for name in (*_USERS_FIELDS, *_USERS_DATA) if hasattr(record, name)]
    changed: _Masked = dataclasses.replace(
        instance, **{name: known.data(getattr(record, name)) for name in names}
    )
    return changed


class SecretPipe:
    """Tells one uploader process of each secret, on the thread that learns it and without ever waiting.

    The uploader inherits the descriptor `far_end`, and calls `listen` with it.
    """

    def __init__(self) -> None:
        # This process keeps both ends, so that a dead uploader cannot cause a SIGPIPE.
        self.far_end, self._near_end = os.pipe()
        os.set_blocking(self._near_end, False)
        self._process_id = os.getpid()
        self._news = NewSecrets()
        self._unsent = b""
        self._sending = threading.Lock()
        process_masker.listeners.add(self.send)
        self.send()

    def send(self) -> None:
        """Call it regularly too: the pipe may have been full, or in use by another thread."""
        if os.getpid() == self._process_id and self._sending.acquire(blocking=False):
            try:
                secrets = self._news.take()
                if secrets:
                    self._unsent += json.dumps(secrets).encode() + b"\n"
                if self._unsent:
                    with contextlib.suppress(OSError):
                        self._unsent = self._unsent[os.write(self._near_end, self._unsent) :]
            finally:
                self._sending.release()

    def close(self) -> None:
        """Call it once."""
        process_masker.listeners.discard(self.send)
        self._sending.acquire()  # for good, since the descriptors' numbers will be used again
        os.close(self._near_end)
        os.close(self.far_end)


def listen(descriptor: int) -> None:
    global _inlet
    _inlet = _Inlet(descriptor)


class _Inlet:
    """The uploader's end of a `SecretPipe`. Its follower and its file thread both read it."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._unread = b""
        self._reading = threading.Lock()

    def read(self) -> None:
        with self._reading:
            with contextlib.suppress(BlockingIOError):
                while data := os.read(self._descriptor, 1 << 16):
                    self._unread += data
            *whole, self._unread = self._unread.split(b"\n")
            for line in whole:
                process_masker.remember(json.loads(line))
