"""Ends this rank when `abort_on` ends the job. `_diagnosis/aborts.py` decides that.

All ranks hear of it at about the same time, and all exit one grace period later. Until then none may end in
any other way, since a launcher kills the rest as soon as one has gone, and a collective breaks. The grace
period is for the usual shutdown, which stores what was logged. A rank that is frozen hears nothing, and is
killed by the others on its node.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from pathlib import Path

import psutil

from ranktrack._capture import exits, liveness, signals, stacks
from ranktrack._capture.descendants import kill_descendants
from ranktrack._journal import causes
from ranktrack._model.evidence import AbortRequest, Beacon
from ranktrack._model.messages import PollAnswer
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread, wait_until
from ranktrack._runtime.warnings import avoid_stream_locks, say
from ranktrack._transport import wire
from ranktrack._worker import shutdown as shutdowns
from ranktrack._worker.worker import Worker

_MAY_RESTART = 75
_BAD_VALUES = 65
"""These exit statuses are EX_TEMPFAIL and EX_DATAERR of sysexits.h."""
_CLOCK_ROUNDING = 1.5
"""Two processes may differ by a second about when a third began, since Linux rounds its boot time."""

_begun = threading.Lock()


def arm(shutdown: shutdowns.Shutdown) -> None:
    """Lets a tracker's findings end the job, if its settings ask for that."""
    worker = shutdown.worker
    observer = worker.collectors.observer
    if observer and worker.settings.abort_on:
        observer.arm(
            worker.settings.abort_on,
            abort=lambda request: _abort(worker, request),
            is_over=lambda: shutdown.ignores_causes_after < math.inf,
        )


def _abort(worker: Worker, request: AbortRequest) -> None:
    """Begins the end of this process, and returns at once. `worker` is that of the tracker that has heard."""
    if not _begun.acquire(blocking=False):
        return
    grace = timeouts.ABORT_GRACE * wire.heartbeat_interval(worker.session.placement.world_size or 1)
    # The script's handler would save a checkpoint of bad values, or hang in a collective.
    signals._libc.signal(signal.SIGTERM, signal.SIG_IGN)
    exits.ExitHook(lambda error, is_urgent: time.sleep(2 * (grace + timeouts.ABORT_OVERTIME)))
    avoid_stream_locks()
    start_thread("abort-shutdown", lambda: _shut_down(worker, request))
    if not start_thread("abort", lambda: _exit_after(grace, worker, request)).is_alive():
        _exit_after(grace, worker, request)


def _shut_down(worker: Worker, request: AbortRequest) -> None:
    """Ends the trackers. The time limit is long, since at its end the uploaders would be stopped."""
    worker.send(PollAnswer(0, False, f"was here when abort_on ended the job:\n{stacks.main_stack()}"))
    for shutdown in shutdowns.watched():
        shutdown.begin_aborting(request.cause, timeouts.SHUTDOWN_LIMIT_AFTER_SIGNAL)
    if (worker.session.placement.rank or 0) == request.speaker:
        headline = request.cause.text.partition("\n")[0]
        say(f"{headline}. Every rank exits with status {_exit_status(request)}")
        welcome = worker.connection.channel.welcome
        if welcome:  # The journal may be frozen with rank 0, and the sentinels of frozen ranks look here.
            causes.leave(Path(os.fsdecode(welcome.folder)), welcome.attempt, request.cause)


def _exit_after(grace: float, worker: Worker, request: AbortRequest) -> None:
    """Waits for nothing without a limit, since a disk, a backend or the terminal may be what hangs."""
    try:
        time.sleep(grace / 2)
        with contextlib.suppress(OSError):  # The first rank to exit breaks the collectives, which is no news.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        time.sleep(grace / 2)
        coordinator = worker.connection.coordinator
        runs = coordinator.runs if coordinator else None
        if runs:
            wait_until(lambda: runs.are_all_stored, timeouts.ABORT_OVERTIME)
        for process in filter(None, map(_process_of, request.frozen)):
            kill_descendants(process.pid)
            with contextlib.suppress(psutil.Error):
                process.kill()
        kill_descendants(os.getpid())
    finally:
        signals._exit(_exit_status(request))


def _exit_status(request: AbortRequest) -> int:
    return _MAY_RESTART if request.cause.restart_helps else _BAD_VALUES


def _process_of(beacon: Beacon) -> psutil.Process | None:
    """Returns another rank's process, if it is on this node and its id has not passed to another process."""
    _, pid = beacon.process
    with contextlib.suppress(psutil.Error):
        if pid != os.getpid() and liveness.is_alive(beacon.process):
            process = psutil.Process(pid)  # From here on, psutil itself notices a reused id.
            if abs(process.create_time() - beacon.started) <= _CLOCK_ROUNDING:
                return process
    return None
