"""Where a run came from."""

from __future__ import annotations

import contextlib
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from ranktrack._model.secrets import MAX_VALUE_LENGTH
from ranktrack._model.text import cut, encodable


def command() -> list[str]:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return ["-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]] if spec else list(sys.argv)


def of_process(masked_command: list[str]) -> dict[str, str]:
    found = {"command": encodable(cut(shlex.join(["python", *masked_command]), MAX_VALUE_LENGTH))}
    return found | _main_versions()


def versions() -> dict[str, str]:
    """Of the software that all ranks should share, as far as it is loaded. It makes no CUDA call."""
    from importlib import metadata  # it is slow to import, and one rank alone has no need of it

    found = _main_versions()
    with contextlib.suppress(KeyError, AttributeError):  # no torch, or one without NCCL
        found["nccl"] = ".".join(map(str, sys.modules["torch"].cuda.nccl.version()))
    with contextlib.suppress(metadata.PackageNotFoundError):
        found["ranktrack"] = metadata.version("ranktrack")
    return found


def _main_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    with contextlib.suppress(KeyError, AttributeError):  # no torch, or another thread is importing it
        version = sys.modules["torch"].version
        found |= {"torch": str(version.__version__), "cuda": version.cuda or "none"}
    return found


def of_checkout(cwd: Path) -> dict[str, str]:
    """The commit that the script is in, or else the working folder. This can take seconds."""
    lines = _git(cwd, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    if not lines:
        return {}
    dirty = any(not line.startswith("#") for line in lines)
    return {"git_commit": lines[0].split()[-1], "git_dirty": str(dirty).lower()}


def of_commit(cwd: Path) -> dict[str, str]:
    """The same commit, without a look at every file, which many nodes at once would be slow to take."""
    lines = _git(cwd, "rev-parse", "HEAD")
    return {"git_commit": lines[0]} if lines else {}


def _git(cwd: Path, *arguments: str) -> list[str]:
    script = Path(cwd, sys.argv[0] if sys.argv else "")
    installed = "site-packages" in script.parts or not script.is_file()
    git = ["git", "--no-optional-locks", *arguments]
    for folder in [cwd] if installed else [script.parent, cwd]:
        try:
            result = subprocess.run(
                git, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, timeout=30
            )
        except (OSError, subprocess.TimeoutExpired):
            return []
        if result.returncode == 0:
            return result.stdout.decode(errors="replace").splitlines()
    return []
