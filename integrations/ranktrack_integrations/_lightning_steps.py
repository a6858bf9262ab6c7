"""Follows the steps at which a Lightning `Trainer` logs, which its logger is not told about."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, Trainer


def logging_step(trainer: Trainer) -> int:
    """Private API. It counts from 0 and once per batch that stepped, which `global_step` does not."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class Resumption(Callback):
    """Notes where a fit goes on after it has loaded a checkpoint."""

    def __init__(self) -> None:
        self._has_loaded = False
        self._last_kept: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._has_loaded, self._last_kept = trainer.ckpt_path is not None, None

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        # Not sooner: Lightning first corrects its count, by where in the loop the checkpoint was saved.
        if self._has_loaded:
            self._has_loaded, self._last_kept = False, logging_step(trainer) - 1

    def take(self) -> int | None:
        """The checkpoint's last step, once for each resume."""
        step, self._last_kept = self._last_kept, None
        return step
