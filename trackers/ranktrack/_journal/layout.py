"""Finds the folder that holds the runs. It loads no NumPy, which the launcher leaves to its script."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from ranktrack._model.records import TrackerError


def runs_folder(given: str | os.PathLike[str] | None = None) -> Path:
    return Path(given or os.environ.get("RANKTRACK_DIR") or "runs").expanduser().absolute()


# MERGED from ownership: Tells ranktrack's files in a run folder from those of the script, which may write
# there too.


_HEX = "[0-9a-f]" * 12
# The journal comes first, since without it no reader takes the folder for a run.
_OVERWRITTEN = ("journal.jsonl", "run.json", "ranks.json", "stalls.jsonl", "synopsis")
_OURS = (
    *_OVERWRITTEN,
    ".reserve",
    ".journal.jsonl.new",
    ".run.json.new",
    ".ranks.json.new",
    ".synopsis.new",
    ".journal.masked",
    ".journal.masked.new",
    f"files/{_HEX}",
    "index/state",
    "index/state.new",
    "index/lock",
    f"index/segments-{_HEX}",
    "delivery/*/????????????????.*",
    "delivery/*/outside-ids",
    "webhook/posted.json",
    # The lock comes last, so that the next writer finds no remains.
    "writer.lock",
)


def own_paths(folder: Path) -> list[Path]:
    """The files and folders that ranktrack has written into `folder`."""
    return [path for pattern in _OURS for path in folder.glob(pattern)]


def other_files(folder: Path) -> list[Path]:
    """The files and links in `folder` that something else has written."""
    ours = set(own_paths(folder))
    found = []
    waiting = [folder]
    while waiting:
        for path in sorted(set(waiting.pop().iterdir()) - ours):
            if path.is_dir() and not path.is_symlink():
                waiting.append(path)
            else:
                found.append(path)
    return found


def remove_own(folder: Path) -> None:
    """Removes a run, and the folders that this leaves empty. All other files stay."""
    for path in own_paths(folder):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
        for parent in path.relative_to(folder).parents[:-1]:
            remove_if_empty(folder / parent)


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def require_room(folder: Path) -> None:
    """Raises `TrackerError` if a new run in `folder` would overwrite a file that is not ranktrack's."""
    if (folder / "writer.lock").exists() or _begins_a_journal(folder / "journal.jsonl"):
        return
    for name in _OVERWRITTEN:
        # A writer that is just beginning makes its lock first.
        if (folder / name).exists() and not (folder / "writer.lock").exists():
            raise TrackerError(
                f"{folder / name} was not written by ranktrack, and a run there would overwrite it: "
                "choose another run_id, or another place with dir= or RANKTRACK_DIR"
            )


def _begins_a_journal(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(8) == b'{"crc":"'
    return False


JOURNAL = "journal.jsonl"


def is_at(descriptor: int, path: Path) -> bool:
    """Whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


SUMMARY = "run.json"

WRITER_LOCK = "writer.lock"


def replace_file(path: Path, data: bytes) -> None:
    """A reader sees the old contents or the new ones, never a part."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(data)
    draft.replace(path)


def is_run(folder: Path) -> bool:
    return os.path.isfile(f"{folder}/{JOURNAL}")  # noqa: PTH113 (as for `read_file`)


FILES = "files"


SYNOPSIS = "synopsis"


RANKS = "ranks.json"


STALLS = "stalls.jsonl"
