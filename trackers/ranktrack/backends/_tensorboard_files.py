"""What lies beside TensorBoard's events: artifacts, media and whole tables."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ranktrack._model.records import Artifact, Media, TrackerError
from ranktrack._model.refusals import KindRefused
from ranktrack.backends._names import NOT_A_PATH, Names, Rule, media_file
from ranktrack.backends._tables import Part, Span, spans_in
from ranktrack.backends._tensorboard_events import Events
from ranktrack.backends._text import as_text

FILE = Rule("artifact", 250, reserved=NOT_A_PATH, file=True)
FOLDER = Rule("key", 200, reserved=NOT_A_PATH, file=True)
_SHOWN_ROWS = 100


class Files:
    """Also the `Store` of the tables."""

    def __init__(self, folder: Path, events: Events, warn: Callable[[str], None]) -> None:
        self._folder, self._events = folder, events
        self._files, self._folders = Names(FILE, warn), Names(FOLDER, warn)

    def add_artifact(self, artifact: Artifact) -> None:
        self._copy(artifact.path, self._folder / "artifacts" / self._files[artifact.name])

    def add_media(self, media: Media) -> None:
        self._copy(media.path, self._folder / "media" / media_file(self._folders[media.key], media))

    def spans(self, key: str) -> list[Span]:
        return spans_in(file.name for file in (self._folder / "tables" / self._folders[key]).glob("*.csv"))

    def put(self, part: Part) -> None:
        name, columns = self._folders[part.key], part.columns
        (folder := self._folder / "tables" / name).mkdir(parents=True, exist_ok=True)
        (draft := folder / "rows.new").write_bytes(part.csv())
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
