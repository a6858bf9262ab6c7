"""Starts and watches uploaders, and tells the user what they report.

A live run has one `UploadSupervisor`, with an `UploaderHandle` for each backend. A backend that was chosen by
name runs in an `UploaderProcess`, and one that was passed as an object in an `UploaderThread`. `ranktrack
sync` uses an `UploaderProcess` directly. Nothing here waits for an uploader: the owner polls.
An attached process has a `SharedUploader`, which starts one of those only while no other process has one.

At the end of a run the owner calls `finish`, then `poll` and `watch_time` until the uploaders `have_ended` or
its time is up, and then `close`.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import math
import os
import pickle
import queue
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from typing_extensions import assert_never

from ranktrack._delivery import cursors, registry
from ranktrack._delivery.cursors import ARTIFACT, Cursor
from ranktrack._delivery.destination import BackendLostData
from ranktrack._delivery.leases import Lease
from ranktrack._delivery.masking import SecretPipe
from ranktrack._delivery.process import FINISH, SIZE_BYTES, STOP, WRAP_UP, main_script, search_path
from ranktrack._delivery.reports import (
    Confirmed,
    Done,
    GaveWay,
    Handed,
    Opened,
    Remark,
    Reporter,
    Trouble,
    UploaderControl,
    UploaderReport,
    UploadTask,
    UserReport,
    Waiting,
    backoff,
    wrap_up_time,
)
from ranktrack._delivery.uploader import deliver
from ranktrack._journal import attached
from ranktrack._journal.layout import FILES
from ranktrack._model.backend import Backend
from ranktrack._model.records import TrackerError
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Wakeup, start_thread
from ranktrack._runtime.warnings import Warnings, is_shortage, say

_BOOT = """\
import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]
import signal
for name in "TERM INT HUP USR1 USR2".split(): signal.signal(signal.Signals["SIG" + name], signal.SIG_IGN)
from ranktrack._delivery.process import main; main()
"""
"""The program that starts an uploader process.

It ignores the signals that a scheduler sends to every process of a job, because the uploader has to outlive
the training to see how the run ends.
"""
_MOST_RESTARTS_IN_SYNC = 2
"""`sync` gives up on an uploader that dies more often. That of a live run is always restarted."""
_LOOK = 2.0
"""The seconds between an attached process's looks at the delivery."""
_LOOK_AT_END = 0.25
_STARTER = "attached-process"
"""Names the lease of the one attached process that may start a backend's uploader.

It is as long as a destination's hash, so `layout` knows its files.
"""
_decoder: msgspec.json.Decoder[UploaderReport] = msgspec.json.Decoder(UploaderReport)


