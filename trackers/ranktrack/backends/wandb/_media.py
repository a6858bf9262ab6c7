"""W&B's artifacts: files, folders and references."""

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
from ranktrack.backends._tables import LONGEST_WAIT, RowSpan, TablePart
from ranktrack.backends._text import for_json
from ranktrack.backends.wandb._private_api import add_reference, helper_died, log_increment
from ranktrack.backends.wandb._settings import MEDIA, STEP, HistoryKeys

ARTIFACT = NameRule("artifact", 128, r"[^A-Za-z0-9_.-]", file=True)
_OUTAGE = r"\b(401|408|429|5\d\d)\b|giving up|connection|timed? ?out|deadline|no such host|EOF"


class WandbArtifacts:
    def __init__(self, run: Any, warn: Callable[[str], None], *, online: bool) -> None:
        self._run = run
        self._online = online
        self._names = AdaptedNames(ARTIFACT, warn)
        self._refusals: Counter[Hashable] = Counter()

    def add(self, record: Artifact | Reference) -> None:
        import wandb

        # W&B shares artifact names across a project. The prefix is the one that it uses itself.
        name = self._names[f"run-{self._run.id}-{record.name}"]
        artifact = wandb.Artifact(name, "artifact", metadata={"name": record.name})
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
            self._run.log_artifact(artifact)
            if self._online:
                artifact.wait()

    @contextlib.contextmanager
    def uploading(self, what: Hashable) -> Iterator[None]:
        """The SDK gives only a text. What does not read like an outage gets three tries."""
        try:
            yield
        except Exception as error:
            if not (helper_died(error) or re.search(_OUTAGE, str(error), re.IGNORECASE)):
                self._refusals[what] += 1
                if self._refusals[what] >= 3:
                    raise TrackerError(f"W&B refused it: {shorten(str(error), 400)}") from error
            raise


# MERGED from _wandb_media: W&B's media: images, videos, sounds, pages, texts and histograms.


_BATCH = 108
"""W&B drops the images of a list beyond that many."""
_QUIET = 1.0
"""Seconds without a new item, after which a batch is taken to be whole."""
_VIDEOS = (".gif", ".mp4", ".webm", ".ogg")


class WandbMedia:
    """A batch arrives item by item, and W&B shows it as one only if it is one list. So items wait here.

    The follower's thread and the file thread call it.
    """

    def __init__(self, run: Any, files: WandbArtifacts, warn: Callable[[str], None]) -> None:
        self._run = run
        self._files = files
        self._keys = HistoryKeys(MEDIA, warn)
        self._batches: dict[tuple[str, int, str], dict[Image | Media, Any]] = {}
        self._first_at = self._latest_at = math.inf
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._batches

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= min(self._first_at + LONGEST_WAIT, self._latest_at + _QUIET)

    def add(self, record: Image | Media) -> None:
        kind = record.kind if isinstance(record, Media) else "image"
        if isinstance(record, Media) and kind == "video" and record.path.suffix.lower() not in _VIDEOS:
            name = f"media/{media_file(self._keys[record.key], record)}"
            self._files.add(Artifact(name=name, path=record.path, time=record.time))
            return
        item = _item(record, kind)
        where = (record.key, record.step, kind)
        with self._lock:
            batch = self._batches.setdefault(where, {})
            batch[record] = item
            self._latest_at = time.monotonic()
            self._first_at = min(self._first_at, self._latest_at)
            if len(batch) >= _BATCH or kind == "audio":  # a list of sounds needs another package
                self._log(where)

    def flush(self) -> None:
        with self._lock:
            for where in list(self._batches):
                self._log(where)
            self._first_at = self._latest_at = math.inf

    def add_text(self, record: Text) -> None:
        import wandb

        page = wandb.Html(f"<pre>{html.escape(record.text)}</pre>", inject=False)
        self._run.log({self._keys[record.name]: page, "_timestamp": record.time})

    def add_histogram(self, record: Distribution, key: str) -> None:
        import wandb

        if record.histogram.count:
            bins: Any = coarsened(record.histogram)[::-1]
            histogram = wandb.Histogram(np_histogram=bins)
            self._run.log({key: histogram, STEP: record.step, "_timestamp": record.time})

    def _log(self, where: tuple[str, int, str]) -> None:
        (first, *_), items = self._batches[where], list(self._batches[where].values())
        value = items if len(items) > 1 else items[0]
        self._run.log({self._keys[first.key]: value, STEP: first.step, "_timestamp": first.time})
        del self._batches[where]


