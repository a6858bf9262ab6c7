"""Writes one of TensorBoard's event files, with the kinds of summary that go into it."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import google_crc32c

from ranktrack._model.records import Distribution, Image, Media
from ranktrack.backends._conversions import PointRow, coarsened
from ranktrack.backends._sdk import TENSORBOARD
from ranktrack.backends._text import verbatim

_CRC_MASK = 0xA282EAD8
"""The constant that the TFRecord format adds to each checksum."""


class EventFile:
    """One uploader's event file.

    Events wait in memory for `flush`, so those that are delivered again after a crash never reached the file.
    """

    def __init__(self, folder: Path, start: float) -> None:
        with TENSORBOARD.blamed():
            from tensorboard.compat.proto.event_pb2 import Event

        self._file = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._buffer = bytearray()
        self._size = 0
        self._event = Event
        self._start = start
        self._text_step = -1
        self._add(Event(wall_time=start, file_version="brain.Event:2"))

    def flush(self) -> None:
        write_at(self._file, self._size, self._buffer)
        self._size += len(self._buffer)
        self._buffer.clear()

    def add_scalars(self, row: PointRow) -> None:
        event = self._event(wall_time=row.time, step=row.step)
        add = event.summary.value.add
        for key, value in row.values.items():
            add(tag=key, simple_value=value)
        self._add(event)

    def add_text(self, name: str, text: str, when: float, step: int | None = None) -> None:
        self._add_strings(name, [text], [], when, step)

    def add_table(self, name: str, cells: Sequence[Sequence[str]], when: float) -> None:
        flat = [cell for row in cells for cell in row]
        self._add_strings(name, flat, [len(cells), len(cells[0])], when, None)

    def add_picture(self, key: str, record: Image | Media) -> None:
        """Adds a PNG or a GIF.

        TensorBoard shows one picture for a tag and step, so a batch gets several tags.
        """
        data = record.path.read_bytes()
        # Both formats have the picture's size at a fixed offset in their header.
        if isinstance(record, Image):
            kind = "image"
            width, height = struct.unpack(">II", data[16:24])
        else:
            kind = "video"
            width, height = struct.unpack("<HH", data[6:10].ljust(4, b"\0"))
        image = {"width": width, "height": height, "encoded_image_string": data}
        self._add_value(record.time, record.step, tag=_tag(key, kind, record.index), image=image)

    def add_wav(self, key: str, record: Media) -> None:
        audio = {"encoded_audio_string": record.path.read_bytes(), "content_type": "audio/wav"}
        self._add_value(record.time, record.step, tag=_tag(key, "audio", record.index), audio=audio)

    def add_histogram(self, key: str, record: Distribution) -> None:
        histogram = record.histogram
        if histogram.count:
            edges, counts = coarsened(histogram)
            histo = {"min": histogram.min, "max": histogram.max, "num": histogram.count, "sum": histogram.sum}
            buckets = {"bucket_limit": edges[1:], "bucket": counts}
            self._add_value(record.time, record.step, tag=_tag(key, "histogram"), histo=histo | buckets)

    def add_hparams(self, params: dict[str, Any]) -> None:
        """Adds the entry of the HParams tab. A value that a float cannot hold exactly becomes text."""
        from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

        data = HParamsPluginData(session_start_info={"start_time_secs": self._start})
        for key, value in params.items():
            entry = data.session_start_info.hparams[key]
            if type(value) in (int, float) and abs(value) < 2**53:
                entry.number_value = value
            else:
                entry.string_value = str(value)
        metadata = {"plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}}
        self._add_value(self._start, 0, tag="_hparams_/session_start_info", metadata=metadata)

    def _add_strings(
        self, name: str, texts: list[str], shape: list[int], when: float, step: int | None
    ) -> None:
        """Adds a text summary, which is one text if `shape` is empty and a table if it has two sizes."""
        if step is None:
            # TensorBoard hides all but the last text of a step, so the step is the run's age in milliseconds.
            step = max(self._text_step + 1, int((when - self._start) * 1000))
            self._text_step = step
        tensor = {
            "dtype": "DT_STRING",
            "tensor_shape": {"dim": [{"size": size} for size in shape]},
            "string_val": [verbatim(text).encode() for text in texts],
        }
        metadata = {"plugin_data": {"plugin_name": "text"}}
        self._add_value(when, step, tag=_tag(name, "text"), tensor=tensor, metadata=metadata)

    def _add_value(self, when: float, step: int, **value: Any) -> None:
        event = self._event(wall_time=when, step=step)
        event.summary.value.add(**value)
        self._add(event)

    def _add(self, event: Any) -> None:
        """Frames an event as a TFRecord: its length and its data, each followed by a checksum.

        TensorBoard's own writer spends most of its time on those checksums, in pure Python.
        """
        data = event.SerializeToString()
        for part in (len(data).to_bytes(8, "little"), data):
            self._buffer += part + checksum(part)


def checksum(part: bytes) -> bytes:
    """Returns the masked CRC-32C that follows each part of a TFRecord."""
    crc = google_crc32c.value(part)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF)


def _tag(key: str, kind: str, index: int = 0) -> str:
    return f"{key}/{kind}_summary" + (f"/{index}" if index else "")


def write_at(path: Path, offset: int, data: bytes | bytearray) -> None:
    """Writes data at an offset of a file.

    Unlike an append, this can be repeated after a crash or a full disk.
    """
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        file.write(data)
