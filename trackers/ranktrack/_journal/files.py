"""Keeps the run's own copies of logged files and folders, each at files/<random>/<name>.

Every copy has a folder to itself, so names never collide, and a copy can be renamed to mask a secret.

The module has three parts. `store` makes a copy, in the run folder or in `Staging`. `copy`, `link` and
`write` are the ways to fill one. `locate` finds the copy that an entry names. `copies.py` says how long one
stays.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from ranktrack._journal import masking
from ranktrack._journal.layout import FILES, JOURNAL, SUMMARY
from ranktrack._model.entries import ArtifactEntry, FileEntry, FilePart, ImageEntry, MediaEntry
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import MASK, process_masker
from ranktrack._model.text import checked_path
from ranktrack._runtime.warnings import is_shortage

MASKING_TOPIC = "secrets in files"
"""The topic of `masking_notice`, under which the user is warned once."""

_SDK_STORES = "mlruns", "mlflow.db", "mlflow.db.lock", "mlflow.db-*", ".cometml-runs"
_FICLONE = 0x40049409
"""This is Linux's ioctl that lets a new file share the blocks of another."""
_COPY_CHUNK_BYTES = 1 << 22
"""A long copy reports progress after each chunk, so that its disk does not count as frozen."""


# Making a copy.


def new_path(name: str) -> str:
    """Returns a path for a new copy, relative to the run folder. It keeps the last part of `name`."""
    return f"{FILES}/{secrets.token_hex(6)}/{process_masker.text(PurePosixPath(name).name)}"


def store(root: Path, relative: str, write: Callable[[Path], object]) -> str:
    """Has `write` make a file or folder at a `new_path` under `root`, and returns `relative`.

    If that fails, no half copy stays.
    """
    target = _on_disk(root, relative)
    try:
        # `root` itself is not made. If the run folder has been moved, it must not come back.
        (root / FILES).mkdir(exist_ok=True)
        target.parent.mkdir(0o700)  # The folder is private until the copy has its own permissions.
        write(target)
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            shutil.copymode(root / FILES, target.parent)
    except BaseException:
        delete(target)
        raise
    return relative


def delete(stored: Path) -> None:
    """Deletes a copy, with the folder that it has to itself."""
    shutil.rmtree(stored.parent, ignore_errors=True)


def mask_new(root: Path, entry: FileEntry, progress: Callable[[], object]) -> list[str]:
    """Masks the secrets in the entry's new copy, and returns the names of the files that held one.

    A copy that cannot be masked is deleted, and the OSError is raised.
    """
    stored = None if isinstance(entry, ImageEntry) else locate(root, entry)
    if stored is None:
        return []
    try:
        return masking.mask_new_copy(stored, progress)
    except OSError as error:
        if not is_shortage(error):  # A shortage passes, so the caller can try again.
            delete(stored)
        raise


def masking_notice(name: str) -> str:
    return (
        f"{name!r} holds a secret. It is masked in the run's copy, as in any other small text file "
        "that is logged. Your own files are unchanged"
    )


class Staging:
    """A temporary folder for files that the run folder cannot take yet. Any thread may store in it."""

    def __init__(self) -> None:
        # Two threads may each make a folder. A lock would prevent that, but is unsafe in a signal handler.
        self._roots: list[Path] = []

    def store_file(self, name: str, write: Callable[[Path], object]) -> str:
        """Has `write` make a file or folder, and returns its absolute path."""
        if not self._roots:
            self._roots.append(Path(tempfile.mkdtemp(prefix="ranktrack-")).absolute())
        root = self._roots[0]
        return str(root / store(root, new_path(name), write))

    def close(self) -> None:
        """Deletes all that was staged."""
        while self._roots:
            shutil.rmtree(self._roots.pop(), ignore_errors=True)


# Filling a copy.


def copy(source: Path, target: Path) -> None:
    """Copies the user's file or folder."""
    for old in _walk(source, frozenset([target.resolve()])):
        new = target / old.relative_to(source)
        if old.is_dir():
            new.mkdir()
        elif not _clone(old, new):
            shutil.copyfile(old, new)
        _restrict(new, old.stat().st_mode)


def stamp(source: Path) -> tuple[int, int]:
    """Returns the size of what `copy` would take, and the time of its latest change, in nanoseconds."""
    stats = [path.stat() for path in _walk(source) if path.is_file()]
    return sum(stat.st_size for stat in stats), max((stat.st_mtime_ns for stat in stats), default=0)


