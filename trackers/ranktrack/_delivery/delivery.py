"""Starts and supervises the delivery of a run to one backend."""

from __future__ import annotations

import abc
import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ranktrack._delivery.child import HURRY, STOP
from ranktrack._delivery.follower import Broken, Follower, Task
from ranktrack._model.records import Backend
from ranktrack._runtime import start_thread

# Schedulers signal every process of a job, and this one has to see the run's end.
_BOOT = """\
import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]
import signal
for name in "TERM INT HUP USR1 USR2".split(): signal.signal(signal.Signals["SIG" + name], signal.SIG_IGN)
from ranktrack._delivery.child import main; main()
"""
_SYNC_RESTARTS = 2


class Delivery(abc.ABC):
    """The state of one delivery as of the last `poll`. `tell(kind, text)` gets urls, warnings and trouble."""

    def __init__(self, task: Task, tell: Callable[[str, str], None]) -> None:
        self.task = task
        self.read = self.saved = 0
        """Journal offsets: handed to the backend, and confirmed by it."""
        self.delivered: bool | None = None
        """None while it is under way."""
        self._tell = tell

    def poll(self) -> None:
        for kind, value in self._reports():
            if kind == "done":
                self.delivered = value
            elif kind == "read":
                self.read = value
            elif kind == "saved":
                self.saved = value
            else:
                self._tell(kind, value)

    @abc.abstractmethod
    def hurry(self) -> None:
        """The run has ended."""

    @abc.abstractmethod
    def close(self) -> None:
        """End it now, finished or not."""

    @abc.abstractmethod
    def _reports(self) -> Iterator[tuple[str, Any]]: ...


class ThreadDelivery(Delivery):
    """For a `Backend` instance, which lives in the user's process."""

    def __init__(self, task: Task, tell: Callable[[str, str], None], backend: Backend) -> None:
        super().__init__(task, tell)
        self._queue: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._follower = Follower(task, lambda *report: self._queue.put(report))
        self._thread = start_thread("uploader", lambda: self._run(backend))

    def _run(self, backend: Backend) -> None:
        while True:
            with contextlib.suppress(Broken):
                self._queue.put(("done", self._follower.run(lambda: backend)))
                return
            time.sleep(1)

    def hurry(self) -> None:
        self._follower.hurry()

    def close(self) -> None:
        self._follower.stop()

    def _reports(self) -> Iterator[tuple[str, Any]]:
        alive = self._thread.is_alive()
        while not self._queue.empty():
            yield self._queue.get()
        if not alive and self.delivered is None:
            yield "done", False


class ProcessDelivery(Delivery):
    """For a backend given by name: its SDK runs in a process of its own, which is restarted if it dies."""

    def __init__(self, task: Task, tell: Callable[[str, str], None]) -> None:
        super().__init__(task, tell)
        self._environ, self._cwd, self._path = dict(os.environ), Path.cwd(), list(map(str, sys.path))
        self._process: subprocess.Popen[bytes] | None = None
        self._commands = self._unread = b""
        self._deaths, self._restart_at = 0, 0.0
        self._start()

    def hurry(self) -> None:
        self._restart_at = 0.0
        self._command(HURRY)

    def stop(self) -> None:
        """Have it save its position and leave."""
        self._command(STOP)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(OSError), process:  # closes the pipes and reaps it
                pass

    def _start(self) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *self._path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env=self._environ,
                cwd=self._cwd,
                start_new_session=True,
            )
        except (OSError, RuntimeError) as error:
            self._died(f"its uploader could not start: {error}")
            return
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)
        self._unread = b""
        task = pickle.dumps((os.getpid(), self.task))
        self._send(len(task).to_bytes(8, "little") + task + self._commands)

    def _command(self, command: bytes) -> None:
        self._commands += command
        self._send(command)

    def _send(self, data: bytes) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(data)

    def _died(self, why: str) -> None:
        self.close()
        self._deaths = min(self._deaths + 1, 10)
        self._restart_at = time.monotonic() + min(2.0**self._deaths / 8, 2 if self._commands else 30)
        self._tell("trouble", why)
        if STOP in self._commands or (self.task.attempt is None and self._deaths > _SYNC_RESTARTS):
            self.delivered = False

    def _reports(self) -> Iterator[tuple[str, Any]]:
        if not (self._process and self._process.stdout):
            if self.delivered is None and time.monotonic() >= self._restart_at:
                self._start()
            return
        alive = self._process.poll() is None
        *whole, self._unread = (self._unread + (self._process.stdout.read() or b"")).split(b"\n")
        for line in whole:
            with contextlib.suppress(ValueError, TypeError):  # sitecustomize may have printed
                kind, value = json.loads(line)
                yield kind, value
        if self.delivered is not None:
            self.close()
        elif not alive:
            self._died("its uploader died")
