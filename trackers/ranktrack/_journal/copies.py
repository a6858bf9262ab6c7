"""Decides how long the copies of artifacts stay, so that tracking is never what fills the disk.

A copy is *current* if it is the latest of its name or has an alias, and otherwise *superseded*.

1. A superseded copy is deleted once the backends have it, unless a rewind may soon make it current again.
2. Superseded copies that wait for either have a limit, beyond which the oldest are deleted.
3. Copies of about one size, such as a run's checkpoints, may take a third of the room that the disk would
   have without them. `copy_if_room` makes none that would take more alone, and `Copies` deletes older ones.
4. None of this deletes a copy whose path a reader was given within the last hour.
"""

from __future__ import annotations

import contextlib
import json
import math
import shutil
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ranktrack._journal import files
from ranktrack._journal.layout import FILES
from ranktrack._model.artifacts import BEST, LATEST, Version, aliases_of
from ranktrack._model.entries import ArtifactEntry, FileEntry

MAX_WAITING_BYTES = 10 << 30
"""Superseded copies may take this much."""
MAX_WAITING_SHARE = 0.25
"""They may also take only this share of the room that the disk would have without them."""
IN_USE_SECONDS = 3600

_SHARE = 1 / 3
"""A copy within this share leaves room for the job's next checkpoint, and for a temporary file beside it."""
_SIMILAR = 10
"""Copies have about one size if they differ by at most this factor."""
_NEGLIGIBLE_BYTES = 1 << 20
"""Giving up less than this helps no job."""
_FALLBACKS = 2
"""This many earlier holders of each alias are kept for a rewind, if they have a step."""
_FALLBACKS_WITHOUT_BACKEND = 20
"""More are kept if no backend has them. Each new copy has them all looked at, so they cannot be countless."""
_REVIEW_SECONDS = 60
_DELIVERED = f"{FILES}/delivered"
"""This file has a JSON line for each deleted copy that backends had got: its `end`, and their names."""


class NoRoom(Exception):
    """A copy would take too much of the disk."""


def copy_if_room(source: Path, target: Path) -> bool:
    """Copies the user's file or folder, or raises `NoRoom`. Returns whether another such copy would fit."""
    size, _ = files.stamp(source)
    free = _free_bytes(target.parent)
    if size > max(free * _SHARE, _NEGLIGIBLE_BYTES):
        raise NoRoom(f"it has {size >> 20:,} MiB, and the disk has only {int(free) >> 20:,} MiB left")
    files.copy(source, target)
    return size <= max((free - size) * _SHARE, _NEGLIGIBLE_BYTES)


def mark_in_use(copy: Path) -> None:
    """Keeps a copy from being deleted for a while, if this process may write to the run folder."""
    with contextlib.suppress(OSError):
        _mark_of(copy).touch()


def backends_with(folder: Path, version: Version) -> list[str]:
    """Returns the backends that had got a version when its copy was deleted."""
    with contextlib.suppress(OSError):
        for line in (folder / _DELIVERED).read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # A full disk may have cut the line short.
                end, *backends = json.loads(line)
                if end == version.end:
                    return list(map(str, backends))
    return []


