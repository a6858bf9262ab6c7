"""The names that W&B accepts, and the arguments of `wandb.init`."""

from __future__ import annotations

import os
import sys
from typing import Any

from ranktrack._model.records import RunInfo
from ranktrack.backends._names import NOT_A_PATH, AdaptedNames, NameRule
from ranktrack.backends._sdk import WANDB
from ranktrack.backends.wandb._private_api import QUIET, TIMING, user_settings

STEP = "step"
"""The key of ranktrack's step.

W&B drops a row whose own step goes back, so ours is a value in the row, and is declared as the x axis.
"""
_RESERVED = rf"^_|^{STEP}$|^ranktrack/"
KEY = NameRule("key", 1024, reserved=_RESERVED)
MEDIA = NameRule("media key", 150, r'[\\<>:"|?*]', f"{NOT_A_PATH}|{_RESERVED}", file=True)
PROJECT = NameRule("project", 128, r"[/\\#?%:]", NOT_A_PATH)
NAME = NameRule("name", 128)
GROUP = NameRule("group", 128)
TAG = NameRule("tag", 64)
ID = NameRule("run id", 64, r"[^A-Za-z0-9_.-]", NOT_A_PATH)


class HistoryKeys(AdaptedNames):
    """Adapts keys for a run's history.

    W&B does not show keys under `system/`, so they move below a prefix that no other key can have.
    """

    def __missing__(self, name: str) -> str:
        adapted = super().__missing__(name)
        self[name] = f"ranktrack/{adapted}" if adapted.startswith("system/") else adapted
        return self[name]


def arguments(info: RunInfo) -> tuple[dict[str, Any], Any]:
    """Returns the arguments of `wandb.init`, and the settings that W&B's variables, files and options
    give.
    """
    user = _user_settings()
    with WANDB.blamed():
        known = type(user).model_fields.keys()
    init = {key: value for key, value in info.options.items() if key != "settings"}
    given = _given_settings(info)
    for key in sorted(given.keys() - known):
        info.warn(f"{WANDB.installed} has no setting {key!r}, so it is left out: check it, or {WANDB.cure}")
    user.update_from_dict({key: value for key, value in given.items() if key in known})
    timing = {key: value for key, value in TIMING.items() if key not in user.model_fields_set}
    if info.project:
        init["project"] = AdaptedNames(PROJECT, info.warn)[info.project]
    if info.name:
        init["name"] = AdaptedNames(NAME, info.warn)[info.name]
    if info.group:
        init["group"] = AdaptedNames(GROUP, info.warn)[info.group]
    if info.notes is not None:
        init["notes"] = info.notes
    tag_names = AdaptedNames(TAG, info.warn)
    tags = [*(init.get("tags") or user.run_tags or ()), *(tag_names[tag] for tag in info.tags)]
    defaults = {
        "id": _given_id(info) or outside_id(info) or ID.adapt(info.id),
        # W&B's own guess at a project depends on the working directory.
        "project": user.project or "uncategorized",
        "entity": user.entity,
        "mode": user.mode,
        "dir": user.root_dir,
        "resume": "allow",
        "reinit": "create_new",
    }
    settings = {key: value for key, value in (QUIET | timing | given).items() if key in known}
    return defaults | init | {"tags": tags or None, "settings": settings}, user


def outside_id(info: RunInfo) -> str | None:
    """Returns the id in W&B's variables or files, or the one claimed from them, unless the options have
    one.
    """
    if _given_id(info):
        return None
    return _user_settings().run_id if info.outside_id is None else info.outside_id


def _given_id(info: RunInfo) -> str | None:
    return info.options.get("id") or _given_settings(info).get("run_id")


def _given_settings(info: RunInfo) -> dict[str, Any]:
    """Returns the option `settings` as a dict. The user may have given a `wandb.Settings`."""
    given = info.options.get("settings", {})
    return dict(given if isinstance(given, dict) else given.model_dump(exclude_unset=True))


def _user_settings() -> Any:
    """Imports the SDK, and returns what W&B's files and variables say."""
    if "wandb" not in sys.modules:  # An inherited helper process would end with the training process.
        os.environ.pop("WANDB_SERVICE", None)
    WANDB.require()
    with WANDB.blamed():
        return user_settings()
