"""The main program of an uploader process, and what keeps the user's own files out of it.

A vendor's SDK patches streams and hooks, and takes the GIL, so it gets a process of its own. That process
reads its pickled task and then one-byte commands on stdin, and writes reports on stdout. If the training
process dies, the uploader goes on until the run is delivered, or until it has made no progress for the task's
timeout.
"""

from __future__ import annotations

import contextlib
import gc
import importlib.machinery
import os
import pickle
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from ranktrack._delivery import masking, registry
from ranktrack._delivery.reports import (
    Confirmed,
    Done,
    Handed,
    Reporter,
    UploaderControl,
    UploaderReport,
    UploadTask,
    wrap_up_time,
)
from ranktrack._delivery.uploader import deliver
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread
from ranktrack._runtime.warnings import Warnings

# These commands stand for the methods of `UploaderControl` with the same names.
FINISH = b"f"
WRAP_UP = b"w"
STOP = b"s"

SIZE_BYTES = 8
"""The task is sent after its size, which takes this many bytes."""
_GC_THRESHOLD = 20_000
"""At Python's default threshold, collecting garbage takes a fifth of the time that MLflow needs."""


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    try:
        _UploaderMain().run()
    finally:
        _leave()


class _UploaderMain:
    """Owns the pipes to the supervisor. The main thread delivers, and a second one waits for commands."""

    def __init__(self) -> None:
        # The SDKs get neither pipe: they would print into one and prompt on the other.
        self._commands = os.dup(0)
        self._reports = os.dup(1)
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        # MLflow 2 prints an emoji before it ends a run, which an ASCII locale cannot encode.
        sys.stdout = open(1, "w", encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115

        size = int.from_bytes(self._read_exactly(SIZE_BYTES), "little")
        parent, script, task, secret_pipe = pickle.loads(self._read_exactly(size))
        masking.listen(secret_pipe)
        if script:
            sys.meta_path.insert(0, ScriptGuard(script))
        self._parent: int = parent
        self._task: UploadTask = task
        self._control = UploaderControl(is_sync=task.is_sync)
        self._reporting = threading.Lock()
        """Without it, two threads' long lines would mix in the pipe."""
        self._handed_offset = 0
        self._progress_at = time.monotonic()

    def run(self) -> None:
        task = self._task
        reporter = Reporter(self._report, task.options, in_trainer=False)
        start_thread("parent", self._watch_parent)
        is_delivered = deliver(
            task, lambda: registry.create(task.backend), self._control, reporter, Warnings()
        )
        self._report(Done(is_delivered))

    def _read_exactly(self, size: int) -> bytes:
        """Reads from the supervisor without a buffer, which would swallow the commands that follow."""
        data = b""
        while len(data) < size:
            more = os.read(self._commands, size - len(data))
            if not more:
                break
            data += more
        return data

    def _report(self, report: UploaderReport) -> None:
        if isinstance(report, Handed) and report.offset > self._handed_offset:
            self._handed_offset = report.offset
            self._progress_at = time.monotonic()
        elif isinstance(report, Confirmed):
            self._progress_at = time.monotonic()
        # A dead parent's forked workers can keep the pipe open, and never read it.
        if os.getppid() == self._parent:
            with self._reporting, contextlib.suppress(OSError):
                os.write(self._reports, msgspec.json.encode(report) + b"\n")

    def _watch_parent(self) -> None:
        """Obeys the parent while it lives, and then ends this process once delivery makes no progress."""
        self._obey_commands()
        self._control.orphan()
        orphaned_at = time.monotonic()
        timeout = self._task.timeout
        while True:
            left = max(orphaned_at, self._progress_at) + timeout - time.monotonic()
            if left <= 0:
                _leave()
            if left < wrap_up_time(timeout):
                self._control.wrap_up()
            time.sleep(timeouts.UPLOADER_PARENT_CHECK)

    def _obey_commands(self) -> None:
        control = self._control
        actions: dict[bytes, Callable[[], None]] = {
            FINISH: control.finish,
            WRAP_UP: control.wrap_up,
            STOP: control.stop,
        }
        while os.getppid() == self._parent:
            readable, _, _ = select.select([self._commands], [], [], timeouts.UPLOADER_PARENT_CHECK)
            if readable:
                command = os.read(self._commands, 1)
                if not command:
                    return
                actions[command]()


def _leave() -> NoReturn:
    """Kills this process with the SDK's helpers, and so skips the SDK's exit hooks, which may wait for
    a server.
    """
    os.killpg(0, signal.SIGKILL)
    sys.exit()


def search_path(*, for_plugin: bool) -> list[str]:
    """Returns the `sys.path` for an uploader process. The training process calls this.

    A user's file that is named like a module would be run if the uploader imported that module. So the user's
    folders come last, and are left out unless a plugin, ranktrack itself or an installed package lies there.
    """
    ours = Path(__file__).resolve().parents[2]
    first = []
    last = []
    for entry in map(str, sys.path):
        if not _is_users_folder(entry):
            first.append(entry)
        elif for_plugin or Path(entry).resolve() == ours or any(Path(entry).glob("*.dist-info")):
            last.append(entry)
    return first + last


def _is_users_folder(folder: str | Path) -> bool:
    """Returns whether it is the working folder or the script's, which Python puts before all packages."""
    script = main_script()
    return Path(os.path.realpath(folder)) in (Path.cwd(), script and script.parent)


def main_script() -> Path | None:
    """Returns the file that this process runs as `__main__`, if there is one."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(os.path.realpath(file)) if file else None


class ScriptGuard:
    """A finder for `sys.meta_path` that refuses to import the training script."""

    def __init__(self, script: Path) -> None:
        self._script = script

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == self._script.stem:
            spec = importlib.machinery.PathFinder.find_spec(name)
            if spec and spec.origin and Path(spec.origin).resolve() == self._script:
                raise ImportError(f"importing {name} would run the training script {self._script}: rename it")
