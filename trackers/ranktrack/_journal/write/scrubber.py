"""Masks a secret in all that the run folder held before the secret became known.

A script may print a token first, and put it into its environment only later. The `Scrubber` then makes a
*pass*: it goes through the journal, overwrites each line that holds the secret, and masks the logged files
that it finds named there. `lines` explains how readers cope with a line that is being overwritten.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec

from ranktrack._journal import causes, files, lines, masking
from ranktrack._journal.layout import CAUSES, JOURNAL, RANKS, STALLS, SYNOPSIS
from ranktrack._journal.read import index
from ranktrack._journal.write.folder import RunFolder
from ranktrack._model.entries import ArtifactEntry, MediaEntry
from ranktrack._model.secrets import KnownSecrets, process_masker
from ranktrack._runtime.warnings import Warnings, is_shortage

_CHUNK = 1 << 20
"""One step of a pass searches about this many bytes of the journal, which takes a few milliseconds."""
_SLICE = 0.05
"""A call of `work` takes about this many seconds, for which new entries have to wait."""

_FILE_LINE = re.compile(rb'",("kind":"(?:artifact|media)",.*)')
"""This finds the body of a line that names a searchable file, from the end of the line's checksum."""
_decode_file_entry = msgspec.json.Decoder(ArtifactEntry | MediaEntry).decode


