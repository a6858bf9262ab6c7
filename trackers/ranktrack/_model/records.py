"""The histogram that users and backends get."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True, slots=True)
class Histogram:
    """Of all ranks' values. The NaN and the infinities are counted apart, and are in no other field."""

    count: int
    sum: float
    min: float
    """NaN if `count` is 0, as are `max` and every quantile."""
    max: float
    edges: tuple[float, ...]
    """Ascending, from `min` to `max`, and one more than `counts`. There may be thousands.

    A bucket may have no width, as that of the zeros has none.
    """
    counts: tuple[int, ...]
    nans: int = 0
    infinities: int = 0

    def quantile(self, q: float) -> float:
        """Within 1% of the value at `q` in the sorted values, or the one before it if `q` falls between."""
        if not 0 <= q <= 1:
            raise ValueError(f"q={q!r} must be from 0 to 1, as 0.5 is for the median")
        if not self.count or q in (0, 1):
            return self.max if q else self.min
        at = bisect.bisect_right(list(itertools.accumulate(self.counts)), math.floor(q * (self.count - 1)))
        return self.edges[at] + (self.edges[at + 1] - self.edges[at]) / 2


# MERGED from media: The files that `log_media` takes, by their suffix.


MEDIA_KINDS: dict[str, Literal["video", "audio", "html"]] = {
    **dict.fromkeys((".mp4", ".webm", ".mov", ".gif"), "video"),
    **dict.fromkeys((".wav", ".mp3", ".ogg", ".flac", ".m4a"), "audio"),
    **dict.fromkeys((".html", ".htm"), "html"),
}


# MERGED from records: What a backend receives, and the protocol that it implements.


Status = Literal["running", "finished", "failed", "killed"]
FindingKind = Literal["stall", "straggler", "nonfinite", "outlier", "mismatch"]
AlertLevel = Literal["info", "warn", "error"]


class TrackerError(Exception):
    """Bad input, or a request that cannot be met. The message names the cause and the cure."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RunInfo:
    """The run that a backend is asked to open, or to continue if it has this `id` already."""

    id: str
    name: str | None
    """None if the user chose none, so that the vendor's own setting can apply. Likewise `project`."""
    project: str | None
    tags: tuple[str, ...]
    time: float
    """When the run first started. All times are seconds since the Unix epoch."""
    dir: Path
    """The run folder. A backend may keep files in a sub-folder named after itself."""
    options: Mapping[str, Any] = field(repr=False)
    """The user's `options` for this backend. They may hold secrets."""
    warn: Callable[[str], None] = field(repr=False)
    """Tells the user something, once per distinct text."""
    group: str | None = None
    notes: str | None = None
    """They replace the notes that the destination has. None leaves those as they are."""
    removed_tags: tuple[str, ...] = ()
    """Tags that the destination may have been given, and that the run no longer has."""
    outside_id: str | None = None
    """The id that the run has claimed from a vendor's variable, such as MLFLOW_RUN_ID.

    It is empty if the run must not use such an id. None leaves that to the vendor's settings.
    """


@dataclass(frozen=True, kw_only=True, slots=True)
class Params:
    """Flat, masked hyperparameters: JSON scalars or lists. A key may come again with a new value."""

    values: Mapping[str, Any]
    time: float
    dropped: tuple[str, ...] = ()
    """Names that the run no longer has. `values` may then be empty."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Provenance:
    """Where the run came from: command, hosts, commit, versions. A key may come again."""

    values: Mapping[str, str]
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Point:
    """A metric value, reduced over all ranks. Steps may repeat and go back; values may be NaN or inf."""

    key: str
    step: int
    value: float
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Console:
    """Whole lines of output, each ending in a newline."""

    text: str
    stream: Literal["stdout", "stderr"]
    offset: int
    """UTF-8 bytes of console text before this record, by which a repeat can be recognised."""
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Artifact:
    """A file or folder. `name` is a relative POSIX path; `path` lasts until the record is confirmed."""

    name: str
    path: Path
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Image:
    """A picture; `path` is a PNG file. Those of one batch follow each other, with one key and step."""

    key: str
    step: int
    path: Path
    time: float
    caption: str | None = None
    index: int = 0
    """Its place among the key's pictures at this step, over all calls and ranks."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Media:
    """A video, GIF, sound or HTML file, whose suffix says which."""

    key: str
    step: int
    path: Path
    time: float
    kind: Literal["video", "audio", "html"]
    """A GIF is a video."""
    caption: str | None = None
    index: int = 0
    """As for an `Image`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Reference:
    """An artifact that stays where it is. The same name again supersedes it."""

    name: str
    uri: str
    """A local path is a `file:` URI."""
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Rows:
    """New rows of a table. Each has `step` and `rank`; other columns may come and go."""

    key: str
    rows: Sequence[Mapping[str, Any]]
    """Cells are JSON scalars or lists. A number may be NaN or inf."""
    offset: int
    """How many rows the table had before these, by which a repeat can be recognised."""
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Distribution:
    """The histogram of all ranks' values. If a rank was very late, the step comes again with more."""

    key: str
    step: int
    histogram: Histogram
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class MetricDefinition:
    """For the keys that match a shell pattern. A later definition wins where it sets a field."""

    pattern: str
    x: str | None
    """The key whose value at the same step, or else its latest one, is their x axis."""
    best: Literal["min", "max"] | None
    """The best values so far come in `Annotation.summary`, as "KEY.best"."""
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Annotation:
    """Tags to add, notes that replace the earlier ones, and values for the run's row in a list of runs."""

    tags: tuple[str, ...]
    notes: str | None
    summary: Mapping[str, Any]
    """JSON scalars or lists. A number may be NaN or inf, and a key may come again."""
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    """Something that is wrong with a job, and who is behind it."""

    kind: FindingKind
    ranks: tuple[int, ...]
    """The suspects, never those who wait for them. Empty if the evidence singles out nobody."""
    step: int | None = None
    key: str | None = None
    where: str | None = None
    """As in "data.py:41 in read_shard", or a phase."""
    text: str
    """For a person: a headline, and then indented lines with the evidence and what to try."""
    resolved: bool = False
    time: float
    """When it was first found."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Notice:
    """A new finding, or with an earlier `id`, its new state."""

    id: str
    finding: Finding
    alerts: bool
    """Whether to call a person now. It is true for at most one notice of a finding."""
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Text:
    """A named piece of text. The same name again supersedes it."""

    name: str
    text: str
    time: float
    alert: AlertLevel | None = None
    """If set, the program wants a person told, with `name` as the title."""


Record = (
    Params
    | Provenance
    | Point
    | Console
    | Artifact
    | Image
    | Text
    | Media
    | Reference
    | Rows
    | Distribution
    | MetricDefinition
    | Annotation
    | Notice
)
