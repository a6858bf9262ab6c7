"""A small DDP trainer. It knows nothing about tracking: all of that is in hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset, DistributedSampler


@dataclass(kw_only=True)
class State:
    """Where training stands. The loop and all hooks share one.

    To use hooks in a loop of your own, make a `State`, count its `step` and `epoch` up, and call each hook's
    methods with it. `Diagnose` times the parts of a step that are inside `with state.phase(name)`.
    """

    model: nn.Module
    """The model, without its DDP wrapper."""
    optimizer: Optimizer
    scheduler: LRScheduler | None = None
    epochs: int
    steps_per_epoch: int | None = None
    params: dict[str, Any] = field(default_factory=dict)
    """The loop's own settings, such as the batch size."""
    epoch: int = 0
    """The number of epochs completed. In `on_epoch_end` it includes the one that has just ended."""
    step: int = 0
    """The number of optimizer steps completed."""
    scores: dict[str, float] = field(default_factory=dict)
    """The last epoch's metrics over all ranks. `LogMetrics` fills it in."""
    phase: Callable[[str], AbstractContextManager[object]] = field(default=nullcontext, repr=False)
    """The loop runs each part of a step in `with state.phase(name)`. `Diagnose` puts a timer here."""


@dataclass(kw_only=True, slots=True)
class Batch:
    """This rank's share of one step, on the training device."""

    inputs: Tensor
    targets: Tensor
    outputs: Tensor
    loss: Tensor
    """The mean over the batch."""


@runtime_checkable
class Hook(Protocol):
    """What `fit` calls, on every rank and in the order given. Subclass it, and write the methods that you
    need.

    A method may use collectives unless its docstring says otherwise.
    """

    def on_start(self, state: State) -> None:
        """Called before the first epoch. Changing `state.epoch` skips epochs."""
        return

    def on_epoch_start(self, state: State) -> None:
        """Called before an epoch's first batch."""
        return

    def on_train_batch(self, state: State, batch: Batch) -> None:
        """Called after each optimizer step, while the gradients are still there."""
        return

    def on_val_batch(self, state: State, batch: Batch) -> None:
        """Called after each validation batch.

        Use no collective: ranks may have different numbers of batches.
        """
        return

    def on_epoch_end(self, state: State) -> None:
        """Called after validation. Setting `state.epochs = state.epoch` on every rank stops the training."""
        return

    def on_end(self, state: State) -> None:
        """Called at the end, to clean up.

        Use no collective: it also runs after an error on this rank alone.
        """
        return


def rank_and_size() -> tuple[int, int]:
    """Returns this rank and the world size, which are 0 and 1 without a process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def checked_interval(every: int, hook: str) -> int:
    """Returns a hook's `every` argument, or raises `ValueError` if it is no number of steps."""
    if not isinstance(every, int | np.integer) or every < 1:
        raise ValueError(f"{hook}'s `every` is a number of steps, at least 1, not {every!r:.40}.")
    return every


def fit(
    model: nn.Module,
    optimizer: Optimizer,
    train_data: Dataset[Any],
    val_data: Dataset[Any],
    *,
    epochs: int,
    batch_size: int,
    hooks: Iterable[Hook] = (),
    scheduler: LRScheduler | None = None,
    loss_fn: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy,
    seed: int = 0,
    workers: int = 0,
) -> State:
    """Trains on the model's device, over the default process group if there is one. Returns the last state.

    The datasets hold (input, target) pairs, `batch_size` is per rank, and `scheduler` steps once an epoch.
    `loss_fn` must return the mean over the batch, and `workers` is for the data loaders.

    Validation counts every sample exactly once, and uses rank 0's batch-norm statistics on all ranks.
    Training repeats a few samples if the ranks do not divide the set.
    """
    hooks = list(hooks)
    for hook in hooks:
        if isinstance(hook, type) or not isinstance(hook, Hook):
            raise TypeError(f"{hook!r} is not a hook: pass an instance of a subclass of Hook.")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(
            "ReduceLROnPlateau needs a score: step it in a hook's on_epoch_end, from state.scores."
        )
    if epochs < 0 or batch_size < 1 or seed < 0:
        raise ValueError(f"Need epochs >= 0, batch_size >= 1, seed >= 0; got {epochs}, {batch_size}, {seed}.")

    rank, size = rank_and_size()
    device = next(model.parameters()).device
    loading: dict[str, Any] = {"num_workers": workers, "pin_memory": device.type == "cuda"}
    sampler: DistributedSampler[Any] = DistributedSampler(train_data, size, rank, seed=seed)
    train_loader = DataLoader(train_data, batch_size, sampler=sampler, **loading)
    # A DistributedSampler would repeat samples to make the shards equal.
    shard = range(rank, len(val_data), size)  # type: ignore[arg-type]
    val_loader = DataLoader(val_data, batch_size, sampler=shard, **loading)
    parallel = DistributedDataParallel(model) if size > 1 else model
    state = State(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        epochs=epochs,
        steps_per_epoch=len(train_loader),
        params={"batch_size": batch_size, "seed": seed},
    )

    def forward(module: nn.Module, pair: Iterable[Tensor]) -> Batch:
        inputs, targets = (tensor.to(device, non_blocking=True) for tensor in pair)
        outputs = module(inputs)
        return Batch(inputs=inputs, targets=targets, outputs=outputs, loss=loss_fn(outputs, targets))

    def train() -> None:
        parallel.train()
        pairs = iter(train_loader)
        for _ in range(len(train_loader)):
            with state.phase("data"):
                pair = next(pairs)
            optimizer.zero_grad()
            with state.phase("forward"):
                batch = forward(parallel, pair)
            with state.phase("backward"):
                batch.loss.backward()
            with state.phase("optimizer"):
                optimizer.step()
            state.step += 1
            for hook in hooks:
                hook.on_train_batch(state, batch)

    @torch.no_grad()
    def validate() -> None:
        # Batch-norm statistics differ between ranks, and it is rank 0's that get saved.
        if size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)
        parallel.eval()
        for pair in val_loader:
            batch = forward(model, pair)  # DDP's forward can be a collective, and the shards are uneven.
            for hook in hooks:
                hook.on_val_batch(state, batch)

    try:
        for hook in hooks:
            hook.on_start(state)
        while state.epoch < state.epochs:
            # Seeding each epoch afresh lets a resumed run repeat an unbroken one exactly.
            torch.manual_seed(np.random.SeedSequence([seed, state.epoch, rank]).generate_state(1)[0])
            sampler.set_epoch(state.epoch)
            for hook in hooks:
                hook.on_epoch_start(state)
            train()
            validate()
            if scheduler is not None:
                scheduler.step()
            state.epoch += 1
            for hook in hooks:
                hook.on_epoch_end(state)
    finally:
        for hook in hooks:
            hook.on_end(state)
    return state
