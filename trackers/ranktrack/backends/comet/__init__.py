"""Delivers a run to Comet, online or as offline archives. `ranktrack.backends` has the rules for all vendors.

Comet's variables and `.comet.config` apply. `options` takes the arguments of `comet_ml.start` and of
`ExperimentConfig`, which can turn the auto-logging on again. An experiment's key must be unique on the whole
server, so it is a hash of workspace, project and run id. A process can have one `CometBackend` at a time.

"Other" is Comet's tab of names and values, which are cut at 1,000 characters.

| The run's       | On Comet                                                                           |
|-----------------|------------------------------------------------------------------------------------|
| status          | `failed` and `killed` are both "crashed", with a message that says which           |
| group, notes    | Other `Group` and `Notes`                                                          |
| params          | parameters; a new value replaces the old, and a removed one reads `(removed)`      |
| provenance      | Other `ranktrack.*`, with a fork's RUN@STEP in `ranktrack.parent`                  |
| console         | the Output tab                                                                     |
| points          | metrics, timed to 1 ms; NaN and infinity are kept as text                          |
| x axes          | the step; they are named in Other `ranktrack.x_axis.*`                             |
| summary         | the metrics `KEY.best` and `summary/KEY`, or Other `ranktrack.summary.KEY`         |
| histograms      | the Histograms tab, in Comet's buckets                                             |
| artifacts       | assets, which the same name overwrites file by file; a reference is a remote asset |
| texts, findings | the Text tab                                                                       |
| images, sounds  | the Graphics and Audio tabs, with a caption in the asset's metadata                |
| videos          | video if MP4, MOV, WMV or GIF, and otherwise assets                                |
| HTML            | a frame in the HTML tab, and an asset                                              |
| tables          | CSV assets in `ranktrack-tables/KEY/`                                              |

| Comet's limit                    | What ranktrack does                                               |
|----------------------------------|-------------------------------------------------------------------|
| 12,000 points a minute           | keeps to that pace and warns; `mean_over_steps` sends fewer       |
| an answer of 429                 | waits as long as Comet asks, or 60 s                              |
| 15,000 points of a key in the UI | sends them all, and the UI shows a sample                         |
| 15,000 REST requests an hour     | uploads files by the SDK's own route, which is not counted        |
| 500 texts                        | stores later ones as the assets `ranktrack-texts/NAME.txt`        |
| 100,000 images, 5,000 videos     | online, stores later ones as plain assets in `ranktrack-media/`   |
| the length of a name             | renames a key, project or tag beyond 100 characters, a file       |
|                                  | beyond 250 bytes, and a table's or media key beyond 150 bytes     |

After a crash, the last few seconds appear twice, or 30 s if a table is logged. So does a request whose answer
was lost. Online, table rows never do.

With COMET_START_ONLINE=0, archives go to COMET_OFFLINE_DIRECTORY, by default `.cometml-runs`. An archive is
safe only once it is closed, and `comet upload` keeps only 15,000 points of a key from each. So a new one
begins before that count, and after 30 minutes or 20 artifacts. Upload them all, oldest first, and they join
one experiment; unlike `ranktrack sync`, that command drops points that meet a rate limit. A crash may leave
an empty archive, which you should delete. Archives cannot take a tag back, so a finding's tag waits for the
run's end.

In the code, `CometBackend` sends each record to a *sink*: a `CometServer` online, or a `CometArchive`
offline, which have the same methods (`_private_api`). `_assets` deals with all that Comet keeps as a file,
and `_settings` works out the arguments of `comet_ml.start`.
"""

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
from ranktrack.backends._conversions import (
    FindingTracker,
    axis_texts,
    histogram_scalars,
    lineage_texts,
    retagged,
    summary_points,
    summary_texts,
    under_aliases,
)
from ranktrack.backends._files import UploadProgress
from ranktrack.backends._names import AdaptedNames, NameRule, shorten
from ranktrack.backends._sdk import COMET, EXPLAINED, LONGEST_ERROR, OpensInBackground
from ranktrack.backends._tables import TableBuffer
from ranktrack.backends.comet._assets import CometAssets
from ranktrack.backends.comet._private_api import CometArchive, CometServer, end
from ranktrack.backends.comet._settings import NAME, outside_id, settings

__all__ = ["CometBackend"]

_KEY = NameRule("key", 100, reserved=r"^~")
_CLAIMED_BY = "ranktrack.claimed_by"
"""The entry that names the run which has used an experiment key from outside."""
_DROPPED = "(removed)"
"""The value of a param that the run no longer has, since an offline archive cannot delete one."""

