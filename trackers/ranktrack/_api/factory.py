"""`make_tracker`."""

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
from typing import Any

from msgspec.structs import replace

from ranktrack._api.protocol import Tracker
from ranktrack._api.recording import Handover, Recording
from ranktrack._api.settings import masked, resolve_settings
from ranktrack._api.tracker import RankTracker
from ranktrack._capture import console as console_capture
from ranktrack._capture.exits import is_interactive
from ranktrack._coordinator.runs.plan import Planner, RunPlan, check_id, new_run_id
from ranktrack._model.backend import Backend
from ranktrack._model.entries import ConsoleEntry, ParamsEntry
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import process_masker
from ranktrack._transport.placement import Placement
from ranktrack._transport.store import ProcessGroup
from ranktrack._worker import shutdown
from ranktrack._worker.session import Session
from ranktrack._worker.settings import Settings

_DEFERRED = "deferred"
_trackers: weakref.WeakSet[RankTracker] = weakref.WeakSet()
_recordings: weakref.WeakSet[Recording] = weakref.WeakSet()
_counters: dict[object, Iterator[int]] = defaultdict(lambda: itertools.count(1))  # of trackers made so far
_counts: Counter[object] = Counter()  # of the runs so far: of all, and of those with each id from outside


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
    defer: bool = False,
    before_finish: Callable[[], object] | None = None,
) -> Tracker:
    """Start tracking. Call it alike on every rank; only global rank 0 opens a run and its backends.

    An argument left out is read from its variable, such as RANKTRACK_BACKEND.

    Args:
        backend: "comet", "wandb", "mlflow", "tensorboard", a plugin's name, a `Backend`, or several.
            The default, "local", keeps only the run folder.
        params: Hyperparameters, as for `Tracker.log_params`.
        run_id: One that exists continues that run.
        mode: "online", "offline" (for a later `ranktrack sync`) or "disabled". Of this and
            RANKTRACK_MODE the stricter wins.
        dir: Holds one folder per run; by default ./runs.
        rank: The global rank, for launchers that tell nobody else.
        console: "python", "native" (also C output and subprocesses) or "off".
        options: Passed to each SDK, as in {"wandb": {"entity": "lab"}}.
        group: Shared by runs that belong together, such as the seeds of one experiment.
        notes: Free text about the run.
        fork: "RUN@STEP" starts a new run with that run's params, and its history up to that step.
            RUN is an id, the beginning of one, a name or a folder.
        diagnose: Whether to look for ranks that hang, lag or diverge. It is on by default.
        defer: Record from now on, but let `Tracker.start_run` name the run later, from any rank.
            The next `make_tracker` in the process takes this tracker's place.
        before_finish: Called once, on any thread, as the tracker ends by `finish`, an exit or a signal.
            It can still log what your code has held back.

    Raises:
        TrackerError: for a bad argument or variable, a missing SDK, or a run that cannot be written
            or forked.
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
        mode=mode,
        dir=dir,
        console=console,
        system_metrics=system_metrics,
        diagnose=diagnose,
        options=options,
    )
    settings = dataclasses.replace(settings, defer=defer, before_finish=before_finish)
    return open_tracker(settings, params, Placement(rank, keeps_store=settings.mode != "disabled"))


def open_tracker(settings: Settings, params: object, placement: Placement) -> RankTracker:
    """Makes the tracker that takes the place of the process's deferred one, if there is any."""
    if settings.mode == "disabled":
        placement.release()
    process_masker.learn({**os.environ, "command": sys.argv})
    settings = dataclasses.replace(settings, config=masked(settings.config, params))
    # Ranks pair their trackers by this, without talking.
    pairing = _DEFERRED if settings.defer else (settings.config.project, settings.config.run_id)
    handover = _take_over(settings, placement)
    prefix = f"ranktrack/{hashlib.sha256(repr(pairing).encode()).hexdigest()[:16]}/{next(_counters[pairing])}"
    return _open(settings, placement, prefix, handover)


def drop_deferred_tracker() -> Sequence[ConsoleEntry]:
    """Ends the process's deferred tracker. An unused one leaves no run, and its output is returned."""
    return _take_over(None, None).printed


def why_run_cannot_open(root: str) -> str:
    """Why the run that the variables ask for cannot be continued or forked. It is empty if it can."""
    try:
        _planner(resolve_settings(dir=root), Placement(0), None, 0)
    except TrackerError as error:
        return str(error)
    return ""


def open_separate_tracker(settings: Settings) -> RankTracker:
    """Makes a tracker whose run is this process's alone. It leaves a deferred tracker where it is."""
    return _open(settings, Placement(None, group=ProcessGroup(0, 1, None)), "", Handover())


