"""The one tracker of a launched process.

The launcher makes a deferred tracker, whose run is pending until a tap names it or the training begins. That
tracker may be replaced: by the script's own `make_tracker`, or for a new process group. A process whose run
is still unused also gives it up to the ranks that it starts. So the hooks and the taps keep no tracker, and
ask `tracking` for the present one.

Importing this module loads no NumPy, for the reason that `early` gives. That is why the tracker's factory is
imported inside functions.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import ranktrack
from ranktrack._api.settings import resolve_settings, start_run_config
from ranktrack._capture import exits
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import ConsoleEntry
from ranktrack._model.records import TrackerError
from ranktrack._transport.placement import Placement
from ranktrack._worker.settings import Settings
from ranktrack_integrations._run import early, parent, trials
from ranktrack_integrations._run.patching import reporting
from ranktrack_integrations._run.trials import FinishStatus, Labels, Trial

if TYPE_CHECKING:
    from ranktrack import Run, Tracker
    from ranktrack._api.tracker import RankTracker

QueuedCall = Callable[["Tracker"], object]
"""A call that waits until the run is in use. It can be pickled, since a child may take the run over."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """What a process learns from the command line, or from its parent."""

    root: str
    """The folder that holds the run folders."""
    cwd: str
    """Where the job was launched. The script may change its directory, as Hydra does for each trial."""
    rank: int | None
    """The value of `--rank`."""
    taps: bool
    """Whether W&B and `SummaryWriter` are intercepted."""
    wandb_mode: str | None
    """WANDB_MODE at the launch. A different value later is the script's choice for its own calls."""
    parent: str | None = None
    """The address of the launched process that started this one, if there is one."""
    is_helper: bool = False
    """Whether the job is tracked without this process, which therefore gets a run only by asking for one."""

    def read_run(self, run_id: str | None) -> Run | None:
        """Reads a run from the launch's folder. Returns None if there is no such run."""
        if not run_id:
            return None
        try:
            return ranktrack.read_run(Path(self.root, run_id))
        except (TrackerError, OSError):
            return None


def variable(name: str) -> str | None:
    """Returns the variable RANKTRACK_<NAME>, or None if it is unset or blank."""
    return os.environ.get(f"RANKTRACK_{name.upper()}", "").strip() or None


