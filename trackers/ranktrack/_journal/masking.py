"""Masks the secrets in what goes into a run folder: entries, the lines that they become, and logged files.

A secret is either *known*, because the process has learnt its value, or *recognised* by its form or by the
name that it is assigned to. `mask_labels` and `mask_new_copy` look for both in what is new. The other
functions look only for known secrets, so they can also go through what is stored when one becomes known late.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from ranktrack._journal.lines import BODY_OFFSET, checksum_field
from ranktrack._model import secret_files
from ranktrack._model.entries import RunSummary, TextEntry
from ranktrack._model.secret_files import FileKind
from ranktrack._model.secrets import KnownSecrets, masked_fields, process_masker

MAX_FILE_BYTES = 16 << 20
"""A larger file is not searched, since the search holds it in memory, and keeps the disk thread busy."""
MAX_DATA_BYTES = 64 << 20
"""Beyond this much data in one folder, only known secrets are looked for, which is as quick as copying."""
DRAFT = ".masked.new"
"""The name under which a file's masked contents are written before they replace it."""

_LABELS = "name", "group", "notes", "tags", "text", "where"
"""These fields hold free text, in whichever kind of entry has them."""
_NEVER_MASKED_FIELDS = frozenset(
    {"kind", "id", "parent", "project", "host", "launch", "backends", "status", "outcome", "what", "buckets"}
)
"""Runs are found and entries understood by these fields, which must outlast a password like "finished"."""
_NEVER_MASKED_KINDS = "pack", "whole", "points", "best", "last", "definition", "names", "rewind"
"""These kinds hold only numbers and the keys of metrics."""

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


# Entries and lines.


def mask_labels(entry: _Struct) -> _Struct:
    """Masks the free text of an entry or a summary. Returns the same object if it has no secret."""
    # A `TextEntry`'s text was searched when it was cut to size.
    fields = ("name",) if isinstance(entry, TextEntry) else _LABELS
    return masked_fields(entry, fields, process_masker.text)


class MaskedSummary:
    """Remembers the last result of `mask_labels` for a run's summary. One thread calls it."""

    def __init__(self) -> None:
        self._run: RunSummary | None = None
        self._known: KnownSecrets | None = None
        self._masked: RunSummary | None = None

    def of(self, run: RunSummary) -> RunSummary:
        """Returns the masked summary, which is the same object until `run` changes or a secret is learnt."""
        known = process_masker.known
        if self._masked is None or run is not self._run or known is not self._known:
            self._masked = mask_labels(run)
            self._run = run
            self._known = known
        return self._masked


def mask_lines(data: bytes, known: KnownSecrets) -> bytes:
    """Masks the known secrets in lines of JSON. Each line keeps its length, so that no offset moves."""
    if not known.occur_in(data):
        return data
    lines = data.split(b"\n")
    return b"\n".join(_mask_line(line, known) if known.occur_in(line) else line for line in lines)


def mask_bytes(data: bytes, known: KnownSecrets) -> bytes:
    """Puts a star in place of each byte of a known secret, in data of any format."""
    for secret in known.encoded:
        data = data.replace(secret, b"*" * len(secret))
    return data


def _mask_line(line: bytes, known: KnownSecrets) -> bytes:
    """Masks one line that has no newline, and renews its checksum if it has one."""
    old = line.rstrip(b"\r")
    try:
        fields = json.loads(old)
    except ValueError:
        return mask_bytes(line, known)
    has_checksum = old.startswith(b'{"crc":')
    is_damaged = has_checksum and not old.startswith(checksum_field(old[BODY_OFFSET:]))
    if is_damaged or not isinstance(fields, dict):
        return mask_bytes(line, known)  # A damaged line must not be given a good checksum.
    if fields.get("kind") in _NEVER_MASKED_KINDS:
        return line

    fields.pop("crc", None)
    masked = {
        name: value if name in _NEVER_MASKED_FIELDS else known.data(value) for name, value in fields.items()
    }
    if fields.get("kind") == "console":  # Backends detect a repeat by how many bytes of text came before.
        masked["text"] = known.text(fields["text"], keep_size=True)
    if masked == fields:
        return line

    # The body is what follows the checksum or, without one, the opening brace.
    old_body = old[BODY_OFFSET:] if has_checksum else old[1:]
    body = json.dumps(masked, separators=(",", ":")).encode()[1:]
    if len(body) > len(old_body):  # The old line was written with fewer escapes.
        body = mask_bytes(old_body, known)
    body = body[:-1].ljust(len(old_body) - 1) + b"}"
    beginning = checksum_field(body) if has_checksum else b"{"
    return beginning + body + line[len(old) :]


# Logged files and folders.


def mask_new_copy(copy: Path, progress: Callable[[], object]) -> list[str]:
    """Masks the run's new copy of a file or folder. Returns the names of the files that held a secret.

    It calls `progress` after each file, to show that the disk still answers.
    """
    masked = []
    data_left = MAX_DATA_BYTES
    # Configs come first, since the other files may quote their secrets.
    for path, kind in sorted(_text_files(copy), key=lambda file: file[1] is not FileKind.CONFIG):
        if kind is FileKind.DATA:
            data_left -= path.stat().st_size
        if _mask_file(path, kind, copy.parent, recognise=kind is not FileKind.DATA or data_left >= 0):
            masked.append(path.name if path == copy else path.relative_to(copy).as_posix())
        progress()
    _mask_names(copy)
    return masked


def mask_stored_copy(copy: Path, progress: Callable[[], object] = lambda: None) -> bool:
    """Masks the known secrets in a copy that the journal names. Returns whether its contents held one.

    The writer and the uploaders may all do so at once. The copy is renamed if its name holds a secret.
    """
    has_changed = False
    with _locked(copy.parent):
        for path, kind in _text_files(copy):
            has_changed |= _mask_file(path, kind, copy.parent, recognise=False)
            progress()
        _mask_names(copy)
    return has_changed


def mask_backend_copy(path: Path) -> None:
    """Masks the known secrets in a backend's own file or folder, which needs no lock."""
    for file, kind in _text_files(path):
        _mask_file(file, kind, path.parent, recognise=False)
    _mask_names(path)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks a folder, so that a process that knows fewer secrets cannot put back one that another masks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # Closing is not enough if the process has forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _paths_in(copy: Path) -> list[Path]:
    return [copy, *copy.rglob("*")] if copy.is_dir() and not copy.is_symlink() else [copy]


def _text_files(copy: Path) -> Iterator[tuple[Path, FileKind]]:
    """Yields the files whose name and size allow them to be searched as text."""
    for path in _paths_in(copy):
        kind = secret_files.kind_of(path)
        if kind and path.is_file() and not path.is_symlink() and path.stat().st_size <= MAX_FILE_BYTES:
            yield path, kind


def _mask_file(path: Path, kind: FileKind, draft_folder: Path, *, recognise: bool) -> bool:
    """Masks the known secrets in one file, and with `recognise` new ones. Returns whether it had any."""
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

    # The file is replaced and not written to, since it may be a hard link to a file outside the run.
    draft = draft_folder / DRAFT
    try:
        draft.touch(0o600)
        draft.write_bytes(masked.encode(encoding))
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return True


def _mask_names(copy: Path) -> None:
    """Renames each file and folder whose name holds a known secret."""
    known = process_masker.known.without_words
    if not known.secrets:
        return
    for path in sorted(_paths_in(copy), reverse=True):  # A folder is renamed after what is in it.
        target = path.with_name(known.text(path.name))
        if target != path:
            while target.exists():
                target = target.with_name(f"*{target.name}")
            path.rename(target)
