"""Tracks a Lightning `Trainer` or Fabric.

Importing this also changes `Trainer.log_dir` for this logger, to DEFAULT_ROOT_DIR/PROJECT/RUN_ID, which is
where LightningCLI saves its config. A resumed run saves it in the subfolder `attempt-2`, then `attempt-3`,
and so on. The CLI's `class_path` is `ranktrack_integrations.lightning.RanktrackLogger`.
"""

from __future__ import annotations

import inspect
import os
import secrets
import sys
import time
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ranktrack import Backend, Tracker, TrackerError, make_tracker
from ranktrack_integrations._adapters import needs, scalars
from ranktrack_integrations._adapters.checkpoints import (
    Checkpoints,
    checked_choice,
    log_checkpoint,
    versions_in,
)

with needs("lightning"):
    from lightning.fabric.utilities.cloud_io import get_filesystem
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.utilities import rank_zero_only
    from lightning.pytorch.utilities.exceptions import SIGTERMException

__all__ = ["RanktrackLogger"]

_idle: list[RanktrackLogger] = []
"""The loggers with an open run whose last fit, validate or test has ended well."""


class RanktrackLogger(Logger):
    """A logger that takes `make_tracker`'s arguments, and makes the tracker once Lightning has started the
    ranks.

    A value from `self.log` is stored as the plain mean over the ranks. Use `sync_dist=True` for sums, for
    values that a callback monitors, and when ranks have unequal amounts of data. `ModelCheckpoint`'s files
    become the artifacts `last.ckpt` and `best-MONITOR.ckpt`, which has the alias `best`. A sharded
    checkpoint is stored as its folder, and one on remote storage needs `checkpoints="reference"`. With
    Fabric, call `logger.log_hyperparams` and `logger.experiment.log_artifact` yourself.

    `log_image`, `log_table` and `log_text` count only on rank 0; for all ranks' data, use
    `logger.experiment`. Their default step is the `Trainer`'s, and with Fabric each key counts its own. Rows
    are appended to their table, and hold plain values, not W&B's objects.

    Lightning never says that it is done with a logger. So a run stays open until the process ends, a stage
    fails, you call `logger.experiment.finish()`, or another logger takes over, as with one for each fold. If
    the first is used again, its run continues. A second test or validation at one step is a point of its own.
    SIGTERM and Ctrl-C mark the run as killed.

    Under `ddp_spawn`, each of fit, validate and test closes the run, and the next one resumes it. To resume
    it after a requeue, set RANKTRACK_RUN_ID. Under `ddp_fork` and `ddp_notebook`, which are not tested, pass
    `run_id` if the parent process also logs after `fit`; otherwise that gets a run of its own.

    After `fit(ckpt_path=...)`, the run is rewound to the last step that Lightning logged before the
    checkpoint, which with one optimizer is `global_step - 1`. That also abandons what you logged yourself at
    `global_step`, and keys whose own step count is higher, such as validation values with `on_step=True`.
    Call `logger.experiment.rewind` yourself if you use Fabric, set `enable_autolog_hparams=False`, never call
    `self.log`, or set the step with `self.log("step", ...)`.
    """

    _closed_id: str | None = None
    """The run to continue, after another logger has taken over."""

    _log_dir: str | None = None

    def __init__(
        self,
        *args: Any,
        backend: str | Backend | Sequence[str | Backend] | None = None,
        project: str | None = None,
        name: str | int | None = None,
        tags: str | Iterable[str] | None = None,
        params: Any = None,
        run_id: str | int | None = None,
        mode: str | None = None,
        dir: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        console: str | bool | None = None,  # YAML reads a bare `off` as False.
        system_metrics: bool | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        group: str | None = None,
        notes: str | None = None,
        fork: str | None = None,
        diagnose: bool | None = None,
        abort_on: str | Iterable[str] | None = None,
        code: str | None = None,
        attach: str | os.PathLike[str] | None = None,
        role: str | None = None,
        checkpoints: Checkpoints = True,
        **kwargs: Any,
    ) -> None:
        # The arguments are spelled out because LightningCLI accepts only those that it finds here.
        given = locals()
        accepted = inspect.signature(make_tracker)
        named = {key: given[key] for key in accepted.parameters if given.get(key) is not None}
        self._settings = dict(accepted.bind(*args, **named, **kwargs).arguments)
        self._checkpoints = checked_choice(checkpoints)
        self._trainer: weakref.ref[Trainer] | None = None
        self._steps = _StepFollower()
        self._tracker: Tracker | None = None
        self._early_params: list[Any] = []
        self._logged_checkpoints: dict[str, tuple[str, object]] = {}
        # ddp_spawn starts new workers for each of fit and test. They continue one run by this id.
        self._spawn_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self._parent_pid = os.getpid()
        self._has_spawned = False
        _close_idle_runs()

    @property
    def experiment(self) -> Tracker:
        """This rank's tracker. `Trainer` asks for it as soon as the process group is up."""
        if self._tracker is None:
            _close_idle_runs()
            settings = self._settings
            attaches = settings.get("attach") or os.environ.get("RANKTRACK_ATTACH")
            if self._closed_id and not attaches:
                settings = {**settings, "run_id": self._closed_id}
            elif not (attaches or settings.get("run_id") or os.environ.get("RANKTRACK_RUN_ID")):
                if os.getpid() != self._parent_pid:
                    # An argument would have to be equal on all nodes, and a variable need not be.
                    os.environ["RANKTRACK_RUN_ID"] = self._spawn_id
                elif self._has_spawned:
                    settings = {**settings, "run_id": self._spawn_id}
            self._tracker = make_tracker(**settings)
            while self._early_params:
                self._tracker.log_params(self._early_params.pop(0))
            if self._is_spawn_parent:  # Only the workers are told that a stage has ended.
                _idle.append(self)
        return self._tracker

    @property
    def name(self) -> str:
        return self._settings.get("project") or "ranktrack"

    @property
    def version(self) -> str:
        """The run's id. Together with `name`, it gives the default folder for checkpoints."""
        return (self._tracker and self._tracker.run_id) or self._closed_id or self._spawn_id

    @property
    def log_dir(self) -> str | None:
        """The `Trainer`'s folder, from its first stage on.

        `save_dir` stays None, or checkpoints would move.
        """
        return self._log_dir

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if self._tracker or dist.is_initialized():
            self.experiment.log_params(params)
        else:
            self._early_params.append(params)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self in _idle and not self._is_spawn_parent:
            _idle.remove(self)
        trainer = self._trainer and self._trainer()
        last_kept = self._steps.step_to_rewind_to(trainer, metrics, step) if trainer else None
        if last_kept is not None:
            self.experiment.rewind(last_kept)
        self.experiment.log_metrics(scalars(metrics), step)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Logs no graph. It is the one call by which a logger can reach its `Trainer`."""
        with suppress(AttributeError, RuntimeError):  # The module may have no trainer.
            trainer = model.trainer
            if isinstance(trainer, Trainer):
                self._trainer = weakref.ref(trainer)
                if self._steps not in trainer.callbacks:  # type: ignore[attr-defined]
                    trainer.callbacks.append(self._steps)  # type: ignore[attr-defined]

    @rank_zero_only
    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Logs images as `WandbLogger` does, so only rank 0's call counts.

        Of `kwargs`, it keeps only `caption`.
        """
        caption = kwargs.pop("caption", None)
        if kwargs:
            warnings.warn(f"ranktrack logs the images {key!r} without {', '.join(kwargs)}.", stacklevel=3)
        if not isinstance(images, list) or images:
            self.experiment.log_image(
                key, images, self._current_step if step is None else step, caption=caption
            )

    @rank_zero_only
    def log_table(
        self,
        key: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Adds rows to a table. The signature is `WandbLogger`'s, and likewise only rank 0's call counts."""
        rows = _rows(key, columns, data) if dataframe is None else dataframe
        self.experiment.log_table(key, rows, self._current_step if step is None else step)

    def log_text(
        self,
        key: str,
        columns: list[str] | None = None,
        data: list[list[str]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Adds rows to a table of texts, as `WandbLogger` does."""
        self.log_table(key, columns, data, dataframe, step)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        """Logs the last and the best checkpoint, if they have changed."""
        if not self._checkpoints:
            return
        monitor = checkpoint_callback.monitor
        # The names are fixed, so that each supersedes the last. Without a monitor, "best" is the latest.
        best = f"best-{monitor.replace('/', '-')}.ckpt" if monitor else "last.ckpt"
        paths = {"last.ckpt": checkpoint_callback.last_model_path}
        paths[best] = checkpoint_callback.best_model_path or paths.get(best)
        for name, path in paths.items():
            if not path:
                continue
            if self._checkpoints == "reference":
                version: tuple[str, object] = path, None
            elif Path(path).exists():
                # FSDP and DeepSpeed write a folder, whose own time stands still when shards are overwritten.
                version = path, versions_in(Path(path))
            else:
                message = (
                    "ranktrack skips checkpoints that are on remote storage or written in the background"
                )
                warnings.warn(f"{message}: checkpoints='reference' records where they are.", stacklevel=1)
                continue
            if self._logged_checkpoints.get(name) != version:
                self._logged_checkpoints[name] = version
                is_best = bool(monitor) and name == best
                # After a resume, the best one may be from an earlier step, which its callback does not tell.
                is_old = is_best and checkpoint_callback.current_score != checkpoint_callback.best_model_score
                step = None if is_old else self._current_step
                log_checkpoint(self.experiment, path, name, self._checkpoints, step, is_best=is_best)

    def finalize(self, status: str) -> None:
        """Ends a fit, validate or test. The run stays open unless the stage has failed."""
        if status != "failed":
            if self._tracker or self._early_params:
                # Testing twice, say with two checkpoints, repeats a step. The results must not be averaged.
                self.experiment.end_points()
                self.experiment.flush()
                if self not in _idle:
                    _idle.append(self)
        elif self._tracker:
            error = sys.exc_info()[1]
            if isinstance(error, KeyboardInterrupt | SIGTERMException):
                self._tracker.finish("killed")  # Lightning turns both of these into an ordinary exit.
            elif error:
                self._tracker.finish()  # The tracker takes the status and the traceback from the error.
            else:
                self._tracker.finish("failed")
            self._tracker = None
            self._closed_id = None
            if self in _idle:
                _idle.remove(self)

    @property
    def _current_step(self) -> int | None:
        """The step at which the `Trainer` would log now. Fabric has none."""
        trainer = self._trainer and self._trainer()
        return self._steps.current(trainer) if trainer else None

    @property
    def _is_spawn_parent(self) -> bool:
        """Whether this process has spawned the workers, and does not train itself."""
        return self._has_spawned and os.getpid() == self._parent_pid

    def _share_log_dir(self, trainer: Trainer) -> str | None:
        """Chooses the `Trainer`'s folder on rank 0, and broadcasts it. Every rank must call it.

        LightningCLI refuses a used folder, so a resumed run gets the subfolder `attempt-2`, and so on.
        """
        _ = self.experiment  # This makes the tracker, whose id is the version.
        folder = f"{trainer.default_root_dir.rstrip('/')}/{self.name}/{self.version}"
        if trainer.is_global_zero and not f"{self._log_dir}/".startswith(f"{folder}/"):
            filesystem = get_filesystem(folder)
            unused = folder
            attempt = 1
            while filesystem.exists(unused):
                attempt += 1
                unused = f"{folder}/attempt-{attempt}"
            self._log_dir = unused
        self._log_dir = trainer.strategy.broadcast(self._log_dir)
        return self._log_dir

    def _close_run(self) -> None:
        tracker = self._tracker
        self._tracker = None
        if tracker:
            tracker.finish("finished")
            self._closed_id = None if self._is_spawn_parent else tracker.run_id

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the tracker out of a copy. If the copy is for a spawned worker, the run is handed to it."""
        if get_spawning_popen():
            self._has_spawned = True
            if self._tracker:  # A run has one writer at a time.
                self._spawn_id = self.version
                self._tracker.finish()
                self._tracker = None
        return {**vars(self), "_tracker": None, "_trainer": None}


# A logger is not told at which steps its `Trainer` logs, so a callback follows them.


def _logging_step(trainer: Trainer) -> int:
    """Returns the step at which Lightning logs now, from a private attribute.

    It counts from 0, and once for each batch that stepped, which `global_step` does not.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class _StepFollower(Callback):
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
        self._latest = _logging_step(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._latest = None

    def current(self, trainer: Trainer) -> int:
        """Returns the step at which `self.log` would put a value.

        In `on_train_epoch_end`, Lightning's own count is already one ahead of that.
        """
        return _logging_step(trainer) if self._latest is None else self._latest

    def _note_checkpoint(self, trainer: Trainer) -> None:
        if self._has_loaded:
            self._has_loaded = False
            self._last_kept = _logging_step(trainer) - 1

    def step_to_rewind_to(self, trainer: Trainer, metrics: Mapping[str, Any], step: int | None) -> int | None:
        """Returns the last step before the checkpoint, once after each resume, and otherwise None.

        It waits until the logged values show that the run's steps are Lightning's own. After
        `self.log("step", ...)` they are in the user's units, which the checkpoint does not tell.
        """
        if self._last_kept is None:
            return None
        if step == _logging_step(trainer) and "epoch" in metrics:  # Lightning adds "epoch" to its own steps.
            last_kept = self._last_kept
            self._last_kept = None
            return last_kept
        if trainer.training and step not in (None, _logging_step(trainer), trainer.global_step):
            self._last_kept = None
        return None


def _rows(key: str, columns: Sequence[str] | None, data: Any) -> Any:
    """Returns the rows of a table that is given as in `WandbLogger`."""
    if hasattr(data, "columns"):  # W&B takes a DataFrame here too.
        return data
    names = ["Input", "Output", "Expected"] if columns is None else columns  # This is W&B's default.
    rows = [] if data is None else list(data)
    if len(set(names)) < len(names) or any(isinstance(row, str) or len(row) != len(names) for row in rows):
        raise TrackerError(
            f"The table {key!r} has the columns {list(names)}: give them different names, "
            "and make each row of `data` a list with one cell for each."
        )
    return [dict(zip(names, row, strict=True)) for row in rows]


def _close_idle_runs() -> None:
    while _idle:
        _idle.pop(0)._close_run()


def _give_trainers_a_log_dir() -> None:
    """Makes `Trainer.log_dir` ask this logger for the folder.

    Lightning would take it from the logger's `save_dir`, but setting that also replaces `default_root_dir`.
    """
    original = vars(Trainer)["log_dir"]

    def log_dir(trainer: Trainer) -> Any:
        if isinstance(trainer.logger, RanktrackLogger) and trainer.logger.save_dir is None:
            return trainer.logger._share_log_dir(trainer)
        return original.fget(trainer)

    Trainer.log_dir = original.getter(log_dir)  # type: ignore[method-assign]


_give_trainers_a_log_dir()
