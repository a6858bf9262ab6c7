"""Starts and supervises the delivery of a run to one backend."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import math
import os
import pickle
import queue
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from typing_extensions import assert_never

from ranktrack._delivery import process as imports
from ranktrack._delivery import registry
from ranktrack._delivery.destination import BackendLostData
from ranktrack._delivery.feed import ARTIFACT
from ranktrack._delivery.masking import SecretPipe
from ranktrack._delivery.process import HURRY, STOP, WRAP_UP
from ranktrack._delivery.reports import (
    Confirmed,
    Done,
    Handed,
    Opened,
    Remark,
    Trouble,
    UploaderReport,
    UploadTask,
    UserReport,
    Waiting,
    wrap_up_time,
)
from ranktrack._delivery.uploader import Uploader
from ranktrack._model.backend import Backend
from ranktrack._runtime.threads import start_thread
from ranktrack._runtime.warnings import Warnings, is_shortage, say

# Schedulers signal every process of a job, and this one has to see the run's end.
_BOOT = """\
import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]
import signal
for name in "TERM INT HUP USR1 USR2".split(): signal.signal(signal.Signals["SIG" + name], signal.SIG_IGN)
from ranktrack._delivery.process import main; main()
"""
_SYNC_RESTARTS = 2
_decoder: msgspec.json.Decoder[UploaderReport] = msgspec.json.Decoder(UploaderReport)


class UploaderHandle(abc.ABC):
    """The state of one delivery as of the last `poll`. One thread calls it, and `tell` on that thread."""

    def __init__(self, task: UploadTask, tell: Callable[[UserReport], None]) -> None:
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
    def _reports(self) -> Iterator[UploaderReport]: ...


class UploaderThread(UploaderHandle):
    """For a `Backend` instance, which lives in the user's process."""

    def __init__(
        self, task: UploadTask, tell: Callable[[UserReport], None], backend: Backend, warn: Warnings
    ) -> None:
        super().__init__(task, tell)
        self._backend = backend
        self._warn = warn
        self._is_ending = False
        self._queue: queue.SimpleQueue[UploaderReport] = queue.SimpleQueue()
        self._follower = Uploader(task, self._queue.put, warn)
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

    def _reports(self) -> Iterator[UploaderReport]:
        self._start_unless_started()
        is_over = not self._thread.is_alive() and (self._thread.ident or self._is_ending)
        while not self._queue.empty():
            yield self._queue.get()
        if is_over and self.delivered is None:
            yield Done(False)


class UploaderProcess(UploaderHandle):
    """For a backend given by name: its SDK runs in a process of its own, which is restarted if it dies."""

    def __init__(
        self,
        task: UploadTask,
        tell: Callable[[UserReport], None],
        cwd: Path | None = None,
        environ: dict[str, str] | None = None,
    ) -> None:
        super().__init__(task, tell)
        self._environ = environ or dict(os.environ)
        self._cwd = cwd if cwd and cwd.is_dir() else Path.cwd()
        self._path = imports.search_path(for_plugin=task.backend not in registry.OURS)
        self._script = imports.main_script()
        self._process: subprocess.Popen[bytes] | None = None
        self._secrets: SecretPipe | None = None
        self._commands = self._unread = b""
        self._deaths = 0
        self._restart_at = 0.0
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
        process = self._process
        self._process = None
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

    def _reports(self) -> Iterator[UploaderReport]:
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


# MERGED from uploads: The live run's deliveries, and what the user is told about them.


_STOP_WAIT = 3.0
"""An uploader process that takes longer to leave a frozen folder is taken to be stuck in it."""


