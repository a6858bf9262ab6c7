"""Makes the coordinator for a tracker's settings."""

from __future__ import annotations

import functools
import os

from ranktrack._api.session import Session
from ranktrack._api.settings import Settings, masked_notes, new_run_id
from ranktrack._capture import provenance
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._coordinator.storage import RunPlan, Storage
from ranktrack._journal import resume
from ranktrack._model.aggregations import MetricNames
from ranktrack._runtime import Deadline
from ranktrack._transport.outbox import Outbox


class Coordinators:
    """A tentative run and the real one after it get the same id."""

    def __init__(self, settings: Settings, session: Session, deadline: Deadline) -> None:
        self._settings, self._session, self._deadline = settings, session, deadline
        command = session.masker.command(provenance.command())
        self._launch = resume.launch_marks(os.environ, command, session.store_prefix)

    def make(self, outbox: Outbox, *, tentative: bool) -> Coordinator:
        session, placement, warn = self._session, self._session.placement, self._session.warn
        return Coordinator(
            lambda: Storage(self._plan, placement.world_size or 1, session.masker, warn, tentative=tentative),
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
        return RunPlan(
            root=settings.root,
            run_id=settings.run_id or resume.restarted_run(settings.root, self._launch) or new_run_id(),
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
        )
