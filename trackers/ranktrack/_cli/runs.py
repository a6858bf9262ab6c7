"""What the commands know of a run: `RunOverview` from its summary alone, `RunDetails` from its journal."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace
from rich.text import Text

from ranktrack._cli.curves import Curve, StepValue
from ranktrack._cli.render import terminal
from ranktrack._delivery import cursors, registry
from ranktrack._diagnosis import findings
from ranktrack._journal import files
from ranktrack._journal.diagnosis_files import RankSnapshot, read_ranks, stalled_since
from ranktrack._journal.read import scanning, segments, series, summary
from ranktrack._journal.read.replay import Replay
from ranktrack._model import cells
from ranktrack._model.entries import FindingEntry, ImageEntry, MediaEntry, RunSummary
from ranktrack._model.records import FindingKind, Status
from ranktrack._runtime.warnings import Warnings


class RunOverview:
    def __init__(self, folder: Path, run: RunSummary, status: Status) -> None:
        self.folder = folder
        self.run = run
        self.status = status
        self.duration = summary.duration(run, status)
        since = stalled_since(run, folder) if status == "running" else None
        self.stalled_for = None if since is None else max(0.0, time.time() - since)
        # `sync --to` may have begun with a backend that the run never named.
        begun = sorted(unquote(path.parent.name) for path in folder.glob(f"{cursors.DELIVERY}/*/*.json"))
        reached = {name: cursors.furthest(folder, name) for name in (*run.backends, *begun)}
        self.links = {name: position.url for name, position in reached.items() if position.url}
        behind = [name for name, at in reached.items() if not cursors.is_complete(folder, at)]
        # A `Backend` instance also leaves a position, but `sync` cannot reach it.
        self.unsent = [name for name in behind if name in run.backends or name in registry.installed()]

    @property
    def label(self) -> str:
        return "  ".join(filter(None, (self.run.id, self.run.name)))

    def status_text(self) -> Text:
        if self.stalled_for is None:
            return terminal.status(self.status)
        return Text(f"stalled {terminal.span(self.stalled_for)}", "bold red")

    def heading(self, width: int = 2000) -> list[Text]:
        """Two lines, cut to `width`."""
        run = self.run
        status = self.status_text()
        facts = [
            f"started {time.strftime('%Y-%m-%d %H:%M', time.localtime(run.started))}",
            f"ran {terminal.span(self.duration)}",
            f"{run.world_size} rank{'s' * (run.world_size != 1)}",
            run.project and f"project {run.project}",
            run.group and f"group {run.group}",
            run.tags and f"tags {' '.join(run.tags)}",
        ]
        if run.parent:  # early, so that a narrow terminal does not cut it
            facts.insert(0, f"forked from {run.parent[0]}@{run.parent[1]}")
        name = terminal.line(self.label, "bold", max(1, width - status.cell_len - 2))
        about = terminal.line(", ".join(fact for fact in facts if fact), "dim", width)
        return [Text.assemble(name, "  ", status), about]

    def as_json(self) -> dict[str, Any]:
        return {
            **{name: getattr(self.run, name) for name in ("id", "name", "project", "tags")},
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
    """A run as the commands show it. Unlike a `Run`, it can be brought up to date."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.replay = Replay(folder, skipped=Warnings())
        self.update()

    def update(self) -> None:
        # First: a writer that is found dead has written all that it will.
        alive = summary.writer_is_alive(summary.load(self.folder), self.folder)
        replay = self.replay.advance()
        run = replace(summary.load(self.folder), last_step=series.last_step(replay))
        contents = replay.contents
        self.overview = RunOverview(self.folder, run, contents.status(alive))
        self.params, self.provenance = contents.params, contents.provenance
        self.last = replay.metrics.last()
        self.keys = self.last.keys()
        self.own_keys = set(filter(replay.metrics.counts_own_steps, self.keys))
        """The system metrics and the phases."""
        self.cause, self.artifacts = contents.cause(alive), contents.artifact_paths(self.folder)
        self.references, self.annotated = contents.references, cells.restored(contents.annotated)
        self.axes = {definition.x for definition in contents.definitions}
        self._curves: dict[str, Curve] = {}
        self.attempt_began = contents.start.time if contents.start else 0.0
        self.findings = findings.likeliest_first(scanning.all_findings(replay), self.attempt_began)
        self.current = findings.unresolved(self.findings, self.attempt_began)
        self.suspect = findings.behind_ending(self.findings, self.attempt_began) if self.cause else None

    def wall_time(self) -> dict[str, float]:
        started = self.overview.run.started
        attempts = [(own.began, own.ended) for own in self.replay.contents.attempts if not own.is_inherited]
        whole = started, started + self.overview.duration
        return divide_wall_time(whole, attempts, self.findings, series.abandoned_spans(self.replay))

    @property
    def last_images(self) -> dict[str, Path]:
        return self._last_files(self.replay.contents.images)

    @property
    def last_media(self) -> dict[str, Path]:
        return self._last_files(self.replay.contents.media)

    def _last_files(self, by_key: Mapping[str, Sequence[ImageEntry | MediaEntry]]) -> dict[str, Path]:
        found = {key: next(files.existing(self.folder, reversed(some)), None) for key, some in by_key.items()}
        return {key: last[1] for key, last in found.items() if last}

    @property
    def suspect_ranks(self) -> dict[int, FindingKind]:
        """Of all current findings. A stall's come first, since their stacks tell most."""
        found: dict[int, FindingKind] = {}
        for entry in sorted(self.current, key=lambda entry: entry.what != "stall"):
            found |= {rank: entry.what for rank in entry.ranks if rank not in found}
        return found

    @property
    def hosts(self) -> dict[int, str]:
        return {state.rank: state.host for state in self.ranks.states} if self.ranks else {}

    @cached_property
    def ranks(self) -> RankSnapshot | None:
        """Read on first use. None unless the last attempt wrote them."""
        found = read_ranks(self.folder)
        return found if found and found.time >= self.attempt_began else None

    def curves(self, keys: Sequence[str]) -> dict[str, Curve]:
        """Ask for many at once: each call goes through the index."""
        new = [key for key in keys if key not in self._curves]
        if new:
            totals = segments.totals(self.replay.pages(new))
            figures = totals[["count", "not_finite", "min_step", "min", "max_step", "max"]].tolist()
            for key, (count, not_finite, low_step, low, high_step, high) in zip(new, figures, strict=True):
                extremes = (
                    (None, None)
                    if math.isnan(low)
                    else (StepValue(low_step, low), StepValue(high_step, high))
                )
                self._curves[key] = Curve(
                    self.replay, key, count, not_finite, StepValue(*self.last[key]), *extremes
                )
        return {key: self._curves[key] for key in keys}


