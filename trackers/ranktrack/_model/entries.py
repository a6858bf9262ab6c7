"""Defines the entries: everything that a run's journal can hold.

An entry is usually the same struct all the way from the user's call, through the transport, to the journal.
Rank 0 fills in what only it knows, such as the sender's `rank`. The file has the entries by topic, then the
few messages that rank 0 turns into entries, and at its end the unions that say which kind goes where.

Tags and field names are the run folder's format (docs/run-folder.md), so they never change, and a new
field needs a default. All times are seconds since the Unix epoch.

To add a kind of record, follow the one that is most like it: `InputEntry` has a name and no step, and
`RowsEntry` has a `key`, a `step` and the sender's `rank`.

1. The entry. Add a struct here, with a `time` and an explicit `tag`, which is its "kind" in the journal, and
   add it to `_SentAndStored`. Older releases skip a kind that they do not know. With a step, add it to
   `AtStep` and `ResultRecord` too. Without one, a fork inherits it only if it is in `InheritedByTime`.
2. The call. Declare a method in `_api/protocol.py`, and write it in `_api/tracker.py`. `log_table` shows how
   a key and a step are checked. `log_text` shows how a text is masked and sent, and how `any_rank` is used.
   An entry that is slow to make, or has a tensor, goes through `_worker/record_queue.py` instead.
3. The record for backends. Add a class to `records.py`, to its union `Record`, and with a step to
   `RecordAtStep`. Export it in `ranktrack/__init__.py`.
4. Run mypy. It names the three functions that need a case. `RunWriter._write` stores the entry.
   `Contents.add` replays it, and may do nothing. `feed.records_of` turns it into the record. If the step may
   be left out, follow `RunWriter._write_rows`, and for resumed runs `RecordCounters.continue_from`.
5. Reading. Give `Run` a cached property that filters `self._replay.entries()`, as `console` does. That leaves
   out what rewinds have abandoned. Add the property to those that `read_run` reads at once.
6. Backends ignore kinds that they do not know. Add a case to each one's `write`, to `Stored` and
   `MemoryBackend`, and to `testing/_scenario.py`. Plugins must then `skip` it, which needs an upgrade step.
7. If a field with the user's text has a new name, add that to `_USERS_FIELDS` in `_delivery/masking.py`.
8. Only if a tap can log the kind: add it to `names.with_keys` and `Contents.record_keys`, and call
   `Purges.note_record` when it is stored.
9. List it in docs/reference.md, docs/backends.md and docs/run-folder.md.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from ranktrack._model.records import AlertLevel, Finding, FindingKind, Reason, Status

Stream = Literal["stdout", "stderr"]
Best = Literal["min", "max"]


class Tagged(msgspec.Struct, tag_field="kind", frozen=True, gc=False):
    """The base of entries and messages. They hold no cycles, so the garbage collector may skip them."""


# The beginning and the end of an attempt.


class RunSummary(msgspec.Struct, frozen=True, kw_only=True):
    """What a list of runs needs to know of one run. These are the fields of run.json."""

    format: int
    id: str
    name: str | None = None
    project: str | None = None
    tags: list[str] = []
    group: str | None = None
    notes: str | None = None
    parent: tuple[str, int] | None = None
    """For a fork, this is the id of the run that it came from, and the step."""
    backends: list[str] = []
    started: float
    updated: float = 0.0
    host: str = ""
    world_size: int = 1
    last_step: int | None = None
    ended: bool = False
    outcome: Status = "failed"
    """The status that the run ended with, or that it will have if its writer dies now."""
    launch: dict[str, Any] = {}
    """The hashes by which a restarted or requeued job finds this run again."""
    stalled_since: float | None = None
    is_pending: bool = False
    """Whether the run may yet get another id, or be copied into the run that it turns out to continue."""
    is_named: bool = True
    """It is False while the run's deferred trackers have had no `start_run`. It says nothing about `name`."""


