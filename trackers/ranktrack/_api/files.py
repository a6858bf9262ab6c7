"""The tracker's calls that take a file: artifacts, references, images and media.

The `checked_` functions run in every mode and on every rank. The `store_` functions run only where the call
counts, since the file may exist only there. They copy it before they return, so that the user may then change
or delete it. Rank 0 writes its copy to its own disk, and only the path travels. Other ranks send the bytes.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from msgspec.structs import replace

from ranktrack._journal import copies, files
from ranktrack._model.entries import ArtifactEntry, NewFile, ReferenceEntry
from ranktrack._model.records import MEDIA_KINDS, TrackerError
from ranktrack._model.secrets import MASK, Masker
from ranktrack._model.text import checked_path, cut, encodable
from ranktrack._worker import device
from ranktrack._worker.record_queue import PNG_NAME, GpuPicture, QueuedMedia, skipped_during_capture
from ranktrack._worker.records import images
from ranktrack._worker.records.tables import CellCopier, is_column
from ranktrack._worker.worker import Worker

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_MAX_URI_LENGTH = 10_000
# An error message quotes this many characters of a URI, and of something that is no path.
_QUOTED_URI_LENGTH = 200
_QUOTED_VALUE_LENGTH = 80
_BYTES_PER_GPU_VALUE = 4


def checked_artifact(path: Any, name: str | None, masker: Masker) -> tuple[Path, str]:
    """Returns the artifact's absolute path, and the name under which it is stored."""
    source = _absolute_path(path, "log_artifact", "a file or folder")
    if _is_uri(path):
        shown = masker.text(path, _QUOTED_URI_LENGTH)
        raise TrackerError(f"the artifact {shown} is not local: pass copy=False")
    return source, checked_path(source.name if name is None else name, "artifact name")


def store_artifact(worker: Worker, source: Path, entry: ArtifactEntry, *, any_rank: bool) -> None:
    """Sends `entry` with the path of a new copy or, if the disk has no room for that, a reference."""
    if not (os.access(source, os.R_OK) and (source.is_file() or source.is_dir())):
        _report_missing(worker, f"the artifact {source}", "file or folder", any_rank=any_rank)
        return
    has_room_for_more = False

    def copy(target: Path) -> None:
        nonlocal has_room_for_more
        has_room_for_more = copies.copy_if_room(source, target)

    try:
        if _must_send_bytes(worker, any_rank=any_rank):
            worker.send_file(entry.name, copy, entry)
            return
        stored_at = worker.store_file(entry.name, copy)
        if not stored_at:
            return
        worker.send(replace(entry, path=stored_at), any_rank=False)
    except copies.NoRoom as error:
        worker.session.warn(
            f"the artifact {entry.name!r} is not copied, so that the job keeps room for its own files: "
            f"{error}. While that lasts, the run records only where such artifacts are",
            "no room for a copy",
        )
        reference = checked_reference(source, entry.name, worker.session.masker)
        reference = replace(reference, step=entry.step, aliases=entry.aliases, about=entry.about)
        with contextlib.suppress(OSError):  # The source may be deleted meanwhile.
            worker.send(replace(reference, stamp=files.stamp(source)), any_rank=any_rank)
    if not has_room_for_more:  # Older copies must have made way before the job saves again.
        worker.wait_for_confirmation()


def checked_reference(path: Any, name: str | None, masker: Masker) -> ReferenceEntry:
    """Returns the entry for a path or URI. The file need not exist: a checkpoint may still be on its way."""
    source = _absolute_path(path, "log_artifact", "a file or folder")
    if _is_uri(path):
        uri = encodable(masker.text(path, _MAX_URI_LENGTH))
        without_query = re.split("[?#]", uri)[0]
        default_name = unquote(PurePosixPath(without_query).name)
    else:
        source = Path(masker.text(str(source)))  # It is masked first, since quoting would disguise a secret.
        uri = source.as_uri().replace(quote(MASK), MASK)
        default_name = source.name
    name = masker.text(checked_path(default_name if name is None else name, "artifact name"))
    return ReferenceEntry(name, uri, time.time())


