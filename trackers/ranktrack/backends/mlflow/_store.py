"""Finds the MLflow store, experiment and run that a run belongs in, or creates them."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from ranktrack._model.backend import KindRefused, Throttled
from ranktrack._model.records import RunInfo, TrackerError
from ranktrack.backends._names import AdaptedNames, NameRule, shorten
from ranktrack.backends._sdk import EXPLAINED, MLFLOW

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

NAME = NameRule("name", 250)
ID = NameRule("run id", 250, r"[^\w.-]")
_LONGEST_MIGRATION_STEP = 20.0
"""A database that has not changed for this many seconds is not being migrated."""
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on GenAI


def tracking_uri(info: RunInfo) -> str:
    from mlflow import get_tracking_uri, is_tracking_uri_set

    given = info.options.get("tracking_uri")
    uri = str(given or get_tracking_uri())
    if uri.startswith("file:") and not (given or is_tracking_uri_set()):  # type: ignore[no-untyped-call]
        uri = "sqlite:///mlflow.db"  # MLflow 2 defaults to a file store, which MLflow 3 no longer opens
    return f"sqlite:///{Path.cwd() / uri[10:]}" if uri.startswith("sqlite:///") else uri


def outside_id(info: RunInfo) -> str | None:
    """The run in MLFLOW_RUN_ID, or the one that was claimed from it, unless the options name one."""
    if info.options.get("run_id"):
        return None
    return os.environ.get("MLFLOW_RUN_ID") if info.outside_id is None else info.outside_id


def given_run(info: RunInfo) -> str | None:
    return info.options.get("run_id") or outside_id(info)


def stored_run(client: MlflowClient, run_id: str) -> Run | None:
    from mlflow.exceptions import MlflowException

    try:
        return client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def chosen_experiment(info: RunInfo) -> tuple[str | None, str]:
    """A name, or else an id. `MlflowClient` leaves reading the variables to its caller."""
    chosen_id = info.options.get("experiment_id")
    name = info.project or (None if chosen_id is not None else os.environ.get("MLFLOW_EXPERIMENT_NAME"))
    return (name, "") if name else (None, str(chosen_id or os.environ.get("MLFLOW_EXPERIMENT_ID") or 0))


def create_database(uri: str) -> None:
    """MLflow's migrations survive neither a second job nor a kill, so they run on a file of their own.

    The script itself may use MLflow, and make the database at the same time. Then its file stays.
    """
    from filelock import FileLock
    from mlflow import MlflowClient

    if not uri.startswith("sqlite:///"):
        return
    path = Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0]))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(f"{path}.lock"),
            tempfile.TemporaryDirectory(prefix=path.name, dir=path.parent) as folder,
        ):
            if not path.exists():
                MlflowClient(f"sqlite:///{quote(folder)}/new.db").search_experiments(max_results=1)
                _move_unless_taken(Path(folder, "new.db"), path)
    while time.time() - path.stat().st_mtime < _LONGEST_MIGRATION_STEP and not _is_migrated(path):
        time.sleep(0.2)


def _move_unless_taken(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # It is taken, or the file system has no links.
        if not target.exists():
            source.rename(target)


def _is_migrated(path: Path) -> bool:
    """Whether it has this MLflow's schema and its default experiment, which is made last."""
    from mlflow.store.db.utils import _get_latest_schema_revision

    query = "SELECT version_num FROM alembic_version WHERE EXISTS (SELECT * FROM experiments)"
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as database:
        latest = _get_latest_schema_revision()  # type: ignore[no-untyped-call]
        return database.execute(query).fetchall() == [(latest,)]
    return False


