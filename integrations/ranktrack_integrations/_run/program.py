"""Runs a script or a module as `python` would.

The script sees the same `sys.argv`, `sys.path` and `__main__`, and its tracebacks have none of the launcher's
frames.
"""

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

from ranktrack._capture import leaving
from ranktrack._model.records import TrackerError
from ranktrack_integrations._run.patching import without_launcher
from ranktrack_integrations._run.tracking import tracking

_HAS_SAFE_PATH = getattr(sys.flags, "safe_path", sys.flags.isolated)
"""Whether Python was told, by -P or -I, to put no folder first on `sys.path`."""


def find_script(given: str) -> str:
    """Returns the path to run: a file, a folder with a `__main__.py`, or else a console script on PATH."""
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
    """A script, a folder, a zip file or a module that is about to be run.

    Making one gives the process the program's `sys.argv` and an empty `__main__`. Its folder is put on
    `sys.path` only by `run`, so that the launcher's own imports find none of the program's files.
    """

    def __init__(self, target: str, arguments: Sequence[str], *, is_module: bool) -> None:
        self._target = target
        self._is_module = is_module
        self._path = Path.cwd() / target
        self._launcher = sys.modules["__main__"]  # This keeps it alive, since its frames are still running.
        self._main = ModuleType("__main__")
        sys.modules["__main__"] = self._main
        sys.modules["__mp_main__"] = self._main  # A spawned child's pickles use this name for the script.
        vars(self._main).update(__builtins__=builtins, __annotations__={})
        self._main.__spec__ = ModuleSpec(target, None) if is_module else None
        sys.argv[:] = ["-m" if is_module else target, *arguments]
        if not _HAS_SAFE_PATH:
            del sys.path[0]
        # A zip file counts as a folder.
        self._is_folder = not is_module and pkgutil.get_importer(str(self._path)) is not None
        self._first_on_path: str | None = None
        if self._is_folder:
            self._first_on_path = str(self._path)
        elif not _HAS_SAFE_PATH:
            self._first_on_path = str(Path.cwd() if is_module else self._path.resolve().parent)

    @property
    def hides_standard_modules(self) -> bool:
        """Whether the program's folder has a file such as `statistics.py`, named like a standard module.

        The tracker must then be imported before the program runs, or it would import that file.
        """
        modules = pkgutil.iter_modules([self._first_on_path]) if self._first_on_path else ()
        return any(found.name in sys.stdlib_module_names for found in modules)

    def run(self) -> None:
        """Runs the program in `__main__`, and raises whatever it raises."""
        if self._first_on_path:
            _put_first_on_path(self._first_on_path)
        if self._is_module or self._is_folder:
            # The interpreter itself calls this private function. The public ones would undo `__main__`
            # before the exit hooks run.
            name = self._target if self._is_module else "__main__"
            runpy._run_module_as_main(name, self._is_module)  # type: ignore[attr-defined]
        else:
            file = str(self._path)
            vars(self._main).update(__file__=file, __cached__=None)
            self._main.__loader__ = SourceFileLoader("__main__", file)
            exec(compile(self._path.read_bytes(), file, "exec", dont_inherit=True), vars(self._main))


def _put_first_on_path(folder: str) -> None:
    """Puts the program's folder first on `sys.path`, and forgets the modules that its files hide.

    Otherwise the program's own `secrets.py`, say, would lose to a module that only the launcher has imported.
    """
    sys.path.insert(0, folder)
    for found in pkgutil.iter_modules([folder]):
        spec = getattr(sys.modules.get(found.name), "__spec__", None)
        origin = getattr(spec, "origin", None) or ""
        is_from_file = os.sep in origin  # A built-in module wins under `python` too.
        if is_from_file and not Path(origin).is_relative_to(Path(folder, found.name)):
            for name in [name for name in sys.modules if name.partition(".")[0] == found.name]:
                del sys.modules[name]


def hide_launcher(error: BaseException) -> None:
    """Arranges for an exception that leaves the program to be printed and stored with its frames only."""
    trace = without_launcher(error.__traceback__)
    if isinstance(error, SystemExit):
        # Python sets `last_value` only for other exceptions. This copy gains no frames on the way out.
        sys.last_value = SystemExit(error.code).with_traceback(trace)
        sys.last_value.__context__ = error.__context__
        return
    # The script's end may wait for a GPU or for the children.
    leaving.print_early(error.with_traceback(trace), has_peers=tracking.has_group)
    hook = sys.excepthook

    def print_trimmed(kind: type[BaseException], value: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = hook
        hook(kind, value.with_traceback(trace), trace)

    sys.excepthook = print_trimmed
