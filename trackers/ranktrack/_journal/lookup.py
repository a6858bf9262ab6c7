"""From what a user calls a run to its folder."""

from __future__ import annotations

from pathlib import Path

from ranktrack._journal import summary
from ranktrack._journal.lines import JOURNAL
from ranktrack._model.records import TrackerError
from ranktrack._runtime import say


def find(given: str, root: Path, *, by_beginning: bool = True) -> Path:
    """`given` is a folder, "latest", an id, a name, or the beginning of an id; in that order."""
    for folder in (
        (Path(given).expanduser() if given.startswith("~/") else Path(given)).absolute(),
        root / given,
    ):
        if summary.is_run(folder):
            return folder
    runs = summary.load_all(root, skipped=say)
    if given == "latest" and runs:
        return runs[-1][0]
    for found, how in (
        ([folder for folder, run in runs if run.id == given], "have the id"),  # a folder may be renamed
        ([folder for folder, run in runs if run.name == given], "have the name"),
        (
            [folder for folder, run in runs if by_beginning and given and run.id.startswith(given)],
            "begin with",
        ),
    ):
        if len(found) == 1:
            return found[0]
        if found:
            raise TrackerError(f"{len(found)} runs {how} {given!r}: choose from {_some(found)}")
    if "/" in given or not given:
        raise TrackerError(f"{given!r} is not a run folder: it has no {JOURNAL}")
    raise TrackerError(f"there is no run {given!r} in {root}: see `ranktrack ls`" if runs else no_runs(root))


def no_runs(root: Path) -> str:
    return f"there are no runs in {root}: name another folder with --dir or RANKTRACK_DIR"


def _some(folders: list[Path]) -> str:
    return "..., " * (len(folders) > 5) + ", ".join(folder.name for folder in folders[-5:])
