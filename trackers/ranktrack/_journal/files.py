"""The run's own copies of logged files, each at files/<random>/<name>."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from ranktrack._journal import masking
from ranktrack._journal.layout import FILES, JOURNAL
from ranktrack._model.entries import ArtifactEntry, FileEntry, FilePart, ImageEntry, MediaEntry
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import MASK, process_masker
from ranktrack._model.text import checked_path
from ranktrack._runtime.warnings import is_shortage

MAX_WAITING_BYTES = 10 << 30
MAX_WAITING_SHARE = 0.25
"""For superseded copies. The share is of the room that the disk would have without them."""
MASKING_TOPIC = "secrets in files"
_STORES = "mlruns", "mlflow.db", "mlflow.db.lock", "mlflow.db-*", ".cometml-runs"
_FICLONE = 0x40049409


def new_path(name: str) -> str:
    return f"{FILES}/{secrets.token_hex(6)}/{process_masker.text(PurePosixPath(name).name)}"


def store(root: Path, relative: str, write: Callable[[Path], object]) -> str:
    """Have `write` fill a `new_path` under `root`, and return that path. No half copy stays."""
    target = _on_disk(root, relative)
    try:
        (root / FILES).mkdir(exist_ok=True)  # but not `root`: if that has been moved, it must not come back
        target.parent.mkdir(0o700)  # private until the copy has its own permissions
        write(target)
        with contextlib.suppress(OSError):  # some file systems have no permissions
            shutil.copymode(root / FILES, target.parent)
    except BaseException:
        delete(target)
        raise
    return relative


def mask_new(root: Path, entry: FileEntry, progress: Callable[[], object]) -> list[str]:
    """Masks the entry's file or folder, or else deletes it. Returns the files that held a secret."""
    copy = None if isinstance(entry, ImageEntry) else locate(root, entry)
    if copy is None:
        return []
    try:
        return masking.mask_new_copy(copy, progress)
    except OSError as error:
        if not is_shortage(error):  # which passes, so that it can be tried again
            delete(copy)
        raise


def masking_notice(name: str) -> str:
    return (
        f"{name!r} holds a secret. It is masked in the run's copy, as in any other small text file "
        "that is logged. Your own files are unchanged"
    )


def follow_renaming(copy: Path) -> Path:
    """A copy is renamed once its name turns out to hold a secret. It is alone in its folder."""
    if not copy.exists():
        with contextlib.suppress(OSError):
            for other in copy.parent.iterdir():
                if (MASK in other.name or MASK in copy.name) and other.name != masking.DRAFT:
                    return other
    return copy


def _on_disk(root: Path, relative: str) -> Path:
    """Names are UTF-8 whatever the locale, which may not be able to encode them."""
    return root / os.fsdecode(relative.encode(errors="surrogateescape"))


def delete(stored: Path) -> None:
    shutil.rmtree(stored.parent, ignore_errors=True)


class Staging:
    """A temporary folder for files that the run folder cannot take yet. Any thread may store in it."""

    def __init__(self) -> None:
        self._roots: list[Path] = []  # two threads may each make one; a lock is not safe in a signal handler

    def store_file(self, name: str, write: Callable[[Path], object]) -> str:
        """Has `write` make a file or folder, and returns its absolute path."""
        if not self._roots:
            self._roots.append(Path(tempfile.mkdtemp(prefix="ranktrack-")).absolute())
        root = self._roots[0]
        return str(root / store(root, new_path(name), write))

    def close(self) -> None:
        while self._roots:
            shutil.rmtree(self._roots.pop(), ignore_errors=True)


def parts_of(source: Path, size: int) -> Iterator[FilePart]:
    """A file or folder in parts of up to `size` bytes, for `append` on another rank."""
    for path in _walk(source):
        relative = os.fsencode(path.relative_to(source))
        mode = path.stat().st_mode
        if path.is_dir():
            yield FilePart(relative, mode, None)
            continue
        with path.open("rb") as file:
            yield FilePart(relative, mode, file.read(size))
            while data := file.read(size):
                yield FilePart(relative, mode, data)


def append(path: Path, part: FilePart) -> None:
    if part.data is None:
        path.mkdir()
    else:
        with path.open("ab") as file:
            file.write(part.data)
    _restrict(path, part.mode)


def write(parts: Iterable[FilePart], target: Path) -> None:
    for part in parts:
        append(target / os.fsdecode(part.path), part)


def link(source: Path, target: Path, progress: Callable[[], object]) -> None:
    """Gives a staged file or folder a second name; on another file system, a copy."""
    if source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            link(child, target / child.name, progress)
    else:
        try:
            os.link(source, target)
        except OSError:
            with source.open("rb") as old, target.open("wb") as new:
                while new.write(old.read(1 << 22)):
                    progress()
    _restrict(target, source.stat().st_mode)
    progress()


def copy(source: Path, target: Path) -> None:
    for old in _walk(source, frozenset([target.resolve()])):
        new = target / old.relative_to(source)
        if old.is_dir():
            new.mkdir()
        elif not _clone(old, new):
            shutil.copyfile(old, new)
        _restrict(new, old.stat().st_mode)


