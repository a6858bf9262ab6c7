"""The uploader process. It reads its task and then commands on stdin, and reports on stdout."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import select
import signal
import sys
import threading
import time
from typing import NoReturn

import msgspec

from ranktrack._delivery import imports, masking, registry
from ranktrack._delivery.follower import Follower, Task, wrap_up_time
from ranktrack._delivery.reports import Confirmed, Done, Handed, Report
from ranktrack._runtime import start_thread

HURRY, WRAP_UP, STOP = b"h", b"w", b"s"


class _Child:
    def __init__(self) -> None:
        # The SDKs get neither pipe: they would print into one and prompt on the other.
        self._commands, self._reports = os.dup(0), os.dup(1)
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        # MLflow 2 prints an emoji before it ends a run, which an ASCII locale cannot encode.
        sys.stdout = open(1, "w", encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
        size, data = int.from_bytes(os.read(self._commands, 8), "little"), b""
        while len(data) < size and (more := os.read(self._commands, size - len(data))):
            data += more  # unbuffered, so as not to swallow the commands that follow
        self._parent, script, task, secrets = pickle.loads(data)
        masking.listen(secrets)
        if script:
            sys.meta_path.insert(0, imports.ScriptGuard(script))
        self._task: Task = task
        self._reporting = threading.Lock()  # two threads' long lines would mix in the pipe
        self._follower = Follower(task, self._report)
        self._progress = time.monotonic(), 0

    def run(self) -> None:
        start_thread("parent", self._watch_parent)
        self._report(Done(self._follower.run(lambda: registry.create(self._task.backend))))

    def _report(self, report: Report) -> None:
        if isinstance(report, Handed) and report.offset > self._progress[1]:
            self._progress = time.monotonic(), report.offset
        elif isinstance(report, Confirmed):
            self._progress = time.monotonic(), self._progress[1]
        # A dead parent's forked workers can keep the pipe open, and never read it.
        if os.getppid() == self._parent:
            with self._reporting, contextlib.suppress(OSError):
                os.write(self._reports, msgspec.json.encode(report) + b"\n")

    def _watch_parent(self) -> None:
        urgency, patience = self._follower.urgency, self._task.patience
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
