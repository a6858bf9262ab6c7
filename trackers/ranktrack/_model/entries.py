"""What the journal holds. A rank sends the `Logged` kinds to rank 0, which fills in what only it knows.

The tag is the entry's "kind" in the journal, so tags and field names belong to the run folder's format.
Times are seconds since the Unix epoch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from ranktrack._model.records import AlertLevel, Finding, FindingKind, Status

Stream = Literal["stdout", "stderr"]
Best = Literal["min", "max"]


class Tagged(msgspec.Struct, tag_field="kind", frozen=True, gc=False):
    """The base of entries and messages. They hold no cycles, so the garbage collector may skip them."""


class ParamsEntry(Tagged, tag="params", frozen=True, omit_defaults=True):
    values: dict[str, Any]
    time: float
    rank: int = 0
    dropped: tuple[str, ...] = ()
    """The names of params that the run no longer has."""
    of_config: bool = False
    """Whether the values are those of a W&B config, which may drop them again."""


class ConfigLeaf(NamedTuple):
    param: str
    path: tuple[str | int, ...]
    """A number is a place in a list."""
    kind: Literal["value", "section", "float"]
    """An empty section, and a float that is not finite, are texts among the params."""


class ConfigEntry(Tagged, tag="config", frozen=True):
    """Which params a W&B config has now, and where in it."""

    leaves: list[ConfigLeaf]
    time: float
    rank: int = 0


class WandbStateEntry(Tagged, tag="wandb_state", frozen=True):
    """What else the W&B tap needs to resume the run. A later one replaces it."""

    state: dict[str, Any]
    """Its leaves are as `cells.stored` makes them."""
    time: float
    rank: int = 0


class SourceEntry(Tagged, tag="source", frozen=True, kw_only=True, omit_defaults=True):
    """A W&B run or a `SummaryWriter`, whose keys begin with `id`. A later one with that id replaces it."""

    id: str
    time: float
    rank: int = 0
    folder: str = ""
    """A writer's, as `writer_folders.portable` gives it."""
    host: str = ""
    syncs_tensorboard: bool = False
    is_beside_own_tracker: bool = False


class NamesEntry(Tagged, tag="names", frozen=True, kw_only=True, omit_defaults=True):
    """The names of stored keys. The latest name holds for the whole journal, also for what came before."""

    time: float
    keys: dict[str, str] = {}
    params: dict[str, str] = {}
    patterns: dict[str, str] = {}
    """For the patterns and axes of definitions."""
    adopted: dict[str, str] = {}
    """Keys from before format 3, each with the key of a source that is stored under it from now on."""
    is_rename: bool = False
    """Whether the journal has any of these keys already."""


class ProvenanceEntry(Tagged, tag="provenance", frozen=True):
    values: dict[str, str]
    time: float


class ConsoleEntry(Tagged, tag="console", frozen=True):
    stream: Stream
    text: str
    """Whole lines."""
    time: float


class TextEntry(Tagged, tag="text", frozen=True, omit_defaults=True):
    name: str
    text: str
    time: float
    alert: AlertLevel | None = None


class ArtifactEntry(Tagged, tag="artifact", frozen=True):
    name: str
    path: str
    """Relative to the run folder. On its way to the journal it may still be absolute, in a staging folder."""
    time: float


class FilePart(NamedTuple):
    """A folder, or the next bytes of a file, of what another rank sends. A folder comes before its files."""

    path: bytes
    """Relative, so that b"." is the whole."""
    mode: int
    data: bytes | None
    """None for a folder."""


class FileChunk(Tagged, frozen=True):
    """A piece of a file or folder on its way to rank 0."""

    name: str
    part: FilePart
    is_first: bool


class ReferenceEntry(Tagged, tag="reference", frozen=True):
    name: str
    uri: str
    time: float
    rank: int = 0


class ImageEntry(Tagged, tag="image", frozen=True):
    key: str
    step: int
    path: str
    """As for an artifact."""
    time: float
    caption: str | None = None
    index: int = 0
    """Its place among the key's files at this step."""
    rank: int = 0


class MediaEntry(Tagged, tag="media", frozen=True):
    """As an `ImageEntry`. The suffix of `path` says what it is."""

    key: str
    step: int
    path: str
    time: float
    caption: str | None = None
    index: int = 0
    rank: int = 0


class NewFile(NamedTuple):
    path: str
    """As for an artifact; or, with `data`, only the name of the file to make."""
    data: bytes | None = None
    caption: str | None = None
    mode: int = 0o777
    """With `data`: the copy gets no wider permissions."""


