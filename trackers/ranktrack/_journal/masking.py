"""Masks what goes into a run folder: entries, the lines that they become, and logged files."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ranktrack._model import secret_files
from ranktrack._model.entries import RunSummary, TextEntry
from ranktrack._model.secret_files import FileKind
from ranktrack._model.secrets import KnownSecrets, process_masker

MAX_FILE_BYTES = 16 << 20
"""A larger file is not searched."""
MAX_DATA_BYTES = 64 << 20
"""Beyond this much data in one folder, only known secrets are looked for, which is as quick as copying."""
_LABELS = "name", "group", "notes", "tags", "text", "where"
_OURS = frozenset(
    {"kind", "id", "parent", "project", "host", "launch", "backends"}
    | {"status", "outcome", "what", "buckets"}
)
"""Fields by which a run is found or an entry is understood. They must outlast a password like "finished"."""
_OF_METRICS = "pack", "whole", "points", "best", "last", "definition", "names", "rewind"
_CHECKSUM = b'{"crc":"%08x",'
_BODY = len(_CHECKSUM % 0)
DRAFT = ".masked.new"
_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def mask_labels(entry: _Struct) -> _Struct:
    """Masks the free text of an entry or a summary, by form and by name as well as what is known."""
    changes: dict[str, Any] = {}
    for field in _LABELS:
        value = getattr(entry, field, None)
        if isinstance(entry, TextEntry) and field == "text":  # it was searched when it was cut to size
            continue
        if isinstance(value, str):
            changes[field] = process_masker.text(value)
        elif value:
            changes[field] = type(value)(dict.fromkeys(map(process_masker.text, value)))
    is_same = all(value == getattr(entry, field) for field, value in changes.items())
    return entry if is_same else msgspec.structs.replace(entry, **changes)


class MaskedSummary:
    """Gives the same object until the summary changes or a secret is learnt. One thread calls it."""

    def __init__(self) -> None:
        self._last: tuple[RunSummary, KnownSecrets, RunSummary] | None = None

    def of(self, run: RunSummary) -> RunSummary:
        known = process_masker.known
        if not (self._last and self._last[0] is run and self._last[1] is known):
            self._last = run, known, mask_labels(run)
        return self._last[2]


def mask_lines(data: bytes, known: KnownSecrets) -> bytes:
    """Masks the known secrets in lines of JSON. Each keeps its length, so that no offset moves."""
    if not known.occur_in(data):
        return data
    return b"\n".join(_line(line, known) if known.occur_in(line) else line for line in data.split(b"\n"))


def _line(line: bytes, known: KnownSecrets) -> bytes:
    body = line.rstrip(b"\r")
    try:
        fields = json.loads(body)
    except ValueError:
        return mask_bytes(line, known)
    has_checksum = body.startswith(b'{"crc":')
    if not isinstance(fields, dict) or (has_checksum and body != _with_checksum(body[_BODY:])):
        return mask_bytes(line, known)  # a damaged line must not be given a good checksum
    if fields.get("kind") in _OF_METRICS:
        return line
    fields.pop("crc", None)
    masked = {name: value if name in _OURS else known.data(value) for name, value in fields.items()}
    if fields.get("kind") == "console":  # backends tell a repeat by how many bytes of text came before
        masked["text"] = known.text(fields["text"], keep_size=True)
    if masked == fields:
        return line
    room = len(body) - _BODY + 1 if has_checksum else len(body)
    text = json.dumps(masked, separators=(",", ":")).encode()
    if len(text) > room:  # it was written with fewer escapes
        text = b"{" + mask_bytes(body[len(body) - room + 1 :], known)
    padded = text[:-1].ljust(room - 1) + b"}"
    return (_with_checksum(padded[1:]) if has_checksum else padded) + line[len(body) :]


def _with_checksum(body: bytes) -> bytes:
    return _CHECKSUM % zlib.crc32(body) + body


def mask_bytes(data: bytes, known: KnownSecrets) -> bytes:
    """With a star for each byte of a secret, for data of any format."""
    for secret in known.encoded:
        data = data.replace(secret, b"*" * len(secret))
    return data


def mask_new_copy(copy: Path, progress: Callable[[], object]) -> list[str]:
    """Masks the run's new copy of a file or folder. Returns the names of the files that held a secret."""
    masked = []
    data_left = MAX_DATA_BYTES
    # Configs come first, since the other files may quote their secrets.
    for path, kind in sorted(_text_files(copy), key=lambda file: file[1] is not FileKind.CONFIG):
        if kind is FileKind.DATA:
            data_left -= path.stat().st_size
        if _mask_file(path, kind, copy.parent, recognise=kind is not FileKind.DATA or data_left >= 0):
            masked.append(path.relative_to(copy).as_posix() if path != copy else path.name)
        progress()
    _mask_names(copy)
    return masked


def mask_stored_copy(copy: Path, progress: Callable[[], object] = lambda: None) -> bool:
    """Masks the known secrets in a copy that is in the journal. Returns whether its contents held one.

    The writer and the uploaders may do so at once. The copy is renamed if its name holds a secret.
    """
    has_changed = False
    with _locked(copy.parent):
        for path, kind in _text_files(copy):
            has_changed |= _mask_file(path, kind, copy.parent, recognise=False)
            progress()
        _mask_names(copy)
    return has_changed


def mask_backend_copy(path: Path) -> None:
    """As `mask_stored_copy`, for a file or folder that a backend has written, and only it writes to."""
    for file, kind in _text_files(path):
        _mask_file(file, kind, path.parent, recognise=False)
    _mask_names(path)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Otherwise a process that knows fewer secrets could put back one that another has just masked."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # closing is not enough if the process has forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _all_in(copy: Path) -> list[Path]:
    return [copy, *copy.rglob("*")] if copy.is_dir() and not copy.is_symlink() else [copy]


def _text_files(copy: Path) -> Iterator[tuple[Path, FileKind]]:
    """Those that may be text, by their name and size."""
    for path in _all_in(copy):
        kind = secret_files.kind_of(path)
        if kind and path.is_file() and not path.is_symlink() and path.stat().st_size <= MAX_FILE_BYTES:
            yield path, kind


def _mask_file(path: Path, kind: FileKind, drafts: Path, *, recognise: bool) -> bool:
    with path.open("rb") as file:
        head = file.read(secret_files.HEAD_BYTES)
        found = secret_files.decoded(head + file.read()) if secret_files.may_be_text(head) else None
    if found is None:
        return False
    text, encoding = found
    masked = secret_files.without_known(text, kind, process_masker.known)
    if recognise:
        masked, secrets = secret_files.without_recognised(masked, kind)
        if secrets and kind is FileKind.CONFIG:
            process_masker.remember_parts(secrets)
            masked = secret_files.without_known(masked, kind, process_masker.known)
    if masked == text:
        return False
    # The file is replaced and not written to, since it may have another name outside the run.
    draft = drafts / DRAFT
    try:
        draft.touch(0o600)
        draft.write_bytes(masked.encode(encoding))
        with contextlib.suppress(OSError):  # some file systems have no permissions
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return True


def _mask_names(copy: Path) -> None:
    known = process_masker.known.without_words
    for path in sorted(_all_in(copy), reverse=True) if known.secrets else ():  # a folder after what is in it
        target = path.with_name(known.text(path.name))
        if target != path:
            while target.exists():
                target = target.with_name(f"*{target.name}")
            path.rename(target)
