"""Starts a launched script: puts the hooks in place, and runs the script between them.

`prepare` is the entry of `ranktrack run`. The children of `multiprocessing` do not pass through it, so the
second half of this module installs the same hooks in them.
"""

from __future__ import annotations

import importlib
import multiprocessing.spawn
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from ranktrack._capture import exits
from ranktrack._capture.environment import watch_environment
from ranktrack_integrations._run import children, early, ending, taps, training
from ranktrack_integrations._run.patching import after_import, reporting, wrap
from ranktrack_integrations._run.program import Program, hide_launcher
from ranktrack_integrations._run.tracking import Launch, reset_in_child, tracking

_INHERITED = "_ranktrack_launch"
"""The name under which a child of `multiprocessing` finds its `_InheritedLaunch`."""


def prepare(
    target: str, arguments: Sequence[str], *, is_module: bool, root: Path, rank: int | None, taps: bool
) -> Callable[[], None]:
    """Starts tracking, and returns the function that runs the script.

    Raises `TrackerError` if the launch line or a variable is wrong.
    """
    launch = children.inherited_launch() or Launch(
        root=str(root),
        cwd=_working_directory(),
        rank=rank,
        taps=taps,
        wandb_mode=os.environ.get("WANDB_MODE"),
    )
    program = Program(target, arguments, is_module=is_module)
    _install_hooks(launch)
    if program.hides_standard_modules:
        early.load_tracker()
    ending.end_tracker_last()
    tracking.begin_early_start()
    # If another thread were still importing the tracker at a fork, that import would never end in the child.
    os.register_at_fork(before=tracking.end_early_start)

    def run() -> None:
        try:
            program.run()
        except BaseException as error:
            hide_launcher(error)
            has_shown_help = not exits.is_failure(error) and ("-h" in arguments or "--help" in arguments)
            if has_shown_help:
                tracking.drop()
            ending.end_script(error)
            raise
        ending.end_script(None)

    return run


def _install_hooks(launch: Launch) -> None:
    """Hooks into Python now, and into each library when the script imports it."""
    tracking.launch = launch
    watch_environment()
    after_import(early.TRACKER_MODULE, lambda factory: wrap(factory, "make_tracker", tracking.adopt))
    ending.install()
    wrap(subprocess.Popen, "__init__", children.popen)
    wrap(BaseProcess, "start", _start_child)
    wrap(BaseProcess, "_bootstrap", _bootstrap_child)
    wrap(multiprocessing.spawn, "get_preparation_data", _preparation_data)
    training.install()
    # Importing an adapter registers it, so `report_to="ranktrack"` and `log_with="ranktrack"` need no import.
    after_import("transformers.integrations.integration_utils", lambda _: _import_adapter("transformers"))
    after_import("accelerate", lambda _: _import_adapter("accelerate"))
    if launch.taps:
        taps.install()


def _import_adapter(name: str) -> None:
    importlib.import_module(f"ranktrack_integrations.{name}")


def _working_directory() -> str:
    try:
        return str(Path.cwd())
    except OSError:  # The folder has been deleted.
        return os.sep


# The children of `multiprocessing`


class _InheritedLaunch:
    """Carries the launch to a child. Unpickling it installs the hooks in a child that was not forked."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self.launch,)


def _inherit(launch: Launch) -> _InheritedLaunch:
    has_hooks = hasattr(tracking, "launch")
    if not has_hooks:
        _install_hooks(launch)
    return _InheritedLaunch(launch)


def _start_child(start: Callable[[BaseProcess], None], process: BaseProcess) -> None:
    """Wraps `Process.start` in the parent, and attaches the launch to the process object."""
    vars(process)[_INHERITED] = _InheritedLaunch(children.launch_for_child())
    start(process)


def _preparation_data(get: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """Adds the launch to what a spawned child unpickles before it imports the script.

    The process object comes only after that import, which is too late for the script's top-level code.
    """
    return {**get(name), _INHERITED: _InheritedLaunch(children.launch_for_child())}


def _bootstrap_child(bootstrap: Callable[..., int], process: BaseProcess, *args: Any, **kwargs: Any) -> int:
    """Wraps Python's private `Process._bootstrap` in the child, and treats the child's `run` as a script."""
    inherited = vars(process).get(_INHERITED)
    run = process.run
    runs_users_code = children.runs_users_code(process)

    def run_tracked() -> None:
        ending.end_tracker_last()
        if runs_users_code and not tracking.launch.is_helper and not tracking.tracker:
            with reporting("this process's output"):
                tracking.open()
        try:
            run()
        finally:
            ending.end_script(sys.exc_info()[1])

    if inherited:
        # A spawned child has its launch already, and may have used it while it imported the script.
        if inherited.launch != tracking.launch:
            reset_in_child(inherited.launch)
        vars(process)["run"] = run_tracked
    return bootstrap(process, *args, **kwargs)
