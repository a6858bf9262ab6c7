"""Finishes the recording trackers when the process exits or is signalled, and tells why each ended."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable

import msgspec

from ranktrack._capture import exits, signals
from ranktrack._model.entries import CauseEntry
from ranktrack._model.outcome import SIGNAL_WINDOW
from ranktrack._model.records import Status
from ranktrack._runtime.threads import start_thread, wait_until
from ranktrack._worker.session import Session
from ranktrack._worker.worker import Worker

_TIME_FOR_USER = 2.0
_URGENT_EXIT_WAIT = 3.0
_watches: list[ProcessWatch] = []
_exit_hook: exits.ExitHook | None = None


class ProcessWatch:
    """Watches the process for one tracker. The user's threads and the signal watcher call it."""

    def __init__(
        self,
        worker: Worker,
        session: Session,
        before_finish: Callable[[], object] | None,
        on_closed: Callable[[], None],
    ) -> None:
        global _exit_hook
        self._before_finish = before_finish
        self.keeps_status_since = math.inf
        self.worker = worker
        self._session = session
        self._on_closed = on_closed
        warn = session.warn
        self._signal: CauseEntry | None = None  # the last one that the program handled
        self._began = exits.mark_present_errors()
        _watches.append(self)
        _exit_hook = _exit_hook or exits.ExitHook(_on_exit)
        with warn.on_error("watching for signals"):
            signals.watch(_on_signal, warn)

    def begin_finish(self, cause: CauseEntry | None) -> None:
        """On a thread of the user's, which alone can read the times that a GPU still owes."""
        self._call_before_finish()
        self._session.phases.collect()
        self.worker.begin_finish(cause if cause and cause.time <= self.keeps_status_since else None)

    def finish_abruptly(self, cause: CauseEntry) -> None:
        """The user's function may need a lock or a GPU that is stuck, so it gets a time limit."""
        if self._before_finish:
            with contextlib.suppress(RuntimeError):  # no thread is to be had
                thread = threading.Thread(target=self._call_before_finish, daemon=True)
                thread.start()
                thread.join(_TIME_FOR_USER)
        self.worker.begin_finish(cause if cause and cause.time <= self.keeps_status_since else None)

    def wait_until_closed(self) -> None:
        self.worker.wait_until_closed()
        self._on_closed()

    def stop(self) -> None:
        if self in _watches:
            _watches.remove(self)
        if not _watches:
            signals.unwatch(_on_signal)
            _cancel_exit_hook()

    def note_signal(self, cause: CauseEntry) -> None:
        self._signal = cause
        self.worker.report_signal(cause)

    def cause(
        self,
        status: Status | None,
        error: BaseException | None,
        *,
        may_be_old: bool = False,
        at_exit: bool = False,
    ) -> CauseEntry | None:
        """Why this rank's part ends; None if all is well.

        With `may_be_old`, `error` is merely being handled, and counts only if it is newer than the tracker.
        """
        error = None if may_be_old and exits.is_older(error, self._began) else error
        cause = exits.cause_of(error)
        if status == "finished":
            return None
        if status:
            return CauseEntry(
                status, cause.text if cause else f"the program called finish({status!r})", time.time()
            )
        signals.catch_up()
        signal = self._signal
        if signals.is_in_handler():
            return CauseEntry(
                "killed", "finished by its signal handler", signal.time if signal else time.time()
            )
        if signal and self._was_ended_by(signal, error, at_exit=at_exit):
            text = cause.text if cause else f"ended after {signal.text.split()[0]}"
            return msgspec.structs.replace(signal, text=text, handled=False)
        return cause

    def _call_before_finish(self) -> None:
        call = self._before_finish
        self._before_finish = None
        try:
            if call:
                call()
        except Exception as error:
            self._session.warn(f"before_finish raised {error!r}")

    def _was_ended_by(self, signal: CauseEntry, error: BaseException | None, *, at_exit: bool) -> bool:
        """`signal` is one that the program handled."""
        went_on = self._session.intake.last_logged > signal.time
        is_recent_exit = isinstance(error, SystemExit) and time.time() - signal.time < SIGNAL_WINDOW
        # In a child, neither a handler's sys.exit(0) can be seen nor a Ctrl-C that mp.spawn has swallowed.
        has_raised = signals.last_survived() < signal.time
        is_unexplained = at_exit and has_raised and not went_on and not exits.is_interactive()
        if signal.text.startswith(signals.WARNING_NAMES):  # programs also use these for harmless requests
            exits_badly = is_recent_exit and exits.is_failure(error)
            return exits_badly or signals.came_from_handler(error) or (is_unexplained and error is None)
        return is_recent_exit or is_unexplained or (exits.is_failure(error) and not went_on)


def forget_in_child() -> None:
    _watches.clear()
    _cancel_exit_hook()


def _cancel_exit_hook() -> None:
    global _exit_hook
    hook = _exit_hook
    _exit_hook = None
    if hook:
        hook.cancel()


def _on_signal(cause: CauseEntry) -> None:
    watches = list(_watches)
    for watch in watches:
        (watch.note_signal if cause.handled else watch.finish_abruptly)(cause)
    if not cause.handled:
        for watch in watches:
            watch.wait_until_closed()


def _on_exit(error: BaseException | None, is_urgent: bool) -> None:
    watches = list(_watches)
    for watch in watches:
        cause = watch.cause(None, error, at_exit=True)
        if is_urgent and cause:
            watch.finish_abruptly(cause)
        else:
            watch.begin_finish(cause)

    def wait() -> None:
        for watch in watches:
            watch.wait_until_closed()

    if is_urgent:  # once rank 0 has the cause, the uploaders can do the rest
        waiting = start_thread("exit", wait)
        wait_until(lambda: not waiting.is_alive(), _URGENT_EXIT_WAIT)
    else:
        wait()
    _watches.clear()
    signals.wait_if_dying()
