"""Finds or creates the MLflow store, experiment and run that a run belongs in, and interprets its errors.

A run is found by its tag `ranktrack.id`, so no local state is needed to continue it. The SDK often keeps only
the text of a server's answer, so `explained` tells errors apart by patterns.
"""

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
from ranktrack.backends._sdk import EXPLAINED, LONGEST_ERROR, MLFLOW

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

NAME = NameRule("name", 250)
ID = NameRule("run id", 250, r"[^\w.-]")
_LONGEST_MIGRATION_STEP = 20.0
"""A database that has not changed for this many seconds is not being migrated."""
_MIGRATION_POLL = 0.2
"""The seconds between two looks at a database that another process is migrating."""
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}
"""Without this tag, the UI opens a new experiment on its GenAI view."""
_TOO_FAST = r"too many 429|429 Client Error|error code 429|REQUEST_LIMIT_EXCEEDED"
_BAD_DATA = r"error code 413|413 Client Error|INVALID_PARAMETER_VALUE"
_QUOTA = r"BAD_REQUEST|QUOTA_EXCEEDED|RESOURCE_(LIMIT_EXCEEDED|EXHAUSTED)|(?i:\bquota (of|exceeded|limit))"
_EXISTS = r"(?i)already.exists|resource conflict|409 Client Error|error code 409"
_DEFAULT_PAUSE = 2.0
"""The seconds to wait after a 429 that names none."""


def find_or_create_run(client: MlflowClient, info: RunInfo) -> Run:
    """Returns the MLflow run that the user has named, or else the one with the run's tag, or a new one."""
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
                if not client.get_experiment_by_name(name):  # If it exists, another job was faster.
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
    """Returns whether `find_or_create_run` would find a run. It creates nothing."""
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


def stored_run(client: MlflowClient, run_id: str) -> Run | None:
    """Returns the MLflow run with this id, or None if there is none."""
    from mlflow.exceptions import MlflowException

    try:
        return client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def given_run(info: RunInfo) -> str | None:
    """Returns the id of the existing MLflow run that the user wants continued, if there is one."""
    return info.options.get("run_id") or outside_id(info)


def outside_id(info: RunInfo) -> str | None:
    """Returns the run in MLFLOW_RUN_ID, or the one that was claimed from it, unless the options name one."""
    if info.options.get("run_id"):
        return None
    return os.environ.get("MLFLOW_RUN_ID") if info.outside_id is None else info.outside_id


def chosen_experiment(info: RunInfo) -> tuple[str | None, str]:
    """Returns the experiment's name and "", or else None and its id.

    The variables are read here, since `MlflowClient` leaves that to its caller.
    """
    chosen_id = info.options.get("experiment_id")
    name = info.project
    if not name and chosen_id is None:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if name:
        return name, ""
    return None, str(chosen_id or os.environ.get("MLFLOW_EXPERIMENT_ID") or 0)


def tracking_uri(info: RunInfo) -> str:
    """Returns the address of the tracking store. The path of an SQLite file is made absolute."""
    from mlflow import get_tracking_uri, is_tracking_uri_set

    given = info.options.get("tracking_uri")
    uri = str(given or get_tracking_uri())
    if uri.startswith("file:") and not (given or is_tracking_uri_set()):  # type: ignore[no-untyped-call]
        uri = "sqlite:///mlflow.db"  # MLflow 2 defaults to a file store, which MLflow 3 does not open.
    if uri.startswith("sqlite:///"):
        return f"sqlite:///{Path.cwd() / uri.removeprefix('sqlite:///')}"
    return uri


def create_database(uri: str) -> None:
    """Creates an SQLite store that does not exist yet, or waits while another process creates it.

    MLflow's migrations survive neither a second job nor a kill, so they run on a file of their own. The
    script itself may use MLflow, and make the database at the same time. Then its file stays.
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
        time.sleep(_MIGRATION_POLL)


def _move_unless_taken(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # It is taken, or the file system has no links.
        if not target.exists():
            source.rename(target)


def _is_migrated(path: Path) -> bool:
    """Returns whether a database has this MLflow's schema and its default experiment, which is made last.

    The schema's revision comes from private API.
    """
    from mlflow.store.db.utils import _get_latest_schema_revision

    query = "SELECT version_num FROM alembic_version WHERE EXISTS (SELECT * FROM experiments)"
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as database:
        latest = _get_latest_schema_revision()  # type: ignore[no-untyped-call]
        return database.execute(query).fetchall() == [(latest,)]
    return False


@contextlib.contextmanager
def explained(uri: str, ask_server: Callable[[], object] | None = None) -> Iterator[None]:
    """Turns the SDK's errors into those that tell the uploader what to do.

    Calls to the artifact store pass `ask_server`. If the tracking server answers that call, only the artifact
    store has failed, and the other kinds of record can go on.
    """
    try:
        with MLFLOW.blamed():
            yield
    except EXPLAINED:
        raise
    except Exception as error:
        text = shorten(str(error), LONGEST_ERROR)
        code_and_text = f"{getattr(error, 'error_code', '')} {error}"
        if "must be in the 'active' state" in code_and_text:
            raise RuntimeError(f"{text} Restore it in MLflow, or use another project.") from error
        if is_throttled(error):
            retry_after = getattr(_response(error), "headers", {}).get("Retry-After", "")
            seconds = float(retry_after) if retry_after.isdigit() else _DEFAULT_PAUSE
            raise Throttled(f"MLflow at {uri} limits the rate of requests", seconds) from error
        if re.search(_QUOTA, code_and_text):
            raise KindRefused(f"MLflow takes no more of them: {text}") from error
        if re.search(_BAD_DATA, code_and_text):
            raise TrackerError(f"MLflow refused it: {text}") from error
        if ask_server:
            with explained(uri):
                ask_server()
            cure = "Check that the experiment's artifact location can be written"
            raise KindRefused(f"MLflow's artifact store failed: {text}. {cure}.") from error
        cure = "Check MLFLOW_TRACKING_URI, the credentials, and that the server is running"
        raise ConnectionError(f"MLflow at {uri} failed: {text}. {cure}.") from error


def is_throttled(error: Exception) -> bool:
    return getattr(_response(error), "status_code", None) == 429 or bool(re.search(_TOO_FAST, str(error)))


def is_overwrite_refused(error: Exception) -> bool:
    return bool(re.search(_EXISTS, str(error)))


def _response(error: Exception) -> Any:
    """Returns the HTTP response behind an error, or None.

    This is private API: the SDK drops the status and the headers, but the frame that raised still has them.
    """
    frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
    return frame.f_locals.get("response")
