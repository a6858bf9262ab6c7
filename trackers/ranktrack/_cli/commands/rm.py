"""`ranktrack rm`."""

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
from ranktrack._journal import layout, lines
from ranktrack._journal.layout import FILES, JOURNAL, SUMMARY, WRITER_LOCK, is_run
from ranktrack._journal.read import summary
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import say

_BESIDE_JOURNAL = SUMMARY, WRITER_LOCK
_MOST_NAMED = 20


def rm(folders: Sequence[Path], *, asks: bool, force: bool) -> None:
    """If any is refused, none is deleted."""
    folders = list({folder.resolve(): folder for folder in folders}.values())
    console = terminal.console()
    for folder in folders:
        _require_only_a_run(folder)
    runs = _allowed(folders, force)
    for run in runs:
        others = _other_files(run.folder)
        if asks or others:
            name = terminal.line("  ".join(filter(None, (str(run.folder), run.run.name))))
            console.print(Text.assemble(name, "  ", run.status_text()), soft_wrap=True)
        for line in others:
            console.print(terminal.line(f"  not a part of the run: {line}"), soft_wrap=True)
    if asks:
        also = ", TensorBoard logs" * any((run.folder / "tensorboard").is_dir() for run in runs)
        if not _is_confirmed(f"Delete {_count(runs)}, with all files{also} and checkpoints?"):
            raise TrackerError("nothing was deleted. With --yes, there is no question")
        runs = _allowed(folders, force)  # one may have been resumed meanwhile
    for run in runs:
        _delete(run.folder.resolve())
        if run.status == "running":
            say(f"{run.folder.name} was live: a job that still writes it makes the folder again")
    console.print(f"deleted {_count(runs)}")


def _other_files(folder: Path) -> list[str]:
    """Names the files that ranktrack did not write. A subfolder that has many gets one line."""
    by_first_part = defaultdict(list)
    for file in layout.other_files(folder):
        relative = file.relative_to(folder)
        by_first_part[relative.parts[0]].append(str(relative))
    names = []
    for first, files in by_first_part.items():
        names += files if len(files) <= _MOST_NAMED else [f"{first}/, with {len(files):,} files"]
    return names


def _is_confirmed(question: str) -> bool:
    try:
        return click.confirm(question)
    except click.Abort:  # Ctrl-C, or no input at all
        click.echo()
        return False


def _count(runs: Sequence[RunOverview]) -> str:
    return f"{len(runs)} run{'s' * (len(runs) != 1)}"


def _allowed(folders: Sequence[Path], force: bool) -> list[RunOverview]:
    loaded = {folder: summary.load(folder) for folder in folders}
    runs = [RunOverview(folder, run, summary.status(run, folder)) for folder, run in loaded.items()]
    refused = [] if force else [run for run in runs if run.status == "running" or run.unsent]
    for run in refused:
        unsent = f"is not delivered to {', '.join(run.unsent)}: see `ranktrack sync`"
        say(f"{run.folder.name} {'is live: stop its job first' if run.status == 'running' else unsent}")
    if refused:
        raise TrackerError("nothing was deleted. With --force, such runs are deleted too")
    return runs


def _require_only_a_run(folder: Path) -> None:
    """Not even --force deletes anything else."""
    if folder.is_symlink():
        raise TrackerError(f"{folder} is a link: delete it yourself, or name the folder {folder.resolve()}")
    if not _is_written_by_us(folder):
        raise TrackerError(f"{folder} has a {JOURNAL}, but is not a run folder")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise TrackerError(f"{folder} holds the working directory: leave it first")
    for parent, children, _ in os.walk(folder):
        if parent == str(folder):
            children[:] = set(children) - {FILES}  # copies, which belong to this run
        elif _is_written_by_us(Path(parent)):
            raise TrackerError(f"{folder} holds another run: first move or delete {parent}")


def _is_written_by_us(folder: Path) -> bool:
    """A journal alone may be another program's, or a copy among other files."""
    if not (is_run(folder) and any((folder / name).is_file() for name in _BESIDE_JOURNAL)):
        return False
    is_empty = not (folder / JOURNAL).stat().st_size  # its job died as it began
    return (folder / WRITER_LOCK).is_file() if is_empty else any(lines.read(folder))


def _delete(folder: Path) -> None:
    """What makes it a run goes last, so that the command can be repeated if it is cut short."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name not in (JOURNAL, *_BESIDE_JOURNAL):
            path.unlink(missing_ok=True)
    shutil.rmtree(folder)
