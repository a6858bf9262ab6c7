"""Turns what the user asks for into the plan for one run, and opens that run's folder.

The `Planner` gathers what the rule in `choice.py` needs, from the environment and from the stored runs, and
only reads. `open_run` carries a plan out on the disk, for a `RunWriter`.
"""

from __future__ import annotations

import dataclasses
import errno
import hashlib
import math
import multiprocessing
import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from ranktrack._coordinator.runs import attaching
from ranktrack._coordinator.runs.choice import LaunchMarks, StoredRun, choose_run, marks_of, needs_stored_runs
from ranktrack._delivery.cursors import DELIVERY
from ranktrack._journal import attached, lines
from ranktrack._journal.layout import JOURNAL, is_run, require_room
from ranktrack._journal.read import summary
from ranktrack._journal.read.earlier import read_earlier
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.search import find_run
from ranktrack._journal.write.folder import RunFolder, lock_new, wait_for_lock
from ranktrack._journal.write.forking import ForkParent
from ranktrack._model.backend import Backend
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import RunSummary
from ranktrack._model.history import Fork
from ranktrack._model.messages import NextSteps
from ranktrack._model.records import TrackerError
from ranktrack._model.roles import DEFAULT_ROLE
from ranktrack._model.run_config import RunConfig
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import is_shortage, say

_ID_OPTIONS = ("id", "run_id", "experiment_key")
"""The vendors' options that name a run. Like `run_id`, they are for a tracker's first run alone."""


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """All that is needed to open a run, and to deliver it."""

    root: Path
    """The folder that holds the run folders."""
    run_id: str
    """The run with this id is continued if there is one, and made otherwise."""
    config: RunConfig = field(default_factory=RunConfig)
    marks: LaunchMarks = field(default_factory=LaunchMarks)
    parent: ForkParent | None = None
    """The run to copy the history from, for a fork that has yet to be made."""
    is_pending: bool = False
    """A pending run is always new, and may yet get another id or be copied into another run."""
    is_named: bool = True
    """It is False for a deferred tracker's run until a rank calls `start_run`, with or without a name."""
    instances: Mapping[str, Backend] = field(default_factory=dict)
    """The backends that were given as objects, by name."""
    mode: str = "online"
    finish_timeout: float = timeouts.SHUTDOWN_DEFAULT_LIMIT
    cwd: Path | None = None
    """The base of the backends' relative paths, since the program may have left it when they open."""
    notice: str | None = None
    """What the user must be told if the plan is carried out."""

    @property
    def folder(self) -> Path:
        return self.root / self.run_id

    @property
    def role(self) -> str | None:
        """The role, if the folder is a part that is attached to a run."""
        return attached.role_of(self.folder)

    @property
    def public_id(self) -> str:
        """The id that the program is told. For an attached part, it is that of the whole run."""
        return attached.run_of(self.folder).name

    @property
    def is_id_given(self) -> bool:
        """Whether the id is the user's, from the program or from a variable."""
        return self.run_id in (self.config.run_id, self.config.outer_id)

    def read_earlier(self, up_to_step: int | None) -> EarlierRun | None:
        """Returns what the run will hold from before. An attempt that never got a name does not count."""
        if self.parent and self.config.fork:
            return read_earlier(find_run(self.config.fork.run, self.root), self.config.fork.step)
        if is_run(self.folder) and summary.load(self.folder).is_named:
            return read_earlier(self.folder, up_to_step)
        return None

    def preview_steps(self) -> list[NextSteps]:
        """Returns where automatic steps will go on, or nothing if only opening the run can tell."""
        if self.parent:
            return []
        if not is_run(self.folder) or summary.load(self.folder).is_pending:
            return [NextSteps({})]
        last = Replay(self.folder, read_only=True).advance().metrics.last()
        return [NextSteps({key: step + 1 for key, (step, _) in last.items()}, rewound_to=math.inf)]


