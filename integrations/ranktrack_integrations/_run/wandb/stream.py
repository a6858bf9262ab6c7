"""Logs one W&B run into a tracker.

`RunStream` has a method for each thing that a script can do with its run. It asks `history`, `summary` and
`files` what W&B would store, and stores that through a `WandbSource`, which keeps W&B's keys apart from those
of other sources.
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from ranktrack import Tracker, TrackerError
from ranktrack._api.factory import open_separate_tracker
from ranktrack._api.settings import resolve_settings, start_run_config
from ranktrack._api.sources import WandbSource
from ranktrack._api.tracker import RankTracker
from ranktrack._journal.read.earlier import read_earlier
from ranktrack._runtime import timeouts
from ranktrack_integrations._run.patching import report, reporting
from ranktrack_integrations._run.tracking import tracking, variable
from ranktrack_integrations._run.trials import FinishStatus, Labels, labels_to_continue
from ranktrack_integrations._run.wandb import sdk
from ranktrack_integrations._run.wandb.artifacts import ArtifactVersions, PlainArtifact
from ranktrack_integrations._run.wandb.files import RunFiles, SaveCall
from ranktrack_integrations._run.wandb.history import LoggedValues, WandbDefinition, WandbHistory, WandbRow
from ranktrack_integrations._run.wandb.summary import KeyPath
from ranktrack_integrations._run.wandb.values import LoggedObject

_TICKS_PER_SCAN = 4
"""Scanning the config and the files costs more than the rest of a tick, so only some ticks do it."""
_POLL_SECONDS = 0.02
"""How often `_wait_for` ticks at the tracker. The script is waiting, so this is short."""


@dataclasses.dataclass
class RunState:
    """The part of a run that can be pickled, and that goes along when spawned ranks take the run over."""

    labels: Labels
    folder: Path
    """The folder that the script knows as `run.dir`."""
    syncs_tensorboard: bool
    config: dict[str, Any]
    """The run's config, as JSON would hold it."""
    job_type: str | None
    history: WandbHistory = dataclasses.field(default_factory=WandbHistory)
    artifacts: ArtifactVersions = dataclasses.field(default_factory=ArtifactVersions)
    attachment: sdk.Attachment | None = None