def store_images(
    worker: Worker, key: str, image: Any, step: int | None, caption: Any, *, any_rank: bool
) -> None:
    """Queues one picture or a batch. Those on the CPU become PNGs at once, and those on a GPU later."""
    batch = images.batch_of(image)
    record = QueuedMedia(key, step, "image", CellCopier(f"the image {key!r}"), any_rank=any_rank)
    captions = _captions(caption, len(batch), key, record.cells)
    # Every picture is checked before the first is stored.
    pictures = [
        images.checked_tensor(each, key) if device.is_device_tensor(each) else images.to_png(each, key)
        for each in batch
    ]
    sends_bytes = _must_send_bytes(worker, any_rank=any_rank)
    for picture in pictures:
        if not isinstance(picture, bytes):
            record.size += _BYTES_PER_GPU_VALUE * picture.numel()
        elif sends_bytes:
            record.size += len(picture)
    if record.size and not worker.records.wait_for_room(len(pictures), f"images of {key!r}"):
        pictures = []
        record.size = 0

    with skipped_during_capture(key, worker.session.warn):
        record.cells.start()
        for picture, text in zip(pictures, captions, strict=False):
            if not isinstance(picture, bytes):
                record.items.append((GpuPicture(picture), text))
            elif sends_bytes:
                record.items.append((NewFile(PNG_NAME, picture), text))
            else:
                stored_at = _store_png(worker, picture)
                if stored_at:
                    record.items.append((NewFile(stored_at), text))
        worker.records.add(record)


def checked_media(path: Any, key: str) -> Path:
    """Returns the absolute path of a video, a sound or an HTML page."""
    source = _absolute_path(path, f"the media {key!r}", "a file")
    if source.suffix.lower() not in MEDIA_KINDS:
        raise TrackerError(
            f"the media {key!r} is {source.name!r}, which must end in one of {', '.join(MEDIA_KINDS)}: "
            "use log_image for a picture, and log_artifact for any other file"
        )
    return source


def store_media(
    worker: Worker, key: str, source: Path, step: int | None, caption: Any, *, any_rank: bool
) -> None:
    name = f"media{source.suffix.lower()}"
    record = QueuedMedia(key, step, "media", CellCopier(f"the media {key!r}"), any_rank=any_rank)
    (text,) = _captions(caption, 1, key, record.cells)
    with skipped_during_capture(key, worker.session.warn):
        record.cells.start()
        if not (os.access(source, os.R_OK) and source.is_file()):
            _report_missing(worker, f"the media {key!r}, {source},", "file", any_rank=any_rank)
        elif _must_send_bytes(worker, any_rank=any_rank):
            record.items.append((NewFile(name), text))
            worker.send_file(name, lambda to: files.copy(source, to), record)
            return
        else:
            stored_at = worker.store_file(name, lambda to: files.copy(source, to))
            if stored_at:
                record.items.append((NewFile(stored_at), text))
        worker.records.add(record)


def _must_send_bytes(worker: Worker, *, any_rank: bool) -> bool:
    """Returns whether the call counts on any rank, and this process is not known to be rank 0."""
    return any_rank and worker.session.find_rank() != 0


def _store_png(worker: Worker, png: bytes) -> str | None:
    return worker.store_file(PNG_NAME, lambda to: to.write_bytes(png))


def _is_uri(path: object) -> bool:
    return isinstance(path, str) and _URI.match(path) is not None


def _absolute_path(path: object, who: str, what: str) -> Path:
    """Returns the path without resolving links, so that a link keeps its own name."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise TrackerError(f"{who} needs the path of {what}, not {cut(repr(path), _QUOTED_VALUE_LENGTH)}")
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def _report_missing(worker: Worker, what: str, kind: str, *, any_rank: bool) -> None:
    """Raises for a missing file, unless this process may yet turn out to be a rank that need not have it."""
    if any_rank:
        raise TrackerError(f"{what} is not a readable {kind}: save it first")
    if worker.session.placement.rank == 0:
        raise TrackerError(f"{what} is not a readable {kind}: save it first, on rank 0")
    worker.warn_if_rank_zero(f"{what} did not exist, and is not stored")


def _captions(caption: Any, count: int, key: str, cells: CellCopier) -> Sequence[Any]:
    """Returns `count` captions, from one for all, or from a list or a tensor of labels on any device."""
    if not is_column(caption):
        return [cells.copy(caption, "caption")] * count
    captions = cells.copy_column(caption, "caption")
    if len(captions) != count:
        raise TrackerError(f"{key!r} needs one caption, or {count}, but has {len(captions)}")
    return captions
