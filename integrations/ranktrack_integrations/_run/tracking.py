"""The one tracker of a launched process, which the script, a child or a new process group may replace.

Importing this loads no NumPy: `early.py` says why.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from msgspec.structs import replace

import ranktrack
from ranktrack._api.settings import resolve_settings, start_run_config
from ranktrack._capture import exits
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import ConsoleEntry
from ranktrack._model.records import TrackerError
from ranktrack._runtime.threads import start_thread
from ranktrack._transport.placement import Placement
from ranktrack._worker.settings import Settings
from ranktrack_integrations._run import early, parent
from ranktrack_integrations._run.patching import reporting

if TYPE_CHECKING:
    from ranktrack import Run, Tracker
    from ranktrack._api.tracker import RankTracker

Labels = dict[str, Any]
"""Arguments of `start_run_config`: those of `Tracker.start_run`, the params, and an id from outside."""
Ending = Literal["finished", "failed"]
PendingCall = Callable[["Tracker"], object]
"""A call that can be pickled."""

when_grouped: list[Callable[[], object]] = []
at_end: list[Callable[[], object]] = []
"""What a tap does once a process group has formed, and when the script ends."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """What a process learns from the command line, or from its parent."""

    root: str
    cwd: str
    """Where the job was launched. The script may move on, as Hydra does for each trial."""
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
        self.is_made_by_script = False
        """Whether the script has made the tracker."""
        self.has_group = False
        self.process_id = os.getpid()
        self.lock = threading.RLock()
        self._tracker: RankTracker | None = None
        self._early: early.EarlyStart | None = None
        """It is there until the launch's first tracker is."""
        self._labels: Labels | None = None
        """Of the last run that a tap has started in this tracker."""
        self._ending: Ending | None = None
        """Of that run, once the tap has ended it. It stays open for the script's last lines."""
        self._release: Callable[[], object] = lambda: None
        self._is_used = False
        self._has_asked_parent = False
        self._has_stepped = False
        self._waiting: list[PendingCall] = []
        self._child_labels: Labels | None = None
        self._last_run: tuple[RankTracker, Labels] | None = None

    @property
    def tracker(self) -> RankTracker | None:
        if self._early:
            self.end_early_start()
        return self._tracker

    @property
    def logs_through_parent(self) -> bool:
        """Whether this is a child that is no rank, as far as is known, and has no run of its own."""
        is_rank = self.has_group and self.tracker
        return bool(self.launch.parent) and not (is_rank or self._is_used)

    def ask_parent(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return parent.ask(self._parent, function, *args, **kwargs)

    def tell_parent(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Has the parent call `function`, in order with all else that this process tells or asks it."""
        parent.tell(self._parent, function, *args, **kwargs)

    def begin_early(self) -> None:
        """Raises `TrackerError` if the launch is wrong. The tracker is made later."""
        self._early = early.EarlyStart(self.launch.root, self.launch.rank)
        self._early.watch(self.end_early_start)

    def end_early_start(self) -> None:
        """Makes the launch's first tracker now, unless that is done."""
        if not self._early:
            return
        early.load_tracker()  # The lock is not held while this may wait for another thread's import.
        with self.lock, reporting("the run"):
            start = self._early
            if start:
                try:
                    self._open(start.settings, start.placement)
                finally:
                    self._early = None
                    start.stop_watching()

    def open(self) -> RankTracker:
        """Takes the place of the present tracker, and continues its run if it has one."""
        self.end_early_start()
        with self.lock:
            return self._open(
                resolve_settings(dir=self.launch.root), Placement(self.launch.rank, keeps_store=True)
            )

    def open_separate(self, labels: Labels) -> Tracker:
        """A run of this process alone, beside the job's. The caller finishes it."""
        from ranktrack._api.factory import open_separate_tracker

        settings = resolve_settings(dir=self.launch.root)
        config = replace(settings.config, fork=None).updated(start_run_config(**labels))
        return open_separate_tracker(dataclasses.replace(settings, config=config))

    def use(self) -> RankTracker:
        """The tracker, for a tap that has something to log."""
        if self._is_used and self._tracker:
            return self._tracker
        self.end_early_start()
        with self.lock:
            if not self._tracker:
                tracker = self.open()
                if self._child_labels:
                    tracker.start(start_run_config(**self._child_labels), "finished")
            return self._begin_use()

    def when_used(self, call: PendingCall) -> None:
        """Holds `call` until the run is in use, since this process may yet give the run to its children."""
        with self.lock:
            if self._is_used:
                call(self.use())
            else:
                self._waiting.append(call)

    def look_up(self, labels: Labels, up_to_step: int | None = None) -> EarlierRun | None:
        """What `start_run(labels)` would continue or fork, if anything. It starts nothing."""
        self.end_early_start()
        with self.lock:
            if self.is_made_by_script:
                return None
            tracker = self._tracker or self.open()
            self._take_run_from_parent()
            return tracker.look_up(start_run_config(**labels), up_to_step)

    def start_run(self, labels: Labels) -> RankTracker:
        self.end_early_start()
        with self.lock:
            self._release_held()
            config = start_run_config(**labels)
            tracker = self._tracker or self.open()
            self._take_run_from_parent()  # The parent's pending run may hold the id.
            tracker.start(config, self._ending or "finished")
            self._labels = labels
            self._ending = None
            return self._begin_use()

    def relabel(self, *, name: str | None = None, tags: Sequence[str] | None = None) -> None:
        """Gives the present run another name, or replaces its tags. The launch line's still count."""
        if self.is_made_by_script:
            self.use().annotate(tags=tags or ())
            return
        launched = resolve_settings(dir=self.launch.root).config
        self.use().relabel(None if launched.name else name, None if tags is None else [*launched.tags, *tags])

    def end_run(self, ending: Ending) -> None:
        with self.lock:
            self._ending = ending
            if self.launch.parent and not self.has_group:  # as in a pool, whose workers get killed
                self._finish()
            elif self.tracker:
                self.tracker.flush()

    def adopt(self, make: Callable[..., Tracker], *args: Any, **kwargs: Any) -> Tracker:
        """Stands for the script's `make_tracker`."""
        self.end_early_start()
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
            self._take_run_from_parent()
            self._tracker = cast("RankTracker", make(*args, **kwargs))
            self.is_made_by_script = True
            self._labels = None
            self._ending = None
            return self._begin_use()

    def form_group(self, init: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """Stands for `init_process_group`."""
        dist = sys.modules["torch.distributed"]
        self.end_early_start()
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
            start_thread("first-step", self._begin_training)

    def set_holder(self, release: Callable[[], object]) -> None:
        """`release` logs what the W&B tap holds back. It is called before a run or a tracker ends."""
        self._release = release
        exits.value_holders[:] = [release]

    def drop(self) -> Sequence[ConsoleEntry]:
        """Ends the tracker. If it has not been used, it leaves no run, and its output is returned."""
        from ranktrack._api.factory import drop_deferred_tracker

        self.end_early_start()
        with self.lock:
            if not self._is_ours:
                return []
            self._forget()
            return drop_deferred_tracker()

    def step_aside(self) -> list[PendingCall]:
        """Gives the run up, unless it is in use. The first child to ask gets its output and held calls."""
        self.end_early_start()
        with self.lock:
            if not self._tracker or self._is_used or self.has_group:
                return []
            self._take_run_from_parent()  # launchers start launchers
            waiting = self._waiting
            self._waiting = []
            text = "".join(entry.text for entry in self.drop())
            if text:
                waiting.append(methodcaller("log_text", "launcher.log", text, any_rank=True))
            return waiting

    def note_childs_run(self, labels: Labels) -> None:
        self._child_labels = labels

    def end(self, error: BaseException | None) -> None:
        """The script has ended. The tracker goes on until the process does."""
        parent.catch_up()
        self.end_early_start()
        with self.lock, reporting("the end of the script"):
            for act in at_end:
                act()
            if self.tracker and self._is_ours and (self.has_group or self._is_used or self._waiting):
                self._last_run = self._begin_use(), self._labels or {}
                if self._ending == "failed" and not error:
                    self._finish()
            elif isinstance(error, Exception) and self.logs_through_parent:
                text = "".join(traceback.format_exception(error))
                call = methodcaller("log_text", f"traceback-{self.process_id}.log", text, any_rank=True)
                self.ask_parent(_when_used, call)
            elif error and not self.tracker and self._child_labels:
                run = self.read(self._child_labels["run_id"])
                if run and run.status == "finished":  # Otherwise it has the crashing rank's traceback.
                    self.use().__exit__(type(error), error, error.__traceback__)

    def take_last_calls(self) -> None:
        """The script's exit hooks have run, and Python has joined the children that it had left running."""
        parent.catch_up()
        with self.lock, reporting("the end of the script"):
            if self._is_ours and self._waiting:
                self._begin_use()

    def tell_parent_of_run(self) -> None:
        """Lets the parent continue this process's run. Its id is certain only now that it has ended."""
        if self.launch.parent and self._last_run:
            tracker, labels = self._last_run
            folder = tracker.run_dir
            if folder:
                with contextlib.suppress(OSError, EOFError):
                    self.ask_parent(
                        _note_childs_run, labels | {"run_id": folder.name, "fork": None, "params": None}
                    )

    def read(self, run: str | Path | None) -> Run | None:
        """By its id or folder."""
        with contextlib.suppress(TrackerError, OSError):
            return ranktrack.read_run(Path(self.launch.root, run)) if run else None
        return None

    @property
    def _parent(self) -> str:
        if not self.launch.parent:
            raise OSError("the run was started in another process")
        return self.launch.parent

    @property
    def _is_ours(self) -> bool:
        return self.tracker is not None and not self.is_made_by_script

    def _open(self, settings: Settings, placement: Placement) -> RankTracker:
        from ranktrack._api.factory import open_tracker

        settings = dataclasses.replace(settings, defer=True, before_finish=self._release_held)
        self._tracker = open_tracker(settings, None, placement)
        return self._tracker

    def _release_held(self) -> None:
        self._release()

    def _begin_use(self) -> RankTracker:
        assert self._tracker
        self._take_run_from_parent()
        self._is_used = True
        waiting = self._waiting
        self._waiting = []
        for call in waiting:
            with reporting("a call from before the training"):
                call(self._tracker)
        return self._tracker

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
            tracker.start(start_run_config(**self._labels), "finished")

    def _begin_training(self) -> None:
        self.end_early_start()
        with self.lock, reporting("the run"):
            if not self._is_ours:
                return
            tracker = self._begin_use()
        # Some scripts call `wandb.init` only now, and that is to choose the run and its backends.
        if "wandb" not in sys.modules:
            tracker.flush()

    def _finish(self) -> None:
        if self._tracker and self._is_ours:
            self._tracker.finish(self._ending)
            self._forget()

    def _forget(self) -> None:
        self._tracker = None
        self._labels = None
        self._ending = None
        self._is_used = False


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
