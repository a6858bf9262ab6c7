"""Makes the coordinator for a tracker's settings."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Collection

from ranktrack._api.session import Session
from ranktrack._api.settings import Settings, masked_notes, new_run_id
from ranktrack._capture import provenance
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._coordinator.plan import RunPlan, check_id, is_fork
from ranktrack._coordinator.storage import Storage
from ranktrack._journal import lines, lookup, resume, summary
from ranktrack._journal.forking import Parent
from ranktrack._model.aggregations import MetricNames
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
        command = session.masker.command(provenance.command())
        self._launch = resume.launch_marks(os.environ, command, session.store_prefix)
        if not session.placement.rank:
            if settings.run_id:
                check_id(settings.root / settings.run_id)
            if settings.fork:
                _ = self._plan

    def make(self, outbox: Outbox, *, tentative: bool) -> Coordinator:
        session, placement, warn = self._session, self._session.placement, self._session.warn

        def open_storage() -> Storage:
            plan = self._plan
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
        )

    @functools.cached_property
    def _plan(self) -> RunPlan:
        settings = self._settings
        run_id, parent = self._run_id_and_parent()
        return RunPlan(
            root=settings.root,
            run_id=run_id or new_run_id(),
            name=settings.name,
            project=settings.project,
            tags=settings.tags,
            backends=settings.backends,
            options=settings.options,
            mode=settings.mode,
            finish_timeout=settings.finish_timeout,
            launch=self._launch,
            group=settings.group,
            notes=masked_notes(settings.notes, self._session.masker),
            parent=parent,
            param_names=self._param_names,
            is_id_given=bool(settings.run_id),
        )

    def _run_id_and_parent(self) -> tuple[str | None, Parent | None]:
        """There is no parent to copy for a fork that is being continued."""
        root, given, fork = self._settings.root, self._settings.run_id, self._settings.fork
        run_id = given or resume.restarted_run(root, self._launch)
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
