"""The one tracker of a launched process, which the script, a child or a new process group may replace."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any, Literal

from ranktrack import Run, Tracker, TrackerError, make_tracker, read_run
from ranktrack._journal.earlier import read_earlier
from ranktrack._model.earlier import Earlier
from ranktrack_integrations._run import parent
from ranktrack_integrations._run.reports import reporting

Labels = dict[str, Any]
"""Arguments of `Tracker.start_run`, and `outer_id`: an id from a vendor's variable, such as WANDB_RUN_ID."""
Ending = Literal["finished", "failed"]
PendingCall = Callable[[Tracker], object]
"""A call that can be pickled."""

_WAIT_FOR_WANDB = 30.0  # seconds from the first optimizer step; some scripts call `wandb.init` after it
_JOURNAL_DELAY = 0.3  # seconds until what was printed can be read from the run

when_grouped: list[Callable[[], object]] = []
at_end: list[Callable[[], object]] = []
"""What a tap does once a process group has formed, and when the script ends."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """What a process learns from the command line, or from its parent."""

    root: str
    rank: int | None
    taps: bool
    wandb_mode: str | None
    """WANDB_MODE at the launch. A different value later is the script's choice for its own calls."""
    parent: str | None = None
    """The address for `parent.ask`."""
    is_helper: bool = False
    """Whether the job is tracked without this process, which therefore gets a run only by asking for one."""


def variable(name: str) -> str | None:
    """RANKTRACK_NAME, unless it is unset or blank."""
    return os.environ.get(f"RANKTRACK_{name.upper()}", "").strip() or None


