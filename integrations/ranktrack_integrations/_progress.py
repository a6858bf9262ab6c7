"""The hook that shows progress."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ranktrack_integrations._trainer import Batch, Hook, State, rank_and_size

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
            if (value := state.scores.get(key)) is not None:
                title = key.replace("train/samples_per_second", "samples/s")  # to fit 80 columns
                cells[title.rjust(9)] = f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4f}"
        if list(cells) != self._header:
            self._header = list(cells)
            print(*self._header, sep="  ")
        print(*(cell.rjust(len(title)) for title, cell in cells.items()), sep="  ", flush=True)

    def on_end(self, state: State) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
