"""What the commands know of a run.

A `RunOverview` needs only the run's summary, so `ls` can make thousands. `RunDetails` replays the journals.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from rich.text import Text

from ranktrack._cli.curves import Curve, StepValue
from ranktrack._cli.render import terminal
from ranktrack._delivery import cursors, registry
from ranktrack._diagnosis import findings
from ranktrack._journal import attached, files
from ranktrack._journal.diagnosis_files import RankSnapshot, read_ranks, stalled_since
from ranktrack._journal.read import scanning, segments, series, summary
from ranktrack._journal.read.attempts import attempts_of
from ranktrack._journal.read.parts import Part, Parts
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.scanning import Extents
from ranktrack._journal.read.wall_time import WallTime, wall_time
from ranktrack._model import cells
from ranktrack._model.entries import FindingEntry, ImageEntry, MediaEntry, RunSummary
from ranktrack._model.records import FindingKind, Histogram, Status
from ranktrack._runtime.warnings import Warnings


class RunOverview:
    """A run's labels and status, and how far it has been delivered."""

    def __init__(self, folder: Path, run: RunSummary, status: Status) -> None:
        self.folder = folder
        self.run = run
        self.status = status
        self.duration = summary.duration(run, status)
        since = stalled_since(run, folder) if status == "running" else None
        self.stalled_for = None if since is None else max(0.0, time.time() - since)

        self.links: dict[str, str] = {}
        self.unsent: list[str] = []
        if not attached.role_of(folder):  # Only a whole run is delivered.
            self._read_cursors(folder, run)

    def _read_cursors(self, folder: Path, run: RunSummary) -> None:
        # `sync --to` may have begun with a backend that the run never named.
        begun = cursors.begun(folder)
        reached = {name: cursors.furthest(folder, name) for name in (*run.backends, *begun)}
        self.links = {name: cursor.url for name, cursor in reached.items() if cursor.url}
        behind = [name for name, cursor in reached.items() if not cursors.is_complete(folder, cursor)]
        # A `Backend` instance also leaves a cursor, but `sync` cannot reach it.
        self.unsent = [name for name in behind if name in run.backends or name in registry.installed()]

    @property
    def label(self) -> str:
        """Returns the run's id, and its name if it has one, or the attached process that is meant."""
        if attached.role_of(self.folder):
            return f"{attached.run_of(self.folder).name}  role {self.folder.name}"
        return "  ".join(filter(None, (self.run.id, self.run.name)))

    def status_text(self) -> Text:
        if self.stalled_for is None:
            return terminal.status(self.status)
        return Text(f"stalled {terminal.span(self.stalled_for)}", "bold red")

    def heading(self, width: int = terminal.LONGEST_LINE) -> list[Text]:
        """Returns the two lines with which `show`, `why` and `ranks` begin, cut to `width`."""
        run = self.run
        facts = [
            run.parent and f"forked from {run.parent[0]}@{run.parent[1]}",
            f"started {time.strftime('%Y-%m-%d %H:%M', time.localtime(run.started))}",
            f"ran {terminal.span(self.duration)}",
            f"{run.world_size} {terminal.plural('rank', run.world_size)}",
            run.project and f"project {run.project}",
            run.group and f"group {run.group}",
            run.tags and f"tags {' '.join(run.tags)}",
        ]
        status = self.status_text()
        name = terminal.line(self.label, "bold", max(1, width - status.cell_len - 2))
        about = terminal.line(", ".join(fact for fact in facts if fact), "dim", width)
        return [Text.assemble(name, "  ", status), about]

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.run.id,
            "name": self.run.name,
            "project": self.run.project,
            "tags": self.run.tags,
            "dir": str(self.folder),
            "status": self.status,
            "stalled_for": self.stalled_for,
            "started": self.run.started,
            "duration": self.duration,
            "world_size": self.run.world_size,
            "last_step": self.run.last_step,
            "unsent": self.unsent,
        }


