"""Keeps one attempt's run folder: the journal, the summary and the logged files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import shutil
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ranktrack._coordinator.reducer import Block
from ranktrack._journal import files, lines, points, summary
from ranktrack._journal.history import History
from ranktrack._journal.writer import JournalWriter
from ranktrack._model.endings import Cause, Verdict
from ranktrack._model.params import LONG_PARAMS_ARTIFACT, is_long
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import Masker
from ranktrack._model.tables import Event
from ranktrack._model.text import printable


class Recorder:
    def __init__(self, folder: Path, run: summary.Summary, masker: Masker, warn: Callable[..., None]) -> None:
        self.folder, self.verdict = folder, Verdict()
        self._masker, self._warn = masker, warn
        try:
            if (folder / lines.JOURNAL).exists():
                run = _continued(summary.load(folder), run)
            self.history = History(folder)
            self.journal = JournalWriter(folder, warn)
        except OSError as error:
            raise TrackerError(
                f"cannot create the run folder {folder}: {error.strerror}. "
                "Choose another place with dir= or RANKTRACK_DIR"
            ) from error
        self.attempt = self.journal.size
        self.summary = dataclasses.replace(run, host=socket.gethostname())
        self._saved = -math.inf
        self.add({"kind": "start", **dataclasses.asdict(self.summary)})
        self.journal.write()
        self._save_summary()

    def add(self, entry: lines.Entry) -> None:
        self.journal.append({"time": time.time(), **entry})

    def points(self, block: Block, *, of_training: bool = True) -> None:
        for entry in points.entries(
            block.keys, block.where, block.steps, block.times, block.values, whole=block.whole
        ):
            self.journal.append(entry)
        if of_training:
            last = int(block.steps[-1])
            self.summary.last_step = max(
                last, last if self.summary.last_step is None else self.summary.last_step
            )

    def console(self, stream: str, text: str) -> None:
        self.add({"kind": "console", "stream": stream, "text": printable(self._masker.text(text))})

    def cause(self, cause: Cause) -> None:
        cause = dataclasses.replace(cause, text=printable(self._masker.text(cause.text)))
        self.verdict.add(cause)
        self.add(cause.as_entry())
        self._saved = -math.inf

    def logged(self, entry: Event) -> None:
        """Params, an artifact, an image or a text."""
        if entry["kind"] == "warning":
            self._warn(entry["text"])
            return
        if staged := entry.pop("staged", None):  # logged before the folder existed
            try:
                name = Path(entry["path"]).name
                entry["path"] = files.store(
                    self.folder, name, functools.partial(shutil.move, staged / entry["path"])
                )
            except OSError as error:
                self._warn(f"could not keep {entry.get('name', 'an image')!r}: {error}")
                return
        if entry["kind"] == "image":
            steps = self.history.next_image_steps
            entry["step"] = steps.get(entry["key"], 0) if entry["step"] is None else entry["step"]
            steps[entry["key"]] = entry["step"] + 1
        self.add(entry)
        if entry["kind"] == "artifact":
            self.history.superseded.add(entry, self.journal.size)
        elif entry["kind"] == "params":
            self._keep_long({name: value for name, value in entry["values"].items() if is_long(value)})

    def commit(self, delivered: float) -> None:
        """Write what was added. `delivered` is how far all of the run's backends have confirmed."""
        self.journal.write()
        if not self.journal.is_behind:  # or the journal on disk might name only a deleted copy
            self.history.superseded.delete(delivered)
        if not self.summary.ended and time.monotonic() - self._saved > summary.HEARTBEAT:
            self._save_summary()

    def end(self) -> None:
        self.journal.end({"kind": "end", "time": time.time(), "status": self.verdict.status})
        if self.journal.dropped:
            self._warn(f"{self.journal.dropped} journal entries found no room on the disk, and are lost")
        self.summary.ended = True
        self._save_summary()

    def _save_summary(self) -> None:
        ended = self.summary.ended
        self.summary.outcome = (
            self.verdict.status if ended else self.verdict.if_writer_died(time.time()).status
        )
        self._saved = time.monotonic()
        with contextlib.suppress(OSError):  # the journal reports a full disk
            self.summary.save(self.folder)

    def _keep_long(self, params: dict[str, Any]) -> None:
        known = self.history.long_params
        if not params.items() <= known.items():
            known.update(params)
            with contextlib.suppress(OSError):
                text = json.dumps(known, indent=1, ensure_ascii=False)
                path = files.store(self.folder, LONG_PARAMS_ARTIFACT, lambda to: to.write_text(text, "utf-8"))
                self.logged({"kind": "artifact", "name": LONG_PARAMS_ARTIFACT, "path": path})


def _continued(old: summary.Summary, new: summary.Summary) -> summary.Summary:
    return dataclasses.replace(
        new,
        id=old.id,
        name=new.name or old.name,
        project=old.project or new.project,  # on a backend, another project would be another run
        tags=list(dict.fromkeys(old.tags + new.tags)),
        backends=list(dict.fromkeys(old.backends + new.backends)),
        started=old.started,
        last_step=old.last_step,
    )
