"""Tracks a dmlcloud pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ranktrack import Tracker
from ranktrack_integrations._adapters import needs, scalars
from ranktrack_integrations._adapters.checkpoints import Checkpoints, SavedFiles

with needs("dmlcloud"):
    from dmlcloud import Callback, Pipeline, Stage

__all__ = ["RanktrackCallback"]

_CHECKPOINT_PATTERNS = ("*.pt", "*.pth", "*.ckpt", "*.safetensors")


class RanktrackCallback(Callback):  # type: ignore[misc]
    """Logs a pipeline. Add it on every rank with `pipe.add_callback`, in place of `pipe.enable_wandb()`.

    `pipe.config` becomes the params. Epoch metrics keep their names, at the number of epochs completed. Step
    metrics go under `step/`, at the number of `finish_step()` calls. Both counts run on over all stages.

    `checkpoints` is a switch, "reference", or glob patterns within `pipe.run_dir`, whose files are logged
    after each epoch. True and "reference" mean `*.pt`, `*.pth`, `*.ckpt` and `*.safetensors`. Keep patterns
    narrow, because dmlcloud writes every environment variable to `diagnostics/environment.txt` there.

    Ctrl-C, which the pipeline swallows, marks the run as killed.
    """

    def __init__(self, tracker: Tracker, *, checkpoints: Checkpoints | Sequence[str] = True) -> None:
        self._tracker = tracker
        self._checkpoints: Checkpoints = "reference" if checkpoints == "reference" else True
        if checkpoints is True or checkpoints == "reference":
            self._patterns: Sequence[str] = _CHECKPOINT_PATTERNS
        else:
            self._patterns = checkpoints or ()
        self._files: SavedFiles | None = None
        self._rows = 0
        self._epoch = 0

    def pre_run(self, pipe: Pipeline) -> None:
        self._tracker.log_params(pipe.config)
        if pipe.run_dir is not None:
            self._files = SavedFiles(self._tracker, pipe.run_dir, self._patterns, self._checkpoints)

    def pre_stage(self, stage: Stage) -> None:
        self._rows = stage.step_history.num_steps

    def post_step(self, stage: Stage) -> None:
        if stage.step_history.num_steps > self._rows:  # The history gains a row only every 50 steps.
            self._rows = stage.step_history.num_steps
            # Counts run on across stages, which often share keys.
            step = sum(each.global_step for each in stage.pipe.stages)
            self._tracker.log_metrics(scalars(stage.step_history.last(), "step/"), step)

    def post_epoch(self, stage: Stage) -> None:
        self._epoch = sum(each.current_epoch for each in stage.pipe.stages)
        self._tracker.log_metrics(scalars(stage.history.last()), self._epoch)
        self._log_files_and_flush()

    def post_stage(self, stage: Stage) -> None:
        self.post_step(stage)  # The steps since the last row have just been reduced.

    def cleanup(self, pipe: Pipeline, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        self._log_files_and_flush()
        if exc_type is KeyboardInterrupt:  # The pipeline swallows it, so nobody else will see it.
            self._tracker.finish("killed")

    def _log_files_and_flush(self) -> None:
        if self._files:
            self._files.log_new(self._epoch)
        self._tracker.flush()