class Planner:
    """Plans the runs of one tracker, each named by how many runs it had before. Any thread may call it."""

    def __init__(
        self,
        first: RunPlan,
        command: Sequence[str],
        rank: Callable[[], int | None],
        *,
        has_group: Callable[[], bool] = lambda: False,
        number: int = 0,
        beside: int = 0,
        marks: LaunchMarks | None = None,
    ) -> None:
        """`first` is the plan that the tracker's settings alone give.

        Its id is that of the first run, unless that run turns out to have or to continue another. `rank` and
        `has_group` are functions, since the process may learn both after its tracker is made. `number` counts
        the runs that the process had before this tracker, and `beside` its other open trackers. With `marks`,
        the first run keeps those of the tracker that this one has replaced.
        """
        self._first = first
        self._command = command
        self._rank = rank
        self._has_group = has_group
        self._number = number
        self._beside = beside
        self._first_marks = marks
        # A run is planned several times, and must get the same new id each time.
        self._new_ids = defaultdict[int, str](new_run_id, {0: first.run_id})
        self._fork_ids = defaultdict[int, str](new_run_id)

    def plan(
        self, runs_before: int, asked: RunConfig | None = None, *, current: Path | None = None
    ) -> RunPlan:
        """Returns the plan for a run. Raises `TrackerError` if the run to fork or attach to will not do.

        `asked` is from `start_run`. `current` is the folder in which the run is stored while it is pending.
        """
        root = self._first.root
        config = self._config(runs_before, asked)
        if config.attach:
            return self._plan_attached(config, config.attach, current)
        marks = self._marks(runs_before, config)
        new_id = current.name if current and not attached.role_of(current) else self._new_ids[runs_before]
        stored = []
        if needs_stored_runs(config.run_id, marks):
            stored = _stored_runs(root, marks, leave_out=new_id)
        run_id, passed_over = choose_run(config.run_id, marks, stored)

        parent = None
        if config.fork and not self._is_continued_fork(run_id, config):
            parent = _fork_parent(config.fork, root)
            # A fork begins with its parent's history, so it needs a folder that holds no run yet.
            if not run_id or is_run(root / run_id):
                run_id = self._fork_ids[runs_before]

        notice = None
        if passed_over:
            notice = (
                f"this job was restarted, but this is not plainly the trial of its run {passed_over[-1]}, "
                "so it is a new run. To continue a run whatever its name and params, give its id"
            )
        return dataclasses.replace(
            self._first, run_id=run_id or new_id, config=config, marks=marks, parent=parent, notice=notice
        )

    def plan_pending(self, runs_before: int) -> RunPlan:
        """Returns the plan for storing a run while it is pending.

        It takes the id that the run is likely to get, so that its folder seldom has to be renamed.
        """
        config = self._config(runs_before, None)
        if config.attach:
            return dataclasses.replace(self.plan(runs_before), is_pending=True, is_named=False)
        if config.fork or self._rank():
            # No restart may continue a fork that lacks its history, or what a rank other than 0 stores while
            # it waits for its group. So these get neither the id nor the marks.
            likely_id = None
            marks = LaunchMarks()
        else:
            is_first = runs_before == 0 and self._number == 0
            likely_id = config.run_id or (config.outer_id if is_first else None)
            marks = self._marks(runs_before, config)
        return dataclasses.replace(
            self._first,
            run_id=likely_id or self._new_ids[runs_before],
            config=config,
            marks=replace(marks, start=this_start()),
            is_pending=True,
            is_named=False,
        )

    def plan_substitute(self, runs_before: int, asked: RunConfig | None) -> RunPlan:
        """Plans a new run with the same labels, for when the one that was asked for cannot be had."""
        config = replace(self._config(runs_before, asked), run_id=None, outer_id=None, fork=None, attach=None)
        marks = self._marks(runs_before, config)
        return dataclasses.replace(self._first, run_id=new_run_id(), config=config, marks=marks)

    def _plan_attached(self, config: RunConfig, given: str, current: Path | None) -> RunPlan:
        """Plans a part of the run that the user has `given`. It has that run's backends."""
        role = config.role or DEFAULT_ROLE
        is_attached = current is not None and attached.role_of(current) is not None
        if current and is_attached and given == self._first.config.attach:
            run = attached.run_of(current)  # It may have moved, or no longer be the latest.
        else:
            try:
                run = attached.run_of(find_run(given, self._first.root, leave_out=current))
            except TrackerError as error:
                raise TrackerError(f"cannot attach to {given}: {error}") from None
        is_own = current and attached.run_of(current) == run and attached.role_of(current) == role
        folder = attaching.likely_folder(run, role, current if is_own else None)
        backends = [*summary.load(run).backends, *self._first.instances]
        config = replace(config, backends=backends, run_id=None, outer_id=None, fork=None)
        return dataclasses.replace(self._first, root=folder.parent, run_id=folder.name, config=config)

    def _config(self, runs_before: int, asked: RunConfig | None) -> RunConfig:
        """Adds what `start_run` asks to the tracker's settings.

        Only the first run takes the tracker's `run_id`, `fork` and `params`.
        """
        config = self._first.config
        if runs_before:
            options = {
                backend: {name: value for name, value in given.items() if name not in _ID_OPTIONS}
                for backend, given in config.options.items()
            }
            config = replace(config, run_id=None, fork=None, params={}, options=options)
        return config.updated(asked) if asked else config

    def _marks(self, runs_before: int, config: RunConfig) -> LaunchMarks:
        if self._first_marks and not runs_before:
            return self._first_marks
        return marks_of(
            os.environ,
            self._command,
            config,
            start=this_start(),
            process_id=os.getpid(),
            has_group=self._has_group(),
            rank=self._rank() or 0,
            number=self._number + runs_before,
            beside=self._beside,
        )

    def _is_continued_fork(self, run_id: str | None, config: RunConfig) -> bool:
        """Returns whether the fork exists already, as after a restart, so that it is not made again."""
        root = self._first.root
        if not (run_id and config.fork and is_run(root / run_id)):
            return False
        if _is_fork(summary.load(root / run_id), config.fork, root):
            return True
        if run_id in (config.run_id, config.outer_id):
            raise TrackerError(
                f"the run {run_id} exists, and is no fork of {config.fork}: give the fork another run_id or "
                "none, or leave out fork= and RANKTRACK_FORK to continue that run"
            )
        return False


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def this_start() -> str:
    """Returns an id that this process shares with its `multiprocessing` parent and siblings.

    `multiprocessing` gives each program a random key, which its children inherit.
    """
    process = multiprocessing.parent_process() or multiprocessing.current_process()
    identity = b"%d %b" % (process.pid or 0, multiprocessing.current_process().authkey)
    return hashlib.sha256(identity).hexdigest()[:16]


