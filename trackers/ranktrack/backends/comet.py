"""Comet, online or as offline archives."""

from __future__ import annotations

import contextlib
import itertools
import os
import shlex
import tempfile
import time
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
from ranktrack._model.refusals import KindRefused, Throttled
from ranktrack.backends._comet_sdk import Archive, Server, end, resolve
from ranktrack.backends._names import NOT_A_PATH, Names, Rule, digest, shorten
from ranktrack.backends._progress import Progress, files_in
from ranktrack.backends._sdk import COMET, EXPLAINED

__all__ = ["CometBackend"]

_KEY = Rule("key", 100, reserved=r"^~")
_NAME = Rule("name", 100)
_FILE = Rule("artifact", 250, reserved=f"{NOT_A_PATH}|^~", file=True)

_BATCH = 1000
_POINTS_PER_MINUTE, _TEXT_SAMPLES = 12_000, 500
"""The limits that Comet documents, per experiment."""
_ARCHIVE_POINTS = 15_000
"""Per key. `comet upload` keeps only a sample of what one archive holds beyond that."""
_ARCHIVE_SECONDS, _ARCHIVE_ARTIFACTS = 1800, 20
"""When an offline archive is closed. Until then nothing in it is safe, and superseded artifacts stay."""

_VARIABLES = {
    "COMET_DISABLE_AUTO_LOGGING": "1",
    # The uploader tries again by itself, and tells the user.
    "COMET_HTTP_SESSION_RETRY_TOTAL": "0",
    "COMET_GET_OR_ADD_EXPERIMENT_RETRY_TOTAL": "0",
}
_START_OPTIONS = ("api_key", "workspace", "project_name", "experiment_key", "mode", "online")
_OFF = ("log_code", "log_graph", "log_env_details", "log_git_metadata", "log_git_patch", "parse_args")
_OFF_TOO = ("auto_output_logging", "auto_param_logging", "auto_metric_logging", "auto_log_co2")


