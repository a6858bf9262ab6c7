"""Tells our files in TensorBoard's folder from those of the script, which may write there too."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from ranktrack.backends import _json_file

MANIFEST = ".ranktrack-files"
_OUR_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}\.\d+")  # A `SummaryWriter` names its host.
_USUAL_NAMES = "console.log", "params.json", "labels.json", "artifacts"
_STAMPED_BYTES = 4096


def own_event_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("events.out.tfevents.*") if _OUR_EVENTS.fullmatch(path.name)]


def files_at(path: Path) -> list[Path]:
    """The file or link itself, or all files and links below the folder."""
    found = [path] if path.is_symlink() else [path, *path.rglob("*")]
    return [each for each in found if each.is_symlink() or each.is_file()]


class OwnFiles:
    """Keeps a stamp of each file that we may replace. A file that does not match its stamp is the user's.

    Event files, media and tables need none, since their names are unmistakable.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps: dict[str, str | None] = _json_file.load(folder / MANIFEST)
        """By the file's relative path. None means that it is being written."""
        if own_event_files(folder) and not (folder / MANIFEST).exists():
            for name in _USUAL_NAMES:  # The folder is from a release that kept no list.
                self._stamp(folder / name)

    def place_for(self, name: str) -> Path:
        """The path for `name`, or one like "NAME-ranktrack-1" if the user has files there."""
        usual = self._folder / name
        others = (usual.with_stem(f"{usual.stem[:200]}-ranktrack-{n}") for n in itertools.count(1))
        return next(path for path in itertools.chain([usual], others) if self.has_all(path))

    def has_all(self, path: Path) -> bool:
        """Whether everything at `path` is ours."""
        return all(map(self._has, files_at(path)))

    def all_files(self) -> list[Path]:
        paths = (self._folder / name for name in self._stamps)
        return [path for path in paths if path.is_file() and self._has(path)]

    @contextlib.contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Around a change to a file or folder that is ours. After a crash in between, it still is."""
        self._stamps[self._name(path)] = None
        _json_file.save(self._folder / MANIFEST, self._stamps)
        try:
            yield
        finally:
            self._stamp(path)
            _json_file.save(self._folder / MANIFEST, self._stamps)

    def _has(self, file: Path) -> bool:
        name = Path(self._name(file))
        if any(self._stamps.get(each.as_posix(), "") is None for each in (name, *name.parents)):
            return True
        return not file.is_symlink() and self._stamps.get(name.as_posix()) == _stamp_of(file)

    def _stamp(self, path: Path) -> None:
        name = self._name(path)
        self._stamps = {key: x for key, x in self._stamps.items() if not f"{key}/".startswith(f"{name}/")}
        self._stamps |= {self._name(file): _stamp_of(file) for file in files_at(path) if file.is_file()}

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


def _stamp_of(path: Path) -> str:
    """Its size and both its ends. A file's times would not survive a copy of the folder."""
    try:
        with path.open("rb") as file:
            start = file.read(_STAMPED_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _STAMPED_BYTES))
            return f"{size} {zlib.crc32(start + file.read()):08x}"
    except PermissionError:
        return "unreadable"
