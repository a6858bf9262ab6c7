"""Stands in for the tracker during a script's first lines, which must run before NumPy is loaded.

Scripts begin by setting variables such as OMP_NUM_THREADS, which NumPy reads once, as it loads. The tracker
needs NumPy, so it is made only when the script has imported that, or has got past its imports without it.
"""

from __future__ import annotations

import dataclasses
import importlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable

from ranktrack._api.settings import resolve_settings
from ranktrack._capture import signals, stacks
from ranktrack._capture.console import ConsoleListener
from ranktrack._model.entries import CauseEntry
from ranktrack._model.records import TrackerError
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Wakeup, start_thread
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport.placement import Placement
from ranktrack._worker.settings import Settings
from ranktrack_integrations._run.patching import after_import

TRACKER_MODULE = "ranktrack._api.factory"
"""The module that has `make_tracker`. Importing it loads NumPy."""


class EarlyStart:
    """Owns the settings and the placement for the first tracker, and the output until that is made.

    The main thread makes it. Its own thread, "start", waits for the end of the first lines, and the signal
    watcher calls `_on_signal`.
    """

    def __init__(self, root: str, rank: int | None) -> None:
        """Starts to keep the output. Raises `TrackerError` if the launch line or a variable is wrong."""
        settings = resolve_settings(dir=root)
        self.placement = Placement(rank, keeps_store=True, trusts_variables=not settings.config.attach)
        listener = None
        if settings.mode != "disabled" and not self.placement.rank:
            _check_run(settings)
        if settings.mode != "disabled" and settings.console != "off":
            listener = ConsoleListener(settings.console)
        self.settings = dataclasses.replace(settings, listener=listener)
        self._wakeup = Wakeup()
        self._thread: threading.Thread | None = None

    def watch(self, make_tracker: Callable[[], object]) -> None:
        """Has another thread call `make_tracker` once the first lines are over, or when a signal comes."""

        def make_when_allowed() -> None:
            while not self._wakeup.sleep(timeouts.LAUNCHER_FIRST_LINES) and _is_importing():
                pass
            load_tracker()
            make_tracker()

        signals.watch(self._on_signal, Warnings())
        after_import("numpy", lambda _: self._wakeup.wake())
        self._thread = start_thread("start", make_when_allowed)

    def stop_watching(self) -> None:
        """Leaves the signals to the tracker, which now exists."""
        signals.unwatch(self._on_signal)

    def _on_signal(self, cause: CauseEntry) -> None:
        """Has the tracker made at once, so that the run gets the output and the signal.

        The wait is limited because the script is held still meanwhile, perhaps in an import that the tracker
        needs too.
        """
        self._wakeup.wake()
        if self._thread:
            self._thread.join(timeouts.LAUNCHER_START_AT_SIGNAL)


def load_tracker() -> None:
    """Imports the tracker's code, and with it NumPy."""
    importlib.import_module(TRACKER_MODULE)


def _is_importing() -> bool:
    """Whether the main thread is inside an import, which may yet come to NumPy."""
    stack = stacks.stack_of(threading.main_thread().ident)
    return stack is not None and any(file.startswith("<frozen importlib") for file, _, _ in stack.frames)


def _check_run(settings: Settings) -> None:
    """Raises `TrackerError` if the run cannot be written, continued, forked or attached to.

    Reading a run takes NumPy, so another process does that, and only if the launch names an earlier run.
    """
    nearest = next(folder for folder in [settings.root, *settings.root.parents] if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise TrackerError(f"cannot write to {nearest}: choose another place with --dir or RANKTRACK_DIR")
    config = settings.config
    if config.fork or config.attach or (config.outer_id and (settings.root / config.outer_id).exists()):
        command = [sys.executable, "-I", "-c", _CHECK_SCRIPT, str(settings.root), *sys.path]
        refusal = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout
        if refusal:
            raise TrackerError(refusal.strip())


_CHECK_SCRIPT = """
import sys
sys.path[:] = sys.argv[2:]
from ranktrack._api.factory import why_run_cannot_open
print(why_run_cannot_open(sys.argv[1]), end="")
"""