class Scrubber:
    """Makes one pass over the run folder for each batch of new secrets, in short slices.

    No secret is stored, so it cannot tell what an earlier attempt knew, and makes a pass over a resumed run
    as well. The disk thread calls it between its writes. Any thread may read `is_done`.
    """

    def __init__(self, folder: RunFolder, warn: Warnings, progress: Callable[[], object]) -> None:
        self._folder = folder
        self._warn = warn
        self._progress = progress
        self._has_recovered = False
        self._is_refused = False
        self._is_in_pass = False
        self._known = KnownSecrets()
        """The secrets that the present pass, or else the last one, looks for."""
        self._offset = 0
        self._stop = 0
        """The journal's size when the pass began. What lies beyond was masked as it was written."""
        self._files: deque[ArtifactEntry | MediaEntry] = deque()
        """The entries that the pass has found, and whose files it has yet to mask."""

    @property
    def is_done(self) -> bool:
        """Whether there is nothing to wait for, because all is masked or because the disk refuses."""
        return self._is_refused or not self._has_work

    @property
    def _has_work(self) -> bool:
        return len(process_masker.known.secrets) > len(self._known.secrets) or self._is_in_pass

    def work(self, folder: RunFolder) -> None:
        """Does one slice of the work. What the disk refuses is tried again in the next."""
        if folder is not self._folder:  # It was rebuilt, from a journal that may not have been masked yet.
            self._folder = folder
            self._known = KnownSecrets()
            self._is_in_pass = False
        if self._has_recovered and not self._has_work:
            return
        self._is_refused = not folder.is_in_place
        if self._is_refused:
            return
        end = time.monotonic() + _SLICE
        try:
            if not self._has_recovered:
                self._recover()
            while not self.is_done and time.monotonic() < end:
                self._step()
                self._progress()
        except OSError as error:
            self._is_refused = True
            if is_shortage(error):
                self._warn.of_shortage(error)
            else:
                self._warn(f"cannot mask a secret in {folder.path} for now: {error.strerror}", "masking")

    def finish(self) -> None:
        """Masks the files that others may have written since the last pass, and warns if a pass is open."""
        if self._folder.is_in_place:
            self._mask_diagnosis_files()
        if self._is_in_pass:
            self._warn(
                f"{self._folder.path} was not searched for secrets to its end, and may still hold one: "
                "raise RANKTRACK_FINISH_TIMEOUT"
            )

    def _step(self) -> None:
        """Does the next small part of a pass."""
        if not self._is_in_pass:
            self._is_in_pass = True
            self._known = process_masker.known
            self._offset = 0
            self._stop = self._folder.size
        elif self._files:
            self._mask_copy(self._files[0])
            self._files.popleft()  # The entry is removed last, so that it is tried again after an error.
        elif self._offset < self._stop:
            self._mask_chunk()
        else:
            self._mask_diagnosis_files()
            self._is_in_pass = False

    def _mask_chunk(self) -> None:
        with self._open_journal() as journal:
            old = _read_lines(journal, self._offset, self._stop)
            new = masking.mask_lines(old, self._known)
            if new != old:
                self._overwrite(journal, _changed_lines(old, new, self._offset))
        for body in _FILE_LINE.findall(new):
            with contextlib.suppress(msgspec.DecodeError):
                self._files.append(_decode_file_entry(b"{" + body))
        self._offset = self._offset + len(old) if old else self._stop

    def _overwrite(self, journal: int, new_lines: Mapping[int, bytes]) -> None:
        """Writes lines at their offsets, in a way that survives concurrent readers and a kill."""
        path = self._folder.path
        with contextlib.suppress(OSError):  # On a full disk, masking matters more than a safe rewrite.
            lines.announce_rewrite(path, new_lines)
        for offset, line in new_lines.items():
            os.pwrite(journal, line, offset)
        _delete_caches(path)  # This comes before the list is emptied, so that it is repeated after a kill.
        with contextlib.suppress(OSError):
            lines.announce_rewrite(path, {})
        _delete_caches(path)  # A reader may have saved a cache just before the mark changed.

    def _recover(self) -> None:
        """Completes the rewrite in which an earlier writer was killed, if there is one."""
        announced = lines.announced_lines(self._folder.path)
        if announced:
            with self._open_journal() as journal:
                fitting = {offset: line for offset, line in announced.items() if _fits(journal, offset, line)}
                self._overwrite(journal, fitting)
        self._has_recovered = True

    def _mask_copy(self, entry: ArtifactEntry | MediaEntry) -> None:
        try:
            copy = files.locate(self._folder.path, entry)
            if copy and masking.mask_stored_copy(copy, self._progress):
                self._warn(files.masking_notice(files.label(entry)), files.MASKING_TOPIC)
        except OSError as error:
            if is_shortage(error):
                raise
            self._warn(f"could not mask the secrets in {files.label(entry)!r}: {error}")

    def _mask_diagnosis_files(self) -> None:
        left = [f"{CAUSES}/{name}" for name in causes.names(self._folder.path)]
        for name in RANKS, STALLS, *left:
            with contextlib.suppress(OSError), (self._folder.path / name).open("r+b") as file:
                old = file.read()
                new = masking.mask_lines(old, process_masker.known)
                if new != old:
                    os.pwrite(file.fileno(), new, 0)

    @contextlib.contextmanager
    def _open_journal(self) -> Iterator[int]:
        with (self._folder.path / JOURNAL).open("r+b", buffering=0) as file:
            yield file.fileno()


def _read_lines(journal: int, begin: int, stop: int) -> bytes:
    """Reads about a chunk of entire lines, and at least one. Returns b"" if the journal was cut short."""
    size = _CHUNK
    while True:
        data = os.pread(journal, min(size, stop - begin), begin)
        if b"\n" in data or len(data) < size:
            return data[: data.rfind(b"\n") + 1]
        size *= 4


def _changed_lines(old: bytes, new: bytes, offset: int) -> dict[int, bytes]:
    """Returns the lines of `new` that differ, by their offsets. `offset` is that of the first line."""
    changed = {}
    for before, after in zip(old.split(b"\n"), new.split(b"\n"), strict=True):
        if before != after:
            changed[offset] = after + b"\n"
        offset += len(before) + 1
    return changed


def _fits(journal: int, offset: int, line: bytes) -> bool:
    """Returns whether the journal, which may have been cut or exchanged, has a line of that size there."""
    before = os.pread(journal, 1, offset - 1) if offset else b"\n"
    return before == b"\n" and os.pread(journal, len(line), offset).find(b"\n") == len(line) - 1


def _delete_caches(folder: Path) -> None:
    index.delete_state(folder)
    (folder / SYNOPSIS).unlink(missing_ok=True)
