"""Masks a secret in all that the run folder held before the secret became known."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec

from ranktrack._journal import files, masking
from ranktrack._journal import lines as rewrites
from ranktrack._journal.layout import JOURNAL, RANKS, STALLS, SYNOPSIS
from ranktrack._journal.read import index
from ranktrack._journal.write.folder import RunFolder
from ranktrack._model.entries import ArtifactEntry, MediaEntry
from ranktrack._model.secrets import KnownSecrets, process_masker
from ranktrack._runtime.warnings import Warnings, is_shortage

_CHUNK = 1 << 20
_SLICE = 0.05  # seconds for which new entries may have to wait
_FILE_LINE = re.compile(rb'","kind":"(?:artifact|media)",.*')  # from the end of the checksum
_decode_file_entry = msgspec.json.Decoder(ArtifactEntry | MediaEntry).decode


class Scrubber:
    """Goes through the journal and the logged files once for each batch of new secrets, in slices.

    No secret is stored, so it cannot tell what an earlier attempt knew, and goes through a resumed run
    once as well. The disk thread calls it, between its writes. Any thread may read `is_done`.
    """

    def __init__(self, folder: RunFolder, warn: Warnings, progress: Callable[[], object]) -> None:
        self._warn = warn
        self._progress = progress
        self._folder = folder
        self._known = KnownSecrets()
        """What the present pass, or else the last one, looks for."""
        self._offset = 0
        self._stop = 0
        """What lies beyond was masked as it was written."""
        self._files: deque[ArtifactEntry | MediaEntry] = deque()
        self._is_in_pass = False
        self._has_recovered = False
        self._is_refused = False

    @property
    def is_done(self) -> bool:
        """Whether there is nothing to wait for."""
        return self._is_refused or not (self._has_news or self._is_in_pass)

    @property
    def _has_news(self) -> bool:
        return len(process_masker.known.secrets) > len(self._known.secrets)

    def work(self, folder: RunFolder) -> None:
        """Does one slice. What the disk refuses is tried again in the next."""
        if folder is not self._folder:  # it was rebuilt, from a journal that may not have been masked yet
            self._folder = folder
            self._known = KnownSecrets()
            self._is_in_pass = False
        if self._has_recovered and not (self._has_news or self._is_in_pass):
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
        """Other threads and ranks write these files, and may have done so since the last pass."""
        if self._folder.is_in_place:
            self._mask_states()
        if self._is_in_pass:
            self._warn(
                f"{self._folder.path} was not searched for secrets to its end, and may still hold one: "
                "raise RANKTRACK_FINISH_TIMEOUT"
            )

    def _step(self) -> None:
        if not self._is_in_pass:
            self._is_in_pass = True
            self._known = process_masker.known
            self._offset = 0
            self._stop = self._folder.size
        elif self._files:
            self._mask_copy(self._files[0])
            self._files.popleft()
        elif self._offset < self._stop:
            self._mask_chunk()
        else:
            self._mask_states()
            self._is_in_pass = False

    def _mask_chunk(self) -> None:
        with self._journal() as journal:
            old = _whole_lines(journal, self._offset, self._stop)
            new = masking.mask_lines(old, self._known)
            if new != old:
                self._overwrite(journal, _changed_lines(old, new, self._offset))
        for rest in _FILE_LINE.findall(new):
            with contextlib.suppress(msgspec.DecodeError):
                self._files.append(_decode_file_entry(b"{" + rest.removeprefix(b'",')))
        self._offset = self._offset + len(old) if old else self._stop

    def _overwrite(self, journal: int, lines: Mapping[int, bytes]) -> None:
        path = self._folder.path
        with contextlib.suppress(OSError):  # on a full disk, masking matters more than a safe rewrite
            rewrites.announce_rewrite(path, lines)
        for offset, line in lines.items():
            os.pwrite(journal, line, offset)
        _delete_caches(path)  # before the lines are struck off, so that it is done again after a kill
        with contextlib.suppress(OSError):
            rewrites.announce_rewrite(path, {})
        _delete_caches(path)  # a reader may have saved one just before the mark changed

    def _recover(self) -> None:
        """Completes the rewrite in which an earlier writer was killed."""
        lines = rewrites.announced_lines(self._folder.path)
        if lines:
            with self._journal() as journal:
                self._overwrite(journal, {at: line for at, line in lines.items() if _fits(journal, at, line)})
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

    def _mask_states(self) -> None:
        for name in RANKS, STALLS:
            with contextlib.suppress(OSError), (self._folder.path / name).open("r+b") as file:
                old = file.read()
                new = masking.mask_lines(old, process_masker.known)
                if new != old:
                    os.pwrite(file.fileno(), new, 0)

    @contextlib.contextmanager
    def _journal(self) -> Iterator[int]:
        with (self._folder.path / JOURNAL).open("r+b", buffering=0) as file:
            yield file.fileno()


def _whole_lines(journal: int, begin: int, stop: int) -> bytes:
    """About a chunk of them, and one at least. None if the journal was cut short."""
    size = _CHUNK
    while True:
        data = os.pread(journal, min(size, stop - begin), begin)
        if b"\n" in data or len(data) < size:
            return data[: data.rfind(b"\n") + 1]
        size *= 4


def _changed_lines(old: bytes, new: bytes, offset: int) -> dict[int, bytes]:
    changed = {}
    for before, after in zip(old.split(b"\n"), new.split(b"\n"), strict=True):
        if before != after:
            changed[offset] = after + b"\n"
        offset += len(before) + 1
    return changed


def _fits(journal: int, offset: int, line: bytes) -> bool:
    """Whether the journal has a line of that size there. It may have been cut or exchanged since."""
    before = os.pread(journal, 1, offset - 1) if offset else b"\n"
    return before == b"\n" and os.pread(journal, len(line), offset).find(b"\n") == len(line) - 1


def _delete_caches(folder: Path) -> None:
    index.delete_state(folder)
    (folder / SYNOPSIS).unlink(missing_ok=True)
