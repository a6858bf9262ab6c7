"""Every use of W&B's private API, in one place, so that a new version of the SDK is easy to check against.

The only exception is `service.Interface`, which overrides methods of the private class that it extends.
tests/run/test_wandb_differential.py compares the tap with the real SDK, and fails when one of these moves.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import wandb
from wandb import util
from wandb.proto import wandb_internal_pb2, wandb_settings_pb2
from wandb.sdk import wandb_init, wandb_run, wandb_setup
from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry
from wandb.sdk.artifacts.artifact_state import ArtifactState
from wandb.sdk.artifacts.staging import get_staging_dir
from wandb.sdk.data_types.base_types.wb_value import WBValue
from wandb.sdk.data_types.utils import val_to_json
from wandb.sdk.interface.interface_shared import InterfaceShared
from wandb.sdk.lib import wbauth
from wandb.sdk.mailbox.mailbox_handle import MailboxHandle

from ranktrack import TrackerError
from ranktrack_integrations._run.patching import wrap

__all__ = ["InterfaceShared", "WBValue"]

pb: Any = wandb_internal_pb2
pb_settings: Any = wandb_settings_pb2

HOOKS: dict[str, tuple[Any, str]] = {
    "connect": (wandb_setup._WandbSetup, "ensure_service"),
    "connection": (wandb_setup._WandbSetup, "assert_service"),
    "teardown": (wandb_setup._WandbSetup, "_teardown"),
    "log in for init": (wandb_init._WandbInit, "maybe_login"),
    "take key": (wbauth.AuthApiKey, "__init__"),
    "make settings": (wandb_init._WandbInit, "make_run_settings"),
    "newest version on the server": (util, "_get_max_cli_version"),
    "print header": (wandb.Run, "_header"),
    "capture console": (wandb.Run, "_redirect"),
    "print footer": (wandb.Run, "_footer"),
    "unpickle run": (wandb.Run, "__setstate__"),
    "save": (wandb.Run, "_save"),
    "publish media": (wandb.Run, "_publish_file"),
    "log artifact": (wandb.Run, "_log_artifact"),
    "restore": (wandb_run, "restore"),
    "stage file": (wandb.Artifact, "_add_local_file"),
    "fetch logged artifact": (wandb.Artifact, "_populate_after_save"),
    "download artifact": (wandb.Artifact, "_download"),
    "download entry": (ArtifactManifestEntry, "download"),
    "update artifact": (wandb.Artifact, "_update"),
}
"""The private functions that the tap wraps, by what they do."""
_ONLY_IN_OLD_VERSIONS = {"newest version on the server"}

_LOGGED_HERE = "ranktrack:"
"""This begins the id of an artifact that the tap has stored, and that W&B's server does not know."""
_calls = threading.local()
_staged = weakref.WeakKeyDictionary[Any, list[Path]]()
"""The copies that the SDK has made of each artifact's files, for an upload."""


def check_hooks() -> None:
    """Raises `TrackerError` if the SDK lacks a function in `HOOKS`, before any is wrapped."""
    for name, (owner, attribute) in HOOKS.items():
        if not hasattr(owner, attribute) and name not in _ONLY_IN_OLD_VERSIONS:
            raise TrackerError(f"wandb {wandb.__version__} has no {attribute}: use a version that has")


def hook(name: str, wrapper: Callable[..., Any]) -> None:
    """Wraps the function that `HOOKS` has under `name`."""
    owner, attribute = HOOKS[name]
    if hasattr(owner, attribute):
        wrap(owner, attribute, wrapper)


class ReadyResult(MailboxHandle[Any]):
    """The SDK's handle for an answer from wandb-core, with an answer that is there already."""

    def __init__(self, result: Any) -> None:
        self.result = result

    @property
    def asyncer(self) -> Any:
        return wandb_setup.singleton().asyncer

    def cancel(self) -> None:
        """There is nothing left to cancel."""

    def wait_or(self, *, timeout: float | None) -> Any:
        return self.result

    async def wait_async(self, *, timeout: float | None) -> Any:
        return self.result


