"""Finding the run that a restarted job should continue."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ranktrack._journal import summary
from ranktrack._model import launchers


def launch_marks(environ: Mapping[str, str], command: Sequence[str], tracker: str) -> dict[str, Any]:
    """What stays the same when torchrun restarts its workers, or Slurm requeues the job."""

    def digest(*parts: object) -> str:
        return hashlib.sha256(repr((tracker, parts)).encode()).hexdigest()[:16]

    agent, (job, requeues) = launchers.agent_folder(environ), launchers.slurm_job(environ)
    return {
        "agent": agent and digest(agent, *command),
        "job": job and digest(job, *command[:1]),
        "command": digest(*command),
        "requeues": requeues,
    }


def restarted_run(root: Path, marks: Mapping[str, Any]) -> str | None:
    """The folder name of the run that an earlier attempt of this launch left, if there is one."""
    if not (marks["agent"] or marks["requeues"]):
        return None
    same_command, same_script = [], []
    runs = summary.load_all(root, skipped=lambda message: None)
    originals = {run.id for folder, run in runs if folder.name == run.id}
    for folder, run in runs:
        if folder.name != run.id and run.id in originals:
            continue  # a copy
        if marks["agent"] and run.launch.get("agent") == marks["agent"]:
            return folder.name
        if (
            marks["job"]
            and run.launch.get("job") == marks["job"]
            and run.launch["requeues"] < marks["requeues"]
        ):
            if run.launch["command"] == marks["command"]:
                same_command.append(folder.name)
            elif run.outcome != "finished":  # a requeued script may add a flag such as --resume
                same_script.append(folder.name)
    return next(iter(same_command + same_script), None)
