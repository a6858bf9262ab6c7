"""W&B's private API, and all of it that we use.

Each function says why the public way does not do. The tests run them on the oldest and the newest supported
SDK.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ranktrack.backends._conversions import PointRow

QUIET: dict[str, Any] = {
    # What the SDK collects by itself would describe the uploader, not the training.
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "disable_git": True,
    "disable_code": True,
    "label_disable": True,
    "silent": True,
    "save_code": False,
    "x_save_requirements": False,
    # On SageMaker, each attempt would get a random id, and the job's unmasked settings.
    "sagemaker_disable": True,
    "program": "ranktrack",
    "console": "off",
    # The UI's stop button would interrupt this process, which is not the training.
    "stop_fn": lambda: None,
}
TIMING = {"init_timeout": 20, "x_transaction_log_flush_interval": 0.1}
"""Unless the user sets them, `init` soon leaves retrying to the uploader, and the run's file is kept
current.
"""
API_TIMEOUT = 5
"""The seconds that a question to the server may take."""
_HELPER_TIMEOUT = 30
"""The seconds that the helper process may take to answer a question."""
_ROWS_PER_WAIT = 100
"""After this many rows, `log_rows` waits for the SDK's thread."""
_FILE_HEADER_BYTES = 7
"""A run's file begins with W&B's signature. LevelDB's log format follows."""
_BLOCK_BYTES = 32768
"""That format cuts records into chunks, none of which crosses the end of a block of this size."""
_CHUNK_HEADER = struct.Struct("<4xHB")
"""A chunk begins with its checksum, its length and its type."""
_WHOLE_RECORD = 1
_FIRST_CHUNK = 2
_LAST_CHUNK = 4
"""These are the types of chunk that begin or end a record."""


def user_settings() -> Any:
    """Returns what W&B's files and variables say. Unlike `wandb.setup()`, this starts no helper process."""
    import wandb

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def has_credentials(server: str) -> bool:
    """Returns whether the user has logged in to this server. If not, `wandb.init` would prompt.

    The public `wandb.login` would rewrite the user's settings file.
    """
    from wandb.sdk.lib.wbauth import authenticate_session

    return authenticate_session(host=server, source="ranktrack", prompt=False) is not None


def start(arguments: dict[str, Any]) -> Any:
    """Calls `wandb.init`, and cleans up if it fails.

    The SDK would refuse a new try, saying that the id is in use.
    """
    import wandb
    from wandb.sdk.wandb_setup import singleton

    try:
        with _outside_the_sweep_unless_named(arguments["id"]):
            return wandb.init(**arguments)
    except wandb.Error:
        with contextlib.suppress(AssertionError):  # It may have failed before it had a helper process.
            singleton().assert_service().inform_finish(arguments["id"])
        raise


@contextlib.contextmanager
def _outside_the_sweep_unless_named(run_id: str) -> Iterator[None]:
    """Hides a sweep or W&B Launch from `init`, which would replace `run_id` by the one in WANDB_RUN_ID."""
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
    """Does what `run.log` does for each row, without its type checks and its wait for the SDK's thread."""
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
        waits = count % _ROWS_PER_WAIT == 0 or count == len(rows)
        run._interface._publish(record, nowait=not waits)


def stored_run(api: Any, run: Any) -> tuple[dict[str, Any], dict[str, Any], int]:
    """Returns the server's summary, config and last row number.

    The public `api.run` takes several requests.
    """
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
    """Returns the summary of the first of these runs that exists, or None.

    The public `api.run` raises the same error for a missing run as for an outage.
    """
    import wandb

    query = """query Exists($entity: String!, $project: String!, $name: String!) {
        project(name: $project, entityName: $entity) { run(name: $name) { summaryMetrics } }
    }"""
    api: Any = wandb.Api({"base_url": server.base_url}, API_TIMEOUT, server.api_key)
    where = {"entity": entity or api.default_entity, "project": project}
    for run_id in ids:
        found = api._service_api.execute_graphql(query, where | {"name": run_id})["project"]
        if found and found["run"]:
            return json.loads(found["run"]["summaryMetrics"] or "{}")
    return None