class UploadSupervisor:
    """Owns the uploaders of one attempt of a live run. Only the coordinator's thread calls it."""

    def __init__(self, folder: Path, attempt: int, warn: Warnings, cwd: Path | None = None) -> None:
        """Takes as `attempt` the offset at which the attempt begins in the journal."""
        self._folder = folder
        self._attempt = attempt
        self._warn = warn
        self._cwd = cwd
        self.urls: dict[str, str] = {}
        """Where the run can be seen on each backend that has opened it. Any thread may read it."""
        self._uploaders: dict[str, UploaderHandle] = {}
        self._instances: dict[str, Backend | None] = {}
        """The user's object for each backend, or None for one that was chosen by name."""
        self._environs: dict[str, dict[str, str]] = {}
        """The environment of each backend's first uploader. A sweep's agent changes it for the next trial."""
        self._moving: dict[str, float] = {}
        """The uploaders that are leaving the folder's old path, and until when each may take."""
        self._announced_urls: set[tuple[str, str]] = set()
        self._troubles: dict[str, str] = {}
        """The latest reason why each backend is held up."""
        self._is_finishing = False
        self._wrap_up_time: float | None = None

    def start(self, name: str, instance: Backend | None, options: Mapping[str, Any], timeout: float) -> None:
        """Starts a backend's uploader. If this process dies, it leaves after `timeout` without progress."""
        self._instances[name] = instance
        self._environs[name] = dict(os.environ)
        self._start(UploadTask(self._folder, name, options, self._attempt, timeout))

    @property
    def have_artifacts_to(self) -> float:
        """The offset before which all backends have the journal's artifacts."""
        return min((each.has_artifacts_to for each in self._uploaders.values()), default=math.inf)

    @property
    def have_ended(self) -> bool:
        return not self._moving and all(each.delivered is not None for each in self._uploaders.values())

    def poll(self) -> None:
        """Shows what the uploaders have reported, and replaces those that have left an old folder."""
        for name, uploader in list(self._uploaders.items()):
            for report in uploader.poll():
                self._show(name, report)
            if name not in self._moving:
                continue
            if uploader.delivered is not None or time.monotonic() > self._moving[name]:
                del self._moving[name]
                uploader.close()
                self._start(dataclasses.replace(uploader.next_task, folder=self._folder))

    def move_to(self, folder: Path, *, is_old_frozen: bool) -> None:
        """Stops each uploader, so that a new one goes on in a folder that has been moved or rebuilt."""
        self._folder = folder
        for name, uploader in self._uploaders.items():
            # A thread cannot be ended, and a backend must never be called by two.
            can_be_killed = is_old_frozen and self._instances[name] is None
            wait = timeouts.UPLOADER_LEAVE_FROZEN_FOLDER if can_be_killed else math.inf
            self._moving[name] = time.monotonic() + wait
            uploader.stop()

    def finish(self) -> None:
        """Tells the uploaders that the run has ended. It does not wait for them."""
        self._is_finishing = True
        for uploader in self._uploaders.values():
            uploader.finish()

    def watch_time(self, seconds_left: float) -> None:
        """Has the uploaders close their runs with what they have, shortly before the time is up."""
        if self._wrap_up_time is None:
            self._wrap_up_time = wrap_up_time(seconds_left)
        if seconds_left <= self._wrap_up_time:
            for uploader in self._uploaders.values():
                uploader.wrap_up()

    def close(self) -> None:
        """Ends all uploaders, and prints the command that delivers what a backend still lacks."""
        for name, uploader in self._uploaders.items():
            uploader.close()
            if not uploader.delivered:
                command = sync_command(self._folder, name if self._instances[name] is None else "BACKEND")
                why = f" ({self._troubles[name]})" if name in self._troubles else ""
                how = ", with its options as the vendor's variables" if uploader.task.options else ""
                say(f"{name} does not have the whole run{why}. To deliver it{how}: {command}")

    def _start(self, task: UploadTask) -> None:
        name = task.backend
        instance = self._instances[name]

        def start(task: UploadTask) -> UploaderHandle:
            if instance is None:
                return UploaderProcess(task, cwd=self._cwd, environ=self._environs[name])
            return UploaderThread(task, instance, self._warn)

        uploader = SharedUploader(task, start) if task.is_attached else start(task)
        self._uploaders[name] = uploader
        for report in uploader.take_user_reports():  # It may have failed to start.
            self._show(name, report)
        if self._is_finishing:
            uploader.finish()

    def _show(self, name: str, report: UserReport) -> None:
        match report:
            case Trouble():
                if name not in self._moving:  # Otherwise it misses the folder, which the user has been told.
                    self._show_trouble(name, report)
            case Remark():
                self._warn(f"{name}: {report.text}", report.topic and f"{report.topic} on {name}")
            case Waiting():
                self._troubles[name] = report.text
                self._warn(f"{name}: {report.text}. Delivery goes on at that pace", f"waiting {name}")
            case Opened():
                self.urls[name] = report.url
                if (name, report.url) not in self._announced_urls:
                    self._announced_urls.add((name, report.url))
                    say(f"see the run on {name}: {report.url}")
            case _:
                assert_never(report)

    def _show_trouble(self, name: str, trouble: Trouble) -> None:
        self._troubles[name] = trouble.text
        if trouble.is_shortage:
            self._warn.of_shortage(OSError(trouble.text))
        elif not trouble.is_final:
            self._warn(
                f"{name}: {trouble.text}. Training goes on, and delivery is retried", f"trouble {name}"
            )
        elif not self._is_finishing:  # Otherwise `close` is about to say it.
            self._warn(f"{name}: {trouble.text}. Training goes on without it", f"final {name}")


