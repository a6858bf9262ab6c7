"""Names the files in a run folder, and tells ranktrack's files from the script's, which may be there too.

The launcher imports this module before it may load NumPy, so it must not import the rest of the package.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path

from ranktrack._model.records import TrackerError

JOURNAL = "journal.jsonl"
SUMMARY = "run.json"
SYNOPSIS = "synopsis"
INDEX = "index"
FILES = "files"
RANKS = "ranks.json"
RANK_CURVES = "rank-curves"
STALLS = "stalls.jsonl"
CAUSES = "causes"
ATTACHED = "attached"
TOLD = f"{ATTACHED}/.shared-keys"
MASKED = ".journal.masked"
RESERVE = ".reserve"
WRITER_LOCK = "writer.lock"

_OVERWRITTEN = (JOURNAL, SUMMARY, RANKS, STALLS, SYNOPSIS)
"""A new run would overwrite files of these names, which a script might use as well."""

_RANDOM = "[0-9a-f]" * 12
_CAUSE = "[0-9]" * 16 + "-[0-9]*-[0-9]*.json"

_RUN_FILES = (
    # The journal is removed first, since without it no reader takes the folder for a run.
    *_OVERWRITTEN,
    *(f".{name}.new" for name in (JOURNAL, SUMMARY, RANKS, SYNOPSIS)),
    RESERVE,
    MASKED,
    f"{MASKED}.new",
    f"{FILES}/{_RANDOM}",
    f"{FILES}/{_RANDOM}.used",
    f"{FILES}/delivered",
    f"{RANK_CURVES}/[0-9]*-[0-9]*-[0-9]*.rows",
    f"{RANK_CURVES}/[0-9]*.history",
    f"{RANK_CURVES}/.[0-9]*.history.new",
    f"{CAUSES}/{_CAUSE}",
    f"{CAUSES}/.{_CAUSE}.new",
    f"{INDEX}/state",
    f"{INDEX}/state.new",
    f"{INDEX}/lock",
    f"{INDEX}/segments-{_RANDOM}",
    "delivery/*/????????????????.*",
    "delivery/*/outside-ids",
    "webhook/posted.json",
    # The lock is removed last, so that the next writer finds no remains.
    WRITER_LOCK,
)
"""These glob patterns match the run itself, which `remove_own` deletes."""

_TENSORBOARD_MANIFEST = "tensorboard/.ranktrack-files"

_OUTPUT_FILES = (
    "trainer/model.pt",
    "trainer/model.partial",
    "trainer/last.pt",
    "trainer/last.partial",
    _TENSORBOARD_MANIFEST,
    # A `SummaryWriter` has its host's name where the backend has six digits.
    "tensorboard/events.out.tfevents.[0-9]*.[0-9][0-9][0-9][0-9][0-9][0-9].[0-9]*",
    "tensorboard/media/**/step-*-[0-9]*",
    "tensorboard/tables/**/rows-[0-9]*-[0-9]*-[0-9]*.csv",
    "tensorboard/**/.*.ranktrack-new",
)
"""These glob patterns match what the reference trainer and the TensorBoard backend write.

They must stay apart from `_RUN_FILES`. When a pending run is copied into another and then removed, its
checkpoints are not copied, so removing them would lose them.
"""


def runs_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """Returns the folder that holds the run folders."""
    return Path(given or os.environ.get("RANKTRACK_DIR") or "runs").expanduser().absolute()


def is_run(folder: Path) -> bool:
    """Returns whether the folder has a journal."""
    # pathlib is several times slower, which counts in a list of thousands of runs.
    return os.path.isfile(f"{folder}/{JOURNAL}")  # noqa: PTH113


def require_room(folder: Path) -> None:
    """Raises `TrackerError` if a new run in `folder` would overwrite a file that is not ranktrack's."""
    if (folder / WRITER_LOCK).exists() or _begins_like_a_journal(folder / JOURNAL):
        return
    for name in _OVERWRITTEN:
        # The lock is checked again, since a writer may be just beginning. It makes its lock first.
        if (folder / name).exists() and not (folder / WRITER_LOCK).exists():
            raise TrackerError(
                f"{folder / name} was not written by ranktrack, and a run there would overwrite it: "
                "choose another run_id, or another place with dir= or RANKTRACK_DIR"
            )


def other_files(folder: Path) -> list[Path]:
    """Returns the files and links in `folder` that no part of ranktrack has written."""
    ours = {folder / TOLD}
    for part in [folder, *folder.glob(f"{ATTACHED}/*.[1-9]*")]:
        ours.update(_matching(part, _RUN_FILES), _matching(part, _OUTPUT_FILES), _in_manifest(part))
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
    """Removes a run, and the subfolders that this leaves empty. Checkpoints and all other files stay."""
    for path in _matching(folder, _RUN_FILES):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
        for parent in path.relative_to(folder).parents[:-1]:
            remove_if_empty(folder / parent)


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def draft_of(path: Path) -> Path:
    """Returns the hidden file in which new contents are written before they replace `path`."""
    return path.with_name(f".{path.name}.new")


def replace_file(path: Path, data: bytes) -> None:
    """Writes a file so that a reader sees the old contents or the new ones, and never a part."""
    draft = draft_of(path)
    draft.write_bytes(data)
    draft.replace(path)


def is_at(descriptor: int, path: Path) -> bool:
    """Returns whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _in_manifest(folder: Path) -> list[Path]:
    """Returns the files with ordinary names, such as console.log, that the TensorBoard backend has written.

    Its manifest maps each to a stamp that begins with the file's size, or to None while it is being written.
    A file of another size has been overwritten by the script.
    """
    manifest = folder / _TENSORBOARD_MANIFEST
    try:
        stamps = dict(json.loads(manifest.read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    found = []
    for name, stamp in stamps.items():
        path = manifest.parent / str(name)
        with contextlib.suppress(OSError, ValueError):
            if stamp is None or str(stamp).startswith(f"{path.stat().st_size} "):
                found.append(path)
    return found


def _begins_like_a_journal(path: Path) -> bool:
    beginning = b'{"crc":"'
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(beginning)) == beginning
    return False
