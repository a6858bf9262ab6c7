"""Reading a run back."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ranktrack._journal import files
from ranktrack._journal.layout import JOURNAL, runs_folder
from ranktrack._journal.read import index, scanning, series, summary
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.series import Series
from ranktrack._model.entries import ConsoleEntry, Entry, ImageEntry, MediaEntry, RunSummary
from ranktrack._model.records import Finding, Histogram, Status, TrackerError
from ranktrack._runtime.warnings import say

T = TypeVar("T")


class Run:
    """A run as it was when its folder was read. Get one from `read_run` or `list_runs`."""

    def __init__(self, folder: Path, about: RunSummary) -> None:
        self.dir = folder
        self.id = about.id
        self.name = about.name or about.id
        self.project = about.project
        self.tags = tuple(about.tags)
        self.group = about.group
        self.notes = about.notes
        self.parent = about.parent
        """For a fork, the id of the run that it came from, and the step."""
        self._about = about

    def __repr__(self) -> str:
        return f"<Run {self.id!r} in {str(self.dir.parent)!r}>"

    @property
    def status(self) -> Status:
        """A run whose writer died is never "running"."""
        return self._replay.contents.status(self._writer_is_alive)

    @property
    def params(self) -> dict[str, Any]:
        return self._replay.contents.params

    @cached_property
    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """Each key's (step, value) pairs in order, also those that are abandoned or wait for a rank."""
        found: dict[str, list[tuple[int, float]]] = {key: [] for key in self._replay.metrics.keys}
        for key, part in series.parts(self._replay, list(found)):
            found[key] += zip(part.steps.tolist(), part.values.tolist(), strict=True)
        return found

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Each key's last value, "KEY.best" where that is defined, and the annotated values.

        Abandoned points do not count. It is quick however long the run is.
        """
        return self._replay.summary()

    def series(self, key: str) -> Series:
        """One key's surviving points as the NumPy arrays `steps`, `values` and `times`. It reads no other."""
        if key not in self._replay.metrics.keys:
            raise TrackerError(f"the run {self.id} has no metric {key!r}: its `summary` has all keys")
        return series.of_key(self._replay, key)

    @cached_property
    def console(self) -> str:
        return self._scan(lambda found: "".join(one.text for one in found if isinstance(one, ConsoleEntry)))

    @cached_property
    def artifacts(self) -> dict[str, Path]:
        """The latest copy under each name."""
        return self._replay.contents.artifact_paths(self.dir)

    @cached_property
    def images(self) -> dict[str, list[tuple[int, Path]]]:
        return self._existing(self._replay.contents.images)

    @cached_property
    def media(self) -> dict[str, list[tuple[int, Path]]]:
        return self._existing(self._replay.contents.media)

    @property
    def references(self) -> dict[str, str]:
        """The latest URI under each name."""
        return self._replay.contents.references

    @cached_property
    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Each table's rows, ordered by their `step` and `rank`."""
        return self._scan(scanning.all_tables) if self._replay.contents.row_counts else {}

    @cached_property
    def histograms(self) -> dict[str, list[tuple[int, Histogram]]]:
        """Each key's (step, histogram) pairs in order, with those that still wait for a rank."""
        return self._scan(scanning.all_histograms) if self._replay.contents.histogram_steps else {}

    @cached_property
    def findings(self) -> list[Finding]:
        """What was found wrong with the job, over all of its attempts, in order."""
        return [entry.finding for entry in scanning.all_findings(self._replay)]

    @property
    def texts(self) -> dict[str, str]:
        return self._replay.contents.texts

    @property
    def provenance(self) -> dict[str, str]:
        return self._replay.contents.provenance

    def _existing(
        self, by_key: Mapping[str, Sequence[ImageEntry | MediaEntry]]
    ) -> dict[str, list[tuple[int, Path]]]:
        found = {key: list(files.existing(self.dir, entries)) for key, entries in by_key.items()}
        return {key: some for key, some in found.items() if some}

    def _scan(self, collect: Callable[[Iterator[Entry]], T]) -> T:
        return collect(self._replay.entries())

    @cached_property
    def _replay(self) -> Replay:
        # First: a writer that is found dead has written all that it will.
        self._writer_is_alive = summary.writer_is_alive(self._about, self.dir)
        return Replay(self.dir, skipped=say).advance()


def read_run(folder: str | os.PathLike[str]) -> Run:
    """Read a run folder, also while it is being written. Damaged lines are skipped and named on stderr."""
    path = Path(folder).expanduser().absolute()
    run = Run(path, summary.load(path))
    _ = run.artifacts, run.findings  # reads the journal now
    if (path / JOURNAL).stat().st_size < index.SMALLEST_JOURNAL:
        # A long run's are read on first use, as are its points.
        _ = run.console, run.images, run.media, run.tables, run.histograms
    return run


def list_runs(dir: str | os.PathLike[str] | None = None) -> list[Run]:
    """The runs in `dir` (default: RANKTRACK_DIR or ./runs), oldest first. Each is read on first use."""
    return [Run(folder, about) for folder, about in summary.load_all(runs_folder(dir), skipped=say)]