# The process's settings and account


def has_core() -> bool:
    """Whether the real wandb-core has been started."""
    return wandb_setup.singleton()._connection is not None


def is_offline(settings: Any = None) -> bool:
    """Whether these settings, or else the process's, are for an offline run.

    It does not load the process's settings, since the SDK then ignores later changes to its variables.
    """
    settings = settings or wandb_setup.singleton().settings_if_loaded
    mode = settings.mode if settings else os.environ.get("WANDB_MODE")
    return mode in ("offline", "dryrun")


def is_shared(settings: Any) -> bool:
    return bool(settings.mode == "shared")


def id_from_environment() -> str | None:
    """Returns the run id that WANDB_RUN_ID or `wandb.setup` has set."""
    return wandb_setup.singleton().settings.run_id


def note_given_settings(given: Any) -> None:
    """Keeps the settings that this thread is passing to `wandb.init`, for `given_settings`."""
    _calls.given = {name: getattr(given, name) for name in given.model_fields_set}


def given_settings() -> dict[str, Any]:
    """Returns what this thread passed to its last `wandb.init`, as arguments or as settings."""
    return dict(_calls.given)


def has_account(settings: Any) -> bool:
    """Whether the SDK has credentials. Without them, a call to the server would prompt for a key."""
    if settings.api_key or settings.identity_token_file or os.environ.get("WANDB_API_KEY"):
        return True
    with contextlib.suppress(wandb.Error):
        host = wbauth.HostUrl(settings.base_url)
        return bool(wbauth.session_credentials(host=host) or wbauth.read_netrc_auth(host=host.url))
    return False


def api(settings: Any, timeout: int | None = None) -> Any:
    where = {name: getattr(settings, name) for name in ("entity", "project", "base_url")}
    return wandb.Api({name: value for name, value in where.items() if value}, timeout, settings.api_key)


def fetch_run(settings: Any, project: str, run_id: str, timeout: int) -> Any:
    server = api(settings, timeout)
    return server.run(f"{settings.entity or server.default_entity}/{project}/{run_id}")


# Runs


class Attachment(NamedTuple):
    """What the SDK needs in order to make a `Run` for this run in another process."""

    settings: bytes
    record: bytes


def attachment(settings: Any, record: Any) -> Attachment:
    without_config = pb.RunRecord()
    without_config.CopyFrom(record)
    without_config.ClearField("config")
    return Attachment(settings.to_proto().SerializeToString(), without_config.SerializeToString())


def labels_of(attachment: Attachment | None) -> dict[str, Any]:
    record = pb.RunRecord.FromString(attachment.record if attachment else b"")
    return {"name": record.display_name or None, "notes": record.notes, "tags": list(record.tags)}


def settings_of(run: Any) -> Any:
    """Returns the run's settings themselves. `run.settings` would return a copy."""
    return run._settings


def config_of(run: Any) -> dict[str, Any]:
    """Returns the dictionary behind `run.config`, in which the script's edits show."""
    items: dict[str, Any] = run._config._as_dict()
    return items


def interface_of(run: Any) -> Any:
    return vars(run).get("_interface")


def key_of_open(run: Any) -> str | None:
    """Returns the id by which other processes attach, or None if the run is finished or disabled."""
    return None if vars(run).get("_is_finished") else vars(run).get("_attach_id")


def attach_if_needed(run: Any) -> None:
    """Connects a run in a child, which the SDK does when one of the run's properties is first read."""
    if vars(run).get("_attach_pid") != os.getpid():
        _ = run.dir


def twin(run: Any, mode: str) -> Any:
    """Returns a copy of the run in another mode. Offline, it checks an artifact but asks no server."""
    copy = object.__new__(wandb.Run)
    vars(copy).update(vars(run), _settings=run._settings.model_copy(update={"mode": mode}))
    return copy


