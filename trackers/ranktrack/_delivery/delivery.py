"""Starts and supervises the delivery of a run to one backend."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import pickle
import queue
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from ranktrack._delivery import imports, registry
from ranktrack._delivery.child import HURRY, STOP, WRAP_UP
from ranktrack._delivery.follower import Follower, Task
from ranktrack._delivery.masking import SecretPipe
from ranktrack._delivery.reports import Confirmed, Done, Handed, News, Report, Trouble
from ranktrack._delivery.retrying import BackendLostData
from ranktrack._delivery.translate import ARTIFACT
from ranktrack._model.records import Backend
from ranktrack._runtime import Warnings, is_shortage, start_thread

# Schedulers signal every process of a job, and this one has to see the run's end.
_BOOT = """\
import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]
import signal
for name in "TERM INT HUP USR1 USR2".split(): signal.signal(signal.Signals["SIG" + name], signal.SIG_IGN)
from ranktrack._delivery.child import main; main()
"""
_SYNC_RESTARTS = 2
_decoder: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)


class Delivery(abc.ABC):
    """The state of one delivery as of the last `poll`. One thread calls it, and `tell` on that thread."""

    def __init__(self, task: Task, tell: Callable[[News], None]) -> None:
        self.task = task
        self.next_task = task
        """With which another uploader would go on from here, even without the saved position."""
        self.handed = self.confirmed = 0
        """Journal offsets: handed to the backend, and confirmed by it."""
        self.has_artifacts_to = 0
        """The offset before which the backend needs no copy of an artifact any more."""
        self.delivered: bool | None = None
        """None while it is under way."""
        self._tell = tell

    def poll(self) -> None:
        for report in self._reports():
            match report:
                case Done():
                    self.delivered = report.delivered
                case Handed():
                    self.handed = report.offset
                case Confirmed():
                    self.confirmed = report.position.offset
                    self.has_artifacts_to = report.position.complete_to(ARTIFACT)
                    if not report.is_in_folder:
                        self.next_task = dataclasses.replace(self.task, position=report.position)
                case _:
                    self._tell(report)

    @abc.abstractmethod
    def stop(self) -> None:
        """Have it save its position and leave."""

    @abc.abstractmethod
    def hurry(self) -> None:
        """The run has ended."""

    @abc.abstractmethod
    def wrap_up(self) -> None:
        """Time is nearly up: have it close the run, without what it would have to wait for."""

    @abc.abstractmethod
    def close(self) -> None:
        """End it now, finished or not."""

    @abc.abstractmethod
    def _reports(self) -> Iterator[Report]: ...


class ThreadDelivery(Delivery):
    """For a `Backend` instance, which lives in the user's process."""

    def __init__(self, task: Task, tell: Callable[[News], None], backend: Backend, warn: Warnings) -> None:
        super().__init__(task, tell)
        self._backend, self._warn, self._is_ending = backend, warn, False
        self._queue: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._follower = Follower(task, self._queue.put, warn)
        self._thread = start_thread("uploader", self._run, warn)

    def _run(self) -> None:
        while True:
            with contextlib.suppress(BackendLostData):
                self._queue.put(Done(self._follower.run(lambda: self._backend)))
                return
            time.sleep(1)

    def hurry(self) -> None:
        self._follower.urgency.hurry()
        self._start_unless_started()
        self._is_ending = True

    def wrap_up(self) -> None:
        self._follower.urgency.wrap_up()

    def stop(self) -> None:
        self._follower.urgency.stop()
        self._is_ending = True

    def close(self) -> None:
        self.stop()

    def _start_unless_started(self) -> None:
        if self._thread.ident is None and not self._is_ending:
            self._thread = start_thread("uploader", self._run, self._warn)

    def _reports(self) -> Iterator[Report]:
        self._start_unless_started()
        is_over = not self._thread.is_alive() and (self._thread.ident or self._is_ending)
        while not self._queue.empty():
            yield self._queue.get()
        if is_over and self.delivered is None:
            yield Done(False)


class ProcessDelivery(Delivery):
    """For a backend given by name: its SDK runs in a process of its own, which is restarted if it dies."""

    def __init__(
        self,
        task: Task,
        tell: Callable[[News], None],
        cwd: Path | None = None,
        environ: dict[str, str] | None = None,
    ) -> None:
        super().__init__(task, tell)
        self._environ, self._cwd = environ or dict(os.environ), cwd if cwd and cwd.is_dir() else Path.cwd()
        self._path = imports.search_path(for_plugin=task.backend not in registry.OURS)
        self._script = imports.main_script()
        self._process: subprocess.Popen[bytes] | None = None
        self._secrets: SecretPipe | None = None
        self._commands = self._unread = b""
        self._deaths, self._restart_at = 0, 0.0
        self._start()

    def hurry(self) -> None:
        self._restart_at = 0.0
        self._command(HURRY)

    def wrap_up(self) -> None:
        if WRAP_UP not in self._commands:
            self._command(WRAP_UP)

    def stop(self) -> None:
        self._command(STOP)
        if self._process is None and self.delivered is None:
            self.delivered = False

    def close(self) -> None:
        if self._secrets:
            self._secrets.close()
            self._secrets = None
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            for pipe in filter(None, (process.stdin, process.stdout)):
                pipe.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in a frozen file system
                process.wait(0.5)

    def _start(self) -> None:
        try:
            self._secrets = SecretPipe()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *self._path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=[self._secrets.far_end],
                env=self._environ,
                cwd=self._cwd,
                start_new_session=True,
            )
        except (OSError, RuntimeError) as error:
            self._died(Trouble(f"its uploader could not start: {error}", is_shortage(error)))
            if HURRY in self._commands:
                self.delivered = False
            return
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)
        self._unread = b""
        task = pickle.dumps((os.getpid(), self._script, self.next_task, self._secrets.far_end))
        self._send(len(task).to_bytes(8, "little") + task + self._commands)

    def _command(self, command: bytes) -> None:
        self._commands += command
        self._send(command)

    def _send(self, data: bytes) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(data)

    def _died(self, why: Trouble) -> None:
        self.close()
        self._deaths = min(self._deaths + 1, 10)
        self._restart_at = time.monotonic() + min(2.0**self._deaths / 8, 2 if self._commands else 30)
        self._tell(why)
        if STOP in self._commands or (self.task.attempt is None and self._deaths > _SYNC_RESTARTS):
            self.delivered = False

    def _reports(self) -> Iterator[Report]:
        if not (self._process and self._process.stdout):
            if self.delivered is None and time.monotonic() >= self._restart_at:
                self._start()
            return
        if self._secrets:
            self._secrets.send()
        alive = self._process.poll() is None
        *whole, self._unread = (self._unread + (self._process.stdout.read() or b"")).split(b"\n")
        for line in whole:
            with contextlib.suppress(ValueError, msgspec.DecodeError):  # sitecustomize may have printed
                yield _decoder.decode(line)
        if self.delivered is not None:
            self.close()
        elif not alive:
            self._died(Trouble("its uploader died"))
