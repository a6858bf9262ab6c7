"""Artifacts, references, images and media. They are checked in every mode, on the ranks where they count."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from ranktrack._api.recording import Accepting, Recording
from ranktrack._journal import files
from ranktrack._model.entries import ArtifactEntry, Logged, NewFile, NewMedia, ReferenceEntry
from ranktrack._model.records import MEDIA_KINDS, TrackerError
from ranktrack._model.secrets import MASK, Masker
from ranktrack._model.text import checked_key, checked_path, cut, encodable
from ranktrack._worker import checks, device
from ranktrack._worker.device import ArraySnapshot
from ranktrack._worker.records import images
from ranktrack._worker.records.tables import CellCopier, is_column
from ranktrack._worker.session import Session

MAX_CAPTION_LENGTH = 10_000
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_PNG = "image.png"


def log_artifact(accepting: Accepting, session: Session, path: Any, name: str | None, any_rank: bool) -> None:
    source = _checked_source(path, "log_artifact", "a file or folder")
    if isinstance(path, str) and _URI.match(path):
        raise TrackerError(f"the artifact {session.masker.text(path, 200)} is not local: pass copy=False")
    stored = checked_path(source.name if name is None else name, "artifact name")
    recording = accepting(any_rank=any_rank)
    if not recording:
        return
    if not (os.access(source, os.R_OK) and (source.is_file() or source.is_dir())):
        _report_missing(recording, session, f"the artifact {source}", "file or folder", any_rank=any_rank)
    elif any_rank and not _is_rank_zero(session):
        entry = ArtifactEntry(stored, "", time.time())
        recording.send_file(stored, source, lambda: entry)
    elif at := recording.store_file(stored, lambda to: files.copy(source, to)):
        recording.log(ArtifactEntry(stored, at, time.time()))


def log_reference(accepting: Accepting, masker: Masker, path: Any, name: str | None) -> None:
    """Nothing is asked of the file system: a checkpoint may still be on its way there."""
    source = _checked_source(path, "log_artifact", "a file or folder")
    if isinstance(path, str) and _URI.match(path):
        uri = encodable(masker.text(path, MAX_CAPTION_LENGTH))
        last = unquote(PurePosixPath(re.split("[?#]", uri)[0]).name)
    else:
        source = Path(masker.text(str(source)))  # first, since quoting would disguise a secret
        uri = source.as_uri().replace(quote(MASK), MASK)
        last = source.name
    stored = masker.text(checked_path(last if name is None else name, "artifact name"))
    recording = accepting(any_rank=True)
    if recording:
        recording.log(ReferenceEntry(stored, uri, time.time()), any_rank=True)


def log_image(
    accepting: Accepting, session: Session, key: str, image: Any, step: Any, caption: Any, any_rank: bool
) -> None:
    key = checked_key(key, "image key")
    step = checks.optional_step(step, key)
    recording = accepting(any_rank=any_rank)
    if not recording:
        return
    batch = images.batch_of(image)
    cells = CellCopier(f"the image {key!r}")
    now = time.time()
    captions = _captions(caption, len(batch), key, cells)
    # Every picture is checked before the first is stored.
    pictures = [
        images.checked_tensor(each, key) if device.is_device_tensor(each) else images.to_png(each, key)
        for each in batch
    ]
    is_local = _is_rank_zero(session) or not any_rank
    made: list[tuple[NewFile | _Owed, Any]] = []

    def make() -> Logged | None:
        if not cells.read() or any(isinstance(file, _Owed) and not file.has_arrived for file, _ in made):
            return None
        found = [
            (file.png(key) if isinstance(file, _Owed) else file)._replace(
                caption=_caption(cells.filled(text), session.masker)
            )
            for file, text in made
        ]
        return NewMedia(key, step, "image", found, now)

    size = sum(4 * p.numel() if not isinstance(p, bytes) else 0 if is_local else len(p) for p in pictures)
    if size and not recording.backlog.wait_for_room():
        recording.backlog.drop(len(pictures), f"images of {key!r}")
        pictures = []
        size = 0
    with recording.unless_capturing(key):
        cells.start()
        for picture, text in zip(pictures, captions, strict=False):
            if not isinstance(picture, bytes):
                made.append((_Owed(picture), text))
            elif not is_local:
                made.append((NewFile(_PNG, picture), text))
            elif at := recording.store_file(_PNG, _writer(picture)):
                made.append((NewFile(at), text))
        recording.log_later(make, recording.backlog.records, size, any_rank=any_rank)


def log_media(
    accepting: Accepting, session: Session, key: str, path: Any, step: Any, caption: Any, any_rank: bool
) -> None:
    key = checked_key(key, "media key")
    step = checks.optional_step(step, key)
    source = _checked_source(path, f"the media {key!r}", "a file")
    suffix = source.suffix.lower()
    if suffix not in MEDIA_KINDS:
        raise TrackerError(
            f"the media {key!r} is {source.name!r}, which must end in one of {', '.join(MEDIA_KINDS)}: "
            "use log_image for a picture, and log_artifact for any other file"
        )
    recording = accepting(any_rank=any_rank)
    if not recording:
        return
    cells = CellCopier(f"the media {key!r}")
    now = time.time()
    name = f"media{suffix}"
    (text,) = _captions(caption, 1, key, cells)
    paths: list[str] = []

    def make() -> NewMedia | None:
        if not cells.read():
            return None
        shown = _caption(cells.filled(text), session.masker)
        return NewMedia(key, step, "media", [NewFile(path, caption=shown) for path in paths], now)

    with recording.unless_capturing(key):
        cells.start()
        if not (os.access(source, os.R_OK) and source.is_file()):
            _report_missing(recording, session, f"the media {key!r}, {source},", "file", any_rank=any_rank)
        elif any_rank and not _is_rank_zero(session):
            paths.append(name)
            recording.send_file(name, source, make)
            return
        elif at := recording.store_file(name, lambda to: files.copy(source, to)):
            paths.append(at)
        recording.log_later(make, recording.backlog.records, 0, any_rank=any_rank)


class _Owed:
    """A picture that a GPU has yet to give."""

    def __init__(self, tensor: Any) -> None:
        self._snapshot = ArraySnapshot([tensor])
        self._shape = tuple(tensor.shape)

    @property
    def has_arrived(self) -> bool:
        return self._snapshot.read() is not None

    def png(self, key: str) -> NewFile:
        import torch

        return NewFile(_PNG, images.to_png(torch.from_numpy(self._snapshot.read()).reshape(self._shape), key))


def _is_rank_zero(session: Session) -> bool:
    return session.find_rank() == 0


def _writer(data: bytes) -> Callable[[Path], object]:
    return lambda to: to.write_bytes(data)


def _checked_source(path: object, who: str, what: str) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise TrackerError(f"{who} needs the path of {what}, not {cut(repr(path), 80)}")
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 - a link keeps its own name


def _report_missing(recording: Recording, session: Session, what: str, kind: str, *, any_rank: bool) -> None:
    if any_rank or session.placement.rank == 0:
        raise TrackerError(f"{what} is not a readable {kind}: save it first{', on rank 0' * (not any_rank)}")
    recording.warn_if_rank_zero(f"{what} did not exist, and is not stored")  # only rank 0 may have it


def _captions(caption: Any, count: int, key: str, cells: CellCopier) -> Sequence[Any]:
    """One caption is for all. Labels count too, as a tensor on any device."""
    if not is_column(caption):
        return [cells.copy(caption, "caption")] * count
    captions = cells.copy_column(caption, "caption")
    if len(captions) != count:
        raise TrackerError(f"{key!r} needs one caption, or {count}, but has {len(captions)}")
    return captions


def _caption(caption: object, masker: Masker) -> str | None:
    return None if caption is None else encodable(masker.text(str(caption), MAX_CAPTION_LENGTH))
