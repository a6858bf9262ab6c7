"""Reading a live run, whose tentative folder may be removed for the real one at any moment."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ranktrack._journal import lines, summary
from ranktrack._model.records import TrackerError
from ranktrack._runtime import Warnings, say, wait_until

T = TypeVar("T")

_LONGEST_GAP = 5.0


def patiently(folder: Path, read: Callable[[], T]) -> T:
    """If `read` fails, waits for the real run. That has the same folder, unless it got an id of its own."""
    with contextlib.suppress(TrackerError):
        return read()
    if not wait_until(lambda: summary.is_run(folder), _LONGEST_GAP):
        raise TrackerError(
            f"the run {folder} is gone: it was deleted or moved, or its job has given it another id. "
            "See `ranktrack ls`"
        )
    return read()


def follow(folder: Path, watch: Callable[[lines.JournalReader], T]) -> T:
    """Calls `watch` anew for each journal that the folder gets. It must return once its own has gone."""
    open_journal = functools.partial(lines.open_reader, folder, Warnings())
    journal = patiently(folder, open_journal)
    while True:
        with contextlib.closing(journal):
            try:
                result = watch(journal)
                if journal.is_in_place:
                    return result
            except (TrackerError, FileNotFoundError):
                if journal.is_in_place:
                    raise
        journal = patiently(folder, open_journal)
        say(f"the run {folder.name} was written anew, as when it gets its name: following it from its start")
