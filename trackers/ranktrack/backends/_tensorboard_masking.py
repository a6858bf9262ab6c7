"""Masks a secret in the files that TensorBoard's folder got before the secret became known."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from pathlib import Path

from ranktrack.backends._tensorboard_events import checksum

_OUR_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}\.\d+")  # a `SummaryWriter` names its host
_OUR_OTHER_FILES = "params.json", "labels.json", "artifacts", "media", "tables"
_LENGTH = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4
_CHUNK = 1 << 20


def mask_folder(
    folder: Path, overwrite: Callable[[bytes], bytes], mask_file: Callable[[Path], object]
) -> None:
    """`overwrite` keeps the length, which the events and the console's offsets count on."""
    for path in folder.glob("events.out.tfevents.*"):
        if _OUR_EVENTS.fullmatch(path.name):
            _mask_events(path, overwrite)
    for path in folder.glob("console.log"):
        _mask_lines(path, overwrite)
    for name in _OUR_OTHER_FILES:
        mask_file(folder / name)


def _mask_lines(path: Path, overwrite: Callable[[bytes], bytes]) -> None:
    with path.open("r+b") as file:
        while old := b"".join(file.readlines(_CHUNK)):
            if (new := overwrite(old)) != old:
                file.seek(-len(old), 1)
                file.write(new)


def _mask_events(path: Path, overwrite: Callable[[bytes], bytes]) -> None:
    with path.open("r+b") as file:
        while len(head := file.read(_LENGTH.size)) == _LENGTH.size:
            size = _LENGTH.unpack(head)[0]
            if size > _CHUNK and size > path.stat().st_size:  # the file is damaged
                return
            old = file.read(size + _CHECKSUM_BYTES)[:size]
            # Of all events, only texts and hyperparameters hold what the user wrote.
            if (b"text_summary" in old or b"_hparams_" in old) and (new := overwrite(old)) != old:
                file.seek(-size - _CHECKSUM_BYTES, 1)
                file.write(new + checksum(new))
