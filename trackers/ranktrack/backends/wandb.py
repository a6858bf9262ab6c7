"""Weights & Biases, online or as offline run folders."""

from __future__ import annotations

import contextlib
import html
import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ranktrack._model.records import (
    Artifact,
    Console,
    Image,
    Params,
    Point,
    Provenance,
    Record,
    RunInfo,
    Status,
    Text,
    TrackerError,
)
from ranktrack.backends._names import NOT_A_PATH, Names, Rule, shorten
from ranktrack.backends._points import rows
from ranktrack.backends._sdk import EXPLAINED, WANDB
from ranktrack.backends._wandb_confirm import Confirmation
from ranktrack.backends._wandb_sdk import gave_up, has_credentials, helper_died, log_rows, start
from ranktrack.backends._wandb_settings import arguments

__all__ = ["WandbBackend"]

_STEP = "step"
"""W&B drops a row whose own step goes back, so ours is a value in the row, and the x-axis."""
_OURS = rf"^_|^{_STEP}$|^ranktrack/"
_KEY = Rule("key", 1024, reserved=_OURS)
_MEDIA = Rule("media key", 150, r'[\\<>:"|?*]', f"{NOT_A_PATH}|{_OURS}", file=True)
_PARAM = Rule("param", 1024, reserved=r"^-|-$|^_wandb|^wandb_version$")
_ARTIFACT = Rule("artifact", 128, r"[^A-Za-z0-9_.-]", file=True)

_OUTAGE = r"\b(401|408|429|5\d\d)\b|giving up|connection|timed? ?out|deadline|no such host|EOF"


class _HistoryKeys(Names):
    """W&B does not show keys under `system/`, so they move below a prefix that no other key can have."""

    def __missing__(self, name: str) -> str:
        adapted = super().__missing__(name)
        self[name] = f"ranktrack/{adapted}" if adapted.startswith("system/") else adapted
        return self[name]