class StartEntry(RunSummary, tag_field="kind", tag="start", frozen=True, kw_only=True):
    """Begins an attempt. A resumed run has several."""

    time: float
    inherited: bool = False
    """Whether a fork has copied this attempt from its parent."""


class LabelsEntry(RunSummary, tag_field="kind", tag="labels", frozen=True, kw_only=True):
    """Replaces the fields of the attempt's `StartEntry`, as when a pending run gets its name."""

    time: float


class CauseEntry(Tagged, tag="cause", frozen=True):
    """Records why a rank ended or, if `handled`, a signal that the rank may yet survive."""

    status: Status
    text: str
    time: float
    rank: int = 0
    handled: bool = False
    reason: Reason | None = None
    """Earlier releases stored none."""
    where: str | None = None
    """The innermost line of the user's own code, as in "data.py:41 in read_shard"."""
    restart_helps: bool | None = None
    """Whether the job may well go on if it is started again unchanged. None means that this is not known."""
    suspects: tuple[int, ...] | None = None
    """The ranks at fault, if whoever made the cause knows them. Otherwise `outcome.py` works them out."""
    collective: tuple[str, str] | None = None
    """The rank's last collective, as in "all_reduce #9120 of group 0", and the sizes that it passed."""


class EndEntry(Tagged, tag="end", frozen=True):
    """Ends an attempt. An attempt whose writer died has none."""

    status: Status
    time: float
    dropped: int = 0
    """How many entries found no room, on the disk or in memory."""


class RewindEntry(Tagged, tag="rewind", frozen=True, omit_defaults=True):
    """Abandons what earlier attempts logged beyond `step`. `history.Rewind` has the exact rule."""

    step: int
    time: float
    source: str | None = None
    """The id of a source, if only that source's keys go back."""
    keys: tuple[str, ...] | None = None
    """The stored keys of `source`, which rank 0 fills in."""
    before: float | None = None
    """With a `source`, what this very attempt logged before this time goes back too."""
    before_on_ranks: tuple[tuple[int, float], ...] = ()
    """Pairs of a rank and the time that replaces `before` for its rows, files and histograms."""
    rank: int = 0


# Points.


class PackEntry(Tagged, tag="pack", frozen=True, kw_only=True, omit_defaults=True):
    """Holds many blocks of points, as `_journal/packing.py` encodes them."""

    names: bytes = b""
    data: bytes
    ranks: bytes = b""


class CompleteEntry(Tagged, tag="whole", frozen=True):
    """Marks as complete the provisional points of the line that begins `back` bytes before this one."""

    back: int


class PointsEntry(Tagged, tag="points", frozen=True):
    """Holds one block of points, as format 1 wrote them. It is only read."""

    complete: bool = msgspec.field(name="whole")
    round_lap_visit: tuple[int, int, int] = msgspec.field(name="pass")
    keys: tuple[str, ...]
    steps: list[int]
    us: list[int]
    """When each step's first value was logged, in microseconds."""
    values: bytes
    """Little-endian float64: all steps of the first key, then those of the second, and so on."""


class PointBatch(NamedTuple):
    """The points of one line, which a reader gets in place of any of the three entries above.

    A line has several blocks of keys by steps. Each field has the first block's part, then the second's,
    and so on.
    """

    complete: bool
    shapes: Sequence[tuple[int, int, int, int, int]]
    """Each block's round, lap and visit, and how many keys and steps it has."""
    keys: tuple[str, ...]
    steps: Sequence[int]
    us: Sequence[int]
    """When each step's first value was logged, in microseconds."""
    values: bytes
    """Little-endian float64: all of a block's keys at its first step, then at its second, and so on."""
    ranks: bytes = b""
    """Which ranks had each point's lowest and highest value. `packing.unpack_ranks` decodes it."""


class DefinitionEntry(Tagged, tag="definition", frozen=True):
    """Records a call of `define_metric`."""

    pattern: str
    x: str | None
    best: Best | None
    time: float
    rank: int = 0


