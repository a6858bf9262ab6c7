"""Keeps the code that an attempt runs: the edits to its checkout, untracked modules and package versions.

The edits are read at the start, and a module when it is seen to have been imported, since the user may well
go on editing while the job runs. Only rank 0 does this, on a thread that lives for one look.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import psutil
from msgspec.structs import replace

from ranktrack._capture import git
from ranktrack._diagnosis.evidence.origins import origin_of
from ranktrack._model import code, secret_files
from ranktrack._model.entries import CodeEntry, CodeFile
from ranktrack._model.secret_files import FileKind
from ranktrack._model.text import printable
from ranktrack._runtime.threads import drain, start_thread
from ranktrack._runtime.warnings import Warnings

MAX_FILE_BYTES = 512 << 10
MAX_OTHER_TEXT_BYTES = 64 << 10
"""A file that is neither source nor a config, such as a prompt, counts as data beyond this size."""
MAX_ATTEMPT_BYTES = 4 << 20

_START_ROUNDING = 1.0
"""Linux dates a process up to this many seconds too early."""
_DATA = re.compile(r".*\.(csv|tsv|jsonl|ndjson|log|out|err)")
_ENVIRONMENT = re.compile(r"\.env(rc|\..*)?|.*\.env")
_WRITTEN_BY_TORCH = "/_remote_module_"
"""torch writes such a module into a temporary folder, and imports it."""
_INSTALLED = re.compile(r"(?P<name>[^-]+)-(?P<version>[^-]+)(-py.*)?\.(dist|egg)-info")


class CodeWatch:
    """Owns what has been kept, and the thread that looks for more. The worker's thread calls it."""

    def __init__(self, cwd: Path, warn: Warnings, *, uploads: bool) -> None:
        self._warn = warn
        self._uploads = uploads
        self._cwd = cwd
        self._thread: threading.Thread | None = None
        self._module_count = 0
        self._results: deque[CodeEntry] = deque()

        # Only the thread uses these.
        self._top: Path | None = None
        """Paths are relative to this folder."""
        self._seen_files: set[str] = set()
        self._statuses: dict[Path, git.Status] = {}
        self._commit: str | None = None
        self._bytes_left = MAX_ATTEMPT_BYTES

    def update(self) -> bool:
        """Starts a look if modules have been imported since the last. Returns whether all has been seen."""
        if self._thread and self._thread.is_alive():
            return False
        if len(sys.modules) == self._module_count:
            return True
        self._module_count = len(sys.modules)
        self._thread = start_thread("code", self._look, self._warn)
        return False

    def take(self) -> list[CodeEntry]:
        return drain(self._results)

    def _look(self) -> None:
        entry = CodeEntry(time=time.time(), is_for_backends=self._uploads)
        modules: dict[Path | None, list[Path]] = defaultdict(list)
        if self._top is None:
            entry.packages.update(installed_packages())
            checkout = git.programs_checkout(self._cwd)
            self._top = checkout or _top_without_git(self._cwd)
            modules[checkout] = []
        for path in self._new_modules():
            modules[git.checkout_of(path.parent)].append(path)
            with contextlib.suppress(OSError):
                if path.stat().st_mtime > psutil.Process().create_time() + _START_ROUNDING:
                    entry.doubts[self._name(path)] = (
                        "it was saved after the job began, perhaps after its import"
                    )

        for checkout, paths in modules.items():
            if checkout is None:
                self._keep(entry, paths, committed={})
                continue
            try:
                self._look_into_checkout(entry, checkout, paths)
            except git.GitError as error:  # Without git's answer, an ignored file might be taken.
                entry.left_out[f"{self._name(checkout)}/"] = printable(str(error))
        if entry.packages or entry.files or entry.left_out or entry.doubts:
            self._results.append(replace(entry, commit=self._commit))

    def _new_modules(self) -> Iterator[Path]:
        """Yields the files of the user's modules that have not been seen yet."""
        for module in sys.modules.copy().values():
            with contextlib.suppress(AttributeError):
                file = object.__getattribute__(module, "__file__")  # A lazy module would load for `getattr`.
                if file.endswith(".py") and file not in self._seen_files:
                    self._seen_files.add(file)
                    if origin_of(file) == "script" and _WRITTEN_BY_TORCH not in file:
                        path = Path(os.path.realpath(self._cwd / file))
                        if path.is_file():
                            yield path

    def _look_into_checkout(self, entry: CodeEntry, checkout: Path, modules: Sequence[Path]) -> None:
        """Keeps a checkout's untracked modules, and its edits. Elsewhere only the edited modules count."""
        names = [path.relative_to(checkout).as_posix() for path in modules]
        if checkout not in self._statuses:
            self._statuses[checkout] = git.status(checkout)
            self._keep_edits(entry, checkout, self._statuses[checkout])
        unknown = git.untracked(checkout, names, ignored=False)
        if self._name(checkout).startswith(code.ELSEWHERE):
            unknown += sorted({*names} & {*self._statuses[checkout].changed})
        self._keep(entry, [checkout / name for name in unknown], committed={})
        for name in git.untracked(checkout, names, ignored=True):
            entry.left_out[self._name(checkout / name)] = "git ignores it"

    def _keep_edits(self, entry: CodeEntry, checkout: Path, status: git.Status) -> None:
        commit, changed = status
        if checkout == self._top:
            self._commit = commit
        elif commit:  # It is a submodule, or a package that is installed from its own checkout.
            entry.packages[f"{self._name(checkout)}/"] = commit
        if self._name(checkout).startswith(code.ELSEWHERE):
            return
        names = [name for name in changed if name.isprintable() and not (checkout / name).is_dir()]
        sizes = git.sizes(checkout, commit, names) if commit else {}
        wanted = [name for name in names if self._has_room(entry, checkout / name, sizes.get(name, 0))]
        before = git.contents(checkout, commit, [name for name in wanted if name in sizes]) if commit else {}
        committed = {checkout / name: data for name, data in before.items()}
        self._keep(entry, [checkout / name for name in wanted], committed)

    def _keep(self, entry: CodeEntry, paths: Sequence[Path], committed: dict[Path, bytes]) -> None:
        """Adds files to the entry as they are now, and as `committed` has them."""
        for path in paths:
            name = self._name(path)
            try:
                exists = path.exists()
                if exists and not self._has_room(entry, path, path.stat().st_size):
                    continue
                before = _text(name, committed.get(path))
                data = path.read_bytes() if exists else None
                after = _text(name, data)
            except (OSError, ValueError) as error:
                entry.left_out[name] = getattr(error, "strerror", None) or "it is no UTF-8 text"
            else:
                if before != after:
                    entry.files.append(CodeFile(name, before, after, os.access(path, os.X_OK)))
                    if after and after.encode() != data:
                        entry.doubts.setdefault(
                            name, "a secret is masked. If git refuses it, use `git apply -C0`"
                        )

    def _has_room(self, entry: CodeEntry, path: Path, size: int) -> bool:
        """Books room for one version of a file. If it is not to be kept, the entry says why."""
        why_not = "it is a link" if path.is_symlink() else why_not_code(PurePosixPath(path), size)
        if not why_not and size > self._bytes_left:
            why_not = f"an attempt keeps at most {MAX_ATTEMPT_BYTES >> 20} MiB"
        if why_not:
            entry.left_out[self._name(path)] = why_not
        else:
            self._bytes_left -= size
        return not why_not

    def _name(self, path: Path) -> str:
        if self._top and path.is_relative_to(self._top):
            return printable(path.relative_to(self._top).as_posix())
        return printable(f"{code.ELSEWHERE}{path}")


