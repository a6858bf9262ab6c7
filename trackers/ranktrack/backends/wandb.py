"""Weights & Biases, online or as offline run folders."""

from __future__ import annotations

import contextlib
import functools
import html
import json
import math
import re
import shlex
import time
import uuid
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
from ranktrack.backends._versions import version_blamed
from ranktrack.backends._wandb_sdk import (
    busy,
    gave_up,
    has_credentials,
    helper_died,
    log_rows,
    on_disk,
    start,
)
from ranktrack.backends._wandb_settings import arguments

__all__ = ["WandbBackend"]

_STEP = "step"
"""W&B drops a row whose own step goes back, so ours is a value in the row, and the x-axis."""
_OURS = rf"^_|^{_STEP}$|^ranktrack/"
_KEY = Rule("key", 1024, reserved=_OURS)
_MEDIA = Rule("media key", 150, r'[\\<>:"|?*]', f"{NOT_A_PATH}|{_OURS}", file=True)
_PARAM = Rule("param", 1024, reserved=r"^-|-$|^_wandb|^wandb_version$")
_ARTIFACT = Rule("artifact", 128, r"[^A-Za-z0-9_.-]", file=True)

_CONFIRM_EVERY, _CONFIRM_WAIT = 60.0, 10.0
"""Seconds. Online, confirming means waiting for the SDK's next upload and then asking the server."""

_OUTAGE = r"\b(401|408|429|5\d\d)\b|giving up|connection|timed? ?out|deadline|no such host|EOF"


class WandbBackend:
    """After `open`, `run` is the SDK's object."""

    url: str | None = None

    def destination(self, info: RunInfo) -> str:
        init, settings = arguments(info)
        place = Path(init["dir"]).absolute() if init["mode"] in ("offline", "dryrun") else settings.base_url
        return f"{init['mode']} {place} {init['entity']} {init['project']} {init['id']}"

    def open(self, info: RunInfo) -> None:
        init, settings = arguments(info)
        self._online = init["mode"] in ("online", "run", "shared")
        self._server, self._api_key, self._warn = settings.base_url, settings.api_key, info.warn
        with self._explained():
            if self._online and not (settings.api_key or has_credentials(self._server)):
                raise TrackerError("W&B has no API key: set WANDB_API_KEY, or run `wandb login`")
            self.run: Any = start(init)
            self.run.define_metric("*", step_metric=_STEP, step_sync=False)
        self._keys, self._media, self._params = (Names(rule, info.warn) for rule in (_KEY, _MEDIA, _PARAM))
        self._config: dict[str, Any] = {}
        self._refusals: Counter[Artifact] = Counter()
        self._unconfirmed, self._next_check = False, time.monotonic() + _CONFIRM_EVERY
        if self.run.disabled:
            info.warn("W&B is disabled by its own settings, so nothing is sent")
        else:
            folder = shlex.quote(self.run.settings.sync_dir)
            self.url = self.run.url if self._online else f"wandb sync {folder}"

    def write(self, records: Sequence[Record]) -> None:
        if self.run.disabled:
            return
        self._unconfirmed = True
        with self._explained(), version_blamed("wandb==0.32.*"):
            log_rows(self.run, rows((r for r in records if isinstance(r, Point)), self._keys), _STEP)
            for record in records:
                if not isinstance(record, Point):
                    self._write_one(record)

    def flush(self) -> bool:
        """The SDK confirms nothing before `finish`, so send a mark and look for it where the data goes."""
        if self._unconfirmed and not (self._online and time.monotonic() < self._next_check):
            self._check_uploading(ended=False)
            with self._explained():
                mark = self.run.summary["_ranktrack"] = uuid.uuid4().hex
                arrived = self._on_server if self._online else functools.partial(on_disk, self.run)
                deadline = time.monotonic() + _CONFIRM_WAIT
                while not (confirmed := arrived(mark)) and time.monotonic() < deadline:
                    time.sleep(2 if self._online else 0.05)
            self._unconfirmed, self._next_check = not confirmed, time.monotonic() + _CONFIRM_EVERY
        return not self._unconfirmed

    def close(self, status: Status) -> None:
        try:
            with self._explained():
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
                values = {self._params[key]: _storable(value) for key, value in record.values.items()}
                self.run.config.update(values, allow_val_change=True)
                self._config.update(values)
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

    def _log_artifact(self, record: Artifact) -> None:
        import wandb

        # W&B shares artifact names across a project. The prefix is the one that it uses itself.
        name = Names(_ARTIFACT, self._warn)[f"run-{self.run.id}-{record.name}"]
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

    def _on_server(self, mark: str) -> bool:
        import wandb

        try:
            stored = wandb.Api({"base_url": self._server}, 5, self._api_key).run(self.run.path)
            return (
                stored.summary_metrics.get("_ranktrack") == mark
                and stored.lastHistoryStep >= self.run.step - 1
                and all(stored.config.get(key) == value for key, value in self._config.items())
                and not busy(self.run)
            )
        except Exception:  # uploads may well work, and the SDK queues them on disk if they do not
            self._warn(f"W&B at {self._server} does not confirm what it has received; still trying")
            return False

    def _check_uploading(self, *, ended: bool) -> None:
        if self._online and gave_up(self.run, ended=ended):
            self.run.finish(1)
            raise BrokenPipeError(f"W&B at {self._server} refused the run's data. Check WANDB_API_KEY.")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Only a refusal of the data itself may leave as an error that makes the uploader skip it."""
        import wandb

        try:
            yield
        except (TrackerError, TypeError):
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


def _storable(value: Any) -> Any:
    """W&B stores NaN as null, and would download what a "wandb-artifact://" string names."""
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return json.dumps(value) if isinstance(value, str) and value.startswith("wandb-artifact://") else value