def _stored_runs(root: Path, marks: LaunchMarks, leave_out: str) -> list[StoredRun]:
    """Returns the runs to choose from. The pending runs of sibling processes are left out, as they may go."""
    runs = summary.load_all(root, skipped=lambda message: None)
    originals = {run.id for folder, run in runs if folder.name == run.id}
    found = []
    for folder, run in runs:
        theirs = msgspec.convert(run.launch, LaunchMarks)
        if folder.name != run.id and run.id in originals:
            theirs = LaunchMarks()  # A copy of a folder takes up an id, but is no job's run.
        is_own_earlier = theirs.process_id == marks.process_id and theirs.number < marks.number
        is_siblings_pending = theirs.start == marks.start and run.is_pending and not is_own_earlier
        if folder.name != leave_out and not is_siblings_pending:
            found.append(StoredRun(folder.name, theirs, run.outcome == "finished", run.is_pending))
    return found


def _fork_parent(fork: Fork, root: Path) -> ForkParent:
    try:
        return ForkParent(find_run(fork.run, root), fork.step)
    except TrackerError as error:
        raise TrackerError(f"cannot fork {fork}: {error}") from None


def _is_fork(run: RunSummary, fork: Fork, root: Path) -> bool:
    """Returns whether a run is what `fork` asks for. Its parent may be gone, or no longer be the latest."""
    if run.parent is None:
        return False
    parent_id, parent_step = run.parent
    if parent_step != fork.step:
        return False
    if fork.run == "latest" or not is_run(root / parent_id):
        return True
    try:
        return summary.load(find_run(fork.run, root)).id in (parent_id, run.id)
    except TrackerError:
        return True


