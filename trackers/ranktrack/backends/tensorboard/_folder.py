"""The files beside TensorBoard's events: artifacts, media, whole tables, the console and JSON files.

`TensorBoardFiles` writes them. The script may write into the same folder, so `OwnFiles` tells our files from
the script's, which are never replaced. `mask_folder` masks a secret that became known after our files were
written.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ranktrack._model.backend import KindRefused
from ranktrack._model.records import Artifact, Console, Media, TrackerError
from ranktrack.backends import _files
from ranktrack.backends._names import NOT_A_PATH, AdaptedNames, NameRule, media_file
from ranktrack.backends._tables import RowSpan, TablePart, spans_in
from ranktrack.backends._text import as_text
from ranktrack.backends.tensorboard._events import EventFile, checksum, write_at

FILE = NameRule("artifact", 250, reserved=NOT_A_PATH, file=True)
FOLDER = NameRule("key", 200, reserved=NOT_A_PATH, file=True)
_SHOWN_ROWS = 100
"""The rows of each part that are also shown as text. The CSV file has them all."""
MANIFEST = ".ranktrack-files"
"""The file that lists our files with their stamps."""
_OUR_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}\.\d+")
"""Matches the names of our event files. Those of a `SummaryWriter` also name its host."""
_USUAL_NAMES = "console.log", "params.json", "labels.json", "artifacts"
_STAMPED_BYTES = 4096
"""The bytes at each end of a file that its stamp covers, so that stamping a checkpoint is cheap."""
_MEDIA_OR_TABLE = re.compile(r"step--?\d+-\d+\.\w+|rows-\d+-\d+-\d+\.csv")
_RECORD_HEADER = struct.Struct("<Q4x")
"""The start of a TFRecord: the length of its data, and the checksum of that length."""
_CHECKSUM_BYTES = 4
"""The size of the checksum that follows a TFRecord's data."""
_CHUNK_BYTES = 1 << 20
"""How much of a file is held in memory at once while it is masked."""


class TensorBoardFiles:
    """Writes the plain files of one run's folder, and is the `TableStore` of its tables."""

    def __init__(self, folder: Path, events: EventFile, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._events = events
        self.own = OwnFiles(folder)
        self._files = AdaptedNames(FILE, warn)
        self._folders = AdaptedNames(FOLDER, warn)

    def add_artifact(self, artifact: Artifact) -> None:
        target = self.own.path_for(f"artifacts/{self._files[artifact.name]}")
        with self.own.writing(target):
            self._copy(artifact.path, target)

    def add_console(self, records: Sequence[Console]) -> None:
        """Writes each record at its offset in `console.log`, so that a repeat changes nothing."""
        path = self.own.path_for("console.log")
        with self.own.writing(path):
            for record in records:
                # A file that begins in the middle of the run is shorter than the offset.
                size = path.stat().st_size if path.exists() else 0
                write_at(path, min(record.offset, size), record.text.encode())

    def load_json(self, name: str) -> dict[str, Any]:
        return _files.load_json(self.own.path_for(name))

    def save_json(self, name: str, values: Mapping[str, Any]) -> None:
        path = self.own.path_for(name)
        with self.own.writing(path):
            _files.save_json(path, values)

    def add_media(self, media: Media) -> None:
        self._copy(media.path, self._folder / "media" / media_file(self._folders[media.key], media))

    def spans(self, key: str) -> list[RowSpan]:
        return spans_in(file.name for file in (self._folder / "tables" / self._folders[key]).glob("*.csv"))

    def put(self, part: TablePart) -> None:
        """Stores a part as a CSV file, and shows its first rows as a text."""
        name = self._folders[part.key]
        folder = self._folder / "tables" / name
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / ".rows.ranktrack-new"
        draft.write_bytes(part.csv())
        draft.replace(folder / f"{part.span.name}.csv")
        columns = part.columns
        shown = replace(part, rows=part.rows[:_SHOWN_ROWS]).cells(columns, as_text)
        self._events.add_table(f"ranktrack/tables/{name}", [columns, *shown], part.span.time / 1000)

    def _copy(self, source: Path, target: Path) -> None:
        try:
            _replace(target, source)
        except OSError as error:  # A disk with no room for a checkpoint may still take events.
            raise KindRefused(f"a file could not be copied to {self._folder}: {error}") from error


def _replace(target: Path, source: Path) -> None:
    """Replaces the file or folder `target` by a copy of `source`, made of hard links where possible."""
    for parent in target.parents:
        if parent.is_file():
            raise TrackerError(f"the artifact {parent.name!r} is a file, so it cannot hold {target.name!r}")
    if target.is_dir():
        shutil.rmtree(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_link_or_copy)
    else:
        _link_or_copy(source, target)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


class OwnFiles:
    """Keeps a stamp of each file that we may replace. A file that does not match its stamp is the user's.

    Event files, media and tables need none, since their names are unmistakable.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps: dict[str, str | None] = _files.load_json(folder / MANIFEST)
        """The stamp of each file, by its relative path. None means that it is being written."""
        if own_event_files(folder) and not (folder / MANIFEST).exists():
            for name in _USUAL_NAMES:  # The folder is from a release that kept no list.
                self._stamp(folder / name)

    def path_for(self, name: str) -> Path:
        """Returns the path for `name`, or one like "NAME-ranktrack-1" if the user has files there."""
        usual = self._folder / name
        others = (usual.with_stem(f"{usual.stem[:200]}-ranktrack-{n}") for n in itertools.count(1))
        return next(path for path in itertools.chain([usual], others) if self.has_all(path))

    def has_all(self, path: Path) -> bool:
        """Returns whether everything at `path` is ours. That is true if nothing is there."""
        return all(map(self._has, files_at(path)))

    def all_files(self) -> list[Path]:
        paths = (self._folder / name for name in self._stamps)
        return [path for path in paths if path.is_file() and self._has(path)]

    @contextlib.contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Wraps a change to a file or folder that is ours.

        After a crash in between, it still counts as ours.
        """
        self._stamps[self._name(path)] = None
        _files.save_json(self._folder / MANIFEST, self._stamps)
        try:
            yield
        finally:
            self._stamp(path)
            _files.save_json(self._folder / MANIFEST, self._stamps)

    def _has(self, file: Path) -> bool:
        name = Path(self._name(file))
        if any(self._stamps.get(each.as_posix(), "") is None for each in (name, *name.parents)):
            return True
        return not file.is_symlink() and self._stamps.get(name.as_posix()) == _stamp_of(file)

    def _stamp(self, path: Path) -> None:
        """Replaces the stamps of all that is at `path` by those of the files that are there now."""
        name = self._name(path)
        self._stamps = {key: x for key, x in self._stamps.items() if not f"{key}/".startswith(f"{name}/")}
        self._stamps |= {self._name(file): _stamp_of(file) for file in files_at(path) if file.is_file()}

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


def own_event_files(folder: Path) -> list[Path]:
    """Returns the event files that ranktrack has written into the folder."""
    return [path for path in folder.glob("events.out.tfevents.*") if _OUR_EVENTS.fullmatch(path.name)]


def files_at(path: Path) -> list[Path]:
    """Returns the file or link itself, or all files and links below the folder."""
    found = [path] if path.is_symlink() else [path, *path.rglob("*")]
    return [each for each in found if each.is_symlink() or each.is_file()]


def _stamp_of(path: Path) -> str:
    """Returns the file's size and a checksum of both its ends.

    Its times would not survive a copy of the folder.
    """
    try:
        with path.open("rb") as file:
            start = file.read(_STAMPED_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _STAMPED_BYTES))
            return f"{size} {zlib.crc32(start + file.read()):08x}"
    except PermissionError:
        return "unreadable"


