"""Reading a run back."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from ranktrack._journal import summary
from ranktrack._journal.replay import Replay
from ranktrack._model.entries import Summary
from ranktrack._model.records import Status
from ranktrack._runtime import say


class Run:
    """A run as it was when its folder was read. Get one from `read_run` or `list_runs`."""

    def __init__(self, folder: Path, about: Summary) -> None:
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
        return self._replay.status(self._writer_is_alive)

    @property
    def params(self) -> dict[str, Any]:
        return self._replay.params

    @cached_property
    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """Each key's (step, value) pairs in order, with those that still wait for a rank."""
        points = self._replay.points
        return {
            key: [pair for rows in points.of(key) for pair in rows[["step", "value"]].tolist()]
            for key in points.steps
        }

    @cached_property
    def console(self) -> str:
        return "".join(self._replay.console())

    @cached_property
    def artifacts(self) -> dict[str, Path]:
        """The latest copy under each name."""
        return self._replay.artifact_paths()

    @cached_property
    def images(self) -> dict[str, list[tuple[int, Path]]]:
        found = {key: list(self._replay.image_paths(key))[::-1] for key in self._replay.images}
        return {key: images for key, images in found.items() if images}

    @property
    def texts(self) -> dict[str, str]:
        return self._replay.texts

    @property
    def provenance(self) -> dict[str, str]:
        return self._replay.provenance

    @cached_property
    def _replay(self) -> Replay:
        # First: a writer that is found dead has written all that it will.
        self._writer_is_alive = summary.writer_is_alive(self._about, self.dir)
        return Replay(self.dir, skipped=say).advance()


def read_run(folder: str | os.PathLike[str]) -> Run:
    """Read a run folder, also while it is being written. Damaged lines are skipped and named on stderr."""
    path = Path(folder).expanduser().absolute()
    run = Run(path, summary.load(path))
    _ = run.artifacts, run.images, run.console  # reads the journal now
    return run


def list_runs(dir: str | os.PathLike[str] | None = None) -> list[Run]:
    """The runs in `dir` (default: RANKTRACK_DIR or ./runs), oldest first. Each is read on first use."""
    return [Run(folder, about) for folder, about in summary.load_all(summary.runs_folder(dir), skipped=say)]
