"""The records that a backend receives, and the types of their fields.

Each record is frozen, and has a `time` in seconds since the Unix epoch. Keys, names, cells, captions and
notes are the user's text: a backend must not put them into a path, a query or a page unchecked. A class's
name is stored in the uploaders' saved cursors, and `entries.py` says how to add a kind. Fields are described
in their class's docstring, since that is where `help()` shows them.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Status = Literal["running", "finished", "failed", "killed"]
FindingKind = Literal[
    "stall", "straggler", "nonfinite", "outlier", "mismatch", "spike", "divergence", "slowdown", "resource"
]
BAD_VALUES = "nonfinite", "spike", "divergence", "outlier", "mismatch"
"""A restart would bring these kinds of finding back, or would go on from a spoilt checkpoint."""
Reason = Literal[
    "exception",
    "cuda_error",
    "gpu_memory",
    "host_memory",
    "disk_full",
    "native_crash",
    "collective_timeout",
    "signal",
    "aborted",
    "lost",
]
AlertLevel = Literal["info", "warn", "error"]
MEDIA_KINDS: dict[str, Literal["video", "audio", "html"]] = {
    **dict.fromkeys((".mp4", ".webm", ".mov", ".gif"), "video"),
    **dict.fromkeys((".wav", ".mp3", ".ogg", ".flac", ".m4a"), "audio"),
    **dict.fromkeys((".html", ".htm"), "html"),
}
"""The kind of each file that `log_media` takes, by its suffix."""
ENDINGS = "endings/"
"""The `Text` that explains why an attempt has failed or was killed has a name that begins with this."""


class TrackerError(Exception):
    """Bad input, or a request that cannot be met. The message names the cause and the cure."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RunInfo:
    """The run that a backend is asked to open, or to continue if it has this `id` already.

    Attributes:
        name: The run's name. It is None if the user chose none, so that the vendor's setting can apply.
        project: The run's project, which is likewise None if the user chose none.
        time: When the run first started. All times are seconds since the Unix epoch.
        dir: The run folder. A backend may keep files in a sub-folder named after itself.
        options: The user's `options` for this backend. They may hold secrets.
        warn: Tells the user something, once per distinct text.
        notes: The notes replace those that the destination has. None leaves those as they are.
        removed_tags: Tags that the destination may have been given, and that the run no longer has.
        outside_id: The id that the run has claimed from a vendor's variable, such as MLFLOW_RUN_ID. It is
            empty if the run must not use such an id. None leaves that to the vendor's settings.
    """

    id: str
    name: str | None
    project: str | None
    tags: tuple[str, ...]
    time: float
    dir: Path
    options: Mapping[str, Any] = field(repr=False)
    warn: Callable[[str], None] = field(repr=False)
    group: str | None = None
    notes: str | None = None
    removed_tags: tuple[str, ...] = ()
    outside_id: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Point:
    """A metric value, reduced over all ranks. Steps may repeat and go back; values may be NaN or inf."""

    key: str
    step: int
    value: float
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Params:
    """Flat, masked hyperparameters: JSON scalars or lists. A key may come again with a new value.

    Attributes:
        dropped: Names that the run no longer has. `values` may then be empty.
    """

    values: Mapping[str, Any]
    time: float
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Provenance:
    """Where the run came from: command, hosts, commit, versions. A key may come again."""

    values: Mapping[str, str]
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Console:
    """Whole lines of output, each ending in a newline.

    Attributes:
        offset: The number of UTF-8 bytes of console text before this record, by which a repeat can be
            recognised. A repeat may have stars where the first copy had a secret that was not known yet.
    """

    text: str
    stream: Literal["stdout", "stderr"]
    offset: int
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Text:
    """A named piece of text. The same name again supersedes it.

    "endings/attempt-N" is ranktrack's own, and explains why that attempt has failed or was killed.

    Attributes:
        alert: If set, the program wants a person told, with `name` as the title.
    """

    name: str
    text: str
    time: float
    alert: AlertLevel | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Artifact:
    """A file or folder. The same name again is a newer version, which supersedes it.

    Attributes:
        name: A relative POSIX path.
        path: The copy in the run folder. It lasts until the record is confirmed, unless the disk needs
            the room.
        version: As in "v3". It is None in the runs of releases that had no versions.
        aliases: The aliases that move to this version from any older one. "latest" is implied.
    """

    name: str
    path: Path
    time: float
    version: str | None = None
    step: int | None = None
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Reference:
    """A version of an artifact that stays where it is. Its other fields are as in `Artifact`.

    Attributes:
        uri: A local path is a `file:` URI.
    """

    name: str
    uri: str
    time: float
    version: str | None = None
    step: int | None = None
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Input:
    """The run has used a version, such as "v3", of the artifact `name` of the run `run_id`."""

    run_id: str
    name: str
    version: str
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Image:
    """A picture, whose `path` is a PNG file. Those of one batch follow each other, with one key and step.

    Attributes:
        index: Its index among the key's pictures at this step, over all calls and ranks.
    """

    key: str
    step: int
    path: Path
    time: float
    caption: str | None = None
    index: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Media:
    """A video, GIF, sound or HTML file, whose suffix says which.

    Attributes:
        kind: A GIF is a video.
        index: Its index among the key's media at this step, over all calls and ranks.
    """

    key: str
    step: int
    path: Path
    time: float
    kind: Literal["video", "audio", "html"]
    caption: str | None = None
    index: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Rows:
    """New rows of a table. Each has `step` and `rank`; other columns may come and go.

    Attributes:
        rows: Cells are JSON scalars or lists. A number may be NaN or inf.
        offset: How many rows the table had before these, by which a repeat can be recognised.
    """

    key: str
    rows: Sequence[Mapping[str, Any]]
    offset: int
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Histogram:
    """The histogram of all ranks' values. NaN and the infinities are counted apart, and in no other field.

    To log values that are already binned, pass one to `log_histogram`, with finite `edges`. The values in a
    bin are taken to lie at its middle, so the quantiles are only as precise as the bins.

    Attributes:
        min: The smallest value. It is NaN if `count` is 0, as are `max` and every quantile.
        edges: The buckets' edges, which ascend from `min` to `max` and are one more than `counts`. There may
            be thousands. A bucket may have no width, as that of the zeros has none.
    """

    count: int
    sum: float
    min: float
    max: float
    edges: tuple[float, ...]
    counts: tuple[int, ...]
    nans: int = 0
    infinities: int = 0

    def quantile(self, q: float) -> float:
        """Return, to within 1%, the value at `q` in the sorted values, or the lower one if `q` falls
        between two.
        """
        if not 0 <= q <= 1:
            raise ValueError(f"q={q!r} must be from 0 to 1, as 0.5 is for the median")
        if not self.count or q in (0, 1):
            return self.max if q else self.min
        values_below = math.floor(q * (self.count - 1))
        bucket = bisect.bisect_right(list(itertools.accumulate(self.counts)), values_below)
        return self.edges[bucket] + (self.edges[bucket + 1] - self.edges[bucket]) / 2