def _open(settings: Settings, placement: Placement, prefix: str, handover: Handover) -> RankTracker:
    config = settings.config
    disabled = settings.mode == "disabled"
    number = _counts["runs"]
    run_id = config.run_id or config.outer_id
    if not settings.defer:
        _counts["runs"] += 1
    if config.outer_id and not settings.defer:
        _counts[settings.root, config.outer_id] += 1
        count = _counts[settings.root, config.outer_id]
        run_id = run_id if count == 1 else f"{run_id}-{count}"

    session = Session(placement, prefix, process_masker, may_start_threads=not disabled)
    recording = None if disabled else _record(settings, session, handover, run_id, number)
    session.claims.add_params(config.params)
    if config.params and recording and recording.accepts():
        recording.log(ParamsEntry(config.params, time.time()))
    if recording and settings.console != "off":
        for entry in handover.printed:
            recording.log(entry, any_rank=True)
    tracker = RankTracker(session, recording, run_id, defer=settings.defer)
    _trackers.add(tracker)
    if recording and is_interactive():  # a cell that is run again drops its earlier tracker
        weakref.finalize(tracker, _finish_dropped, recording, os.getpid()).atexit = False
    return tracker


def _take_over(settings: Settings | None, placement: Placement | None) -> Handover:
    """Ends the process's deferred tracker. The new one, if any, continues its run or gets its output."""
    old = next((each for each in _open_recordings() if each.settings.defer), None)
    if old is None:
        return Handover()
    if old.wrongly_assumed_rank_zero:  # the real rank 0 still has the tracker with that number
        _counters[_DEFERRED] = itertools.count(next(_counters[_DEFERRED]) - 1)
    handover = old.hand_over()
    if settings and placement and settings.mode != "disabled" and settings.root == old.settings.root:
        config = settings.config
        if handover.pending and placement.rank == 0:
            return handover
        is_same = handover.plan and config.run_id in (None, handover.plan.run_id)
        if is_same and config.fork in (None, old.settings.config.fork):
            return handover
    if handover.pending:
        printed = handover.pending.printed
        handover.pending.discard()
        return Handover(printed=printed)
    return Handover(printed=handover.printed)


def _open_recordings() -> list[Recording]:
    return [recording for recording in list(_recordings) if not recording.worker.is_finishing]


def _record(
    settings: Settings, session: Session, handover: Handover, run_id: str | None, number: int
) -> Recording:
    if is_interactive() and settings.config.run_id:
        for earlier in list(_recordings):
            if earlier.settings.root == settings.root and earlier.known_run()[0] == settings.config.run_id:
                earlier.finish("finished", None)
    try:
        planner = _planner(settings, session.placement, handover.plan, number)
        recording = Recording(settings, session, planner, run_id, handover.pending)
    except BaseException:
        if handover.pending:
            handover.pending.discard()
        raise
    _recordings.add(recording)
    return recording


def _planner(settings: Settings, placement: Placement, continued: RunPlan | None, number: int) -> Planner:
    """If the process may be rank 0, a run that cannot be forked or continued raises at once."""
    config = settings.config
    marks = None
    if continued:
        backends = list(dict.fromkeys([*(continued.config.backends or ()), *(config.backends or ())]))
        config = replace(config, backends=backends, options=continued.config.options | config.options)
    if continued and continued.is_named:
        config = replace(config, run_id=continued.run_id)
        marks = continued.marks
    first = RunPlan(
        root=settings.root,
        run_id=continued.run_id if continued else new_run_id(),
        config=config,
        instances={**(continued.instances if continued else {}), **settings.instances},
        mode=settings.mode,
        finish_timeout=settings.finish_timeout,
        cwd=settings.cwd if settings.defer else None,
    )
    planner = Planner(
        first,
        process_masker.command(settings.command),
        lambda: placement.rank,
        has_group=lambda: placement.group is not None,
        number=number,
        beside=len(_open_recordings()),
        marks=marks,
    )
    if not placement.rank:
        run_id = config.run_id or config.outer_id
        if run_id:
            check_id(settings.root / run_id)
        if config.fork:
            planner.plan(0)
    return planner


def _finish_dropped(recording: Recording, process_id: int) -> None:
    if os.getpid() == process_id:
        recording.worker.begin_finish(None)


def _in_forked_child() -> None:
    for tracker in list(_trackers):
        tracker.make_inert()
    _recordings.clear()
    _counters.clear()
    _counts.clear()
    shutdown.forget_in_child()
    console_capture.forget_in_child()


os.register_at_fork(after_in_child=_in_forked_child)