class Copies:
    """Tracks a run folder's copies, and deletes them by the rules above.

    One thread calls it: the disk thread, or that of `ranktrack sync`. Any thread may append to `refused`.
    """

    def __init__(self, earlier: Mapping[str, Sequence[Version]] | None = None) -> None:
        """It shares the `earlier` versions with their replay, and so sees what a later rewind abandons."""
        self.refused: deque[int] = deque()
        """The sizes of the files that found no room for a copy since the last `tidy`."""
        self._versions: dict[str, list[Version]] = {}
        self._latest: dict[tuple[type, str], FileEntry] = {}
        """The latest file under each name, including images and media."""
        for name, versions in (earlier or {}).items():
            for version in versions:
                if isinstance(version.entry, ArtifactEntry):
                    self._versions.setdefault(name, []).append(version)
                    self._latest[ArtifactEntry, name] = version.entry
        self._unsettled = {name for name, versions in self._versions.items() if len(versions) > 1}
        """The names that may have superseded copies."""
        self._new: list[Version] = []
        self._sizes: dict[int, int] = {}
        """The copies' sizes by their `end`, so that each is measured once."""
        self._review_at = -math.inf
        self._review_beyond = math.inf
        """A delivery beyond this offset lets a copy go."""

    def add(self, entry: FileEntry, end: int) -> None:
        """Notes a new copy. `end` is the offset at which its entry ends in the journal."""
        self._latest[type(entry), files.label(entry)] = entry
        if isinstance(entry, ArtifactEntry):
            version = Version(entry, entry.version or 0, end)
            self._versions.setdefault(entry.name, []).append(version)
            self._unsettled.add(entry.name)
            self._new.append(version)

    def tidy(self, folder: Path, delivered: float, backends: Sequence[str]) -> list[str]:
        """Deletes what has to go, and returns what the user should be told of that.

        All of the `backends` have the journal's artifacts up to the offset `delivered`.
        """
        is_due = self._unsettled and (delivered > self._review_beyond or time.monotonic() > self._review_at)
        if not ((self._new or self.refused or is_due) and (folder / FILES).exists()):
            return []
        self._review_at = time.monotonic() + _REVIEW_SECONDS
        self._review_beyond = math.inf
        notices = []

        def delete(version: Version) -> None:
            self._delete(folder, version, backends if version.end <= delivered else ())

        waiting = []
        extra = set()
        fallbacks = _FALLBACKS if _stores(backends) else _FALLBACKS_WITHOUT_BACKEND
        for version, depth in list(self._superseded(folder)):
            if version.end > delivered:
                self._review_beyond = min(self._review_beyond, version.end - 1)
            if depth <= _FALLBACKS or version.end > delivered:
                waiting.append(version)
            elif depth <= fallbacks:
                waiting.append(version)
                extra.add(version.end)
            else:
                delete(version)

        waiting.sort(key=lambda version: (version.end not in extra, version.end))
        held = sum(self._size(folder, version) for version in waiting)
        limit = min(MAX_WAITING_BYTES, (_free_bytes(folder) + held) * MAX_WAITING_SHARE)
        for version in self._first_of(folder, waiting, held - limit):
            delete(version)
            if version.end > delivered:
                notices.append(
                    f"older copies of the artifact {version.entry.name!r} take too much of the disk while "
                    "they wait to be delivered, so the oldest are deleted unsent. The latest is kept"
                )

        # One round for each order of magnitude is enough, however many copies are new.
        new = {self._size(folder, version).bit_length(): version for version in self._new}
        self._new = []
        rounds: list[tuple[int, Version | None]] = [(self._size(folder, each), each) for each in new.values()]
        while self.refused:
            rounds.append((self.refused.popleft(), None))
        for size, newest in rounds:
            for version, is_current in self._in_the_way(folder, size, newest, delivered):
                delete(version)
                if is_current or version.end > delivered:
                    notices.append(
                        "copies of artifacts would take over a third of the disk's room, so the oldest are "
                        "deleted, even if they have an alias or a name of their own. The newest and the "
                        "'best' are kept. With copy=False, an artifact takes no room"
                    )
        return notices

    def forget_lost(self, folder: Path, *, thorough: bool) -> list[str]:
        """Forgets the names whose latest copy someone has deleted, and returns them.

        Unless `thorough`, it makes one call to the disk, and notices only the loss of all copies.
        """
        if not self._latest or (not thorough and (folder / FILES).exists()):
            return []
        lost = [name for name, entry in self._latest.items() if not files.locate(folder, entry)]
        for name in lost:
            del self._latest[name]
        return [name for _, name in lost]

    def _superseded(self, folder: Path) -> Iterator[tuple[Version, float]]:
        """Yields each superseded copy that is not in use, and how far back an alias must move to reach it."""
        for name in list(self._unsettled):
            # A version whose file could not be kept supersedes nothing.
            versions = [version for version in self._versions[name] if _path(folder, version)]
            self._versions[name] = versions
            current = _current(versions)
            if len(current) == len(versions):
                self._unsettled.discard(name)
            newer_holders: Counter[str] = Counter()
            newer_aliases: set[str] = set()
            for version in reversed(versions):
                aliases = {LATEST, *version.entry.aliases}
                if version.is_abandoned:  # A rewind may be a mistake, so it deletes no alias's last copy.
                    depth = math.inf if aliases <= newer_aliases else 0
                else:
                    depth = min(newer_holders[alias] for alias in aliases)
                    newer_holders.update(aliases)
                newer_aliases |= aliases
                if version.end not in current and not _is_in_use(folder, version):
                    yield version, math.inf if version.entry.step is None else depth

    def _in_the_way(
        self, folder: Path, size: int, newest: Version | None, delivered: float
    ) -> list[tuple[Version, bool]]:
        """Returns the copies of about this size that exceed their share, and whether each is current."""
        similar = [
            version
            for versions in self._versions.values()
            for version in versions
            if size / _SIMILAR <= self._size(folder, version) <= size * _SIMILAR
        ]
        held = sum(self._size(folder, version) for version in similar)
        excess = held - max((_free_bytes(folder) + held) * _SHARE, _NEGLIGIBLE_BYTES)
        if excess <= 0:
            return []
        similar.sort(key=lambda version: version.end)
        kept = (newest, aliases_of(similar).get(BEST))
        names = {version.entry.name for version in similar}
        current = {end for name in names for end in _current(self._versions[name])}
        spare = [version for version in similar if version not in kept and not _is_in_use(folder, version)]
        spare.sort(key=lambda each: (each.end in current, each.end > delivered, bool(each.entry.aliases)))
        return [(version, version.end in current) for version in self._first_of(folder, spare, excess)]

    def _first_of(self, folder: Path, versions: Sequence[Version], size: float) -> Iterator[Version]:
        """Yields as few of the versions as have this size together."""
        for version in versions:
            if size <= 0:
                return
            size -= self._size(folder, version)
            yield version

    def _size(self, folder: Path, version: Version) -> int:
        if version.end not in self._sizes:
            path = _path(folder, version)
            self._sizes[version.end] = files.stamp(path)[0] if path else 0
        return self._sizes[version.end]

    def _delete(self, folder: Path, version: Version, backends: Sequence[str]) -> None:
        name = version.entry.name
        self._versions[name].remove(version)
        self._sizes.pop(version.end, None)
        if self._latest.get((ArtifactEntry, name)) is version.entry:
            del self._latest[ArtifactEntry, name]
        path = _path(folder, version)
        if path is None:
            return
        files.delete(path)
        stores = _stores(backends)
        with contextlib.suppress(OSError):
            _mark_of(path).unlink(missing_ok=True)
            if stores:
                with (folder / _DELIVERED).open("a") as file:
                    file.write(json.dumps([version.end, *stores]) + "\n")


def _stores(backends: Sequence[str]) -> list[str]:
    return [backend for backend in backends if backend != "webhook"]  # That one takes no files.


def _current(versions: Sequence[Version]) -> set[int]:
    """Returns the `end` of each version that is the latest or has an alias."""
    return {version.end for version in aliases_of(versions).values()}


def _path(folder: Path, version: Version) -> Path | None:
    assert isinstance(version.entry, ArtifactEntry)
    return files.locate(folder, version.entry)


def _mark_of(copy: Path) -> Path:
    return copy.parent.with_suffix(".used")


def _is_in_use(folder: Path, version: Version) -> bool:
    path = _path(folder, version)
    try:
        return path is not None and time.time() - _mark_of(path).stat().st_mtime < IN_USE_SECONDS
    except OSError:
        return False


def _free_bytes(folder: Path) -> float:
    """Returns the room on the folder's disk. Some FUSE file systems report no size, and have no limit."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else math.inf
