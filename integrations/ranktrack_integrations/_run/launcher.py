"""Puts the hooks in place, and runs the program between them."""

from __future__ import annotations

import contextlib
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

import ranktrack
from ranktrack_integrations._run import children, tensorboard
from ranktrack_integrations._run.patching import after_import, wrap
from ranktrack_integrations._run.program import Program, hide_launcher
from ranktrack_integrations._run.reports import reporting
from ranktrack_integrations._run.tracking import Launch, reset_in_child, tracking

_INHERITED = "_ranktrack_launch"


def prepare(
    target: str, arguments: Sequence[str], *, is_module: bool, root: Path, rank: int | None, taps: bool
) -> Callable[[], None]:
    """Starts tracking, or raises `TrackerError`. The result runs the program."""
    launch = children.inherited_launch() or Launch(str(root), rank, taps, os.environ.get("WANDB_MODE"))
    program = Program(target, arguments, is_module=is_module)
    _install(launch)
    tracking.open()

    def run() -> None:
        try:
            program.run()
        except BaseException as error:
            hide_launcher(error)
            if _has_ended_well(error) and {"-h", "--help"} & set(arguments):
                tracking.drop()
            _end(error)
            raise
        _end(None)

    return run


def _has_ended_well(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and not error.code)


def _end(error: BaseException | None) -> None:
    if tracking.tracker and "TORCHELASTIC_RUN_ID" in os.environ:  # the ranks meet in torch's store
        with contextlib.suppress(Exception):
            importlib.import_module("torch")
    tracking.end(None if _has_ended_well(error) else error)


def _install(launch: Launch) -> None:
    tracking.launch = launch
    wrap(ranktrack, "make_tracker", tracking.adopt)
    wrap(os, "_exit", _exit)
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
        after_import("torch.utils.tensorboard.writer", tensorboard.install)
        after_import("tensorboardX.writer", tensorboard.install)


def _exit(leave: Callable[[int], None], status: int) -> None:
    """It skips the exit hooks. With any other status it is a way out of a hang, and must not wait."""
    if status == 0 and tracking.process_id == os.getpid() and not multiprocessing.parent_process():
        with reporting("the end of the script"):
            _end(None)
            if tracking.tracker:
                tracking.tracker.finish()
    leave(status)


def _importer(name: str) -> Callable[[ModuleType], ModuleType]:
    return lambda _: importlib.import_module(f"ranktrack_integrations.{name}")


def _watch_groups(c10d: ModuleType) -> None:
    wrap(c10d, "init_process_group", tracking.form_group)
    if hasattr(dist := sys.modules["torch.distributed"], "init_process_group"):  # torch came before us
        vars(dist)["init_process_group"] = c10d.init_process_group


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
    inherited, run, is_worker = vars(process).get(_INHERITED), process.run, children.is_worker(process)

    def run_tracked() -> None:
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
