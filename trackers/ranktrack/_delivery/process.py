"""Keeps the user's own files out of an uploader process, where importing one would run it."""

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
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from ranktrack._delivery import masking, registry
from ranktrack._delivery.reports import Confirmed, Done, Handed, UploaderReport, UploadTask, wrap_up_time
from ranktrack._delivery.uploader import Uploader
from ranktrack._runtime.threads import start_thread


def main_script() -> Path | None:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(os.path.realpath(file)) if file else None


def is_users(folder: str | Path) -> bool:
    """Whether it is the working folder or the script's, which Python puts before all packages."""
    script = main_script()
    return Path(os.path.realpath(folder)) in (Path.cwd(), script and script.parent)


def search_path(*, for_plugin: bool) -> list[str]:
    """`sys.path` with the user's folders last, or without them if nothing can be needed from there."""
    ours = Path(__file__).resolve().parents[2]
    entries = list(map(str, sys.path))
    users = [entry for entry in entries if is_users(entry)]
    needed = [e for e in users if for_plugin or Path(e).resolve() == ours or any(Path(e).glob("*.dist-info"))]
    return [entry for entry in entries if entry not in users] + needed


class ScriptGuard:
    """A finder for `sys.meta_path` that refuses to import the training script."""

    def __init__(self, script: Path) -> None:
        self._script = script

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == self._script.stem:
            spec = importlib.machinery.PathFinder.find_spec(name)
            if spec and spec.origin and Path(spec.origin).resolve() == self._script:
                raise ImportError(f"importing {name} would run the training script {self._script}: rename it")


# MERGED from child: The uploader process. It reads its task and then commands on stdin, and reports on
# stdout.


HURRY = b"h"
WRAP_UP = b"w"
STOP = b"s"


class _Child:
    def __init__(self) -> None:
        # The SDKs get neither pipe: they would print into one and prompt on the other.
        self._commands = os.dup(0)
        self._reports = os.dup(1)
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        # MLflow 2 prints an emoji before it ends a run, which an ASCII locale cannot encode.
        sys.stdout = open(1, "w", encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
        size = int.from_bytes(os.read(self._commands, 8), "little")
        data = b""
        while len(data) < size and (more := os.read(self._commands, size - len(data))):
            data += more  # unbuffered, so as not to swallow the commands that follow
        self._parent, script, task, secrets = pickle.loads(data)
        masking.listen(secrets)
        if script:
            sys.meta_path.insert(0, ScriptGuard(script))
        self._task: UploadTask = task
        self._reporting = threading.Lock()  # two threads' long lines would mix in the pipe
        self._follower = Uploader(task, self._report)
        self._progress = time.monotonic(), 0

    def run(self) -> None:
        start_thread("parent", self._watch_parent)
        self._report(Done(self._follower.run(lambda: registry.create(self._task.backend))))

    def _report(self, report: UploaderReport) -> None:
        if isinstance(report, Handed) and report.offset > self._progress[1]:
            self._progress = time.monotonic(), report.offset
        elif isinstance(report, Confirmed):
            self._progress = time.monotonic(), self._progress[1]
        # A dead parent's forked workers can keep the pipe open, and never read it.
        if os.getppid() == self._parent:
            with self._reporting, contextlib.suppress(OSError):
                os.write(self._reports, msgspec.json.encode(report) + b"\n")

    def _watch_parent(self) -> None:
        urgency = self._follower.urgency
        patience = self._task.patience
        while os.getppid() == self._parent:
            if select.select([self._commands], [], [], 0.2)[0]:
                command = os.read(self._commands, 1)
                if not command:
                    break
                {HURRY: urgency.hurry, WRAP_UP: urgency.wrap_up, STOP: urgency.stop}[command]()
        urgency.orphan()
        since = time.monotonic()
        while (left := max(since, self._progress[0]) + patience - time.monotonic()) > 0:
            if left < wrap_up_time(patience):
                urgency.wrap_up()
            time.sleep(0.2)
        _leave()


def _leave() -> NoReturn:
    """End the SDK's helpers too, and skip its exit hooks, which may wait for a server."""
    os.killpg(0, signal.SIGKILL)
    sys.exit()


def main() -> None:
    gc.set_threshold(20_000)  # by default, collecting takes a fifth of the time that MLflow needs
    try:
        _Child().run()
    finally:
        _leave()
