"""Finds a version of an artifact in a run, which may be live, for `Run.artifact` and `use_artifact`."""

from __future__ import annotations

import contextlib
import heapq
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from ranktrack._journal import attached, copies, files
from ranktrack._journal.read import summary
from ranktrack._journal.read.replay import Replay
from ranktrack._model import roles
from ranktrack._model.artifacts import Version, aliases_of
from ranktrack._model.entries import ReferenceEntry
from ranktrack._model.records import TrackerError

_MOST_LISTED = 20
_LOCAL = "file://"
_OVERWRITING = "comet", "mlflow", "tensorboard"
"""These backends keep only the newest version of a name, and of each alias."""


class Found(NamedTuple):
    run_id: str
    name: str
    label: str
    """The version, as in "v3"."""
    location: Path | str
    """A path, or the URI of a reference that is not local."""


def fetch(run: Path, name: str, wanted: str, role: str | None = None) -> Found:
    """Returns the version that a label or an alias means now, and keeps its copy from being deleted soon.

    `role` is the caller's, if it is attached to this run.
    """
    run_id = summary.load(run).id
    replays = _replays(run)
    asked = name
    marked = None
    # A copy that is still the wanted one after it was marked cannot have been on its way to deletion.
    while True:
        by_name = _versions(replays)
        name = _name_for(role, by_name, asked, wanted) if role else asked
        folder, version = _choose(by_name, run_id, name, wanted)
        entry = version.entry
        what = f"{name}:{version.label} of the run {run_id}"
        if isinstance(entry, ReferenceEntry):
            return Found(run_id, name, version.label, _target(entry, what))
        path = files.locate(folder, entry)
        if entry == marked:
            break
        if path:
            copies.mark_in_use(path)
        marked = entry
    if path:
        return Found(run_id, name, version.label, path)
    backends = copies.backends_with(folder, version)
    newer = [each.entry for _, each in by_name[name] if each.entry.time > entry.time]
    if newer and set(entry.aliases) <= {alias for each in newer for alias in each.aliases}:
        backends = [backend for backend in backends if backend not in _OVERWRITING]
    where = f"it was delivered to {', '.join(backends)}" if backends else "no backend is known to have it"
    meant = "" if wanted == version.label else f"It is the version that {wanted!r} means. "
    left = [
        each.label
        for part, each in by_name[name]
        if isinstance(each.entry, ReferenceEntry) or files.locate(part, each.entry)
    ]
    raise TrackerError(f"the copy of {what} is gone, and {where}. {meant}The run still has: {listing(left)}")


def versions(run: Path) -> dict[str, list[Version]]:
    """Returns the versions of each artifact that the training or an attached role has logged."""
    return {name: [version for _, version in pairs] for name, pairs in _versions(_replays(run)).items()}


def listing(names: Iterable[str]) -> str:
    """Returns the last few names, for an error message."""
    names = list(names)
    if len(names) > _MOST_LISTED:
        names = [f"({len(names) - _MOST_LISTED} more)", *names[-_MOST_LISTED:]]
    return ", ".join(names) or "none"


def _replays(run: Path) -> list[Replay]:
    return [Replay(folder) for folder in (run, *attached.folders(run))]


def _versions(replays: list[Replay]) -> dict[str, list[tuple[Path, Version]]]:
    """Reads on, and returns the versions under each of the run's names, with the folders that have them."""
    training, *parts = replays
    training.advance()
    keys: dict[str, set[str]] = defaultdict(set)
    for part in parts:
        with contextlib.suppress(TrackerError, FileNotFoundError):  # A pending part may be removed.
            part.advance()
        keys[attached.role_of(part.folder) or ""].update(part.contents.versions)
    names = roles.names(set(training.contents.versions), keys)
    found: dict[str, list[tuple[Path, Version]]] = {}
    for replay in replays:
        names_in_run = {} if replay is training else names[attached.role_of(replay.folder) or ""]
        for key, versions in replay.contents.versions.items():
            name = names_in_run.get(key, key)
            own = [(replay.folder, version) for version in versions]
            found[name] = list(heapq.merge(found.get(name, ()), own, key=lambda pair: pair[1].entry.time))
    return found


def _name_for(role: str, by_name: dict[str, list[tuple[Path, Version]]], name: str, alias: str) -> str:
    """Returns the name of the role's own artifact, if that was logged as `name` and got the alias last."""
    given = {}
    for each, pairs in by_name.items():
        folder, first = pairs[0]
        if each == name or (first.entry.name == name and attached.role_of(folder) == role):
            holder = aliases_of(version for _, version in pairs).get(alias)
            given[each] = (holder.entry.time if holder else 0, each == name)
    return max(given, key=given.__getitem__, default=name)


def _choose(
    by_name: dict[str, list[tuple[Path, Version]]], run_id: str, name: str, wanted: str
) -> tuple[Path, Version]:
    if name not in by_name:
        bare, colon, label = name.rpartition(":")
        hint = f". The version is an argument of its own: {bare!r}, {label!r}" if colon else ""
        raise TrackerError(f"the run {run_id} has no artifact {name!r}. It has: {listing(by_name)}{hint}")
    versions = [version for _, version in by_name[name]]
    labels = {version.label: version for version in versions}
    aliases = aliases_of(versions)
    chosen = labels.get(wanted) or aliases.get(wanted)
    if chosen is None:
        abandoned = [version.label for version in versions if version.is_abandoned]
        raise TrackerError(
            f"the artifact {name!r} of the run {run_id} has no version or alias {wanted!r}. "
            f"Its versions: {listing(labels)}. Its aliases: {listing(reversed(aliases))}"
            + (f". A rewind has abandoned {listing(abandoned)}" if abandoned else "")
        )
    return next(pair for pair in by_name[name] if pair[1] is chosen)


def _target(entry: ReferenceEntry, what: str) -> Path | str:
    if not entry.uri.startswith(f"{_LOCAL}/"):
        return entry.uri
    path = Path(os.fsdecode(unquote_to_bytes(entry.uri.removeprefix(_LOCAL))))
    if not path.exists():
        raise TrackerError(f"{what} is a reference to {path}, which is gone, or which this host does not see")
    if entry.stamp and entry.stamp != files.stamp(path):
        raise TrackerError(f"{what} found no room for a copy, and its source {path} has changed since")
    return path
