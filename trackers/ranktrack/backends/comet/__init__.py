"""Comet, online or as offline archives."""

from __future__ import annotations

import contextlib
import itertools
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ranktrack._model.backend import KindRefused, Throttled
from ranktrack._model.records import (
    Annotation,
    Artifact,
    Console,
    Distribution,
    Image,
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
from ranktrack.backends._conversions import (
    FindingTracker,
    axis_texts,
    histogram_scalars,
    retagged,
    summary_points,
    summary_texts,
)
from ranktrack.backends._files import UploadProgress
from ranktrack.backends._names import AdaptedNames, NameRule, shorten
from ranktrack.backends._sdk import COMET, EXPLAINED, OpensInBackground
from ranktrack.backends._tables import TableBuffer
from ranktrack.backends.comet._assets import CometAssets
from ranktrack.backends.comet._private_api import CometArchive, CometServer, end
from ranktrack.backends.comet._settings import NAME, outside_id, settings

__all__ = ["CometBackend"]

_KEY = NameRule("key", 100, reserved=r"^~")
_CLAIMANT = "ranktrack.claimed_by"
_DROPPED = "(removed)"
"""Stands for a param that the run no longer has, since an offline archive cannot delete one."""

_BATCH = 1000
_PARALLEL_UPLOADS = 8
_POINTS_PER_MINUTE = 12_000
"""The limit that Comet documents, per experiment."""
_ARCHIVE_POINTS = 15_000
"""Per key. `comet upload` keeps only a sample of what one archive holds beyond that."""
_ARCHIVE_SECONDS = 1800
_ARCHIVE_ARTIFACTS = 20
"""When an offline archive is closed. Until then nothing in it is safe, and superseded artifacts stay."""


class CometBackend(OpensInBackground):
    """After `open`, `experiment` is the SDK's object. Offline, each archive has a new one."""

    url: str | None = None
    is_new_run = files_in_parallel = _has_created = False
    points_per_write = _BATCH
    histograms_per_write = 100
    takes_axes_as_steps = True
    points_per_minute: int | None = None

    def destination(self, info: RunInfo) -> str:
        start, config, place = settings(info)
        return "disabled" if config.disabled else f"{place} {start['experiment_key']}"

    def has_run(self, info: RunInfo) -> bool:
        start, config, _ = settings(info)
        if config.disabled or not start["online"]:
            return True
        return _stored_experiment(start) is not None

    def offered_id(self, info: RunInfo) -> str | None:
        return outside_id(info)

    def claimant(self, info: RunInfo) -> str | None:
        start, config, _ = settings(info)
        if config.disabled or not (start["online"] and start["api_key"] and outside_id(info)):
            return None
        experiment = _stored_experiment(start)
        values: list[str] = experiment.get_others_summary(_CLAIMANT) if experiment else []
        return values[0] if values else None

    def open(self, info: RunInfo) -> None:
        self._start, self._config, self._place = settings(info)
        self._online = self._start["online"]
        self._keys, self._tags = AdaptedNames(_KEY, info.warn), AdaptedNames(NAME, info.warn)
        self._assets = CometAssets(self._open_sink, self._keys, info.warn)
        self._tables, self._findings = TableBuffer(self._assets, info.warn), FindingTracker()
        self._finding_tags: list[str] = []
        self._summary_time = 0.0
        self._sink: CometServer | CometArchive | None = None
        self._sent: dict[int, Record] = {}
        self._progress = UploadProgress()
        self._counts: Counter[str] = Counter()
        self._deadline = float("inf")
        self._artifacts = 0
        if self._config.disabled:
            info.warn("Comet is disabled by its own settings, so nothing is sent")
            return
        if self._online and not self._start["api_key"]:
            raise TrackerError("Comet has no API key: set COMET_API_KEY, or run `comet login`")
        if not self._online:
            Path(self._place).mkdir(parents=True, exist_ok=True)
        with self._explained():
            sink = self._connect()
            if outside_id(info):
                sink.other(_CLAIMANT, info.id)
            if isinstance(sink, CometServer):  # An archive cannot take back the tag of an earlier one.
                for tag in info.removed_tags:
                    sink.untag(NAME.adapt(tag))
        for key, value in {"Group": info.group, "Notes": info.notes}.items():
            try:
                with self._explained():
                    if value is not None:
                        sink.other(key, shorten(value, 1000))
            except (KindRefused, TrackerError) as error:
                info.warn(f"skipped the {key.lower()}: {error}")
        # An earlier try may have created the experiment and then failed.
        self.is_new_run = self._has_created
        self._has_created = False
        self.files_in_parallel = self._online
        self.points_per_minute = _POINTS_PER_MINUTE if self._online else None
        archives = shlex.quote(f"{self._place}/{self._start['experiment_key']}")
        self.url = self.experiment.url if self._online else f"comet upload {archives}-*.zip"
        self._has_opened = True

    def write(self, records: Sequence[Record]) -> None:
        if self._config.disabled:
            return
        # Comet would show twice what a failed call had already sent.
        unsent = [record for record in records if id(record) not in self._sent]
        with self._explained():
            for _, group in itertools.groupby(unsent, type):
                while batch := list(itertools.islice(group, _BATCH)):
                    self._send(batch)
                    self._sent.update((id(record), record) for record in batch)
        for record in records:
            self._sent.pop(id(record), None)

    def flush(self) -> bool:
        nearly_full = max(self._counts.values(), default=0) > _ARCHIVE_POINTS * 2 / 3
        is_archive_due = not self._online and (
            nearly_full or self._artifacts >= _ARCHIVE_ARTIFACTS or time.monotonic() > self._deadline
        )
        if self._tables.is_due or is_archive_due:
            self._flush_tables()
        if is_archive_due:
            self._end_archive()
        return self._tables.is_empty and (self._online or not self._sink)

    def close(self, status: Status) -> None:
        if not self._config.disabled:
            self._flush_tables()
            with self._explained():
                if self._finding_tags and status != "running":
                    self._open_sink().tags(self._finding_tags)
                self._open_sink().close(status)
            self._tables.require_stored()

    def _flush_tables(self) -> None:
        with self._tables.kept_if_refused(), self._explained():
            self._tables.flush()

    def _open_sink(self) -> CometServer | CometArchive:
        return self._sink or self._connect()

    def _connect(self) -> CometServer | CometArchive:
        import comet_ml

        self.experiment: Any = comet_ml.start(**self._start, experiment_config=self._config)
        self._has_created |= self._online and not isinstance(self.experiment, comet_ml.ExistingExperiment)
        try:
            if not self.experiment.alive:
                raise ConnectionError("the experiment could not be started")
            sink = CometServer(self.experiment) if self._online else CometArchive(self.experiment)
            name = self._config.name
            if name:
                sink.other("Name", name)
            tags = self._config.tags
            if tags:
                sink.tags(tags)
        except Exception:
            end(self.experiment)
            raise
        self._sink, self._deadline = sink, time.monotonic() + _ARCHIVE_SECONDS
        return sink

    def _send(self, batch: list[Any]) -> None:
        if not self._online and isinstance(batch[0], Point):
            self._make_room(Counter(point.key for point in batch))
        sink = self._open_sink()
        if isinstance(batch[0], Point):
            sink.points(batch, self._keys)
        elif isinstance(batch[0], Console):
            sink.console(batch)
        elif isinstance(batch[0], Distribution):
            self._send_histograms(sink, batch)
        else:
            for record in batch:
                self._send_one(sink, record)

    def _send_histograms(self, sink: CometServer | CometArchive, batch: list[Distribution]) -> None:
        """Each is one request, and a watched model has hundreds at a step. So several are sent at once."""

        def send(record: Distribution) -> None:
            points = histogram_scalars(record, is_drawn=True)
            if points:
                sink.points(points, self._keys)
            self._assets.add_histogram(record)
            self._sent[id(record)] = record

        if not self._online or len(batch) == 1:
            for record in batch:
                send(record)
            return
        with ThreadPoolExecutor(_PARALLEL_UPLOADS) as pool:
            list(pool.map(send, batch))  # A failure cancels those that have not begun.

    def _send_one(self, sink: CometServer | CometArchive, record: Record) -> None:
        match record:
            case Params():
                values = dict.fromkeys(record.dropped, _DROPPED) | dict(record.values)
                sink.params({self._keys[key]: value for key, value in values.items()}, record.time)
            case Provenance():
                self._send_others(sink, record.values, record.time)
            case Artifact():
                self._artifacts += 1
                self._assets.add_artifact(record)
            case Reference():
                self._assets.add_reference(record)
            case Image():
                self._assets.add_image(record)
            case Media():
                self._assets.add_media(record)
            case Text():
                self._assets.add_text(record)
            case Rows():
                self._tables.add(record)
            case MetricDefinition():
                self._send_others(sink, axis_texts(record), record.time)
            case Annotation():
                self._annotate(sink, record)
            case Notice():
                self._set_finding_tag(sink, *self._findings.tag(record))
                self._assets.add_text(self._findings.text(record))

    def _send_others(self, sink: CometServer | CometArchive, values: Mapping[str, str], when: float) -> None:
        for key, value in self._progress.remaining((when, *values), list(values.items())):
            sink.other(_KEY.adapt(f"ranktrack.{key}"), shorten(value, 1000))

    def _annotate(self, sink: CometServer | CometArchive, record: Annotation) -> None:
        if record.tags:
            sink.tags([self._tags[tag] for tag in record.tags])
        if record.notes is not None:
            sink.other("Notes", shorten(record.notes, 1000))
        self._send_others(sink, summary_texts(record), record.time)
        self._summary_time = max(record.time, self._summary_time + 0.002)  # the latest must be the last
        points = summary_points(replace(record, time=self._summary_time))
        if points:
            sink.points(points, self._keys)

    def _set_finding_tag(self, sink: CometServer | CometArchive, tag: str, is_wanted: bool) -> None:
        if isinstance(sink, CometArchive):  # a later archive cannot take a tag back, so it waits for the last
            self._finding_tags = retagged(self._finding_tags, tag, is_wanted)
        elif is_wanted:
            sink.tags([tag])
        else:
            sink.untag(tag)

    def _make_room(self, counts: Counter[str]) -> None:
        if any(self._counts[key] + count > _ARCHIVE_POINTS for key, count in counts.items()):
            self._end_archive()
            self._connect()
            self._deadline = 0  # the saved position lags behind that archive until this one ends too
        self._counts.update(counts)

    def _end_archive(self) -> None:
        if self._sink:
            self._sink.close("running")
        self._sink, self._counts, self._artifacts, self._deadline = None, Counter(), 0, float("inf")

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


def _stored_experiment(start: Mapping[str, Any]) -> Any:
    """Comet's `APIExperiment`, or None if the server has no such experiment."""
    import comet_ml

    api: Any = comet_ml.API
    return api(start["api_key"], cache=False).get_experiment_by_key(start["experiment_key"])
