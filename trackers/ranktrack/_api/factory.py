"""Makes trackers: `make_tracker` for a program, and the functions after it for the launcher.

The ranks do not meet while they make a tracker. Each finds its counterparts on the other ranks by counting:
the Nth tracker with the same project, run id and role on every rank uses the same keys in the store.

A process has at most one deferred tracker. The next tracker ends it, and takes over its run or its output.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import os
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ranktrack._api.protocol import Tracker
from ranktrack._api.settings import resolve_settings, with_params
from ranktrack._api.tracker import RankTracker
from ranktrack._capture import console as console_capture
from ranktrack._capture.exits import is_interactive
from ranktrack._coordinator.runs.plan import Planner, RunPlan, check_id, new_run_id
from ranktrack._journal.attached import run_of
from ranktrack._model.backend import Backend
from ranktrack._model.entries import ConsoleEntry, ParamsEntry
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import process_masker
from ranktrack._transport.placement import Placement
from ranktrack._transport.store import ProcessGroup
from ranktrack._worker import aborting
from ranktrack._worker import shutdown as shutdowns
from ranktrack._worker.session import Session
from ranktrack._worker.settings import Settings
from ranktrack._worker.shutdown import Handover, Shutdown
from ranktrack._worker.worker import Worker

_DEFERRED = "deferred"
"""Deferred trackers are counted together under this label, since their project and id may come later."""

_trackers: weakref.WeakSet[RankTracker] = weakref.WeakSet()
"""A fork makes these inert in the child."""
_tracker_numbers: dict[object, Iterator[int]] = defaultdict(lambda: itertools.count(1))
"""It numbers the trackers that have the same project and run id."""
_runs_with_outer_id: Counter[tuple[Path, str]] = Counter()
"""It counts the runs that RANKTRACK_RUN_ID has named, by their root folder and that id."""
_runs_so_far = 0


def make_tracker(
    backend: str | Backend | Sequence[str | Backend] | None = None,
    *,
    project: str | None = None,
    name: str | None = None,
    tags: str | Iterable[str] | None = None,
    params: object = None,
    run_id: str | None = None,
    mode: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    console: str | None = None,
    system_metrics: bool | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    group: str | None = None,
    notes: str | None = None,
    fork: str | None = None,
    diagnose: bool | None = None,
    abort_on: str | Iterable[str] | None = None,
    defer: bool = False,
    before_finish: Callable[[], object] | None = None,
    code: str | None = None,
    attach: str | os.PathLike[str] | None = None,
    role: str | None = None,
) -> Tracker:
    """Starts tracking. Call it alike on every rank, before or after `init_process_group`.

    Only global rank 0 opens a run folder and the backends. The other ranks send it what they log through
    torch.distributed's store, so they need no shared file system. If a process has several trackers, the
    ranks match them up by project, explicit `run_id` and order of creation. A tracker that is forked, copied
    or unpickled logs nothing, so under `mp.spawn` make it inside the worker. In a notebook, a tracker is
    finished when nothing refers to it any more, or when a new one takes its `run_id`.

    An argument that is left out is read from its variable, such as RANKTRACK_BACKEND for `backend`. There
    is none for `params`, `rank`, `options`, `defer` and `before_finish`.

    Args:
        backend: "comet", "wandb", "mlflow", "tensorboard", "webhook", a plugin's name or a `Backend`; or
            several, as a sequence or with commas. The default, "local", keeps only the run folder.
            "disabled", "none" and "off" mean `mode="disabled"`.
        project: The project that the run belongs to, on every backend.
        name: The run's name, which need not be unique.
        tags: A list, or a text with commas.
        params: Hyperparameters, as for `Tracker.log_params`.
        run_id: If a run with this id exists, it is resumed. RANKTRACK_RUN_ID names a job's first run, and
            later ones get "-2", "-3" and so on.
        mode: "online" writes the run folder and the backends. "offline" writes only the run folder, for a
            later `ranktrack sync`, and needs no SDK. "disabled" starts no thread and writes nothing, but
            `all_reduce` still works. Of this and RANKTRACK_MODE, the stricter wins.
        dir: The folder that holds one folder for each run. The default is ./runs.
        rank: The global rank, where neither a launcher nor a process group tells it in time. Independent
            tasks of one `srun` can each pass 0, to get their backends at once.
        console: "python", the default, captures `sys.stdout` and `sys.stderr`. "native" also captures C code
            and subprocesses. "off" captures nothing.
        system_metrics: Whether one rank on each node samples the hardware. It is on by default.
        options: Settings for each backend's SDK, as in {"wandb": {"entity": "lab"}}. They are never stored.
        group: A name that related runs share, such as the seeds of one experiment.
        notes: Free text about the run.
        fork: "RUN@STEP" starts a new run with that run's params, and its history up to that step. RUN is an
            id, the beginning of one, a name or a folder. The step must lie within that run's first and last.
        diagnose: Whether to look for ranks that hang, lag or diverge. It is on by default.
        abort_on: The kinds of finding that end the job, as a list or with commas: "stall:300,nonfinite". The
            number is how many seconds the finding must have lasted: by default 10 for bad values, 300 for
            the others. Every rank then exits with 75 if a restart can help, and with 65 if the values are
            bad. By default, and with "off", nothing ends the job.
        defer: Whether to record from now on, but let `Tracker.start_run` name the run later, from any rank.
            The next `make_tracker` in the process finishes this tracker. It continues that run, unless it
            has another `dir`, `run_id` or `fork`.
        before_finish: A function that is called once as the tracker ends, and may still log. After a signal
            it runs on another thread, for up to 2 s.
        code: "local", the default, keeps the checkout's edits, your untracked modules and the package
            versions in the run folder, for `ranktrack diff`. "upload" sends them to the backends too.
            "off" keeps nothing.
        attach: A live or ended run, as for `fork`, to which this process or process group adds what it logs.
            It takes that run's backends, and never changes its status, labels, params, provenance or console.
            Its rank comes only from `rank` or a process group. An empty text overrides RANKTRACK_ATTACH.
        role: What the attached process is, such as "eval". The default is "attached". The processes of one
            role add to the same series, and two roles never do.

    Raises:
        TrackerError: An argument or variable is bad, an SDK is missing, or the run cannot be written, forked
            or found.
    """
    settings = resolve_settings(
        backend,
        project=project,
        name=name,
        tags=tags,
        group=group,
        notes=notes,
        run_id=run_id,
        fork=fork,
        attach=attach,
        role=role,
        mode=mode,
        dir=dir,
        console=console,
        system_metrics=system_metrics,
        diagnose=diagnose,
        abort_on=abort_on,
        options=options,
        code=code,
    )
    settings = dataclasses.replace(settings, defer=defer, before_finish=before_finish)
    config = settings.config
    if config.role and not (config.attach or defer) and (role or attach is None):
        raise TrackerError(f"the role {config.role!r} needs a run: give attach= or RANKTRACK_ATTACH")
    placement = Placement(rank, keeps_store=settings.mode != "disabled", trusts_variables=not config.attach)
    return open_tracker(settings, params, placement)


def open_tracker(settings: Settings, params: object, placement: Placement) -> RankTracker:
    """Makes a tracker, which takes the place of the process's deferred one if there is any."""
    if settings.mode == "disabled":
        placement.release()
    process_masker.learn({**os.environ, "command": sys.argv})
    settings = dataclasses.replace(settings, config=with_params(settings.config, params))
    handover = _replace_deferred_tracker(settings, placement)
    return _new_tracker(settings, placement, _next_store_prefix(settings), handover)


