"""The faults that the MNIST command can give one rank, to show each kind of finding."""

from __future__ import annotations

import math
import time

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from ranktrack_integrations._trainer import Batch, Hook, State, rank_and_size

FAULTS = {
    "stall": "hang for 18 s while it reads a sample",
    "straggler": "read its samples slowly, for 35 s in all",
    "nonfinite": "read an image that is NaN",
    "outlier": "read wrong labels",
    "mismatch": "change its own weights",
}
FEWEST_RANKS = 3
"""Of two ranks that disagree, either may be the wrong one."""
_STALL_SECONDS, _STRAGGLING_SECONDS = 18, 35
_ONSET = 20  # steps, so that the run shows healthy ones first


class Fault(Hook, Dataset[tuple[Tensor, Tensor]]):
    """The training set, spoilt on the last rank. It is also a hook, to follow the steps."""

    def __init__(self, kind: str, data: TensorDataset) -> None:
        rank, size = rank_and_size()
        self._kind, self._data = kind if rank == size - 1 else None, data
        self._onset, self._delay, self._has_begun = 0, 0.0, False
        if rank == 0:
            print(f"Rank {size - 1} will {FAULTS[kind]}. Afterwards, run: ranktrack why latest", flush=True)

    def on_start(self, state: State) -> None:
        epochs = max(state.epochs - state.epoch, 1)
        self._onset = state.step + max(1, min(_ONSET, epochs * (state.steps_per_epoch or 0) // 4))
        self._delay = _STRAGGLING_SECONDS * rank_and_size()[1] / (epochs * len(self))

    def on_train_batch(self, state: State, batch: Batch) -> None:
        self._has_begun = state.step >= self._onset
        if self._has_begun and self._kind == "mismatch":
            self._kind = None
            with torch.no_grad():
                next(state.model.parameters()).mul_(1.001)

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = self._data[index]
        if self._kind == "straggler":
            time.sleep(self._delay)
        elif self._has_begun and self._kind == "stall":
            self._kind = None
            time.sleep(_STALL_SECONDS)
        elif self._has_begun and self._kind == "nonfinite":
            self._kind, image = None, image * math.nan
        elif self._has_begun and self._kind == "outlier":
            label = torch.randint(10, ())
        return image, label
