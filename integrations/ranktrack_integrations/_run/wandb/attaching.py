"""Decides whether a call of `wandb.init` attaches to a run, in place of being that run's training.

It does in these cases:

1. The launch has `--attach`.
2. The process is a *secondary*, which W&B's shared mode marks with `x_primary=False`.
3. It continues a run with another `job_type` than the training's, or with `x_update_finish_state=False`.
4. It continues a run that is live, and is no restart of that run's command.

Each rank of a job decides for itself, and the lowest rank's call counts, as it does for all labels. So the
secondaries among the primary's own ranks stay in the training.
"""

from __future__ import annotations

import dataclasses
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from ranktrack._api.factory import open_separate_tracker
from ranktrack._api.settings import resolve_settings
from ranktrack._coordinator.runs.choice import marks_of
from ranktrack._coordinator.runs.plan import this_start
from ranktrack._journal.layout import is_run
from ranktrack._journal.read import summary
from ranktrack._model import roles
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.secrets import process_masker
from ranktrack_integrations._run.tracking import tracking, variable
from ranktrack_integrations._run.trials import Labels
from ranktrack_integrations._run.wandb import sdk

_PRIMARY_SECONDS = 10.0
"""A secondary waits this long for its primary, and then makes the run for it."""
_POLL_SECONDS = 0.1


def as_attached(labels: Labels, run: Path, settings: Any, given: dict[str, Any]) -> Labels:
    """Returns the labels with which the process attaches to the run.

    Its role is its job type, or else the first word of its `x_label`. The rest of a label tells the processes
    of one kind apart, as in "rollout-3", and these must add to the same series.
    """
    label = given.get("x_label") or os.environ.get("WANDB_X_LABEL", "")
    role = settings.run_job_type or next(iter(re.findall("[A-Za-z]+", label)), roles.DEFAULT_ROLE)
    return labels | {
        "attach": variable("attach") or str(run),
        "role": variable("role") or roles.as_role(role),
        "run_id": None,
        "outer_id": None,
        "fork": None,
    }


def find_primary(run_id: str, labels: Labels) -> bool:
    """Sees to it that a secondary's run exists. Returns False on a rank that leaves that to its rank 0."""
    folder = Path(tracking.launch.root, run_id)
    tracking.leave_inherited_rank()
    tracker = tracking.tracker
    is_later_rank = bool(tracking.rank)
    if not (is_later_rank or tracking.is_used) and _is_written_here(folder):
        tracking.drop()  # RANKTRACK_RUN_ID has given this process's pending run the primary's folder.
    end = time.monotonic() + _PRIMARY_SECONDS
    while not is_run(folder) and time.monotonic() < end:
        if tracker and is_later_rank and tracker.run_id == run_id:  # Its rank 0 is on another node.
            return False
        time.sleep(_POLL_SECONDS)
    if not (is_run(folder) or is_later_rank):
        _make_empty_run(run_id, labels)
    return is_run(folder)


def is_another_job(folder: Path, earlier: EarlierRun, settings: Any, given: dict[str, Any]) -> bool:
    """Whether a process that continues the `earlier` run is something other than its training."""
    if not is_run(folder):
        return False
    if not (settings.x_update_finish_state or given.get("x_primary")):
        return True
    return _has_another_job_type(earlier, settings.run_job_type) or _joins_live_run(folder, settings)


def _has_another_job_type(earlier: EarlierRun, job_type: str | None) -> bool:
    if not job_type:
        return False
    if "job_type" in earlier.kept:
        return bool(job_type != earlier.kept["job_type"])
    # The run was not made by this tap, so only its command tells what its training was.
    run = tracking.launch.read_run(earlier.run_id)
    command = run.provenance.get("command", "") if run else ""
    return bool(command) and Path(sys.argv[0]).stem not in command


def _joins_live_run(folder: Path, settings: Any) -> bool:
    run = summary.load(folder)
    if _is_written_here(folder) or not summary.writer_is_alive(run, folder):
        return False
    launched = resolve_settings(dir=tracking.launch.root)
    command = process_masker.command(launched.command)
    own = marks_of(os.environ, command, launched.config, start=this_start())
    is_restart = own.command == run.launch.get("command") and own.start != run.launch.get("start")
    return sdk.is_shared(settings) or not is_restart


def _is_written_here(folder: Path) -> bool:
    if not is_run(folder):
        return False
    marks = summary.load(folder).launch
    return marks.get("process_id") == os.getpid() and marks.get("start") == this_start()


def _make_empty_run(run_id: str, labels: Labels) -> None:
    """Makes a run that the primary continues when it comes. Being unnamed, it is no earlier run to W&B."""
    settings = resolve_settings(
        variable("backend") or labels["backend"],
        project=labels["project"],
        run_id=run_id,
        dir=tracking.launch.root,
        mode="offline",
        console="off",
        system_metrics=False,
        diagnose=False,
    )
    # In this mode nothing is delivered, and the user is not told to sync the run either.
    open_separate_tracker(dataclasses.replace(settings, defer=True, mode="empty")).finish()