def why_not_code(path: PurePosixPath, size: int) -> str | None:
    """Returns why a file of this name and size is never kept, if that is so."""
    kind = secret_files.kind_of(path)
    name = path.name.lower()
    if _ENVIRONMENT.fullmatch(name):
        return "it holds an environment"
    if kind is None or _DATA.fullmatch(name) or (kind is FileKind.DATA and size > MAX_OTHER_TEXT_BYTES):
        return "it is data"
    return f"it is over {MAX_FILE_BYTES >> 10} KiB" if size > MAX_FILE_BYTES else None


def installed_packages() -> dict[str, str]:
    """Returns each package's version, by the name of its metadata folder.

    `importlib.metadata` would parse every package's whole description, and hold the GIL for most of a second.
    """
    found: dict[str, str] = {}
    for folder in list(sys.path):
        with contextlib.suppress(OSError, TypeError):
            for match in filter(None, map(_INSTALLED.fullmatch, os.listdir(folder or "."))):  # noqa: PTH208
                found.setdefault(re.sub(r"[_.]+", "-", match["name"]).lower(), match["version"])
    return dict(sorted(found.items()))


def _top_without_git(cwd: Path) -> Path:
    """Returns the working directory if the script is in it, and otherwise the script's folder."""
    folders = git.script_folders(cwd)
    return folders[-1] if folders[0].is_relative_to(folders[-1]) else folders[0]


def _text(name: str, data: bytes | None) -> str | None:
    """Returns a file's masked text, or None for no file. Raises ValueError if it is no text."""
    if data is None:
        return None
    if b"\0" in data:
        raise ValueError
    return code.masked(name, data.decode())