def mask_folder(
    folder: Path, own: OwnFiles, overwrite: Callable[[bytes], bytes], mask_file: Callable[[Path], object]
) -> None:
    """Masks the known secrets in all our files. The arguments are those of `mask_stored`.

    `overwrite` keeps the length, which the events and the console's offsets count on.
    """
    for path in own_event_files(folder):
        _mask_events(path, overwrite)
    paths = own.all_files()
    artifacts = folder / "artifacts"
    if own.has_all(artifacts):  # Masking the folder as a whole covers the names in it too.
        paths = [artifacts, *(path for path in paths if path.parent == folder)]
    for path in paths:
        with own.writing(path):
            if path.parent == folder and path.suffix == ".log":
                _mask_lines(path, overwrite)
            else:
                mask_file(path)
    for name in ("media", "tables"):
        files = files_at(folder / name)
        ours = [path for path in files if _MEDIA_OR_TABLE.fullmatch(path.name)]
        for path in [folder / name] if ours == files else ours:
            mask_file(path)


def _mask_lines(path: Path, overwrite: Callable[[bytes], bytes]) -> None:
    """Masks a text file in place. It reads whole lines, so that no secret is cut in two."""
    with path.open("r+b") as file:
        for lines in iter(lambda: file.readlines(_CHUNK_BYTES), []):
            old = b"".join(lines)
            new = overwrite(old)
            if new != old:
                file.seek(-len(old), os.SEEK_CUR)
                file.write(new)


def _mask_events(path: Path, overwrite: Callable[[bytes], bytes]) -> None:
    """Masks an event file in place, and renews the checksum of each event that changes."""
    with path.open("r+b") as file:
        while True:
            header = file.read(_RECORD_HEADER.size)
            if len(header) < _RECORD_HEADER.size:
                return
            size = _RECORD_HEADER.unpack(header)[0]
            if size > _CHUNK_BYTES and size > path.stat().st_size:  # The file is damaged.
                return
            old = file.read(size + _CHECKSUM_BYTES)[:size]
            # Of all events, only texts and hyperparameters hold what the user wrote.
            if b"text_summary" in old or b"_hparams_" in old:
                new = overwrite(old)
                if new != old:
                    file.seek(-size - _CHECKSUM_BYTES, os.SEEK_CUR)
                    file.write(new + checksum(new))
