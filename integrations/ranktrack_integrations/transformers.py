"""Tracks a Hugging Face `Trainer`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ranktrack import Tracker
from ranktrack_integrations._optional import needs
from ranktrack_integrations._scalars import scalars

with needs("transformers", "'transformers[torch]'"):
    from transformers import TrainerCallback
    from transformers.integrations.integration_utils import rewrite_logs

__all__ = ["RanktrackCallback"]


class RanktrackCallback(TrainerCallback):
    """For `Trainer(callbacks=[...])`, on every rank. The run stays open after `train`, for `evaluate`."""

    def __init__(self, tracker: Tracker, *, checkpoints: bool = True) -> None:
        self._tracker, self._checkpoints = tracker, checkpoints
        self._saved: Path | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        config = getattr(model, "config", None)
        params = args.to_dict()
        if config is not None:
            params["model"] = config.to_dict() if hasattr(config, "to_dict") else config
        self._tracker.log_params(params)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        named = rewrite_logs(logs or {})  # type: ignore[no-untyped-call]
        self._tracker.log_metrics(scalars(named), state.global_step)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Evaluating again at this step, say with the best weights, must give a point of its own and
        # not an average of the two.
        self._tracker.end_points()

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self.on_log(args, state, control, metrics)
        self.on_evaluate(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Other ranks may still be writing their part. They are done once they have joined another step.
        self._saved = Path(args.output_dir, f"checkpoint-{state.global_step}")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._saved:
            self._log_folder(self._saved, "checkpoint")
            self._saved = None

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_step_end(args, state, control)
        if state.best_model_checkpoint:
            self._log_folder(Path(state.best_model_checkpoint), "best-checkpoint")
        self._tracker.flush()

    def _log_folder(self, folder: Path, name: str) -> None:
        if self._checkpoints and folder.is_dir():  # `save_total_limit` may have removed it
            self._tracker.log_artifact(folder, name)
