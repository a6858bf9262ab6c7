"""Follows two events in torch: a process group forms, and an optimizer takes its first step.

A group tells the process its rank, which may call for another tracker. The first step shows that training has
begun, so that a script that logs nothing gets its backends then and not at its end.
"""

from __future__ import annotations

import contextvars
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ranktrack._runtime.threads import start_thread
from ranktrack_integrations._run import taps
from ranktrack_integrations._run.patching import after_import, reporting, wrap
from ranktrack_integrations._run.tracking import tracking

_is_forming_group = contextvars.ContextVar("is_forming_group", default=False)


def install() -> None:
    """Arranges for the hooks to be put into torch when the script imports it."""
    after_import("torch.distributed.distributed_c10d", _watch_groups)
    after_import("torch.optim.optimizer", _watch_steps)


# Process groups


def _watch_groups(c10d: ModuleType) -> None:
    """Wraps `init_process_group` under each of its names.

    If torch was imported before the launcher, its other modules already hold the function, or someone else's
    wrapper of it.
    """
    original = c10d.init_process_group
    wrap(c10d, "init_process_group", _init_process_group)
    for name in ("torch.distributed", "torch.distributed.device_mesh"):
        module = sys.modules.get(name)
        held = getattr(module, "init_process_group", None)
        if held is original:
            vars(module)["init_process_group"] = c10d.init_process_group
        elif held is not None:
            wrap(module, "init_process_group", _init_process_group)


def _init_process_group(init: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """Forms the group, and makes sure that the process has a tracker that fits it."""
    if _is_forming_group.get():  # Someone else's wrapper lies between two of ours.
        return init(*args, **kwargs)
    token = _is_forming_group.set(True)
    try:
        dist = sys.modules["torch.distributed"]
        _before_group(dist)
        result = init(*args, **kwargs)
        _after_group(dist)
        return result
    finally:
        _is_forming_group.reset(token)


def _before_group(dist: ModuleType) -> None:
    """Replaces a tracker that belongs to an earlier group.

    A tracker keeps its group's store alive, and with it the port that the new group may need. That does not
    matter if the store is torchrun's.
    """
    tracking.end_early_start()
    with tracking.lock, reporting("the run"):
        holds_old_store = tracking.has_group and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if holds_old_store and tracking.has_launchers_tracker and not dist.is_initialized():
            tracking.renew()
        tracking.has_group = True


def _after_group(dist: ModuleType) -> None:
    """Gives the new rank a tracker with the right rank, and takes the run over from the parent."""
    with tracking.lock, reporting("the run"):
        tracker = tracking.tracker
        if tracker and tracking.has_launchers_tracker:
            if tracker.rank != dist.get_rank() and tracking.launch.rank is None:
                tracking.renew()
            tracking.take_run_from_parent()
        elif not (tracking.is_made_by_script or tracking.launch.is_helper) and dist.get_world_size() > 1:
            tracking.open()
            tracking.take_run_from_parent()
        taps.note_group()
        if tracking.tracker:
            tracking.tracker.wait_until_known()


# The first optimizer step


def _watch_steps(optimizer_module: ModuleType) -> None:
    optimizer_module.register_optimizer_step_post_hook(_after_step)


def _after_step(*_: object) -> None:
    """Runs after every optimizer step, and leaves the work for the first one to another thread."""
    if sys.modules["torch"].compiler.is_compiling() or tracking.has_stepped:
        return
    tracking.has_stepped = True
    if tracking.has_group or not tracking.launch.parent:
        start_thread("first-step", _begin_training)


def _begin_training() -> None:
    """Puts the run in use, and commits it by a flush, which opens its backends."""
    tracking.end_early_start()
    with tracking.lock, reporting("the run"):
        if not tracking.has_launchers_tracker:
            return
        tracker = tracking.begin_use()
    # Some scripts call `wandb.init` only after their first step, and that call is to choose the backends.
    if "wandb" not in sys.modules:
        tracker.flush()