def change_id(run: Any, run_id: str) -> None:
    """Gives the SDK's run the tracker's id, and renames the folder that has the id which the SDK made up."""
    settings = run._settings
    if run_id == settings.run_id:
        return
    folder = Path(settings.sync_dir)
    settings.run_id = run_id
    run._attach_id = run_id
    for number in itertools.count(1):
        try:
            Path(settings.sync_dir).mkdir()
        except FileExistsError:  # Another rank has that folder.
            settings.x_sync_dir_suffix = str(number)
        else:
            break
    folder.rename(settings.sync_dir)
    for name in (settings.sync_symlink_latest, settings.log_symlink_user, settings.log_symlink_internal):
        link = Path(name)
        with contextlib.suppress(OSError):
            target = str(link.readlink())
            if folder.name in target:
                link.unlink()
                link.symlink_to(target.replace(folder.name, Path(settings.sync_dir).name))
    if settings.resume == "auto":
        Path(settings.resume_fname).write_text(json.dumps({"run_id": run_id}))


def keep_program(settings: Any) -> None:
    """Copies the script into the run's folder, as wandb-core does for `save_code`."""
    name = settings.program_relpath or Path(settings.program_abspath).name
    copy = Path(settings.files_dir, "code", name)
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(settings.program_abspath, copy)


# Values


def encode_config(items: dict[str, Any]) -> dict[str, str]:
    """Returns each of the script's config values as JSON. An artifact is replaced by its name."""
    encoded = {}
    for key, value in list(items.items()):
        if isinstance(value, wandb.Artifact):
            value = value.name if value.is_draft() else f"wandb-artifact://{value.qualified_name}"
        if key != "_wandb":
            encoded[key] = util.json_dumps_safer(util.json_friendly(value)[0])
    return encoded


def decode_config(encoded: dict[str, str]) -> dict[str, Any]:
    return {key: json.loads(text) for key, text in encoded.items()}


def encode_for_history(run: Any, key: str, value: Any, step: int) -> Any:
    """Returns a value as W&B's history would hold it. It also moves a media file into the run's folder."""
    described = val_to_json(run, key, value, namespace=step, ignore_copy_err=True)
    return json.loads(util.json_dumps_safer_history(described))


def encode_for_summary(run: Any, key: str, value: Any) -> Any:
    """Returns a value as W&B's summary would hold it."""
    described = util.json_friendly(run._interface._summary_encode(value, key, run=run))[0]
    return json.loads(json.dumps(described, cls=util.WandBJSONEncoderOld))


def rows_logged(value: Any) -> int:
    """Returns how many rows of an incremental table earlier calls have logged."""
    if (
        isinstance(value, wandb.Table)
        and value.log_mode == "INCREMENTAL"
        and value._last_logged_idx is not None
    ):
        return value._last_logged_idx + 1
    return 0


def file_of(media: Any) -> str:
    path = getattr(media, "_path", None)
    if not path:
        raise TrackerError(f"a wandb.{type(media).__name__} has no file")
    return str(Path(path).absolute())


def caption_of(media: Any) -> str | None:
    return getattr(media, "_caption", None)


def masks_of(image: Any) -> dict[str, tuple[str, Any]]:
    """Returns the file and the class labels of each of the image's masks."""
    masks = image._masks or {}
    return {
        name: (file_of(mask), getattr(mask, "_val", {}).get("class_labels")) for name, mask in masks.items()
    }


def boxes_of(image: Any) -> dict[str, tuple[list[dict[str, Any]], Any]]:
    """Returns the boxes and the class labels of each of the image's layers of boxes."""
    return {name: (boxes._val, boxes._class_labels) for name, boxes in (image._boxes or {}).items()}


# Artifacts


