"""Puts the hooks in place, and runs the program between them."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import multiprocessing.spawn
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any

from ranktrack._capture import exits
from ranktrack._capture.environment import watch_environment
from ranktrack_integrations._run import children, early
from ranktrack_integrations._run.patching import after_import, reporting, wrap
from ranktrack_integrations._run.program import Program, hide_launcher
from ranktrack_integrations._run.tracking import Launch, reset_in_child, tracking

_INHERITED = "_ranktrack_launch"


def prepare(
    target: str, arguments: Sequence[str], *, is_module: bool, root: Path, rank: int | None, taps: bool
) -> Callable[[], None]:
    """Starts tracking, or raises `TrackerError`. The result runs the program."""
    wandb_mode = os.environ.get("WANDB_MODE")
    launch = children.inherited_launch() or Launch(str(root), _working_directory(), rank, taps, wandb_mode)
    program = Program(target, arguments, is_module=is_module)
    _install(launch)
    if program.hides_standard_modules:
        early.load_tracker()
    _end_last()
    tracking.begin_early()
    # Another thread's half-done import would never end in the child.
    os.register_at_fork(before=tracking.end_early_start)

    def run() -> None:
        try:
            program.run()
        except BaseException as error:
            hide_launcher(error)
            if not exits.is_failure(error) and {"-h", "--help"} & set(arguments):
                tracking.drop()
            _end(error)
            raise
        _end(None)

    return run


def _end(error: BaseException | None) -> None:
    if tracking.tracker and "TORCHELASTIC_RUN_ID" in os.environ:  # the ranks meet in torch's store
        with contextlib.suppress(Exception):
            importlib.import_module("torch")
    tracking.end(error if exits.is_failure(error) else None)


def _install(launch: Launch) -> None:
    tracking.launch = launch
    watch_environment()
    after_import("ranktrack._api.factory", lambda factory: wrap(factory, "make_tracker", tracking.adopt))
    exits.intercept()  # First, so that the wrappers below come before it.
    wrap(os, "_exit", _exit)
    wrap(os, "execv", _execute)
    wrap(os, "execve", _execute)
    wrap(subprocess.Popen, "__init__", children.popen)
    wrap(BaseProcess, "start", _start)
    wrap(BaseProcess, "_bootstrap", _bootstrap)
    wrap(multiprocessing.spawn, "get_preparation_data", _preparation_data)
    after_import("torch.distributed.distributed_c10d", _watch_groups)
    after_import("torch.optim.optimizer", _watch_steps)
    after_import("transformers.integrations.integration_utils", _importer("transformers"))
    after_import("accelerate", _importer("accelerate"))
    if launch.taps:
        after_import("wandb", lambda wandb: _importer("_run.wandb.tap")(wandb).install())
        for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
            after_import(name, lambda writer: _importer("_run.tensorboard")(writer).install(writer))


def _end_last() -> None:
    """The tracker ends after the script's exit hooks, and after the children that Python then waits for."""
    exits.run_hooks_last(before=tracking.take_last_calls, after=tracking.tell_parent_of_run)


def _exit(leave: Callable[[int], None], status: int) -> None:
    """Stands for `os._exit`. With any status but 0 it is a way out of a hang, and must not wait."""
    if status == 0:
        _end_before_leaving()
    elif tracking.process_id == os.getpid():
        tracking.end_early_start()
    leave(status)


def _execute(execute: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    """Stands for `os.exec*`. A call that is bound to fail ends nothing: `os.execvp` tries all of PATH."""
    if isinstance(path, int) or os.access(path, os.X_OK):
        _end_before_leaving()
    execute(path, *args, **kwargs)


def _end_before_leaving() -> None:
    if tracking.process_id == os.getpid() and not multiprocessing.parent_process():
        with reporting("the end of the script"):
            _end(None)


def _importer(name: str) -> Callable[[ModuleType], ModuleType]:
    return lambda _: importlib.import_module(f"ranktrack_integrations.{name}")


def _watch_groups(c10d: ModuleType) -> None:
    """If torch was imported before us, its other modules hold the function already, or a wrapper of it."""
    original = c10d.init_process_group
    wrap(c10d, "init_process_group", _form_group)
    for name in ("torch.distributed", "torch.distributed.device_mesh"):
        module = sys.modules.get(name)
        held = getattr(module, "init_process_group", None)
        if held is original:
            vars(module)["init_process_group"] = c10d.init_process_group
        elif held is not None:
            wrap(module, "init_process_group", _form_group)


_is_forming_group = contextvars.ContextVar("is_forming_group", default=False)


def _form_group(init: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """Someone else's wrapper may lie between two of ours, and the tracker must hear of the group once."""
    if _is_forming_group.get():
        return init(*args, **kwargs)
    token = _is_forming_group.set(True)
    try:
        return tracking.form_group(init, *args, **kwargs)
    finally:
        _is_forming_group.reset(token)


def _watch_steps(optimizers: ModuleType) -> None:
    def after_step(*_: object) -> None:
        if not sys.modules["torch"].compiler.is_compiling():
            tracking.note_step()

    optimizers.register_optimizer_step_post_hook(after_step)


class _Inherited:
    """Unpickling it puts the hooks in a child that was not forked."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self.launch,)


def _inherit(launch: Launch) -> _Inherited:
    if not hasattr(tracking, "launch"):
        _install(launch)
    return _Inherited(launch)


def _start(start: Callable[[BaseProcess], None], process: BaseProcess) -> None:
    vars(process)[_INHERITED] = _Inherited(children.launch_for_child())
    start(process)


def _preparation_data(get: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """A spawned child reads this before it imports the script, and the process object only after."""
    return {**get(name), _INHERITED: _Inherited(children.launch_for_child())}


def _bootstrap(bootstrap: Callable[..., int], process: BaseProcess, *args: Any, **kwargs: Any) -> int:
    inherited = vars(process).get(_INHERITED)
    run = process.run
    is_worker = children.is_worker(process)

    def run_tracked() -> None:
        _end_last()
        if is_worker and not (tracking.launch.is_helper or tracking.tracker):
            with reporting("this process's output"):
                tracking.open()
        try:
            run()
        finally:
            _end(sys.exc_info()[1])

    if inherited:
        if inherited.launch != tracking.launch:  # a spawned child has it already, and may have used it
            reset_in_child(inherited.launch)
        vars(process)["run"] = run_tracked
    return bootstrap(process, *args, **kwargs)


def _working_directory() -> str:
    try:
        return str(Path.cwd())
    except OSError:  # It has been deleted.
        return os.sep