def _walk(source: Path, leave_out: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """A file, or a folder and then all in it, following links. Stores of runs inside it are left out."""
    if source.is_file():
        yield source
    elif source.is_dir():
        yield source
        leave_out |= {source.resolve()}  # a link may lead back to it
        for child in source.iterdir():
            is_copies = child.name == FILES and (source / JOURNAL).exists()  # they would double with each run
            if child.exists() and not (is_copies or _is_store(child) or child.resolve() in leave_out):
                yield from _walk(child, leave_out)


def _is_store(path: Path) -> bool:
    """Whether it is a run folder, or where an SDK keeps runs by default."""
    if path.name == "wandb":  # also a common name for a folder of configs
        return any(path.glob("*run-*"))
    return any(map(path.match, _STORES)) or ((path / JOURNAL).exists() and (path / "run.json").exists())


def _restrict(target: Path, source_mode: int) -> None:
    """Others may do no more with the copy than with its source. Its owner must be able to delete it."""
    with contextlib.suppress(OSError):  # some file systems have no permissions
        target.chmod(target.stat().st_mode & (source_mode | 0o700) & 0o7777)


def _size(path: Path | None) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) if path else 0


def _clone(source: Path, target: Path) -> bool:
    """Share the blocks, copy-on-write, where the file system can (XFS, Btrfs, ZFS)."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), source.open("rb") as old, target.open("wb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
            return True
        # ext4 writes a truncated file out at close, so the plain copy must start from no file.
        target.unlink(missing_ok=True)
    return False


def locate(folder: Path, entry: FileEntry) -> Path | None:
    """The entry's file, unless it is gone or, in a folder from elsewhere, lies outside the run."""
    try:
        path = follow_renaming(_on_disk(folder, checked_path(entry.path, "path")))
        if isinstance(entry, ArtifactEntry):
            checked_path(entry.name, "name")
    except TrackerError:
        return None
    inside = Path(os.path.realpath(path)).is_relative_to((folder / FILES).resolve())
    return path if inside and path.exists() else None


def existing(folder: Path, entries: Iterable[ImageEntry | MediaEntry]) -> Iterator[tuple[int, Path]]:
    """The step and the file of those that have one."""
    return ((entry.step, path) for entry in entries if (path := locate(folder, entry)))


def label(entry: FileEntry) -> str:
    return entry.name if isinstance(entry, ArtifactEntry) else entry.key


class Copies:
    """The logged files that a run folder should hold. Older copies of an artifact wait here to be deleted."""

    def __init__(self, artifacts: Iterable[tuple[ArtifactEntry, int]] = ()) -> None:
        self._latest: dict[tuple[type, str], tuple[FileEntry, int]] = {}
        self._superseded: deque[tuple[FileEntry, int]] = deque()
        self._sizes: dict[str, int] = {}
        for entry, end in artifacts:
            self.add(entry, end)

    def add(self, entry: FileEntry, end: int) -> None:
        """`end` is where the entry ends in the journal."""
        name = type(entry), label(entry)
        if isinstance(entry, ArtifactEntry) and name in self._latest:
            self._superseded.append(self._latest[name])
        self._latest[name] = entry, end

    def delete_superseded(self, folder: Path, delivered: float) -> None:
        """Those that all backends have."""
        for _ in range(len(self._superseded)):
            entry, end = self._superseded.popleft()
            if end > delivered:
                self._superseded.append((entry, end))
            elif (path := locate(folder, entry)) and self._has_successor(folder, entry):
                delete(path)

    def give_up_excess(self, folder: Path) -> set[str]:
        """Deletes the oldest superseded copies while they take too much room, and returns their names."""
        self._sizes = {
            entry.path: self._sizes[entry.path] if entry.path in self._sizes else _size(locate(folder, entry))
            for entry, _ in self._superseded
        }
        names: set[str] = set()
        waiting = sum(self._sizes.values())
        if waiting:
            limit = min(MAX_WAITING_BYTES, (shutil.disk_usage(folder).free + waiting) * MAX_WAITING_SHARE)
            for entry, end in list(self._superseded):
                if waiting > limit and (path := locate(folder, entry)) and self._has_successor(folder, entry):
                    delete(path)
                    self._superseded.remove((entry, end))
                    waiting -= self._sizes[entry.path]
                    names.add(label(entry))
        return names

    def _has_successor(self, folder: Path, entry: FileEntry) -> bool:
        """A newer entry may name a file that could not be kept."""
        latest = self._latest.get((type(entry), label(entry)))
        return latest is not None and locate(folder, latest[0]) is not None

    def forget_lost(self, folder: Path, *, thorough: bool) -> list[str]:
        """The names whose latest file is gone. Unless `thorough`, only the loss of all files is noticed."""
        if not self._latest or (not thorough and (folder / FILES).exists()):
            return []
        lost = [name for name, (entry, _) in self._latest.items() if not locate(folder, entry)]
        return [label(self._latest.pop(name)[0]) for name in lost]