class Tracking:
    """Owns the tracker. The script's threads call it, as does the one that answers the children."""

    launch: Launch

    def __init__(self) -> None:
        self.tracker: Tracker | None = None
        self.is_made_by_script = False
        """Whether the script has made the tracker."""
        self.has_group, self.process_id = False, os.getpid()
        self._labels: Labels | None = None
        """Of the last run that a tap has started in this tracker."""
        self._ending: Ending | None = None
        """Of that run, once the tap has ended it. It stays open for the script's last lines."""
        self.lock = threading.RLock()
        self._release: Callable[[], object] = lambda: None
        self._is_used = self._has_asked_parent = self._has_stepped = False
        self._waiting: list[PendingCall] = []
        self._child_labels: Labels | None = None

    @property
    def logs_through_parent(self) -> bool:
        """Whether this is a child that is no rank, as far as is known, and has no run of its own."""
        is_rank = self.has_group and self.tracker
        return bool(self.launch.parent) and not (is_rank or self._is_used)

    def ask_parent(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.launch.parent:
            raise OSError("the run was started in another process")
        return parent.ask(self.launch.parent, function, *args, **kwargs)

    def open(self) -> Tracker:
        """Takes the place of the present tracker, and continues its run if it has one."""
        with self.lock:
            root, rank = self.launch.root, self.launch.rank
            self.tracker = make_tracker(dir=root, rank=rank, defer=True, before_finish=self._release_held)
            return self.tracker

    def use(self) -> Tracker:
        """The tracker, for a tap that has something to log."""
        if self._is_used and self.tracker:
            return self.tracker
        with self.lock:
            if not self.tracker:
                self.open().start_run(**self._child_labels or {})
            return self._begin_use()

    def when_used(self, call: PendingCall) -> None:
        """Holds `call` until the run is in use: made now, it would open a run that is yet to be named."""
        with self.lock:
            if self._is_used:
                call(self.use())
            else:
                self._waiting.append(call)

    def prefixed(self, tap: str, key: str) -> str:
        """A script with its own tracker often logs one key both ways. The two must not be averaged."""
        return f"{tap}/{key}" if self.is_made_by_script else key

    def tell_parent(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Has the parent call `function`, in order with all else that this process tells or asks it."""
        self.ask_parent(function, *args, **kwargs)

    def look_up(self, labels: Labels, up_to_step: int | None = None) -> Earlier | None:
        """What `start_run(labels)` would continue or fork, if anything. It starts nothing."""
        parent_id = (labels.get("fork") or "").rpartition("@")[0]
        run = self.read(parent_id or labels.get("run_id") or labels.get("outer_id") or variable("run_id"))
        return read_earlier(run.dir, up_to_step) if run and run.metrics else None

    def open_separate(self, labels: Labels) -> Tracker:
        """A run of this process alone, beside the job's. The caller finishes it."""
        raise TrackerError("a process has one run at a time")

    def relabel(self, *, name: str | None = None, tags: Sequence[str] | None = None) -> None:
        """Gives the present run another name, or replaces its tags."""
        self.use().annotate(tags=tags or ())

    def start_run(self, labels: Labels) -> Tracker:
        labels = {key: value for key, value in labels.items() if key != "params"}
        if outer_id := labels.pop("outer_id", None):
            labels["run_id"] = labels.get("run_id") or outer_id
        with self.lock:
            self._release_held()
            tracker = self.tracker or self.open()
            tracker.start_run(**labels, previous=self._ending or "finished")
            self._labels, self._ending = labels, None
            return self._begin_use()

    def end_run(self, ending: Ending) -> None:
        with self.lock:
            self._ending = ending
            if self.launch.parent and not self.has_group:  # as in a pool, whose workers get killed
                self._finish()
            elif self.tracker:
                self.tracker.flush()

    def adopt(self, make: Callable[..., Tracker], *args: Any, **kwargs: Any) -> Tracker:
        """Stands for the script's `make_tracker`."""
        with self.lock:
            own = kwargs.get("before_finish")
            root = variable("dir") or self.launch.root

            def before_finish() -> None:
                self._release_held()
                if own:
                    own()

            for name, value in [("rank", self.launch.rank), ("dir", root)]:
                kwargs[name] = value if kwargs.get(name) is None else kwargs[name]
            kwargs["before_finish"] = before_finish
            self.tracker = make(*args, **kwargs)
            self.is_made_by_script, self._labels, self._ending = True, None, None
            return self._begin_use()

    def form_group(self, init: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """Stands for `init_process_group`."""
        dist = sys.modules["torch.distributed"]
        with self.lock, reporting("the run"):
            # A tracker keeps its group's store alive, and with it the port, unless the store is torchrun's.
            is_stale = self.has_group and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            if is_stale and self._is_ours and not dist.is_initialized():
                self._renew()
            self.has_group = True
        result = init(*args, **kwargs)
        with self.lock, reporting("the run"):
            if self.tracker and self._is_ours:
                if self.tracker.rank != dist.get_rank() and self.launch.rank is None:
                    self._renew()
                self._take_run_from_parent()
            elif not (self.is_made_by_script or self.launch.is_helper) and dist.get_world_size() > 1:
                self.open()
                self._take_run_from_parent()
            for act in when_grouped:
                act()
        return result

    def note_step(self) -> None:
        """Training has begun, so a script that logs nothing gets its backends now and not at its end."""
        if self._has_stepped:
            return
        self._has_stepped = True
        if self.has_group or not self.launch.parent:
            timer = threading.Timer(_WAIT_FOR_WANDB * ("wandb" in sys.modules), self._open_backends)
            timer.daemon = True
            timer.start()

    def set_holder(self, release: Callable[[], object]) -> None:
        """`release` logs what the W&B tap holds back. It is called before a run or a tracker ends."""
        self._release = release

    def drop(self) -> None:
        """Ends the tracker. If it has not been used, it leaves no run."""
        with self.lock:
            if self._is_ours:
                make_tracker(mode="disabled", rank=0).finish()
                self._forget()

    def step_aside(self) -> list[PendingCall]:
        """Gives the run up, unless it is in use. The first child to ask gets its output and held calls."""
        with self.lock:
            if not self.tracker or self._is_used or self.has_group:
                return []
            self._take_run_from_parent()  # launchers start launchers
            time.sleep(_JOURNAL_DELAY)
            waiting, self._waiting = self._waiting, []
            if (run := self.read(self.tracker.run_dir)) and run.console:
                waiting.append(methodcaller("log_text", "launcher.log", run.console, any_rank=True))
            self.drop()
            return waiting

    def note_childs_run(self, labels: Labels) -> None:
        self._child_labels = labels

    def end(self, error: BaseException | None) -> None:
        """The script has ended. The tracker goes on until the process does."""
        with self.lock, reporting("the end of the script"):
            for act in at_end:
                act()
            if self.tracker and self._is_ours and (self.has_group or self._is_used or self._waiting):
                self._begin_use()
                if self.launch.parent and (folder := self.tracker.run_dir):
                    labels = {**(self._labels or {}), "run_id": folder.name, "fork": None}
                    with contextlib.suppress(OSError, EOFError):
                        self.ask_parent(_note_childs_run, labels)
                if self._ending == "failed" and not error:
                    self._finish()
            elif isinstance(error, Exception) and self.logs_through_parent:
                text = "".join(traceback.format_exception(error))
                call = methodcaller("log_text", f"traceback-{self.process_id}.log", text, any_rank=True)
                self.ask_parent(_when_used, call)
            elif error and not self.tracker and self._child_labels:
                run = self.read(self._child_labels["run_id"])
                if run and run.status == "finished":  # or else it has the crashing rank's traceback
                    self.use().__exit__(type(error), error, error.__traceback__)

    def read(self, run: str | Path | None) -> Run | None:
        """By its id or folder."""
        with contextlib.suppress(TrackerError, OSError):
            return read_run(Path(self.launch.root, run)) if run else None
        return None

    @property
    def _is_ours(self) -> bool:
        return self.tracker is not None and not self.is_made_by_script

    def _release_held(self) -> None:
        self._release()

    def _begin_use(self) -> Tracker:
        assert self.tracker
        self._take_run_from_parent()
        waiting, self._waiting, self._is_used = self._waiting, [], True
        for call in waiting:
            with reporting("a call from before the training"):
                call(self.tracker)
        return self.tracker

    def _take_run_from_parent(self) -> None:
        if self.launch.parent and not self._has_asked_parent:
            self._has_asked_parent = True
            with contextlib.suppress(OSError, EOFError):
                self._waiting += self.ask_parent(_step_aside)

    def _renew(self) -> None:
        if self._ending:
            self._finish()
        tracker = self.open()
        if self._labels:
            tracker.start_run(**self._labels)

    def _open_backends(self) -> None:
        with self.lock, reporting("the run"):
            if self._is_ours and not self._is_used:
                self._begin_use().flush()

    def _finish(self) -> None:
        if self.tracker and self._is_ours:
            self.tracker.finish(self._ending)
            self._forget()

    def _forget(self) -> None:
        self.tracker, self._labels, self._ending, self._is_used = None, None, None, False


tracking = Tracking()


def reset_in_child(launch: Launch) -> None:
    """A fork inherits its parent's state, but not its tracker."""
    vars(tracking).update(vars(Tracking()), launch=launch)


# Children call these in the parent. A method would be pickled with the child's own `Tracking`.


def _step_aside() -> list[PendingCall]:
    return tracking.step_aside()


def _when_used(call: PendingCall) -> None:
    tracking.when_used(call)


def _note_childs_run(labels: Labels) -> None:
    tracking.note_childs_run(labels)
