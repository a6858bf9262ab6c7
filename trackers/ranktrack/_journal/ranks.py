"""ranks.json: the latest state of every rank, for `why` and `ranks`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from ranktrack._journal import masking
from ranktrack._journal.summary import replace_file
from ranktrack._model.evidence import RankState
from ranktrack._model.secrets import process_masker
from ranktrack._runtime import Warnings, start_thread, wait_until

RANKS = "ranks.json"
_LONGEST_WAIT = 0.5


class Ranks(msgspec.Struct, frozen=True):
    time: float
    world_size: int
    states: list[RankState]
    """Of those that have joined, in order."""


class RanksFile:
    """Writes on a thread of its own, since the disk may be frozen. One thread calls it."""

    def __init__(self, warn: Warnings) -> None:
        self._warn = warn
        self._is_writing: Callable[[], bool] = lambda: False

    def save(self, folder: Path, ranks: Ranks, *, wait: bool) -> None:
        def write() -> None:
            with contextlib.suppress(OSError):  # the journal reports a folder that is full or gone
                replace_file(folder / RANKS, masking.lines(data, process_masker.known))

        def is_done() -> bool:
            return wait_until(lambda: not self._is_writing(), _LONGEST_WAIT * wait)

        if is_done():
            data = msgspec.json.encode(ranks)
            self._is_writing = start_thread("ranks", write, self._warn).is_alive
            is_done()


def read(folder: Path) -> Ranks | None:
    """None for a run without diagnosis, and in a run's first second."""
    try:
        return msgspec.json.decode((folder / RANKS).read_bytes(), type=Ranks)
    except (OSError, msgspec.DecodeError):
        return None
