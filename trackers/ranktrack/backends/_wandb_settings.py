"""What `wandb.init` is called with."""

from __future__ import annotations

import os
import sys
from typing import Any

from ranktrack._model.records import RunInfo
from ranktrack.backends._names import NOT_A_PATH, Names, Rule
from ranktrack.backends._wandb_sdk import QUIET, TIMING, user_settings

PROJECT = Rule("project", 128, r"[/\\#?%:]", NOT_A_PATH)
NAME, TAG = Rule("name", 128), Rule("tag", 64)
ID = Rule("run id", 64, r"[^A-Za-z0-9_.-]", NOT_A_PATH)


def arguments(info: RunInfo) -> tuple[dict[str, Any], Any]:
    """The arguments of `wandb.init`, and the settings that W&B's variables, files and options come to."""
    if "wandb" not in sys.modules:  # an inherited helper process would end with the training process
        os.environ.pop("WANDB_SERVICE", None)
    init, user = dict(info.options), user_settings()
    given = init.pop("settings", {})
    given = given if isinstance(given, dict) else given.model_dump(exclude_unset=True)
    user.update_from_dict(given)
    timing = {key: value for key, value in TIMING.items() if key not in user.model_fields_set}
    if info.project:
        init["project"] = Names(PROJECT, info.warn)[info.project]
    if info.name:
        init["name"] = Names(NAME, info.warn)[info.name]
    tags = [*(init.get("tags") or user.run_tags or ()), *(Names(TAG, info.warn)[tag] for tag in info.tags)]
    defaults = {
        "id": user.run_id or ID.adapt(info.id),
        "project": user.project or "uncategorized",  # W&B's own guess depends on the working directory
        "entity": user.entity,
        "mode": user.mode,
        "dir": user.root_dir,
        "resume": "allow",
        "reinit": "create_new",
    }
    return defaults | init | {"tags": tags or None, "settings": QUIET | timing | given}, user