@dataclass(frozen=True, kw_only=True, slots=True)
class Distribution:
    """The histogram of all ranks' values. If a rank was very late, the step comes again with more."""

    key: str
    step: int
    histogram: Histogram
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class MetricDefinition:
    """Sets the x axis or the best value of the keys that match a shell pattern.

    A later definition wins where it sets a field.

    Attributes:
        x: The key whose value at the same step, or else its latest one, is their x axis.
        best: The best values so far come in `Annotation.summary`, as "KEY.best".
    """

    pattern: str
    x: str | None
    best: Literal["min", "max"] | None
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Annotation:
    """Tags to add, notes that replace the earlier ones, and values for the run's row in a list of runs.

    Attributes:
        summary: JSON scalars or lists. A number may be NaN or inf. A key may come again, and its latest value
            is the one to show, even if it is worse. The summary also carries "KEY.best" and, after a rewind,
            "KEY.last".
    """

    tags: tuple[str, ...]
    notes: str | None
    summary: Mapping[str, Any]
    time: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    """Something that is wrong with a job, and who is behind it.

    Attributes:
        ranks: The suspects, never those who wait for them. It is empty if the evidence singles out nobody.
        where: A line of code, as in "data.py:41 in read_shard", or a phase.
        text: The text for a person: a headline, and then indented lines with the evidence and what to try.
        time: When it was first found.
        role: The attached role whose ranks are meant, or None for the training.
    """

    kind: FindingKind
    ranks: tuple[int, ...]
    step: int | None = None
    key: str | None = None
    where: str | None = None
    text: str
    resolved: bool = False
    time: float
    role: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Notice:
    """A new finding, or the new state of the finding that had this `id` before.

    Attributes:
        alerts: Whether to call a person now. It is true for at most one notice of a finding.
    """

    id: str
    finding: Finding
    alerts: bool
    time: float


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
    | Input
    | Rows
    | Distribution
    | MetricDefinition
    | Annotation
    | Notice
)

RecordAtStep = Point | Rows | Distribution | Image | Media
"""The kinds that have a key and a step. An uploader applies rewinds, keys' names and x axes to them."""
