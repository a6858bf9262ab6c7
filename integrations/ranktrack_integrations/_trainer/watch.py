"""The hook that logs each layer's weights and gradients."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ranktrack import Tracker, TrackerError
from ranktrack_integrations._trainer.loop import Batch, Hook, State, checked_interval

_CHUNK_ELEMENTS = 1 << 22
"""A tensor is squared in chunks of this size, which bounds the memory that float64 takes."""
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
"""What `torch.compile` and activation checkpointing put into the names of parameters."""


class WatchModel(Hook):
    """Every so many steps, logs a histogram and the norm of each trained parameter and of its gradient.

    Give it to `fit`, or call `log` from any loop, on every rank. It makes no collective, and reads no tensor
    on the host. The histograms are `weights/NAME` and `gradients/NAME` after `prefix`, with each parameter's
    name in the bare model. Of the ranks that hold the same values, only the first logs them:

    - A plain tensor is taken to be the same on all ranks of `group`, and gets the metric `KEY/norm`. In a
      pipeline, pass the stage's data-parallel group.
    - A replicated DTensor gets `KEY/norm` too.
    - A sharded DTensor gets `KEY/squared_norm`, which the tracker adds up over the shards in float64. The
      norm itself would need a collective, so take `run.series(key).values ** 0.5`. In `all_reduce` and
      `state.scores`, the squared norm is summed over all watched steps.

    The shards of FSDP1, ZeRO-3 and Megatron are skipped with a warning, as are sparse, complex and partial
    tensors. Under a `GradScaler`, the gradients are scaled until its `unscale_` or `step`. If stages or
    models use the same names, give each a `prefix`. MLflow shows a histogram as seven metrics, so each
    parameter makes sixteen there.
    """

    def __init__(
        self, tracker: Tracker, every: int = 100, *, prefix: str = "", group: dist.ProcessGroup | None = None
    ) -> None:
        self._tracker = tracker
        self._prefix = prefix
        self._group = group
        self._every = checked_interval(every, "WatchModel")

    def on_train_batch(self, state: State, batch: Batch) -> None:
        self.log(state.model, state.step)

    def log(self, model: nn.Module, step: int) -> None:
        """Logs the model if `every` divides `step`.

        Call it after the last `backward`, and before `zero_grad`.
        """
        if not isinstance(model, nn.Module):
            raise TrackerError(f"WatchModel.log takes the model and the step, not a {type(model).__name__}.")
        if step % self._every:
            return
        norms = {}
        squares = {}
        for key, tensor in self._tensors(model):
            if not self._is_first_holder(tensor):
                continue
            self._tracker.log_histogram(key, tensor, step)
            square = _sum_of_squares(tensor.to_local() if _is_dtensor(tensor) else tensor)
            if _is_dtensor(tensor) and not all(each.is_replicate() for each in tensor.placements):
                # The tracker adds up the shards. Taking the root of that sum here would need a collective.
                squares[f"{key}/squared_norm"] = square
            else:
                norms[f"{key}/norm"] = square.sqrt()
        self._tracker.log_metrics(norms, step)
        self._tracker.log_metrics(squares, step, reduce="sum")

    def _tensors(self, model: nn.Module) -> Iterator[tuple[str, Any]]:
        """Yields the key and the tensor of each weight and gradient that can be logged."""
        has_ddp = any(isinstance(each, DistributedDataParallel) for each in model.modules())
        wrapper = "module." if has_ddp else ""
        for full_name, parameter in model.named_parameters():
            if not parameter.requires_grad or nn.parameter.is_lazy(parameter):
                continue
            name = _WRAPPERS.sub("", full_name).removeprefix(wrapper)
            if _is_marked_as_shard(parameter):
                _warn("parameters that are sharded but no DTensors, as under FSDP1 and ZeRO-3")
                continue
            for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
                if tensor is None:
                    continue
                if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_meta:
                    _warn(f"{kind} that are sparse, complex or on the meta device")
                elif _is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements):  # type: ignore[attr-defined]
                    _warn(f"{kind} that are partial DTensors: the ranks have yet to add them up")
                else:
                    yield f"{self._prefix}{kind}/{name}", tensor.detach()

    def _is_first_holder(self, tensor: Any) -> bool:
        """Whether this is the first of the ranks that hold the same values of `tensor`."""
        if not _is_dtensor(tensor):
            return self._tracker.rank == 0 if self._group is None else dist.get_rank(self._group) == 0
        coordinate = tensor.device_mesh.get_coordinate()
        return coordinate is not None and not any(
            index and each.is_replicate() for index, each in zip(coordinate, tensor.placements, strict=True)
        )


def _sum_of_squares(tensor: Tensor) -> Tensor:
    return torch.stack(
        [chunk.double().square().sum() for chunk in tensor.reshape(-1).split(_CHUNK_ELEMENTS)]
    ).sum()


def _is_dtensor(tensor: Tensor) -> bool:
    """Whether `tensor` is a DTensor. It goes by the name, since importing that class takes a second."""
    return type(tensor).__name__ == "DTensor"


def _is_marked_as_shard(parameter: Tensor) -> bool:
    """Whether `parameter` has a private mark of FullyShardedDataParallel, ZeRO-3 or Megatron."""
    marks = "_fsdp_flattened", "_is_flat_param", "ds_id", "tensor_model_parallel"
    return any(vars(parameter).get(mark, False) is not False for mark in marks)


def _warn(what: str) -> None:
    warnings.warn(f"WatchModel skips {what}.", stacklevel=1)
