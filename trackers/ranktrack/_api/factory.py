"""`make_tracker`."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ranktrack._api import process
from ranktrack._api.placement import Placement
from ranktrack._api.recording import RecordingSession
from ranktrack._api.session import Session
from ranktrack._api.settings import Settings, resolve
from ranktrack._api.tracker import RankTracker, Tracker
from ranktrack._capture import console as console_capture
from ranktrack._capture.exits import is_interactive
from ranktrack._model.params import flatten
from ranktrack._model.records import Backend
from ranktrack._model.secrets import Masker

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_made: dict[object, Iterator[int]] = defaultdict(lambda: itertools.count(1))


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

    Raises:
        TrackerError: for a bad argument or variable, a missing SDK, or a run that cannot be written.
    """
    settings = resolve(
        backend,
        project=project,
        name=name,
        tags=tags,
        run_id=run_id,
        mode=mode,
        dir=dir,
        console=console,
        system_metrics=system_metrics,
        options=options,
    )
    disabled = settings.mode == "disabled"
    place, masker = Placement(rank, keeps_store=not disabled), Masker()
    masker.learn({**os.environ, "options": settings.options})
    flat = flatten({} if params is None else params, masker)

    # Ranks pair their trackers by this, without talking.
    kind = settings.project, str(run_id) if run_id else None
    prefix = f"ranktrack/{hashlib.sha256(repr(kind).encode()).hexdigest()[:16]}/{next(_made[kind])}"
    if settings.run_id and not run_id and (count := next(_made[settings.root, settings.run_id])) > 1:
        settings = dataclasses.replace(settings, run_id=f"{settings.run_id}-{count}")

    session = (
        Session(place, prefix, settings.run_id, masker)
        if disabled
        else _record(settings, place, prefix, masker)
    )
    _sessions.add(session)
    if flat and session.wants_files():
        session.keep({"kind": "params", "values": flat})
    tracker = RankTracker(session)
    if is_interactive() and isinstance(session, RecordingSession):
        # A cell that is run again drops its earlier tracker.
        weakref.finalize(tracker, session.begin_finish, None).atexit = False
    return tracker


def _record(settings: Settings, place: Placement, prefix: str, masker: Masker) -> RecordingSession:
    if is_interactive() and settings.run_id:
        for earlier in list(_sessions):
            same = isinstance(earlier, RecordingSession) and earlier.settings.root == settings.root
            if same and earlier.run_id == settings.run_id and not earlier.is_inert:
                earlier.finish("finished", None)
    session = RecordingSession(settings, place, prefix, masker)
    process.join(session)
    return session


def _in_forked_child() -> None:
    for session in list(_sessions):
        session.make_inert()
    _made.clear()
    process.forget_in_child()
    console_capture.forget_in_child()


os.register_at_fork(after_in_child=_in_forked_child)
