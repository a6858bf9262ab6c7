"""All that W&B keeps as a file or a rich value: artifacts, media, texts, histograms and tables.

`WandbArtifacts` uploads files, folders and references. `WandbMedia` logs values into the run's history, and
`IncrementalTables` stores each part of a table as an increment.
"""

from __future__ import annotations

import contextlib
import html
import json
import math
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ranktrack._model.records import Artifact, Distribution, Image, Media, Reference, Text, TrackerError
from ranktrack.backends._conversions import coarsened
from ranktrack.backends._names import AdaptedNames, NameRule, digest, media_file, shorten
from ranktrack.backends._sdk import LONGEST_ERROR
from ranktrack.backends._tables import LONGEST_WAIT, RowSpan, TablePart
from ranktrack.backends._text import for_json
from ranktrack.backends.wandb._private_api import add_reference, helper_died, log_increment
from ranktrack.backends.wandb._settings import MEDIA, STEP, HistoryKeys

ARTIFACT = NameRule("artifact", 128, r"[^A-Za-z0-9_.-]", file=True)
_OUTAGE = r"\b(401|408|429|5\d\d)\b|giving up|connection|timed? ?out|deadline|no such host|EOF"
_UPLOAD_TRIES = 3
"""An upload that fails this often, with no sign of an outage, counts as refused."""
_LONGEST_LIST = 108
"""W&B drops the images of a list beyond that many."""
_BATCH_GAP = 1.0
"""The seconds without a new item after which a batch is taken to be complete."""
_VIDEOS = (".gif", ".mp4", ".webm", ".ogg")
"""The kinds of video that W&B plays. Any other becomes an artifact."""
MOST_INCREMENTS = 100
"""W&B shows no more increments of one table."""
MOST_ROWS = 200_000
"""W&B shows no more rows of one table."""
_LONGEST_ARTIFACT_NAME = 128
"""W&B's limit. Each increment is an artifact that is named after its table."""
_ADDED_TO_A_KEY = len("run--incr-" + "ranktrack/" + "-from-row-123456789" + "-crc32c")
"""The characters that the SDK and we may add to a table's key to make that name."""
_SHORTEST_KEY_LIMIT = 20
"""A table's key keeps room for its hash and a few letters, however long the run's id is."""


class WandbArtifacts:
    """Uploads files, folders and references as W&B's artifacts."""

    def __init__(self, run: Any, warn: Callable[[str], None], *, online: bool) -> None:
        self._run = run
        self._online = online
        self._names = AdaptedNames(ARTIFACT, warn)
        self._refusals: Counter[Hashable] = Counter()

    def add(self, record: Artifact | Reference) -> None:
        """Logs one artifact. Online, it returns once the server has it."""
        import wandb

        # W&B shares artifact names across a project. The prefix is the one that it uses itself.
        name = self._names[f"run-{self._run.id}-{record.name}"]
        # W&B numbers only the versions that it gets and that differ, so ours is in the metadata.
        about = {"name": record.name, "version": record.version, "step": record.step}
        metadata = {key: value for key, value in about.items() if value is not None}
        artifact = wandb.Artifact(name, "artifact", metadata=metadata)
        # Online it is uploaded before this returns, so the SDK needs no copy of its own.
        how: dict[str, Any] = {"policy": "immutable", "skip_cache": True} if self._online else {}
        if isinstance(record, Reference):
            version = digest(f"{record.uri} {record.time}", 32)
            add_reference(artifact, Path(record.name).name, record.uri, version)
        elif record.path.is_dir():
            artifact.add_dir(str(record.path), **how)
        else:
            artifact.add_file(str(record.path), Path(record.name).name, **how)
        with self.uploading(record):
            self._run.log_artifact(artifact, aliases=[self._names[each] for each in record.aliases])
            if self._online:
                artifact.wait()

    @contextlib.contextmanager
    def uploading(self, what: Hashable) -> Iterator[None]:
        """Wraps the upload of `what`, and turns its repeated failure into a refusal.

        The SDK gives only a text, so a failure counts unless it reads like an outage.
        """
        try:
            yield
        except Exception as error:
            if not (helper_died(error) or re.search(_OUTAGE, str(error), re.IGNORECASE)):
                self._refusals[what] += 1
                if self._refusals[what] >= _UPLOAD_TRIES:
                    raise TrackerError(f"W&B refused it: {shorten(str(error), LONGEST_ERROR)}") from error
            raise


