"""Works out why this rank ends, as far as Python sees it, and where in the user's code.

`_model/causes.py` reads the text, and `_model/outcome.py` then decides which rank's cause leads.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

from msgspec.structs import replace

from ranktrack._capture import exits, leaving, signals
from ranktrack._diagnosis.evidence.collectives import last_gloo_collective
from ranktrack._diagnosis.evidence.locations import line_in_traceback
from ranktrack._model.causes import DEAD_WORKER, explained, reading_of
from ranktrack._model.entries import CauseEntry
from ranktrack._model.outcome import SIGNAL_WINDOW
from ranktrack._model.records import Status
from ranktrack._worker.metrics.intake import Intake
from ranktrack._worker.sentinel.link import has_counted_memory_kill


def completed(cause: CauseEntry) -> CauseEntry:
    """Returns `cause` with its reason, its line, and what else only this process can find out."""
    reading = reading_of(cause)
    # torch reports a dead worker wherever the main thread happens to be, which says nothing about it.
    if not DEAD_WORKER.search(reading.line):
        cause = replace(cause, where=line_in_traceback(reading.part))
    elif reading.reason == "exception" and has_counted_memory_kill():
        cause = replace(cause, reason="host_memory")
    if reading.role in ("broken", "signal"):
        cause = replace(cause, collective=last_gloo_collective())
    return explained(cause)


def _siblings() -> set[str]:
    """Returns the ids of the parent's children, which under a launcher are the node's ranks."""
    try:
        lists = Path(f"/proc/{os.getppid()}/task").glob("*/children")
        return {pid for each in lists for pid in each.read_text().split()}
    except OSError:  # A thread of the parent has ended meanwhile.
        return set()


def cause_under_way(*, with_exit: bool = True) -> CauseEntry | None:
    """Returns the cause that this rank would have, given the time for its cleanup and its exit hooks."""
    error = leaving.main_error_if_leaving() or exits.current_error()
    return exits.cause_of(error) if with_exit or not isinstance(error, SystemExit) else None


class CauseFinder:
    """Works out why a rank ends, from the status that was given, the exception, and the signals so far."""

    def __init__(self, intake: Intake) -> None:
        self._signal: CauseEntry | None = None
        """This is the last signal for which the program had a handler of its own."""
        self._interrupted: CauseEntry | None = None
        """This is the error whose cleanup that signal has interrupted."""
        self._siblings = _siblings()
        self._intake = intake
        self._made_at = exits.mark_present_errors()

    def has_lost_sibling(self) -> bool:
        """Returns whether another of the launcher's processes has ended, which it answers with SIGTERM."""
        return bool(self._siblings - _siblings())

    def note_handled(self, signal: CauseEntry, interrupted: CauseEntry | None) -> None:
        self._signal = signal
        self._interrupted = interrupted

    def find(
        self,
        status: Status | None,
        error: BaseException | None,
        *,
        may_be_old: bool = False,
        at_exit: bool = False,
    ) -> CauseEntry | None:
        """Returns the cause, or None if all is well. A `status` from the program overrides all else.

        With `may_be_old`, `error` is merely being handled, and counts only if it is newer than the tracker.
        """
        if may_be_old and exits.is_older(error, self._made_at):
            error = None
        cause = exits.cause_of(error)
        if status == "finished":
            return None
        if status:
            called = CauseEntry(status, f"the program called finish({status!r})", time.time())
            return replace(cause or called, status=status)

        signals.catch_up()
        signal = self._signal
        is_in_handler = signals.is_in_handler()
        if signal is None:
            return (
                CauseEntry("killed", "finished by its signal handler", time.time())
                if is_in_handler
                else cause
            )
        if not (is_in_handler or self._was_ended_by(signal, error, at_exit=at_exit)):
            return cause
        if self._interrupted and self._intake.last_logged < signal.time:
            return self._interrupted
        how = "finished by its signal handler" if is_in_handler else "ended"
        text = f"{how} after {signal.text}{cause.text if cause else ''}"
        return replace(signal, text=text.replace(" received at:", ", which came at:", 1), handled=False)

    def _was_ended_by(self, signal: CauseEntry, error: BaseException | None, *, at_exit: bool) -> bool:
        """Returns whether the end is put down to a signal that the program handled.

        After SIGTERM, SIGHUP or Ctrl-C, that holds for a `sys.exit` within two minutes, and for any error
        before the next metric. After another signal whose handler has returned, only an exit with a status
        other than 0 counts.
        """
        went_on = self._intake.last_logged > signal.time
        is_recent_exit = isinstance(error, SystemExit) and time.time() - signal.time < SIGNAL_WINDOW
        # In a child process, neither a handler's sys.exit(0) nor a Ctrl-C that mp.spawn has swallowed can be
        # seen. All that shows is that the handler never returned, and that the process now exits.
        handler_has_raised = signals.last_survived() < signal.time
        is_unexplained = at_exit and handler_has_raised and not went_on and not exits.is_interactive()
        if signal.text.startswith(signals.WARNING_NAMES):  # Programs also use these for harmless requests.
            exits_badly = is_recent_exit and exits.is_failure(error)
            return exits_badly or signals.came_from_handler(error) or (is_unexplained and error is None)
        return is_recent_exit or is_unexplained or (exits.is_failure(error) and not went_on)