class CometBackend:
    """After `open`, `experiment` is the SDK's object. Offline, each archive has a new one."""

    url: str | None = None
    is_new_run = files_in_parallel = _has_created = False
    points_per_write = _BATCH
    points_per_minute: int | None = None

    def destination(self, info: RunInfo) -> str:
        start, config, place = _settings(info)
        return "disabled" if config.disabled else f"{place} {start['experiment_key']}"

    def open(self, info: RunInfo) -> None:
        self._start, self._config, self._place = _settings(info)
        self._info, self._online = info, self._start["online"]
        self._keys, self._files = Names(_KEY, info.warn), Names(_FILE, info.warn)
        self._sink: Server | Archive | None = None
        self._sent: dict[int, Record] = {}
        self._progress = Progress()
        self._texts: int | None = None
        self._counts: Counter[str] = Counter()
        self._deadline, self._artifacts = float("inf"), 0
        if self._config.disabled:
            info.warn("Comet is disabled by its own settings, so nothing is sent")
            return
        if self._online and not self._start["api_key"]:
            raise TrackerError("Comet has no API key: set COMET_API_KEY, or run `comet login`")
        if not self._online:
            Path(self._place).mkdir(parents=True, exist_ok=True)
        with self._explained():
            self._connect()
        # An earlier try may have created the experiment and then failed.
        self.is_new_run, self._has_created = self._has_created, False
        self.files_in_parallel = self._online
        self.points_per_minute = _POINTS_PER_MINUTE if self._online else None
        archives = shlex.quote(f"{self._place}/{self._start['experiment_key']}")
        self.url = self.experiment.url if self._online else f"comet upload {archives}-*.zip"

    def write(self, records: Sequence[Record]) -> None:
        if self._config.disabled:
            return
        # Comet would show twice what a failed call had already sent.
        unsent = [record for record in records if id(record) not in self._sent]
        with self._explained():
            for _, group in itertools.groupby(unsent, lambda r: (type(r), getattr(r, "stream", None))):
                while batch := list(itertools.islice(group, _BATCH)):
                    self._send(batch)
                    self._sent.update((id(record), record) for record in batch)
        for record in records:
            self._sent.pop(id(record), None)

    def flush(self) -> bool:
        nearly_full = max(self._counts.values(), default=0) > _ARCHIVE_POINTS * 2 / 3
        if self._online or not self._sink:
            return True
        if nearly_full or self._artifacts >= _ARCHIVE_ARTIFACTS or time.monotonic() > self._deadline:
            self._end_archive()
        return not self._sink

    def close(self, status: Status) -> None:
        if not self._config.disabled:
            with self._explained():
                (self._sink or self._connect()).close(status)

    def _connect(self) -> Server | Archive:
        import comet_ml

        self.experiment: Any = comet_ml.start(**self._start, experiment_config=self._config)
        self._has_created |= self._online and not isinstance(self.experiment, comet_ml.ExistingExperiment)
        try:
            if not self.experiment.alive:
                raise ConnectionError("the experiment could not be started")
            sink = Server(self.experiment) if self._online else Archive(self.experiment)
            if name := self._config.name:
                sink.other("Name", name)
            if tags := self._config.tags:
                sink.tags(tags)
        except Exception:
            end(self.experiment)
            raise
        self._sink, self._deadline = sink, time.monotonic() + _ARCHIVE_SECONDS
        return sink

    def _send(self, batch: list[Any]) -> None:
        if not self._online and isinstance(batch[0], Point):
            self._make_room(Counter(point.key for point in batch))
        sink = self._sink or self._connect()
        if isinstance(batch[0], Point):
            sink.points(batch, self._keys)
        elif isinstance(batch[0], Console):
            sink.console(batch)
        else:
            for record in batch:
                self._send_one(sink, record)

    def _send_one(self, sink: Server | Archive, record: Record) -> None:
        match record:
            case Params():
                sink.params({self._keys[key]: value for key, value in record.values.items()}, record.time)
            case Provenance():
                for key, value in self._progress.remaining(record.time, list(record.values.items())):
                    sink.other(_KEY.adapt(f"ranktrack.{key}"), shorten(value, 1000))
            case Artifact():
                self._artifacts += 1
                for file in self._progress.remaining(record, files_in(record.path)):
                    sink.file(file, self._files[str(record.name / file.relative_to(record.path))])
            case Image():
                sink.image(record.path, self._keys[record.key], record.step)
            case Text():
                self._send_text(sink, record)

    def _send_text(self, sink: Server | Archive, record: Text) -> None:
        if self._texts is None:
            self._texts = sink.count_texts()
        if self._texts < _TEXT_SAMPLES:
            sink.text(record.text, self._keys[record.name])
            self._texts += 1
            return
        self._info.warn(f"Comet keeps {_TEXT_SAMPLES} texts, so later ones are assets in ranktrack-texts/")
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, "text")).write_text(record.text, "utf-8")
            sink.file(file, self._files[f"ranktrack-texts/{record.name}.txt"])

    def _make_room(self, counts: Counter[str]) -> None:
        if any(self._counts[key] + count > _ARCHIVE_POINTS for key, count in counts.items()):
            self._end_archive()
            self._connect()
            self._deadline = 0  # the saved position lags behind that archive until this one ends too
        self._counts.update(counts)

    def _end_archive(self) -> None:
        if self._sink:
            self._sink.close("running")
        self._sink, self._counts, self._artifacts = None, Counter(), 0

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Only a refusal of the data itself may leave as an error that makes the uploader skip it."""
        try:
            with COMET.blamed():
                yield
        except EXPLAINED:
            raise
        except Exception as error:
            if not self._online:
                if isinstance(error, OSError):  # the archive may end in half a line
                    raise BrokenPipeError(f"Comet could not write its offline archive: {error}") from error
                raise
            text = shorten(str(error) or type(error).__name__, 400)
            response: Any = getattr(error, "response", None)
            status = getattr(response, "status_code", None)
            if status == 429:
                seconds = float(response.headers.get("Retry-After-Custom") or 60)  # the SDK's own default
                raise Throttled("Comet's rate limit is reached", seconds) from error
            if status in (402, 507) or (status in (400, 403) and "quota" in text.lower()):
                raise KindRefused(f"Comet takes no more of them: {text}") from error
            if status in (400, 413, 422) and "api key" not in text.lower():
                raise TrackerError(f"Comet refused it: {text}") from error
            cure = "Check the network, COMET_API_KEY and COMET_WORKSPACE"
            raise ConnectionError(f"Comet at {self._place} failed: {text}. {cure}.") from error


def _settings(info: RunInfo) -> tuple[dict[str, Any], Any, str]:
    """The arguments of `comet_ml.start`, its `ExperimentConfig`, and the server or offline folder."""
    for variable, value in _VARIABLES.items():
        os.environ.setdefault(variable, value)
    COMET.require()
    import comet_ml

    given = {key: value for key, value in info.options.items() if key in _START_OPTIONS}
    if info.project:
        given["project_name"] = Names(_NAME, info.warn)[info.project]
    with COMET.blamed():
        chosen, server = resolve(given)
    # Keys are unique across all of Comet, where a run id such as "baseline" is not.
    key = chosen.experiment_key or digest(repr((chosen.workspace, chosen.project, info.id)), 32)
    start = given | {"api_key": chosen.api_key, "online": chosen.online, "experiment_key": key}
    start["mode"] = "get" if chosen.mode == "get" else "get_or_create"  # "create" could not be continued

    options: dict[str, Any] = dict.fromkeys(_OFF + _OFF_TOO, False) | {"display_summary_level": 0}
    options |= {key: value for key, value in info.options.items() if key not in _START_OPTIONS}
    with COMET.blamed():
        config = comet_ml.ExperimentConfig(**options)
    config.name = shorten(info.name, 1000) if info.name else config.name
    tags = Names(_NAME, info.warn)
    config.tags = [*(config.tags or []), *(tags[tag] for tag in info.tags)]
    if chosen.online:
        return start, config, server
    config.offline_directory = str(Path(config.offline_directory or ".cometml-runs").expanduser().absolute())
    return start, config, config.offline_directory
