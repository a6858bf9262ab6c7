"""What `wandb.init` returns to the script."""

from __future__ import annotations

import glob
import inspect
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import wandb

from ranktrack import Run, Tracker, TrackerError
from ranktrack_integrations._run import tensorboard
from ranktrack_integrations._run.reports import report, reporting
from ranktrack_integrations._run.tracking import tracking
from ranktrack_integrations._run.wandb import sdk, values
from ranktrack_integrations._run.wandb.files import Files
from ranktrack_integrations._run.wandb.history import History, Row, commits
from ranktrack_integrations._run.wandb.link import Link, ask_parent, forwarder, next_step

_BASE: Any = wandb.Run  # its signatures differ between versions
_WAIT_FOR_ID, _WAIT_FOR_URL = 5.0, 15.0
_INHERITED = {
    *("log_artifact", "log_code", "log_model", "restore", "watch", "unwatch", "finish", "display", "to_html"),
    *("settings", "config", "config_static", "sweep_id", "group", "job_type", "project", "entity", "path"),
}
"""These work as they are. Any other member that is not replaced below is reported."""


class TappedRun(_BASE):  # type: ignore[misc]
    """A `wandb.Run` that has no helper process, and logs into a tracker. Any thread may call it."""

    offline = disabled = False
    project_url = sweep_url = None
    _attach_pid = property(lambda self: os.getpid())

    def __init__(self, settings: Any, config: dict[str, Any], link: Link, folder: Path, earlier: Run | None):
        self._settings, self._link, self._attach_id = settings, link, settings.run_id
        self._interface = self._torch_history = None
        self._is_finished, self._has_waited = False, set[str]()
        self.start_time, self.resumed = time.time(), earlier is not None
        self._history = History(self._send)
        self._history.step = self.starting_step = next_step(earlier)
        self._history.latest.update(earlier.summary if earlier else {})
        self._files = Files(folder, self._tracker, earlier.artifacts if earlier else ())
        self._config = sdk.new_config({**(earlier.params if earlier else {}), **config}, self._log_config)
        self.summary = sdk.new_summary(lambda: self._history.latest, self._set_summary)
        self._alerted: dict[str, float] = {}
        self._annotated: dict[str, Any] = {}
        self._texts: set[str] = set()  # keys whose latest value is no number, and so not in the summary yet

    def __reduce__(self) -> tuple[Any, ...]:
        self._link.pin(self.id)
        state = self._settings.model_dump(exclude_unset=True), dict(self._config), self._link
        return _unpickled, (*state, self._files.folder)

    def connect(self) -> Tracker:
        """Also when the tracker has been replaced, or the run comes back from other processes."""
        if self._link.may_take_over and not tracking.is_scripts:
            self._link.labels, self._history.step = ask_parent(_lend)
        elif self._link.is_foreign:
            return forwarder(_call_tracker)
        elif self._link.tracker and not tracking.tracker:
            self._history.step = max(
                self._history.step, next_step(tracking.read(self._link.labels["run_id"]))
            )
        tracker = self._link.connect()
        if self._history.release not in tracking.holders:
            tracking.holders.append(self._history.release)
        self._log_config(dict(self._config))
        return tracker

    def continue_after(self, step: int) -> None:
        self._history.step = self.starting_step = step + 1

    @property
    def is_live_here(self) -> bool:
        return not (self._is_finished or self._link.is_foreign)

    @property
    def id(self) -> str:
        """Off rank 0 it has to come from there."""
        if (tracker := self._link.tracker) and self._link.is_current and not self._is_finished:
            found = self._wait("id", lambda: tracker.run_id, _WAIT_FOR_ID)
            self._settings.run_id = found or self._settings.run_id
        return str(self._settings.run_id)

    @property
    def url(self) -> str:
        """A backend's page, or else the run's folder."""

        def page() -> str | None:
            urls = self._link.tracker.urls if self._link.tracker and self._link.is_current else {}
            return next(
                (url for url in [urls.get("wandb", ""), *urls.values()] if url.startswith("http")), None
            )

        def has_opened() -> bool:
            return not self._link.tracker or not self._link.is_current or bool(self._link.tracker.urls)

        if self._link.labels["backend"] or os.environ.get("RANKTRACK_BACKEND", "local") != "local":
            self._wait("url", has_opened, _WAIT_FOR_URL)
        return page() or Path(tracking.launch.root, self.id).as_uri()

    @property
    def name(self) -> str:
        return str(self._settings.run_name or self.id)

    @name.setter
    def name(self, name: str) -> None:
        self._settings.run_name = name
        report("a run keeps the name that wandb.init gave it: run.name is stored as the summary's `run_name`")
        self._annotate(summary={"run_name": name})

    @property
    def notes(self) -> Any:
        return self._settings.run_notes

    @notes.setter
    def notes(self, notes: str) -> None:
        self._settings.run_notes = notes
        self._annotate(notes=notes)

    @property
    def tags(self) -> Any:
        return self._settings.run_tags or ()

    @tags.setter
    def tags(self, tags: Any) -> None:
        if set(self.tags) - set(tags := tuple(tags)):
            report("removing a tag from run.tags is not carried over")
        self._settings.run_tags = tags
        self._annotate(tags=tags)

    @property
    def dir(self) -> str:
        self._files.folder.mkdir(parents=True, exist_ok=True)
        return str(self._files.folder)

    @property
    def step(self) -> int:
        return self._history.step

    def get_url(self) -> str:
        return self.url

    def project_name(self) -> Any:
        return self.project

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        if self._is_finished:
            raise wandb.errors.UsageError(f"Run ({self.id}) is finished, so `log` is ignored.")
        self._log(data, step, commit)

    def _log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        if not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
            raise TypeError("wandb.log must be passed a dictionary whose keys are strings")
        try:
            if not self._link.is_current:
                self.connect()
                if self._link.is_foreign:
                    return ask_parent(_log_here, dict(data), step, commit)  # type: ignore[no-any-return]
            self._add(data, None if step is None else int(step), commit)
        except Exception as error:
            report(f"a call of wandb.log is not carried over: {error}", "log")
        return None

    def define_metric(
        self,
        name: str,
        step_metric: Any = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> Any:
        axis, wanted = getattr(step_metric, "name", step_metric), (summary or "").lower().split(",")
        best: Any = next(
            (word[:3] for word in [*wanted, goal or ""] if word.startswith(("min", "max"))), None
        )
        if rest := sorted(set(wanted) - {best, "", "best", "last", "copy", "none"}):
            report(f"define_metric's summary={rest[0]!r} is not carried over", "define_metric")
        self._history.sync(name, None if step_sync is False else axis)
        with reporting(f"the definition of {name!r}"):
            pattern = glob.escape(name.removesuffix("*")) + "*" * name.endswith("*")
            self._tracker().define_metric(pattern, x=axis, best=best)
        return sdk.Metric(name, step_metric=axis, step_sync=step_sync, hidden=hidden)

    def save(self, glob_str: Any = None, base_path: Any = None, policy: str = "live", **_: Any) -> list[str]:
        with reporting(f"wandb.save({glob_str!r})"):
            if glob_str is not None and "://" in (pattern := os.fsdecode(glob_str)):
                self._tracker().log_artifact(pattern, copy=False)
            elif glob_str is not None:
                return self._files.save(pattern, base_path, policy)
        return []

    def _log_artifact(
        self,
        artifact_or_path: Any,
        name: Any = None,
        type: Any = None,
        aliases: Any = None,
        *_: Any,
        **__: Any,
    ) -> Any:
        artifact, aliases = self._prepare_artifact(artifact_or_path, name, type, aliases)
        report("a W&B artifact is stored with the run's files: use_artifact will not find it by its name")
        with reporting(f"the artifact {artifact.name!r}"):
            if artifact.is_draft():
                self._files.add_artifact(artifact, aliases)
        return artifact

    def use_artifact(self, artifact_or_name: Any, type: str | None = None, *_: Any, **__: Any) -> Any:
        report("use_artifact fetches from W&B as before, but the run does not record that it did")
        if isinstance(artifact_or_name, wandb.Artifact):
            return self._log_artifact(artifact_or_name) if artifact_or_name.is_draft() else artifact_or_name
        where = {"entity": self._settings.entity, "project": self._settings.project}
        return wandb.Api({key: value for key, value in where.items() if value}).artifact(
            artifact_or_name, type
        )

    def use_model(self, name: str) -> Any:
        folder = Path(self.use_artifact(name).download())
        return str(files[0] if len(files := list(folder.iterdir())) == 1 else folder)

    def alert(self, title: str, text: str, level: Any = None, wait_duration: Any = None) -> None:
        """One that repeats within `wait_duration` is stored, but calls nobody."""
        seconds = getattr(wait_duration, "total_seconds", lambda: wait_duration or 60)()
        if is_due := title not in self._alerted or time.monotonic() - self._alerted[title] >= seconds:
            self._alerted[title] = time.monotonic()
        with reporting(f"the alert {title!r}"):
            word: Any = str(getattr(level, "value", level) or "info").lower()
            self._tracker().log_text(title, str(text), any_rank=True, alert=word if is_due else None)

    def write_logs(self, text: str) -> None:
        sys.stderr.write(text if text.endswith("\n") else f"{text}\n")

    def store_the_rest(self) -> None:
        """What W&B would upload as the run ends."""
        if self.is_live_here:
            self._history.release()
            latest = self._history.latest
            keys = self._texts.union(self._annotated)
            self._set_summary(
                {key: latest[key] for key in keys if self._annotated.get(key) is not latest.get(key)}
            )
            self._files.store_the_rest()

    def _finish(self, exit_code: int | None = None, *_: Any, **__: Any) -> None:
        with reporting("the end of the run"):
            if self.is_live_here:
                self.store_the_rest()
                _ = (self.id,)
                self._link.end("failed" if exit_code else "finished")
        self._is_finished = True
        if self._history.release in tracking.holders:
            tracking.holders.remove(self._history.release)
        if wandb.run is self:
            sdk.set_current(None)

    def _label(self, *_: Any, **__: Any) -> None:
        """Telemetry, as is the next."""

    def _telemetry_callback(self, *_: Any) -> None: ...

    def _tracker(self) -> Tracker:
        return self._link.tracker if self._link.tracker and self._link.is_current else self.connect()

    def _add(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> None:
        numbers, others = dict(data), dict[str, Any]()
        if not values.PLAIN.issuperset(map(type, data.values())) or "_step" in data:
            numbers.clear()
            for key, value in values.flatten(data):
                if values.is_number(value):
                    numbers[key] = values.kept(value, is_held=not commits(step, commit))
                else:
                    others[key] = value
        tensorboard.wandb_keys.update(numbers, others)
        if (at := self._history.add(numbers, others, step, commit)) is None:
            report(f"as in W&B, what is logged for step {step} after step {self.step} is dropped", "old step")
            return
        for key, value in others.items():
            with reporting(f"the value of {key!r}"):
                values.log(self._tracker(), key, value, at)
                if values.is_plain(value):
                    self._history.latest[key] = value
                    self._texts.add(key)

    def _send(self, row: Row, step: int) -> None:
        try:
            self._tracker().log_metrics(row, step)
        except TrackerError:  # one bad key must not cost the others
            for key, value in row.items():
                with reporting(f"the value of {key!r}"):
                    self._tracker().log_metrics({key: value}, step)

    def _log_config(self, changed: dict[str, Any]) -> None:
        if params := {key: value for key, value in changed.items() if key != "_wandb"}:
            with reporting("the config"):
                self._tracker().log_params(params, any_rank=True)

    def _set_summary(self, changed: dict[str, Any]) -> None:
        self._history.latest.update(changed)
        self._annotated.update(changed)
        for key, value in values.flatten(changed):
            with reporting(f"the summary's {key!r}"):
                if values.is_plain(value):
                    self._tracker().annotate(summary={key: value})
                else:
                    values.log(self._tracker(), key, value, self.step)

    def _annotate(self, **annotation: Any) -> None:
        with reporting(f"the run's {', '.join(annotation)}"):
            self._tracker().annotate(**annotation)

    def _wait(self, what: str, find: Callable[[], Any], seconds: float) -> Any:
        """Only the first time, so that a loop is not slowed."""
        end = time.monotonic() + seconds * (what not in self._has_waited)
        self._has_waited.add(what)
        while not (found := find()) and time.monotonic() < end:
            time.sleep(0.02)
        return found


def _reported(name: str) -> Callable[..., None]:
    return lambda *_, **__: report(f"W&B's {name} is not carried over")


for _name, _member in vars(_BASE).items():
    if not (_name.startswith("_") or _name in _INHERITED or _name in vars(TappedRun)):
        setattr(TappedRun, _name, _reported(_name) if inspect.isfunction(_member) else None)


def current() -> TappedRun | None:
    return wandb.run if isinstance(wandb.run, TappedRun) else None


def _unpickled(settings: dict[str, Any], config: dict[str, Any], link: Link, folder: Path) -> TappedRun:
    if not link.is_foreign and (run := current()):
        return run
    run = TappedRun(wandb.Settings(**settings), config, link, folder, None)
    if wandb.run is None:
        sdk.set_current(run)
    return run


# A child asks for these.


def shared() -> TappedRun:
    if not (run := current()):
        raise wandb.errors.UsageError("the parent process has no W&B run")
    return run


def _log_here(data: dict[str, Any], step: int | None, commit: bool | None) -> None:
    shared().log(data, step, commit)


def _call_tracker(name: str, *args: Any, **kwargs: Any) -> None:
    getattr(shared()._tracker(), name)(*args, **kwargs)


def _lend() -> tuple[dict[str, Any], int]:
    run = shared()
    run._link.pin(run.id)
    tracking.drop()
    return run._link.labels, run.step