class NewMedia(Tagged, frozen=True):
    """The files of one call, on their way to rank 0. Each becomes an `ImageEntry` or a `MediaEntry`."""

    key: str
    step: int | None
    what: Literal["image", "media"]
    files: list[NewFile]
    time: float
    rank: int = 0


class SentFile(Tagged, frozen=True):
    """Follows the chunks of a file or folder. Rank 0 fills in the entry's path."""

    entry: ArtifactEntry | NewMedia


class RowsEntry(Tagged, tag="rows", frozen=True):
    key: str
    step: int | None
    """None only on its way to the journal, which then gives it the rank's next step for the key."""
    rows: list[dict[str, Any]]
    """Cells are as `cells.stored` makes them."""
    time: float
    rank: int = 0
    offset: int = 0
    """How many rows the table had before."""
    has_more: bool | msgspec.UnsetType = msgspec.UNSET
    """Only on its way to the journal: whether more rows of the same call follow."""


class HistogramEntry(Tagged, tag="histogram", frozen=True, omit_defaults=True):
    """On its way to rank 0, the values of one call. In the journal, those of all ranks so far."""

    key: str
    step: int | None
    """As for rows."""
    buckets: bytes
    """From `Buckets.encoded`. A call that had no values sends none."""
    time: float
    rank: int = 0
    id: int = 0
    """Within an attempt, a later entry with the same `id` replaces this one."""
    whole: bool = False


class DefinitionEntry(Tagged, tag="definition", frozen=True):
    pattern: str
    x: str | None
    best: Best | None
    time: float
    rank: int = 0


class AnnotationEntry(Tagged, tag="annotation", frozen=True):
    tags: tuple[str, ...]
    notes: str | None
    summary: dict[str, Any]
    """Values are as `cells.stored` makes them."""
    time: float
    rank: int = 0


class BestEntry(Tagged, tag="best", frozen=True):
    """The best values that have changed, for the backends. A reader finds them in the points."""

    values: dict[str, Any]
    """By key, as `cells.stored` makes them."""
    steps: dict[str, int]
    time: float


class LastEntry(Tagged, tag="last", frozen=True):
    """As a `BestEntry`: the last values that have changed, of the keys that have abandoned points."""

    values: dict[str, Any]
    time: float


class RewindEntry(Tagged, tag="rewind", frozen=True, omit_defaults=True):
    """What the attempts before this one logged beyond `step` is abandoned."""

    step: int
    time: float
    source: str | None = None
    """The id of a source, if only its keys go back."""
    keys: tuple[str, ...] | None = None
    """With a `source`, its stored keys. Rank 0 fills them in."""
    before: float | None = None
    """With a `source`: what this attempt has logged before this time goes back too."""
    before_on_ranks: tuple[tuple[int, float], ...] = ()
    """Ranks, each with the time that counts for its rows and files."""
    rank: int = 0


class StepsWanted(Tagged, frozen=True):
    """A rank has its first automatic step, and asks where a resumed run goes on. It is not stored."""


class CauseEntry(Tagged, tag="cause", frozen=True):
    """Why a rank ended, or, if `handled`, a signal that it may yet survive."""

    status: Status
    text: str
    time: float
    rank: int = 0
    handled: bool = False


class FindingEntry(Tagged, tag="finding", frozen=True, kw_only=True):
    """A `Finding`. A later entry with the same `id` replaces it."""

    id: str
    what: FindingKind
    ranks: tuple[int, ...]
    step: int | None
    key: str | None
    where: str | None
    text: str
    resolved: bool
    alerts: bool
    began: float
    """When the trouble began, which may be well before it was `found`."""
    found: float
    time: float

    @classmethod
    def of(
        cls, finding: Finding, id: str, time: float, *, alerts: bool, began: float | None = None
    ) -> FindingEntry:
        shared = {name: getattr(finding, name) for name in _FINDING_FIELDS}
        began = finding.time if began is None else began
        return cls(
            id=id, what=finding.kind, alerts=alerts, began=began, found=finding.time, time=time, **shared
        )

    @property
    def finding(self) -> Finding:
        return Finding(
            kind=self.what, time=self.found, **{name: getattr(self, name) for name in _FINDING_FIELDS}
        )


_FINDING_FIELDS = "ranks", "step", "key", "where", "text", "resolved"

