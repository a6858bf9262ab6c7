"""TensorBoard event files, written without TensorFlow or torch."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import struct
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import google_crc32c

from ranktrack._model.records import (
    Artifact,
    Console,
    Image,
    Params,
    Point,
    Provenance,
    Record,
    RunInfo,
    Status,
    Text,
    TrackerError,
)
from ranktrack._model.refusals import KindRefused
from ranktrack.backends._names import NOT_A_PATH, Names, Rule
from ranktrack.backends._points import rows
from ranktrack.backends._sdk import TENSORBOARD

__all__ = ["TensorBoardBackend"]

_KEY = Rule("key", 1024, reserved=r"/(text|image)_summary$|^_hparams_/")
_TEXT = Rule("text name", 1024, reserved=r"^ranktrack/")
_FILE = Rule("artifact", 250, reserved=NOT_A_PATH, file=True)
_FOLDER = Rule("run id", 200, refused="/", reserved=NOT_A_PATH, file=True)
_CRC_MASK = 0xA282EAD8


class TensorBoardBackend:
    """Writes to `tensorboard/` in the run folder, or with the option `log_dir` to `<log_dir>/<run id>`."""

    url: str | None = None
    is_new_run = False

    def destination(self, info: RunInfo) -> str:
        # The default folder moves with the run, so a copy of the run must not fill it again.
        return str(_folder(info)) if info.options.get("log_dir") else "the run folder"

    def open(self, info: RunInfo) -> None:
        with TENSORBOARD.blamed():
            from tensorboard.compat.proto.event_pb2 import Event

        self._folder = _folder(info)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.is_new_run = not any(self._folder.glob("events.out.tfevents.*"))
        self._file = self._folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        # Events wait here for `flush`, so those that a crash makes us repeat never reached the file.
        self._buffer, self._size = bytearray(), 0
        self._event = Event
        self._keys, self._texts, self._files = (Names(rule, info.warn) for rule in (_KEY, _TEXT, _FILE))
        self._start, self._text_step = info.time, -1
        # An uploader that is restarted begins past the params, and needs them at the end.
        self._params_file = self._folder / "params.json"
        self._params: dict[str, Any] = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._params = json.loads(self._params_file.read_bytes())
        self._add(Event(wall_time=info.time, file_version="brain.Event:2"))
        self._about = {"id": info.id, "name": info.name, "project": info.project, "tags": info.tags}
        self._add_json("run", {**self._about, "status": "running"}, time.time())
        self.url = f"tensorboard --logdir {shlex.quote(str(self._folder))}"

    def write(self, records: Sequence[Record]) -> None:
        for row in rows((record for record in records if isinstance(record, Point)), self._keys):
            event = self._event(wall_time=row.time, step=row.step)
            add = event.summary.value.add
            for key, value in row.values.items():
                add(tag=key, simple_value=value)
            self._add(event)
        for record in records:
            match record:
                case Point():  # spares most records the other cases
                    pass
                case Params():
                    self._params.update(record.values)
                    draft = self._params_file.with_suffix(".new")
                    draft.write_text(json.dumps(self._params))
                    draft.replace(self._params_file)
                    self._add_json("params", dict(record.values), record.time)
                case Provenance():
                    self._add_json("provenance", dict(record.values), record.time)
                case Console():
                    _write_at(self._folder / "console.log", record.offset, record.text.encode())
                case Artifact():
                    self._add_artifact(record)
                case Image():
                    self._add_image(record)
                case Text():
                    self._add_text(self._texts[record.name], record.text, record.time)
        if lines := [record for record in records if isinstance(record, Console)]:
            self._add_text("ranktrack/console", "".join(r.text for r in lines), lines[0].time)

    def flush(self) -> None:
        _write_at(self._file, self._size, self._buffer)
        self._size += len(self._buffer)
        self._buffer.clear()

    def close(self, status: Status) -> None:
        self._add_json("run", {**self._about, "status": status}, time.time())
        if self._params:
            self._add_hparams()
        self.flush()

    def _add(self, event: Any) -> None:
        """As a TFRecord. TensorBoard's own writer spends most of its time on checksums, in pure Python."""
        data = event.SerializeToString()
        for part in (len(data).to_bytes(8, "little"), data):
            crc = google_crc32c.value(part)
            self._buffer += part + struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF)

    def _add_json(self, name: str, values: dict[str, Any], when: float) -> None:
        self._add_text(f"ranktrack/{name}", json.dumps(values, indent=1, ensure_ascii=False), when)

    def _add_text(self, name: str, text: str, when: float) -> None:
        # TensorBoard hides all but the last text of a step, so the step is the run's age in milliseconds.
        self._text_step = max(self._text_step + 1, int((when - self._start) * 1000))
        event = self._event(wall_time=when, step=self._text_step)
        tensor = {"dtype": "DT_STRING", "string_val": [_verbatim(text).encode()]}
        metadata = {"plugin_data": {"plugin_name": "text"}}
        event.summary.value.add(tag=f"{name}/text_summary", tensor=tensor, metadata=metadata)
        self._add(event)

    def _add_artifact(self, artifact: Artifact) -> None:
        try:
            _replace(self._folder / "artifacts" / self._files[artifact.name], artifact.path)
        except OSError as error:  # a disk with no room for a checkpoint may still take events
            raise KindRefused(f"an artifact could not be copied to {self._folder}: {error}") from error

    def _add_image(self, image: Image) -> None:
        png = image.path.read_bytes()
        width, height = struct.unpack(">II", png[16:24])
        event = self._event(wall_time=image.time, step=image.step)
        picture = {"width": width, "height": height, "encoded_image_string": png}
        event.summary.value.add(tag=f"{self._keys[image.key]}/image_summary", image=picture)
        self._add(event)

    def _add_hparams(self) -> None:
        """The HParams tab reads only the first entry of a run, so this waits until all params are known."""
        from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

        data = HParamsPluginData(session_start_info={"start_time_secs": self._start})
        for key, value in self._params.items():
            entry = data.session_start_info.hparams[key]
            if type(value) in (int, float) and abs(value) < 2**53:
                entry.number_value = value
            else:
                entry.string_value = str(value)
        event = self._event(wall_time=self._start)
        metadata = {"plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}}
        event.summary.value.add(tag="_hparams_/session_start_info", metadata=metadata)
        self._add(event)


def _folder(info: RunInfo) -> Path:
    log_dir = info.options.get("log_dir")
    if unknown := sorted(set(info.options) - {"log_dir"}):
        raise TrackerError(f"TensorBoard has no option {unknown[0]!r}; its only option is 'log_dir'")
    if "://" in str(log_dir):
        raise TrackerError("TensorBoard's log_dir must be a folder on a mounted file system, not a URL")
    folder = Path(log_dir).expanduser() / _FOLDER.adapt(info.id) if log_dir else info.dir / "tensorboard"
    return folder.absolute()


def _verbatim(text: str) -> str:
    """Text summaries are Markdown, in which indented lines are shown as they are."""
    return textwrap.indent(text, "    ", lambda line: True)


def _write_at(path: Path, offset: int, data: bytes | bytearray) -> None:
    """Unlike an append, this can be repeated after a crash or a full disk."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        file.write(data)


def _replace(target: Path, source: Path) -> None:
    for parent in target.parents:
        if parent.is_file():
            raise TrackerError(f"the artifact {parent.name!r} is a file, so it cannot hold {target.name!r}")
    if target.is_dir():
        shutil.rmtree(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_link_or_copy)
    else:
        _link_or_copy(source, target)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
