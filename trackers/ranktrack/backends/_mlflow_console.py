"""The console log, in a store that cannot append: `console.log`, `console.2.log` and so on."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ranktrack._model.records import Console
from ranktrack.backends._mlflow_errors import is_overwrite_refused
from ranktrack.backends._scratch import file_of

if TYPE_CHECKING:
    from mlflow import MlflowClient

SMALL, LARGE = 32_000, 4_000_000
"""Bytes. A small file may be uploaded again for any new text, and a large one never is."""
LONGEST_WAIT = 60.0
"""Seconds for which text is held back."""


class ConsoleLog:
    """Uploads the last file again only once it has grown by a quarter, so traffic follows the text.

    Text that has waited too long for that goes into a new file, unless the last one is small.
    """

    def __init__(self, client: MlflowClient, run_id: str, stem: str) -> None:
        self._client, self._id, self._stem = client, run_id, stem
        self._number, self._stored = 1, b""  # the last file
        self._waiting, self._uploaded_at = b"", -math.inf
        self._offset: int | None = None  # of the next record
        self._ahead = b""  # what an earlier uploader stored from that offset on
        self._can_overwrite = True

    def add(self, records: Sequence[Console]) -> None:
        """If this raises, none of the records was taken."""
        if self._offset is None:
            self._load(records[0].offset)
        records = [record for record in records if record.offset >= (self._offset or 0)]
        if not records:
            return
        text = "".join(record.text for record in records).encode()
        # Offsets alone cannot tell a repeat: a journal that lost its end gives them to new text.
        repeated = min(len(text), len(self._ahead))
        is_repeat = _is_same(text[:repeated], self._ahead[:repeated])
        waiting = self._waiting + (text[repeated:] if is_repeat else text)
        self._waiting = b"" if self._upload_if_due(waiting) else waiting
        self._ahead = self._ahead[repeated:] if is_repeat else b""
        self._offset = records[-1].offset + len(records[-1].text.encode())

    def flush(self, *, now: bool = False) -> bool:
        """Returns whether all text is stored."""
        if self._upload_if_due(self._waiting, now=now):
            self._waiting = b""
        return not self._waiting

    def _upload_if_due(self, text: bytes, *, now: bool = False) -> bool:
        # Where nothing can be overwritten, each upload makes a file.
        is_worth_it = len(text) >= (len(self._stored) / 4 if self._can_overwrite else SMALL)
        if not text or not (now or is_worth_it or time.monotonic() - self._uploaded_at > LONGEST_WAIT):
            return False
        extends = (
            self._can_overwrite and len(self._stored) < LARGE and (is_worth_it or len(self._stored) < SMALL)
        )
        number, content = (self._number, self._stored + text) if extends else (self._number + 1, text)
        try:
            with file_of(content, self._name(number)) as file:
                self._client.log_artifact(self._id, str(file))
        except Exception as error:
            if not is_overwrite_refused(error):
                raise
            # The file may also be from an upload whose answer was lost, and then it has some of the text.
            self._number, self._stored, self._can_overwrite = number, self._download(number), False
            self._upload_if_due(content[len(self._stored) :], now=True)
            return True
        self._number, self._stored, self._uploaded_at = number, content, time.monotonic()
        return True

    def _load(self, offset: int) -> None:
        sizes = {file.path: file.file_size or 0 for file in self._client.list_artifacts(self._id)}
        number, end, stored, ahead = 1, 0, b"", b""
        while self._name(number) in sizes:
            begin, end = end, end + sizes[self._name(number)]
            if end > offset or self._name(number + 1) not in sizes:
                stored = self._download(number)
                ahead += stored[max(0, offset - begin) :]
            number += 1
        self._number, self._stored, self._ahead, self._offset = max(1, number - 1), stored, ahead, offset

    def _download(self, number: int) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            return Path(self._client.download_artifacts(self._id, self._name(number), scratch)).read_bytes()

    def _name(self, number: int) -> str:
        return f"{self._stem}.{number}.log" if number > 1 else f"{self._stem}.log"


def _is_same(text: bytes, stored: bytes) -> bool:
    """A secret that became known in between has a star for each byte in one of them."""
    return text == stored or all(
        new == old or ord("*") in (new, old) for new, old in zip(text, stored, strict=True)
    )