def open_separate_tracker(settings: Settings) -> RankTracker:
    """Makes a tracker whose run is this process's alone. It leaves a deferred tracker where it is."""
    return _new_tracker(settings, Placement(None, group=ProcessGroup(0, 1, None)), "", Handover())


def drop_deferred_tracker() -> Sequence[ConsoleEntry]:
    """Ends the process's deferred tracker. An unused one leaves no run, and its output is returned."""
    return _replace_deferred_tracker(None, None).printed


def why_run_cannot_open(root: str) -> str:
    """Returns why the run that the variables name cannot be continued, forked or found, or "" if it can."""
    try:
        _make_planner(resolve_settings(dir=root), Placement(0), None, 0)
    except TrackerError as error:
        return str(error)
    return ""


def _new_tracker(
    settings: Settings, placement: Placement, store_prefix: str, handover: Handover
) -> RankTracker:
    run_number, run_id = _count_run(settings)
    is_disabled = settings.mode == "disabled"
    session = Session(placement, store_prefix, process_masker, may_start_threads=not is_disabled)
    shutdown = None if is_disabled else _start_worker(session, settings, handover, run_number, run_id)

    params = settings.config.params
    session.consistency.add_params(params)
    if shutdown:
        worker = shutdown.worker
        if params and worker.accepts(any_rank=False):
            worker.send(ParamsEntry(params, time.time()), any_rank=False)
        if settings.console != "off":
            for entry in handover.printed:
                worker.send(entry)
        worker.wait_until_known()

    tracker = RankTracker(session, shutdown, run_id, defer=settings.defer, root=settings.root)
    _trackers.add(tracker)
    if shutdown and is_interactive():  # A notebook's cell that is run again drops its earlier tracker.
        finalizer = weakref.finalize(tracker, _finish_dropped_tracker, shutdown, os.getpid())
        finalizer.atexit = False
    return tracker