def remove_params(run: Any, names: Sequence[str]) -> None:
    """Removes keys from the run's config. The SDK's `Config` cannot delete one, although its records can."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    record = Record()
    for name in names:
        run.config._items.pop(name, None)
        record.config.remove.add(key=name)
    run._interface._publish(record)


def disk_size(run: Any) -> int:
    """Returns the size of the run's file, in which the helper process stores all records."""
    return Path(run.settings.sync_file).stat().st_size


def is_on_disk(run: Any, mark: str, start: int) -> bool:
    """Returns whether an offline run's file holds the 32 characters of `mark` after the offset `start`."""
    with Path(run.settings.sync_file).open("rb") as file:
        file.seek(start)
        tail = file.read()
    # Either half will do, since the header of a new block may split the mark.
    return mark[:16].encode() in tail or mark[16:].encode() in tail


def is_exit_on_disk(file: Path, start: int) -> bool:
    """Returns whether an offline run's file holds its exit record, which lies after the offset `start`."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    return any(Record.FromString(data).HasField("exit") for data in _records_in(file, start))


def _records_in(file: Path, start: int) -> Iterator[bytes]:
    """Yields the complete records of a run's file, beginning with the block that has the offset `start`."""
    block = start // _BLOCK_BYTES
    with file.open("rb") as reader:
        reader.seek(block * _BLOCK_BYTES)
        data = reader.read()
    offset = _FILE_HEADER_BYTES if block == 0 else 0
    record: bytes | None = None  # It is None within a record that began in an earlier block.
    while offset + _CHUNK_HEADER.size <= len(data):
        room = _BLOCK_BYTES - offset % _BLOCK_BYTES
        if room < _CHUNK_HEADER.size:  # The rest of the block is padding.
            offset += room
            continue
        length, chunk_type = _CHUNK_HEADER.unpack_from(data, offset)
        begin = offset + _CHUNK_HEADER.size
        offset = begin + length
        if offset > len(data):  # The chunk is being written.
            return
        if chunk_type in (_WHOLE_RECORD, _FIRST_CHUNK):
            record = b""
        if record is not None:
            record += data[begin:offset]
            if chunk_type in (_WHOLE_RECORD, _LAST_CHUNK):
                yield record


def helper_died(error: Exception) -> bool:
    """Returns whether the error means that the SDK has lost its helper process."""
    from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError

    return isinstance(
        error, MailboxClosedError | HandleAbandonedError | BrokenPipeError | ConnectionResetError
    )


def is_busy(run: Any) -> bool:
    """Returns whether the helper process has a request or a file upload under way."""
    result = run._interface.deliver_poll_exit().wait_or(timeout=_HELPER_TIMEOUT)
    return bool(result.response.poll_exit_response.operation_stats.total_operations)


def gave_up(run: Any, *, ended: bool) -> bool:
    """Returns whether the helper process has logged that it dropped data.

    After an answer such as 403 it stops uploading, and `finish` still succeeds. A lost config or media upload
    counts only once the run has `ended`, so that it cannot hold up the metrics.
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
    """Adds a URI to an artifact without looking at what it names.

    The public `artifact.add_reference` needs the file, or its cloud's SDK and credentials, even with no
    checksum.
    """
    from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

    entry: Any = ArtifactManifestEntry
    artifact.manifest.add_entry(entry(path=name, ref=uri, digest=version, size=0))


def log_increment(run: Any, key: str, table: Any, earlier: list[str], *, wait: bool) -> str:
    """Uploads `table` as the increment after those at the paths `earlier`, and returns its own path.

    The public way keeps all rows in one object, and does not tell if an upload fails.
    """
    from wandb.sdk.data_types.utils import _log_table_artifact

    table._increment_num = len(earlier)
    table._previous_increments_paths = list(earlier)
    _log_table_artifact(table, key, run)
    path: str = table._get_artifact_entry_ref_url()
    if wait:
        table._artifact_target.artifact.wait()
    table.bind_to_run(run, key, run.step)
    return path