class RunDetails:
    """A run as the commands show it. Unlike the public `Run`, it can be brought up to date.

    Its keys and files include those of attached processes. The rest is the training's: see `roles`.
    """

    def __init__(self, folder: Path, part: Part | None = None) -> None:
        """`part` is the folder's, if that has been read already."""
        warn = Warnings()
        self.folder = folder
        self.parts = Parts(part or Part(folder, warn).advance(), warn)
        self.role = self.parts.training.role
        self.replay = self.parts.training.replay
        self._take_stock()

    def update(self) -> None:
        """Reads what the journals have gained."""
        self.parts.training.advance()
        self._take_stock()

    def _take_stock(self) -> None:
        parts = self.parts.advance()
        self.roles: list[RunDetails] = parts.of_attached(lambda part: RunDetails(part.folder, part))
        """The details of each attached process."""
        is_alive = parts.training.is_alive
        replay = self.replay
        contents = replay.contents
        run = replace(summary.load(self.folder), last_step=series.last_step(replay))
        self.attempts = attempts_of(self.folder, contents, is_alive)
        if self.attempts and not run.ended:  # A writer that has died left run.json some seconds behind.
            run = replace(run, updated=max(run.updated, self.attempts[-1].ended))
        self.overview = RunOverview(self.folder, run, contents.status(is_alive))
        self.ending = self.attempts[-1] if self.attempts and self.attempts[-1].cause else None
        """This is the last attempt, if it has failed or was killed."""

        self.params = contents.params
        self.provenance = contents.provenance
        self.artifacts = parts.latest(
            lambda part: part.replay.contents.artifact_paths(part.folder), of_files=True
        )
        self.references = parts.latest(lambda part: part.replay.contents.references, of_files=True)
        self.versions = parts.latest(lambda part: part.replay.contents.versions, of_files=True)
        self.annotated = cells.restored(parts.latest(lambda part: part.replay.contents.annotated))

        self._sources = parts.by_name(
            lambda part: {key: (part.replay, key) for key in part.replay.metrics.last()}
        )
        last_points = parts.by_name(lambda part: part.replay.metrics.last())
        self.last = {
            name: max(points[::-1], key=lambda point: point[0]) for name, points in last_points.items()
        }
        """This has each key's last step and value."""
        self.keys = self.last.keys()
        self.own_keys = {
            name for name, ((first, key), *_) in self._sources.items() if first.metrics.counts_own_steps(key)
        }
        """These are ranktrack's own series: the system metrics and the phases."""
        self.axes = {definition.x for definition in contents.definitions}
        self._curves: dict[str, Curve] = {}

        self.attempt_began = contents.facts[-1].started if contents.facts else 0.0
        self.all_findings = findings.likeliest_first(contents.all_findings(), self.attempt_began)
        echoes = {
            entry.id for each in self.attempts for entry in each.findings if each.follows_from_ending(entry)
        }
        self.findings = [entry for entry in self.all_findings if entry.id not in echoes]
        """These leave out the waits for a rank that had already failed."""
        self.last_attempts_findings = [entry for entry in self.findings if entry.found >= self.attempt_began]
        self.unresolved = findings.unresolved(self.findings, self.attempt_began)

    @property
    def suspect(self) -> FindingEntry | None:
        """Returns the finding that led up to a failure or a kill, unless the cause blames other ranks."""
        cause = self.ending.cause if self.ending else None
        if not cause:
            return None
        suspects = set(cause.suspects)
        fitting = [entry for entry in self.findings if not suspects or suspects.intersection(entry.ranks)]
        return findings.behind_ending(fitting, self.attempt_began)

    @property
    def is_live(self) -> bool:
        return self.overview.status == "running"

    @property
    def is_growing(self) -> bool:
        """Whether the training or any attached process is live."""
        return self.is_live or any(process.is_live for process in self.roles)

    @cached_property
    def ranks(self) -> RankSnapshot | None:
        """Reads the ranks' states on first use. It returns None unless the last attempt has saved them."""
        snapshot = read_ranks(self.folder)
        return snapshot if snapshot and snapshot.time >= self.attempt_began else None

    @property
    def hosts(self) -> dict[int, str]:
        return {state.rank: state.host for state in self.ranks.states} if self.ranks else {}

    @property
    def suspect_ranks(self) -> dict[int, FindingKind]:
        """Returns the suspects of all unresolved findings. A stall's come first: their stacks tell most.

        While the job stands still, a straggler is left out, since it would be taken for the cause.
        """
        suspects: dict[int, FindingKind] = {}
        is_stalled = any(entry.what == "stall" for entry in self.unresolved)
        entries = [entry for entry in self.unresolved if not (is_stalled and entry.what == "straggler")]
        for entry in sorted(entries, key=lambda entry: entry.what != "stall"):
            for rank in entry.ranks:
                suspects.setdefault(rank, entry.what)
        return suspects

    @property
    def last_images(self) -> dict[str, Path]:
        return self.parts.latest(lambda part: _last_files(part.folder, part.replay.contents.images))

    @property
    def last_media(self) -> dict[str, Path]:
        return self.parts.latest(lambda part: _last_files(part.folder, part.replay.contents.media))

    def curves(self, keys: Sequence[str]) -> dict[str, Curve]:
        """Returns these keys' curves. Ask for many at once, since each call goes through the whole index."""
        new_keys = [key for key in keys if key not in self._curves]
        by_replay: dict[Replay, dict[str, str]] = {}
        for name in new_keys:
            for replay, key in self._sources[name]:
                by_replay.setdefault(replay, {})[name] = key
        for replay, own_keys in by_replay.items():
            for curve in _curves_of(replay, own_keys):
                known = self._curves.get(curve.key)
                self._curves[curve.key] = known.joined(curve) if known else curve
        return {key: self._curves[key] for key in keys}

    def extents(self) -> Extents:
        """Returns how far the tables and histograms go."""
        of_part = {part: scanning.extents(part.replay) for part in self.parts.all}

        def added(
            field: Callable[[Extents], dict[str, int]], add: Callable[[list[int]], int]
        ) -> dict[str, int]:
            return {
                name: add(each)
                for name, each in self.parts.by_name(lambda part: field(of_part[part])).items()
            }

        return Extents(
            added(lambda extents: extents.row_counts, sum),
            added(lambda extents: extents.table_steps, max),
            added(lambda extents: extents.histogram_steps, max),
            any(extents.with_abandoned for extents in of_part.values()),
        )

    def last_rows(self, name: str, count: int) -> list[dict[str, Any]]:
        """Returns a table's last rows."""

        def of_part(part: Part) -> dict[str, list[dict[str, Any]]]:
            keys = part.keys_named({name}, part.replay.contents.row_counts)
            return {key: scanning.last_rows(part.replay, key, count) for key in keys}

        return self.parts.joined(of_part, lambda row: row["step"]).get(name, [])[-count:]

    def last_histograms(self, names: Sequence[str], reach: float) -> dict[str, tuple[int, Histogram]]:
        """Returns each key's last step and histogram, if that is within `reach` bytes of a journal's end."""

        def of_part(part: Part) -> dict[str, tuple[int, Histogram]]:
            keys = part.keys_named(set(names), part.replay.contents.histogram_steps)
            return scanning.last_histograms(part.replay, keys, reach)

        return {
            name: max(each, key=lambda pair: pair[0]) for name, each in self.parts.by_name(of_part).items()
        }

    def wall_time(self) -> WallTime:
        started = self.overview.run.started
        return wall_time(self.replay, self.attempts, started, started + self.overview.duration)


def _curves_of(replay: Replay, keys: Mapping[str, str]) -> Iterator[Curve]:
    """Yields one replay's curves. `keys` has its own key for each name."""
    last = replay.metrics.last()
    totals = segments.totals(replay.pages(list(keys.values())))
    rows = totals[["count", "not_finite", "step_of_min", "min", "step_of_max", "max"]].tolist()
    for (name, key), (count, not_finite, low_step, low, high_step, high) in zip(
        keys.items(), rows, strict=True
    ):
        has_extremes = not math.isnan(low)
        yield Curve(
            [(replay, key)],
            name,
            count,
            not_finite,
            last=StepValue(*last[key]),
            min=StepValue(low_step, low) if has_extremes else None,
            max=StepValue(high_step, high) if has_extremes else None,
        )


def _last_files(folder: Path, by_key: Mapping[str, Sequence[ImageEntry | MediaEntry]]) -> dict[str, Path]:
    """Returns for each key the latest file that still exists."""
    paths = {}
    for key, entries in by_key.items():
        last = next(files.existing(folder, reversed(entries)), None)
        if last:
            _, paths[key] = last
    return paths
