"""What `wandb.init` is called with."""

from __future__ import annotations

import os
import sys
from typing import Any

from ranktrack._model.records import RunInfo
from ranktrack.backends._names import NOT_A_PATH, Names, Rule
from ranktrack.backends._sdk import WANDB
from ranktrack.backends._wandb_sdk import QUIET, TIMING, user_settings

PROJECT = Rule("project", 128, r"[/\\#?%:]", NOT_A_PATH)
NAME, GROUP, TAG = Rule("name", 128), Rule("group", 128), Rule("tag", 64)
ID = Rule("run id", 64, r"[^A-Za-z0-9_.-]", NOT_A_PATH)


def arguments(info: RunInfo) -> tuple[dict[str, Any], Any]:
    """The arguments of `wandb.init`, and the settings that W&B's variables, files and options come to."""
    if "wandb" not in sys.modules:  # an inherited helper process would end with the training process
        os.environ.pop("WANDB_SERVICE", None)
    WANDB.require()
    with WANDB.blamed():
        init, user = dict(info.options), user_settings()
        known = type(user).model_fields.keys()
    given = init.pop("settings", {})
    given = given if isinstance(given, dict) else given.model_dump(exclude_unset=True)
    for key in sorted(given.keys() - known):
        info.warn(f"{WANDB.installed} has no setting {key!r}, so it is left out: check it, or {WANDB.cure}")
    user.update_from_dict({key: value for key, value in given.items() if key in known})
    timing = {key: value for key, value in TIMING.items() if key not in user.model_fields_set}
    if info.project:
        init["project"] = Names(PROJECT, info.warn)[info.project]
    if info.name:
        init["name"] = Names(NAME, info.warn)[info.name]
    if info.group:
        init["group"] = Names(GROUP, info.warn)[info.group]
    if info.notes is not None:
        init["notes"] = info.notes
    tag_names = Names(TAG, info.warn)
    tags = [*(init.get("tags") or user.run_tags or ()), *(tag_names[tag] for tag in info.tags)]
    defaults = {
        "id": user.run_id or ID.adapt(info.id),
        "project": user.project or "uncategorized",  # W&B's own guess depends on the working directory
        "entity": user.entity,
        "mode": user.mode,
        "dir": user.root_dir,
        "resume": "allow",
        "reinit": "create_new",
    }
    settings = {key: value for key, value in (QUIET | timing | given).items() if key in known}
    return defaults | init | {"tags": tags or None, "settings": settings}, user
