"""Decides which run gets an id from outside, such as MLFLOW_RUN_ID, which all runs of a job can see.

The first run that asks for an id claims it, by an exclusive file beside the run folders. Each run notes
the answers in its own folder, so it keeps its id when it is resumed, or synced without the variable.
Runs in other places cannot see the claim, so the backend is asked too before anything is sent.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Protocol, runtime_checkable

from ranktrack._delivery import cursors
from ranktrack._journal.layout import replace_file
from ranktrack._journal.read import summary
from ranktrack._model.records import RunInfo

VARIABLES = {"comet": "COMET_EXPERIMENT_KEY", "mlflow": "MLFLOW_RUN_ID", "wandb": "WANDB_RUN_ID"}
CLAIMS = ".outside-ids"
_ANSWERS = "outside-ids"

_seen_by_this_process: set[tuple[str, str]] = set()
"""Backends and ids. The trackers of one process may have different runs folders."""


@runtime_checkable
class TakesOutsideIds(Protocol):
    """A backend whose vendor has a setting that names the run."""

    def destination(self, info: RunInfo) -> str: ...

    def offered_id(self, info: RunInfo) -> str | None:
        """The id in the vendor's variables or files, unless `info.options` has one."""

    def claimant(self, info: RunInfo) -> str | None:
        """The id of the run that has used `info.outside_id` on the server, if any has."""


def claim_variable(folder: Path, backend: str) -> None:
    """Claims the id in the backend's variable for a run that is starting, unless another run has it.

    The training process calls this, because its uploaders may start in any order.
    """
    offered = os.environ.get(VARIABLES.get(backend, ""))
    if not offered:
        return
    is_first = (backend, offered) not in _seen_by_this_process
    _seen_by_this_process.add((backend, offered))
    with contextlib.suppress(OSError):  # The uploader tries again, and reports the error.
        answers = _Answers(folder, backend)
        if offered not in answers:
            answers.note(offered, is_first and _claim(folder, backend, offered))


def resolved(info: RunInfo, backend: TakesOutsideIds, name: str, *, is_sync: bool) -> RunInfo:
    """Returns `info` with the `outside_id` that this run may use on the backend called `name`."""

    def has_begun(outside_id: str) -> bool:
        destination = backend.destination(dataclasses.replace(info, outside_id=outside_id))
        return cursors.path_for(info.dir, name, destination).exists()

    answers = _Answers(info.dir, name)
    offered = backend.offered_id(info)
    if offered and offered not in answers:
        is_first = summary.load(info.dir).launch.get("number", 0) == 0
        is_elsewhere = is_sync and cursors.furthest(info.dir, name).offset > 0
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
    """Each id that a run was offered for one backend, and whether the run got it."""

    def __init__(self, folder: Path, backend: str) -> None:
        self._path = cursors.folder_for(folder, backend) / _ANSWERS
        try:
            self._answers: dict[str, bool] = json.loads(self._path.read_bytes())
        except (FileNotFoundError, ValueError):
            self._answers = {}

    def __contains__(self, outside_id: str) -> bool:
        return outside_id in self._answers

    def latest_claim(self) -> str:
        return next((each for each in reversed(self._answers) if self._answers[each]), "")

    def note(self, outside_id: str, is_claimed: bool) -> None:
        self._answers[outside_id] = is_claimed
        # Without `parents`, a run folder that was moved is not created again.
        self._path.parent.parent.mkdir(exist_ok=True)
        self._path.parent.mkdir(exist_ok=True)
        replace_file(self._path, json.dumps(self._answers).encode())


def _claim(folder: Path, backend: str, outside_id: str) -> bool:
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