def check_id(folder: Path) -> None:
    """Raises `TrackerError` if the run in `folder` is a copy that lies beside its original.

    Any other folder that was renamed takes its new name as its id, and the user is told so.
    """
    require_room(folder)
    if not is_run(folder):
        return
    run = summary.load(folder)
    if run.id == folder.name:
        return
    if is_run(folder.parent / run.id):
        fork = Fork(folder.name, run.last_step or 0)
        raise TrackerError(
            f"{folder} is a copy of the run {run.id}. To branch from it, pass fork={str(fork)!r} with "
            f"another run_id or none. To continue the original, pass run_id={run.id!r}"
        )
    say(f"{folder} holds the run {run.id}. It goes on as {folder.name}, which is a new run on the backends")


def open_run(plan: RunPlan, world_size: int) -> tuple[RunFolder, RunSummary | None, RunSummary]:
    """Makes the run, or continues the one with its id. Returns its folder, and its old and its new summary.

    On a full disk, a new run begins in memory. After an error nothing is left open.
    """
    try:
        return _open_on_disk(plan, world_size)
    except OSError as error:
        if is_shortage(error):
            raise
        is_new = not plan.parent and not is_run(plan.folder)
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and is_new:
            return RunFolder.in_memory(plan.folder), None, new_summary(plan, plan.run_id, world_size)
        raise TrackerError(
            f"cannot create the run folder {plan.folder}: {error.strerror}. "
            "Choose another place with dir= or RANKTRACK_DIR"
        ) from error


def _open_on_disk(plan: RunPlan, world_size: int) -> tuple[RunFolder, RunSummary | None, RunSummary]:
    require_room(plan.folder)
    if plan.role:
        path, lock = attaching.lock_folder(plan.folder, plan.role, is_pending=plan.is_pending)
    elif plan.is_pending:
        path, lock = lock_new(plan.folder)  # It takes a similar name if the folder holds a run.
    else:
        path = plan.folder
        lock = wait_for_lock(path)
    try:
        old = None
        run = new_summary(plan, path.name, world_size)
        # This is checked only under the lock, since a pending run may have had the folder until then.
        if (path / JOURNAL).exists():
            old = summary.load(path)
            # Under its old id, a renamed copy would write into its original's runs on the backends.
            run = continued_summary(replace(old, id=run.id) if plan.is_id_given or plan.role else old, run)
            if old.is_named and (path / DELIVERY).exists():
                # A backend may have the run, so even a run without a project cannot get one.
                run = replace(run, project=old.project)
        elif plan.parent:
            parent = plan.parent
            project = run.project or parent.run.project
            run = replace(
                run, parent=(parent.run.id, parent.step), project=project, last_step=parent.last_step
            )
            parent.copy_to(path, run, plan.config.params)
    except BaseException:
        lock.close()
        raise
    return RunFolder(path, lock), old, run


def new_summary(plan: RunPlan, run_id: str, world_size: int) -> RunSummary:
    """Returns the summary that the run would have if it were new."""
    config = plan.config
    return RunSummary(
        format=lines.FORMAT,
        id=plan.public_id if plan.role else run_id,
        name=config.name,
        project=config.project,
        tags=list(config.tags),
        group=config.group,
        notes=config.notes,
        backends=[name for name in config.backends or () if name not in plan.instances],
        started=time.time(),
        host=socket.gethostname(),
        world_size=world_size,
        launch=asdict(plan.marks),
        is_pending=plan.is_pending,
        is_named=plan.is_named,
    )


def continued_summary(old: RunSummary, new: RunSummary) -> RunSummary:
    """Returns the summary of a run that is continued. It keeps the labels that are not given anew."""
    return replace(
        new,
        id=old.id,
        name=new.name or old.name,
        project=old.project or new.project,  # On a backend, another project would be another run.
        tags=list(dict.fromkeys(old.tags + new.tags)),
        group=new.group or old.group,
        notes=new.notes or old.notes,
        backends=list(dict.fromkeys(old.backends + new.backends)),
        parent=old.parent,
        started=old.started,
        last_step=old.last_step,
        is_named=old.is_named or new.is_named,
    )
