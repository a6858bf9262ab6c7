"""Turns the records of attached processes into records of the one run on a backend.

Keys get the names that readers give them (`_model/roles.py`), and nothing that describes the run itself is
passed on. This is the last step before a record is written, so cursors, rewinds and axes know only a
journal's own keys.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ranktrack._journal import attached
from ranktrack._journal.layout import JOURNAL
from ranktrack._journal.read.replay import Replay
from ranktrack._model import roles
from ranktrack._model.names import best_name, best_of, last_name
from ranktrack._model.records import (
    Annotation,
    Artifact,
    Console,
    Distribution,
    Image,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Provenance,
    Record,
    Reference,
    Rows,
    Text,
    TrackerError,
)
from ranktrack._model.text import matches_pattern


class _Keys:
    """Owns a replay of one part, and all keys that it has had so far."""

    def __init__(self, folder: Path) -> None:
        self.role = attached.role_of(folder) or ""
        self.replay = Replay(folder)
        self.keys: set[str] = set()
        self.files: set[str] = set()
        self.size = -1
        """The journal's size when it was last read."""

    def advance(self) -> bool:
        """Reads on, and returns whether there are new keys."""
        size = (self.replay.folder / JOURNAL).stat().st_size
        if size == self.size:
            return False
        before = len(self.keys) + len(self.files)
        contents = self.replay.advance().contents
        self.size = size
        self.keys.update(self.replay.metrics.keys, contents.record_keys())
        self.files.update(contents.versions)
        return len(self.keys) + len(self.files) > before


class RoleNames:
    """Knows the keys of all parts of a run, and so their names. Only the uploader's thread changes it."""

    def __init__(self) -> None:
        self.parts: dict[Path, _Keys] = {}
        self.keys: dict[str, dict[str, str]] = {}
        """For each role, the name of each key."""
        self.files: dict[str, dict[str, str]] = {}
        self._axes: dict[str, str] = {}
        """The x axis that the backend has been given for each name."""

    def advance(self, folders: Iterable[Path]) -> None:
        """Reads what these parts, of which one is the training's, have gained."""
        has_new_keys = False
        for folder in folders:
            if folder not in self.parts:
                self.parts[folder] = _Keys(folder)
            with contextlib.suppress(TrackerError, FileNotFoundError):  # One part must not hold up the rest.
                has_new_keys |= self.parts[folder].advance()
        if has_new_keys:
            self.keys = _names((part.role, part.keys) for part in self.parts.values())
            self.files = _names((part.role, part.files) for part in self.parts.values())

    def new_axes(self, folder: Path) -> list[MetricDefinition]:
        """Returns the part's x axes key by key, each once. Its patterns would match other roles' keys too."""
        part = self.parts[folder]
        names = self.keys.get(part.role, {})
        axes: dict[str, str] = {}
        for definition in part.replay.contents.definitions:
            if definition.x:
                keys = [key for key in part.keys if matches_pattern(key, definition.pattern)]
                axes |= {names[key]: names.get(definition.x, definition.x) for key in keys}
        new = {name: x for name, x in axes.items() if self._axes.get(name) != x}
        self._axes |= new
        time = part.replay.contents.time
        return [MetricDefinition(pattern=name, x=x, best=None, time=time) for name, x in new.items()]

    def best(self, folder: Path, key: str, value: float) -> float:
        """Returns the best value of a key over all processes of the part's role."""
        part = self.parts[folder]
        side = best_of(key, part.replay.contents.definitions)
        if side is None:
            return value
        others = [each for each in self.parts.values() if each.role == part.role and each is not part]
        values = [value, *(each.replay.best_values().get(best_name(key), value) for each in others)]
        return min(values) if side == "min" else max(values)


def _names(keys_of_parts: Iterable[tuple[str, set[str]]]) -> dict[str, dict[str, str]]:
    by_role: defaultdict[str, set[str]] = defaultdict(set)
    for role, keys in keys_of_parts:
        by_role[role] |= keys
    return roles.names(by_role.pop("", set()), by_role)


class PartNaming:
    """Converts one attached part's records. The file thread calls `in_run` too."""

    def __init__(self, folder: Path, run: RoleNames) -> None:
        self._folder = folder
        self._role = attached.role_of(folder) or ""
        self._run = run
        self.keys: Mapping[str, str] = {}
        """The names in use. They follow the run's once the part's sender has planned what goes again."""
        self.files: Mapping[str, str] = {}
        self.known_to = 0
        """The offset up to which the names in use cover the journal. No later line may be sent."""

    def latest(self) -> tuple[Mapping[str, str], Mapping[str, str]]:
        """Returns the names that the part's keys and artifacts have in the run now."""
        part = self._run.parts[self._folder]
        keys = self._run.keys.get(self._role, {})
        files = self._run.files.get(self._role, {})
        return {key: keys[key] for key in part.keys}, {name: files[name] for name in part.files}

    def use(self, keys: Mapping[str, str], files: Mapping[str, str]) -> None:
        """Goes over to the names that `latest` has given."""
        self.keys = keys
        self.files = files
        self.known_to = self._run.parts[self._folder].size

    def new_axes(self) -> list[MetricDefinition]:
        return self._run.new_axes(self._folder)

    def in_run(self, records: Sequence[Record]) -> Sequence[Record]:
        """Returns what the backend gets for records of one kind, which may be nothing."""
        if isinstance(records[0], Params | Provenance | Console | MetricDefinition):
            return []
        return list(map(self._converted, records))

    def _converted(self, record: Record) -> Record:
        keys = self.keys
        part = self._folder.name
        match record:
            case Point() if keys.get(record.key, record.key) != record.key:
                return Point(key=keys[record.key], step=record.step, value=record.value, time=record.time)
            case Distribution():
                return dataclasses.replace(record, key=keys.get(record.key, record.key))
            case Rows() | Image() | Media():
                # Offsets and indexes count within one journal, so a role's processes cannot share a name.
                suffix = "" if part == f"{self._role}.1" else f"-{part}"
                return dataclasses.replace(record, key=keys.get(record.key, record.key) + suffix)
            case Text():
                return dataclasses.replace(record, name=keys.get(record.name, record.name))
            case Artifact() | Reference():
                return dataclasses.replace(record, name=self.files.get(record.name, record.name))
            case Annotation():
                summary = dict(self._summary_item(*item) for item in record.summary.items())
                return Annotation(tags=(), notes=None, summary=summary, time=record.time)
            case Notice():
                key = record.finding.key
                text = f"{part}: {record.finding.text}"
                finding = dataclasses.replace(record.finding, key=key and keys.get(key, key), text=text)
                return dataclasses.replace(record, id=f"{part} {record.id}", finding=finding)
        return record

    def _summary_item(self, name: str, value: object) -> tuple[str, object]:
        """Returns a summary's name and value in the run. "KEY.best" and "KEY.last" follow their key."""
        key = name.rpartition(".")[0]
        if name in self.keys or key not in self.keys:
            return self.keys.get(name, name), value
        if name == best_name(key) and isinstance(value, float):
            return best_name(self.keys[key]), self._run.best(self._folder, key, value)
        return (last_name(self.keys[key]) if name == last_name(key) else name), value