def sync_command(folder: Path | str, to: str = "") -> str:
    """Returns the shell command that delivers a run, to one backend or to all of its own."""
    run = attached.run_of(folder) if isinstance(folder, Path) else folder
    return shlex.join(["ranktrack", "sync", str(run), *(["--to", to] if to else [])])


class UploaderHandle(abc.ABC):
    """Steers one uploader, and knows its state as of the last `poll`. One thread calls it."""

    def __init__(self, task: UploadTask) -> None:
        self.task = task
        self.next_task = task
        """The task with which another uploader would go on from here, even without the saved cursor."""
        self.handed = 0
        """The offset up to which the journal has been handed to the backend."""
        self.confirmed = 0
        """The offset up to which the backend has confirmed it."""
        self.has_artifacts_to = 0
        """The offset before which the backend needs no copy of an artifact any more."""
        self.delivered: bool | None = None
        """Whether the backend has the whole run. It is None while the uploader is at work."""
        self.gave_way = False
        """Whether the uploader stops only so that another can go on."""
        self._user_reports: list[UserReport] = []

    def poll(self) -> list[UserReport]:
        """Takes in the uploader's new reports, without waiting, and returns those that are for the user."""
        for report in self._new_reports():
            match report:
                case Done():
                    self.delivered = report.delivered
                case GaveWay():
                    self.gave_way = True
                case Handed():
                    self.handed = report.offset
                case Confirmed():
                    self.confirmed = report.cursor.offset
                    own = report.cursor
                    if self.task.is_attached:
                        own = own.parts.get(self.task.folder.name, Cursor())
                    self.has_artifacts_to = own.complete_to(ARTIFACT)
                    if not report.is_in_folder:  # Otherwise the data is lost if the saved cursor is.
                        self.next_task = dataclasses.replace(self.task, cursor=report.cursor)
                case _:
                    self._user_reports.append(report)
        return self.take_user_reports()

    def take_user_reports(self) -> list[UserReport]:
        reports = self._user_reports
        self._user_reports = []
        return reports

    @abc.abstractmethod
    def finish(self) -> None:
        """Tells the uploader that the run has ended."""

    @abc.abstractmethod
    def wrap_up(self) -> None:
        """Has the uploader close the run, without what it would have to wait for."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Has the uploader save its cursor and leave."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the uploader now, as far as that is possible, whether or not it has finished."""

    @abc.abstractmethod
    def _new_reports(self) -> Iterator[UploaderReport]:
        """Yields the reports that have arrived, and starts the uploader if it is due to be started."""


