"""Keeps the user's own files out of an uploader process, where importing one would run it."""

from __future__ import annotations

import importlib.machinery
import os
import sys
from pathlib import Path
from typing import Any


def main_script() -> Path | None:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(os.path.realpath(file)) if file else None


def is_users(folder: str | Path) -> bool:
    """Whether it is the working folder or the script's, which Python puts before all packages."""
    script = main_script()
    return Path(os.path.realpath(folder)) in (Path.cwd(), script and script.parent)


def search_path(*, for_plugin: bool) -> list[str]:
    """`sys.path` with the user's folders last, or without them if nothing can be needed from there."""
    ours = Path(__file__).resolve().parents[2]
    entries = list(map(str, sys.path))
    users = [entry for entry in entries if is_users(entry)]
    needed = [e for e in users if for_plugin or Path(e).resolve() == ours or any(Path(e).glob("*.dist-info"))]
    return [entry for entry in entries if entry not in users] + needed


class ScriptGuard:
    """A finder for `sys.meta_path` that refuses to import the training script."""

    def __init__(self, script: Path) -> None:
        self._script = script

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == self._script.stem:
            spec = importlib.machinery.PathFinder.find_spec(name)
            if spec and spec.origin and Path(spec.origin).resolve() == self._script:
                raise ImportError(f"importing {name} would run the training script {self._script}: rename it")
