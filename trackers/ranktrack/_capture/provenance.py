"""Finds out where a run came from: its command, its software versions and its git commit."""

from __future__ import annotations

import contextlib
import platform
import shlex
import sys
from pathlib import Path

from ranktrack._capture import git
from ranktrack._model.secrets import MAX_VALUE_LENGTH
from ranktrack._model.text import cut, encodable
from ranktrack._runtime.threads import start_thread
from ranktrack._runtime.warnings import Warnings


def command() -> list[str]:
    """Return the words that followed `python`, with `-m` and the module's name if it was run that way."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return ["-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]] if spec else list(sys.argv)


def command_line(masked_command: list[str]) -> str:
    """Return the command as a shell would take it."""
    return encodable(cut(shlex.join(["python", *masked_command]), MAX_VALUE_LENGTH))


def own_version() -> dict[str, str]:
    """Return ranktrack's version, if it is installed. This imports a module, so it is not for our threads."""
    from importlib import metadata  # It is slow to import, and a job of one rank never needs it.

    try:
        return {"ranktrack": metadata.version("ranktrack")}
    except metadata.PackageNotFoundError:
        return {}


class VersionWatch:
    """Follows the versions of Python, torch, CUDA and NCCL, since a script may import torch at any time.

    It looks only at modules that are loaded, so it imports nothing and makes no CUDA call.
    """

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def take(self) -> dict[str, str]:
        """Return the versions that are new or have changed since the last call."""
        found = {"python": platform.python_version()}
        # A module may be missing or half imported, and some builds of torch have no NCCL.
        with contextlib.suppress(KeyError, AttributeError):
            version = sys.modules["torch.version"]
            found |= {"torch": str(version.__version__), "cuda": version.cuda or "none"}
            if "nccl" not in self._known:
                found["nccl"] = ".".join(map(str, sys.modules["torch.cuda.nccl"].version()))
        news = {name: value for name, value in found.items() if self._known.get(name) != value}
        self._known |= news
        return news


class GitQuery:
    """Asks git for the script's commit, on a thread of its own, since git can take seconds.

    One thread at a time may `take` the result.
    """

    def __init__(self, cwd: Path, warn: Warnings, *, with_status: bool) -> None:
        """`with_status` also finds out whether files were edited. That is too slow for many nodes at once."""
        self._found: dict[str, str] = {}

        def ask_git() -> None:
            checkout = git.programs_checkout(cwd)
            with contextlib.suppress(git.GitError):
                if checkout and with_status:
                    self._found = _commit_and_status(checkout)
                elif checkout:
                    self._found = {"git_commit": git.head(checkout)}

        self._thread = start_thread("git", ask_git, warn)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def take(self) -> dict[str, str]:
        """Return the result, once. It is empty until git has answered, and outside a repository."""
        found = self._found
        if found:
            self._found = {}
        return found


def _commit_and_status(checkout: Path) -> dict[str, str]:
    """Return the commit, and whether any tracked file differs from it."""
    commit, changed = git.status(checkout)
    return {"git_commit": commit, "git_dirty": str(bool(changed)).lower()} if commit else {}
