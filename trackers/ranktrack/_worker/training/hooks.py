"""Learns from torch and DeepSpeed of backward passes and optimizer steps, and tells the trackers' watches.

The first watch installs the hooks, in each library once that has been imported. They stay for good, and do
nothing while there is no watch: removing an optimizer's hook would break a step that another thread is in,
and would make `torch.compile` compile again.

A step that is made inside another is no step of its own. That covers optimizers which wrap others, and ZeRO,
which steps once for each group of parameters.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import wrapt

from ranktrack._worker.compiling import never_compiled, never_traced, skip_frames
from ranktrack._worker.training.watch import TrainingWatch

_watches: list[TrainingWatch] = []
_step_code_ids: set[int] = set()
"""A thread is inside an optimizer step while it runs one of these code objects."""
_is_installed = False


class _Marks:
    """What the code that `torch.compile` may trace leaves for the next hook that runs eagerly.

    Traced code only assigns to these fields, since that needs neither a graph break nor a guard.
    """

    def __init__(self) -> None:
        self.scaler: weakref.ref[Any] | None = None
        """This scaler has scaled a loss since the last step."""
        self.stepped: weakref.ref[Any] | None = None
        """This optimizer has made a compiled step."""


_marks = _Marks()


def add(watch: TrainingWatch) -> None:
    """Has the hooks call `watch` from now on."""
    global _is_installed, _watches
    if not _watches:
        _marks.scaler = None
        _marks.stepped = None
    _watches = [*_watches, watch]  # The list is replaced, since the training thread may be going through it.
    if not _is_installed:
        _is_installed = True
        for name in list(_patches):
            wrapt.register_post_import_hook(_patch, name)


def remove(watch: TrainingWatch) -> None:
    """Stops calling `watch`. No later pass will tell it of a last step that was compiled, so this does."""
    global _watches
    _watches = [each for each in _watches if each is not watch]
    watch.close()
    optimizer = _marks.stepped and _marks.stepped()
    if optimizer is not None:
        watch.end_compiled_step(optimizer)


def install_late() -> None:
    """Hooks the modules that another thread was importing when the first watch came. The worker calls it."""
    for name in list(_patches):
        module = sys.modules.get(name)
        if module and not _is_importing(module):
            _patch(module)


def _patch(module: Any) -> None:
    patch = _patches.pop(module.__name__, None)
    if patch is None:
        return
    try:
        patch(module)
        skip_frames()
    except Exception as error:
        if _is_importing(module):
            _patches[module.__name__] = patch
        else:
            for watch in _watches:
                watch.fail(error)


def _is_importing(module: Any) -> bool:
    return getattr(module.__spec__, "_initializing", False)


@never_compiled
def _is_in_step(frame: FrameType | None) -> bool:
    """Returns whether a frame is inside an optimizer step. Unlike a counter, it is right after an error."""
    while frame is not None:
        if id(frame.f_code) in _step_code_ids:
            return True
        frame = frame.f_back
    return False


@never_compiled
def _report_compiled_step() -> None:
    optimizer = _marks.stepped and _marks.stepped()
    _marks.stepped = None
    if optimizer is not None:
        for watch in _watches:
            if not watch.is_closed:
                watch.end_compiled_step(optimizer)


@never_compiled
def _report_step(optimizer: Any, scale: float | None) -> None:
    _marks.scaler = None
    _marks.stepped = None
    for watch in _watches:
        watch.end_step(optimizer, scale)


@never_compiled
def _hide_own_frame(error: BaseException) -> None:
    """Takes the wrapper that has caught an error out of its traceback."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def _hook_backward(autograd: Any) -> None:
    """Wraps the call of autograd's engine.

    Unlike `backward` itself, neither Dynamo nor TorchScript knows that function by its identity, and no
    script has imported it by name.
    """
    run_backward = autograd._engine_run_backward
    current_pass = sys.modules["torch"]._C._current_graph_task_id

    @functools.wraps(run_backward)
    def watched_backward(outputs: Any, *arguments: Any, **keywords: Any) -> Any:
        watches = _watches if keywords.get("accumulate_grad") else ()  # Else it is `torch.autograd.grad`.
        if watches and current_pass() == -1:
            if _marks.stepped:
                _report_compiled_step()
            is_in_step = _is_in_step(sys._getframe(1))
            for watch in watches:
                watch.begin_pass(outputs, is_in_step)
        else:
            for watch in watches:  # Reentrant checkpointing makes a pass inside a pass.
                watch.find_parameter(outputs)
            watches = ()
        try:
            result = run_backward(outputs, *arguments, **keywords)
        except BaseException as error:
            for watch in watches:
                watch.abandon_pass()
            _hide_own_frame(error)
            raise
        for watch in watches:
            watch.end_pass(outputs, arguments[0] if arguments else (), _marks.scaler)
        return result

    autograd._engine_run_backward = never_compiled(watched_backward, with_callees=False)


