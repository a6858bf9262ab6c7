"""Finds the MLflow store, experiment and run that a run belongs in, or creates them."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from ranktrack._model.records import RunInfo
from ranktrack.backends._names import Names, Rule

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

NAME = Rule("name", 250)
ID = Rule("run id", 250, r"[^\w.-]")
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

    if run_id := info.options.get("run_id"):
        return client.get_run(run_id)
    if run_id := outside_id(info):
        if run := stored_run(client, run_id):
            return run
        info.warn(f"it has no run {run_id!r}, which MLFLOW_RUN_ID has named, so this run gets its own")
    name, experiment_id = chosen_experiment(info)
    if name:
        name = Names(NAME, info.warn)[name]
        if not (experiment := client.get_experiment_by_name(name)):
            try:
                client.create_experiment(name, info.options.get("artifact_location"), _TRAINING_VIEW)
            except MlflowException:
                if not client.get_experiment_by_name(name):  # else another job was faster
                    raise
            experiment = client.get_experiment_by_name(name)
        assert experiment
        experiment_id = experiment.experiment_id
    if found := _search(client, experiment_id, info):
        return client.get_run(found[0].info.run_id)
    tag = ID.adapt(info.id)
    return client.create_run(experiment_id, int(info.time * 1000), {"ranktrack.id": tag}, run_name=tag)


def run_exists(client: MlflowClient, info: RunInfo) -> bool:
    if (run_id := given_run(info)) and stored_run(client, run_id):
        return True
    name, experiment_id = chosen_experiment(info)
    if name:
        experiment = client.get_experiment_by_name(NAME.adapt(name))
        experiment_id = experiment.experiment_id if experiment else ""
    return bool(experiment_id and _search(client, experiment_id, info))


def _search(client: MlflowClient, experiment_id: str, info: RunInfo) -> list[Run]:
    return client.search_runs([experiment_id], f"tags.`ranktrack.id` = '{ID.adapt(info.id)}'", max_results=1)
