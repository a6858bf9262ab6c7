"""Tracks a Hugging Face `Trainer`. Importing this module makes `report_to="ranktrack"` work.

With that name, `run_name` names the run, all else comes from the RANKTRACK_ variables, and checkpoints are
recorded as references. To copy them or to use the tracker yourself, pass `RanktrackCallback` instead.
`report_to="all"` does not include ranktrack.

Each `Trainer` then has its own run, from its first `train`, `evaluate` or `predict` until another `Trainer`
starts one. If the first is used again, its run continues. TRL's trainers work too, but send their table of
completions only to W&B: for that, keep `report_to="wandb"` and use `ranktrack run`.
"""

from __future__ import annotations

import glob
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ranktrack import Tracker, make_tracker
from ranktrack_integrations._adapters import needs, scalars
from ranktrack_integrations._adapters.checkpoints import Checkpoints, checked_choice, log_checkpoint

with needs("transformers", "'transformers[torch]'"):
    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK, rewrite_logs
    from transformers.trainer_callback import TrainerCallback

__all__ = ["RanktrackCallback"]


class RanktrackCallback(TrainerCallback):
    """Logs a `Trainer`. Pass it in `Trainer(callbacks=[...])`, on every rank.

    The `TrainingArguments` become params, and the model's config goes under `model.`. Logs, evaluations and
    predictions are stored at `global_step`, as `train/loss`, `eval/loss`, `test/loss` and so on. Timings are
    the mean over the ranks, and a second evaluation at one step is a point of its own.

    The run stays open after `train`, for `evaluate`. A `train` from a checkpoint continues an earlier run
    only if that is resumed, as by RANKTRACK_RUN_ID, and then rewinds it to the checkpoint's step.

    Each checkpoint folder becomes a version of the artifact `checkpoint` one step after it is saved. The best
    has the alias `best`, and at the end also becomes `best-checkpoint`. A checkpoint includes
    `training_args.bin`, which holds `hub_token` if that is set.

    Given a function that makes a tracker, it starts a run for each trial of `hyperparameter_search`, with the
    trial's values under `trial.` in the params. A pruned trial counts as finished. Given a tracker, it warns
    that all trials share that run. The search is tested with Optuna on one rank.
    """

    def __init__(self, tracker: Tracker | Callable[[], Tracker], *, checkpoints: Checkpoints = True) -> None:
        self._make_tracker: Callable[[], Tracker] | None = tracker if callable(tracker) else None
        self._current: Tracker | None = None if callable(tracker) else tracker
        self._checkpoints = checked_choice(checkpoints)
        self._unlogged_checkpoint: Path | None = None
        self._is_trial = False
        self._is_training = False

    @property
    def _tracker(self) -> Tracker:
        if self._current is None:
            assert self._make_tracker
            self._current = self._make_tracker()
        return self._current

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if self._make_tracker and self._current and (self._is_trial or state.is_hyper_param_search):
            # A search that catches a trial's error goes on without `on_train_end`.
            self._current.finish("failed" if self._is_training else "finished")
            self._current = None
            self._unlogged_checkpoint = None
        elif state.is_hyper_param_search and not self._make_tracker:
            warnings.warn(
                "ranktrack stores all trials of this search in one run. For a run per trial, pass a function "
                "that makes the tracker: RanktrackCallback(lambda: make_tracker(...)).",
                stacklevel=1,
            )
        self._is_trial = state.is_hyper_param_search
        self._is_training = True
        self._log_params(args, state, model)
        if state.global_step:  # A checkpoint is saved after its step's logs and evaluation.
            self._tracker.rewind(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        named = rewrite_logs(logs or {})  # type: ignore[no-untyped-call]
        self._tracker.log_metrics(scalars(named), state.global_step)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Evaluating again at this step, say with the best weights, must give a point of its own and
        # not an average of the two.
        self._tracker.end_points()

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self.on_log(args, state, control, metrics, **kwargs)
        self.on_evaluate(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Other ranks may still be writing their part. They are done once they have joined another step.
        name = f"checkpoint-{state.global_step}"
        if state.is_hyper_param_search:  # Callbacks are not told the name of the trial's folder.
            found = Path(args.output_dir).glob(f"{glob.escape(state.trial_name or '') or 'run-*'}/{name}")
            self._unlogged_checkpoint = max(found, key=lambda folder: folder.stat().st_mtime_ns, default=None)
        else:
            self._unlogged_checkpoint = Path(args.output_dir, name)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._unlogged_checkpoint:
            self._log_folder(self._unlogged_checkpoint, "checkpoint", state)
            self._unlogged_checkpoint = None

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_training = False
        self.on_step_end(args, state, control)
        if state.best_model_checkpoint:
            self._log_folder(Path(state.best_model_checkpoint), "best-checkpoint", state)
        self._tracker.flush()

    def _log_params(self, args: Any, state: Any, model: Any) -> None:
        config = getattr(model, "config", None)
        params = args.to_dict()
        if config is not None:
            params["model"] = config.to_dict() if hasattr(config, "to_dict") else config
        if state.trial_params:
            params["trial"] = state.trial_params
        self._tracker.log_params(params)

    def _log_folder(self, folder: Path, name: str, state: Any) -> None:
        if folder.is_dir():  # `save_total_limit` may have removed it.
            number = folder.name.removeprefix("checkpoint-")
            step = int(number) if number.isdecimal() else None
            is_best = bool(state.best_model_checkpoint) and folder == Path(state.best_model_checkpoint)
            log_checkpoint(self._tracker, folder, name, self._checkpoints, step, is_best=is_best)


class _ReportToRanktrack(RanktrackCallback):
    """Owns the run of one `Trainer`, which never says that it is done.

    So the run stays open until another `Trainer` starts one. If the first is used again, its run continues.
    """

    def __init__(self) -> None:
        # Whoever only names a tracker does not expect gigabytes to be copied and uploaded.
        super().__init__(self._start_run, checkpoints="reference")
        self._name: str | None = None
        self._closed_id: str | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self._take_over(args, also_from_training=True)
        if state.is_hyper_param_search:
            self._closed_id = None
        super().on_train_begin(args, state, control, model, **kwargs)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self._current is None:  # This is `evaluate` or `predict`, perhaps in another Trainer's callback.
            self._take_over(args, also_from_training=False)
            self._log_params(args, state, kwargs.get("model"))
        super().on_log(args, state, control, logs, **kwargs)

    def _take_over(self, args: Any, *, also_from_training: bool) -> None:
        """Closes the runs of the other `Trainer`s, before this one starts its own."""
        self._name = args.run_name
        for other in _with_open_run - {self}:
            if also_from_training or not other._is_training:
                other._close_run()

    def _start_run(self) -> Tracker:
        tracker = make_tracker(name=self._name, run_id=self._closed_id)
        self._closed_id = None
        _with_open_run.add(self)
        return tracker

    def _close_run(self) -> None:
        _with_open_run.remove(self)
        tracker = self._current
        if tracker:
            # A `train` that has not ended has raised an error, which the script has caught.
            tracker.finish("failed" if self._is_training else "finished")
            self._closed_id = tracker.run_id
            self._current = None
            self._is_training = False


_with_open_run: set[_ReportToRanktrack] = set()
INTEGRATION_TO_CALLBACK["ranktrack"] = _ReportToRanktrack