class WandbBackend:
    """After `open`, `run` is the SDK's object."""

    url: str | None = None
    is_new_run = files_in_parallel = False

    def destination(self, info: RunInfo) -> str:
        init, settings = arguments(info)
        place = Path(init["dir"]).absolute() if init["mode"] in ("offline", "dryrun") else settings.base_url
        return f"{init['mode']} {place} {init['entity']} {init['project']} {init['id']}"

    def open(self, info: RunInfo) -> None:
        init, settings = arguments(info)
        self._online = init["mode"] in ("online", "run", "shared")
        self._server, self._warn = settings.base_url, info.warn
        with self._explained():
            if self._online and not (settings.api_key or has_credentials(self._server)):
                raise TrackerError("W&B has no API key: set WANDB_API_KEY, or run `wandb login`")
            self.run: Any = _start_undeleted(init)
            self.run.define_metric("*", step_metric=_STEP, step_sync=False)
        self.is_new_run, self.files_in_parallel = self._online and not self.run.resumed, self._online
        self._keys, self._media = _HistoryKeys(_KEY, info.warn), _HistoryKeys(_MEDIA, info.warn)
        self._params, self._artifacts = Names(_PARAM, info.warn), Names(_ARTIFACT, info.warn)
        self._refusals: Counter[Artifact] = Counter()
        self._confirmation = Confirmation(self.run, settings if self._online else None, info.warn)
        if self.run.disabled:
            info.warn("W&B is disabled by its own settings, so nothing is sent")
        else:
            folder = shlex.quote(self.run.settings.sync_dir)
            self.url = self.run.url if self._online else f"wandb sync {folder}"

    def write(self, records: Sequence[Record]) -> None:
        if self.run.disabled:
            return
        with self._explained(), self._confirmation.writing():
            log_rows(self.run, rows((r for r in records if isinstance(r, Point)), self._keys), _STEP)
            for record in records:
                if not isinstance(record, Point):
                    self._write_one(record)

    def flush(self) -> bool:
        if self._confirmation.is_due:
            self._check_uploading(ended=False)
            with self._explained():
                self._confirmation.wait()
        return self._confirmation.is_complete

    def close(self, status: Status) -> None:
        try:
            with self._explained(), self._confirmation.finishing():
                if status == "running":
                    self.run.mark_preempting()
                self.run.finish({"finished": 0, "killed": 255}.get(status, 1))
        except Exception as error:  # a second `finish` would succeed without doing anything
            raise BrokenPipeError(str(error)) from error
        self._check_uploading(ended=True)

    def _write_one(self, record: Record) -> None:
        import wandb

        match record:
            case Params():
                self._log_params(record)
            case Provenance():
                self.run.summary.update({f"ranktrack/{key}": value for key, value in record.values.items()})
            case Console():
                self.run.write_logs(record.text)
            case Artifact():
                self._log_artifact(record)
            case Image():
                image = wandb.Image(str(record.path))
                self.run.log({self._media[record.key]: image, _STEP: record.step, "_timestamp": record.time})
            case Text():
                page = wandb.Html(f"<pre>{html.escape(record.text)}</pre>", inject=False)
                self.run.log({self._media[record.name]: page, "_timestamp": record.time})

    def _log_params(self, record: Params) -> None:
        config = self.run.config
        values = {self._params[key]: _storable(value) for key, value in record.values.items()}
        config.update(values, allow_val_change=True)
        if locked := [key for key, value in values.items() if config[key] != value]:
            self._warn(f"the sweep locks {locked[0]!r}, so the logged value is in '{locked[0]} (logged)'")
            values |= {f"{key} (logged)": values.pop(key) for key in locked}
            config.update(values, allow_val_change=True)
        self._confirmation.expect_config(values)

    def _log_artifact(self, record: Artifact) -> None:
        import wandb

        # W&B shares artifact names across a project. The prefix is the one that it uses itself.
        name = self._artifacts[f"run-{self.run.id}-{record.name}"]
        artifact = wandb.Artifact(name, "artifact", metadata={"name": record.name})
        # Online it is uploaded before this returns, so the SDK needs no copy of its own.
        how: dict[str, Any] = {"policy": "immutable", "skip_cache": True} if self._online else {}
        if record.path.is_dir():
            artifact.add_dir(str(record.path), **how)
        else:
            artifact.add_file(str(record.path), Path(record.name).name, **how)
        try:
            self.run.log_artifact(artifact)
            if self._online:
                artifact.wait()
        except Exception as error:
            # The SDK gives only a text. What does not read like an outage gets three tries.
            if not (helper_died(error) or re.search(_OUTAGE, str(error), re.IGNORECASE)):
                self._refusals[record] += 1
                if self._refusals[record] >= 3:
                    raise TrackerError(f"W&B refused it: {shorten(str(error), 400)}") from error
            raise

    def _check_uploading(self, *, ended: bool) -> None:
        if self._online and gave_up(self.run, ended=ended):
            self.run.finish(1)
            raise BrokenPipeError(f"W&B at {self._server} refused the run's data. Check WANDB_API_KEY.")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Only a refusal of the data itself may leave as an error that makes the uploader skip it."""
        import wandb

        try:
            with WANDB.blamed():
                yield
        except EXPLAINED:
            raise
        except Exception as error:
            text = shorten(str(error) or type(error).__name__, 400)
            if helper_died(error):
                with contextlib.suppress(Exception, SystemExit):
                    wandb.teardown(1)  # or the next `init` would use the dead one
                raise BrokenPipeError(f"W&B's helper process stopped: {text}") from error
            if not self._online:
                raise
            cure = "Check the network, WANDB_API_KEY and WANDB_ENTITY"
            raise ConnectionError(f"W&B at {self._server} failed: {text}. {cure}.") from error


def _start_undeleted(init: dict[str, Any]) -> Any:
    """W&B never gives out the id of a deleted run again, so its successors are `<id>-2`, `<id>-3`, ..."""
    import wandb

    for run_id in (init["id"], *(f"{init['id']}-{number}" for number in range(2, 20))):
        try:
            return start(init | {"id": run_id})
        except wandb.Error as error:
            if "previously created and deleted" not in str(error):
                raise
    raise TrackerError(f"W&B's run {init['id']!r} was deleted too often: give another `id` in `options`")


def _storable(value: Any) -> Any:
    """W&B stores NaN as null, and would download what a "wandb-artifact://" string names."""
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return json.dumps(value) if isinstance(value, str) and value.startswith("wandb-artifact://") else value