class BestEntry(Tagged, tag="best", frozen=True):
    """Lists the best values that have changed, for the backends. Readers compute them from the points."""

    values: dict[str, Any]
    """The values by key, as `cells.stored` makes them."""
    steps: dict[str, int]
    time: float


class LastEntry(Tagged, tag="last", frozen=True):
    """Lists the changed last values of the keys that have abandoned points, also for the backends."""

    values: dict[str, Any]
    time: float


# Records that have a key and a step.


class RowsEntry(Tagged, tag="rows", frozen=True):
    """Adds rows to a table."""

    key: str
    step: int | None
    """This is None only on the way to rank 0, which fills in the rank's next step for the key."""
    rows: list[dict[str, Any]]
    """The cells are as `cells.stored` makes them."""
    time: float
    rank: int = 0
    offset: int = 0
    """How many rows the table had before."""
    has_more: bool | msgspec.UnsetType = msgspec.UNSET
    """Whether more rows of the same call follow. It is set only on the way to rank 0."""


class HistogramEntry(Tagged, tag="histogram", frozen=True, omit_defaults=True):
    """Holds the values of one call on the way to rank 0, and those of all ranks so far in the journal."""

    key: str
    step: int | None
    """This is None only on the way to rank 0, as for rows."""
    buckets: bytes
    """The result of `Buckets.encoded`. It is empty for a call that had no values."""
    time: float
    rank: int = 0
    id: int = 0
    """Within an attempt, a later entry with the same `id` replaces this one."""
    whole: bool = False
    """Whether the histogram is complete. If not, some rank may still add to it."""
    timed_by: int | None = None
    """In the journal, the rank whose call was made at `time`. Older journals do not say."""


class ImageEntry(Tagged, tag="image", frozen=True):
    """Names the run's copy of an image."""

    key: str
    step: int
    path: str
    """The path has the same form as an artifact's."""
    time: float
    caption: str | None = None
    index: int = 0
    """The image's index among the key's files at this step."""
    rank: int = 0


class MediaEntry(Tagged, tag="media", frozen=True):
    """Has the fields of an `ImageEntry`, for other media. The suffix of `path` gives the type."""

    key: str
    step: int
    path: str
    time: float
    caption: str | None = None
    index: int = 0
    rank: int = 0


# Records that have no step.


class ParamsEntry(Tagged, tag="params", frozen=True, omit_defaults=True):
    """Updates the run's params."""

    values: dict[str, Any]
    time: float
    rank: int = 0
    dropped: tuple[str, ...] = ()
    """The names of the params that this entry removes."""
    of_config: bool = False
    """Whether the values are those of a W&B config, which may drop them again."""


class ProvenanceEntry(Tagged, tag="provenance", frozen=True):
    """Updates the facts about where the run came from, such as its command and its git commit."""

    values: dict[str, str]
    time: float


class CodeFile(NamedTuple):
    """A file that differs from the commit. Its texts are masked, and are None where it does not exist."""

    path: str
    """The path is relative to the top of the checkout."""
    before: str | None
    after: str | None
    is_executable: bool = False


class CodeEntry(Tagged, tag="code", frozen=True, kw_only=True, omit_defaults=True):
    """Adds to the code that the attempt runs. A further entry comes when it imports more of the user's."""

    time: float
    commit: str | None = None
    files: list[CodeFile] = []
    left_out: dict[str, str] = {}
    """Says, by path, why a file was not kept."""
    doubts: dict[str, str] = {}
    """Says, by path, why what was kept may differ from what ran."""
    packages: dict[str, str] = {}
    """Has versions by name, and the commits of other checkouts by their path, which ends in a slash."""
    is_for_backends: bool = False


class ConsoleEntry(Tagged, tag="console", frozen=True):
    """Holds whole lines that the job has printed."""

    stream: Stream
    text: str
    time: float


class TextEntry(Tagged, tag="text", frozen=True, omit_defaults=True):
    """Holds a named text, which replaces an earlier one of that name."""

    name: str
    text: str
    time: float
    alert: AlertLevel | None = None