def _hook_optimizers(module: Any) -> None:
    torch = sys.modules["torch"]
    current_pass = torch._C._current_graph_task_id

    def after_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            _marks.stepped = weakref.ref(optimizer)
        elif _watches and current_pass() != -1:
            for watch in _watches:
                watch.note_step_in_pass()
        elif _watches and not _is_in_step(sys._getframe(2)):
            if _marks.stepped:
                _report_compiled_step()
            _report_step(optimizer, None)

    _step_code_ids.add(id(module.Optimizer.profile_hook_step(after_step).__code__))
    module.register_optimizer_step_post_hook(never_compiled(after_step))


def _wrap_step(owner: Any, name: str, describe: Callable[..., tuple[Any, float | None]]) -> None:
    """Counts each call of a method as one step, even if it skips the optimizer or steps it many times.

    `describe` gets the call's arguments. It returns the optimizer, and any scale that only it knows of.
    """
    step = getattr(owner, name)

    @never_compiled
    def try_to_describe(*arguments: Any, **keywords: Any) -> tuple[Any, float | None] | None:
        try:
            return describe(*arguments, **keywords)
        except (AttributeError, TypeError):  # The call itself reports bad arguments.
            return None

    def watched_step(*arguments: Any, **keywords: Any) -> Any:
        described = None
        if _watches and not _is_in_step(sys._getframe(1)):
            _report_compiled_step()
            described = try_to_describe(*arguments, **keywords)
        try:
            result = step(*arguments, **keywords)
        except BaseException as error:
            _hide_own_frame(error)
            raise
        if described:
            _report_step(*described)
        return result

    _step_code_ids.add(id(watched_step.__code__))
    never_traced(watched_step, with_callees=False)  # A step breaks the graph in any case.
    setattr(owner, name, functools.wraps(step)(watched_step))


def _wrap_scale(scaler_class: Any) -> None:
    scale = scaler_class.scale

    @functools.wraps(scale)
    def watched_scale(scaler: Any, outputs: Any) -> Any:
        _marks.scaler = weakref.ref(scaler)
        return scale(scaler, outputs)

    scaler_class.scale = never_compiled(watched_scale, with_callees=False)


def _hook_scaler(module: Any) -> None:
    _wrap_step(module.GradScaler, "step", lambda _, optimizer, *arguments, **keywords: (optimizer, None))
    _wrap_scale(module.GradScaler)


def _hook_deepspeed(module: Any) -> None:
    def describe(engine: Any, *arguments: Any, **keywords: Any) -> tuple[Any, float | None]:
        # Without ZeRO, it depends on DeepSpeed's version whether the loss has been scaled.
        is_scaled = engine.fp16_enabled() and engine.zero_optimization()
        return engine.optimizer, float(engine.optimizer.loss_scale) if is_scaled else None

    _wrap_step(module.DeepSpeedEngine, "_take_model_step", describe)


_patches: dict[str, Callable[[Any], None]] = {
    "torch.autograd": _hook_backward,
    "torch.optim.optimizer": _hook_optimizers,
    "torch.amp.grad_scaler": _hook_scaler,
    "torch.distributed.fsdp.sharded_grad_scaler": lambda module: _wrap_scale(module.ShardedGradScaler),
    "deepspeed.runtime.engine": _hook_deepspeed,
}
"""These modules have yet to be hooked."""


def _forget_in_child() -> None:
    for watch in _watches:
        watch.close()
    _watches.clear()


os.register_at_fork(after_in_child=_forget_in_child)