def find_or_create_run(client: MlflowClient, info: RunInfo) -> Run:
    from mlflow.exceptions import MlflowException

    run_id = info.options.get("run_id")
    if run_id:
        return client.get_run(run_id)
    run_id = outside_id(info)
    if run_id:
        run = stored_run(client, run_id)
        if run:
            return run
        info.warn(f"it has no run {run_id!r}, which MLFLOW_RUN_ID has named, so this run gets its own")
    name, experiment_id = chosen_experiment(info)
    if name:
        name = AdaptedNames(NAME, info.warn)[name]
        experiment = client.get_experiment_by_name(name)
        if not experiment:
            try:
                client.create_experiment(name, info.options.get("artifact_location"), _TRAINING_VIEW)
            except MlflowException:
                if not client.get_experiment_by_name(name):  # else another job was faster
                    raise
            experiment = client.get_experiment_by_name(name)
        assert experiment
        experiment_id = experiment.experiment_id
    found = _search(client, experiment_id, info)
    if found:
        return client.get_run(found[0].info.run_id)
    tag = ID.adapt(info.id)
    return client.create_run(experiment_id, int(info.time * 1000), {"ranktrack.id": tag}, run_name=tag)


def run_exists(client: MlflowClient, info: RunInfo) -> bool:
    run_id = given_run(info)
    if run_id and stored_run(client, run_id):
        return True
    name, experiment_id = chosen_experiment(info)
    if name:
        experiment = client.get_experiment_by_name(NAME.adapt(name))
        experiment_id = experiment.experiment_id if experiment else ""
    return bool(experiment_id and _search(client, experiment_id, info))


def _search(client: MlflowClient, experiment_id: str, info: RunInfo) -> list[Run]:
    return client.search_runs([experiment_id], f"tags.`ranktrack.id` = '{ID.adapt(info.id)}'", max_results=1)


# MERGED from _mlflow_errors: What MLflow's errors mean for the uploader. The SDK often keeps only the text
# of an answer.


_TOO_FAST = r"too many 429|429 Client Error|error code 429|REQUEST_LIMIT_EXCEEDED"
_BAD_DATA = r"error code 413|413 Client Error|INVALID_PARAMETER_VALUE"
_QUOTA = r"BAD_REQUEST|QUOTA_EXCEEDED|RESOURCE_(LIMIT_EXCEEDED|EXHAUSTED)|(?i:\bquota (of|exceeded|limit))"
_EXISTS = r"(?i)already.exists|resource conflict|409 Client Error|error code 409"
_PAUSE = 2.0
"""Seconds after a 429 that names none."""


def _response(error: Exception) -> Any:
    """Private API: the SDK drops the status and the headers, but the frame that raised still has them."""
    frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
    return frame.f_locals.get("response")


def is_throttled(error: Exception) -> bool:
    return getattr(_response(error), "status_code", None) == 429 or bool(re.search(_TOO_FAST, str(error)))


def is_overwrite_refused(error: Exception) -> bool:
    return bool(re.search(_EXISTS, str(error)))


@contextlib.contextmanager
def explained(uri: str, ask_server: Callable[[], object] | None = None) -> Iterator[None]:
    """Calls to the artifact store pass `ask_server`: if the server answers it, only that store has failed."""
    try:
        with MLFLOW.blamed():
            yield
    except EXPLAINED:
        raise
    except Exception as error:
        text = shorten(str(error), 400)
        whole = f"{getattr(error, 'error_code', '')} {error}"
        if "must be in the 'active' state" in whole:
            raise RuntimeError(f"{text} Restore it in MLflow, or use another project.") from error
        if is_throttled(error):
            told = getattr(_response(error), "headers", {}).get("Retry-After", "")
            seconds = float(told) if told.isdigit() else _PAUSE
            raise Throttled(f"MLflow at {uri} limits the rate of requests", seconds) from error
        if re.search(_QUOTA, whole):
            raise KindRefused(f"MLflow takes no more of them: {text}") from error
        if re.search(_BAD_DATA, whole):
            raise TrackerError(f"MLflow refused it: {text}") from error
        if ask_server:
            with explained(uri):
                ask_server()
            cure = "Check that the experiment's artifact location can be written"
            raise KindRefused(f"MLflow's artifact store failed: {text}. {cure}.") from error
        cure = "Check MLFLOW_TRACKING_URI, the credentials, and that the server is running"
        raise ConnectionError(f"MLflow at {uri} failed: {text}. {cure}.") from error
