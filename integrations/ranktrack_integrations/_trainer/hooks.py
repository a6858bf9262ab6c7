"""The hooks for params, metrics, evidence for findings and progress, and the usual set of all hooks."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ranktrack import Tracker
from ranktrack_integrations._trainer.checkpoints import Resume, SaveBest
from ranktrack_integrations._trainer.loop import Batch, Hook, State, checked_interval, rank_and_size


class LogParams(Hook):
    """Logs the settings of the loop, the optimizer and the job, and `state.params`."""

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
    """Logs every batch of every rank, and puts each epoch's all-reduced values in `state.scores`.

    The keys are `loss` and `accuracy` under `train/` and `val/`, `train/lr`, and `train/samples_per_second`
    for all ranks together. It hands tensors to the tracker, and so never waits for the GPU during an epoch.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._samples = 0
        self._epoch_began = time.perf_counter()
        self._last_batch_ended = self._epoch_began

    def on_epoch_start(self, state: State) -> None:
        self._samples = 0
        self._epoch_began = time.perf_counter()

    def on_train_batch(self, state: State, batch: Batch) -> None:
        values = {
            "train/loss": batch.loss,
            "train/accuracy": _accuracy(batch),
            "train/lr": state.optimizer.param_groups[0]["lr"],
        }
        samples = len(batch.targets)
        self._tracker.log_metrics(values, state.step, weight=samples)
        self._samples += samples
        self._last_batch_ended = time.perf_counter()

    def on_val_batch(self, state: State, batch: Batch) -> None:
        values = {"val/loss": batch.loss, "val/accuracy": _accuracy(batch)}
        self._tracker.log_metrics(values, state.step, weight=len(batch.targets))

    def on_epoch_end(self, state: State) -> None:
        if self._samples:
            rate = self._samples / (self._last_batch_ended - self._epoch_began)
            self._tracker.log_metrics({"train/samples_per_second": rate}, state.step, reduce="sum")
        state.scores = self._tracker.all_reduce()


def _accuracy(batch: Batch) -> torch.Tensor | None:
    """Returns the batch's accuracy. Unless the targets are class numbers it is None, which is not logged."""
    if batch.targets.is_floating_point() or batch.outputs.ndim != batch.targets.ndim + 1:
        return None
    return batch.outputs.argmax(1).eq(batch.targets).mean(dtype=torch.float64)


class Diagnose(Hook):
    """Times the loop's phases, and checks every `every` steps and at the end that the weights agree."""

    def __init__(self, tracker: Tracker, every: int = 100) -> None:
        self._tracker = tracker
        self._every = checked_interval(every, "Diagnose")

    def on_start(self, state: State) -> None:
        state.phase = self._tracker.phase

    def on_train_batch(self, state: State, batch: Batch) -> None:
        if state.step % self._every == 0:
            self._tracker.check_same("weights", state.model, state.step)

    def on_epoch_end(self, state: State) -> None:
        if state.epoch == state.epochs and state.step % self._every:
            self._tracker.check_same("weights", state.model, state.step)


def default_hooks(tracker: Tracker) -> list[Hook]:
    """Returns the usual hooks, in the order in which they must run.

    An epoch counts as done only once its best model is saved, so `Resume` follows `SaveBest`. `LogParams`
    follows `Resume` in order to record the learning rate that is really used. If the targets are not class
    numbers, list the hooks yourself, with `SaveBest(tracker, "val/loss", "min")`.
    """
    return [
        LogMetrics(tracker),
        SaveBest(tracker),
        ShowProgress(),
        Resume(tracker),
        LogParams(tracker),
        Diagnose(tracker),
    ]


_COLUMNS = ("train/loss", "train/accuracy", "val/loss", "val/accuracy", "train/samples_per_second")


class ShowProgress(Hook):
    """On rank 0, prints a row of `state.scores` after each epoch, and on a terminal a bar during it."""

    def __init__(self, keys: Sequence[str] = _COLUMNS) -> None:
        self._keys = [keys] if isinstance(keys, str) else keys
        self._header: list[str] = []
        self._bar: Progress | None = None

    def on_epoch_start(self, state: State) -> None:
        if rank_and_size()[0] == 0 and sys.stdout.isatty():
            columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
            self._bar = Progress(*columns, transient=True, redirect_stderr=False, refresh_per_second=5)
            label = f"epoch {state.epoch + 1}/{state.epochs}"
            self._task = self._bar.add_task(label, total=state.steps_per_epoch)
            self._bar.start()

    def on_train_batch(self, state: State, batch: Batch) -> None:
        if self._bar:
            self._bar.advance(self._task)

    def on_epoch_end(self, state: State) -> None:
        self.on_end(state)
        if rank_and_size()[0] != 0:
            return
        cells = {"epoch": str(state.epoch)}
        for key in self._keys:
            value = state.scores.get(key)
            if value is not None:
                title = key.replace("train/samples_per_second", "samples/s")  # The row then fits 80 columns.
                cells[title.rjust(9)] = f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4f}"
        if list(cells) != self._header:
            self._header = list(cells)
            print(*self._header, sep="  ")
        print(*(cell.rjust(len(title)) for title, cell in cells.items()), sep="  ", flush=True)

    def on_end(self, state: State) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