class RunStream:
    """Owns a W&B run's state and its source in the present tracker.

    The script's threads call it, as does the thread that makes the children's calls. A thread of its own
    stores the summary, and what the script changes without a call: files, and sections of the config.

    The tracker may be replaced at any time, so each method asks `_connect` for it. It does that before it
    takes the stream's lock, because `tracking.lock` is always taken first.
    """

    def __init__(self, state: RunState, *, is_separate: bool = False) -> None:
        """A separate run has a tracker to itself, since the process's tracker has another W&B run."""
        self.state = state
        self.is_separate = is_separate
        self.is_finished = False
        self.process_id = os.getpid()
        self._lock = threading.RLock()
        self._source: WandbSource | None = None
        self._files = RunFiles(state.folder, state.history.last_step)
        self._is_lent = False
        """Whether ranks that this process has spawned have the run."""
        self._run_id: str | None = None
        self._has_waited_for: set[str] = set()
        self._alerted_at: dict[str, float] = {}

        self._scripts_config: dict[str, Any] = {}
        """The dictionary behind `run.config`, which the script may edit in place."""
        self._config_as_seen: dict[str, str] = {}
        """Each of that dictionary's values at the last scan, as JSON."""

        # These tell what the tracker has of the summary, so that only changes are stored.
        self._annotations: dict[str, str] = {}
        """The `repr` of the latest value of every name that was ever annotated."""
        self._shapes = ""
        self._has_unstored_changes = False

    # Starting and ending

    def start(self, rewind_to: int | None = None) -> str | None:
        """Starts the run in a tracker. Returns the run's id, if that is known by now."""
        source = self._connect()
        if rewind_to is not None:
            source.rewind(rewind_to)
        if tracking.is_made_by_script and not self.is_separate:
            report(
                "wandb.init joins the script's own tracker and keeps its labels: the keys begin with wandb/"
            )
            with reporting("a label of wandb.init"):
                source.tracker.annotate(
                    tags=self.state.labels["tags"] or (), notes=self.state.labels["notes"]
                )
        return source.tracker.run_id

    def watch(self, folder: Path, config: dict[str, Any]) -> None:
        """Starts the thread that follows `run.dir` and the dictionary behind `run.config`."""
        self.state.folder = folder
        self._files.folder = folder
        self._scripts_config = config
        with contextlib.suppress(RuntimeError):  # Without a thread, the end of the run stores it all.
            threading.Thread(target=self._run_ticks, name="ranktrack-wandb", daemon=True).start()

    def lend(self) -> RunState:
        """Gives the run up to the ranks that this process has spawned. The next call here takes it back."""
        if self._is_connected:
            self.state.labels = labels_to_continue(self.state.labels, self.run_id())
            self.store_the_rest()
            tracking.drop()
            self._is_lent = True
        return self.state

    def store_changes(self) -> None:
        """Stores the config, the summary and the files, but not the row, which may still grow."""
        if self.is_finished:
            return
        with reporting("the end of the run"):
            if self._source and self._is_connected:
                self._scan_config(self._source)
                self._store_summary(self._source)
            files = self._files.find_the_rest()
            if files:
                self._files.store(self._connect().tracker, files, is_last_chance=True)

    def store_the_rest(self) -> None:
        """Stores all that W&B would upload as the run ends, the uncommitted row included."""
        if self._source and self._is_connected and not self.is_finished:
            with self._lock:
                self._store_rows(self._source, self.state.history.release())
            self.store_changes()

    def finish(self, exit_code: int) -> None:
        """Ends the run for `wandb.finish`. An exit code other than 0 fails it."""
        if self.is_finished:
            return
        status: FinishStatus = "failed" if exit_code else "finished"
        if status == "failed":
            self._connect()  # The run may be lent to ranks, and only its tracker can mark it.
        self.store_changes()
        self.store_the_rest()
        self._files.close()
        self.run_id()  # This keeps the id, since the tracker may go on to another run.
        self.is_finished = True
        if self._source and self.is_separate:
            self._source.tracker.finish(status)
        elif self._is_connected and not tracking.is_made_by_script:
            tracking.end_run(status)

    # What the script logs

    def log(
        self, values: LoggedValues, items: list[LoggedObject], step: int | None, commit: bool | None
    ) -> None:
        """Takes one call of `wandb.log`.

        Objects are stored at once, and numbers when their row is committed.
        """
        source = self._connect()
        history = self.state.history
        if values.pop(("",), None) is not None:
            report("the value of '' is not carried over: a key needs a name")
        with self._lock:
            if history.has_passed(step):
                text = f"as in W&B, what is logged for step {step} after step {history.step} is dropped"
                report(text, "an old step")
                return
            row_step = history.step if step is None else step
            self._store_rows(source, history.add(values, step, commit))
            if step is not None:
                source.note_step(step)
            self._has_unstored_changes = True
        self._store_items(source, items, row_step, has_automatic_step=step is None)

    def define(self, name: str, definition: WandbDefinition, overwrite: bool) -> None:
        """Takes a call of `define_metric`."""
        source = self._connect()
        with self._lock:
            for key, result in self.state.history.define(name, definition, overwrite=overwrite).items():
                self._store_definition(source, key, result)
            self._has_unstored_changes = True

    def change_summary(
        self, changed: LoggedValues, removed: list[KeyPath], items: list[LoggedObject]
    ) -> None:
        """Takes assignments to `run.summary` and deletions from it. The next tick stores the result."""
        source = self._connect()
        summary = self.state.history.summary
        with self._lock:
            for path, value in changed.items():
                summary.set(path, value)
            for path in removed:
                summary.remove(path)
            self._has_unstored_changes = True
        self._store_items(source, items, self.state.history.step, has_automatic_step=False)

    def update_config(self, changed: dict[str, Any]) -> None:
        self._change_config(self._connect(), changed)

    def update_record(self, attachment: sdk.Attachment) -> None:
        """Takes the SDK's whole record of the run, which it publishes after a new name, tags or notes."""
        old = sdk.labels_of(self.state.attachment)
        self.state.attachment = attachment
        self.relabel(**{key: value for key, value in sdk.labels_of(attachment).items() if value != old[key]})

    def relabel(self, **labels: Any) -> None:
        """Changes the run's `name`, `tags` or `notes`. The launch line's name and notes win."""
        tracker = self._connect().tracker
        labels = {key: value for key, value in labels.items() if key == "tags" or not variable(key)}
        self.state.labels = self.state.labels | labels
        if "notes" in labels:
            tracker.annotate(notes=labels.pop("notes"))
        if labels and self.is_separate:
            cast(RankTracker, tracker).relabel(labels.get("name"), labels.get("tags"))
        elif labels:
            _relabel_process_run(labels.get("name"), labels.get("tags"))

    def save(self, saved: SaveCall) -> None:
        self._files.save(self._connect().tracker, saved)

    def leave_out(self, media: Path) -> None:
        self._files.leave_out(media)

    def add_artifact(self, artifact: PlainArtifact) -> int:
        """Stores an artifact, and returns its version."""
        return self.state.artifacts.add(self._connect(), artifact, self.state.history.last_step())

    def wait_until_stored(self) -> None:
        self._connect().wait_until_stored()

    def role(self) -> str | None:
        return self.state.labels.get("role")

    def use_artifact(self, run: Path, name: str, version: str) -> Path | str:
        return self._connect().tracker.use_artifact(run, name, version)

    def alert(self, title: str, text: str, level: Any, pause: float) -> None:
        """Stores an alert.

        One that repeats within `pause` seconds is stored as a text, but notifies nobody.
        """
        now = time.monotonic()
        is_due = title not in self._alerted_at or now - self._alerted_at[title] >= pause
        if is_due:
            self._alerted_at[title] = now
        self._connect().tracker.log_text(title, text, any_rank=True, alert=level if is_due else None)

    # What the script reads

    def step(self) -> int:
        self._read_what_ranks_logged()
        return self.state.history.step

    def summary(self) -> dict[str, Any]:
        self._read_what_ranks_logged()
        with self._lock:
            return self.state.history.summary.as_shown()

    def attachment(self) -> tuple[sdk.Attachment | None, dict[str, Any]]:
        """Returns what another process needs in order to attach to the run, and the run's config."""
        return self.state.attachment, self.state.config

    def run_id(self) -> str | None:
        """Returns the run's id. A rank other than 0 may have to wait for rank 0 to send it."""
        if not self._run_id and self._is_connected and not self.is_finished:
            self._run_id = self._wait_for("run_id", timeouts.LAUNCHER_RUN_ID)
        return self._run_id

    def urls(self, may_wait: bool) -> dict[str, str]:
        """Returns the run's page on each backend that has opened."""
        if not self._is_connected:
            return {}
        seconds = timeouts.LAUNCHER_RUN_URL if may_wait and not self.is_finished else 0
        return dict(self._wait_for("urls", seconds))

    def _wait_for(self, attribute: str, seconds: float) -> Any:
        """Returns an attribute of the tracker. It waits only the first time, so that no loop is slowed."""
        assert self._source
        end = time.monotonic() + (0 if attribute in self._has_waited_for else seconds)
        self._has_waited_for.add(attribute)
        while not getattr(self._source.tracker, attribute) and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)
        return getattr(self._source.tracker, attribute)

    # The way into the tracker

    @property
    def _is_connected(self) -> bool:
        """Whether the run has a source, and the source's tracker has not been replaced."""
        return self._source is not None and (self.is_separate or self._source.tracker is tracking.tracker)

    def _connect(self) -> WandbSource:
        """Returns the run's source in the present tracker.

        It makes one at the start, after the tracker was replaced, and when the run comes back from spawned
        ranks.
        """
        if self._source and self._is_connected:
            return self._source
        with tracking.lock:
            if self._source and self._is_connected:
                return self._source
            source = WandbSource(
                self._open_tracker(),
                syncs_tensorboard=self.state.syncs_tensorboard,
                is_beside_own_tracker=tracking.is_made_by_script and not self.is_separate,
            )
            self._source = source
            if not self.is_separate:
                tracking.flush_before_end(self.store_the_rest)
            with self._lock:
                self._store_config(source)
                self._store_shapes(source)
                for name, definition in self.state.history.definitions.items():
                    self._store_definition(source, name, definition)
            return source

    def _open_tracker(self) -> Tracker:
        """Returns the tracker for this run, and starts the run in it unless it is in that run already."""
        labels = self.state.labels
        if self.is_separate:
            return _open_separate_tracker(labels)
        if tracking.is_made_by_script or (self._source and tracking.tracker and not self._is_lent):
            return tracking.use()
        self._read_what_ranks_logged()
        self._is_lent = False
        try:
            return tracking.start_run(labels)
        except TrackerError as error:
            report(f"the labels of wandb.init are not carried over: {error}")
            self.state.labels = {"backend": None}
            return tracking.start_run(self.state.labels)

    def _read_what_ranks_logged(self) -> None:
        """Brings the step, the summary and the config up to date with what the spawned ranks have logged."""
        run = tracking.launch.read_run(self._run_id) if self._is_lent else None
        if run:
            earlier = read_earlier(run.dir)
            with self._lock:
                self.state.history.continue_at(earlier.next_step)
                self.state.history.summary.resume(earlier)
                self.state.config = self.state.config | earlier.config

    def _store_rows(self, source: WandbSource, rows: list[WandbRow]) -> None:
        for numbers, step, has_automatic_step in rows:
            try:  # `reporting` would add a microsecond to each `wandb.log`.
                source.log_row(numbers, step, has_automatic_step=has_automatic_step)
            except TrackerError as error:
                report(f"a value of wandb.log is not carried over: {error}", "a bad value")

    def _store_items(
        self, source: WandbSource, items: list[LoggedObject], step: int, *, has_automatic_step: bool
    ) -> None:
        for item in items:
            with reporting(f"the value of {item.name!r}"):
                key = source.key(item.name)
                if item.kind == "histogram":
                    key = source.histogram_key(item.name, has_automatic_step=has_automatic_step)
                item.store(source.tracker, key, step)

    def _change_config(self, source: WandbSource, changed: dict[str, Any]) -> None:
        with self._lock:
            config = self.state.config
            if any(key not in config or repr(config[key]) != repr(value) for key, value in changed.items()):
                self.state.config = config | changed
                self._store_config(source)

    def _store_config(self, source: WandbSource) -> None:
        with reporting("the config"):
            source.set_config(self.state.config)

    def _store_definition(self, source: WandbSource, name: str, definition: WandbDefinition) -> None:
        """Defines a metric's axis and best value.

        W&B's patterns have only a final `*`, so the rest is escaped.
        """
        best: Any = next((kind for kind in ("min", "max") if kind in definition.summaries), None)
        pattern = glob.escape(name[:-1]) + "*" if name.endswith("*") else glob.escape(name)
        axis = definition.axis and source.axis_key(definition.axis)
        with reporting(f"the definition of {name!r}"):
            source.tracker.define_metric(source.key(pattern), x=axis, best=best)

    def _store_summary(self, source: WandbSource) -> None:
        """Annotates the run with the summary's changes. A key that the script has deleted is set to None."""
        with self._lock:
            self._has_unstored_changes = False
            annotations = self.state.history.summary.annotations(self._annotations)
            for name, value in (dict.fromkeys(self._annotations) | annotations).items():
                if self._annotations.get(name) != repr(value):
                    self._annotations[name] = repr(value)
                    with reporting(f"the summary's {name!r}"):
                        source.tracker.annotate(summary={source.key(name): value})
            self._store_shapes(source)

    def _store_shapes(self, source: WandbSource) -> None:
        """Stores what a resume needs beyond the values: the summary's nesting, and the job type."""
        shapes = self.state.history.summary.shapes()
        if repr(shapes) != self._shapes:
            self._shapes = repr(shapes)
            source.keep({"shapes": shapes, "job_type": self.state.job_type})

    def _store_held_row(self, source: WandbSource) -> None:
        """Stores the uncommitted row provisionally, so that it survives a SIGKILL."""
        with self._lock:
            row = self.state.history.held_row()
            if row.numbers:
                source.hold_row(row.numbers, row.step)

    def _scan_config(self, source: WandbSource) -> None:
        """Stores the config's changes. The SDK publishes nothing when a section of it is edited in place."""
        with (
            self._lock,
            contextlib.suppress(RuntimeError),
        ):  # If the script is editing it, the next scan sees it.
            before = self._config_as_seen
            self._config_as_seen = sdk.encode_config(self._scripts_config)
            changed = {key: text for key, text in self._config_as_seen.items() if text != before.get(key)}
            self._change_config(source, sdk.decode_config(changed))

    def _run_ticks(self) -> None:
        """Runs on the stream's own thread, and stores what has changed at each tick."""
        ticks = 0
        while not self.is_finished:
            time.sleep(timeouts.LAUNCHER_WANDB_TICK)
            ticks += 1
            source = self._source
            if not source or not self._is_connected or self.is_finished:
                continue
            with reporting("a change to the summary, the config or a file"):
                if self._has_unstored_changes:
                    self._store_summary(source)
                    self._store_held_row(source)
                if ticks % _TICKS_PER_SCAN == 0:
                    self._scan_config(source)
                    self._files.look(source.tracker)


def _open_separate_tracker(labels: Labels) -> Tracker:
    """Makes the tracker of a run that belongs to this process alone, beside the job's run."""
    settings = resolve_settings(dir=tracking.launch.root)
    config = replace(settings.config, fork=None).updated(start_run_config(**labels))
    return open_separate_tracker(dataclasses.replace(settings, config=config))


def _relabel_process_run(name: str | None, tags: Sequence[str] | None) -> None:
    """Gives the process's run another name, or replaces its tags. Those of the launch line still count."""
    if tracking.is_made_by_script:
        tracking.use().annotate(tags=tags or ())
        return
    launched = resolve_settings(dir=tracking.launch.root).config
    if launched.name:
        name = None
    if tags is not None:
        tags = [*launched.tags, *tags]
    tracking.use().relabel(name, tags)
