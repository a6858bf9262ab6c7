"""Chooses and locks the folder of a tracker that attaches to a run, and tells of keys that roles share.

A tracker continues the first of its role's folders that is free, so a role's steps go on over its restarts,
and a run has only as many folders as it had processes at one time. A pending tracker begins in a new folder,
since it may yet be removed, and is copied into a free one when it is committed.
"""

from __future__ import annotations

import contextlib
import itertools
import time
import zlib
from pathlib import Path

from ranktrack._journal import attached, locks
from ranktrack._journal.layout import FILES, TOLD, WRITER_LOCK, is_run
from ranktrack._journal.read import artifacts, parts, summary
from ranktrack._journal.write.folder import try_lock
from ranktrack._model import roles
from ranktrack._model.records import TrackerError
from ranktrack._runtime.threads import start_thread
from ranktrack._runtime.warnings import Warnings, say

_FIRST_LOOK = 10.0
"""Shared keys are sought after this many seconds, and again whenever the tracker is twice as old."""
_LAST_LOOK = 2.0
"""The end of a run waits this many seconds for the last look."""


def likely_folder(run: Path, role: str, own: Path | None) -> Path:
    """Returns the folder that a tracker will get, unless another is quicker. `own` is the one that it has."""
    for folder in attached.folders(run):
        if attached.role_of(folder) == role and not locks.is_held(folder / WRITER_LOCK):
            return folder
    return own or next(folder for folder in attached.candidates(run, role) if not is_run(folder))


def lock_folder(likely: Path, role: str, *, is_pending: bool) -> tuple[Path, locks.WriterLock]:
    """Locks `likely`, or else the first free one of the role's folders."""
    for folder in itertools.chain([likely], attached.candidates(attached.run_of(likely), role)):
        if is_pending and is_run(folder):
            continue
        lock = try_lock(folder, is_pending=is_pending)
        if not (lock or locks.is_held(folder / WRITER_LOCK)):  # A reader has held it for an instant.
            lock = try_lock(folder, is_pending=is_pending)
        if lock and is_pending and is_run(folder):  # Another tracker has come and gone meanwhile.
            lock.close()
        elif lock:
            return folder, lock
    raise AssertionError("the candidates never end")


class SharedKeyWatch:
    """Looks now and then for keys that several roles log. Each look has a thread, since it may block."""

    def __init__(self, warn: Warnings) -> None:
        self._warn = warn
        self._began = time.monotonic()
        self._due = self._began + _FIRST_LOOK

    def look_if_due(self, folder: Path) -> None:
        now = time.monotonic()
        if now >= self._due:
            self._due = now + (now - self._began)
            self._look(folder, 0)

    def look_at_end(self, folder: Path) -> None:
        self._look(folder, _LAST_LOOK)

    def _look(self, folder: Path, wait: float) -> None:
        thread = start_thread("keys", lambda: _tell_of_shared_keys(attached.run_of(folder)), self._warn)
        if thread.ident:
            thread.join(wait)
        elif wait:  # Python 3.12 starts no thread at exit.
            _tell_of_shared_keys(attached.run_of(folder))


def _tell_of_shared_keys(run: Path) -> None:
    """Says which keys and artifacts several roles log, unless one of the run's processes has said so."""
    with contextlib.suppress(OSError, TrackerError):  # `ranktrack show` says it too.
        if not attached.folders(run):
            return
        training = summary.load_synopsis(run, summary.load(run), lambda message: None)
        shared: dict[str, list[str]] = {}
        for _, names in parts.saved_results(run, training, lambda message: None):
            shared |= roles.shared({"": names})
        renamed = _renamed_artifacts(run)
        if not (shared or renamed):
            return
        told = run / TOLD
        with contextlib.closing(locks.Lock(told)) as lock:
            if not lock.acquire():
                return
            known = set(told.read_text().split())
            new = {key: names for key, names in shared.items() if _digest(key) not in known}
            notices = [notice for notice in renamed if _digest(notice) not in known]
            if new or notices:
                told.write_text(" ".join([*known, *map(_digest, [*new, *notices])]))
            if new:
                say(roles.shared_notice(new))
            if notices:
                say(notices[0])


def _renamed_artifacts(run: Path) -> list[str]:
    """Returns a notice for each artifact that has its role in front."""
    if not any((folder / FILES).exists() for folder in attached.folders(run)):  # This spares the replays.
        return []
    return [
        f"several roles log the artifact {first.entry.name!r}. All are kept, and an attached role's has the "
        f"role in front, as in {name!r}"
        for name, (first, *_) in artifacts.versions(run).items()
        if name != first.entry.name
    ]


def _digest(key: str) -> str:
    """Stands for a key in the file, since the key might turn out to hold a secret."""
    return f"{zlib.crc32(ascii(key).encode()):08x}"
