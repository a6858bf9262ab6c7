"""The hooks that save the best model and resume training.

Both keep their files under `trainer/` in rank 0's run folder, so a run holds one training: give each fold or
stage a tracker of its own. In disabled mode they write nothing.
"""

from __future__ import annotations

import glob
import math
import os
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from ranktrack import Tracker, TrackerError, read_run
from ranktrack_integrations._trainer.loop import Hook, State, rank_and_size


class SaveBest(Hook):
    """Logs the artifact `model.pt` whenever the all-reduced value of `key` is the best of the run so far.

    The file is a dict of `model` (the state dict), `epoch`, `step` and `scores`. Each version takes the
    alias `best`, and the run's summary gets `KEY.best`.
    """

    def __init__(self, tracker: Tracker, key: str = "val/accuracy", mode: Literal["max", "min"] = "max"):
        if mode not in ("max", "min"):
            raise TrackerError(f"SaveBest's mode is 'max' or 'min', not {mode!r}.")
        self._tracker = tracker
        self._key = key
        self._mode = mode
        self._sign = 1 if mode == "max" else -1
        self._best = -math.inf

    def on_start(self, state: State) -> None:
        self._tracker.define_metric(glob.escape(self._key), best=self._mode)
        path = _path(self._tracker, "model.pt")
        if path and path.exists():
            saved = _load(path)
            if self._key in saved["scores"]:
                self._best = self._sign * saved["scores"][self._key]
            # The last attempt may have died between saving and logging.
            self._tracker.log_artifact(path, step=saved["step"], aliases=["best"])

    def on_epoch_end(self, state: State) -> None:
        if self._key not in state.scores:
            raise TrackerError(
                f"SaveBest needs {self._key!r}, but the epoch's scores are {sorted(state.scores)}. "
                "Put LogMetrics before it, and choose a key that is logged, "
                "as in SaveBest(tracker, 'val/loss', 'min')."
            )
        score = self._sign * state.scores[self._key]
        path = _path(self._tracker, "model.pt")
        if path and score > self._best and _save(_snapshot(state), path):
            self._best = score
            self._tracker.log_artifact(path, step=state.step, aliases=["best"])


class Resume(Hook):
    """Saves the training state after each epoch, and restores it when the same run starts again.

    The model, the optimizer and the scheduler come from `trainer/last.pt`, which only rank 0 needs to see.
    What the run's earlier attempts logged after that state is abandoned. A fork inherits no state, so the
    hook raises unless another hook's `on_start` loads one and sets `state.step`.

    On the CPU, with the same number of ranks, the weights end up bit for bit those of an unbroken run.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._starts_afresh = False
        self._fork_parent: tuple[str, int] | None = None
        """The id of the run that this one was forked from, and the step of the fork."""

    def on_start(self, state: State) -> None:
        path = _path(self._tracker, "last.pt")
        saved = _load(path) if path and path.exists() else None
        fork_parent = read_run(path.parents[1]).parent if path and saved is None else None
        rank, size = rank_and_size()
        if size > 1:  # The other nodes may not see rank 0's folder.
            shared: list[Any] = [saved, fork_parent]
            dist.broadcast_object_list(shared, 0)
            saved, fork_parent = shared
        if saved is None:
            self._starts_afresh = True
            self._fork_parent = fork_parent
            return
        try:
            state.model.load_state_dict(saved["model"])
            state.optimizer.load_state_dict(saved["optimizer"])
        except (RuntimeError, ValueError) as error:
            raise TrackerError(
                f"This run's checkpoint is of another model or optimizer: use a new run id. {error}"
            ) from error
        if state.scheduler is not None and saved["scheduler"] is not None:
            state.scheduler.load_state_dict(saved["scheduler"])
        state.epoch = saved["epoch"]
        state.step = saved["step"]
        state.scores = saved["scores"]
        self._tracker.rewind(state.step)
        if rank == 0:
            print(f"Resuming after epoch {state.epoch} of {state.epochs}.", flush=True)

    def on_epoch_start(self, state: State) -> None:
        # This cannot be done in `on_start`, since a later hook may still load a checkpoint of its own.
        if self._starts_afresh:
            self._starts_afresh = False
            if self._fork_parent and self._fork_parent[1] > 0 and state.step == 0:
                raise TrackerError(
                    f"This run is a fork of {self._fork_parent[0]}, but has no checkpoint: load one in a "
                    "hook's on_start, and set state.step and state.epoch."
                )
            self._tracker.rewind(state.step)

    def on_epoch_end(self, state: State) -> None:
        path = _path(self._tracker, "last.pt")
        if path:
            scheduler = None if state.scheduler is None else state.scheduler.state_dict()
            _save(
                {**_snapshot(state), "optimizer": state.optimizer.state_dict(), "scheduler": scheduler}, path
            )


def _path(tracker: Tracker, name: str) -> Path | None:
    """Returns the path of a hook's file, or None on ranks other than 0 and in disabled mode."""
    return None if tracker.run_dir is None else tracker.run_dir / "trainer" / name


def _snapshot(state: State) -> dict[str, Any]:
    return {
        "model": state.model.state_dict(),
        "epoch": state.epoch,
        "step": state.step,
        "scores": state.scores,
    }


def _load(path: Path) -> Any:
    # Learning rates are often NumPy scalars, which torch's safe loader does not know.
    scalars: list[Any] = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "fdil?")]
    try:
        with torch.serialization.safe_globals(scalars):
            return torch.load(path, map_location="cpu")
    except Exception as error:  # A damaged archive raises almost anything.
        raise TrackerError(f"Cannot read {path}; delete it to go on without it. {error}") from error


def _save(content: dict[str, Any], path: Path) -> bool:
    """Replaces `path` atomically, and returns whether that worked.

    A full disk is no reason to stop training.
    """
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a short write as a RuntimeError.
        partial.unlink(missing_ok=True)
        warnings.warn(f"Could not save {path}: {error.__context__ or error}", stacklevel=2)
        return False
    return True
