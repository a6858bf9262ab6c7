"""Reads a run's parts, which are the training's folder and those of attached trackers, as one run.

`Parts` replays them all, for `Run` and the commands. `saved_results` does with their synopses, for a look at
many runs. `_model/roles.py` has the rule for the names of their keys.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ranktrack._journal import attached
from ranktrack._journal.layout import is_run
from ranktrack._journal.read import summary
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.results import Results, keys_of, results_of, summary_of
from ranktrack._model import roles
from ranktrack._model.records import TrackerError

T = TypeVar("T")
Skipped = Callable[[str], None]


class Part:
    """Owns the replay of one folder, as far as `advance` has read."""

    def __init__(self, folder: Path, skipped: Skipped) -> None:
        self.folder = folder
        self.role = attached.role_of(folder)
        self.replay = Replay(folder, skipped)
        self.is_alive = False
        self.names: Mapping[str, str] = {}
        """The name that each of its keys has in the run. The training's are not listed."""
        self.file_names: Mapping[str, str] = {}
        """The same for its artifacts and references."""

    def advance(self) -> Part:
        # This is asked before reading, since a writer that is found dead has written all that it will.
        self.is_alive = summary.writer_is_alive(summary.load(self.folder), self.folder)
        self.replay.advance()
        return self

    def keys_named(self, names: Collection[str], keys: Iterable[str]) -> list[str]:
        """Returns those of its `keys` that have one of these names in the run."""
        return [key for key in keys if self.names.get(key, key) in names]


class Parts:
    """Owns the parts that are attached to one that has been read already."""

    def __init__(self, training: Part, skipped: Skipped) -> None:
        self.training = training
        self.attached: list[Part] = []
        self.shared_keys: dict[str, list[str]] = {}
        """The keys that several roles log, with the names that they have got."""
        self._skipped = skipped
        self._known: dict[tuple[Path, float], Part] = {}

    @property
    def all(self) -> list[Part]:
        return [self.training, *self.attached]

    def advance(self) -> Parts:
        """Reads what the attached parts have gained, and names their keys."""

        def read(folder: Path) -> tuple[tuple[Path, float], Part]:
            identity = folder, summary.load(folder).started  # A new part may take a removed one's folder.
            return identity, (self._known.get(identity) or Part(folder, self._skipped)).advance()

        self._known = dict(_read_each(attached.folders(self.training.folder), read, self._skipped))
        self.attached = list(self._known.values())
        if self.attached:
            names = self._names(lambda part: keys_of(part.replay))
            file_names = self._names(lambda part: part.replay.contents.versions)
            self.shared_keys = roles.shared(names)
            for part in self.attached:
                part.names = names[part.role or ""]
                part.file_names = file_names[part.role or ""]
        return self

    def of_attached(self, read: Callable[[Part], T]) -> list[T]:
        """Returns what `read` gives for each attached part, except for one that is removed meanwhile."""
        by_folder = {part.folder: part for part in self.attached}
        return _read_each(by_folder, lambda folder: read(by_folder[folder]), self._skipped)

    def by_name(
        self, read: Callable[[Part], Mapping[str, T]], *, of_files: bool = False
    ) -> dict[str, list[T]]:
        """Gathers what the parts have under each name. Several share one only if they have one role."""
        found: dict[str, list[T]] = {}
        for part in self.all:
            names = part.file_names if of_files else part.names
            for key, value in read(part).items():
                found.setdefault(names.get(key, key), []).append(value)
        return found

    def latest(self, read: Callable[[Part], Mapping[str, T]], *, of_files: bool = False) -> dict[str, T]:
        """Returns one value for each name. Among a role's processes, that which wrote last gives it."""

        def with_time(part: Part) -> dict[str, tuple[float, T]]:
            return {key: (part.replay.contents.time, value) for key, value in read(part).items()}

        found = self.by_name(with_time, of_files=of_files)
        return {name: max(pairs, key=lambda pair: pair[0])[1] for name, pairs in found.items()}

    def joined(
        self, read: Callable[[Part], Mapping[str, list[T]]], step: Callable[[T], int]
    ) -> dict[str, list[T]]:
        """Returns one list for each name. What several processes have logged is ordered by step."""
        return {
            name: lists[0] if len(lists) == 1 else sorted(itertools.chain(*lists), key=step)
            for name, lists in self.by_name(read).items()
        }

    def metrics(self) -> dict[str, list[tuple[Replay, str]]]:
        """Returns for each metric the replays that have its points, and its key in them."""
        return self.by_name(lambda part: {key: (part.replay, key) for key in part.replay.metrics.keys})

    def inputs(self) -> list[tuple[str, str, str]]:
        return list(dict.fromkeys(each for part in self.all for each in part.replay.contents.inputs))

    def summary(self) -> dict[str, Any]:
        of_roles = summary_of((results_of(part.replay), part.names) for part in self.attached)
        return of_roles | self.training.replay.summary()

    def _names(self, keys: Callable[[Part], Iterable[str]]) -> dict[str, dict[str, str]]:
        return _names(keys(self.training), [(part.folder, keys(part)) for part in self.attached])


def saved_results(
    run: Path, training: summary.Synopsis, skipped: Skipped
) -> list[tuple[Results, Mapping[str, str]]]:
    """Returns each attached part's results and the names of its keys, from the synopses where it can."""

    def read(folder: Path) -> tuple[Path, Results]:
        return folder, summary.load_synopsis(folder, summary.load(folder), skipped).results

    found = _read_each(attached.folders(run), read, skipped)
    if not found:
        return []
    names = _names(training.results.keys, [(folder, results.keys) for folder, results in found])
    return [(results, names[attached.role_of(folder) or ""]) for folder, results in found]


def live_roles(run: Path) -> list[str]:
    """Returns the roles that have a live process."""

    def read(folder: Path) -> str | None:
        is_live = summary.status(summary.load(folder), folder) == "running"
        return attached.role_of(folder) if is_live else None

    return list(dict.fromkeys(filter(None, _read_each(attached.folders(run), read, lambda message: None))))


def _read_each(folders: Iterable[Path], read: Callable[[Path], T], skipped: Skipped) -> list[T]:
    """Reads each attached part. One that cannot be read does not hide the rest of the run."""
    found = []
    for folder in folders:
        try:
            found.append(read(folder))
        except (TrackerError, FileNotFoundError) as error:
            if is_run(folder):  # A pending part may just have been removed.
                skipped(str(error))
    return found


def _names(training: Iterable[str], parts: Sequence[tuple[Path, Iterable[str]]]) -> dict[str, dict[str, str]]:
    by_role: dict[str, set[str]] = defaultdict(set)
    for folder, keys in parts:
        by_role[attached.role_of(folder) or ""].update(keys)
    return roles.names(set(training), by_role)
