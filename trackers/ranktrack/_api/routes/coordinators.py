"""Makes the coordinator for a tracker's settings."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ranktrack._api.labels import labelled
from ranktrack._api.session import Session
from ranktrack._api.settings import Settings, masked_notes, new_run_id
from ranktrack._capture import provenance
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._coordinator.draft import Draft
from ranktrack._coordinator.plan import RunPlan, check_id, is_fork
from ranktrack._coordinator.storage import Storage
from ranktrack._journal import lines, lookup, resume, summary
from ranktrack._journal.forking import Parent
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.messages import NewRun
from ranktrack._model.records import TrackerError
from ranktrack._runtime import Deadline
from ranktrack._transport.outbox import Outbox


class Coordinators:
    """A tentative run and the real one after it get the same id, unless that is a fork.

    If the process may be rank 0, a run that cannot be forked or continued raises `TrackerError` at once.
    """

    def __init__(
        self, settings: Settings, session: Session, deadline: Deadline, param_names: Collection[str]
    ) -> None:
        self._param_names = param_names
        self._settings, self._session, self._deadline = settings, session, deadline
        self._command = session.masker.command(provenance.command())
        self._cwd = Path.cwd() if settings.defer else None
        self._new_ids = defaultdict[int, str](new_run_id)  # by the run's index
        if not session.placement.rank:
            if settings.run_id:
                check_id(settings.root / settings.run_id)
            if settings.fork:
                _ = self._first_plan

    def make(self, outbox: Outbox, *, tentative: bool) -> Coordinator:
        session, placement, warn = self._session, self._session.placement, self._session.warn

        is_deferred = self._settings.defer and not tentative

        def open_storage() -> Storage:
            if is_deferred:
                return self._open_deferred(0, None, is_draft=True)
            plan = self._first_plan
            if tentative and self._settings.fork:  # it lacks the history, so no restart may continue it
                plan = dataclasses.replace(plan, run_id=new_run_id(), launch={}, parent=None)
            return Storage(plan, placement.world_size or 1, session.masker, warn, tentative=tentative)

        return Coordinator(
            open_storage,
            outbox,
            lambda: 1 if tentative else placement.world_size,
            MetricNames(lambda text: None) if tentative else session.names,
            self._deadline,
            warn,
            session.intake.wake,
            diagnose=self._settings.diagnose and not tentative,
            open_run=self._open_deferred if is_deferred else None,
        )

    def _open_deferred(self, index: int, labels: NewRun | None, *, is_draft: bool) -> Storage:
        session, settings = self._session, self._settings
        if index:
            settings = dataclasses.replace(settings, run_id=None, fork=None, launch=None)
        settings = labelled(settings, labels) if labels else settings
        kind, world_size = Draft if is_draft else Storage, session.placement.world_size or 1
        try:
            return kind(self._plan(settings, index), world_size, session.masker, session.warn)
        except TrackerError as error:
            if is_draft:
                raise
            session.warn(f"{error}. Training goes on in a new run")
        plan = self._plan(dataclasses.replace(settings, run_id=new_run_id(), fork=None), index)
        return Storage(plan, world_size, session.masker, session.warn)

    @functools.cached_property
    def _first_plan(self) -> RunPlan:
        return self._plan(self._settings, 0)

    def _plan(self, settings: Settings, index: int) -> RunPlan:
        tracker = self._session.store_prefix + (f"/{index}" if index else "")
        launch = settings.launch or resume.launch_marks(os.environ, self._command, tracker)
        run_id, parent = _run_id_and_parent(settings, launch)
        return RunPlan(
            root=settings.root,
            run_id=run_id or self._new_ids[index],
            name=settings.name,
            project=settings.project,
            tags=settings.tags,
            backends=settings.backends,
            options=settings.options,
            mode=settings.mode,
            finish_timeout=settings.finish_timeout,
            launch=launch,
            group=settings.group,
            notes=masked_notes(settings.notes, self._session.masker),
            parent=parent,
            param_names=self._param_names,
            is_id_given=bool(settings.run_id),
            cwd=self._cwd,
        )


def _run_id_and_parent(settings: Settings, launch: Mapping[str, Any]) -> tuple[str | None, Parent | None]:
    """There is no parent to copy for a fork that is being continued."""
    root, given, fork = settings.root, settings.run_id, settings.fork
    run_id = given or resume.restarted_run(root, launch)
    if fork is None:
        return run_id, None
    if run_id and (root / run_id / lines.JOURNAL).is_file():
        if is_fork(summary.load(root / run_id), fork, root):
            return run_id, None
        if given:
            raise TrackerError(
                f"the run {given} exists, and is no fork of {fork}: give the fork another run_id or "
                "none, or leave out fork= and RANKTRACK_FORK to continue that run"
            )
    try:
        return given, Parent(lookup.find(fork.run, root), fork.step)
    except TrackerError as error:
        raise TrackerError(f"cannot fork {fork}: {error}") from None
