"""What the commands know of a run.

A `RunOverview` needs only the run's summary, so `ls` can make thousands. `RunDetails` replays the journal.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from rich.text import Text

from ranktrack._cli.curves import Curve, StepValue
from ranktrack._cli.render import terminal
from ranktrack._delivery import cursors, registry
from ranktrack._diagnosis import findings
from ranktrack._journal import files
from ranktrack._journal.diagnosis_files import RankSnapshot, read_ranks, stalled_since
from ranktrack._journal.read import segments, series, summary
from ranktrack._journal.read.attempts import attempts_of
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.wall_time import WallTime, wall_time
from ranktrack._model import cells
from ranktrack._model.entries import FindingEntry, ImageEntry, MediaEntry, RunSummary
from ranktrack._model.records import FindingKind, Status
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

        # `sync --to` may have begun with a backend that the run never named.
        begun = cursors.begun(folder)
        reached = {name: cursors.furthest(folder, name) for name in (*run.backends, *begun)}
        self.links = {name: cursor.url for name, cursor in reached.items() if cursor.url}
        behind = [name for name, cursor in reached.items() if not cursors.is_complete(folder, cursor)]
        # A `Backend` instance also leaves a cursor, but `sync` cannot reach it.
        self.unsent = [name for name in behind if name in run.backends or name in registry.installed()]

    @property
    def label(self) -> str:
        """Returns the run's id, and its name if it has one."""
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
    """A run as the commands show it. Unlike the public `Run`, it can be brought up to date."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.replay = Replay(folder, skipped=Warnings())
        self.update()

    def update(self) -> None:
        """Reads what the journal has gained."""
        # This is asked before reading, since a writer that is found dead has written all that it will.
        is_alive = summary.writer_is_alive(summary.load(self.folder), self.folder)
        replay = self.replay.advance()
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
        self.artifacts = contents.artifact_paths(self.folder)
        self.references = contents.references
        self.annotated = cells.restored(contents.annotated)

        self.last = replay.metrics.last()
        """This has each key's last step and value."""
        self.keys = self.last.keys()
        self.own_keys = set(filter(replay.metrics.counts_own_steps, self.keys))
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
        return self._last_files(self.replay.contents.images)

    @property
    def last_media(self) -> dict[str, Path]:
        return self._last_files(self.replay.contents.media)

    def curves(self, keys: Sequence[str]) -> dict[str, Curve]:
        """Returns these keys' curves. Ask for many at once, since each call goes through the whole index."""
        new_keys = [key for key in keys if key not in self._curves]
        if new_keys:
            totals = segments.totals(self.replay.pages(new_keys))
            rows = totals[["count", "not_finite", "step_of_min", "min", "step_of_max", "max"]].tolist()
            for key, (count, not_finite, low_step, low, high_step, high) in zip(new_keys, rows, strict=True):
                has_extremes = not math.isnan(low)
                self._curves[key] = Curve(
                    self.replay,
                    key,
                    count,
                    not_finite,
                    last=StepValue(*self.last[key]),
                    min=StepValue(low_step, low) if has_extremes else None,
                    max=StepValue(high_step, high) if has_extremes else None,
                )
        return {key: self._curves[key] for key in keys}

    def wall_time(self) -> WallTime:
        started = self.overview.run.started
        return wall_time(self.replay, self.attempts, started, started + self.overview.duration)

    def _last_files(self, by_key: Mapping[str, Sequence[ImageEntry | MediaEntry]]) -> dict[str, Path]:
        """Returns for each key the latest file that still exists."""
        paths = {}
        for key, entries in by_key.items():
            last = next(files.existing(self.folder, reversed(entries)), None)
            if last:
                _, paths[key] = last
        return paths
