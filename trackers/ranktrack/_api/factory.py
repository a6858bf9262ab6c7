"""`make_tracker`."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import os
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ranktrack._api import process
from ranktrack._api.placement import Placement
from ranktrack._api.protocol import Tracker
from ranktrack._api.recording import Recording
from ranktrack._api.session import Session
from ranktrack._api.settings import Settings, resolve
from ranktrack._api.tracker import RankTracker
from ranktrack._capture import console as console_capture
from ranktrack._capture.exits import is_interactive
from ranktrack._model.entries import ConsoleEntry, ParamsEntry
from ranktrack._model.params import flatten
from ranktrack._model.records import Backend
from ranktrack._model.secrets import process_masker

_DEFERRED = "deferred"
_trackers: weakref.WeakSet[RankTracker] = weakref.WeakSet()
_recordings: weakref.WeakSet[Recording] = weakref.WeakSet()
_counters: dict[object, Iterator[int]] = defaultdict(lambda: itertools.count(1))  # of trackers made so far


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
    settings = resolve(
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
    disabled = settings.mode == "disabled"
    placement, masker = Placement(rank, keeps_store=not disabled), process_masker
    masker.learn({**os.environ, "options": settings.options, "command": sys.argv})
    flat = flatten({} if params is None else params, masker)
    settings = dataclasses.replace(
        settings,
        name=settings.name and masker.text(settings.name),
        group=settings.group and masker.text(settings.group),
        tags=list(dict.fromkeys(map(masker.text, settings.tags))),
        defer=defer,
        before_finish=before_finish,
    )
    is_from_variable = settings.run_id and not (run_id or defer)
    if is_from_variable and (count := next(_counters[settings.root, settings.run_id])) > 1:
        settings = dataclasses.replace(settings, run_id=f"{settings.run_id}-{count}")
    settings, printed = _take_over(settings)

    # Ranks pair their trackers by this, without talking.
    pairing = _DEFERRED if defer else (settings.project, str(run_id) if run_id else None)
    prefix = f"ranktrack/{hashlib.sha256(repr(pairing).encode()).hexdigest()[:16]}/{next(_counters[pairing])}"

    session = Session(placement, prefix, masker, may_start_threads=not disabled)
    recording = None if disabled else _record(settings, session, flat)
    session.claims.add_params(flat)
    if flat and recording and recording.accepts():
        recording.log(ParamsEntry(flat, time.time()))
    if recording and settings.console != "off":
        for entry in printed:
            recording.log(entry, any_rank=True)
    tracker = RankTracker(session, recording, settings.run_id, defer=defer)
    _trackers.add(tracker)
    if recording and is_interactive():  # a cell that is run again drops its earlier tracker
        weakref.finalize(tracker, _finish_dropped, recording, os.getpid()).atexit = False
    return tracker


def _take_over(settings: Settings) -> tuple[Settings, list[ConsoleEntry]]:
    """Ends the process's deferred tracker. The new one continues its run, or gets what it has captured."""
    for old in list(_recordings):
        if old.settings.defer and not old.worker.is_finishing:
            if old.wrongly_assumed_rank_zero:  # the real rank 0 still has the tracker with that number
                _counters[_DEFERRED] = itertools.count(next(_counters[_DEFERRED]) - 1)
            plan, printed = old.hand_over()
            is_same = plan and plan.root == settings.root and settings.run_id in (None, plan.run_id)
            if plan and is_same and settings.fork in (None, old.settings.fork):
                settings = dataclasses.replace(
                    settings,
                    run_id=plan.run_id,
                    launch=plan.launch,
                    backends={**plan.backends, **settings.backends},
                    options={**plan.options, **settings.options},
                )
            return settings, printed
    return settings, []


def _record(settings: Settings, session: Session, param_names: Collection[str]) -> Recording:
    if is_interactive() and settings.run_id:
        for earlier in list(_recordings):
            if earlier.settings.root == settings.root and earlier.known_run()[0] == settings.run_id:
                earlier.finish("finished", None)
    recording = Recording(settings, session, param_names)
    _recordings.add(recording)
    return recording


def _finish_dropped(recording: Recording, process_id: int) -> None:
    if os.getpid() == process_id:
        recording.worker.begin_finish(None)


def _in_forked_child() -> None:
    for tracker in list(_trackers):
        tracker.make_inert()
    _recordings.clear()
    _counters.clear()
    process.forget_in_child()
    console_capture.forget_in_child()


os.register_at_fork(after_in_child=_in_forked_child)
