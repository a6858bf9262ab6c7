"""Which run is wanted, and opening its folder."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ranktrack._journal import lines, lookup, summary
from ranktrack._journal.folder import RunFolder, lock_new, wait_for_lock
from ranktrack._journal.forking import Parent
from ranktrack._model.entries import Summary
from ranktrack._model.history import Fork
from ranktrack._model.records import Backend, TrackerError
from ranktrack._runtime import is_shortage, say


@dataclass(frozen=True)
class RunPlan:
    root: Path
    run_id: str
    name: str | None
    project: str | None
    tags: Sequence[str]
    backends: Mapping[str, Backend | None]
    """None for a backend that is given by its name."""
    options: Mapping[str, Mapping[str, Any]]
    mode: str
    finish_timeout: float
    launch: Mapping[str, Any]
    """From `resume.launch_marks`."""
    group: str | None = None
    notes: str | None = None
    parent: Parent | None = None
    """For a fork that has yet to be made."""
    param_names: Collection[str] = ()
    """Those that `make_tracker` was given."""
    is_id_given: bool = False
    cwd: Path | None = None
    """For the backends' relative paths, if the program may have left it by the time that they open."""


def check_id(folder: Path) -> None:
    """Refuses a copy beside its original. Any other folder with a new name takes that as its id."""
    if not (folder / lines.JOURNAL).is_file() or (run := summary.load(folder)).id == folder.name:
        return
    if summary.is_run(folder.parent / run.id):
        fork = Fork(folder.name, run.last_step or 0)
        raise TrackerError(
            f"{folder} is a copy of the run {run.id}. To branch from it, pass fork={str(fork)!r} with "
            f"another run_id or none. To continue the original, pass run_id={run.id!r}"
        )
    say(f"{folder} holds the run {run.id}. It goes on as {folder.name}, which is a new run on the backends")


def is_fork(run: Summary, fork: Fork, root: Path) -> bool:
    """Whether a run is what `fork` asks for. By now its parent may be gone, or no longer the latest."""
    if run.parent is None or run.parent[1] != fork.step:
        return False
    if not summary.is_run(root / run.parent[0]):
        return True
    with contextlib.suppress(TrackerError):
        return fork.run == "latest" or summary.load(lookup.find(fork.run, root)).id in (run.parent[0], run.id)
    return True


def open_run(plan: RunPlan, world_size: int, *, tentative: bool) -> tuple[RunFolder, Summary]:
    """Makes the run, or continues the one with its id. After an error nothing is left open."""
    path = plan.root / plan.run_id
    try:
        path, lock = lock_new(path) if tentative else (path, wait_for_lock(path))
        try:
            run = _new_summary(plan, path.name, world_size)
            if (path / lines.JOURNAL).exists():  # only now: a tentative run may have been there until now
                old = summary.load(path)
                # Under its old id, a copy would write into its original's runs on the backends.
                run = _continued(replace(old, id=run.id) if plan.is_id_given else old, run)
            elif parent := plan.parent:
                project = run.project or parent.run.project
                run = replace(run, parent=(parent.run.id, parent.step), project=project)
                parent.copy_to(path, run, plan.param_names)
        except BaseException:
            lock.close()
            raise
        return RunFolder(path, lock), run
    except OSError as error:
        if is_shortage(error):
            raise
        raise TrackerError(
            f"cannot create the run folder {path}: {error.strerror}. "
            "Choose another place with dir= or RANKTRACK_DIR"
        ) from error


def _new_summary(plan: RunPlan, run_id: str, world_size: int) -> Summary:
    return Summary(
        format=lines.FORMAT,
        id=run_id,
        name=plan.name,
        project=plan.project,
        tags=list(plan.tags),
        group=plan.group,
        notes=plan.notes,
        backends=[name for name, instance in plan.backends.items() if instance is None],
        started=time.time(),
        host=socket.gethostname(),
        world_size=world_size,
        launch=dict(plan.launch),
    )


def _continued(old: Summary, new: Summary) -> Summary:
    return replace(
        new,
        id=old.id,
        name=new.name or old.name,
        project=old.project or new.project,  # on a backend, another project would be another run
        tags=list(dict.fromkeys(old.tags + new.tags)),
        group=new.group or old.group,
        notes=new.notes or old.notes,
        backends=list(dict.fromkeys(old.backends + new.backends)),
        parent=old.parent,
        started=old.started,
        last_step=old.last_step,
    )
