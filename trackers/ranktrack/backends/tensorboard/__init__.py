"""Writes a run as TensorBoard's event files. `ranktrack.backends` has the rules for all vendors.

It needs neither TensorFlow nor torch. The folder is `tensorboard/` in the run folder, or with the option
`log_dir` it is LOG_DIR/RUN_ID, which must be on a mounted file system. Your script may write there too: if it
has a file with one of our names, ours gets a name such as `params-ranktrack-1.json`.

| The run's       | In TensorBoard, and in its folder                                                  |
|-----------------|------------------------------------------------------------------------------------|
| labels, status  | the text `ranktrack/run`, and the tags and notes in `labels.json`                  |
| params          | the text `ranktrack/params` at each change, and `params.json`; the HParams tab     |
|                 | gets them at the end, and keeps the first attempt's                                |
| provenance      | the text `ranktrack/provenance`, with a fork's parent                              |
| console         | the text `ranktrack/console`, and `console.log`                                    |
| points          | scalars of 32 bits, timed to 0.1 s; if steps go back, the UI shows the last pass   |
| x axes          | the step; they are named in a text                                                 |
| summary         | the scalars `KEY.best` and `summary/KEY`, or a text                                |
| histograms      | histograms of up to 64 bins                                                        |
| artifacts       | files in `artifacts/`, which the same name replaces                                |
| references      | the text `ranktrack/references/NAME`                                               |
| texts, findings | texts, which are not read as Markdown                                              |
| images          | images, with a tag for each index in a batch                                       |
| other media     | files in `media/`; a GIF is also an image, and a WAV also audio                    |
| captions        | the text `ranktrack/captions/KEY/N`                                                |
| tables          | CSV files in `tables/KEY/`, and the first 100 rows of each as a text               |

A key is renamed beyond 1,024 characters, or if it ends in `/text_summary` or the like for an image, video,
audio or histogram. The files are written every few seconds, and after a crash the last of those writes may
appear twice. A secret that becomes known later is masked in them afterwards.

In the code, `_events` writes what TensorBoard shows, and `_folder` keeps the plain files beside the events.
"""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ranktrack._model.records import (
    Annotation,
    Artifact,
    Console,
    Distribution,
    Image,
    Input,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Provenance,
    Record,
    Reference,
    Rows,
    RunInfo,
    Status,
    Text,
    TrackerError,
)
from ranktrack.backends._conversions import (
    FindingTracker,
    axis_texts,
    group_into_rows,
    histogram_scalars,
    lineage_texts,
    retagged,
    summary_points,
    summary_texts,
    under_aliases,
)
from ranktrack.backends._names import NOT_A_PATH, AdaptedNames, NameRule
from ranktrack.backends._tables import TableBuffer
from ranktrack.backends.tensorboard._events import EventFile
from ranktrack.backends.tensorboard._folder import TensorBoardFiles, mask_folder, own_event_files

__all__ = ["TensorBoardBackend"]

_KEY = NameRule("key", 1024, reserved=r"/(text|image|video|audio|histogram)_summary(/\d+)?$|^_hparams_/")
_TEXT = NameRule("text name", 1024, reserved=r"^ranktrack/")
_FOLDER = NameRule("run id", 200, refused="/", reserved=NOT_A_PATH, file=True)


