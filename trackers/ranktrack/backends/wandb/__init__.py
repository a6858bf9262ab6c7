"""Delivers a run to Weights & Biases, online or offline. `ranktrack.backends` has the rules for all vendors.

W&B's variables and settings files apply, and the default project is `uncategorized`. `options` takes the
arguments of `wandb.init`; a setting that the installed SDK lacks is skipped, with a warning. The SDK's
SageMaker support is off, since it gives each attempt a random id. With WANDB_MODE=offline each attempt gets a
folder for `wandb sync`, all with the same id.

| The run's       | On W&B                                                                             |
|-----------------|------------------------------------------------------------------------------------|
| status          | the exit code 1 for `failed`, and 255 for `killed`                                 |
| params          | the config; if a sweep locks a param, another value is stored as `KEY (logged)`    |
| provenance      | the summary's `ranktrack/*`, with a fork's RUN@STEP in `ranktrack/parent`          |
| console         | the Logs tab                                                                       |
| points          | the history, timed to 0.1 s; keys under `system/` move to `ranktrack/system/`      |
| x axes          | step metrics; the default is `step`, since W&B drops a row whose `_step` goes back |
| summary         | the summary, with `KEY.best`                                                       |
| histograms      | histograms of up to 64 bins                                                        |
| artifacts       | the artifact `run-ID-NAME`, of which the same name makes a new version             |
| references      | reference artifacts, with no checksum                                              |
| texts, findings | HTML panels, and alerts for those that ask for one                                 |
| images, sounds  | media with captions; images come in lists of up to 108                             |
| videos          | video if MP4, WebM, Ogg or GIF, and otherwise artifacts                            |
| HTML            | a panel, with the caption at the foot of the page                                  |
| tables          | incremental tables, which on a server of your own need version 0.70                |

| W&B's limit                           | What ranktrack does                                           |
|---------------------------------------|---------------------------------------------------------------|
| all kinds of record share one history | stores an image under a metric's key as `KEY (image)`, and    |
|                                       | likewise for `text`, `media`, `table` and `histogram`         |
| a table cannot gain a column, and     | goes on in a table `KEY-from-row-N`, as it also does after an |
| shows 100 parts and 200,000 rows      | offline resume                                                |
| requests per minute, by plan          | leaves it to the SDK, which uploads every 15 s and waits      |
| an alert's title has 63 characters    | cuts the title, and turns off the dropping of repeated ones   |
| a deleted run's id is never reused    | continues as `ID-2`                                           |
| a run's only tag cannot be removed    | replaces it by `findings-resolved`                            |

| A name of a          | Is renamed beyond           | And if it is or has                             |
|----------------------|-----------------------------|-------------------------------------------------|
| metric               | 1,024 characters            | `step`, `_*` or `ranktrack/*`                   |
| param                | 1,024                       | `-*`, `*-` or `_wandb*`                         |
| image, media or text | 150 bytes                   | as for a metric, or what no file name can have  |
| table                | 82 bytes, less the run id's | as for an image, or `*-from-row-N`              |
| artifact; run id     | 128; 64                     | any but ASCII letters, digits and `_.-`         |
| project              | 128                         | a slash, a backslash or any of `#?%:`           |
| run or group; tag    | 128; 64                     |                                                 |

Every two minutes, uploads pause until the server shows all that was sent: for up to 32 s, or 128 s if it
lags. After a crash, all since that confirmation appears twice, except table rows. Offline it is the last few
seconds, or more with wandb 0.28. While the server is unreachable, the SDK queues on disk and keeps trying.

An interrupted `ranktrack sync` leaves the run marked as preempted until the next. Two trackers must not have
one W&B run open at once. With wandb 0.28.0, but not 0.28.2, a resume overwrites the start of the Logs tab.

The SDK hands everything to its helper process, wandb-core, and confirms nothing before `finish`. The parts of
the code are:

- `_settings`: the arguments of `wandb.init`, and the names that W&B accepts.
- `_labels`: tags, notes, alerts and x axes.
- `_media`: artifacts, images and other media, and tables.
- `_confirmation`: finds out whether what was written is safe.
- `_private_api`: every use of the SDK's private API.
"""

from __future__ import annotations

import contextlib
import json
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ranktrack._model.records import (
    Annotation,
    Artifact,
    Console,
    Distribution,
    Image,
    Input,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Provenance,
    Record,
    Reference,
    Rows,
    RunInfo,
    Status,
    Text,
    TrackerError,
)
from ranktrack.backends._conversions import FindingTracker, histogram_scalars, lineage_texts
from ranktrack.backends._names import AdaptedNames, NameRule, shorten
from ranktrack.backends._sdk import EXPLAINED, LONGEST_ERROR, WANDB, OpensInBackground
from ranktrack.backends._tables import TableBuffer
from ranktrack.backends.wandb._confirmation import Confirmation
from ranktrack.backends.wandb._labels import ResumeState, WandbAxes, WandbLabels
from ranktrack.backends.wandb._media import IncrementalTables, WandbArtifacts, WandbMedia
from ranktrack.backends.wandb._private_api import (
    gave_up,
    has_credentials,
    helper_died,
    log_rows,
    remove_params,
    start,
    stored_summary,
)
from ranktrack.backends.wandb._settings import KEY, STEP, HistoryKeys, arguments, outside_id

