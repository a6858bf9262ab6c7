"""Follows the steps at which a Lightning `Trainer` logs, which its logger is not told about."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer


def logging_step(trainer: Trainer) -> int:
    """Returns the step at which Lightning logs now, from a private attribute.

    It counts from 0, and once for each batch that stepped, which `global_step` does not.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class StepFollower(Callback):
    """Owns the step of a fit's latest batch, and the last step that the fit's checkpoint covers."""

    def __init__(self) -> None:
        self._has_loaded = False
        self._last_kept: int | None = None
        self._latest: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._has_loaded = trainer.ckpt_path is not None
        self._last_kept = None
        self._latest = None
        # A checkpoint from between two epochs has the right count now. With `max_steps`, Lightning goes on
        # to skip a step.
        if not trainer.fit_loop.restarted_mid_epoch:
            self._note_checkpoint(trainer)

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        # The count in a checkpoint from within an epoch may lack the last batch, which Lightning adds by now.
        self._note_checkpoint(trainer)
        self._latest = logging_step(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._latest = None

    def current(self, trainer: Trainer) -> int:
        """Returns the step at which `self.log` would put a value.

        In `on_train_epoch_end`, Lightning's own count is already one ahead of that.
        """
        return logging_step(trainer) if self._latest is None else self._latest

    def _note_checkpoint(self, trainer: Trainer) -> None:
        if self._has_loaded:
            self._has_loaded = False
            self._last_kept = logging_step(trainer) - 1

    def step_to_rewind_to(self, trainer: Trainer, metrics: Mapping[str, Any], step: int | None) -> int | None:
        """Returns the last step before the checkpoint, once after each resume, and otherwise None.

        It waits until the logged values show that the run's steps are Lightning's own. After
        `self.log("step", ...)` they are in the user's units, which the checkpoint does not tell.
        """
        if self._last_kept is None:
            return None
        if step == logging_step(trainer) and "epoch" in metrics:  # Lightning adds "epoch" to its own steps.
            last_kept = self._last_kept
            self._last_kept = None
            return last_kept
        if trainer.training and step not in (None, logging_step(trainer), trainer.global_step):
            self._last_kept = None
        return None