class ArtifactEntry(Tagged, tag="artifact", frozen=True, omit_defaults=True):
    """Names the run's copy of a file or folder, as a version of the artifact `name`. See `artifacts.py`."""

    name: str
    path: str
    """The path is relative to the run folder. On the way there it may be absolute, in a staging folder."""
    time: float
    step: int | None = None
    aliases: tuple[str, ...] = ()
    version: int | None = None
    """Rank 0 fills it in. Earlier releases stored none, and their versions count by their order."""
    about: dict[str, Any] = {}
    """What the W&B tap needs in order to give the version back, such as its type."""


class ReferenceEntry(Tagged, tag="reference", frozen=True, omit_defaults=True):
    """Names something that is stored elsewhere, and is not copied. It too is a version of an artifact."""

    name: str
    uri: str
    time: float
    rank: int = 0
    step: int | None = None
    aliases: tuple[str, ...] = ()
    version: int | None = None
    about: dict[str, Any] = {}
    stamp: tuple[int, int] | None = None
    """If it stands in for a copy that found no room, this is the `files.stamp` that its target had."""


class InputEntry(Tagged, tag="input", frozen=True):
    """Records that the run has used a version of an artifact, such as "v3", of the run with the id `run`."""

    run: str
    name: str
    version: str
    time: float


class AnnotationEntry(Tagged, tag="annotation", frozen=True):
    """Adds tags, replaces the notes unless they are None, and sets summary values."""

    tags: tuple[str, ...]
    notes: str | None
    summary: dict[str, Any]
    """The values are as `cells.stored` makes them."""
    time: float
    rank: int = 0


class FindingEntry(Tagged, tag="finding", frozen=True, kw_only=True):
    """Stores a `Finding`. A later entry with the same `id` replaces it."""

    id: str
    what: FindingKind
    """The finding's `kind`. That name is taken by the entry's tag."""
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
        """Makes the entry for a finding. By default the trouble began when it was found."""
        shared = {name: getattr(finding, name) for name in _FINDING_FIELDS}
        began = finding.time if began is None else began
        return cls(
            id=id, what=finding.kind, alerts=alerts, began=began, found=finding.time, time=time, **shared
        )

    @property
    def finding(self) -> Finding:
        """The finding as users and backends see it."""
        shared = {name: getattr(self, name) for name in _FINDING_FIELDS}
        return Finding(kind=self.what, time=self.found, **shared)


_FINDING_FIELDS = "ranks", "step", "key", "where", "text", "resolved"


# What the taps of W&B and of `SummaryWriter` add.


class SourceEntry(Tagged, tag="source", frozen=True, kw_only=True, omit_defaults=True):
    """Describes a W&B run or a writer, whose keys begin with `id`. A later entry for that id replaces it."""

    id: str
    time: float
    rank: int = 0
    folder: str = ""
    """A writer's folder, in a form that stays the same when the project is moved."""
    host: str = ""
    syncs_tensorboard: bool = False
    is_beside_own_tracker: bool = False


class NamesEntry(Tagged, tag="names", frozen=True, kw_only=True, omit_defaults=True):
    """Gives names to stored keys. The latest name holds for the whole journal, also for what came before."""

    time: float
    keys: dict[str, str] = {}
    params: dict[str, str] = {}
    patterns: dict[str, str] = {}
    """The names for the patterns and axes of definitions."""
    adopted: dict[str, str] = {}
    """Maps a key from before format 3 to the key of a source whose values are stored under that old key."""
    is_rename: bool = False
    """Whether the journal has any of these keys already."""


class ConfigLeaf(NamedTuple):
    """Where in a nested W&B config one flat param lies."""

    param: str
    path: tuple[str | int, ...]
    """A number in the path is an index into a list."""
    kind: Literal["value", "section", "float"]
    """Params store an empty section, and a float that is not finite, as text. The kind restores them."""