class UploadSupervisor:
    """Owns one `UploaderHandle` for each backend. Only the coordinator's thread calls it."""

    def __init__(self, folder: Path, attempt: int, warn: Warnings, cwd: Path | None = None) -> None:
        self._folder = folder
        self._attempt = attempt
        self._warn = warn
        self._cwd = cwd
        self.urls: dict[str, str] = {}
        """Of the backends that have opened. Any thread may read it."""
        self._deliveries: dict[str, UploaderHandle] = {}
        self._instances: dict[str, Backend | None] = {}
        self._environs: dict[str, dict[str, str]] = {}
        """As each backend's first uploader had it. A sweep's agent changes it for the next trial."""
        self._moving: dict[str, float] = {}
        """The deliveries that are leaving the folder's old place, and until when they may take."""
        self._announced: set[tuple[str, str]] = set()
        self._troubles: dict[str, str] = {}
        self._is_hurried = False
        self._wrap_up_time: float | None = None

    def start(self, name: str, instance: Backend | None, options: Mapping[str, Any], patience: float) -> None:
        self._instances[name] = instance
        self._environs[name] = dict(os.environ)
        self._start(UploadTask(self._folder, name, options, self._attempt, patience))

    @property
    def have_artifacts_to(self) -> float:
        """The offset before which all backends have the journal's artifacts."""
        return min((d.has_artifacts_to for d in self._deliveries.values()), default=math.inf)

    @property
    def have_ended(self) -> bool:
        return not self._moving and all(d.delivered is not None for d in self._deliveries.values())

    def poll(self) -> None:
        for name, delivery in list(self._deliveries.items()):
            delivery.poll()
            if name in self._moving and (
                delivery.delivered is not None or time.monotonic() > self._moving[name]
            ):
                del self._moving[name]
                delivery.close()
                self._start(dataclasses.replace(delivery.next_task, folder=self._folder))

    def move_to(self, folder: Path, *, is_old_frozen: bool) -> None:
        """The run folder has been moved or rebuilt. Each uploader stops, and a new one goes on from there."""
        self._folder = folder
        for name, delivery in self._deliveries.items():
            # A thread cannot be ended, and a backend must never be called by two.
            can_be_killed = is_old_frozen and self._instances[name] is None
            self._moving[name] = time.monotonic() + (_STOP_WAIT if can_be_killed else math.inf)
            delivery.stop()

    def hurry(self) -> None:
        self._is_hurried = True
        for delivery in self._deliveries.values():
            delivery.hurry()

    def watch_time(self, seconds_left: float) -> None:
        """After `hurry`. Shortly before the time is up, the runs are closed with what they have."""
        if self._wrap_up_time is None:
            self._wrap_up_time = wrap_up_time(seconds_left)
        if seconds_left <= self._wrap_up_time:
            for delivery in self._deliveries.values():
                delivery.wrap_up()

    def close(self) -> None:
        for name, delivery in self._deliveries.items():
            delivery.close()
            if not delivery.delivered:
                command = sync_command(self._folder, name if self._instances[name] is None else "BACKEND")
                why = f" ({self._troubles[name]})" if name in self._troubles else ""
                how = ", with its options as the vendor's variables" if delivery.task.options else ""
                say(f"{name} does not have the whole run{why}. To deliver it{how}: {command}")

    def _start(self, task: UploadTask) -> None:
        instance = self._instances[task.backend]
        tell = functools.partial(self._tell, task.backend)
        delivery = self._deliveries[task.backend] = (
            UploaderProcess(task, tell, self._cwd, self._environs[task.backend])
            if instance is None
            else UploaderThread(task, tell, instance, self._warn)
        )
        if self._is_hurried:
            delivery.hurry()

    def _tell(self, name: str, news: UserReport) -> None:
        match news:
            case Trouble():
                if name in self._moving:  # it misses the folder, which has been said
                    return
                self._troubles[name] = news.text
                if news.is_shortage:
                    self._warn.of_shortage(OSError(news.text))
                elif news.is_final:
                    if not self._is_hurried:  # or `close` is about to say it
                        self._warn(f"{name}: {news.text}. Training goes on without it", f"final {name}")
                else:
                    self._warn(
                        f"{name}: {news.text}. Training goes on, and delivery is retried", f"trouble {name}"
                    )
            case Remark():
                self._warn(f"{name}: {news.text}", news.topic and f"{news.topic} on {name}")
            case Waiting():
                self._troubles[name] = news.text
                self._warn(f"{name}: {news.text}. Delivery goes on at that pace", f"waiting {name}")
            case Opened():
                self.urls[name] = news.url
                if (name, news.url) not in self._announced:
                    self._announced.add((name, news.url))
                    say(f"see the run on {name}: {news.url}")
            case _:
                assert_never(news)


def sync_command(folder: Path | str, to: str = "") -> str:
    return shlex.join(["ranktrack", "sync", str(folder), *(["--to", to] if to else [])])
