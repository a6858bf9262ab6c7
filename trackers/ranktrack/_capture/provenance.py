"""Where a run came from."""

from __future__ import annotations

import platform
import shlex
import subprocess
import sys
from pathlib import Path

from ranktrack._model.secrets import MAX_VALUE_LENGTH, Masker
from ranktrack._model.text import cut, encodable


def command() -> list[str]:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return ["-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]] if spec else list(sys.argv)


def of_process(masker: Masker) -> dict[str, str]:
    found = {"command": encodable(cut(shlex.join(["python", *masker.command(command())]), MAX_VALUE_LENGTH))}
    found["python"] = platform.python_version()
    if version := getattr(sys.modules.get("torch"), "version", None):
        return found | {"torch": str(version.__version__), "cuda": version.cuda or "none"}
    return found


def of_checkout(cwd: Path) -> dict[str, str]:
    """The commit that the script is in, or else the working folder. This can take seconds."""
    script = Path(cwd, sys.argv[0] if sys.argv else "")
    installed = "site-packages" in script.parts or not script.is_file()
    git = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    for folder in [cwd] if installed else [script.parent, cwd]:
        try:
            result = subprocess.run(
                git, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, timeout=30
            )
        except (OSError, subprocess.TimeoutExpired):
            return {}
        if result.returncode == 0:
            lines = result.stdout.decode(errors="replace").splitlines()
            dirty = any(not line.startswith("#") for line in lines)
            return {"git_commit": lines[0].split()[-1], "git_dirty": str(dirty).lower()}
    return {}
