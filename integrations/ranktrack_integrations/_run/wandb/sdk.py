"""W&B's private API for objects and globals. `run.py` also fills in the private fields of `wandb.Run`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb
from wandb.plot.custom_chart import CustomChart
from wandb.sdk.artifacts.artifact_state import ArtifactState
from wandb.sdk.artifacts.staging import get_staging_dir
from wandb.sdk.data_types.base_types.wb_value import WBValue
from wandb.sdk.lib import config_util, module
from wandb.sdk.wandb_config import Config
from wandb.sdk.wandb_helper import parse_config
from wandb.sdk.wandb_metric import Metric
from wandb.sdk.wandb_summary import Summary

from ranktrack import TrackerError
from ranktrack_integrations._run.patching import wrap
from ranktrack_integrations._run.reports import report

__all__ = ["CustomChart", "Metric", "WBValue"]

_GLOBALS = (
    *("config", "summary", "log", "save", "use_artifact", "log_artifact", "define_metric", "alert"),
    *("mark_preempting", "log_model", "use_model", "link_model", "watch", "unwatch"),
)


def set_current(run: Any) -> None:
    """Points `wandb.run`, `wandb.log` and so on to `run`, which may be None."""
    if run is None:
        module.unset_globals()  # type: ignore[no-untyped-call]
    else:
        vars(wandb).update({name: getattr(run, name) for name in _GLOBALS}, run=run)


def wrap_attach(wrapper: Callable[..., Any]) -> None:
    wrap(wandb, "_attach", wrapper)
    vars(wandb)["attach"] = vars(wandb)["_attach"]


def given_config(arguments: dict[str, Any]) -> dict[str, Any]:
    """What these arguments of `wandb.init` put into the config."""
    only = {name: arguments.get(f"config_{name}_keys") for name in ("include", "exclude")}
    return dict(parse_config(arguments.get("config") or {}, **only))  # type: ignore[no-untyped-call]


def new_config(items: dict[str, Any], settings: Any, changed: Callable[[dict[str, Any]], None]) -> Any:
    """A sweep's values are merged into the items, and the script cannot change them."""

    def callback(key: str = "", val: Any = None, data: dict[str, Any] | None = None) -> None:
        changed({key: val} if data is None else data)

    def name_of(key: str, artifact: Any) -> Any:
        report(f"the config's {key!r} holds the name of its artifact, and not the artifact")
        return getattr(artifact, "name", artifact)

    config: Any = Config()  # type: ignore[no-untyped-call]
    config._set_artifact_callback(name_of)
    config.update(items, allow_val_change=True)
    if path := settings.sweep_param_path:
        config.merge_locked(config_util.dict_from_config_file(path) or {}, "sweep", _allow_val_change=True)
    config._set_callback(callback)
    return config


def new_summary(read: Callable[[], dict[str, Any]], changed: Callable[[dict[str, Any]], None]) -> Any:
    def callback(record: Any) -> None:
        if record.remove:
            report("deleting from run.summary is not carried over")
        changed({".".join(item.key): item.value for item in record.update})

    summary = Summary(read)
    summary._set_update_callback(callback)
    return summary


def file_of(media: Any) -> str:
    if not (path := getattr(media, "_path", None)):
        raise TrackerError(f"a wandb.{type(media).__name__} has no file")
    return str(path)


def caption_of(media: Any) -> str | None:
    return getattr(media, "_caption", None)


def has_overlays(image: Any) -> bool:
    return bool(image._masks or image._boxes)


def was_logged_by_us(artifact: Any) -> bool:
    return bool(artifact._id == f"{artifact.name}:{artifact._version}")


def mark_logged(artifact: Any, version: int) -> None:
    """So that `wait` returns, and `version` is known. W&B's uploader would have deleted the staged copies."""
    for entry in artifact.manifest.entries.values():
        if entry.local_path and Path(entry.local_path).is_relative_to(get_staging_dir()):
            Path(entry.local_path).unlink(missing_ok=True)
    artifact._state, artifact._digest = ArtifactState.COMMITTED, artifact.digest
    artifact._entity, artifact._project = artifact._entity or "", artifact._project or ""
    artifact._id, artifact._version = f"{artifact.name}:v{version}", f"v{version}"
