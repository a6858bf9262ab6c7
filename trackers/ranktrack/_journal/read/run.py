"""Provides the public way to read runs back: `read_run`, `list_runs`, and the `Run` that they return."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ranktrack._journal import files
from ranktrack._journal.layout import runs_folder
from ranktrack._journal.read import artifacts, index, scanning, series, summary
from ranktrack._journal.read.attempts import Attempt, attempts_of
from ranktrack._journal.read.parts import Part, Parts
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.series import Series
from ranktrack._model.entries import ConsoleEntry, ImageEntry, MediaEntry, RunSummary
from ranktrack._model.records import Finding, Histogram, Status, TrackerError
from ranktrack._runtime.warnings import say


def read_run(folder: str | os.PathLike[str]) -> Run:
    """Reads a run as it is at this moment, also while it is being written. It needs no torch.

    Damaged lines are skipped, and named on stderr. If the journal has 1 MiB or more, the points, the console,
    tables, histograms, images and media are read on first use, so the folder must still exist then.
    """
    path = Path(folder).expanduser().absolute()
    run = Run(path, summary.load(path))
    # Touching a cached property reads it now, so that it outlasts later changes to the folder.
    _ = run.artifacts, run.findings, run.attempts
    if sum(part.replay.contents.offset for part in run._parts.all) < index.SMALLEST_JOURNAL:
        _ = run.console, run.images, run.media, run.tables, run.histograms
    return run


def list_runs(dir: str | os.PathLike[str] | None = None) -> list[Run]:
    """Lists the runs in `dir` (default: RANKTRACK_DIR or ./runs), oldest first. Each is read on first use."""
    return [Run(folder, about) for folder, about in summary.load_all(runs_folder(dir), skipped=say)]


class Run:
    """A run as it was when its folder was read. Get one from `read_run` or `list_runs`.

    Its labels are the attributes `id`, `name`, `project`, `tags`, `group` and `notes`. Its folder is `dir`.
    What a rewind has abandoned is left out everywhere, except in `metrics`. A rewind does not affect params,
    texts, artifacts without a step, annotations, findings, the console, system metrics or phases.

    What attached processes have logged is included. The status, params, provenance and console are the
    training's, and `attached` has theirs.
    """

    def __init__(self, folder: Path, about: RunSummary) -> None:
        self.dir = folder
        self.id = about.id
        self.name = about.name or about.id
        self.project = about.project
        self.tags = tuple(about.tags)
        self.group = about.group
        self.notes = about.notes
        self.parent = about.parent
        """For a fork, this is the id of the run that it came from, and the step."""
        self._about = about

    def __repr__(self) -> str:
        return f"<Run {self.id!r} in {str(self.dir.parent)!r}>"

    @property
    def status(self) -> Status:
        """One of "running", "finished", "failed" and "killed". A run whose writer died is not "running"."""
        return self._replay.contents.status(self._training.is_alive)

    @property
    def params(self) -> dict[str, Any]:
        """The latest value of each param, under its flattened name."""
        return self._replay.contents.params

    @cached_property
    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """Each key's (step, value) pairs in order, including those that are abandoned or wait for a rank.

        It reads all points of the run. For a long run, `series` and `summary` are much quicker.
        """
        return self._parts.joined(_points, _step)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Each key's last value, "KEY.best" where that is defined, and the annotated values.

        Abandoned points do not count. It is quick however long the run is.
        """
        return self._parts.summary()

    def series(self, key: str) -> Series:
        """Returns one key's surviving points as the NumPy arrays `steps`, `values` and `times`.

        It reads no other key's points. An unknown key raises `TrackerError`.
        """
        if key not in self._metric_sources:
            raise TrackerError(f"the run {self.id} has no metric {key!r}: its `summary` has all keys")
        found = [series.of_key(*source) for source in self._metric_sources[key]]
        if len(found) == 1:
            return found[0]
        steps, values, times = map(np.concatenate, zip(*found, strict=True))
        order = steps.argsort(kind="stable")
        return Series(steps[order], values[order], times[order])

    @cached_property
    def attempts(self) -> list[Attempt]:
        """Each start of the training and of an attached process, in the order in which they began."""
        found = [
            attempt.public()
            for part in self._parts.all
            for attempt in attempts_of(part.folder, part.replay.contents, part.is_alive)
        ]
        return sorted(found, key=lambda attempt: attempt.started)

    @cached_property
    def attached(self) -> dict[str, list[Run]]:
        """By role, a `Run` for each attached process, with its own status, console, params and keys."""
        found: dict[str, list[Run]] = {}
        for part in self._parts.attached:
            found.setdefault(part.role or "", []).append(Run(part.folder, summary.load(part.folder)))
        return found

    @cached_property
    def console(self) -> str:
        """What all ranks have printed, over all of the run's attempts."""
        return "".join(entry.text for entry in self._replay.entries() if isinstance(entry, ConsoleEntry))

    @cached_property
    def artifacts(self) -> dict[str, Path]:
        """The latest copy under each name."""
        return self._parts.latest(
            lambda part: part.replay.contents.artifact_paths(part.folder), of_files=True
        )

    def artifact(self, name: str, version: str = "latest") -> Path | str:
        """Returns the path of a version, such as "v3", or of the one that an alias means at this moment.

        A reference that is not local gives its URI. What is unknown or gone raises `TrackerError`.
        """
        return artifacts.fetch(self.dir, name, version).location

    @property
    def inputs(self) -> list[tuple[str, str, str]]:
        """The (run id, name, version) of each artifact that `use_artifact` has given to any of its parts."""
        return self._parts.inputs()

    @cached_property
    def images(self) -> dict[str, list[tuple[int, Path]]]:
        """Each key's (step, file) pairs in order, with a pair for each picture of a batch."""
        return self._parts.joined(lambda part: _existing(part, part.replay.contents.images), _step)

    @cached_property
    def media(self) -> dict[str, list[tuple[int, Path]]]:
        """Each key's (step, file) pairs in order."""
        return self._parts.joined(lambda part: _existing(part, part.replay.contents.media), _step)

    @property
    def references(self) -> dict[str, str]:
        """The latest URI under each name."""
        return self._parts.latest(lambda part: part.replay.contents.references, of_files=True)

    @cached_property
    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Each table's rows, as dicts, ordered by their `step` and `rank`."""
        return self._parts.joined(_tables, lambda row: row["step"])

    @cached_property
    def histograms(self) -> dict[str, list[tuple[int, Histogram]]]:
        """Each key's (step, histogram) pairs by attempt and step, including those that wait for a rank."""
        return self._parts.joined(_histograms, _step)

    @cached_property
    def findings(self) -> list[Finding]:
        """What was found wrong, over all attempts and roles, in order."""
        found = [
            dataclasses.replace(entry.finding, role=part.role, key=part.names.get(entry.key or "", entry.key))
            for part in self._parts.all
            for entry in part.replay.contents.all_findings()
        ]
        return sorted(found, key=lambda finding: finding.time)

    @property
    def texts(self) -> dict[str, str]:
        """The latest text under each name."""
        return self._parts.latest(lambda part: part.replay.contents.texts)

    @property
    def provenance(self) -> dict[str, str]:
        """Where the run came from.

        That is the command, the hosts, the world size, the git commit, whether tracked files were changed,
        and the versions of Python, torch and CUDA.
        """
        return self._replay.contents.provenance

    @cached_property
    def _training(self) -> Part:
        return Part(self.dir, say).advance()

    @property
    def _replay(self) -> Replay:
        return self._training.replay

    @cached_property
    def _parts(self) -> Parts:
        return Parts(self._training, say).advance()

    @cached_property
    def _metric_sources(self) -> dict[str, list[tuple[Replay, str]]]:
        return self._parts.metrics()


def _step(pair: tuple[int, object]) -> int:
    return pair[0]


def _points(part: Part) -> dict[str, list[tuple[int, float]]]:
    found: dict[str, list[tuple[int, float]]] = {key: [] for key in part.replay.metrics.keys}
    for key, some in series.parts(part.replay, list(found)):
        found[key] += zip(some.steps.tolist(), some.values.tolist(), strict=True)
    return found


def _tables(part: Part) -> dict[str, list[dict[str, Any]]]:
    return scanning.all_tables(part.replay.entries()) if part.replay.contents.row_counts else {}


def _histograms(part: Part) -> dict[str, list[tuple[int, Histogram]]]:
    return scanning.all_histograms(part.replay.entries()) if part.replay.contents.histogram_steps else {}


def _existing(
    part: Part, by_key: Mapping[str, Sequence[ImageEntry | MediaEntry]]
) -> dict[str, list[tuple[int, Path]]]:
    found = {key: list(files.existing(part.folder, entries)) for key, entries in by_key.items()}
    return {key: pairs for key, pairs in found.items() if pairs}