def _next_store_prefix(settings: Settings) -> str:
    """Returns the prefix of the new tracker's keys in the store, which its counterparts arrive at too."""
    config = settings.config
    label: object = (config.project, config.run_id)
    if config.attach:
        label = ("attached", config.role)
    if settings.defer:
        label = _DEFERRED
    digest = hashlib.sha256(repr(label).encode()).hexdigest()[:16]
    return f"ranktrack/{digest}/{next(_tracker_numbers[label])}"


def _count_run(settings: Settings) -> tuple[int, str | None]:
    """Returns how many runs this process has had, and the id that the new one is expected to get.

    A deferred tracker does not count, since the next tracker may take over its run. Nor does an attached one.
    """
    global _runs_so_far
    config = settings.config
    run_number = _runs_so_far
    run_id = config.run_id or config.outer_id
    if settings.defer or config.attach:
        return run_number, run_id
    _runs_so_far += 1
    if config.outer_id:
        _runs_with_outer_id[settings.root, config.outer_id] += 1
        count = _runs_with_outer_id[settings.root, config.outer_id]
        if count > 1:
            run_id = f"{run_id}-{count}"
    return run_number, run_id


def _start_worker(
    session: Session, settings: Settings, handover: Handover, run_number: int, run_id: str | None
) -> Shutdown:
    """Starts a worker, and returns the `Shutdown` that will end it."""
    if is_interactive() and settings.config.run_id:  # A cell that is run again must get its run back.
        for earlier in shutdowns.watched():
            earlier_id, _ = earlier.worker.known_run()
            if earlier.worker.settings.root == settings.root and earlier_id == settings.config.run_id:
                earlier.finish("finished", None)
    try:
        planner = _make_planner(settings, session.placement, handover.plan, run_number)
        shutdown = Shutdown(Worker(session, settings, planner, run_id, handover.pending_run))
    except BaseException:
        if handover.pending_run:
            handover.pending_run.discard()
        raise
    aborting.arm(shutdown)
    return shutdown