_SentAndStored = (
    ParamsEntry
    | ProvenanceEntry
    | ConsoleEntry
    | TextEntry
    | ArtifactEntry
    | ReferenceEntry
    | RowsEntry
    | HistogramEntry
    | DefinitionEntry
    | AnnotationEntry
    | CauseEntry
    | FindingEntry
    | RewindEntry
    | SourceEntry
    | ConfigEntry
    | WandbStateEntry
)
Logged = _SentAndStored | NewMedia | StepsWanted
Result = RowsEntry | HistogramEntry | NewMedia | ArtifactEntry | SentFile
"""What shows, as a metric does, that the program has begun its work."""


class RunSummary(msgspec.Struct, frozen=True, kw_only=True):
    """What a list of runs needs to know of one: the fields of run.json."""

    format: int
    id: str
    name: str | None = None
    project: str | None = None
    tags: list[str] = []
    group: str | None = None
    notes: str | None = None
    parent: tuple[str, int] | None = None
    """For a fork, the id of the run that it came from, and the step."""
    backends: list[str] = []
    started: float
    updated: float = 0.0
    host: str = ""
    world_size: int = 1
    last_step: int | None = None
    ended: bool = False
    outcome: Status = "failed"
    """The status once the run has ended, or if its writer dies now."""
    launch: dict[str, Any] = {}
    """Hashes by which a restarted or requeued job finds this run again."""
    stalled_since: float | None = None
    is_pending: bool = False
    """Whether it may yet get another id, or be copied into the run that it turns out to continue."""
    is_named: bool = True
    """False while every attempt was a deferred tracker's that never got a `start_run`."""


class StartEntry(RunSummary, tag_field="kind", tag="start", frozen=True, kw_only=True):
    """Begins an attempt. A resumed run has several."""

    time: float
    inherited: bool = False
    """Whether a fork has this attempt from its parent."""


class LabelsEntry(RunSummary, tag_field="kind", tag="labels", frozen=True, kw_only=True):
    """Replaces what the attempt's `StartEntry` has said, as when a pending run gets its name."""

    time: float


class PointsEntry(Tagged, tag="points", frozen=True):
    """One table of keys by steps, as format 1 wrote points."""

    whole: bool
    position: tuple[int, int, int] = msgspec.field(name="pass")
    """Round, lap and visit, as in a `Block`."""
    keys: tuple[str, ...]
    steps: list[int]
    us: list[int]
    """When each step's first value was logged, in microseconds."""
    values: bytes
    """Little-endian float64: all steps of the first key, then of the second, and so on."""


class PackEntry(Tagged, tag="pack", frozen=True, kw_only=True, omit_defaults=True):
    """Tables of points, as `_journal/packing.py` writes them."""

    names: bytes = b""
    data: bytes
    ranks: bytes = b""


class CompleteEntry(Tagged, tag="whole", frozen=True):
    """The provisional points in the line that begins `back` bytes before this one have become whole."""

    back: int


class PointBatch(NamedTuple):
    """The points of one line, whichever way it was written. Each field has all tables' parts, in turn."""

    whole: bool
    shapes: Sequence[tuple[int, int, int, int, int]]
    """For each table: round, lap and visit, and how many keys and steps it has."""
    keys: tuple[str, ...]
    steps: Sequence[int]
    us: Sequence[int]
    values: bytes
    """Little-endian float64: all keys at the first step, then at the second, and so on."""
    ranks: bytes = b""
    """Which ranks had each point's lowest and highest value, as `_journal/extremes.py` writes them."""


class EndEntry(Tagged, tag="end", frozen=True):
    status: Status
    time: float
    dropped: int = 0
    """How many entries found no room, on the disk or in memory."""


_AnySummary = TypeVar("_AnySummary", bound=RunSummary)
FileEntry = ArtifactEntry | ImageEntry | MediaEntry
AtStep = RowsEntry | HistogramEntry | ImageEntry | MediaEntry
"""Beside points, what a rewind can abandon."""
_Stored = (
    _SentAndStored
    | NamesEntry
    | ImageEntry
    | MediaEntry
    | BestEntry
    | LastEntry
    | StartEntry
    | LabelsEntry
    | EndEntry
)
Line = _Stored | PackEntry | CompleteEntry | PointsEntry
"""What a line of the journal can hold."""
Entry = _Stored | PointBatch
"""What a reader gets."""


def annotated(run: _AnySummary, annotation: AnnotationEntry) -> _AnySummary:
    notes = run.notes if annotation.notes is None else annotation.notes or None
    return msgspec.structs.replace(run, tags=list(dict.fromkeys([*run.tags, *annotation.tags])), notes=notes)