__all__ = ["WandbBackend"]

_PARAM = NameRule("param", 1024, reserved=r"^-|-$|^_wandb|^wandb_version$")
_ONLINE_MODES = "online", "run", "shared"
_KIND_NAMES = {Image: "image", Media: "media", Rows: "table", Distribution: "histogram"}
_CLAIMED_BY = "_ranktrack_claimed_by"
"""The summary's entry that names the run which has used a run id from outside."""
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255, "running": 1}
"""W&B takes a run's state from its exit code. A run that is left running is also marked as preempted."""
_MOST_IDS = 19
"""How many ids are tried for a run that keeps being deleted. Each may cost a request."""


class WandbBackend(OpensInBackground):
    """Delivers a run to one W&B run. After `open`, `run` is the SDK's object.

    The uploader's thread calls it. Online, the uploader's file thread calls `write` too.
    """

    url: str | None = None
    is_new_run = False
    files_in_parallel = False

    def destination(self, info: RunInfo) -> str:
        init, settings = arguments(info)
        address = Path(init["dir"]).absolute() if init["mode"] in ("offline", "dryrun") else settings.base_url
        return f"{init['mode']} {address} {init['entity']} {init['project']} {init['id']}"

    def has_run(self, info: RunInfo) -> bool:
        init, settings = arguments(info)
        if init["mode"] not in _ONLINE_MODES:
            return True
        _require_key(settings)
        return (
            stored_summary(settings, init["entity"], init["project"], _id_and_successors(init["id"]))
            is not None
        )

    def offered_id(self, info: RunInfo) -> str | None:
        return outside_id(info)

    def claimant(self, info: RunInfo) -> str | None:
        init, settings = arguments(info)
        if init["mode"] not in _ONLINE_MODES or not outside_id(info):
            return None
        _require_key(settings)
        summary = stored_summary(settings, init["entity"], init["project"], [init["id"]])
        return summary.get(_CLAIMED_BY) if summary else None

    def open(self, info: RunInfo) -> None:
        init, settings = arguments(info)
        self._online = init["mode"] in _ONLINE_MODES
        self._server = settings.base_url
        self._warn = info.warn
        with self._explained():
            if self._online:
                _require_key(settings)
            self.run: Any = _start_undeleted(init)
            self.run.define_metric("*", step_metric=STEP, step_sync=False)
        self.is_new_run = self._online and not self.run.resumed
        self.files_in_parallel = self._online
        self._keys = HistoryKeys(KEY, info.warn)
        self._params = AdaptedNames(_PARAM, info.warn)
        self._artifacts = WandbArtifacts(self.run, info.warn, online=self._online)
        self._findings = FindingTracker()
        self._media = WandbMedia(self.run, self._artifacts, info.warn)
        self._tables = TableBuffer(
            IncrementalTables(self.run, self._artifacts, info.warn, online=self._online), info.warn
        )
        self._confirmation = Confirmation(self.run, settings if self._online else None, info.warn)
        if self.run.disabled:
            info.warn("W&B is disabled by its own settings, so nothing is sent")
        else:
            with self._explained():
                state = ResumeState(self.run, online=self._online)
                self._labels = WandbLabels(self.run, state, info.warn)
                for tag in info.removed_tags:
                    self._labels.remove_tag(tag)
                if outside_id(info):
                    self.run.summary[_CLAIMED_BY] = info.id
                self._axes = WandbAxes(self.run, state, self._keys)
            folder = shlex.quote(self.run.settings.sync_dir)
            self.url = self.run.url if self._online else f"wandb sync {folder}"
        self._has_opened = True

    def write(self, records: Sequence[Record]) -> None:
        if self.run.disabled:
            return
        with self._explained(), self._confirmation.writing():
            self._log_points([record for record in records if isinstance(record, Point)])
            for record in records:
                if not isinstance(record, Point):
                    self._write_one(record)

    def flush(self) -> bool:
        """Sends the rows and media that are due, and returns whether all that was written is confirmed."""
        # Rows wait, since each increment counts against a table's limit. They go before the server is asked,
        # or its answer could confirm nothing.
        if self._tables.is_due or (self._online and self._confirmation.is_due):
            self._send_waiting()
        elif self._media.is_due:
            with self._explained(), self._confirmation.writing():
                self._media.flush()
        if self._confirmation.is_due:
            self._check_uploading(ended=False)
            with self._explained():
                self._confirmation.wait()
        return self._confirmation.is_confirmed and self._tables.is_empty and self._media.is_empty

    def hurry(self) -> None:
        self._confirmation.hurry()
        if self._confirmation.is_due or not self._online:
            self._send_waiting()

    def close(self, status: Status) -> None:
        self._send_waiting()
        try:
            with self._explained(), self._confirmation.finishing():
                if status == "running":
                    self.run.mark_preempting()
                self.run.finish(_EXIT_CODES.get(status, 1))
        except Exception as error:  # A second `finish` would succeed without doing anything.
            raise BrokenPipeError(str(error)) from error
        self._check_uploading(ended=True)
        self._tables.require_stored()

    def _send_waiting(self) -> None:
        """Sends the media and the rows that are held back."""
        if not (self._tables.is_empty and self._media.is_empty):
            with self._tables.kept_if_refused(), self._explained(), self._confirmation.writing():
                self._media.flush()
                self._tables.flush()

    def _log_points(self, points: list[Point]) -> None:
        if points:
            log_rows(self.run, self._axes.rows(points), STEP)

    def _apart_from_metrics(self, key: str, kind: str) -> str:
        """Returns the key, with its kind added if a metric has the same key.

        All kinds share one history, and anything else under a metric's key would replace the metric's
        summary.
        """
        return f"{key} ({kind})" if self._axes.is_metric(key) else key

    def _write_one(self, record: Record) -> None:
        if isinstance(record, Image | Media | Rows | Distribution):
            record = replace(record, key=self._apart_from_metrics(record.key, _KIND_NAMES[type(record)]))
        match record:
            case Params():
                self._log_params(record)
            case Provenance():
                self.run.summary.update({f"ranktrack/{key}": value for key, value in record.values.items()})
            case Console():
                self.run.write_logs(record.text)
            case Artifact() | Reference():
                self._artifacts.add(record)
            case Input():
                self._write_one(Provenance(values=lineage_texts(record), time=record.time))
            case Image() | Media():
                self._media.add(record)
            case Text():
                self._labels.alert(record)
                self._media.add_text(replace(record, name=self._apart_from_metrics(record.name, "text")))
            case Rows():
                self._tables.add(record)
            case Distribution():
                self._media.add_histogram(record, self._keys[record.key])
                self._log_points(histogram_scalars(record, is_drawn=True))
            case MetricDefinition():
                self._axes.define(record)
            case Annotation():
                self._labels.annotate(record)
                self.run.summary.update({self._keys[key]: _storable(x) for key, x in record.summary.items()})
            case Notice():
                self._labels.alert(record)
                self._labels.set_tag(*self._findings.tag(record))
                self._media.add_text(self._findings.text(record))

    def _log_params(self, record: Params) -> None:
        dropped = [self._params[key] for key in record.dropped]
        if dropped:
            remove_params(self.run, dropped)
            self._confirmation.forget_config(dropped)
        config = self.run.config
        values = {self._params[key]: _storable(value) for key, value in record.values.items()}
        config.update(values, allow_val_change=True)
        locked = [key for key, value in values.items() if config[key] != value]
        if locked:
            self._warn(f"the sweep locks {locked[0]!r}, so the logged value is in '{locked[0]} (logged)'")
            for key in locked:
                values[f"{key} (logged)"] = values.pop(key)
            config.update(values, allow_val_change=True)
        self._confirmation.expect_config(values)

    def _check_uploading(self, *, ended: bool) -> None:
        """Raises if the helper process has stopped uploading, so that the uploader opens the run again."""
        if self._online and gave_up(self.run, ended=ended):
            self.run.finish(1)
            raise BrokenPipeError(f"W&B at {self._server} refused the run's data. Check WANDB_API_KEY.")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns the SDK's errors into those that tell the uploader what to do.

        Only a refusal of the data itself may leave as an error that makes the uploader skip it.
        """
        import wandb

        try:
            with WANDB.blamed():
                yield
        except EXPLAINED:
            raise
        except Exception as error:
            text = shorten(str(error) or type(error).__name__, LONGEST_ERROR)
            if helper_died(error):
                with contextlib.suppress(Exception, SystemExit):
                    wandb.teardown(1)  # Otherwise the next `init` would use the dead helper.
                raise BrokenPipeError(f"W&B's helper process stopped: {text}") from error
            if not self._online:
                raise
            cure = "Check the network, WANDB_API_KEY and WANDB_ENTITY"
            raise ConnectionError(f"W&B at {self._server} failed: {text}. {cure}.") from error


def _require_key(settings: Any) -> None:
    if not (settings.api_key or has_credentials(settings.base_url)):
        raise TrackerError("W&B has no API key: set WANDB_API_KEY, or run `wandb login`")


def _id_and_successors(first: str) -> list[str]:
    """Returns `<id>`, `<id>-2`, `<id>-3` and so on, since W&B never gives out a deleted run's id again."""
    return [first, *(f"{first}-{number}" for number in range(2, _MOST_IDS + 1))]


def _start_undeleted(init: dict[str, Any]) -> Any:
    """Starts the run under the first of its ids that has not been deleted."""
    import wandb

    for run_id in _id_and_successors(init["id"]):
        try:
            return start(init | {"id": run_id})
        except wandb.Error as error:
            if "previously created and deleted" not in str(error):
                raise
    raise TrackerError(f"W&B's run {init['id']!r} was deleted too often: give another `id` in `options`")


def _storable(value: Any) -> Any:
    """Returns a value that W&B stores as it is.

    W&B would store NaN as null, and download what a "wandb-artifact://" string names.
    """
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return json.dumps(value) if isinstance(value, str) and value.startswith("wandb-artifact://") else value
