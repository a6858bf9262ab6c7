"""MLflow, through `MlflowClient`. Repeating a write changes nothing."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from ranktrack._model.records import (
    Artifact,
    Console,
    Image,
    Params,
    Point,
    Provenance,
    Record,
    RunInfo,
    Status,
    Text,
    TrackerError,
)
from ranktrack._model.refusals import KindRefused
from ranktrack.backends._mlflow_console import ConsoleLog
from ranktrack.backends._mlflow_errors import explained
from ranktrack.backends._mlflow_files import Files
from ranktrack.backends._mlflow_values import CHANGED, ParamHistory, Timestamps
from ranktrack.backends._names import NOT_A_PATH, Names, Rule, digest, shorten
from ranktrack.backends._sdk import MLFLOW

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

__all__ = ["MlflowBackend"]

_REFUSED = r"[^\w./: -]"
_KEY = Rule("key", 250, _REFUSED, NOT_A_PATH)
_PARAM = Rule("param", 210, _REFUSED, f"{NOT_A_PATH}|{CHANGED}")
_TAG = Rule("tag", 250, _REFUSED, rf"{NOT_A_PATH}|^(mlflow|ranktrack)\.")
_NAME = Rule("name", 250)
_ID = Rule("run id", 250, r"[^\w.-]")

_VARIABLES = {
    # The SDK would try each call for four minutes; the uploader tries again by itself, and tells the user.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    # Ending a run would print an emoji first, which raises unless the locale is UTF-8.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on GenAI
_PARAMS_PER_REQUEST = 100
_OUR_OPTIONS = ("tracking_uri", "run_id", "experiment_id", "artifact_location")


class MlflowBackend:
    """After `open`, `client` is the `MlflowClient` and `run_id` is MLflow's id of the run."""

    url: str | None = None
    is_new_run = False
    points_per_write = 1000
    files_in_parallel = True

    def destination(self, info: RunInfo) -> str:
        MLFLOW.require()
        return f"{_tracking_uri(info)} {_given_run(info) or _experiment(info)}"

    def open(self, info: RunInfo) -> None:
        MLFLOW.require()
        from mlflow import MlflowClient

        for variable, value in _VARIABLES.items():
            os.environ.setdefault(variable, value)
        uri = self._uri = _tracking_uri(info)
        options = {key: value for key, value in info.options.items() if key not in _OUR_OPTIONS}
        with explained(uri):
            _create_database(uri)
            self.client = MlflowClient(uri, **options)
            run = _find_or_create_run(self.client, info)
            self.run_id = run.info.run_id
            name = info.name and Names(_NAME, info.warn)[info.name]
            if run.info.status != "RUNNING" or (name and name != run.info.run_name):
                self.client.update_run(self.run_id, "RUNNING", name)
        # Console offsets count within one journal, and several journals may continue one MLflow run.
        journal, tag_names = digest(f"{info.id} {info.time}"), Names(_TAG, info.warn)
        tags = {"ranktrack.id": _ID.adapt(info.id), "ranktrack.journal": journal}
        tags |= {tag_names[tag]: "" for tag in info.tags}
        try:
            self._set_tags({key: value for key, value in tags.items() if key not in run.data.tags})
        except KindRefused as error:
            info.warn(f"skipped the tags: {error}")
        # Judged by its content, since an earlier try may have created the run and then failed.
        has_provenance = any(key.startswith("ranktrack.") and key not in tags for key in run.data.tags)
        self.is_new_run = not (run.data.metrics or run.data.params or has_provenance)
        is_first = run.data.tags.get("ranktrack.journal", journal) == journal
        self._console = ConsoleLog(self.client, self.run_id, "console" if is_first else f"console-{journal}")
        self._files = Files(self.client, self.run_id, info.warn)
        self._keys, self._param_keys = Names(_KEY, info.warn), Names(_PARAM, info.warn)
        self._params, self._timestamps = ParamHistory(run.data.params), Timestamps()
        self._warn, self._end = info.warn, 0
        if uri.startswith("http"):
            self.url = f"{uri.rstrip('/')}/#/experiments/{run.info.experiment_id}/runs/{self.run_id}"
        else:
            self.url = f"mlflow ui --backend-store-uri {shlex.quote(uri)}"

    def write(self, records: Sequence[Record]) -> None:
        from mlflow.entities import Metric

        points = [record for record in records if isinstance(record, Point)]
        times = self._timestamps.of(points)
        metrics = [Metric(self._keys[p.key], p.value, t, p.step) for p, t in zip(points, times, strict=True)]
        with explained(self._uri):
            self.client.log_batch(self.run_id, metrics, synchronous=True)
        for record in records:
            if not isinstance(record, Point):
                self._write_one(record)
        if lines := [record for record in records if isinstance(record, Console)]:
            with self._artifact_store():
                self._console.add(lines)
        for record in records[-1:]:
            self._end = max(self._end, int(getattr(record, "time", 0) * 1000))

    def flush(self) -> bool:
        with self._artifact_store():
            return self._console.flush()

    def close(self, status: Status) -> None:
        if status != "running":  # first, so that a failing artifact store cannot leave the run open
            with explained(self._uri):
                self.client.set_terminated(self.run_id, status.upper(), self._end or None)
        with self._artifact_store():
            self._console.flush(now=True)

    def _write_one(self, record: Record) -> None:
        if isinstance(record, Params):
            self._log_params(record)
        elif isinstance(record, Provenance):
            self._set_tags({_KEY.adapt(f"ranktrack.{key}"): value for key, value in record.values.items()})
        with self._artifact_store():
            match record:
                case Artifact():
                    self._files.add_artifact(record)
                case Image():
                    self._files.add_image(record)
                case Text():
                    self._files.add_text(record)

    def _artifact_store(self) -> AbstractContextManager[None]:
        return explained(self._uri, ask_server=lambda: self.client.get_run(self.run_id))

    def _set_tags(self, tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        entities = [RunTag(key, shorten(value, 5000)) for key, value in tags.items()]
        with explained(self._uri):
            self.client.log_batch(self.run_id, tags=entities, synchronous=True)

    def _log_params(self, record: Params) -> None:
        values = {self._param_keys[key]: str(value) for key, value in record.values.items()}
        entries = list(self._params.entries(values, record.time).items())
        if changed := [key for key, _ in entries if key not in values]:
            self._warn(f"MLflow cannot change a param, so a new value gets a key such as {changed[0]!r}")
        for start in range(0, len(entries), _PARAMS_PER_REQUEST):
            self._send_params(dict(entries[start : start + _PARAMS_PER_REQUEST]))

    def _send_params(self, entries: dict[str, str]) -> None:
        from mlflow.entities import Param

        try:
            with explained(self._uri):
                params = [Param(*entry) for entry in entries.items()]
                self.client.log_batch(self.run_id, params=params, synchronous=True)
        except TrackerError as error:  # one bad param rejects its whole batch
            if len(entries) == 1:
                self._warn(f"skipped the param {next(iter(entries))!r}: {error}")
            else:
                for key, value in entries.items():
                    self._send_params({key: value})
        self._params.add(entries)


def _tracking_uri(info: RunInfo) -> str:
    from mlflow import get_tracking_uri, is_tracking_uri_set

    given = info.options.get("tracking_uri")
    uri = str(given or get_tracking_uri())
    if uri.startswith("file:") and not (given or is_tracking_uri_set()):  # type: ignore[no-untyped-call]
        uri = "sqlite:///mlflow.db"  # MLflow 2 defaults to a file store, which MLflow 3 no longer opens
    return f"sqlite:///{Path.cwd() / uri[10:]}" if uri.startswith("sqlite:///") else uri


def _given_run(info: RunInfo) -> str | None:
    return info.options.get("run_id") or os.environ.get("MLFLOW_RUN_ID")


def _experiment(info: RunInfo) -> tuple[str | None, str]:
    """A name, or else an id. `MlflowClient` leaves reading the variables to its caller."""
    chosen_id = info.options.get("experiment_id")
    name = info.project or (None if chosen_id is not None else os.environ.get("MLFLOW_EXPERIMENT_NAME"))
    return (name, "") if name else (None, str(chosen_id or os.environ.get("MLFLOW_EXPERIMENT_ID") or 0))


def _create_database(uri: str) -> None:
    """MLflow's migrations survive neither a second job nor a kill, so they run on a file of their own."""
    from filelock import FileLock
    from mlflow import MlflowClient

    path = Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0]))
    if not uri.startswith("sqlite:///") or path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"), tempfile.TemporaryDirectory(prefix=path.name, dir=path.parent) as folder:
        if not path.exists():
            MlflowClient(f"sqlite:///{quote(folder)}/new.db").search_experiments(max_results=1)
            Path(folder, "new.db").rename(path)


def _find_or_create_run(client: MlflowClient, info: RunInfo) -> Run:
    from mlflow.exceptions import MlflowException

    if run_id := _given_run(info):
        return client.get_run(run_id)
    name, experiment_id = _experiment(info)
    if name:
        name = Names(_NAME, info.warn)[name]
        if not (experiment := client.get_experiment_by_name(name)):
            try:
                client.create_experiment(name, info.options.get("artifact_location"), _TRAINING_VIEW)
            except MlflowException:
                if not client.get_experiment_by_name(name):  # else another job was faster
                    raise
            experiment = client.get_experiment_by_name(name)
        assert experiment
        experiment_id = experiment.experiment_id
    tag = _ID.adapt(info.id)
    if found := client.search_runs([experiment_id], f"tags.`ranktrack.id` = '{tag}'", max_results=1):
        return client.get_run(found[0].info.run_id)
    return client.create_run(experiment_id, int(info.time * 1000), {"ranktrack.id": tag}, run_name=tag)