# MERGED from wall_time: How a run's wall time divides into training, stalls, restarts and abandoned steps.
# It has no I/O.


Span = tuple[float, float]
"""A beginning and an end, in seconds since the Unix epoch."""


def divide_wall_time(
    whole: Span, attempts: Sequence[Span], findings: Iterable[FindingEntry], abandoned: Iterable[Span]
) -> dict[str, float]:
    """Each moment of `whole` counts once: as a restart, or else a stall, an abandoned step, or training."""
    spans = {
        "restarts": [(ended, began) for (_, ended), (began, _) in pairwise(attempts)],
        "stalls": [_span(entry, attempts, whole[1]) for entry in findings if entry.what == "stall"],
        "abandoned": abandoned,
        "training": [whole],
    }
    changes = [
        (min(max(time, whole[0]), whole[1]), part, change)
        for part, of_part in spans.items()
        for began, ended in of_part
        if began < ended  # the clocks of two hosts may disagree
        for time, change in ((began, 1), (ended, -1))
    ]
    seconds = dict.fromkeys(("training", "stalls", "restarts", "abandoned"), 0.0)
    before = whole[0]
    under_way = Counter[str]()
    for moment, part, change in sorted(changes):
        if moment > before:
            seconds[next(name for name in spans if under_way[name])] += moment - before
        before = moment
        under_way[part] += change
    return seconds


def _span(stall: FindingEntry, attempts: Sequence[Span], end: float) -> Span:
    """One that was never resolved lasts until the next attempt begins."""
    if stall.resolved:
        return stall.began, stall.time
    return stall.began, min((began for began, _ in attempts if began > stall.found), default=end)