class ConfigEntry(Tagged, tag="config", frozen=True):
    """Lists the params that a W&B config has at present, and where in it each one lies."""

    leaves: list[ConfigLeaf]
    time: float
    rank: int = 0


class WandbStateEntry(Tagged, tag="wandb_state", frozen=True):
    """Holds whatever else the W&B tap needs to resume the run. A later entry replaces it."""

    state: dict[str, Any]
    """The leaves are as `cells.stored` makes them."""
    time: float
    rank: int = 0


# Messages to rank 0 that are not stored as they are. Their tags are their class names.


class FilePart(NamedTuple):
    """A folder, or the next bytes of a file, in what another rank sends. A folder comes before its files."""

    path: bytes
    """The path is relative to what is being sent, so b"." is that file or folder itself."""
    mode: int
    data: bytes | None
    """This is None for a folder."""


class FileChunk(Tagged, frozen=True):
    """Carries a part of a file or folder to rank 0."""

    name: str
    part: FilePart
    is_first: bool


class NewFile(NamedTuple):
    """One file of a `NewMedia`: either a stored copy, or the contents for one."""

    path: str
    """The path has the form of an artifact's. With `data`, it is only the name of the file to make."""
    data: bytes | None = None
    caption: str | None = None
    mode: int = 0o777
    """A file that is made from `data` gets no wider permissions than these."""


class NewMedia(Tagged, frozen=True):
    """Carries the files of one call to rank 0. Each becomes an `ImageEntry` or a `MediaEntry`."""

    key: str
    step: int | None
    what: Literal["image", "media"]
    files: list[NewFile]
    time: float
    rank: int = 0


class SentFile(Tagged, frozen=True):
    """Follows the last `FileChunk` of a file or folder. Rank 0 fills in the entry's path."""

    entry: ArtifactEntry | NewMedia


class StepsWanted(Tagged, frozen=True):
    """Asks where the steps of a resumed run go on. A rank sends it at its first automatic step."""


# Which kind goes where.

_SentAndStored = (
    ParamsEntry
    | ProvenanceEntry
    | CodeEntry
    | ConsoleEntry
    | TextEntry
    | ArtifactEntry
    | ReferenceEntry
    | InputEntry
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
"""The kinds that a rank sends, and that rank 0 stores as the same struct. A new kind usually goes here."""

_StoredOnly = (
    StartEntry | LabelsEntry | EndEntry | NamesEntry | ImageEntry | MediaEntry | BestEntry | LastEntry
)
"""The kinds that only rank 0 makes, apart from points."""

Logged = _SentAndStored | NewMedia | StepsWanted
"""What a rank can hand to rank 0 for the run, apart from values."""

Line = _SentAndStored | _StoredOnly | PackEntry | CompleteEntry | PointsEntry
"""What a line of the journal can hold."""

Entry = _SentAndStored | _StoredOnly | PointBatch
"""What a reader gets for a line."""

FileEntry = ArtifactEntry | ImageEntry | MediaEntry
"""The kinds that name a file in the run folder."""

AtStep = RowsEntry | HistogramEntry | ImageEntry | MediaEntry
"""The kinds that a rewind or a fork cuts off by their step, as it does points."""

InheritedByTime = ConsoleEntry | TextEntry | ArtifactEntry | ReferenceEntry | InputEntry
"""A fork inherits these, unless they have a step, if they were logged before its parent passed the step."""

ResultRecord = RowsEntry | HistogramEntry | NewMedia | ArtifactEntry | SentFile
"""The kinds that show, as a metric does, that the program has begun its work."""

_AnySummary = TypeVar("_AnySummary", bound=RunSummary)


def annotated(run: _AnySummary, annotation: AnnotationEntry) -> _AnySummary:
    """Returns `run` with the annotation's tags and notes. Empty notes remove the old ones."""
    tags = list(dict.fromkeys([*run.tags, *annotation.tags]))
    if annotation.notes is None:
        return msgspec.structs.replace(run, tags=tags)
    return msgspec.structs.replace(run, tags=tags, notes=annotation.notes or None)
