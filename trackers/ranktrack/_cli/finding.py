"""From what a user calls a run to its folder."""

from __future__ import annotations

from pathlib import Path

from ranktrack._journal import summary
from ranktrack._journal.lines import JOURNAL
from ranktrack._model.records import TrackerError
from ranktrack._runtime import say


def find(given: str, root: Path) -> Path:
    for folder in (Path(given).absolute(), root / given):
        if (folder / JOURNAL).is_file():
            return folder
    if "/" in given or not given:
        raise TrackerError(f"{given!r} is not a run folder: it has no {JOURNAL}")
    runs = summary.load_all(root, skipped=say)
    if not runs:
        raise TrackerError(no_runs(root))
    if given == "latest":
        return runs[-1][0]
    found = [folder for folder, run in runs if run.id == given]  # its folder may have been renamed
    found = found or [folder for folder, run in runs if run.id.startswith(given)]
    if len(found) == 1:
        return found[0]
    if found:
        raise TrackerError(f"{len(found)} runs begin with {given!r}: choose from {_some(found)}")
    if named := [folder for folder, run in runs if run.name == given]:
        raise TrackerError(f"{given!r} is a name, and a run is chosen by its id: {_some(named)}")
    raise TrackerError(f"there is no run {given!r} in {root}: see `ranktrack ls`")


def no_runs(root: Path) -> str:
    return f"there are no runs in {root}: name another folder with --dir or RANKTRACK_DIR"


def _some(folders: list[Path]) -> str:
    return "..., " * (len(folders) > 5) + ", ".join(folder.name for folder in folders[-5:])
