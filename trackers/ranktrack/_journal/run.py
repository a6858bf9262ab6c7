"""Reading a run back."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from ranktrack._journal import lines, points, summary
from ranktrack._journal.contents import Contents
from ranktrack._model.records import Status
from ranktrack._runtime import say


class Run:
    """A run as it was when its folder was read. Get one from `read_run` or `list_runs`."""

    def __init__(self, folder: Path, about: summary.Summary) -> None:
        self.dir = folder
        self.id = about.id
        self.name = about.name or about.id
        self.project = about.project
        self.tags = tuple(about.tags)
        self._about = about

    def __repr__(self) -> str:
        return f"<Run {self.id!r} in {str(self.dir.parent)!r}>"

    @property
    def status(self) -> Status:
        """A run whose writer died is never "running"."""
        return self._contents.status

    @property
    def params(self) -> dict[str, Any]:
        return self._contents.params

    @property
    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """Each key's (step, value) pairs in order, with those that still wait for a rank."""
        return self._contents.metrics

    @property
    def console(self) -> str:
        return self._contents.console

    @property
    def artifacts(self) -> dict[str, Path]:
        """The latest copy under each name."""
        return self._contents.artifacts

    @property
    def images(self) -> dict[str, list[tuple[int, Path]]]:
        return self._contents.images

    @property
    def texts(self) -> dict[str, str]:
        return self._contents.texts

    @property
    def provenance(self) -> dict[str, str]:
        return self._contents.provenance

    @cached_property
    def _contents(self) -> _Whole:
        return _Whole(self.dir, self._about)


class _Whole(Contents):
    def __init__(self, folder: Path, about: summary.Summary) -> None:
        super().__init__(folder)
        self.texts: dict[str, str] = {}
        self.metrics: dict[str, list[tuple[int, float]]] = {}
        self._attempt: dict[str, dict[points.Place, float]] = {}
        self._console: list[str] = []
        alive = about.writer_is_alive(folder)  # first: a writer found dead has written all that it will
        for entry, _, _ in lines.read(folder, skipped=say):
            self.add(entry)
        self._end_attempt()
        self.console = "".join(self._console)
        self.status = self.outcome.status(alive)

    def add(self, entry: lines.Entry) -> None:
        super().add(entry)
        match entry["kind"]:
            case "start":
                self._end_attempt()
            case "points":
                places = points.places(entry)
                for key, values in zip(entry["keys"], points.columns(entry), strict=True):
                    self._attempt.setdefault(key, {}).update(zip(places, values, strict=True))
            case "console":
                self._console.append(entry["text"])
            case "text":
                self.texts[entry["name"]] = entry["text"]

    def _end_attempt(self) -> None:
        for key, values in self._attempt.items():
            self.metrics.setdefault(key, []).extend((place[2], values[place]) for place in sorted(values))
        self._attempt.clear()


def read_run(folder: str | os.PathLike[str]) -> Run:
    """Read a run folder, also while it is being written. Damaged lines are skipped and named on stderr."""
    path = Path(folder).expanduser().absolute()
    run = Run(path, summary.load(path))
    _ = run.status  # reads the journal now
    return run


def list_runs(dir: str | os.PathLike[str] | None = None) -> list[Run]:
    """The runs in `dir` (default: RANKTRACK_DIR or ./runs), oldest first. Each is read on first use."""
    return [Run(folder, about) for folder, about in summary.load_all(summary.runs_folder(dir), skipped=say)]
