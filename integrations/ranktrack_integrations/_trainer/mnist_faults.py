"""Gives the MNIST command's job a fault, to show each kind of finding."""

from __future__ import annotations

import ctypes
import math
import mmap
import resource
import time

import psutil
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from ranktrack_integrations._trainer.loop import Batch, Hook, State, rank_and_size

FAULTS = {
    "stall": "hang for 18 s while it reads a sample",
    "straggler": "read its samples slowly, for 35 s in all",
    "slowdown": "read its samples five times as slowly in the second half, for 42 s in all",
    "nonfinite": "read an image that is NaN",
    "gradient": "have a gradient that is NaN, although its loss is finite",
    "spike": "read one batch with wrong labels",
    "divergence": "keep raising its learning rate",
    "outlier": "read wrong labels",
    "mismatch": "change its own weights",
    "drift": "change its own weights, in a job that never calls check_same",
    "skip": "skip a backward pass",
    "resource": "leak address space, which takes no real memory, towards a limit of its own for 100 s",
    "crash": "crash in native code while it reads a sample",
}
FEWEST_RANKS = 3
"""Of two ranks that disagree, either may be the wrong one."""
_OF_ALL_RANKS = "slowdown", "divergence"
_STALL_SECONDS = 18
"""This and the slow reading are long enough for a finding, and short enough for a demonstration."""
_READING_SECONDS = 35
_LEAK_SECONDS = 100
_LEAK_ROOM = 64 << 30
"""The leak takes nine tenths of this room, so it is warned of and kills nobody."""
_HEALTHY_STEPS = 20
"""A fault begins after this many steps, or after a quarter of a shorter run."""
_HALFWAY = "slowdown", "spike", "divergence"
"""These begin halfway instead, since they stand out only from what has gone before."""


class Fault(Hook, Dataset[tuple[Tensor, Tensor]]):
    """The training set and the loss, with a fault. It is also a hook, in order to follow the steps."""

    def __init__(self, kind: str, data: TensorDataset, model: nn.Module) -> None:
        rank, size = rank_and_size()
        self._kind = kind
        self._is_faulty = rank == size - 1 or kind in _OF_ALL_RANKS
        self._data = data
        self._delay = 0.0
        self._step = 0
        """So many steps are complete."""
        self._steps = 1
        self._onset = 0
        self._skipped_step = 0
        self._leaked: list[mmap.mmap] = []
        if kind == "skip":  # DDP would broadcast their statistics, out of step with the other ranks.
            torch.func.replace_all_batch_norm_modules_(model)
        if rank == 0:
            who = "Every rank" if kind in _OF_ALL_RANKS else f"Rank {size - 1}"
            print(f"{who} will {FAULTS[kind]}. Afterwards, run: ranktrack why latest", flush=True)

    def on_start(self, state: State) -> None:
        epochs = max(state.epochs - state.epoch, 1)
        steps_per_epoch = state.steps_per_epoch or 1
        steps = epochs * steps_per_epoch
        healthy_steps = steps // 2 if self._kind in _HALFWAY else min(_HEALTHY_STEPS, steps // 4)
        self._step = state.step
        self._steps = steps
        self._onset = state.step + max(1, healthy_steps)
        self._delay = _READING_SECONDS * rank_and_size()[1] / (epochs * len(self))
        if self._kind == "resource" and self._is_faulty:
            _, hard = resource.getrlimit(resource.RLIMIT_AS)
            if hard == resource.RLIM_INFINITY:
                resource.setrlimit(
                    resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _LEAK_ROOM, hard)
                )
        # The other ranks skip that epoch's last pass, in which they would wait for the last rank forever.
        last_of_epoch = self._onset + (state.step - self._onset - 1) % steps_per_epoch
        self._skipped_step = self._onset if self._is_faulty else last_of_epoch

    def on_train_batch(self, state: State, batch: Batch) -> None:
        self._step = state.step
        if self._strikes_now("mismatch") or self._strikes_now("drift"):
            with torch.no_grad():
                next(state.model.parameters()).mul_(1.001)
        elif self._has_begun("divergence"):
            group = state.optimizer.param_groups[0]
            group["lr"] = min(1.3 * group["lr"], 100)
        elif self._kind == "resource":
            time.sleep(_LEAK_SECONDS / self._steps)
            if self._is_faulty:
                self._leak()

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = self._data[index]
        if self._kind == "straggler" and self._is_faulty:
            time.sleep(self._delay)
        elif self._kind == "slowdown":
            time.sleep(self._delay * (2 if self._has_begun("slowdown") else 0.4))
        elif self._has_begun("stall"):
            self._is_faulty = False
            time.sleep(_STALL_SECONDS)
        elif self._has_begun("crash"):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        elif self._has_begun("nonfinite"):
            self._is_faulty = False
            image = image * math.nan
        elif self._has_begun("outlier") or self._strikes_now("spike"):
            label = torch.randint(10, ())
        return image, label

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        loss = nn.functional.cross_entropy(outputs, targets)
        if self._strikes_now("gradient"):
            loss = loss + (0 * loss).sqrt()  # The root of 0 is 0, and its slope is infinite.
        elif self._kind == "skip" and self._step == self._skipped_step:
            vars(loss)["backward"] = lambda: None
        return loss

    def _leak(self) -> None:
        """Maps pages that can never be touched, so that the kernel sets no memory aside for them."""
        self._leaked.append(mmap.mmap(-1, int(0.9 * _LEAK_ROOM / self._steps), mmap.MAP_PRIVATE, prot=0))

    def _has_begun(self, kind: str) -> bool:
        return self._kind == kind and self._is_faulty and self._step >= self._onset

    def _strikes_now(self, kind: str) -> bool:
        return self._has_begun(kind) and self._step == self._onset
