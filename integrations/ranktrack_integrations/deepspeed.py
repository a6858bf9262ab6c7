"""Tracks a DeepSpeed engine."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import Any

from ranktrack import Tracker
from ranktrack_integrations._optional import needs
from ranktrack_integrations._scalars import scalars

with needs("deepspeed"):
    from deepspeed import DeepSpeedEngine

__all__ = ["track"]

_LOSS = "Train/Samples/train_loss"


def track(engine: DeepSpeedEngine, tracker: Tracker, *, checkpoints: bool = True) -> None:
    """Log the engine's config, monitor events, global loss and checkpoints. Call it on every rank."""
    if not isinstance(engine, DeepSpeedEngine):
        raise TypeError(f"Pass the engine, the first result of deepspeed.initialize, not a {type(engine)}.")
    tracker.log_params(_config(engine))
    engine.monitor = monitor = _Monitor(tracker, engine.monitor)
    backward, save_checkpoint = engine.backward, engine.save_checkpoint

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
        if engine.checkpoint_engine.is_decoupled():
            warnings.warn("ranktrack skips checkpoints that are written in the background.", stacklevel=2)
        else:
            folder = f"global_step{engine.global_steps}" if tag is None else str(tag)
            tracker.log_artifact(Path(save_dir, folder), "checkpoint")
        return result

    engine.backward = backward_and_log
    if checkpoints:
        engine.save_checkpoint = save_and_log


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
        self._tracker, self._original = tracker, original
        self.has_loss = False

    def write_events(self, events: Sequence[tuple[str, Any, int]]) -> None:
        for name, value, step in events:
            # The event has rank 0's loss alone, except from a pipeline engine, which bypasses `backward`.
            if name != _LOSS or not self.has_loss:
                self._tracker.log_metrics(scalars({name: value}), step)
        if self._original.enabled:
            self._original.write_events(events)
