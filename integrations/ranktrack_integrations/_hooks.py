"""The hooks that log hyperparameters, metrics and evidence for findings, and the usual set of all hooks."""

from __future__ import annotations

import time

import torch

from ranktrack import Tracker
from ranktrack_integrations._checkpoints import Resume, SaveBest
from ranktrack_integrations._progress import ShowProgress
from ranktrack_integrations._trainer import Batch, Hook, State, checked_interval


class LogParams(Hook):
    """Logs the settings of the loop, the optimizer and the job."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def on_start(self, state: State) -> None:
        group = state.optimizer.param_groups[0]
        self._tracker.log_params(
            {
                "epochs": state.epochs,
                "lr": float(group.get("initial_lr", group["lr"])),
                "optimizer": type(state.optimizer).__name__,
                "parameters": sum(parameter.numel() for parameter in state.model.parameters()),
                "world_size": self._tracker.world_size,
                **state.params,
            }
        )


class LogMetrics(Hook):
    """Logs every batch of every rank, and puts each epoch's all-reduced values in `state.scores`."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._samples = 0
        self._began = self._trained = time.perf_counter()

    def on_epoch_start(self, state: State) -> None:
        self._samples, self._began = 0, time.perf_counter()

    def on_train_batch(self, state: State, batch: Batch) -> None:
        values = {
            "train/loss": batch.loss,
            "train/accuracy": _accuracy(batch),
            "train/lr": state.optimizer.param_groups[0]["lr"],
        }
        samples = len(batch.targets)
        self._tracker.log_metrics(values, state.step, weight=samples)
        self._samples += samples
        self._trained = time.perf_counter()

    def on_val_batch(self, state: State, batch: Batch) -> None:
        values = {"val/loss": batch.loss, "val/accuracy": _accuracy(batch)}
        self._tracker.log_metrics(values, state.step, weight=len(batch.targets))

    def on_epoch_end(self, state: State) -> None:
        if self._samples:
            rate = self._samples / (self._trained - self._began)
            self._tracker.log_metrics({"train/samples_per_second": rate}, state.step, reduce="sum")
        state.scores = self._tracker.all_reduce()


def _accuracy(batch: Batch) -> torch.Tensor | None:
    """None, which is not logged, unless the targets are class numbers."""
    if batch.targets.is_floating_point() or batch.outputs.ndim != batch.targets.ndim + 1:
        return None
    return batch.outputs.argmax(1).eq(batch.targets).mean(dtype=torch.float64)


class Diagnose(Hook):
    """Times the loop's phases. Every so many steps, and after the last, checks that the weights agree."""

    def __init__(self, tracker: Tracker, every: int = 100) -> None:
        self._tracker, self._every = tracker, checked_interval(every, "Diagnose")

    def on_start(self, state: State) -> None:
        state.phase = self._tracker.phase

    def on_train_batch(self, state: State, batch: Batch) -> None:
        if state.step % self._every == 0:
            self._tracker.check_same("weights", state.model, state.step)

    def on_epoch_end(self, state: State) -> None:
        if state.epoch == state.epochs and state.step % self._every:
            self._tracker.check_same("weights", state.model, state.step)


def default_hooks(tracker: Tracker) -> list[Hook]:
    """The usual hooks. An epoch counts as done only once its best model is saved, so `Resume` comes late."""
    # LogParams follows Resume so as to record the learning rate that is really used.
    return [
        LogMetrics(tracker),
        SaveBest(tracker),
        ShowProgress(),
        Resume(tracker),
        LogParams(tracker),
        Diagnose(tracker),
    ]
