"""`ranktrack rm`: deletes run folders, and nothing else."""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
from rich.text import Text

from ranktrack._cli.render import terminal
from ranktrack._cli.runs import RunOverview
from ranktrack._journal import attached, layout, lines
from ranktrack._journal.layout import FILES, JOURNAL, SUMMARY, WRITER_LOCK, is_run
from ranktrack._journal.read import parts, summary
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import say

_BESIDE_JOURNAL = SUMMARY, WRITER_LOCK
"""A run has at least one of these files."""
_MOST_NAMED_FILES = 20
"""A subfolder with more of the script's own files than this is named as a whole."""


def remove_runs(folders: Sequence[Path], *, asks: bool, force: bool) -> None:
    """Deletes the runs. If any is refused, none is deleted."""
    folders = list({folder.resolve(): folder for folder in folders}.values())
    for folder in folders:
        _require_only_a_run(folder)
    runs = _deletable_runs(folders, force)

    console = terminal.console()
    for run in runs:
        other_files = _other_files(run.folder)
        if asks or other_files:
            name = terminal.line("  ".join(filter(None, (str(run.folder), run.run.name))))
            console.print(Text.assemble(name, "  ", run.status_text()), soft_wrap=True)
        for file in other_files:
            console.print(terminal.line(f"  not a part of the run: {file}"), soft_wrap=True)
    count = f"{len(runs)} {terminal.plural('run', len(runs))}"
    if asks:
        logs = ", TensorBoard logs" if any((run.folder / "tensorboard").is_dir() for run in runs) else ""
        if not _is_confirmed(f"Delete {count}, with all files{logs} and checkpoints?"):
            raise TrackerError("nothing was deleted. With --yes, there is no question")
        runs = _deletable_runs(folders, force)  # One may have been resumed while the question was open.

    for run in runs:
        _delete(run.folder.resolve())
        if run.status == "running":
            say(f"{run.folder.name} was live: a job that still writes it makes the folder again")
    console.print(f"deleted {count}")


def _require_only_a_run(folder: Path) -> None:
    """Raises an error unless the folder is one run and holds no other. Not even --force overrides this."""
    if folder.is_symlink():
        raise TrackerError(f"{folder} is a link: delete it yourself, or name the folder {folder.resolve()}")
    if attached.role_of(folder):
        raise TrackerError(f"{folder} is a part of the run {attached.run_of(folder)}, and goes only with it")
    if not _is_written_by_us(folder):
        raise TrackerError(f"{folder} has a {JOURNAL}, but is not a run folder")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise TrackerError(f"{folder} holds the working directory: leave it first")
    for parent, children, _ in os.walk(folder):
        if parent == str(folder):
            children[:] = set(children) - {FILES}  # A run in there is an artifact of this one.
        elif attached.run_of(Path(parent)) == folder:
            children[:] = set(children) - {FILES}
        elif _is_written_by_us(Path(parent)):
            raise TrackerError(f"{folder} holds another run: first move or delete {parent}")


def _is_written_by_us(folder: Path) -> bool:
    """Returns whether a folder is a run. A journal alone may be another program's, or a stray copy."""
    if not (is_run(folder) and any((folder / name).is_file() for name in _BESIDE_JOURNAL)):
        return False
    if (folder / JOURNAL).stat().st_size == 0:  # Its job died as it began.
        return (folder / WRITER_LOCK).is_file()
    return any(lines.read(folder))


def _deletable_runs(folders: Sequence[Path], force: bool) -> list[RunOverview]:
    """Reads the runs. Without `force`, it raises an error if any is live or not delivered."""
    summaries = {folder: summary.load(folder) for folder in folders}
    runs = [RunOverview(folder, run, summary.status(run, folder)) for folder, run in summaries.items()]
    live_roles = {run: parts.live_roles(run.folder) for run in runs}
    refused = (
        [] if force else [run for run in runs if run.status == "running" or live_roles[run] or run.unsent]
    )
    for run in refused:
        if run.status == "running":
            say(f"{run.folder.name} is live: stop its job first")
        elif live_roles[run]:
            say(f"{run.folder.name} is live in the role {live_roles[run][0]}: stop that process first")
        else:
            say(f"{run.folder.name} is not delivered to {', '.join(run.unsent)}: see `ranktrack sync`")
    if refused:
        raise TrackerError("nothing was deleted. With --force, such runs are deleted too")
    return runs


def _other_files(folder: Path) -> list[str]:
    """Names the files in a run's folder that ranktrack did not write."""
    by_first_part = defaultdict(list)
    for file in layout.other_files(folder):
        relative = file.relative_to(folder)
        by_first_part[relative.parts[0]].append(str(relative))
    names = []
    for first_part, files in by_first_part.items():
        names += files if len(files) <= _MOST_NAMED_FILES else [f"{first_part}/, with {len(files):,} files"]
    return names


def _is_confirmed(question: str) -> bool:
    try:
        return click.confirm(question)
    except click.Abort:  # The user has pressed Ctrl-C, or there is no input at all.
        click.echo()
        return False


def _delete(folder: Path) -> None:
    """Deletes a run. What makes it a run goes last, so that an interrupted command can be repeated."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name not in (JOURNAL, *_BESIDE_JOURNAL):
            path.unlink(missing_ok=True)
    shutil.rmtree(folder)
