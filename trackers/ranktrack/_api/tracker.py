"""The one class behind the `Tracker` protocol. `protocol.py` documents its public members.

Each method checks its arguments, in every mode, and then hands the call on. Metrics go into the session's
buffer. A record that is quick to make goes to `Worker.send`, and any other into the worker's
record queue.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, get_args

from msgspec.structs import replace

from ranktrack._api import files
from ranktrack._api.inputs import Inputs
from ranktrack._api.protocol import FinalStatus, Tracker
from ranktrack._api.settings import checked_notes, checked_tags, start_run_config
from ranktrack._capture.exits import current_error
from ranktrack._coordinator.runs.plan import new_run_id
from ranktrack._delivery import registry
from ranktrack._journal import attached
from ranktrack._journal.layout import runs_folder
from ranktrack._model import cells as cell_rules
from ranktrack._model import params as param_rules
from ranktrack._model.aggregations import Reduce
from ranktrack._model.artifacts import LATEST, checked_aliases
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import (
    ArtifactEntry,
    Best,
    CauseEntry,
    DefinitionEntry,
    InputEntry,
    ParamsEntry,
    TextEntry,
)
from ranktrack._model.messages import NewRun, Relabel
from ranktrack._model.records import AlertLevel, TrackerError
from ranktrack._model.run_config import RunConfig
from ranktrack._model.secrets import Masker
from ranktrack._model.text import checked_key, checked_path, encodable
from ranktrack._transport.placement import Placement
from ranktrack._transport.store import ProcessGroup
from ranktrack._worker import checks
from ranktrack._worker.compiling import never_traced, skip_frames
from ranktrack._worker.record_queue import (
    QueuedAnnotation,
    QueuedHistogram,
    TableCall,
    skipped_during_capture,
)
from ranktrack._worker.records.histograms import HistogramInTransit, checked_parts
from ranktrack._worker.records.tables import CellCopier, column_names, copied_rows
from ranktrack._worker.session import Session
from ranktrack._worker.shutdown import Shutdown
from ranktrack._worker.worker import Worker

MAX_TEXT_LENGTH = 10_000_000
"""`log_text` cuts a text after this many characters."""
_INERT = "this tracker is a forked or unpickled copy, and logs nothing: call make_tracker in this process"


class RankTracker:
    """One rank's tracker. Any of the user's threads may call it, and so may a signal handler.

    It always has a session. It has no worker in disabled mode, nor if it is *inert*: a copy in a forked
    child or from a pickle, which logs nothing.
    """

    def __init__(
        self,
        session: Session,
        shutdown: Shutdown | None,
        run_id: str | None,
        run_dir: Path | None = None,
        *,
        defer: bool = False,
        root: Path | None = None,
    ) -> None:
        """`shutdown` brings the worker that it ends. `run_id` and `run_dir` count while there is none."""
        self._session = session
        self._shutdown = shutdown
        self._worker = shutdown.worker if shutdown else None
        self._run_id = run_id
        self._run_dir = run_dir
        self._inputs = Inputs(session, root or runs_folder(None))
        self._is_deferred = defer
        self._is_inert = False
        self._has_started_run = False
        skip_frames()
        if session.placement.group or session.placement.world_size == 1:
            self._log_directly()

    @property
    def rank(self) -> int:
        rank = self._session.find_rank()
        if rank is None:
            raise TrackerError(
                "the rank is not known before init_process_group: ask later, or pass rank= to make_tracker"
            )
        return rank

    @property
    def world_size(self) -> int:
        return max(self.rank + 1, self._session.placement.world_size or 1)

    @property
    def is_writer(self) -> bool:
        return not self._is_inert and self.rank == 0

    @property
    def run_id(self) -> str | None:
        if self._worker:
            self._worker.wait_for_run()
            self._run_id, _ = self._worker.known_run()
        elif self._run_id is None and self._session.find_rank() == 0:
            self._run_id = new_run_id()
        # `all_reduce` spreads rank 0's id. For a deferred tracker, that may be the id of an earlier run.
        from_all_reduce = self._session.all_reduce.run_id
        if self._is_deferred:
            return self._run_id or from_all_reduce
        return from_all_reduce or self._run_id

    @property
    def run_dir(self) -> Path | None:
        if self._worker:
            self._worker.wait_for_run()
            _, self._run_dir = self._worker.known_run()
        return self._run_dir and attached.run_of(self._run_dir)

    @property
    def urls(self) -> dict[str, str]:
        return self._worker.urls() if self._worker else {}

    @never_traced
    def log_metrics(
        self, values: Mapping[str, Any], step: int | None = None, *, weight: Any = 1, reduce: Reduce = "mean"
    ) -> None:
        # This runs only until there is a group. It looks for one itself, since a group may come and go
        # between two ticks of the worker.
        self._session.placement.update()
        if self._session.placement.group:
            self._log_directly()
        self._session.intake.buffer.log(values, step, weight=weight, reduce=reduce)

    def _log_directly(self) -> None:
        """Shadows `log_metrics` with the buffer's own method, which saves a call on the hot path."""
        vars(self)["log_metrics"] = self._session.intake.buffer.log

    def end_points(self) -> None:
        if self._worker:
            self._worker.end_points()

    def rewind(self, step: int) -> None:
        step = checks.checked_step(step, "rewind")
        worker = self._accepting_worker(any_rank=True)
        if worker:
            worker.rewind(step)

    def all_reduce(self, *, timeout: float = 600) -> dict[str, float]:
        if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout < 0:
            raise TrackerError(f"timeout={timeout!r} must be a number of seconds")
        if self._is_inert:
            self._session.warn(_INERT)
            return {}
        self._session.placement.stop_waiting_for_group()
        announce_round = self._worker.start_round if self._worker else lambda: None
        return self._session.all_reduce(timeout, self.run_id, announce_round)

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self._session.phases.time(name)

    def check_same(self, key: str, value: Any, step: int) -> None:
        self._session.consistency.check_same(key, value, step)

    def log_params(self, params: object, *, any_rank: bool = False) -> None:
        values = param_rules.flatten(params, self._session.masker)
        self._session.consistency.add_params(values)
        worker = self._accepting_worker(any_rank=any_rank)
        if worker and values:
            worker.send(ParamsEntry(values, time.time()), any_rank=any_rank)

    @never_traced
    def log_table(self, key: str, rows: Any, step: int | None = None) -> None:
        key = checked_key(key, "table key")
        step = checks.optional_step(step, key)
        cells = CellCopier(f"the table {key!r}")
        copied = copied_rows(rows, key, cells)
        call = TableCall(key, step, column_names(copied, key), cells, time.time())
        worker = self._accepting_worker(any_rank=True)
        if not worker:
            return
        if not worker.records.wait_for_room(len(copied), f"rows of {key!r}"):
            copied = []  # The call is still sent, since its step counts.
        with skipped_during_capture(key, self._session.warn):
            if copied:
                cells.start()
            worker.records.add_rows(call.slices(copied))

    @never_traced
    def log_histogram(self, key: str, values: Any, step: int | None = None) -> None:
        key = checked_key(key, "histogram key")
        step = checks.optional_step(step, key)
        parts = checked_parts(values, key)
        worker = self._accepting_worker(any_rank=True)
        if not worker:
            return
        if not worker.records.wait_for_room(1, f"histograms of {key!r}", is_histogram=True):
            parts = []  # The call is still sent, since its step counts.
        with skipped_during_capture(key, self._session.warn):
            histogram = HistogramInTransit(parts)
            worker.records.add(QueuedHistogram(key, step, histogram, size=histogram.size))

    def define_metric(self, pattern: str, *, x: str | None = None, best: Best | None = None) -> None:
        pattern = checked_key(pattern, "metric pattern")
        if x is not None:
            x = checked_key(x, f"key for the x axis of {pattern!r}")
        if best not in (None, "min", "max"):
            raise TrackerError(f"best={best!r} for {pattern!r} is not known: choose from min, max")
        worker = self._accepting_worker(any_rank=True)
        if worker and (x or best):
            worker.send(DefinitionEntry(pattern, x, best, time.time()))

    def annotate(
        self,
        *,
        tags: str | Iterable[str] = (),
        notes: str | None = None,
        summary: Mapping[str, Any] | None = None,
    ) -> None:
        tags = checked_tags(tags, "tags")
        notes = checked_notes(notes, "notes")
        if not isinstance(summary, Mapping | None):
            raise TrackerError(
                f"summary must be a mapping such as {{'score': 1}}, not {type(summary).__name__}"
            )
        cells = CellCopier("the summary")
        values = {
            checked_key(name, "summary key"): cells.copy(value, name)
            for name, value in checks.flatten(summary or {}).items()
        }
        worker = self._accepting_worker(any_rank=True)
        if worker:
            with skipped_during_capture("the summary", self._session.warn):
                cells.start()
                worker.records.add(QueuedAnnotation(tags, notes, values, cells, size=cell_rules.size(values)))

    def log_artifact(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        copy: bool = True,
        any_rank: bool = False,
        step: int | None = None,
        aliases: str | Iterable[str] = (),
        about: dict[str, Any] | None = None,  # This is only for the W&B tap.
    ) -> None:
        step = checks.optional_step(step, "log_artifact")
        aliases = tuple(map(self._session.masker.text, checked_aliases(aliases)))
        if copy:
            source, name = files.checked_artifact(path, name, self._session.masker)
            worker = self._accepting_worker(any_rank=any_rank)
            if worker:
                entry = ArtifactEntry(name, "", time.time(), step, aliases, about=about or {})
                files.store_artifact(worker, source, entry, any_rank=any_rank)
        else:
            reference = files.checked_reference(path, name, self._session.masker)
            worker = self._accepting_worker(any_rank=True)
            if worker:
                worker.send(replace(reference, step=step, aliases=aliases, about=about or {}))

    def use_artifact(self, run: str | os.PathLike[str], name: str, version: str = LATEST) -> Path | str:
        worker = self._accepting_worker(any_rank=True)
        if worker:  # The artifact may be one that this rank has only just logged.
            worker.wait_for_confirmation()
        found = self._inputs.fetch(run, name, version, worker.known_run()[1] if worker else None)
        if worker:
            worker.send(InputEntry(found.run_id, found.name, found.label, time.time()))
        return found.location

    def log_image(
        self, key: str, image: Any, step: int | None = None, *, caption: Any = None, any_rank: bool = False
    ) -> None:
        key = checked_key(key, "image key")
        step = checks.optional_step(step, key)
        worker = self._accepting_worker(any_rank=any_rank)
        if worker:
            files.store_images(worker, key, image, step, caption, any_rank=any_rank)

    def log_media(
        self,
        key: str,
        path: str | os.PathLike[str],
        step: int | None = None,
        *,
        caption: str | None = None,
        any_rank: bool = False,
    ) -> None:
        key = checked_key(key, "media key")
        step = checks.optional_step(step, key)
        source = files.checked_media(path, key)
        worker = self._accepting_worker(any_rank=any_rank)
        if worker:
            files.store_media(worker, key, source, step, caption, any_rank=any_rank)

    def log_text(
        self, name: str, text: str, *, any_rank: bool = False, alert: AlertLevel | None = None
    ) -> None:
        name = checked_path(name, "text name")
        if alert not in (None, *get_args(AlertLevel)):
            raise TrackerError(f"alert={alert!r} is not known: choose from info, warn, error")
        if not isinstance(text, str):
            raise TrackerError(f"the text {name!r} must be a string, not {type(text).__name__}")
        worker = self._accepting_worker(any_rank=any_rank)
        if worker:
            text = encodable(self._session.masker.text(text, MAX_TEXT_LENGTH))
            worker.send(TextEntry(name, text, time.time(), alert), any_rank=any_rank)

    def _accepting_worker(self, *, any_rank: bool) -> Worker | None:
        """Returns the worker, if a record that this rank logs now counts. It warns if it is too late."""
        if self._is_inert:
            self._session.warn(_INERT)
        if self._worker and self._worker.accepts(any_rank=any_rank):
            return self._worker
        return None

    def start_run(
        self,
        backend: str | Sequence[str] | None = None,
        *,
        project: str | None = None,
        name: str | None = None,
        tags: str | Iterable[str] | None = None,
        group: str | None = None,
        notes: str | None = None,
        run_id: str | None = None,
        fork: str | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        previous: FinalStatus = "finished",
        attach: str | os.PathLike[str] | None = None,
        role: str | None = None,
    ) -> None:
        _check_status(previous, "previous")
        config = start_run_config(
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
            options=options,
        )
        self.start(config, previous)

    def wait_until_known(self) -> None:
        """Waits briefly until the other ranks can miss this one. It is for a group that has just formed."""
        if self._worker:
            self._worker.wait_until_known()

    def flush(self) -> None:
        if not self._is_inert:
            self._session.placement.stop_waiting_for_group()
        if self._worker:
            self._session.phases.collect(wait=0)
            self._worker.flush()

    def finish(self, status: FinalStatus | None = None) -> None:
        if status is not None:
            _check_status(status, "status")
        self._finish(status, current_error(), may_be_old=True)

    def __enter__(self) -> Tracker:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._finish(None, error, may_be_old=False)

    def _finish(self, status: FinalStatus | None, error: BaseException | None, *, may_be_old: bool) -> None:
        if self._shutdown:
            self._shutdown.finish(status, error, may_be_old=may_be_old)
        elif not self._is_inert:
            self._session.release()

    def __reduce__(self) -> tuple[Any, ...]:
        placement = self._session.placement
        return inert_copy, (placement.rank, placement.world_size, self.run_id, self.run_dir)

    def make_inert(self) -> None:
        """Turns this tracker into a copy that logs nothing. It keeps only the rank and the run's id."""
        if self._worker:
            self._run_id, self._run_dir = self._worker.known_run()
        self._is_inert = True
        self._worker = None
        self._shutdown = None
        self._session.make_inert(_INERT)

    # The rest is not in the protocol. It is for the launcher, which knows more than a program can say.

    def start(self, config: RunConfig, previous: FinalStatus) -> None:
        """Does the work of `start_run`. The config may also hold params, and an id from outside."""
        if not (self._is_deferred or self._is_inert):
            raise TrackerError("this tracker has its run already: for start_run, make it with defer=True")
        if self._worker and self._worker.settings.mode == "online":
            for backend in config.backends or ():
                registry.require_sdk(backend)
        failure = None
        if previous != "finished":
            text = f"the program called start_run(previous={previous!r})"
            failure = CauseEntry(previous, text, time.time())
        worker = self._accepting_worker(any_rank=True)
        if worker:
            worker.start_run(NewRun(config, failure))
        elif not (self._worker or self._is_inert):  # In disabled mode, only the run's id changes.
            if config.run_id or self._has_started_run:
                self._run_id = config.run_id
            self._has_started_run = True

    def look_up(self, config: RunConfig, up_to_step: int | None) -> EarlierRun | None:
        """Returns what the run that `start(config)` would give holds from before, if anything."""
        return self._worker.look_up(config, up_to_step) if self._worker else None

    def relabel(self, name: str | None, tags: Iterable[str] | None) -> None:
        """Gives the run another name, or other tags in place of all that it has."""
        config = start_run_config(name=name, tags=tags)
        worker = self._accepting_worker(any_rank=True)
        if worker:
            worker.send(Relabel(config.name, None if tags is None else config.tags))

    def ignore_failures_after(self, moment: float) -> None:
        """Lets this rank end well despite any failure or signal after `moment`. With infinity, all count."""
        if self._shutdown:
            self._shutdown.ignores_causes_after = moment


def _check_status(status: object, argument: str) -> None:
    if status not in get_args(FinalStatus):
        raise TrackerError(f"{argument}={status!r} is not known: choose from finished, failed, killed")


def inert_copy(rank: int | None, world_size: int | None, run_id: str | None, run_dir: Path | None) -> Tracker:
    """Makes what an unpickled tracker becomes. Stored pickles name this function, so it must stay here."""
    placement = Placement(None, group=ProcessGroup(rank or 0, world_size or 1, None))
    session = Session(placement, "", Masker(), may_start_threads=False)
    tracker = RankTracker(session, None, run_id, run_dir)
    tracker.make_inert()
    return tracker