class UploaderProcess(UploaderHandle):
    """Runs the uploader of a named backend in a process of its own (`process.py`), and restarts it if
    it dies.
    """

    def __init__(
        self, task: UploadTask, cwd: Path | None = None, environ: dict[str, str] | None = None
    ) -> None:
        super().__init__(task)
        self._environ = environ or dict(os.environ)
        self._cwd = cwd if cwd and cwd.is_dir() else Path.cwd()
        self._path = search_path(for_plugin=task.backend not in registry.OURS)
        self._script = main_script()
        self._process: subprocess.Popen[bytes] | None = None
        self._secrets: SecretPipe | None = None
        self._commands = b""
        """All commands so far, which a restarted process gets again."""
        self._unread = b""
        """The start of a report whose line is not complete yet."""
        self._deaths = 0
        self._restart_at = 0.0
        self._start()

    def finish(self) -> None:
        self._restart_at = 0.0
        self._command(FINISH)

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
            # The process may be stuck in a frozen file system.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeouts.UPLOADER_KILL)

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
                start_new_session=True,  # Its process group then has the SDK's helpers, and nothing else.
            )
        except (OSError, RuntimeError) as error:
            self._died(Trouble(f"its uploader could not start: {error}", is_shortage(error)))
            if FINISH in self._commands:
                self.delivered = False
            return
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)
        self._unread = b""
        task = pickle.dumps((os.getpid(), self._script, self.next_task, self._secrets.far_end))
        self._send(len(task).to_bytes(SIZE_BYTES, "little") + task + self._commands)

    def _command(self, command: bytes) -> None:
        self._commands += command
        self._send(command)

    def _send(self, data: bytes) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(data)

    def _died(self, why: Trouble) -> None:
        """Cleans up after a process that has died or could not start, and plans its restart or gives up."""
        self.close()
        self._deaths += 1
        wait = backoff(timeouts.UPLOADER_FIRST_RESTART, self._deaths, is_finishing=bool(self._commands))
        self._restart_at = time.monotonic() + wait
        self._user_reports.append(why)
        if STOP in self._commands or (self.task.is_sync and self._deaths > _MOST_RESTARTS_IN_SYNC):
            self.delivered = False

    def _new_reports(self) -> Iterator[UploaderReport]:
        if not (self._process and self._process.stdout):
            if self.delivered is None and time.monotonic() >= self._restart_at:
                self._start()
            return
        if self._secrets:
            self._secrets.send()
        # This is asked first, so that the pipe has all that a process which is found dead has reported.
        is_alive = self._process.poll() is None
        data = self._unread + (self._process.stdout.read() or b"")
        *lines, self._unread = data.split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError, msgspec.DecodeError):  # A sitecustomize may have printed.
                yield _decoder.decode(line)
        # By now `poll` has taken in those reports, and a `Done` among them has set `delivered`.
        if self.delivered is not None:
            self.close()
        elif not is_alive:
            self._died(Trouble("its uploader died"))


class UploaderThread(UploaderHandle):
    """Runs the uploader of a `Backend` object on a thread, since the object lives in the user's process.

    If the process can start no more threads, each `poll` tries again until the run ends.
    """

    def __init__(self, task: UploadTask, backend: Backend, warn: Warnings) -> None:
        super().__init__(task)
        self._backend = backend
        self._warn = warn
        self._is_ending = False
        self._queue: queue.SimpleQueue[UploaderReport] = queue.SimpleQueue()
        self._control = UploaderControl(is_sync=task.is_sync)
        self._reporter = Reporter(self._queue.put, task.options, in_trainer=True)
        self._thread = start_thread("uploader", self._run, warn)

    def finish(self) -> None:
        self._control.finish()
        self._start_unless_started()
        self._is_ending = True

    def wrap_up(self) -> None:
        self._control.wrap_up()

    def stop(self) -> None:
        self._control.stop()
        self._is_ending = True

    def close(self) -> None:
        self.stop()

    def _run(self) -> None:
        while True:
            try:
                result = deliver(self.task, lambda: self._backend, self._control, self._reporter, self._warn)
            except BackendLostData:
                time.sleep(timeouts.UPLOADER_REOPEN)
            else:
                self._queue.put(Done(result))
                return

    def _start_unless_started(self) -> None:
        if self._thread.ident is None and not self._is_ending:
            self._thread = start_thread("uploader", self._run, self._warn)

    def _new_reports(self) -> Iterator[UploaderReport]:
        self._start_unless_started()
        # This is asked first, so that the queue has all that a thread which is found dead has reported.
        is_over = not self._thread.is_alive() and (self._thread.ident is not None or self._is_ending)
        while not self._queue.empty():
            yield self._queue.get()
        if is_over and self.delivered is None:
            yield Done(False)


