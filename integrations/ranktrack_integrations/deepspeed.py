"""Tracks a DeepSpeed engine, by wrapping methods of that one object.

Any monitor makes DeepSpeed read the loss at each step, which waits for the device. So the adapter acts as a
monitor only if the config already makes DeepSpeed wait. Otherwise it logs the same keys itself.
"""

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
    """Logs the engine's config, monitor events, global loss and checkpoints. Call it on every rank.

    As in DeepSpeed's own monitors, the step counts samples. `Train/Samples/train_loss` is the mean over all
    ranks and all micro-batches of an optimizer step; other events are as rank 0 reports them.

    Each saved folder becomes a version of the artifact `checkpoint`. `checkpoints="reference"`
    records only where it is, which also works if DeepSpeed writes it in the background.

    Monitors in the config still get their events. Pipeline engines are tested with one stage only.
    """
    if not isinstance(engine, DeepSpeedEngine):
        raise TypeError(f"Pass the engine, the first result of deepspeed.initialize, not a {type(engine)}.")
    checked_choice(checkpoints)
    tracker.log_params(_config(engine))
    monitor = _TrackerMonitor(tracker, engine.monitor)
    waits_anyway = engine.monitor.enabled or engine.wall_clock_breakdown() or engine.flops_profiler_enabled()
    if waits_anyway:
        engine.monitor = monitor
    else:
        _log_without_monitor(engine, tracker)
    backward = engine.backward
    save_checkpoint = engine.save_checkpoint

    @wraps(backward)
    def backward_and_log(loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        # `global_samples` stands still while gradients accumulate, so the micro-batches make one point.
        batch_loss = loss if scale_wrt_gas else loss.detach() * engine.gradient_accumulation_steps()
        tracker.log_metrics({_LOSS: batch_loss}, engine.global_samples)
        monitor.has_loss = True
        return backward(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

    @wraps(save_checkpoint)
    def save_and_log(save_dir: str, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = save_checkpoint(save_dir, tag, *args, **kwargs)  # This ends with a barrier.
        if engine.checkpoint_engine.is_decoupled() and checkpoints != "reference":
            message = "ranktrack skips checkpoints that are written in the background"
            warnings.warn(f"{message}: checkpoints='reference' records where they are.", stacklevel=2)
        else:
            folder = f"global_step{engine.global_steps}" if tag is None else str(tag)
            log_checkpoint(tracker, Path(save_dir, folder), "checkpoint", checkpoints, engine.global_samples)
        return result

    engine.backward = backward_and_log
    if checkpoints:
        engine.save_checkpoint = save_and_log


def _log_without_monitor(engine: DeepSpeedEngine, tracker: Tracker) -> None:
    """Logs what a monitor would get, under the same names and steps, but leaves tensors unread."""

    def log_after(method: str, loss_name: str | None, *, trains: bool) -> None:
        original = getattr(engine, method)

        @wraps(original)
        def call_and_log(*args: Any, **kwargs: Any) -> Any:
            samples = engine.global_samples
            result = original(*args, **kwargs)
            values = _optimizer_state(engine) if trains and engine.global_samples != samples else {}
            loss = result[0] if isinstance(result, tuple) else result  # The loss may come with the logits.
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
    """Returns the learning rate and the loss scale. No public name gives the scale for every optimizer."""
    scale = engine._get_optimizer_loss_scale() if engine.fp16_enabled() else None
    return {"Train/Samples/lr": engine.get_lr()[0], "Train/Samples/loss_scale": scale}


def _config(engine: DeepSpeedEngine) -> dict[str, Any]:
    """Returns the engine's config, from a private attribute.

    The public `engine.config` may be only a path, and lacks the batch sizes that DeepSpeed has worked out.
    """
    return {
        **engine._config._param_dict,
        "train_batch_size": engine.train_batch_size(),
        "train_micro_batch_size_per_gpu": engine.train_micro_batch_size_per_gpu(),
        "gradient_accumulation_steps": engine.gradient_accumulation_steps(),
    }


class _TrackerMonitor:
    """Logs the engine's events, and passes them on to its own monitor. DeepSpeed calls it on rank 0 only."""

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
