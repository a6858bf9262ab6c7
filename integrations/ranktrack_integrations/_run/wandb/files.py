"""The files of a W&B run: those that are saved, those in its folder, and its artifacts."""

from __future__ import annotations

import glob
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ranktrack import Tracker, TrackerError
from ranktrack_integrations._run.reports import report, reporting
from ranktrack_integrations._run.wandb import sdk
from ranktrack_integrations._saved_files import versions_in


class Files:
    """Knows what has been stored, so that a file is stored again only if it has changed."""

    def __init__(self, folder: Path, tracker: Callable[[], Tracker], earlier: Iterable[str]) -> None:
        """`earlier` names the artifacts of a run that is resumed."""
        self.folder, self._tracker, self.names = folder, tracker, set(earlier)
        self._watched: dict[str, Path] = {}  # the base of each pattern
        self._stored: dict[str, tuple[int, int]] = {}
        self._digests: dict[str, str] = {}
        self._versions: Counter[str] = Counter()

    def save(self, pattern: str, base: str | os.PathLike[str] | None, policy: str) -> list[str]:
        if "://" in pattern:
            self._tracker().log_artifact(pattern, copy=False)
            return []
        path = Path(os.path.abspath(pattern))  # noqa: PTH100 - a link keeps its own name
        if base is None:
            base = path.parent.parent if Path(pattern).is_absolute() else "."
        base = self.folder if path.is_relative_to(self.folder) else Path(os.path.abspath(base))  # noqa: PTH100
        if policy != "now":
            self._watched[str(path)] = base
        found = _matches(str(path))
        if policy != "end":
            self._store_changed(found, base)
        return list(map(str, found))

    def store_the_rest(self) -> None:
        for pattern, base in list(self._watched.items()):
            self._store_changed(_matches(pattern), base)
        self._store_changed(versions_in(self.folder), self.folder)

    def add_artifact(self, artifact: Any, aliases: list[str] | None) -> None:
        """W&B keeps every version, so the second is NAME-v1, and so on."""
        if self._digests.get(artifact.name) != (digest := artifact.digest):
            self._digests[artifact.name] = digest
            while (name := self._versioned(artifact.name)) in self.names:
                self._versions[artifact.name] += 1
            self.names.add(name)
            self._store_entries(name, artifact.manifest.entries.values())
        aliases = [alias for alias in aliases or () if alias != "latest"]
        about = {"aliases": aliases, "description": artifact.description, "metadata": artifact.metadata}
        if any(about.values()):
            text = json.dumps({"type": artifact.type, **about}, indent=2, default=str)
            self._tracker().log_text(f"{self._versioned(artifact.name)}.json", text, any_rank=True)
        sdk.mark_logged(artifact, self._versions[artifact.name])

    def _versioned(self, name: str) -> str:
        return f"{name}-v{version}" if (version := self._versions[name]) else name

    def _store_entries(self, name: str, entries: Iterable[Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for entry in entries:
                if entry.local_path:
                    (link := Path(folder, entry.path)).parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(Path(entry.local_path).absolute())
                else:
                    self._tracker().log_artifact(entry.ref, f"{name}/{entry.path}", copy=False)
            if any(Path(folder).iterdir()):
                self._tracker().log_artifact(folder, name, any_rank=True)

    def _store_changed(self, paths: Iterable[Path], base: Path) -> None:
        for path in paths:
            name = str(path.relative_to(base)) if path.is_relative_to(base) else path.name
            with reporting(f"the file {name!r}"):
                stat = path.stat()
                if self._stored.get(name) != (stamp := (stat.st_mtime_ns, stat.st_size)):
                    self._stored[name] = stamp
                    self._store(path, name)

    def _store(self, path: Path, name: str) -> None:
        try:
            self._tracker().log_artifact(path, name, any_rank=True)
        except TrackerError as error:
            report(f"only the path of {name!r} is stored: {error}", name)
            self._tracker().log_artifact(path, name, copy=False)


def _matches(pattern: str) -> list[Path]:
    if Path(pattern).exists():
        return [Path(pattern)]
    return sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207 - Path.glob takes no absolute pattern
