"""Runs a script or a module as `python` would."""

from __future__ import annotations

import ast
import builtins
import os
import pkgutil
import runpy
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from ranktrack._model.records import TrackerError
from ranktrack_integrations._run.patching import without_launcher

_HAS_SAFE_PATH = getattr(sys.flags, "safe_path", sys.flags.isolated)  # Python adds no folder to sys.path


def find_script(given: str) -> str:
    """A file, a folder with a `__main__.py`, or else a console script on PATH."""
    path = Path(given)
    if path.is_file() or (path / "__main__.py").is_file():
        return given
    found = shutil.which(given)
    if found is None:
        if path.exists():
            return given
        raise TrackerError(f"there is no file {given!r}: give a script's path or name, or -m and a module")
    try:
        ast.parse(Path(found).read_bytes())
    except (SyntaxError, ValueError):
        raise TrackerError(
            f"{found} is not a Python script: put `ranktrack run` where `python` was, before a script or -m"
        ) from None
    return found


class Program:
    """Making one gives the process the program's `sys.argv` and an empty `__main__`."""

    def __init__(self, target: str, arguments: Sequence[str], *, is_module: bool) -> None:
        self._target = target
        self._is_module = is_module
        self._path = Path.cwd() / target
        self._launcher = sys.modules["__main__"]  # its frames are still running
        self._main = sys.modules["__main__"] = ModuleType("__main__")
        sys.modules["__mp_main__"] = self._main  # what a spawned child's pickles call the script
        vars(self._main).update(__builtins__=builtins, __annotations__={})
        self._main.__spec__ = ModuleSpec(target, None) if is_module else None
        sys.argv[:] = ["-m" if is_module else target, *arguments]
        if not _HAS_SAFE_PATH:
            del sys.path[0]
        self._is_folder = not is_module and pkgutil.get_importer(str(self._path)) is not None  # or a zip file
        self._first_on_path: str | None = None
        if self._is_folder:
            self._first_on_path = str(self._path)
        elif not _HAS_SAFE_PATH:
            self._first_on_path = str(Path.cwd() if is_module else self._path.resolve().parent)

    @property
    def hides_standard_modules(self) -> bool:
        """Whether its folder has a `statistics.py`, say, which any later import would find first."""
        modules = pkgutil.iter_modules([self._first_on_path]) if self._first_on_path else ()
        return any(found.name in sys.stdlib_module_names for found in modules)

    def run(self) -> None:
        if self._first_on_path:
            _put_first_on_path(self._first_on_path)
        if self._is_module or self._is_folder:
            # What the interpreter itself calls. The public functions undo `__main__` before the exit hooks.
            name = self._target if self._is_module else "__main__"
            runpy._run_module_as_main(name, self._is_module)  # type: ignore[attr-defined]
        else:
            file = str(self._path)
            vars(self._main).update(__file__=file, __cached__=None)
            self._main.__loader__ = SourceFileLoader("__main__", file)
            exec(compile(self._path.read_bytes(), file, "exec", dont_inherit=True), vars(self._main))


def _put_first_on_path(folder: str) -> None:
    """The program's own `secrets.py`, say, wins over a module of that name that only we have imported."""
    sys.path.insert(0, folder)
    for found in pkgutil.iter_modules([folder]):
        origin = getattr(getattr(sys.modules.get(found.name), "__spec__", None), "origin", None) or ""
        if os.sep in origin and not Path(origin).is_relative_to(Path(folder, found.name)):
            for name in [name for name in sys.modules if name.partition(".")[0] == found.name]:
                del sys.modules[name]


def hide_launcher(error: BaseException) -> None:
    """An exception that leaves the program is printed and stored with the program's frames only."""
    trace = without_launcher(error.__traceback__)
    if isinstance(error, SystemExit):
        # Python tells exit hooks only of other exceptions. The copy gains no frames on the way out.
        sys.last_value = SystemExit(error.code).with_traceback(trace)
        sys.last_value.__context__ = error.__context__
        return
    hook = sys.excepthook

    def print_trimmed(kind: type[BaseException], value: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = hook
        hook(kind, value.with_traceback(trace), trace)

    sys.excepthook = print_trimmed
