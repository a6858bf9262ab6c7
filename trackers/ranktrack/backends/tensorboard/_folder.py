"""What lies beside TensorBoard's events: artifacts, media, whole tables, the console and JSON files."""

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


class TensorBoardFiles:
    """Also the `Store` of the tables."""

    def __init__(self, folder: Path, events: EventFile, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._events = events
        self.own = OwnFiles(folder)
        self._files = AdaptedNames(FILE, warn)
        self._folders = AdaptedNames(FOLDER, warn)

    def add_artifact(self, artifact: Artifact) -> None:
        target = self.own.place_for(f"artifacts/{self._files[artifact.name]}")
        with self.own.writing(target):
            self._copy(artifact.path, target)

    def add_console(self, records: Sequence[Console]) -> None:
        path = self.own.place_for("console.log")
        with self.own.writing(path):
            for record in records:
                # A file that begins in the middle of the run is shorter than the offset.
                size = path.stat().st_size if path.exists() else 0
                write_at(path, min(record.offset, size), record.text.encode())

    def load_json(self, name: str) -> dict[str, Any]:
        return _files.load_json(self.own.place_for(name))

    def save_json(self, name: str, values: Mapping[str, Any]) -> None:
        path = self.own.place_for(name)
        with self.own.writing(path):
            _files.save_json(path, values)

    def add_media(self, media: Media) -> None:
        self._copy(media.path, self._folder / "media" / media_file(self._folders[media.key], media))

    def spans(self, key: str) -> list[RowSpan]:
        return spans_in(file.name for file in (self._folder / "tables" / self._folders[key]).glob("*.csv"))

    def put(self, part: TablePart) -> None:
        name = self._folders[part.key]
        columns = part.columns
        folder = self._folder / "tables" / name
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / ".rows.ranktrack-new"
        draft.write_bytes(part.csv())
        draft.replace(folder / f"{part.span.name}.csv")
        shown = replace(part, rows=part.rows[:_SHOWN_ROWS]).cells(columns, as_text)
        self._events.add_table(f"ranktrack/tables/{name}", [columns, *shown], part.span.time / 1000)

    def _copy(self, source: Path, target: Path) -> None:
        try:
            _replace(target, source)
        except OSError as error:  # a disk with no room for a checkpoint may still take events
            raise KindRefused(f"a file could not be copied to {self._folder}: {error}") from error


def _replace(target: Path, source: Path) -> None:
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


# MERGED from _tensorboard_ownership: Tells our files in TensorBoard's folder from those of the script,
# which may write there too.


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
        self._stamps: dict[str, str | None] = _files.load_json(folder / MANIFEST)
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


# MERGED from _tensorboard_masking: Masks a secret in the files that TensorBoard's folder got before the
# secret became known.


_MEDIA_OR_TABLE = re.compile(r"step--?\d+-\d+\.\w+|rows-\d+-\d+-\d+\.csv")
_LENGTH = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4
_CHUNK = 1 << 20


def mask_folder(
    folder: Path, own: OwnFiles, overwrite: Callable[[bytes], bytes], mask_file: Callable[[Path], object]
) -> None:
    """`overwrite` keeps the length, which the events and the console's offsets count on."""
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
    with path.open("r+b") as file:
        while old := b"".join(file.readlines(_CHUNK)):
            new = overwrite(old)
            if new != old:
                file.seek(-len(old), 1)
                file.write(new)


def _mask_events(path: Path, overwrite: Callable[[bytes], bytes]) -> None:
    with path.open("r+b") as file:
        while len(head := file.read(_LENGTH.size)) == _LENGTH.size:
            size = _LENGTH.unpack(head)[0]
            if size > _CHUNK and size > path.stat().st_size:  # the file is damaged
                return
            old = file.read(size + _CHECKSUM_BYTES)[:size]
            # Of all events, only texts and hyperparameters hold what the user wrote.
            if (b"text_summary" in old or b"_hparams_" in old) and (new := overwrite(old)) != old:
                file.seek(-size - _CHECKSUM_BYTES, 1)
                file.write(new + checksum(new))