def _make_planner(
    settings: Settings, placement: Placement, continued: RunPlan | None, run_number: int
) -> Planner:
    """Makes the planner of a tracker's runs. `continued` is the plan of a replaced tracker's run.

    If the process may be rank 0, a run that cannot be forked, continued or attached to raises at once.
    """
    config = settings.config
    instances = dict(settings.instances)
    marks = None
    if continued:
        backends = list(dict.fromkeys([*(continued.config.backends or ()), *(config.backends or ())]))
        config = replace(config, backends=backends, options=continued.config.options | config.options)
        instances = {**continued.instances, **instances}
        if continued.role:
            config = replace(config, attach=str(run_of(continued.folder)), role=config.role or continued.role)
        elif continued.is_named:
            config = replace(config, run_id=continued.run_id)
            marks = continued.marks
    first = RunPlan(
        root=settings.root,
        run_id=continued.run_id if continued and not continued.role else new_run_id(),
        config=config,
        instances=instances,
        mode=settings.mode,
        finish_timeout=settings.finish_timeout,
        cwd=settings.cwd if settings.defer else None,
    )
    planner = Planner(
        first,
        process_masker.command(settings.command),
        lambda: placement.rank,
        has_group=lambda: placement.group is not None,
        number=run_number,
        beside=len(_still_running()),
        marks=marks,
    )
    if not placement.rank:
        run_id = config.run_id or config.outer_id
        if run_id:
            check_id(settings.root / run_id)
        if config.fork or config.attach:
            planner.plan(0)
    return planner


def _replace_deferred_tracker(settings: Settings | None, placement: Placement | None) -> Handover:
    """Ends the process's deferred tracker, and returns what a new one with these settings takes over.

    That is the old tracker's run, if the new one can have it, and otherwise only the output that no run kept.
    """
    old = next((each for each in _still_running() if each.worker.settings.defer), None)
    if old is None:
        return Handover()
    old_settings = old.worker.settings
    connection = old.worker.connection
    is_training = not old_settings.config.attach and (connection.is_used or connection.channel.starts)
    if settings and settings.config.attach and is_training:  # It goes on, and also adds to some run.
        return Handover()
    old_placement = old.worker.session.placement
    old_placement.update()
    if old_placement.wrongly_assumed_rank_zero:
        # The real rank 0 still has the tracker with the old one's number, so the new one gets that again.
        _tracker_numbers[_DEFERRED] = itertools.count(next(_tracker_numbers[_DEFERRED]) - 1)

    handover = old.finish_for_replacement()
    if settings and placement and settings.mode != "disabled" and settings.root == old_settings.root:
        if handover.pending_run and placement.rank == 0:
            return handover
        config = settings.config
        is_same_run = handover.plan and config.run_id in (None, handover.plan.run_id)
        if (
            is_same_run
            and config.attach == old_settings.config.attach
            and config.fork in (None, old_settings.config.fork)
        ):
            return handover
    if handover.pending_run:
        printed = handover.pending_run.printed
        handover.pending_run.discard()
        return Handover(printed=printed)
    return Handover(printed=handover.printed)


def _still_running() -> list[Shutdown]:
    """Returns the shutdowns of this process's trackers that have not begun to finish."""
    return [each for each in shutdowns.watched() if not each.worker.is_finishing]


def _finish_dropped_tracker(shutdown: Shutdown, process_id: int) -> None:
    """Ends a tracker that nothing refers to. The garbage collector calls it, so it must not wait."""
    if os.getpid() == process_id:
        shutdown.request(None)


def _reset_in_forked_child() -> None:
    """Makes the parent's trackers inert in a child, which has their memory but not their threads."""
    global _runs_so_far
    for tracker in list(_trackers):
        tracker.make_inert()
    _tracker_numbers.clear()
    _runs_with_outer_id.clear()
    _runs_so_far = 0
    shutdowns.forget_in_child()
    console_capture.forget_in_child()


os.register_at_fork(after_in_child=_reset_in_forked_child)
