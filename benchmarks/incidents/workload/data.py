"""Makes the batches of a noisy regression problem."""

from __future__ import annotations

import random
import time
from collections.abc import Iterable

import torch
from torch.utils.data import DataLoader, Dataset

from .process import BATCH_SIZE, LENGTH, WIDTH, Process

_NOISE = 0.5
_FIRST_LOSS = 1.25
"""This is about the loss of the untrained model. A loss that stays apart is a multiple of it."""


class Shard(Dataset):
    """One replica's batches, by step."""

    def __init__(self, process: Process) -> None:
        plan = process.plan
        self.plan = plan
        self.injector = process.injector
        replica = process.rank % plan.stage_ranks // plan.tensor_ranks
        self.random = random.Random(f"{plan.seed} {replica}")
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        self.truth = torch.linspace(0.2, 1.8, WIDTH)
        self.batch_size = self.random.choice((8, 12, 16, 24)) if plan.has_uneven_batches else BATCH_SIZE
        self.missing_batches = self.random.randint(0, 4) if plan.joins and replica else 0
        self.seconds = plan.loading_seconds
        if plan.slow_loader and plan.slow_loader[0] == process.rank:
            self.seconds = plan.slow_loader[1]

    def loader(self, steps: range) -> Iterable[torch.Tensor]:
        return DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            collate_fn=self.collate,
            num_workers=self.plan.workers,
            multiprocessing_context="fork" if self.plan.workers else None,
        )

    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.injector.start_batch(step)
        inputs, targets = self.read_shard(step)
        return self.augment(inputs), targets

    def build_index(self) -> None:
        time.sleep(random.uniform(0.5, 1.5))
        for call in self.injector.calls("build_index"):
            call()

    def read_shard(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(self._varied(0.7 * self.seconds))
        for call in self.injector.calls("read_shard"):
            call()
        length = self.random.randint(2, 8) if self.plan.has_uneven_lengths else LENGTH
        inputs, noise = torch.randn(2, self.batch_size, length, WIDTH, generator=self.generator)
        level = step // self.plan.level_every if self.plan.level_every else 0
        difficulty = 1 + 0.1 * level
        if self.plan.difficulty_spread:
            difficulty *= self.random.lognormvariate(0, self.plan.difficulty_spread / 2)
        # A new level doubles the loss until the model has learnt it, and leaves it a fifth higher.
        targets = inputs * self.truth * (1 + 0.4 * level) + _NOISE * difficulty * noise
        if self.injector.strikes_once("noisy_batch"):
            targets += torch.randn_like(targets) * self.injector.extra_error()
        if self.injector.strikes_once("scaled_batch"):
            targets += inputs * self.injector.extra_error()
        if self.injector.strikes("labels"):
            targets += noise * (_FIRST_LOSS * self.plan.fault.size) ** 0.5
        for value in ("nan", "inf"):
            if self.injector.strikes_once(value):
                targets[0, 0, 0] = float(value)
        return inputs, targets

    def augment(self, inputs: torch.Tensor) -> torch.Tensor:
        time.sleep(self._varied(0.3 * self.seconds))
        for call in self.injector.calls("augment"):
            call()
        return inputs

    def collate(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        for call in self.injector.calls("collate"):
            call()
        return torch.stack(batch)

    def _varied(self, seconds: float) -> float:
        return seconds * random.uniform(1 - self.plan.jitter, 1 + self.plan.jitter)