class Tracking:
    """Owns the process's tracker, the run that the script has started in it, and the calls that wait for it.

    The script's threads call it, as do the launcher's: "start", "first-step", "children" and the W&B tap's.
    `lock` guards every change. Call `end_early_start` before taking the lock, since it may wait for an import
    on a thread that needs the lock.
    """

    launch: Launch
    """The launcher sets this before it installs any hook."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.process_id = os.getpid()

        # The hooks note here what the script has done so far.
        self.is_made_by_script = False
        """Whether the script has called `make_tracker`, so that the tracker is the script's own."""
        self.has_group = False
        self.has_stepped = False
        self.has_script_failed = False

        self.is_used = False
        """Whether the run is in use. Until it is, this process may give it up to its children."""
        self.queued_calls: list[QueuedCall] = []
        self.trial: Trial | None = None
        """The last run that the W&B tap has started in the present tracker."""
        self.childs_trial: Trial | None = None
        """The run that this process's ranks had when they ended. What it logs later continues that run."""

        self._tracker: RankTracker | None = None
        self._early_start: early.EarlyStart | None = None
        self._flush_tap: Callable[[], object] | None = None
        self._has_asked_parent = False
        self._trusts_variables = True

    @property
    def tracker(self) -> RankTracker | None:
        """The present tracker. A child has none at first, and a parent none once it has given its run up."""
        if self._early_start:
            self.end_early_start()
        return self._tracker

    @property
    def has_launchers_tracker(self) -> bool:
        """Whether there is a tracker that the launcher has made, and may therefore replace or finish."""
        return self.tracker is not None and not self.is_made_by_script

    @property
    def rank(self) -> int | None:
        """The present tracker's rank, if that is known by now."""
        return self.tracker._session.find_rank() if self.tracker else None

    # Making and replacing the tracker

    def begin_early_start(self) -> None:
        """Starts to keep the output for the first tracker. Raises `TrackerError` at a bad launch."""
        self._early_start = early.EarlyStart(self.launch.root, self.launch.rank)
        self._early_start.watch(self.end_early_start)

    def end_early_start(self) -> None:
        """Makes the launch's first tracker now, unless that has been done."""
        if not self._early_start:
            return
        early.load_tracker()  # This may wait for another thread's import, so the lock is not held yet.
        with self.lock, reporting("the run"):
            early_start = self._early_start
            if early_start:
                try:
                    self._open(early_start.settings, early_start.placement)
                finally:
                    self._early_start = None
                    early_start.stop_watching()

    def open(self) -> RankTracker:
        """Makes a deferred tracker. It takes the place of the present one, and continues that one's run."""
        self.end_early_start()
        with self.lock:
            settings = resolve_settings(dir=self.launch.root)
            trusts = self._trusts_variables and not settings.config.attach
            return self._open(
                settings, Placement(self.launch.rank, keeps_store=True, trusts_variables=trusts)
            )

    def leave_inherited_rank(self) -> None:
        """Makes a process that a rank has started ignore that rank's variables, before it attaches."""
        is_inherited = self.launch.is_helper or (not self.launch.parent and _is_started_by_worker())
        if is_inherited and self._trusts_variables and not (self.has_group or self.is_used):
            self._trusts_variables = False
            self.open()

    def renew(self) -> None:
        """Replaces the tracker for a new process group. A run that is not finished goes on."""
        if self.trial and self.trial.status:
            self.finish()
        tracker = self.open()
        if self.trial and self.trial.labels:
            tracker.start(start_run_config(**self.trial.labels), "finished")

    def adopt(self, make_tracker: Callable[..., Tracker], *args: Any, **kwargs: Any) -> Tracker:
        """Wraps the script's `make_tracker`, whose tracker takes the place of the launcher's."""
        self.end_early_start()
        with self.lock:
            scripts_before_finish = kwargs.get("before_finish")

            def before_finish() -> None:
                self._flush_held()
                if scripts_before_finish:
                    scripts_before_finish()

            kwargs["before_finish"] = before_finish
            if kwargs.get("rank") is None:
                kwargs["rank"] = self.launch.rank
            if kwargs.get("dir") is None:
                kwargs["dir"] = variable("dir") or self.launch.root
            self.take_run_from_parent()
            tracker = cast("RankTracker", make_tracker(*args, **kwargs))
            worker = self._tracker and self._tracker._worker
            if kwargs.get("attach") and worker and not worker.is_finishing:
                return tracker  # The process goes on with its own run, and also adds to that one.
            self._tracker = tracker
            self.is_made_by_script = True
            self.trial = None
            return self.begin_use()

    def finish(self) -> None:
        """Finishes the launcher's tracker now, with the status that the script gave its last run."""
        if self._tracker and self.has_launchers_tracker:
            self._tracker.finish(self.trial.status if self.trial else None)
            self._forget_tracker()

    def drop(self) -> Sequence[ConsoleEntry]:
        """Ends the launcher's tracker. An unused one leaves no run, and its output is returned instead."""
        from ranktrack._api.factory import drop_deferred_tracker

        self.end_early_start()
        with self.lock:
            if not self.has_launchers_tracker:
                return []
            self._forget_tracker()
            return drop_deferred_tracker()

    def _open(self, settings: Settings, placement: Placement) -> RankTracker:
        from ranktrack._api.factory import open_tracker

        settings = dataclasses.replace(settings, defer=True, before_finish=self._flush_held)
        self._tracker = open_tracker(settings, None, placement)
        return self._tracker

    def _forget_tracker(self) -> None:
        self._tracker = None
        self.trial = None
        self.is_used = False

    # Logging into the run

    def use(self) -> RankTracker:
        """Returns the tracker for a tap that has something to log, and makes one if there is none."""
        if self.is_used and self._tracker:  # Nearly every call ends here, without the lock.
            return self._tracker
        self.end_early_start()
        with self.lock:
            if not self._tracker:
                tracker = self.open()
                if self.childs_trial:
                    tracker.start(start_run_config(**self.childs_trial.labels_to_continue()), "finished")
            return self.begin_use()

    def when_used(self, call: QueuedCall) -> None:
        """Makes `call` once the run is in use, so that the call does not keep the run from the children."""
        with self.lock:
            if self.is_used:
                call(self.use())
            else:
                self.queued_calls.append(call)

    def begin_use(self) -> RankTracker:
        """Puts the run in use, and makes the queued calls. It needs the lock and a tracker."""
        assert self._tracker
        self.take_run_from_parent()
        self.is_used = True
        for call in self._take_queued_calls():
            with reporting("a call from before the training"):
                call(self._tracker)
        return self._tracker

    def flush_before_end(self, flush_tap: Callable[[], object]) -> None:
        """Has `flush_tap` called before a run or a tracker ends, so that it can log the row that it holds."""
        self._flush_tap = flush_tap
        exits.value_holders[:] = [flush_tap]

    def _flush_held(self) -> None:
        if self._flush_tap:
            self._flush_tap()

    def _take_queued_calls(self) -> list[QueuedCall]:
        calls = self.queued_calls
        self.queued_calls = []
        return calls

    # The runs that the script starts and finishes through the W&B tap

    def look_up(self, labels: Labels, up_to_step: int | None = None) -> EarlierRun | None:
        """Returns the earlier run that `start_run(labels)` would continue or fork. It starts nothing."""
        self.end_early_start()
        with self.lock:
            if self.is_made_by_script:
                return None
            tracker = self._tracker or self.open()
            self.take_run_from_parent()
            return tracker.look_up(start_run_config(**labels), up_to_step)

    def start_run(self, labels: Labels) -> RankTracker:
        """Names the pending run, or ends the script's last run and starts the next. Returns the tracker."""
        self.end_early_start()
        with self.lock:
            self._flush_held()
            config = start_run_config(**labels)
            tracker = self._tracker or self.open()
            self.take_run_from_parent()  # The parent's pending run may hold the id that the labels ask for.
            last_status = self.trial.status if self.trial else None
            tracker.start(config, last_status or "finished")
            tracker.ignore_failures_after(math.inf)
            trials.note_start()
            self.trial = Trial(labels)
            return self.begin_use()

    def end_run(self, status: FinishStatus) -> None:
        """Notes that the script has finished its run, which stays open to get the script's last output."""
        with self.lock:
            self.trial = self.trial or Trial({})
            self.trial.status = status
            if self.launch.parent and not self.has_group:
                self.finish()  # This may be a pool's worker, which is killed without an exit hook.
            elif self._tracker:
                self.trial.run_id = self._tracker.run_id
                trials.note_finish(self.trial)
                # After an error, `finish` can only come from an exit hook, and the error still counts.
                if status == "finished" and not self.has_script_failed:
                    self._tracker.ignore_failures_after(time.time())
                self._tracker.flush()

    # Passing the run between a parent and its children

    @property
    def logs_through_parent(self) -> bool:
        """Whether this is a child that is no rank, as far as is known, and has no run of its own."""
        is_rank = self.has_group and self.tracker
        return bool(self.launch.parent) and not (is_rank or self.is_used)

    def tell_parent(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Has the parent call `function`, in order with this process's other calls, and does not wait."""
        parent.tell(self._parent_address(), function, *args, **kwargs)

    def ask_parent(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Has the parent call `function`, and returns the result."""
        return parent.ask(self._parent_address(), function, *args, **kwargs)

    def take_run_from_parent(self) -> None:
        """Asks the parent, once, to give up its unused run, and takes over the calls that waited for it."""
        if self.launch.parent and not self._has_asked_parent:
            self._has_asked_parent = True
            with contextlib.suppress(OSError, EOFError):  # The parent has gone.
                self.queued_calls += self.ask_parent(_give_run_to_child)

    def give_run_to_child(self) -> list[QueuedCall]:
        """Gives the run up, unless it is in use. The first child to ask gets its output and calls."""
        self.end_early_start()
        with self.lock:
            if not self._tracker or self.is_used or self.has_group:
                return []
            self.take_run_from_parent()  # This process may be a launcher that another launcher has started.
            calls = self._take_queued_calls()
            output = "".join(entry.text for entry in self.drop())
            if output:
                calls.append(methodcaller("log_text", "launcher.log", output, any_rank=True))
            return calls

    def _parent_address(self) -> str:
        if not self.launch.parent:
            raise OSError("the run was started in another process")
        return self.launch.parent


tracking = Tracking()


def reset_in_child(launch: Launch) -> None:
    """Makes a forked child forget its parent's tracker. The object stays, since the hooks refer to it."""
    vars(tracking).update(vars(Tracking()), launch=launch)


def _is_started_by_worker() -> bool:
    """Whether a worker of torchrun has left its own process id in the variable that `Placement` sets."""
    return os.environ.get("_RANKTRACK_WORKER", str(os.getpid())) != str(os.getpid())


def _give_run_to_child() -> list[QueuedCall]:
    """Runs in the parent. A method would be pickled together with the child's own `Tracking`."""
    return tracking.give_run_to_child()
