"""Masks a secret in the files that TensorBoard's folder got before the secret became known."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from pathlib import Path

from ranktrack.backends._tensorboard_events import checksum
from ranktrack.backends._tensorboard_ownership import OwnFiles, files_at, own_event_files

_MEDIA_OR_TABLE = re.compile(r"step--?\d+-\d+\.\w+|rows-\d+-\d+-\d+\.csv")
_LENGTH = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4
_CHUNK = 1 << 20


def mask_folder(
    folder: Path, own: OwnFiles, overwrite: Callable[[bytes], bytes], mask_file: Callable[[Path], object]
) -> None:
    """`overwrite` keeps the length, which the events and the console's offsets count on."""
    for path in own_event_files(folder):
        _mask_events(path, overwrite)
    paths = own.all_files()
    artifacts = folder / "artifacts"
    if own.has_all(artifacts):  # Masking the folder as a whole covers the names in it too.
        paths = [artifacts, *(path for path in paths if path.parent == folder)]
    for path in paths:
        with own.writing(path):
            if path.parent == folder and path.suffix == ".log":
                _mask_lines(path, overwrite)
            else:
                mask_file(path)
    for name in ("media", "tables"):
        files = files_at(folder / name)
        ours = [path for path in files if _MEDIA_OR_TABLE.fullmatch(path.name)]
        for path in [folder / name] if ours == files else ours:
            mask_file(path)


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