class SharedUploader(UploaderHandle):
    """Stands for whichever uploader delivers an attached process's journal.

    While another process has one at work, this only watches the saved cursor. Otherwise it starts its own,
    which delivers the whole run. A thread does the watching, since the coordinator must not wait for a disk.
    """

    def __init__(self, task: UploadTask, start: Callable[[UploadTask], UploaderHandle]) -> None:
        super().__init__(task)
        self._start = start
        self._folder = cursors.folder_for(task.run, task.backend)
        self._starter = Lease(self._folder / _STARTER)
        self._destinations: dict[Path, Lease] = {}
        self._own: UploaderHandle | None = None
        self._may_start = threading.Event()
        """The watching thread sets it while it has the starter's lease, until the own uploader gives way."""
        self._saved = Cursor()
        self._url: str | None = None
        self._is_finishing = False
        self._is_stopping = False
        self._is_closed = False
        self._wakeup = Wakeup()
        self._thread = start_thread("delivery", self._watch)

    def finish(self) -> None:
        self._is_finishing = True
        self._wakeup.wake()
        if self._own:
            self._own.finish()

    def wrap_up(self) -> None:
        if self._own:
            self._own.wrap_up()

    def stop(self) -> None:
        self._is_stopping = True
        if self._own:
            self._own.stop()

    def close(self) -> None:
        if self._own:
            self._own.close()
        self._is_closed = True
        self._wakeup.wake()

    def _new_reports(self) -> Iterator[UploaderReport]:
        if self.delivered is not None:
            return
        if self._own:
            yield from self._own.poll()
            self.next_task = self._own.next_task
            self.has_artifacts_to = max(self.has_artifacts_to, self._own.has_artifacts_to)
            if self._own.delivered is not None and self._own.gave_way:
                self._own.close()
                self._own = None
                self._may_start.clear()
            elif self._own.delivered is not None:
                yield Done(self._own.delivered)
            return
        saved = self._saved
        if saved.url and saved.url != self._url:
            self._url = saved.url
            yield Opened(saved.url)
        self.has_artifacts_to = saved.complete_to(ARTIFACT)
        has_ended = saved.offset > (self.task.attempt or 0) and saved.status != "running"
        if self._is_finishing and has_ended and not saved.behind:
            yield Done(not saved.refused)
        elif self._is_stopping or not self._thread.is_alive():
            yield Done(False)
        elif self._may_start.is_set():
            self._own = self._start(self.next_task)
            if self._is_finishing:
                self._own.finish()

    def _watch(self) -> None:
        """Reads the saved cursor, and takes the starter's lease when no uploader is at work."""
        try:
            while not self._is_closed and self.delivered is None:
                if not self._may_start.is_set():
                    self._starter.release()
                    with contextlib.suppress(OSError, TrackerError):  # The folder may be moving.
                        self._look()
                self._wakeup.sleep(_LOOK_AT_END if self._is_finishing else _LOOK)
        finally:
            self._starter.release()

    def _look(self) -> None:
        task = self.task
        for path in self._folder.glob("*.lock"):
            if path not in self._destinations:
                self._destinations[path] = Lease(path)
        # A list makes each lease look, so that their silences are counted together.
        is_served = any([lease.is_taken() for lease in self._destinations.values()])  # noqa: C419
        # This is read second, so that it has all that an uploader which has just left has saved.
        if self._is_finishing or not self._saved.url or (task.folder / FILES).exists():
            self._saved = cursors.furthest_of_part(task.folder, task.backend)
        if is_served:
            return
        if cursors.may_move(task.run):  # The run has no id yet. Its own uploader will deliver this part.
            self._is_stopping |= self._is_finishing
            return
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(exist_ok=True)
        if self._starter.acquire():
            self._may_start.set()
