"""The MNIST command's own hook, which shows the model's mistakes with a table, a histogram and images."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ranktrack import Tracker, TrackerError, read_run
from ranktrack_integrations._trainer.loop import Batch, Hook, State

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLASSES = 10
_MAX_IMAGES = 32
"""The ranks together log at most this many misclassified images in an epoch."""
_ZOOM = 4
"""A digit of 28 pixels is too small to see in a backend's page."""
_TABLE = "val/confusion"
_COLUMNS = [f"read as {guess}" for guess in range(_CLASSES)]
_LAST_TABLE_WAIT = 10.0
"""At the end, rank 0 waits this many seconds for the other ranks' counts. One of them may have died."""
_POLL_SECONDS = 0.2


class LogMistakes(Hook):
    """After each epoch, every rank logs its own counts of the confusion matrix and some misclassified images.

    The tracker joins the counts in one table. Rank 0 draws an epoch's matrix once the table has all of it,
    which is an epoch later, so that it need not wait for the others.

    The keys are the table `val/confusion`, the histogram `val/true_probability`, the images
    `val/misclassified` and `val/confusion_matrix`, and the text `confusion_matrix.csv`.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._counts = torch.zeros(_CLASSES, _CLASSES, dtype=torch.int64)
        self._images: list[Tensor] = []
        self._captions: list[str] = []
        self._undrawn_steps: list[int] = []

    def on_epoch_start(self, state: State) -> None:
        self._counts.zero_()
        self._images = []
        self._captions = []

    def on_val_batch(self, state: State, batch: Batch) -> None:
        tracker = self._tracker
        labels = batch.targets.cpu()
        outputs = batch.outputs.cpu()
        guesses = outputs.argmax(1)
        self._counts.index_put_((labels, guesses), torch.tensor(1), accumulate=True)
        tracker.log_histogram(
            "val/true_probability", outputs.softmax(1).gather(1, labels[:, None]), state.step
        )
        own_share = len(range(tracker.rank, _MAX_IMAGES, tracker.world_size))
        room = own_share - len(self._images)
        for index in (labels != guesses).nonzero()[:room, 0].tolist():
            dark_on_white = (1 - batch.inputs[index, 0].cpu()) / 2
            self._images.append(dark_on_white.kron(torch.ones(_ZOOM, _ZOOM)))
            self._captions.append(f"{labels[index]} read as {guesses[index]}")

    def on_epoch_end(self, state: State) -> None:
        counts = dict(zip(_COLUMNS, self._counts.T, strict=True))
        self._tracker.log_table(_TABLE, {"label": range(_CLASSES), **counts}, state.step)
        if self._images:
            self._tracker.log_image(
                "val/misclassified", self._images, state.step, caption=self._captions, any_rank=True
            )
        if self._tracker.run_dir:  # On other ranks, or in disabled mode, nobody would see the drawing.
            self._draw_complete_epochs()
            self._undrawn_steps.append(state.step)

    def on_end(self, state: State) -> None:
        deadline = time.monotonic() + _LAST_TABLE_WAIT
        while self._undrawn_steps and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._draw_complete_epochs()

    def _draw_complete_epochs(self) -> None:
        """Draws the matrix of each epoch for which the run's table has the rows of all ranks."""
        tracker = self._tracker
        table = []
        if self._undrawn_steps and tracker.run_dir:
            with suppress(OSError, TrackerError):  # A lost run folder is no reason to stop training.
                table = read_run(tracker.run_dir).tables.get(_TABLE, [])
        for step in list(self._undrawn_steps):
            rows = [[row[column] for column in _COLUMNS] for row in table if row["step"] == step]
            if len(rows) == _CLASSES * tracker.world_size:
                self._undrawn_steps.remove(step)
                counts = torch.tensor(rows).view(-1, _CLASSES, _CLASSES).sum(0).tolist()
                tracker.log_text(
                    "confusion_matrix.csv", "".join(f"{','.join(map(str, r))}\n" for r in counts)
                )
                tracker.log_image("val/confusion_matrix", _draw_matrix(counts), step)


def _draw_matrix(counts: list[list[int]]) -> Figure:
    from matplotlib.figure import Figure  # It is slow to import, and only rank 0 draws.

    figure = Figure(figsize=(5.5, 5.5))
    axes = figure.add_axes((0.1, 0.1, 0.87, 0.87))
    axes.imshow(counts, cmap="Blues")
    axes.set(xlabel="predicted", ylabel="true", xticks=range(_CLASSES), yticks=range(_CLASSES))
    dark = max(map(max, counts)) / 2
    for y, row in enumerate(counts):
        for x, count in enumerate(row):
            if count:
                axes.text(x, y, str(count), ha="center", va="center", color="w" if count > dark else "k")
    return figure
