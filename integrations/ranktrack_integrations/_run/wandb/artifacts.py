"""Stores a `wandb.Artifact` as a version of one of the run's artifacts, and finds one for `use_artifact`.

What W&B knows of a version beyond its files, such as its type and its references, is kept with the version
as its `about`.
"""

from __future__ import annotations

import contextlib
import heapq
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ranktrack import TrackerError
from ranktrack._api.sources import WandbSource
from ranktrack._journal.layout import is_run
from ranktrack._journal.read import artifacts, summary
from ranktrack._model.artifacts import LATEST, Version, aliases_of, next_number


class PlainArtifact(NamedTuple):
    """A `wandb.Artifact` that is being logged, as plain data."""

    name: str
    files: dict[str, str]
    aliases: frozenset[str]
    about: dict[str, Any]
    """Its type, digest, description, metadata and references."""
    is_part: bool
    """Whether other ranks add to it, by `upsert_artifact`."""


class ArtifactVersions:
    """Counts the versions of a run's artifacts, since the script learns a number before rank 0 gives it."""

    def __init__(self, earlier: Path | None = None) -> None:
        """`earlier` is the folder of the run that is continued."""
        stored = artifacts.versions(earlier) if earlier and is_run(earlier) else {}
        self._counts = {name: next_number(versions) for name, versions in stored.items()}
        self._latest: dict[str, PlainArtifact] = {}

    def add(self, source: WandbSource, artifact: PlainArtifact, step: int | None) -> int:
        """Stores the artifact unless it adds nothing to its last version. Returns its version."""
        last = self._latest.get(artifact.name)
        if not (last and last.about == artifact.about and last.aliases >= artifact.aliases):
            _store(source, artifact, step)
            self._latest[artifact.name] = artifact
            self._counts[artifact.name] = self._counts.get(artifact.name, 0) + 1
        return self._counts[artifact.name] - 1


def _store(source: WandbSource, artifact: PlainArtifact, step: int | None) -> None:
    name = artifact.name
    about = artifact.about
    uris = {path: entry["ref"] for path, entry in about["references"].items()}
    if about["description"] or about["metadata"]:
        shown = {key: about[key] for key in ("type", "description", "metadata")}
        source.tracker.log_text(f"{name}.json", json.dumps(shown, indent=2), any_rank=True)
    if artifact.files or artifact.is_part:
        for path, uri in uris.items():
            source.tracker.log_artifact(uri, f"{name}/{path}", copy=False, step=step)

    if artifact.is_part:  # One folder would supersede the other ranks' parts.
        for path, file in artifact.files.items():
            source.tracker.log_artifact(file, f"{name}/{path}", any_rank=True, step=step)
    elif uris and not artifact.files:
        path, uri = min(uris.items())
        if len(uris) > 1:  # They are the files of a folder.
            uri = uri.removesuffix(path)
        source.log_artifact(uri, name, step, artifact.aliases, about, copy=False)
    else:
        with tempfile.TemporaryDirectory() as folder:
            for path, file in artifact.files.items():
                link = Path(folder, path)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
            source.log_artifact(folder, name, step, artifact.aliases, about, copy=True)


class StoredArtifact(NamedTuple):
    """A version that one of the runs has."""

    run: Path
    project: str | None
    name: str
    """Its name in the run, which may have a role in front."""
    version: Version
    aliases: list[str]


class NotStored(LookupError):
    """No run has the artifact. The message lists those that exist."""


def find(wanted: str, root: Path, run_id: str, project: str | None, role: str | None) -> StoredArtifact:
    """Finds [PROJECT/]NAME[:VERSION] in the run with `run_id`, or else in the project's other runs.

    As on W&B, an alias is on the newest version that was given it, by any role. Each role counts its own
    versions, so a number is first sought in the caller's `role`. Raises `NotStored`, or `TrackerError` for a
    number that means different things in several runs.
    """
    other_project, _, name = wanted.rpartition("/")
    name, _, label = name.partition(":")
    label = label or LATEST
    runs = summary.load_all(root, skipped=lambda message: None)
    project = other_project or project or "uncategorized"
    # A script that names no project has none in ranktrack, and "uncategorized" on W&B.
    runs = [
        (folder, run)
        for folder, run in runs
        if (run.project or "uncategorized") == project or (folder.name == run_id and not other_project)
    ]
    known: dict[str, None] = {}
    found = []
    for folder, run in sorted(runs, key=lambda pair: pair[0].name != run_id):
        by_name = {}
        with contextlib.suppress(TrackerError, OSError):  # The run is unreadable, or was just deleted.
            by_name = artifacts.versions(folder)
        own = f"{role}/{name}" if role and folder.name == run_id else name
        names = [each for each in by_name if by_name[each][0].entry.name == name]
        names.sort(key=lambda each: (each == own, each == name))
        versions = [version for each in names for version in by_name[each]]
        aliases = aliases_of(heapq.merge(*map(by_name.__getitem__, names), key=lambda each: each.entry.time))
        labels = {version.label: version for version in versions} | aliases
        known |= dict.fromkeys([*by_name, *(f"{name}:{each}" for each in labels)])
        if label in labels:
            own_aliases = [alias for alias, version in aliases.items() if version is labels[label]]
            in_run = next(each for each in names if labels[label] in by_name[each])
            found.append(StoredArtifact(folder, run.project, in_run, labels[label], own_aliases))
            if folder.name == run_id:
                break
    if not found:
        listed = [each for each in known if each.startswith(f"{name}:")] or list(known)
        raise NotStored(
            f"artifact '{name}:{label}' not found in the runs of the project {project!r} in {root}. "
            f"They have: {artifacts.listing(listed)}"
        )
    newest = max(found, key=lambda each: each.version.entry.time)
    digests = {each.version.entry.about.get("digest", each.run) for each in found}
    if label == newest.version.label and len(digests) > 1:
        raise TrackerError(
            f"each run counts its own versions, and {artifacts.listing(each.run.name for each in found)} "
            f"have different ones as {name}:{label}. Use an alias, or choose the run with --attach"
        )
    return newest
