"""What `wandb.init` returns to the script."""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import wandb

from ranktrack_integrations._run.reports import report, reporting
from ranktrack_integrations._run.tracking import tracking, variable
from ranktrack_integrations._run.wandb import sdk
from ranktrack_integrations._run.wandb.earlier import Earlier, remember
from ranktrack_integrations._run.wandb.files import Files
from ranktrack_integrations._run.wandb.link import Link
from ranktrack_integrations._run.wandb.results import Results

_BASE: Any = wandb.Run  # its signatures differ between versions
_WAIT_FOR_ID, _WAIT_FOR_URL = 5.0, 15.0
_WITHOUT_PAGE = {"local", "disabled", "none", "off", "webhook"}
_PICKLED = (
    *("run_name", "run_notes", "run_tags", "run_group", "run_job_type", "project", "entity"),
    *("sweep_id", "sweep_param_path"),
)
_INHERITED = {
    *("log_artifact", "log_code", "log_model", "restore", "watch", "unwatch", "finish", "display", "to_html"),
    *("settings", "config", "config_static", "sweep_id", "group", "job_type", "project", "entity"),
    *("offline", "disabled"),
}
"""These work as they are. Any other member that is not replaced below is reported."""


class TappedRun(_BASE):  # type: ignore[misc]
    """A `wandb.Run` that has no helper process, and logs into a tracker. Any thread may call it."""

    project_url = sweep_url = None
    _attach_pid = property(lambda self: os.getpid())

    def __init__(
        self, settings: Any, config: dict[str, Any], link: Link, folder: Path, earlier: Earlier | None
    ):
        self._settings, self.link, self._attach_id = settings, link, settings.run_id
        self._interface = self._torch_history = None
        self._is_finished, self._has_waited, self._alerted = False, set[str](), dict[str, float]()
        self.start_time, self.resumed = time.time(), earlier is not None
        earlier = earlier or Earlier(0, {}, {}, set())
        link.history.resume_at(earlier.next_step)
        link.history.latest.update(earlier.summary)
        link.on_connect, self.starting_step = self._on_connect, earlier.next_step
        self._results = Results(link)
        self._files = Files(folder, link.tracker, earlier.artifacts)
        self._config = sdk.new_config(earlier.config | config, settings, self._log_config)
        self.summary = sdk.new_summary(self._results.summary, self._results.set_summary)

    def __reduce__(self) -> tuple[Any, ...]:
        """It may end up in a checkpoint, so it has none of the settings that hold a key."""
        settings = {name: getattr(self._settings, name) for name in _PICKLED} | {"run_id": self.id}
        return _unpickled, (settings, dict(self._config), self.link.process_id, self._files.folder)

    @property
    def is_live_here(self) -> bool:
        return not (self._is_finished or self.link.is_foreign)

    @property
    def id(self) -> str:
        """Off rank 0 it has to come from there."""
        if (tracker := self.link.connected) and not self._is_finished:
            found = self._wait("id", lambda: tracker.run_id, _WAIT_FOR_ID)
            self._settings.run_id = found or self._settings.run_id
        return str(self._settings.run_id)

    @property
    def path(self) -> str:
        return "/".join(filter(None, [self.entity, self.project, self.id]))

    @property
    def url(self) -> str:
        """A backend's page, or else the run's folder."""
        urls: dict[str, str] = {}
        if tracker := self.link.connected:
            has_backend = self.link.labels["backend"] or chosen_backends() - _WITHOUT_PAGE
            urls = self._wait("url", lambda: tracker.urls, _WAIT_FOR_URL * bool(has_backend and is_online()))
        pages = (url for url in [urls.get("wandb", ""), *urls.values()] if url.startswith("http"))
        return next(pages, Path(tracking.launch.root, self.id).as_uri())

    @property
    def name(self) -> str:
        return str(self._settings.run_name or self.id)

    @name.setter
    def name(self, name: str) -> None:
        if name != self.name:
            self._settings.run_name = name
            report("a run keeps its first name, and a later run.name is stored as the summary's `run_name`")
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
        return self.link.history.step

    _step = step  # older scripts read this

    def get_url(self) -> str:
        return self.url

    def project_name(self) -> Any:
        return self.project

    def log(self, data: Mapping[str, Any], step: Any = None, commit: bool | None = None) -> None:
        if self._is_finished:
            raise wandb.errors.UsageError(f"Run ({self.id}) is finished, so `log` is ignored.")
        self._log(data, step, commit)

    def _log(self, data: Mapping[str, Any], step: Any = None, commit: bool | None = None) -> None:
        if not isinstance(data, Mapping):
            raise TypeError("wandb.log must be passed a dictionary")
        try:  # `reporting` would cost a microsecond
            self._results.log(data, None if step is None else int(step), commit)
        except Exception as error:
            report(f"a call of wandb.log is not carried over: {error}", "log")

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
        axis = getattr(step_metric, "name", step_metric)
        with reporting(f"the definition of {name!r}"):
            self._results.define(name, axis, summary or "", goal or "", syncs=step_sync is not False)
        return sdk.Metric(name, step_metric=axis, step_sync=step_sync, hidden=hidden)

    def save(self, glob_str: Any = None, base_path: Any = None, policy: str = "live", **_: Any) -> list[str]:
        with reporting(f"wandb.save({glob_str!r})"):
            if glob_str is not None:
                return self._files.save(os.fsdecode(glob_str), base_path, policy)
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
        where = {name: value for name in ("entity", "project") if (value := getattr(self._settings, name))}
        return wandb.Api(where).artifact(artifact_or_name, type)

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
            self.link.tracker().log_text(title, str(text), any_rank=True, alert=word if is_due else None)

    def write_logs(self, text: str) -> None:
        sys.stderr.write(text if text.endswith("\n") else f"{text}\n")

    def store_the_rest(self) -> None:
        """What W&B would upload as the run ends."""
        if self.is_live_here:
            with reporting("the end of the run"):
                self._results.store_the_rest()
                self._files.store_the_rest()

    def _finish(self, exit_code: int | None = None, *_: Any, **__: Any) -> None:
        if self.is_live_here:
            self.store_the_rest()
            history, config = self.link.history, dict(self._config)
            remember(
                self.id, Earlier(history.last_logged_step + 1, history.latest, config, self._files.names)
            )
            self.link.end("failed" if exit_code else "finished")
        self._is_finished = True
        if wandb.run is self:
            sdk.set_current(None)

    def _label(self, *_: Any, **__: Any) -> None:
        """Telemetry, as is the next."""

    def _telemetry_callback(self, *_: Any) -> None: ...

    def _on_connect(self) -> None:
        tracking.set_holder(self.store_the_rest)
        self._log_config(dict(self._config))
        if self.link.connected:  # for forked children, which cannot ask
            self._settings.run_id = self.link.connected.run_id or self._settings.run_id

    def _log_config(self, changed: dict[str, Any]) -> None:
        if params := {key: value for key, value in changed.items() if key != "_wandb"}:
            with reporting("the config"):
                self.link.tracker().log_params(params, any_rank=True)

    def _annotate(self, **annotation: Any) -> None:
        with reporting(f"the run's {', '.join(annotation)}"):
            self.link.tracker().annotate(**annotation)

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


def chosen_backends() -> set[str]:
    return {name.strip().lower() for name in (variable("backend") or "").split(",")} - {""}


def is_online() -> bool:
    return (variable("mode") or "online").lower() == "online"


def _unpickled(settings: dict[str, Any], config: dict[str, Any], process_id: int, folder: Path) -> TappedRun:
    if (run := current()) and run.id == settings["run_id"]:
        return run
    run = TappedRun(wandb.Settings(**settings), config, Link({"backend": None}, process_id), folder, None)
    run._is_finished = not (hasattr(tracking, "launch") and tracking.launch.parent)  # as from a checkpoint
    if wandb.run is None and not run._is_finished:
        sdk.set_current(run)
    return run
