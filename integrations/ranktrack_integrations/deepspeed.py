"""Tracks a DeepSpeed engine."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from ranktrack import Tracker
from ranktrack_integrations._adapters import needs, scalars
from ranktrack_integrations._adapters.checkpoints import Checkpoints, checked_choice, log_checkpoint

with needs("deepspeed"):
    from deepspeed import DeepSpeedEngine, PipelineEngine

__all__ = ["track"]

_LOSS = "Train/Samples/train_loss"


def track(engine: DeepSpeedEngine, tracker: Tracker, *, checkpoints: Checkpoints = True) -> None:
    """Log the engine's config, monitor events, global loss and checkpoints. Call it on every rank."""
    if not isinstance(engine, DeepSpeedEngine):
        raise TypeError(f"Pass the engine, the first result of deepspeed.initialize, not a {type(engine)}.")
    checked_choice(checkpoints)
    tracker.log_params(_config(engine))
    monitor = _Monitor(tracker, engine.monitor)
    # With a monitor, DeepSpeed waits for the device at each step. So ours is used only where it waits anyway.
    if engine.monitor.enabled or engine.wall_clock_breakdown() or engine.flops_profiler_enabled():
        engine.monitor = monitor
    else:
        _log_without_monitor(engine, tracker)
    backward = engine.backward
    save_checkpoint = engine.save_checkpoint

    @wraps(backward)
    def backward_and_log(loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        # `global_samples` stands still while gradients accumulate, so the micro-batches make one point.
        whole = loss if scale_wrt_gas else loss.detach() * engine.gradient_accumulation_steps()
        tracker.log_metrics({_LOSS: whole}, engine.global_samples)
        monitor.has_loss = True
        return backward(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

    @wraps(save_checkpoint)
    def save_and_log(save_dir: str, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = save_checkpoint(save_dir, tag, *args, **kwargs)  # it ends with a barrier
        if engine.checkpoint_engine.is_decoupled() and checkpoints != "reference":
            message = "ranktrack skips checkpoints that are written in the background"
            warnings.warn(f"{message}: checkpoints='reference' records where they are.", stacklevel=2)
        else:
            folder = f"global_step{engine.global_steps}" if tag is None else str(tag)
            log_checkpoint(tracker, Path(save_dir, folder), "checkpoint", checkpoints)
        return result

    engine.backward = backward_and_log
    if checkpoints:
        engine.save_checkpoint = save_and_log


def _log_without_monitor(engine: DeepSpeedEngine, tracker: Tracker) -> None:
    """Logs what a monitor would be told, under the same names and steps, but leaves tensors unread."""

    def log_after(method: str, loss_name: str | None, *, trains: bool) -> None:
        original = getattr(engine, method)

        @wraps(original)
        def call_and_log(*args: Any, **kwargs: Any) -> Any:
            samples = engine.global_samples
            result = original(*args, **kwargs)
            values = _optimizer_state(engine) if trains and engine.global_samples != samples else {}
            loss = result[0] if isinstance(result, tuple) else result  # it may come with the logits
            if loss_name and kwargs.get("compute_loss", True) and isinstance(loss, torch.Tensor):
                values[loss_name] = loss.detach().mean()
            if values and engine.global_rank == 0:
                tracker.log_metrics(scalars(values), engine.global_samples)
            return result

        setattr(engine, method, call_and_log)

    if isinstance(engine, PipelineEngine):
        log_after("train_batch", _LOSS, trains=True)
        log_after("eval_batch", "Train/Samples/eval_loss", trains=False)
    else:
        log_after("step", None, trains=True)


def _optimizer_state(engine: DeepSpeedEngine) -> dict[str, Any]:
    """The loss scale has no public name that holds for all of DeepSpeed's optimizers."""
    scale = engine._get_optimizer_loss_scale() if engine.fp16_enabled() else None
    return {"Train/Samples/lr": engine.get_lr()[0], "Train/Samples/loss_scale": scale}


def _config(engine: DeepSpeedEngine) -> dict[str, Any]:
    """The public `engine.config` may be only a path, and lacks the batch sizes that DeepSpeed worked out."""
    return {
        **engine._config._param_dict,
        "train_batch_size": engine.train_batch_size(),
        "train_micro_batch_size_per_gpu": engine.train_micro_batch_size_per_gpu(),
        "gradient_accumulation_steps": engine.gradient_accumulation_steps(),
    }


class _Monitor:
    """Stands in front of the engine's own monitor. DeepSpeed calls it on rank 0 only."""

    enabled = True

    def __init__(self, tracker: Tracker, original: Any) -> None:
        self._tracker = tracker
        self._original = original
        self.has_loss = False

    def write_events(self, events: Sequence[tuple[str, Any, int]]) -> None:
        for name, value, step in events:
            # The event has rank 0's loss alone, except from a pipeline engine, which bypasses `backward`.
            if name != _LOSS or not self.has_loss:
                self._tracker.log_metrics(scalars({name: value}), step)
        if self._original.enabled:
            self._original.write_events(events)
