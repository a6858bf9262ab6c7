"""The one class behind the `Tracker` protocol. It checks what it is given, in every mode."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, get_args

from ranktrack._api import files, results
from ranktrack._api.protocol import FinalStatus, Tracker
from ranktrack._api.recording import Recording
from ranktrack._api.settings import start_run_config
from ranktrack._capture.exits import current_error
from ranktrack._coordinator.runs.plan import new_run_id
from ranktrack._delivery import registry
from ranktrack._model import params as param_rules
from ranktrack._model.aggregations import Reduce
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import Best, CauseEntry, ParamsEntry, TextEntry
from ranktrack._model.messages import NewRun, Relabel
from ranktrack._model.records import AlertLevel, TrackerError
from ranktrack._model.run_config import RunConfig
from ranktrack._model.secrets import Masker
from ranktrack._model.text import checked_path, encodable
from ranktrack._transport.placement import Placement
from ranktrack._transport.store import ProcessGroup
from ranktrack._worker import checks
from ranktrack._worker.compiling import never_traced, skip_frames
from ranktrack._worker.session import Session

MAX_TEXT_LENGTH = 10_000_000
_INERT = "this tracker is a forked or unpickled copy, and logs nothing: call make_tracker in this process"


class RankTracker:
    """There is no `recording` in disabled mode, nor in a copy. Any of the user's threads may call it."""

    def __init__(
        self,
        session: Session,
        recording: Recording | None,
        run_id: str | None,
        run_dir: Path | None = None,
        *,
        defer: bool = False,
    ) -> None:
        self._session = session
        self._recording = recording
        self._is_deferred = defer
        self._run_id = run_id
        self._run_dir = run_dir
        self._is_inert = self._has_started = False
        skip_frames()
        if session.placement.group or session.placement.world_size == 1:
            self._log_directly()

    def make_inert(self) -> None:
        """For a forked or unpickled copy."""
        if self._recording:
            self._run_id, self._run_dir = self._recording.known_run()
        self._is_inert = True
        self._recording = None
        self._session.make_inert(_INERT)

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
        if self._recording:
            self._recording.wait_for_run()
            self._run_id, _ = self._recording.known_run()
        elif self._run_id is None and self._session.find_rank() == 0:
            self._run_id = new_run_id()
        shared = self._session.all_reduce.run_id  # for a deferred tracker, it may be an earlier run's
        return (self._run_id or shared) if self._is_deferred else (shared or self._run_id)

    @property
    def run_dir(self) -> Path | None:
        if self._recording:
            self._recording.wait_for_run()
            _, self._run_dir = self._recording.known_run()
        return self._run_dir

    @property
    def urls(self) -> dict[str, str]:
        return self._recording.urls() if self._recording else {}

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
            options=options,
        )
        self.start(config, previous)

    def start(self, config: RunConfig, previous: FinalStatus) -> None:
        """`start_run`, for the launcher, which knows more of a run than the public arguments say."""
        if not (self._is_deferred or self._is_inert):
            raise TrackerError("this tracker has its run already: for start_run, make it with defer=True")
        if self._recording and self._recording.settings.mode == "online":
            for wanted in config.backends or ():
                registry.require_sdk(wanted)
        failure = None
        if previous != "finished":
            failure = CauseEntry(
                previous, f"the program called start_run(previous={previous!r})", time.time()
            )
        recording = self._accepting(any_rank=True)
        if recording:
            recording.start_run(NewRun(config, failure))
        elif not (self._recording or self._is_inert):
            self._run_id = config.run_id or (None if self._has_started else self._run_id)
            self._has_started = True

    def look_up(self, config: RunConfig, up_to_step: int | None) -> EarlierRun | None:
        """For the launcher: what the run that `start` would give now holds from before."""
        return self._recording.look_up(config, up_to_step) if self._recording else None

    def keep_status(self, since: float | None) -> None:
        if self._recording:
            self._recording._watch.keeps_status_since = math.inf if since is None else since

    def relabel(self, name: str | None, tags: Iterable[str] | None) -> None:
        """For the launcher: gives the run another name, or other tags in place of all that it has."""
        config = start_run_config(name=name, tags=tags)
        recording = self._accepting(any_rank=True)
        if recording:
            recording.worker.send(Relabel(config.name, None if tags is None else config.tags))

    @never_traced
    def log_metrics(
        self, values: Mapping[str, Any], step: int | None = None, *, weight: Any = 1, reduce: Reduce = "mean"
    ) -> None:
        # Only until there is a group: one may come and go between two turns of the worker.
        self._session.placement.update()
        if self._session.placement.group:
            self._log_directly()
        self._session.intake.buffer.log(values, step, weight=weight, reduce=reduce)

    def end_points(self) -> None:
        if self._recording:
            self._recording.worker.end_points()

    def rewind(self, step: int) -> None:
        step = checks.checked_step(step, "rewind")
        recording = self._accepting(any_rank=True)
        if recording:
            recording.worker.rewind(step)

    def all_reduce(self, *, timeout: float = 600) -> dict[str, float]:
        if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout < 0:
            raise TrackerError(f"timeout={timeout!r} must be a number of seconds")
        if self._is_inert:
            self._session.warn(_INERT)
            return {}
        self._session.placement.stop_waiting_for_group()
        on_new_round = self._recording.worker.start_round if self._recording else lambda: None
        return self._session.all_reduce(timeout, self.run_id, on_new_round)

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self._session.phases.time(name)

    def check_same(self, key: str, value: Any, step: int) -> None:
        self._session.claims.check_same(key, value, step)

    def log_params(self, params: object, *, any_rank: bool = False) -> None:
        values = param_rules.flatten(params, self._session.masker)
        self._session.claims.add_params(values)
        recording = self._accepting(any_rank=any_rank)
        if recording and values:
            recording.log(ParamsEntry(values, time.time()), any_rank=any_rank)

    @never_traced
    def log_table(self, key: str, rows: Any, step: int | None = None) -> None:
        results.log_table(self._accepting, self._session.masker, key, rows, step)

    @never_traced
    def log_histogram(self, key: str, values: Any, step: int | None = None) -> None:
        results.log_histogram(self._accepting, key, values, step)

    def define_metric(self, pattern: str, *, x: str | None = None, best: Best | None = None) -> None:
        results.define_metric(self._accepting, pattern, x, best)

    def annotate(
        self,
        *,
        tags: str | Iterable[str] = (),
        notes: str | None = None,
        summary: Mapping[str, Any] | None = None,
    ) -> None:
        results.annotate(self._accepting, self._session.masker, tags, notes, summary)

    def log_artifact(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        copy: bool = True,
        any_rank: bool = False,
    ) -> None:
        if copy:
            files.log_artifact(self._accepting, self._session, path, name, any_rank)
        else:
            files.log_reference(self._accepting, self._session.masker, path, name)

    def log_image(
        self, key: str, image: Any, step: int | None = None, *, caption: Any = None, any_rank: bool = False
    ) -> None:
        files.log_image(self._accepting, self._session, key, image, step, caption, any_rank)

    def log_media(
        self,
        key: str,
        path: str | os.PathLike[str],
        step: int | None = None,
        *,
        caption: str | None = None,
        any_rank: bool = False,
    ) -> None:
        files.log_media(self._accepting, self._session, key, path, step, caption, any_rank)

    def log_text(
        self, name: str, text: str, *, any_rank: bool = False, alert: AlertLevel | None = None
    ) -> None:
        name = checked_path(name, "text name")
        if alert not in (None, *get_args(AlertLevel)):
            raise TrackerError(f"alert={alert!r} is not known: choose from info, warn, error")
        if not isinstance(text, str):
            raise TrackerError(f"the text {name!r} must be a string, not {type(text).__name__}")
        recording = self._accepting(any_rank=any_rank)
        if recording:
            text = encodable(self._session.masker.text(text, MAX_TEXT_LENGTH))
            recording.log(TextEntry(name, text, time.time(), alert), any_rank=any_rank)

    def flush(self) -> None:
        if not self._is_inert:
            self._session.placement.stop_waiting_for_group()
        if self._recording:
            self._session.phases.collect(wait=0)
            self._recording.worker.flush()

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

    def __reduce__(self) -> tuple[Any, ...]:
        placement = self._session.placement
        return inert_copy, (placement.rank, placement.world_size, self.run_id, self.run_dir)

    def _log_directly(self) -> None:
        """Shadows the method with the buffer's, which saves a call on the hot path."""
        vars(self)["log_metrics"] = self._session.intake.buffer.log

    def _accepting(self, *, any_rank: bool) -> Recording | None:
        """The recording, if what this rank logs now goes into it."""
        if self._is_inert:
            self._session.warn(_INERT)
        return self._recording if self._recording and self._recording.accepts(any_rank=any_rank) else None

    def _finish(self, status: FinalStatus | None, error: BaseException | None, *, may_be_old: bool) -> None:
        if self._recording:
            self._recording.finish(status, error, may_be_old=may_be_old)
        elif not self._is_inert:
            self._session.release()


def _check_status(status: object, source: str) -> None:
    if status not in get_args(FinalStatus):
        raise TrackerError(f"{source}={status!r} is not known: choose from finished, failed, killed")


def inert_copy(rank: int | None, world_size: int | None, run_id: str | None, run_dir: Path | None) -> Tracker:
    """Pickles name this function and its module, so both must stay."""
    session = Session(
        Placement(None, group=ProcessGroup(rank or 0, world_size or 1, None)),
        "",
        Masker(),
        may_start_threads=False,
    )
    tracker = RankTracker(session, None, run_id, run_dir)
    tracker.make_inert()
    return tracker