def _item(record: Image | Media, kind: str) -> Any:
    import wandb

    if kind == "html":
        caption = f"<p>{html.escape(record.caption)}</p>" if record.caption else ""
        page = record.path.read_text("utf-8", "replace") + caption
        return wandb.Html(page, inject=False, data_is_not_path=True)
    make: Any = {"image": wandb.Image, "video": wandb.Video, "audio": wandb.Audio}[kind]
    return make(str(record.path), caption=record.caption or "")  # a first None hides a list's captions


# MERGED from _wandb_tables: W&B's incremental tables.


MOST_INCREMENTS = 100
MOST_ROWS = 200_000
"""What W&B shows of one table."""
_LONGEST_ARTIFACT_NAME = 128
_ADDED_TO_A_KEY = len("run--incr-" + "ranktrack/" + "-from-row-123456789" + "-crc32c")


@dataclass(frozen=True)
class _IncrementalTable:
    """One table at W&B. It is logged in each increment's row, and so a resumed run's summary has it."""

    name: str
    columns: list[str]
    first: int
    last: int = -1
    time: int = 0
    whole_from: int = 0
    """W&B has every row from this one to `last`, in this table or in those before it."""
    increments: list[str] = field(default_factory=list)

    def takes(self, part: TablePart) -> bool:
        has_room = len(self.increments) < MOST_INCREMENTS and part.span.last - self.first < MOST_ROWS
        return has_room and set(part.columns) <= set(self.columns)


class IncrementalTables:
    """W&B's table cannot get another column or outgrow its limits, so it goes on as `KEY-from-row-N`."""

    def __init__(self, run: Any, files: WandbArtifacts, warn: Callable[[str], None], *, online: bool) -> None:
        self._run = run
        self._files = files
        self._warn = warn
        self._online = online
        limit = max(20, _LONGEST_ARTIFACT_NAME - _ADDED_TO_A_KEY - len(run.id))
        rule = replace(MEDIA, what="table key", limit=limit, reserved=rf"{MEDIA.reserved}|-from-row-\d+$")
        self._names = HistoryKeys(rule, warn)
        self._tables: dict[str, _IncrementalTable] = {}

    def spans(self, key: str) -> list[RowSpan]:
        if not (self._run.resumed and (state := self._run.summary.get(_state_key(key)))):
            return []
        table = self._tables[key] = _IncrementalTable(**json.loads(state))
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
        with self._files.uploading((part.key, part.span.first)):
            path = log_increment(self._run, table.name, increment, table.increments, wait=self._online)
        table = replace(table, last=part.span.last, time=part.span.time, whole_from=whole_from)
        table.increments.append(path)
        row = {table.name: increment, _state_key(part.key): json.dumps(asdict(table))}
        self._run.log(row | {STEP: part.rows[-1].get("step"), "_timestamp": part.span.time / 1000})
        self._tables[part.key] = table

    def _successor(self, table: _IncrementalTable | None, part: TablePart) -> _IncrementalTable:
        name = self._names[part.key]
        first = part.span.first
        if first or table:
            self._warn(f"the table {name!r} goes on in tables named '{name}-from-row-N'")
            name += f"-from-row-{first}"
        return _IncrementalTable(
            name, list(dict.fromkeys([*(table.columns if table else ()), *part.columns])), first
        )


def _state_key(key: str) -> str:
    return f"_ranktrack_table_{digest(key, 16)}"