class WandbMedia:
    """Logs images, videos, sounds, pages, texts and histograms into a run's history.

    A batch of images arrives item by item, and W&B shows it as one only if it is one list. So items wait
    here. The uploader's thread and its file thread call it.
    """

    def __init__(self, run: Any, artifacts: WandbArtifacts, warn: Callable[[str], None]) -> None:
        self._run = run
        self._artifacts = artifacts
        self._keys = HistoryKeys(MEDIA, warn)
        self._batches: dict[tuple[str, int, str], dict[Image | Media, Any]] = {}
        """The waiting records with W&B's object for each, by their key, step and kind."""
        self._first_at = math.inf
        """When the oldest waiting item came."""
        self._latest_at = math.inf
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._batches

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= min(self._first_at + LONGEST_WAIT, self._latest_at + _BATCH_GAP)

    def add(self, record: Image | Media) -> None:
        kind = record.kind if isinstance(record, Media) else "image"
        if isinstance(record, Media) and kind == "video" and record.path.suffix.lower() not in _VIDEOS:
            name = f"media/{media_file(self._keys[record.key], record)}"
            self._artifacts.add(Artifact(name=name, path=record.path, time=record.time))
            return
        item = _as_wandb_media(record, kind)
        batch_key = (record.key, record.step, kind)
        with self._lock:
            batch = self._batches.setdefault(batch_key, {})
            batch[record] = item
            self._latest_at = time.monotonic()
            self._first_at = min(self._first_at, self._latest_at)
            # Each sound is logged alone, because W&B needs another package for a list of them.
            if len(batch) >= _LONGEST_LIST or kind == "audio":
                self._log(batch_key)

    def flush(self) -> None:
        with self._lock:
            for batch_key in list(self._batches):
                self._log(batch_key)
            self._first_at = math.inf
            self._latest_at = math.inf

    def add_text(self, record: Text) -> None:
        import wandb

        page = wandb.Html(f"<pre>{html.escape(record.text)}</pre>", inject=False)
        self._run.log({self._keys[record.name]: page, "_timestamp": record.time})

    def add_histogram(self, record: Distribution, key: str) -> None:
        import wandb

        if record.histogram.count:
            edges, counts = coarsened(record.histogram)
            bins: Any = (counts, edges)
            histogram = wandb.Histogram(np_histogram=bins)
            self._run.log({key: histogram, STEP: record.step, "_timestamp": record.time})

    def _log(self, batch_key: tuple[str, int, str]) -> None:
        batch = self._batches[batch_key]
        first = next(iter(batch))
        items = list(batch.values())
        value = items if len(items) > 1 else items[0]
        self._run.log({self._keys[first.key]: value, STEP: first.step, "_timestamp": first.time})
        del self._batches[batch_key]


def _as_wandb_media(record: Image | Media, kind: str) -> Any:
    import wandb

    if kind == "html":
        caption = f"<p>{html.escape(record.caption)}</p>" if record.caption else ""
        page = record.path.read_text("utf-8", "replace") + caption
        return wandb.Html(page, inject=False, data_is_not_path=True)
    make: Any = {"image": wandb.Image, "video": wandb.Video, "audio": wandb.Audio}[kind]
    # The caption is never None, since a first None hides all the captions of a list.
    return make(str(record.path), caption=record.caption or "")


class IncrementalTables:
    """The `TableStore` of a run, which makes each part an increment of a table.

    W&B's table cannot get another column or outgrow its limits, so it then goes on as `KEY-from-row-N`.
    """

    def __init__(self, run: Any, files: WandbArtifacts, warn: Callable[[str], None], *, online: bool) -> None:
        self._run = run
        self._artifacts = files
        self._warn = warn
        self._online = online
        limit = max(_SHORTEST_KEY_LIMIT, _LONGEST_ARTIFACT_NAME - _ADDED_TO_A_KEY - len(run.id))
        rule = replace(MEDIA, what="table key", limit=limit, reserved=rf"{MEDIA.reserved}|-from-row-\d+$")
        self._names = HistoryKeys(rule, warn)
        self._tables: dict[str, _IncrementalTable] = {}

    def spans(self, key: str) -> list[RowSpan]:
        state = self._run.summary.get(_state_key(key)) if self._run.resumed else None
        if not state:
            return []
        table = _IncrementalTable(**json.loads(state))
        self._tables[key] = table
        return [RowSpan(table.whole_from, table.last, table.time)]

    def put(self, part: TablePart) -> None:
        import wandb

        table = self._tables.get(part.key)
        whole_from = table.whole_from if table and part.span.first == table.last + 1 else part.span.first
        if not (table and table.takes(part)):
            table = self._successor(table, part)
        columns: list[Any] = table.columns
        cells = part.cells(columns, for_json)
        increment = wandb.Table(columns, cells, allow_mixed_types=True, log_mode="INCREMENTAL")
        with self._artifacts.uploading((part.key, part.span.first)):
            path = log_increment(self._run, table.name, increment, table.increments, wait=self._online)
        table = replace(table, last=part.span.last, time=part.span.time, whole_from=whole_from)
        table.increments.append(path)
        row = {table.name: increment, _state_key(part.key): json.dumps(asdict(table))}
        self._run.log(row | {STEP: part.rows[-1].get("step"), "_timestamp": part.span.time / 1000})
        self._tables[part.key] = table

    def _successor(self, table: _IncrementalTable | None, part: TablePart) -> _IncrementalTable:
        """Returns a new table that begins with this part, and has the columns of the one before too."""
        name = self._names[part.key]
        first = part.span.first
        if first or table:
            self._warn(f"the table {name!r} goes on in tables named '{name}-from-row-N'")
            name += f"-from-row-{first}"
        return _IncrementalTable(
            name, list(dict.fromkeys([*(table.columns if table else ()), *part.columns])), first
        )


@dataclass(frozen=True)
class _IncrementalTable:
    """One table at W&B. It is logged in each increment's row, and so a resumed run's summary has it."""

    name: str
    columns: list[str]
    first: int
    """The offset of its first row. `last` and `time` are as in a `RowSpan`."""
    last: int = -1
    time: int = 0
    whole_from: int = 0
    """W&B has every row from this one to `last`, in this table or in those before it."""
    increments: list[str] = field(default_factory=list)
    """The paths of its increments at W&B."""

    def takes(self, part: TablePart) -> bool:
        """Returns whether the part can be one more increment of this table."""
        has_room = len(self.increments) < MOST_INCREMENTS and part.span.last - self.first < MOST_ROWS
        return has_room and set(part.columns) <= set(self.columns)


def _state_key(key: str) -> str:
    """Returns the summary's key under which a table's `_IncrementalTable` is kept."""
    return f"_ranktrack_table_{digest(key, 16)}"
