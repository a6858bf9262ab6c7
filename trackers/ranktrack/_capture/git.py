"""Asks git about a checkout. Nothing here changes it, takes one of its locks, or reaches a remote."""

from __future__ import annotations

import io
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ranktrack._runtime import timeouts

_FIELDS_BEFORE_PATH = {"1": 8, "u": 10}
"""`git status` begins the line of a changed file with "1", and that of a file in conflict with "u"."""


class GitError(Exception):
    """git is missing, took too long, or refused."""


class Status(NamedTuple):
    commit: str | None
    """A repository has none before its first."""
    changed: list[str]
    """These tracked files and submodules differ from the commit."""


def checkout_of(folder: Path) -> Path | None:
    """Returns the top of the innermost checkout that holds the folder."""
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)


def script_folders(cwd: Path) -> list[Path]:
    """Returns where the program's own code is: by the script, unless that is installed, or else in `cwd`."""
    script = Path(cwd, sys.argv[0] if sys.argv else "")
    if "site-packages" not in script.parts and script.is_file():
        return [script.resolve().parent, cwd.resolve()]
    return [cwd.resolve()]


def programs_checkout(cwd: Path) -> Path | None:
    """Returns the checkout whose commit a run records."""
    return next(filter(None, map(checkout_of, script_folders(cwd))), None)


def head(checkout: Path) -> str:
    return _run(checkout, "rev-parse", "HEAD").decode().strip()


def status(checkout: Path) -> Status:
    """Returns the commit and the changed files. git looks at every tracked file for this."""
    options = "--porcelain=v2", "--branch", "--untracked-files=no", "--no-renames", "--no-ahead-behind"
    lines = _names(_run(checkout, "status", "-z", *options))
    commit = lines[0].removeprefix("# branch.oid ")
    changed = [line.split(" ", _FIELDS_BEFORE_PATH[line[0]])[-1] for line in lines if line[0] != "#"]
    return Status(None if commit == "(initial)" else commit, changed)


def untracked(checkout: Path, paths: Sequence[str], *, ignored: bool) -> list[str]:
    """Returns those of the paths that git does not track: either the ignored ones, or the others."""
    options = ["--others", "--exclude-standard", *(["--ignored"] if ignored else [])]
    return _names(_run(checkout, "ls-files", "-z", *options, "--", *paths)) if paths else []


def require_commit(checkout: Path, commit: str) -> None:
    _run(checkout, "cat-file", "-e", "--end-of-options", f"{commit}^{{commit}}")


def changed_between(checkout: Path, old: str, new: str) -> list[str]:
    return _names(_run(checkout, "diff-tree", "-z", "-r", "--name-only", "--end-of-options", old, new))


def sizes(checkout: Path, commit: str, paths: Sequence[str]) -> dict[str, int]:
    """Returns the size of each of the paths that is a file in the commit. They must be printable."""
    answers = _run(checkout, "cat-file", "--batch-check", stdin=_object_names(commit, paths)).splitlines()
    found = {}
    for path, answer in zip(paths, answers, strict=True):
        if not answer.endswith(b"missing") and answer.split()[1] == b"blob":
            found[path] = int(answer.split()[2])
    return found


def contents(checkout: Path, commit: str, paths: Sequence[str]) -> dict[str, bytes]:
    """Returns what files hold in the commit. Give it only paths that `sizes` has found."""
    answers = io.BytesIO(_run(checkout, "cat-file", "--batch", stdin=_object_names(commit, paths)))
    found = {}
    for path in paths:
        size = int(answers.readline().split()[2])
        found[path] = answers.read(size)
        answers.readline()
    return found


def _object_names(commit: str, paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(f"{commit}:{path}\n") for path in paths)


def _names(output: bytes) -> list[str]:
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def _run(checkout: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    try:
        result = subprocess.run(
            ["git", "--no-optional-locks", "--literal-pathspecs", *arguments],
            cwd=checkout,
            env=os.environ | {"GIT_NO_LAZY_FETCH": "1"},  # A partial clone would fetch what it lacks.
            input=stdin,
            capture_output=True,
            timeout=timeouts.GIT_COMMAND,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitError(f"git could not be run: {error}") from error
    if result.returncode:
        raise GitError(result.stderr.decode(errors="replace").strip().partition("\n")[0])
    return result.stdout