class TensorBoardBackend:
    """Writes to `tensorboard/` in the run folder, or with the option `log_dir` to `<log_dir>/<run id>`.

    Only the uploader's thread calls it.
    """

    url: str | None = None
    is_new_run = False
    takes_axes_as_steps = True

    def destination(self, info: RunInfo) -> str:
        # The default folder moves with the run, so a copy of the run must not fill it again.
        return str(_log_folder(info)) if info.options.get("log_dir") else "the run folder"

    def has_run(self, info: RunInfo) -> bool:
        return bool(own_event_files(_log_folder(info)))

    def open(self, info: RunInfo) -> None:
        self._folder = _log_folder(info)
        self._events = EventFile(self._folder, info.time)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.is_new_run = not self.has_run(info)
        self._keys = AdaptedNames(_KEY, info.warn)
        self._texts = AdaptedNames(_TEXT, info.warn)
        self._files = TensorBoardFiles(self._folder, self._events, info.warn)
        self._findings = FindingTracker()
        self._tables = TableBuffer(self._files, info.warn)
        # An uploader that is restarted begins past the params and the annotations, and needs them at the end.
        self._params = self._files.load_json("params.json")
        self._identity = {"id": info.id, "name": info.name, "project": info.project, "group": info.group}
        self._labels: dict[str, Any] = {"tags": [], "notes": None}
        self._labels |= self._files.load_json("labels.json")
        kept_tags = [tag for tag in self._labels["tags"] if tag not in info.removed_tags]
        self._relabel([*info.tags, *kept_tags], info.notes, time.time())
        self.url = f"tensorboard --logdir {shlex.quote(str(self._folder))}"

    def write(self, records: Sequence[Record]) -> None:
        self._add_points([record for record in records if isinstance(record, Point)])
        for record in records:
            if not isinstance(record, Point):
                self._write_one(record)
        lines = [record for record in records if isinstance(record, Console)]
        if lines:
            self._files.add_console(lines)
            self._events.add_text("ranktrack/console", "".join(r.text for r in lines), lines[0].time)

    def flush(self) -> None:
        self._tables.flush()
        self._events.flush()

    def close(self, status: Status) -> None:
        self._add_json("run", {**self._identity, **self._labels, "status": status}, time.time())
        # The HParams tab reads only a run's first entry, so it is written once all params are known.
        if self._params:
            self._events.add_hparams(self._params)
        self.flush()

    def mask_stored(self, overwrite: Callable[[bytes], bytes], mask_file: Callable[[Path], object]) -> None:
        mask_folder(self._folder, self._files.own, overwrite, mask_file)

    def _write_one(self, record: Record) -> None:
        """Writes a record that is no point. `write` has dealt with those, and deals with console text."""
        match record:
            case Params():
                for name in record.dropped:
                    self._params.pop(name, None)
                self._params.update(record.values)
                self._files.save_json("params.json", self._params)
                self._add_json("params", self._params if record.dropped else dict(record.values), record.time)
            case Provenance():
                self._add_json("provenance", dict(record.values), record.time)
            case Artifact() | Reference():
                for each in under_aliases(record):
                    if isinstance(each, Artifact):
                        self._files.add_artifact(each)
                    else:
                        self._events.add_text(f"ranktrack/references/{each.name}", each.uri, each.time)
                self._add_texts(lineage_texts(record), record.time)
            case Input():
                self._add_texts(lineage_texts(record), record.time)
            case Image() | Media():
                self._add_media(record)
            case Text():
                self._events.add_text(self._texts[record.name], record.text, record.time)
            case Rows():
                self._tables.add(record)
            case Distribution():
                self._events.add_histogram(self._keys[record.key], record)
                self._add_points(histogram_scalars(record, is_drawn=True))
            case MetricDefinition():
                self._add_texts(axis_texts(record), record.time)
            case Annotation():
                self._add_points(summary_points(record))
                self._add_texts(summary_texts(record), record.time)
                if record.tags or record.notes is not None:
                    self._relabel([*self._labels["tags"], *record.tags], record.notes, record.time)
            case Notice():
                self._write_one(self._findings.text(record))
                self._relabel(retagged(self._labels["tags"], *self._findings.tag(record)), None, record.time)

    def _add_points(self, points: list[Point]) -> None:
        for row in group_into_rows(points, self._keys):
            self._events.add_scalars(row)

    def _add_media(self, record: Image | Media) -> None:
        """Adds an event for the formats that TensorBoard shows. Media is also kept as a file."""
        key = self._keys[record.key]
        suffix = record.path.suffix.lower()
        if isinstance(record, Media):
            self._files.add_media(record)
        if isinstance(record, Image) or suffix == ".gif":
            self._events.add_picture(key, record)
        elif suffix == ".wav":
            self._events.add_wav(key, record)
        if record.caption:
            name = f"ranktrack/captions/{key}/{record.index}"
            self._events.add_text(name, record.caption, record.time, record.step)

    def _relabel(self, tags: list[str], notes: str | None, when: float) -> None:
        """Saves the run's tags and notes, and shows them. None leaves the notes as they are."""
        self._labels["tags"] = list(dict.fromkeys(tags))
        if notes is not None:
            self._labels["notes"] = notes
        self._files.save_json("labels.json", self._labels)
        self._add_json("run", {**self._identity, **self._labels, "status": "running"}, when)

    def _add_json(self, name: str, values: dict[str, Any], when: float) -> None:
        self._add_texts({name: json.dumps(values, indent=1, ensure_ascii=False)}, when)

    def _add_texts(self, texts: dict[str, str], when: float) -> None:
        for name, text in texts.items():
            self._events.add_text(f"ranktrack/{name}", text, when)


def _log_folder(info: RunInfo) -> Path:
    """Returns the folder for the run's events, and checks the options."""
    log_dir = info.options.get("log_dir")
    unknown = sorted(set(info.options) - {"log_dir"})
    if unknown:
        raise TrackerError(f"TensorBoard has no option {unknown[0]!r}; its only option is 'log_dir'")
    if "://" in str(log_dir):
        raise TrackerError("TensorBoard's log_dir must be a folder on a mounted file system, not a URL")
    folder = Path(log_dir).expanduser() / _FOLDER.adapt(info.id) if log_dir else info.dir / "tensorboard"
    return folder.absolute()
