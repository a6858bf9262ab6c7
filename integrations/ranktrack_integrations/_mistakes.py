"""The MNIST command's hook that shows what the model gets wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ranktrack import Tracker
from ranktrack_integrations._trainer import Batch, Hook, State, rank_and_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLASSES, _ROWS, _COLUMNS = 10, 4, 8
_Mistake = tuple[Tensor, int, int]  # image, label, prediction


class LogMistakes(Hook):
    """After each epoch, logs the confusion matrix and some misclassified images, from all ranks."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._counts = torch.zeros(_CLASSES, _CLASSES, dtype=torch.int64)
        self._mistakes: list[_Mistake] = []

    def on_epoch_start(self, state: State) -> None:
        self._counts.zero_()
        self._mistakes.clear()

    def on_val_batch(self, state: State, batch: Batch) -> None:
        labels, guesses = batch.targets.cpu(), batch.outputs.argmax(1).cpu()
        self._counts.index_put_((labels, guesses), torch.tensor(1), accumulate=True)
        share = -(-_ROWS * _COLUMNS // rank_and_size()[1])
        for index in (labels != guesses).nonzero()[: share - len(self._mistakes), 0].tolist():
            image = batch.inputs[index, 0].to("cpu", copy=True)  # a view would pickle its whole batch
            self._mistakes.append((image, int(labels[index]), int(guesses[index])))

    def on_epoch_end(self, state: State) -> None:
        rank, size = rank_and_size()
        shares: list[Any] = [(self._counts, self._mistakes)] * size
        if size > 1:
            dist.gather_object(shares[0], shares if rank == 0 else None)
        if self._tracker.run_dir is None:  # off rank 0, or disabled: nobody would see the drawings
            return
        counts = torch.stack([counts for counts, _ in shares]).sum(0).tolist()
        mistakes = [mistake for _, some in shares for mistake in some]
        self._tracker.log_text(
            "confusion_matrix.csv", "".join(f"{','.join(map(str, row))}\n" for row in counts)
        )
        self._tracker.log_image("val/confusion_matrix", _draw_matrix(counts), state.step)
        if mistakes:
            self._tracker.log_image("val/misclassified", _draw_mistakes(mistakes), state.step)


def _figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure  # slow to import, and only rank 0 draws

    return Figure(figsize=(width, height))


def _draw_matrix(counts: list[list[int]]) -> Figure:
    figure = _figure(5.5, 5.5)
    axes = figure.add_axes((0.1, 0.1, 0.87, 0.87))
    axes.imshow(counts, cmap="Blues")
    axes.set(xlabel="predicted", ylabel="true", xticks=range(_CLASSES), yticks=range(_CLASSES))
    dark = max(map(max, counts)) / 2
    for y, row in enumerate(counts):
        for x, count in enumerate(row):
            if count:
                axes.text(x, y, str(count), ha="center", va="center", color="w" if count > dark else "k")
    return figure


def _draw_mistakes(mistakes: list[_Mistake]) -> Figure:
    figure = _figure(_COLUMNS * 0.8, _ROWS)
    axes = figure.add_axes((0, 0, 1, 1))  # one for all: a subplot each takes a second to draw
    for index, (image, label, guess) in enumerate(mistakes[: _ROWS * _COLUMNS]):
        y, x = divmod(index, _COLUMNS)
        axes.imshow(image, cmap="gray_r", extent=(x, x + 1, y + 1, y + 0.2), aspect="auto")
        axes.text(x + 0.5, y + 0.2, f"{label} read as {guess}", ha="center", fontsize=8)
    axes.set(xlim=(0, _COLUMNS), ylim=(_ROWS, 0))
    axes.set_axis_off()
    return figure