def stage_file(stage: Callable[..., Any], artifact: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the SDK's copying of a file into an artifact, and notes the copy so that it can be deleted.

    The manifest is not enough for that: the SDK copies a table's file twice, and names only one of the
    copies.
    """
    entry = stage(artifact, *args, **kwargs)
    _staged.setdefault(artifact, []).append(Path(entry.local_path))
    return entry


def mark_logged(
    artifact: Any, entity: str | None, project: str | None, version: int, aliases: list[str]
) -> None:
    """Lets `artifact.wait` return, and deletes the staged copies, as W&B's uploader would."""
    if not artifact.is_draft():
        return
    for path in _staged.pop(artifact, ()):
        if path.is_relative_to(get_staging_dir()):
            path.unlink(missing_ok=True)
    result = pb.Result()
    about = [entity or "", project, f"v{version}", sorted(aliases)]
    result.response.log_artifact_response.artifact_id = _LOGGED_HERE + json.dumps(about)
    artifact._save_handle = ReadyResult(result)


def references_of(artifact: Any) -> dict[str, dict[str, Any]]:
    """Returns what the SDK needs in order to download each of an artifact's references."""
    return {
        str(entry.path): {"ref": entry.ref, "digest": entry.digest, "size": entry.size, "extra": entry.extra}
        for entry in artifact.manifest.entries.values()
        if not entry.local_path
    }


def rebuild(name: str, location: Path | str, about: dict[str, Any]) -> Any:
    """Returns a draft of a stored artifact, whose entries are the run's own copies."""
    artifact = wandb.Artifact(
        re.sub(r"[^\w.-]", "-", name, flags=re.ASCII),
        about["type"],
        about.get("description"),
        about.get("metadata"),
    )
    references = about.get("references", {})
    for path, fields in references.items():
        artifact.manifest.add_entry(ArtifactManifestEntry(path=path, **fields))
    if isinstance(location, str) and not references:
        artifact.add_reference(location, checksum=False)
    elif isinstance(location, Path):
        files = sorted(location.rglob("*")) if location.is_dir() else [location]
        for file in filter(Path.is_file, files):
            path = file.relative_to(location).as_posix() if file != location else Path(name).name
            artifact.add_file(str(file), path, skip_cache=True, policy="immutable")
    artifact.finalize()
    return artifact


def download(fetch: Callable[..., Any], artifact: Any, root: str, **options: Any) -> Any:
    """Wraps the SDK's download, which would ask the server for the files of an artifact that a run has."""
    if not was_logged_here(artifact):
        return fetch(artifact, root, **options)
    Path(root).mkdir(parents=True, exist_ok=True)
    for path in artifact.manifest.entries:
        try:
            if path.startswith(str(options.get("path_prefix") or "")):
                artifact.get_entry(path).download(root, options.get("skip_cache"))
        except FileNotFoundError as error:
            if not options.get("allow_missing_references"):
                raise
            wandb.termwarn(str(error))
    return root


def download_entry(fetch: Callable[..., Any], entry: Any, root: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Wraps the download of one file. All ranks may ask for the same path, so a whole copy is moved there."""
    artifact = entry.parent_artifact()
    if not (was_logged_here(artifact) and entry.local_path):
        return fetch(entry, root, *args, **kwargs)
    path = Path(artifact._add_download_root(root), entry.path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent.parent) as folder:
        Path(shutil.copy(entry.local_path, folder)).replace(path)
    return os.path.join(artifact._add_download_root(root), entry.path)  # noqa: PTH118 - It keeps a leading "./".


def was_logged_here(artifact: Any) -> bool:
    return isinstance(artifact._save_handle, ReadyResult)


def fill_in_logged(fetch: Callable[[Any, str], None], artifact: Any, artifact_id: str) -> None:
    """Gives an artifact what `wait` would fetch from the server."""
    if not was_logged_here(artifact):
        fetch(artifact, artifact_id)
        return
    entity, project, version, aliases = json.loads(artifact_id.removeprefix(_LOGGED_HERE))
    artifact._digest = artifact.digest
    artifact._size = artifact.size
    artifact._file_count = len(artifact.manifest.entries)
    artifact._id = f"{artifact.name}:{version}"
    fields = {"entity": entity, "project": project, "version": version, "name": artifact._id}
    for field, value in fields.items():
        setattr(artifact, f"_{field}", value)
        setattr(artifact, f"_source_{field}", value)
    artifact._aliases = aliases
    artifact._saved_aliases = list(aliases)
    artifact._state = ArtifactState.COMMITTED
