"""Masks secrets in a record at the last moment before a backend gets it.

The journal is masked too, but an uploader may have read a record long before a secret became known, as during
an outage. An uploader process learns of each secret through a pipe: the training process writes to a
`SecretPipe`, and the uploader reads from a `_SecretListener` whenever it is about to mask.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import threading
import zlib
from collections.abc import Sequence
from typing import cast

from ranktrack._journal import files, masking
from ranktrack._model.backend import OptionalMembers
from ranktrack._model.records import (
    Artifact,
    Console,
    Media,
    MetricDefinition,
    Notice,
    Point,
    Record,
    RunInfo,
)
from ranktrack._model.secrets import KnownSecrets, NewSecrets, masked_fields, process_masker

_USERS_FIELDS = (
    *("name", "key", "text", "caption", "uri", "where", "group", "notes", "tags"),
    *("values", "dropped", "rows", "summary", "aliases", "run_id"),
)
"""The fields of any record that may hold the user's text. A new kind of record may need another."""
_READ_BYTES = 1 << 16
"""How much is read from the pipe at once, which is all that a pipe usually holds."""

_listener: _SecretListener | None = None
"""It is set only in an uploader process. An uploader thread shares the training process's secrets."""


def masked_records(records: Sequence[Record]) -> Sequence[Record]:
    """Returns records of one kind with the secrets masked. A logged file is masked in the run folder."""
    known = known_secrets()
    if not known.secrets:
        return records
    if not isinstance(records[0], Point):
        return [_masked_record(record, known) for record in records]
    # One search through the distinct keys spares a batch of points from being copied.
    points = cast("Sequence[Point]", records)
    keys = {point.key for point in points}
    if not known.without_words.occur_in("\n".join(keys).encode(errors="replace")):
        return records
    masked = {key: _masked_key(key, known) for key in keys}
    return [dataclasses.replace(point, key=masked[point.key]) for point in points]


def _masked_record(record: Record, known: KnownSecrets) -> Record:
    if isinstance(record, Console):
        return dataclasses.replace(record, text=known.text(record.text, keep_size=True))
    if isinstance(record, MetricDefinition):
        x = record.x and _masked_key(record.x, known)
        return dataclasses.replace(record, pattern=known.without_words.text(record.pattern), x=x)
    if isinstance(record, Notice):
        return dataclasses.replace(record, finding=masked_fields(record.finding, _USERS_FIELDS, known.text))
    if isinstance(record, Artifact | Media):
        with contextlib.suppress(FileNotFoundError):  # A superseded copy may be deleted at any moment.
            masking.mask_stored_copy(files.follow_renaming(record.path))
        record = dataclasses.replace(record, path=files.follow_renaming(record.path))
    return masked_fields(record, _USERS_FIELDS, known.text)


def _masked_key(key: str, known: KnownSecrets) -> str:
    """Masks a metric's key. A short checksum keeps apart the curves whose keys differ only in a secret."""
    masked = known.without_words.text(key)
    return key if masked == key else f"{masked}-{zlib.crc32(key.encode()) & 0xFFFF:04x}"


def masked_info(info: RunInfo) -> RunInfo:
    """Returns the run's labels with the secrets masked."""
    return masked_fields(info, _USERS_FIELDS, known_secrets().text)


def mask_stored_files(backend: OptionalMembers, known: KnownSecrets) -> None:
    """Has a backend that writes files on this machine mask these secrets in what it got earlier."""
    if backend.mask_stored and known.secrets:
        with contextlib.suppress(FileNotFoundError):  # The run folder may be in the middle of a move.
            backend.mask_stored(lambda data: masking.mask_bytes(data, known), masking.mask_backend_copy)


def known_secrets() -> KnownSecrets:
    """Returns the secrets that are known now. It is the same object until another is learnt."""
    if _listener:
        _listener.read()
    return process_masker.known


class SecretPipe:
    """Tells one uploader process of each secret, on the thread that learns it and without ever waiting.

    The uploader inherits the descriptor `far_end`, and calls `listen` with it.
    """

    def __init__(self) -> None:
        # This process keeps both ends, so that a dead uploader cannot cause a SIGPIPE.
        self.far_end, self._near_end = os.pipe()
        os.set_blocking(self._near_end, False)
        self._process_id = os.getpid()
        self._new_secrets = NewSecrets()
        self._unsent = b""
        self._sending = threading.Lock()
        process_masker.listeners.add(self.send)
        self.send()

    def send(self) -> None:
        """Writes the new secrets.

        Call it regularly too: the pipe may have been full, or in use by another thread.
        """
        if os.getpid() == self._process_id and self._sending.acquire(blocking=False):
            try:
                secrets = self._new_secrets.take()
                if secrets:
                    self._unsent += json.dumps(secrets).encode() + b"\n"
                if self._unsent:
                    with contextlib.suppress(OSError):
                        self._unsent = self._unsent[os.write(self._near_end, self._unsent) :]
            finally:
                self._sending.release()

    def close(self) -> None:
        """Closes both ends. Call it only once."""
        process_masker.listeners.discard(self.send)
        # The lock is never released, since the descriptors' numbers will be used again.
        self._sending.acquire()
        os.close(self._near_end)
        os.close(self.far_end)


def listen(descriptor: int) -> None:
    """Has this uploader process learn its secrets from the `far_end` of a `SecretPipe`."""
    global _listener
    _listener = _SecretListener(descriptor)


class _SecretListener:
    """The uploader's end of a `SecretPipe`. The uploader's thread and its file thread both read it."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._unread = b""
        self._reading = threading.Lock()

    def read(self) -> None:
        """Learns the secrets that have arrived, without waiting. Each complete line is a list of them."""
        with self._reading:
            with contextlib.suppress(BlockingIOError):
                for data in iter(lambda: os.read(self._descriptor, _READ_BYTES), b""):
                    self._unread += data
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                process_masker.remember(json.loads(line))
