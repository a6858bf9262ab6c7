"""Starting a script under `ranktrack run`, and reading what the real W&B SDK stores for it."""

import json
import sys
from collections import defaultdict
from pathlib import Path

from tests.support.readback import wandb_records

RUN = ["-m", "ranktrack", "run"]
LOCAL = {"RANKTRACK_BACKEND": "local"}


def launch(jobs, source, *arguments, start=(sys.executable,), env=LOCAL, **run):
    return jobs.run(*start, *RUN, jobs.script(source), *arguments, env=env, **run)


def wandb_rows(path):
    """The history in a run's file, with nested keys as W&B shows them."""
    histories = [record.history for record in wandb_records(path) if record.HasField("history")]
    return [
        {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in history.item}
        for history in histories
    ]


def wandb_points(folder):
    """Of the one offline run in `folder`."""
    (path,) = Path(folder).rglob("run-*.wandb")
    return wandb_points_in(path)


def wandb_points_in(path):
    points = defaultdict(list)
    for row in wandb_rows(path):
        media = tuple(key.removesuffix("_type") for key in row if key.endswith("._type"))
        for key, value in row.items():
            if isinstance(value, int | float) and not key.startswith(("_", *media)):
                points[key].append((row["_step"], value))
    return dict(points)
