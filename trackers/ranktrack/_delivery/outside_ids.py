"""Decides which run gets an id from outside, such as MLFLOW_RUN_ID, which all runs of a job can see.

The first run that asks for an id claims it, by an exclusive file beside the run folders. Each run notes
the answers in its own folder, so it keeps its id when it is resumed, or synced without the variable.
Runs in other places cannot see the claim, so the backend is asked too before anything is sent. It keeps the
claim in `ranktrack.claimed_by`, or on W&B in `_ranktrack_claimed_by`. `ranktrack sync` gives an id that no
run has claimed to the first run of which the backend has nothing yet.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
from pathlib import Path

from ranktrack._delivery import cursors
from ranktrack._journal import attached
from ranktrack._journal.layout import replace_file
from ranktrack._journal.read import summary
from ranktrack._model.backend import OptionalMembers
from ranktrack._model.records import RunInfo

VARIABLES = {"comet": "COMET_EXPERIMENT_KEY", "mlflow": "MLFLOW_RUN_ID", "wandb": "WANDB_RUN_ID"}
"""The variable by which each vendor lets a job name its run."""
CLAIMS = ".outside-ids"
"""The folder, beside the run folders, that has a file for each id which a run has claimed."""
_ANSWERS = "outside-ids"
"""The file, beside a backend's saved cursors, that has the run's own answers."""

_seen_by_this_process: set[tuple[str, str]] = set()
"""Each backend and id that a run of this process was offered.

Those runs may lie in different folders, where they would not see each other's claim.
"""


def claim_variable(folder: Path, backend: str) -> None:
    """Claims the id in the backend's variable for a run that is starting, unless another run has it.

    The training process calls this, because its uploaders may start in any order.
    """
    offered = os.environ.get(VARIABLES.get(backend, ""))
    if not offered or attached.role_of(folder):
        return
    is_first = (backend, offered) not in _seen_by_this_process
    _seen_by_this_process.add((backend, offered))
    with contextlib.suppress(OSError):  # The uploader tries again, and reports the error.
        answers = _Answers(folder, backend)
        if offered not in answers:
            answers.note(offered, is_first and _claim(folder, backend, offered))


def resolved(info: RunInfo, backend: OptionalMembers, name: str, *, is_sync: bool) -> RunInfo:
    """Returns `info` with the `outside_id` that this run may use on the backend called `name`."""

    def has_begun(outside_id: str) -> bool:
        destination = backend.destination(dataclasses.replace(info, outside_id=outside_id))
        return cursors.path_for(info.dir, name, destination).exists()

    answers = _Answers(info.dir, name)
    offered = backend.offered_id(info)
    if offered and offered not in answers:
        is_first = summary.load(info.dir).launch.get("number", 0) == 0
        is_elsewhere = is_sync and cursors.furthest(info.dir, name).offset > 0
        # A run takes an id if it has begun under it. Otherwise only a process's first run does, and `sync`
        # gives none to a run that is partly delivered elsewhere.
        may_claim = has_begun(offered) or (is_first and not is_elsewhere)
        answers.note(offered, may_claim and _claim(info.dir, name, offered))
    claimed = answers.latest_claim()
    if claimed and not has_begun(claimed):
        claimant = backend.claimant(dataclasses.replace(info, outside_id=claimed))
        if claimant not in (None, info.id):
            answers.note(claimed, False)
    claimed = answers.latest_claim()
    if offered and offered not in (claimed, info.id):
        info.warn(
            f"the id {offered!r} from {VARIABLES.get(name, 'its settings')} names only the first run "
            "that sees it, so this run is kept apart"
        )
    return dataclasses.replace(info, outside_id=claimed)


class _Answers:
    """The stored list of each id that a run was offered for one backend, and whether the run got it."""

    def __init__(self, folder: Path, backend: str) -> None:
        self._path = cursors.folder_for(folder, backend) / _ANSWERS
        try:
            self._answers: dict[str, bool] = json.loads(self._path.read_bytes())
        except (FileNotFoundError, ValueError):
            self._answers = {}

    def __contains__(self, outside_id: str) -> bool:
        return outside_id in self._answers

    def latest_claim(self) -> str:
        """Returns the id that the run has got last, or "" if it has got none."""
        return next((each for each in reversed(self._answers) if self._answers[each]), "")

    def note(self, outside_id: str, is_claimed: bool) -> None:
        self._answers[outside_id] = is_claimed
        # Without `parents`, a run folder that was moved is not created again.
        self._path.parent.parent.mkdir(exist_ok=True)
        self._path.parent.mkdir(exist_ok=True)
        replace_file(self._path, json.dumps(self._answers).encode())


def _claim(folder: Path, backend: str, outside_id: str) -> bool:
    """Claims an id for the run in `folder`, and returns whether that run has it."""
    name = hashlib.sha256(ascii((backend, outside_id)).encode()).hexdigest()[:32]
    path = folder.parent / CLAIMS / name
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("x") as file:
            file.write(ascii(folder.name))
    except FileExistsError:
        return path.read_text() == ascii(folder.name)
    except PermissionError:  # Where only the run's own folder can be written, the backend decides.
        pass
    return True