def link(source: Path, target: Path, progress: Callable[[], object]) -> None:
    """Makes hard links to a staged file or folder, or a copy if it is on another file system."""
    if source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            link(child, target / child.name, progress)
    else:
        try:
            os.link(source, target)
        except OSError:
            with source.open("rb") as old, target.open("wb") as new:
                while new.write(old.read(_COPY_CHUNK_BYTES)):
                    progress()
    _restrict(target, source.stat().st_mode)
    progress()


def parts_of(source: Path, size: int) -> Iterator[FilePart]:
    """Reads a file or folder in parts of up to `size` bytes, which a rank can send to rank 0."""
    for path in _walk(source):
        relative = os.fsencode(path.relative_to(source))
        mode = path.stat().st_mode
        if path.is_dir():
            yield FilePart(relative, mode, None)
            continue
        with path.open("rb") as file:
            yield FilePart(relative, mode, file.read(size))  # Even an empty file has one part.
            while data := file.read(size):
                yield FilePart(relative, mode, data)


def write(parts: Iterable[FilePart], target: Path) -> None:
    """Puts a file or folder together from its parts."""
    for part in parts:
        append(target / os.fsdecode(part.path), part)


def append(path: Path, part: FilePart) -> None:
    """Makes the folder, or appends to the file, that one part belongs to."""
    if part.data is None:
        path.mkdir()
    else:
        with path.open("ab") as file:
            file.write(part.data)
    _restrict(path, part.mode)


def _walk(source: Path, leave_out: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields a file, or a folder and then all in it, following links. Stores of runs in it are left out."""
    if source.is_file():
        yield source
    elif source.is_dir():
        yield source
        leave_out |= {source.resolve()}  # A link may lead back to this folder.
        for child in source.iterdir():
            # If a run folder itself is logged, its copies would double each time.
            has_copies = child.name == FILES and (source / JOURNAL).exists()
            if child.exists() and not (has_copies or _is_store(child) or child.resolve() in leave_out):
                yield from _walk(child, leave_out)


def _is_store(path: Path) -> bool:
    """Returns whether this is a run folder, or where an SDK keeps its runs by default."""
    if path.name == "wandb":  # This is also a common name for a folder of configs.
        return any(path.glob("*run-*"))
    return any(map(path.match, _SDK_STORES)) or ((path / JOURNAL).exists() and (path / SUMMARY).exists())


def _restrict(target: Path, source_mode: int) -> None:
    """Lets others do no more with a copy than with its source. The owner stays able to delete it."""
    with contextlib.suppress(OSError):  # Some file systems have no permissions.
        target.chmod(target.stat().st_mode & (source_mode | 0o700) & 0o7777)


def _clone(source: Path, target: Path) -> bool:
    """Makes a copy-on-write copy, and returns whether the file system can, as XFS, Btrfs and ZFS do."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), source.open("rb") as old, target.open("wb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
            return True
        # ext4 writes a truncated file out when it is closed, so the plain copy must start from no file.
        target.unlink(missing_ok=True)
    return False


# Finding a copy.


def locate(folder: Path, entry: FileEntry) -> Path | None:
    """Returns the entry's copy, or None if that is gone.

    A journal from elsewhere is not trusted, so a path that leads out of the run's files gives None too.
    """
    try:
        path = follow_renaming(_on_disk(folder, checked_path(entry.path, "path")))
        if isinstance(entry, ArtifactEntry):
            checked_path(entry.name, "name")
    except TrackerError:
        return None
    is_inside = Path(os.path.realpath(path)).is_relative_to((folder / FILES).resolve())
    return path if is_inside and path.exists() else None


def existing(folder: Path, entries: Iterable[ImageEntry | MediaEntry]) -> Iterator[tuple[int, Path]]:
    """Yields the step and the copy of each entry whose copy still exists."""
    for entry in entries:
        path = locate(folder, entry)
        if path:
            yield entry.step, path


def follow_renaming(stored: Path) -> Path:
    """Returns where a copy is, which may have been renamed because its name held a secret."""
    if not stored.exists():
        with contextlib.suppress(OSError):
            for other in stored.parent.iterdir():
                if (MASK in other.name or MASK in stored.name) and other.name != masking.DRAFT:
                    return other
    return stored


def label(entry: FileEntry) -> str:
    """Returns the name or the key under which the user has logged the file."""
    return entry.name if isinstance(entry, ArtifactEntry) else entry.key


def _on_disk(root: Path, relative: str) -> Path:
    """Joins the paths. Names on disk are UTF-8 whatever the locale, which may be unable to encode them."""
    return root / os.fsdecode(relative.encode(errors="surrogateescape"))
