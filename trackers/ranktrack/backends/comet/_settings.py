"""Works out the arguments of `comet_ml.start` from the run, the user's options and Comet's own settings."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ranktrack._model.records import RunInfo
from ranktrack.backends._names import AdaptedNames, NameRule, digest, shorten
from ranktrack.backends._sdk import COMET
from ranktrack.backends.comet._private_api import resolve

NAME = NameRule("name", 100)
_LONGEST_RUN_NAME = 1000
"""The characters that Comet keeps of an experiment's name."""
_KEY_LENGTH = 32
"""The fewest characters that Comet accepts as an experiment's key."""

_VARIABLES = {
    "COMET_DISABLE_AUTO_LOGGING": "1",
    # The uploader tries again by itself, and tells the user.
    "COMET_HTTP_SESSION_RETRY_TOTAL": "0",
    "COMET_GET_OR_ADD_EXPERIMENT_RETRY_TOTAL": "0",
}
_START_OPTIONS = ("api_key", "workspace", "project_name", "experiment_key", "mode", "online")
"""The options that go to `comet_ml.start`. All others go to its `ExperimentConfig`."""
_AUTOMATIC_LOGGING = (
    "log_code",
    "log_graph",
    "log_env_details",
    "log_git_metadata",
    "log_git_patch",
    "parse_args",
    "auto_output_logging",
    "auto_param_logging",
    "auto_metric_logging",
    "auto_log_co2",
)
"""These are off unless the user's options say otherwise, since they would describe the uploader."""


def settings(info: RunInfo) -> tuple[dict[str, Any], Any, str]:
    """Returns the arguments of `comet_ml.start`, its `ExperimentConfig`, and the server or offline folder."""
    _load_sdk()
    import comet_ml

    given = {key: value for key, value in info.options.items() if key in _START_OPTIONS}
    if info.project:
        given["project_name"] = AdaptedNames(NAME, info.warn)[info.project]
    with COMET.blamed():
        chosen, server = resolve(given)
    # Keys are unique across all of Comet, where a run id such as "baseline" is not.
    given_key = info.options.get("experiment_key") or outside_id(info)
    key = given_key or digest(repr((chosen.workspace, chosen.project, info.id)), _KEY_LENGTH)
    start = given | {"api_key": chosen.api_key, "online": chosen.online, "experiment_key": key}
    # The mode "create" is never passed on, since a later attempt could not continue the experiment.
    start["mode"] = "get" if chosen.mode == "get" and given_key else "get_or_create"

    options: dict[str, Any] = dict.fromkeys(_AUTOMATIC_LOGGING, False) | {"display_summary_level": 0}
    options |= {key: value for key, value in info.options.items() if key not in _START_OPTIONS}
    with COMET.blamed():
        config = comet_ml.ExperimentConfig(**options)
    config.name = shorten(info.name, _LONGEST_RUN_NAME) if info.name else config.name
    tags = AdaptedNames(NAME, info.warn)
    config.tags = [*(config.tags or []), *(tags[tag] for tag in info.tags)]
    if chosen.online:
        return start, config, server
    config.offline_directory = str(Path(config.offline_directory or ".cometml-runs").expanduser().absolute())
    return start, config, config.offline_directory


def outside_id(info: RunInfo) -> str | None:
    """Returns the key in Comet's variables or files, or the one claimed from them.

    A key in the options overrules both, and gives None.
    """
    if info.options.get("experiment_key"):
        return None
    if info.outside_id is not None:
        return info.outside_id
    _load_sdk()
    with COMET.blamed():
        key: str | None = resolve({"mode": "get_or_create"})[0].experiment_key
    return key


def _load_sdk() -> None:
    for variable, value in _VARIABLES.items():
        os.environ.setdefault(variable, value)
    COMET.require()