_RECORDS_PER_REQUEST = 1000
"""The most points or console records in one request."""
_PARALLEL_UPLOADS = 8
"""How many histograms are uploaded at once, since each takes a request of its own."""
_POINTS_PER_MINUTE = 12_000
"""The limit that Comet documents, per experiment."""
_ARCHIVE_POINTS = 15_000
"""The most points of one key in one archive. `comet upload` keeps only a sample beyond that."""
_ARCHIVE_SECONDS = 1800
"""The age at which an archive is closed. Until then nothing in it is safe."""
_ARCHIVE_ARTIFACTS = 20
"""The number of artifacts at which an archive is closed. Until then their superseded copies stay on disk."""
_LONGEST_VALUE = 1000
"""The characters that Comet keeps of an entry on an experiment's "Other" tab."""
_DEFAULT_PAUSE = 60
"""The seconds to wait after a 429 that names none, which is the SDK's own default."""
_SUMMARY_GAP = 0.002
"""The seconds by which a summary is dated after the one before, so that Comet shows it as the latest."""


class CometBackend(OpensInBackground):
    """Delivers a run to one Comet experiment.

    After `open`, `experiment` is the SDK's object. Offline, each archive has a new one. Online, the
    uploader's file thread calls `write` too.
    """

    url: str | None = None
    is_new_run = False
    files_in_parallel = False
    points_per_write = _RECORDS_PER_REQUEST
    histograms_per_write = 100
    takes_axes_as_steps = True
    points_per_minute: int | None = None
    _has_created = False
    """Whether a try to open has created the experiment. It outlasts a try that fails afterwards."""

    def destination(self, info: RunInfo) -> str:
        start, config, address = settings(info)
        return "disabled" if config.disabled else f"{address} {start['experiment_key']}"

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
        values: list[str] = experiment.get_others_summary(_CLAIMED_BY) if experiment else []
        return values[0] if values else None

    def open(self, info: RunInfo) -> None:
        self._start_arguments, self._config, self._address = settings(info)
        self._online = self._start_arguments["online"]
        self._keys = AdaptedNames(_KEY, info.warn)
        self._tags = AdaptedNames(NAME, info.warn)
        self._assets = CometAssets(self._open_sink, self._keys, info.warn)
        self._tables = TableBuffer(self._assets, info.warn)
        self._findings = FindingTracker()
        self._finding_tags: list[str] = []
        """The tags of unresolved findings, which wait for the last archive."""
        self._summary_time = 0.0
        self._sink: CometServer | CometArchive | None = None
        self._sent: dict[int, Record] = {}
        """The records that a `write` had sent before it failed, by their `id()`."""
        self._progress = UploadProgress()
        self._archive_points: Counter[str] = Counter()
        self._archive_artifacts = 0
        self._archive_deadline = float("inf")
        if self._config.disabled:
            info.warn("Comet is disabled by its own settings, so nothing is sent")
            return
        if self._online and not self._start_arguments["api_key"]:
            raise TrackerError("Comet has no API key: set COMET_API_KEY, or run `comet login`")
        if not self._online:
            Path(self._address).mkdir(parents=True, exist_ok=True)
        with self._explained():
            sink = self._connect()
        self._send_labels(sink, info)
        self.is_new_run = self._has_created
        self._has_created = False
        self.files_in_parallel = self._online
        self.points_per_minute = _POINTS_PER_MINUTE if self._online else None
        archives = shlex.quote(f"{self._address}/{self._start_arguments['experiment_key']}")
        self.url = self.experiment.url if self._online else f"comet upload {archives}-*.zip"
        self._has_opened = True

    def write(self, records: Sequence[Record]) -> None:
        if self._config.disabled:
            return
        # Comet would show twice what a failed call had already sent.
        unsent = [record for record in records if id(record) not in self._sent]
        with self._explained():
            for _, group in itertools.groupby(unsent, type):
                of_one_kind = list(group)
                for start in range(0, len(of_one_kind), _RECORDS_PER_REQUEST):
                    batch = of_one_kind[start : start + _RECORDS_PER_REQUEST]
                    self._send(batch)
                    self._sent.update((id(record), record) for record in batch)
        for record in records:
            self._sent.pop(id(record), None)

    def flush(self) -> bool:
        """Stores the rows and closes the archive if they are due. Returns whether nothing is held back."""
        # An archive that is closed here is confirmed at once, unlike one that overflows in `write`.
        nearly_full = max(self._archive_points.values(), default=0) > _ARCHIVE_POINTS * 2 / 3
        is_archive_due = not self._online and (
            nearly_full
            or self._archive_artifacts >= _ARCHIVE_ARTIFACTS
            or time.monotonic() > self._archive_deadline
        )
        if self._tables.is_due or is_archive_due:
            self._flush_tables()
        if is_archive_due:
            self._end_archive()
        return self._tables.is_empty and (self._online or not self._sink)

    def hurry(self) -> None:
        self._flush_tables()
        if self._sink:
            self._archive_deadline = 0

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
        """Returns the sink, and begins a new archive if the last one was closed."""
        return self._sink or self._connect()

    def _connect(self) -> CometServer | CometArchive:
        """Starts or continues the experiment, and returns its sink."""
        import comet_ml

        self.experiment: Any = comet_ml.start(**self._start_arguments, experiment_config=self._config)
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
        self._sink = sink
        self._archive_deadline = time.monotonic() + _ARCHIVE_SECONDS
        return sink

    def _send_labels(self, sink: CometServer | CometArchive, info: RunInfo) -> None:
        """Sends the labels that `comet_ml.start` does not take. A refused group or note is only reported."""
        with self._explained():
            if outside_id(info):
                sink.other(_CLAIMED_BY, info.id)
            if isinstance(sink, CometServer):  # An archive cannot take back the tag of an earlier one.
                for tag in info.removed_tags:
                    sink.untag(NAME.adapt(tag))
        for key, value in {"Group": info.group, "Notes": info.notes}.items():
            try:
                with self._explained():
                    if value is not None:
                        sink.other(key, shorten(value, _LONGEST_VALUE))
            except (KindRefused, TrackerError) as error:
                info.warn(f"skipped the {key.lower()}: {error}")

    def _send(self, batch: list[Any]) -> None:
        """Sends records of one kind."""
        if not self._online and isinstance(batch[0], Point):
            self._make_room_in_archive(Counter(point.key for point in batch))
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
        """Sends several histograms at once, since each is one request and a watched model has hundreds."""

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
            case Artifact() | Reference():
                for each in under_aliases(record):
                    if isinstance(each, Artifact):
                        self._archive_artifacts += 1
                        self._assets.add_artifact(each)
                    else:
                        self._assets.add_reference(each)
                self._send_others(sink, lineage_texts(record), record.time)
            case Input():
                self._send_others(sink, lineage_texts(record), record.time)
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
        """Sends named texts to the experiment's "Other" tab, one request each."""
        for key, value in self._progress.remaining((when, *values), list(values.items())):
            sink.other(_KEY.adapt(f"ranktrack.{key}"), shorten(value, _LONGEST_VALUE))

    def _annotate(self, sink: CometServer | CometArchive, record: Annotation) -> None:
        if record.tags:
            sink.tags([self._tags[tag] for tag in record.tags])
        if record.notes is not None:
            sink.other("Notes", shorten(record.notes, _LONGEST_VALUE))
        self._send_others(sink, summary_texts(record), record.time)
        self._summary_time = max(record.time, self._summary_time + _SUMMARY_GAP)
        points = summary_points(replace(record, time=self._summary_time))
        if points:
            sink.points(points, self._keys)

    def _set_finding_tag(self, sink: CometServer | CometArchive, tag: str, is_wanted: bool) -> None:
        # A later archive cannot take a tag back, so the tag waits for the last one.
        if isinstance(sink, CometArchive):
            self._finding_tags = retagged(self._finding_tags, tag, is_wanted)
        elif is_wanted:
            sink.tags([tag])
        else:
            sink.untag(tag)

    def _make_room_in_archive(self, counts: Counter[str]) -> None:
        """Begins a new archive if these counts of points by key do not fit into the open one."""
        if any(self._archive_points[key] + count > _ARCHIVE_POINTS for key, count in counts.items()):
            self._end_archive()
            self._connect()
            # The closed archive is confirmed only with this one, so the next flush closes this one too.
            self._archive_deadline = 0
        self._archive_points.update(counts)

    def _end_archive(self) -> None:
        if self._sink:
            self._sink.close("running")
        self._sink = None
        self._archive_points = Counter()
        self._archive_artifacts = 0
        self._archive_deadline = float("inf")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns the SDK's errors into those that tell the uploader what to do.

        Only a refusal of the data itself may leave as an error that makes the uploader skip it.
        """
        try:
            with COMET.blamed():
                yield
        except EXPLAINED:
            raise
        except Exception as error:
            if not self._online:
                if isinstance(error, OSError):  # The archive may end in half a line.
                    raise BrokenPipeError(f"Comet could not write its offline archive: {error}") from error
                raise
            text = shorten(str(error) or type(error).__name__, LONGEST_ERROR)
            response: Any = getattr(error, "response", None)
            status = getattr(response, "status_code", None)
            if status == 429:
                seconds = float(response.headers.get("Retry-After-Custom") or _DEFAULT_PAUSE)
                raise Throttled("Comet's rate limit is reached", seconds) from error
            if status in (402, 507) or (status in (400, 403) and "quota" in text.lower()):
                raise KindRefused(f"Comet takes no more of them: {text}") from error
            if status in (400, 413, 422) and "api key" not in text.lower():
                raise TrackerError(f"Comet refused it: {text}") from error
            cure = "Check the network, COMET_API_KEY and COMET_WORKSPACE"
            raise ConnectionError(f"Comet at {self._address} failed: {text}. {cure}.") from error


def _stored_experiment(start: Mapping[str, Any]) -> Any:
    """Returns Comet's `APIExperiment`, or None if the server has no such experiment."""
    import comet_ml

    api: Any = comet_ml.API
    return api(start["api_key"], cache=False).get_experiment_by_key(start["experiment_key"])
