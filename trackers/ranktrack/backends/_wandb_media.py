"""W&B's media: images, videos, sounds, pages, texts and histograms."""

from __future__ import annotations

import html
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from ranktrack._model.records import Artifact, Distribution, Image, Media, Text
from ranktrack.backends._histograms import coarsened
from ranktrack.backends._names import media_file
from ranktrack.backends._tables import LONGEST_WAIT
from ranktrack.backends._wandb_files import Files
from ranktrack.backends._wandb_names import MEDIA, STEP, HistoryKeys

_BATCH = 108
"""W&B drops the images of a list beyond that many."""
_QUIET = 1.0
"""Seconds without a new item, after which a batch is taken to be whole."""
_VIDEOS = (".gif", ".mp4", ".webm", ".ogg")


class Gallery:
    """A batch arrives item by item, and W&B shows it as one only if it is one list. So items wait here.

    The follower's thread and the file thread call it.
    """

    def __init__(self, run: Any, files: Files, warn: Callable[[str], None]) -> None:
        self._run, self._files, self._keys = run, files, HistoryKeys(MEDIA, warn)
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
        item, where = _item(record, kind), (record.key, record.step, kind)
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
