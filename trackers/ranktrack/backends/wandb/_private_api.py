"""W&B's private API, and all of it that we use."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ranktrack.backends._conversions import PointRow

QUIET: dict[str, Any] = {
    # These would describe the uploader, not the training.
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True),
    **dict.fromkeys(("disable_git", "disable_code", "label_disable", "silent"), True),
    **dict.fromkeys(("save_code", "x_save_requirements"), False),
    "sagemaker_disable": True,  # or each attempt gets a random id, and the job's unmasked settings
    "program": "ranktrack",
    "console": "off",
    "stop_fn": lambda: None,  # the stop button would interrupt this process, which is not the training
}
TIMING = {"init_timeout": 20, "x_transaction_log_flush_interval": 0.1}


def user_settings() -> Any:
    """What W&B's files and variables say. Unlike `wandb.setup()`, this starts no helper process."""
    import wandb

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def has_credentials(server: str) -> bool:
    """Without any, `wandb.init` would prompt. The public `wandb.login` rewrites the user's settings file."""
    from wandb.sdk.lib.wbauth import authenticate_session

    return authenticate_session(host=server, source="ranktrack", prompt=False) is not None


def start(arguments: dict[str, Any]) -> Any:
    """`wandb.init`, which after a failure would refuse every new try, saying that the id is in use."""
    import wandb
    from wandb.sdk.wandb_setup import singleton

    try:
        with _outside_the_sweep_unless_named(arguments["id"]):
            return wandb.init(**arguments)
    except wandb.Error:
        with contextlib.suppress(AssertionError):  # it failed before it had a helper process
            singleton().assert_service().inform_finish(arguments["id"])
        raise


@contextlib.contextmanager
def _outside_the_sweep_unless_named(run_id: str) -> Iterator[None]:
    """In a sweep or under W&B Launch, `init` would replace any id by the one in WANDB_RUN_ID."""
    from wandb.sdk.wandb_setup import singleton

    setup: Any = singleton()
    settings = setup.settings
    if settings.run_id in (None, run_id) or not (settings.sweep_id or settings.launch):
        yield
        return
    before = settings.sweep_id, settings.launch, setup._sweep_config
    settings.sweep_id = None
    settings.launch = False
    setup._sweep_config = None
    try:
        yield
    finally:
        settings.sweep_id, settings.launch, setup._sweep_config = before


def log_rows(run: Any, rows: Sequence[PointRow], step_key: str) -> None:
    """`run.log` for each row, without its type checks and its wait for the SDK's thread per row."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    for count, row in enumerate(rows, 1):
        record = Record()
        history = record.request.partial_history
        history.action.flush = True
        add = history.item.add
        for key, value in row.values.items():
            add(key=key, value_json=repr(value) if math.isfinite(value) else json.dumps(value))
        add(key=step_key, value_json=repr(row.step))
        add(key="_timestamp", value_json=repr(row.time))
        # Waiting now and then bounds the queue, and raises if the helper process has died.
        run._interface._publish(record, nowait=count % 100 > 0 and count < len(rows))


def stored_run(api: Any, run: Any) -> tuple[dict[str, Any], dict[str, Any], int]:
    """The server's summary, config and last row number. The public `api.run` takes several requests."""
    query = """query Confirm($entity: String!, $project: String!, $name: String!) {
        project(name: $project, entityName: $entity) {
            run(name: $name) { summaryMetrics config historyKeys }
        }
    }"""
    where = {"entity": run.entity, "project": run.project, "name": run.id}
    found = api._service_api.execute_graphql(query, where)["project"]["run"]
    config = {key: item["value"] for key, item in json.loads(found["config"] or "{}").items()}
    last_row = (found["historyKeys"] or {}).get("lastStep", -1)
    return json.loads(found["summaryMetrics"] or "{}"), config, last_row


def stored_summary(server: Any, entity: str | None, project: str, ids: Sequence[str]) -> Any:
    """The summary of the first of these runs that exists, or None.

    The public `api.run` raises the same error for a missing run as for an outage.
    """
    import wandb

    query = """query Exists($entity: String!, $project: String!, $name: String!) {
        project(name: $project, entityName: $entity) { run(name: $name) { summaryMetrics } }
    }"""
    api: Any = wandb.Api({"base_url": server.base_url}, 5, server.api_key)
    where = {"entity": entity or api.default_entity, "project": project}
    projects = (api._service_api.execute_graphql(query, where | {"name": id})["project"] for id in ids)
    run = next((found["run"] for found in projects if found and found["run"]), None)
    return run and json.loads(run["summaryMetrics"] or "{}")


def remove_params(run: Any, names: Sequence[str]) -> None:
    """The SDK's `Config` cannot delete a key, although its records can."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    record = Record()
    for name in names:
        run.config._items.pop(name, None)
        record.config.remove.add(key=name)
    run._interface._publish(record)


def disk_size(run: Any) -> int:
    return Path(run.settings.sync_file).stat().st_size


def on_disk(run: Any, mark: str, start: int) -> bool:
    """Whether an offline run's file holds these 32 characters after the offset `start`."""
    with Path(run.settings.sync_file).open("rb") as file:
        file.seek(start)
        tail = file.read()
    return mark[:16].encode() in tail or mark[16:].encode() in tail  # a block's header may split it


def helper_died(error: Exception) -> bool:
    from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError

    return isinstance(
        error, MailboxClosedError | HandleAbandonedError | BrokenPipeError | ConnectionResetError
    )


def busy(run: Any) -> bool:
    """Whether the helper process has a request or a file upload under way."""
    result = run._interface.deliver_poll_exit().wait_or(timeout=30)
    return bool(result.response.poll_exit_response.operation_stats.total_operations)


def gave_up(run: Any, *, ended: bool) -> bool:
    """After an answer such as 403 the helper process stops uploading, and `finish` still succeeds.

    A lost config or media upload counts only at the end, so that it cannot hold up the metrics.
    """
    signs = b"filestream: fatal error"
    if ended:
        signs += b"|runupserter: failed to upload changes|runfiles: CreateRunFiles returned error"
    log = Path(run.settings.log_internal)
    if not log.exists():
        return False
    with log.open("rb") as lines:
        return any(map(re.compile(signs).search, lines))


def add_reference(artifact: Any, name: str, uri: str, version: str) -> None:
    """`artifact.add_reference` needs the file or its cloud's SDK and credentials, even with no checksum."""
    from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

    entry: Any = ArtifactManifestEntry
    artifact.manifest.add_entry(entry(path=name, ref=uri, digest=version, size=0))


def log_increment(run: Any, key: str, table: Any, earlier: list[str], *, wait: bool) -> str:
    """Uploads `table` as the increment after those at the paths `earlier`, and returns its own path.

    The public way keeps all rows in one object, and does not tell if an upload fails.
    """
    from wandb.sdk.data_types.utils import _log_table_artifact

    table._increment_num, table._previous_increments_paths = len(earlier), list(earlier)
    _log_table_artifact(table, key, run)
    path: str = table._get_artifact_entry_ref_url()
    if wait:
        table._artifact_target.artifact.wait()
    table.bind_to_run(run, key, run.step)
    return path
