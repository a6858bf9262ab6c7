"""The end of a launched script, in the order in which it happens.

1. `end_script` runs when the script returns or raises. The taps log what they hold back, and an error is
   given to the run that it belongs to.
2. Python prints the traceback, runs the script's exit hooks, and joins the children that are still running.
   The tracker stays open meanwhile, so that it gets their output and their calls.
3. `_take_last_calls` makes the calls that have come in since.
4. The tracker's own exit hook finishes the run. It sees the error that is ending the process.
5. `_tell_parent_of_run` lets a parent process continue the run.

`os._exit` and `os.exec*` skip Python's exit hooks. They are wrapped so that steps 1 and 4 still happen.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from ranktrack._capture import exits
from ranktrack_integrations._run import parent, taps
from ranktrack_integrations._run.patching import reporting, without_launcher, wrap
from ranktrack_integrations._run.tracking import QueuedCall, tracking
from ranktrack_integrations._run.trials import Trial, trial_that_raised

if TYPE_CHECKING:
    from ranktrack import Tracker

_last_run: tuple[Tracker, Trial] | None = None
"""The tracker and the run that this process had when its script ended."""


def install() -> None:
    """Wraps the functions that leave the process without running Python's exit hooks."""
    exits.intercept()  # The tracker's wrappers go on first, so that ours are called before them.
    wrap(os, "_exit", _exit)
    wrap(os, "execv", _execute)
    wrap(os, "execve", _execute)


def end_tracker_last() -> None:
    """Puts steps 3 to 5 after the script's own exit hooks. Call it in each process, before its script."""
    global _last_run
    _last_run = None
    exits.run_hooks_last(before=_take_last_calls, after=_tell_parent_of_run)


def end_script(error: BaseException | None) -> None:
    """Stores what is left now that the script has ended. `error` is what it raised, if anything."""
    if not exits.is_failure(error):
        error = None
    if tracking.tracker and "TORCHELASTIC_RUN_ID" in os.environ:
        # The ranks reach each other through torchrun's store, also if the script has not imported torch.
        with contextlib.suppress(Exception):
            importlib.import_module("torch")
    parent.catch_up()
    tracking.end_early_start()
    with tracking.lock, reporting("the end of the script"):
        tracking.has_script_failed = error is not None
        taps.flush()
        has_run = tracking.has_group or tracking.is_used or tracking.queued_calls
        if tracking.has_launchers_tracker and has_run:
            _end_own_run(error)
        elif isinstance(error, Exception) and tracking.logs_through_parent:
            _send_error_to_parent(error)
        elif error is not None and not tracking.tracker and tracking.childs_trial:
            _add_error_to_childs_run(error, tracking.childs_trial)


def _end_own_run(error: BaseException | None) -> None:
    """Prepares the end of this process's run, which the tracker's exit hook carries out."""
    global _last_run
    tracker = tracking.begin_use()
    trial = tracking.trial
    if trial and trial.status and error is not None:
        _apply_rule_for_errors(error, trial)
    _last_run = (tracker, tracking.trial or Trial({}))
    if trial and trial.status == "failed" and error is None:
        tracking.finish()  # The exit hook would see a healthy process, and store "finished".


def _apply_rule_for_errors(error: BaseException, last_trial: Trial) -> None:
    """Deals with an error that ends the script after it has finished its last run. `trials` has the rule."""
    tracker = tracking.use()
    failed_trial = trial_that_raised(error)
    if failed_trial is last_trial:
        last_trial.status = None
        tracker.ignore_failures_after(math.inf)
    elif failed_trial and failed_trial.run_id:
        # The error ends the run that is open at the exit, so the failed run is opened once more.
        tracking.start_run(failed_trial.labels_to_continue())
    elif last_trial.status == "finished":
        _store_error_after_finish(tracker, _traceback_of(error))


def _add_error_to_childs_run(error: BaseException, trial: Trial) -> None:
    """Continues the run of the ranks that this process had spawned, to store this process's error."""
    run = tracking.launch.read_run(trial.run_id)
    if not run or run.status != "finished":  # A run that has failed has the crashing rank's traceback.
        return
    tracker = tracking.use()
    if trial.status == "finished":
        tracker.ignore_failures_after(time.time())
        _store_error_after_finish(tracker, _traceback_of(error))
    else:
        tracker.__exit__(type(error), error, error.__traceback__)


def _send_error_to_parent(error: Exception) -> None:
    """Stores the traceback of a child that has no run as a text of its parent's run."""
    text = "".join(traceback.format_exception(error))
    call = methodcaller("log_text", f"traceback-{tracking.process_id}.log", text, any_rank=True)
    tracking.ask_parent(_call_when_used, call)


def _store_error_after_finish(tracker: Tracker, text: str) -> None:
    """Stores an error that does not change the run's status, in the text that `ranktrack why` shows."""
    from ranktrack._diagnosis.findings import ERROR_AFTER_FINISH  # At the top, it could load NumPy too early.

    tracker.log_text(ERROR_AFTER_FINISH, text, any_rank=True)


def _traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, without_launcher(error.__traceback__)))


def _take_last_calls() -> None:
    """Makes the calls that the children and the script's exit hooks have made since the script ended."""
    parent.catch_up()
    with tracking.lock, reporting("the end of the script"):
        if tracking.has_launchers_tracker and tracking.queued_calls:
            tracking.begin_use()


def _tell_parent_of_run() -> None:
    """Lets the parent continue this process's run, whose id is certain only now that it has ended."""
    if not (tracking.launch.parent and _last_run):
        return
    tracker, trial = _last_run
    if tracker.run_dir:  # Only rank 0 has the folder.
        ended = Trial(trial.labels | {"params": None}, trial.status, tracker.run_dir.name)
        with contextlib.suppress(OSError, EOFError):  # The parent has gone.
            tracking.ask_parent(_note_childs_trial, ended)


# Ways out of the process that skip Python's exit hooks


def _exit(leave: Callable[[int], None], status: int) -> None:
    """Wraps `os._exit`. With any status but 0 it may be the script's way out of a hang, and must not wait."""
    if status == 0:
        _end_before_leaving()
    elif tracking.process_id == os.getpid():
        tracking.end_early_start()
        trial = tracking.trial
        if trial and trial.status == "finished" and tracking.tracker:
            with reporting("the end of the script"):
                _store_error_after_finish(tracking.tracker, f"os._exit({status}) was called")
    leave(status)


def _execute(execute: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps `os.exec*`. A call that is bound to fail ends nothing, since `os.execvp` tries all of PATH."""
    if isinstance(path, int) or os.access(path, os.X_OK):
        _end_before_leaving()
    execute(path, *args, **kwargs)


def _end_before_leaving() -> None:
    """Ends the script, unless this is a bare fork, or a child of `multiprocessing` that has ended its own."""
    if tracking.process_id == os.getpid() and not multiprocessing.parent_process():
        with reporting("the end of the script"):
            end_script(None)


# A child has its parent call these. A method would be pickled together with the child's own `Tracking`.


def _call_when_used(call: QueuedCall) -> None:
    tracking.when_used(call)


def _note_childs_trial(trial: Trial) -> None:
    tracking.childs_trial = trial
