"""What lies beside TensorBoard's events: artifacts, media, whole tables, the console and JSON files."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ranktrack._model.records import Artifact, Console, Media, TrackerError
from ranktrack._model.refusals import KindRefused
from ranktrack.backends import _json_file
from ranktrack.backends._names import NOT_A_PATH, Names, Rule, media_file
from ranktrack.backends._tables import Part, Span, spans_in
from ranktrack.backends._tensorboard_events import Events, write_at
from ranktrack.backends._tensorboard_ownership import OwnFiles
from ranktrack.backends._text import as_text

FILE = Rule("artifact", 250, reserved=NOT_A_PATH, file=True)
FOLDER = Rule("key", 200, reserved=NOT_A_PATH, file=True)
_SHOWN_ROWS = 100


class Files:
    """Also the `Store` of the tables."""

    def __init__(self, folder: Path, events: Events, warn: Callable[[str], None]) -> None:
        self._folder, self._events = folder, events
        self.own = OwnFiles(folder)
        self._files, self._folders = Names(FILE, warn), Names(FOLDER, warn)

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
        return _json_file.load(self.own.place_for(name))

    def save_json(self, name: str, values: Mapping[str, Any]) -> None:
        path = self.own.place_for(name)
        with self.own.writing(path):
            _json_file.save(path, values)

    def add_media(self, media: Media) -> None:
        self._copy(media.path, self._folder / "media" / media_file(self._folders[media.key], media))

    def spans(self, key: str) -> list[Span]:
        return spans_in(file.name for file in (self._folder / "tables" / self._folders[key]).glob("*.csv"))

    def put(self, part: Part) -> None:
        name, columns = self._folders[part.key], part.columns
        (folder := self._folder / "tables" / name).mkdir(parents=True, exist_ok=True)
        (draft := folder / ".rows.ranktrack-new").write_bytes(part.csv())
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
